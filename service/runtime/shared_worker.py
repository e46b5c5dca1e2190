"""Gives a second run in a camera's image, served as a line of its own, the first line's worker."""

import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from service.config.line import LineConfig
from service.runtime.status import ProcessStatus
from service.runtime.supervisor import Supervisor
from service.runtime.worker.process import Report, Strand
from service.runtime.worker.requests import Request

_MAX_QUEUED_REPORTS = 8


class SharedWorker:
    """Has the interface that a line uses of `Supervisor`, without control of the process."""

    def __init__(self, owner: Supervisor, config: LineConfig, recordings_directory: Path) -> None:
        self._owner = owner
        self._reports = deque[Report]()
        self._wakeup = threading.Event()
        strand = Strand(config, recordings_directory)
        self._strand_index = owner.add_strand(strand, self._enqueue_report)

    @property
    def status(self) -> ProcessStatus:
        return self._owner.status._replace(is_outdated=False)

    def submit_request[T](self, request: Request[T]) -> Future[T | None]:
        return self._owner.submit_request(request, self._strand_index)

    def send_request[T](self, request: Request[T]) -> T | None:
        return self._owner.send_request(request, self._strand_index)

    def apply_config(self, config: LineConfig) -> bool:
        return self._owner.apply_config(config, self._strand_index)

    def cancel_wait(self) -> None:
        self._wakeup.set()

    def receive_report(self, timeout_s: float) -> Report | None:
        if not self._reports:
            self._wakeup.wait(timeout_s)
        self._wakeup.clear()
        return self._reports.popleft() if self._reports else None

    def restart_worker(self, problem: str) -> None:
        """Does nothing: the owner's line still needs the worker."""

    def stop_worker(self) -> None:
        """Does nothing: the owner's line stops the worker."""

    def _enqueue_report(self, report: Report) -> None:
        if len(self._reports) < _MAX_QUEUED_REPORTS:  # a stuck line must not block the owner's
            self._reports.append(report)
            self._wakeup.set()


type Worker = Supervisor | SharedWorker
