"""Routes for maintenance: the work log, the work sheet and the twin strand."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Body, Path, Response
from pydantic import BaseModel, Field

from service.api.access import READ_ACCESS, Operator
from service.api.dependencies import MAX_ID, LinePath, describe_errors, wait_until_stored
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, WindowQuery
from service.maintenance.work import Remark, Work
from service.runtime import effects, work_log
from service.runtime.work_sheet import WorkSheet, build_work_sheet
from service.storage.records import AuditEntry

router = APIRouter(prefix="/lines/{id}", tags=["chain"], dependencies=READ_ACCESS)


class Twin(BaseModel):
    """This strand's elongation minus its twin's."""

    line: str
    limit_pct: float
    chain_pct: float | None = Field(description="Null until both strands have run a lap.")
    sections_pct: list[float | None] = Field(
        description="Over `limits.section_pitches` from each link on; empty if the counts differ."
    )


class Effects(BaseModel):
    effects: list[str] = Field(description="What would be lost or changed, a sentence each.")


@router.post("/maintenance/preview", responses=describe_errors(409))
def preview_work(actor: Operator, line: LinePath, work: Annotated[Work, Body()]) -> Effects:
    """Says what recording the work would change, without recording it."""
    return Effects(effects=effects.describe_work(line, work))


@router.post("/maintenance", responses=describe_errors(409))
def record_work(actor: Operator, line: LinePath, work: Annotated[Work, Body()]) -> AuditEntry:
    """Records work on the chain. Send it before the chain runs again."""
    if isinstance(work, Remark):
        return wait_until_stored(line.execute_command(work_log.record_remark, work, actor))
    return work_log.record_work(line, work, actor)


@router.get("/maintenance", response_model=Page[AuditEntry], responses=CSV_RESPONSES)
def list_work(line: LinePath, window: WindowQuery, output: FormatQuery) -> Response:
    """Lists the recorded work, newest first, without withdrawn entries."""
    return output.render_window(AuditEntry, work_log.list_work(line, window), window)


@router.delete("/maintenance/{entry}", responses=describe_errors(409))
def withdraw_work(
    actor: Operator, line: LinePath, entry: Annotated[int, Path(ge=0, lt=MAX_ID)]
) -> AuditEntry:
    """Withdraws a wrong entry. Later entries, and all that has been measured since, are kept."""
    return work_log.withdraw_work(line, entry, actor)


@router.get("/work-sheet")
def get_work_sheet(line: LinePath, planned: bool = False) -> WorkSheet:
    """Lists the pieces of chain to replace now; with `planned`, also those that can wait."""
    return build_work_sheet(line, planned)


@router.get("/twin", response_model=Twin, responses={204: {"description": "It has no twin."}})
def get_twin(line: LinePath) -> Twin | Response:
    if (settings := line.config.file.twin) is None:
        return Response(status_code=204)
    difference = line.snapshot.twin_difference
    sections = difference.sections_pct.round(3).tolist() if difference else []
    return Twin(
        line=settings.line,
        limit_pct=settings.limit_pct,
        chain_pct=difference.chain_pct if difference else None,
        sections_pct=[None if np.isnan(pct) else pct for pct in sections],
    )
