"""Cracks, corrosion and gouges on a plate's face."""

from typing import Literal, get_args

import cv2
import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import BumpMap, sample_log_uniform, sample_rotation
from camera.simulation.raster.shapes import Array

DamageKind = Literal["cracked", "corroded", "gouged"]
DAMAGE_KINDS: tuple[DamageKind, ...] = get_args(DamageKind)
_TEXTURE_SIZE = 256  # in texels; the texture is one pitch wide


def generate_damage(
    rng: Generator, kind: DamageKind, pitch_mm: float, half_size_mm: complex
) -> tuple[BumpMap, Array]:
    """Returns a defect's relief and the complex points (n,) that it covers, in mm from the plate's
    center.

    The points are limited to a rectangle with the half size `half_size_mm` (`along + across j`).
    """
    half_size = half_size_mm * _TEXTURE_SIZE / pitch_mm
    mask = np.zeros((_TEXTURE_SIZE, _TEXTURE_SIZE), np.float32)
    start = complex(
        half_size.real * rng.uniform(-0.7, 0.7), half_size.imag * rng.uniform(-0.5, 0.5)
    )

    def draw_polyline(points: Array, width: float) -> None:
        xy: Array = np.column_stack([points.real, points.imag])
        vertices = np.round(8 * (xy + _TEXTURE_SIZE / 2)).astype(np.int32)  # 3 fractional bits
        line_mask = np.zeros(mask.shape, np.uint8)
        cv2.polylines(line_mask, [vertices], False, (255,), max(round(width), 1), cv2.LINE_AA, 3)
        np.maximum(mask, line_mask / np.float32(255), out=mask)

    def blur_field(field: Array, sigma: float) -> Array:
        return cv2.GaussianBlur(field.astype(np.float32), (0, 0), sigma)

    if kind == "cracked":  # starts at an edge, perpendicular to the load
        sign = rng.choice([-1, 1])
        headings = rng.normal(0, 0.25) + rng.normal(0, 0.55, 12)
        path = (
            start.real
            - 1j * sign * half_size.imag
            + np.cumsum(1j * sign * np.exp(1j * headings)) * half_size.imag * rng.uniform(0.1, 0.19)
        )
        draw_polyline(path[:7], rng.uniform(1.5, 3.6))
        draw_polyline(path[6:], rng.uniform(1, 2))
        height = -blur_field(mask, 0.8) * rng.uniform(0.5, 2.5)
        albedo_change = -mask * rng.uniform(0.65, 0.95)
    elif kind == "gouged":
        half_length = sample_rotation(rng) * rng.uniform(18, 45)
        width = rng.uniform(5, 12)
        t = np.linspace(-1, 1, 9)
        draw_polyline(start + half_length * t * (1 + 1j * rng.normal(0, 0.1) * t), width)
        height = (
            (0.5 * blur_field(mask, 0.6 * width) - blur_field(mask, 0.25 * width))
            * width
            * rng.uniform(0.6, 1.4)
        )
        albedo_change = mask * rng.uniform(0.3, 1.2)  # a gouge exposes bright metal
    else:
        y, x = np.mgrid[:_TEXTURE_SIZE, :_TEXTURE_SIZE] - _TEXTURE_SIZE / 2
        outline_noise = blur_field(rng.normal(size=mask.shape), 6)
        grain = blur_field(rng.normal(size=mask.shape), sample_log_uniform(rng, 1.2, 2.6))
        mask = np.clip(
            4
            * (
                1
                - np.abs(x + 1j * y - start) / rng.uniform(24, 50)
                + 0.2 * outline_noise / outline_noise.std()
            ),
            0,
            1,
        )
        pits = np.maximum(grain / grain.std(), 0) * mask
        height = -pits * rng.uniform(1.2, 3)
        albedo_change = -mask * rng.uniform(0.1, 0.45) - 0.45 * np.minimum(pits, 1)
    slope_y, slope_x = np.gradient(-height)
    relief = BumpMap(
        np.dstack([slope_x, slope_y, albedo_change]).astype(np.float32), pitch_mm / _TEXTURE_SIZE
    )
    points = (np.argwhere(mask > 0.5) - _TEXTURE_SIZE / 2) @ (1j, 1)
    visible = (np.abs(points.real) < half_size.real) & (np.abs(points.imag) < half_size.imag)
    return relief, points[visible] * pitch_mm / _TEXTURE_SIZE
