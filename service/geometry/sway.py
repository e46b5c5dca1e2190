"""The average of a quantity that sways as the chain runs."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from service.geometry.types import Floats

WINDOW_PITCHES = 200
_BIN_PITCHES = 0.5
_MIN_WEIGHT_PITCHES = 0.001  # of a frame of a stationary chain
_TAPER_SHARE = 0.35  # of the window, at each end
_OUTLIER_SIGMAS = 3
_SIGMA_PER_MAD = 1.48  # of a normal distribution
_SWAY_PITCHES = 5  # over which sway begins to average out


class SwayMean(NamedTuple):
    mean: float
    sigma: float  # of `mean`
    spread: float  # the standard deviation of the values
    lower_half: float  # the lesser of the means of the window's two halves
    pitches: float


class SwayAverage:
    """Averages over the last `WINDOW_PITCHES` of travel, so that a stop adds no weight.

    The window is tapered, so an incomplete cycle of sway at either end hardly biases the mean.
    """

    def __init__(self, sway_sigma: float) -> None:
        """`sway_sigma` is the stated standard deviation of one value."""
        self._sway_sigma = sway_sigma
        self._bins = deque[tuple[float, float]]()  # (mean, pitches)
        self._window_pitches = 0.0
        self.travel_pitches = 0.0  # since the first value

    def add_value(self, value: float, move_pitches: float) -> None:
        weight = max(abs(move_pitches), _MIN_WEIGHT_PITCHES)
        self.travel_pitches += weight
        self._window_pitches += weight
        if self._bins and self._bins[-1][1] < _BIN_PITCHES:
            mean, pitches = self._bins.pop()
            value = (mean * pitches + value * weight) / (pitches + weight)
            weight += pitches
        self._bins.append((value, weight))
        while self._window_pitches - self._bins[0][1] > WINDOW_PITCHES:
            self._window_pitches -= self._bins.popleft()[1]

    def compute_mean(self, lap_pitches: int = 0) -> SwayMean:
        """Needs at least one value. What repeats after `lap_pitches`, if known, cancels."""
        values, weights = np.array(self._bins).T
        center = np.sort(values)[len(values) // 2]
        spread = _SIGMA_PER_MAD * float(np.sort(np.abs(values - center))[len(values) // 2])
        reach = _OUTLIER_SIGMAS * max(spread, self._sway_sigma)
        values = values.clip(center - reach, center + reach)
        mean = _compute_tapered_mean(values, weights, lap_pitches)
        middle = len(values) // 2
        halves = mean, mean
        if middle:
            halves = (
                _compute_tapered_mean(values[:middle], weights[:middle], lap_pitches),
                _compute_tapered_mean(values[middle:], weights[middle:], lap_pitches),
            )
        # A sway that is slower than the window shows in neither the mean nor the halves.
        unseen = self._sway_sigma * _SWAY_PITCHES / (_SWAY_PITCHES + self._window_pitches)
        sigma = math.hypot((halves[1] - halves[0]) / 2, unseen)
        return SwayMean(mean, sigma, spread, min(halves), self._window_pitches)


def _choose_taper_share(pitches: float, lap_pitches: int) -> float:
    """If the window less one taper is whole laps, every link of the loop has the same weight."""
    if not 0 < lap_pitches < pitches:
        return _TAPER_SHARE
    laps = pitches / lap_pitches
    whole_laps = max(round((1 - _TAPER_SHARE) * laps), math.ceil(laps / 2))
    return 1 - whole_laps / laps


def _compute_tapered_mean(values: Floats, weights: Floats, lap_pitches: int) -> float:
    pitches = float(weights.sum())
    positions: Floats = (weights.cumsum() - weights / 2) / pitches
    ramp: Floats = np.minimum(positions, 1 - positions) / _choose_taper_share(pitches, lap_pitches)
    taper: Floats = np.sin(math.pi / 2 * ramp.clip(max=1)) ** 2
    tapered: Floats = weights * taper
    return float(tapered @ values / tapered.sum())
