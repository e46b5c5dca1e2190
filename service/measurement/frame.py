"""Measures one frame of a calibrated line, from pixels to spacings."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from camera.calibration import Calibration
from camera.errors import InputError
from camera.frame import Frame, Image
from models.detection.pins import Pins
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid, to_pyramid
from service.config.line import LineConfig
from service.geometry.close_up import SAMPLES_PER_PITCH, SHORT_VIEW_PITCHES, CloseUp
from service.geometry.problems import Problem, ProblemKind
from service.geometry.scale import Shortfall, apply_shortfall, estimate_frame_shortfall
from service.geometry.spacing import Spacings
from service.geometry.types import Floats, PlanePins
from service.measurement.observation import measure_chain
from service.measurement.plates import read_plates
from service.measurement.results import Measurement, Spacing, to_pin_results
from service.measurement.thumbnail import create_thumbnail, downscale_image, is_thumbnail_due
from service.rules.frame_summary import FrameSummary

_MIN_VISIBILITY = 0.97  # the fraction of a pin that must be inside the frame
_MIN_PINS_WELL_EXPOSED = 3  # an image with so many detections has no exposure problem
_MIN_GRAY_LEVEL = 12  # at the 90th percentile
_MAX_SATURATED_FRACTION = 0.5
_MIN_SHARPNESS = 0.12  # the ratio of fine to coarse detail
_RIM_POINT_COUNT = 16
_NEXT_RIM_POINTS = np.roll(np.arange(_RIM_POINT_COUNT), -1)


class MeasuredFrame(NamedTuple):
    result: Measurement  # for the API and the command line
    summary: FrameSummary  # for the inspection pipeline


def measure_frame(
    frame: Frame, detector: Callable[[Pyramid], Pins], line: LineConfig
) -> MeasuredFrame:
    require_calibrated_size(frame, line)
    pyramid = Pyramid(frame.image)
    return measure_pins(frame, detector(pyramid), line, pyramid)


def measure_pins(
    frame: Frame, pins: Pins, line: LineConfig, pyramid: Pyramid | None = None
) -> MeasuredFrame:
    """Measures `frame`, given the `pins` that were detected in it and the detector's `pyramid`."""
    pyramid = pyramid or Pyramid(frame.image)
    summary = measure_chain(
        project_to_plane(pins, line.calibration),
        line,
        lambda run: read_plates(pyramid, pins.ellipses[run.pins], run.pitch_offsets),
        frame.number,
        frame.timestamp_s,
        lambda: _create_close_up(pyramid, line, len(pins)),
    )
    if (observation := summary.observation) and observation.spacings:
        if is_thumbnail_due(line.chain.kind, frame.number):
            summary = replace(summary, thumbnail=create_thumbnail(pyramid))
        spacings = observation.spacings
        true_spacings = apply_shortfall(spacings, _estimate_shortfall(spacings, line))
        result = build_valid_result(frame, pins[observation.run.pins], true_spacings)
        if line.chain.kind == "offset" or spacings.correction_pct is not None:
            result._relative = spacings
        return MeasuredFrame(result, summary)
    if summary.problem:  # two detections in a washed-out image are no evidence of a wrong scale
        problem = find_exposure_problem(pyramid, len(pins)) or summary.problem
        summary = replace(summary, problem=problem)
    return MeasuredFrame(build_invalid_result(frame, pins, summary.problem), summary)


def _create_close_up(pyramid: Pyramid, line: LineConfig, pin_count: int) -> CloseUp | None:
    """Returns None for a wide view without pins, which has no plates to follow either."""
    if (layout := _compute_close_up_layout(line.calibration, line.chain.pitch_mm)) is None:
        return None
    factor, homography, view_pitches = layout
    if not (pin_count or view_pitches < SHORT_VIEW_PITCHES):
        return None
    return CloseUp(downscale_image(pyramid, factor), homography, view_pitches)


@lru_cache(maxsize=8)
def _compute_close_up_layout(
    calibration: Calibration, pitch_mm: float
) -> tuple[int, Floats, float] | None:
    """Returns the downscaling factor, and the `homography` and `view_pitches` of a `CloseUp`."""
    size = np.array(calibration.image_size)
    corners_px = size * np.array([[0.25, 0.25], [0.75, 0.25], [0.25, 0.75], [0.75, 0.75]])
    corners_mm = calibration.to_plane(corners_px)
    sides_mm = np.linalg.norm(corners_mm[[1, 3, 2, 3]] - corners_mm[[0, 2, 0, 1]], axis=1)
    size_pitches = sides_mm.reshape(2, 2).sum(1) / pitch_mm
    if not np.isfinite(view_pitches := float(size_pitches.max())):
        return None
    factor = int(np.clip((size / size_pitches).min() / SAMPLES_PER_PITCH, 1, size.min() / 2))
    homography = cv2.getPerspectiveTransform(
        corners_mm.astype(np.float32), ((corners_px + 0.5) / factor - 0.5).astype(np.float32)
    )
    return factor, np.asarray(homography, float), view_pitches


def revise_result(result: Measurement, shortfall: Shortfall | None) -> Measurement:
    """Returns a frame's `result` at the scale that its line knows, which is better than its own."""
    if shortfall is None or result._relative is None:
        return result
    return result.model_copy(update=_to_result_fields(apply_shortfall(result._relative, shortfall)))


def _estimate_shortfall(spacings: Spacings, line: LineConfig) -> Shortfall:
    if (correction_pct := spacings.correction_pct) is None:
        return Shortfall()
    # A calibration that was fitted to the outer links says nothing of their length.
    scale_u_pct = None if line.calibration.is_from_chain else 100 * line.scale_u
    return estimate_frame_shortfall(line.chain, round(correction_pct, 2), scale_u_pct)


def require_calibrated_size(frame: Frame, line: LineConfig) -> None:
    size = frame.image.shape[::-1]
    if size != (expected := line.calibration.image_size):
        raise InputError(
            f"{frame.source} is {size[0]} x {size[1]}, but {line.file.calibration.file} "
            f"is a calibration for {expected[0]} x {expected[1]}"
        )


def build_valid_result(frame: Frame, pins: Pins, spacings: Spacings) -> Measurement:
    fields = _to_result_fields(spacings)
    return Measurement(
        source=frame.source, valid=True, reason=None, pins=to_pin_results(pins), **fields
    )


def _to_result_fields(spacings: Spacings) -> dict[str, Any]:
    columns = spacings.pitches, spacings.mm, spacings.u_mm, spacings.outer
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "spacings": [
            Spacing(start=index, to=index + 1, pitches=pitches, mm=mm, u_mm=u_mm, outer=outer)
            for index, (pitches, mm, u_mm, outer) in enumerate(rows)
        ],
        "elongation_pct": spacings.elongation_pct,
        "u_pct": spacings.u_pct,
        "correction_pct": spacings.correction_pct,
    }


def build_invalid_result(frame: Frame, pins: Pins, reason: Problem | str | None) -> Measurement:
    return Measurement(
        source=frame.source, valid=False, reason=str(reason), pins=to_pin_results(pins)
    )


def find_exposure_problem(image: Image | Pyramid, pin_count: int) -> Problem | None:
    """Returns the darkness, glare or blur that explains why `image` has so few detections."""
    if pin_count >= _MIN_PINS_WELL_EXPOSED:
        return None
    pyramid = to_pyramid(image)
    if np.percentile(pyramid[3], 90) < _MIN_GRAY_LEVEL:
        return Problem(ProblemKind.DARK)
    if (pyramid[3] >= 250).mean() > _MAX_SATURATED_FRACTION:
        return Problem(ProblemKind.GLARE)
    fine, coarse = (cv2.Laplacian(pyramid[level], cv2.CV_32F).std() for level in (2, 5))
    if fine < _MIN_SHARPNESS * coarse:
        return Problem(ProblemKind.BLUR)
    return None


def to_image_plane(pins: Pins) -> PlanePins:
    """Returns `pins` in pixels. Those that the frame's edge cuts have an infinite sigma."""
    sigmas = np.where(pins.visibility >= _MIN_VISIBILITY, pins.sigma_px, np.inf)
    return PlanePins(pins.ellipses[:, :2], 2 * pins.ellipses[:, 2], sigmas, pins.score)


def project_to_plane(pins: Pins, calibration: Calibration) -> PlanePins:
    """Returns `pins` in mm. Those that are cut or outside the calibration have an infinite sigma.

    Under perspective an ellipse's center is not the image of the circle's center, so this maps
    each rim as a polygon and takes its centroid.
    """
    rims = calibration.to_plane(ellipse.sample_rims(pins.ellipses, _RIM_POINT_COUNT)) @ (1, 1j)
    means = rims.sum(1) / _RIM_POINT_COUNT
    vertices = rims - means[:, None]
    next_vertices = vertices[:, _NEXT_RIM_POINTS]
    areas = (vertices.conj() * next_vertices).imag
    centers = means + ((vertices + next_vertices) * areas).sum(1) * (1 / (3 * areas.sum(1)))
    radii = np.abs(vertices).sum(1) / _RIM_POINT_COUNT
    image_pins = to_image_plane(pins)
    sigmas = image_pins.sigmas * 2 * radii / image_pins.diameters
    sigmas[~calibration.contains_pixels(image_pins.centers)] = np.inf
    return PlanePins(centers[:, None].view(float), 2 * radii, sigmas, pins.score)
