"""Creates the runtimes: ONNX Runtime on a CPU, torch on a GPU."""

import ctypes
import importlib.util
import os
from dataclasses import replace

from models.errors import TORCH_INSTALL_HINT
from models.runtime.interface import Network, Runtime
from models.runtime.quantization import GRAPH_SUFFIX, encode_images
from models.weights import Weights

_CPU_PATCH_BATCH_SIZE = 2  # a larger batch is no faster, and takes more memory


def create_cpu_runtime(weights: Weights) -> Runtime:
    """Returns a float32 runtime. Weights without ONNX graphs run in torch."""
    if weights.graphs:
        return create_onnx_runtime(weights)
    # Imported here because the ONNX path must work without torch.
    from models.runtime.torch_backend import create_torch_runtime, load_model

    return create_torch_runtime(load_model(weights, "cpu"))


def create_cuda_runtime(weights: Weights, device: str) -> Runtime:
    """Returns a runtime on the GPU `device`, for `models.runtime.gpu_validation` to validate."""
    from models.runtime.torch_backend import create_torch_runtime, load_model

    if weights.design.is_exportable:
        return create_program_runtime(weights, device)
    return create_torch_runtime(load_model(weights, device))


def create_program_runtime(weights: Weights, device: str) -> Runtime:
    """Returns a runtime with the tensor program on `device`, and the single networks on the CPU."""
    from models.runtime.program_runner import ProgramRunner
    from models.runtime.torch_backend import load_model

    runner = ProgramRunner(load_model(weights, device), weights)
    runtime = create_cpu_runtime(weights)
    return replace(runtime, name=runner.name, search_frames=runner.search_frames)


def find_missing_cuda_dependency() -> str | None:
    """Returns why CUDA is unavailable, or None. It avoids importing torch, which takes seconds."""
    if not _has_nvidia_driver():
        return "NVIDIA's driver is not installed"
    if importlib.util.find_spec("torch") is None:
        return f"torch is not installed. {TORCH_INSTALL_HINT}"
    return None


def get_gpu_advice() -> str | None:
    """Returns a message for the user if NVIDIA's driver is installed and torch is not."""
    if not (_has_nvidia_driver() and find_missing_cuda_dependency()):
        return None
    return f"This computer has an NVIDIA GPU, which is not used without torch. {TORCH_INSTALL_HINT}"


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def load_onnx_network(graph: bytes) -> Network:
    """The network uses one thread, because callers process several frames in parallel."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # an arena for each network would keep its peak memory
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def create_onnx_runtime(weights: Weights, quantized: bool = False) -> Runtime:
    gate, rcnn, refiner = (
        load_onnx_network(weights.graphs[name + GRAPH_SUFFIX * quantized])
        for name in ("gate", "rcnn", "refiner")
    )
    runtime = Runtime("onnxruntime", gate, rcnn, refiner, patch_batch_size=_CPU_PATCH_BATCH_SIZE)
    if not quantized:
        return runtime
    return replace(
        runtime,
        name="onnxruntime-8bit",
        gate=lambda images: gate(encode_images(images)),
        rcnn=lambda patches: rcnn(encode_images(patches)),
    )
