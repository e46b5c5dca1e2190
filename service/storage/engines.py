"""SQLAlchemy engines for the data directory's SQLite file or for PostgreSQL."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from camera.urls import split_url
from service.errors import SetupError

FILE_NAME = "pinpitch.db"
MAX_READERS = 8
_POOL_SIZE = MAX_READERS + 2  # the writer and the guard have one connection each
# Both ends drop the connection after 10 s without a response. With the system's defaults, the
# server would keep a station's locks for two hours after that station loses power.
_KEEPALIVE = {"keepalives_idle": 4, "keepalives_interval": 2, "keepalives_count": 3}


def create_store_engine(data_directory: Path) -> Engine:
    """Returns the PostgreSQL engine for PINPITCH_DATABASE if that is set, else the SQLite one."""
    url = os.environ.get("PINPITCH_DATABASE", "").strip()
    return (
        _create_postgresql_engine(url) if url else create_sqlite_engine(data_directory / FILE_NAME)
    )


def create_sqlite_engine(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), pool_size=_POOL_SIZE)

    @event.listens_for(engine, "connect")
    def _configure_connection(connection: Any, _: object) -> None:
        connection.isolation_level = None  # otherwise sqlite3 commits each DDL statement
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")

    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _create_postgresql_engine(url_text: str) -> Engine:
    try:
        url = make_url(split_url(url_text).encode_login())  # the password may contain `@`
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise ValueError(url.drivername)
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            pool_size=_POOL_SIZE,
            isolation_level="REPEATABLE READ",
            connect_args={"connect_timeout": 5, "tcp_user_timeout": 10_000, **_KEEPALIVE},
        )
    except (ArgumentError, ValueError):
        raise SetupError("PINPITCH_DATABASE must look like postgresql://user@host/name") from None
    except ImportError:
        raise SetupError("PostgreSQL needs pinpitch's extra `postgresql` installed") from None

    @event.listens_for(engine, "connect")
    def _configure_connection(connection: Any, _: object) -> None:
        for name, value in _KEEPALIVE.items():
            connection.execute(f"SET tcp_{name} = {value}")
        connection.execute("SET tcp_user_timeout = 10000")
        connection.commit()

    return engine


def get_driver_message(error: Exception) -> str:
    """Returns the first line of the driver's message, without the statement and its values."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def is_corruption_error(error: Exception) -> bool:
    code = getattr(getattr(error, "orig", None), "sqlite_errorcode", 0)
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
