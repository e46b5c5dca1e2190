"""`plan`, `simulate`, `demo` and `replay` for a heavy chain that is seen from close by."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

from service.alarms.lifecycle import AlarmManager
from service.cli.demo_line import write_demo_history, write_demo_line
from service.cli.scenario import Scenario
from service.config.catalogue import resolve_chain
from service.config.line import load_line
from service.errors import ConflictError, SetupError
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.planning.optics import MAX_PIN_PX, Sensor, choose_optics
from service.runtime.history import HistoryWriter
from service.storage.store import open_store
from tests.service.cli.in_process import invoke_for_error, invoke_for_json, invoke_for_text


@pytest.mark.parametrize("sensor", [None, Sensor(4096, 3000)])
@pytest.mark.parametrize("window_mm", [473, 700, 1100, 1500])
def test_planned_optics_fit_the_window(window_mm, sensor):
    optics = choose_optics(resolve_chain(None, 315), 300, 1000, sensor, window_mm=window_mm)
    mm_per_px = optics.pixel_um / 1000 * (optics.distance_mm - optics.lens_mm) / optics.lens_mm
    left_px, _, width_px, _ = optics.region
    assert optics.distance_mm <= 1000 and optics.pin_px <= MAX_PIN_PX + 0.1
    assert 1.5 * 315 <= optics.window_mm <= window_mm + 0.1
    assert optics.window_mm == pytest.approx(width_px * mm_per_px, abs=16 * mm_per_px)
    assert left_px + width_px <= optics.sensor_px[0]
    # Each link shows both its pins in at least two frames.
    assert 2 * 300 / optics.fps <= optics.window_mm - 315 - optics.pin_px * mm_per_px


def test_a_window_of_less_than_two_pins_is_rejected_with_the_requirement():
    with pytest.raises(ConflictError, match="open it to 473 mm"):
        choose_optics(resolve_chain(None, 315), 300, 1000, window_mm=400)


def test_plan_states_the_accuracy_with_two_pins_of_offset_chain():
    camera = "--sensor", "480x360", "--pixel-um", 6, "--room", "1.5m"
    chain = "--pitch-mm", 315, "--kind", "offset", "--speed", 100
    (plan,) = invoke_for_json("plan", *chain, "--window", "0.6m", *camera)
    assert plan["is_tracked"] and plan["window_mm"] == pytest.approx(600)
    assert 0 < plan["wear_error_points"] <= plan["spacing_error_pct"] < 0.5
    assert plan["sway_error_points"] >= 100 * 2 / plan["distance_mm"]  # 2 mm of sway


def test_simulated_frames_of_a_slow_heavy_chain_replay_as_a_plain_directory(tmp_path):
    scenario = "--chain", "M900-315", "--speed", "0.09m/s", "--pitches-in-view", 2.6
    options = "--frames", 16, "--size", 512, "--elongation-pct", 2.8, "--seed", 2
    invoke_for_text("simulate", "--out", tmp_path, *scenario, *options)
    line = load_line(line_file := tmp_path / "line.toml")
    assert (line.chain.pitch_mm, line.chain.pin_diameter_mm, line.file.camera.fps) == (315, 44, 1)
    left_mm, right_mm = line.calibration.to_plane(np.array([[0.0, 256], [511, 256]]))[:, 0]
    assert (right_mm - left_mm) / 315 == pytest.approx(2.6, rel=0.05)
    assert min(json.loads((tmp_path / "truth.json").read_text())["link_pitch_mm"]) > 310
    assert "--config" in invoke_for_error("replay", tmp_path / "frames")
    alarms = invoke_for_json("replay", tmp_path / "frames", "--config", line_file)
    assert any(alarm["severity"] != "fault" for alarm in alarms)
    options = "--chain", "M900-315", "--out", tmp_path / "from-chain.json"
    error = invoke_for_error("calibrate", "chain", tmp_path / "frames", *options)
    assert "calibrate this view with the board" in error


def test_the_demo_takes_chain_speed_and_view_and_rejects_a_speed_that_it_cannot_render(tmp_path):
    line = load_line(write_demo_line(tmp_path, Scenario.from_options("WH124", None, None, 10, 2)))
    assert (line.chain.kind, line.chain.pitch_mm) == ("offset", 101.6)
    speed_mm_s = line.file.simulator.pitches_per_frame * 101.6 * line.file.camera.fps
    assert speed_mm_s == pytest.approx(10)
    with pytest.raises(SetupError, match="at most 152 mm/s"):
        write_demo_line(tmp_path, Scenario.from_options("WH124", None, None, 300, 2))


def test_the_demo_resumes_with_the_scale_of_its_history(tmp_path):
    line = load_line(write_demo_line(tmp_path))
    write_demo_history(line, tmp_path / "data")
    with open_store(tmp_path / "data") as store:
        state = HistoryWriter(line, store).checkpoint
    pipeline = InspectionPipeline(InspectionConfig.from_line(line), state, AlarmManager([], 1))
    pipeline.process_frame(None, 0.0, datetime.now(UTC))
    assert pipeline.wear.elongation_pct == pytest.approx(1.15, abs=0.05)
    assert pipeline.wear.u_pct < 0.2
