"""Routes for reports: the links to replace, surface damage, and the gauge's repeatability."""

from statistics import fmean
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from service.api.access import READ_ACCESS
from service.api.dependencies import MAX_ID, LinePath
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, TimeQuery
from service.maintenance.capability import MIN_LAPS, compute_spread
from service.maintenance.replacements import Replacement
from service.rules.surface_damage import Damage
from service.runtime.queries import survey_links
from service.storage.records import Window

router = APIRouter(prefix="/lines/{id}", tags=["chain"], dependencies=READ_ACCESS)


class LinkDamage(Damage):
    link: int
    distance_mm: float
    repeated: bool


class Repeatability(BaseModel):
    """A gauge study over consecutive laps, in which the chain itself has not changed."""

    laps: int
    mean_pct: float | None = None
    bias_pct: float | None = Field(default=None, description="The mean minus the reference.")
    spread_pct: float | None = Field(default=None, description="Standard deviation of chain wear.")
    tolerance_share: float | None = Field(
        default=None, description="Six times `spread_pct` over the alarm limit."
    )
    link_spread_mm: float | None = Field(default=None, description="Pooled deviation of one link.")
    link_tolerance_share: float | None = Field(
        default=None, description="Six times `link_spread_mm` over a joint's allowed wear."
    )


@router.get("/replacements", response_model=Page[Replacement], responses=CSV_RESPONSES)
def list_replacements(output: FormatQuery, line: LinePath) -> Response:
    """Lists the links with an alarm or past the joint limit, then those past the chain's limit."""
    return output.render_page(Replacement, survey_links(line).list_replacements())


@router.get("/damage", response_model=Page[LinkDamage], responses=CSV_RESPONSES)
def list_damage(output: FormatQuery, line: LinePath) -> Response:
    """Lists surface findings in chain order. There are none without `[surface]` in the file."""
    chain = line.snapshot.chain
    damage_by_id = chain.damage if line.config.file.surface else {}
    items = []
    for link in np.flatnonzero(np.isin(chain.link_ids, list(damage_by_id))).tolist():
        damage = damage_by_id[int(chain.link_ids[link])]
        distance_mm = link * line.config.chain.pitch_mm
        items.append(
            LinkDamage(
                **vars(damage), link=link, distance_mm=distance_mm, repeated=damage.confirmed
            )
        )
    return output.render_page(LinkDamage, items)


@router.get("/repeatability")
def get_repeatability(
    line: LinePath,
    since: TimeQuery = None,
    laps: Annotated[int, Query(ge=MIN_LAPS, le=50)] = 10,
    reference_pct: Annotated[
        float | None, Query(ge=-5, le=20, description="Wear measured by hand.")
    ] = None,
) -> Repeatability:
    """Evaluates the latest `laps` laps. With fewer than three, the statistics are null."""
    first_id = line.snapshot.chain.trend_from_lap or MAX_ID
    recent = [lap for lap in line.laps.list_laps(Window(laps, since=since)) if lap.id >= first_id]
    lengths_mm = line.laps.get_link_lengths([lap.id for lap in recent])
    limits = line.config.file.limits
    pitch_mm = line.config.chain.pitch_mm
    if (spread := compute_spread(lengths_mm, pitch_mm)) is None:
        return Repeatability(laps=len(recent))
    mean_pct = fmean(lap.elongation_pct for lap in recent)
    return Repeatability(
        laps=len(recent),
        mean_pct=mean_pct,
        bias_pct=None if reference_pct is None else mean_pct - reference_pct,
        spread_pct=spread.chain_pct,
        tolerance_share=6 * spread.chain_pct / limits.alarm_pct,
        link_spread_mm=spread.link_mm,
        link_tolerance_share=6 * spread.link_mm / (2 * limits.joint_pct / 100 * pitch_mm),
    )
