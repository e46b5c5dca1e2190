"""Estimates a frame's move up to whole pitches, and the counts of its pins under that move.

The sources are, in this order: a pin that is on the trail; the plates; and a new pin, which is
assumed to lie whole pitches from the trail. Moves and positions are in pitches.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import median

import numpy as np

from service.geometry.close_up import CloseUp
from service.geometry.types import Floats, Ints
from service.tracking.parameters import Following, Odometry
from service.tracking.pin_trail import PinTrail, Span
from service.tracking.plate_follower import PlateFollower, PlateMatch
from service.tracking.view import RunView

_NO_COUNTS: Ints = np.zeros(0, np.int64)


class _Source(Enum):
    KNOWN_PIN = auto()
    PLATES = auto()
    NOMINAL_PITCH = auto()


@dataclass(frozen=True)
class MoveEstimate:
    move: float
    source: _Source
    positions: Floats  # of the frame's pins
    counts: Ints
    match: PlateMatch | None
    is_run: bool = True


class MoveEstimator:
    """`expected` is the move at the previous speed, and `has_bolts` that a pin may be a bolt."""

    def __init__(self, view: RunView, pitch_mm: float) -> None:
        self._view = view
        self._plates = PlateFollower(pitch_mm)
        self._trail: PinTrail | None = None
        self._unpinned_travel = 0.0  # by the plates, since a pin was last seen

    @property
    def is_contradicted(self) -> bool:
        """Whether the plates mostly do not move as the pins seem to."""
        return self._plates.agreement_rate < Following.MIN_AGREEMENT_RATE

    def clear_trail(self) -> None:
        self._trail = None

    def estimate_run_move(
        self,
        positions: Floats,
        pitch_offsets: Ints,
        close_up: CloseUp | None,
        expected: float | None,
        has_bolts: bool,
    ) -> MoveEstimate:
        match = self._match_plates(close_up)
        if (trail := self._trail) is None:
            return MoveEstimate(0.0, _Source.NOMINAL_PITCH, positions, pitch_offsets, match)
        if self._view.is_short:
            index, estimate = self._follow_pin(trail, positions, match, expected, has_bolts)
            counts = pitch_offsets - pitch_offsets[index] + estimate.counts[0]
            return replace(estimate, positions=positions, counts=counts)
        first_count = median((trail.interpolate_counts(positions) - pitch_offsets).tolist())
        counts = pitch_offsets + round(first_count)
        move = first_count - round(first_count)
        return MoveEstimate(move, _Source.NOMINAL_PITCH, positions, counts, match)

    def estimate_loose_move(
        self, positions: Floats, close_up: CloseUp | None, expected: float | None, has_bolts: bool
    ) -> MoveEstimate | None:
        """Returns None if neither the pins at `positions` nor the plates can be followed."""
        trail = self._trail
        assert trail is not None
        match = self._match_plates(close_up)
        plate_move = self._find_plate_move(match, expected)
        if len(positions):
            _, estimate = self._follow_pin(trail, positions, match, expected, has_bolts)
            is_supported = _is_steady(estimate.move, expected) or _is_steady(
                estimate.move, plate_move
            )
            if not self._view.is_short:
                is_slow = abs(estimate.move) < Odometry.MAX_SLOW_MOVE_PITCHES
                return replace(estimate, is_run=False) if is_supported and is_slow else None
            if is_supported or not has_bolts:
                return self._add_other_pins(trail, estimate, positions, has_bolts)
        if plate_move is None:
            return None
        return MoveEstimate(plate_move, _Source.PLATES, np.zeros(0), _NO_COUNTS, match, False)

    def apply_move(
        self, estimate: MoveEstimate, whole_pitches: int | None
    ) -> tuple[float, float, list[Span]]:
        """Accepts `estimate` with `whole_pitches` more; None starts a new count.

        Returns the distance moved, the count at the station, and the spans that are now measured.
        """
        trail = self._trail
        positions = estimate.positions
        counts = estimate.counts - (whole_pitches or 0)
        source = estimate.source if whole_pitches == 0 else _Source.NOMINAL_PITCH
        distance = estimate.move + (whole_pitches or 0)
        if trail and source is _Source.NOMINAL_PITCH:
            distance = trail.measure_move(positions, counts) or distance
        self._plates.add_move(estimate.match, distance, source is _Source.KNOWN_PIN)
        if source is _Source.PLATES:
            self._unpinned_travel += distance
        sigma = math.hypot(
            Following.TRAIL_SIGMA_PITCHES, self._plates.compute_sigma(self._unpinned_travel)
        )
        spans = []
        if trail is None or whole_pitches is None or (estimate.is_run and not self._view.is_short):
            trail = self._trail = PinTrail(positions, counts)
        else:
            trail.move_pins(distance)
            is_measured = source is not _Source.NOMINAL_PITCH and self._view.is_short
            spans = trail.add_pins(
                positions, counts, estimate.is_run, sigma if is_measured else None
            )
        if len(positions):
            self._unpinned_travel = 0.0
        return distance, float(trail.interpolate_counts(0.0)), spans

    def _match_plates(self, close_up: CloseUp | None) -> PlateMatch | None:
        view = self._view
        if close_up is None or not view.is_short:
            return None
        return self._plates.match_frame(close_up, view.middle_mm, view.axis, view.window)

    def _find_plate_move(self, match: PlateMatch | None, expected: float | None) -> float | None:
        is_trusted = self._plates.agreement_rate >= Following.TRUSTED_AGREEMENT_RATE
        return match.find_move(expected or 0.0) if match and is_trusted else None

    def _follow_pin(
        self,
        trail: PinTrail,
        positions: Floats,
        match: PlateMatch | None,
        expected: float | None,
        has_bolts: bool,
    ) -> tuple[int, MoveEstimate]:
        """Returns the index of the pin that fits the trail best, and the estimate from it alone."""
        plate_move = self._find_plate_move(match, expected)
        likely_move = (expected or 0.0) if plate_move is None else plate_move
        candidates = [trail.find_nearest(position - likely_move) for position in positions.tolist()]
        index = min(range(len(positions)), key=lambda index: abs(candidates[index][1]))
        count, error = candidates[index]
        position = float(positions[index]) - likely_move
        move = likely_move + error
        source = _Source.KNOWN_PIN
        if abs(error) > (0.5 if plate_move is None else Following.PIN_TOLERANCE_PITCHES):
            new_count = trail.find_count(position, may_be_broken=not has_bolts)
            # A false match must not become a long joint, so the speed has to confirm it.
            if (
                new_count is not None
                and plate_move is not None
                and _is_steady(plate_move, expected)
            ):
                count, move, source = new_count, plate_move, _Source.PLATES
            else:
                fractional_count = float(trail.interpolate_counts(position))
                count = round(fractional_count)
                move = likely_move + fractional_count - count
                source = _Source.NOMINAL_PITCH
        return index, MoveEstimate(move, source, positions[[index]], np.array([count]), match)

    def _add_other_pins(
        self, trail: PinTrail, estimate: MoveEstimate, positions: Floats, has_bolts: bool
    ) -> MoveEstimate:
        pins = {
            count: position
            for position in positions.tolist()
            if (count := trail.find_count(position - estimate.move, not has_bolts)) is not None
        }
        pins[int(estimate.counts[0])] = float(estimate.positions[0])
        counts = sorted(pins)
        positions = np.array([pins[count] for count in counts])
        return replace(estimate, positions=positions, counts=np.array(counts), is_run=False)


def _is_steady(move: float, expected: float | None) -> bool:
    return expected is not None and abs(move - expected) < Odometry.STEADY_TOLERANCE_PITCHES
