"""Commands that need no calibration (a photo, a hand-held video, `plan`), and video sources."""

import base64
import json
import re

import cv2
import httpx
import numpy as np
import pytest

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from camera.sources.files import iter_frame_loaders
from service.config.catalogue import resolve_chain
from service.errors import ConflictError
from service.planning.optics import Sensor, choose_optics
from tests.service.cli.in_process import (
    invoke_for_error,
    invoke_for_json,
    invoke_for_text,
)
from tests.support.images import SEED, write_line_variant
from tests.support.serving import AUTH, find_free_port, serve_line
from tests.support.videos import FAILED_LINK, serve_rtsp, simulate_camera_shake, write_video


def test_survey_of_a_hand_held_video_measures_every_link_and_writes_a_report(
    video_sample, tmp_path
):
    file, link_lengths_mm = video_sample
    link_with_markup = tmp_path / "<b>belt.mp4"
    link_with_markup.symlink_to(file)
    options = "--chain", "ANSI 80", "--units", "inch", "--report", tmp_path / "out.html"
    (survey,) = invoke_for_json("survey", link_with_markup, *options)
    measured_mm = np.array([link["pitch_mm"] for link in survey["links"]])
    shift = survey["worst_link"] - (len(link_lengths_mm) - 1 - FAILED_LINK)
    true_mm = np.roll(link_lengths_mm[::-1], shift)
    assert (np.abs(measured_mm - true_mm) <= [link["u_mm"] for link in survey["links"]]).all()
    assert np.percentile(np.abs(measured_mm - true_mm), 90) < 0.004 * 25.4
    assert abs(survey["elongation_pct"] - 100 * (true_mm.mean() / 25.4 - 1)) < survey["u_pct"]
    relative_pct = 100 * (true_mm.mean() / link_lengths_mm[::2].mean() - 1)
    assert abs(survey["relative_pct"] - relative_pct) < survey["relative_u_pct"] < 0.35
    assert survey["verdict"] == "replace"
    assert f"joint at link {survey['worst_link']}" in survey["reasons"][0]

    html = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;belt.mp4" in html and "<b>belt" not in html and "1.000 in" in html
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', html)
    jpeg = np.frombuffer(base64.b64decode(source.removeprefix("data:image/jpeg;base64,")), "u1")
    assert cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE).shape == (360, 960)


def test_survey_of_a_partial_lap_is_inconclusive(tmp_path):
    camera = create_virtual_camera((960, 360), 900, 5.2)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, 60, SEED, elongation_pct=0.5), camera)
    images = simulate_camera_shake(
        [chain.render_at_travel(0.75 * step).image for step in range(11)]
    )
    file = write_video(tmp_path / "walk.mp4", [np.rot90(image) for image in images])
    (survey,) = invoke_for_json("survey", "--pitch-mm", "1in", file)
    assert survey["relative_pct"] == pytest.approx(0.5 + 0.4, abs=0.15)  # with the clearance
    assert abs(survey["elongation_pct"] - 0.5) < survey["u_pct"]
    assert (survey["loop_links"], survey["coverage"]) == (None, 0)
    assert (survey["verdict"], 11 <= len(survey["links"]) <= 15) == ("cannot tell", True)


def test_survey_rejects_a_video_of_offset_chain_or_of_two_runs(tmp_path):
    camera = create_virtual_camera((1024, 256), 900, 1.46)
    for kind, run_count, expected_text in (
        ("offset", 1, "offset chain"),
        ("roller", 2, "only the taut one"),
    ):
        chain = RunningChain(LoopConfig(kind, 100, 22, 12, 3, elongation_pct=2.5), camera)
        images = [
            np.tile(chain.render_at_travel(0.5 * step).image, (run_count, 1)) for step in range(6)
        ]
        assert expected_text in invoke_for_error(
            "survey", "--pitch-mm", 100, write_video(tmp_path / "a.mp4", images)
        )


def test_the_verdict_of_a_photo_uses_the_limits_of_its_chain(recording, tmp_path):
    frame = recording / "frames/000003.png"
    results = [
        invoke_for_json("measure", "--chain", *options, frame)[0]
        for options in (
            ("16B-1",),
            ("bicycle", "--caliper-mm", 128.3),
            ("16B-1", "--caliper-mm", 256.6, "--sprocket-teeth", 300),
        )
    ]
    assert [result["verdict"] for result in results] == ["good", "replace", "replace"]
    cv2.imwrite(tmp_path / "few.png", cv2.imread(frame)[:, :400])
    output = invoke_for_text("measure", "--chain", "16B-1", tmp_path / "few.png")
    assert "cannot tell" in output and "eight or more pins" in output and "+/-" not in output


@pytest.mark.parametrize("name", ["bicycle", "ANSI 80", "C2080H", "M112-160"])
@pytest.mark.parametrize("max_distance_mm", [1000, 2500])
def test_planned_optics_satisfy_the_distance_and_sampling_limits(name, max_distance_mm):
    chain = resolve_chain(name)
    optics = choose_optics(chain, 500, max_distance_mm)
    magnification = optics.lens_mm / (optics.distance_mm - optics.lens_mm)
    mm_per_px = optics.pixel_um / 1000 / magnification
    assert optics.distance_mm <= max_distance_mm and optics.pitches_in_view > 6
    assert optics.pin_px == pytest.approx(chain.pin_diameter_mm / mm_per_px) and optics.pin_px >= 50
    assert 500 * optics.exposure_us / 1e6 <= 1.001 * mm_per_px
    assert 500 / optics.fps <= chain.pitch_mm


def test_infeasible_optics_are_rejected_with_the_requirement():
    with pytest.raises(ConflictError, match=r"needs \d+ mm of room"):
        choose_optics(resolve_chain("M112-250"), 100, 100)
    with pytest.raises(ConflictError, match="pixels wide"):
        choose_optics(resolve_chain("M112-250"), 100, 3000, Sensor(400, 300, 5))


def test_plan_simulates_a_given_camera():
    camera = "--sensor", "800x600", "--pixel-um", 4.8, "--lens-mm", 8
    (plan,) = invoke_for_json("plan", "--chain", "ANSI 80", "--speed", "60ft/min", *camera)
    assert (plan["fps"], plan["link"], round(plan["distance_mm"])) == (12, "GigE", 378)
    assert plan["valid"] == plan["frames"] and 0 < plan["wear_error_points"] < 0.3


@pytest.mark.live
def test_an_rtsp_camera_is_served_without_leaking_its_password(recording, tmp_path):
    images = [pending().image for pending in iter_frame_loaders(recording / "frames")]
    video = write_video(tmp_path / "camera.mp4", images * 2)
    port = find_free_port()
    address = f"rtsp://admin:secret@127.0.0.1:{port}/chain"
    file = write_line_variant(recording / "line.toml", "network", '"frames"', f'"{address}"')
    with serve_rtsp(video, port), serve_line(file, tmp_path / "data") as service:
        assert service.wait_for_signals(valid=1)["simulated"] == 0
        assert "secret" not in str(
            [service.get("latest"), service.get_state(), service.get("audit")]
        )


def test_a_non_video_gives_an_error_and_a_killed_upload_leaves_no_file(recording, tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(temporary_directory)}
    with serve_line(recording / "line.toml", tmp_path / "data", env=env) as service:
        url = f"{service.url}/api/v1/survey"
        query = {"chain": "bicycle", "name": "notes.txt"}
        assert service.http.post(url, params=query, content=b"text").status_code == 401
        response = service.http.post(url, params=query, content=b"text" * 50_000, headers=AUTH)
        last_event = json.loads(response.text.splitlines()[-1])
        assert last_event["problem"].startswith("notes.txt is not an image or a video")

        def kill_during_upload():
            yield bytes(64 << 20)  # more than the sockets can buffer, so the service has read some
            service.process.kill()
            service.process.wait()

        with pytest.raises(httpx.TransportError):
            service.http.post(url, params=query, content=kill_during_upload(), headers=AUTH)
    assert [file for file in temporary_directory.rglob("*") if file.stat().st_size > 1 << 20] == []
