"""The spacings of a straight run of roller chain in an image with no calibration.

Perspective and lens distortion make the scale vary smoothly along the run. Each outer link measures
the scale at its position, and a cubic through those values gives the scale at the inner links.
Lengths are logarithms here, so a standard deviation is relative. Positions are along the run from
the image's center, in units of half the image's longer side.
"""

import math
from dataclasses import dataclass

import numpy as np

from service.geometry.run import Run
from service.geometry.spacing import Spacings
from service.geometry.stretches import compute_even_stretch_weights, compute_spread_pct
from service.geometry.types import COVERAGE_FACTOR, Floats, PlanePins

# Standard deviations of the scale's coefficients:
_DISTORTION_SIGMAS = np.array([0.08, 0.03])  # quadratic and cubic, at `_REFERENCE_FOCAL_MM`
_DRIFT_SIGMAS = np.array([0.004, 0.003, 0.001])  # of their change between two frames of a video
_REFERENCE_FOCAL_MM = 24.0  # a phone's main lens, as 35 mm equivalent; longer ones distort less
_RESIDUAL_SIGMA = 0.0005  # of the scale about the cubic
_WIDTH_SIGMA = 0.005  # of a pin's width, from pin to pin
_WIDTH_TREND_SIGMAS = np.array([0.05, 0.02, 0.01])  # of its trend, as the view of the head changes
_WEAR_SIGMA = 0.05  # of the stretch that all inner links share
# The mixture's components: the standard deviation of one link's own stretch, and the probability.
_EVEN_WEAR_SIGMA, _EVEN_WEAR_PRIOR = 0.004, 0.6
_UNEVEN_WEAR_SIGMA, _UNEVEN_WEAR_PRIOR = 0.02, 0.35
_BAD_JOINT_SIGMA, _BAD_JOINT_PRIOR = 0.2, 0.02
_BAD_OUTER_LINK_RATIO = 0.1  # of the probability of a bad outer link to that of a bad inner link
_BAD_JOINT_CANDIDATE_COUNT = 3
_PLATE_PARITY_LOG_ODDS = 4.0  # that `Plates.outer_parity` is right
_CERTAIN_PARITY_LOG_ODDS = 3.0
_SUSPECT_STRETCH = 0.04  # of a link that may hold a bad joint


@dataclass(frozen=True)
class ScaleEstimate:
    """A Gaussian estimate of the log scale's linear, quadratic and cubic coefficients."""

    mean: Floats  # (3,)
    covariance: Floats  # (3, 3)

    @classmethod
    def create_prior(cls, focal_35mm: float | None = None) -> "ScaleEstimate":
        focal_ratio = _REFERENCE_FOCAL_MM / (focal_35mm or _REFERENCE_FOCAL_MM)
        distortion_sigmas: Floats = np.clip(focal_ratio**2, 0.15, 2.5) * _DISTORTION_SIGMAS
        return cls(np.zeros(3), np.diag(np.square([1.0, *distortion_sigmas])))

    def add_drift(self) -> "ScaleEstimate":
        """Returns the prediction for the next frame of a video."""
        return ScaleEstimate(self.mean, self.covariance + np.diag(_DRIFT_SIGMAS**2))

    def apply_update(self, basis: Floats, weighted: Floats, precision: Floats) -> "ScaleEstimate":
        """Returns the Kalman update for n measurements with the design matrix `basis` (n, 3).

        `precision` (n, n) is the residuals' inverse covariance, and `weighted` (n,) is `precision`
        times the residuals.
        """
        gain = self.covariance @ basis.T
        covariance = self.covariance - gain @ precision @ gain.T
        # Rounding makes it slightly asymmetric, which would diverge over a video.
        return ScaleEstimate(self.mean + gain @ weighted, (covariance + covariance.T) / 2)

    def reverse_direction(self) -> "ScaleEstimate":
        """Returns the estimate for positions of the opposite sign."""
        signs = np.array([-1, 1, -1])
        return ScaleEstimate(signs * self.mean, np.outer(signs, signs) * self.covariance)


@dataclass(frozen=True)
class PhotoFit:
    """`spacings` draws each link towards its neighbors, and so can take a bad joint at the end of
    the run for lens distortion. `own_mm` assumes nothing of a link's own wear, and cannot hide one.
    """

    spacings: Spacings
    scale: ScaleEstimate  # the prior, updated by this image
    own_mm: Floats
    own_u_mm: Floats


def fit_photo(
    run: Run,
    pins: PlanePins,
    pitch_mm: float,
    image_size: tuple[int, int],
    outer_parity: int | None = None,
    scale: ScaleEstimate | None = None,
    widths_px: Floats | None = None,
    head_sigma_pitches: float = 0.0,
) -> PhotoFit:
    """Fits the scale and the wear. The spacings are relative to the outer links.

    `pins` are in pixels. `outer_parity` is `Plates.outer_parity`. `widths_px` are the widths of the
    run's pins, measured along the run. `head_sigma_pitches` is that of a head from its pin's axis.
    """
    scale = scale or ScaleEstimate.create_prior()
    pitches = np.diff(run.pitch_offsets)
    sigmas_px = pins.sigmas[run.pins]
    centers = (pins.centers[run.pins] - np.divide(image_size, 2)) @ (1, 1j)
    lengths_px = np.abs(np.diff(centers))
    direction = centers[-1] - centers[0]
    positions = (centers / direction).real * abs(direction) / (max(image_size) / 2)
    midpoints = (positions[1:] + positions[:-1]) / 2
    axis_sigmas_px = np.hypot(sigmas_px, head_sigma_pitches * abs(direction) / pitches.sum())
    gradients = np.diff(np.diag(axis_sigmas_px), axis=0) / lengths_px[:, None]

    # Under perspective alone, a pin's diameter is linear in its position, and a link's length is
    # proportional to the product of its pins' diameters.
    diameters_px = pins.diameters[run.pins]
    fitted_diameters_px = np.polyval(np.polyfit(positions, diameters_px, 1), positions)
    magnification = np.maximum(fitted_diameters_px / diameters_px.mean(), 0.1)
    perspective = np.log(magnification[1:] * magnification[:-1])
    linear_fit = np.polyfit(midpoints, perspective, 1)
    curvature = perspective - np.polyval(linear_fit, midpoints)
    if widths_px is not None:
        log_widths = np.log(widths_px / magnification**2) + np.polyval(linear_fit, positions)
        scale = _update_from_widths(scale, positions, log_widths, sigmas_px / widths_px)
    basis = _build_basis(midpoints)
    residuals = np.log(lengths_px / pitches) - curvature - basis @ scale.mean
    nuisance = 1 + basis @ scale.covariance @ basis.T + np.outer(curvature, curvature) / 4
    nuisance += gradients @ gradients.T + _RESIDUAL_SIGMA**2 * np.eye(len(midpoints))

    fits = [_WearFit(run, residuals - residuals.mean(), nuisance, parity) for parity in (0, 1)]
    if outer_parity is not None:
        fits[outer_parity].log_odds += _PLATE_PARITY_LOG_ODDS
    fit = max(fits, key=lambda fit: fit.log_odds)
    mm = pitch_mm * pitches * np.exp(fit.stretch)
    outer = (fit.inner_fraction == 0) & (np.abs(fit.stretch) < _EVEN_WEAR_SIGMA)
    u_mm = (
        COVERAGE_FACTOR
        * mm
        * np.sqrt(np.diag(fit.covariance).clip(0) + outer * (gradients**2).sum(1))
    )
    # A link that is surely an outer one has no joint to wear.
    is_parity_uncertain = abs(fits[0].log_odds - fits[1].log_odds) < _CERTAIN_PARITY_LOG_ODDS
    may_be_inner = (fit.inner_fraction > 0) | is_parity_uncertain
    free_stretch, free_variance = fit.estimate_free_stretches()
    free_mm: Floats = pitch_mm * pitches * np.exp(free_stretch)
    free_u_mm: Floats = COVERAGE_FACTOR * free_mm * np.sqrt(free_variance)
    own_mm = np.where(may_be_inner, free_mm, mm)

    stretch_weights = compute_even_stretch_weights(run.pitch_offsets) / pitch_mm
    weights = stretch_weights.mean(0) * mm
    sigma_pct = 100 * math.sqrt(weights @ fit.covariance @ weights + _RESIDUAL_SIGMA**2)
    elongation_pct = raw_pct = float(100 * (weights.sum() - 1))
    if outer_parity is None:  # removes the bias from choosing the longer parity as the inner links
        elongation_pct = math.sqrt(max(raw_pct**2 - sigma_pct**2, 0))
    u_pct = COVERAGE_FACTOR * sigma_pct + max(raw_pct - elongation_pct, 0)
    u_pct += compute_spread_pct(mm, pitches, pitch_mm)
    suspect = int((own_mm / pitches).argmax())
    if free_stretch[suspect] > _SUSPECT_STRETCH:  # the fit may have smoothed a bad joint away
        u_pct += 100 * float(stretch_weights[:, suspect].max() * abs(own_mm - mm)[suspect])
    return PhotoFit(
        Spacings(mm, u_mm, pitches, outer, None, max(elongation_pct, 0.0), u_pct),
        scale.apply_update(basis, fit.weighted_residuals, fit.precision),
        own_mm,
        np.where(may_be_inner, free_u_mm, u_mm),
    )


def _build_basis(positions: Floats) -> Floats:
    """Returns the first, second and third powers (n, 3) of `positions`."""
    return np.asarray(positions[:, None] ** np.arange(1, 4))


def _update_from_widths(
    scale: ScaleEstimate, positions: Floats, log_widths: Floats, sigmas: Floats
) -> ScaleEstimate:
    """Returns `scale` updated by the pins' widths, which are equal and independent of wear."""
    basis = _build_basis(positions)
    noise = np.diag(_WIDTH_SIGMA**2 + (4 * sigmas) ** 2) + basis * _WIDTH_TREND_SIGMAS**2 @ basis.T
    precision = np.linalg.inv(1 + basis @ scale.covariance @ basis.T + noise)
    residuals = log_widths - basis @ scale.mean
    residuals -= residuals.mean()
    precision /= max(residuals @ precision @ residuals / (len(positions) - 1), 1)
    return scale.apply_update(basis, precision @ residuals, precision)


class _WearFit:
    """The posterior of each spacing's log stretch, if the links of `outer_parity` are outer links.

    The prior is a Gaussian mixture: even wear, uneven wear, and one bad joint at each candidate.
    `nuisance` (n, n) is the covariance of `residuals` (n,) from everything but wear.
    """

    def __init__(self, run: Run, residuals: Floats, nuisance: Floats, outer_parity: int) -> None:
        inner = np.diff((run.pitch_offsets + outer_parity) // 2) / np.diff(run.pitch_offsets)
        link_sigmas = [_EVEN_WEAR_SIGMA * inner, _UNEVEN_WEAR_SIGMA * inner]
        probabilities = [_EVEN_WEAR_PRIOR, _UNEVEN_WEAR_PRIOR]
        padded = np.pad(residuals, 1, "reflect")
        second_differences = padded[2:] + padded[:-2] - 2 * residuals
        for link in np.argsort(second_differences)[:_BAD_JOINT_CANDIDATE_COUNT]:
            sigmas = _UNEVEN_WEAR_SIGMA / 2 * inner
            sigmas[link] = _BAD_JOINT_SIGMA
            link_sigmas.append(sigmas)
            probabilities.append(_BAD_JOINT_PRIOR * (1 if inner[link] else _BAD_OUTER_LINK_RATIO))
        link_variances = np.square(link_sigmas)[:, None] * np.eye(len(inner))
        priors = _WEAR_SIGMA**2 * np.outer(inner, inner) + link_variances  # (components, n, n)
        precisions = np.linalg.inv(priors + nuisance)
        weighted = precisions @ residuals
        stretches = (priors @ weighted[..., None])[..., 0]
        covariances = priors - priors @ precisions @ priors

        log_likelihoods = (np.linalg.slogdet(precisions)[1] - weighted @ residuals) / 2
        log_odds = np.log(probabilities) + log_likelihoods
        # Wear only lengthens, both the inner links together and a bad joint.
        wear_variances = _WEAR_SIGMA**2 - _WEAR_SIGMA**4 * (precisions @ inner) @ inner
        log_odds += _compute_log_p_positive(_WEAR_SIGMA**2 * weighted @ inner, wear_variances)
        log_odds -= 20 * (stretches.min(1) < -_UNEVEN_WEAR_SIGMA)
        self.inner_fraction = inner  # of the links in each spacing
        self.log_odds = float(np.logaddexp.reduce(log_odds))
        posterior = np.exp(log_odds - self.log_odds)
        self.stretch = posterior @ stretches
        self.weighted_residuals = posterior @ weighted
        spread = stretches - self.stretch
        self.covariance = np.tensordot(posterior, covariances, 1) + spread.T * posterior @ spread
        self.precision = np.tensordot(posterior, precisions, 1)
        self._prior = np.tensordot(posterior, priors, 1)
        self._nuisance = nuisance
        self._residuals = residuals

    def estimate_free_stretches(self) -> tuple[Floats, Floats]:
        """Returns each spacing's log stretch and its variance, with a flat prior for that one."""
        precision = np.linalg.inv(self._prior + self._nuisance)
        gain = self._prior @ precision
        excess_variance = 1 / precision.diagonal()
        excess = precision @ self._residuals * excess_variance
        unexplained = 1 - gain.diagonal()
        variance: Floats = (self._prior - gain @ self._prior).diagonal().clip(0)
        stretch: Floats = gain @ self._residuals + unexplained * excess
        return stretch, variance + unexplained**2 * excess_variance


def _compute_log_p_positive(means: Floats, variances: Floats) -> Floats:
    """Returns the log probability that each of these normal variables is positive."""
    scores = (means / np.sqrt(2 * variances)).tolist()
    return np.log([math.erfc(-score) / 2 + 1e-300 for score in scores])
