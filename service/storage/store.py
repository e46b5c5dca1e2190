"""Opens a data directory and its database, for one process at a time."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from service.errors import SetupError
from service.storage.database import Database
from service.storage.engines import create_store_engine, get_driver_message, is_corruption_error
from service.storage.formats import migrate_database
from service.storage.guards import FileGuard, ServerGuard
from service.storage.journal import Journal
from service.storage.outbox import Outbox
from service.storage.receipts import ReceiptStore
from service.storage.records import RecordRepository

SPOOL_DIRECTORY = "spool"
_RESERVE_BYTES = 2**20


@dataclass(frozen=True)
class Store:
    directory: Path
    database: Database
    outbox: Outbox
    receipts: ReceiptStore
    _line_files: ExitStack

    def open_journal(self, store_key: str) -> Journal:
        """Recovers and returns a line's journal, which is closed with the store."""
        journal = Journal(self.directory, RecordRepository(self.database, store_key), store_key)
        self.close_with_store(journal.close)
        return journal

    def close_with_store(self, close: Callable[[], None]) -> None:
        """Calls `close` after the database's last commit, to save what is still uncommitted."""
        self._line_files.callback(close)


def get_spool_directory(data_directory: Path, store_key: str) -> Path:
    return data_directory / SPOOL_DIRECTORY / store_key.replace("/", "+")


def get_recordings_directory(data_directory: Path, store_key: str) -> Path:
    return data_directory / "recordings" / store_key.replace("/", "+")


@contextmanager
def open_store(data_directory: Path, destinations: Collection[str] = ()) -> Iterator[Store]:
    """Locks and migrates the database. The outbox queues every alarm change for `destinations`."""
    with lock_database(data_directory) as (engine, guard):
        _update_reserve_file(data_directory)
        (data_directory / "journal").mkdir(0o700, exist_ok=True)
        migrate_database(engine, data_directory)
        guard.ensure_ownership()
        with (
            ExitStack() as line_files,  # closed last, to keep the writes that are uncommitted
            closing(Database(engine, guard.ensure_ownership)) as database,
            closing(Outbox(database, destinations)) as outbox,
        ):
            yield Store(data_directory, database, outbox, ReceiptStore(database), line_files)


def _update_reserve_file(data_directory: Path) -> None:
    """Reserves disk space, and frees it on a full disk: SQLite needs some even to read."""
    path = data_directory / "reserve"
    if shutil.disk_usage(data_directory).free < 4 * _RESERVE_BYTES:
        path.unlink(missing_ok=True)
    elif not path.exists():
        path.write_bytes(os.urandom(_RESERVE_BYTES))  # a file system may compress zeros


@contextmanager
def lock_database(data_directory: Path) -> Iterator[tuple[Engine, FileGuard | ServerGuard]]:
    """Yields the unmigrated database, or raises SetupError if another process is using it."""
    data_directory.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(data_directory / "lock", timeout=0))
        except Timeout:
            message = f"another pinpitch is using the data directory {data_directory}"
            raise SetupError(message) from None
        engine = stack.enter_context(use_engine(create_store_engine(data_directory)))
        guard = FileGuard(engine) if engine.name == "sqlite" else ServerGuard(engine)
        stack.callback(guard.close)
        if isinstance(guard, ServerGuard):
            guard.ensure_ownership()
        yield engine, guard


@contextmanager
def use_engine(engine: Engine) -> Iterator[Engine]:
    """Translates database errors to SetupError, and disposes of `engine` on exit."""
    try:
        yield engine
    except DBAPIError as error:
        advice = "; `pinpitch restore` puts a backup in its place" * is_corruption_error(error)
        raise SetupError(
            f"{engine.url.database} cannot be used: {get_driver_message(error)}{advice}"
        ) from error
    finally:
        engine.dispose()
