"""The shipped weights, on images that they were not trained on."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.architecture import Design
from models.detection import metrics
from models.detection.detector import Detector
from models.errors import ModelError
from models.geometry.patches import Tiling
from models.geometry.pyramid import Pyramid, crop_window
from models.networks.model import PinModel
from models.runtime.backends import create_onnx_runtime, create_program_runtime
from models.runtime.torch_backend import create_torch_runtime
from models.training.sample import Sample
from models.training.tasks import RefinerTask
from models.weights import SHIPPED_WEIGHTS_PATH, Weights
from service.training.simulated import Series, get_true_ellipses
from tests.models.images import render_chain, select_nearby_pins


@pytest.mark.parametrize("seam_x", [512, 1024, 1536])
@pytest.mark.parametrize("seam_y", [512, 1024, 1536])
@settings(max_examples=12)
@given(
    pin_diameter_px=st.sampled_from([24, 70, 150]),
    offset_radii=st.floats(-1.3, 1.3),
    direction=st.sampled_from([(1, 0), (0, 1), (1, 1), (1, -1), (1, 99), (99, 1)]),
)
def test_pin_on_any_seam_is_detected_once_at_its_position(
    detector, seam_x, seam_y, pin_diameter_px, offset_radii, direction
):
    image, (pin, *_) = render_chain(pin_diameter_px)
    # 99 keeps the pin clear of the seam on that axis.
    steps = [-200 if part == 99 else part * offset_radii * pin[2] for part in direction]
    left, top = np.round(pin[:2] - (seam_x, seam_y) - steps).astype(int)
    x, y = pin[:2] - (left, top)
    pins = select_nearby_pins(detector(crop_window(image, left, top, 2048, 2048)), x, y, 2 * pin[2])
    assert len(pins) == 1
    assert np.hypot(*(pins.ellipses[0, :2] - (x, y))) < 0.3 + 0.02 * pin[2]
    assert pins.patch_id == Tiling((2048, 2048)).find_patch_ids(pins.ellipses[:, :2])


def test_patches_are_numbered_row_by_row():
    points = np.array([[0, 0], [511.4, 0], [511.6, 0], [0, 512], [2047, 2047], [-30, 2100]])
    assert Tiling((2048, 2048)).find_patch_ids(points).tolist() == [0, 0, 1, 4, 15, 12]
    assert Tiling((2448, 2048)).find_patch_ids(points).tolist() == [0, 0, 1, 5, 18, 15]


@pytest.mark.parametrize("pin_diameter_px", [12, 20, 45, 110, 170, 260, 400])
def test_pins_from_12_to_400_px_are_found(detector, pin_diameter_px):
    image, (pin, *_) = render_chain(pin_diameter_px)
    pins = select_nearby_pins(detector(image), *pin[:2], pin[2])
    assert len(pins) == 1
    assert pins.ellipses[0, :4] == pytest.approx(pin[:4], abs=0.4 + 0.03 * pin[2])


def test_dark_pins_on_painted_link_are_not_rejected_as_holes(detector):
    camera = create_virtual_camera((1200, 600), 2500, 3)
    for seed in range(6):
        loop = LoopConfig("roller", 100, 22, 40, seed, painted_link=True)
        rendered = RunningChain(loop, camera).render_at_travel(-0.5)
        pins = detector(rendered.image)
        assert [
            len(select_nearby_pins(pins, *pin[:2], 3))
            for pin in get_true_ellipses(rendered)[rendered.joints < 2]
        ] == [1, 1]


def test_truncated_pin_gets_its_full_ellipse(detector):
    image, (pin, *_) = render_chain(70)
    left = round(pin[0] - 0.3 * pin[2])
    pins = select_nearby_pins(detector(image[:, left:]), pin[0] - left, pin[1], 0.15 * pin[2])
    assert pins.visibility == pytest.approx([0.69], abs=0.08)


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (513, 511), (2048, 2448)])
def test_blank_and_noisy_frames_of_any_size_have_no_pins(detector, shape):
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for image in noise, noise // 32, np.zeros_like(noise), np.full_like(noise, 255):
        assert len(detector(image)) == 0


@cache
def render_held_out_samples():
    renders = [Series(77, 0, painted=0.25).render_scene(index) for index in range(50)]
    return [Sample(Pyramid(render.image), get_true_ellipses(render)) for render in renders]


def evaluate_detector(detector):
    pins = [detector(sample.pyramid[0]) for sample in render_held_out_samples()]
    comparisons = [
        metrics.match_detections(p.ellipses, p.score, s, 20)
        for p, s in zip(pins, render_held_out_samples(), strict=True)
    ]
    return metrics.compute_metrics(comparisons, 0.5, 0.9)


def test_held_out_accuracy_and_gate_recall(detector):
    scores = evaluate_detector(detector)
    assert scores["recall"] > 0.9
    assert scores["precision"] > 0.95  # on one chain, a washer is taken for the pin
    assert scores["median_position_px"] < 0.35
    ungated = Detector(replace(detector.weights, gate_score=0.0), detector.runtime)
    assert evaluate_detector(ungated)["recall"] <= scores["recall"] + 0.01


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
@pytest.mark.parametrize("pin_diameter_px", [70, 260])
def test_eager_torch_matches_onnx_graphs(device, pin_diameter_px):
    weights = Weights.from_file()
    image = render_chain(pin_diameter_px)[0][:1197, :1595]
    model = PinModel.from_weights(weights).to(device)
    runtimes = create_onnx_runtime(weights), create_torch_runtime(model)
    expected, actual = (Detector(weights, runtime)(image).ellipses[:, :4] for runtime in runtimes)
    assert len(expected) > 0
    assert expected == pytest.approx(actual, abs=0.1)


def test_weights_without_covariance_support_detection_and_training(detector):
    tensors = {name: t for name, t in detector.weights.tensors.items() if "spread" not in name}
    weights = Weights(Design(covariance=False), tensors)
    image, (pin, *_) = render_chain(70)
    model = PinModel.from_weights(weights)
    for runtime in create_torch_runtime(model), create_program_runtime(weights, "cpu"):
        assert len(select_nearby_pins(Detector(weights, runtime)(image), *pin[:2], 0.6)) == 1
    losses = RefinerTask(model, render_held_out_samples()[:3], 2)(np.random.default_rng(0))
    assert all(loss.isfinite() for loss in losses.values())


def test_corrupt_and_newer_weights_are_rejected(tmp_path):
    file = tmp_path / "w.safetensors"
    data = SHIPPED_WEIGHTS_PATH.read_bytes()
    for content, message in (
        (data[:5000], "damaged"),
        (data.replace(b'format\\": 2', b'format\\": 9'), "upgrade"),
    ):
        file.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            Weights.from_file(file)


def test_error_names_tensor_with_wrong_shape(detector):
    tensors = detector.weights.tensors | {"refiner.join.0.weight": np.zeros((96, 512), np.float32)}
    message = r"tensor refiner.join.0.weight has shape \(96, 512\), expected \(96, 448\)"
    with pytest.raises(ModelError, match=message):
        PinModel.from_weights(replace(detector.weights, tensors=tensors))


def test_metrics_of_a_known_case():
    truth = np.array(
        [[50.0, 50, 20, 10, 0], [150, 50, 20, 10, 0], [250, 50, 20, 10, 0], [50, 150, 5, 5, 0]]
    )
    pins = np.array([truth[0], [300, 200, 20, 20, 0], [151, 50, 20, 10, 0], truth[3]])
    sample = Sample(Pyramid(np.zeros((300, 400), np.uint8)), truth)
    scores = metrics.compute_metrics(
        [metrics.match_detections(pins, np.array([0.9, 0.8, 0.7, 0.9]), sample, 20)], 0.5, 0.9
    )
    assert (scores["pins"], scores["reliability"]) == (3, 0)
    assert [scores[name] for name in ("recall", "precision", "f1")] == pytest.approx([2 / 3] * 3)
    assert scores["ap_90"] == pytest.approx((1 + 2 / 3) / 3)
    assert scores["position_px"] == pytest.approx(0.5)
