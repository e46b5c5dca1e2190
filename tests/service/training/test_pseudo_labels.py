"""Automatic labels from a recording, and the comparison of weights."""

from dataclasses import replace

import numpy as np
import pytest

from camera.frame import Frame
from camera.sources.frame_table import write_frame
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid
from models.training.sample import Sample
from service.config.line import load_line
from service.errors import SetupError
from service.training.comparison import compare_weights, find_regressions
from service.training.pseudo_labels import label_recording
from service.training.simulated import get_true_ellipses
from tests.support.images import create_line_and_chain


class FaultyDetector:
    """Applies `inject_fault` to the real detector's pins, sorted from left to right."""

    def __init__(self, detector, inject_fault):
        self.runtime = detector.runtime
        self._detector = detector
        self._inject_fault = inject_fault

    def __call__(self, image):
        pins = self._detector(image)
        return self._inject_fault(pins[pins.ellipses[:, 0].argsort()])


def test_missed_pins_are_labeled_and_occluded_ones_are_not(tmp_path, detector):
    file, chain = create_line_and_chain(tmp_path)
    (directory := tmp_path / "frames").mkdir()
    renderings = [chain.render_at_travel(index * 0.4) for index in range(12)]
    for index, rendered in enumerate(renderings):
        rendered.image[:, 690:790] = 60  # a post in front of the chain
        write_frame(directory, Frame(rendered.image, "", index, index / 10))
    right_side_detector = FaultyDetector(
        detector, lambda pins: pins[np.flatnonzero(pins.ellipses[:, 0] > 300)]
    )
    samples = label_recording(directory, load_line(file), right_side_detector)
    assert len(samples) == len(renderings)
    recovered_count = 0
    for sample, rendered in zip(samples, renderings, strict=True):
        truth = get_true_ellipses(rendered)
        x = sample.ellipses[:, 0]
        assert ellipse.compute_iou(sample.ellipses, truth).max(1).min() > 0.85
        assert not ((x > 705) & (x < 775)).any()
        foreground = np.concatenate([sample.ellipses, sample.ignored])
        assert ellipse.compute_iou(truth, foreground).max(1)[1:-1].min() > 0.3
        recovered_count += (x < 300).sum()
    assert recovered_count >= 1.3 * len(renderings)
    single_pin_detector = FaultyDetector(detector, lambda pins: pins[np.arange(1)])
    with pytest.raises(SetupError, match="only 0 frames"):
        label_recording(directory, load_line(file), single_pin_detector)


def test_a_wear_bias_is_a_regression_even_with_equal_recall(tmp_path, detector):
    def shift_odd_pins(pins):
        shift_px = np.outer(np.arange(len(pins)) % 2 * 0.4, [1, 0, 0, 0, 0])
        return replace(pins, ellipses=pins.ellipses + shift_px)

    _, chain = create_line_and_chain(tmp_path)
    renderings = [chain.render_frame(index) for index in range(4)]
    samples = [
        Sample(Pyramid(rendered.image), get_true_ellipses(rendered)) for rendered in renderings
    ]
    old, new = compare_weights(detector, FaultyDetector(detector, shift_odd_pins), samples)
    assert new.missed_count == old.missed_count
    assert new.wear_error_pct == pytest.approx(0.28, abs=0.08)
    assert "measure wear less well" in find_regressions(old, new)
    assert find_regressions(new, old) == find_regressions(old, old) == []
