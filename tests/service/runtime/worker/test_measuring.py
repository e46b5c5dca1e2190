"""Pin prediction and forked lanes save time, and change no result."""

from dataclasses import replace

import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.detector import Detector
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.measurement.frame import measure_frame
from service.measurement.pin_tracker import SEARCH_INTERVAL_FRAMES, BatchMeasurer
from service.runtime.worker.measuring import ForkedMeasurer, FrameMeasurer, FreezeDetector
from tests.support.images import SEED

CAMERA = create_virtual_camera((1536, 384), 2500, 1.6, 0.02, 0.1j)
TABLES = {"chain": {"kind": "roller", "pitch_mm": 100}, "calibration": {"file": ""}}
LINE = LineConfig("line", LineFile.model_validate(TABLES), CAMERA)


@pytest.fixture(scope="module")
def chain():
    return RunningChain(LoopConfig("roller", 100, 22, 40, SEED), CAMERA)


def measure_sequence(detector, images):
    """Yields each image's result, and whether the full-frame search (the gate) ran on it."""
    gate_calls = []
    gate = detector.runtime.gate
    spy_runtime = replace(detector.runtime, gate=lambda image: gate_calls.append(1) or gate(image))
    measurer = FrameMeasurer(Detector(detector.weights, spy_runtime), 1)
    freeze_detector = FreezeDetector()
    for number, image in enumerate(images):
        gate_calls.clear()
        outcome = measurer(Frame(image, "", number), freeze_detector.add_image(image), [LINE])
        yield outcome.measured[0].result, bool(gate_calls)


def list_pitches(result):
    return [spacing.pitches for spacing in result.spacings]


def assert_equal_to_full_search(detector, images, results, line=LINE):
    for image, result in zip(images, results, strict=True):
        expected = measure_frame(Frame(image, ""), detector, line).result
        assert (result.valid, result.reason) == (expected.valid, expected.reason)
        assert list_pitches(result) == list_pitches(expected)
        for spacing, expected_spacing in zip(result.spacings, expected.spacings, strict=True):
            assert spacing.mm == pytest.approx(expected_spacing.mm, abs=expected_spacing.u_mm)


@pytest.mark.parametrize("pitches_per_frame", [0.0, -0.3, 3.85])
def test_constant_speed_needs_few_full_searches(detector, chain, pitches_per_frame):
    images = [chain.render_at_travel(0.1 + pitches_per_frame * number).image for number in range(8)]
    results, searched = zip(*measure_sequence(detector, images), strict=True)
    assert sum(searched) <= 2
    assert_equal_to_full_search(detector, images, results)


def test_speed_changes_and_a_dark_frame_change_no_result(detector, chain):
    positions = 0, 0.1, 0.2, 0.7, 0.7, 0.45, 1.9, 2.0, 2.1, 2.2, 2.3
    images = [chain.render_at_travel(position).image for position in positions]
    images[8] = images[8] // 100
    results = [result for result, _ in measure_sequence(detector, images)]
    assert [result.valid for result in results] == [True] * 8 + [False, True, True]
    assert_equal_to_full_search(detector, images, results)


def test_first_repetition_of_an_image_is_invalid(detector, chain):
    image = chain.render_at_travel(0).image
    first, repeated = (result for result, _ in measure_sequence(detector, [image, image]))
    assert (first.valid, repeated.valid, "frozen" in repeated.reason) == (True, False, True)


@pytest.fixture(scope="module")
def samples(chain):
    """Frames in which the joints 38, 39 and 0 enter the view."""
    return [chain.render_at_travel(0.45 * index - 6) for index in range(16)]


@pytest.mark.parametrize("covered", [{0}, {39, 0}, {38, 39, 0}])
def test_covered_pins_cause_no_false_or_missed_detections(detector, samples, covered):
    images = [sample.image.copy() for sample in samples]
    visible_centers = []
    for sample, image in zip(samples, images, strict=True):
        centers = sample.rims.mean(1)
        is_covered = np.isin(sample.joints, list(covered))
        visible_centers.append(centers[~is_covered])
        for x, y in centers[is_covered].astype(int):
            image[y - 70 : y + 70, max(x - 70, 0) : x + 70] = 90
    outcomes = measure_sequence(detector, images)
    for image, centers, (result, _) in zip(images, visible_centers, outcomes, strict=True):
        assert len(result.pins) >= len(measure_frame(Frame(image, ""), detector, LINE).result.pins)
        assert all(np.hypot(*(centers - (pin.x, pin.y)).T).min() < 1 for pin in result.pins)
    assert any(spacing.pitches == len(covered) + 1 for spacing in result.spacings)


@pytest.mark.parametrize(("fps", "frame_count"), [(None, SEARCH_INTERVAL_FRAMES), (5, 11)])
def test_second_run_is_detected_by_the_periodic_search(detector, chain, fps, frame_count):
    tall_line = replace(LINE, calibrated=replace(CAMERA, image_size=(1536, 768)))
    measurer = FrameMeasurer(detector, 1)
    rng = np.random.default_rng(0)
    image = chain.render_at_travel(0).image
    reasons = []
    for number in range(frame_count + 2):
        stacked_image = np.vstack([image, image * (number > 4)]) ^ rng.integers(
            2, size=1536, dtype="u1"
        )
        frame = Frame(stacked_image, "", number, fps and number / fps)
        reasons.append(measurer(frame, False, [tall_line]).measured[0].result.reason)
    assert reasons[:5] == [None] * 5
    assert all(reason.startswith("two runs") for reason in reasons[-3:])


def test_guided_batch_skips_the_rcnn_and_misses_no_second_run(detector, samples):
    rcnn_calls = []
    rcnn = detector.runtime.rcnn
    spy_runtime = replace(detector.runtime, rcnn=lambda image: rcnn_calls.append(1) or rcnn(image))
    tall_line = replace(LINE, calibrated=replace(CAMERA, image_size=(1536, 768)))
    measurer = BatchMeasurer(Detector(detector.weights, spy_runtime), tall_line)
    images = [np.vstack([sample.image, np.full_like(sample.image, 90)]) for sample in samples[:13]]
    images[12][384:] = samples[0].image
    results, searched = [], []
    for image in images:
        rcnn_calls.clear()
        results.append(measurer(Frame(image, "")))
        searched.append(bool(rcnn_calls))
    assert all(searched[:8]) and sum(searched[8:12]) <= 1
    assert results[12].reason.startswith("two runs")
    assert_equal_to_full_search(detector, images[8:], results[8:], tall_line)


def test_forked_measurer_gives_the_same_results_and_follows_the_settings(detector, samples):
    local = FrameMeasurer(detector, 1)
    forked = ForkedMeasurer(FrameMeasurer(detector, 1), [LINE])
    resized_line = replace(LINE, calibrated=replace(CAMERA, image_size=(640, 480)))
    are_valid = []
    for sample, line in zip(samples, [LINE, LINE, resized_line, resized_line, LINE], strict=False):
        expected, actual = (
            measurer(Frame(sample.image, ""), False, [line]).measured[0].result
            for measurer in (local, forked)
        )
        assert actual.model_dump() == expected.model_dump()
        are_valid.append(actual.valid)
    forked.close()
    assert are_valid == [True, True, False, False, True]
