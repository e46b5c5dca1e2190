"""A small copy of a frame with few pins, in which the tracker follows the plates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from service.geometry.types import Floats, Ints

# In a shorter view, most frames have at most one outer link, and some have no link at all.
SHORT_VIEW_PITCHES = 3.75
MIN_WIDE_VIEW_PINS = 5  # a run of so many pins proves a view that is not short
SAMPLES_PER_PITCH = 48


@dataclass(frozen=True)
class CloseUp:
    pixels: NDArray[np.uint8]  # at least `SAMPLES_PER_PITCH` of them span one pitch
    homography: Floats  # (3, 3), from millimetres in the plane to `pixels`
    view_pitches: float  # the length of the image's longer side in the plane

    @property
    def is_short(self) -> bool:
        return self.view_pitches < SHORT_VIEW_PITCHES

    def sample_strip(self, corner_mm: Floats, step_mm: Floats, shape: tuple[int, int]) -> Floats:
        """Returns log gray values of `shape` (rows, columns) on a square grid in the plane.

        `corner_mm` (2,) is the first sample, and `step_mm` (2,) the vector from column to column.
        """
        rows, columns = np.indices(shape)
        points_mm = complex(*corner_mm) + complex(*step_mm) * (columns + 1j * rows)
        x, y, depth = (
            x_weight * points_mm.real + y_weight * points_mm.imag + constant
            for x_weight, y_weight, constant in self.homography.tolist()
        )
        height, width = self.pixels.shape
        left, x_share = _split_coordinates(x / depth, width)
        top, y_share = _split_coordinates(y / depth, height)
        pixels = self.pixels.ravel()
        corners = top * width + left
        upper, lower = (
            pixels[indexes] * (1 - x_share) + pixels[indexes + 1] * x_share
            for indexes in (corners, corners + width)
        )
        gray: Floats = upper + (lower - upper) * y_share
        return np.log(gray + 4, dtype=np.float32)


def _split_coordinates(coordinates: Floats, size: int) -> tuple[Ints, Floats]:
    """Returns the whole and the fractional parts, clamped so that the next pixel exists too."""
    raised: Floats = np.maximum(coordinates, 0)
    clamped: Floats = np.minimum(raised, size - 1.001)
    whole = clamped.astype(np.int64)
    return whole, clamped - whole
