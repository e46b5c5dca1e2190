"""The register's routes beside a line, in this process."""

import asyncio
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest

import pinpitch
from service.api.app import add_register_routes
from service.config.asset import Asset
from service.config.scale_inputs import ScaleInputs
from service.maintenance.importing.tables import ImportOptions, Sheet, parse_workbook
from service.maintenance.prognosis import compute_prognosis
from service.maintenance.readings import Entry
from service.maintenance.shutdown_plan import build_shutdown_plan
from service.measurement.stored_survey import LINK_DTYPE, SurveyOutcome, SurveySummary
from service.runtime.register.chains import Register
from service.runtime.register.survey_queue import SurveyQueue
from service.storage.backup import create_backup, restore_backup
from service.storage.store import open_store
from tests.support.local_station import LocalStation
from tests.support.rig import PITCH, Rig
from tests.support.serving import AUTH

TODAY = datetime.now(UTC).date()


def test_a_chain_keeps_its_history_when_it_gets_a_camera_and_through_a_restore(
    tmp_path, database, monkeypatch
):
    """The backup is from SQLite, and everything after it runs on `database`."""
    entries = [
        Entry(TODAY - timedelta(100 * age), "caliper", 1 - 0.1 * age, 0.05) for age in (3, 2, 1)
    ]
    with open_store(tmp_path / "old") as store:
        register = Register(store.database, [])
        chain = register.save_chain(Asset(asset="CV 7", name="Oven", pitch_mm=PITCH))
        for entry in entries:
            register.add_entry(chain, entry)
    create_backup(tmp_path / "old", tmp_path / "backup.db")
    for name, value in database.items():
        monkeypatch.setenv(name, value)
    restore_backup(tmp_path / "backup.db", tmp_path / "data")

    spacings = np.array([100.0, 101.8] * 20)
    spacings[11] = 107
    rig = Rig(spacings, marks=1, asset="cv 7")
    with closing(LocalStation(rig, tmp_path)) as station:
        register = Register(station.store.database, [station.line])
        add_register_routes(station._app, register, SurveyQueue(register, tmp_path / "uploads"))

        def send_request(method, path, body=None, **query):
            url = "http://localhost/api/v1/"
            client = httpx.AsyncClient(transport=httpx.ASGITransport(station._app), base_url=url)
            return asyncio.run(client.request(method, path, json=body, params=query, headers=AUTH))

        def get_items(path, **query):
            return send_request("GET", path, **query).raise_for_status().json()["items"]

        (status,) = get_items("chains")
        assert (status["asset"], status["name"], status["line"]) == ("CV 7", "Oven", "rig")
        start = datetime.now(UTC)
        station.run_laps(2.5)
        sources = [point["source"] for point in get_items("chains/1/trend")]
        assert (sources[:3], set(sources[3:])) == (["caliper"] * 3, {"lap"})
        (status,) = get_items("chains")
        assert (status["verdict"], status["limited_by"]) == ("replace", "joint")
        assert status["wear_pct"] == pytest.approx(rig.true_pct, abs=0.1)

        (piece,) = station.get_json("work-sheet")["pieces"]
        dates = {"shutdown": TODAY, "next_shutdown": TODAY + timedelta(60)}
        (item,) = get_items("shutdown-plan", **dates)
        expected = "joint", piece["worst_link"], piece["first"], piece["links"]
        assert (item["part"], item["worst_link"], item["first"], item["links_to_order"]) == expected

        assert get_items("chains/1/links", until=start.isoformat()) == []
        past_mm = [link["pitch_mm"] for link in get_items("chains/1/links", until=TODAY)]
        assert past_mm == pytest.approx(
            [link["pitch_mm"] for link in station.get_items("links")], abs=0.5
        )

        reading = {"kind": "caliper", "date": str(TODAY), "length_mm": 1010, "pitches": 10}
        for method, path, body, message in [
            ("DELETE", "chains/1", None, "watches this chain"),
            ("PUT", "chains/1", {"asset": "CV 7", "pitch_mm": 50}, "settings of the line"),
            ("POST", "chains", {"asset": " cv  7", "chain": "16B-1"}, "in the register already"),
            ("POST", "chains", {"asset": "CV 8"}, "name or its pitch"),
            ("POST", "chains", {"asset": "CV 8", "chain": "ANSI 80", "pitch_mm": 20}, "not 20 mm"),
            ("POST", "chains/1/readings", reading | {"pitches": 12}, "is not 12 pitches"),
            ("POST", "chains/1/readings", reading | {"date": "2999-01-01"}, "in the future"),
            ("GET", "chains/2", None, "no chain 2"),
        ]:
            response = send_request(method, path, body)
            assert (response.is_client_error, message in response.text) == (True, True), (
                response.text
            )


def create_outcome(survey_id):
    """Returns the survey of a 40-link chain with one worn joint."""
    links = np.zeros(40, LINK_DTYPE)
    links["mm"] = [100.0, 101.0] * 20
    links["mm"][11] = 108
    links["u_mm"] = links["repeat_u_mm"] = 0.1
    summary = SurveySummary(
        **dict.fromkeys(("elongation_pct", "relative_pct"), 0.67),
        **dict.fromkeys(("u_pct", "relative_u_pct", "shared_u_pct"), 0.1),
        **{name: [] for name in ("reasons", "advice", "notes", "damage")},
        coverage=1.0,
        worst_link=11,
        worst_section=None,
        loop_links=40,
        verdict="replace",
        match="first",
        numbering=survey_id,
    )
    return SurveyOutcome(summary, links, b"image")


def test_a_restart_computes_only_the_prognoses_of_chains_that_have_changed(
    tmp_path, database, monkeypatch
):
    for name, value in database.items():
        monkeypatch.setenv(name, value)
    computed = []

    def record_call(asset, *arguments):
        computed.append(asset.asset)
        return compute_prognosis(asset, *arguments)

    monkeypatch.setattr("service.runtime.register.chains.compute_prognosis", record_call)

    @contextmanager
    def open_register():
        with open_store(tmp_path) as store:
            computed.clear()
            yield Register(store.database, [])

    def build_plan(register):
        prognoses = register.list_prognoses(register.list_chains())
        return build_shutdown_plan(prognoses, TODAY, TODAY + timedelta(200))

    def list_items(register):
        return {(item.asset, item.part) for item in build_plan(register).items}

    rows = [["Asset", "Pitch", "Date", "Wear %"]]
    for age in 3, 2, 1:
        day = str(TODAY - timedelta(100 * age))
        rows += [["A", "100", day, f"{2.1 - 0.2 * age}"], ["B", "100", day, "0.5"]]
    with open_register() as register:
        parsed = parse_workbook([Sheet("", rows)], {}, ImportOptions(TODAY))
        assert len(register.import_workbook(parsed, "operator", True).new_entries) == 6
        assert register.import_workbook(parsed, "operator", True).duplicate_count == 6
        chain = register.find_chain(2)
        video = tmp_path / "video.mp4"
        video.write_bytes(b"never decoded")
        survey = SurveyQueue(register, tmp_path / "uploads").add_video(
            chain, video, video.name, datetime.now(UTC), ScaleInputs(), "operator"
        )
        register.surveys.save_outcome(survey.id, create_outcome(survey.id))
    with open_register() as register:
        plan = build_plan(register)
        assert (list_items(register), computed) == ({("A", "chain"), ("B", "joint")}, ["B"])
        assert register.surveys.get_image(survey.id) == b"image"
    with open_register() as register:
        assert (build_plan(register), computed) == (plan, [])
        register.surveys.save_state(survey.id, "cancelled")
        register.delete_entry(1, register.list_entries(1)[0].id)
    with open_register() as register:
        assert (list_items(register), computed) == ({("A", "chain")}, ["A", "B"])
        register.delete_chain(register.find_chain(1))
    monkeypatch.setattr("service.storage.prognoses.version", lambda _: "a later release")
    with open_register() as register:
        assert (list_items(register), computed) == (set(), ["B"])
        register.delete_chain(register.find_chain(2))
        # A label that is still on a deleted chain must not open another one.
        assert register.save_chain(Asset(asset="C", pitch_mm=100)).id == 3


@pytest.mark.parametrize("pixels", [np.zeros((8, 8)), np.zeros((8, 8, 2), "u1"), np.zeros(8, "u1")])
def test_an_array_that_is_no_image_is_refused(pixels):
    with pytest.raises(pinpitch.InputError, match="expected"):
        pinpitch.detect_pins(pixels)
