"""Keeps a line's laps, checkpoint and evidence on disk until the database has committed them.

Each record has a serial number, which names its file. The database stores the number of the last
record with each commit, so the next start submits exactly the records that it lacks.
"""

import errno
import logging
import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from sqlalchemy import Connection

from models.atomic_file import write_atomically
from service.storage.database import Write, has_write_failed
from service.storage.records import RecordRepository
from service.storage.spool_records import RECORD_TYPES, CheckpointRecord, Record
from service.storage.store import Store, get_spool_directory

_WRITE_DELAY_S = 0.5  # a working database commits sooner, and then no file is written
_MIN_FREE_BYTES = 32 * 2**20  # left for the database, which may share the disk
_CLOSE_TIMEOUT_S = 5.0
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Entry:
    path: Path
    record: Record | None = None  # None once it is in the file, or has been superseded
    transaction: Future[None] | None = None  # the record is void if this fails
    committed: Future[None] = field(init=False)
    submitted_s: float = field(default_factory=time.monotonic)

    @property
    def serial(self) -> int:
        return int(self.path.stem)

    @property
    def is_void(self) -> bool:
        return self.transaction is not None and has_write_failed(self.transaction)

    def load_record(self) -> Record | None:
        """Returns None if the record has been superseded, or its file is damaged."""
        try:
            record_type = RECORD_TYPES[self.path.suffix]
            return self.record or record_type.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            _log.error("%s cannot be read, and is skipped", self.path)
            return None


class Spool:
    """Thread-safe. Its own thread writes the files, so that a slow disk blocks no line."""

    def __init__(self, store: Store, store_key: str) -> None:
        """Submits the records that the last run left in files. It is closed with `store`."""
        self.problem: str | None = None  # why records are waiting in memory only
        self._data_directory = store.directory
        self._directory = get_spool_directory(store.directory, store_key)
        self._database = store.database
        self._store_key = store_key
        self._repository = RecordRepository(store.database, store_key)
        self._submit_lock = threading.Lock()
        self._file_lock = threading.Lock()
        self._unwritten = deque[_Entry]()
        self._written = deque[_Entry]()
        self._newest_checkpoint: _Entry | None = None
        self._checkpoint_path: Path | None = None  # of the newest one that has a file
        self._recovered = dict[str, Record]()  # by suffix
        self._serials = count(self._recover_files() + 1)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, name="spool", daemon=True)
        self._thread.start()
        store.close_with_store(self._close)

    def pop_recovered[T: Record](self, record_type: type[T]) -> T | None:
        """Returns the newest record of `record_type` that the database lacked at the start."""
        record = self._recovered.pop(record_type.suffix, None)
        return record if isinstance(record, record_type) else None

    def submit_records(
        self,
        records: Sequence[Record],
        extra_write: Write | None = None,
        transaction: Future[None] | None = None,
    ) -> Future[None]:
        """Queues one commit of `records` and `extra_write`, which the spool does not keep.

        If the earlier write `transaction` fails, only `extra_write` is committed.
        """
        with self._submit_lock:
            entries = [
                _Entry(self._directory / f"{serial}{record.suffix}", record, transaction)
                for record, serial in zip(records, self._serials, strict=False)
            ]
            for entry in entries:
                if isinstance(entry.record, CheckpointRecord):
                    # Copies of a large checkpoint must not accumulate while the database fails.
                    if self._newest_checkpoint and self._database.problem:
                        self._newest_checkpoint.record = None
                    self._newest_checkpoint = entry
            committed = self._submit_entries(entries, extra_write)
            self._unwritten += entries
        return committed

    def update_files(self, min_age_s: float = 0.0) -> None:
        """Deletes the committed records' files, and writes the others of at least `min_age_s`."""
        with self._file_lock:
            while self._written and self._written[0].committed.done():
                _delete_file(self._written.popleft().path)
            try:
                self._write_files(time.monotonic() - min_age_s)
                self.problem = None
            except OSError as error:
                problem = error.strerror or str(error)
                if not self.problem:
                    _log.error("%s cannot be written: %s", self._directory, problem)
                self.problem = problem

    def _close(self) -> None:
        """Writes every record that is still uncommitted."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run_writer(self) -> None:
        while not self._closing.wait(_WRITE_DELAY_S):
            self.update_files(_WRITE_DELAY_S)
        self.update_files()

    def _recover_files(self) -> int:
        """Submits the files that the database lacks. Returns the last serial number in use."""
        stored_serial = self._repository.get_spool_serial()
        entries = []
        for path in self._directory.glob("*"):
            if path.suffix in RECORD_TYPES and path.stem.isdecimal():
                if (entry := _Entry(path)).serial > stored_serial:
                    entries.append(entry)
                else:
                    _delete_file(path)
            else:  # what an interrupted `write_atomically` has left
                shutil.rmtree(path, ignore_errors=True)
        entries.sort(key=lambda entry: entry.serial)
        for entry in reversed(entries):
            if entry.path.suffix not in self._recovered and (record := entry.load_record()):
                self._recovered[record.suffix] = record
        for entry in entries:
            self._submit_entries([entry])
        self._written += entries
        return entries[-1].serial if entries else stored_serial

    def _submit_entries(
        self, entries: list[_Entry], extra_write: Write | None = None
    ) -> Future[None]:
        def write_rows(connection: Connection) -> None:
            for entry in entries:
                if not entry.is_void and (record := entry.load_record()):
                    record.save_rows(connection, self._database, self._store_key)
            self._repository.save_spool_serial(connection, entries[-1].serial)
            if extra_write:
                extra_write(connection)

        committed = self._database.submit_write(write_rows)
        for entry in entries:
            entry.committed = committed
        return committed

    def _write_files(self, until_s: float) -> None:
        """Writes the uncommitted records that were submitted up to the monotonic time `until_s`."""
        while self._unwritten:
            entry = self._unwritten[0]
            is_undecided = entry.transaction is not None and not entry.transaction.done()
            if (record := entry.record) and not (entry.committed.done() or entry.is_void):
                if is_undecided or entry.submitted_s > until_s:
                    return
                self._write_file(entry.path, record)
                entry.record = None
                self._written.append(entry)
            self._unwritten.popleft()

    def _write_file(self, path: Path, record: Record) -> None:
        if shutil.disk_usage(self._data_directory).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with write_atomically(path, 0o600) as temporary_path:
            temporary_path.write_bytes(record.model_dump_json().encode())
        if isinstance(record, CheckpointRecord):
            if self._checkpoint_path:
                _delete_file(self._checkpoint_path)
            self._checkpoint_path = path


def _delete_file(path: Path) -> None:
    with suppress(OSError):  # a file that remains is recognized by its serial number
        path.unlink()
