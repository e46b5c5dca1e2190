"""Measures one photo of a chain with no calibration: its wear, a verdict and advice."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from camera.frame import Frame, Image
from models.detection.detector import PinDetector
from models.detection.pins import Pins
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid
from service.config.handheld import HandheldConfig
from service.geometry.photo import PhotoFit, ScaleEstimate, fit_photo
from service.geometry.photo_run import find_photo_run
from service.geometry.plates import Plates
from service.geometry.problems import Problem, ProblemKind, UnmeasurableError
from service.geometry.run import RUN_HALF_WIDTH_PITCHES, Run
from service.geometry.scale import apply_shortfall, describe_scale_fault
from service.geometry.spacing import Spacings
from service.geometry.stretches import (
    compute_even_stretch_weights,
    compute_joints,
    compute_spread_pct,
)
from service.geometry.true_wear import (
    HEAD_SIGMA_PCT,
    Estimate,
    ScaleConflictError,
    TrueWear,
    add_direct_estimate,
    estimate_from_caliper,
    estimate_true_wear,
)
from service.geometry.types import COVERAGE_FACTOR, Floats, PlanePins
from service.measurement.backdrop import has_white_background
from service.measurement.card_run import CardRun
from service.measurement.frame import (
    build_invalid_result,
    build_valid_result,
    find_exposure_problem,
    to_image_plane,
)
from service.measurement.plates import read_plates
from service.measurement.results import PhotoMeasurement
from service.measurement.scale_advice import describe_scale_conflict, list_scale_advice
from service.rules.verdict import assess_photo

_MAX_U_PCT = 2.0  # a wider interval contains both a new chain and a worn-out one
_LINK_WEAR_VARIATION = 0.2  # the relative standard deviation of the wear from joint to joint
# A photo that misses one of these gets advice about it.
_ADVISED_PIN_COUNT = 8
_ADVISED_PIN_DIAMETER_PX = 40
_ADVISED_AXIS_RATIO = 0.85
_ADVISED_SIGMA_RADII = 0.02
_ADVICE = "photograph a taut, straight run square from the side, with eight or more pins in view"
_DISTANCE_ADVICE = "come closer, or use the phone's full resolution"


@dataclass(frozen=True)
class RunDetection:
    """A run in an uncalibrated image, before its scale is estimated."""

    pins: Pins
    plane: PlanePins  # the same pins, in pixels
    run: Run
    plates: Plates

    @classmethod
    def from_image(cls, image: Image | Pyramid, pins: Pins) -> "RunDetection":
        plane = to_image_plane(pins)
        run = find_photo_run(plane)
        return cls(pins, plane, run, read_plates(image, pins.ellipses[run.pins], run.pitch_offsets))

    @property
    def other_pins(self) -> Pins:
        """The pins beside the run, which may form another run."""
        centers = self.pins.ellipses[:, :2] @ (1, 1j)
        first, last = centers[self.run.pins[[0, -1]]]
        offsets_pitches = ((centers - first) / (last - first)).imag * self.run.pitch_offsets[-1]
        return self.pins[np.flatnonzero(np.abs(offsets_pitches) > RUN_HALF_WIDTH_PITCHES)]

    def fit_wear(self, pitch_mm: float, frame: Frame) -> PhotoFit:
        ellipses = self.pins.ellipses[self.run.pins]
        chord = ellipses[-1, :2] - ellipses[0, :2]
        chord_radii = np.linalg.norm(np.linalg.inv(ellipse.to_axes(ellipses)) @ chord, axis=1)
        widths_px = 2 * np.linalg.norm(chord) / chord_radii
        size = frame.image.shape[1], frame.image.shape[0]
        scale = ScaleEstimate.create_prior(frame.focal_35mm)
        parity = self.plates.outer_parity
        return fit_photo(
            self.run, self.plane, pitch_mm, size, parity, scale, widths_px, HEAD_SIGMA_PCT / 100
        )


class _Stretch(NamedTuple):
    """A measured run. The lengths are relative ones, which `wear.shortfall` converts."""

    pins: Pins
    spacings: Spacings
    own_mm: Floats  # see `PhotoFit`
    own_u_mm: Floats
    wear: TrueWear
    relative: Estimate | None  # None if the lengths are those by a scale card


def explain_failure(frame: Frame, pins: Pins, error: UnmeasurableError) -> Problem:
    """Returns the image's exposure problem if it has one, and else the problem of `error`."""
    problem = find_exposure_problem(frame.image, len(pins))
    if problem and problem.kind is ProblemKind.GLARE and has_white_background(frame.image):
        return error.problem
    return problem or error.problem


def measure_photo(frame: Frame, detector: PinDetector, config: HandheldConfig) -> PhotoMeasurement:
    """Measures the run in `frame`, by the scale card if `config` has one."""
    pins = detector(frame.image)
    measure_stretch = _measure_by_card if config.scale.card_mm else _measure_by_outer_links
    try:
        stretch = measure_stretch(frame, pins, config)
    except UnmeasurableError as error:
        advice = [_ADVICE, _DISTANCE_ADVICE] if _has_small_pins(pins) else [_ADVICE]
        return _reject_photo(frame, pins, str(explain_failure(frame, pins, error)), advice)
    except ScaleConflictError as error:
        return _reject_photo(frame, pins, describe_scale_conflict(error, config.scale), [])
    run_pins, spacings, own_mm, own_u_mm, wear, relative = stretch
    spread_pct = compute_spread_pct(spacings.mm, spacings.pitches, config.chain.pitch_mm)
    if (spacings.u_pct or 0) - spread_pct > _MAX_U_PCT:
        reason = "the pins are too few or too unclear to tell a new chain from a worn one"
        return _reject_photo(frame, pins, reason, _list_advice(run_pins))
    relative_joint_pct, joint_u_pct = compute_joints(
        spacings, own_mm, own_u_mm, config.chain.pitch_mm
    )
    joint_pct: Floats = (100 + relative_joint_pct) * wear.shortfall.factor - 100
    pitch_count = int(spacings.pitches.sum())
    verdict, reasons = assess_photo(wear, pitch_count, joint_pct, joint_u_pct, config.limits)
    advice = list_scale_advice(config.scale, wear.interval.u_pct)
    if verdict == "cannot tell":
        advice += _list_advice(run_pins)
    spacings = replace(
        apply_shortfall(spacings, wear.shortfall),
        elongation_pct=wear.interval.pct,
        u_pct=wear.interval.u_pct,
    )
    return PhotoMeasurement(
        **vars(build_valid_result(frame, run_pins, spacings)),
        relative_pct=relative and relative.pct,
        relative_u_pct=relative and relative.u_pct,
        verdict=verdict,
        reasons=reasons,
        advice=advice,
    )


def estimate_stretch_wear(relative: Estimate, config: HandheldConfig) -> TrueWear:
    """Converts a few links' elongation over their outer links. Raises `ScaleConflictError`."""
    chain, inputs = config.chain, config.scale
    wear = estimate_true_wear(chain, relative, inputs)
    if not inputs.caliper_mm:
        return wear
    joint_count = inputs.count_caliper_pitches(chain.pitch_mm) / 2
    unevenness_pct = _LINK_WEAR_VARIATION * wear.interval.pct / math.sqrt(joint_count)
    caliper = estimate_from_caliper(inputs, chain.pitch_mm, unevenness_pct)
    return add_direct_estimate(wear, relative, caliper, is_taut=True)


def _measure_by_outer_links(frame: Frame, pins: Pins, config: HandheldConfig) -> _Stretch:
    """Of two runs, it measures the longer one: the other may be slack."""
    chain = config.chain
    if chain.kind == "offset":
        raise UnmeasurableError(ProblemKind.OFFSET_CHAIN)
    runs: list[tuple[Pins, PhotoFit]] = []
    try:
        while len(runs) < 2:
            detection = RunDetection.from_image(frame.image, pins)
            fit = detection.fit_wear(chain.pitch_mm, frame)
            if detection.plates.can_hide_wear(fit.spacings.min_elongation_pct):
                raise UnmeasurableError(ProblemKind.OFFSET_CHAIN)
            runs.append((pins[detection.run.pins], fit))
            pins = detection.other_pins
    except UnmeasurableError:
        if not runs:
            raise

    def rank_run(run: tuple[Pins, PhotoFit]) -> tuple[bool, float]:
        return (run[1].spacings.u_pct or 0) <= _MAX_U_PCT, run[1].spacings.min_elongation_pct

    run_pins, fit = max(runs, key=rank_run)
    relative = Estimate(fit.spacings.elongation_pct or 0, fit.spacings.u_pct or 0)
    wear = estimate_stretch_wear(relative, config)
    return _Stretch(run_pins, fit.spacings, fit.own_mm, fit.own_u_mm, wear, relative)


def _measure_by_card(frame: Frame, pins: Pins, config: HandheldConfig) -> _Stretch:
    """The card alone gives the lengths, so the kind of chain does not matter."""
    pitch_mm = config.chain.pitch_mm
    seen = CardRun.from_frame(frame, pins, config)
    axis_sigmas_mm = np.hypot(seen.pins.sigmas, HEAD_SIGMA_PCT / 100 * pitch_mm)
    seen = replace(seen, pins=replace(seen.pins, sigmas=axis_sigmas_mm))
    spacings = seen.measure_spacings("offset")
    weights = compute_even_stretch_weights(seen.run.pitch_offsets).mean(0) / pitch_mm
    pin_weights: Floats = np.diff(np.pad(weights, 1)) * seen.pins.sigmas[seen.run.pins]
    noise_u_pct = 100 * COVERAGE_FACTOR * float(np.linalg.norm(pin_weights))
    noise_u_pct += compute_spread_pct(spacings.mm, spacings.pitches, pitch_mm)
    estimate = Estimate(100 * float(weights @ spacings.mm) - 100, noise_u_pct)
    wear = TrueWear.from_true_estimate(estimate, 100 * COVERAGE_FACTOR * seen.card.scale_sigma)
    if config.chain.kind == "roller" and seen.read_plates(frame).outer_parity is not None:
        _check_outer_links(seen, wear.shortfall.u_pct)
    spacings = replace(spacings, elongation_pct=estimate.pct, u_pct=estimate.u_pct)
    return _Stretch(
        seen.detections[seen.run.pins], spacings, spacings.mm, spacings.u_mm, wear, None
    )


def _check_outer_links(seen: CardRun, scale_u_pct: float) -> None:
    """Raises `UnmeasurableError` if no chain has such outer links, as after a wrong check length."""
    spacings = seen.measure_spacings("roller")
    if describe_scale_fault(
        spacings.correction_pct or 0, math.hypot(spacings.u_pct or 0, scale_u_pct)
    ):
        raise UnmeasurableError(ProblemKind.WRONG_CARD_SCALE, seen.pitch_mm)


def _reject_photo(frame: Frame, pins: Pins, reason: str, advice: list[str]) -> PhotoMeasurement:
    result = build_invalid_result(frame, pins, reason)
    return PhotoMeasurement(**vars(result), verdict="cannot tell", reasons=[reason], advice=advice)


def _has_small_pins(pins: Pins) -> bool:
    return len(pins) > 0 and 2 * float(np.median(pins.ellipses[:, 2])) < _ADVISED_PIN_DIAMETER_PX


def _list_advice(pins: Pins) -> list[str]:
    a, b = np.median(pins.ellipses[:, 2:4], 0)
    has_few_pins = len(pins) < _ADVISED_PIN_COUNT
    is_noisy = np.median(pins.sigma_px) > _ADVISED_SIGMA_RADII * a
    advice = {
        f"show {_ADVISED_PIN_COUNT} or more pins of the straight run": has_few_pins,
        _DISTANCE_ADVICE: _has_small_pins(pins),
        "hold the camera square to the pins' ends": b < _ADVISED_AXIS_RATIO * a,
        "wipe the pins' ends, add light and hold still": is_noisy,
        "or film the chain and survey that, which averages many images": True,
    }
    return [text for text, applies in advice.items() if applies]
