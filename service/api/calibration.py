"""Routes that calibrate a running line. A calibration is tested on live frames before its use."""

import asyncio
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from camera.calibration import Calibration
from camera.sources.frame_table import write_frame
from service.api.access import READ_ACCESS, Admin
from service.api.dependencies import (
    JPEG_RESPONSES,
    LinePath,
    create_jpeg_response,
    describe_errors,
    wait_until_stored,
)
from service.api.jobs import IMAGE_BODY, ImageBody, JobSlot, get_detector
from service.api.pagination import Page
from service.api.recordings import fetch_raw_frame
from service.calibration import board_photos
from service.calibration.board import Board, BoardReport
from service.calibration.running_chain import ChainReport, calibrate_recording
from service.calibration.trial import Trial
from service.config.calibration import load_calibration, save_calibration
from service.config.line import LineConfig
from service.errors import ConflictError, InputError
from service.runtime import reconfiguration
from service.runtime.line import Line
from service.storage.calibrations import CalibrationSummary

_CHAIN_FRAME_COUNT = 30
_ID_PATTERN = r"^\w{1,16}$"
_CANDIDATE_FILE = "tried.json"

router = APIRouter(
    prefix="/lines/{id}/calibration", tags=["set-up"], responses=describe_errors(409, 415, 429)
)


class BoardQuery(BaseModel, allow_inf_nan=False):
    across: int = Field(ge=3, le=99, description="Inner corners.")
    down: int = Field(ge=3, le=99)
    square_mm: float = Field(ge=0.1, le=1000)
    marker_mm: float | None = Field(default=None, ge=0.1, le=1000, description="For ChArUco.")
    dictionary: str = Field(default="4X4_250", pattern=r"^\w{1,30}$")

    def to_board(self) -> Board:
        return Board((self.across, self.down), self.square_mm, self.marker_mm, self.dictionary)


class PhotoQuery(BoardQuery):
    plane: bool = Field(default=False, description="The board lies on the pins' faces.")
    name: str | None = Field(default=None, max_length=255, description="The photo's name.")


class Use(BaseModel, extra="forbid", allow_inf_nan=False):
    use: bool = Field(default=True, description="False only tests it, and keeps it for `use`.")


class BoardRequest(BoardQuery, Use):
    thickness_mm: float = Field(ge=-1000, le=1000)


class ChainRequest(Use):
    seconds: float = Field(default=10, ge=1, le=120, description="How long to sample the chain.")
    elongation_pct: float | None = Field(
        default=None, ge=0, le=10, description="Offset chain's wear, measured by hand; 0 if new."
    )


class Choice(BaseModel, extra="forbid"):
    calibration: str = Field(
        pattern=_ID_PATTERN, description="The ID of the last tried or a listed one."
    )
    insist: bool = Field(default=False, description="Also if it `differs`, or is `untried`.")


class Reversion(BaseModel, extra="forbid"):
    calibration: str | None = Field(
        default=None,
        pattern=_ID_PATTERN,
        description="The ID of a listed one that is not withdrawn; by default the one before.",
    )


class Tried(BaseModel):
    calibration: str = Field(description="Its ID.")
    trial: Trial


class BoardResult(BoardReport, Tried): ...


class ChainResult(ChainReport, Tried): ...


def _get_board_directory(line: Line) -> Path:
    return line.data_directory / "boards" / line.config.id


def _calibrate_from_frames(
    frames_directory: Path, config: LineConfig, elongation_pct: float | None
) -> tuple[Calibration, ChainReport]:
    detector = get_detector(config.file.model.weights)
    return calibrate_recording(frames_directory, detector, config.chain.pitch_mm, elongation_pct)


def _apply_calibration(line: Line, calibration: Calibration, actor: str, force: bool) -> Tried:
    trial = wait_until_stored(reconfiguration.apply_calibration(line, calibration, actor, force))
    return Tried(calibration=calibration.id, trial=trial)


def _try_candidate(line: Line, calibration: Calibration, actor: str, apply: bool) -> Tried:
    """Saves `calibration` for the route `use`, and tests it on live frames."""
    file = _get_board_directory(line) / _CANDIDATE_FILE
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    save_calibration(file, calibration)
    if apply:
        return _apply_calibration(line, calibration, actor, force=False)
    trial = reconfiguration.run_trial(line, replace(line.config, calibrated=calibration))
    return Tried(calibration=calibration.id, trial=trial)


@router.get("", dependencies=READ_ACCESS)
def list_calibrations(
    line: LinePath,
    limit: Annotated[int, Query(ge=1, le=5000)] = 5000,
    start: Annotated[int, Query(ge=0, description="`next` of the previous page.")] = 0,
) -> Page[CalibrationSummary]:
    """Lists every calibration that the line has used: the one in use, then the newest first."""
    items = line.calibrations.list_calibrations()
    end = start + limit
    return Page(items=items[start:end], next=end if end < len(items) else None)


@router.get("/photos")
def list_board_photos(actor: Admin, line: LinePath) -> board_photos.BoardPhotos:
    return board_photos.list_photos(_get_board_directory(line))


@router.post("/photos", openapi_extra=IMAGE_BODY)
async def add_board_photo(
    actor: Admin,
    line: LinePath,
    jobs: JobSlot,
    file: ImageBody,
    query: Annotated[PhotoQuery, Query()],
) -> board_photos.BoardPhotos:
    """Stores the image in the body, or else the camera's latest frame, if it shows the board."""
    photo = file if file.stat().st_size else (await asyncio.to_thread(fetch_raw_frame, line)).image
    name = query.name or f"taken at {datetime.now(UTC):%H:%M:%S} UTC"
    await jobs.run_job(
        board_photos.store_photo,
        _get_board_directory(line),
        photo,
        name,
        query.to_board(),
        query.plane,
    )
    return board_photos.list_photos(_get_board_directory(line))


@router.get("/photos/{photo}", response_class=Response, responses=JPEG_RESPONSES)
def get_board_thumbnail(actor: Admin, line: LinePath, photo: str) -> Response:
    return create_jpeg_response(board_photos.render_thumbnail(_get_board_directory(line), photo))


@router.delete("/photos/{photo}")
def remove_board_photo(actor: Admin, line: LinePath, photo: str) -> board_photos.BoardPhotos:
    board_photos.remove_photo(_get_board_directory(line), photo)
    return board_photos.list_photos(_get_board_directory(line))


@router.delete("/photos")
def clear_board_photos(actor: Admin, line: LinePath) -> board_photos.BoardPhotos:
    directory = _get_board_directory(line)
    for photo in board_photos.list_photos(directory).items:
        board_photos.remove_photo(directory, photo.id)
    return board_photos.list_photos(directory)


@router.post("")
async def calibrate_from_board(
    actor: Admin, line: LinePath, jobs: JobSlot, body: BoardRequest
) -> BoardResult:
    """Calibrates from the stored photos. If the trial is `good`, saves and applies the result."""
    calibration, report = await jobs.run_job(
        board_photos.calibrate_photos,
        _get_board_directory(line),
        body.to_board(),
        body.thickness_mm,
    )
    tried = await asyncio.to_thread(_try_candidate, line, calibration, actor, body.use)
    return BoardResult(**vars(report), **vars(tried))


@router.post("/chain")
async def calibrate_from_chain(
    actor: Admin, line: LinePath, jobs: JobSlot, body: ChainRequest
) -> ChainResult:
    """Calibrates from the running chain and its pitch. If the trial is `good`, applies the result."""
    if (line.config.chain.kind == "offset") != (body.elongation_pct is not None):
        raise InputError("elongation_pct is needed for offset chain, and only for that")
    with tempfile.TemporaryDirectory(prefix=".", dir=line.data_directory) as directory:
        for _ in range(_CHAIN_FRAME_COUNT):
            try:
                await asyncio.to_thread(lambda: write_frame(Path(directory), fetch_raw_frame(line)))
            except OSError as error:
                raise HTTPException(503, f"no frame can be kept: {error.strerror}") from error
            await asyncio.sleep(body.seconds / _CHAIN_FRAME_COUNT)
        calibration, report = await jobs.run_job(
            _calibrate_from_frames, Path(directory), line.config, body.elongation_pct
        )
    tried = await asyncio.to_thread(_try_candidate, line, calibration, actor, body.use)
    return ChainResult(**vars(report), **vars(tried))


@router.post("/use")
def use_calibration(actor: Admin, line: LinePath, body: Choice) -> Tried:
    """Tests the last tried calibration or a listed one, and applies it unless it is `wrong`.

    It withdraws no other, and a withdrawn calibration's laps count again.
    """
    file = _get_board_directory(line) / _CANDIDATE_FILE
    calibration = load_calibration(file) if file.exists() else None
    if calibration is None or calibration.id != body.calibration:
        calibration = line.calibrations.find_calibration(body.calibration)
    if calibration is None:
        raise ConflictError("that is not the calibration that was last tried: calibrate again")
    return _apply_calibration(line, calibration, actor, body.insist)


@router.post("/back")
def revert_calibration(actor: Admin, line: LinePath, body: Reversion | None = None) -> Tried:
    """Goes back to an earlier calibration. Those used since are withdrawn, with their laps."""
    outcome = reconfiguration.revert_calibration(line, (body or Reversion()).calibration, actor)
    calibration_id, trial = wait_until_stored(outcome)
    return Tried(calibration=calibration_id, trial=trial)
