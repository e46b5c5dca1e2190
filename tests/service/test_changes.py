"""Reloading a running line's files, and recording and replaying its alarms."""

import json
import os
import signal
import subprocess
import tarfile
from io import BytesIO

import cv2
import numpy as np
import pytest

from tests.support.images import (
    PINPITCH,
    create_line_and_chain,
    expect_cli_error,
    run_cli,
    run_cli_json,
    write_line_variant,
)
from tests.support.serving import (
    AUTH,
    TOKEN,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)

pytestmark = pytest.mark.live
FRAMES_PER_LAP = 31


def get_setting_changes(service):
    return [
        (entry["actor"], entry["detail"]) for entry in service.list_audit_entries("setting_changed")
    ]


def test_files_are_reloaded_or_rejected_and_every_change_is_audited(worn_line, tmp_path):
    file = write_line_variant(worn_line, "changing", "fps = 30", "fps = 5")
    calibration_file = tmp_path / "calibration.json"
    calibration = json.loads(file.with_name("line.calibration.json").read_text())
    calibration_file.write_text(json.dumps(calibration))
    text = file.read_text().replace("line.calibration.json", str(calibration_file))
    file.write_text(text)
    plant_file = tmp_path / "plant.toml"
    plant_file.write_text("")
    with serve_line(file, tmp_path / "data", "--plant", plant_file) as service:
        service.wait_for_signals(ok=1, warning=1)
        worker_pid = service.get_state()["worker"]["pid"]
        file.write_text(text + "alarm_pcd = 1.6\n")
        service.process.send_signal(signal.SIGHUP)
        (rejection,) = wait_until(lambda: service.list_audit_entries("reload_refused"))
        assert "did you mean alarm_pct?" in rejection["detail"]

        file.write_text(text)
        for change, reason in (
            ({"image_size": [640, 480]}, "640 x 480"),
            ({"format": "x"}, "format"),
        ):
            calibration_file.write_text(json.dumps(calibration | change))
            assert reason in service.post("settings/reload").json()["detail"]
        calibration_file.write_text(json.dumps(calibration))
        for change in {"limits.alarm_pct": 1}, {"camera.producer": "x.cti"}, {"chain.kind": None}:
            assert service.patch_settings(change).status_code == 400
        assert (file.read_text(), get_setting_changes(service)) == (text, [])
        service.wait_for_signals(ok=1)

        file.write_text(text + "alarm_pct = 1.6\n")
        service.process.send_signal(signal.SIGHUP)
        service.wait_for_signals(alarm=1, permit=0, days_left=0)
        changes = wait_until(lambda: get_setting_changes(service))
        assert changes == [("SIGHUP", "limits.alarm_pct: 2.0 → 1.6")]
        assert service.get_state()["worker"]["pid"] == worker_pid

    file.write_text(text + "alarm_pct = 3\n")
    plant_file.write_text('[plc]\naddresses = ["192.0.2.10"]\n')
    with serve_line(file, tmp_path / "data", "--plant", plant_file) as service:
        expected = "pinpitch", "limits.alarm_pct: 1.6 → 3.0"
        wait_until(lambda: get_setting_changes(service)[0] == expected)
        entries = service.http.get(f"{service.url}/api/v1/audit", headers=AUTH).json()["items"]
        assert entries[0]["detail"] == 'plc.addresses: [] → ["192.0.2.10/32"]'


def download_recording(service, cause, directory):
    """Waits for a finished recording with this `cause`, extracts it, and returns its directory."""

    def list_finished():
        items = service.get("recordings")["items"]
        return [item["name"] for item in items if item["cause"] == cause and item["finished"]]

    name = wait_until(list_finished)[0]
    archive = BytesIO(service.http.get(f"recordings/{name}/files.tar").content)
    with tarfile.open(fileobj=archive) as files:
        files.extractall(directory, filter="data")
    return directory / name


def list_coordinates_px(result):
    return [pin[axis] for pin in result["pins"] for axis in "xy"]


def record_one_lap(file, directory):
    """Records from the hooked camera, for longer if the machine is too slow for the frame rate."""
    for duration_s in 2.2, 9, 36:
        out = directory / f"direct-{duration_s}"
        options = "--config", file, "--seconds", str(duration_s), "--fps", "15", "--out", out
        env = os.environ | get_camera_hook_env(directory)
        subprocess.run([PINPITCH, "record", *options], env=env, check=True)
        if len(list(out.glob("frames/*.bmp"))) >= FRAMES_PER_LAP - 1:
            break
    return out


def test_recordings_replay_to_the_same_results_and_the_same_alarm(tlsimu, tmp_path):
    tables = (
        format_tlsimu_table(1024) + 'trigger = "Software"\nfps = 15\n[limits]\nwarning_pct = 1.3\n'
    )
    # With eccentric heads, a joint's value depends on how much of its pass has been seen.
    file, chain = create_line_and_chain(
        tmp_path, 1024, tables, joint_opens_after_s=1, clearance_pct=0, eccentricity_pct=0
    )
    healthy_images, open_joint_images = (
        [
            chain.render_at_travel(12 * index / FRAMES_PER_LAP, age_s).image
            for index in range(FRAMES_PER_LAP)
        ]
        for age_s in (0, 2)
    )
    set_camera_images(tmp_path, *healthy_images)
    with serve_line(file, tmp_path / "data", env=get_camera_hook_env(tmp_path)) as service:
        wait_until(lambda: len(service.get("laps")["items"]) >= 2)
        response = wait_until(lambda: (reply := service.http.get("frame.bmp")).is_success and reply)
        raw_image = cv2.imdecode(np.frombuffer(response.content, np.uint8), 0)
        assert any((raw_image[8:] == image[8:]).all() for image in healthy_images)

        service.post("recordings", {"seconds": 1, "fps": 100}).raise_for_status()
        recording = download_recording(service, "requested", tmp_path)
        results = run_cli_json("measure", "--config", recording / "line.toml", recording / "frames")
        recorded_px = [pytest.approx(list_coordinates_px(result), abs=0.3) for result in results]
        assert all(result["pins"] for result in results)
        # The camera loops, so the live line measures the recorded images again.
        wait_until(lambda: list_coordinates_px(service.get("latest")) in recorded_px)

        options = "--config", file, "--data", tmp_path / "data", "--url", service.url
        command = [PINPITCH, "record", *options, "--seconds", "1", "--out", tmp_path / "remote"]
        subprocess.run(command, env={"PINPITCH_TOKEN": TOKEN}, check=True)
        assert "401" in expect_cli_error(
            "record", *options, "--out", tmp_path / "denied", env={"PINPITCH_TOKEN": "no"}
        )

        set_camera_images(tmp_path, *open_joint_images)
        service.wait_for_signals(alarm=1)
        recording = download_recording(service, "alarm", tmp_path)
        (alarm,) = service.list_alarms(kind="joint_wear")
    assert run_cli("replay", tmp_path / "remote") == "No alarm rises.\n"
    replayed = {item["kind"]: item for item in run_cli_json("replay", recording)}
    assert replayed["joint_wear"]["link"] == alarm["link"] is not None
    assert replayed["joint_wear"]["value_pct"] == pytest.approx(alarm["value_pct"], abs=0.2)
    assert "joint_wear" in run_cli("replay", record_one_lap(file, tmp_path))
