"""Loads the detector on the requested device, or on the CPU with the reason for the fallback."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from models.detection.detector import Detector
from models.detection.pins import Pins
from models.errors import ModelError
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Image, Pyramid
from models.runtime import backends, gpu_validation
from models.runtime.interface import MAX_BATCH_SIZE
from models.runtime.reference_frame import DEFAULT_SIZE

_log = logging.getLogger(__name__)
_preloaded_detector: Detector | None = None


def preload_shipped_detector() -> None:
    """Loads the shipped weights for every later `DeviceDetector`, also in forked processes."""
    global _preloaded_detector
    _preloaded_detector = Detector.from_file()


def describe_gpu_failure(device: str, reason: str) -> str:
    if device == "auto":
        return f"the CPU is used, because the GPU failed: {reason}"
    return f"the device {device} cannot be used: {reason}"


class DeviceDetector:
    """A `PinDetector` on `device`: "cpu", "cuda", "cuda:N", or "auto" for GPU 0 if it is valid.

    With "auto" the CPU replaces a GPU that fails, at start-up or later. With an explicit GPU, a
    failure raises `ModelError`. `size` (width, height) is the expected frame size.
    """

    def __init__(
        self, weights: Path | None, device: str, size: tuple[int, int] | None = None
    ) -> None:
        preloaded = None if weights else _preloaded_detector
        self.cpu_detector = self._detector = preloaded or Detector.from_file(weights)
        self._device = device
        self._are_batches_validated = False
        self.note: str | None = None  # the reason for falling back from the GPU to the CPU
        self.error_px: float | None = None  # the GPU's largest difference from the CPU
        unavailable_reason = backends.find_missing_cuda_dependency()
        if device == "cpu" or (device == "auto" and unavailable_reason):
            return
        try:
            if unavailable_reason:
                raise ModelError(unavailable_reason)
            loaded = self.cpu_detector.weights
            self._reference = gpu_validation.Reference.from_weights(loaded, size or DEFAULT_SIZE)
            self._detector, self.error_px = gpu_validation.validate_gpu(
                partial(backends.create_cuda_runtime, loaded, device.replace("auto", "cuda")),
                self._reference,
            )
        except (ModelError, OSError) as error:
            self._handle_gpu_error(error)

    @property
    def name(self) -> str:
        return self._detector.name

    @property
    def can_be_forked(self) -> bool:
        """True unless torch or a GPU driver is loaded, both of which run threads."""
        return self.name.startswith("onnxruntime") and self.note is None

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins:
        return self._run_with_fallback(lambda detector: detector(image, expected))

    def detect_batch(self, images: Sequence[Image]) -> list[Pins]:
        """Returns the pins of each image. The first call on a GPU validates every batch size."""
        self._run_with_fallback(self._validate_batches)
        return self._run_with_fallback(lambda detector: detector.detect_batch(images))

    def _validate_batches(self, detector: Detector) -> None:
        """This is deferred, because each batch size takes GPU memory that single frames do not need."""
        if detector.runtime.search_frames and not self._are_batches_validated:
            for frame_count in gpu_validation.list_powers_of_two(MAX_BATCH_SIZE):
                gpu_validation.validate_batch(detector, self._reference, frame_count)
            self._are_batches_validated = True

    def _run_with_fallback[T](self, operation: Callable[[Detector], T]) -> T:
        if (detector := self._detector) is not self.cpu_detector:
            try:
                return operation(detector)
            except (RuntimeError, ModelError) as error:  # such as out of memory, or off the bus
                self._handle_gpu_error(error)
        return operation(self.cpu_detector)

    def _handle_gpu_error(self, error: Exception) -> None:
        message = describe_gpu_failure(self._device, gpu_validation.summarize_error(error))
        if self._device != "auto":
            raise ModelError(message) from error
        self._detector = self.cpu_detector
        self.error_px = None
        self.note = message
        _log.warning(self.note)
