"""The files that a backup holds beside the database: the data directory's, and the user's own."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import BaseModel
from sqlalchemy import Column, Connection, LargeBinary, MetaData, Table, Text, inspect

from models.atomic_file import write_atomically
from service.config.documents import read_document
from service.config.line import load_line
from service.config.plant import load_plant
from service.errors import USER_FACING_ERRORS, SetupError
from service.storage.certificates import HTTP_FILES, OPCUA_FILES
from service.storage.line_registry import REGISTRY_FILE_NAME
from service.storage.plant_settings import SETTINGS_FILE_NAME
from service.storage.store import SPOOL_DIRECTORY

_SERVED_FILES_NAME = "served-files.json"
# Random, and never restored: it tells a directory's own backups from those of another one.
_DIRECTORY_ID_NAME = "directory-id"
_EXTRACTION_DIRECTORY = "restored-files"
_JOURNAL_DIRECTORY = "journal"
# `admin-token` is left out, because a restore would reactivate one that has been replaced since.
_STATE_FILE_NAMES = (
    *(REGISTRY_FILE_NAME, SETTINGS_FILE_NAME, _SERVED_FILES_NAME),
    *(HTTP_FILES.key_name, HTTP_FILES.certificate_name),
    *(OPCUA_FILES.key_name, OPCUA_FILES.certificate_name),
)
# Only a backup file has this table. An absolute `path` is a user's file; any other is relative to
# the data directory.
_files_table = Table(
    "station_files",
    MetaData(),
    Column("path", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)
_log = logging.getLogger(__name__)


class ServedFiles(BaseModel):
    """The absolute paths that the service was last started with."""

    lines: list[Path] = []
    plant: Path | None = None


def save_served_files(data_directory: Path, served: ServedFiles) -> None:
    """Records the paths for `pinpitch backup`, which is given only the data directory."""
    path = data_directory / _SERVED_FILES_NAME
    content = served.model_dump_json(indent=1).encode()
    try:
        if not _has_content(path, content):
            _write_file(path, content)
    except OSError as error:  # the lines must start regardless
        _log.error("%s cannot be written, so backups may lack files: %s", path, error.strerror)


@dataclass
class StationFiles:
    contents: dict[Path, bytes] = field(default_factory=dict)  # by `_files_table`'s path
    omissions: list[str] = field(default_factory=list)  # why each missing file could not be read

    @classmethod
    def read_directory(cls, data_directory: Path) -> Self:
        files = cls()
        id_path = data_directory / _DIRECTORY_ID_NAME
        with suppress(OSError):  # without it, a restore treats the backup as an old release's
            if not id_path.exists():
                _write_file(id_path, secrets.token_hex().encode(), 0o644)
        state_paths = [data_directory / name for name in _STATE_FILE_NAMES]
        state_paths += data_directory.glob(f"{_JOURNAL_DIRECTORY}/[!.]*")
        state_paths += data_directory.glob(f"{SPOOL_DIRECTORY}/*/[!.]*")
        for path in id_path, *state_paths:
            if path.exists():
                files._add_file(path.relative_to(data_directory), path)
        for path in files._list_user_files(data_directory / _SERVED_FILES_NAME):
            files._add_file(Path(os.path.normpath(path)), path)
        return files

    @classmethod
    def read_backup(cls, connection: Connection) -> Self:
        """Returns no files for a bare database, which is what release 0.2.0 wrote."""
        has_table = inspect(connection).has_table(_files_table.name)
        rows = connection.execute(_files_table.select()).all() if has_table else []
        for row in rows:
            if ".." in PurePosixPath(row.path).parts:
                raise SetupError(f"the backup is damaged: it has a file named {row.path!r}")
        return cls({Path(row.path): row.content for row in rows})

    def write_backup(self, connection: Connection) -> None:
        _files_table.drop(connection, checkfirst=True)  # a backup may have been used as a database
        _files_table.create(connection)
        for path, content in self.contents.items():
            connection.execute(_files_table.insert(), {"path": str(path), "content": content})

    def is_from_directory(self, data_directory: Path) -> bool | None:
        """Returns whether these files were read from `data_directory`, or None if unknown."""
        directory_id = self.contents.get(Path(_DIRECTORY_ID_NAME))
        if directory_id is None:
            return None
        return _has_content(data_directory / _DIRECTORY_ID_NAME, directory_id)

    def restore_state(self, data_directory: Path) -> None:
        """Writes the data directory's files. Those of the backup's own directory are newer.

        Another directory takes the backup's files and a new ID, but keeps the journals that it has,
        since they hold active alarms. The spool continues one database, so it is always replaced.
        """
        is_foreign = self.is_from_directory(data_directory) is False
        with suppress(FileNotFoundError):
            shutil.rmtree(data_directory / SPOOL_DIRECTORY)
        for name, content in self.contents.items():
            path = data_directory / name
            if str(name) in _STATE_FILE_NAMES:
                is_needed = is_foreign or not path.exists()
            elif str(name.parent) == _JOURNAL_DIRECTORY:
                is_needed = is_foreign and not path.exists()
            else:
                is_needed = name.is_relative_to(SPOOL_DIRECTORY)
            if is_needed:
                _write_file(path, content)
        if is_foreign:
            (data_directory / _DIRECTORY_ID_NAME).unlink(missing_ok=True)

    def extract_user_files(self, data_directory: Path) -> ServedFiles | None:
        """Writes the user's files to a new subdirectory, in their original relative layout.

        Returns the new paths, or None if every file is unchanged at its original path.
        """
        contents = {path: data for path, data in self.contents.items() if path.is_absolute()}
        if all(_has_content(path, content) for path, content in contents.items()):
            return None
        root = os.path.commonpath([path.parent for path in contents])
        names = (_EXTRACTION_DIRECTORY + f"-{number}" * (number > 1) for number in count(1))
        directory = next(path for name in names if not (path := data_directory / name).exists())

        def get_new_path(path: Path) -> Path:
            return directory.absolute() / os.path.relpath(path, root)

        for path, content in contents.items():
            _write_file(get_new_path(path), content)
        served = ServedFiles.model_validate_json(self.contents[Path(_SERVED_FILES_NAME)])
        return ServedFiles(
            lines=[*map(get_new_path, served.lines)],
            plant=served.plant and get_new_path(served.plant),
        )

    def _add_file(self, name: Path, path: Path) -> None:
        try:
            self.contents[name] = path.read_bytes()
        except OSError as error:
            self.omissions.append(f"{path}: {error.strerror}")

    def _list_user_files(self, served_files_path: Path) -> list[Path]:
        """Returns the served files and those that they name, except the camera's."""
        try:
            served = read_document(served_files_path, ServedFiles, json.loads)
        except SetupError as error:
            self.omissions.append(f"the line and plant files, until the next start: {error}")
            return []
        paths = []
        for path in filter(None, (*served.lines, served.plant)):
            paths.append(path)
            try:
                if path in served.lines:
                    line_file = load_line(path).file
                    paths += _iter_paths(line_file.model_dump(exclude={"camera"}))
                    paths += _list_previous_versions(line_file.calibration.file)
                else:
                    paths += _iter_paths(load_plant(path, None).model_dump())
            except USER_FACING_ERRORS as error:
                self.omissions.append(f"the files that {path.name} names: {error}")
        return list(dict.fromkeys(paths))


def _iter_paths(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _iter_paths(item)


def _list_previous_versions(path: Path) -> list[Path]:
    """Returns `path`.1, `path`.2 and so on, as `save_calibration` names them."""
    siblings = path.parent.iterdir()
    return [other for other in siblings if other.stem == path.name and other.suffix[1:].isdigit()]


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError):
        is_same_size = path.is_file() and path.stat().st_size == len(content)
        return is_same_size and path.read_bytes() == content
    return False


def _write_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with write_atomically(path, mode) as temporary_path:
        temporary_path.write_bytes(content)
