"""Detects joints that have come so far apart that their link is not measured as one link.

There are three kinds of evidence:

- A gap: a distance between two pins that is no whole number of pitches, and that travels. It works
  even where too little of the chain is in view for a run to span the joint.
- Parity: a joint that is a whole pitch too long passes for two links with a covered pin, and the
  inner and outer links beyond it are then in the wrong order.
- A splice: the chain has become one link longer than its map, but has no additional pin.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

import numpy as np

from service.config.chain import Chain
from service.geometry.plates import CONFIDENT_OUTER_SCORE
from service.geometry.run import Run
from service.geometry.types import Floats
from service.tracking.aligner import TrackAligner
from service.tracking.chain_map import ChainMap, Splice
from service.tracking.observation import LoosePins, Observation
from service.tracking.parameters import Breakage
from service.tracking.passes import Reading
from service.tracking.track import Track
from service.tracking.update import BrokenJoint

_NO_TRACK_ID = 0  # in the key of a gap, which belongs to no link


@dataclass
class _Gap:
    """Lengths and positions along the run are in pitches."""

    length: float
    min_position: float
    max_position: float
    frames_unseen: int = 0
    has_returned: bool = False  # after it had left the view

    @property
    def has_left(self) -> bool:
        return self.frames_unseen >= Breakage.GAP_EXIT_FRAMES


class BrokenJointDetector:
    """Each `check_` method takes one kind of evidence, and returns the joints that it shows."""

    def __init__(self, chain: Chain, chain_map: ChainMap) -> None:
        self.is_cluttered = False  # there are bolts between the pins
        self._chain = chain
        self._chain_map = chain_map
        self._last_run: Run | None = None
        self._noise_pitches = 0.0  # of a distance on that run
        self._gaps: list[_Gap] = []
        self._reported_gap_count = 0
        self._clutter_share = 0.0
        self._shortest_links = deque[float](maxlen=Breakage.SHORTEST_LINK_FRAMES)  # in pitches

    def check_gaps(self, frame: Observation | LoosePins) -> list[BrokenJoint]:
        """Reports a gap that has travelled, once it has left the view or returned to it."""
        positions = self._locate_pins(frame)
        lengths = np.diff(positions).tolist()
        # Bolts between the pins produce gaps too, whenever a pin beside one is missed.
        is_cluttered = min(lengths, default=1.0) < Breakage.MIN_PIN_DISTANCE_PITCHES
        self._clutter_share += (is_cluttered - self._clutter_share) / Breakage.CLUTTER_WINDOW
        self.is_cluttered = is_cluttered or self._clutter_share > Breakage.MAX_CLUTTER_SHARE
        if self.is_cluttered:
            self._gaps = [gap for gap in self._gaps if gap.has_left]
            return []
        self._shortest_links.append(min([1.0, *lengths]))
        for gap in self._gaps:
            gap.frames_unseen += 1
        for index, length in enumerate(lengths):
            if _is_gap(lengths, index, min(self._shortest_links), self._noise_pitches):
                self._add_gap(float(positions[index]), length)
        confirmed_lengths = [
            gap.length
            for gap in self._gaps
            if (gap.has_left or gap.has_returned)
            and gap.max_position - gap.min_position > Breakage.MIN_GAP_TRAVEL_PITCHES
        ]
        self._gaps = [
            gap
            for gap in self._gaps[-Breakage.MAX_GAPS :]
            if gap.length not in confirmed_lengths
            and gap.frames_unseen < Breakage.GAP_TIMEOUT_FRAMES
        ]
        if not confirmed_lengths:
            return []
        self._reported_gap_count += 1
        wear_pct = 100 * (max(confirmed_lengths) % 1) / 2  # over a pair of links
        return [BrokenJoint((_NO_TRACK_ID, self._reported_gap_count), wear_pct=wear_pct)]

    def check_parity(self, link: Reading, aligner: TrackAligner) -> list[BrokenJoint]:
        """Checks the span of hidden pins round `link`, whose pass has closed.

        The order also changes at the cranked link of a chain with an odd link count. So it is
        evidence only where the pin was seen neither on this pass nor on an earlier one.
        """
        if link.is_direct or self._chain.kind != "roller":
            return []
        track = aligner.track
        span = [link]
        while (before := track.get_reading(span[0].count - 1)) and not before.is_direct:
            span.insert(0, before)
        while (after := track.get_reading(span[-1].count + 1)) and not after.is_direct:
            span.append(after)
        if not before or not after or all(other.is_pin_missing is False for other in span[1:]):
            return []
        outerness = _measure_outerness(track, before, -1), _measure_outerness(track, after, 1)
        is_out_of_order = (outerness[0] * outerness[1] > 0) == (len(span) % 2 == 0)
        if min(map(abs, outerness)) < CONFIDENT_OUTER_SCORE or not is_out_of_order:
            return []
        if self._is_known_span(range(before.count, after.count + 1), aligner):
            return []
        first = span[0]
        key = aligner.get_key(first.count)
        outside = track.get_reading(before.count - 1), track.get_reading(after.count + 1)
        if not self._has_intact_length(span, [before, after, *filter(None, outside)]):
            return [BrokenJoint(key, first)]
        if (self._chain.links or 0) % 2:
            return []
        is_even_loop = len(self._chain_map) > 0 and len(self._chain_map) % 2 == 0
        is_confirmed = first.sample_count >= Breakage.MIN_CONFIRMING_FRAMES
        return [BrokenJoint(key, first, is_confirmed, may_be_cranked=not is_even_loop)]

    def check_splice(self, splice: Splice, readings: list[Reading]) -> list[BrokenJoint]:
        """Checks a `splice` that the aligner inferred, given the `readings` of the links at it."""
        has_hidden_pin = any(
            not link.is_direct and link.is_pin_missing is not False for link in readings
        )
        # A broken joint closes when the chain stops, and one frame may then show a pin in its gap.
        sample_counts = [link.sample_count for link in readings]
        has_hidden_pin |= (
            1 in sample_counts and median(sample_counts) >= Breakage.MIN_CONFIRMING_FRAMES
        )
        if splice.added == splice.removed + 1 and has_hidden_pin:
            return [BrokenJoint(int(self._chain_map.ids[splice.first]))]
        return []

    def _locate_pins(self, frame: Observation | LoosePins) -> Floats:
        """Returns the sorted positions of all detections on the run, in pitches."""
        pitch_mm = self._chain.pitch_mm
        if isinstance(frame, Observation):
            self._last_run = frame.run
            sigma_mm = math.sqrt(2) * float(frame.run.sigmas_mm.max())
            self._noise_pitches = Breakage.NOISE_SIGMAS * sigma_mm / pitch_mm
            return np.sort(frame.detections_along_mm) / pitch_mm
        if (run := self._last_run) is None:
            return np.zeros(0)
        centers = frame.pins.centers
        distances_mm = np.abs(centers @ run.normal - run.across_mm)
        pins = centers[distances_mm < Breakage.RUN_HALF_WIDTH_PITCHES * pitch_mm]
        return np.asarray(np.sort(pins @ run.direction) / pitch_mm)

    def _add_gap(self, position: float, length: float) -> None:
        for gap in self._gaps:
            if abs(gap.length - length) < Breakage.SAME_GAP_PITCHES:
                gap.has_returned |= gap.frames_unseen > Breakage.GAP_EXIT_FRAMES
                gap.min_position = min(gap.min_position, position)
                gap.max_position = max(gap.max_position, position)
                gap.frames_unseen = 0
                return
        self._gaps.append(_Gap(length, position, position))

    def _is_known_span(self, counts: range, aligner: TrackAligner) -> bool:
        """Returns whether the map has these links in this order, and has seen a pin among them."""
        chain_map = self._chain_map
        alignment = aligner.alignment
        if alignment is None or any(count not in alignment.numbered_counts for count in counts):
            return False
        has_seen_pin = any(chain_map.state["direct"][list(map(alignment.to_number, counts[1:-1]))])
        return has_seen_pin and (chain_map.has_distinct_links or len(chain_map) % 2 == 1)

    def _has_intact_length(self, span: list[Reading], neighbours: list[Reading]) -> bool:
        pitch_mm = self._chain.pitch_mm
        length = sum(link.mm for link in span) / pitch_mm
        max_length = len(span) * max(link.mm for link in neighbours) / pitch_mm
        below, above = Breakage.SPAN_TOLERANCE_PITCHES
        return len(span) - below < length < max_length + above


def _is_gap(lengths: list[float], index: int, shortest_link: float, noise: float) -> bool:
    """Returns whether the distance at `index` is no whole number of links.

    On a slack chain, and at a cranked link, two links can each be as short as `shortest_link`. An
    adjacent outer link, with a longer inner one beyond it, shows how long two links are otherwise.
    """
    length = lengths[index]
    low, high = Breakage.GAP_RANGE_PITCHES
    min_excess = Breakage.MIN_EXCESS_PITCHES + Breakage.WEAR_PITCHES_PER_LINK * int(length)
    if not (low < length < high and length % 1 > max(min_excess, noise)):
        return False
    sides = lengths[:index][::-1][:2], lengths[index + 1 : index + 3]
    pairs = [sum(side) for side in sides if len(side) == 2 and side[0] < side[1] < low]
    shortest_pair = min(2.0, *pairs) if pairs else 2 * shortest_link
    pair_count, single_count = divmod(math.ceil(length), 2)
    shortest_span = pair_count * shortest_pair + single_count * shortest_link
    return length <= shortest_span - max(Breakage.SHORT_TOLERANCE_PITCHES, noise)


def _measure_outerness(track: Track, link: Reading, step: int) -> float:
    """Compares `link` with its neighbour at `step`, since an attachment can disguise one plate."""
    other = track.get_reading(link.count + step)
    return (link.outerness - other.outerness) / 2 if other and other.is_direct else link.outerness
