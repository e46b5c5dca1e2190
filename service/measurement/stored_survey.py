"""Surveys a registered chain's video, with the link numbers of its earlier surveys."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from camera.frame import Recording
from models.detection.detector import Detector
from models.detection.loading import DeviceDetector
from service.config.handheld import HandheldConfig
from service.errors import ConflictError
from service.geometry.plates import DESCRIPTOR_SIZE, reverse_descriptors
from service.geometry.types import Floats
from service.maintenance.link_matching import Alignment, match_links
from service.measurement.recording import TrackedRecording
from service.measurement.survey import survey_files
from service.measurement.survey_result import ChainSummary, ChainSurvey
from service.rules.conditions import Condition, create_link_condition
from service.rules.limits import Verdict
from service.tracking.matching import LinkFeatures, quantize_descriptors
from service.tracking.survey import WearEstimate

# The stored format of `surveys.links`. See `LinkSnapshot` for the two uncertainties.
LINK_DTYPE = np.dtype(
    [("mm", "<f4"), ("u_mm", "<f4"), ("repeat_u_mm", "<f4"), ("descriptor", "i1", DESCRIPTOR_SIZE)]
)
type SurveyLinks = NDArray[Any]  # (links,) of `LINK_DTYPE`
Match = Literal["first", "matched", "not a whole lap", "other link count", "not recognized"]
_VIEWPOINT_SHARE = 0.3  # of a link's constant error, which changes with the camera's position


class SurveySummary(ChainSummary):
    elongation_pct: float
    u_pct: float
    shared_u_pct: float = Field(
        description="The part of `u_pct` from the clearance, which all the chain's surveys share."
    )
    loop_links: int | None
    verdict: Verdict
    reasons: list[str]
    advice: list[str]
    notes: list[str]
    damage: list[Condition] = Field(description="The alarms on its links.")
    match: Match = Field(description="Whether its links have an earlier survey's numbers.")
    numbering: int = Field(description="The ID of the survey that gave the links their numbers.")


class SurveyOutcome(NamedTuple):
    summary: SurveySummary
    links: SurveyLinks
    jpeg: bytes | None  # of the worst link


class Reference(NamedTuple):
    """An earlier survey of a whole lap."""

    numbering: int
    links: SurveyLinks


class _Renumberer:
    """Gives a recording the link numbers of the first of `references` that it matches."""

    def __init__(self, survey_id: int, references: Sequence[Reference], pitch_mm: float) -> None:
        self._references = references
        self._pitch_mm = pitch_mm
        self.numbering = survey_id
        self.match: Match = "not a whole lap"
        self.links: SurveyLinks = np.zeros(0, LINK_DTYPE)
        self.conditions: list[Condition] = []

    def __call__(self, tracked: TrackedRecording) -> TrackedRecording:
        links = np.zeros(len(tracked.values), LINK_DTYPE)
        links["mm"] = tracked.values["mm"]
        links["repeat_u_mm"] = tracked.values["u_mm"]
        for number, passes in tracked.passes.items():
            descriptor: Floats = np.mean([reading.descriptor for reading in passes], 0)
            links["descriptor"][number] = quantize_descriptors(descriptor)
        if alignment := self._find_alignment(links, tracked.is_closed):
            if alignment.is_reversed:
                links["descriptor"] = reverse_descriptors(links["descriptor"])[::-1]
            links = links[alignment.numbers.argsort()]
            tracked = self._apply_alignment(tracked, alignment)
        self.links = links
        self.conditions = tracked.conditions
        return tracked

    def _find_alignment(self, links: SurveyLinks, is_closed: bool) -> Alignment | None:
        if not is_closed:
            return None
        self.match = "first"
        query = LinkFeatures.from_stored(links, links["descriptor"])
        for numbering, known in self._references:
            if alignment := match_links(
                query, LinkFeatures.from_stored(known, known["descriptor"])
            ):
                self.match = "matched"
                self.numbering = numbering
                return alignment
        if self._references:
            is_same_count = len(self._references[0].links) == len(links)
            self.match = "not recognized" if is_same_count else "other link count"
        return None

    def _apply_alignment(self, tracked: TrackedRecording, alignment: Alignment) -> TrackedRecording:
        numbers: list[int] = alignment.numbers.tolist()
        conditions = [
            item
            if item.link is None
            else create_link_condition(
                item.topic, numbers[item.link], self._pitch_mm, item.value_pct
            )
            for item in tracked.conditions
        ]
        return tracked._replace(
            values=tracked.values[alignment.numbers.argsort()],
            passes={numbers[number]: passes for number, passes in tracked.passes.items()},
            views={numbers[number]: view for number, view in tracked.views.items()},
            conditions=conditions,
        )


def survey_registered_chain(
    recording: Recording,
    detector: Detector | DeviceDetector,
    config: HandheldConfig,
    survey_id: int,
    references: Sequence[Reference],
    on_progress: Callable[[float], None],
) -> SurveyOutcome:
    """`references` are newest first. Raises `ConflictError` if the video shows no elongation."""
    renumberer = _Renumberer(survey_id, references, config.chain.pitch_mm)
    output = survey_files(recording, detector, config, on_progress, renumberer)
    result = output.result
    if result.elongation_pct is None:
        raise ConflictError(result.reasons[0])
    shared_u_pct = _compute_shared_u_pct(result, config)
    links = renumberer.links[: len(result.links)]  # a distant video has none
    links["mm"] = [link.pitch_mm or math.nan for link in result.links]
    total_u_mm: Floats = np.array([link.u_mm for link in result.links], float)
    noise_variance: Floats = links["repeat_u_mm"] ** 2
    own_variance: Floats = total_u_mm**2 - (links["mm"] * shared_u_pct / 100) ** 2
    constant_variance: Floats = np.maximum(own_variance - noise_variance, 0)
    links["u_mm"] = np.sqrt(noise_variance + constant_variance)
    links["repeat_u_mm"] = np.sqrt(noise_variance + _VIEWPOINT_SHARE**2 * constant_variance)
    summary = SurveySummary(
        **{name: value for name, value in result if name in SurveySummary.model_fields},
        shared_u_pct=shared_u_pct,
        damage=[condition for condition in renumberer.conditions if condition.severity == "alarm"],
        match=renumberer.match,
        numbering=renumberer.numbering,
    )
    return SurveyOutcome(summary, links, output.render_worst_link("metric"))


def _compute_shared_u_pct(result: ChainSurvey, config: HandheldConfig) -> float:
    """A card or a caliper gives each survey a scale of its own, whose error no other shares."""
    if config.scale.card_mm or config.scale.caliper_mm or result.relative_u_pct is None:
        return 0.0
    seen_share = result.coverage if result.loop_links else 1.0
    own_u_pct = math.hypot(
        result.relative_u_pct, WearEstimate(0.0, 0.0, seen_share=seen_share).sampling_u_pct
    )
    return math.sqrt(max((result.u_pct or 0) ** 2 - own_u_pct**2, 0))
