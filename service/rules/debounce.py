"""Delays a condition until it has held for `hold_s` and, on a moving chain, for some travel."""

import math

from service.rules.conditions import Condition, Severity
from service.rules.motion import MotionDetector
from service.tracking.tracker import Tracker

_MAX_DELAY_LAPS = 0.5  # on a short, fast loop, a worn section must not come round during the delay
_MIN_DELAY_PITCHES = 12
_MIN_HOLD_PITCHES = 1.0  # in `hold_s`, a slow chain would show only one view of the same link
_CONFIRMED = -math.inf, 0.0


class Debounce:
    def __init__(self, hold_s: float, tracker: Tracker, active: list[Condition]) -> None:
        """The `active` conditions count as confirmed already."""
        self.hold_s = hold_s
        self._tracker = tracker
        self._motion = MotionDetector()
        self._travel_pitches = tracker.travel_pitches
        self._distance_pitches = 0.0
        # The time and the distance at which each condition began to hold.
        self._starts: dict[tuple[str, Severity], tuple[float, float]] = {
            (condition.kind, condition.severity): _CONFIRMED for condition in active
        }

    def has_held(self, kind: str, severity: Severity, now_s: float) -> bool:
        if (start := self._starts.get((kind, severity))) is None:
            return False
        if start is _CONFIRMED or not self.hold_s:
            return True
        start_s, start_pitches = start
        pitches = self._distance_pitches - start_pitches
        if pitches >= max(_MAX_DELAY_LAPS * self._tracker.lap_pitches, _MIN_DELAY_PITCHES):
            return True
        is_creeping = pitches < _MIN_HOLD_PITCHES and self._motion.is_moving(now_s)
        return now_s - start_s >= self.hold_s and not is_creeping

    def confirm_conditions(self, conditions: list[Condition], now_s: float) -> list[Condition]:
        """Takes all conditions that hold now, and returns those that have held long enough."""
        move_pitches = self._tracker.travel_pitches - self._travel_pitches
        self._travel_pitches = self._tracker.travel_pitches
        self._distance_pitches += self._motion.add_displacement(move_pitches, now_s).pitches
        keys = [(condition.kind, condition.severity) for condition in conditions]
        self._starts = {key: self._starts.get(key, (now_s, self._distance_pitches)) for key in keys}
        self._starts |= {key: _CONFIRMED for key in keys if self.has_held(*key, now_s)}
        return [c for c in conditions if self._starts[c.kind, c.severity] is _CONFIRMED]
