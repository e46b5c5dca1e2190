"""Converts a ray-traced scene's radiance to the image of a random industrial camera or phone."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from camera.simulation.raster.finishes import sample_log_uniform
from camera.simulation.raster.sensor import Sensor, apply_jpeg_artifacts
from camera.simulation.raster.shapes import Array

_PHONE_FRACTION = 0.35


def simulate_exposure(
    rng: Generator, radiance: Array, radius_px: float, direction: complex
) -> NDArray[np.uint8]:
    """Returns the image from a random sensor, often with bad exposure, focus or motion blur.

    `radiance` is normalized so that the chain's is about 1. `direction` is the chain's in the
    image, as a complex unit vector.
    """
    sensor = Sensor.create_random(rng, radius_px, direction)
    probabilities = 0.12, 0.12, 0.12, 0.07, 0.14
    overexposed, underexposed, defocused, motion_blurred, shallow = rng.random(5) < probabilities
    level = sample_log_uniform(rng, 0.9, 2.2) if overexposed else rng.uniform(0.2, 0.85)
    sensor = replace(sensor, level=level)
    if underexposed:
        level = sample_log_uniform(rng, 0.03, 0.25)
        sensor = replace(sensor, level=level, noise=min(sensor.noise, 2))
    if defocused:
        sensor = replace(sensor, blur_px=max(radius_px * rng.uniform(0.04, 0.17), sensor.blur_px))
    if motion_blurred:
        sensor = replace(sensor, motion_blur_px=direction * radius_px * rng.uniform(0.2, 0.7))
    size = radiance.shape[1], radiance.shape[0]
    radiance = radiance.astype(np.float32)
    if shallow:  # part of the image is outside the depth of field
        blurred = cv2.GaussianBlur(radiance, (0, 0), radius_px * rng.uniform(0.1, 0.35))
        blur_weight = cv2.resize(rng.uniform(-0.7, 1.5, (2, 2)).astype(np.float32), size).clip(0, 1)
        radiance += blur_weight * (blurred - radiance)
    if not overexposed and rng.random() < _PHONE_FRACTION:
        return _simulate_phone(rng, radiance, sensor)
    image = sensor.expose_image(radiance * sensor.compute_gain(size, 1.0), rng)
    return apply_jpeg_artifacts(image, rng) if rng.random() < 0.25 else image


def _simulate_phone(rng: Generator, radiance: Array, sensor: Sensor) -> NDArray[np.uint8]:
    """Returns the image after tone mapping, denoising, sharpening and compression."""
    sensor = replace(sensor, gamma=rng.uniform(0.42, 0.7), level=min(sensor.level, 0.75), sharpen=0)
    exposed = radiance * sensor.compute_gain((radiance.shape[1], radiance.shape[0]), 1.0)
    image = sensor.expose_image(exposed / (1 + rng.random() * exposed), rng)
    if rng.random() < 0.5:
        image = np.asarray(cv2.bilateralFilter(image, 5, rng.uniform(5, 25), 2), np.uint8)
    amount = rng.uniform(0, 1.5)
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 2.5))
    sharpened = cv2.addWeighted(image, 1 + amount, blurred, -amount, 0)
    levels = np.linspace(0, 1, 256)
    curve = levels - rng.uniform(0, 0.12) * np.sin(2 * np.pi * levels)  # adds contrast
    contrasted = cv2.LUT(sharpened, np.round(255 * curve).astype(np.uint8))
    return apply_jpeg_artifacts(np.asarray(contrasted, np.uint8), rng)
