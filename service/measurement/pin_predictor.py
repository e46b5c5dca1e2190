"""Predicts where a run's pins are in a later frame, so that the detector can skip its search.

A prediction needs the chain's displacement only modulo the pitch. That is measured in the image: the
run is averaged over its pitches, and the result is matched with that of the earlier frame. A wrong
prediction costs only time: the detector searches wherever a predicted pin is not found.
Points are complex numbers x + yj, in pixels.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from camera.frame import Image
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from service.geometry.run import MAX_GAP_PITCHES
from service.geometry.types import Ints
from service.measurement.templates import PinTemplates

MIN_PREDICTOR_PINS = 3
_DEGREES = np.arange(3)  # of the polynomial along the run, which describes the perspective
_RIDGE_PENALTY = np.diag([0, 0, 1e-3])
_SAMPLES_PER_PITCH = 32
_MAX_PROFILE_PITCHES = 8
_PROFILE_HALF_ROWS = 6
_MAX_SWAY_ROWS = 4
_ROW_OFFSETS = np.arange(
    -_PROFILE_HALF_ROWS - _MAX_SWAY_ROWS, _PROFILE_HALF_ROWS + _MAX_SWAY_ROWS + 1
)
_LOG_GRAY = np.log(np.arange(256, dtype=np.float32) + 8)
_MIN_CORRELATION = 0.25  # of two profiles; under it the run is taken to be gone


class PinPredictor:
    """An immutable model of the run in `image`, from its `ellipses` (n, 5) and `Run.pitch_offsets`.

    It needs `MIN_PREDICTOR_PINS`. Positions are in pitches from the run's middle.
    """

    def __init__(self, image: Image, ellipses: Floats, pitch_offsets: Ints) -> None:
        link_count = int(pitch_offsets[-1])
        self._half_length = link_count / 2
        basis = (pitch_offsets - self._half_length)[:, None] ** _DEGREES
        values = np.array([*ellipses.T[:2], *ellipse.compute_moments(ellipse.to_axes(ellipses))]).T
        # (3, 5): from the basis to a pin's x, y and its moments xx, xy, yy.
        self._coefficients = np.linalg.solve(basis.T @ basis + _RIDGE_PENALTY, basis.T @ values)
        self._templates = PinTemplates(image, ellipses)

        origin, link, curvature = (self._coefficients[:, :2] @ (1, 1j)).tolist()
        self._row_step = 1j * link / _SAMPLES_PER_PITCH
        pitch_count = min(link_count, _MAX_PROFILE_PITCHES)
        positions = np.arange(pitch_count * _SAMPLES_PER_PITCH) / _SAMPLES_PER_PITCH
        positions -= pitch_count / 2
        points = origin + positions * (link + positions * curvature)
        grid = (points + self._row_step * _ROW_OFFSETS[:, None]).astype(np.complex64)
        self._grid = grid[..., None].view(np.float32)
        self._profile = self._compute_profile(image)[_MAX_SWAY_ROWS:-_MAX_SWAY_ROWS]

    def predict_pins(self, image: Image) -> Floats | None:
        """Returns ellipses (n, 5) that extend past both ends of the run, or None if it is gone."""
        profile = self._compute_profile(image)
        wrapped = np.concatenate([profile, profile[:, :-1]], 1)
        correlations = cv2.matchTemplate(wrapped, self._profile, cv2.TM_CCOEFF_NORMED)
        _, correlation, _, (column, row) = cv2.minMaxLoc(correlations)
        if correlation < _MIN_CORRELATION:
            return None
        displacement = (column / _SAMPLES_PER_PITCH + 0.5) % 1 - 0.5
        end = self._half_length + MAX_GAP_PITCHES
        positions = np.arange(-end, end + 0.5)[:, None] + displacement
        centers = positions**_DEGREES @ self._coefficients[:, :2]
        sway = self._row_step * (row - _MAX_SWAY_ROWS)
        centers += sway.real, sway.imag
        clipped = positions.clip(-self._half_length, self._half_length)
        xx, xy, yy = (clipped**_DEGREES @ self._coefficients[:, 2:]).T
        if not ((xx > 0) & (xx * yy > xy * xy)).all():
            return None
        return self._templates.align_ellipses(image, ellipse.from_moments(centers, xx, xy, yy))

    def _compute_profile(self, image: Image) -> NDArray[Any]:
        """Returns the edges (rows, `_SAMPLES_PER_PITCH`) across the run, summed over its pitches.

        Their contrast is limited, so that one painted or gleaming link does not outweigh the others.
        """
        gray = cv2.remap(image, self._grid, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        edges = cv2.Sobel(cv2.LUT(gray, _LOG_GRAY), cv2.CV_32F, 1, 0)
        limited = np.tanh(edges).reshape(len(gray), -1, _SAMPLES_PER_PITCH)
        return np.asarray(limited.sum(1))
