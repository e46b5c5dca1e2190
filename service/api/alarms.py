"""Routes for alarms, their acknowledgement and shelving, and the audit trail."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Response
from pydantic import BaseModel, Field

from service.alarms.lifecycle import MAX_SHELVING_DURATION, Alarm, sort_by_severity
from service.api.access import READ_ACCESS, Operator
from service.api.dependencies import (
    JPEG_RESPONSES,
    MAX_ID,
    LinePath,
    create_jpeg_response,
    describe_errors,
    wait_until_stored,
)
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, WindowQuery
from service.maintenance.work import Comment
from service.runtime import commands, queries
from service.storage.records import AuditEntry

_MAX_SHELVING_MINUTES = MAX_SHELVING_DURATION // timedelta(minutes=1)

router = APIRouter(prefix="/lines/{id}", tags=["alarms"], dependencies=READ_ACCESS)


class Remark(BaseModel, extra="forbid"):
    comment: Comment = ""


class Shelving(Remark):
    minutes: float = Field(ge=0, le=_MAX_SHELVING_MINUTES, description="0 unshelves the alarm.")


def _find_alarm(
    line: LinePath, alarm_id: Annotated[int, Path(alias="alarm", ge=0, le=MAX_ID)]
) -> Alarm:
    if (alarm := queries.find_alarm(line, alarm_id)) is None:
        raise HTTPException(404, f"line {line.config.id!r} has no alarm {alarm_id}")
    return alarm


AlarmPath = Annotated[Alarm, Depends(_find_alarm)]


@router.get("/alarms", response_model=Page[Alarm], responses=CSV_RESPONSES)
def list_alarms(
    output: FormatQuery, line: LinePath, window: WindowQuery, standing: bool = False
) -> Response:
    """Lists all alarms, newest first; with `standing`, those that set a PLC bit, by severity."""
    if standing:
        alarms = sort_by_severity(line.snapshot.alarms)
        selected = [alarm for alarm in alarms if window.contains_item(alarm.id, alarm.raised_at)]
        return output.render_page(Alarm, selected)
    return output.render_window(Alarm, queries.list_alarms(line, window), window)


@router.get("/alarms/{alarm}")
def get_alarm(alarm: AlarmPath) -> Alarm:
    return alarm


@router.get("/alarms/{alarm}/picture.jpg", response_class=Response, responses=JPEG_RESPONSES)
def get_alarm_image(line: LinePath, alarm: AlarmPath) -> Response:
    """Returns the annotated frame from when the alarm was raised."""
    return create_jpeg_response(line.records.get_evidence(alarm.id))


@router.post("/alarms/{alarm}/ack")
def acknowledge_alarm(
    actor: Operator, line: LinePath, alarm: AlarmPath, body: Remark | None = None
) -> Alarm:
    """The PLC bit stays set while the condition holds. A repeat only adds its comment."""
    comment = body.comment if body else ""
    outcome = line.execute_command(commands.acknowledge_alarm, alarm, actor, comment)
    return wait_until_stored(outcome)


@router.post("/alarms/{alarm}/shelve", responses=describe_errors(409))
def shelve_alarm(actor: Operator, line: LinePath, alarm: AlarmPath, body: Shelving) -> Alarm:
    """Shelves the alarm for `minutes`. This changes its `state`, never a PLC bit."""
    end_time = datetime.now(UTC) + timedelta(minutes=body.minutes) if body.minutes else None
    outcome = line.execute_command(commands.shelve_alarm, alarm, end_time, actor, body.comment)
    return wait_until_stored(outcome)


@router.get("/remarks")
def list_remarks(
    line: LinePath,
    alarm: Annotated[list[Annotated[int, Field(ge=0, le=MAX_ID)]], Query(max_length=5000)],
) -> Page[AuditEntry]:
    """Lists who acknowledged, shelved or commented on these alarms, oldest first."""
    return Page(items=line.records.list_operator_entries(alarm), next=None)


@router.get("/audit", response_model=Page[AuditEntry], responses=CSV_RESPONSES)
def list_audit_entries(output: FormatQuery, line: LinePath, window: WindowQuery) -> Response:
    """Lists users' actions and every change of an alarm, newest first."""
    return output.render_window(AuditEntry, line.records.list_audit_entries(window), window)
