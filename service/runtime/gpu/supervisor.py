"""Starts the GPU process when a worker opens a channel, and kills it when its heartbeats stop."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait

from models.runtime.backends import find_missing_cuda_dependency
from service.parallel import SPAWN_CONTEXT
from service.runtime.gpu.engine import EngineLoader, load_engine
from service.runtime.gpu.process import run_gpu_process

_START_TIMEOUT_S = 60.0
_HEARTBEAT_TIMEOUT_S = 15.0  # loading CUDA's libraries from a slow disk blocks every thread
_EXIT_TIMEOUT_S = 2.0  # a process that is stuck in a driver may never exit
_RESTART_DELAY_S = 0.5  # the workers' retry delays limit the rate of restarts further
_log = logging.getLogger(__name__)


@contextmanager
def open_gpu_endpoint() -> Iterator[socket.socket | None]:
    """Yields the socket through which workers reach the GPU process, or None without CUDA."""
    if find_missing_cuda_dependency():
        yield None
        return
    with closing(GpuSupervisor()) as supervisor:
        yield supervisor.endpoint


class GpuSupervisor:
    """Runs in its own thread. `load_engine` runs in the GPU process, so it must be picklable."""

    def __init__(self, load_engine: EngineLoader = load_engine) -> None:
        self.pid: int | None = None
        self.endpoint, self._listener = socket.socketpair(type=socket.SOCK_DGRAM)
        self.endpoint.setblocking(False)  # a full queue must not block a worker
        self._load_engine = load_engine
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._run_processes, name="GPU", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop_writer.close()
        self._thread.join()
        for resource in self.endpoint, self._listener, self._stop_reader:
            resource.close()

    def _run_processes(self) -> None:
        while self._stop_reader not in wait([self._stop_reader, self._listener]):
            try:
                self._run_process()
            except OSError as error:
                _log.warning("no GPU process can be started: %s", error.strerror)
            wait([self._stop_reader], _RESTART_DELAY_S)

    def _run_process(self) -> None:
        heartbeats, child_heartbeats = SPAWN_CONTEXT.Pipe(duplex=False)
        arguments = self._listener, child_heartbeats, self._load_engine
        process = SPAWN_CONTEXT.Process(target=run_gpu_process, args=arguments, daemon=True)
        with heartbeats:
            with child_heartbeats:
                process.start()
            self.pid = process.pid
            _log.info("the GPU process has started, with PID %s", process.pid)
            with suppress(EOFError):
                self._receive_heartbeats(heartbeats)
                process.kill()
            process.join(_EXIT_TIMEOUT_S)
        self.pid = None
        if process.exitcode != 0 and not wait([self._stop_reader], 0):
            _log.warning("the GPU process ended with status %s", process.exitcode)

    def _receive_heartbeats(self, heartbeats: Connection) -> None:
        """Returns on a timeout or after `close`. Raises `EOFError` if the process exits."""
        timeout_s = _START_TIMEOUT_S
        while ready := wait([self._stop_reader, heartbeats], timeout_s):
            if self._stop_reader in ready:
                return
            heartbeats.recv_bytes()
            timeout_s = _HEARTBEAT_TIMEOUT_S
        _log.warning("the GPU process sent no heartbeat for %g s", timeout_s)
