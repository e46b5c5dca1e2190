"""Routes for raw frames: the latest one, and the recorder's recordings."""

import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from camera.frame import Frame
from camera.sources.images import encode_image
from service.api.access import READ_ACCESS, Admin, Operator
from service.api.dependencies import LinePath, describe_errors
from service.api.pagination import Page
from service.errors import ConflictError
from service.recording.recordings import MAX_RECORDING_S, Recording, list_recordings
from service.runtime.line import Line
from service.runtime.worker.requests import OpenRecordingsRequest, RawFrameRequest, RecordRequest

router = APIRouter(prefix="/lines/{id}", tags=["recordings"], dependencies=READ_ACCESS)


class RecordingRequest(BaseModel, extra="forbid"):
    seconds: float = Field(default=10, gt=0, le=MAX_RECORDING_S)
    fps: float = Field(default=10, gt=0, le=1000, description="The maximum frame rate.")


def fetch_raw_frame(line: Line) -> Frame:
    if (frame := line.send_request(RawFrameRequest())) is None:
        raise HTTPException(
            503, line.snapshot.process.problem or "the camera has sent no frame just now"
        )
    return frame


def _scan_recordings(line: Line) -> list[Recording]:
    """On disk, a recording in progress looks interrupted: only the worker knows the difference."""
    existing_names = {path.name for path in line.recordings_directory.glob("*")}
    ended_names = existing_names - set(line.send_request(OpenRecordingsRequest()) or [])
    return [
        recording
        if recording.name in ended_names
        else recording.model_copy(update={"finished": False, "problem": None})
        for recording in reversed(list_recordings(line.recordings_directory))
    ]


def _find_recording(line: LinePath, name: str) -> Recording:
    for recording in _scan_recordings(line):
        if recording.name == name:
            return recording
    raise HTTPException(404, f"line {line.config.id!r} has no recording {name!r}")


RecordingPath = Annotated[Recording, Depends(_find_recording)]


def _get_ended_directory(line: LinePath, recording: RecordingPath) -> Path:
    if not (recording.finished or recording.problem):
        raise ConflictError("this recording is still being made")
    return line.recordings_directory / recording.name


EndedDirectory = Annotated[Path, Depends(_get_ended_directory)]


@router.get("/frame.bmp", response_class=Response, responses={200: {"content": {"image/bmp": {}}}})
def get_raw_frame(line: LinePath) -> Response:
    """Returns the latest frame, unprocessed. The header `X-Frame` has its number."""
    frame = fetch_raw_frame(line)
    headers = {"X-Frame": str(frame.number)}
    return Response(encode_image(frame.image, ".bmp"), headers=headers, media_type="image/bmp")


@router.get("/recordings")
def get_recordings(line: LinePath) -> Page[Recording]:
    """Lists the recordings, newest first."""
    return Page(items=_scan_recordings(line), next=None)


@router.post("/recordings", responses=describe_errors(409))
def start_recording(actor: Operator, line: LinePath, body: RecordingRequest) -> Recording:
    """Starts a recording, which after `seconds` is `finished` or has a `problem`."""
    if (name := line.send_request(RecordRequest(body.seconds, body.fps))) is None:
        raise HTTPException(
            503, line.snapshot.process.problem or "the line's worker does not answer"
        )
    return _find_recording(line, name)


@router.get("/recordings/{name}")
def get_recording(recording: RecordingPath) -> Recording:
    return recording


@router.get(
    "/recordings/{name}/files.tar",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}, **describe_errors(409)},
)
def download_recording(directory: EndedDirectory) -> StreamingResponse:
    def generate_blocks() -> Iterator[bytes]:  # one file at a time: a recording can take gigabytes
        for file in sorted(filter(Path.is_file, directory.rglob("[!.]*"))):
            entry = tarfile.TarInfo(file.relative_to(directory.parent).as_posix())
            data = file.read_bytes()
            entry.size = len(data)
            entry.mtime = file.stat().st_mtime
            yield entry.tobuf() + data + bytes(-len(data) % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    return StreamingResponse(generate_blocks(), media_type="application/x-tar")


@router.delete("/recordings/{name}", status_code=204, responses=describe_errors(409))
def delete_recording(actor: Admin, line: LinePath, directory: EndedDirectory) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    line.write_audit_entry(actor, "recording_deleted", directory.name)
