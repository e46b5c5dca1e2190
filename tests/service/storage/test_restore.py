"""A backup is the whole station, also when it is restored into an empty directory."""

import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from service.config.line import load_line
from service.errors import ConflictError, SetupError
from service.rules.conditions import create_fault
from service.runtime.history import HistoryWriter
from service.storage.backup import _choose_first_alarm_id, create_backup, restore_backup
from service.storage.certificates import HTTP_FILES, ensure_self_signed
from service.storage.engines import create_store_engine
from service.storage.formats import copy_to_file
from service.storage.line_registry import NamingOptions, register_lines
from service.storage.records import Window
from service.storage.station_files import ServedFiles, save_served_files
from service.storage.store import open_store, use_engine
from service.storage.tokens import TokenStore, load_admin_token
from tests.service.cli.in_process import invoke_command

STORED = Path(__file__).parents[2] / "support/stored"
LINE = load_line(STORED / "line.toml")


@contextmanager
def open_station(directory, line_ids=("a", "b"), units=None):
    """Starts like the service, with Modbus."""
    lines = [replace(LINE, id=line_id) for line_id in line_ids]
    with open_store(directory) as store:
        addresses = register_lines(store, lines, NamingOptions(new=line_ids), units or {})
        histories = {line.id: HistoryWriter(line, store) for line in lines}
        for history in histories.values():
            history.save_checkpoint()
        yield SimpleNamespace(
            units={line_id: address.unit for line_id, address in addresses.items()},
            tokens=TokenStore(store.database, directory, load_admin_token(directory)),
            histories=histories,
        )


def raise_alarm(station, line_id="a"):
    """Raises and clears a fault, and returns its ID."""
    history = station.histories[line_id]
    manager = history.create_alarm_manager()
    for conditions in [], [create_fault("cannot_see", "no frames")], []:
        for change in manager.update_alarms(conditions, set(), datetime.now(UTC)):
            history.write_alarm_change(change).result(60)
    return change.alarm.id


def create_bare_backup(directory, path):
    """Writes a backup as release 0.2.0 did: only the database."""
    with use_engine(create_store_engine(directory)) as engine:
        copy_to_file(engine, path)


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A station with a backup, after which a token was revoked and an alarm was raised."""
    monkeypatch.delenv("PINPITCH_TOKEN", raising=False)
    old = SimpleNamespace(directory=tmp_path / "old", backup=tmp_path / "backup.db")
    with open_station(old.directory, ["b", "a"]) as station:
        old.kept, old.revoked = (
            station.tokens.create_token(name, "admin", "admin") for name in ("kept", "revoked")
        )
        create_backup(old.directory, old.backup)
        create_bare_backup(old.directory, tmp_path / "bare.db")
        station.tokens.revoke_token("revoked", "admin")[1].result(60)
        old.alarm_id = raise_alarm(station)
    return old


@pytest.mark.parametrize("was_started", [False, True], ids=["empty", "started once"])
def test_new_directory_keeps_units_and_repeats_no_alarm_id(old, tmp_path, was_started):
    if was_started:
        with open_station(tmp_path / "new"):
            pass
    restore_backup(old.backup, tmp_path / "new")
    with open_station(tmp_path / "new", ["a", "b", "c"]) as station:
        assert station.units == {"a": 2, "b": 1, "c": 3}
        assert min(raise_alarm(station, line_id) for line_id in "ac") > old.alarm_id


def test_alarm_ids_differ_between_two_restores_and_with_a_wrong_clock():
    now = datetime(2030, 1, 1, tzinfo=UTC)
    first_id = _choose_first_alarm_id(10, now)
    assert _choose_first_alarm_id(10, now + timedelta(days=1)) > first_id + 50_000
    for year in 1970, 2029, 2200:
        assert first_id + 10**5 < _choose_first_alarm_id(first_id, now.replace(year=year)) < 2**31


def test_new_directory_suspends_old_tokens_until_an_admin_confirms_them(old, tmp_path):
    directory = tmp_path / "new"
    for _ in range(2):  # the first restore must not count as knowledge for the second
        assert restore_backup(old.backup, directory).suspended_tokens == ["kept", "revoked"]
    with open_station(directory) as station:
        tokens = station.tokens
        for token in old.kept, old.revoked, load_admin_token(old.directory):
            assert tokens.authenticate_token(token) is None
        assert tokens.find_active_principal("kept") is None  # as OPC UA asks
        assert tokens.authenticate_token(load_admin_token(directory)).role == "admin"
        create_backup(directory, tmp_path / "second.db")
        tokens.confirm_token("kept", "admin")[1].result(60)
        actions = [entry.action for entry in tokens.records.list_audit_entries(Window(2))]
        assert actions == ["token confirmed", "backup restored"]
    assert restore_backup(tmp_path / "second.db", directory).suspended_tokens == ["revoked"]
    with open_station(directory) as station:
        assert station.tokens.authenticate_token(old.kept).name == "kept"
        assert station.tokens.authenticate_token(old.revoked) is None
        station.tokens.revoke_token("revoked", "admin")
        with pytest.raises(ConflictError, match="revoked for good"):
            station.tokens.confirm_token("revoked", "admin")


@pytest.mark.parametrize("backup_name", ["backup.db", "bare.db"])
def test_own_directory_keeps_its_newer_units_and_knows_its_revocations(old, tmp_path, backup_name):
    with open_station(old.directory, units={"a": 7}):
        pass
    assert restore_backup(tmp_path / backup_name, old.directory).suspended_tokens == []
    with open_station(old.directory) as station:
        assert station.units == {"a": 7, "b": 1}
        assert station.tokens.authenticate_token(old.kept)
        assert station.tokens.authenticate_token(old.revoked) is None
        assert raise_alarm(station) > old.alarm_id


def test_own_directory_without_database_and_journal_suspends_old_tokens(old):
    shutil.rmtree(old.directory / "journal")
    (old.directory / "pinpitch.db").write_bytes(b"damaged" * 1000)
    assert restore_backup(old.backup, old.directory).suspended_tokens == ["kept", "revoked"]


def test_units_that_an_old_backup_lacks_are_never_guessed(old, tmp_path):
    assert restore_backup(tmp_path / "bare.db", tmp_path / "new").suspended_tokens
    with pytest.raises(SetupError, match="Modbus unit of a and b"), open_station(tmp_path / "new"):
        pass
    with open_store(tmp_path / "new") as store:  # without Modbus they are not needed
        assert register_lines(store, [replace(LINE, id="a")], NamingOptions(), None)["a"].code
    for units in {"a": 2, "b": 1}, {}:
        with open_station(tmp_path / "new", units=units) as station:
            assert station.units == {"a": 2, "b": 1}
    shutil.copy(old.directory / "lines.json", tmp_path)
    restore_backup(tmp_path / "bare.db", tmp_path / "other")
    with open_station(tmp_path / "other") as station:
        assert station.units == {"a": 2, "b": 1}


def test_backup_of_release_0_2_restores(tmp_path):
    """The sample is that release's `pinpitch backup`, with two lines, a token and an alarm."""
    shutil.unpack_archive(STORED / "backup-0.2.0.zip", tmp_path)
    assert restore_backup(tmp_path / "backup.db", tmp_path / "new").suspended_tokens == ["scada"]
    with open_station(tmp_path / "new", units={"a": 2, "b": 1}) as station:
        assert station.histories["a"].records.get_alarm(1).message.startswith("no camera has")
        assert raise_alarm(station) > 2


def test_alarm_that_only_the_journal_holds_is_in_the_backup(tmp_path):
    with open_station(tmp_path / "old") as station:
        history = station.histories["a"]
        history.submit_barrier().result(60)
        history._database.close()
        fault = create_fault("cannot_see", "no frames")
        manager = history.create_alarm_manager()
        history.write_alarm_change(*manager.update_alarms([fault], set(), datetime.now(UTC)))
    create_backup(tmp_path / "old", tmp_path / "backup.db")
    restore_backup(tmp_path / "backup.db", tmp_path / "new")
    with open_station(tmp_path / "new") as station:
        (alarm,) = station.histories["a"].create_alarm_manager().current
        assert alarm.message == "no frames"


def test_line_plant_and_certificate_files_survive_the_loss_of_the_computer(tmp_path):
    (config := tmp_path / "old/etc/lines").mkdir(parents=True)
    for name in "line.toml", "line.calibration.json":
        shutil.copy(STORED / name, config)
    (config / "line.calibration.json.1").write_text("{}")
    (config.parent / "plant.toml").write_text('[mqtt]\nhost = "broker"\npassword_file = "secret"\n')
    (config.parent / "secret").write_text("password")
    with open_station(data := tmp_path / "old/data"):
        served = ServedFiles(lines=[config / "line.toml"], plant=config.parent / "plant.toml")
        save_served_files(data, served)
    key_pair = [path.read_bytes() for path in ensure_self_signed(HTTP_FILES, data, "::1", [])]
    backup = tmp_path / "backup.db"
    assert create_backup(data, backup) == []
    assert backup.stat().st_mode & 0o777 == 0o600
    assert restore_backup(backup, data).extracted_files is None
    (config.parent / "secret").unlink()
    assert "plant.toml names" in invoke_command("backup", tmp_path / "b.db", "--data", data).stderr
    shutil.rmtree(tmp_path / "old")

    (data := tmp_path / "new").mkdir()
    owner_id = os.geteuid() or 10001  # root restores for the service's user
    os.chown(data, owner_id, -1)
    output = invoke_command("restore", backup, "--data", data).stdout
    files = data / "restored-files"
    assert (
        f"serve --config {files}/lines/line.toml --plant {files}/plant.toml --data {data}" in output
    )
    assert load_line(files / "lines/line.toml").calibration_id == LINE.calibration_id
    assert (files / "secret").read_text() == "password"
    assert (files / "lines/line.calibration.json.1").exists()
    assert [
        path.read_bytes() for path in ensure_self_signed(HTTP_FILES, data, "::1", [])
    ] == key_pair
    assert {path.stat().st_uid for path in data.rglob("*")} == {owner_id}


def test_backup_with_a_path_outside_the_data_directory_is_rejected(old, tmp_path):
    with closing(sqlite3.connect(old.backup)) as database, database:
        database.execute("INSERT INTO station_files VALUES ('journal/../../file', x'00')")
    with pytest.raises(SetupError, match="the backup is damaged"):
        restore_backup(old.backup, tmp_path / "new")
