"""Backups, and data that earlier releases stored."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData

from models.weights import Weights
from service.config.line import load_line
from service.config.plant import load_plant
from service.errors import SetupError
from service.runtime.history import HistoryWriter
from service.storage.backup import create_backup, restore_backup
from service.storage.checkpoints import decode_state
from service.storage.engines import create_sqlite_engine, create_store_engine
from service.storage.formats import copy_rows
from service.storage.records import RecordRepository, Window
from service.storage.store import open_store
from tests.support.images import PINPITCH, expect_cli_error, run_cli
from tests.support.rig import Rig, create_worn_spacings
from tests.support.serving import serve_line, wait_until

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/support/stored"


def create_released_database(file, revision="0002"):
    with closing(sqlite3.connect(file)) as database:
        database.executescript((STORED / f"database-{revision}.sql").read_text())
    return file


def assert_whole(directory):
    with open_store(directory) as store:
        history = HistoryWriter(load_line(STORED / "line.toml"), store)
        state, (alarm,) = history.checkpoint, history.records.list_standing_alarms()
        assert state.chain_map.previous_values["mm"].tolist() == [100, 102] * 4
        assert (state.surface.damage[3].kind, state.wear.trend_from_lap) == ("cracked", 1)
        assert (alarm.link, alarm.state) == (3, "unacknowledged")
        assert history.laps.get_link_history(3, Window())[0][0].pitch_mm == 102
        assert history.records.list_audit_entries(Window())[0].detail == "link 3 looks cracked"


def test_files_of_the_first_format_still_open():
    line = load_line(STORED / "line.toml")
    assert (line.chain.links, line.calibration.image_size) == (8, (2048, 2048))
    assert load_plant(ROOT / "deploy/plant.toml", None).modbus.port == 5020
    weights = Weights.from_file(STORED / "weights.safetensors")
    assert (weights.design.size, weights.gate_score) == ("fast", 0.5)
    assert not weights.design.covariance
    assert (list(weights.graphs), weights.tensors["kernel"].tolist()) == (["gate"], [0, 1, 2])


def test_a_database_of_release_0_1_opens_whole_and_is_copied_first(tmp_path, database, monkeypatch):
    revision = "0002"
    file = create_released_database(tmp_path / "pinpitch.db", revision)
    if database:
        monkeypatch.setenv(*database.popitem())
        config, tables, engine = Config(), MetaData(), create_store_engine(tmp_path)
        config.set_main_option("script_location", "service.storage:migrations")
        with create_sqlite_engine(file).begin() as source, engine.begin() as target:
            config.attributes["connection"] = target
            command.upgrade(config, revision)
            tables.reflect(target)
            copy_rows(source, target, tables)
        engine.dispose()
    assert_whole(tmp_path)
    copies = list(tmp_path.glob(f"backups/format-{revision}-*"))
    assert len(copies) == 1
    for copy in copies:
        monkeypatch.delenv("PINPITCH_DATABASE", raising=False)
        assert restore_backup(copy, tmp_path / "again").archive_path is None
        assert_whole(tmp_path / "again")


@pytest.mark.parametrize("start", [0, 8192], ids=["its header", "its tables"])
def test_a_damaged_database_is_refused_with_advice_and_kept_by_a_restore(tmp_path, start):
    backup = create_released_database(tmp_path / "backup.db", "0002")
    data = tmp_path / "data"
    restore_backup(backup, data)
    whole = (data / "pinpitch.db").read_bytes()
    (data / "pinpitch.db").write_bytes(damaged := whole[:start].ljust(len(whole), b"\xff"))
    with pytest.raises(SetupError, match="pinpitch restore"):
        assert_whole(data)
    with pytest.raises(SetupError):
        create_backup(data, tmp_path / "of-damage.db")
    assert restore_backup(backup, data).archive_path.read_bytes() == damaged
    assert_whole(data)
    assert not (tmp_path / "of-damage.db").exists()


def test_there_is_no_backup_of_nothing(tmp_path, database):
    backup = "backup", tmp_path / "backup.db", "--data", tmp_path
    assert "holds no pinpitch data" in expect_cli_error(*backup, env=os.environ | database)
    assert not list(tmp_path.iterdir())


def undo_scale(lap):
    """Returns `lap` without the estimate of the scale, which a running line keeps revising."""
    revised = "elongation_pct", "worst_section_pct", "u_pct", "baseline_pct", "baseline_u_pct"
    relative = {key: lap[key] + lap["baseline_pct"] for key in revised[:2]}
    return {key: value for key, value in lap.items() if key not in revised} | relative


@pytest.mark.live
def test_a_backup_taken_while_running_restores_into_either_database(worn_line, tmp_path, database):
    backup, data = tmp_path / "backup.db", "--data"
    with serve_line(worn_line, tmp_path / "old") as service:
        service.wait_for_signals(warning=1)
        laps = wait_until(lambda: service.get("laps")["items"][1:])
        alarm = service.post("alarms/1/ack").json()
        body = {"name": "scada", "role": "viewer"}
        token = service.post(f"{service.url}/api/v1/tokens", body).json()["token"]
        run_cli("backup", backup, data, tmp_path / "old")
        assert "another pinpitch" in expect_cli_error("restore", backup, data, tmp_path / "old")
    assert "not a pinpitch backup" in expect_cli_error("restore", worn_line, data, tmp_path / "new")
    environment = os.environ | database
    restore = [PINPITCH, "restore", backup, data, tmp_path / "new"]
    assert b"they are off: scada" in subprocess.check_output(restore, env=environment)
    with serve_line(worn_line, tmp_path / "new", env=database) as service:
        headers = {"Authorization": f"Bearer {token}"}
        assert "must confirm it" in service.http.get("plc", headers=headers).json()["detail"]
        service.post(f"{service.url}/api/v1/tokens/scada/confirm").raise_for_status()
        assert service.http.get("plc", headers=headers).is_success
        restored = service.get("laps", before=laps[0]["id"] + 1)["items"]
        for lap, original in zip(restored, laps, strict=True):
            assert undo_scale(lap) == pytest.approx(undo_scale(original))
        assert service.get("alarms/1")["acknowledged_at"] == alarm["acknowledged_at"]
        assert service.wait_for_signals(ok=1, identified=1)["elongation_bp"] == pytest.approx(
            170, abs=8
        )
        assert service.get("links/3/history")["items"]
        assert service.trigger_worker_fault()["id"] > 10**6
        other = tmp_path / ("other" if database else "new")
        assert "another pinpitch" in expect_cli_error(
            "serve", "--config", worn_line, data, other, "--port", 0, env=environment
        )
        subprocess.run(
            [PINPITCH, "backup", tmp_path / "again.db", data, tmp_path / "new"],
            env=environment,
            check=True,
        )
    run_cli("restore", tmp_path / "again.db", data, tmp_path / "old")


def test_a_released_line_keeps_its_numbers_and_learns_its_descriptors(tmp_path):
    """The sample is from this chain's fourth lap, and has its bad joint as link 0."""
    with (
        closing(sqlite3.connect(create_released_database(tmp_path / "pinpitch.db"))) as database,
        database,
    ):
        sample = (STORED / "checkpoint-0002.npz").read_bytes()
        database.execute("UPDATE lines SET memory = ?", [sample])
    rig = Rig(
        create_worn_spacings(40, 1.2, np.random.default_rng(1)),
        marks=1,
        clearance=0,
        eccentricity=0,
    )
    rig.spacings[13] = 108
    with open_store(tmp_path) as store:
        rig.state = decode_state(RecordRepository(store.database, "line").load_checkpoint())
    ids = rig.state.chain_map.ids.tolist()
    for pitches in 90, 1:
        rig.restart_line()
        rig.position += 17
        rig.run_chain(pitches)
        assert [rig.get_true_link(number) for number in (0, 1)] == [13, 14]
        assert (rig.state.chain_map.ids.tolist(), rig.count_misfiled()) == (ids, 0)
