"""When the chain will reach its limit.

Wear runs in fast, grows evenly, and speeds up once the joints' hardened skin is worn through.
Thousands of such wear curves are sampled and weighted by their fit to the readings; the dates at
which they reach the limit give the range. The samples include knees that have not shown yet.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from service.geometry.types import Floats
from service.maintenance.trend import accumulate_backward, average_by_period
from service.maintenance.wear_curves import SAMPLE_COUNT
from service.rules.limits import is_past_limit

LIMIT_REACHED = "the limit has been reached"
_DAY_S = 86_400.0
_MIN_DAYS = 7
_MIN_POINTS = 10
_BINS = 48
_CURVE_COUNT = 3000
_KNEE_PCT = (0.7, 3.5)  # wear at which it starts to speed up
_DOUBLING_PCT = (0.1, 2.0)  # further even wear over which its rate doubles
_DUTY_SPREAD = 0.12  # of the log of the rate: the line will not always run as it has
_MIN_NOISE_PCT = 0.004
_SHUTDOWN_S = 4.5 * _DAY_S  # a long weekend is part of the normal duty
_RECENT_S = 28 * _DAY_S
_MAX_HORIZON_S = 50 * 365.25 * _DAY_S
_MIN_WINDOW_LAPS = 3  # on a slow chain, a shutdown and the recent period are at least this long


@dataclass(frozen=True)
class Forecast:
    """Times in seconds, on the readings' clock. The properties are the median and the 90 % range."""

    times_s: Floats  # (SAMPLE_COUNT,), sorted: equally likely times at which the limit is reached

    @property
    def earliest_s(self) -> float:
        return float(self.times_s[SAMPLE_COUNT // 20])

    @property
    def expected_s(self) -> float:
        return float(self.times_s[SAMPLE_COUNT // 2])

    @property
    def latest_s(self) -> float:
        return float(self.times_s[SAMPLE_COUNT - SAMPLE_COUNT // 20])

    def shift_times(self, offset_s: float) -> Self:
        return type(self)(self.times_s + offset_s)


def rescale_to_recent_duty(times_s: Floats, distance_m: Floats) -> tuple[Floats, float | None]:
    """Returns the laps' times as if all had been run at the recent duty, and that duty in m/s.

    The last lap keeps its time. Wear goes by distance, so a shutdown takes no time at all.
    """
    if len(times_s) < 2:
        return times_s, None
    steps_s: Floats = np.diff(times_s)
    steps_m: Floats = np.diff(distance_m)
    min_window_s = _MIN_WINDOW_LAPS * float(np.median(steps_s))
    running = steps_s < max(_SHUTDOWN_S, min_window_s)
    known = running & (steps_m >= 0)  # a lap from before distance was kept has none
    known_s: Floats = steps_s * known
    since_s: Floats = np.cumsum(known_s[::-1])[::-1]
    recent = known & (since_s - steps_s < max(_RECENT_S, min_window_s))
    duty = None
    if steps_s[recent].sum() >= _DAY_S and steps_m[recent].sum() > 0:
        duty = float(steps_m[recent].sum() / steps_s[recent].sum())
    steps_s = np.where(running, steps_s, np.median(steps_s[running]))
    if duty:
        steps_s = np.where(steps_m >= 0, steps_m / duty, steps_s)
    return accumulate_backward(steps_s, float(times_s[-1])), duty


def forecast_limit_date(
    times_s: Floats, elongation_pct: Floats, limit_pct: float
) -> Forecast | str:
    """Returns the forecast from one chain's readings in time order, or why there is none."""
    if len(times_s) < _MIN_POINTS or (span_s := np.ptp(times_s)) < _MIN_DAYS * _DAY_S:
        return f"too little data: a forecast needs {_MIN_POINTS} laps over {_MIN_DAYS} days"
    _, (t, wear) = average_by_period(
        times_s, [(times_s - times_s[0]) / span_s, elongation_pct], _BINS
    )
    if len(t) < _MIN_POINTS:
        return (
            f"too little data: the laps fall on fewer than {_MIN_POINTS} separate stretches of time"
        )
    if is_past_limit(wear[-1], limit_pct):
        return LIMIT_REACHED

    rng = np.random.default_rng(0)
    run_in = np.exp(rng.uniform(np.log(0.01), np.log(0.5), (_CURVE_COUNT, 1)))
    knee_pct = rng.uniform(*_KNEE_PCT, _CURVE_COUNT)
    doubling_pct = _DOUBLING_PCT[0] * (_DOUBLING_PCT[1] / _DOUBLING_PCT[0]) ** rng.random(
        _CURVE_COUNT
    )
    rising = np.maximum.accumulate(wear) + 1e-9 * t
    knee = np.interp(knee_pct, rising, t, right=np.inf)
    rough_rate = max((wear[-1] - wear[len(t) // 4]) / (t[-1] - t[len(t) // 4]), 1e-6)
    curvature = rough_rate / doubling_pct  # the rate grows by this share of itself per unit of time
    late = np.maximum(t - knee[:, None], 0)
    terms = np.stack(
        np.broadcast_arrays(1.0, t + curvature[:, None] * late**2 / 2, -np.exp(-t / run_in)), 2
    )

    covariance = np.linalg.inv(terms.transpose(0, 2, 1) @ terms + 1e-9 * np.eye(3))
    fitted = (covariance @ (wear @ terms)[..., None])[..., 0]
    residuals = (terms @ fitted[..., None])[..., 0] - wear
    variance = np.maximum((residuals**2).sum(1) / (len(t) - 3), _MIN_NOISE_PCT**2)
    # Seasons and shifts correlate the errors of neighbouring readings, so these count as fewer.
    best_residuals = residuals[variance.argmin()]
    autocorrelation = np.clip(
        best_residuals[1:] @ best_residuals[:-1] / (best_residuals @ best_residuals + 1e-18),
        0,
        0.85,
    )
    inflation = (1 + autocorrelation) / (1 - autocorrelation)
    weights = (variance / variance.min()) ** (-len(t) / inflation / 2)
    noise = (np.linalg.cholesky(covariance) @ rng.normal(size=(_CURVE_COUNT, 3, 1)))[..., 0]
    coefficients = fitted + noise * np.sqrt(variance * inflation)[:, None]

    now_pct, steady_rate = (terms[:, -1] * coefficients).sum(1), coefficients[:, 1]
    if (weights @ (steady_rate <= 0)) / weights.sum() > 0.03:
        return "too little data: no steady wear stands out from the noise yet"
    steady_rate = np.maximum(steady_rate, 1e-6)
    rate = steady_rate * (1 + curvature * late[:, -1])
    remaining_pct = np.maximum(limit_pct - now_pct, 0)
    before_knee = np.clip(knee_pct - now_pct, 0, remaining_pct) * np.isinf(knee)
    acceleration = steady_rate * np.where(np.isinf(knee), steady_rate / doubling_pct, curvature)
    after_knee = (
        np.sqrt(rate**2 + 2 * acceleration * (remaining_pct - before_knee)) - rate
    ) / acceleration
    remaining = (before_knee / rate + after_knee) * np.exp(
        rng.normal(0, _DUTY_SPREAD, _CURVE_COUNT)
    )
    levels: Floats = np.arange(SAMPLE_COUNT) / SAMPLE_COUNT
    quantiles: Floats = np.quantile(remaining, levels, weights=weights, method="inverted_cdf")
    remaining_s: Floats = np.minimum(quantiles * span_s, _MAX_HORIZON_S)
    return Forecast(times_s[0] + t[-1] * span_s + remaining_s)
