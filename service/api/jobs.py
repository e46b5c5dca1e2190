"""Processes uploaded images in a separate process, so that they cannot disturb a line."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request

from models.detection.detector import Detector
from models.weights import compute_weights_id
from service.api.uploads import spool_body
from service.parallel import SPAWN_CONTEXT, init_child_process

MAX_IMAGE_BYTES = 128 * 2**20
_MAX_PENDING_JOBS = 8
NICENESS = 12  # the lines have priority
_JOB_TIMEOUT_S = 120.0
_UPLOAD_TIMEOUT_S = 60.0
IMAGE_BODY = {
    "requestBody": {"content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}


def get_detector(weights: Path | None) -> Detector:
    """Returns a cached detector, which is reloaded if the file `weights` has changed."""
    return _load_detector(weights, compute_weights_id(weights))


@lru_cache(8)
def _load_detector(weights: Path | None, _cache_key: str) -> Detector:
    return Detector.from_file(weights)


class JobPool:
    """A pool of one process, started on demand. Use it from the event loop only."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self.pending_count = 0

    async def run_job[T](self, function: Callable[..., T], *arguments: Any) -> T:
        pool = self._pool = self._pool or ProcessPoolExecutor(
            1, SPAWN_CONTEXT, init_child_process, (NICENESS,)
        )
        try:
            result = asyncio.wrap_future(pool.submit(function, *arguments))
            return await asyncio.wait_for(result, _JOB_TIMEOUT_S)
        except (BrokenProcessPool, TimeoutError):
            if pool is self._pool:
                self.close()
            raise HTTPException(
                503, "the process for uploads failed; the next one starts another"
            ) from None

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            for process in pool._processes.values():  # a hung process ignores `shutdown`
                process.kill()
            pool.shutdown(wait=False)


async def _reserve_job_slot(request: Request) -> AsyncIterator[JobPool]:
    jobs: JobPool = request.app.state.jobs
    if jobs.pending_count >= _MAX_PENDING_JOBS:
        raise HTTPException(
            429, f"{_MAX_PENDING_JOBS} uploads are already waiting", {"Retry-After": "1"}
        )
    jobs.pending_count += 1
    try:
        yield jobs
    finally:
        jobs.pending_count -= 1


JobSlot = Annotated[JobPool, Depends(_reserve_job_slot)]


async def _receive_image(request: Request, _: JobSlot) -> AsyncIterator[Path]:
    async with spool_body(request, _UPLOAD_TIMEOUT_S) as file:
        yield file


# The body as a file, so that queued uploads take no memory. Declare it after the other dependencies.
ImageBody = Annotated[Path, Depends(_receive_image)]
