"""The camera checks of `pinpitch doctor`: discovery, configuration and frame delivery."""

import math
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from camera.frame import Frame, FrameSource
from camera.genicam.producers import CameraDiscovery, find_producers
from camera.genicam.source import GenICamSource
from service.config.line import LineConfig
from service.errors import InputError
from service.runtime.worker.sources import open_source

type CheckStatus = Literal["ok", "note", "FAIL"]
type CheckResult = tuple[CheckStatus, str, str]  # status, component, message
_TRANSPORT_STATUS: dict[bool | None, CheckStatus] = {True: "ok", None: "note", False: "FAIL"}
_FIRST_FRAME_TIMEOUT_S = 6.0
_CAPTURE_DURATION_S = 5.0  # long enough for the source to validate the camera's clock
_MAX_PITCHES_PER_FRAME = 2.0  # leaves three of six pins common to consecutive frames
_MIN_FPS_RATIO = 0.9  # between the measured and the configured frame rate, either way
_MAX_INCOMPLETE_FRACTION = 0.01


@dataclass
class _Capture:
    last_frame: Frame
    start_time_s: float  # arrival time of the first frame
    frame_count: int = 1


def compute_required_fps(line: LineConfig) -> float:
    """Returns the frame rate that counting links needs, or 0 if the maximum speed is unknown."""
    return (line.chain.max_speed_mm_s or 0) / (_MAX_PITCHES_PER_FRAME * line.chain.pitch_mm)


def list_cameras(producer_files: list[Path]) -> Iterator[CheckResult]:
    with closing(CameraDiscovery(producer_files)) as discovery:
        cameras = discovery.cameras
        problems = discovery.load_errors
    for problem in problems:
        yield "note", "producer", problem
    for camera in cameras:
        description = f"{camera.model}, serial {camera.serial} ({camera.transport})"
        yield "ok", "found", f"{description}, through {camera.producer.name}"
    if not cameras:
        yield "note", "found", "no camera"


def check_camera(line: LineConfig) -> Generator[CheckResult, None, Frame]:
    """Yields the results, and returns the last captured frame.

    If the capture fails, the results that may explain it are yielded before the error is raised.
    """
    settings = line.file.camera
    source = open_source(line)
    assert settings is not None
    if isinstance(source, GenICamSource):
        yield from list_cameras(find_producers(settings.producer))
    with ThreadPoolExecutor(
        1
    ) as pool:  # on the main thread, harvesters replaces the SIGINT handler
        future = pool.submit(_capture_frames, source, 0 if line.simulated else _CAPTURE_DURATION_S)
    if isinstance(source, GenICamSource):
        for note in source.configuration.notes:
            yield "note", "features", note
        if transport := source.transport:
            yield _TRANSPORT_STATUS[transport.passed], "transport", transport.message
    capture = future.result()
    if source.incomplete:
        yield _check_incomplete_frames(source.incomplete, capture.frame_count if capture else 0)
    if capture is None:
        raise InputError(
            f"no frame came in {_FIRST_FRAME_TIMEOUT_S:g} s: check the cable, and camera.trigger"
        )
    yield "ok", "camera", "sends {} x {}".format(*capture.last_frame.image.shape[::-1])
    if isinstance(source, GenICamSource):
        duration_s = capture.last_frame.arrived_s - capture.start_time_s or _CAPTURE_DURATION_S
        fps = (capture.frame_count - 1) / duration_s
        yield _check_frame_rate(fps, settings.fps, compute_required_fps(line))
        clock = "camera's own clock" if source.clock.uses_camera else "time of their arrival"
        yield "ok", "clock", f"frames are timed by the {clock}"
    return capture.last_frame


def _capture_frames(source: FrameSource, duration_s: float) -> _Capture | None:
    """Reads `source` for `duration_s` after its first frame. Returns None if no frame arrives."""
    capture = None
    deadline_s = time.monotonic() + _FIRST_FRAME_TIMEOUT_S
    with closing(source):
        while time.monotonic() < deadline_s:
            if frame := source.read_frame(0.5):
                if capture:
                    capture.last_frame = frame
                    capture.frame_count += 1
                else:
                    capture = _Capture(frame, frame.arrived_s)
                    deadline_s = frame.arrived_s + duration_s
    return capture


def _check_incomplete_frames(incomplete_count: int, complete_count: int) -> CheckResult:
    total = incomplete_count + complete_count
    status: CheckStatus = "FAIL" if incomplete_count > _MAX_INCOMPLETE_FRACTION * total else "note"
    advice = "check the cable, the packet size, and what else shares the link"
    return status, "frames", f"{incomplete_count} of {total} were incomplete: {advice}"


def _check_frame_rate(fps: float, configured_fps: float | None, required_fps: float) -> CheckResult:
    message = f"{fps:.1f} frames/s arrive"
    if fps < required_fps:
        return "note", "rate", f"{message}, but counting links needs {math.ceil(required_fps)}"
    if configured_fps and not _MIN_FPS_RATIO <= fps / configured_fps <= 1 / _MIN_FPS_RATIO:
        return "note", "rate", f"{message}, but camera.fps is {configured_fps:g}"
    return "ok", "rate", message
