"""Writes settings into a line's file, preserving its comments, layout and permissions."""

import errno
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from models.atomic_file import write_atomically
from service.errors import ConflictError

# New values by `table.key`. None removes the key, so that its default applies.
Changes = Mapping[str, object]
_BOM = "\ufeff"
_BARE_NEWLINE = re.compile(r"(?<!\r)\n")


def save_changes(path: Path, changes: Changes) -> None:
    """Edits the file atomically. On failure, the error says how to make the edit by hand."""
    try:
        target = path.resolve()  # so that a symbolic link is not replaced by a regular file
        _replace_file(target, apply_changes(target.read_bytes().decode(), changes))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        steps = "; ".join(_describe_manual_edit(name, value) for name, value in changes.items())
        raise ConflictError(
            f"{path} cannot be written ({reason}): {steps}, then reload the files"
        ) from error


def apply_changes(text: str, changes: Changes) -> str:
    """Returns the TOML `text` with `changes`. A table is removed with its last key."""
    try:
        document = tomlkit.parse(text.removeprefix(_BOM))
    except TOMLKitError as error:
        raise ValueError(error) from error
    for name, value in changes.items():
        table_name, key = name.split(".")
        if not isinstance(table := document.get(table_name, {}), dict):
            raise ValueError(f"{table_name} is not a table")
        if value is not None:
            document.setdefault(table_name, tomlkit.table())[key] = value
        elif table.pop(key, None) is not None and not table:
            del document[table_name]
    edited = _BOM * text.startswith(_BOM) + document.as_string()
    # tomlkit ends the lines that it adds with LF, even in a file that uses CRLF.
    return edited if _BARE_NEWLINE.search(text) else _BARE_NEWLINE.sub("\r\n", edited)


def _describe_manual_edit(name: str, value: object) -> str:
    table_name, key = name.split(".")
    if value is None:
        return f"take `{key}` out of its [{table_name}] table"
    return f"put the line `{tomlkit.dumps({key: value}).strip()}` in its [{table_name}] table"


def _replace_file(path: Path, text: str) -> None:
    original = path.stat()
    if not original.st_mode & stat.S_IWUSR:  # an atomic rename would bypass the permission
        raise PermissionError(errno.EACCES, "it is read-only")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())
        with suppress(OSError):  # only root may change the owner, so the group is set first
            os.chown(temporary_path, -1, original.st_gid)
            os.chown(temporary_path, original.st_uid, -1)
        temporary_path.chmod(stat.S_IMODE(original.st_mode))
