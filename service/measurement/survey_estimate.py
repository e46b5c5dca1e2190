"""The survey of a recording: its links' true lengths, the chain's wear and the verdict."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from service.config.chain import Chain
from service.config.scale_inputs import ScaleInputs
from service.errors import ConflictError
from service.geometry.heads import estimate_head_scatter_pct
from service.geometry.scale import (
    Shortfall,
    create_calibration_evidence,
    describe_scale_fault,
    estimate_shortfall,
)
from service.geometry.sway import SwayAverage
from service.geometry.true_wear import (
    Estimate,
    ScaleConflictError,
    TrueWear,
    add_direct_estimate,
    compute_head_sigma_pct,
    convert_estimate,
    estimate_from_caliper,
    estimate_true_wear,
)
from service.geometry.types import COVERAGE_FACTOR, Floats
from service.inspection.config import InspectionConfig
from service.measurement.frame import MeasuredFrame
from service.measurement.recording import LinkView, TrackedRecording, track_recording
from service.measurement.scale_advice import describe_scale_conflict, list_scale_advice
from service.measurement.survey_result import ChainSurvey, Link, build_link_rows, summarize_chain
from service.rules.chain_scale import describe_large_shortfall
from service.rules.conditions import create_fault
from service.rules.verdict import assess_sample, assess_survey
from service.tracking.chain_map import LinkValues
from service.tracking.survey import (
    Survey,
    WearEstimate,
    average_windows,
    compute_elongation,
    compute_survey,
)

_MAX_UNEXPLAINED_PCT = 0.1  # by which outer links may measure long, from heat and the calibration
_VIEW_LINKS = 5  # that share one frame's sway

# Given the chain's move per frame in mm, returns the relative sigmas from a scale card and from a
# rolling shutter.
CardSigma = Callable[[float], tuple[float, float]]
# Returns the recording with other link numbers, such as those of an earlier survey.
Renumbering = Callable[[TrackedRecording], TrackedRecording]


def survey_recording(
    frames: Iterable[MeasuredFrame],
    config: InspectionConfig,
    inputs: ScaleInputs | None = None,
    compute_card_sigma: CardSigma | None = None,
    renumber: Renumbering | None = None,
    stop_frames: Callable[[], None] | None = None,
) -> tuple[ChainSurvey, LinkView | None]:
    """Returns the survey and the best view of the worst link, or raises `ConflictError`.

    `inputs` are None for a calibrated camera. `compute_card_sigma` is called after the last frame.
    See `track_recording` for `stop_frames`.
    """
    tracked = track_recording(frames, config, stop_frames)
    if renumber:
        tracked = renumber(tracked)
    chain = config.chain
    # An offset chain's u is largely sway under a calibration, but noise under a card, which lies on
    # the chain. So it averages out over the links, as a roller chain's does.
    averaged_chain = replace(chain, kind="roller") if compute_card_sigma else chain
    total = compute_elongation(tracked.values, averaged_chain, tracked.is_closed)
    relative = total and Estimate(total.elongation_pct, total.u_pct)
    notes = list(tracked.notes)
    scatter_pct = _estimate_scatter_pct(tracked.values, chain, inputs)
    head_sigma_pct = scatter_pct / math.sqrt(
        max(np.count_nonzero(tracked.values["samples"]) / 2, 1)
    )
    wear = None
    if relative and inputs is None:
        wear = _estimate_calibrated_wear(tracked, relative, head_sigma_pct, config, notes)
    elif relative and inputs:
        try:
            wear = _estimate_handheld_wear(
                tracked, relative, head_sigma_pct, chain, inputs, compute_card_sigma
            )
        except ScaleConflictError as error:
            raise ConflictError(describe_scale_conflict(error, inputs)) from error

    shortfall = wear.shortfall if wear else Shortfall()
    values = tracked.values.copy()
    values["mm"] *= shortfall.factor
    survey = compute_survey(
        values, averaged_chain, config.limits.section_pitches, tracked.is_closed
    )
    survey = _add_head_uncertainty(survey, COVERAGE_FACTOR * scatter_pct)
    conditions = list(tracked.conditions)
    if inputs is None and (doubt := describe_large_shortfall(chain, shortfall.pct)):
        conditions.append(create_fault("wrong_scale", f"{doubt}, then give chain.outer_link_mm"))
    if wear and not tracked.has_clear_pins:
        verdict, reasons = assess_sample(wear, config.limits)
    else:
        verdict, reasons = assess_survey(survey, wear, conditions, config.limits, tracked.is_closed)
    added_u_pct = math.hypot(shortfall.u_pct, COVERAGE_FACTOR * scatter_pct)
    added_u_mm: Floats = values["mm"] * (added_u_pct / 100)
    values["u_mm"] = np.hypot(values["u_mm"], added_u_mm)
    survey = _add_scale_uncertainty(survey, wear, tracked.is_closed)
    if relative and chain.kind == "roller":
        relative = Estimate(
            relative.pct, math.hypot(relative.u_pct, COVERAGE_FACTOR * head_sigma_pct)
        )
    else:
        relative = None
    summary = summarize_chain(survey)
    summary.coverage *= tracked.is_closed
    result = ChainSurvey(
        **vars(summary),
        loop_links=len(values) if tracked.is_closed else None,
        uncounted_share=tracked.uncounted_share,
        relative_pct=relative and relative.pct,
        relative_u_pct=relative and relative.u_pct,
        verdict=verdict,
        reasons=reasons,
        advice=list_scale_advice(inputs, wear.interval.u_pct) if inputs and wear else [],
        links=[Link(**row) for row in build_link_rows(values, survey)],
        notes=notes,
    )
    return result, None if survey.worst_link is None else tracked.views.get(survey.worst_link)


def _estimate_scatter_pct(values: LinkValues, chain: Chain, inputs: ScaleInputs | None) -> float:
    """Returns the sigma that the heads' offsets add to a roller link's length.

    Without a calibration or a card each outer link is taken to be nominal, which hides it.
    """
    if chain.kind == "offset":
        return 0.0
    is_hidden = inputs is not None and inputs.card_mm is None
    return (
        compute_head_sigma_pct(1) if is_hidden else estimate_head_scatter_pct(values["mm"], chain)
    )


def _estimate_calibrated_wear(
    tracked: TrackedRecording,
    relative: Estimate,
    head_sigma_pct: float,
    config: InspectionConfig,
    notes: list[str],
) -> TrueWear:
    """Appends to `notes` if the outer links measure long."""
    sway = SwayAverage(config.sway_pct / COVERAGE_FACTOR)
    readings = itertools.chain.from_iterable(tracked.passes.values())
    for reading in sorted(readings, key=lambda reading: reading.frame_number):
        if reading.correction_pct is not None:
            sway.add_value(reading.correction_pct, 1)
    if not sway.travel_pitches:  # the lengths are the calibration's, and their u includes the sway
        return TrueWear.from_true_estimate(relative)
    correction = sway.compute_mean()
    if fault := describe_scale_fault(correction.mean):
        raise ConflictError(fault)
    if config.calibration_sigma_pct is None:
        return estimate_true_wear(config.chain, relative, ScaleInputs(), head_sigma_pct)
    sigma_pct = math.hypot(correction.sigma, config.calibration_sigma_pct)
    evidence = create_calibration_evidence(correction.mean, sigma_pct)
    shortfall = estimate_shortfall(config.chain, [evidence], head_sigma_pct)
    if (excess_pct := shortfall.min_pct - evidence.shortfall_pct) > _MAX_UNEXPLAINED_PCT:
        u_pct = max(shortfall.u_pct, shortfall.pct - evidence.shortfall_pct)
        shortfall = replace(shortfall, u_pct=u_pct, min_pct=evidence.shortfall_pct)
        notes.append(
            f"the outer links measure {excess_pct:.2f} % longer than expected. "
            "That was taken for sway, but could be more wear"
        )
    return convert_estimate(relative, shortfall)


def _estimate_handheld_wear(
    tracked: TrackedRecording,
    relative: Estimate,
    head_sigma_pct: float,
    chain: Chain,
    inputs: ScaleInputs,
    compute_card_sigma: CardSigma | None,
) -> TrueWear:
    card_sigma_pct = shutter_sigma_pct = 0.0
    if compute_card_sigma:
        sigmas = compute_card_sigma(tracked.mean_move_pitches * chain.pitch_mm)
        card_sigma_pct, shutter_sigma_pct = (100 * sigma for sigma in sigmas)
    if chain.kind == "offset":  # its lengths are the card's
        assert card_sigma_pct
        scale_u_pct = COVERAGE_FACTOR * math.hypot(card_sigma_pct, shutter_sigma_pct)
        return TrueWear.from_true_estimate(relative, scale_u_pct)
    wear = estimate_true_wear(chain, relative, inputs, head_sigma_pct)
    if card_sigma_pct:
        direct = _estimate_from_card(tracked, relative, card_sigma_pct)
        shutter_u_pct = COVERAGE_FACTOR * shutter_sigma_pct
        return add_direct_estimate(
            wear, relative, direct, is_taut=False, allowance_pct=shutter_u_pct
        )
    if inputs.caliper_mm is None:
        return wear
    pitch_count = inputs.count_caliper_pitches(chain.pitch_mm)
    unevenness_pct = _compute_unevenness_pct(tracked, chain.pitch_mm, pitch_count)
    caliper = estimate_from_caliper(inputs, chain.pitch_mm, unevenness_pct)
    return add_direct_estimate(wear, relative, caliper, is_taut=True)


def _estimate_from_card(
    tracked: TrackedRecording, relative: Estimate, card_sigma_pct: float
) -> Estimate:
    """Returns a roller chain's elongation by the card, which need not have seen every link."""
    link_corrections = [
        [reading.correction_pct for reading in readings if reading.correction_pct is not None]
        for readings in tracked.passes.values()
    ]
    corrections_pct = np.array([np.mean(values) for values in link_corrections if values])
    if len(corrections_pct) < 2:
        raise ConflictError("the scale card is not seen on the links that could be followed")
    # The heads' offsets cancel for the links that the card has seen.
    seen_sigma_pct = compute_head_sigma_pct(len(corrections_pct) / 2)
    all_sigma_pct = compute_head_sigma_pct(len(link_corrections) / 2)
    sway_variance = corrections_pct.var() * _VIEW_LINKS / len(corrections_pct)
    variance = card_sigma_pct**2 + sway_variance + seen_sigma_pct**2 - all_sigma_pct**2
    pct = (100 + relative.pct) / (1 + corrections_pct.mean() / 100) - 100
    return Estimate(float(pct), math.hypot(COVERAGE_FACTOR * math.sqrt(variance), relative.u_pct))


def _compute_unevenness_pct(tracked: TrackedRecording, pitch_mm: float, count: int) -> float:
    """Returns the sigma of the elongation over `count` links, from stretch to stretch."""
    link_pct: Floats = 100 * tracked.values["mm"].astype(float) / pitch_mm
    # A part of a loop shows the variation only between stretches that are shorter than itself.
    max_pair_count = max(len(link_pct) // (2 if tracked.is_closed else 4), 1)
    stretches_pct = average_windows(link_pct, min(count, 2 * max_pair_count), tracked.is_closed)
    stretches_pct = stretches_pct[np.isfinite(stretches_pct)]
    return float(stretches_pct.std()) if len(stretches_pct) else 0.0


def _add_head_uncertainty(survey: Survey, link_u_pct: float) -> Survey:
    """Adds the heads' offsets, which are `link_u_pct` for one link.

    A pair's middle head cancels. A section is measured against the mean of its outer links.
    """
    if section := survey.worst_section:
        u_pct = math.hypot(section.u_pct, link_u_pct / math.sqrt(section.pitches / 2))
        section = replace(section, u_pct=u_pct)
    return replace(
        survey,
        pair_u_pct=np.hypot(survey.pair_u_pct, link_u_pct / 2),
        joint_u_pct=np.hypot(survey.joint_u_pct, link_u_pct / 2),
        worst_section=section,
    )


def _add_scale_uncertainty(survey: Survey, wear: TrueWear | None, is_closed: bool) -> Survey:
    """Returns `survey` as it is reported, with all that is uncertain in each u."""
    if wear is None or survey.total is None:
        return survey
    scale_u_pct = wear.shortfall.u_pct
    section = survey.worst_section
    seen_share = survey.coverage if is_closed else 1.0  # else it is the wear of the links seen
    sampling_u_pct = WearEstimate(0.0, 0.0, seen_share=seen_share).sampling_u_pct
    u_pct = math.hypot(wear.interval.u_pct, sampling_u_pct)
    return replace(
        survey,
        pair_u_pct=np.hypot(survey.pair_u_pct, scale_u_pct),
        total=replace(survey.total, elongation_pct=wear.interval.pct, u_pct=u_pct),
        worst_section=section and replace(section, u_pct=math.hypot(section.u_pct, scale_u_pct)),
    )
