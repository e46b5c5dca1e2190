"""Atomic file writes: even after a crash, a reader sees the old file or the complete new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty temporary file, which replaces `path` if the block ends without error."""
    with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        temporary = Path(directory, path.name)
        temporary.touch(mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flushes the entries of `directory`, so that a new file name survives a power failure."""
    with suppress(OSError):  # some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
