"""Detects the pins of consecutive frames, mostly at the positions that an earlier frame predicts."""

import math
from collections.abc import Callable

import numpy as np

from camera.frame import Frame, Image
from models.detection.detector import Detector
from models.detection.pins import Pins
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid
from service.config.line import LineConfig
from service.geometry.run import Run
from service.measurement.frame import (
    MeasuredFrame,
    measure_frame,
    measure_pins,
    require_calibrated_size,
)
from service.measurement.pin_predictor import MIN_PREDICTOR_PINS, PinPredictor
from service.measurement.results import Measurement

# A periodic search of the whole frame finds pins that are not predicted, such as a second run.
_SEARCH_INTERVAL_S = 2.0
_MIN_SEARCH_INTERVAL_FRAMES = 10  # a slow chain is measured in few frames a second
SEARCH_INTERVAL_FRAMES = 64  # for frames without a timestamp
_FORCED_SEARCH_COUNT = 32
_UNGUIDED_FRAME_COUNT = 8  # so that a small batch gives exactly the results of its single images


class PinTracker:
    """Follows `run_count` runs. It is not thread-safe, and need not get every frame."""

    def __init__(
        self, detector: Callable[[Pyramid, Floats | None], Pins], run_count: int = 1
    ) -> None:
        self._detector = detector
        self._predictors: list[PinPredictor | None] = [None] * run_count
        self._frame_count = 0  # since the last periodic search
        self._last_search_s = -math.inf
        self._forced_search_count = 0

    def detect_pins(self, pyramid: Pyramid, timestamp_s: float | None) -> Pins:
        """Searches the whole frame unless `set_run` has been called since the previous call."""
        predictors, self._predictors = self._predictors, [None] * len(self._predictors)
        if self._is_search_due(timestamp_s):
            return self._detector(pyramid, None)
        predictions = [predictor.predict_pins(pyramid[0]) for predictor in predictors if predictor]
        known = [ellipses for ellipses in predictions if ellipses is not None]
        is_complete = len(known) == len(predictors)
        return self._detector(pyramid, np.concatenate(known) if is_complete else None)

    def measure_frame(self, line: LineConfig, frame: Frame) -> MeasuredFrame:
        """Measures a frame of a recording of one run."""
        require_calibrated_size(frame, line)
        pyramid = Pyramid(frame.image)
        pins = self.detect_pins(pyramid, None)
        measured = measure_pins(frame, pins, line, pyramid)
        self.set_measured_run(frame.image, pins, measured)
        return measured

    def set_run(self, image: Image, pins: Pins, run: Run, run_index: int = 0) -> None:
        """Sets a run that was measured in `image`, from which the next frame is predicted."""
        if len(run.pins) >= MIN_PREDICTOR_PINS:
            ellipses = pins.ellipses[run.pins]
            self._predictors[run_index] = PinPredictor(image, ellipses, run.pitch_offsets)

    def set_measured_run(
        self, image: Image, pins: Pins, measured: MeasuredFrame, run_index: int = 0
    ) -> None:
        result, summary = measured
        if result.valid and summary.observation:
            self.set_run(image, pins, summary.observation.run, run_index)
        elif summary.has_two_runs:
            self.force_searches()

    def force_searches(self) -> None:
        """Searches the next frames in full, since a second run may be found in only some."""
        self._forced_search_count = _FORCED_SEARCH_COUNT

    def _is_search_due(self, now_s: float | None) -> bool:
        if self._forced_search_count:
            self._forced_search_count -= 1
            return True
        self._frame_count += 1
        if now_s is None:
            is_due = self._frame_count >= SEARCH_INTERVAL_FRAMES
        else:
            is_due = self._frame_count >= _MIN_SEARCH_INTERVAL_FRAMES
            is_due &= abs(now_s - self._last_search_s) >= _SEARCH_INTERVAL_S
        if is_due:
            self._frame_count = 0
            self._last_search_s = now_s or 0.0
        return is_due


class BatchMeasurer:
    """Measures any frames of `line`, each in full. An earlier frame only guides the search."""

    def __init__(self, detector: Detector, line: LineConfig) -> None:
        self._detector = detector
        self._line = line
        self._tracker = PinTracker(self._detect_guided)
        self._frame_count = 0
        self._was_guided = False

    def __call__(self, frame: Frame) -> Measurement:
        self._frame_count += 1
        result = self._tracker.measure_frame(self._line, frame).result
        if self._was_guided and not result.valid:
            return measure_frame(frame, self._detector, self._line).result
        return result

    def _detect_guided(self, pyramid: Pyramid, expected: Floats | None) -> Pins:
        self._was_guided = expected is not None and self._frame_count > _UNGUIDED_FRAME_COUNT
        return self._detector.detect_guided(pyramid, expected if self._was_guided else None)
