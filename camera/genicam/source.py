"""A frame source for GenICam cameras, through harvesters and the vendor's GenTL producer.

Open and read it from a single thread. Avoid the main thread, where harvesters takes over SIGINT.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from camera.errors import InputError
from camera.frame import Frame
from camera.genicam.clock import FrameClock
from camera.genicam.configuration import CameraSettings, ConfigurationResult, configure_camera
from camera.genicam.features import DRIVER_ERRORS, Features, get_driver_message
from camera.genicam.pixel_formats import to_gray
from camera.genicam.producers import CameraDiscovery, find_producers, import_harvesters
from camera.genicam.transport import TransportCheck, check_transport
from camera.sources.rate_limiter import RateLimiter

_REOPEN_AFTER_S = 2.0  # after this long without a frame, the camera is reopened
_RETRY_INTERVAL_S = 1.0
_FETCH_TIMEOUT_S = 2e-5
_POLL_INTERVAL_S = 2e-3
_BUFFERED_S = 0.1  # of frames that the driver holds while this thread is delayed...
_BUFFER_COUNT_RANGE = 2, 8  # ...within these counts, since each takes megabytes


class GenICamSource:
    """A `FrameSource` that opens the camera on the first read, and reopens it after a failure.

    A frame is dropped without being copied if `should_deliver()` returns False.
    """

    def __init__(
        self, settings: CameraSettings, should_deliver: Callable[[], bool] = lambda: True
    ) -> None:
        self._should_deliver = should_deliver
        self.dropped = self.incomplete = 0
        self.clock = FrameClock()
        self.configuration = ConfigurationResult()
        self.transport: TransportCheck | None = None
        self._settings = settings
        self._producers = find_producers(settings.producer)
        self._discovery: CameraDiscovery | None = None
        self._camera: Any = None
        self._number = -1
        self._last_frame_id = None
        self._incomplete_since_frame = 0
        self._last_frame_s = self._last_open_s = -_RETRY_INTERVAL_S
        self._ticks_per_s: float | None = None
        self._trigger_pending = False
        self._trigger_limiter = RateLimiter(settings.fps or math.inf)
        # Some producers always report an empty output queue. That is detected when a frame arrives
        # although the reported count is 0.
        self._is_queue_count_reliable = True

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings about the configuration and the transport that do not prevent acquisition."""
        if self.transport and self.transport.passed is False:
            return *self.configuration.notes, self.transport.message
        return self.configuration.notes

    def read_frame(self, timeout_s: float) -> Frame | None:
        try:
            if self._camera is None:
                time.sleep(max(self._last_open_s + _RETRY_INTERVAL_S - time.monotonic(), 0))
                self._start_acquisition()
            frame = self._fetch_frame(timeout_s)
        except InputError:
            self.close()
            raise
        except DRIVER_ERRORS as error:
            self.close()
            raise InputError(f"the camera failed: {get_driver_message(error)}") from error
        if frame is None and time.monotonic() - self._last_frame_s > _REOPEN_AFTER_S:
            self.close()
        return frame

    def close(self) -> None:
        camera = self._camera
        discovery = self._discovery
        self._camera = None
        self._discovery = None
        for release in (
            camera and camera.stop,
            camera and camera.destroy,
            discovery and discovery.close,
        ):
            with contextlib.suppress(*DRIVER_ERRORS):  # an unplugged camera cannot be stopped
                if release:
                    release()

    def _count_incomplete(self, context: object = None) -> None:
        self.incomplete += 1
        self._incomplete_since_frame += 1

    def _start_acquisition(self) -> None:
        self._last_open_s = time.monotonic()
        self._discovery = CameraDiscovery(self._producers)
        camera = self._camera = self._discovery.open_camera(self._settings.serial)
        features = Features(camera.remote_device.node_map)
        self.configuration = configure_camera(features, self._settings)
        camera.timeout_period_on_update_event_data_call = 0
        # A software trigger waits for its frame. One more buffer is being copied.
        is_triggered = self._settings.trigger == "Software"
        waiting_count = 1 if is_triggered else _BUFFERED_S * (self._settings.fps or math.inf)
        buffer_count = np.clip(waiting_count + 1, *_BUFFER_COUNT_RANGE)
        camera.num_buffers = max(math.ceil(buffer_count), camera.min_num_buffers)
        self.transport = check_transport(
            camera.device.tl_type, features, Features(camera.device.node_map), camera.num_buffers
        )
        on_incomplete = import_harvesters().Callback()
        on_incomplete.emit = self._count_incomplete
        camera.add_callback(camera.Events.INCOMPLETE_BUFFER, on_incomplete)
        camera.start()
        self._last_frame_s = time.monotonic()
        self._last_frame_id = self._ticks_per_s = None
        self._trigger_pending = False

    def _wait_for_buffer(self, deadline_s: float) -> Any:
        """Returns the next buffer, or None after the monotonic time `deadline_s`.

        The bindings hold the GIL during even the shortest fetch, which starves the measuring
        threads. So this sleeps in Python, and fetches once the producer reports a queued frame.
        """
        while True:
            timed_out = time.monotonic() > deadline_s
            queued = self._is_frame_queued()
            if (queued or timed_out) and (
                buffer := self._camera.try_fetch(timeout=_FETCH_TIMEOUT_S)
            ) is not None:
                self._is_queue_count_reliable &= queued
                return buffer
            if timed_out:
                return None
            time.sleep(_POLL_INTERVAL_S)

    def _is_frame_queued(self) -> bool:
        """Returns whether the producer reports a queued frame, or True if it cannot report that."""
        with contextlib.suppress(*DRIVER_ERRORS):
            if self._is_queue_count_reliable:
                return bool(self._camera.data_streams[0].num_awaiting_delivery)
        return True

    def _fetch_frame(self, timeout_s: float) -> Frame | None:
        if self._settings.trigger == "Software" and not self._trigger_pending:
            if not self._trigger_limiter.wait_for_frame(timeout_s):
                return None
            self._camera.remote_device.node_map.TriggerSoftware.execute()
            self._trigger_pending = True
        if (buffer := self._wait_for_buffer(time.monotonic() + timeout_s)) is None:
            return None
        arrival_s = time.monotonic()
        self._trigger_pending = False
        with buffer:
            component = next(iter(buffer.payload.components), None)
            if component is None or not component.width * component.height:
                self._count_incomplete()
                return None
            layout = component.width, component.height, component.data_format
            image = to_gray(component.data, *layout) if self._should_deliver() else None
            frame_id = buffer.module.frame_id
            camera_s = self._read_camera_time_s(buffer)
        # If the frame ID wraps or restarts, the number of lost frames is unknown. The frame
        # number then skips one, so that the gap still shows.
        id_step = (
            frame_id - self._last_frame_id
            if self._last_frame_id is not None and frame_id > self._last_frame_id
            else None
        )
        self.dropped += max((id_step or 1) - 1 - self._incomplete_since_frame, 0)
        self._number += id_step or (2 if self._last_frame_id != frame_id else 1)
        self._last_frame_id = frame_id
        self._incomplete_since_frame = 0
        self._last_frame_s = arrival_s
        timestamp_s = self.clock.compute_timestamp(camera_s, arrival_s)
        if image is None:
            self.dropped += 1
            return None
        image = np.ascontiguousarray(image[self.configuration.crop])
        return Frame(image, f"camera#{self._number}", self._number, timestamp_s, arrival_s)

    def _read_camera_time_s(self, buffer: Any) -> float:
        """Returns the buffer's timestamp in seconds, or NaN if the tick frequency is unknown."""
        if self._ticks_per_s is None:
            self._ticks_per_s = math.nan
            # A missing feature raises AttributeError.
            with contextlib.suppress(*DRIVER_ERRORS, AttributeError):
                self._ticks_per_s = buffer.timestamp_frequency or math.nan
        return float(buffer.timestamp / self._ticks_per_s)
