"""The one definition of a moving and a stationary chain, and of its travel."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

# A speed estimate cannot tell creep from noise, so motion is judged by steps of displacement.
_STEP_PITCHES = 0.04
MIN_SPEED_PITCHES_S = 0.008  # a slower chain gains distance, but no run time
_MAX_STEP_S = _STEP_PITCHES / MIN_SPEED_PITCHES_S
_MIN_TIMEOUT_S = 0.25
_TIMEOUT_STEPS = 1.5
_MAX_VIBRATION_PITCHES = 2 * _STEP_PITCHES  # in one frame

MotionState = Literal["running", "stopped", "unknown"]


@dataclass(frozen=True)
class Motion:
    at_s: float = -math.inf  # arrival of the newest frame that showed the run
    speed_mm_s: float | None = None  # positive while the link numbers at the station fall
    forward: int = 1  # the sign of that speed in which the chain mostly runs
    position: float | None = None  # the link number at the station, while identity is certain
    links: int = 0
    state: MotionState = "unknown"
    is_short_view: bool = False  # so that counting needs frames at short intervals

    @property
    def is_moving(self) -> bool:
        return self.state == "running"

    @property
    def is_stationary(self) -> bool:
        """True only while frames show a chain at rest."""
        return self.state == "stopped"

    def to_unknown(self) -> Self:
        """Returns the motion during a gap in the frames, in which the chain may do anything."""
        return replace(self, speed_mm_s=None, state="unknown")


class Travel(NamedTuple):
    """What one frame adds to the chain's run time and distance. Neither is negative."""

    duration_s: float = 0.0
    pitches: float = 0.0


class MotionDetector:
    """The chain moves from its second step in one direction until the next step is overdue."""

    def __init__(self) -> None:
        self._pending_pitches = 0.0
        self._unconfirmed_pitches = 0.0  # the first step in a direction, which may be vibration
        self._step_pitches = 0.0
        self._step_at_s = -math.inf
        self._move_pitches = 0.0  # of the newest frame
        self._frame_at_s = -math.inf
        self._moving_until_s = -math.inf

    def add_displacement(self, pitches: float, now_s: float) -> Travel:
        """Adds the signed displacement since the previous frame that showed the run."""
        gap_s = now_s - self._frame_at_s
        self._frame_at_s = now_s
        self._move_pitches = pitches
        self._pending_pitches += pitches
        # A long gap, as while a narrow view shows one pin, is run time if the travel accounts for it.
        is_continuous = gap_s <= max(abs(pitches), _STEP_PITCHES) / MIN_SPEED_PITCHES_S
        distance_pitches = 0.0
        if abs(self._pending_pitches) >= _STEP_PITCHES:
            interval_s = now_s - self._step_at_s
            distance_pitches = self._end_step(now_s)
            if distance_pitches and is_continuous and interval_s - gap_s <= _MAX_STEP_S:
                timeout_s = _TIMEOUT_STEPS * min(interval_s, _MAX_STEP_S)
                self._moving_until_s = now_s + max(timeout_s, _MIN_TIMEOUT_S)
        return Travel(gap_s if is_continuous and self.is_moving(now_s) else 0.0, distance_pitches)

    def is_moving(self, now_s: float) -> bool:
        return now_s < self._moving_until_s

    def get_state(self, is_counted: bool) -> MotionState:
        """Returns the state at the newest frame. `is_counted` says that its displacement is known."""
        if self.is_moving(self._frame_at_s):
            return "running"
        is_at_rest = is_counted and abs(self._move_pitches) <= _MAX_VIBRATION_PITCHES
        return "stopped" if is_at_rest else "unknown"

    def _end_step(self, now_s: float) -> float:
        """Returns the distance in pitches that the step confirms, which is 0 at a reversal."""
        step_pitches = self._pending_pitches
        distance_pitches = 0.0
        if step_pitches * self._step_pitches > 0:
            distance_pitches = self._unconfirmed_pitches + abs(step_pitches)
        self._unconfirmed_pitches = 0.0 if distance_pitches else abs(step_pitches)
        self._step_pitches = step_pitches
        self._step_at_s = now_s
        self._pending_pitches = 0.0
        return distance_pitches
