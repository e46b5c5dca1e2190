"""Routes for the chain and its links: survey, histories, trend, forecast and link numbering."""

import math
import time
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from service.api.access import READ_ACCESS, Admin, Operator
from service.api.dependencies import (
    JPEG_RESPONSES,
    MAX_ID,
    LinePath,
    describe_errors,
    wait_until_stored,
)
from service.api.forecast import Forecast, build_forecast
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, PeriodQuery, WindowQuery
from service.config.chain import MAX_LINKS
from service.maintenance.trend import average_by_period
from service.measurement.survey_result import ChainSummary, Link, build_link_rows, summarize_chain
from service.runtime import commands, reconfiguration, work_log
from service.runtime.link_states import LinkState, classify_links
from service.runtime.planner import compute_time_left
from service.runtime.queries import survey_links
from service.storage.laps import LapSummary, LinkLap
from service.storage.records import AuditEntry

router = APIRouter(prefix="/lines/{id}", tags=["chain"], dependencies=READ_ACCESS)


class TrendPoint(BaseModel):
    time: datetime
    elongation_pct: float
    u_pct: float
    laps: int = Field(description="Stored laps that this point is the mean of.")
    run_h: float | None = None
    distance_m: float | None = None


class LineLink(Link):
    state: LinkState = Field(
        description="`alarm` if it is to be replaced now. `unmeasured` also if its reading is "
        "overdue, and `unknown` while the line's measurements are no evidence of health."
    )


class LinkDetails(LineLink):
    reason: str | None = Field(description="For its state, and the piece that it comes out with.")
    alarms: list[int] = Field(description="The IDs of the standing alarms that concern it.")
    distance_mm: float = Field(description="Along the chain from link 0.")
    reverse_distance_mm: float = Field(description="The same, the other way round the loop.")


class Pixel(BaseModel, extra="forbid", allow_inf_nan=False):
    x: float = Field(ge=0, le=1e6)
    y: float = Field(ge=0, le=1e6)


class Mark(Pixel):
    distance_m: float | None = Field(
        default=None,
        description="The line's, when the pixel was chosen: refuses it if the chain has moved since.",
    )


class Pulse(BaseModel):
    fits: bool = Field(description="False if the pulse disagrees with the link count.")


LinkPath = Annotated[int, Path(ge=0, le=MAX_ID)]


def _require_link(link: int, link_count: int) -> None:
    if link >= link_count:
        raise HTTPException(
            404, f"there is no link {link}: the chain has {link_count} numbered links"
        )


def _find_link_id(line: LinePath, link: LinkPath) -> int:
    _require_link(link, len(ids := line.snapshot.chain.link_ids))
    return int(ids[link])


LinkId = Annotated[int, Depends(_find_link_id)]


@router.get("/survey")
def get_survey(line: LinePath) -> ChainSummary:
    """Returns the chain's statistics, from the latest reading of each link."""
    return summarize_chain(survey_links(line).survey)


@router.get("/links", response_model=Page[LineLink], responses=CSV_RESPONSES)
def list_links(
    output: FormatQuery,
    line: LinePath,
    start: Annotated[
        int, Query(ge=0, le=MAX_LINKS, description="`next` of the previous page.")
    ] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_LINKS)] = MAX_LINKS,
) -> Response:
    """Lists each link's latest reading, in chain order."""
    (_, values, survey), states, _ = classify_links(line)
    rows = build_link_rows(values, survey, slice(start, start + limit))
    for row in rows:
        row["state"] = states[row["link"]]
    next_cursor = start + limit if start + limit < len(values) else None
    if output.is_csv:
        return output.render_csv(list(LineLink.model_fields), rows, next_cursor)
    return Response(to_json({"items": rows, "next": next_cursor}), media_type="application/json")


@router.get("/links/{link}")
def get_link(line: LinePath, link: LinkPath) -> LinkDetails:
    """Returns the link's latest reading, its state and its alarms."""
    states = classify_links(line)
    snapshot, values, survey = states.links
    _require_link(link, len(values))
    pitch_mm = snapshot.config.chain.pitch_mm
    return LinkDetails(
        **build_link_rows(values, survey, slice(link, link + 1))[0],
        state=states.states[link],
        reason=states.describe_link(link),
        alarms=states.list_alarm_ids(link),
        distance_mm=link * pitch_mm,
        reverse_distance_mm=-link % len(values) * pitch_mm,
    )


@router.get("/links/{link}/history", response_model=Page[LinkLap], responses=CSV_RESPONSES)
def get_link_history(
    output: FormatQuery, line: LinePath, link_id: LinkId, window: WindowQuery
) -> Response:
    """Lists the link's length on each stored lap since it was fitted, newest first."""
    return output.render_page(LinkLap, *line.laps.get_link_history(link_id, window))


@router.get("/links/{link}/picture.jpg", response_class=Response, responses=JPEG_RESPONSES)
def get_link_image(line: LinePath, link_id: LinkId) -> Response:
    """Returns the link's image, which is renewed hourly. `Last-Modified` has its time."""
    if (stored := line.records.get_link_image(link_id)) is None:
        return Response(status_code=204)
    capture_time, jpeg = stored
    headers = {"Last-Modified": format_datetime(capture_time, usegmt=True)}
    return Response(jpeg, headers=headers, media_type="image/jpeg")


@router.get("/laps", response_model=Page[LapSummary], responses=CSV_RESPONSES)
def list_laps(output: FormatQuery, line: LinePath, window: WindowQuery) -> Response:
    """Lists the stored laps, newest first."""
    return output.render_window(LapSummary, line.laps.list_laps(window), window)


@router.get("/trend", response_model=Page[TrendPoint], responses=CSV_RESPONSES)
def get_trend(
    output: FormatQuery,
    line: LinePath,
    period: PeriodQuery,
    points: Annotated[int, Query(ge=1, le=5000)] = 500,
) -> Response:
    """Lists the current chain's wear, oldest first, averaged over at most `points` periods."""
    since, until = period
    times, *columns = line.laps.get_trend(
        line.snapshot.chain.chain_number, since=since, until=until
    )
    counts, means = average_by_period(times, [times, *columns], points)
    items = [
        TrendPoint(
            time=datetime.fromtimestamp(time_s, UTC),
            elongation_pct=wear_pct,
            u_pct=u_pct,
            laps=lap_count,
            run_h=None if math.isnan(hours) else hours,
            distance_m=None if math.isnan(meters) else meters,
        )
        for lap_count, time_s, wear_pct, u_pct, hours, meters in zip(counts, *means, strict=True)
    ]
    return output.render_page(TrendPoint, items)


@router.get("/forecast")
def get_forecast(line: LinePath) -> Forecast:
    """Extrapolates the laps since the last repair or baseline."""
    snapshot = line.snapshot
    if snapshot.plans.time_left is None:  # the line is computing the same
        limit_pct = snapshot.config.file.limits.alarm_pct
        time_left = compute_time_left(line.laps, snapshot.chain, limit_pct)
        snapshot = replace(snapshot, plans=snapshot.plans._replace(time_left=time_left))
    return build_forecast(snapshot)


@router.post("/run", responses=describe_errors(409))
def select_run(actor: Admin, line: LinePath, pixel: Pixel) -> AuditEntry:
    """Selects the run at this pixel among several in view. It is saved as `chain.run_px`."""
    return wait_until_stored(reconfiguration.select_run(line, (pixel.x, pixel.y), actor))


@router.delete("/run", responses=describe_errors(409))
def clear_run(actor: Admin, line: LinePath) -> AuditEntry:
    """Removes `chain.run_px` from the line's file."""
    return wait_until_stored(reconfiguration.select_run(line, None, actor))


@router.post("/mark", responses=describe_errors(409))
def set_reference_link(actor: Operator, line: LinePath, body: Mark) -> AuditEntry:
    """Makes the link at this pixel of the latest frame link 0. Stop the chain first."""
    return work_log.mark_link(line, body.x, body.y, actor, body.distance_m)


@router.post("/index", responses=describe_errors(409))
def send_index_pulse(actor: Operator, line: LinePath) -> Pulse:
    """Send this each time one fixed link passes a sensor."""
    return Pulse(fits=line.execute_command(commands.apply_index_pulse, time.monotonic(), actor))
