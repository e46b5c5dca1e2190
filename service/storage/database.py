"""Database access that never blocks a line or a PLC, even if the database hangs."""

import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from queue import Empty, Queue
from typing import Any

from sqlalchemy import Connection, Engine, Executable
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from service.errors import SetupError, StoreError
from service.storage.engines import MAX_READERS, get_driver_message

Write = Callable[[Connection], object]
_RETRY_INTERVAL_S = 1.0
_STALL_TIMEOUT_S = 3.0
_CLOSE_TIMEOUT_S = 10.0
_log = logging.getLogger(__name__)


def has_write_failed(committed: Future[None]) -> bool:
    """Returns whether a future of `Database.submit_write` has ended without a commit."""
    return committed.done() and (committed.cancelled() or committed.exception() is not None)


class Database:
    """One thread runs the writes in order, and retries each transaction until it commits."""

    def __init__(self, engine: Engine, before_write: Callable[[], None] = lambda: None) -> None:
        """`before_write` runs before each write, and once a second while there is none."""
        self._engine = engine
        self._before_write = before_write
        self._reader_slots = threading.Semaphore(MAX_READERS)
        self._queue = Queue[tuple[Write, Future[None]] | None]()
        self._closing = threading.Event()
        self._commit_lock = threading.Lock()
        self._committing: Future[None] | None = None  # of the write that may have been committed
        self.write_error: str | None = None  # of the last attempt to write
        self._write_deadline_s = math.inf
        self._thread = threading.Thread(target=self._run_writer, name="database", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        """The reason that writes currently fail or stall, or None."""
        is_stalled = time.monotonic() > self._write_deadline_s
        return self.write_error or ("the database does not answer" if is_stalled else None)

    def read_rows(self, query: Executable) -> list[dict[str, Any]]:
        """Raises StoreError on failure. At most MAX_READERS threads wait for a hung database."""
        if not self._reader_slots.acquire(timeout=0 if self.problem else _STALL_TIMEOUT_S):
            raise StoreError("the database does not answer")
        try:
            with self._engine.connect() as connection:
                return [dict(row) for row in connection.execute(query).mappings()]
        except DBAPIError as error:
            raise StoreError(f"the database cannot be read: {get_driver_message(error)}") from error
        finally:
            self._reader_slots.release()

    def submit_write(self, write: Write) -> Future[None]:
        """Queues `write`, and returns a future that completes when it is committed."""
        future = Future[None]()
        self._queue.put((write, future))
        return future

    def cancel_write(self, future: Future[None]) -> bool:
        """Returns whether the write of `future` has not been committed, and never will be."""
        with self._commit_lock:
            return future is not self._committing and future.cancel()

    def write_now(self, write: Write) -> None:
        """Runs `write` in the calling thread, without retries. It is meant for startup."""
        with self._engine.begin() as connection:
            write(connection)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run_writer(self) -> None:
        while job := self._get_next_job():
            write, future = job
            try:
                while not self._try_write(write, future):
                    if self._closing.wait(_RETRY_INTERVAL_S):
                        _log.error("stopping with writes that the database has not committed")
                        return
            except CancelledError:
                continue
            except Exception as error:  # an invalid record must not block the following ones
                _log.exception("a record could not be stored")
                with suppress(InvalidStateError):  # it has just been cancelled
                    future.set_exception(error)
            else:
                with suppress(InvalidStateError):
                    future.set_result(None)

    def _get_next_job(self) -> tuple[Write, Future[None]] | None:
        """Returns None after `close`, and an empty write as a health check while idle."""
        try:
            return self._queue.get(timeout=_RETRY_INTERVAL_S)
        except Empty:
            return (lambda _: None), Future()

    def _try_write(self, write: Write, future: Future[None]) -> bool:
        """Returns whether `write` was committed. Raises the errors that a retry cannot fix."""
        self._write_deadline_s = time.monotonic() + _STALL_TIMEOUT_S
        write_error = None
        try:
            self._before_write()
            with self._engine.begin() as connection:
                write(connection)
                with self._commit_lock:
                    if future.cancelled():
                        raise CancelledError
                    self._committing = future
        except (DataError, IntegrityError):
            raise
        except (DBAPIError, sqlite3.Error, OSError, SetupError) as error:
            write_error = f"the database cannot be written: {get_driver_message(error)}"
            if self._engine.name == "sqlite":  # a server may have committed before it was lost
                self._committing = None
        finally:
            self._write_deadline_s = math.inf
        if write_error and not self.write_error:
            _log.error("%s; trying again each second", write_error)
        elif self.write_error and not write_error:
            _log.info("the database can be written again")
        self.write_error = write_error
        return write_error is None
