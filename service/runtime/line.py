"""A running line: its thread, and the interface through which all other threads use it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Concatenate

from service.config.changes import SettingChange
from service.config.line import LineConfig
from service.runtime.command_queue import CommandQueue
from service.runtime.feed import Feed
from service.runtime.history import Stored
from service.runtime.plans import FirstLimit
from service.runtime.runner import LineRunner
from service.runtime.shared_worker import Worker
from service.runtime.snapshot import Snapshot
from service.runtime.worker.requests import Request
from service.storage.records import AuditEntry
from service.storage.store import Store, get_recordings_directory

_MAX_STEP_INTERVAL_S = 0.3  # a worker's heartbeats come sooner
_log = logging.getLogger(__name__)


class Line:
    """Thread-safe. Only the line's own thread uses its `LineRunner`.

    Other threads read `snapshot` and the repositories, such as `records` and `laps`, and change the line through
    `execute_command`.
    """

    def __init__(
        self, config: LineConfig, store: Store, worker: Worker, feeds: dict[str, Feed]
    ) -> None:
        """`feeds` is shared by all served lines, each of which adds its own."""
        self._runner = LineRunner(config, store, worker, feeds)
        self.feed = self._runner.feed
        self.records = self._runner.history.records
        self.laps = self._runner.history.laps
        self.work_states = self._runner.history.work_states
        self.calibrations = self._runner.history.calibrations
        self.data_directory = store.directory
        self.recordings_directory = get_recordings_directory(store.directory, config.store_key)
        self.served_line_ids = feeds.keys()
        self.config_lock = threading.Lock()  # serializes callers' edits of the line's files
        self.work_lock = threading.RLock()  # serializes changes of the work log
        self.database = store.database
        self._worker = worker
        self._commands = CommandQueue[LineRunner](config.id, worker.cancel_wait)
        # Not commands: a PLC may write on every scan, so this queue has to be bounded.
        self._running_inputs = deque[tuple[bool, float]](maxlen=100)
        self._last_running_input: bool | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=config.id, daemon=True)

    @property
    def snapshot(self) -> Snapshot:
        return self.feed.snapshot

    @property
    def config(self) -> LineConfig:
        return self.snapshot.config

    @property
    def store_problem(self) -> str | None:
        return self.database.problem

    def start_thread(self) -> None:
        self._thread.start()

    def stop_thread(self) -> None:
        self._stopping.set()
        self._worker.cancel_wait()
        self._thread.join()

    def execute_command[**P, T](
        self, command: Callable[Concatenate[LineRunner, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs `command(runner, *args)` on the line's thread, and returns its result.

        Its effect is in `snapshot` by then. For timeouts, see `CommandQueue.wait_for_result`.
        """
        future = self._commands.submit_command(lambda runner: command(runner, *args, **kwargs))
        return self._commands.wait_for_result(future)

    def apply_config(
        self, config: LineConfig, actor: str, prepare: Callable[[LineRunner], None] = lambda _: None
    ) -> list[SettingChange]:
        """Applies `config` to the worker and then to the line. Hold `config_lock`.

        `prepare` runs on the line's thread just before, with no frame in between.
        """
        worker_continues = self._worker.apply_config(config)

        def apply_to_line(runner: LineRunner) -> list[SettingChange]:
            prepare(runner)
            return runner.apply_config(config, actor, worker_continues)

        with self.work_lock:
            return self._execute_without_cancel(apply_to_line)

    def write_audit_entry(
        self, actor: str, action: str, detail: str, facts: dict[str, object] | None = None
    ) -> Stored[AuditEntry]:
        return self._execute_without_cancel(
            lambda runner: runner.history.write_audit_entry(actor, action, detail, facts=facts)
        )

    def run_step(self) -> None:
        """Returns once the line has evaluated its rules again, and has published the result."""
        self._execute_without_cancel(lambda _: None)

    def set_running(self, running: bool) -> None:
        """Queues the PLC's `running` input, and returns immediately. A change starts a step."""
        self._running_inputs.append((running, time.monotonic()))
        if running != self._last_running_input:
            self._last_running_input = running
            self._worker.cancel_wait()

    def set_first_limit_source(self, find_first_limit: Callable[[], FirstLimit | None]) -> None:
        """`find_first_limit` is called in a background thread, and so may wait."""
        self._runner.planner.find_first_limit = find_first_limit

    def send_request[T](self, request: Request[T]) -> T | None:
        """Returns the worker's response, or None if there is none in time."""
        return self._worker.send_request(request)

    def _execute_without_cancel[T](self, command: Callable[[LineRunner], T]) -> T:
        """For a command that completes a change outside the line, and so must run even if late."""
        future = self._commands.submit_command(command)
        return self._commands.wait_for_result(future, cancel_on_timeout=False)

    def _run_loop(self) -> None:
        runner = self._runner
        try:
            while not self._stopping.is_set():
                try:
                    self._run_iteration()
                except Exception:  # a frame that was not evaluated must not keep `permit` set
                    _log.exception("%s: a frame could not be judged", self.config.id)
                    self._worker.restart_worker("a frame could not be judged: see the log")
                    runner.reset_pipeline()
        finally:
            self._commands.close()
            self._worker.stop_worker()
            runner.history.save_checkpoint()

    def _run_iteration(self) -> None:
        """Handles at most one report and one command, so that neither can starve the other."""
        runner = self._runner
        report = self._worker.receive_report(0 if self._commands else _MAX_STEP_INTERVAL_S)
        while self._running_inputs:
            runner.pipeline.watchdog.set_running(*self._running_inputs.popleft())
        runner.process_report(report)
        self._commands.run_next_command(runner, publish=partial(runner.process_report, None))
