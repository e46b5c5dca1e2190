"""Measures the frames of a hand-held video, for a survey.

There is no calibration. The scale along the run is estimated from the outer links as they pass,
and tracked from frame to frame. A frame that shows a scale card is calibrated by that.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from camera.frame import Frame
from models.detection.pins import Pins
from models.geometry.pyramid import Pyramid
from service.config.handheld import HandheldConfig
from service.errors import ConflictError
from service.geometry.photo import ScaleEstimate, fit_photo
from service.geometry.photo_run import MIN_PINS, find_photo_run
from service.geometry.problems import Problem, ProblemKind, UnmeasurableError
from service.geometry.spacing import Spacings
from service.geometry.types import Floats
from service.measurement.card_run import CardRun
from service.measurement.frame import (
    MeasuredFrame,
    build_invalid_result,
    build_valid_result,
    to_image_plane,
)
from service.measurement.photo import RunDetection, explain_failure
from service.measurement.pin_tracker import PinTracker
from service.rules.frame_summary import FrameSummary
from service.tracking.observation import Observation

_WARMUP_FRAMES = 30
_MAX_ROTATION_RAD = np.radians(30)  # of the run between two frames; more resets the scale
_MAX_OFFSET_CHAIN_FRACTION = 0.5  # of the frames with a run
_MAX_LOG_RADIUS_RATIO = 0.3  # between the pins of two runs of one chain
_CARD_SWAY_U_MM = 0.2  # of a running chain, towards the card
_READOUT_SIGMA_FRAMES = 0.4  # the time in which a rolling shutter crosses the short side
_STOP_NOTE = "only the first {} frames were read, since they show every link on several laps"


@dataclass(frozen=True)
class FrameDetection:
    frame: Frame  # without its pixels
    image_size: tuple[int, int]
    detection: RunDetection
    card_run: CardRun | None
    card_problem: Problem | None  # why an expected card gave no `card_run`

    @property
    def direction(self) -> complex:
        """The run's unit vector in the image."""
        first, last = self.detection.plane.centers[self.detection.run.pins[[0, -1]]] @ (1, 1j)
        return complex((last - first) / abs(last - first))


def detect_run(
    tracker: PinTracker, config: HandheldConfig, frame: Frame
) -> FrameDetection | MeasuredFrame:
    """Returns the frame's run, or an invalid result."""
    pyramid = Pyramid(frame.image)
    pins = tracker.detect_pins(pyramid, None)
    item = _find_run(frame, pyramid, pins, config)
    if isinstance(item, FrameDetection):
        tracker.set_run(frame.image, item.detection.pins, item.detection.run)
    else:
        tracker.set_measured_run(frame.image, pins, item)
    return item


def _find_run(
    frame: Frame, pyramid: Pyramid, pins: Pins, config: HandheldConfig
) -> FrameDetection | MeasuredFrame:
    size = frame.image.shape[1], frame.image.shape[0]
    empty_frame = replace(frame, image=frame.image[:0].copy())
    card_problem = None
    try:
        if config.scale.card_mm:
            try:
                seen = CardRun.from_frame(frame, pins, config)
            except UnmeasurableError as error:
                if error.problem.kind is not ProblemKind.NO_CARD:
                    raise
                card_problem = error.problem
            else:
                plane = to_image_plane(seen.detections)
                detection = RunDetection(seen.detections, plane, seen.run, seen.read_plates(frame))
                return FrameDetection(empty_frame, size, detection, seen, None)
        detection = RunDetection.from_image(pyramid, pins)
        if not _has_second_run(detection):
            return FrameDetection(empty_frame, size, detection, None, card_problem)
        problem = Problem(ProblemKind.TWO_RUNS_IN_VIDEO)
    except UnmeasurableError as error:
        problem = explain_failure(frame, pins, error)
    return _reject_frame(frame, pins, problem)


def _reject_frame(frame: Frame, pins: Pins, problem: Problem) -> MeasuredFrame:
    return MeasuredFrame(build_invalid_result(frame, pins, problem), FrameSummary(problem))


class HandheldVideo:
    """Iterates once over the results of `frames`, which come from `detect_run` in order."""

    def __init__(
        self, frames: Iterable[FrameDetection | MeasuredFrame], config: HandheldConfig
    ) -> None:
        self._has_card = config.scale.card_mm is not None
        if config.chain.kind == "offset" and not self._has_card:
            raise ConflictError(str(Problem(ProblemKind.OFFSET_CHAIN)))
        self._frames = iter(frames)
        self._warmup_frames = list(itertools.islice(self._frames, _WARMUP_FRAMES))
        self.chain = config.chain
        if self._has_card and _is_offset_chain(self._warmup_frames):
            self.chain = replace(self.chain, kind="offset")
        self._tracker = _ScaleTracker(self.chain.pitch_mm)
        self._card_sigmas: list[float] = []
        self._is_stopped = False
        self.notes: list[str] = []
        # For each frame with a card: the share of the readout time per mm along the run.
        self._readout_slopes: list[float] = []

    def __iter__(self) -> Iterator[MeasuredFrame]:
        for item in reversed(self._warmup_frames):  # so that the first have a converged scale too
            if isinstance(item, FrameDetection) and not item.card_run:
                self._tracker.measure_spacings(item)
        for index, item in enumerate(itertools.chain(self._warmup_frames, self._frames)):
            if self._is_stopped:
                self.notes.append(_STOP_NOTE.format(index))
                break
            yield self._measure_frame(item)
        tracker = self._tracker
        run_count = tracker.frame_count + len(self._card_sigmas)
        is_offset = tracker.offset_chain_count > _MAX_OFFSET_CHAIN_FRACTION * run_count
        if is_offset and self.chain.kind == "roller":
            raise ConflictError(str(Problem(ProblemKind.OFFSET_CHAIN)))

    def stop_frames(self) -> None:
        """Ends the iteration, unless a card is expected: each further view of that counts."""
        self._is_stopped = not self._has_card

    def compute_card_sigma(self, move_mm: float) -> tuple[float, float]:
        """Returns the relative sigmas from the card, and from a move of `move_mm` a frame.

        A rolling shutter stretches a chain that moves across the sensor's rows, but not the card.
        """
        if not self._card_sigmas:
            raise ConflictError(str(Problem(ProblemKind.NO_CARD)))
        shutter_sigma = _READOUT_SIGMA_FRAMES * move_mm * float(np.mean(self._readout_slopes))
        return float(np.median(self._card_sigmas)), abs(shutter_sigma)

    def _measure_frame(self, item: FrameDetection | MeasuredFrame) -> MeasuredFrame:
        if isinstance(item, MeasuredFrame):
            return item
        detection = item.detection
        if item.card_problem and self.chain.kind == "offset":
            return _reject_frame(item.frame, detection.pins, item.card_problem)
        try:
            if item.card_run:
                spacings = self._measure_by_card(item, item.card_run)
            else:
                spacings = self._tracker.measure_spacings(item)
        except UnmeasurableError as error:
            return _reject_frame(item.frame, detection.pins, error.problem)
        result = build_valid_result(item.frame, detection.pins[detection.run.pins], spacings)
        observation = _build_observation(item, spacings)
        return MeasuredFrame(result, FrameSummary(None, observation=observation))

    def _measure_by_card(self, item: FrameDetection, seen: CardRun) -> Spacings:
        distance_mm = abs(seen.card.calibration.camera_mm[2])
        spacings = seen.measure_spacings(self.chain.kind, _CARD_SWAY_U_MM / distance_mm)
        self._card_sigmas.append(seen.card.scale_sigma)
        # A phone's sensor is read out across its short side, however the video is rotated.
        short_axis = int(np.argmin(item.image_size))
        ends_px = item.detection.plane.centers[seen.run.pins[[0, -1]], short_axis]
        rows_px = np.diff(ends_px).item() * np.sign(seen.run.direction[0])
        self._readout_slopes.append(rows_px / item.image_size[short_axis] / spacings.mm.sum())
        return spacings


def _is_offset_chain(frames: list[FrameDetection | MeasuredFrame]) -> bool:
    """Returns whether the plates look like offset chain, and the links do not alternate."""
    votes = []
    for item in frames:
        if isinstance(item, FrameDetection):
            alternation_pct = 0.0
            if item.card_run:
                with suppress(UnmeasurableError):
                    alternation_pct = item.card_run.measure_spacings("roller").min_elongation_pct
            votes.append(item.detection.plates.can_hide_wear(alternation_pct))
    return sum(votes) > _MAX_OFFSET_CHAIN_FRACTION * len(votes)


def _has_second_run(detection: RunDetection) -> bool:
    pins = detection.other_pins
    if len(pins) < MIN_PINS:
        return False
    radius_px = np.median(detection.pins.ellipses[detection.run.pins, 2])
    is_similar = np.abs(np.log(pins.ellipses[:, 2] / radius_px)) < _MAX_LOG_RADIUS_RATIO
    pins = pins[np.flatnonzero(is_similar)]
    try:
        return len(pins) >= MIN_PINS and bool(find_photo_run(to_image_plane(pins)))
    except UnmeasurableError as error:
        return error.problem.kind is ProblemKind.CURVED_RUN


class _ScaleTracker:
    def __init__(self, pitch_mm: float) -> None:
        self.frame_count = 0  # with a run
        self.offset_chain_count = 0  # of those, the frames that may show offset chain
        self._pitch_mm = pitch_mm
        self._scale = ScaleEstimate.create_prior()
        self._direction = 0j

    def measure_spacings(self, item: FrameDetection) -> Spacings:
        detection = item.detection
        run, plates = detection.run, detection.plates
        self._predict_scale(item.direction)
        fit = fit_photo(
            run, detection.plane, self._pitch_mm, item.image_size, plates.outer_parity, self._scale
        )
        self._scale = fit.scale
        self.frame_count += 1
        self.offset_chain_count += plates.can_hide_wear(fit.spacings.min_elongation_pct)
        return fit.spacings

    def _predict_scale(self, direction: complex) -> None:
        cosine = (direction * self._direction.conjugate()).real
        if abs(cosine) < np.cos(_MAX_ROTATION_RAD):
            self._scale = ScaleEstimate.create_prior()
        self._scale = (self._scale if cosine >= 0 else self._scale.reverse_direction()).add_drift()
        self._direction = direction


def _build_observation(item: FrameDetection, spacings: Spacings) -> Observation:
    """Returns the run in mm, as a calibrated camera would, with the image's center as the origin."""
    frame, detection = item.frame, item.detection
    run = detection.run
    direction = item.direction
    aligned = (detection.plane.centers - np.divide(item.image_size, 2)) @ (1, 1j) / direction
    along_px = aligned[run.pins].real
    along_mm = np.append(0, np.cumsum(spacings.mm))
    mm_per_px = spacings.mm / np.diff(along_px)

    def to_mm(positions_px: Floats) -> Floats:
        overshoot_px = positions_px - np.clip(positions_px, along_px[0], along_px[-1])
        overshoot_mm: Floats = overshoot_px * np.where(overshoot_px < 0, *mm_per_px[[0, -1]])
        return np.asarray(np.interp(positions_px, along_px, along_mm) + overshoot_mm)

    origin_mm = to_mm(np.zeros(1))
    on_run = np.abs(aligned.imag - aligned[run.pins].imag.mean()) < detection.plane.diameters
    # A pin that the image's edge cuts is misplaced, which would pass for an open joint.
    on_run &= np.isfinite(detection.plane.sigmas)
    # Beyond the next pin at each end of the run, the scale is not known.
    positions_px = np.sort(aligned[on_run].real)
    first, last = positions_px.searchsorted(along_px[[0, -1]]).tolist()
    positions_px = positions_px[max(first - 1, 0) : last + 2]
    run = replace(
        run,
        direction=np.array([direction.real, direction.imag]),
        along_mm=along_mm - origin_mm,
        across_mm=0.0,
        lift_mm=run.lift_mm * along_mm[-1] / np.ptp(run.along_mm),
        sigmas_mm=detection.plane.sigmas[run.pins] * mm_per_px.mean(),
    )
    detected_mm = to_mm(positions_px) - origin_mm
    return Observation(
        frame.number, frame.timestamp_s, run, spacings, detection.plates, detected_mm
    )
