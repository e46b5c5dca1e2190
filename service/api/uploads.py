"""Spools a request's body to a file without a name, which a killed service cannot leave behind."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO

from fastapi import HTTPException, Request

STALL_TIMEOUT_S = 60.0


@contextmanager
def _open_temporary_file() -> Iterator[tuple[IO[bytes], Path]]:
    """Yields an open file, and a path by which a child process can read it."""
    if sys.platform == "linux":
        with tempfile.TemporaryFile() as file:
            yield file, Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:  # there is no path to a file without a name
        with tempfile.NamedTemporaryFile(prefix="pinpitch-", delete_on_close=False) as file:
            yield file, Path(file.name)


@asynccontextmanager
async def spool_body(request: Request, timeout_s: float | None = None) -> AsyncIterator[Path]:
    """Yields the path of a file with the body, which must arrive within `timeout_s`, if given."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the file itself as the body: curl --data-binary @frame.png")
    with ExitStack() as stack:
        try:
            file, path = stack.enter_context(_open_temporary_file())
            async with asyncio.timeout(timeout_s):
                await _copy_body(request, file)
        except TimeoutError:
            raise HTTPException(400, f"the upload took over {timeout_s:g} s") from None
        except OSError as error:
            raise HTTPException(507, f"the upload cannot be kept: {error.strerror}") from None
        yield path


async def _copy_body(request: Request, file: IO[bytes]) -> None:
    chunks = request.stream()
    max_bytes = (
        shutil.disk_usage(tempfile.gettempdir()).free // 2
    )  # the database may share the disk
    while True:
        try:
            chunk = await asyncio.wait_for(anext(chunks, b""), STALL_TIMEOUT_S)
        except TimeoutError:
            raise HTTPException(400, f"the upload stalled for {STALL_TIMEOUT_S:g} s") from None
        if not chunk:
            return await asyncio.to_thread(file.flush)
        if file.tell() > max_bytes:
            raise HTTPException(507, f"there is room for only {max_bytes >> 20} MB")
        await asyncio.to_thread(file.write, chunk)
