"""The parts of a snapshot that describe the line's worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from service.measurement.results import Measurement


class ProcessStatus(NamedTuple):
    pid: int | None = None
    restarts: int = 0
    problem: str | None = None  # the reason that no frames arrive
    is_outdated: bool = False  # the process has to be replaced to apply a new configuration

    @property
    def has_failed(self) -> bool:
        """True between a worker's failure and the start of the next one."""
        return self.pid is None and self.restarts > 0


class LatestFrame(NamedTuple):
    result: Measurement
    time: datetime
    arrived_s: float


@dataclass(frozen=True)
class WorkerStatus:
    heartbeat: int = 0  # the number of reports received
    latest: LatestFrame | None = None
    frames: int = 0
    dropped: int = 0
    incomplete: int = 0
    runtime: str | None = None
    notes: tuple[str, ...] = ()
    weights_id: str | None = None
    stages_s: Mapping[str, float] = field(default_factory=dict)  # summed over all frames
    latencies_s: tuple[float, ...] = ()  # of the last frames, from arrival to evaluation
