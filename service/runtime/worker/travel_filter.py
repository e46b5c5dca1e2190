"""Skips most frames of a slow or stationary chain, so that the cost of a line follows its travel.

A few pins of the last measured frame are found again in each later frame, by template matching. A
frame is followed if they look the same, and have moved only a little since the frame before. Only
followed frames are skipped. They are left out of the frame numbers, since a gap in those would tell
the tracker that the chain may have moved far. Shifts are complex numbers x + yj, in pitches.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from camera.calibration import Calibration
from camera.frame import Frame, Image
from service.config.line import LineConfig
from service.geometry.types import Floats
from service.measurement.frame import MeasuredFrame
from service.measurement.templates import extract_tiles
from service.rules.motion import Motion

# A followed frame is measured before the travel exceeds this, or after this time.
_MEASURE_INTERVAL_PITCHES = 0.2
_SHORT_VIEW_INTERVAL_PITCHES = 0.05  # there, a link shows both pins for only a part of a pitch
_MEASURE_INTERVAL_S = 0.5
_MAX_STEP_PITCHES = 0.05  # per frame of the camera,
_MAX_STEP_PITCHES_S = 0.4  # or per second, if that allows more
# Between two followed frames. At the top speed for skipping, a chain moves less than a pitch in this
# time, so it cannot appear to stand still.
_MAX_STEP_S = 0.3
_MAX_SLOW_SPEED_PITCHES_S = 3.0
_HOLD_OFF_S = 0.5  # for which every frame is measured, after one that could not be followed
_MAX_PINS_PER_LINE = 4
_MAX_SHORT_VIEW_PINS = 3  # a guard may shorten a view that the calibration shows as wide
_MAX_MISMATCH = 0.5  # the RMS difference from a template, over the template's standard deviation
# In the pixels of a downscaled tile:
_PITCH_PX = 48
_TEMPLATE_PX = 20
_SEARCH_RADIUS_PX = 12
_TILE_PX = _TEMPLATE_PX + 2 * _SEARCH_RADIUS_PX
_MAX_MOVE_PITCHES = 0.35  # of a followed frame, with a margin for perspective


class SelectedFrame(NamedTuple):
    frame: Frame  # renumbered
    is_frozen: bool
    is_followed: bool  # without a break, from the previous selected frame


class _Reference:
    """Templates of `image` around `centers` (n, 2), where one pitch spans `pitches_px`."""

    def __init__(
        self, image: Image, centers: Floats, pitches_px: list[float], is_short_view: bool
    ) -> None:
        self.interval_pitches = (
            _SHORT_VIEW_INTERVAL_PITCHES if is_short_view else _MEASURE_INTERVAL_PITCHES
        )
        self._shape = image.shape
        self._centers = centers
        self._scales = [pitch_px / _PITCH_PX for pitch_px in pitches_px]
        inner = slice(_SEARCH_RADIUS_PX, -_SEARCH_RADIUS_PX)
        self._templates = [tile[inner, inner] for tile in self._extract_tiles(image)]
        self._max_errors = [
            _MAX_MISMATCH**2 * template.size * float(template.var()) for template in self._templates
        ]

    def find_shifts(self, image: Image) -> list[complex] | None:
        """Returns the shift of each pin, or None if one is not found."""
        if image.shape != self._shape:
            return None
        shifts = []
        rows = zip(self._extract_tiles(image), self._templates, self._max_errors, strict=True)
        for tile, template, max_error in rows:
            errors = cv2.matchTemplate(tile, template, cv2.TM_SQDIFF)
            error, _, (x, y), _ = cv2.minMaxLoc(errors)
            shift_px = complex(x - _SEARCH_RADIUS_PX, y - _SEARCH_RADIUS_PX)
            if error >= max_error or abs(shift_px) >= _SEARCH_RADIUS_PX:
                return None
            shift_px += _locate_minimum(*errors[y, x - 1 : x + 2].tolist())
            shift_px += _locate_minimum(*errors[y - 1 : y + 2, x].tolist()) * 1j
            shifts.append(shift_px / _PITCH_PX)
        return shifts

    def _extract_tiles(self, image: Image) -> list[Image]:
        """Samples at twice the resolution, so the cost does not grow with the pins' size."""
        scales = [scale / 2 for scale in self._scales]
        tiles = extract_tiles(image, self._centers, scales, 2 * _TILE_PX, cv2.INTER_LINEAR)
        return [np.asarray(cv2.pyrDown(tile), np.uint8) for tile in tiles]


def _locate_minimum(before: float, middle: float, after: float) -> float:
    """Returns the offset of the vertex of the parabola through three values, from the middle one."""
    curvature = before - 2 * middle + after
    return (before - after) / (2 * curvature) if curvature > 0 else 0.0


class TravelFilter:
    """`set_reference` and `select_frames` may be called from two threads."""

    def __init__(self) -> None:
        self._reference: _Reference | None = None
        self._compared_reference: _Reference | None = None  # for the previous frame
        self._shifts = list[complex]()  # of the previous frame
        self._skipped_frame: Frame | None = None  # the previous frame, if it was skipped
        self._previous_number = -1
        self._previous_s = self._due_s = self._hold_off_until_s = -math.inf
        self._number = -1  # of the last selected frame
        self._number_offset = 0

    def set_reference(
        self, frame: Frame, lines: list[LineConfig], measured: list[MeasuredFrame] | None
    ) -> None:
        """Makes `frame` the one from which later frames are followed.

        Pass `measured`, for each of `lines`, only if their trackers report a slow chain. Equal
        images do not prove that, since the chain may move by whole pitches per frame.
        """
        if measured and frame.arrived_s >= self._hold_off_until_s:
            self._reference = _create_reference(frame.image, lines, measured)
        else:
            self._reference = None

    def select_frames(self, frame: Frame, is_frozen: bool) -> list[SelectedFrame]:
        """Returns the frames to measure now: none, `frame`, or two frames.

        If `frame` cannot be followed, the skipped frame before it is included, so that the tracker
        sees the whole start of a faster motion.
        """
        skipped_frame, self._skipped_frame = self._skipped_frame, None
        next_share = None if is_frozen else self._follow_frame(frame)
        self._previous_s = frame.arrived_s
        self._previous_number = frame.number
        if next_share is None:
            if self._compared_reference:
                self._hold_off_until_s = frame.arrived_s + _HOLD_OFF_S
            self._reference = self._compared_reference = None
            selected = [self._select_frame(skipped_frame, False, True)] if skipped_frame else []
            return [*selected, self._select_frame(frame, is_frozen, False)]
        if next_share < 1 and frame.arrived_s < self._due_s:
            self._skipped_frame = frame
            return []
        return [self._select_frame(frame, False, True)]

    def _follow_frame(self, frame: Frame) -> float | None:
        """Returns the share of the measuring interval that the next frame is expected to have
        travelled, or None if `frame` is not followed."""
        reference = self._reference
        elapsed_s = frame.arrived_s - self._previous_s
        if reference is None or elapsed_s > _MAX_STEP_S:
            self._compared_reference = None
            return None
        is_new = reference is not self._compared_reference
        self._compared_reference = reference
        if (shifts := reference.find_shifts(frame.image)) is None:
            return None
        previous_shifts = [0j] * len(shifts) if is_new else self._shifts
        self._shifts = shifts
        step = max(abs(new - old) for new, old in zip(shifts, previous_shifts, strict=True))
        frame_count = max(frame.number - self._previous_number, 1)
        if step > max(_MAX_STEP_PITCHES * frame_count, _MAX_STEP_PITCHES_S * elapsed_s):
            return None
        return (max(map(abs, shifts)) + step / frame_count) / reference.interval_pitches

    def _select_frame(self, frame: Frame, is_frozen: bool, is_followed: bool) -> SelectedFrame:
        if is_followed:
            self._number_offset = frame.number - self._number - 1
        self._number = frame.number - self._number_offset
        self._due_s = frame.arrived_s + _MEASURE_INTERVAL_S
        return SelectedFrame(replace(frame, number=self._number), is_frozen, is_followed)


def is_slow(motion: Motion, pitch_mm: float) -> bool:
    """Returns whether the chain is counted, and slow enough for frames to be skipped."""
    speed_mm_s = motion.speed_mm_s
    return speed_mm_s is not None and abs(speed_mm_s) <= _MAX_SLOW_SPEED_PITCHES_S * pitch_mm


def limit_move(measured: MeasuredFrame) -> MeasuredFrame:
    """Tells the tracker that a followed frame is close to the previous one, however much later."""
    summary = measured.summary
    if observation := summary.observation:
        observation = replace(observation, max_move_pitches=_MAX_MOVE_PITCHES)
    if loose_pins := summary.loose_pins:
        loose_pins = replace(loose_pins, max_move_pitches=_MAX_MOVE_PITCHES)
    summary = replace(summary, observation=observation, loose_pins=loose_pins)
    return MeasuredFrame(measured.result, summary)


def _create_reference(
    image: Image, lines: list[LineConfig], measured: list[MeasuredFrame]
) -> _Reference | None:
    """Returns None unless every line has a pin to follow, in a frame without a fault."""
    height, width = image.shape
    centers = list[tuple[float, float]]()
    pitches_px = list[float]()
    has_short_view = False
    for line, (result, summary) in zip(lines, measured, strict=True):
        seen = summary.observation or summary.loose_pins
        is_short = bool(seen and seen.close_up and seen.close_up.is_short)
        if not (result.valid or (is_short and summary.loose_pins)):
            return None
        has_short_view |= is_short or len(result.pins) <= _MAX_SHORT_VIEW_PINS
        pitch_px = line.chain.pitch_mm * _compute_px_per_mm(line.calibration)
        margin_px = pitch_px * _TILE_PX / 2 / _PITCH_PX
        inner = [
            (pin.x, pin.y)
            for pin in result.pins
            if min(pin.x, pin.y, width - pin.x, height - pin.y) > margin_px
        ]
        if not inner:
            return None
        count = min(len(inner), _MAX_PINS_PER_LINE)
        centers += [inner[index * (len(inner) - 1) // max(count - 1, 1)] for index in range(count)]
        pitches_px += [pitch_px] * count
    return _Reference(image, np.array(centers), pitches_px, has_short_view)


@lru_cache(maxsize=8)
def _compute_px_per_mm(calibration: Calibration) -> float:
    """Returns the scale at the image's center, in the direction in which it is smallest."""
    pixels = calibration.to_pixels(calibration.center_mm + np.array([[0, 0], [1, 0], [0, 1]]))
    return float(np.linalg.svd(pixels[1:] - pixels[0], compute_uv=False)[-1])
