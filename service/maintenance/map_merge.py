"""Carries measurements over from a chain map that a withdrawn entry had changed."""

import numpy as np

from service.geometry.types import Bools, Floats, Ints
from service.tracking import matching
from service.tracking.chain_map import ChainMap, LinkValues
from service.tracking.parameters import Mapping
from service.tracking.reidentification import OffsetSearch

_MAX_MATCHED_LINKS = 100
_UNEVEN_GROWTH_RATIO = 2.0
_NEAR_LINKS = 10  # to link 0, which are matched if the two maps' lengths differ


class MapMerger:
    """Merges each later map of one line into the map that the surviving entries give.

    "Later" numbers and IDs are those that the line really used, and "derived" ones are those that
    it would have used without the withdrawn entry.
    """

    def __init__(self, pitch_mm: float, trusts_lengths: bool) -> None:
        """Unless it `trusts_lengths`, later lengths serve only a map that has no others."""
        self.trusts_lengths = trusts_lengths
        self._pitch_mm = pitch_mm
        self._numbers: Ints = np.zeros(0, np.int64)  # derived, by the last merged map's number
        self.aliases = dict[int, int]()  # derived IDs by the later IDs of the same links
        self.is_detached = False  # IDs say nothing of which later link is which derived one
        self.has_lost_links = False  # a later map could not be matched, and has been adopted
        self.is_miscounted = False  # the last merged map had links too many or too few
        self.unmeasured_ids = set[int]()  # of the derived links that the last merge had nothing on

    def to_derived_number(self, later_number: int) -> int:
        return int(self._numbers[later_number]) if len(self._numbers) else later_number

    def to_derived_id(self, later_id: int) -> int:
        return self.aliases.get(later_id, later_id)

    def merge_maps(self, derived: ChainMap, later: ChainMap) -> ChainMap:
        """Returns `derived` with the readings and link 0 of `later`. It may modify either."""
        derived.next_id = later.next_id
        self.unmeasured_ids = set()
        self.is_miscounted = False
        if self.is_detached or not (self._find_numbers(derived, later) >= 0).any():
            self.is_detached = not self._match_links(derived, later)
        if self.is_detached:
            return self._choose_map(derived, later)
        numbers = self._find_numbers(derived, later)
        steps: Ints = np.diff(numbers[numbers >= 0])
        if (steps < 0).sum() > (steps > 0).sum():
            derived.reverse_direction()
            derived.direction = None
        self._numbers = _fill_gaps(self._find_numbers(derived, later), len(derived))
        if later.origin == "mark" or (later.origin, derived.origin) == ("index", "count"):
            derived.renumber_from(first := self.to_derived_number(0))
            derived.origin = later.origin
            self._numbers = (self._numbers - first) % len(derived)
        if later.index_position is not None:
            number, fraction = divmod(later.index_position, 1)
            derived.index_position = self.to_derived_number(int(number)) + fraction
        self._copy_readings(derived, later)
        return derived

    def _find_numbers(self, derived: ChainMap, later: ChainMap) -> Ints:
        """Returns the derived number (later links,) of each later link, or -1 if it has none."""
        numbers = {link_id: number for number, link_id in enumerate(derived.ids.tolist())}
        link_ids = map(self.to_derived_id, later.ids.tolist())
        return np.array([numbers.get(link_id, -1) for link_id in link_ids], np.int64)

    def _match_links(self, derived: ChainMap, later: ChainMap) -> bool:
        """Adds aliases by lengths, descriptors and paint. Returns whether one offset dominates."""
        if not (derived.has_readings and len(later)):
            return False
        counts: Ints = (np.arange(len(later)) + len(later) // 2) % len(later) - len(later) // 2
        if len(later) != len(derived):
            counts = counts[np.abs(counts) <= min(_NEAR_LINKS, (len(derived) - 1) // 2)]
        measured: Ints = counts[later.get_latest_values(counts)["samples"] > 0]
        measured = measured[np.abs(measured).argsort()[:_MAX_MATCHED_LINKS]]
        is_painted = derived.origin == later.origin == "mark"
        offset = 0 if is_painted else None
        if len(measured):
            search = OffsetSearch(derived, self._pitch_mm)
            if is_painted:
                search.add_reference(0)
            log_odds = search.compute_log_odds(measured.tolist(), later.get_features(measured))
            offset = matching.find_dominant(log_odds)
        if offset is None or offset >= len(derived):
            return False
        derived_ids: Ints = derived.ids[(counts + offset) % len(derived)]
        self.aliases |= zip(later.ids[counts].tolist(), derived_ids.tolist(), strict=True)
        return True

    def _choose_map(self, derived: ChainMap, later: ChainMap) -> ChainMap:
        """Keeps `derived` for the tracker to recognize, unless `later` has more that is certain."""
        is_sparse = later.origin == "count" and not later.is_complete
        if is_sparse and len(derived) and (derived.has_readings or not later.has_readings):
            self._numbers = np.arange(len(later)) % len(derived)
            self.unmeasured_ids = set(derived.ids.tolist())
            return derived
        self.has_lost_links |= derived.has_readings
        self.is_detached = False
        self._numbers = np.arange(len(later))
        if not self.trusts_lengths:
            later.state["short"] = Mapping.MAX_REJECTED_PASSES
            later.direction = None
        return later

    def _copy_readings(self, derived: ChainMap, later: ChainMap) -> None:
        numbers = self._find_numbers(derived, later)
        rows = np.flatnonzero((numbers >= 0) & (later.get_latest_values()["samples"] > 0))
        self.is_miscounted = len(later) != len(derived) or bool((numbers < 0).any())
        known = derived.get_latest_values(numbers[rows])
        if self.trusts_lengths:
            derived.direction = later.direction
            derived.lap_travel_pitches = later.lap_travel_pitches
        if self.is_miscounted or not self.trusts_lengths:
            later.state["short"] = Mapping.MAX_REJECTED_PASSES  # so the next pass replaces them
            later.descriptors[rows[derived.descriptors[numbers[rows]].any(1)]] = 0
            is_even = _has_grown_evenly(known, later.get_latest_values(rows))
            rows = rows[is_even & self.trusts_lengths] if derived.has_readings else rows
        targets: Ints = numbers[rows]
        previous = later.previous_values[rows]
        np.copyto(previous, derived.get_latest_values(targets), where=previous["samples"] == 0)
        derived.previous_values[targets] = previous
        derived.current_values[targets] = later.current_values[rows]
        state = later.state[rows]
        state["direct"] |= derived.state["direct"][targets]
        derived.state[targets] = state
        described: Ints = rows[later.descriptors[rows].any(1)]
        derived.descriptors[numbers[described]] = later.descriptors[described]
        self.unmeasured_ids = set(np.delete(derived.ids, targets).tolist())
        derived.net_travel_pitches = later.net_travel_pitches
        if not self.is_miscounted:
            derived.is_length_confirmed |= later.is_length_confirmed
            splices = later.proposed_splices.items()
            derived.proposed_splices |= {self.to_derived_id(key): value for key, value in splices}
        derived.update_completeness()


def _has_grown_evenly(earlier: LinkValues, later: LinkValues) -> Bools:
    """Returns False for a link that a wrong count may have given another link's length.

    Only inner links wear, so a link differs from the mean growth by as much as that growth.
    """
    growth_mm: Floats = later["mm"] - earlier["mm"]
    is_known = np.isfinite(growth_mm)
    mean_mm = float(growth_mm[is_known].mean()) if is_known.any() else 0.0
    u_mm: Floats = np.hypot(earlier["u_mm"], later["u_mm"])
    return np.abs(growth_mm - mean_mm) <= _UNEVEN_GROWTH_RATIO * max(mean_mm, 0) + u_mm


def _fill_gaps(numbers: Ints, link_count: int) -> Ints:
    """Replaces each -1 by counting on from the nearest earlier link that has a number."""
    known = np.flatnonzero(numbers >= 0)
    indexes = np.arange(len(numbers))
    earlier: Ints = known[np.searchsorted(known, indexes, "right") - 1]
    distances: Ints = (indexes - earlier) % len(numbers)
    return (numbers[earlier] + distances) % link_count
