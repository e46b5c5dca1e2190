"""Converts a trained model to the contents of a weights file."""

import copy
import logging
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from models.architecture import Design
from models.geometry import plate_patches, polar
from models.geometry.patches import MARGIN_PX, PATCH_PX
from models.networks.model import PinModel
from models.networks.plate_classifier import PlateClassifier
from models.networks.surface_classifier import SurfaceModel
from models.surface import band
from models.weights import Weights


def export_weights(model: PinModel | SurfaceModel) -> Weights:
    """Kernels are stored in half precision; the graphs are exported from the rounded values."""
    state = {
        name: (t.half() if t.ndim > 1 else t).cpu().contiguous()
        for name, t in model.state_dict().items()
    }
    weights = Weights(model.design, {name: tensor.numpy() for name, tensor in state.items()})
    if not model.design.is_exportable:
        return weights
    rounded = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format).eval()
    rounded.load_state_dict(state)
    if isinstance(rounded, SurfaceModel):
        return replace(
            weights,
            graphs={"surface": _to_onnx(rounded, [(band.PATCH_PX,) * 2])},
            classes=rounded.classes,
        )
    side = (PATCH_PX + 2 * MARGIN_PX) >> model.design.input_level
    rim = (polar.RIM_ANGLES, len(polar.RIM_RADII))
    surround = (polar.SURROUND_ANGLES, len(polar.SURROUND_RADII))
    graphs = {
        "gate": _to_onnx(rounded.gate, [(256, 384)], dynamic_axes=3),
        "rcnn": _to_onnx(rounded.rcnn, [(side, side)]),
        "refiner": _to_onnx(rounded.refiner, [rim, surround]),
    }
    return replace(weights, graphs=graphs)


def export_plate_weights(model: PlateClassifier) -> Weights:
    """Stores only the graph, since the plate network always runs on ONNX Runtime."""
    network = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format).eval()
    return Weights(Design(), {}, {"plates": _to_onnx(network, [plate_patches.PATCH_SIZE[::-1]])})


def _to_onnx(network: nn.Module, shapes: list[tuple[int, int]], dynamic_axes: int = 1) -> bytes:
    examples = tuple(torch.from_numpy(np.ones((3, *shape), np.uint8)) for shape in shapes)
    dynamic = dict.fromkeys(range(dynamic_axes), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network, examples, dynamic_shapes=[dynamic] * len(shapes), dynamo=True, verbose=False
        )
    assert program is not None
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node):
        # The metadata holds stack traces, which contain the file paths of the training host.
        del part.metadata_props[:]
    return bytes(proto.SerializeToString())
