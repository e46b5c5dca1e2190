"""Converts radiance to grey levels: uneven illumination, blur, exposure, gamma and noise."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from camera.simulation.raster.finishes import sample_log_uniform
from camera.simulation.raster.shapes import Array

_BAND_ROWS = 32  # keeps the temporaries in cache


@dataclass(frozen=True, eq=False)
class Sensor:
    illumination: Array  # low-resolution map (cells, cells) of the illumination over the image
    blur_px: float
    motion_blur_px: complex  # the chain's travel during the exposure
    level: float  # target grey level of the chain, in [0, 1]
    gamma: float
    noise: float  # standard deviation in grey levels, at mid grey
    sharpen: float

    @classmethod
    def create_random(cls, rng: Generator, pin_radius_px: float, direction: complex) -> "Sensor":
        """Returns a random sensor for pins of radius `pin_radius_px` that move along the complex
        unit vector `direction` in the image."""
        cell_count = rng.integers(2, 6)
        return cls(
            illumination=np.exp(
                rng.normal(0, sample_log_uniform(rng, 0.05, 0.5), (cell_count, cell_count))
            ),
            blur_px=min(sample_log_uniform(rng, 0.3, 1.5), 0.3 + 0.06 * pin_radius_px),
            motion_blur_px=direction
            * pin_radius_px
            * rng.uniform(0.05, 0.3)
            * (rng.random() < 0.15),
            level=sample_log_uniform(rng, 0.05, 0.3)
            if rng.random() < 0.3
            else rng.uniform(0.25, 0.85),
            gamma=1.0 if rng.random() < 0.55 else rng.uniform(0.45, 0.9),
            noise=sample_log_uniform(rng, 0.5, 4),
            sharpen=rng.uniform(0.3, 1.2) * (rng.random() < 0.15),
        )

    def compute_gain(self, size: tuple[int, int], chain_radiance: float) -> Array:
        """Returns the gain per pixel (height, width) that exposes `chain_radiance` to `level`."""
        illumination = cv2.resize(
            self.illumination.astype(np.float32), size, interpolation=cv2.INTER_CUBIC
        )
        exposure = np.float32(self.level ** (1 / self.gamma) / chain_radiance)
        return np.asarray(np.maximum(illumination, 0.05) * exposure)

    def expose_image(self, radiance: Array, rng: Generator) -> NDArray[np.uint8]:
        """Returns the 8-bit image of `radiance` (height, width), with noise drawn from `rng`."""
        image: Array = cv2.GaussianBlur(radiance, (0, 0), self.blur_px)
        if abs(self.motion_blur_px) > 1:
            image = cv2.filter2D(image, -1, _create_motion_blur_kernel(self.motion_blur_px))
        for top in range(0, len(image), _BAND_ROWS):
            band = np.clip(image[top : top + _BAND_ROWS], 0, 1.05) ** self.gamma
            unit_noise = rng.standard_normal(band.shape, np.float32)
            noise = unit_noise * (self.noise * np.sqrt(0.1 + 1.8 * band))
            image[top : top + _BAND_ROWS] = 255 * band + noise
        if self.sharpen:
            image += self.sharpen * (image - cv2.GaussianBlur(image, (0, 0), 1.5))
        return np.asarray(np.clip(np.add(image, 0.5, image), 0, 255, image), np.uint8)


def apply_jpeg_artifacts(image: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Returns `image` after JPEG encoding at a random quality and decoding."""
    _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 96))])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE), np.uint8)


def _create_motion_blur_kernel(travel: complex) -> Array:
    """Returns a line kernel for `travel` pixels. It is centered on the middle of the exposure, so
    the ground truth does not shift."""
    radius_px = int(abs(travel) / 2) + 1
    y, x = np.mgrid[-radius_px : radius_px + 1, -radius_px : radius_px + 1]
    offset = (x + 1j * y) * abs(travel) / travel
    kernel = np.clip(1 - np.abs(offset.imag), 0, 1) * np.clip(
        abs(travel) / 2 + 0.5 - np.abs(offset.real), 0, 1
    )
    return np.asarray(kernel / kernel.sum(), np.float32)
