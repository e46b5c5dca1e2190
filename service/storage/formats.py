"""Migrates a database to the current schema, and copies a database of any schema revision."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, MetaData, event

from models.atomic_file import write_atomically
from service.errors import SetupError
from service.storage.engines import create_sqlite_engine

_MIGRATIONS = "service.storage:migrations"
_BATCH_SIZE = 200


def get_schema_revision(engine: Engine) -> str | None:
    """Returns the Alembic revision, or None if pinpitch has never written to the database."""
    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def migrate_database(engine: Engine, data_directory: Path | None) -> None:
    """Upgrades the schema. Unless `data_directory` is None, an older one is first backed up."""
    config = Config()
    revision = get_schema_revision(engine)
    config.set_main_option("script_location", _MIGRATIONS)
    known_revisions = [
        script.revision for script in ScriptDirectory.from_config(config).walk_revisions()
    ]
    if revision and revision not in known_revisions:
        name = Path(engine.url.database or "").name
        raise SetupError(f"{name} was written by a newer pinpitch: upgrade to open it")
    if revision and revision != known_revisions[0] and data_directory:
        copy_to_file(engine, make_backup_path(data_directory, f"format-{revision}"))
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "head")


def make_backup_path(data_directory: Path, name: str) -> Path:
    """Returns a timestamped path in the backups directory, which it creates."""
    (data_directory / "backups").mkdir(exist_ok=True)
    return data_directory / "backups" / f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.db"


def copy_to_file(
    engine: Engine, path: Path, extra_write: Callable[[Connection], None] = lambda _: None
) -> None:
    """Writes a consistent copy of the database to the SQLite file `path`, atomically.

    `extra_write` can add to the copy.
    """
    reflected = MetaData()
    event.listen(
        reflected,
        "column_reflect",
        lambda _, __, column: column.update(type=column["type"].as_generic(), default=None),
    )
    with write_atomically(path, 0o600) as temporary_path:
        target = create_sqlite_engine(temporary_path)
        with engine.begin() as source, target.begin() as copy:
            reflected.reflect(source)
            reflected.create_all(copy)
            copy_rows(source, copy, reflected)
            extra_write(copy)
        with target.connect() as copy:  # closing would checkpoint too, but hide a full disk
            copy.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        target.dispose()


def copy_rows(source: Connection, target: Connection, tables: MetaData) -> None:
    """Replaces the rows of all `tables` in `target` by those in `source`."""
    for table in tables.sorted_tables:
        target.execute(table.delete())
        result = source.execute(table.select().execution_options(yield_per=_BATCH_SIZE))
        for rows in result.mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
