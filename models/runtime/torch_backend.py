"""Runs each network eagerly in torch, for training and for weights without ONNX graphs."""

import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from models.errors import ModelError
from models.networks.model import PinModel
from models.runtime.interface import Runtime
from models.weights import Weights

_LOCK = threading.Lock()  # concurrent batches would multiply the memory that a network needs


def load_model(weights: Weights, device: str) -> PinModel:
    """Raises `ModelError` if `device` is a GPU that torch does not see."""
    target = torch.device(device)
    if target.type == "cuda" and (target.index or 0) >= (gpu_count := torch.cuda.device_count()):
        raise ModelError(f"torch {torch.__version__} sees {gpu_count} GPUs")
    return PinModel.from_weights(weights).to(target)


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    """Streams, graphs and pinned memory belong to the thread's current GPU, which defaults to 0."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def disable_tf32() -> None:
    """TF32 has the mantissa of float16, which moves pins by up to 0.1 px."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def create_torch_runtime(model: PinModel) -> Runtime:
    device = next(model.eval().parameters()).device
    disable_tf32()

    def run_network(network: nn.Module, *arrays: NDArray[Any]) -> NDArray[Any]:
        with _LOCK, use_device(device), torch.no_grad():
            output: torch.Tensor = network(*(torch.tensor(a, device=device) for a in arrays))
            return output.cpu().numpy()

    return Runtime(
        f"torch-{device.type}",
        gate=partial(run_network, model.gate),
        rcnn=partial(run_network, model.rcnn),
        refiner=partial(run_network, model.refiner),
    )
