"""The journal preserves alarms while the database cannot be written."""

import errno
import os
import sqlite3
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from service.alarms.lifecycle import Alarm, Condition
from service.config.line import load_line
from service.errors import StoreError
from service.protocols.modbus import encode_registers
from service.runtime.commands import acknowledge_all_alarms
from service.runtime.history import HistoryWriter
from service.runtime.runner import LineRunner
from service.runtime.supervisor import Supervisor
from service.storage import journal
from service.storage.backup import create_backup, restore_backup
from service.storage.guards import FileGuard, ServerGuard
from service.storage.preallocated_file import SLOT_BYTES, PreallocatedFile
from service.storage.records import AuditEntry, Window
from service.storage.recovery import JournalState, PendingWrite
from service.storage.store import open_store
from tests.support.serving import wait_until

LINE = load_line(Path(__file__).parents[2] / "support/stored/line.toml")
JOINT_WEAR = Condition(
    kind="joint_wear", severity="alarm", message="link 3 is long", link=3, link_id=3
)
MISSING_PIN = Condition(kind="missing_pin", severity="alarm", message="a pin is missing")
CAMERA_FAULT = Condition(kind="cannot_see", severity="fault", message="no frames are coming")


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def outage(monkeypatch):
    """Fails writes at once while `is_active`. With a real lock, SQLite would first wait 5 s."""
    outage = SimpleNamespace(is_active=False)
    for guard in FileGuard, ServerGuard:

        def ensure_ownership(self, original=guard.ensure_ownership):
            return raise_disk_full() if outage.is_active else original(self)

        monkeypatch.setattr(guard, "ensure_ownership", ensure_ownership)
    monkeypatch.setattr("service.storage.database._RETRY_INTERVAL_S", 0.02)
    return outage


@contextmanager
def open_history(directory, outage=None):
    """Opens a line's alarms and history, without a worker. With `outage`, database writes fail."""
    with open_store(directory, ["webhook"]) as store:
        history = HistoryWriter(LINE, store)
        book = history.create_alarm_manager()

        def set_conditions(*conditions):
            for change in book.update_alarms(list(conditions), set(), datetime.now(UTC)):
                history.write_alarm_change(change)
            history.flush_alarms()

        store.database.submit_write(lambda _: None).result(60)
        if outage:
            outage.is_active = True
            wait_until(lambda: store.database.problem)
        yield SimpleNamespace(
            store=store, history=history, book=book, set_conditions=set_conditions
        )
    if outage:
        outage.is_active = False


def get_audit_actions(session):
    entries = session.history.records.list_audit_entries(Window(5000))
    return [(entry.alarm, entry.action) for entry in reversed(entries)]


def test_uncommitted_writes_are_stored_once_after_a_restart(
    tmp_path, outage, database, monkeypatch
):
    for name, value in database.items():
        monkeypatch.setenv(name, value)
    with open_history(tmp_path, outage) as session:
        session.set_conditions(JOINT_WEAR, CAMERA_FAULT)
        session.set_conditions(JOINT_WEAR)
        session.history.write_alarm_change(
            session.book.acknowledge_alarm(*session.book.current, "operator", "", datetime.now(UTC))
        )
        session.history.write_audit_entry("operator", "caliper", "1.7 %")
        alarms = session.book.current
        assert not session.history.get_faults()
        assert session.store.outbox.count_pending() == {"webhook": 4}  # without the database
    stale = (file := tmp_path / "journal/line.alarms").read_bytes()
    actions = (1, "raised"), (2, "raised"), (2, "cleared"), (1, "acknowledged"), (None, "caliper")
    for _ in "at the restart", "after a kill between the database's write and the journal's":
        with open_history(tmp_path) as session:
            assert session.book.current == alarms
            assert tuple(session.history.records.list_standing_alarms()) == alarms
            assert get_audit_actions(session) == list(actions)
            assert session.store.outbox.count_pending() == {"webhook": 4}
            assert not session.history.get_faults()
        file.write_bytes(stale)
    with open_history(tmp_path) as session:
        session.set_conditions(JOINT_WEAR, CAMERA_FAULT)
        assert [alarm.id for alarm in session.book.current] == [1, 3]


def test_failure_of_database_and_journal_is_a_fault_across_restarts_until_acknowledged(
    tmp_path, outage, monkeypatch
):
    def create_runner(store):
        return LineRunner(LINE, store, Supervisor(LINE, 1, store.directory), {})

    def read_signals(runner):
        runner.process_report(None)
        return runner.feed.get_signals()

    with (
        monkeypatch.context() as patch,
        pytest.raises(StoreError, match="No space left"),
        open_store(tmp_path) as store,
    ):
        runner = create_runner(store)
        patch.setattr(os, "pwrite", raise_disk_full)
        runner.history.write_audit_entry("operator", "caliper", "1.7 %")[1].result(60)
        assert not read_signals(runner).fault  # the database alone is enough
        outage.is_active = True
        runner.history.write_audit_entry("operator", "caliper", "1.8 %")
        wait_until(lambda: read_signals(runner).fault)
        signals = read_signals(runner)
        assert encode_registers(signals, 1)[12] == signals.alarm_bits == 1 << 15
    outage.is_active = False
    for acknowledge in False, True:
        with open_store(tmp_path) as store:
            runner = create_runner(store)
            assert read_signals(runner).fault
            assert "some may be lost" in runner.feed.snapshot.alarms[0].message
            if acknowledge:
                acknowledge_all_alarms(runner, "operator")
                assert not runner.history.get_faults()
    with open_history(tmp_path) as session:
        assert not session.history.get_faults()


def test_storage_fault_clears_if_nothing_was_lost(tmp_path, outage, monkeypatch):
    with open_history(tmp_path, outage) as session:
        monkeypatch.setattr(os, "pwrite", raise_disk_full)
        session.set_conditions(JOINT_WEAR)
        wait_until(session.history.get_faults)
        outage.is_active = False
        wait_until(lambda: not session.history.get_faults() and get_audit_actions(session))
    with open_history(tmp_path) as session:
        assert (len(session.book.current), session.history.get_faults()) == (1, [])


def test_full_journal_is_a_fault_and_keeps_the_standing_alarms(tmp_path, outage, monkeypatch):
    monkeypatch.setattr(journal, "MAX_PENDING_WRITES", 20)
    with pytest.raises(StoreError, match="it is full"), open_history(tmp_path, outage) as session:
        for conditions in [[CAMERA_FAULT], []] * (journal.MAX_PENDING_WRITES // 2):
            for change in session.book.update_alarms(conditions, set(), datetime.now(UTC)):
                session.history.write_alarm_change(change)
        session.history.flush_alarms()
        assert not session.history.get_faults()
        session.set_conditions(JOINT_WEAR)
        wait_until(session.history.get_faults)
    outage.is_active = False
    with open_history(tmp_path) as session:
        assert [alarm.kind for alarm in session.book.current] == ["joint_wear"]
        assert session.history.get_faults()
        assert len(get_audit_actions(session)) == journal.MAX_PENDING_WRITES + 1


def test_max_pending_writes_fit_the_journal_file(tmp_path):
    writes = []
    for index in range(journal.MAX_PENDING_WRITES):
        entry = AuditEntry.create_now(
            index, "pinpitch", "raised", CAMERA_FAULT.message, alarm=index
        )
        alarm = Alarm(
            **dict(CAMERA_FAULT), id=index, raised_at=datetime.now(UTC), cleared_at=entry.time
        )
        writes.append(PendingWrite(entry=entry, alarm=alarm))
    file = PreallocatedFile(tmp_path / "line.alarms")
    file.write_bytes(JournalState(pending=writes).model_dump_json().encode())
    assert journal.read_journal(file).pending == tuple(writes)


@pytest.mark.parametrize("backup_source", ["data", "another station"])
def test_restore_merges_standing_alarms_with_those_of_the_backup(tmp_path, outage, backup_source):
    data_directory = tmp_path / "data"
    backup = tmp_path / "backup.db"
    with open_history(tmp_path / backup_source) as session:
        session.set_conditions(MISSING_PIN)
    create_backup(tmp_path / backup_source, backup)
    with open_history(data_directory) as session:
        session.set_conditions(JOINT_WEAR)
    with open_history(data_directory, outage) as session:
        session.set_conditions(JOINT_WEAR, CAMERA_FAULT)
    (data_directory / "pinpitch.db").write_bytes(b"damaged" * 1000)
    restore_backup(backup, data_directory)
    for _ in range(2):
        with open_history(data_directory) as session:
            alarms = session.history.records.list_standing_alarms()
            assert {alarm.kind for alarm in alarms} == {"missing_pin", "joint_wear", "cannot_see"}
            assert set(alarms) == set(session.book.current)
            assert [action for _, action in get_audit_actions(session)].count("recovered") >= 1


def test_corrupt_journal_is_a_fault(tmp_path):
    with open_history(tmp_path):
        pass
    (tmp_path / "journal/line.alarms").write_bytes(bytes(1000))
    with open_history(tmp_path) as session:
        assert "some may be lost" in session.history.get_faults()[0].message


def test_preallocated_file_allocates_once_and_survives_a_torn_write(tmp_path):
    file = PreallocatedFile(path := tmp_path / "file")
    file.write_bytes(b"first")
    allocation = path.stat().st_ino, path.stat().st_blocks
    assert allocation[1] * 512 >= 2 * SLOT_BYTES
    file.write_bytes(b"second")
    file.write_bytes(third := os.urandom(10_000))
    assert PreallocatedFile(path).read_bytes() == third
    assert (path.stat().st_ino, path.stat().st_blocks) == allocation
    with path.open("r+b") as torn:
        torn.seek(SLOT_BYTES + 4096)
        torn.write(bytes(4096))
    assert PreallocatedFile(path).read_bytes() == b"second"
    with pytest.raises(OSError, match="it is full"):
        file.write_bytes(os.urandom(SLOT_BYTES))


def test_restore_from_an_open_database_includes_its_write_ahead_log(tmp_path):
    with open_history(tmp_path / "live") as session:
        session.set_conditions(JOINT_WEAR)
        wait_until(lambda: get_audit_actions(session))
        restore_backup(tmp_path / "live/pinpitch.db", tmp_path / "copy")
    with closing(sqlite3.connect(tmp_path / "copy/pinpitch.db")) as restored:
        assert restored.execute("SELECT kind FROM alarms").fetchall() == [("joint_wear",)]
