"""Requests a surface inspection of each link once per lap, without blocking the line's thread."""

import math
from concurrent.futures import Future
from typing import NamedTuple

from models.surface.inspector import Defect
from service.runtime.shared_worker import Worker
from service.runtime.worker.requests import SurfaceRequest
from service.tracking.passes import Reading

_MIN_INTERVAL_LAPS = 0.5


class _Job(NamedTuple):
    link_id: int
    reading: Reading
    laps_run: float
    response: Future[list[Defect] | None]


class SurfaceInspection:
    """Has at most one request pending."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._job: _Job | None = None
        self._inspected_at_laps: dict[int, float] = {}  # by link ID

    def request_inspection(self, link_id: int, reading: Reading, laps_run: float) -> None:
        elapsed_laps = abs(laps_run - self._inspected_at_laps.get(link_id, math.inf))
        if not self._job and elapsed_laps >= _MIN_INTERVAL_LAPS:
            response = self._worker.submit_request(
                SurfaceRequest(reading.frame_number, reading.spacing_index)
            )
            self._job = _Job(link_id, reading, laps_run, response)

    def pop_result(self) -> tuple[int, Reading, Defect | None] | None:
        """Returns a finished inspection: the link's ID, its reading and its defect, if any."""
        if not ((job := self._job) and job.response.done()):
            return None
        self._job = None
        if job.response.exception() or (defects := job.response.result()) is None:
            return None
        self._inspected_at_laps[job.link_id] = job.laps_run
        return job.link_id, job.reading, defects[0] if defects else None

    def prune_links(self, link_ids: set[int]) -> None:
        """Discards the state of every link that is not in `link_ids`."""
        for link_id in self._inspected_at_laps.keys() - link_ids:
            del self._inspected_at_laps[link_id]
