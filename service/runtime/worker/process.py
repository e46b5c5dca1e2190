"""The worker process: acquires frames, measures them, and sends a report of each to the service.

Camera drivers and GPUs hang and crash, so none of this runs in the process that serves the network.
"""

import logging
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, Queue
from typing import NamedTuple

from camera.frame import Frame
from camera.genicam.source import GenICamSource
from models.detection.detector import PinDetector
from models.detection.loading import DeviceDetector
from models.weights import compute_weights_id
from service.config.line import LineConfig
from service.errors import USER_FACING_ERRORS, ConflictError
from service.measurement.frame import MeasuredFrame
from service.parallel import can_fork_lanes, configure_frame_processing, init_child_process
from service.recording.recorder import Recorder
from service.runtime.gpu.client import GpuClient
from service.runtime.worker.measuring import (
    ForkedMeasurer,
    FrameMeasurer,
    FrameOutcome,
    FreezeDetector,
    Measurer,
)
from service.runtime.worker.recent_frames import RecentFrames
from service.runtime.worker.requests import RequestMessage
from service.runtime.worker.sources import open_detector, open_source
from service.runtime.worker.travel_filter import SelectedFrame, TravelFilter, limit_move

_HEARTBEAT_INTERVAL_S = 0.25
_MAX_QUEUED_FRAMES = 2  # so that one slow measurement drops no frame
_MAX_QUEUED_AGE_S = 0.05  # an older frame in a full queue is replaced by a new one
_CLOSE_TIMEOUT_S = 1.5
_START_RETRY_INTERVAL_S = 60.0
_NICENESS = 4  # a PLC's poll should not wait for a frame
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """Sent for each frame, and as a heartbeat without `measured` while there is none."""

    problem: str | None  # the reason that no frames arrive
    dropped: int = 0
    incomplete: int = 0
    runtime: str | None = None
    notes: tuple[str, ...] = ()  # how the camera or the device differs from the configuration
    weights_id: str | None = None  # None with a detection pool, which has its own weights
    measured: MeasuredFrame | None = None
    frame_number: int = -1
    arrived_s: float = field(default_factory=time.monotonic)  # all processes share this clock
    geometry: tuple[object, ...] = ()  # `LineConfig.geometry` that the frame was measured with
    stages_s: dict[str, float] = field(default_factory=dict)  # duration of each processing stage


class Strand(NamedTuple):
    """A line that the worker measures. All strands use the first one's camera and weights."""

    config: LineConfig
    recordings_directory: Path


def run_worker(
    strands: list[Strand],
    lane_count: int,
    gpu_endpoint: socket.socket | None,
    reports: Connection,
    requests: Connection,
) -> None:
    """The process's entry point. Each message on `reports` is a list of one report per strand.

    `lane_count` frames are measured concurrently.
    """
    init_child_process(_NICENESS)
    configure_frame_processing()
    os.dup2(2, 1)  # GenTL producers print to stdout when they are loaded
    with suppress(ConnectionError):
        try:
            detector = _open_detector(strands[0].config, gpu_endpoint)
            worker = _Worker(strands, detector, lane_count, reports)
        except USER_FACING_ERRORS as error:
            _report_failed_start(reports, str(error), len(strands))
        else:
            worker.run_threads(requests)
    os._exit(0)  # does not wait for a thread that is stuck in a driver


def _open_detector(config: LineConfig, gpu_endpoint: socket.socket | None) -> PinDetector:
    model = config.file.model
    if not gpu_endpoint or model.pool or model.device == "cpu":
        return open_detector(config)
    size = config.calibrated.image_size if config.calibrated else None
    return GpuClient(gpu_endpoint, model.weights, model.device, size)


def _report_failed_start(reports: Connection, problem: str, strand_count: int) -> None:
    """Repeats `problem`, so that the line's fault names it. The next worker retries the start."""
    for _ in range(round(_START_RETRY_INTERVAL_S / _HEARTBEAT_INTERVAL_S)):
        reports.send([Report(problem)] * strand_count)
        time.sleep(_HEARTBEAT_INTERVAL_S)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    """Starts a thread whose exception ends the process, so that the supervisor replaces it."""

    def run_target() -> None:
        try:
            target()
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    thread = threading.Thread(target=run_target, daemon=True)
    thread.start()
    return thread


def _create_measurers(
    lines: list[LineConfig], detector: PinDetector, lane_count: int
) -> list[Measurer]:
    """Returns a measurer for each lane. Threads suffice where they wait for a GPU or a pool."""
    first, *others = (FrameMeasurer(detector, len(lines)) for _ in range(lane_count))
    if isinstance(detector, DeviceDetector) and detector.can_be_forked and can_fork_lanes():
        return [first, *(ForkedMeasurer(measurer, lines) for measurer in others)]
    return [first, *others]


class _Turns:
    """A lock that the lanes get in round-robin order."""

    def __init__(self, lane_count: int) -> None:
        self._semaphores = [threading.Semaphore(int(not lane)) for lane in range(lane_count)]

    def acquire(self, lane: int) -> None:
        self._semaphores[lane].acquire()

    def release(self, lane: int) -> None:
        self._semaphores[(lane + 1) % len(self._semaphores)].release()


class _Worker:
    def __init__(
        self, strands: list[Strand], detector: PinDetector, lane_count: int, reports: Connection
    ) -> None:
        self._config = strands[0].config
        self._reports = reports
        self._detector = detector
        self._strands = [
            RecentFrames(strand.config, self._detector, Recorder(*strand)) for strand in strands
        ]
        model = self._config.file.model
        self._weights_id = None if model.pool else compute_weights_id(model.weights)
        self._measurers = _create_measurers(self._get_configs(), detector, lane_count)
        self._freeze_detector = FreezeDetector()
        self._travel_filter = TravelFilter()
        self._frame_queue = Queue[Frame](_MAX_QUEUED_FRAMES)
        self._queued_at_s = 0.0
        self._turns = _Turns(lane_count)  # to dequeue a frame
        self._selected_frames = list[SelectedFrame]()  # dequeued, and not yet assigned to a lane
        self._send_lock = threading.Lock()
        self._sent_at_s = time.monotonic()
        self._delivered = threading.Event()  # set once the last assigned frame has been reported
        self._delivered.set()
        self._problem: str | None = None
        self._camera_notes: tuple[str, ...] = ()
        self._skipped_count = self._dropped_count = self._incomplete_count = 0
        self._is_stopping = False

    def run_threads(self, requests: Connection) -> None:
        """Starts the threads, and sends heartbeats until SIGTERM."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopping", True))
        acquisition = _start_thread(self._acquire_frames)
        for lane in range(len(self._measurers)):
            _start_thread(partial(self._measure_frames, lane))
        _start_thread(lambda: self._serve_requests(requests))
        while not self._is_stopping:
            if (wait_s := self._sent_at_s + _HEARTBEAT_INTERVAL_S - time.monotonic()) > 0:
                time.sleep(wait_s)
            elif self._delivered.wait(_HEARTBEAT_INTERVAL_S):  # a hung detector must stop them
                self._send_reports([self._create_heartbeat()] * len(self._strands))
        acquisition.join(_CLOSE_TIMEOUT_S)

    def _get_configs(self) -> list[LineConfig]:
        return [strand.config for strand in self._strands]

    def _deliver_outcome(
        self, selected: SelectedFrame, configs: list[LineConfig], outcome: FrameOutcome
    ) -> None:
        frame = selected.frame
        common = replace(
            self._create_heartbeat(),
            frame_number=frame.number,
            arrived_s=frame.arrived_s,
            stages_s=outcome.stages_s,
        )
        reports = []
        results = zip(self._strands, configs, outcome.measured, strict=True)
        for strand, config, measured in results:
            strand.add_frame(frame, measured.result, selected.is_followed)
            measured = limit_move(measured) if selected.is_followed else measured
            reports.append(replace(common, measured=measured, geometry=config.geometry))
        self._send_reports(reports)
        can_skip = not self._config.simulated and all(s.can_skip_frames for s in self._strands)
        self._travel_filter.set_reference(frame, configs, outcome.measured if can_skip else None)

    def _send_reports(self, reports: list[Report]) -> None:
        with self._send_lock:
            self._reports.send(reports)
            self._sent_at_s = time.monotonic()

    def _create_heartbeat(self) -> Report:
        notes = self._camera_notes
        if isinstance(self._detector, GpuClient) and (note := self._detector.note):
            notes += (note,)
        dropped = self._dropped_count + self._skipped_count
        runtime = self._detector.name
        return Report(
            self._problem, dropped, self._incomplete_count, runtime, notes, self._weights_id
        )

    def _acquire_frames(self) -> None:
        source = open_source(self._config, self._can_accept_frame)
        while not self._is_stopping:
            try:
                frame = source.read_frame(_HEARTBEAT_INTERVAL_S)
            except USER_FACING_ERRORS as error:
                self._problem = str(error)
                continue
            self._dropped_count = source.dropped
            self._incomplete_count = source.incomplete
            if isinstance(source, GenICamSource) and source.notes != self._camera_notes:
                self._camera_notes = source.notes
                for note in source.notes:
                    _log.warning("%s: %s", self._config.id, note)
            if frame is None:
                continue
            self._problem = None
            if self._frame_queue.full() and not self._config.simulated:  # files block instead
                with suppress(Empty):
                    self._frame_queue.get_nowait()
                    self._skipped_count += 1
            self._queued_at_s = frame.arrived_s
            self._frame_queue.put(frame)
        source.close()

    def _can_accept_frame(self) -> bool:
        """False while fresh frames fill the queue, so that the camera's frame is not copied."""
        age_s = time.monotonic() - self._queued_at_s
        return not self._frame_queue.full() or age_s > _MAX_QUEUED_AGE_S

    def _measure_frames(self, lane: int) -> None:
        """Runs in each lane's thread. The lanes deliver their outcomes in the order of the frames."""
        while True:
            self._turns.acquire(lane)
            while not self._selected_frames:
                frame = self._frame_queue.get()
                is_frozen = self._freeze_detector.add_image(frame.image)
                self._selected_frames = self._travel_filter.select_frames(frame, is_frozen)
            selected = self._selected_frames.pop(0)
            configs = self._get_configs()
            previous_delivered = self._delivered
            delivered = self._delivered = threading.Event()
            if not selected.is_followed:  # else the next frame must be compared with this one
                self._turns.release(lane)
            outcome = self._measurers[lane](selected.frame, selected.is_frozen, configs)
            previous_delivered.wait()
            self._deliver_outcome(selected, configs, outcome)
            delivered.set()
            if selected.is_followed:
                self._turns.release(lane)

    def _serve_requests(self, requests: Connection) -> None:
        while True:
            message: RequestMessage = requests.recv()
            requests.send((message.id, self._compute_response(message)))

    def _compute_response(self, message: RequestMessage) -> object:
        # Its caller has given up. Skipping it keeps a backlog from growing under overload.
        if time.monotonic() > message.deadline_s:
            return None
        try:
            return message.request.compute_response(self._strands[message.strand_index])
        except USER_FACING_ERRORS as error:
            return error
        except OSError as error:
            return ConflictError(f"{error.filename}: {error.strerror}")
