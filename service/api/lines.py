"""Routes for a line's live state: latest frame, PLC signals, `running` input and event stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field, StrictBool

from service.alarms.lifecycle import list_messages
from service.api.access import READ_ACCESS, Bearer, Operator, can_read, require_plc_or_reader
from service.api.dependencies import JPEG_RESPONSES, LinePath, create_jpeg_response
from service.api.forecast import Forecast, build_forecast
from service.config.limits import Limits
from service.config.line_file import ChainTable
from service.measurement.aim import AimStatistics
from service.measurement.frame import revise_result
from service.measurement.results import Measurement
from service.rules.limits import is_past_limit
from service.rules.motion import MotionState
from service.runtime.advice import Advice, build_advice, describe_state
from service.runtime.bit_test import STEPS
from service.runtime.line import Line
from service.runtime.signals import Signals, State
from service.runtime.snapshot import Snapshot
from service.runtime.worker.requests import AimRequest, OverlayRequest
from service.tracking.chain_map import Origin, Splice

_EVENT_POLL_INTERVAL_S = 0.1
_STATE_INTERVAL_S = 1.0

router = APIRouter(prefix="/lines", tags=["lines"])
_PLC_ACCESS = [Depends(require_plc_or_reader)]


class Identity(BaseModel):
    certain: bool
    reason: str | None = Field(description="Why it is not certain.")
    origin: Origin = Field(description="What defines link 0.")
    links: int | None = Field(description="Null until the loop's length is stated or found.")
    confirmed: bool = Field(default=False, description="The links have repeated after that count.")
    splices: list[Splice] = Field(
        default=[], description="Repairs that show on the chain but were not recorded."
    )
    numbers_rise: Literal["downstream", "upstream"] = Field(
        description="Downstream is the way the chain runs."
    )
    position: float | None = Field(description="The link in the middle of the view.")


class Worker(BaseModel):
    pid: int | None
    runtime: str | None
    notes: list[str] = Field(
        default=[], description="How the camera or device differs from what was asked."
    )
    restarts: int
    frames: int
    latency_ms: float | None = Field(description="From frame to signals: p99 of the last 500.")
    dropped: int = Field(description="Since the worker started, as is `incomplete`.")
    incomplete: int


class LineState(BaseModel):
    id: str
    state: State
    # These four have defaults because another station may run an earlier release.
    state_label: str | None = Field(default=None, description="`state` in words.")
    advice: Advice | None = Field(default=None, description="The next action.")
    forecast: Forecast | None = None
    wear_state: State = Field(default="unknown", description="Of `elongation_pct` alone.")
    simulated: bool
    image_size: tuple[int, int] | None = Field(description="Null until the line is calibrated.")
    calibration: str | None = Field(default=None, description="Its ID.")
    checked: bool = Field(
        default=True, description="False while a baseline or caliper reading is awaited."
    )
    test: str | None = Field(default=None, description="What the test mode forces in `signals`.")
    revision: str = Field(default="", description="Changes with each alarm, lap and audit entry.")
    run_h: float = Field(default=0, description="How long this chain has been seen running.")
    distance_m: float = 0
    sight: str | None = Field(default=None, description="Why the chain is not seen just now.")
    messages: list[str] = Field(
        description="Of the active alarms, the most severe first; then what awaits acknowledgement."
    )
    reason: str | None = Field(default=None, description="Why `ok` is 0.")
    fault: str | None = Field(description="Why the instrument cannot be trusted.")
    store_problem: str | None = Field(default=None, description="Why nothing is being stored.")
    elongation_pct: float | None
    u_pct: float | None
    baseline_pct: float
    motion: MotionState
    speed_mm_s: float | None = Field(description="Negative when the chain runs backwards.")
    identity: Identity
    chain: ChainTable
    limits: Limits
    signals: Signals
    worker: Worker


class Lines(BaseModel):
    items: list[LineState]


class Running(BaseModel, extra="forbid"):
    running: StrictBool | Annotated[int, Field(strict=True, ge=0, le=1)] = Field(
        description="0 while the line is stopped, else 1."
    )


class Latest(Measurement):
    time: datetime
    age_s: float
    simulated: bool


def _classify_chain_wear(snapshot: Snapshot) -> State:
    if snapshot.describe_worn_out_chain():
        return "alarm"
    wear = snapshot.chain.wear
    has_warning = any(alarm.kind == "chain_wear" for alarm in snapshot.active_alarms)
    warning_pct = snapshot.config.file.limits.warning_pct
    is_worn = wear and is_past_limit(wear.elongation_pct, warning_pct)
    return "warning" if has_warning or is_worn else "ok"


def _build_line_state(line: Line) -> LineState:
    snapshot = line.snapshot
    config = snapshot.config
    chain = snapshot.chain
    worker = snapshot.worker
    signals = snapshot.compute_signals()
    outputs = snapshot.compute_outputs()
    latencies_s = sorted(worker.latencies_s)
    wear, speed_mm_s = (chain.wear, chain.motion.speed_mm_s) if signals.valid else (None, None)
    uncertain_reason = chain.uncertainty_reason or (
        None if signals.valid else "the chain cannot be seen"
    )
    faults = (alarm.message for alarm in snapshot.alarms if alarm.severity == "fault")
    return LineState(
        id=config.id,
        state=signals.state,
        state_label=describe_state(snapshot, signals),
        advice=build_advice(snapshot, signals),
        forecast=build_forecast(snapshot),
        wear_state=_classify_chain_wear(snapshot) if wear else "unknown",
        simulated=config.simulated,
        image_size=config.calibrated.image_size if config.calibrated else None,
        calibration=config.calibration_id,
        checked=chain.wear is not None and not chain.unverified_reason,
        test=STEPS[outputs.test_step - 1][0] if outputs.test_step else None,
        revision=f"{line.feed.last_event_number}.{snapshot.last_entry_id}",
        run_h=chain.run_s / 3600,
        distance_m=chain.distance_mm / 1000,
        sight=None if signals.valid else snapshot.describe_invalid_frames(),
        messages=list_messages(snapshot.alarms),
        fault=next(faults, None),
        reason=snapshot.get_not_ok_reason(),
        store_problem=line.store_problem,
        elongation_pct=wear.elongation_pct if wear else None,
        u_pct=wear.u_pct if wear else None,
        baseline_pct=chain.baseline_pct,
        motion=chain.motion.state if signals.valid else "unknown",
        speed_mm_s=speed_mm_s and speed_mm_s * chain.motion.forward,
        identity=Identity(
            certain=uncertain_reason is None,
            reason=uncertain_reason,
            origin=chain.origin,
            confirmed=chain.is_length_confirmed,
            splices=chain.splices,
            numbers_rise="downstream" if chain.motion.forward > 0 else "upstream",
            links=len(chain.link_ids) or None,
            position=None if uncertain_reason else chain.motion.position,
        ),
        chain=config.file.chain,
        limits=config.file.limits,
        signals=outputs,
        worker=Worker(
            pid=snapshot.process.pid,
            runtime=worker.runtime,
            notes=list(worker.notes),
            restarts=snapshot.process.restarts,
            frames=worker.frames,
            latency_ms=1000 * latencies_s[len(latencies_s) * 99 // 100] if latencies_s else None,
            dropped=worker.dropped,
            incomplete=worker.incomplete,
        ),
    )


@router.get("/{id}/plc", dependencies=_PLC_ACCESS)
async def get_signals(line: LinePath) -> Signals:
    """Returns the PLC signals as flat integers, whatever the Accept header."""
    return line.feed.get_signals()


@router.get("/{id}/plc.txt", dependencies=_PLC_ACCESS, response_class=PlainTextResponse)
async def get_signals_text(line: LinePath) -> str:
    """Returns the same signals in the same order, each as a sign, six digits and a semicolon."""
    return line.feed.get_signals().as_text()


@router.post("/{id}/running")
async def set_running(actor: Operator, line: LinePath, body: Running) -> Running:
    """Reports whether the line runs. Repeat a 0 each second: it expires after 5 s."""
    line.set_running(bool(body.running))
    return body


@router.get(
    "/{id}/aim",
    dependencies=READ_ACCESS,
    response_model=AimStatistics,
    responses={204: {"description": "No frames arrive."}},
)
def get_aim(line: LinePath) -> AimStatistics | Response:
    return line.send_request(AimRequest()) or Response(status_code=204)


@router.get("", dependencies=READ_ACCESS)
async def list_lines(request: Request) -> Lines:
    return Lines(items=[_build_line_state(line) for line in request.app.state.lines.values()])


@router.get("/{id}", dependencies=READ_ACCESS)
async def get_line(line: LinePath) -> LineState:
    return _build_line_state(line)


@router.get("/{id}/latest", dependencies=READ_ACCESS)
async def get_latest_measurement(line: LinePath) -> Latest:
    """Returns the latest frame's result, however old: check `age_s`."""
    snapshot = line.snapshot
    if (latest := snapshot.worker.latest) is None:
        raise HTTPException(503, snapshot.process.problem or "no frame has been measured yet")
    age_s = time.monotonic() - latest.arrived_s
    return Latest(
        **vars(revise_result(latest.result, snapshot.chain.frame_shortfall)),
        time=latest.time,
        age_s=age_s,
        simulated=snapshot.config.simulated,
    )


@router.get(
    "/{id}/frame.jpg", dependencies=READ_ACCESS, response_class=Response, responses=JPEG_RESPONSES
)
def get_annotated_frame(
    line: LinePath,
    patches: bool = False,
    close: Annotated[bool, Query(description="Only the band in which the chain runs.")] = False,
    max_px: Annotated[int | None, Query(ge=64)] = None,
) -> Response:
    """Returns the latest frame, annotated with its pins and spacings."""
    snapshot = line.snapshot
    caption = ""
    if (
        (latest := snapshot.worker.latest)
        and latest.result.valid
        and not snapshot.compute_signals().valid
    ):
        caption = f"OLD PICTURE from {latest.time:%Y-%m-%d %H:%M:%S} UTC"
    request = OverlayRequest(
        caption=caption,
        show_patches=patches,
        max_px=max_px,
        crop_to_chain=close,
        units=snapshot.config.file.chain.units,
        shortfall=snapshot.chain.frame_shortfall,
    )
    return create_jpeg_response(line.send_request(request))


@router.get("/{id}/events", dependencies=READ_ACCESS, response_class=EventSourceResponse)
async def stream_events(
    line: LinePath, request: Request, bearer: Bearer
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events: `state` each second, and each `alarm` change and `lap` as it comes."""
    event_id = line.feed.last_event_number
    state_due_s = 0.0
    while not request.app.state.is_stopping() and can_read(request, bearer):
        events = line.feed.get_events_after(event_id)
        for event_id, name, content in events:
            yield ServerSentEvent(id=str(event_id), event=name, data=content)
        if events or time.monotonic() >= state_due_s:
            state_due_s = time.monotonic() + _STATE_INTERVAL_S
            yield ServerSentEvent(event="state", data=_build_line_state(line))
        await asyncio.sleep(_EVENT_POLL_INTERVAL_S)
