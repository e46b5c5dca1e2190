"""Keeps the lengths of an offset chain continuous when the camera is knocked or recalibrated.

Nothing in a frame of offset chain gives the scale. But wear is slow, so if all links change at
once, the view has changed. The scenery confirms that the camera has moved, and the links themselves
measure by how much. Growth beyond what the scenery's move explains could be tension or damage.
"""

import math
from dataclasses import dataclass

from service.geometry.sway import WINDOW_PITCHES, SwayAverage, SwayMean
from service.tracking.scenery import Pose

MAX_KNOCK_PCT = 1.5  # a greater change of pose also distorts the plane
_MIN_KNOCK_PCT = 0.2  # to be suspected from the links alone
_MIN_SIGNIFICANT_PCT = 0.05
_TRIGGER_SIGMAS = 3
_TRIGGER_PITCHES = 2  # over which the links' excess is smoothed
_DECISION_PITCHES = 24  # after which an unconfirmed step is a fault, or is dismissed
_RELIABLE_PITCHES = WINDOW_PITCHES / 2
_DISARMED_LAPS = 1.5
_MAX_RESTARTS = 3  # of one step; a camera that keeps moving must not absorb wear


@dataclass
class KnockState:
    """Elongations are those of the whole chain, in percent, after `compensation_pct`."""

    compensation_pct: float = 0.0  # by which everything looks larger than it did at first
    calibration_pct: float = 0.0  # `compensation_pct` when the calibration was made
    calibration_sigma_pct: float = 0.0
    level_pct: float | None = None  # the elongation, averaged over sway; held during a step
    level_sigma_pct: float = 0.0
    # The step that is being measured, if any:
    step_pct: float | None = None
    is_step_confirmed: bool = False
    is_step_calibration: bool = False
    max_step_pct: float = 0.0  # that the scenery's moves explain

    def start_new_calibration(self) -> None:
        if self.level_pct is None:
            self.compensation_pct = self.calibration_pct = self.calibration_sigma_pct = 0.0
        else:
            self.step_pct = self.step_pct or 0.0
            self.is_step_confirmed = self.is_step_calibration = True


class KnockCompensator:
    def __init__(self, state: KnockState, sway_sigma_pct: float, had_fault: bool) -> None:
        self._state = state
        self._sway_sigma_pct = sway_sigma_pct
        self._average = SwayAverage(sway_sigma_pct)
        self._mean: SwayMean | None = None
        self._update_at_pitches = 0.0
        self._excess_pct = 0.0
        self._disarmed_pitches = 0.0
        self._restart_count = 0
        self._is_suspect = False
        self._step_threshold_pct = self._threshold_pct
        self.has_fault = had_fault and state.step_pct is not None
        self.added_sigma_pct = 0.0  # of the steps that have ended; the caller resets it

    @property
    def total_pct(self) -> float:
        """By how much a length in the next frame is too long."""
        return self._state.compensation_pct + (self._state.step_pct or 0.0)

    def handle_pose(self, pose: Pose, frame_pct: float, max_growth_pct: float) -> None:
        """`frame_pct` is the elongation of the frame that shows `pose`, without compensation.

        `max_growth_pct` is the most that a `Pose.MOVED` explains.
        """
        state = self._state
        is_new = pose in (Pose.SUSPECT, Pose.MOVED) and not self._is_suspect
        self._is_suspect = pose is Pose.SUSPECT
        if state.level_pct is None:
            return
        if is_new and self._restart_count < _MAX_RESTARTS:
            self._restart_count += 1
            self._start_step()
            step_pct = frame_pct - state.compensation_pct - state.level_pct
            state.step_pct = min(max(step_pct, -MAX_KNOCK_PCT), MAX_KNOCK_PCT)
        elif state.is_step_calibration and not self._mean:
            state.step_pct = frame_pct - state.compensation_pct - state.level_pct
        if pose is Pose.MOVED and state.step_pct is not None:
            state.is_step_confirmed = True
            state.max_step_pct += min(max_growth_pct, MAX_KNOCK_PCT)

    def add_elongation(
        self, pct: float, move_pitches: float, held_pct: float | None, lap_pitches: int
    ) -> None:
        """Takes the chain's elongation as one frame shows it, after `total_pct`.

        `held_pct` is the most that laps have shown, or None unless the links are identified.
        `lap_pitches` is 0 while the loop's length is unknown.
        """
        state = self._state
        self._disarmed_pitches -= abs(move_pitches)
        if state.step_pct is None and held_pct is not None and self._is_sudden(pct, held_pct):
            self._start_step()
        pct += state.step_pct or 0.0
        if (
            state.level_pct is not None
            and state.step_pct is not None
            and not (state.is_step_confirmed or self._is_suspect)
            and pct - state.level_pct > MAX_KNOCK_PCT
        ):
            if not self.has_fault:  # a defect, which must not be compensated
                self.dismiss_step(lap_pitches)
            return
        self._average.add_value(pct, move_pitches)
        pitches = self._average.travel_pitches
        if pitches < self._update_at_pitches:
            return
        self._update_at_pitches = pitches + min(pitches / 2, _DECISION_PITCHES / 4)
        self._mean = mean = self._average.compute_mean(lap_pitches)
        if state.step_pct is not None:
            self._update_step(mean, lap_pitches)
        elif mean.pitches >= _RELIABLE_PITCHES:
            state.level_pct = mean.mean
            state.level_sigma_pct = mean.sigma
        elif state.level_pct is None or state.level_sigma_pct >= self._sway_sigma_pct / 2:
            state.level_pct = mean.mean  # of what may be half a cycle of sway
            state.level_sigma_pct = max(mean.sigma, self._sway_sigma_pct / 2)

    def accept_step(self) -> None:
        """Keeps the compensation of an open step, whose size other evidence is about to settle."""
        if (state := self._state).step_pct is not None:
            sigma_pct = self._mean.sigma if self._mean else self._sway_sigma_pct
            is_measured = state.is_step_confirmed and not self.has_fault
            self._end_step(sigma_pct if is_measured else abs(state.step_pct))

    def dismiss_step(self, lap_pitches: int) -> None:
        """Takes the lengths as they are measured."""
        state = self._state
        if state.step_pct is not None and (self.has_fault or not state.is_step_confirmed):
            self._clear_step()
            self._disarmed_pitches = _DISARMED_LAPS * (lap_pitches or WINDOW_PITCHES)

    def reset_level(self) -> None:
        """Starts afresh after work on the chain."""
        self.accept_step()
        self._state.level_pct = None
        self._restart_average()

    def _is_sudden(self, pct: float, held_pct: float) -> bool:
        level_pct = self._state.level_pct
        if level_pct is None or self._disarmed_pitches > 0:
            return False
        excess_pct = pct - max(level_pct, held_pct)
        if excess_pct > MAX_KNOCK_PCT:
            return False
        self._excess_pct += (excess_pct - self._excess_pct) / _TRIGGER_PITCHES
        return self._excess_pct > self._threshold_pct

    @property
    def _threshold_pct(self) -> float:
        """A frame is compared with the last lap, so the sway of both counts."""
        spread_pct = math.sqrt(2) * self._sway_sigma_pct
        if self._mean and self._mean.pitches >= _RELIABLE_PITCHES:
            spread_pct = self._mean.spread
        return max(_TRIGGER_SIGMAS * spread_pct, _MIN_KNOCK_PCT)

    def _start_step(self) -> None:
        state = self._state
        if state.step_pct is None:
            self._step_threshold_pct = self._threshold_pct
            state.step_pct = 0.0
        self._restart_average()

    def _update_step(self, mean: SwayMean, lap_pitches: int) -> None:
        state = self._state
        assert state.level_pct is not None
        step_pct = mean.mean - state.level_pct
        may_be_slack = not (state.is_step_confirmed or self._is_suspect)
        state.step_pct = max(step_pct, 0.0) if may_be_slack else step_pct
        if state.is_step_calibration:
            state.calibration_pct = self.total_pct
            state.calibration_sigma_pct = math.hypot(state.level_sigma_pct, mean.sigma)
        if mean.pitches < _DECISION_PITCHES or self._is_suspect:
            return
        threshold_pct = _MIN_KNOCK_PCT if self.has_fault else self._step_threshold_pct
        is_unexplained = mean.lower_half - state.level_pct > state.max_step_pct + threshold_pct
        is_too_large = state.is_step_confirmed and abs(step_pct) > MAX_KNOCK_PCT
        self.has_fault = (is_unexplained or is_too_large) and not state.is_step_calibration
        if self.has_fault:
            return
        if not state.is_step_confirmed:
            self.dismiss_step(lap_pitches)
        elif self._average.travel_pitches >= WINDOW_PITCHES:
            self._end_step(mean.sigma)

    def _end_step(self, sigma_pct: float) -> None:
        state = self._state
        step_pct = state.step_pct or 0.0
        if abs(step_pct) >= _MIN_SIGNIFICANT_PCT or state.is_step_calibration:
            state.compensation_pct += step_pct
            sigma_pct = math.hypot(sigma_pct, state.level_sigma_pct)
            self.added_sigma_pct = math.hypot(self.added_sigma_pct, sigma_pct)
            if not state.is_step_calibration:
                state.calibration_sigma_pct = math.hypot(state.calibration_sigma_pct, sigma_pct)
        self._clear_step()

    def _clear_step(self) -> None:
        state = self._state
        state.step_pct = None
        state.max_step_pct = 0.0
        state.is_step_confirmed = state.is_step_calibration = self.has_fault = False
        self._restart_count = 0
        self._excess_pct = 0.0
        self._restart_average()

    def _restart_average(self) -> None:
        self._average = SwayAverage(self._sway_sigma_pct)
        self._mean = None
        self._update_at_pitches = 0.0
