from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData
from sqlalchemy.exc import IntegrityError

from service.alarms.lifecycle import Alarm
from service.errors import SetupError
from service.inspection.state import InspectionState
from service.inspection.status import ChainStatus
from service.maintenance.usage import UsageState
from service.maintenance.work import Removed
from service.runtime.planner import compute_forecast
from service.storage import laps, records
from service.storage.checkpoints import encode_state
from service.storage.database import Database
from service.storage.engines import create_store_engine
from service.storage.formats import migrate_database
from service.storage.laps import Baseline, LapRepository, LapSummary, encode_lap
from service.storage.records import RecordRepository, Window
from service.storage.schema import metadata
from service.storage.store import open_store, use_engine
from service.storage.work_states import WorkStateRepository
from service.tracking.chain_map import create_unmeasured_values
from service.tracking.update import Lap
from tests.support.serving import wait_until

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def engine(tmp_path, database, monkeypatch):
    for name, value in database.items():
        monkeypatch.setenv(name, value)
    migrate_database(engine := create_store_engine(tmp_path), None)
    yield engine
    engine.dispose()


@pytest.fixture
def writer(engine):
    with closing(Database(engine)) as database:
        yield database


def make_alarm(alarm_id, **fields):
    fault = {"kind": "cannot_see", "severity": "fault", "message": "no frames", "raised_at": START}
    return Alarm(id=alarm_id, **fault | fields)


def test_migrations_produce_the_schema(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_newer_database_is_rejected(engine, tmp_path):
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="newer pinpitch"), open_store(tmp_path):
        pass


def test_reserved_space_is_freed_at_startup_on_a_full_disk(tmp_path, monkeypatch):
    def measure_directory_bytes():
        with open_store(tmp_path):
            pass
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    bytes_with_reserve = measure_directory_bytes()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    assert measure_directory_bytes() <= bytes_with_reserve - 2**20


def test_write_is_retried_for_a_broken_database_but_not_for_an_invalid_record(engine, writer):
    def rename_table(old, new):
        with engine.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    repository = RecordRepository(writer, "a")
    invalid_write = writer.submit_write(partial(repository.save_checkpoint, data=None))
    assert isinstance(invalid_write.exception(60), IntegrityError)
    rename_table("alarms", "elsewhere")
    valid_write = writer.submit_write(
        partial(repository.save_alarm, alarm=make_alarm(1, link_id=2**40))
    )
    assert "cannot be written" in wait_until(lambda: writer.problem)
    rename_table("elsewhere", "alarms")
    valid_write.result(60)
    assert (writer.problem, repository.list_standing_alarms()) == (
        None,
        [make_alarm(1, link_id=2**40)],
    )


def test_evidence_eviction_starts_with_old_faults_and_skips_standing_alarms(
    engine, writer, monkeypatch
):
    monkeypatch.setattr(records, "MAX_EVIDENCE_BYTES", 450)
    repository = RecordRepository(writer, "a")
    ended = {"cleared_at": START, "acknowledged_at": START}
    wear = make_alarm(2, kind="joint_wear", severity="alarm", **ended)
    faults = [make_alarm(alarm_id, **ended) for alarm_id in range(3, 9)]
    with engine.begin() as connection:
        for alarm in make_alarm(1), wear, *faults:
            repository.save_alarm(connection, alarm)
            repository.save_evidence(connection, alarm.id, bytes(100))
    assert [key for key in range(1, 9) if repository.get_evidence(key)] == [1, 2, 7, 8]


def save_laps(engine, repository, times, first_link_id=0):
    """Stores a lap of 5 km for each of `times`, thinning as a line does. Wear grows evenly."""
    values = create_unmeasured_values(300)
    with engine.begin() as connection:
        for lap_id, time in enumerate(times, 1):
            values[250] = 100 + lap_id, 0.1, 0, 5
            summary = LapSummary(
                id=lap_id,
                time=time,
                chain=1,
                elongation_pct=0.3 + 0.006 * lap_id,
                u_pct=0.1,
                coverage=1,
                worst_link=0,
                worst_section_pct=1,
                distance_m=5000 * lap_id,
            )
            blocks = encode_lap(Lap(first_link_id + np.arange(300), values))
            repository.save_lap(connection, summary, blocks)
            if lap_id % 5 == 0:
                repository.downsample_laps(connection, lap_id)


def test_old_laps_are_thinned_with_their_readings_whatever_the_clock(engine, writer, monkeypatch):
    monkeypatch.setattr(laps, "RECENT_LAPS", 8)
    first_id = 2**40  # each renumbering allocates new IDs, so they can exceed 32 bits
    repository = LapRepository(writer, "a")
    hours = [hour + 8760 * (30 <= hour < 45) for hour in range(60)]
    save_laps(engine, repository, [START + timedelta(hours=hour) for hour in hours], first_id)
    expected_ids = [1, 8, 16, 24, 32, 36, 40, 44, 46, 48, 50, *range(52, 61)][::-1]
    assert [lap.id for lap in repository.list_laps(Window())] == expected_ids
    readings, _ = repository.get_link_history(first_id + 250, Window())
    assert [reading.pitch_mm for reading in readings] == [100 + lap_id for lap_id in expected_ids]
    assert repository.get_link_history(first_id + 249, Window()) == ([], None)


def test_the_time_left_does_not_depend_on_the_clock(tmp_path):
    def forecast_days_left(name, jump_day, jump_days):
        days = [day - 100 + jump_days * (day >= jump_day) - min(jump_days, 0) for day in range(100)]
        repository = LapRepository(store.database, name)
        save_laps(engine, repository, [datetime.now(UTC) + timedelta(day) for day in days])
        dates, _ = compute_forecast(repository, ChainStatus(trend_from_lap=1), 2.0)
        return (dates.expected_s - datetime.now(UTC).timestamp()) / 86_400

    with open_store(tmp_path) as store, use_engine(create_store_engine(tmp_path)) as engine:
        expected_days = pytest.approx(forecast_days_left("right", 0, 0), rel=0.02)
        assert forecast_days_left("set back", 90, -60) == expected_days
        assert forecast_days_left("set back since the last lap", 100, -160) == expected_days
        assert forecast_days_left("ahead", 97, 365) == expected_days


def test_laps_follow_withdrawals_and_the_newest_estimate_of_the_scale(engine, writer):
    repository = LapRepository(writer, "a")
    save_laps(engine, repository, [START] * 3)
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE laps SET chain = id, calibration = 'c' || id")
        repository.settle_chain(connection, Baseline(3, 0.1, 0.1))
        repository.join_next_chain(connection, UsageState(1, distance_mm=1e6))
        repository.move_readings(connection, {250: 7})
    repository.baseline = Baseline(1, -1.0, 0.0)
    assert [
        (lap.chain, lap.distance_m, round(lap.elongation_pct, 3), round(lap.u_pct, 3))
        for lap in repository.list_laps(Window())
    ] == [(2, 15_000, 0.218, 0.141), (1, 11_000, 1.312, 0.1), (1, 5000, 1.306, 0.1)]
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "INSERT INTO calibrations (line, id, calibration, document, withdrawn) "
            "VALUES ('a', 1, 'c1', '', FALSE), ('a', 2, 'c2', '', TRUE), ('a', 3, 'c1', '', TRUE)"
        )
    readings, _ = repository.get_link_history(7, Window())
    assert [(reading.id, reading.pitch_mm) for reading in readings] == [(3, 104.03), (1, 102.01)]
    assert repository.get_link_history(250, Window()) == ([], None)


def test_only_the_newest_images_of_removed_links_are_kept(engine, writer, monkeypatch):
    monkeypatch.setattr(records, "MAX_REMOVED_IMAGE_BYTES", 250)
    repository = RecordRepository(writer, "a")
    with engine.begin() as connection:
        for link_id in range(6):
            repository.save_link_image(connection, link_id, START, bytes(100))
        repository.prune_link_images(connection, {0, 5})
    assert [key for key in range(6) if repository.get_link_image(key)] == [0, 3, 4, 5]


def test_revision_0005_keeps_each_lap_s_baseline_and_its_last_repair(
    tmp_path, database, monkeypatch
):
    for name, value in database.items():
        monkeypatch.setenv(name, value)
    entries = [
        ("baseline", "baseline +0.120 %", None),
        ("baseline", "baseline +0.300 %", None),
        ("withdrawn", "entry 2 (baseline: baseline +0.300 %)", {"entry": 2}),
        ("new_chain", "chain 2 begins", None),
        ("removed", "2 links removed from link 3", {"first": 3, "links": 2}),
        ("repair_confirmed", "the 3 new links of entry 5 measure as new", None),
    ]
    config = Config()
    config.set_main_option("script_location", "service.storage:migrations")
    with use_engine(create_store_engine(tmp_path)) as engine, engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0005")
        (released := MetaData()).reflect(connection)

        def insert_row(table, **values):
            connection.execute(released.tables[table].insert(), {"line": "a", **values})

        for row_id, (action, detail, facts) in enumerate(entries, 1):
            lap = {"chain": 1, "elongation_pct": 1, "u_pct": 0.1, "coverage": 1}
            insert_row("laps", id=row_id, time=row_id - 0.5, **lap)
            entry = {"actor": "admin", "action": action, "detail": detail, "comment": ""}
            insert_row("audit", id=row_id, time=row_id, facts=facts, **entry)
        insert_row("undo", entry=5, checkpoint=encode_state(InspectionState()), alarms=[])

    with open_store(tmp_path) as store:
        stored_laps = LapRepository(store.database, "a").list_laps(Window())[::-1]
        assert [lap.baseline_pct for lap in stored_laps] == [0, 0.12, 0.3, 0.12, 0, 0]
        (logged,) = WorkStateRepository(store.database, "a").load_log(0)
        assert (logged.entry_id, logged.repair) == (5, Removed(kind="removed", first=3, links=2))
        (outcome,) = RecordRepository(store.database, "a").list_audit_entries(Window(1))
        assert outcome.facts == {"entry": 5}
