"""Samples the future wear of a chain or a part of it from a few readings of mixed origin.

Wear grows evenly up to a knee, after which its rate rises with it. For a given knee, wear maps to
"even wear", which is linear in time, so each sampled knee needs only a generalized least squares fit
of a level and a rate. Its covariance holds each reading's `u`, the error that the readings of one
source share, running-in, repairs, and a rate that drifts. The samples are weighted by their fit.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from service.geometry.types import COVERAGE_FACTOR, Floats

YEAR_S = 365.25 * 86_400
SAMPLE_COUNT = 200
_MAX_POINTS = 24  # for each source; more readings are averaged by period
_KNEE_PCT = 0.7, 5.0  # wear at which it starts to speed up; many chains are replaced before
_DOUBLING_PCT = 0.2, 3.0  # further even wear over which its rate doubles
# Hypotheses: the sigma of the scatter beyond `u`, and the rate's relative drift within a year.
_SCATTER_PCT = 0.0, 0.025, 0.06, 0.15
_DRIFTS = 0.04, 0.15, 0.5, 3.0  # the last is a sudden change, such as a failed lubricator
_DRIFT_PROBABILITIES = 0.45, 0.45, 0.09, 0.01
_CURVES_PER_HYPOTHESIS = 80
_MIN_DUTY_SIGMA = 0.05  # of the log of the future rate
_RUN_IN_PCT = 0.12  # the sigma of the wear that a new chain gains at first
_RUN_IN_YEARS = 0.05
_RUN_IN_END_PCT = 0.4
_REPAIR_SIGMA_PCT = 0.5  # of the step that a repair makes
_MAX_YEARS = 100.0


class Source(IntEnum):
    CALIPER = 0
    SURVEY = 1
    LAP = 2


class Point(NamedTuple):
    time_s: float
    pct: float
    u_pct: float  # without `shared_u_pct`
    source: Source = Source.CALIPER
    shared_u_pct: float = 0.0  # from an error that is the same in all points of `source`


class RatePrior(NamedTuple):
    """A log-normal rate in percent a year, which with `outlier_probability` is much wider."""

    median: float = 0.5
    sigma: float = 1.2
    outlier_probability: float = 0.03

    def draw_rates(self, normal: Floats, uniform: Floats) -> Floats:
        sigmas: Floats = np.where(uniform < self.outlier_probability, _OUTLIER_SIGMA, self.sigma)
        return np.asarray(self.median * np.exp(sigmas * normal))

    def compute_density(self, rates: Floats) -> Floats:
        logs: Floats = np.log(rates / self.median)
        usual: Floats = _compute_normal(logs, self.sigma) * (1 - self.outlier_probability)
        outlier: Floats = _compute_normal(logs, _OUTLIER_SIGMA) * self.outlier_probability
        return (usual + outlier) / rates


_OUTLIER_SIGMA = 2.5
TYPICAL_RATE = RatePrior()


def _compute_normal(errors: Floats, sigma: Floats | float) -> Floats:
    exponents: Floats = np.minimum((errors / sigma) ** 2 / 2, 300)
    return np.asarray(np.exp(-exponents) / (sigma * (2 * np.pi) ** 0.5))


def _to_even_wear(pct: Floats, knee_pct: Floats, doubling_pct: Floats) -> tuple[Floats, Floats]:
    """Returns the even wear at `pct`, and the factor by which the rate has risen there."""
    late_pct: Floats = np.maximum(pct - knee_pct, 0)
    factor: Floats = np.sqrt(1 + 2 * late_pct / doubling_pct)
    return pct - late_pct + doubling_pct * (factor - 1), factor


@dataclass(frozen=True)
class WearCurves:
    """Equally likely curves from `time_s` on. Each array has the shape (SAMPLE_COUNT,)."""

    time_s: float
    pct: Floats  # the wear at `time_s`
    even_rate: Floats  # in percent a year, before the knee
    knee_pct: Floats
    doubling_pct: Floats
    drift: Floats
    duty_score: Floats  # standard normal

    @property
    def rate(self) -> Floats:
        """The rate at `time_s`, in percent a year."""
        return self.even_rate * _to_even_wear(self.pct, self.knee_pct, self.doubling_pct)[1]

    def compute_times_s(self, limit_pct: Floats | float) -> Floats:
        """Returns when each curve reaches `limit_pct`, a scalar or (..., SAMPLE_COUNT).

        A curve that is past it already gives `time_s`.
        """
        end_pct: Floats = np.maximum(self.pct, limit_pct)
        start: Floats = _to_even_wear(self.pct, self.knee_pct, self.doubling_pct)[0]
        end: Floats = _to_even_wear(end_pct, self.knee_pct, self.doubling_pct)[0]
        years: Floats = np.minimum((end - start) / self.even_rate, _MAX_YEARS)
        sigma: Floats = np.sqrt(_MIN_DUTY_SIGMA**2 + self.drift**2 * np.minimum(years, 3) / 3)
        years = np.minimum(years * np.exp(sigma * self.duty_score), _MAX_YEARS)
        return self.time_s + years * YEAR_S


def _draw_random_values() -> tuple[Floats, Floats]:
    """Returns uniform and normal values (4, hypotheses, curves), the same for every forecast."""
    rng = np.random.default_rng(0)
    shape = 4, len(_SCATTER_PCT) * len(_DRIFTS), _CURVES_PER_HYPOTHESIS
    return rng.random(shape), rng.normal(size=shape)


_UNIFORM, _NORMAL = _draw_random_values()
_KNEES_PCT: Floats = _KNEE_PCT[0] + (_KNEE_PCT[1] - _KNEE_PCT[0]) * _UNIFORM[0]
_DOUBLINGS_PCT: Floats = _DOUBLING_PCT[0] * (_DOUBLING_PCT[1] / _DOUBLING_PCT[0]) ** _UNIFORM[1]
_HYPOTHESES: Floats = np.array(list(itertools.product(_SCATTER_PCT, _DRIFTS)))
_HYPOTHESIS_PRIORS: Floats = np.tile(_DRIFT_PROBABILITIES, len(_SCATTER_PCT))
_DUTY_SCORES: Floats = np.random.default_rng(1).normal(size=SAMPLE_COUNT)


def sample_wear_curves(
    points: Sequence[Point], repair_times_s: Sequence[float] = (), prior: RatePrior = TYPICAL_RATE
) -> WearCurves:
    """`points` are of one chain's life, in time order. There must be at least one."""
    end_s = points[-1].time_s
    table, counts = _average_points(np.array(points, float), repair_times_s)
    ages: Floats = (end_s - table[:, 0]) / YEAR_S
    pct: Floats = table[:, 1]
    covariance = _build_covariances(table, counts, ages, repair_times_s, prior)
    cholesky: Floats = np.linalg.cholesky(covariance)
    whitening: Floats = np.linalg.inv(cholesky).transpose(0, 2, 1)

    # Residuals are in wear, not in even wear: hence `factor`. Shapes: (hypotheses, curves, points).
    even_pct, factor = _to_even_wear(pct, _KNEES_PCT[..., None], _DOUBLINGS_PCT[..., None])
    response: Floats = (factor * even_pct) @ whitening
    level_term: Floats = factor @ whitening
    rate_term: Floats = (factor * -ages) @ whitening

    def dot(first: Floats, second: Floats) -> Floats:
        return np.asarray(np.einsum("hcp,hcp->hc", first, second))

    level_precision = dot(level_term, level_term)
    mean_level = dot(level_term, response) / level_precision
    level_per_rate = dot(level_term, rate_term) / level_precision
    response = response - mean_level[..., None] * level_term
    rate_term = rate_term - level_per_rate[..., None] * level_term
    rate_precision = dot(rate_term, rate_term) + 1e-6
    fitted_rate = dot(rate_term, response) / rate_precision
    misfit = dot(response, response) - fitted_rate**2 * rate_precision

    rates, rate_weights = _draw_rates(fitted_rate, rate_precision**-0.5, prior)
    log_determinant: Floats = np.log(cholesky.diagonal(axis1=1, axis2=2)).sum(1)
    scale: Floats = factor[..., int(ages.argmin())] / np.sqrt(level_precision * rate_precision)
    weights: Floats = scale * rate_weights * _HYPOTHESIS_PRIORS[:, None]
    log_weights: Floats = np.log(weights + 1e-300) - misfit / 2 - log_determinant[:, None]
    cumulative: Floats = np.exp(log_weights - log_weights.max()).cumsum()
    shares: Floats = (np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT
    chosen = cumulative.searchsorted(shares * cumulative[-1])

    level: Floats = mean_level - level_per_rate * rates + _NORMAL[1] / np.sqrt(level_precision)
    late: Floats = np.maximum(level - _KNEES_PCT, 0)
    now_pct: Floats = level + late**2 / (2 * _DOUBLINGS_PCT)
    columns = (values.ravel()[chosen] for values in (now_pct, rates, _KNEES_PCT, _DOUBLINGS_PCT))
    now_pct, rates, knee_pct, doubling_pct = columns
    drift: Floats = _HYPOTHESES[chosen // _CURVES_PER_HYPOTHESIS, 1]
    return WearCurves(end_s, now_pct, rates, knee_pct, doubling_pct, drift, _DUTY_SCORES)


def _draw_rates(fitted: Floats, sigma: Floats, prior: RatePrior) -> tuple[Floats, Floats]:
    """Returns rates and their importance weights, drawn half from the fit and half from `prior`."""
    is_precise = fitted > 5 * sigma  # then `prior` would rarely hit the fit
    fit_share: Floats = np.where(is_precise, 1.0, 0.5)
    from_fit: Floats = fitted + sigma * _NORMAL[0]
    rates: Floats = np.where(
        _UNIFORM[2] < fit_share, from_fit, prior.draw_rates(_NORMAL[0], _UNIFORM[3])
    )
    is_positive = rates > 0
    rates = np.where(is_positive, rates, prior.median)
    likelihood = _compute_normal(rates - fitted, sigma)
    density = prior.compute_density(rates)
    proposal: Floats = fit_share * likelihood + (1 - fit_share) * density
    return rates, is_positive * likelihood * density / proposal


def _average_points(table: Floats, repair_times_s: Sequence[float]) -> tuple[Floats, Floats]:
    """Averages the rows of `Point`s by source and period. Returns them, and their point counts.

    Recent periods are shorter, since they matter more to the forecast.
    """
    if len(table) <= _MAX_POINTS:
        return table, np.ones(len(table))
    times_s: Floats = table[:, 0]
    ages: Floats = (times_s[-1] - times_s) / (np.ptp(times_s) + 1)
    periods = (np.sqrt(ages) * _MAX_POINTS).astype(int)
    segments = np.searchsorted(repair_times_s, times_s)
    keys = (segments * _MAX_POINTS + periods) * len(Source) + table[:, 3].astype(int)
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    sums = [np.bincount(groups, column) for column in table.T]
    return np.transpose(sums) / counts[:, None], counts.astype(float)


def _build_covariances(
    table: Floats, counts: Floats, ages: Floats, repair_times_s: Sequence[float], prior: RatePrior
) -> Floats:
    """Returns the covariance (hypotheses, points, points) about the line through the last point."""
    times_s, pct, u_pct, sources, shared_u_pct = table.T
    shared: Floats = np.outer(shared_u_pct, shared_u_pct) * (sources[:, None] == sources)
    # The laps of one period share their heat and their dirt, so their mean is hardly better.
    independent: Floats = np.where(sources == Source.LAP, 1.0, counts)
    fixed: Floats = (shared + np.diag(u_pct**2 / independent)) / COVERAGE_FACTOR**2
    if pct[ages.argmax()] < _RUN_IN_END_PCT:
        run_in: Floats = _RUN_IN_PCT * np.exp((ages - ages.max()) / _RUN_IN_YEARS)
        run_in -= run_in.min()
        fixed += np.outer(run_in, run_in)
    for time_s in repair_times_s:
        step: Floats = _REPAIR_SIGMA_PCT * (times_s < time_s) * (time_s < times_s.max())
        fixed += np.outer(step, step)
    shorter: Floats = np.minimum.outer(ages, ages)
    longer: Floats = np.maximum.outer(ages, ages)
    drifting: Floats = shorter**2 * (3 * longer - shorter) / 6  # an integrated random walk
    growth_pct = abs(float(pct[ages.argmin()] - pct[ages.argmax()]))
    rough_rate = (growth_pct + 0.05 * prior.median) / (float(np.ptp(ages)) + 0.05)
    scatter_pct, drift = _HYPOTHESES.T[:, :, None, None]
    scatter: Floats = scatter_pct**2 * np.diag(1 / independent) + 1e-6 * np.eye(len(ages))
    return np.asarray(fixed + scatter + (drift * rough_rate) ** 2 * drifting)
