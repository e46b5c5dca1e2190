"""Estimates the wear from a hand-held video whose pins are too small for links to be followed.

Some frames are measured as photos, whose search finds such pins. That gives the wear of the links
in those frames, and nothing about any single link.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median

from camera.frame import Frame
from models.detection.detector import PinDetector
from models.geometry.patches import RADII_PX
from service.config.handheld import HandheldConfig
from service.errors import ConflictError
from service.geometry.true_wear import Estimate, ScaleConflictError
from service.measurement.photo import estimate_stretch_wear, measure_photo
from service.measurement.results import PhotoMeasurement
from service.measurement.scale_advice import describe_scale_conflict, list_scale_advice
from service.measurement.survey_result import ChainSurvey
from service.rules.verdict import assess_sample

_FRAME_COUNT = 16
_PROBE_COUNT = 2  # of those frames, which decide whether the pins are small
_MIN_SMALL_PINS = 8  # in the probed frames
_MIN_VALID_FRAMES = 4  # more do not narrow `u`, since they share their links, light and lens


def survey_distant_video(
    frame_loaders: Sequence[Callable[[], Frame]], detector: PinDetector, config: HandheldConfig
) -> ChainSurvey | None:
    """Returns None unless the pins are small. Raises `ConflictError` if they are too small."""
    if config.scale.card_mm:  # a card's pattern needs more pixels than the pins do
        return None
    count = min(_FRAME_COUNT, len(frame_loaders))
    loaders = [frame_loaders[index * len(frame_loaders) // count] for index in range(count)]
    loaders = loaders[count // 2 :] + loaders[: count // 2]  # a video's start may show no chain
    photos = [measure_photo(load(), detector, config) for load in loaders[:_PROBE_COUNT]]
    if not _are_pins_too_small_to_track(photos):
        return None
    photos += [measure_photo(load(), detector, config) for load in loaders[_PROBE_COUNT:]]
    estimates = [
        Estimate(photo.relative_pct, photo.relative_u_pct)
        for photo in photos
        if photo.relative_pct is not None and photo.relative_u_pct is not None
    ]
    if len(estimates) < _MIN_VALID_FRAMES:
        raise ConflictError("the pins are too small to measure: come closer")
    relative = _combine_estimates(estimates)
    try:
        wear = estimate_stretch_wear(relative, config)
    except ScaleConflictError as error:
        raise ConflictError(describe_scale_conflict(error, config.scale)) from error
    verdict, reasons = assess_sample(wear, config.limits)
    return ChainSurvey(
        elongation_pct=wear.interval.pct,
        u_pct=wear.interval.u_pct,
        relative_pct=relative.pct,
        relative_u_pct=relative.u_pct,
        coverage=0,
        worst_link=None,
        worst_section=None,
        loop_links=None,
        uncounted_share=1,
        verdict=verdict,
        reasons=reasons,
        advice=list_scale_advice(config.scale, wear.interval.u_pct),
        links=[],
        notes=[f"the wear is that of {len(estimates)} frames, each measured as a photo"],
    )


def _are_pins_too_small_to_track(photos: Sequence[PhotoMeasurement]) -> bool:
    radii_px = [pin.a for photo in photos for pin in photo.pins]
    return len(radii_px) >= _MIN_SMALL_PINS and median(radii_px) < RADII_PX[0]


def _combine_estimates(estimates: Sequence[Estimate]) -> Estimate:
    pct = median(estimate.pct for estimate in estimates)
    u_pct = median(estimate.u_pct for estimate in estimates)
    return Estimate(pct, u_pct / math.sqrt(_MIN_VALID_FRAMES))
