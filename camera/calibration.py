"""OpenCV's camera model, and the pose of the plane that contains the pins' end faces."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

# OpenCV's default of five iterations leaves pixels of error in the corners of a wide lens.
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-7)
_COVERAGE_MARGIN = 0.06  # fraction of the image's longer side


@dataclass(frozen=True, eq=False)
class Calibration:
    """Maps pixels to mm on the plane Z = 0, whose pose is given by `rvec` and `tvec_mm`."""

    image_size: tuple[int, int]  # width, height
    camera_matrix: Floats
    distortion: Floats
    rvec: Floats
    tvec_mm: Floats
    scale_u_pct: float = 0.0  # half-width of the scale's 95 % interval
    covered: Floats | None = None  # polygon (n, 2) around the pixels that were used in the fit

    @cached_property
    def id(self) -> str:
        """An 8-digit hexadecimal checksum that identifies the calibration in stored records."""
        parts = self.image_size, self.camera_matrix, self.distortion, self.rvec, self.tvec_mm
        return hashlib.sha256(np.concatenate(parts, None, dtype="<f8").tobytes()).hexdigest()[:8]

    @cached_property
    def rotation(self) -> Floats:
        """The rotation matrix (3, 3) from plane coordinates to camera coordinates."""
        return np.asarray(cv2.Rodrigues(self.rvec)[0], np.float64)

    @cached_property
    def camera_mm(self) -> Floats:
        """The camera's position (3,) in plane coordinates."""
        position_mm: Floats = -self.rotation.T @ self.tvec_mm
        return position_mm

    @cached_property
    def center_mm(self) -> Floats:
        """The point (2,) of the plane at the center of the image."""
        return self.to_plane((np.array(self.image_size) - 1) / 2)

    @property
    def is_from_chain(self) -> bool:
        """Whether it was fitted to a running chain. That fit has no roll; a board's always has."""
        return self.covered is not None and self.rvec[2] == 0

    def contains_pixels(self, pixels: Floats) -> NDArray[np.bool_]:
        """Returns a mask (n,) of the `pixels` (n, 2) inside `covered` or within a margin of it."""
        if self.covered is None:
            return np.ones(len(pixels), bool)
        polygon = self.covered.astype(np.float32)
        signed_distances = [cv2.pointPolygonTest(polygon, pixel, True) for pixel in pixels.tolist()]
        return np.array(signed_distances) > -_COVERAGE_MARGIN * max(self.image_size)

    def to_plane(self, pixels: Floats) -> Floats:
        """Converts `pixels` (..., 2) to mm on the plane (..., 2), or to NaN beyond the horizon."""
        if not pixels.size:
            return np.empty(pixels.shape)
        undistorted = cv2.undistortPoints(
            np.ascontiguousarray(pixels, np.float64).reshape(-1, 1, 2),
            self.camera_matrix,
            self.distortion,
            criteria=_UNDISTORT_CRITERIA,
        ).reshape(-1, 2)
        rays = undistorted @ self.rotation[:2] + self.rotation[2]
        ray_length = -self.camera_mm[2] / rays[:, 2:]
        points = self.camera_mm[:2] + rays[:, :2] * np.where(ray_length > 0, ray_length, np.nan)
        return np.reshape(points, pixels.shape)

    def to_pixels(self, points_mm: Floats) -> Floats:
        """Projects `points_mm` (..., 2) on the plane to pixels (..., 2)."""
        if not points_mm.size:
            return np.empty(points_mm.shape)
        points = np.pad(points_mm.reshape(-1, 2), ((0, 0), (0, 1)))
        pixels, _ = cv2.projectPoints(
            points, self.rvec, self.tvec_mm, self.camera_matrix, self.distortion
        )
        return np.asarray(pixels, np.float64).reshape(points_mm.shape)
