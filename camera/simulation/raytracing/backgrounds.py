"""Backgrounds for rays that hit no mesh: a uniform level, or random blurred shapes."""

import cv2
import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import sample_log_uniform
from camera.simulation.raster.shapes import Array


def generate_background(rng: Generator, size: tuple[int, int]) -> Array:
    """Returns a random radiance image (height, width), relative to the chain's radiance."""
    if rng.random() < 0.4:
        return np.full(size[::-1], rng.choice([0, sample_log_uniform(rng, 1.2, 12)]), np.float32)
    image = np.full(size[::-1], rng.integers(256), np.uint8)
    sizes = np.sort(max(size) * 0.008 / rng.uniform(0.01, 1, rng.integers(8, 150)))
    for extent in sizes[::-1].astype(int).tolist():
        x, y = (rng.random(2) * size).astype(int).tolist()
        grey = (int(rng.integers(256)),)
        variant = rng.random()
        if variant < 0.3:
            axes = (extent, int(extent * rng.uniform(0.4, 1)))
            is_ring = rng.random() < 0.3
            thickness = 1 + extent // 4 if is_ring else -1
            cv2.ellipse(
                image, (x, y), axes, 180 * rng.random(), 0, 360, grey, thickness, cv2.LINE_AA
            )
        elif variant < 0.6:
            corners = (rng.normal(0, 2 * extent, (4, 2)) + np.array([x, y])).astype(np.int32)
            cv2.fillConvexPoly(image, cv2.convexHull(corners), grey, cv2.LINE_AA)
        elif variant < 0.88:
            dx, dy = rng.normal(0, max(size) / 2, 2).astype(int).tolist()
            cv2.line(image, (x - dx, y - dy), (x + dx, y + dy), grey, 1 + extent // 6, cv2.LINE_AA)
        else:
            text = "".join(rng.choice(list("ABCDGOQ0689aeo©"), rng.integers(2, 8)))
            cv2.putText(image, text, (x, y), 0, min(0.3 + extent / 15, 3), grey, 2, cv2.LINE_AA)
    radiance = (image.astype(np.float32) / 255) ** 2 * sample_log_uniform(rng, 0.4, 6)
    return np.asarray(cv2.GaussianBlur(radiance, (0, 0), sample_log_uniform(rng, 0.4, 6)))
