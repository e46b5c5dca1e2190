"""Backup and restore. A backup is one SQLite file: the database, and the station's other files."""

import os
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection, Engine, func, inspect, select
from sqlalchemy.exc import DBAPIError

from service.errors import SetupError
from service.storage import register_schema, schema
from service.storage.engines import (
    FILE_NAME,
    create_sqlite_engine,
    create_store_engine,
    get_driver_message,
    is_corruption_error,
)
from service.storage.formats import (
    copy_rows,
    copy_to_file,
    get_schema_revision,
    make_backup_path,
    migrate_database,
)
from service.storage.line_registry import recover_registry
from service.storage.records import AuditEntry
from service.storage.station_files import ServedFiles, StationFiles
from service.storage.store import lock_database, use_engine
from service.storage.tokens import read_principals, reconcile_tokens

_ALARM_ID_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)
_MAX_CLOCK_ALARM_ID = 2 * 10**9  # alarm IDs are 32-bit signed integers
_ALARM_ID_GAP = 10**6  # more alarms than a line raises between a backup and its restore


@dataclass(frozen=True)
class RestoreResult:
    archive_path: Path | None  # a backup of the previous content; None if there was none
    suspended_tokens: list[str]  # by name
    extracted_files: ServedFiles | None  # None if the user's files are unchanged, or were not held


def create_backup(data_directory: Path, path: Path) -> list[str]:
    """Writes a backup to `path`, which must not exist. The service may be running.

    Returns a description of each file that could not be included.
    """
    if path.exists():
        raise SetupError(f"{path} exists: choose another name")
    if not path.parent.is_dir():
        raise SetupError(f"{path.parent}: no such directory")
    with use_engine(create_store_engine(data_directory)) as engine:
        is_missing = engine.name == "sqlite" and not (data_directory / FILE_NAME).is_file()
        if is_missing or get_schema_revision(engine) is None:
            raise SetupError(f"{engine.url.database} holds no pinpitch data")
        try:
            return _write_backup(engine, data_directory, path)
        except (DBAPIError, sqlite3.Error) as error:
            raise SetupError(f"{path} was not written: {get_driver_message(error)}") from error


def restore_backup(path: Path, data_directory: Path) -> RestoreResult:
    """Replaces the station's data by the backup at `path`. If interrupted, it can be run again.

    No revoked token is reactivated, and no alarm ID is used again.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        use_engine(create_sqlite_engine(_copy_database(path, Path(scratch, path.name)))) as source,
    ):
        if not _is_intact(source):
            raise SetupError(f"{path} is not a pinpitch backup, or is damaged")
        migrate_database(source, None)
        with lock_database(data_directory) as (engine, _), source.begin() as backup:
            files = StationFiles.read_backup(backup)
            is_own_backup = files.is_from_directory(data_directory)
            principals = _read_if_possible(engine, read_principals) or {}
            used_id = max(
                _get_used_alarm_id(backup), _read_if_possible(engine, _get_used_alarm_id) or 0
            )
            archive_path = _archive_database(engine, data_directory)
            migrate_database(engine, None)
            files.restore_state(data_directory)
            recover_registry(backup, data_directory, path)
            suspended_tokens = reconcile_tokens(backup, data_directory, principals, is_own_backup)
            _set_first_alarm_id(backup, _choose_first_alarm_id(used_id, datetime.now(UTC)))
            _write_audit_entry(backup, path.name, suspended_tokens)
            with engine.begin() as target:
                copy_rows(backup, target, register_schema.metadata)
            extracted_files = files.extract_user_files(data_directory)
    _transfer_ownership(data_directory)
    return RestoreResult(archive_path, suspended_tokens, extracted_files)


def _write_backup(engine: Engine, data_directory: Path, path: Path) -> list[str]:
    # A write moves from the journal to the database, so this order loses none.
    files = StationFiles.read_directory(data_directory)
    copy_to_file(engine, path, files.write_backup)
    return files.omissions


def _get_used_alarm_id(connection: Connection) -> int:
    """Returns the highest alarm ID that any line has used or that a restore has skipped."""
    columns = [schema.alarms.c.id]
    if inspect(connection).has_table(schema.id_floors.name):
        columns.append(schema.id_floors.c.first_id)
    return max(connection.scalar(select(func.max(column))) or 0 for column in columns)


def _choose_first_alarm_id(used_id: int, now: datetime) -> int:
    """Returns an ID beyond those of the alarms that were raised since the backup, and lost.

    A line raises less than one alarm a second on average, so the seconds since the epoch exceed
    every ID so far, even those that followed another restore of the same backup.
    """
    clock_id = int((now - _ALARM_ID_EPOCH).total_seconds())
    if used_id < clock_id < _MAX_CLOCK_ALARM_ID:
        return clock_id
    return used_id + _ALARM_ID_GAP + secrets.randbelow(_ALARM_ID_GAP)  # the clock is wrong


def _set_first_alarm_id(connection: Connection, first_id: int) -> None:
    key = {"table_name": schema.alarms.name}
    connection.execute(schema.id_floors.delete().filter_by(**key))
    connection.execute(schema.id_floors.insert(), {**key, "first_id": first_id})


def _write_audit_entry(connection: Connection, backup_name: str, suspended: list[str]) -> None:
    """Adds the restore to the service's own audit trail, whose `line` is empty."""
    audit = schema.audit
    entry_id = (connection.scalar(select(func.max(audit.c.id)).filter_by(line="")) or 0) + 1
    detail = f"{backup_name!r}; suspended tokens: {', '.join(suspended) or 'none'}"
    entry = AuditEntry.create_now(entry_id, "pinpitch", "backup restored", detail)
    connection.execute(audit.insert(), {"line": "", **entry.model_dump()})


def _transfer_ownership(data_directory: Path) -> None:
    """Gives the files that root has restored to the directory's owner, who runs the service."""
    owner = data_directory.stat()
    if os.geteuid() == 0 and owner.st_uid != 0:
        for path in data_directory.rglob("*"):
            if (status := path.lstat()).st_uid == 0 and (path.is_dir() or status.st_nlink == 1):
                os.lchown(path, owner.st_uid, owner.st_gid)


def _copy_database(path: Path, copy_path: Path) -> Path:
    """Copies an SQLite file with its write-ahead log, which has the newest rows of one in use."""
    wal_path = Path(f"{path.resolve()}-wal")
    if wal_path.exists():
        try:  # only SQLite can copy both consistently while they are being written
            with (
                closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as source,
                closing(sqlite3.connect(copy_path)) as target,
            ):
                source.execute("SELECT 1 FROM sqlite_master")  # raises where `backup` would hang
                source.backup(target)
            return copy_path
        except sqlite3.Error:  # for example on a read-only disk
            shutil.copyfile(wal_path, f"{copy_path}-wal")
    return shutil.copyfile(path, copy_path)


def _read_if_possible[T](engine: Engine, read: Callable[[Connection], T]) -> T | None:
    """Returns None if the database is empty or corrupt."""
    try:
        if get_schema_revision(engine):
            with engine.connect() as connection:
                return read(connection)
    except DBAPIError as error:
        if not is_corruption_error(error):
            raise
    return None


def _is_intact(engine: Engine) -> bool:
    """Returns whether an SQLite file passes its integrity check and is a pinpitch database."""
    try:
        with engine.connect() as connection:
            result = connection.exec_driver_sql("PRAGMA quick_check").scalar()
            return result == "ok" and inspect(connection).has_table("laps")
    except DBAPIError:
        return False


def _archive_database(engine: Engine, data_directory: Path) -> Path | None:
    """Copies the database to the backups directory. A corrupt file is moved there instead."""
    archive_path = make_backup_path(data_directory, "before-restore")
    try:
        if get_schema_revision(engine) is None:
            return None
        if engine.name != "sqlite" or _is_intact(engine):
            _write_backup(engine, data_directory, archive_path)
            return archive_path
    except DBAPIError as error:
        if not is_corruption_error(error):
            raise
    engine.dispose()
    for suffix in "-wal", "-shm", "":
        if (path := data_directory / f"{FILE_NAME}{suffix}").exists():
            path.replace(f"{archive_path}{suffix}")
    return archive_path
