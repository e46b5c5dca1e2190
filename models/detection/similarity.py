"""Scores an ellipse by its resemblance to the pins of a photo's clearest rows.

The pins of one chain have the same head, light and foreshortening. Bolts, holes and highlights
that the networks mistake for pins rarely share all three with them.
"""

from dataclasses import replace

import numpy as np

from models.detection.refinement import Estimates
from models.geometry import ellipse, polar
from models.geometry.ellipse import Floats
from models.geometry.patches import is_distinct
from models.geometry.pyramid import Pyramid

_PATCH_RADII = 2.2  # a patch shows the pin and this many radii of its plate
_PATCH_SAMPLES = 20  # across a patch
_STEPS = np.linspace(-_PATCH_RADII, _PATCH_RADII, _PATCH_SAMPLES)
_GRID = np.stack(np.meshgrid(_STEPS, _STEPS), 2)
_IS_IN_DISC = np.linalg.norm(_GRID, axis=2) <= _PATCH_RADII
# The log odds of a pin are this linear function of the networks' log odds, the correlation of the
# patches, and the differences of log size and of stretch.
_NETWORK_WEIGHT = 0.5
_CORRELATION_WEIGHT = 7.0
_SIZE_WEIGHT = -5.0
_STRETCH_WEIGHT = -10.0
_BIAS_LOG_ODDS = -2.0
# A pin of the right size can look different under dirt or in other light, so it loses at most this.
_MAX_PENALTY_LOG_ODDS = 2.0
_SAME_SIZE_DIFFERENCE = 0.15
_MAX_BONUS_LOG_ODDS = 5.0  # a bolt can resemble the pins, but the networks reject it firmly
_MAX_SIZE_DIFFERENCE = 0.7
_MAX_STRETCH_DIFFERENCE = 0.4


class ReferencePins:
    """Three or more `ellipses` (n, 5) that are certain to be pins in the image of `pyramid`."""

    def __init__(self, pyramid: Pyramid, ellipses: Floats) -> None:
        self._pyramid = pyramid
        self._ellipses = ellipses
        self._descriptors = _compute_descriptors(pyramid, ellipses)

    def rescore_estimates(self, estimates: Estimates) -> Estimates:
        """Returns `estimates` with log odds that include the resemblance to the other pins."""
        ellipses = estimates.ellipses
        is_other = is_distinct(ellipses[:, None], self._ellipses)
        correlations = _compute_descriptors(self._pyramid, ellipses) @ self._descriptors.T
        best_two = np.sort(np.where(is_other, correlations, 0), axis=1)[:, -2:]
        differences = polar.encode_shapes(ellipses)[:, None] - polar.encode_shapes(self._ellipses)
        size = np.abs(differences[..., 0]).min(1, where=is_other, initial=_MAX_SIZE_DIFFERENCE)
        stretches = np.linalg.norm(differences[..., 1:], axis=2)
        stretch = stretches.min(1, where=is_other, initial=_MAX_STRETCH_DIFFERENCE)
        log_odds = _NETWORK_WEIGHT * estimates.log_odds + _CORRELATION_WEIGHT * best_two.mean(1)
        log_odds += _SIZE_WEIGHT * size + _STRETCH_WEIGHT * stretch + _BIAS_LOG_ODDS
        floor = np.where(
            size < _SAME_SIZE_DIFFERENCE, estimates.log_odds - _MAX_PENALTY_LOG_ODDS, -np.inf
        )
        return replace(
            estimates, log_odds=np.clip(log_odds, floor, estimates.log_odds + _MAX_BONUS_LOG_ODDS)
        )


def _compute_descriptors(pyramid: Pyramid, ellipses: Floats) -> Floats:
    """Returns a zero-mean unit vector of each ellipse's patch, stretched to make it a circle."""
    axes = ellipse.to_axes(ellipses)
    rotations = axes / ellipses[:, None, 2:4]
    offsets_px = _GRID @ (axes @ rotations.mT)[:, None]
    step_px = ellipse.get_radii(ellipses) * 2 * _PATCH_RADII / _PATCH_SAMPLES
    levels = np.log2(step_px).round().clip(min=0).astype(np.int64)
    scales = 0.5 ** levels[:, None, None, None]
    points = (ellipses[:, None, None, :2] + offsets_px + 0.5) * scales - 0.5
    patches = np.log(
        pyramid.sample_points(levels, points.astype(np.float32))[:, _IS_IN_DISC] + 10.0
    )
    patches -= patches.mean(1, keepdims=True)
    return np.asarray(patches / (np.linalg.norm(patches, axis=1, keepdims=True) + 1e-3))
