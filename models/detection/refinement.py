"""Runs the refiner on ellipses until they converge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from models.geometry import polar
from models.geometry.arrays import Constant, get_namespace
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints, Sampler
from models.runtime.outputs import RefinerOutput

PIN_BATCH_SIZE = 64  # including the mirror images
MAX_PASSES = 3
_MIN_ACTIVE_LOG_ODDS = -3.5  # an ellipse with lower log odds gets no further pass
# A pin's log odds are a weighted sum of the two networks' log odds. Both were trained on many
# barely visible pins, so they are biased towards "pin", most of all where the rim is uncertain.
_REFINER_WEIGHT = 0.8
_RCNN_WEIGHT = 0.45
_UNCERTAINTY_WEIGHT = 1.2
_BIAS_LOG_ODDS = 2.5
_TYPICAL_SIGMA_RADII = 0.03
_MIRRORING = Constant(polar.MIRRORING)


class Precision(NamedTuple):
    # Passes stop when no term of the correction is larger. Each pass divides the error by about ten.
    converged_radii: float
    has_both_views: bool  # the image and its mirror image, whose errors differ


SEARCHED = Precision(0.015, True)
GUIDED = Precision(0.035, True)  # starts from a prediction, which has the right shape
TRACKED = Precision(0.035, False)  # for a pin that is measured in many frames


@dataclass(frozen=True)
class Estimates:
    """Parallel arrays with one entry per possible pin."""

    ellipses: Floats  # (n, 5)
    covariances: Floats  # (n, 5, 5) of the errors as upright corrections, see `polar`
    log_odds: Floats  # of being a pin, from the image around it alone

    @classmethod
    def from_local(
        cls, ellipses: Floats, covariances: Floats, angles: Floats, log_odds: Floats
    ) -> "Estimates":
        """Takes `covariances` (n, 5, 5) in axes that are rotated by `angles` (n,)."""
        rotations = polar.build_rotations(angles)
        return cls(ellipses, rotations @ covariances @ rotations.mT, log_odds)

    def __len__(self) -> int:
        return len(self.log_odds)

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> "Estimates":
        return Estimates(self.ellipses[index], self.covariances[index], self.log_odds[index])

    def __add__(self, other: "Estimates") -> "Estimates":
        return Estimates(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def scores(self) -> Floats:
        return np.asarray(1 / (1 + np.exp(-self.log_odds)))

    @property
    def sigma_radii(self) -> Floats:
        """The centres' standard deviations along one axis."""
        return np.sqrt((self.covariances[:, 0, 0] + self.covariances[:, 1, 1]) / 2)


class PassResult(NamedTuple):
    ellipses: Floats  # (n, 5) after the correction
    covariances: Floats  # (n, 5, 5) in the axes of the ellipses before the correction
    log_odds: Floats
    is_active: NDArray[np.bool_]  # whether the ellipse needs another pass


def refine_ellipses(
    refiner: Callable[..., Floats],
    sampler: Sampler,
    ellipses: Floats,
    rcnn_scores: Floats | float,
    force: bool = False,
    precision: Precision = SEARCHED,
) -> Estimates:
    """Refines `ellipses` (n, 5) in up to `MAX_PASSES` passes.

    With `force`, passes continue however low the log odds are.
    """
    count = len(ellipses)
    ellipses = ellipses.copy()
    covariances = np.empty((count, 5, 5))
    log_odds, angles = np.empty((2, count))
    priors = compute_prior_log_odds(np.full(count, rcnn_scores))
    is_active = np.ones(count, bool)
    for _ in range(MAX_PASSES):
        for batch in split_batches(np.flatnonzero(is_active), PIN_BATCH_SIZE // 2):
            angles[batch] = ellipses[batch, 4]
            ellipses[batch], covariances[batch], log_odds[batch], is_active[batch] = run_pass(
                refiner, sampler, ellipses[batch], priors[batch], force, precision
            )
    return Estimates.from_local(ellipses, covariances, angles, log_odds)


def run_pass(
    refiner: Callable[..., Any],
    sampler: Sampler,
    ellipses: Floats,
    prior_log_odds: Floats,
    force: bool = False,
    precision: Precision = SEARCHED,
) -> PassResult:
    """Runs the refiner once on `ellipses` (n, 5). See `refine_ellipses` for `force`."""
    xp = get_namespace(ellipses)
    views = polar.unwrap_views(sampler, ellipses)
    use_both = precision.has_both_views
    output = _run_mirrored(refiner, views) if use_both else _run_one_view(refiner, views, ellipses)
    has_moved = xp.amax(xp.abs(output.corrections), 1) > precision.converged_radii
    log_odds = prior_log_odds + _REFINER_WEIGHT * _to_log_odds(output.score)
    return PassResult(
        polar.apply_corrections(ellipses, output.corrections),
        output.covariances,
        log_odds - _UNCERTAINTY_WEIGHT * xp.log(output.sigma_radii / _TYPICAL_SIGMA_RADII),
        has_moved if force else has_moved & (log_odds > _MIN_ACTIVE_LOG_ODDS),
    )


def _run_mirrored(refiner: Callable[..., Any], views: tuple[Any, Any]) -> RefinerOutput:
    """Averages each correction with that of the mirror image, whose error differs."""
    rows = refiner(*map(polar.insert_mirror_images, views))
    output = RefinerOutput.from_rows(rows[::2])
    mirrored = rows[1::2, :5] * _MIRRORING.get_like(rows)
    return replace(output, corrections=(output.corrections + mirrored) / 2)


def _run_one_view(
    refiner: Callable[..., Any], views: tuple[Any, Any], ellipses: Floats
) -> RefinerOutput:
    """Uses the mirror images in half of the calls, so that the errors average out over the frames.

    A low bit of a position decides, which is reproducible and needs no state.
    """
    if not int(ellipses[0, 0] * 64) % 2:
        return RefinerOutput.from_rows(refiner(*views))
    output = RefinerOutput.from_rows(refiner(*map(polar.mirror_views, views)))
    covariances = output.covariances * np.outer(polar.MIRRORING, polar.MIRRORING)
    return replace(
        output, corrections=output.corrections * polar.MIRRORING, covariances=covariances
    )


def compute_prior_log_odds(rcnn_scores: Floats) -> Floats:
    return _RCNN_WEIGHT * _to_log_odds(rcnn_scores) - _BIAS_LOG_ODDS


def split_batches(indexes: Ints, batch_size: int) -> list[Ints]:
    return [indexes[start : start + batch_size] for start in range(0, len(indexes), batch_size)]


def _to_log_odds(scores: Floats) -> Floats:
    log_odds: Floats = get_namespace(scores).log((scores + 1e-3) / (1 + 1e-3 - scores))
    return log_odds
