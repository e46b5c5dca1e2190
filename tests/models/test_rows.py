"""Row evidence, row completion and the joint fit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.detection.detector import Detector
from models.detection.joint_fit import fit_rows_jointly
from models.detection.refinement import Estimates
from models.detection.rows import Rows
from models.geometry import polar
from tests.models.images import render_chain, select_nearby_pins


class OmittingDetector(Detector):
    """Drops the R-CNN's candidate for the ellipse `pin`."""

    def __init__(self, detector, pin):
        super().__init__(detector.weights, detector.runtime)
        self._pin = pin
        self.omitted_count = 0

    def find_candidates(self, pyramid):
        ellipses, scores = super().find_candidates(pyramid)
        keep = np.hypot(*(ellipses[:, :2] - self._pin[:2]).T) > self._pin[2]
        self.omitted_count += np.sum(~keep)
        return ellipses[keep], scores[keep]


def create_circles(points, radius=20.0):
    points = np.asarray(points, complex)
    ones = np.ones(len(points))
    return np.column_stack([points.real, points.imag, radius * ones, radius * ones, 0 * ones])


@given(angle=st.floats(-3.2, 3.2), turn=st.floats(-0.4, 0.4), missed_index=st.integers(3, 5))
def test_row_predicts_its_gap_and_both_continuations(angle, turn, missed_index):
    points = np.cumsum(170 * np.exp(1j * (angle + turn * np.arange(11))))
    rows = Rows(create_circles(np.delete(points[1:-1], missed_index)))
    predicted = rows.predict_missing_pins(np.arange(8))[:, :2] @ (1, 1j)
    distances = np.abs(predicted[:, None] - points[[0, missed_index + 1, -1]])
    assert distances.min(0).max() < 1
    assert distances.min(1).max() < 40


def test_ambiguous_pin_counts_only_in_row_of_similar_size():
    ellipses = np.concatenate([create_circles([0, 170, 340, 510, 900j]), create_circles([680], 40)])
    log_odds = Rows(ellipses).add_row_evidence(np.array([6, 6, -0.5, 6, 0.5, 0.5]))
    assert (log_odds > 0).tolist() == [True] * 4 + [False] * 2


def test_row_recovers_pin_that_rcnn_misses(detector):
    image, (pin, *_) = render_chain(45)
    omitting_detector = OmittingDetector(detector, pin)
    pins = omitting_detector(image)
    assert omitting_detector.omitted_count == 1
    assert len(select_nearby_pins(pins, *pin[:2], 0.6)) == 1
    assert len(pins) == len(detector(image))


def test_row_adds_no_pin_on_blank_plate(detector):
    image, (pin, *_) = render_chain(45)
    y, x = np.indices(image.shape)
    distance = np.hypot(x - pin[0], y - pin[1]) / pin[2]
    blank = np.where(distance < 2, np.median(image[(distance > 2) & (distance < 2.3)]), image)
    assert len(select_nearby_pins(detector(blank.astype(np.uint8)), *pin[:2], pin[2])) == 0


@pytest.mark.parametrize("angle", [0.0, 1.0, 2.5])
def test_joint_fit_locates_pin_with_one_visible_side(angle):
    truth = create_circles(170 * np.arange(7))
    truth[:, 2:4] *= np.linspace(0.9, 1.1, 7)[:, None]  # perspective
    # Too large, and shifted so that the visible side still fits.
    error = np.zeros((7, 5))
    error[3, :3] = 0.06 * np.array([np.cos(angle), np.sin(angle), 1])
    covariances = 0.003**2 * np.eye(5) + error[:, None] * error[..., None]
    pins = Estimates(polar.apply_corrections(truth, error), covariances, np.ones(7))
    fitted = fit_rows_jointly(pins, np.zeros(7, int), 1200)
    assert fitted.ellipses[:, :4] == pytest.approx(truth[:, :4], abs=0.12)
    assert fitted.sigma_radii[3] < 0.2 * pins.sigma_radii[3]
    ungrouped = fit_rows_jointly(pins, np.arange(7), 1200)
    assert np.array_equal(ungrouped.ellipses, pins.ellipses)
