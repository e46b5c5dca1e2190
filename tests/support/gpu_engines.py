"""Engine loaders for the GPU process, in a module that it can import."""

import threading

from models.detection.detector import Detector
from models.runtime.backends import create_onnx_runtime
from service.runtime.gpu import engine

# The values of an image's first pixel that make `FakeEngine` fail.
HANG = 254
CUDA_ERROR = 255


class FakeEngine:
    """Detects on the CPU without torch, whose import would take most of a test's time."""

    def __init__(self, weights, device):
        self.name = f"fake-{device}"
        self._detector = Detector(weights, create_onnx_runtime(weights))
        self._lock = threading.Lock()

    def __call__(self, image, expected=None):
        with self._lock:  # as on a GPU, a hung frame blocks all later ones
            if image[0, 0] == HANG:
                threading.Event().wait()
        if image[0, 0] == CUDA_ERROR:
            raise RuntimeError("CUDA error: unspecified launch failure\nFor debugging consider...")
        return self._detector(image, expected)


def load_fake_engine(weights, key):
    """Loading fails on "cuda:7", and never ends on "cuda:8"."""
    if key.device == "cuda:7":
        raise RuntimeError("CUDA out of memory")
    if key.device == "cuda:8":
        threading.Event().wait()
    return FakeEngine(weights, key.device)


def load_small_engine(weights, key):
    """Loads the real engine. On a CPU it has batches of two frames, which validate faster."""
    from models.runtime import program_runner

    if key.device == "cpu":
        program_runner.MAX_BATCH_SIZE = 2
    return engine.load_engine(weights, key)
