"""A growable array of consecutive links, indexed by count."""

from __future__ import annotations

import numpy as np

from service.geometry.plates import reverse_descriptors
from service.tracking.chain_map import (
    LinkValues,
    create_unknown_descriptors,
    create_unmeasured_values,
)
from service.tracking.matching import LinkFeatures, QuantizedDescriptors


class LinkSequence:
    """The latest value and descriptor of each link of one track, identified or not."""

    def __init__(self, max_link_count: int) -> None:
        """Past `max_link_count`, links are dropped from the end that is far from the newest one."""
        self.counts = range(0)
        self._max_link_count = max_link_count
        self._first_row_count = 0  # the count of row 0 of the buffers
        self._values = create_unmeasured_values(0)
        self._descriptors = create_unknown_descriptors(0)

    @classmethod
    def from_arrays(
        cls, values: LinkValues, descriptors: QuantizedDescriptors, first_count: int = 0
    ) -> LinkSequence:
        sequence = cls(len(values))
        sequence.counts = range(first_count, first_count + len(values))
        sequence._first_row_count = first_count
        sequence._values = values
        sequence._descriptors = descriptors
        return sequence

    def __len__(self) -> int:
        return len(self.counts)

    def get_values(self, counts: range | None = None) -> LinkValues:
        """Returns a view of the values of `counts` (default: all), which must be in the sequence."""
        return self._values[self._to_rows(counts)]

    def get_descriptors(self, counts: range | None = None) -> QuantizedDescriptors:
        """Returns a view of the descriptors of `counts` (default: all)."""
        return self._descriptors[self._to_rows(counts)]

    def to_features(self) -> LinkFeatures:
        return LinkFeatures.from_stored(self.get_values(), self.get_descriptors())

    def to_reversed(self) -> LinkSequence:
        """Returns the sequence as counted in the opposite direction: link `c` becomes link `-c`."""
        return LinkSequence.from_arrays(
            self.get_values()[::-1],
            reverse_descriptors(self.get_descriptors()),
            1 - self.counts.stop,
        )

    def get_window(self, count: int, link_count: int) -> range:
        """Returns up to `link_count` counts of the sequence, centred on `count` where possible."""
        start = max(min(count - link_count // 2, self.counts.stop - link_count), self.counts.start)
        return range(start, min(start + link_count, self.counts.stop))

    def set_link(
        self,
        count: int,
        value: tuple[float, float, float, int],
        descriptor: QuantizedDescriptors | None,
    ) -> None:
        """`value` has the fields of `VALUE`. A `descriptor` of None keeps the current one."""
        if count not in self.counts:
            self._extend_counts(range(count, count + 1))
            self.counts = self.get_window(count, self._max_link_count)
        self._values[count - self._first_row_count] = value
        if descriptor is not None:
            self._descriptors[count - self._first_row_count] = descriptor

    def merge_sequence(self, other: LinkSequence, shift: int) -> None:
        """Copies what only `other` has. Its link `c` is link `c + shift` here."""
        counts = range(other.counts.start + shift, other.counts.stop + shift)
        self._extend_counts(counts)
        values = self.get_values(counts)
        descriptors = self.get_descriptors(counts)
        np.copyto(values, other.get_values(), where=values["samples"] == 0)
        np.copyto(descriptors, other.get_descriptors(), where=~descriptors.any(1, keepdims=True))

    def _to_rows(self, counts: range | None) -> slice:
        counts = self.counts if counts is None else counts
        return slice(counts.start - self._first_row_count, counts.stop - self._first_row_count)

    def _extend_counts(self, counts: range) -> None:
        """Extends the sequence to include `counts`, growing the buffers geometrically."""
        old = self.counts or range(counts.start, counts.start)
        new = range(min(old.start, counts.start), max(old.stop, counts.stop))
        rows = self._to_rows(new)
        if rows.start < 0 or rows.stop > len(self._values):
            values = self.get_values()
            descriptors = self.get_descriptors()
            margin = 16 + len(new) // 4
            self._first_row_count = new.start - margin
            self._values = create_unmeasured_values(len(new) + 2 * margin)
            self._descriptors = create_unknown_descriptors(len(self._values))
            self._values[self._to_rows(old)] = values
            self._descriptors[self._to_rows(old)] = descriptors
        self.counts = new
