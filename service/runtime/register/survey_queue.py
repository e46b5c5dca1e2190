"""Surveys uploaded videos one at a time. The queue is stored, so it outlives a restart."""

import hashlib
import logging
import shutil
import threading
import time
from contextlib import suppress
from datetime import datetime
from multiprocessing.connection import Connection
from pathlib import Path

from models.atomic_file import write_atomically
from service.config.asset import RegisteredChain
from service.config.handheld import HandheldConfig
from service.config.scale_inputs import ScaleInputs
from service.errors import USER_FACING_ERRORS, ConflictError, StoreError
from service.measurement.stored_survey import Reference, SurveyOutcome, survey_registered_chain
from service.parallel import SPAWN_CONTEXT, init_child_process
from service.runtime.register.chains import Register
from service.storage.surveys import StoredSurvey

_MAX_QUEUED_SURVEYS = 100
_MAX_REFERENCES = 4
_NICENESS = 12  # the lines have priority
_POLL_INTERVAL_S = 0.2
_RETRY_INTERVAL_S = 5.0
_STALL_TIMEOUT_S = 600.0  # without progress
_log = logging.getLogger(__name__)


def _run_survey(
    file: Path,
    survey: StoredSurvey,
    config: HandheldConfig,
    references: list[Reference],
    pipe: Connection,
) -> None:
    """Sends the progress as floats, and then a `SurveyOutcome` or an error message."""
    from camera.sources.repeats import DistinctFrames
    from camera.sources.video import VideoRecording  # keeps FFmpeg out of the server's own memory
    from models.detection.detector import Detector

    init_child_process(_NICENESS)
    try:
        recording = DistinctFrames(VideoRecording(file, survey.name))
        detector = Detector.from_file()
        pipe.send(
            survey_registered_chain(recording, detector, config, survey.id, references, pipe.send)
        )
    except USER_FACING_ERRORS as error:
        pipe.send(str(error))


class SurveyQueue:
    """Thread-safe. Each queued survey has its video in `directory`, named by its ID."""

    def __init__(self, register: Register, directory: Path) -> None:
        self._register = register
        self._repository = register.surveys
        self._directory = directory
        self._upload_lock = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._running: tuple[int, float] | None = None  # a survey's ID and progress
        self._thread = threading.Thread(target=self._run_queue, name="surveys", daemon=True)

    def start_thread(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """A survey that is running stays queued."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(_RETRY_INTERVAL_S)

    def list_surveys(self, chain_id: int) -> list[StoredSurvey]:
        """Returns the newest upload first."""
        surveys = self._repository.list_surveys(chain=chain_id)
        for survey in surveys:
            if (running := self._running) and (survey.id, survey.state) == (running[0], "queued"):
                survey.state = "running"
                survey.progress = running[1]
        return surveys[::-1]

    def add_video(
        self,
        chain: RegisteredChain,
        file: Path,
        name: str,
        recorded: datetime,
        scale: ScaleInputs,
        actor: str,
    ) -> StoredSurvey:
        """Copies `file` to the queue. Raises `ConflictError` if the chain has this video already."""
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        with self._upload_lock:
            for other in self._repository.list_surveys(chain=chain.id, digest=digest):
                if other.state in ("queued", "done"):
                    raise ConflictError(f"this video is survey {other.id} of this chain already")
            if len(self._repository.list_surveys(state="queued")) >= _MAX_QUEUED_SURVEYS:
                raise ConflictError(f"{_MAX_QUEUED_SURVEYS} videos are waiting: try again later")
            survey = StoredSurvey(
                id=self._repository.get_next_id(),
                chain=chain.id,
                time=recorded,
                name=name,
                actor=actor,
                digest=digest,
                scale=scale,
                state="queued",
            )
            self._copy_video(file, self._get_path(survey))
            with self._register.lock:
                if self._register.find_chain(chain.id) is None:
                    raise ConflictError(f"{chain.asset} has been deleted")
                self._repository.insert_survey(survey)
        self._wake.set()
        return survey

    def cancel_survey(self, survey: StoredSurvey) -> None:
        """Stops a queued or running survey, or takes a finished one out of the chain's history."""
        with self._register.lock:
            self._repository.save_state(survey.id, "cancelled")
            self._register.discard_prognosis(survey.chain)
        self._get_path(survey).unlink(missing_ok=True)

    def _get_path(self, survey: StoredSurvey) -> Path:
        # With the digest, a restored backup cannot pair a row with another upload's file.
        return self._directory / f"{survey.id}-{survey.digest}"

    def _copy_video(self, file: Path, path: Path) -> None:
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            # The database shares the disk.
            if file.stat().st_size > (max_bytes := shutil.disk_usage(self._directory).free // 2):
                raise StoreError(f"the data directory has room for only {max_bytes >> 20} MB")
            with write_atomically(path) as temporary_path:
                shutil.copyfile(file, temporary_path)
        except OSError as error:
            raise StoreError(f"the video cannot be kept: {error.strerror}") from error

    def _run_queue(self) -> None:
        while not self._is_closing:
            self._wake.clear()
            try:
                if survey := self._prepare_next_survey():
                    self._process_survey(survey)
                else:
                    self._wake.wait()
            except Exception:  # an error here must not stop the lines
                _log.exception("the survey queue failed; trying again")
                self._wake.wait(_RETRY_INTERVAL_S)

    def _prepare_next_survey(self) -> StoredSurvey | None:
        """Returns the oldest queued survey, and deletes the files that belong to none."""
        with self._upload_lock:
            queued = self._repository.list_surveys(state="queued")
            for path in set(self._directory.glob("*")) - set(map(self._get_path, queued)):
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        return next(iter(queued), None)

    def _process_survey(self, survey: StoredSurvey) -> None:
        self._running = survey.id, 0.0
        try:
            outcome = self._measure_video(survey)
            with self._register.lock:
                is_queued = self._repository.list_surveys(
                    id=survey.id, digest=survey.digest, state="queued"
                )
                if self._is_closing or not is_queued:
                    return
                if isinstance(outcome, str):
                    self._repository.save_state(survey.id, "failed", outcome)
                else:
                    self._repository.save_outcome(survey.id, outcome)
                    self._register.discard_prognosis(survey.chain)
        finally:
            self._running = None

    def _measure_video(self, survey: StoredSurvey) -> SurveyOutcome | str:
        """Returns the outcome, or why there is none."""
        path = self._get_path(survey)
        chain = self._register.find_chain(survey.chain)
        if chain is None or not path.exists():
            return "the video is gone, as after a restore: upload it again"
        try:
            config = HandheldConfig(chain.create_named_chain(), scale=survey.scale)
        except ValueError as error:
            return str(error)
        references = [
            Reference(other.result.numbering, links)
            for other, links in reversed(self._repository.list_results([chain.id])[chain.id])
            if other.result and other.result.loop_links
        ]
        pipe, child_end = SPAWN_CONTEXT.Pipe(duplex=False)
        arguments = path, survey, config, references[:_MAX_REFERENCES], child_end
        child = SPAWN_CONTEXT.Process(target=_run_survey, args=arguments, daemon=True)
        child.start()
        child_end.close()
        deadline_s = time.monotonic() + _STALL_TIMEOUT_S
        try:
            while not self._is_closing and path.exists() and time.monotonic() < deadline_s:
                if pipe.poll(_POLL_INTERVAL_S):
                    if isinstance(message := pipe.recv(), SurveyOutcome | str):
                        return message
                    self._running = survey.id, message
                    deadline_s = time.monotonic() + _STALL_TIMEOUT_S
        except EOFError:
            # A service manager signals all processes at once, and that is no failure of the video.
            self._wake.wait(_RETRY_INTERVAL_S)
        finally:
            child.kill()
            child.join()
            pipe.close()
        return "the process for the survey failed"
