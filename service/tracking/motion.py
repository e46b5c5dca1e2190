"""The prior probability of a chain's move between two observations. Moves are in pitches."""

import math
from collections import deque
from statistics import median

import numpy as np

from service.geometry.types import Floats
from service.tracking.parameters import Motion

_MIN_DENSITY = 1e-300  # avoids the logarithm of 0


def _compute_normal_density(moves: Floats, sigma: float) -> Floats:
    return np.asarray(np.exp(-0.5 * (moves / sigma) ** 2) / (math.sqrt(math.tau) * sigma))


def _compute_laplace_density(moves: Floats, scale: float) -> Floats:
    return np.asarray(np.exp(-np.abs(moves) / scale) / (2 * scale))


class MotionModel:
    """A Bayes filter over speeds. It keeps all candidates, so evidence accumulates over frames."""

    def __init__(self) -> None:
        self.speeds: Floats = np.zeros(0)  # the candidates, in pitches a frame; empty if unknown
        self._probabilities: Floats = np.zeros(0)
        self._is_overspeed = np.zeros(0, bool)
        self._jitter_pitches = 0.0  # the mean change of the move from one step to the next
        self._intervals = deque([1] * Motion.INTERVAL_WINDOW, Motion.INTERVAL_WINDOW)  # frames

    def compute_log_prior(
        self, moves: Floats, frame_count: int, reach_pitches: float, agility: float = 1.0
    ) -> Floats:
        """Returns the log density of each of `moves` and, as one more entry, of any larger move.

        `reach_pitches` is the distance that the stated top speed covers in `frame_count` frames.
        `agility` scales the expected changes of speed.
        """
        distances: Floats = np.abs(moves)
        distances = np.append(distances, distances.max())
        is_overspeed = distances > reach_pitches + Motion.SPEED_TOLERANCE_PITCHES
        stationary = _compute_normal_density(moves, Motion.STATIONARY_SIGMA_PITCHES)
        step_count = self._count_steps(frame_count)
        if not len(self.speeds) or not 0 < step_count <= Motion.MAX_GAP_STEPS:
            moving = _compute_laplace_density(moves, Motion.INITIAL_SCALE_PITCHES)
            density: Floats = moving + Motion.INITIAL_STATIONARY_SHARE * (stationary - moving)
            beyond_view = Motion.INITIAL_BEYOND_VIEW_DENSITY if frame_count == 1 else 1.0
            density = np.append(density, beyond_view)
            return np.asarray(np.log(density) + Motion.OVERSPEED_LOG_ODDS * is_overspeed)

        # One row for each previous speed. The error of a random acceleration grows as time^1.5.
        predicted = self.speeds[:, None] * frame_count
        errors = moves - predicted
        growth = step_count**1.5
        sigma = agility * Motion.STEADY_SIGMA_PITCHES
        sigma += Motion.STEADY_SIGMA_PER_JITTER * self._jitter_pitches
        drift_scale = agility * Motion.DRIFT_SCALE_PITCHES + self._jitter_pitches
        jump_scale = agility * Motion.JUMP_SCALE_PITCHES
        was_stationary = np.abs(predicted) / step_count < 2 * Motion.STATIONARY_SIGMA_PITCHES
        steady = _compute_normal_density(errors, sigma * growth)
        transitions = np.full((len(errors), len(distances)), Motion.BEYOND_VIEW_DENSITY * growth**4)
        transitions[:, :-1] = (
            Motion.STEADY_SHARE * np.where(was_stationary, stationary, steady)
            + Motion.DRIFT_SHARE * _compute_laplace_density(errors, drift_scale * growth)
            + Motion.STOP_SHARE * stationary
            + Motion.JUMP_SHARE * _compute_laplace_density(errors, jump_scale * growth)
        )
        penalties: Floats = np.where(
            self._is_overspeed, Motion.CONTINUED_OVERSPEED_LOG_ODDS, Motion.OVERSPEED_LOG_ODDS
        )
        transitions *= np.exp(penalties[:, None] * is_overspeed)
        return np.asarray(np.log(self._probabilities @ transitions + _MIN_DENSITY))

    def update_speeds(
        self, moves: Floats, log_odds: Floats, frame_count: int, reach_pitches: float
    ) -> None:
        """Replaces the candidates with `moves`, whose posterior is `log_odds`."""
        speeds = moves / max(frame_count, 1)
        step_count = self._count_steps(frame_count)
        if len(self.speeds) and step_count == 1:
            # Candidates differ by whole pitches, so any of them gives the fractional change.
            change = (speeds[0] - self.speeds[0]) * frame_count
            jitter = abs(change - round(change))
            self._jitter_pitches += (jitter - self._jitter_pitches) / Motion.JITTER_WINDOW
        weights = np.exp(log_odds - log_odds.max())
        self.speeds = speeds if 0 < step_count <= Motion.MAX_GAP_STEPS else np.zeros(0)
        self._probabilities = weights / weights.sum()
        self._is_overspeed = np.abs(moves) > reach_pitches + Motion.SPEED_TOLERANCE_PITCHES
        self._intervals.append(frame_count)

    def _count_steps(self, frame_count: int) -> float:
        """A step is one frame, or several where a recorder or a loaded host drops frames evenly."""
        return frame_count / max(min(median(self._intervals), frame_count), 1)
