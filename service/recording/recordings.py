"""The recording format and the disk budget of a line's recordings.

A recording is a directory with everything that is needed to measure its frames again: the frames,
the line's file and calibration, custom weights, and the state in which each alarm was raised.
"""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum
from pathlib import Path
from typing import Literal

import tomlkit
from pydantic import BaseModel, Field

from models.weights import compute_weights_id
from service.alarms.lifecycle import Alarm
from service.config.calibration import save_calibration
from service.config.documents import read_document
from service.config.line import LineConfig, load_line
from service.errors import ConflictError

RecordingCause = Literal["alarm", "fault", "doubtful", "requested"]
FRAMES_DIRECTORY = "frames"
LINE_FILENAME = "line.toml"
METADATA_FILENAME = "recording.json"
STATE_FILE_PATTERN = "state-*.npz"
MAX_RECORDING_S = 6 * 3600  # a heavy chain's lap can take an hour
_CALIBRATION_FILE = "line.calibration.json"
_EVICTION_ORDER: list[RecordingCause] = ["doubtful", "fault", "requested", "alarm"]
_HARD_EXAMPLE_FRACTION = 0.25  # of the budget, for recordings with the cause "doubtful"
_MIN_FREE_BYTES = 2**30  # reserved for the database
# A hidden, empty file, which a full disk still lets the recorder rename or delete.
_MARKER_PREFIX = ".incomplete-"


class RecordingProblem(Enum):
    """Why a recording lacks frames. The member's name is stored, in the marker file's name."""

    INTERRUPTED = "the worker or the service stopped during it"
    DISK_FULL = "the disk became full"
    WRITE_FAILED = "a file could not be written"
    DISK_TOO_SLOW = "the disk was too slow for its frame rate"
    CAMERA_STOPPED = "the camera stopped sending frames"
    SETTINGS_CHANGED = "the line's settings changed during it"


# The field names are the keys of recording.json and of the REST API.
class RecordingMetadata(BaseModel):
    line: str
    time: datetime
    cause: RecordingCause
    weights: str = Field(description="The ID of the detector's weights at the time of recording.")
    alarms: list[Alarm] = []


class Recording(RecordingMetadata):
    name: str
    frames: int
    bytes: int
    finished: bool = Field(default=True, description="It has ended, and lacks no frame.")
    problem: RecordingProblem | None = Field(
        default=None, description="Why it has ended without being finished."
    )


def create_metadata(line: LineConfig, cause: RecordingCause) -> RecordingMetadata:
    """Returns the metadata of a recording that starts now."""
    weights = compute_weights_id(line.file.model.weights)
    return RecordingMetadata(line=line.id, time=datetime.now(UTC), cause=cause, weights=weights)


def save_metadata(directory: Path, metadata: RecordingMetadata) -> None:
    """Replaces recording.json atomically."""
    temporary_file = directory / ".draft"
    temporary_file.write_text(metadata.model_dump_json(indent=1), "utf-8")
    temporary_file.replace(directory / METADATA_FILENAME)


def create_recording(directory: Path, line: LineConfig, metadata: RecordingMetadata) -> None:
    """Creates a recording without frames. Its line file has the frames as `camera.source`."""
    (directory / FRAMES_DIRECTORY).mkdir(parents=True)
    tables = line.file.model_dump(
        mode="json", exclude_none=True, include={"chain", "limits", "mark", "bay", "surface"}
    )
    tables |= {"calibration": {"file": _CALIBRATION_FILE}, "camera": {"source": FRAMES_DIRECTORY}}
    for table, settings in ("model", line.file.model), ("surface", line.file.surface):
        if settings and settings.weights:
            shutil.copyfile(settings.weights, directory / f"{table}.safetensors")
            tables.setdefault(table, {})["weights"] = f"{table}.safetensors"
    (directory / LINE_FILENAME).write_text(tomlkit.dumps(tables), "utf-8")
    if line.calibrated:
        save_calibration(directory / _CALIBRATION_FILE, line.calibrated)
    else:
        (directory / _CALIBRATION_FILE).write_text("{}\n")
    save_metadata(directory, metadata)


def mark_in_progress(directory: Path) -> None:
    """Marks the recording as interrupted, which it is unless `mark_ended` follows."""
    directory.mkdir(parents=True)
    _get_marker_path(directory, RecordingProblem.INTERRUPTED).touch()


def mark_ended(directory: Path, problem: RecordingProblem | None) -> None:
    marker_path = _get_marker_path(directory, RecordingProblem.INTERRUPTED)
    with suppress(OSError):  # the recording then stays marked as interrupted
        if problem:
            marker_path.rename(_get_marker_path(directory, problem))
        else:
            marker_path.unlink()


def _get_marker_path(directory: Path, problem: RecordingProblem) -> Path:
    return directory / f"{_MARKER_PREFIX}{problem.name.lower()}"


def _read_problem(directory: Path) -> RecordingProblem | None:
    # INTERRUPTED is first, so a concurrent rename cannot hide both markers.
    marked = (
        problem for problem in RecordingProblem if _get_marker_path(directory, problem).exists()
    )
    return next(marked, None)


def load_recording(directory: Path) -> tuple[LineConfig, RecordingMetadata]:
    metadata = read_document(directory / METADATA_FILENAME, RecordingMetadata, json.loads)
    return load_line(directory / LINE_FILENAME), metadata


def list_recordings(directory: Path) -> list[Recording]:
    """Returns the readable recordings in `directory`, oldest first."""
    recordings = []
    for metadata_file in sorted(directory.glob(f"*/{METADATA_FILENAME}")):
        with suppress(OSError, ValueError):  # being deleted, or edited by a user
            metadata = RecordingMetadata.model_validate_json(metadata_file.read_bytes())
            problem = _read_problem(metadata_file.parent)
            files = list(metadata_file.parent.rglob("[!.]*"))
            count = sum(file.suffix == ".bmp" for file in files)
            size = sum(file.stat().st_size for file in files)
            name = metadata_file.parent.name
            recordings.append(
                Recording(
                    **vars(metadata),
                    name=name,
                    frames=count,
                    bytes=size,
                    finished=not problem,
                    problem=problem,
                )
            )
    return recordings


def compute_next_due_s(due_s: float, arrived_s: float, interval_s: float) -> float:
    """Returns the time from which to record the frame after the one that arrived at `arrived_s`.

    The mean interval is `interval_s` even if the arrival times jitter.
    """
    return max(due_s + interval_s, arrived_s + interval_s / 2)


def require_free_space(directory: Path, size_bytes: int) -> None:
    """Checks that the disk on which `directory` will be created has `size_bytes` free."""
    existing_parent = next(filter(Path.exists, directory.absolute().parents))
    if size_bytes > shutil.disk_usage(existing_parent).free:
        raise ConflictError(f"the disk has no room for a recording of {size_bytes >> 20} MB")


def evict_recordings(
    directory: Path,
    budget_bytes: int,
    cause: RecordingCause,
    size_bytes: int,
    in_use: Collection[str],
) -> None:
    """Deletes recordings until a new one of `size_bytes` fits the budget and the disk.

    They go in `_EVICTION_ORDER`, oldest first. Those of a higher priority than `cause` and those
    named in `in_use` are kept. If deleting the others would not suffice, it deletes none and raises.
    """
    priority = _EVICTION_ORDER.index
    directory.mkdir(parents=True, exist_ok=True)
    recordings = list_recordings(directory)
    used_bytes = sum(recording.bytes for recording in recordings)
    free_bytes = shutil.disk_usage(directory).free - _MIN_FREE_BYTES
    excess_bytes = size_bytes - min(budget_bytes - used_bytes, free_bytes)
    if cause == "doubtful":
        used_bytes = sum(recording.bytes for recording in recordings if recording.cause == cause)
        quota_bytes = int(_HARD_EXAMPLE_FRACTION * budget_bytes)
        excess_bytes = max(excess_bytes, used_bytes + size_bytes - quota_bytes)
    evictable = [
        recording
        for recording in recordings
        if priority(recording.cause) <= priority(cause) and recording.name not in in_use
    ]
    if excess_bytes > sum(recording.bytes for recording in evictable):
        raise ConflictError(
            f"there is no room for a recording of {size_bytes >> 20} MB: "
            "delete some, or raise recorder.disk_mb, or free some of the disk"
        )
    for recording in sorted(evictable, key=lambda recording: priority(recording.cause)):
        if excess_bytes > 0:
            shutil.rmtree(directory / recording.name, ignore_errors=True)
            excess_bytes -= recording.bytes
