"""Routes for commissioning: the set-up's progress, the test mode and the acceptance run."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response
from pydantic import BaseModel, Field, StrictBool

from service.api.access import READ_ACCESS, Admin, Operator
from service.api.dependencies import MAX_ID, LinePath, describe_errors, wait_until_stored
from service.maintenance.capability import MIN_LAPS
from service.runtime import commands
from service.runtime.acceptance import runs
from service.runtime.acceptance.report import Acceptance, RunState, RunSummary, WitnessedTest
from service.runtime.bit_test import STEPS
from service.storage.records import AuditEntry

router = APIRouter(
    prefix="/lines/{id}", tags=["set-up"], dependencies=READ_ACCESS, responses=describe_errors(409)
)


class Setup(BaseModel):
    scale_checked: bool = Field(description="A baseline or a caliper reading confirms the scale.")
    acceptance: RunState | None = Field(description="Of the newest finished run, if there is one.")


class TestRequest(BaseModel, extra="forbid"):
    step_s: float = Field(default=4, ge=0.1, le=30, description="How long each bit is forced.")


class TestSteps(BaseModel):
    steps: list[str] = Field(description="The signal `test_step` counts them from 1.")


class AcceptanceRequest(BaseModel, extra="forbid"):
    laps: int = Field(default=25, ge=MIN_LAPS, le=50)


class Witness(BaseModel, extra="forbid"):
    test: WitnessedTest
    passed: StrictBool | None = Field(
        description="The PLC reacted as expected. Null takes an answer back."
    )
    event: int | None = Field(
        default=None, description="The ID of one of the check's `events`; by default the newest."
    )


class Reports(BaseModel):
    items: list[RunSummary]


@router.get("/setup")
def get_setup(line: LinePath) -> Setup:
    """Returns the state of the steps of the set-up that the line's state does not show."""
    chain = line.snapshot.chain
    return Setup(
        scale_checked=chain.is_scale_checked and not chain.unverified_reason,
        acceptance=runs.get_line_state(runs.list_reports(line)),
    )


@router.post("/test")
def start_test(actor: Admin, line: LinePath, body: TestRequest | None = None) -> TestSteps:
    """Forces each of the PLC's bits in turn. A line that is interlocked will stop."""
    line.execute_command(commands.start_bit_test, (body or TestRequest()).step_s, actor)
    return TestSteps(steps=[name for name, _ in STEPS])


@router.delete("/test", status_code=204)
def stop_test(actor: Operator, line: LinePath) -> None:
    line.execute_command(commands.stop_bit_test, actor)


@router.get(
    "/acceptance",
    response_model=Acceptance,
    responses={204: {"description": "There has been no run."}},
)
def get_latest_report(line: LinePath) -> Acceptance | Response:
    """Returns the report of the current run, or else of the last one."""
    return runs.find_latest_report(line) or Response(status_code=204)


@router.get("/acceptance/reports")
def list_reports(line: LinePath) -> Reports:
    """Lists every run, newest first."""
    return Reports(items=[RunSummary(**vars(report)) for report in runs.list_reports(line)])


@router.get("/acceptance/reports/{report}")
def get_report(line: LinePath, report: Annotated[int, Path(ge=0, le=MAX_ID)]) -> Acceptance:
    for candidate in runs.list_reports(line):
        if candidate.id == report:
            return candidate
    raise HTTPException(404, f"there is no acceptance report {report}")


@router.post("/acceptance")
def start_acceptance(actor: Admin, line: LinePath, body: AcceptanceRequest) -> AuditEntry:
    """Starts a run. One that is still open is stored as abandoned."""
    return wait_until_stored(runs.start_run(line, body.laps, actor))


@router.post("/acceptance/witness")
def record_witness(actor: Admin, line: LinePath, body: Witness) -> AuditEntry:
    """Records or corrects how the PLC reacted to one covered lens, or to one run of forced bits."""
    return wait_until_stored(runs.record_witness(line, body.test, body.event, body.passed, actor))


@router.post("/acceptance/end")
def end_acceptance(actor: Admin, line: LinePath) -> AuditEntry:
    """Stores the final report. A check that is still open fails the run."""
    return wait_until_stored(runs.end_run(line, actor))
