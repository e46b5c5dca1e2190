"""The running service: camera, worker, store and HTTP."""

import csv
import io
import json
import os
import re
import signal
import stat
import time
from contextlib import ExitStack, closing
from datetime import date, timedelta
from http.client import HTTPConnection
from pathlib import Path
from select import select

import cv2
import numpy as np
import pytest

from service.runtime.signals import ALARM_BITS
from tests.support.images import SEED, create_line_and_chain, expect_cli_error, run_cli_json
from tests.support.serving import (
    AUTH,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)

pytestmark = pytest.mark.live


def is_measuring_at_standstill_rate(service):
    """Returns whether the line is `ok` and measures fewer than 8 frames a second."""
    start_s = time.monotonic()
    service.wait_for_frames(8)
    return time.monotonic() - start_s > 1 and service.get("plc")["ok"]


def test_real_producer_to_wear_alarm_through_camera_faults_and_a_restart(tlsimu, tmp_path):
    tables = format_tlsimu_table() + "[limits]\nblind_s = 2\n"
    file, chain = create_line_and_chain(
        tmp_path, 2048, tables, elongation_pct=1.0, clearance_pct=0, eccentricity_pct=0
    )
    _, worn_chain = create_line_and_chain(
        tmp_path, 2048, tables, elongation_pct=2.6, clearance_pct=0, eccentricity_pct=0
    )
    worn_image = worn_chain.render_frame(1).image
    # The chain stands, so the links in view are judged as a section of a much longer loop.
    file.write_text(file.read_text().replace("links = 12", "links = 120"))
    env = get_camera_hook_env(tmp_path)
    data = tmp_path / "data"

    sample = chain.render_frame(1)
    set_camera_images(tmp_path, sample.image)
    with serve_line(file, data, env=env) as service:
        signals = service.wait_for_signals(ok=1, simulated=0, alarm=0)
        assert signals["elongation_bp"] == pytest.approx(100, abs=20)
        latest = service.get("latest")
        first_center_px = [latest["pins"][0][axis] for axis in "xy"]
        first_index = np.linalg.norm(sample.rims.mean(1) - first_center_px, axis=1).argmin()
        spacings_mm = [spacing["mm"] for spacing in latest["spacings"]]
        assert len(spacings_mm) >= 5
        expected_mm = np.diff(sample.along_mm)[first_index : first_index + len(spacings_mm)]
        assert spacings_mm == pytest.approx(expected_mm, abs=0.3)

        wait_until(lambda: is_measuring_at_standstill_rate(service))
        metrics = service.http.get(f"{service.url}/metrics").text
        stages = dict(re.findall(r'stage_seconds_total.*stage="(\w+)"} (\S+)', metrics))
        assert list(stages) == ["queue", "detect", "measure", "deliver", "track", "judge"]
        assert all(float(seconds) > 0 for seconds in stages.values())

        def wait_for_message(text):
            wait_until(
                lambda: any(text in alarm["message"] for alarm in service.list_alarms(active=True))
            )

        reasons = {"silent": "no frames", "frozen": "frozen", "incomplete": "no frames"}
        for camera_fault, reason in reasons.items():
            (tmp_path / camera_fault).touch()
            assert service.wait_for_fault(valid=0, permit=0)["elongation_bp"] == -32768
            wait_for_message(reason)
            assert [alarm["kind"] for alarm in service.list_alarms(active=True)] == ["cannot_see"]
            if camera_fault == "incomplete":
                wait_until(lambda: service.get_state()["worker"]["incomplete"] > 0)
            (tmp_path / camera_fault).unlink()
            service.wait_for_signals(ok=1, fault=0)

        set_camera_images(tmp_path, np.zeros_like(sample.image))
        wait_until(lambda: not service.get("latest")["valid"])
        bits = service.wait_for_fault(permit=0)["alarm_bits"]
        assert bits == sum(1 << ALARM_BITS.index(kind) for kind in ("cannot_see", "dark"))
        wait_for_message("too dark")
        (dark,) = service.list_alarms(active=True)
        assert (dark["kind"], dark["message"]) == ("cannot_see", "the image is too dark")

        set_camera_images(tmp_path, worn_image)
        service.wait_for_signals(alarm=1, warning=1, ok=0, valid=1, fault=0)
        (alarm,) = wait_until(lambda: service.list_alarms(kind="section_wear", severity="alarm"))
        assert service.post(f"alarms/{alarm['id']}/ack").json()["acknowledged"]
        assert service.get("plc")["alarm"] == 1
        worker_pid = service.get_state()["worker"]["pid"]
        service.process.kill()
        wait_until(lambda: not Path(f"/proc/{worker_pid}/cwd").exists())

    (tmp_path / "silent").touch()
    with serve_line(file, data, env=env) as service:
        assert {"alarm": 1, "ok": 0, "valid": 0}.items() <= service.get("plc").items()
        assert service.list_alarms(
            id=alarm["id"], active=True, acknowledged=True, acknowledged_by="admin"
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A service whose simulated line is past its warning limit and has completed a lap."""
    directory = tmp_path_factory.mktemp("site")
    tables = '[camera]\nsource = "simulator"\n[simulator]\nelongation_pct = 1.7\n'
    tables += f"seed = {SEED}\n"  # the default seed's chain reads 0.1 points short, within its u
    file, chain = create_line_and_chain(directory, 1024, tables)
    cv2.imwrite(directory / "frame.png", chain.render_frame(0).image)
    with serve_line(file, directory / "data") as service:
        service.directory = directory
        service.wait_for_signals(ok=1, warning=1)
        wait_until(lambda: service.get("laps")["items"])
        yield service


def test_dns_rebinding_is_rejected(site):
    assert site.http.get("plc", headers={"Host": "attacker.example"}).status_code == 421


def test_plc_route_returns_flat_integers_for_any_accept_header(site):
    signals = site.http.get("plc", headers={"Accept": "text/html"}).json()
    assert {type(value) for value in signals.values()} == {int}
    assert site.wait_for_signals(valid=1)["elongation_bp"] == pytest.approx(170, abs=10)
    wait_until(lambda: site.get("plc")["heartbeat"] != signals["heartbeat"])
    wait_until(lambda: site.http.get(f"{site.url}/api/v1/ready").json() == {"ready": True})


def test_upload_matches_the_measure_command_and_does_not_affect_the_line(site):
    frame = site.directory / "frame.png"
    (expected,) = run_cli_json("measure", "--config", site.directory / "line.toml", frame)
    response = site.http.post(
        "measure", params={"name": str(frame)}, content=frame.read_bytes(), headers=AUTH
    )
    assert response.json() == expected
    assert site.get("latest")["source"].startswith("simulator")
    for body, status, text in (b"text", 400, "is not a"), (bytes(129 * 2**20), 413, "larger than"):
        response = site.http.post("measure", content=body, headers=AUTH)
        assert (response.status_code, text in response.json()["detail"]) == (status, True)


def test_queued_uploads_take_no_memory(site):
    def get_resident_mb():
        status = Path(f"/proc/{site.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) / 1024

    url = site.http.base_url.join("measure")
    upload_mb = 24  # several times what the sockets can buffer, so the service has read most of it
    initial_mb = get_resident_mb()
    with ExitStack() as stack:
        sockets = []
        for _ in range(8):
            connection = stack.enter_context(closing(HTTPConnection(url.host, url.port)))
            headers = AUTH | {"Content-Length": str((2 * upload_mb) << 20)}
            connection.request("POST", url.path, bytes(upload_mb << 20), headers)
            sockets.append(connection.sock)
        assert select(sockets, [], [], 0)[0] == []  # none has been refused
        assert get_resident_mb() - initial_mb < 2 * upload_mb


def test_links_histories_trend_and_paging(site):
    wait_until(lambda: len(site.get("laps")["items"]) >= 2)
    links = site.get("links")["items"]
    assert [link["link"] for link in links] == list(range(12))
    assert np.mean([link["pitch_mm"] for link in links]) == pytest.approx(101.7, abs=0.08)
    assert site.get("survey")["coverage"] == 1
    assert site.get("links", start=4, limit=5)["next"] == 9
    first_page = site.get("links/3/history", limit=1)
    second_page = site.get("links/3/history", limit=1, before=first_page["next"])
    assert second_page["items"][0]["id"] == first_page["items"][0]["id"] - 1
    assert first_page["items"][0]["pitch_mm"] == pytest.approx(links[3]["pitch_mm"], abs=0.3)
    assert (
        site.get("laps", since="2999-01-01")["items"]
        == site.get("trend", until="2001-01-01T00:00:00Z")["items"]
        == []
    )
    assert site.get("trend", points=1)["items"][0]["elongation_pct"] == pytest.approx(1.7, abs=0.1)
    assert "too little data" in site.get("forecast")["reason"]
    assert site.http.get("links/12/history").status_code == 404


def test_one_date_as_since_and_until_selects_that_day(site):
    lap = site.get("laps")["items"][-1]
    day = date.fromisoformat(lap["time"][:10])
    for text in str(day), f"{day:%Y%m%d}":
        assert lap in site.get("laps", since=text, until=text)["items"]
    assert site.get("trend", since=str(day), until=str(day))["items"]
    for until in str(day - timedelta(days=1)), f"{day}T00:00:00Z", lap["time"]:
        assert site.get("laps", until=until)["items"] == []
    for query in {"until": "2026"}, {"since": str(day), "until": "2001-01-01"}:
        assert site.http.get("laps", params=query).status_code == 422


def test_links_have_the_same_values_in_csv_and_json(site):
    def read_both_formats():
        links = site.get("links")["items"]
        text = site.http.get("links", params={"format": "csv"}).content.decode("utf-8-sig")
        return site.get("links")["items"] == links and (links, text)  # the line keeps measuring

    links, text = wait_until(read_both_formats)
    assert any(link["pair_pct"] != link["joint_pct"] for link in links)
    for row, link in zip(csv.DictReader(io.StringIO(text)), links, strict=True):
        for name in "pair_pct", "joint_pct":
            assert (float(row[name]) if row[name] else None) == link[name]


def test_shelving_is_audited_and_streamed_and_its_comment_is_escaped_in_csv(site):
    alarm = site.list_alarms(kind="chain_wear")[0]
    with site.http.stream("GET", "events") as stream:
        lines = stream.iter_lines()
        assert next(line for line in lines if line.startswith("event")) == "event: state"
        shelved = site.post(
            f"alarms/{alarm['id']}/shelve", {"minutes": 5, "comment": "=1+1"}
        ).json()
        assert (
            json.loads(next(line for line in lines if '"shelved"' in line)[6:])["id"] == alarm["id"]
        )
    assert (shelved["state"], site.get("plc")["warning"]) == ("shelved", 1)
    wait_until(lambda: site.list_audit_entries("shelved"))
    audit_csv = site.http.get("audit", params={"format": "csv"}).content.decode("utf-8-sig")
    rows = csv.DictReader(io.StringIO(audit_csv))
    assert [(row["actor"], row["comment"]) for row in rows if row["action"] == "shelved"] == [
        ("admin", "'=1+1")
    ]


def test_maintenance_entries_and_the_reference_link(site):
    baseline = site.post("maintenance", {"kind": "baseline"})
    assert (baseline.status_code, "would hide wear" in baseline.json()["detail"]) == (409, True)
    assert site.post("maintenance", {"kind": "replaced", "first": 12}).status_code == 409
    caliper = site.post("maintenance", {"kind": "caliper", "pitches": 10, "mm": 1017})
    assert "caliper 1.70 %" in caliper.json()["detail"]
    assert [entry["action"] for entry in site.get("maintenance")["items"]] == ["caliper"]
    assert site.post("mark", {"x": 5, "y": 5}).status_code == 409
    pin = site.get("latest")["pins"][3]
    wait_until(lambda: site.post("mark", {"x": pin["x"], "y": pin["y"]}).is_success)
    assert site.get_state()["identity"]["origin"] == "mark"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_hung_worker_raises_a_fault_and_is_replaced(site, signal_number):
    site.wait_for_signals(ok=1)
    worker = site.get_state()["worker"]
    os.kill(worker["pid"], signal_number)
    site.wait_for_fault()
    wait_until(lambda: site.get_state()["worker"]["restarts"] > worker["restarts"])
    if signal_number == signal.SIGSTOP:  # the frame timeout raises the fault, not the restart
        assert "no frames" in site.list_audit_entries("raised")[0]["detail"]
    site.wait_for_frames(1)
    site.wait_for_signals(ok=1)


def test_second_service_on_the_same_data_directory_is_rejected(site):
    assert "another pinpitch" in expect_cli_error(
        "serve",
        "--config",
        site.directory / "line.toml",
        "--data",
        site.directory / "data",
        "--port",
        0,
    )


def test_end_of_replayed_files_raises_a_fault_and_the_admin_token_is_private(recording, tmp_path):
    with serve_line(recording / "line.toml", tmp_path, env={"PINPITCH_TOKEN": ""}) as service:
        token_file = tmp_path / "admin-token"
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        service.http.headers["Authorization"] = f"Bearer {token_file.read_text().strip()}"
        service.wait_for_signals(ok=1, simulated=1)
        wait_until(lambda: service.get_state()["worker"]["frames"] >= 60)
        service.wait_for_signals(ok=0, fault=1)
        assert service.get_state()["worker"]["frames"] == 60
        assert service.http.get(f"{service.url}/api/v1/ready").status_code == 503
        assert service.http.post("alarms/1/ack").is_success
