"""A line's journal file: its standing alarms, and the writes not yet committed to the database."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from models.atomic_file import sync_directory
from service.errors import StoreError
from service.storage.preallocated_file import PreallocatedFile
from service.storage.records import RecordRepository
from service.storage.recovery import JournalState, PendingWrite, recover_state

MAX_PENDING_WRITES = 1000
_RETRY_INTERVAL_S = 1.0
_STALL_TIMEOUT_S = 3.0
_CLOSE_TIMEOUT_S = 5.0
_log = logging.getLogger(__name__)


def get_journal_paths(data_directory: Path, store_key: str) -> tuple[Path, Path]:
    """Returns the paths of the journal, and of the empty file that marks it as incomplete."""
    stem = data_directory / "journal" / store_key.replace("/", "+")
    return Path(f"{stem}.alarms"), Path(f"{stem}.incomplete")


def list_journal_keys(data_directory: Path) -> set[str]:
    return {path.stem.replace("+", "/") for path in data_directory.glob("journal/*.alarms")}


def read_journal(file: PreallocatedFile) -> JournalState:
    """Returns an empty state for a missing file, and an incomplete one for an unreadable file."""
    try:
        return JournalState.model_validate_json(file.read_bytes() or "{}")
    except (OSError, ValueError):
        _log.error("%s cannot be read", file.path)
        return JournalState(incomplete=True)


class Journal:
    """Its own thread writes each new `state` to the file, so that a slow disk blocks no line."""

    def __init__(self, data_directory: Path, records: RecordRepository, store_key: str) -> None:
        path, self._marker_path = get_journal_paths(data_directory, store_key)
        self._file = PreallocatedFile(path)
        self.state = recover_state(read_journal(self._file), records)
        if self._marker_path.exists():
            self.state = self.state.model_copy(update={"incomplete": True})
        self._changed = threading.Condition()
        self._attempted_state: JournalState | None = None  # the last one passed to _write_state
        self._unflushed_write: PendingWrite | None = None  # the newest, until a file write ends
        self._write_deadline_s = math.inf
        self._write_error: str | None = None
        self._closing = False
        self._write_state(self.state)
        self._thread = threading.Thread(target=self._run_writer, name="journal", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        """The reason that a pending write would be lost if the service stopped now, or None."""
        if not self.state.pending:
            return None
        is_stalled = time.monotonic() > self._write_deadline_s
        return "the disk does not answer" if is_stalled else self._write_error

    def add_write(self, write: PendingWrite) -> None:
        with self._changed:
            self.state = self.state.with_pending(write)
            self._unflushed_write = write
            self._changed.notify_all()

    def mark_committed(self, write: PendingWrite) -> None:
        """Removes `write` from the pending writes, once the database has committed it."""
        with self._changed:
            self.state = self.state.with_committed(write)
            self._changed.notify_all()

    def accept_loss(self) -> None:
        """Clears `state.incomplete`, once an operator has acknowledged it."""
        with self._changed:
            self.state = self.state.model_copy(update={"incomplete": False})
            self._changed.notify_all()

    def flush_writes(self, timeout_s: float) -> None:
        """Waits until every added write is on disk, or the attempt to write it has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._unflushed_write is None, timeout_s)

    def close(self) -> None:
        """Raises StoreError if pending writes could not be saved."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if reason := self.problem:
            raise StoreError(f"stopped with alarms that {self._file.path} could not keep: {reason}")

    def _run_writer(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closing or self.state is not self._attempted_state,
                    _RETRY_INTERVAL_S if self._write_error else None,
                )
                state = self.state
                newest_write = self._unflushed_write
                closing = self._closing
            self._write_state(state)
            with self._changed:
                if self._unflushed_write is newest_write:
                    self._unflushed_write = None
                self._changed.notify_all()

    def _write_state(self, state: JournalState) -> None:
        self._write_deadline_s = time.monotonic() + _STALL_TIMEOUT_S
        self._attempted_state = state
        write_error = None
        if len(state.pending) > MAX_PENDING_WRITES:  # truncated, so that the standing alarms fit
            write_error = "it is full"
            truncated = {"pending": state.pending[:MAX_PENDING_WRITES], "incomplete": True}
            state = state.model_copy(update=truncated)
        try:
            self._file.write_bytes(state.model_dump_json().encode())
            self._set_marker(False)
        except OSError as error:
            write_error = error.strerror or str(error)
            self._set_marker(bool(state.pending) or state.incomplete)
        if write_error and not self._write_error:
            _log.error("%s cannot be written: %s", self._file.path, write_error)
        self._write_error = write_error
        self._write_deadline_s = math.inf

    def _set_marker(self, incomplete: bool) -> None:
        """Creates or deletes the marker. An empty file can often be created on a full disk."""
        with suppress(OSError):
            if incomplete == self._marker_path.exists():
                return
            if incomplete:
                self._marker_path.touch()
            else:
                self._marker_path.unlink()
            sync_directory(self._marker_path.parent)
