"""The thorough search of photos, with the shipped weights."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from models.detection.detector import Detector
from models.detection.photo_search import PhotoDetector
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid
from models.geometry.warped_view import WarpedView
from tests.models.images import render_chain


def shrink_chain(scales):
    """Returns a chain's image, scaled by `scales` in x and y, and its whole pins' ellipses."""
    image, pins = render_chain(24)
    image = image[300:900, 400:1200]
    shrunk = cv2.resize(image, None, fx=scales[0], fy=scales[1], interpolation=cv2.INTER_AREA)
    shift = np.multiply(scales, (-399.5, -299.5)) - 0.5
    return shrunk, ellipse.apply_affine(pins, np.diag(scales), shift)


@pytest.mark.parametrize("scales", [(0.3, 0.3), (0.8, 0.35)], ids=["tiny", "oblique"])
def test_photo_search_finds_tiny_and_oblique_pins(detector, scales):
    image, truth = shrink_chain(scales)
    pins = PhotoDetector(detector)(image)
    errors_px = np.linalg.norm(truth[:, None, :2] - pins.ellipses[:, :2], axis=2)
    is_whole = ellipse.compute_visibility(truth, image.shape[::-1]) == 1
    assert is_whole.sum() >= 6
    assert errors_px[is_whole].min(1).max() < 0.7
    assert errors_px.min(0).max() < 2


def test_oblique_weights_search_a_photo_in_which_the_others_find_no_row(detector):
    image, truth = shrink_chain((0.8, 0.35))
    insensitive = PhotoDetector(
        Detector(replace(detector.weights, candidate_score=1.1), detector.runtime)
    )
    assert len(insensitive.search_photo(Pyramid(image))) == 0
    pins = insensitive(image)
    assert len(pins) >= 6
    assert np.linalg.norm(truth[:, None, :2] - pins.ellipses[:, :2], axis=2).min(0).max() < 2


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (120, 160)])
def test_photo_search_finds_nothing_in_noise(detector, shape):
    image = np.random.default_rng(0).integers(90, 110, shape, np.uint8)
    assert len(PhotoDetector(detector)(image)) == 0


@pytest.mark.parametrize("matrix", [[[2, 0], [0, 2]], [[0.5, -0.2], [-0.2, 0.4]]])
def test_warped_view_maps_its_pixels_back_to_the_image(matrix):
    y, x = np.mgrid[:150, :200]
    image = (255 * np.clip(30.5 - np.hypot(x - 120.3, y - 60.7), 0, 1)).astype(np.uint8)
    view = WarpedView(Pyramid(image), np.array(matrix, float))
    (warped,) = view.crop_windows(0, np.zeros((1, 2), int), view.size)
    centroid = np.average(np.indices(warped.shape).reshape(2, -1).T, 0, warped.ravel())[::-1]
    center = view.map_to_image(np.array([[*centroid, 1, 1, 0]]))[0, :2]
    assert center == pytest.approx((120.3, 60.7), abs=0.1)
