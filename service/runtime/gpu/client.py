"""The detector of a line's worker on a station with a GPU. It does not import torch."""

import logging
import pickle
import socket
import threading
import time
from pathlib import Path

from camera.frame import Image
from models.detection.candidates import FrameSearch
from models.detection.detector import Detector
from models.detection.loading import describe_gpu_failure
from models.detection.pins import Pins
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid, to_pyramid
from models.runtime.backends import create_cpu_runtime
from models.runtime.interface import INITIAL_SLOT_COUNT, MAX_SLOT_COUNT
from models.runtime.reference_frame import DEFAULT_SIZE
from models.weights import compute_weights_id
from service.errors import InputError, ModelError
from service.runtime.gpu.channel import ClientChannel, EngineKey, create_shared_file

_PROGRAM_TIMEOUT_S = 1.0  # the CPU's result then still arrives in time to count as a valid frame
_EAGER_TIMEOUT_S = 5.0  # for weights without a tensor program; within the worker's report timeout
_MIN_RETRY_DELAY_S = 0.5
_MAX_RETRY_DELAY_S = 60.0
_STABLE_AFTER_S = 300.0  # without a failure, after which the retry delay is the minimum again
_log = logging.getLogger(__name__)


class GpuClient:
    """A thread-safe `PinDetector` that uses the GPU process behind `endpoint`.

    The CPU processes a frame while the GPU process loads a program for it. After a failure, and
    until a retry succeeds, the CPU also does so if `device` is "auto". For an explicit GPU, each
    call then raises `InputError`. `size` (width, height) is the expected frame size.
    """

    def __init__(
        self,
        endpoint: socket.socket,
        weights: Path | None,
        device: str,
        size: tuple[int, int] | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._device = device
        self._cpu_detector = Detector.from_file(weights)
        loaded = self._cpu_detector.weights
        # The program's results are completed in float32, as they are when it is validated.
        self._host_detector = Detector(loaded, create_cpu_runtime(loaded))
        self._weights_id = compute_weights_id(weights)
        self._weights_file = create_shared_file(pickle.dumps(loaded))
        self._has_program = loaded.design.is_exportable
        self._lock = threading.Lock()
        self._idle_channels = list[ClientChannel]()
        self._slot_count = INITIAL_SLOT_COUNT
        self._retry_at_s = self._retry_delay_s = 0.0
        self.name = self._cpu_detector.name
        self.note: str | None = None  # the GPU's failure, until it has recovered
        # Weights without a tensor program are too slow on a CPU to bridge the start.
        self._open_first_channel(size or DEFAULT_SIZE, device != "auto" or not self._has_program)

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins:
        result = None
        if time.monotonic() >= self._retry_at_s:
            try:
                result = self._request_detection(to_pyramid(image)[0], expected)
            except (ModelError, OSError, RuntimeError) as error:
                self._record_failure(error)
        if isinstance(result, Pins):
            return result
        if result:
            return self._host_detector.finish_frame(image, result)
        if (note := self.note) and self._device != "auto":
            raise InputError(note)
        return self._cpu_detector(image, expected)

    def _open_first_channel(self, size: tuple[int, int], should_wait: bool) -> None:
        try:
            channel = self._acquire_channel(size)
            self._idle_channels.append(channel)
            if should_wait and channel.wait_until_ready():
                self._record_success(channel)
        except (ModelError, OSError) as error:
            self._record_failure(error)
            if self._device != "auto":
                raise ModelError(self.note) from error

    def _request_detection(
        self, image: Image, expected: Floats | None
    ) -> Pins | FrameSearch | None:
        """Returns None if the GPU process has no program yet that holds this frame."""
        channel = self._acquire_channel((image.shape[1], image.shape[0]))
        try:
            result = self._process_frame(channel, image, expected)
        except BaseException:
            channel.close()
            raise
        with self._lock:
            self._idle_channels.append(channel)
        return result

    def _process_frame(
        self, channel: ClientChannel, image: Image, expected: Floats | None
    ) -> Pins | FrameSearch | None:
        if not channel.wait_until_ready(0 if self._has_program else _PROGRAM_TIMEOUT_S):
            return None
        timeout_s = _PROGRAM_TIMEOUT_S if self._has_program else _EAGER_TIMEOUT_S
        output = channel.process_frame(image, None if self._has_program else expected, timeout_s)
        result = output if isinstance(output, Pins) else output.parse_search()
        if result is None and not isinstance(output, Pins):
            self._slot_count = max(self._slot_count, min(2 * output.slot_count, MAX_SLOT_COUNT))
        self._record_success(channel)
        return result

    def _acquire_channel(self, size: tuple[int, int]) -> ClientChannel:
        """Returns the most recently used idle channel, or else opens one."""
        device = "cuda:0" if self._device in ("auto", "cuda") else self._device
        key = EngineKey(self._weights_id, device, size, self._slot_count)
        with self._lock:
            while self._idle_channels:
                if (channel := self._idle_channels.pop()).key == key:
                    return channel
                channel.close()
        return ClientChannel(self._endpoint, key, self._weights_file)

    def _record_success(self, channel: ClientChannel) -> None:
        assert channel.runtime_name
        with self._lock:
            if time.monotonic() >= self._retry_at_s:  # otherwise another thread has just failed
                self.name = channel.runtime_name
                self.note = None

    def _record_failure(self, error: Exception) -> None:
        now_s = time.monotonic()
        with self._lock:
            if now_s < self._retry_at_s:  # another thread has recorded the same failure
                return
            while self._idle_channels:
                self._idle_channels.pop().close()
            is_recurring = now_s < self._retry_at_s + _STABLE_AFTER_S
            delay_s = 2 * self._retry_delay_s if is_recurring else 0.0
            self._retry_delay_s = min(max(delay_s, _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S)
            self._retry_at_s = now_s + self._retry_delay_s
            self.name = self._cpu_detector.name
            if (note := describe_gpu_failure(self._device, str(error))) != self.note:
                _log.warning(note)
            self.note = note
