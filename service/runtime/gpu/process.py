"""The GPU process: loads an engine for each kind of channel, and serves each channel in a thread."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

from models.detection.pins import Pins
from models.detection.program_output import ProgramOutput
from models.geometry.ellipse import Floats
from models.runtime.gpu_validation import summarize_error
from service.parallel import configure_frame_processing, init_child_process
from service.runtime.gpu.channel import EngineKey, Failure, ServerChannel
from service.runtime.gpu.engine import Engine, EngineLoader

_HEARTBEAT_INTERVAL_S = 0.25
_LOAD_TIMEOUT_S = 50.0  # includes the import of torch
_FRAME_TIMEOUT_S = 5.0
_IDLE_TIMEOUT_S = 30.0  # without a channel, after which the process exits and frees the GPU


def run_gpu_process(
    listener: socket.socket, heartbeats: Connection, load_engine: EngineLoader
) -> None:
    """The process's entry point. Its heartbeats stop when a load or a frame exceeds its timeout."""
    init_child_process()
    configure_frame_processing()
    server = _Server(load_engine)
    idle_deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
    with suppress(BrokenPipeError):
        while time.monotonic() < idle_deadline_s:
            if not server.is_hung:
                heartbeats.send_bytes(b"")
            if wait([listener], _HEARTBEAT_INTERVAL_S):
                server.add_channel(ServerChannel(listener))
            if server.has_channels:
                idle_deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
    os._exit(0)


class _Server:
    def __init__(self, load_engine: EngineLoader) -> None:
        self._load_engine = load_engine
        self._engines = dict[EngineKey, Engine]()
        self._channel_counts = Counter[EngineKey]()
        self._deadlines_s = dict[int, float]()  # of the operations in progress, by thread ID
        self._lock = threading.Lock()  # guards `_channel_counts`, and removals from `_engines`
        self._load_lock = threading.Lock()

    @property
    def has_channels(self) -> bool:
        with self._lock:
            return self._channel_counts.total() > 0

    @property
    def is_hung(self) -> bool:
        now_s = time.monotonic()
        return any(deadline_s < now_s for deadline_s in self._deadlines_s.copy().values())

    def add_channel(self, channel: ServerChannel) -> None:
        with self._lock:
            self._channel_counts[channel.key] += 1
        threading.Thread(target=self._serve_channel, args=[channel], daemon=True).start()

    def _serve_channel(self, channel: ServerChannel) -> None:
        """Returns when the worker closes `channel` or dies. No other channel is affected."""
        try:
            with channel.connection as connection, suppress(EOFError, OSError):
                try:
                    engine = self._get_engine(channel)
                except Exception as error:  # torch and the driver raise many types
                    connection.send(Failure(summarize_error(error)))
                else:
                    # Otherwise each retry on a hung engine would cost a line one frame's timeout.
                    self._process_frame(channel, engine, None)
                    connection.send(engine.name)
                    while True:
                        connection.send(self._process_frame(channel, engine, connection.recv()))
        finally:
            with self._lock:
                self._channel_counts[channel.key] -= 1

    def _get_engine(self, channel: ServerChannel) -> Engine:
        """Engines that are already loaded keep running while another one loads."""
        if engine := self._engines.get(channel.key):
            return engine
        with self._load_lock, self._watch_operation(_LOAD_TIMEOUT_S):
            if channel.key not in self._engines:
                self._free_unused_engines()
                self._engines[channel.key] = self._load_engine(channel.load_weights(), channel.key)
            return self._engines[channel.key]

    def _free_unused_engines(self) -> None:
        """Runs only before a load, so a worker that restarts finds its engine still loaded."""
        with self._lock:
            for key in [key for key in self._engines if not self._channel_counts[key]]:
                del self._engines[key]

    def _process_frame(
        self, channel: ServerChannel, engine: Engine, expected: Floats | None
    ) -> ProgramOutput | Pins:
        try:
            with self._watch_operation(_FRAME_TIMEOUT_S):
                return engine(channel.image, expected)
        except Exception as error:
            with suppress(OSError):
                channel.connection.send(Failure(summarize_error(error)))
            os._exit(1)  # most CUDA errors leave the context unusable

    @contextmanager
    def _watch_operation(self, timeout_s: float) -> Iterator[None]:
        self._deadlines_s[threading.get_ident()] = time.monotonic() + timeout_s
        try:
            yield
        finally:
            del self._deadlines_s[threading.get_ident()]
