"""The input encoding of the 8-bit networks, and the comparison of their pins with float32's."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import cv2
import numpy as np

from models.detection.pins import Pins
from models.geometry.pyramid import Image

GRAPH_SUFFIX = "-8"  # of an 8-bit graph's name in the weights file
# `models.networks.layers.normalize_intensity` equals `(code - INPUT_ZERO_POINT) * INPUT_SCALE`.
INPUT_SCALE = 0.0155
INPUT_ZERO_POINT = 154
_CODES = np.rint((np.log(np.arange(256) + 5) - 4) / INPUT_SCALE + INPUT_ZERO_POINT).astype(np.uint8)
# The first convolution's stride and padding. Its input gets a space-to-depth transform, because
# 8-bit kernels are slow on a single channel.
BLOCK_PX = 4
PADDING_PX = 2

_CONFIDENT_SCORE = 0.9
_MAX_UNMATCHED_FRACTION = 0.03
_MAX_SHIFT_SIGMAS = 0.5


def encode_images(images: Image) -> Image:
    """Converts grey `images` (n, h, w) to the input of the 8-bit gate and R-CNN: log intensity
    codes, padded, with each block of `BLOCK_PX` x `BLOCK_PX` pixels as channels."""
    count, height, width = images.shape
    shape = count, height + 2 * PADDING_PX, width + 2 * PADDING_PX
    codes = np.full(shape, INPUT_ZERO_POINT, np.uint8)
    for image, padded in zip(images, codes, strict=True):
        cv2.LUT(image, _CODES, padded[PADDING_PX:-PADDING_PX, PADDING_PX:-PADDING_PX])
    block_rows = codes.view(f"u{BLOCK_PX}").reshape(count, height // BLOCK_PX + 1, BLOCK_PX, -1)
    return np.stack([block_rows[:, :, row] for row in range(BLOCK_PX)], 3).view(np.uint8)


class Difference(NamedTuple):
    pin_count: int  # pins that either detector reports with confidence
    unmatched_count: int  # those of them that the other detector misses
    shift_sigmas: float  # the median distance between matched centres, in standard deviations

    @property
    def is_small(self) -> bool:
        return (
            self.unmatched_count <= _MAX_UNMATCHED_FRACTION * self.pin_count
            and self.shift_sigmas <= _MAX_SHIFT_SIGMAS
        )

    def __str__(self) -> str:
        return (
            f"{self.unmatched_count} of {self.pin_count} pins are lost or new, "
            f"and the median pin moves by {self.shift_sigmas:.2f} of its standard deviation"
        )


def compare_detectors(
    first: Callable[[Image], Pins], second: Callable[[Image], Pins], images: Iterable[Image]
) -> Difference:
    shifts_sigmas = list[float]()
    unmatched_count = 0
    for image in images:
        results = first(image), second(image)
        for pins, other_pins in results, results[::-1]:
            confident = pins[np.flatnonzero(pins.score >= _CONFIDENT_SCORE)]
            for ellipse, sigma_px in zip(confident.ellipses, confident.sigma_px, strict=True):
                offsets = other_pins.ellipses[:, :2] - ellipse[:2]
                shift_px = np.hypot(*offsets.T).min(initial=np.inf)
                shifts_sigmas.append(shift_px / sigma_px)
                unmatched_count += int(shift_px > ellipse[2])
    median_shift = float(np.median(shifts_sigmas)) if shifts_sigmas else np.inf
    return Difference((len(shifts_sigmas) + unmatched_count) // 2, unmatched_count, median_shift)
