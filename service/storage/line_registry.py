"""The registry of a data directory's lines, which keeps each one's Modbus unit and line code."""

import json
import logging
import secrets
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from pydantic import RootModel
from sqlalchemy import Connection, select

from models.atomic_file import write_atomically
from service.config.documents import Table, read_document
from service.config.line import LineConfig
from service.config.plant import MAX_UNIT, Unit
from service.errors import SetupError
from service.storage import schema
from service.storage.journal import get_journal_paths, list_journal_keys, read_journal
from service.storage.preallocated_file import PreallocatedFile
from service.storage.records import RecordRepository
from service.storage.store import Store, get_recordings_directory, get_spool_directory

REGISTRY_FILE_NAME = "lines.json"
_MAX_CODE = 999_999_999  # nine digits are easy to copy, and fit a DINT
_KEY_SUFFIXES = "", "/simulated"
_STORED_KEYS = select(schema.lines.c.line).union(select(schema.alarms.c.line))
_log = logging.getLogger(__name__)


class PlcAddress(Table):
    unit: Unit | None  # None after the unit has been reassigned to another line
    code: int
    is_unit_lost: bool = False  # a restore has found the line, but no record of its unit


_RegistryFile = RootModel[dict[str, PlcAddress]]


@dataclass(frozen=True)
class NamingOptions:
    """Distinguishes a new line from one whose file has been renamed."""

    renamed: Mapping[str, str] = field(default_factory=dict)  # old line ID to new line ID
    new: Collection[str] = ()  # line IDs declared with --new-line
    on_disk: Collection[str] = ()  # IDs of the line files in the served files' directories


def register_lines(
    store: Store,
    lines: Sequence[LineConfig],
    naming: NamingOptions,
    units: Mapping[str, int] | None,
) -> dict[str, PlcAddress]:
    """Applies renames, and returns each line's address.

    `units` has fixed units by line ID, or is None if Modbus is off. Only then can a unit be None.
    """
    path = store.directory / REGISTRY_FILE_NAME
    saved_registry = _read_registry(path)
    registry = dict(saved_registry)
    line_ids = [line.id for line in lines]
    for old, new in naming.renamed.items():
        if new not in line_ids or old in line_ids:
            raise SetupError(f"--renamed {old}={new}: give --config for {new}, and none for {old}")
        _rename_line(store, registry, old, new)
    _check_undeclared_renames(store, lines, naming)
    _assign_codes(registry, line_ids, {*map(_get_line_id, _list_database_keys(store))})
    _assign_units(registry, line_ids, units or {})
    lost_ids = [line_id for line_id in line_ids if registry[line_id].is_unit_lost]
    if lost_ids and units is not None:
        raise SetupError(
            f"the restored backup did not hold the Modbus unit of {' and '.join(lost_ids)}: copy "
            f"the old station's {REGISTRY_FILE_NAME} to {store.directory}, or give the units that "
            "the PLCs poll in modbus.units in the plant file"
        )
    if registry != saved_registry:
        _write_registry(path, registry)
    return {line_id: registry[line_id] for line_id in line_ids}


def recover_registry(connection: Connection, data_directory: Path, backup_path: Path) -> None:
    """Creates a missing registry for the restored database, so that no unit is guessed.

    A backup of release 0.2.0 holds no registry, and its manual says to keep a copy beside it.
    """
    if (path := data_directory / REGISTRY_FILE_NAME).exists():
        return
    line_ids = sorted({_get_line_id(key) for key in connection.scalars(_STORED_KEYS)})
    registry = dict[str, PlcAddress]()
    with suppress(SetupError):
        registry = _read_registry(backup_path.with_name(REGISTRY_FILE_NAME))
    if not registry.keys() >= set(line_ids):  # there is none, or it is another station's
        registry = {}
        _assign_codes(registry, line_ids, line_ids)
        _assign_units(registry, line_ids, {})
        if len(line_ids) > 1:  # the units followed the order of --config, which is unknown
            registry = {
                line_id: PlcAddress(unit=None, code=plc_address.code, is_unit_lost=True)
                for line_id, plc_address in registry.items()
            }
    _write_registry(path, registry)


def _read_registry(path: Path) -> dict[str, PlcAddress]:
    return read_document(path, _RegistryFile, json.loads).root if path.exists() else {}


def _write_registry(path: Path, registry: dict[str, PlcAddress]) -> None:
    text = _RegistryFile(registry).model_dump_json(indent=1, exclude_defaults=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n")


def _list_database_keys(store: Store) -> set[str]:
    return {row["line"] for row in store.database.read_rows(_STORED_KEYS)}


def _get_line_id(key: str) -> str:
    return key.partition("/")[0]


def _rename_line(store: Store, registry: dict[str, PlcAddress], old: str, new: str) -> None:
    """Moves a line's data. `registry` changes last, so a rerun completes an interrupted rename."""
    stored_ids = set(map(_get_line_id, _list_database_keys(store)))
    if not {old, new} & {*stored_ids, *registry}:
        raise SetupError(f"--renamed {old}={new}: {store.directory} has no line named {old}")
    if {old, new} <= registry.keys() or {old, new} <= stored_ids:
        raise SetupError(f"--renamed {old}={new}: {new} has data of its own; choose another name")

    def move_rows(connection: Connection) -> None:
        for table in schema.metadata.sorted_tables:
            for suffix in _KEY_SUFFIXES if "line" in table.c else ():
                has_old_key = table.c.line == old + suffix
                connection.execute(table.update().where(has_old_key).values(line=new + suffix))

    if old in stored_ids:
        store.database.write_now(move_rows)
    for suffix in _KEY_SUFFIXES:
        paths = (
            (
                *get_journal_paths(store.directory, key),
                get_spool_directory(store.directory, key),
                get_recordings_directory(store.directory, key),
            )
            for key in (old + suffix, new + suffix)
        )
        for source, target in zip(*paths, strict=True):
            if source.exists():
                source.replace(target)
    if old in registry:
        registry[new] = registry.pop(old)


def _check_undeclared_renames(
    store: Store, lines: Sequence[LineConfig], naming: NamingOptions
) -> None:
    """Raises SetupError if a new line may be a renamed one, which must not lose its history."""
    keys = _list_database_keys(store)
    known_ids = {*map(_get_line_id, keys), *naming.new}
    unserved = {
        key: _has_wear_alarms(store, key)
        for key in sorted(keys | list_journal_keys(store.directory))
        if _get_line_id(key) not in {line.id for line in lines}
    }
    for line in lines:
        candidates = [
            _get_line_id(key)
            for key, has_wear_alarms in unserved.items()
            if line.simulated == (key != _get_line_id(key))
            and (has_wear_alarms or _get_line_id(key) not in naming.on_disk)
        ]
        if candidates and line.id not in known_ids:
            options = " or ".join(f"--renamed '{line_id}={line.id}'" for line_id in candidates)
            raise SetupError(
                f"{store.directory} has nothing of the line {line.id}, but has data of "
                f"{' and '.join(candidates)}. If it is the same conveyor, start once with "
                f"{options}; if not, with --new-line '{line.id}'"
            )
    for key in filter(unserved.get, unserved):
        _log.warning("the line %s has standing alarms, but is not served", key)


def _has_wear_alarms(store: Store, key: str) -> bool:
    journal = read_journal(PreallocatedFile(get_journal_paths(store.directory, key)[0]))
    alarms = (
        *RecordRepository(store.database, key).list_standing_alarms(),
        *journal.standing.values(),
    )
    return any(alarm.severity != "fault" for alarm in alarms)


def _assign_codes(
    registry: dict[str, PlcAddress], line_ids: list[str], stored_ids: Collection[str]
) -> None:
    """Adds the lines that `registry` lacks.

    A new line's code is random, so that it differs from a namesake's on another station. One in
    `stored_ids` has lost its entry, and gets the code that release 0.2.0 derived from its name.
    """
    for line_id in line_ids:
        if line_id not in registry:
            seed = zlib.crc32(line_id.encode()) if line_id in stored_ids else secrets.randbits(32)
            used_codes = {plc_address.code for plc_address in registry.values()}
            code = next(code for code in count(seed % _MAX_CODE + 1) if code not in used_codes)
            registry[line_id] = PlcAddress(unit=None, code=code)


def _assign_units(
    registry: dict[str, PlcAddress], line_ids: list[str], units: Mapping[str, int]
) -> None:
    """Updates `registry`. Only `units` reassigns a unit: a PLC may poll it for its old line."""
    if unknown := units.keys() - {*line_ids, *registry}:
        raise SetupError(f"modbus.units in the plant file: there is no line named {min(unknown)}")
    for line_id, plc_address in registry.items():
        if line_id not in units and plc_address.unit in units.values():
            if line_id in line_ids:
                raise SetupError(
                    f"modbus.units in the plant file: unit {plc_address.unit} is {line_id}'s; "
                    "give that line a unit there too"
                )
            registry[line_id] = PlcAddress(unit=None, code=plc_address.code)
        elif line_id in units:
            registry[line_id] = PlcAddress(unit=units[line_id], code=plc_address.code)
    for line_id in line_ids:
        if registry[line_id].unit is None and not registry[line_id].is_unit_lost:
            used_units = {other.unit for other in registry.values()}
            unit = min(set(range(1, MAX_UNIT + 1)) - used_units, default=None)
            if unit is None:
                raise SetupError(f"no Modbus unit is left for {line_id}: set one in modbus.units")
            registry[line_id] = PlcAddress(unit=unit, code=registry[line_id].code)
