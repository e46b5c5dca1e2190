"""Decides whether the camera sees the chain, and how long the line may run while it does not."""

import math
from dataclasses import dataclass

from service.config.chain import Chain
from service.config.limits import Limits
from service.geometry.problems import Cause, Problem, ProblemKind
from service.rules.conditions import Condition, FaultKind, create_fault
from service.rules.frame_summary import FrameSummary
from service.rules.motion import MIN_SPEED_PITCHES_S, Travel
from service.rules.running_input import RunningInput

VALID_S = 2.0  # for which a valid frame counts as evidence
_CAMERA_OPEN_S = 5.0  # extra time for the first frame
_TOP_SPEED_WINDOW_PITCHES = 200  # of slower travel, over which a higher speed is forgotten
_MEASUREMENT_FAULTS = "wrong_scale", "slack_chain"  # the chain is in view, but not measurable
_VISIBILITY_FAULTS = "cannot_see", "dark", "glare", "blur"
_UNUSABLE = ProblemKind.FROZEN, ProblemKind.BAD_INPUT  # such a frame counts as no frame


@dataclass
class WatchdogState:
    occluded_s: float = 0.0  # for which frames have shown no chain while the line may have run
    is_source_lost: bool = False  # the fault is for missing frames, and for nothing else
    pitch_duration_s: float | None = None  # at the highest recent speed


class Watchdog:
    """Raises a fault after `VALID_S` without frames, or after `occlusion_timeout_s` of frames that
    show no chain. The time for which the PLC reports a stopped line does not count towards that."""

    def __init__(
        self, state: WatchdogState, chain: Chain, limits: Limits, active: list[Condition]
    ) -> None:
        self.state = state
        self.set_limits(chain, limits)
        self.valid_at_s = -math.inf
        self.problem: Problem | None = None  # of the newest frame
        self.cause: Cause | None = None  # the latest since a valid frame
        self._running = RunningInput(active)
        self._pitch_travel = Travel()  # since the last whole pitch
        self._frame_at_s = -math.inf
        self._frame_due_s = math.inf
        self._now_s: float | None = None
        restored = [condition for condition in active if condition.kind in _VISIBILITY_FAULTS]
        self._fault: FaultKind | None = "cannot_see" if restored else None
        self._reason: Problem | str = restored[0].message if restored else ""
        # After a crash the alarms are newer than `state`, so they take precedence.
        if restored and not state.is_source_lost:
            state.occluded_s = max(state.occluded_s, self.occlusion_timeout_s)
        elif self._is_timed_out and all(condition.severity != "fault" for condition in active):
            state.occluded_s = 0.0

    def set_limits(self, chain: Chain, limits: Limits) -> None:
        self._chain = chain
        self._limits = limits

    def expect_frames(self, from_s: float) -> None:
        """Sets the deadline for the first frame."""
        if self._frame_at_s < 0:
            self._frame_due_s = min(self._frame_due_s, from_s + _CAMERA_OPEN_S)

    def mark_source_lost(self) -> None:
        """Expires the last frame at once, since no other can follow for now."""
        self.valid_at_s = self._frame_at_s = self._frame_due_s = -math.inf

    def set_running(self, running: bool, now_s: float) -> None:
        self._running.set_running(running, now_s)

    def add_travel(self, travel: Travel, now_s: float) -> None:
        """Checks the PLC's report against `travel`, and learns the chain's speed from it."""
        self._running.add_travel(travel, now_s)
        duration_s = self._pitch_travel.duration_s + travel.duration_s
        pitches = self._pitch_travel.pitches + travel.pitches
        self._pitch_travel = Travel(duration_s, pitches)
        if pitches >= 1:
            self._pitch_travel = Travel()
            pitch_s = duration_s / pitches
            if (known_s := self.state.pitch_duration_s) is not None and known_s < pitch_s:
                pitch_s = known_s + (pitch_s - known_s) / _TOP_SPEED_WINDOW_PITCHES
            self.state.pitch_duration_s = pitch_s

    def add_frame(self, frame: FrameSummary, arrived_s: float) -> None:
        self.problem = frame.problem
        if frame.has_problem(*_UNUSABLE):
            self._frame_due_s = min(self._frame_due_s, arrived_s + VALID_S)
            return
        self._frame_at_s = arrived_s
        self._frame_due_s = arrived_s + VALID_S
        if frame.problem:
            self.cause = frame.problem.kind.cause or self.cause
            return
        if self.is_chain_visible(arrived_s):  # one valid frame alone could be chance
            self.state.occluded_s = 0.0
            self._fault = self.cause = None
        self.valid_at_s = arrived_s

    def is_chain_visible(self, now_s: float) -> bool:
        return now_s - self.valid_at_s <= VALID_S

    def is_idle(self, now_s: float) -> bool:
        return now_s < self.idle_until_s

    @property
    def idle_until_s(self) -> float:
        """The time until which the line counts as stopped on the PLC's report."""
        return self._running.idle_until_s

    @property
    def occlusion_timeout_s(self) -> float:
        """`blind_s`, or the time that `blind_pitches` take at the top speed if that is longer.

        The top speed is the higher of the stated one and the highest that was recently measured.
        """
        durations_s = [] if self.state.pitch_duration_s is None else [self.state.pitch_duration_s]
        if max_speed_mm_s := self._chain.max_speed_mm_s:
            durations_s.append(self._chain.pitch_mm / max_speed_mm_s)
        pitch_s = min(min(durations_s, default=0.0), 1 / MIN_SPEED_PITCHES_S)
        return max(self._limits.blind_s, self._limits.blind_pitches * pitch_s)

    @property
    def has_fault(self) -> bool:
        return self._fault is not None

    @property
    def is_fault_from_moved_camera(self) -> bool:
        return self._reason == Problem(ProblemKind.CAMERA_MOVED)

    @property
    def permit_until_s(self) -> float:
        """The time at which the lack of valid frames ends the permit, if no more input comes."""
        if self._now_s is None or self._fault:
            return -math.inf
        start_s = max(self.idle_until_s, self._now_s)
        remaining_s = self.occlusion_timeout_s - self.state.occluded_s
        return min(self._frame_at_s + VALID_S, start_s + remaining_s)

    def get_input_conditions(self) -> list[Condition]:
        """Returns the warning that the PLC's `running` input is wrong, if it is."""
        return self._running.get_conditions()

    def update_faults(self, now_s: float, source_problem: str | None) -> list[Condition]:
        """Advances the timers to `now_s` and returns the fault, if any. Call it on every step."""
        elapsed_s = 0.0 if self._now_s is None or self._frame_at_s < 0 else now_s - self._now_s
        self._now_s = now_s
        if (self.problem or self.valid_at_s < self._frame_at_s) and not self.is_idle(now_s):
            self.state.occluded_s += elapsed_s
        if now_s > self._frame_due_s:
            unusable = self.problem if self.problem and self.problem.kind in _UNUSABLE else None
            self._fault = "cannot_see"
            self._reason = source_problem or unusable or "no frames are coming"
        elif self._is_timed_out:
            if self.problem and not self._fault:
                self._fault = self.cause if self.cause in _MEASUREMENT_FAULTS else "cannot_see"
            self._reason = self.problem or self._reason
        elif self._fault and self.is_idle(now_s) and now_s - self._frame_at_s < VALID_S:
            self._fault = None  # the camera is back, and a stopped line may be dark
        elif self._fault and self._frame_at_s > 0:
            self._reason = self.problem or self._reason
        self.state.is_source_lost = self.has_fault and not self._is_timed_out
        return [create_fault(self._fault, str(self._reason))] if self._fault else []

    @property
    def _is_timed_out(self) -> bool:
        return self.state.occluded_s >= self.occlusion_timeout_s
