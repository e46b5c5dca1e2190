"""Rejects frames that are valid on their own, but do not show the chain that the line monitors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from service.geometry.problems import Problem, ProblemKind
from service.rules.conditions import Condition
from service.rules.frame_summary import FrameSummary
from service.rules.lone_pins import LonePinCheck
from service.tracking.observation import LoosePins, Observation

_MAX_SHIFT_PITCHES = 0.5
_MAX_ROTATION_RAD = math.radians(3)
_AVERAGED_FRAMES = 20
_MAX_TWO_RUNS_SHARE = 0.2
_MIN_PIN_COUNT = 3
_MIN_MOVE_PITCHES = 0.05  # in one frame, before the pin count is learned from it
_CAMERA_MOVED = Problem(ProblemKind.CAMERA_MOVED)


@dataclass
class ViewState:
    """What the camera's view is expected to show."""

    pin_count: float | None = None  # running mean while the chain moves
    home: list[float] | None = None  # a point on the run and its normal, as first seen
    pose: list[float] | None = None  # of the calibration in which `home` is given
    run_px: list[float] | None = None  # `chain.run_px` when `home` was found


class FrameValidator:
    def __init__(self, state: ViewState, pitch_mm: float, active: list[Condition]) -> None:
        self._state = state
        self._pitch_mm = pitch_mm
        self._two_runs_share = 0.0
        self._lone_pins = LonePinCheck(pitch_mm)
        self.has_camera_moved = any(condition.kind == "camera_moved" for condition in active)

    def validate_frame(self, frame: FrameSummary) -> FrameSummary:
        """Returns `frame`, with a problem if it is rejected.

        A rejected frame keeps its observation only if that is of the monitored run.
        """
        if frame.has_two_runs or frame.observation:
            self._two_runs_share += (frame.has_two_runs - self._two_runs_share) / _AVERAGED_FRAMES
        if (observation := frame.observation) is None:
            return replace(frame, problem=None) if self._is_between_links(frame) else frame
        if self._two_runs_share > _MAX_TWO_RUNS_SHARE:  # one is covered, and either could be
            return FrameSummary(Problem(ProblemKind.TWO_RUNS))
        if frame.problem:
            return frame
        pin_count = _count_pins(observation)
        is_short_view = self._is_short_view(observation)
        self._lone_pins.add_run(observation.run)
        if pin_count >= _MIN_PIN_COUNT or is_short_view:
            is_shifted, is_rotated = self._compare_with_home(observation)
            is_rotated &= pin_count >= _MIN_PIN_COUNT  # a lone link turns with any kink
            self.has_camera_moved = is_shifted or is_rotated
            if is_rotated and not is_shifted:  # it could also be the flank of a kink
                run = replace(observation.run, bend_pitches=math.inf)
                return FrameSummary(_CAMERA_MOVED, replace(observation, run=run, spacings=None))
        if self.has_camera_moved:
            return FrameSummary(_CAMERA_MOVED)
        if pin_count < self._required_pin_count and not is_short_view:
            return replace(frame, problem=Problem(ProblemKind.TOO_FEW_PINS, (pin_count,)))
        return frame

    def update_pin_count(
        self, observation: Observation, moved_pitches: float, is_short_view: bool
    ) -> None:
        """Weights the frame by the chain's travel, so that a loose plate in view teaches nothing."""
        pin_count = _count_pins(observation)
        mean = self._state.pin_count
        if is_short_view:  # a guard may be the cause, which the calibration does not show
            self._state.pin_count = _MIN_PIN_COUNT
            return
        if mean is None and abs(moved_pitches) < _MIN_MOVE_PITCHES:
            return
        mean = max(pin_count, _MIN_PIN_COUNT + 1) if mean is None else mean
        self._state.pin_count = mean + (pin_count - mean) * min(abs(moved_pitches) / 4, 0.2)

    def reset_home(self) -> None:
        self._state.home = None
        self.has_camera_moved = False

    @property
    def _required_pin_count(self) -> float:
        mean = self._state.pin_count
        return _MIN_PIN_COUNT if mean is None else min(mean - 1, max(_MIN_PIN_COUNT, mean / 2))

    def _is_short_view(self, frame: Observation | LoosePins) -> bool:
        is_learned = (self._state.pin_count or math.inf) <= _MIN_PIN_COUNT
        return is_learned or bool(frame.close_up and frame.close_up.is_short)

    def _is_between_links(self, frame: FrameSummary) -> bool:
        """A short view shows no whole link for a part of each pitch, and a chain may stop there."""
        pins = frame.loose_pins
        if pins is None or self.has_camera_moved or not self._is_short_view(pins):
            return False
        return self._lone_pins.check_pins(pins.pins, *np.reshape(self._state.home or [], (-1, 2)))

    def _compare_with_home(self, observation: Observation) -> tuple[bool, bool]:
        """Returns whether the run has shifted, and whether it has rotated."""
        run = observation.run
        middle = run.direction * run.along_mm.mean() + run.normal * run.across_mm
        if self._state.home is None:
            self._state.home = [*middle.tolist(), *run.normal.tolist()]
        point, normal = np.reshape(self._state.home, (2, 2))
        is_shifted = abs((middle - point) @ normal) > _MAX_SHIFT_PITCHES * self._pitch_mm
        return bool(is_shifted), bool(abs(run.direction @ normal) > _MAX_ROTATION_RAD)


def _count_pins(observation: Observation) -> int:
    """Counts the pins that the run spans, hidden ones included."""
    return int(observation.run.pitch_offsets[-1]) + 1
