"""The links of one uninterrupted count, addressed by count. A track knows no link numbers."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from service.config.chain import Chain
from service.tracking import matching
from service.tracking.link_sequence import LinkSequence
from service.tracking.matching import LinkFeatures
from service.tracking.parameters import Passing
from service.tracking.pass_accumulator import PassAccumulator
from service.tracking.passes import Reading
from service.tracking.scale_filter import ScaleFilter
from service.tracking.step import Move, Step


class Track:
    def __init__(
        self, track_id: int, chain: Chain, max_link_count: int, scale_filter: ScaleFilter
    ) -> None:
        self.track_id = track_id
        self.sequence = LinkSequence(max_link_count)
        # An ordered set, oldest first: counts whose closed passes are not in the chain map yet.
        self.pending_counts: dict[int, None] = {}
        self._passes = PassAccumulator(chain, scale_filter)
        self._closed_readings: dict[int, Reading] = {}
        self._brightness = [deque[float](maxlen=Passing.BRIGHTNESS_WINDOW) for _ in range(2)]

    @property
    def open_readings(self) -> list[Reading]:
        """The readings of the links that are still in view."""
        return list(self._passes.readings.values())

    def get_reading(self, count: int) -> Reading | None:
        return self._passes.readings.get(count) or self._closed_readings.get(count)

    def get_features(self, counts: Sequence[int]) -> LinkFeatures:
        """Returns the links with `counts`, including descriptors that may not be stored yet."""
        sequence = self.sequence
        rows = np.array(counts, np.int64) - sequence.counts.start
        links = LinkFeatures.from_stored(
            sequence.get_values()[rows], sequence.get_descriptors()[rows]
        )
        for row, count in enumerate(counts):
            if reading := self.get_reading(count):
                links.descriptors[row] = reading.descriptor
                if count not in self._passes.readings:  # a pass that started or turned in the view
                    links.u_mm[row] = reading.comparison_u_mm
        return links

    def add_frame(self, move: Move) -> list[int]:
        """Adds one frame. Returns the counts of the links whose readings changed."""
        passes = self._passes
        changed = passes.add_step(move) if isinstance(move, Step) else passes.add_move(move)
        self._write_readings([self._passes.readings[count] for count in changed])
        return changed

    def close_passes(self, position: float | None) -> tuple[list[Reading], dict[int, bool]]:
        """See `PassAccumulator.close_passes`."""
        readings, is_bent = self._passes.close_passes(position)
        self._write_readings(readings, with_contrast=True)
        for reading in readings:
            self._closed_readings.pop(reading.count, None)
            self._closed_readings[reading.count] = reading
            if len(self._closed_readings) > Passing.READING_WINDOW:
                del self._closed_readings[next(iter(self._closed_readings))]
            self.pending_counts[reading.count] = None
        pending = self.pending_counts
        while pending and (oldest := next(iter(pending))) not in self.sequence.counts:
            del pending[oldest]
        return readings, is_bent

    def store_open_descriptors(self) -> None:
        """Stores the descriptors of the links in view, even those with an unknown background."""
        self._write_readings(self.open_readings, force_descriptors=True)

    def merge_sequence(self, sequence: LinkSequence, shift: int, is_pending: bool) -> None:
        """Adds another track's links, at their counts plus `shift`.

        `is_pending` says that they have yet to be stored in the chain map.
        """
        self.sequence.merge_sequence(sequence, shift)
        if is_pending:
            merged = dict.fromkeys(count + shift for count in sequence.counts)
            self.pending_counts = merged | self.pending_counts

    def _write_readings(
        self, readings: list[Reading], with_contrast: bool = False, force_descriptors: bool = False
    ) -> None:
        if not readings:
            return
        descriptors = matching.quantize_descriptors(
            np.array([reading.descriptor for reading in readings])
        )
        for reading, descriptor in zip(readings, descriptors, strict=True):
            contrast = self._measure_contrast(reading) if with_contrast else math.nan
            self.sequence.set_link(
                reading.count,
                (reading.mm, reading.u_mm, contrast, reading.sample_count),
                descriptor if reading.has_background or force_descriptors else None,
            )

    def _measure_contrast(self, reading: Reading) -> float:
        """Returns the log brightness relative to the previous links of the same parity."""
        previous = self._brightness[reading.count % 2]
        contrast = reading.log_brightness - median(previous) if len(previous) >= 2 else math.nan
        if not math.isnan(reading.log_brightness):
            previous.append(reading.log_brightness)
        return contrast
