"""Starts a camera's worker process, receives its reports, and replaces it when it fails."""

import logging
import math
import multiprocessing
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING

from service.config.line import LineConfig
from service.parallel import SPAWN_CONTEXT
from service.runtime.status import ProcessStatus
from service.runtime.worker.process import Report, Strand, run_worker
from service.runtime.worker.requests import Request, SettingsRequest
from service.runtime.worker_client import WorkerClient

if TYPE_CHECKING:  # Windows has no fork server
    from multiprocessing.context import ForkServerContext, SpawnContext

_START_TIMEOUT_S = 90.0  # to load the networks, also on a GPU
_REPORT_TIMEOUT_S = 8.0
_PARTIAL_REPORT_TIMEOUT_S = 2  # or a worker that stops within a report would block its line
_FRAME_TIMEOUT_S = 20.0  # some drivers find a disconnected camera only from a new process
_RESPONSE_TIMEOUT_S = 4.0  # includes the wait behind other clients' requests
_EXIT_TIMEOUT_S = 2.0
_FAILED_EXIT_TIMEOUT_S = 0.2
# The delay lets a driver release the camera, and lets a PLC see that measuring has stopped.
_MIN_RESTART_DELAY_S = 1.5
_MAX_RESTART_DELAY_S = 10.0
_STARTING = "the worker is starting"
_START_INTERVAL_S = 0.8  # between the first workers of a station's cameras
_MAX_START_DELAY_S = 10.0  # within the time that a line allows for its first frame
_log = logging.getLogger(__name__)


type ProcessContext = SpawnContext | ForkServerContext


def select_process_context(camera_count: int) -> ProcessContext:
    """Several workers are forked from one server, which saves each its start-up and 60 MB."""
    if camera_count < 2 or sys.platform != "linux":
        return SPAWN_CONTEXT
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "service.runtime.worker.preload"])
    return context


def list_start_delays_s(camera_count: int) -> list[float]:
    """Starting a worker takes much CPU time. If all started at once, frames would time out."""
    interval_s = min(_START_INTERVAL_S, _MAX_START_DELAY_S / max(camera_count, 1))
    return [index * interval_s for index in range(camera_count)]


class Supervisor:
    """`receive_report`, `restart_worker` and `stop_worker` belong to the line's thread.

    The other methods are thread-safe. A `strand_index` is 0 for the line that owns the camera, or
    a result of `add_strand`.
    """

    def __init__(
        self,
        config: LineConfig,
        lane_count: int,
        recordings_directory: Path,
        gpu_endpoint: socket.socket | None = None,
        context: ProcessContext = SPAWN_CONTEXT,
        start_delay_s: float = 0.0,
    ) -> None:
        """`gpu_endpoint` leads to the station's GPU process. It is None on a host without CUDA."""
        self._context = context
        self._gpu_endpoint = gpu_endpoint
        self._config = config
        self._lane_count = lane_count
        self._strands = [Strand(config, recordings_directory)]
        self._report_handlers = list[Callable[[Report], None]]()  # of strands 1 and up
        self._process: BaseProcess | None = None
        self._client: WorkerClient | None = None  # set by the first report: see `_handle_reports`
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._start_at_s = time.monotonic() + start_delay_s
        self._restart_delay_s = 0.0
        self._report_deadline_s = self._frame_deadline_s = math.inf
        self._restart_count = 0
        self._is_outdated = False
        self._problem: str | None = _STARTING

    @property
    def status(self) -> ProcessStatus:
        pid = process.pid if (process := self._process) else None
        return ProcessStatus(pid, self._restart_count, self._problem, self._is_outdated)

    def add_strand(self, strand: Strand, on_report: Callable[[Report], None]) -> int:
        """Adds another line in the same image, and returns its index. Call it before the start."""
        self._strands.append(strand)
        self._report_handlers.append(on_report)
        return len(self._strands) - 1

    def submit_request[T](
        self, request: Request[T], strand_index: int = 0, deadline_s: float = math.inf
    ) -> Future[T | None]:
        """Returns the future response, which is None if no worker is ready."""
        if client := self._client:
            return client.submit_request(request, strand_index, deadline_s)
        future = Future[T | None]()
        future.set_result(None)
        return future

    def send_request[T](self, request: Request[T], strand_index: int = 0) -> T | None:
        """Waits for the response. Returns None on a timeout, or if no worker is ready."""
        future = self.submit_request(request, strand_index, time.monotonic() + _RESPONSE_TIMEOUT_S)
        with suppress(TimeoutError):
            return future.result(_RESPONSE_TIMEOUT_S)
        return None

    def apply_config(self, config: LineConfig, strand_index: int = 0) -> bool:
        """Returns True if the worker continues with `config`, and False if it will be replaced."""
        previous, recordings_directory = self._strands[strand_index]
        self._strands[strand_index] = Strand(config, recordings_directory)
        continues = not config.should_restart_worker(previous) and bool(
            self.send_request(SettingsRequest(config), strand_index)
            or config.geometry == previous.geometry
        )
        if not continues:
            self._is_outdated = True
        return continues

    def cancel_wait(self) -> None:
        """Makes the current or the next `receive_report` return without waiting."""
        with suppress(BlockingIOError):  # earlier wake-ups are still unread
            self._wakeup_writer.send(b"\0")

    def receive_report(self, timeout_s: float) -> Report | None:
        """Returns the next report of strand 0. Starts or replaces the worker where necessary."""
        self._start_worker_if_due()
        pipes = [self._reports] if self._process else []
        ready = wait([self._wakeup_reader, *pipes], timeout_s)
        if self._wakeup_reader in ready:
            self._wakeup_reader.recv(4096)
        if not self._process:
            return None
        if self._reports not in ready:
            if time.monotonic() > self._report_deadline_s:
                self.restart_worker("the worker hung")
            return None
        try:
            reports: list[Report] = self._reports.recv()
        except BlockingIOError:
            self.restart_worker("the worker hung")
            return None
        except (EOFError, OSError):
            self.restart_worker("the worker ended unexpectedly")
            return None
        self._handle_reports(*reports)
        return reports[0]

    def restart_worker(self, problem: str) -> None:
        """Stops the worker. The next one starts after a delay that grows with each failure."""
        _log.warning("%s: %s; starting another worker", self._config.id, problem)
        self._problem = problem
        self._restart_count += 1
        self.stop_worker(_FAILED_EXIT_TIMEOUT_S)
        delay_s = 2 * self._restart_delay_s + _MIN_RESTART_DELAY_S
        self._restart_delay_s = min(delay_s, _MAX_RESTART_DELAY_S)
        self._start_at_s = time.monotonic() + self._restart_delay_s

    def stop_worker(self, timeout_s: float = _EXIT_TIMEOUT_S) -> None:
        """Terminates the worker, and kills it if it has not exited after `timeout_s`."""
        if process := self._process:
            process.terminate()
            process.join(timeout_s)
            process.kill()
            process.join(_EXIT_TIMEOUT_S)
            self._reports.close()
            self._process = self._client = None

    def _handle_reports(self, report: Report, *shared_reports: Report) -> None:
        for on_report, shared_report in zip(self._report_handlers, shared_reports, strict=True):
            on_report(shared_report)
        now_s = time.monotonic()
        self._report_deadline_s = now_s + _REPORT_TIMEOUT_S
        self._problem = report.problem
        if report.measured or not self._client:
            self._frame_deadline_s = now_s + _FRAME_TIMEOUT_S
        if report.measured:
            self._restart_delay_s = 0.0
        # Until its first report the worker is loading its networks, and reads no requests.
        self._client = self._client or WorkerClient(self._requests)
        if now_s > self._frame_deadline_s and not self._config.simulated:
            self.restart_worker(report.problem or "the camera sends no frames")
        elif self._client.is_unresponsive:
            self.restart_worker("the worker stopped sending images")

    def _start_worker_if_due(self) -> None:
        if self._is_outdated:
            self.stop_worker()
            self._is_outdated = False
            self._problem = _STARTING
        if not self._process and time.monotonic() >= self._start_at_s:
            try:
                self._start_worker()
            except OSError as error:
                self.restart_worker(f"no worker can be started: {error.strerror}")
            except EOFError:
                self.restart_worker("no worker can be started: the fork server has ended")

    def _start_worker(self) -> None:
        self._reports, child_reports = self._context.Pipe()
        with socket.socket(fileno=os.dup(self._reports.fileno())) as reports_socket:
            timeval = struct.pack("ll", _PARTIAL_REPORT_TIMEOUT_S, 0)
            reports_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self._requests, child_requests = self._context.Pipe()
        arguments = (
            self._strands,
            self._lane_count,
            self._gpu_endpoint,
            child_reports,
            child_requests,
        )
        process = self._context.Process(target=run_worker, args=arguments, daemon=True)
        with child_reports, child_requests:
            process.start()
        self._process = process
        self._report_deadline_s = time.monotonic() + _START_TIMEOUT_S
