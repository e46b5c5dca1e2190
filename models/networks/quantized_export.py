"""Adds 8-bit graphs to weights, with activation ranges calibrated on sample images."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization

from models.detection.detector import Detector
from models.geometry.pyramid import Image
from models.runtime.backends import create_onnx_runtime
from models.runtime.interface import Network, Runtime
from models.runtime.quantization import (
    BLOCK_PX,
    GRAPH_SUFFIX,
    INPUT_SCALE,
    INPUT_ZERO_POINT,
    PADDING_PX,
    Difference,
    compare_detectors,
    encode_images,
)
from models.training.sample import Sample
from models.weights import Weights

_MAX_PIXELS = 100_000_000  # summed over the images of one set; this bounds the memory

Inputs = list[Sequence[NDArray[Any]]]


def add_quantized_graphs(
    weights: Weights, samples: Sequence[Sample], held_out: Sequence[Sample]
) -> tuple[Weights, Difference]:
    """Calibrates on `samples`. Returns `weights` unchanged if the pins in `held_out` differ too much."""
    float32_runtime = create_onnx_runtime(weights)
    inputs: dict[str, Inputs] = {name: [] for name in weights.graphs}

    def record_inputs(name: str) -> Network:
        def run_network(*arrays: Image) -> Any:
            inputs[name].append(arrays if name == "refiner" else [encode_images(*arrays)])
            return getattr(float32_runtime, name)(*arrays)

        return run_network

    gate, rcnn, refiner = map(record_inputs, ("gate", "rcnn", "refiner"))
    recording = Detector(weights, Runtime(float32_runtime.name, gate, rcnn, refiner))
    for image in _select_images(samples):
        recording(image)
    if not all(inputs.values()):
        return weights, Difference(0, 0, np.inf)
    graphs = dict(weights.graphs)
    for name, graph in weights.graphs.items():
        model = onnx.load_from_string(graph)
        if name != "refiner":
            _replace_input(model.graph)
        graphs[name + GRAPH_SUFFIX] = _quantize_model(model, inputs[name])
    quantized = replace(weights, graphs=graphs)
    difference = compare_detectors(
        Detector(weights, float32_runtime),
        Detector(quantized, create_onnx_runtime(quantized, quantized=True)),
        _select_images(held_out),
    )
    return quantized if difference.is_small else weights, difference


def _select_images(samples: Sequence[Sample]) -> Iterator[Image]:
    """Yields a deterministic selection of images, each scaled to the size of its original frame."""
    pixel_count = 0
    distinct = list({id(sample): sample for sample in samples}.values())
    for index in np.random.default_rng(0).permutation(len(distinct)):
        sample = distinct[index]
        scale = 1 if sample.close_up else 2**sample.level
        image = np.asarray(cv2.resize(sample.pyramid[0], None, fx=scale, fy=scale), np.uint8)
        yield image
        if (pixel_count := pixel_count + image.size) > _MAX_PIXELS:
            return


def _replace_input(graph: onnx.GraphProto) -> None:
    """Replaces the nodes before the first convolution, and adapts its kernel to `encode_images`."""
    index, stem = next((i, node) for i, node in enumerate(graph.node) if node.op_type == "Conv")
    initializer = next(tensor for tensor in graph.initializer if tensor.name == stem.input[1])
    options = {option.name: option for option in stem.attribute}
    kernel = numpy_helper.to_array(initializer)[:, 0]
    extra_padding = (PADDING_PX - options["pads"].ints[0],) * 2
    kernel = np.pad(kernel, [(0, 0), extra_padding, extra_padding])
    kernel = kernel.reshape(-1, 2, BLOCK_PX, 2, BLOCK_PX)
    kernel = kernel.transpose(0, 2, 4, 1, 3).reshape(-1, BLOCK_PX**2, 2, 2)
    initializer.CopyFrom(numpy_helper.from_array(kernel, initializer.name))
    for name, values in ("pads", [0] * 4), ("strides", [1, 1]), ("kernel_shape", [2, 2]):
        options[name].ints[:] = values

    input_nodes = [
        helper.make_node("DequantizeLinear", ["codes", "log_step", "log_zero"], ["logs"]),
        helper.make_node("Transpose", ["logs"], ["folded"], perm=(0, 3, 1, 2)),
    ]
    stem.input[0] = "folded"
    nodes = [*input_nodes, *graph.node[index:]]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    for unused in [tensor for tensor in graph.initializer if tensor.name not in used]:
        graph.initializer.remove(unused)
    graph.input[0].CopyFrom(
        helper.make_tensor_value_info("codes", onnx.TensorProto.UINT8, ["n", "h", "w", BLOCK_PX**2])
    )
    graph.initializer.append(numpy_helper.from_array(np.array(INPUT_SCALE, "f4"), "log_step"))
    graph.initializer.append(numpy_helper.from_array(np.array(INPUT_ZERO_POINT, "u1"), "log_zero"))


def _quantize_model(model: onnx.ModelProto, inputs: Inputs) -> bytes:
    names = [port.name for port in model.graph.input]
    feeds = (dict(zip(names, arrays, strict=True)) for arrays in inputs)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(feeds, None)

    input_quantization = {
        "scale": np.array(INPUT_SCALE, "f4"),
        "zero_point": np.array(INPUT_ZERO_POINT, "u1"),
    }
    overrides = {"folded": [input_quantization]} if names == ["codes"] else {}
    logging.disable(logging.WARNING)  # the quantizer's warnings do not concern users
    try:
        with tempfile.TemporaryDirectory() as directory:
            quantization.quantize_static(
                model,
                file := Path(directory, "graph.onnx"),
                Reader(),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                reduce_range=True,  # else the sums overflow on x86 processors that lack VNNI
                nodes_to_quantize=_select_quantized_nodes(model.graph),
                extra_options={"TensorQuantOverrides": overrides},
            )
            return file.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def _select_quantized_nodes(graph: onnx.GraphProto) -> list[str]:
    """Returns the names of the convolutions on feature maps, and of the nodes between them.

    Output convolutions stay in float32. So do the refiner's first ones: with quantized views,
    a pin moves more than twice as far.
    """
    relu_inputs = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    node_names = []
    quantized_tensors = set[str]()
    features = {"folded"}
    for node in graph.node:
        if node.op_type == "Conv" or not features.isdisjoint(node.input):
            features.update(node.output)
        if (
            (node.op_type == "Conv" and node.input[0] in features and node.output[0] in relu_inputs)
            or (node.op_type in ("Relu", "Resize", "Slice") and node.input[0] in quantized_tensors)
            or (
                node.op_type in ("Add", "Concat", "Transpose")
                and quantized_tensors.issuperset(node.input)
            )
        ):
            node_names.append(node.name)
            quantized_tensors.update(node.output)
    return node_names
