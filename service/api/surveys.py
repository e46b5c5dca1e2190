"""Routes for a registered chain's stored surveys, and for its links at any date."""

import asyncio
import math
from datetime import UTC, date, datetime
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, Field

from service.api.access import READ_ACCESS, Operator
from service.api.dependencies import (
    JPEG_RESPONSES,
    MAX_ID,
    NameQuery,
    create_jpeg_response,
    create_query_error,
    describe_errors,
)
from service.api.handheld import ScaleQuery
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, PeriodQuery
from service.api.register import FILE_BODY, ChainPath, RegisterState, get_today
from service.api.uploads import spool_body
from service.config.handheld import HandheldConfig
from service.maintenance.readings import get_noon_s, validate_date
from service.runtime.register.links import find_link_table
from service.runtime.register.survey_queue import SurveyQueue
from service.storage.surveys import StoredSurvey

router = APIRouter(prefix="/chains/{chain_id}", tags=["register"], dependencies=READ_ACCESS)


class DatedLink(BaseModel):
    link: int
    time: datetime = Field(description="Of the survey or the lap.")
    pitch_mm: float | None
    u_mm: float | None
    joint_pct: float | None
    growth_pct: float | None = Field(
        description="Of `joint_pct`, since the matched survey before. Null for a lap."
    )


async def _get_queue(request: Request) -> SurveyQueue:
    queue: SurveyQueue = request.app.state.survey_queue
    return queue


QueueState = Annotated[SurveyQueue, Depends(_get_queue)]


def _find_survey(
    queue: QueueState, chain: ChainPath, survey_id: Annotated[int, Path(ge=0, le=MAX_ID)]
) -> StoredSurvey:
    for survey in queue.list_surveys(chain.id):
        if survey.id == survey_id:
            return survey
    raise HTTPException(404, f"{chain.asset} has no survey {survey_id}")


SurveyPath = Annotated[StoredSurvey, Depends(_find_survey)]


@router.post(
    "/surveys", status_code=202, openapi_extra=FILE_BODY, responses=describe_errors(409, 415, 507)
)
async def queue_survey(
    request: Request,
    actor: Operator,
    queue: QueueState,
    chain: ChainPath,
    scale: ScaleQuery,
    name: NameQuery = "video",
    day: Annotated[
        date | None, Query(alias="date", description="When it was recorded, if not today.")
    ] = None,
) -> StoredSurvey:
    """Stores the video in the body, and surveys it in the background."""
    recorded = datetime.now(UTC)
    try:
        HandheldConfig(chain.create_named_chain(), scale=scale)
        if day and day != get_today():
            validate_date(day, get_today())
            recorded = datetime.fromtimestamp(get_noon_s(day), UTC)
    except ValueError as error:
        raise create_query_error("date" if day else "scale", str(error)) from None
    name = "".join(filter(str.isprintable, name))
    async with spool_body(request) as file:
        return await asyncio.to_thread(queue.add_video, chain, file, name, recorded, scale, actor)


@router.get("/surveys")
def list_surveys(queue: QueueState, chain: ChainPath) -> Page[StoredSurvey]:
    """Lists the chain's surveys, the newest upload first."""
    return Page(items=queue.list_surveys(chain.id), next=None)


@router.get("/surveys/{survey_id}")
def get_stored_survey(survey: SurveyPath) -> StoredSurvey:
    return survey


@router.delete("/surveys/{survey_id}", status_code=204)
def cancel_survey(actor: Operator, queue: QueueState, survey: SurveyPath) -> None:
    """Cancels a waiting or running survey, or takes a finished one out of the chain's history."""
    queue.cancel_survey(survey)


@router.get("/surveys/{survey_id}/picture.jpg", response_class=Response, responses=JPEG_RESPONSES)
def get_survey_image(register: RegisterState, survey: SurveyPath) -> Response:
    """Returns the frame that shows the survey's longest link."""
    return create_jpeg_response(register.surveys.get_image(survey.id))


@router.get("/links", response_model=Page[DatedLink], responses=CSV_RESPONSES)
def list_dated_links(
    register: RegisterState, chain: ChainPath, period: PeriodQuery, output: FormatQuery
) -> Response:
    """Lists all links of the last survey or stored lap before `until`, and not before `since`."""
    since, until = period
    table = find_link_table(register, chain, until)
    if table is None or (since and table.time < since):
        return output.render_page(DatedLink, [])
    names = list(DatedLink.model_fields)[2:]
    rows = np.transpose(table[1:]).round(4).tolist()
    items = [
        DatedLink(
            link=link,
            time=table.time,
            **{
                name: None if math.isnan(value) else value
                for name, value in zip(names, row, strict=True)
            },
        )
        for link, row in enumerate(rows)
    ]
    return output.render_page(DatedLink, items)
