"""The acceptance run over REST, on a real line in this process."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from service.runtime.acceptance.settings import list_relevant_changes
from service.storage.records import AuditEntry
from tests.support.editable_rig import cover_lens, create_editable_rig, measure_chain
from tests.support.local_station import LocalStation
from tests.support.serving import TIMEOUT_S

STORED = Path(__file__).parents[2] / "support/stored"


@pytest.fixture
def station(tmp_path):
    with closing(LocalStation(create_editable_rig(tmp_path), tmp_path)) as station:
        station.run_laps(2)
        yield station


def post_json(station, path, body=None):
    return station.send_request("POST", path, body).raise_for_status().json()


def patch_settings(station, changes):
    station.send_request("PATCH", "settings", changes).raise_for_status()


def get_check(station, name):
    return next(
        check for check in station.get_json("acceptance")["checks"] if check["name"] == name
    )


def record_caliper(station, error_pct=0.0):
    return station.record_work("caliper", **measure_chain(station.rig, error_pct))


def start_run(station):
    """Returns the run's ID. Its laps are complete, and the line's scale was checked before it."""
    record_caliper(station)
    run_id = post_json(station, "acceptance", {"laps": 3})["id"]
    station.run_laps(3.2)
    return run_id


def force_bits(station):
    post_json(station, "test", {"step_s": 0.1})
    station.run_frames(35, 0.0)


def answer_test(station, test, passed, **event):
    post_json(station, "acceptance/witness", {"test": test, "passed": passed, **event})
    return get_check(station, test)


def list_states(station):
    return [run["state"] for run in station.get_items("acceptance/reports")]


def test_an_answer_belongs_to_one_event_and_can_be_corrected(station):
    post_json(station, "acceptance", {"laps": 3})
    body = {"test": "blind", "passed": True}
    assert "not run yet" in station.send_request("POST", "acceptance/witness", body).text
    cover_lens(station)
    witnessed = answer_test(station, "blind", True)
    cover_lens(station)  # nobody sees this one
    check = get_check(station, "blind")
    later, first = check["events"]
    assert (check["passed"], check["detail"]) == (True, witnessed["detail"])
    assert (first, later["passed"]) == (witnessed["events"][0], None)

    assert answer_test(station, "blind", False, event=later["id"])["passed"] is False
    assert answer_test(station, "blind", True, event=first["id"])["passed"] is False
    check = answer_test(station, "blind", True, event=later["id"])
    assert (check["passed"], [event["corrected"] for event in check["events"]]) == (
        True,
        [True, False],
    )
    answer_test(station, "blind", None, event=later["id"])
    check = answer_test(station, "blind", None, event=first["id"])
    assert (check["passed"], check["awaits_witness"]) == (None, True)
    response = station.send_request("POST", "acceptance/witness", body | {"event": 999})
    assert response.status_code == 409

    force_bits(station)
    answer_test(station, "bits", False)
    force_bits(station)
    check = get_check(station, "bits")
    assert (check["passed"], check["awaits_witness"]) == (False, True)
    check = answer_test(station, "bits", True)
    assert (check["passed"], [event["passed"] for event in check["events"]]) == (
        True,
        [True, False],
    )


def test_opposite_errors_do_not_cancel_and_a_withdrawn_reading_leaves_no_trace(station):
    start_run(station)
    # The first is near enough to move the scale before the others are compared.
    wrong_ids = [record_caliper(station, error_pct) for error_pct in (0.25, 0.99, -1.01)]
    bias, cgk = (get_check(station, name) for name in ("bias", "cgk"))
    assert (bias["passed"], cgk["passed"]) == (False, False)
    record_caliper(station)
    for entry_id in wrong_ids:
        station.withdraw_work(entry_id)
    report = station.get_json("acceptance")
    differences_pct = [reading["difference_pct"] for reading in report["readings"]]
    camera_error_pct = differences_pct[0]
    expected_pct = [camera_error_pct - error_pct for error_pct in (0, -1.01, 0.99, 0.25)]
    assert differences_pct == pytest.approx(expected_pct, abs=0.001)
    assert bias["value"] == max(differences_pct, key=abs)
    assert [reading["withdrawn"] for reading in report["readings"]] == [False, True, True, True]
    assert [get_check(station, name)["passed"] for name in ("bias", "cgk")] == [True, True]


def test_every_report_is_kept_and_only_a_relevant_change_voids_or_outdates_one(station):
    passed_id = start_run(station)
    reading_id = record_caliper(station)
    patch_settings(station, {"chain.units": "inch", "chain.asset": "7", "bay.distance_mm": 900})
    force_bits(station)
    cover_lens(station)
    for test in "bits", "blind":
        answer_test(station, test, True)
    assert post_json(station, "acceptance/end")["detail"] == "passed"
    stored = station.get_json("acceptance")

    for _ in range(2):
        post_json(station, "acceptance", {"laps": 3})
    assert list_states(station) == ["open", "abandoned", "passed"]
    assert station.get_json(f"acceptance/reports/{passed_id}") == stored
    assert station.get_json("setup") == {"scale_checked": True, "acceptance": "passed"}
    assert station.send_request("GET", "acceptance/reports/999").status_code == 404

    change = {"limits.alarm_pct": 3}
    assert post_json(station, "settings/preview", change)["effects"] == [
        "the acceptance run that is under way becomes void",
        "the acceptance report becomes outdated",
    ]
    patch_settings(station, change)
    void, _, outdated = station.get_items("acceptance/reports")
    assert "alarm_pct: 2.0 → 3.0" in void["void"]
    assert outdated["changes"] == [{"setting": "limits.alarm_pct", "old": 2, "new": 3}]
    assert station.get_json("setup")["acceptance"] == "outdated"
    patch_settings(station, {"limits.alarm_pct": None})
    assert list_states(station) == ["void", "abandoned", "passed"]
    station.withdraw_work(reading_id)
    assert list_states(station)[-1] == "outdated"


def test_runs_of_release_0_2_open_whole(station):
    """It passed the first on readings that are a point off each way. The second is still open."""
    rows = list(map(json.loads, (STORED / "acceptance-0.2.0.jsonl").read_text().splitlines()))
    station.line.run_step()

    def write_rows(connection):
        for row in rows:
            entry = AuditEntry(**row | {"id": 1000 + row["id"]})
            station.line.records.save_entry(connection, entry)

    station.store.database.submit_write(write_rows).result(TIMEOUT_S)
    (stored,) = (row["facts"] for row in rows if row["action"] == "acceptance_ended")
    assert list_states(station) == ["open", "outdated"]
    report = station.get_json("acceptance/reports/1001")
    checks = [check | {"events": []} for check in stored["checks"]]
    assert (stored | {"checks": checks}).items() <= report.items()
    assert [reading["passed"] for reading in report["readings"]] == [False, False]
    assert report["doubts"] == ["a caliper reading is outside the limit, and only the mean is not"]
    assert get_check(station, "bits")["passed"] is True

    # The keys that were added since, and the directory, are no change.
    settings = station.line.config.settings
    changes = list_relevant_changes(stored["settings"], settings)
    assert {change.setting for change in changes} - {"weights"} == {
        *("calibration", "camera.source", "camera.fps", "chain.links", "chain.max_speed_mm_s"),
        "limits.hold_s",
    }
