"""The checks of `pinpitch doctor`, which exercises each component of a line once."""

import math
import os
import shutil
import time
from collections.abc import Iterator
from itertools import repeat, takewhile
from pathlib import Path

from camera.genicam.producers import find_producers
from models.detection.detector import PinDetector
from models.detection.loading import DeviceDetector
from models.runtime.backends import get_gpu_advice
from models.runtime.gpu_validation import MAX_ERROR_PX
from models.runtime.reference_frame import DEFAULT_SIZE, render_reference_frame
from service.cli.doctor_camera import CheckResult, check_camera, compute_required_fps, list_cameras
from service.config.line import LineConfig
from service.errors import USER_FACING_ERRORS, InputError
from service.measurement.frame import measure_frame
from service.measurement.overlay import describe_measurement
from service.parallel import submit_in_order
from service.runtime.worker.sources import check_source, load_local_detector, open_detector

_MIN_FREE_BYTES = 2 * 2**30
_MIN_PLAUSIBLE_SPEED_MM_S = 5  # a lower value was probably entered in m/s
_BENCHMARK_DURATION_S = 1.0


def check_computer(device: str | None) -> Iterator[CheckResult]:
    try:
        yield from _check_detector(load_local_detector(None, device=device), DEFAULT_SIZE)
    except USER_FACING_ERRORS as error:
        yield "FAIL", "GPU", str(error)
    try:
        yield from list_cameras(find_producers(None))
    except InputError as error:
        yield "note", "producer", str(error)


def check_line(line: LineConfig, data_directory: Path) -> Iterator[CheckResult]:
    """Yields the results in order, and stops at the first component that raises an error."""
    yield "ok", "line", f"{line.chain.kind} chain of pitch {line.chain.pitch_mm:g} mm"
    if not line.simulated:
        yield "note", "camera", "a camera has one owner: stop `serve` while this runs"
    yield _check_disk(data_directory)
    component = "detector"
    try:
        detector = open_detector(line)
        size = line.calibrated.image_size if line.calibrated else DEFAULT_SIZE
        yield from _check_detector(detector, size)
        is_genicam = line.file.camera and line.file.camera.source == "genicam"
        component = "producer" if is_genicam else "source"
        check_source(line)
        yield "ok", component, "found"
        component = "camera"
        frame = yield from check_camera(line)
        component = "calibration"
        measure_frame(frame, detector, line)  # also the warm-up for the timed call below
        distance_mm = abs(line.calibration.camera_mm[2])
        yield "ok", component, f"the chain is {distance_mm:.0f} mm from the camera"
    except USER_FACING_ERRORS as error:
        yield "FAIL", component, str(error)
        return
    start_time = time.perf_counter()
    result = measure_frame(frame, detector, line).result
    core_fps = 1 / (time.perf_counter() - start_time)
    yield (
        "ok" if result.valid else "FAIL",
        "chain",
        f"{len(result.pins)} pins; {describe_measurement(result)}",
    )
    if max_mm_s := line.chain.max_speed_mm_s:
        required_fps = compute_required_fps(line)
        message = f"counting links needs {math.ceil(required_fps)} frames/s; one core measures {core_fps:.0f}"
        yield "ok" if required_fps < core_fps else "note", "speed", message
        if max_mm_s < _MIN_PLAUSIBLE_SPEED_MM_S:
            yield "note", "speed", f"{max_mm_s:g} mm/s is a crawl: is chain.max_speed_mm_s in m/s?"


def _check_detector(detector: PinDetector, size: tuple[int, int]) -> Iterator[CheckResult]:
    if not isinstance(detector, DeviceDetector):
        yield "ok", "GPU", f"none is in use; detection runs on {detector.name}"
        return
    image = render_reference_frame(size)
    start_time = time.perf_counter()
    deadline = start_time + _BENCHMARK_DURATION_S
    images = takewhile(lambda _: time.perf_counter() < deadline, repeat(image))
    frame_count = len([future.result() for future in submit_in_order(detector, images)])
    fps = frame_count / (time.perf_counter() - start_time)
    if (error_px := detector.error_px) is not None:
        yield "ok", "GPU", f"agrees with the CPU to {error_px:.3f} px (limit {MAX_ERROR_PX})"
    elif advice := detector.note or get_gpu_advice():
        yield "note", "GPU", advice
    else:
        yield "ok", "GPU", "none is in use"
    yield "ok", "detector", f"{fps:.0f} frames/s of {size[0]} x {size[1]} on {detector.name}"


def _check_disk(data_directory: Path) -> CheckResult:
    """Checks `data_directory`, or its nearest existing ancestor."""
    path = data_directory.absolute()
    directory = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        return "FAIL", "disk", f"{directory} cannot be written: choose another --data"
    free_bytes = shutil.disk_usage(directory).free
    message = f"{free_bytes / 2**30:.1f} GB free"
    if free_bytes < _MIN_FREE_BYTES:
        return "FAIL", "disk", f"{message}: make room for 2 GB"
    return "ok", "disk", message
