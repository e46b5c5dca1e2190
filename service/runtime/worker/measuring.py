"""Measures a camera's frames for each of its lines, with pins predicted from earlier frames."""

import time
import zlib
from collections import deque
from collections.abc import Callable
from functools import cache
from operator import is_
from typing import NamedTuple

from camera.frame import Frame, Image
from models.detection.detector import PinDetector
from models.detection.pins import Pins
from models.geometry.pyramid import Pyramid
from service.config.line import LineConfig
from service.errors import InputError
from service.geometry.problems import Problem, ProblemKind
from service.measurement.frame import MeasuredFrame, measure_pins, require_calibrated_size
from service.measurement.pin_tracker import PinTracker
from service.measurement.results import Measurement
from service.parallel import ForkedFunction
from service.rules.frame_summary import FrameSummary

_CHECKSUM_HISTORY_LENGTH = 64  # more than the buffers that a driver could repeat


class FrameOutcome(NamedTuple):
    measured: list[MeasuredFrame]  # for each line
    stages_s: dict[str, float]  # the duration of each stage


# Its arguments are a frame, whether that is frozen, and the lines.
Measurer = Callable[[Frame, bool, list[LineConfig]], FrameOutcome]


class FreezeDetector:
    """Recognizes a repeated image. Sensor noise never repeats, even on a stopped chain."""

    def __init__(self) -> None:
        self._checksums = deque[int](maxlen=_CHECKSUM_HISTORY_LENGTH)

    def add_image(self, image: Image) -> bool:
        """Returns whether `image` repeats a recent one."""
        checksum = zlib.crc32(image[7::16].tobytes())  # the top rows may contain a counter
        is_frozen = checksum in self._checksums
        self._checksums.append(checksum)
        return is_frozen


class FrameMeasurer:
    """A `Measurer` for one thread."""

    def __init__(self, detector: PinDetector, line_count: int) -> None:
        self._tracker = PinTracker(detector, line_count)

    def __call__(self, frame: Frame, is_frozen: bool, lines: list[LineConfig]) -> FrameOutcome:
        start_s = time.monotonic()
        stages_s = {"queue": start_s - frame.arrived_s, "detect": 0.0}
        pyramid = Pyramid(frame.image)

        @cache  # one detection serves all lines, and none is needed if the image size is wrong
        def detect_once() -> Pins:
            detected = self._tracker.detect_pins(pyramid, frame.timestamp_s)
            stages_s["detect"] = time.monotonic() - start_s
            return detected

        def measure_line(index: int, line: LineConfig) -> MeasuredFrame:
            try:
                require_calibrated_size(frame, line)
                measured = measure_pins(frame, detect_once(), line, pyramid)
                if not (is_frozen and measured.result.pins):
                    self._tracker.set_measured_run(frame.image, detect_once(), measured, index)
                    return measured
                problem = Problem(ProblemKind.FROZEN)
            except InputError as error:
                problem = Problem(ProblemKind.BAD_INPUT, (str(error),))
            result = Measurement(source=frame.source, valid=False, reason=str(problem), pins=[])
            return MeasuredFrame(result, FrameSummary(problem))

        measured = [measure_line(index, line) for index, line in enumerate(lines)]
        stages_s["measure"] = time.monotonic() - start_s - stages_s["detect"]
        return FrameOutcome(measured, stages_s)


class ForkedMeasurer:
    """A `Measurer` that runs `measurer` in a forked process, and sends it only changed lines."""

    def __init__(self, measurer: Measurer, lines: list[LineConfig]) -> None:
        self._lines = lines

        def measure_frame(
            frame: Frame, is_frozen: bool, changed_lines: list[LineConfig] | None
        ) -> FrameOutcome:
            self._lines = changed_lines or self._lines
            return measurer(frame, is_frozen, self._lines)

        self._function = ForkedFunction(measure_frame)

    def __call__(self, frame: Frame, is_frozen: bool, lines: list[LineConfig]) -> FrameOutcome:
        is_unchanged = all(map(is_, lines, self._lines))
        self._lines = lines
        return self._function(frame, is_frozen, None if is_unchanged else lines)

    def close(self) -> None:
        self._function.close()
