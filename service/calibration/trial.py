"""Validates a new calibration on a line's live frames, against the one that is in use."""

from collections.abc import Sequence
from statistics import fmean, mode
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from camera.calibration import Calibration
from camera.frame import Frame
from models.detection.detector import PinDetector
from models.detection.pins import Pins
from models.detection.rows import Rows
from models.geometry import ellipse
from service.config.line import LineConfig
from service.geometry.scale import (
    create_calibration_evidence,
    describe_scale_fault,
    estimate_shortfall,
)
from service.inspection.config import InspectionConfig
from service.measurement.frame import measure_pins
from service.rules.chain_scale import describe_short_chain

Verdict = Literal["good", "differs", "untried", "wrong"]
_MIN_MEASURED_FRACTION = 0.5  # of the frames, for a calibration to count as working
_MAX_OVAL_PCT = 6.0  # if no working calibration is in use
_MAX_OVAL_INCREASE_PCT = 2.5
_MAX_SCATTER_INCREASE_PCT = 0.3
_MAX_CHANGE_PCT = 0.1  # by which the wear may change
_SCALE_HINT = "check the square's size and the chain's pitch"
_TILT_HINT = "was the board tilted in the photo that gives the pins' plane?"


class TrialStatistics(BaseModel):
    """The results of one calibration on the frames."""

    measured: float = Field(description="The fraction of the frames in which it finds the chain.")
    problem: str | None = Field(description="The most common reason why a frame is not valid.")
    wrong_scale: bool = Field(exclude=True, default=False)
    link_pct: float = Field(exclude=True, default=0.0)  # the links' mean length, as calibrated
    elongation_pct: float | None = None
    correction_pct: float | None = Field(default=None, description="From the outer links.")
    scatter_pct: float | None = Field(default=None, description="Between links of one type.")
    oval_pct: float = Field(description="How far the pins are from round.")


class Trial(BaseModel):
    verdict: Verdict
    reason: str
    frames: int = Field(default=0, description="Live frames that show a row of pins.")
    old: TrialStatistics | None = None
    new: TrialStatistics | None = None


def try_calibration(
    frames: Sequence[Frame], detector: PinDetector, old: LineConfig, new: LineConfig
) -> Trial:
    if not frames:
        return Trial(verdict="untried", reason="the camera sends no frames to try it on")
    size = frames[0].image.shape[::-1]
    if new.calibration.image_size != size:
        reason = "it is for images of {} x {}, but the camera's are {} x {}"
        return Trial(verdict="wrong", reason=reason.format(*new.calibration.image_size, *size))
    detections = [(frame, detector(frame.image)) for frame in frames]
    detections = [
        (frame, pins) for frame, pins in detections if (Rows(pins.ellipses).sizes > 1).any()
    ]
    if not detections:
        reason = "no chain is in view to try it on: take the board away"
        return Trial(verdict="untried", reason=reason)
    is_comparable = old.calibrated is not None and old.calibrated.image_size == size
    before = _compute_statistics(detections, old) if is_comparable else None
    after = _compute_statistics(detections, new)
    verdict, reason = _compare_statistics(before, after, 100 * new.scale_u)
    return Trial(verdict=verdict, reason=reason, frames=len(detections), old=before, new=after)


def _compare_statistics(
    old: TrialStatistics | None, new: TrialStatistics, sway_pct: float
) -> tuple[Verdict, str]:
    """Returns the verdict on `new` and its reason. `sway_pct` is the scale's normal variation."""
    old = old if old and old.measured >= _MIN_MEASURED_FRACTION else None
    is_failing = new.measured < _MIN_MEASURED_FRACTION
    if new.oval_pct > (old.oval_pct + _MAX_OVAL_INCREASE_PCT if old else _MAX_OVAL_PCT):
        return "wrong", f"it makes the pins {new.oval_pct:.0f} % oval: {_TILT_HINT}"
    if is_failing and new.wrong_scale:
        return "wrong", f"its scale is wrong ({new.problem}): {_SCALE_HINT}"
    if fault := _describe_line_fault(new, sway_pct):
        return "wrong", f"its scale is wrong ({fault}): {_SCALE_HINT}"
    if is_failing:
        return "wrong" if old else "untried", f"it cannot measure the chain: {new.problem}"
    if old and (new.scatter_pct or 0) > (old.scatter_pct or 0) + _MAX_SCATTER_INCREASE_PCT:
        return "wrong", f"links change their length as they cross the image: {_TILT_HINT}"
    # Both calibrations measured the same frames, so sway cancels in a comparison.
    change_pct = _compute_change_pct(old, new) if old else 0.0
    if abs(change_pct) > _MAX_CHANGE_PCT:
        advice = "a caliper tells which is right"
        return "differs", f"it changes the wear by {change_pct:+.2f} points: {advice}"
    if fault := _describe_line_fault(new, 0.0):
        return "differs", f"the line may report a wrong scale: {fault}"
    return "good", "it agrees with the one in use" if old else "it measures the chain"


def _compute_change_pct(old: TrialStatistics, new: TrialStatistics) -> float:
    """Frames with two pins have no elongation, so there the links' mean length stands for it."""
    if old.elongation_pct is None or new.elongation_pct is None:
        return new.link_pct - old.link_pct
    return new.elongation_pct - old.elongation_pct


def _describe_line_fault(statistics: TrialStatistics, u_pct: float) -> str | None:
    """Returns the fault that a line would report, even if the frames had swayed by `u_pct`."""
    return describe_scale_fault(statistics.correction_pct or 0, u_pct) or describe_short_chain(
        statistics.elongation_pct or 0, u_pct
    )


def _compute_statistics(detections: list[tuple[Frame, Pins]], line: LineConfig) -> TrialStatistics:
    measured = [measure_pins(frame, pins, line) for frame, pins in detections]
    valid = [result for result, _ in measured if result.valid]
    problems = [summary.problem for _, summary in measured if summary.problem]
    kind = mode(problem.kind for problem in problems) if problems else None
    problem = next((problem for problem in reversed(problems) if problem.kind is kind), None)
    two_run_count = sum(summary.has_two_runs for _, summary in measured)
    differences_pct = [
        abs(100 * (second.mm - first.mm) / line.chain.pitch_mm)
        for result in valid
        for first, between, second in zip(*(result.spacings[i:] for i in range(3)), strict=False)
        if first.pitches == between.pitches == second.pitches == 1
    ]
    spacings = [
        seen.spacings for _, summary in measured if (seen := summary.observation) and seen.spacings
    ]
    correction_pct = _compute_median([frame.correction_pct for frame in spacings])
    runs = [summary.observation.run for _, summary in measured if summary.observation]
    lengths_mm = [float(np.ptp(run.along_mm) / run.pitch_offsets[-1]) for run in runs]
    relative_pct = _compute_median([frame.elongation_pct for frame in spacings])
    return TrialStatistics(
        measured=(len(valid) + two_run_count) / len(detections),
        problem=str(problem) if problem else None,
        wrong_scale=kind is not None and kind.cause == "wrong_scale",
        link_pct=100 * fmean(lengths_mm) / line.chain.pitch_mm if lengths_mm else 0.0,
        elongation_pct=relative_pct and _to_true_pct(relative_pct, correction_pct, line),
        correction_pct=correction_pct,
        scatter_pct=_compute_median(differences_pct),
        oval_pct=_compute_oval_pct([pins for _, pins in detections], line.calibration),
    )


def _to_true_pct(relative_pct: float, correction_pct: float | None, line: LineConfig) -> float:
    """Returns the wear that `line` would show with its calibration as the only evidence."""
    if correction_pct is None:
        return relative_pct
    sigma_pct = InspectionConfig.from_line(line).calibration_sigma_pct
    evidence = [] if sigma_pct is None else [create_calibration_evidence(correction_pct, sigma_pct)]
    return estimate_shortfall(line.chain, evidence).to_true_pct(relative_pct)


def _compute_oval_pct(frame_pins: list[Pins], calibration: Calibration) -> float:
    """Returns the ovality of the pins' median shape in the plane, in which their noise cancels."""
    ellipses = np.concatenate([pins.ellipses for pins in frame_pins])
    rims = np.nan_to_num(calibration.to_plane(ellipse.sample_rims(ellipses, 16))) @ (1, 1j)
    rims -= rims.mean(1, keepdims=True)
    shapes = (rims**2).mean(1) / ((np.abs(rims) ** 2).mean(1) + 1e-12)
    return float(100 * np.hypot(np.median(shapes.real), np.median(shapes.imag)))


def _compute_median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else None
