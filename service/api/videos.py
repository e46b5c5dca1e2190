"""The route that surveys an uploaded video in a separate process, and streams its progress."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import BaseModel, Field

from camera.sources.repeats import DistinctFrames
from models.detection.detector import Detector
from service.api.access import Operator
from service.api.dependencies import NameQuery, describe_errors
from service.api.handheld import HandheldQuery
from service.api.jobs import NICENESS
from service.api.uploads import STALL_TIMEOUT_S, spool_body
from service.config.handheld import HandheldConfig
from service.config.units import Units
from service.errors import USER_FACING_ERRORS
from service.measurement.report import render_report
from service.measurement.survey import survey_files
from service.measurement.survey_result import ChainSurvey
from service.parallel import SPAWN_CONTEXT, init_child_process

MAX_VIDEO_BYTES = 4 * 2**30
_POLL_INTERVAL_S = 0.25
_VIDEO_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}

router = APIRouter(tags=["pictures"], responses=describe_errors(415, 429, 507))


class SurveyStep(BaseModel):
    """The last step has either `survey` or `problem`."""

    progress: float = Field(description="From 0 to 1.")
    problem: str | None = None
    survey: ChainSurvey | None = None
    worst_jpeg: str | None = Field(default=None, description="The worst link, in base64.")
    report_html: str | None = None


async def _receive_video(
    request: Request, actor: Operator, config: HandheldQuery
) -> AsyncIterator[Path]:
    """Yields the body as a temporary file. `config` is a parameter so that it is validated first."""
    lock: asyncio.Lock = request.app.state.survey_lock
    if lock.locked():
        raise HTTPException(429, "another video is being surveyed", {"Retry-After": "10"})
    async with lock, spool_body(request) as file:
        yield file


def _run_survey(
    file: Path, name: str, config: HandheldConfig, units: Units, steps: Connection
) -> None:
    from camera.sources.video import VideoRecording  # keeps FFmpeg out of the server's own memory

    init_child_process(NICENESS)
    try:
        surveyed = survey_files(
            DistinctFrames(VideoRecording(file, name)), Detector.from_file(), config, steps.send
        )
        jpeg = surveyed.render_worst_link(units)
        final_step = SurveyStep(
            progress=1,
            survey=surveyed.result,
            worst_jpeg=base64.b64encode(jpeg).decode() if jpeg else None,
            report_html=render_report(surveyed, jpeg, name, units),
        )
    except USER_FACING_ERRORS as error:
        final_step = SurveyStep(progress=1, problem=str(error))
    steps.send(final_step)


def _receive_latest_step(steps: Connection) -> SurveyStep:
    """`steps` carries progress values as floats, and then one final `SurveyStep`."""
    step = None
    with suppress(EOFError):
        while not isinstance(step, SurveyStep) and steps.poll(
            STALL_TIMEOUT_S if step is None else 0
        ):
            step = steps.recv()
    if step is None:
        return SurveyStep(progress=1, problem="the process for the survey failed")
    return step if isinstance(step, SurveyStep) else SurveyStep(progress=step)


@router.post("/survey", openapi_extra=_VIDEO_BODY)
async def survey_uploaded_video(
    file: Annotated[Path, Depends(_receive_video)],
    config: HandheldQuery,
    name: NameQuery = "video",
    units: Units = "metric",
) -> AsyncIterator[SurveyStep]:
    """Surveys a hand-held video like `pinpitch survey`. Streams JSON Lines."""
    steps, child_end = SPAWN_CONTEXT.Pipe(duplex=False)
    child = SPAWN_CONTEXT.Process(
        target=_run_survey, args=(file, name, config, units, child_end), daemon=True
    )
    child.start()
    child_end.close()
    try:
        while True:
            yield (step := await asyncio.to_thread(_receive_latest_step, steps))
            if step.survey or step.problem:
                return
            await asyncio.sleep(_POLL_INTERVAL_S)
    finally:
        child.kill()
