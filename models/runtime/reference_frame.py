"""A synthetic frame with one row of pins, on which two runtimes can be compared."""

import cv2
import numpy as np

from models.geometry.patches import PATCH_PX
from models.geometry.pyramid import Image

DEFAULT_SIZE = 2048, 2048
_RADIUS_PX = 22
_PITCH_PX = 131.3
_MAX_PIN_COUNT = 15  # more would enlarge the tensor program that this frame validates
# The washer, the shadow and the pin: size in pin radii, offset in pixels, and intensity.
_DISCS = (1.7, 0, 140), (1.15, 3, 50), (1, 0, 200)
_SUBPIXEL_BITS = 4


def render_reference_frame(size: tuple[int, int] = DEFAULT_SIZE) -> Image:
    """Returns a deterministic image of `size` (width, height), enlarged to at least one patch."""
    width, height = (max(side, PATCH_PX) for side in size)
    image = np.full((height, width), 40, np.uint8)
    row_y = height // 2
    image[row_y - 55 : row_y + 55] = 110
    for index, pin_x in enumerate(np.arange(70, width - 70, _PITCH_PX)[-_MAX_PIN_COUNT:]):
        for radii, offset_px, grey in _DISCS:
            x, y, radius = (
                round(value * 2**_SUBPIXEL_BITS)
                for value in (
                    pin_x + offset_px,
                    row_y + offset_px + 0.3 * index,
                    radii * _RADIUS_PX,
                )
            )
            cv2.circle(image, (x, y), radius, grey, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)
    noise = np.random.default_rng(0).integers(0, 6, image.shape, np.uint8)
    return np.asarray(cv2.GaussianBlur(image, (0, 0), 0.8) + noise, np.uint8)
