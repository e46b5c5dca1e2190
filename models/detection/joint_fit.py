"""Fits the pins of a row jointly. They share one shape, which perspective changes only slowly.

Where dirt or glare hides one side of a pin, its rim alone cannot distinguish a shifted pin from a
larger one. The other pins give the size, and the refiner's covariance converts that to the centre.
"""

import numpy as np

from models.detection.refinement import Estimates
from models.geometry import polar
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints

_MIN_ROW_PINS = 4
# The prior sigma of each shape term's trend over half the frame: constant, linear, square, cubic.
_TREND_SIGMAS = np.array([1.0, 0.1, 0.015, 0.004])
_SHAPE_SIGMA_RADII = 0.003  # of the difference between pin heads
_DEGREES_OF_FREEDOM = 4.0  # of Student's t distribution, which downweights an outlying pin


def fit_rows_jointly(pins: Estimates, row_labels: Ints, frame_px: int) -> Estimates:
    """`row_labels` (n,) are equal for the pins of one row. `frame_px` is the frame's longer side."""
    same_row = row_labels[:, None] == row_labels
    row_sizes = same_row.sum(1, keepdims=True)
    if not (is_fitted := row_sizes >= _MIN_ROW_PINS).any():
        return pins
    centres = pins.ellipses[:, :2]
    positions = (centres - same_row @ centres / row_sizes) / (frame_px / 2)
    kernel = same_row * np.polynomial.polynomial.polyval(positions @ positions.T, _TREND_SIGMAS**2)
    shapes = polar.encode_shapes(pins.ellipses)
    shapes -= same_row @ shapes / row_sizes
    noise = pins.covariances[:, [2, 3, 4], [2, 3, 4]] + _SHAPE_SIGMA_RADII**2
    residuals, variances = _compute_residuals(kernel, shapes, noise)
    chi_squared = (residuals**2 / (variances + noise)).sum(1, keepdims=True)
    noise = noise * _compute_variance_inflation(chi_squared)
    residuals, variances = _compute_residuals(kernel, shapes, noise)

    # A Kalman update, whose measurement is the shape that the other pins predict.
    prior = pins.covariances
    innovation = prior[:, 2:, 2:] + (variances + _SHAPE_SIGMA_RADII**2)[:, None] * np.eye(3)
    inverse = np.linalg.inv(innovation) * is_fitted[..., None]
    gain = prior[:, :, 2:] @ inverse
    chi_squared = residuals[:, None] @ inverse @ residuals[..., None]
    covariances = (prior - gain @ prior[:, 2:]) * _compute_variance_inflation(chi_squared)
    rotations = polar.build_rotations(-pins.ellipses[:, 4])
    corrections = (rotations @ gain @ -residuals[..., None])[..., 0]
    ellipses = polar.apply_corrections(pins.ellipses, corrections)
    return Estimates(ellipses, covariances, pins.log_odds)


def _compute_variance_inflation(chi_squared: Floats) -> Floats:
    """Returns Student's factor on the variance, at least 1, for residuals of three terms."""
    return np.maximum((_DEGREES_OF_FREEDOM + chi_squared) / (_DEGREES_OF_FREEDOM + 3), 1)


def _compute_residuals(kernel: Floats, values: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """Runs leave-one-out Gaussian process regression on each column of `values` (n, k).

    Returns each value minus the prediction from the other rows, and that prediction's variance.
    """
    inverse = np.linalg.inv(kernel + noise.T[:, None] * np.eye(len(kernel)))
    precision = inverse.diagonal(axis1=1, axis2=2).T
    residuals = (inverse @ values.T[..., None])[..., 0].T / precision
    return residuals, np.maximum(1 / precision - noise, 0)
