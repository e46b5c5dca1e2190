"""Reads each link's descriptor, brightness and type from the plates between a run's pins.

At each pin, the plate of one of its two links lies on top. On roller chain that is alternately the
link before and the link after the pin, and on offset chain it is on the same side of every pin.
Points are complex numbers x + yj, in pixels.
"""

import math
from statistics import fmean

import cv2
import numpy as np

from camera.frame import Image
from models.detection.plate_sides import classify_plate_sides
from models.geometry.arrays import compute_row_medians
from models.geometry.pyramid import Pyramid, to_pyramid
from service.config.chain import ChainKind
from service.geometry.plates import DESCRIPTOR_SHAPE, Plates
from service.geometry.types import Floats, Ints, Points

# The patch that a descriptor is computed from: 0.33 by 0.75 pitch, centered on the link.
_PATCH_SAMPLES_PER_PITCH = 48
_ROWS, _COLUMNS = 16, 36
_PATCH_GRID = (
    np.arange(_COLUMNS) - (_COLUMNS - 1) / 2 + 1j * (np.arange(_ROWS)[:, None] - (_ROWS - 1) / 2)
) / _PATCH_SAMPLES_PER_PITCH
# The blur and the DCT are matrices, so that one product transforms all patches.
_BLUR_ACROSS, _BLUR_ALONG = (
    cv2.GaussianBlur(np.eye(size, dtype=np.float32), (1, 15), 2.5) for size in (_ROWS, _COLUMNS)
)
_DCT_ACROSS, _DCT_ALONG = (
    cv2.dct(np.eye(size, dtype=np.float32), flags=cv2.DCT_ROWS).T[:count]
    for size, count in zip((_ROWS, _COLUMNS), DESCRIPTOR_SHAPE, strict=True)
)
_MIN_LINKS_FOR_KIND = 3
_MAX_SIDE_LOG_ODDS = 4.0  # the network is not trusted beyond this for one pin
# The pins of one image share their light and slant, so more of them than this add no evidence.
_INDEPENDENT_PIN_COUNT = 2.0
_OFFSET_PRIOR_LOG_ODDS = -0.5
_CERTAIN_PROBABILITY = 0.97


def read_plates(image: Image | Pyramid, ellipses: Floats, pitch_offsets: Ints) -> Plates:
    """`ellipses` (n, 5) are the run's pins in order, and `pitch_offsets` is `Run.pitch_offsets`."""
    centers = np.asarray(ellipses[:, :2] @ (1, 1j), np.complex128)
    pins = np.interp(np.arange(pitch_offsets[-1] + 1), pitch_offsets, centers)
    links = np.diff(pins)
    pitch_px = float(np.abs(links).mean())
    pyramid = to_pyramid(image)
    points = (pins[:-1] + links / 2)[:, None, None] + links[:, None, None] * _PATCH_GRID
    patches = _sample_log_gray(pyramid, points, pitch_px / _PATCH_SAMPLES_PER_PITCH)
    descriptors = _compute_descriptors(patches)
    log_brightness = np.log(np.exp(patches[:, :, _COLUMNS // 3 : -_COLUMNS // 3]).mean((1, 2)))

    log_odds = classify_plate_sides(pyramid, np.column_stack([pins.real, pins.imag]), ellipses)
    log_odds = log_odds.clip(-_MAX_SIDE_LOG_ODDS, _MAX_SIDE_LOG_ODDS)
    # The probability that a link's plate is on top at both of its pins, minus that at neither.
    outer_scores = -np.diff(np.tanh(log_odds / 2)) / 2
    return Plates(descriptors, log_brightness, outer_scores, *_classify_kind(log_odds))


def _sample_log_gray(pyramid: Pyramid, points: Points, step_px: float) -> Floats:
    """Returns the log gray values at `points`, from the level whose pixels are about `step_px`."""
    level = max(math.floor(math.log2(step_px) + 0.3), 0)
    level_points = ((points + (0.5 + 0.5j)) / 2**level - (0.5 + 0.5j)).astype(np.complex64)
    grid = level_points.reshape(1, -1, points.shape[-1], 1).view(np.float32)
    gray = pyramid.sample_points(np.array([level]), grid, cv2.BORDER_REPLICATE)
    return np.asarray(np.log(np.reshape(gray, points.shape) + np.float32(4)))


def _compute_descriptors(patches: Floats) -> Floats:
    """Returns the descriptors (links, DESCRIPTOR_SIZE) of log gray `patches`.

    A high-pass filter removes the lighting, and tanh limits strong edges so that faint marks count.
    """
    detail = patches - _BLUR_ACROSS @ patches @ _BLUR_ALONG.T
    contrast = compute_row_medians(np.abs(detail).reshape(len(patches), -1))[:, None, None]
    dct = _DCT_ACROSS @ np.tanh(detail / (2 * contrast + 1e-3)) @ _DCT_ALONG.T
    dct = dct.reshape(len(patches), -1)[:, 1:]
    descriptors: Floats = dct / np.maximum(np.linalg.norm(dct, axis=1, keepdims=True), 1)
    return descriptors


def compute_offset_probability(side_log_odds: Floats) -> float:
    """Returns the probability of offset chain, given `classify_plate_sides` of three or more pins."""
    even = fmean(side_log_odds[::2].tolist())
    odd = fmean(side_log_odds[1::2].tolist())
    evidence = _INDEPENDENT_PIN_COUNT * (abs(even + odd) - abs(even - odd)) / 2
    return 1 / (1 + math.exp(-evidence - _OFFSET_PRIOR_LOG_ODDS))


def _classify_kind(side_log_odds: Floats) -> tuple[ChainKind | None, bool]:
    """Returns the kind of chain (None if uncertain), and whether offset chain is more likely."""
    if len(side_log_odds) <= _MIN_LINKS_FOR_KIND:
        return None, False
    probability = compute_offset_probability(side_log_odds)
    if max(probability, 1 - probability) < _CERTAIN_PROBABILITY:
        return None, probability > 0.5
    return ("offset", True) if probability > 0.5 else ("roller", False)
