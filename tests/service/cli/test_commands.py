"""The `pinpitch` commands that work on files."""

import json
import shutil
import socket
import subprocess
from importlib.metadata import version

import cv2
import numpy as np
import pytest

from service.config.line import load_line
from service.errors import SetupError
from service.training.labelme import read_dataset
from tests.service.cli.in_process import (
    invoke_command,
    invoke_for_error,
    invoke_for_json,
    invoke_for_text,
)
from tests.support.images import (
    create_line_and_chain,
    expect_cli_error,
    run_cli,
    run_cli_json,
    run_cli_process,
)
from tests.support.serving import AUTH, find_free_port, run_service


def test_detect_matches_the_labels_and_writes_an_overlay(recording, tmp_path):
    frame = recording / "frames/000003.png"
    (result,) = invoke_for_json("detect", frame, "--overlay", tmp_path)
    labels = read_dataset(recording / "frames").samples[3].ellipses
    visible_pins = [pin for pin in result["pins"] if pin["visibility"] == 1]
    assert len(visible_pins) >= 6
    for pin in visible_pins:
        assert np.hypot(*(labels[:, :2] - (pin["x"], pin["y"])).T).min() < 0.5
        assert pin["patch_id"] == pin["y"] // 512 * 2 + pin["x"] // 512
    assert cv2.imread(tmp_path / "000003.png.overlay.jpg").shape == (1024, 1024, 3)


def test_measure_and_survey_match_the_true_pitches(recording):
    true_mm = np.array(json.loads((recording / "truth.json").read_text())["link_pitch_mm"])
    frames = run_cli_json("measure", "--config", recording / "line.toml", recording / "frames")
    assert [frame["valid"] for frame in frames] == [True] * 60
    # One frame cannot tell the chain's clearance from sway, but a survey can.
    assert np.mean([abs(frame["elongation_pct"] - 1) <= frame["u_pct"] for frame in frames]) > 0.93
    assert {"from": 0, "to": 1, "pitches": 1}.items() <= frames[0]["spacings"][0].items()
    (survey,) = invoke_for_json("survey", "--config", recording / "line.toml", recording / "frames")
    measured_mm, u_mm = np.transpose([(link["pitch_mm"], link["u_mm"]) for link in survey["links"]])
    assert (
        max((abs(np.roll(true_mm[::-1], k) - measured_mm) <= u_mm).sum() for k in range(12)) >= 11
    )
    assert u_mm.max() < 1  # most of which is the heads' offsets from the pins' axes
    assert survey["elongation_pct"] == pytest.approx(1, abs=0.06)


def test_a_photo_needs_only_the_pitch(recording):
    frame = recording / "frames/000003.png"
    (photo,) = invoke_for_json("measure", "--pitch-mm", 100, frame)
    (calibrated,) = invoke_for_json("measure", "--config", recording / "line.toml", frame)
    assert abs(photo["elongation_pct"] - calibrated["elongation_pct"]) < 0.6 < photo["u_pct"] < 1.2


def test_images_without_a_measurable_chain_are_invalid_with_a_reason(recording, tmp_path):
    frame = cv2.imread(recording / "frames/000000.png", cv2.IMREAD_GRAYSCALE)
    images = (
        np.zeros_like(frame),
        np.full_like(frame, 255),
        cv2.GaussianBlur(frame, (0, 0), 16),
        np.tile(frame[:256], (4, 1)),
    )
    for index, image in enumerate(images):
        cv2.imwrite(tmp_path / f"{index}.png", image)
    results = run_cli_json("measure", "--config", recording / "line.toml", tmp_path)
    outcomes = [(result["valid"], result["elongation_pct"]) for result in results]
    assert outcomes == [(False, None)] * 4
    for result, expected_text in zip(results, ("dark", "glare", "blurred"), strict=False):
        assert expected_text in result["reason"]


def test_an_unreadable_file_is_reported_and_the_others_are_measured(recording, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"\x89PNG nonsense")
    cv2.imwrite(tmp_path / "small.png", np.zeros((480, 640), np.uint8))
    inputs = (
        tmp_path / "bad.png",
        tmp_path / "small.png",
        tmp_path / "gone.avi",
        recording / "frames/000000.png",
    )
    process = run_cli_process("measure", "--json", "--config", recording / "line.toml", *inputs)
    assert (process.returncode, json.loads(process.stdout)["valid"]) == (1, True)
    bad_error, small_error, missing_error = process.stderr.splitlines()
    assert "bad.png is not a" in bad_error
    assert "small.png is 640 x 480" in small_error
    assert "calibration for 1024 x 1024" in small_error
    assert "gone.avi: No such file" in missing_error


@pytest.fixture
def edit_line_files(recording, tmp_path):
    """A function that copies the line's files with `old` replaced by `new`, in Windows encoding."""

    def write_files(old, new):
        for name in "line.toml", "line.calibration.json":
            (tmp_path / name).write_text(
                (recording / name).read_text().replace(old, new), "utf-8-sig", newline="\r\n"
            )
        return tmp_path / "line.toml"

    return write_files


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pitch_mm", "pich_mm", r"unknown key chain.pich_mm \(did you mean pitch_mm"),
        ("fps", "fsp", "unknown key camera.fsp"),
        ('kind = "roller"', "", "chain.kind is missing"),
        ("100.0", "100,0", "line 3"),
        ("100.0", "nan", "finite"),
        ("100.0", "true", "chain.pitch_mm"),
        ('"frames"', r'"C:\Users\frames"', "write paths with /"),
        ('"frames"', r'".\frames"', "write paths with /"),
        ("line.calibration", "other", "other.json: No such file"),
        ("tvec_mm", "tvec", "plane.tvec_mm is missing"),
        ('"format": 1', '"format": 2', "upgrade"),
    ],
)
def test_an_error_in_a_line_file_is_described(edit_line_files, old, new, message):
    with pytest.raises(SetupError, match=message):
        load_line(edit_line_files(old, new))


def test_line_files_with_bom_and_crlf_load_identically(edit_line_files, recording):
    assert (
        load_line(edit_line_files("100.0", "100")).chain == load_line(recording / "line.toml").chain
    )


def test_serve_reports_a_startup_error_in_one_line(edit_line_files, recording, tmp_path):
    data_option = "--data", tmp_path / "data"
    assert "gone.cti does not exist" in expect_cli_error(
        "serve",
        "--config",
        edit_line_files('"frames"', '"genicam"\nproducer = "gone.cti"'),
        *data_option,
    )
    assert "simulater does not exist" in expect_cli_error(
        "serve", "--config", edit_line_files('"frames"', '"simulater"'), *data_option
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = expect_cli_error(
            "serve", "--config", recording / "line.toml", "--port", port, *data_option
        )
    assert f"port {port}: address already in use" in message


def test_survey_doubts_a_pitch_that_may_be_wrong_and_rejects_one_that_is(
    edit_line_files, recording
):
    frames = recording / "frames"
    (survey,) = invoke_for_json("survey", "--config", edit_line_files("100.0", "101.0"), frames)
    assert survey["verdict"] == "cannot tell" and "spare link" in " ".join(survey["reasons"])
    assert "correction" in invoke_for_error(
        "survey", "--config", edit_line_files("100.0", "98.7"), frames
    )


def test_survey_rejects_a_wrong_link_count_and_reports_the_right_one(edit_line_files, recording):
    frames = recording / "frames"
    assert "does not repeat after 14 links, but after 12" in invoke_for_error(
        "survey", "--config", edit_line_files("= 12", "= 14"), frames
    )


def test_survey_works_without_a_link_count_on_a_fast_chain(tmp_path):
    file, chain = create_line_and_chain(
        tmp_path, elongation_pct=0.3, links=20, seed=1, clearance_pct=0, eccentricity_pct=0
    )
    file.write_text(file.read_text().replace("links = 12", ""))
    for name, step in ("fast", 2.15), ("sparse", 9.3):
        (tmp_path / name).mkdir()
        for index in range(30 if name == "fast" else 8):
            cv2.imwrite(
                tmp_path / name / f"{index}.bmp", chain.render_at_travel(step * index).image
            )
    (survey,) = invoke_for_json("survey", "--config", file, tmp_path / "fast")
    measured_mm = [link["pitch_mm"] for link in survey["links"]]
    true_mm = chain.get_spacings_mm(0)[::-1]
    assert min(np.abs(np.roll(true_mm, shift) - measured_mm).max() for shift in range(20)) < 0.5
    # Frames with no pin in common can look like those of a slow chain, but never like a whole lap.
    process = invoke_command("survey", "--config", file, tmp_path / "sparse")
    assert "too far apart" in process.stderr or "verdict: cannot tell" in process.stdout, (
        process.stdout
    )


def test_every_command_rejects_a_wrong_chain_kind(edit_line_files, recording, tmp_path):
    frames = recording / "frames"
    offset_line_file = edit_line_files("roller", "offset")
    (result,) = invoke_for_json("measure", "--config", offset_line_file, frames / "000003.png")
    assert (result["valid"], "chain.kind" in result["reason"]) == (False, True)
    assert "those of roller chain" in invoke_for_error(
        "survey", "--config", offset_line_file, frames
    )
    options = "--kind", "offset", "--elongation-pct", 0, "--pitch-mm", 100, "--out", tmp_path / "c"
    assert "check the chain's kind" in invoke_for_error("calibrate", "chain", frames, *options)

    file, chain = create_line_and_chain(tmp_path, kind="offset", elongation_pct=0.3, seed=3)
    cv2.imwrite(photo := tmp_path / "offset.png", chain.render_frame(1).image)
    assert invoke_for_json("measure", "--config", file, photo)[0]["valid"]
    file.write_text(file.read_text().replace("offset", "roller"))
    for options in ("--config", file), ("--pitch-mm", 100):
        (result,) = invoke_for_json("measure", *options, photo)
        assert (result["valid"], "offset chain" in result["reason"]) == (False, True)


@pytest.mark.live
def test_init_writes_a_simulated_line_that_can_be_served(tmp_path):
    file = tmp_path / "Belt 1.toml"
    options = "--kind", "roller", "--pitch-mm", 63.5, "--links", 20, "--max-speed-mm-s", 0.5
    assert f"'{file}'" in invoke_for_text(
        "init", file, *options, "--alarm-pct", 2, "--source", "simulator"
    )
    assert "in m/s?" in invoke_for_text("doctor", "--config", file)
    assert "exists" in expect_cli_error("init", file, stdin=subprocess.DEVNULL)
    ports = "--port", (port := find_free_port()), "--modbus-port", port
    assert "already in use" in expect_cli_error("serve", "--config", file, *ports)
    with run_service("serve", "--config", file, line=file.stem) as service:
        service.wait_for_signals(ok=1)
        form = service.http.post("maintenance", data={"kind": "baseline"}, headers=AUTH)
        assert "Content-Type" in form.text
    assert (tmp_path / "pinpitch-data/pinpitch.db").exists()
    assert run_cli("--version") == f"pinpitch {version('pinpitch')}\n"


def test_labeling_training_and_evaluation_work_end_to_end(recording, edit_line_files, tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    for index in 0, 10, 20:
        shutil.copy(recording / f"frames/{index:06d}.png", site_directory)
    run_cli("detect", "--labelme", site_directory)
    assert "may hold corrections" in invoke_for_error(
        "detect", "--labelme", site_directory / "000000.png"
    )
    options = "--out", tmp_path / "run", "--rcnn-steps", 3, "--refiner-steps", 3, "--batch", 4
    weights = invoke_for_text("train", site_directory, *options).strip()
    clean, *degraded = invoke_for_json(
        "evaluate", site_directory, "--weights", weights, "--out", tmp_path / "report"
    )
    assert (clean["condition"], len(degraded)) == ("clean", 4)
    assert clean["recall"] > 0.9
    assert (tmp_path / "report/plots.png").stat().st_size > 10_000
    line = edit_line_files("[camera]", '[model]\nweights = "run/weights.safetensors"\n[camera]')
    assert invoke_for_json("measure", "--config", line, site_directory / "000000.png")[0]["valid"]
    (tmp_path / "run/weights.safetensors").unlink()
    assert "no such weights file" in invoke_for_error("measure", "--config", line, site_directory)


def test_labelme_files_of_old_versions_and_with_windows_paths_are_read(tmp_path):
    cv2.imwrite(tmp_path / "a.png", np.zeros((100, 200), np.uint8))
    rim = (50 + 20 * np.array([(np.cos(t), np.sin(t)) for t in (0, 1, 2.5, 4, 5)])).tolist()
    shapes = [
        {"label": "pin", "points": rim},
        {"label": "pin", "points": [[150, 50], [150, 60]], "shape_type": "circle"},
        {"label": "pin", "points": [[0, 0], [9, 9]], "shape_type": "rectangle"},
        {"label": "bolt", "points": rim[:3]},
    ]
    (tmp_path / "a.json").write_text(
        json.dumps({"shapes": shapes, "imagePath": "..\\elsewhere\\a.png"})
    )
    dataset = read_dataset(tmp_path)
    assert dataset.samples[0].ellipses[:, :4] == pytest.approx(
        np.array([[49.5, 49.5, 20, 20], [149.5, 49.5, 10, 10]])
    )
    assert "shape 3 ('pin') is a rectangle" in dataset.warnings[0]
    assert "has 3 points" in dataset.warnings[1]
    assert len(read_dataset(tmp_path, "pin").warnings) == 1
