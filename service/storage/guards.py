"""Guards the service's use of its database. `ensure_ownership` runs before each write."""

import logging
from pathlib import Path

from sqlalchemy import Connection, Engine, func, select
from sqlalchemy.exc import DBAPIError

from models.atomic_file import write_atomically
from service.errors import SetupError

_ADVISORY_LOCK_KEY = int.from_bytes(b"pinpitch")
_log = logging.getLogger(__name__)


class Guard:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connection: Connection | None = None

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()
            connection.close()


class ServerGuard(Guard):
    """Holds PostgreSQL's advisory lock, and reacquires it after a lost connection."""

    def ensure_ownership(self) -> None:
        if self._connection:
            try:
                self._connection.scalar(select(1))
                return
            except DBAPIError:
                self.close()
        connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        if not connection.scalar(select(func.pg_try_advisory_lock(_ADVISORY_LOCK_KEY))):
            connection.close()
            raise SetupError(f"another pinpitch is using the database {self._engine.url.database}")
        self._connection = connection


class FileGuard(Guard):
    """Recreates the SQLite file if it is deleted or replaced, which SQLite does not detect."""

    _inode = 0

    def ensure_ownership(self) -> None:
        path = Path(self._engine.url.database or "")
        if self._connection and not (path.exists() and path.stat().st_ino == self._inode):
            self._restore_file(self._connection, path)
        if self._connection is None:
            self._connection = self._engine.connect()
            self._inode = path.stat().st_ino
            with self._connection.begin():
                # A read also opens the write-ahead log, so that survives a deletion too.
                self._connection.exec_driver_sql("SELECT 1 FROM lines").all()

    def _restore_file(self, connection: Connection, path: Path) -> None:
        """Writes the content that `connection` still has open to `path`."""
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            connection.connection.execute("VACUUM INTO ?", (str(temporary_path),))
            self.close()
            self._engine.dispose()
            if path.exists() and path.stat().st_size:
                path.replace(path.with_suffix(".replaced"))
            for suffix in "-wal", "-shm":
                Path(f"{path}{suffix}").unlink(missing_ok=True)
        _log.error("%s was removed while in use, and has been written again", path)
