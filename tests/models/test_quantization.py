"""The 8-bit networks, compared with float32."""

from dataclasses import replace

import numpy as np

from camera.simulation.raster.scene import render_random_scene
from models.detection.detector import Detector
from models.geometry.pyramid import Pyramid
from models.networks.quantized_export import add_quantized_graphs
from models.runtime import backends, quantization
from models.runtime.backends import create_onnx_runtime
from models.training.sample import Sample
from service.training.simulated import get_true_ellipses
from tests.support.images import create_line_and_chain


def remove_quantized_graphs(weights):
    return replace(
        weights, graphs={name: weights.graphs[name] for name in ("gate", "rcnn", "refiner")}
    )


def test_shipped_8_bit_graphs_match_float32(detector):
    float32_detector = Detector(detector.weights, create_onnx_runtime(detector.weights))
    images = [render_random_scene((71, index), (640, 512), (12, 40)).image for index in range(12)]
    difference = quantization.compare_detectors(float32_detector, detector, images)
    assert detector.name == "onnxruntime-8bit"
    assert difference.pin_count > 20
    assert difference.unmatched_count <= 1
    assert difference.shift_sigmas < 0.3


def test_weights_without_8_bit_graphs_run_in_float32(detector, tmp_path):
    remove_quantized_graphs(detector.weights).write_file(file := tmp_path / "weights.safetensors")
    assert Detector.from_file(file).name == "onnxruntime"


def test_wrong_8_bit_results_select_float32(monkeypatch, caplog):
    monkeypatch.setattr(
        backends, "encode_images", lambda images: quantization.encode_images(np.zeros_like(images))
    )
    assert Detector.from_file().name == "onnxruntime"
    assert "float32 is used" in caplog.text


def test_8_bit_graphs_are_added_only_if_validated(detector, tmp_path):
    _, chain = create_line_and_chain(tmp_path)
    renders = map(chain.render_frame, range(4))
    samples = [Sample(Pyramid(render.image), get_true_ellipses(render)) for render in renders]
    empty = [Sample(Pyramid(np.zeros((512, 512), np.uint8)), np.empty((0, 5)))]
    weights = remove_quantized_graphs(detector.weights)
    quantized, difference = add_quantized_graphs(weights, samples[:2], samples[2:])
    assert (quantized.graphs.keys(), difference.is_small) == (detector.weights.graphs.keys(), True)
    assert add_quantized_graphs(weights, samples[:2], empty)[0] is weights
