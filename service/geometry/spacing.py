"""The spacings and elongation of one run, with the outer links as the scale reference.

Every result is a function of the pins' positions, so its uncertainty is propagated from theirs
through its gradient. That keeps the correlation between a spacing and the scale reference.
"""

from dataclasses import dataclass

import numpy as np

from service.config.chain import MAX_SHORTFALL_PCT, MIN_SHORTFALL_PCT, Chain
from service.geometry.plates import Plates, create_wrong_kind_problem
from service.geometry.problems import Problem, ProblemKind, UnmeasurableError
from service.geometry.run import Run
from service.geometry.types import COVERAGE_FACTOR, Bools, Floats, Ints, PlanePins

_MAX_SWAY_PCT = 1.0  # by which a frame's correction can lie outside the range of shortfalls
_MIN_ELONGATION_PCT = -1.0
_OUTER_TOLERANCE_PITCHES = 0.007  # by which outer links differ beyond noise: heads are eccentric
_MAX_CLEARANCE_PITCHES = 0.01  # by which compression can shorten a link
_CALIBRATION_U = 0.0004  # relative uncertainty of a length under a good calibration


@dataclass(frozen=True)
class Spacings:
    """Entry `i` of each array is for the spacing from the run's pin `i` to pin `i + 1`."""

    mm: Floats
    u_mm: Floats
    pitches: Ints
    outer: Bools  # the links that served as the scale reference
    correction_pct: float | None  # None without a scale reference
    elongation_pct: float | None
    u_pct: float | None
    # By which the outer links' scatter has widened `u_mm`. Most of that repeats on every lap.
    scatter_ratio: float = 1.0

    @property
    def min_elongation_pct(self) -> float:
        return (self.elongation_pct or 0) - (self.u_pct or 0)


def compute_spacings(
    run: Run, pins: PlanePins, chain: Chain, scale_u: float, plates: Plates | None = None
) -> Spacings:
    """Returns the run's spacings, scaled so that its outer links have the nominal pitch.

    `scale_u` is the scale's relative uncertainty from sway and heat. It applies if there is no
    outer link to correct the scale.
    """
    run.require_straight()
    pitch_mm = chain.pitch_mm
    raw_mm = np.linalg.norm(np.diff(pins.centers[run.pins], axis=0), axis=1)
    # (spacings, pins): the change of each spacing for one standard deviation of each pin.
    gradients = np.diff(np.diag(pins.sigmas[run.pins]), axis=0)
    if chain.kind == "offset":
        outer = np.zeros(len(raw_mm), bool)
    else:
        sigmas = np.linalg.norm(gradients, axis=1) / pitch_mm
        plate_parity = plates.outer_parity if plates else None
        outer = _select_outer_links(raw_mm / pitch_mm, sigmas, run.pitch_offsets, plate_parity)

    mm = raw_mm
    correction_pct = None
    scatter_ratio = 1.0
    if outer.any():
        weights = outer / (gradients**2).sum(1)
        outer_mm = weights @ raw_mm / weights.sum()
        correction_pct = 100 * (pitch_mm / outer_mm - 1)
        # If the outer links scatter more than the pins' sigmas predict, all uncertainties grow.
        variance_ratio = weights @ (raw_mm - outer_mm) ** 2 / max(outer.sum() - 1, 1)
        scatter_ratio = max(float(variance_ratio) ** 0.5, 1.0)
        mm = raw_mm * pitch_mm / outer_mm
        scale_gradients = np.outer(raw_mm / outer_mm, weights @ gradients / weights.sum())
        gradients = (gradients - scale_gradients) * scatter_ratio
        scale_u = 0.0

    def compute_u_mm(gradient: Floats, length_mm: Floats) -> Floats:
        noise_u_mm = COVERAGE_FACTOR * np.linalg.norm(gradient, axis=-1)
        return np.asarray(np.hypot(noise_u_mm, np.hypot(scale_u, _CALIBRATION_U) * length_mm))

    elongation_pct = u_pct = None
    if (mean_weights := compute_mean_pitch_weights(run.pitch_offsets, chain.kind)) is not None:
        mean_mm = mean_weights @ mm
        elongation_pct = float(100 * (mean_mm / pitch_mm - 1))
        u_pct = float(100 * compute_u_mm(mean_weights @ gradients, mean_mm) / pitch_mm)
    u_mm = compute_u_mm(gradients, mm)
    spacings = Spacings(
        mm,
        u_mm,
        np.diff(run.pitch_offsets),
        outer,
        correction_pct,
        elongation_pct,
        u_pct,
        scatter_ratio,
    )
    if problem := _find_scale_problem(spacings, chain, plates):
        raise UnmeasurableError(problem.kind, *problem.values)
    return spacings


def _find_scale_problem(spacings: Spacings, chain: Chain, plates: Plates | None) -> Problem | None:
    if plates and plates.is_another_kind(chain.kind, spacings.min_elongation_pct):
        return create_wrong_kind_problem(chain.kind)
    correction_pct = spacings.correction_pct or 0
    if not MIN_SHORTFALL_PCT - _MAX_SWAY_PCT <= correction_pct <= MAX_SHORTFALL_PCT + _MAX_SWAY_PCT:
        outer_mm = chain.pitch_mm / (1 + correction_pct / 100)
        return Problem(ProblemKind.WRONG_OUTER_LENGTH, (outer_mm, chain.pitch_mm))
    elongation_pct = spacings.elongation_pct or 0
    if elongation_pct + (spacings.u_pct or 0) < _MIN_ELONGATION_PCT:
        return Problem(ProblemKind.SHORTER_THAN_NEW, (-elongation_pct,))
    return None


def _select_outer_links(
    lengths: Floats, sigmas: Floats, pitch_offsets: Ints, plate_parity: int | None
) -> Bools:
    """Returns the mask of the spacings that serve as the scale reference. Lengths are in pitches.

    They are the links whose plates look like outer plates, whose parity is `plate_parity`. If that
    is None or would hide wear, they are the parity with the shorter links.
    """
    is_single = np.diff(pitch_offsets) == 1
    groups = [is_single & (pitch_offsets[:-1] % 2 == parity) for parity in (0, 1)]
    if not all(group.any() for group in groups):
        # All single links have one parity. A longer spacing averages both, and shows which it is.
        mean_lengths = (lengths / np.diff(pitch_offsets))[~is_single]
        if not len(mean_lengths):
            return np.zeros_like(is_single)
        max_length = mean_lengths.min() + _OUTER_TOLERANCE_PITCHES
        return np.asarray(is_single & (np.median(lengths[is_single]) <= max_length))

    def select_similar(group: Bools, index: int) -> Bools:
        tolerance = _OUTER_TOLERANCE_PITCHES + 3 * np.hypot(sigmas, sigmas[index])
        return np.asarray(group & (np.abs(lengths - lengths[index]) < tolerance))

    def find_median_index(group: Bools) -> int:
        indexes = np.flatnonzero(group)
        return int(indexes[np.argsort(lengths[indexes])[(len(indexes) - 1) // 2]])

    inliers = [select_similar(group, find_median_index(group)) for group in groups]
    weights: Floats = np.where(inliers, sigmas**-2, 0)  # (parities, spacings)
    means = weights @ lengths / weights.sum(1)
    difference_sigma = (1 / weights.sum(1)).sum() ** 0.5
    parity = int(means[1] < means[0])
    if plate_parity is not None:
        outer_mean = means[plate_parity]
        inner_mean = means[1 - plate_parity]
        is_nearer_nominal = abs(outer_mean - 1) < abs(inner_mean - 1)
        if abs(outer_mean - inner_mean) < 3 * difference_sigma:
            parity = plate_parity
        elif 0 < outer_mean - inner_mean < _MAX_CLEARANCE_PITCHES and is_nearer_nominal:
            return inliers[plate_parity]  # the inner links are compressed
    median = find_median_index(inliers[parity])
    shortest = int(np.where(is_single, lengths + 3 * sigmas, np.inf).argmin())
    if select_similar(is_single, median)[shortest] or lengths[shortest] > lengths[median]:
        return inliers[parity]
    # No link is shorter than an outer link. Several similar short links mean that a cranked link
    # has flipped the parity; a single one is a badly measured pin.
    outer = select_similar(is_single, shortest)
    if outer.sum() < 2:
        raise UnmeasurableError(ProblemKind.NO_SCALE_REFERENCE)
    return outer


def compute_mean_pitch_weights(pitch_offsets: Ints, kind: str) -> Floats | None:
    """Returns the weights (n - 1,) whose dot product with the spacings of n pins is the mean pitch.

    For roller chain the mean is over the longest spans of an even link count, which have as many
    inner links as outer ones. Returns None for fewer than three pins.
    """
    if len(pitch_offsets) < 3:
        return None
    indexes = np.arange(len(pitch_offsets))
    parities = pitch_offsets % (2 if kind == "roller" else 1)
    spans = [indexes[parities == parity][[0, -1]] for parity in set(parities)]
    counts = np.sum([(indexes[:-1] >= first) & (indexes[:-1] < last) for first, last in spans], 0)
    weights: Floats = counts / (counts @ np.diff(pitch_offsets))
    return weights
