"""How much of the loop passes the camera, and the laps of a chain that never completes one.

The stroke is the stretch of chain that has been in view on the current lap. On an ordinary line it
keeps growing, so the links that are still to come are no finding. On a chain that shuttles it stops
growing. Travel within it then adds up to partial laps, which give the chain a history, and the links
outside it are reported.
"""

import math
from dataclasses import dataclass

import numpy as np

from service.geometry.types import Bools
from service.rules.conditions import Condition, Severity
from service.tracking.tracker import Tracker
from service.tracking.update import TrackUpdate

OVERDUE_LAPS = 3
OVERDUE_FAULT_SHARE = 0.25  # of the links: with more of them overdue, the health is unknown
# A partial lap is at least a lap's travel, and more than jogging a chain into position takes.
_PARTIAL_LAP_STROKES = 4
_MIN_PARTIAL_LAP_PITCHES = 50
_MIN_MISSED_PITCHES = 0.2  # less is the noise of two positions
_PROGRESS_PITCHES = 1.0  # by which the stroke must grow to show that the chain is advancing


@dataclass
class CoverageState:
    ahead_pitches: float = 0.0  # from the station to one end of the stroke
    behind_pitches: float = 0.0  # and to the other
    settled_stroke_pitches: float = 0.0  # the stroke when it last grew by `_PROGRESS_PITCHES`
    repeated_pitches: float = 0.0  # the travel since then
    partial_lap_count: int = 0  # since the whole loop last passed
    partial_stroke_pitches: float = 0.0  # the stroke of the latest of them
    has_completed_lap: bool = False  # the whole loop has passed at some time

    @property
    def stroke_pitches(self) -> float:
        return self.ahead_pitches + self.behind_pitches

    def start_lap(self) -> None:
        self.ahead_pitches = self.behind_pitches = 0.0
        self.settled_stroke_pitches = self.repeated_pitches = 0.0


class CoverageMonitor:
    def __init__(self, state: CoverageState, tracker: Tracker) -> None:
        self._state = state
        self._tracker = tracker
        self._ids = tracker.chain_map.ids
        self._expected_position: float | None = None  # from the last identified one, and the moves

    def add_frame(self, update: TrackUpdate, distance_pitches: float) -> float:
        """Adds the frame's travel, and appends a partial lap to `update.laps` if one has ended.

        `distance_pitches` is unsigned and, unlike the frame's move, free of vibration. Returns the
        distance in pitches that was not counted during an interruption which this frame ends.
        """
        state = self._state
        tracker = self._tracker
        link_count = len(tracker.chain_map)
        missed_pitches = self._find_missed_move(update.move_pitches)
        self._extend_stroke(update, update.move_pitches + missed_pitches, distance_pitches)
        stroke_pitches = state.stroke_pitches
        if stroke_pitches >= (link_count or state.partial_stroke_pitches + tracker.lap_pitches):
            state.partial_lap_count = 0
            state.has_completed_lap |= tracker.chain_map.is_complete
            if update.laps and link_count:
                state.start_lap()
        if state.repeated_pitches >= max(
            tracker.lap_pitches, _PARTIAL_LAP_STROKES * stroke_pitches, _MIN_PARTIAL_LAP_PITCHES
        ):
            state.partial_lap_count += 1
            state.partial_stroke_pitches = stroke_pitches
            state.start_lap()
            update.laps.append(tracker.end_partial_lap())
        return abs(missed_pitches)

    def compute_coverage(self, is_measured: Bools) -> float | None:
        """Returns the share of the links that are measured and not overdue, if their count is known.

        `is_measured` (links,) says which links have a reading.
        """
        chain_map = self._tracker.chain_map
        if not len(chain_map):
            return None
        is_current: Bools = is_measured & (chain_map.state["owed"] < OVERDUE_LAPS)
        current_count = float(np.count_nonzero(is_current))
        if self._state.has_completed_lap and self._state.partial_lap_count >= OVERDUE_LAPS:
            current_count = min(current_count, round(self._state.partial_stroke_pitches))
        return current_count / len(chain_map)

    def get_conditions(self, coverage: float | None) -> list[Condition]:
        """Returns the finding on the links outside the stroke, given `compute_coverage`'s result.

        Links that have never passed are a fault after one partial lap. Those that passed on an
        earlier, whole lap become overdue like any others.
        """
        state = self._state
        if state.partial_lap_count < (OVERDUE_LAPS if state.has_completed_lap else 1):
            return []
        link_count = len(self._tracker.chain_map)
        severity: Severity = "fault"
        if coverage is None:
            subject = f"only {state.partial_stroke_pitches:.0f} links of a loop of unknown length"
        elif coverage == 1 or state.partial_stroke_pitches >= link_count:
            return []
        else:
            subject = f"only {round(coverage * link_count)} of {link_count} links ({coverage:.0%})"
            if state.has_completed_lap and 1 - coverage <= OVERDUE_FAULT_SHARE:
                severity = "warning"
        message = (
            f"the chain runs back and forth, and {subject} are measured: run it a whole lap, or "
            'set chain.travel = "shuttle" and inspect the others by hand'
        )
        return [Condition(kind="unmeasured", severity=severity, message=message)]

    def _find_missed_move(self, move_pitches: float) -> float:
        """Returns the least move that explains the position, once links are identified again.

        A shuttle that loses its count at one end of each stroke would otherwise seem to advance.
        """
        chain_map = self._tracker.chain_map
        position = self._tracker.position
        expected = self._expected_position if chain_map.ids is self._ids else None
        self._ids = chain_map.ids
        if expected is not None:
            expected -= move_pitches
        self._expected_position = expected if position is None else position
        if expected is None or position is None:
            return 0.0
        missed_pitches = math.remainder(expected - position, len(chain_map))
        return missed_pitches if abs(missed_pitches) >= _MIN_MISSED_PITCHES else 0.0

    def _extend_stroke(
        self, update: TrackUpdate, move_pitches: float, distance_pitches: float
    ) -> None:
        state = self._state
        counts = update.counts
        half_view_pitches = 0.0 if counts is None else float(counts[-1] - counts[0]) / 2
        state.ahead_pitches = max(state.ahead_pitches - move_pitches, half_view_pitches)
        state.behind_pitches = max(state.behind_pitches + move_pitches, half_view_pitches)
        state.repeated_pitches += distance_pitches
        if state.stroke_pitches >= state.settled_stroke_pitches + _PROGRESS_PITCHES:
            state.settled_stroke_pitches = state.stroke_pitches
            state.repeated_pitches = 0.0
