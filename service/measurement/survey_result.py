"""A whole chain's results, as `survey` prints them and the API serves them. Fields are JSON keys."""

from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from service.measurement.results import RelativeElongation
from service.rules.limits import Verdict
from service.tracking.chain_map import LinkValues
from service.tracking.survey import SectionElongation, Survey


class Link(BaseModel):
    link: int
    pitch_mm: float | None = Field(description="Null if the link has not been measured.")
    u_mm: float | None
    samples: int = Field(description="Number of frames that measured it.")
    pair_pct: float | None = Field(description="Elongation of this link and the next.")
    pair_u_pct: float | None
    joint_pct: float | None = Field(
        description="A pair's elongation, assigned to its longer link. `limits.joint_pct` applies to it."
    )


class ChainSummary(BaseModel):
    elongation_pct: float | None
    u_pct: float | None
    coverage: float = Field(description="Fraction of the links that were measured.")
    worst_link: int | None
    worst_section: SectionElongation | None


class ChainSurvey(RelativeElongation, ChainSummary):
    coverage: float = Field(
        description="Fraction of the loop's links that were measured; 0 if `loop_links` is null."
    )
    loop_links: int | None = Field(
        description="The loop's length. If null, `links` may lack some links, or list some twice."
    )
    uncounted_share: float = Field(description="Fraction of the moves that could not be counted.")
    verdict: Verdict
    reasons: list[str]
    advice: list[str] = Field(description="How to get a smaller uncertainty.")
    links: list[Link]
    notes: list[str]


def summarize_chain(survey: Survey) -> ChainSummary:
    return ChainSummary(
        elongation_pct=survey.total.elongation_pct if survey.total else None,
        u_pct=survey.total.u_pct if survey.total else None,
        coverage=survey.coverage,
        worst_link=survey.worst_link,
        worst_section=survey.worst_section,
    )


def build_link_rows(
    values: LinkValues, survey: Survey, links: slice = slice(None)
) -> list[dict[str, Any]]:
    """Returns the fields of each `Link` as a dict, since validating 20,000 models is slow."""
    columns = (
        np.arange(len(values)),
        survey.lengths_mm,
        values["u_mm"],
        values["samples"],
        survey.pair_pct,
        survey.pair_u_pct,
        survey.joint_pct,
    )
    json_columns = []
    for column in columns:
        cells = column[links].astype(float).round(4) if column.dtype.kind == "f" else column[links]
        json_columns.append(np.where(np.isnan(cells), np.array(None), cells).tolist())
    names = list(Link.model_fields)
    return [dict(zip(names, row, strict=True)) for row in zip(*json_columns, strict=True)]
