"""Buffers a line's latest frames, and writes recordings in a background thread.

A few seconds at the full frame rate would take gigabytes, so the frames around an alarm are
subsampled to the rate that link counting needs. The line sets `Recorder.interval_s` from the
chain's speed.
"""

import errno
import logging
import math
import shutil
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from camera.frame import Frame
from camera.sources.frame_table import write_frame
from models.atomic_file import write_atomically
from service.alarms.lifecycle import Alarm
from service.config.line import LineConfig
from service.errors import USER_FACING_ERRORS, ConflictError
from service.measurement.hard_examples import HardExampleSampler
from service.measurement.results import Measurement
from service.recording import recordings
from service.recording.recordings import (
    RecordingCause,
    RecordingMetadata,
    RecordingProblem,
    compute_next_due_s,
)

_BUFFER = 48 * 2**20, 12  # its size in bytes, and its least number of frames
_SHORT_BUFFER = 32 * 2**20, 8
_MAX_BUFFER_FRAMES = 60
_POST_ALARM_S = 5.0
_MIN_POST_ALARM_S = 1.5  # for a later alarm in the same recording
_MIN_POST_ALARM_FRAMES = 4
_MAX_POST_ALARM_INTERVAL_S = 0.5
_MAX_QUEUED_FRAMES = 8  # beyond an alarm's; a slow disk drops frames instead of filling memory
_MAX_FRAME_GAP_S = 2.0  # as for a valid frame; a longer one means that the camera has stopped
_MAX_STATE_FILES = 6  # per recording
_HARD_EXAMPLES_PER_RECORDING = 20
_log = logging.getLogger(__name__)


@dataclass
class _Job:
    """A recording in progress. Times are on the monotonic clock."""

    directory: Path
    metadata: RecordingMetadata
    deadline_s: float = 0.0
    frames_left: int = 0
    interval_s: float = 0.0
    due_s: float = 0.0  # when the next frame is recorded
    queued_count: int = 0  # frames that the writer thread has yet to write
    has_dropped_frames: bool = False
    problem: RecordingProblem | None = None
    has_ended: bool = False  # it is closed, and all of its files have been written
    timer: threading.Timer | None = None  # ends it at `deadline_s`, even if no frame arrives

    @property
    def is_open(self) -> bool:
        return self.frames_left > 0 and time.monotonic() < self.deadline_s

    def can_add_alarm(self, cause: RecordingCause) -> bool:
        """A replay has fewer frames than the line, so it needs some from after the alarm."""
        return (
            self.metadata.cause == cause
            and self.frames_left >= _MIN_POST_ALARM_FRAMES
            and self.deadline_s - time.monotonic() >= _MIN_POST_ALARM_S
        )

    def abort_writing(self, error: OSError) -> None:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        self.problem = RecordingProblem.DISK_FULL if is_full else RecordingProblem.WRITE_FAILED
        self.frames_left = 0
        _log.warning("%s cannot be written: %s", self.directory, error.strerror)

    @property
    def is_aborted(self) -> bool:
        return self.problem in (RecordingProblem.DISK_FULL, RecordingProblem.WRITE_FAILED)


class Recorder:
    """Writes one line's recordings to subdirectories of `directory`. It is thread-safe."""

    def __init__(self, line: LineConfig, directory: Path) -> None:
        self.interval_s = 0.0  # between buffered frames
        self.has_short_buffer = False  # it saves memory, where a replay needs fewer frames
        self._line = line
        self._directory = directory
        self._due_s = 0.0
        self._buffer = deque[Frame]()
        self._last_frame_s = 0.0  # on the monotonic clock
        self._jobs: list[_Job] = []
        self._sampler = HardExampleSampler()
        self._hard_example_job: _Job | None = None
        self._writer = ThreadPoolExecutor(1)
        self._lock = threading.Lock()

    def apply_config(self, line: LineConfig) -> None:
        """Applies `line` and closes the open recordings, which contain the previous settings."""
        with self._lock:
            self._line = line
            self._hard_example_job = None
            for job in self._jobs:
                if job.is_open and job.metadata.cause == "requested":
                    job.problem = RecordingProblem.SETTINGS_CHANGED
                job.frames_left = 0
                self._writer.submit(self._end_job_if_done, job)

    def add_frame(self, frame: Frame, result: Measurement) -> None:
        """Adds `frame` to the buffer, the open recordings and the hard examples, where it is due."""
        with self._lock:
            buffer = self._buffer
            self._last_frame_s = time.monotonic()
            # An interval rounded up to whole frames could equal one pitch, which aliases the count.
            elapsed_s = frame.arrived_s - buffer[-1].arrived_s if buffer else math.inf
            if frame.arrived_s >= self._due_s or elapsed_s >= self.interval_s:
                self._due_s = compute_next_due_s(self._due_s, frame.arrived_s, self.interval_s)
                buffer.append(frame)
                while len(buffer) > _compute_buffer_length(frame, self.has_short_buffer):
                    buffer.popleft()
            self._jobs = [job for job in self._jobs if not job.has_ended]
            for job in self._jobs:
                if not job.is_open or frame.arrived_s < job.due_s:
                    continue
                if job.queued_count < 2 * _compute_buffer_length(frame) + _MAX_QUEUED_FRAMES:
                    job.frames_left -= 1
                    self._enqueue_frame(job, frame)
                else:
                    job.has_dropped_frames = True
        if self._line.file.recorder.disk_mb and self._sampler.select_frame(frame, result):
            self._writer.submit(self._write_hard_example, frame)

    def list_unfinished(self) -> list[str]:
        """Returns the names of the recordings that are still being written."""
        return [job.directory.name for job in self._jobs if not job.has_ended]

    def start_recording(self, duration_s: float, fps: float) -> str:
        """Starts a recording of at most `fps` frames per second, and returns its name."""
        if not self._buffer:
            raise ConflictError("the camera has sent no frame yet")
        frame_count = math.ceil(duration_s * fps)
        job = self._create_job("requested", frame_count * self._buffer[-1].image.nbytes)
        job.frames_left = frame_count
        job.interval_s = 1 / fps
        with self._lock:
            self._open_job(job, duration_s)
        return job.directory.name

    def record_alarms(self, alarms: list[Alarm], state: bytes) -> None:
        """Records the frames before and after `alarms`, with the line's serialized `state`.

        Alarms are added to an open recording with the same cause, unless it is about to end.
        """
        cause: RecordingCause = (
            "fault" if all(alarm.severity == "fault" for alarm in alarms) else "alarm"
        )
        job = next((job for job in self._jobs if job.can_add_alarm(cause)), None)
        if job := job or self._start_alarm_job(cause, _MAX_STATE_FILES * len(state)):
            try:
                if (alarm_count := len(job.metadata.alarms)) < _MAX_STATE_FILES:
                    state_name = recordings.STATE_FILE_PATTERN.replace("*", str(alarm_count))
                    with write_atomically(job.directory / state_name) as temporary_path:
                        temporary_path.write_bytes(state)
                job.metadata.alarms += alarms
                recordings.save_metadata(job.directory, job.metadata)
            except OSError as error:
                job.abort_writing(error)

    def _start_alarm_job(self, cause: RecordingCause, state_bytes: int) -> _Job | None:
        """Starts a recording with the buffered frames. Returns None if there are none."""
        with self._lock:
            frames = list(self._buffer)
        if not frames:
            return None
        newest = frames[-1]
        post_alarm_count = _compute_buffer_length(newest)
        frame_bytes = (len(frames) + post_alarm_count) * newest.image.nbytes
        job = self._create_job(cause, frame_bytes + state_bytes)
        job.frames_left = post_alarm_count
        job.interval_s = min(self.interval_s, _MAX_POST_ALARM_INTERVAL_S)
        with self._lock:
            # These arrived while the directory was being created.
            frames += [frame for frame in self._buffer if frame.arrived_s > newest.arrived_s]
            for frame in frames:
                self._enqueue_frame(job, frame)
            job.due_s = 0.0
            self._open_job(job, _POST_ALARM_S)
        return job

    def _open_job(self, job: _Job, duration_s: float) -> None:
        """Lets `job` take new frames for `duration_s`. The caller holds the lock."""
        job.deadline_s = time.monotonic() + duration_s
        job.timer = threading.Timer(duration_s, self._expire_job, [job])
        job.timer.daemon = True
        job.timer.start()
        self._jobs.append(job)

    def _expire_job(self, job: _Job) -> None:
        job.deadline_s = min(job.deadline_s, time.monotonic())  # in case the timer is early
        self._end_job_if_done(job)

    def _end_job_if_done(self, job: _Job) -> None:
        """Marks a closed recording as finished or incomplete, once its frames are written."""
        with self._lock:
            if job.is_open or job.queued_count or job.timer is None:
                return
            job.timer.cancel()
            job.timer = None
            if job.frames_left and not job.problem:  # its time is over
                is_camera_silent = job.deadline_s - self._last_frame_s > _MAX_FRAME_GAP_S
                if job.has_dropped_frames:
                    job.problem = RecordingProblem.DISK_TOO_SLOW
                elif is_camera_silent and job.metadata.cause == "requested":
                    job.problem = RecordingProblem.CAMERA_STOPPED
        recordings.mark_ended(job.directory, job.problem)
        job.has_ended = True

    def _create_job(self, cause: RecordingCause, size_bytes: int) -> _Job:
        """Frees `size_bytes`, plus what the open recordings still need, and creates a recording."""
        line = self._line
        metadata = recordings.create_metadata(line, cause)
        pending_count = sum(job.frames_left + job.queued_count for job in self._jobs if job.is_open)
        size_bytes += pending_count * self._buffer[-1].image.nbytes
        budget_bytes = line.file.recorder.disk_mb << 20
        recordings.evict_recordings(
            self._directory, budget_bytes, cause, size_bytes, self.list_unfinished()
        )
        directory = self._directory / f"{metadata.time:%Y%m%dT%H%M%S.%f}"[:-3]
        try:
            if cause != "doubtful":  # each of those frames is complete in itself
                recordings.mark_in_progress(directory)
            recordings.create_recording(directory, line, metadata)
        except FileExistsError:
            raise ConflictError("another recording has begun in the same millisecond") from None
        except OSError as error:  # without its metadata it would never be listed or evicted
            shutil.rmtree(directory, ignore_errors=True)
            raise ConflictError(f"the recording cannot be written: {error.strerror}") from error
        return _Job(directory, metadata)

    def _enqueue_frame(self, job: _Job, frame: Frame) -> None:
        """Passes `frame` to the writer thread. The caller holds the lock."""
        job.due_s = compute_next_due_s(job.due_s, frame.arrived_s, job.interval_s)
        job.queued_count += 1
        self._writer.submit(self._write_frame, job, frame)

    def _write_frame(self, job: _Job, frame: Frame) -> None:
        try:
            if not job.is_aborted:
                write_frame(job.directory / recordings.FRAMES_DIRECTORY, frame)
        except OSError as error:
            job.abort_writing(error)
        with self._lock:
            job.queued_count -= 1
        self._end_job_if_done(job)

    def _write_hard_example(self, frame: Frame) -> None:
        job = self._hard_example_job
        try:
            if not (job and job.frames_left and job.directory.exists()):
                size_bytes = _HARD_EXAMPLES_PER_RECORDING * frame.image.nbytes
                job = self._hard_example_job = self._create_job("doubtful", size_bytes)
                job.frames_left = _HARD_EXAMPLES_PER_RECORDING
            job.frames_left -= 1
            write_frame(job.directory / recordings.FRAMES_DIRECTORY, frame)
        except (OSError, *USER_FACING_ERRORS) as error:
            _log.info("%s: a hard example is not recorded: %s", self._line.id, error)


def _compute_buffer_length(frame: Frame, is_short: bool = False) -> int:
    """Returns how many frames of this size are recorded before an alarm, and again after it."""
    size_bytes, min_count = _SHORT_BUFFER if is_short else _BUFFER
    return min(max(size_bytes // frame.image.nbytes, min_count), _MAX_BUFFER_FRAMES)
