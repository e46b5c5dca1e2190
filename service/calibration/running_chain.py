"""Calibration from frames of a running chain of known pitch, for a site with no board.

It fits the camera that maps the pins to equal circles in a straight row, with the reference links
(those of known length) at that length. The result is valid only along that row.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median_high

import cv2
import numpy as np
from pydantic import BaseModel, Field

from camera.calibration import Calibration, Floats
from camera.frame import Frame, FrameLoader, Image
from camera.sources.files import iter_frame_loaders
from models.detection.detector import PinDetector
from models.detection.pins import Pins
from models.geometry import ellipse
from service.calibration import SIGMA_TO_U_PCT
from service.calibration.least_squares import solve_least_squares
from service.config.chain import ChainKind
from service.errors import ConflictError, SetupError
from service.geometry.photo_run import MIN_PINS
from service.geometry.plates import is_mostly_another_kind
from service.geometry.problems import UnmeasurableError
from service.geometry.types import Bools
from service.measurement.frame import to_image_plane
from service.measurement.photo import RunDetection
from service.parallel import submit_in_order

_MIN_REFERENCE_LINKS = 20
_MAX_FRAMES = 60
_MIN_COVERAGE = 0.6  # fraction of the run's length in the image that reference links span
_MAX_RMS_PCT = 0.65  # eccentric pin heads alone give up to 0.45
_OFFSET_CHAIN_U_PCT = 0.15  # uncertainty of the link length that the user gives for offset chain
_RIM_POINT_COUNT = 8
# The standard deviations that weight the fit's residuals.
_LINK_SIGMA = 0.0015  # of a link's length, in pitches
_ROW_SIGMA = 0.004  # of a pin's distance from the row's line, in pitches
_SWAY_SIGMA = 0.004  # of a frame's scale, which changes as the chain sways towards the camera
_RIM_SIGMA = 0.02  # of a rim point's distance from its center, in radii
_LENS_PRIOR_SIGMAS = (1, 0.3, 0.3)  # of log_focal, k1 and k2
# The parameters are log_focal, log_distance, tilt_x, tilt_y (radians), k1 and k2.
_LOWER_BOUNDS = np.array([-1.2, -2, -1.3, -1.3, -1, -1])
_UPPER_BOUNDS = np.array([3, 2, 1.3, 1.3, 1, 1])
# A tilt and its mirror image give nearly the same image, so the fit starts once in each quadrant.
_INITIAL_PARAMETERS = np.array([(0, 0, x, y, 0, 0) for x in (0.25, -0.25) for y in (0.25, -0.25)])


class ChainReport(BaseModel):
    frames: int
    links: int = Field(description="Observations of links of known length.")
    rms_pct: float = Field(description="RMS error of those links, in % of a pitch.")
    coverage: float = Field(description="Fraction of the run in the image that those links span.")


def calibrate_recording(
    recording: Path, detector: PinDetector, pitch_mm: float, offset_elongation_pct: float | None
) -> tuple[Calibration, ChainReport]:
    """Calibrates from `recording`, which is a video or a directory of frames.

    `offset_elongation_pct` is None for roller chain, whose outer links keep their length as it
    wears. Offset chain has no such links, so its elongation is required.
    """
    size = next(iter_frame_loaders(recording))().image.shape[::-1]

    def detect_pins(load_frame: FrameLoader) -> tuple[Image, Pins]:
        if (frame := load_frame()).image.shape[::-1] != size:
            raise SetupError(f"{frame.source} differs in size from the first frame")
        return frame.image, detector(frame.image)

    detections = (
        future.result() for future in submit_in_order(detect_pins, iter_frame_loaders(recording))
    )
    kind: ChainKind = "roller" if offset_elongation_pct is None else "offset"
    runs = _extract_runs(detections, size, pitch_mm, kind)
    reference_count = sum(is_reference.sum() for _, is_reference in runs)
    if reference_count < _MIN_REFERENCE_LINKS:
        raise ConflictError(
            f"{reference_count} links of known length were seen and {_MIN_REFERENCE_LINKS} are needed: "
            "record more frames of a taut, straight run with four or more pins in view"
        )
    return _fit_camera(runs, size, pitch_mm, offset_elongation_pct)


def _extract_runs(
    detections: Iterable[tuple[Image, Pins]],
    size: tuple[int, int],
    pitch_mm: float,
    kind: ChainKind,
) -> list[tuple[Floats, Bools]]:
    """Returns the runs of up to `_MAX_FRAMES` evenly spaced, measurable frames.

    A run is its pins' ellipses (n, 5) in order, and a mask (n,) of those that start a reference link.
    """
    runs = []
    kind_counts = Counter[str | None]()
    pin_counts = []
    for image, pins in detections:
        pin_counts.append(int(np.isfinite(to_image_plane(pins).sigmas).sum()))
        with suppress(UnmeasurableError):
            detection = RunDetection.from_image(image, pins)
            kind_counts[detection.plates.kind] += 1
            spacings = detection.fit_wear(pitch_mm, Frame(image, "")).spacings
            is_reference = spacings.outer if kind == "roller" else spacings.pitches == 1
            runs.append((pins.ellipses[detection.run.pins], np.append(is_reference, False)))
    if 0 < (pin_count := median_high(pin_counts)) < MIN_PINS and len(runs) < _MIN_REFERENCE_LINKS:
        raise ConflictError(
            f"most frames show {pin_count} whole pins or fewer, and a calibration from the chain "
            f"needs {MIN_PINS}: calibrate this view with the board (`pinpitch calibrate board`)"
        )
    if is_mostly_another_kind(kind_counts, kind):
        raise ConflictError(f"the plates are not those of {kind} chain: check the chain's kind")
    return runs[:: len(runs) // _MAX_FRAMES + 1]


def _fit_camera(
    runs: list[tuple[Floats, Bools]],
    size: tuple[int, int],
    pitch_mm: float,
    offset_elongation_pct: float | None,
) -> tuple[Calibration, ChainReport]:
    ellipses = np.concatenate([run_ellipses for run_ellipses, _ in runs])
    centers_px: Floats = ellipses[:, :2]
    # The index in `ellipses` of each reference link's first pin; the next pin is its second.
    starts = np.flatnonzero(np.concatenate([is_reference for _, is_reference in runs]))
    pin_frames = np.repeat(np.arange(len(runs)), [len(run_ellipses) for run_ellipses, _ in runs])
    _, link_frames = np.unique(pin_frames[starts], return_inverse=True)
    coverage = _compute_coverage(centers_px[np.concatenate([starts, starts + 1])], size)
    if coverage < _MIN_COVERAGE:
        raise ConflictError(
            f"the links span only {coverage:.0%} of the way across the image: "
            "let the chain run at least one pitch while recording, or calibrate with the board"
        )

    length_mm = pitch_mm * (1 + (offset_elongation_pct or 0) / 100)
    rims_px = ellipse.sample_rims(ellipses, _RIM_POINT_COUNT)
    lengths_px = np.linalg.norm(centers_px[starts + 1] - centers_px[starts], axis=1)
    px_per_mm = np.median(lengths_px) / length_mm

    def build_calibration(parameters: Floats) -> Calibration:
        log_focal, log_distance, tilt_x, tilt_y, k1, k2 = parameters
        focal_px = max(size) * np.exp(log_focal)
        center_x, center_y = (np.array(size) - 1) / 2
        matrix = np.array([[focal_px, 0, center_x], [0, focal_px, center_y], [0, 0, 1]])
        offset_px: Floats = centers_px.mean(0) - (center_x, center_y)
        tvec_mm = np.append(offset_px, focal_px) / px_per_mm * np.exp(log_distance)
        # Scaled so that k1 and k2 distort by the same number of pixels at any focal length.
        distortion = np.array([k1 * np.exp(2 * log_focal), k2 * np.exp(4 * log_focal), 0, 0, 0])
        return Calibration(size, matrix, distortion, np.array([tilt_x, tilt_y, 0]), tvec_mm)

    def compute_residuals(parameters: Floats) -> list[Floats]:
        """Returns the link, sway, row, roundness and prior residuals, in standard deviations."""
        log_focal, _, _, _, k1, k2 = parameters
        # Points on the plane are complex numbers x + yj.
        rims_mm = np.nan_to_num(build_calibration(parameters).to_plane(rims_px)) @ (1, 1j)
        centers_mm = rims_mm.mean(1)
        radii_mm = np.abs(rims_mm - centers_mm[:, None])
        offsets_mm = centers_mm - centers_mm.mean()
        link_errors = np.abs(centers_mm[starts + 1] - centers_mm[starts]) / length_mm - 1
        sway = np.bincount(link_frames, link_errors) / np.bincount(link_frames)
        row_errors = (offsets_mm * np.exp(-0.5j * np.angle((offsets_mm**2).sum()))).imag / pitch_mm
        radius_errors = (radii_mm / (radii_mm.mean() + 1e-9) - 1).ravel()
        return [
            (link_errors - sway[link_frames]) / _LINK_SIGMA,
            sway / _SWAY_SIGMA,
            row_errors / _ROW_SIGMA,
            radius_errors / (_RIM_SIGMA * _RIM_POINT_COUNT**0.5),
            np.array([log_focal, k1, k2]) / _LENS_PRIOR_SIGMAS,
        ]

    solutions = [
        solve_least_squares(
            lambda parameters: np.concatenate(compute_residuals(parameters)),
            initial,
            _LOWER_BOUNDS,
            _UPPER_BOUNDS,
        )
        for initial in _INITIAL_PARAMETERS
    ]
    best = min(solutions, key=lambda solution: solution.cost).parameters
    link_residuals, sway_residuals, *_ = compute_residuals(best)
    degrees_of_freedom = max(len(link_residuals) - len(sway_residuals), 1)
    rms_pct = float(100 * _LINK_SIGMA * np.sqrt((link_residuals**2).sum() / degrees_of_freedom))
    if rms_pct > _MAX_RMS_PCT:
        raise ConflictError(
            f"the links fit a camera only to {rms_pct:.2f} % of a pitch: check the chain's kind, or use a board"
        )
    length_u_pct = 0 if offset_elongation_pct is None else _OFFSET_CHAIN_U_PCT
    scale_u_pct = np.hypot(SIGMA_TO_U_PCT * _SWAY_SIGMA * sway_residuals.std(), length_u_pct)
    report = ChainReport(frames=len(runs), links=len(starts), rms_pct=rms_pct, coverage=coverage)
    hull = np.reshape(cv2.convexHull(centers_px.astype(np.float32)), (-1, 2)).astype(float)
    return replace(build_calibration(best), scale_u_pct=float(scale_u_pct), covered=hull), report


def _compute_coverage(points_px: Floats, size: tuple[int, int]) -> float:
    """Returns the fraction that `points_px` (n, 2) span of their best-fit line inside the image."""
    center = points_px.mean(0)
    direction = np.linalg.svd(points_px - center, full_matrices=False)[2][0]
    far_points = [(center + sign * sum(size) * direction).astype(int).tolist() for sign in (-1, 1)]
    _, start, end = cv2.clipLine((0, 0, *size), *far_points)
    return float(np.ptp(points_px @ direction) / np.linalg.norm(np.subtract(start, end)))
