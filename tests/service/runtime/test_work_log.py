"""Work entries and calibrations on a real line: their withdrawal, and their durability."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from service.runtime import reconfiguration
from service.storage.backup import create_backup, restore_backup
from tests.support.local_station import LocalStation
from tests.support.rig import PITCH, Rig, create_worn_spacings
from tests.support.serving import wait_until
from tests.support.work_log_machine import WorkLogMachine

LINK_COUNT = 20
BAD_LINK = 13
ARCHIVE = Path(__file__).parents[2] / "support/stored/data-0.2.0.zip"


@pytest.fixture
def create_station(tmp_path):
    stations = []

    def create(wear_pct, kind="roller", link_count=LINK_COUNT, **options):
        spacings = create_worn_spacings(link_count, wear_pct, np.random.default_rng(1), kind, 0.05)
        rig = Rig(spacings, kind=kind, **{"marks": 1} | options)
        stations.append(LocalStation(rig, tmp_path))
        return stations[0]

    yield create
    stations[0].close()


def get_wear_pct(station):
    return station.line.snapshot.chain.wear.elongation_pct


def record_caliper(station, error_pct=0.0):
    length_mm = station.rig.true_spacings.sum() * (1 + error_pct / 100)
    return station.record_work("caliper", pitches=LINK_COUNT, mm=length_mm)


def get_image(station, path):
    station.wait_for_writes()
    return station.send_request("GET", f"{path}/picture.jpg").content


def test_any_sequence_ends_in_the_state_that_the_surviving_entries_give():
    """`make endurance` runs many more sequences."""
    options = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        WorkLogMachine, settings=settings(max_examples=4, stateful_step_count=8, **options)
    )


def test_readings_under_a_wrong_count_put_no_alarm_on_a_healthy_link():
    machine = WorkLogMachine()
    machine.start_line(18, "unplaced")
    machine.record_wrong_work("lengthened", 0.29)
    machine.record_wrong_work("removed", 0.89)
    machine.run_laps(1.2)
    machine.fail_database(is_killed=True)
    machine.teardown()  # which withdraws the entries, and checks the state


def test_a_withdrawn_reading_keeps_the_wear_since_and_revises_the_history(create_station):
    station = create_station(1.3)
    rig = station.rig
    station.run_laps(2.2)
    (first_pct,) = [lap["elongation_pct"] for lap in station.get_items("laps")][-1:]
    entry_id = record_caliper(station, error_pct=0.15)
    assert station.get_items("laps")[-1]["elongation_pct"] > first_pct + 0.05
    for _ in range(3):
        rig.spacings[1::2] += 0.6
        station.run_laps(1)
    station.run_laps(1)
    (alarm,) = [alarm for alarm in station.list_alarms("chain_wear") if alarm.severity == "alarm"]

    station.withdraw_work(entry_id)
    assert get_wear_pct(station) == pytest.approx(rig.true_pct, abs=0.1)
    assert alarm.id in [alarm.id for alarm in station.list_alarms("chain_wear")]
    assert station.get_items("laps")[-1]["elongation_pct"] == pytest.approx(first_pct, abs=0.03)

    # An earlier chain keeps its own last scale, until a reading of that chain is withdrawn.
    entry_id = record_caliper(station, error_pct=0.15)
    last_pct = station.get_items("laps")[-1]["elongation_pct"]
    station.record_work("new_chain")
    assert station.get_items("laps")[-1]["elongation_pct"] == pytest.approx(last_pct)
    station.withdraw_work(entry_id)
    assert station.get_items("laps")[-1]["elongation_pct"] == pytest.approx(first_pct, abs=0.03)


def test_a_wrong_new_chain_is_withdrawn_under_later_entries_and_a_new_link_0(create_station):
    station = create_station(0.8)
    station.rig.spacings[BAD_LINK] += 7
    station.run_laps(2.2)
    (alarm,) = station.list_alarms("joint_wear")
    station.send_request("POST", f"alarms/{alarm.id}/ack").raise_for_status()
    entry_id = station.record_work("new_chain")
    station.run_laps(2.2)
    record_caliper(station)
    marked = station.mark_link()

    station.withdraw_work(entry_id)
    (rejoined,) = station.list_alarms("joint_wear")
    assert (rejoined.link, rejoined.link_id) == ((BAD_LINK - marked) % LINK_COUNT, alarm.link_id)
    assert rejoined.acknowledged
    laps = station.get_items("laps")[::-1]
    assert [lap["chain"] for lap in laps] == [1] * 4
    assert np.diff([lap["distance_m"] for lap in laps]) == pytest.approx([2, 2.4, 2], abs=0.3)
    history = station.get_items(f"links/{rejoined.link}/history")
    assert [lap["pitch_mm"] > PITCH + 7 for lap in history] == [True] * 4
    assert [entry["action"] for entry in station.get_items("maintenance")] == ["caliper"]


@pytest.mark.parametrize("kind", ["replaced", "removed", "new_chain"])
def test_a_withdrawal_brings_back_the_alarm_with_its_images(create_station, kind):
    station = create_station(0.8)
    station.rig.spacings[BAD_LINK] += 7
    station.run_laps(1.5)
    (alarm,) = station.list_alarms("joint_wear")
    station.send_request("POST", f"alarms/{alarm.id}/ack").raise_for_status()
    paths = f"alarms/{alarm.id}", f"links/{alarm.link}"
    images = [get_image(station, path) for path in paths]
    span = {} if kind == "new_chain" else {"first": alarm.link, "links": 2}
    entry_id = station.record_work(kind, **span)
    assert not station.list_alarms("joint_wear")

    station.withdraw_work(entry_id)
    (resumed,) = station.list_alarms("joint_wear")
    assert (resumed.id, resumed.link, resumed.acknowledged) == (alarm.id, alarm.link, True)
    assert all(images) and [get_image(station, path) for path in paths] == images


def test_the_trend_is_joined_and_link_0_kept_where_links_cannot_be_told_apart(create_station):
    station = create_station(0.0, marks=0, eccentricity=0.0)
    station.rig.dirt[:] = 0
    station.run_laps(1.3)
    entry_id = station.record_work("new_chain")
    station.run_laps(1.3)
    station.mark_link()
    link_ids = station.line.snapshot.chain.link_ids.tolist()
    station.withdraw_work(entry_id)
    assert "could not be recognized" in station.get_items("audit")[0]["detail"]
    chain = station.line.snapshot.chain
    assert (chain.origin, chain.link_ids.tolist()) == ("mark", link_ids)
    assert [lap["chain"] for lap in station.get_items("laps")] == [1, 1]


def test_a_withdrawn_camera_check_brings_the_fault_back(create_station):
    station = create_station(0.8)
    station.run_laps(0.5)
    station.rig.across = PITCH
    entry_id = station.record_work("camera_checked")
    station.run_laps(0.5)
    assert station.get_signals().valid
    station.withdraw_work(entry_id)
    wait_until(lambda: station.run_laps(0.5) or station.list_alarms("camera_moved"))


def test_a_withdrawn_repair_is_no_longer_confirmed(create_station):
    station = create_station(0.05)
    station.run_laps(1.3)
    entry_id = station.record_work("replaced", first=4, links=3)
    record_caliper(station)
    assert "nothing is checked" in station.get_items("maintenance")[0]["detail"]
    station.run_laps(1.3)
    assert [entry["facts"] for entry in station.get_json("work-sheet")["outcomes"]] == [
        {"entry": entry_id}
    ]
    station.withdraw_work(entry_id)
    assert station.get_json("work-sheet")["outcomes"] == []


@pytest.mark.parametrize("failing_write", ["any", "the entry's"])
def test_work_that_cannot_be_stored_is_refused_and_changes_nothing(create_station, failing_write):
    station = create_station(0.8)
    station.rig.spacings[BAD_LINK] += 7
    station.run_laps(1.5)
    (alarm,) = station.list_alarms("joint_wear")
    removal = {"kind": "removed", "first": alarm.link, "links": 2}
    table = "lines" if failing_write == "any" else "prior_states"
    with closing(sqlite3.connect(station.directory / "data/pinpitch.db", timeout=60)) as database:
        database.execute(f"ALTER TABLE {table} RENAME TO elsewhere")
        response = station.send_request("POST", "maintenance", removal, key="1")
        database.execute(f"ALTER TABLE elsewhere RENAME TO {table}")
    assert response.status_code == 503
    assert "nothing has been changed" in response.text
    for _ in "before a kill", "and after it":
        assert len(station.line.snapshot.chain.link_ids) == LINK_COUNT
        assert [(a.id, a.link) for a in station.list_alarms("joint_wear")] == [
            (alarm.id, alarm.link)
        ]
        assert station.get_items("maintenance") == []
        station.kill_service()
        station.start_service()
    assert station.send_request("POST", "maintenance", removal, key="1").is_success


@pytest.mark.parametrize("ending", ["stop", "kill", "restore"])
def test_laps_readings_and_images_outlast_a_database_outage(create_station, tmp_path, ending):
    station = create_station(0.8)
    station.run_laps(1.2)
    station.is_outage = True
    wait_until(lambda: station.line.store_problem)
    station.rig.spacings[BAD_LINK] += 7
    station.run_laps(2)
    (alarm,) = station.list_alarms("joint_wear")
    calibration_id = apply_calibration(station, 1.0001)
    links = station.get_items("links")
    assert len(station.get_items("laps")) == 1
    data_directory = tmp_path / "data"
    assert len(list(data_directory.glob("spool/*/*.checkpoint"))) == 1
    if ending == "restore":
        create_backup(data_directory, tmp_path / "backup.db")
    station.stop_service() if ending == "stop" else station.kill_service()
    if ending == "restore":
        shutil.rmtree(data_directory)
        restore_backup(tmp_path / "backup.db", data_directory)

    station.start_service()
    assert [lap["id"] for lap in station.get_items("laps")] == [3, 2, 1]
    assert [link["pitch_mm"] for link in station.get_items("links")] == [
        link["pitch_mm"] for link in links
    ]
    history = station.get_items(f"links/{alarm.link}/history")
    assert [lap["pitch_mm"] > PITCH + 7 for lap in history] == [True, True, False]
    assert get_image(station, f"alarms/{alarm.id}").startswith(b"image")
    newest = station.line.calibrations.list_periods()[-1]
    assert newest.calibration_id == calibration_id
    assert station.line.work_states.load_log(newest.entry_id)
    wait_until(lambda: not list(data_directory.glob("spool/*/*")))


def test_a_spool_file_that_outlives_its_commit_undoes_no_later_work(create_station, tmp_path):
    station = create_station(0.8)
    station.is_outage = True
    station.run_laps(1.2)
    shutil.copytree(tmp_path / "data/spool", tmp_path / "stale")
    station.is_outage = False
    station.wait_for_writes()
    station.record_work("removed", first=3, links=2)
    station.kill_service()
    shutil.copytree(tmp_path / "stale", tmp_path / "data/spool", dirs_exist_ok=True)
    station.start_service()
    assert len(station.line.snapshot.chain.link_ids) == LINK_COUNT - 2


def test_a_retry_after_a_kill_gets_the_first_result(create_station, monkeypatch):
    station = create_station(0.8)
    requests = [
        ("POST", "maintenance", {"kind": "removed", "first": 3, "links": 2}),
        ("POST", "acceptance", {"laps": 5}),
    ]
    with monkeypatch.context() as patch:  # the kill comes before the responses are stored
        patch.setattr(station.store.receipts, "store_receipt", lambda _: None)
        results = [station.send_request(*request, key="1").json() for request in requests]
    station.is_outage = True
    wait_until(lambda: station.line.store_problem)
    monkeypatch.setattr("service.api.dependencies._STORE_TIMEOUT_S", 0.01)
    note = "POST", "maintenance", {"kind": "note"}
    assert station.send_request(*note, key="2").status_code == 503  # only the journal has it
    station.kill_service()
    station.start_service()

    assert [station.send_request(*request, key="1").json() for request in requests] == results
    assert station.send_request(*note, key="2").json()["action"] == "note"
    assert station.send_request(*note, key="1").status_code == 422
    assert [entry["action"] for entry in station.get_items("maintenance")] == ["note", "removed"]
    assert len(station.line.snapshot.chain.link_ids) == LINK_COUNT - 2


def apply_calibration(station, scale):
    """Applies a calibration under which the chain looks `scale` times as long as it is."""
    true = station.rig.line.calibrated
    calibration = replace(true, tvec_mm=true.tvec_mm * scale)
    reconfiguration.apply_calibration(station.line, calibration, "admin", force=True)
    station.rig.scale = scale
    return calibration.id


@pytest.mark.parametrize("scale", [1.006, 0.994])
def test_going_back_takes_the_wrong_calibrations_laps_out(create_station, scale):
    station = create_station(0.8, "offset")
    station.run_laps(2.2)
    record_caliper(station)
    good_id = station.line.config.calibration_id
    good_laps = [lap["id"] for lap in station.get_items("laps")]
    wrong_ids = [apply_calibration(station, 1.001), apply_calibration(station, scale)]
    station.run_laps(3)
    assert len(station.get_items("laps")) > len(good_laps)

    station.send_request("POST", "calibration/back", {"calibration": good_id}).raise_for_status()
    station.rig.scale = 1.0
    assert [lap["id"] for lap in station.get_items("laps")] == good_laps
    assert {lap["id"] for lap in station.get_items("links/3/history")} <= set(good_laps)
    assert [
        (item["calibration"], item["in_use"], item["withdrawn"])
        for item in station.get_items("calibration")
    ] == [(good_id, True, False), (wrong_ids[1], False, True), (wrong_ids[0], False, True)]
    for _ in "before a restart", "and after it":
        for _ in range(4):
            station.run_laps(0.5)
            assert (station.list_alarms(), station.get_signals().permit) == ([], 1)
            assert get_wear_pct(station) == pytest.approx(station.rig.true_pct, abs=0.1)
        station.stop_service()
        station.start_service()
    assert station.send_request("POST", "calibration/back").status_code == 409


def test_a_trial_that_times_out_passes_nothing(create_station):
    station = create_station(0.8)
    good_id = station.line.config.calibration_id
    wrong_id = apply_calibration(station, 1.001)
    station.worker.trial = None
    for route, body in ("back", None), ("use", {"calibration": good_id, "insist": True}):
        assert "does not answer" in station.send_request("POST", f"calibration/{route}", body).text
    assert station.line.config.calibration_id == wrong_id


def test_the_newest_entry_of_release_0_2_can_be_withdrawn(create_station, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path / "data")
    with closing(sqlite3.connect(tmp_path / "data/pinpitch.db")) as database, database:
        for table in "lines", "laps", "audit", "alarms", "undo":
            database.execute(f"UPDATE {table} SET line = 'rig'")
        (stored_pct,) = database.execute("SELECT max(elongation_pct) FROM laps").fetchone()
    station = create_station(1.2, link_count=40, run_px=[1024.0, 1024.0])
    station.line.run_step()
    assert station.get_items("laps")[0]["elongation_pct"] == pytest.approx(stored_pct, abs=0.05)
    (entry,) = station.get_items("maintenance")
    station.withdraw_work(entry["id"])
    assert station.get_items("maintenance") == []
    assert [alarm.link for alarm in station.list_alarms("joint_wear")] == [0]
