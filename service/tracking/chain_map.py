"""The persistent state of a chain: its links in order, with their latest readings and descriptors."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from service.config.wording import format_count
from service.geometry.plates import DESCRIPTOR_SIZE, reverse_descriptors
from service.geometry.types import COVERAGE_FACTOR, Bools, Floats, Ints
from service.tracking import matching
from service.tracking.matching import LinkFeatures, QuantizedDescriptors
from service.tracking.parameters import Mapping, Matching

Origin = Literal["count", "mark", "index"]  # link 0 is the first counted, painted, or at the sensor
LinkValues = NDArray[Any]  # of dtype `VALUE`

# The field names of both dtypes are part of the stored format.
VALUE = np.dtype([("mm", "f4"), ("u_mm", "f4"), ("contrast", "f4"), ("samples", "i4")])
STATE = np.dtype(
    [
        ("mm", "f4"),  # the length on the last pass, even if it was rejected as slack; 0 if none
        ("short", "i1"),  # consecutive passes that were rejected as slack
        ("swing", "i1"),  # the sign of the last change of length; 0 if it was not significant
        ("direct", "?"),  # both pins have been seen; otherwise one is covered
        ("owed", "i1"),  # consecutive laps without a measurement; -1 if measured on this lap
    ]
)
_MAX_OVERDUE_LAPS = 100  # fits the byte of "owed"
_UNMEASURED = np.array([(np.nan, np.nan, np.nan, 0)], VALUE)
_SIGMA_PER_MEAN_DEVIATION = 1.25  # of a normal distribution


def create_unmeasured_values(link_count: int) -> LinkValues:
    """Returns the values of `link_count` unmeasured links."""
    return _UNMEASURED.repeat(link_count)


def create_unknown_descriptors(link_count: int) -> QuantizedDescriptors:
    return np.zeros((link_count, DESCRIPTOR_SIZE), np.int8)


def _find_stroke(is_measured: Bools) -> Bools:
    """Returns which links of a loop lie outside its longest unmeasured stretch."""
    link_count = len(is_measured)
    if not len(numbers := np.flatnonzero(is_measured)):
        return is_measured
    gaps: Ints = np.diff(numbers, append=numbers[0] + link_count)
    steps_after_last: Ints = (np.arange(link_count) - numbers[gaps.argmax()] - 1) % link_count
    return np.asarray(steps_after_last >= gaps.max() - 1)


@dataclass(frozen=True)
class Splice:
    """From link number `first` on, `removed` links were replaced by `added` links."""

    first: int
    removed: int
    added: int

    def format_message(self) -> str:
        link_count = self.removed or self.added
        subject = format_count(link_count, "link")
        verb = "seems to have been" if link_count == 1 else "seem to have been"
        if not self.added:
            return f"{subject} {verb} taken out from link {self.first} on"
        if not self.removed:
            return f"{subject} {verb} put in before link {self.first}"
        return f"{subject} from link {self.first} on {verb} replaced by {self.added}"


@dataclass
class ChainMap:
    """The chain map. Arrays are indexed by link number, and empty until the loop's length is known.

    A link's number can change. Its ID never changes, and is never reused.
    """

    ids: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    previous_values: LinkValues = field(
        default_factory=lambda: create_unmeasured_values(0)
    )  # as of the last complete lap
    current_values: LinkValues = field(default_factory=lambda: create_unmeasured_values(0))
    descriptors: QuantizedDescriptors = field(default_factory=lambda: create_unknown_descriptors(0))
    state: NDArray[Any] = field(default_factory=lambda: np.zeros(0, STATE))
    next_id: int = 0
    origin: Origin = "count"
    index_position: float | None = (
        None  # the link number at the station when the index pulse arrives
    )
    direction: tuple[float, float] | None = None  # of rising link numbers, in the plane
    lap_travel_pitches: float = 0.0  # pitches since the last lap ended
    net_travel_pitches: float = (
        0.0  # recent net travel in pitches; its sign is the running direction
    )
    is_complete: bool = False  # nearly every link has been measured under this numbering
    is_length_learned: bool = False  # the length was measured, not configured
    is_length_confirmed: bool = False  # the links have repeated after this length
    repeatability: float = Matching.INITIAL_REPEATABILITY_SIGMAS  # of lengths, between laps
    recognition_rate: float = Matching.INITIAL_RECOGNITION_RATE  # of descriptors, between laps
    missed_share: float = 0.0  # the unmeasured share of the links on the worst recent lap
    # Splices that were detected but are not in the work log: (removed, added) by the first link's ID.
    proposed_splices: dict[int, tuple[int, int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_readings(self) -> bool:
        return bool(self.previous_values["samples"].any() or self.current_values["samples"].any())

    @property
    def has_distinct_links(self) -> bool:
        return self.recognition_rate >= Matching.DISTINCT_RECOGNITION_RATE

    @property
    def lacks_direction(self) -> bool:
        """Whether the chain has run but `direction` is unset, as after a new calibration."""
        return self.direction is None and abs(self.net_travel_pitches) >= Mapping.DIRECTION_PITCHES

    def get_latest_values(self, numbers: Ints | slice = slice(None)) -> LinkValues:
        """Returns a copy of the latest values of the links with `numbers` (default: all)."""
        values = self.previous_values[numbers].copy()
        current = self.current_values[numbers]
        np.copyto(values, current, where=current["samples"] > 0)
        return values

    def get_features(self, numbers: Ints | slice = slice(None)) -> LinkFeatures:
        return LinkFeatures.from_stored(self.get_latest_values(numbers), self.descriptors[numbers])

    def find_number(self, link_id: int) -> int | None:
        """Returns the number of the link with `link_id`, or None if it is not in the chain."""
        numbers = np.flatnonzero(self.ids == link_id)
        return int(numbers[0]) if len(numbers) else None

    def get_paint_contrast(self) -> float | None:
        """Returns link 0's log contrast, if it is painted and a lap has shown no link like it."""
        contrast = self.previous_values["contrast"]
        if self.origin != "mark" or not abs(contrast[0]) > Mapping.MIN_PAINT_LOG_CONTRAST:
            return None
        is_incomplete = np.isnan(contrast).mean() > Mapping.MAX_UNKNOWN_CONTRAST_SHARE
        has_rival = (contrast[1:] / contrast[0] > Mapping.MAX_RIVAL_CONTRAST_SHARE).any()
        return None if is_incomplete or has_rival else float(contrast[0])

    def is_shorter_than_stored(self, number: int, mm: float, u_mm: float) -> bool:
        """Returns whether `mm` is significantly below the latest length of link `number`."""
        stored_mm, stored_u_mm, _, sample_count = self.current_values.item(number)
        if not sample_count:
            stored_mm, stored_u_mm, *_ = self.previous_values.item(number)
        return bool(stored_mm - mm > math.hypot(stored_u_mm, u_mm) + Mapping.SLACK_SHARE * mm)

    def find_overdue_ids(self, min_laps: int) -> Ints:
        """Returns the IDs of the links unmeasured for `min_laps`, and longer than chance explains."""
        miss_rate = np.clip(self.missed_share, *Mapping.MISS_RATE_RANGE)
        chance_laps = math.log(Mapping.FALSE_OVERDUE_PROBABILITY / max(len(self), 1), miss_rate)
        return np.asarray(self.ids[self.state["owed"] >= max(min_laps, chance_laps)])

    def has_loose_joints(self) -> bool:
        """Returns whether joints open and close at random from lap to lap, as on a slack chain."""
        changes = self.state["swing"]
        neighbours = np.roll(changes, 2)
        changed_count = min((changes > 0).sum(), (changes < 0).sum())
        return bool(
            changed_count >= Mapping.LOOSE_CHANGED_SHARE * len(self)
            and (changes != neighbours).sum() >= Mapping.LOOSE_SCATTERED_SHARE * len(self)
            and (changes * neighbours < 0).sum() > 1
        )

    def store_reading(
        self, number: int, value: LinkValues, descriptor: QuantizedDescriptors, is_direct: bool
    ) -> None:
        """Stores one pass of link `number`.

        Slack only shortens, so a shorter length replaces a longer one only if it repeats. The
        descriptor is averaged with the stored one, so that it follows grease and rust.
        """
        state = self.state[number]
        mm = float(value["mm"])
        u_mm = float(value["u_mm"])
        change_mm = mm - state["mm"] if state["mm"] else 0.0
        significant_mm = Mapping.SIGNIFICANT_CHANGE_U * u_mm + 2 * Mapping.SLACK_SHARE * mm
        state["swing"] = np.sign(change_mm) * (abs(change_mm) > significant_mm)
        state["mm"] = mm
        state["direct"] |= is_direct
        state["owed"] = -1
        may_reject = state["short"] < Mapping.MAX_REJECTED_PASSES
        if may_reject and self.is_shorter_than_stored(number, mm, u_mm):
            state["short"] += 1
        else:
            state["short"] = 0
            self.current_values[number] = value
        if descriptor.any():
            stored = self.descriptors[number].astype(int)
            self.descriptors[number] = (
                np.rint((stored + descriptor) / 2) if stored.any() else descriptor
            )

    def update_statistics(self, difference_mm: float, u_mm: float, similarity: Floats) -> None:
        """Updates the repeatability and the recognition rate from one link and its stored self."""
        # The cap keeps a link that has really changed from inflating the estimate.
        sigmas = _SIGMA_PER_MEAN_DEVIATION * min(COVERAGE_FACTOR * abs(difference_mm) / u_mm, 2)
        self.repeatability += (sigmas - self.repeatability) / Mapping.LEARNING_WINDOW
        self.repeatability = max(self.repeatability, Matching.MIN_REPEATABILITY_SIGMAS)
        self.recognition_rate = matching.update_recognition_rate(
            self.recognition_rate, similarity, Mapping.LEARNING_WINDOW
        )

    def end_lap(self, is_partial: bool = False) -> LinkValues:
        """Ends the current lap, counts its unmeasured links as overdue, and returns its values.

        On a partial lap, the longest unmeasured stretch has not passed the camera, and is exempt.
        """
        lap = self.current_values
        overdue_laps = self.state["owed"]
        for splice in self.list_splices():  # links that are gone cannot be overdue
            numbers = np.arange(splice.first - 1, splice.first + splice.removed + 1)
            overdue_laps[numbers % len(self)] = -1
        has_passed = _find_stroke(overdue_laps < 0) if is_partial else np.ones(len(self), bool)
        if (overdue_laps < 0).sum() > Mapping.MIN_IDENTIFIED_SHARE * has_passed.sum():
            overdue_laps += has_passed
        overdue_laps[:] = np.clip(overdue_laps, 0, _MAX_OVERDUE_LAPS)
        missed_share = int(np.count_nonzero(overdue_laps[has_passed])) / max(
            int(has_passed.sum()), 1
        )
        self.missed_share = max(missed_share, Mapping.MISS_RATE_DECAY * self.missed_share)
        self.previous_values = self.get_latest_values()
        self.current_values = create_unmeasured_values(len(self))
        self.update_completeness()
        return lap

    def discard_lap(self) -> None:
        self.current_values = create_unmeasured_values(len(self))
        self.lap_travel_pitches = 0.0

    def update_completeness(self) -> None:
        if len(self) and not self.is_complete:
            self.is_complete = bool(
                np.mean(self.get_latest_values()["samples"] > 0) >= Mapping.COMPLETE_SHARE
            )

    def reset_links(self, link_count: int) -> None:
        """Replaces all links with `link_count` new ones. 0 leaves the length to be measured."""
        self.ids = self._allocate_ids(link_count)
        self.descriptors = create_unknown_descriptors(link_count)
        self.previous_values = create_unmeasured_values(link_count)
        self.current_values = create_unmeasured_values(link_count)
        self.state = np.zeros(link_count, STATE)
        self.origin = "count"
        self.index_position = None
        self.proposed_splices = {}
        self.is_complete = self.is_length_learned = self.is_length_confirmed = False
        self.recognition_rate = Matching.INITIAL_RECOGNITION_RATE

    def renumber_from(self, number: int) -> None:
        """Makes link `number` link 0."""
        self._select_links(np.roll(np.arange(len(self)), -number))
        if self.index_position is not None:
            self.index_position = (self.index_position - number) % len(self)

    def reverse_direction(self) -> None:
        """Numbers the links in the opposite direction from link 0."""
        self._select_links(-np.arange(len(self)) % max(len(self), 1))
        self.descriptors = reverse_descriptors(self.descriptors)[::-1]
        self.net_travel_pitches = -self.net_travel_pitches
        self.lap_travel_pitches = -self.lap_travel_pitches
        if self.index_position is not None:
            self.index_position = (1 - self.index_position) % len(self)

    def to_reversed(self) -> ChainMap:
        chain_map = replace(self)
        chain_map.reverse_direction()
        return chain_map

    def list_splices(self) -> list[Splice]:
        """Returns the proposed splices, ordered by link number."""
        splices = [
            Splice(number, *link_counts)
            for link_id, link_counts in self.proposed_splices.items()
            if (number := self.find_number(link_id)) is not None
        ]
        return sorted(splices, key=lambda splice: splice.first)

    def propose_splice(self, splice: Splice) -> bool:
        """Adds `splice` to the proposed ones, replacing those near it. Returns whether it is new.

        It is not new if a proposed splice lies within it and changes the length equally.
        """
        for known in self._find_splices_near(splice):
            is_within = (known.first - splice.first) % len(self) + known.removed <= splice.removed
            if is_within and known.removed - known.added == splice.removed - splice.added:
                return False
        if len(self.proposed_splices) >= Mapping.MAX_PROPOSED_SPLICES:
            return False
        self._withdraw_splices_near(splice)
        self.proposed_splices |= {int(self.ids[splice.first]): (splice.removed, splice.added)}
        return True

    def withdraw_splice(self, first_id: int) -> None:
        # A new dictionary, since copies of the map share the old one.
        self.proposed_splices = {
            key: value for key, value in self.proposed_splices.items() if key != first_id
        }

    def apply_splice(self, splice: Splice) -> None:
        """Applies `splice`. The other links keep their IDs, and link 0 stays unless it is removed."""
        self._withdraw_splices_near(splice)
        old_count = len(self)
        self.ids = np.append(self.ids, self._allocate_ids(splice.added))
        self.previous_values = np.append(
            self.previous_values, create_unmeasured_values(splice.added)
        )
        self.current_values = np.append(self.current_values, create_unmeasured_values(splice.added))
        self.state = np.append(self.state, np.zeros(splice.added, STATE))
        self.descriptors = np.vstack([self.descriptors, create_unknown_descriptors(splice.added)])
        order: Ints = np.arange(old_count)
        removed: Ints = np.arange(splice.first, splice.first + splice.removed) % old_count
        added: Ints = np.arange(old_count, len(self))
        if splice.added == splice.removed:
            order[removed] = added
        else:
            kept: Ints = np.delete(order, removed)
            insertion = splice.first if splice.first or splice.removed else old_count
            order = np.insert(kept, np.searchsorted(kept, insertion), added)
        self._select_links(order)
        self.index_position = None
        if 0 in removed:  # with its paint, or the sensor's target
            self.origin = "count"

    def _find_splices_near(self, splice: Splice) -> list[Splice]:
        return [
            known
            for known in self.list_splices()
            if (known.first - splice.first) % len(self) <= splice.removed + 1
            or (splice.first - known.first) % len(self) <= known.removed + 1
        ]

    def _withdraw_splices_near(self, splice: Splice) -> None:
        for known in self._find_splices_near(splice):
            self.withdraw_splice(int(self.ids[known.first]))

    def _select_links(self, numbers: Ints) -> None:
        self.ids = self.ids[numbers]
        self.descriptors = self.descriptors[numbers]
        self.state = self.state[numbers]
        self.previous_values = self.previous_values[numbers]
        self.current_values = self.current_values[numbers]

    def _allocate_ids(self, link_count: int) -> Ints:
        self.next_id += link_count
        return np.arange(self.next_id - link_count, self.next_id)
