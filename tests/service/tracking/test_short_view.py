"""Heavy conveyors: 1.5 to 3 pitches in view, so that frames have one link or none."""

from collections import Counter

import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from models.detection.pins import Pins
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.inspection.config import InspectionConfig
from service.measurement.frame import MeasuredFrame, measure_pins
from service.measurement.recording import track_recording
from service.tracking.scale_filter import ScaleFilter
from tests.support.rig import PITCH, create_worn_spacings
from tests.support.short_view import (
    FAILURES,
    ShortViewRig,
    simulate_short_view_line,
)


def create_rig(link_count=12, **options):
    defaults = {"links": link_count, "max_speed_mm_s": None, "marks": 1, "view_pitches": 1.6}
    spacings = create_worn_spacings(link_count, 1.0, np.random.default_rng(1), unevenness=0.1)
    rig = ShortViewRig(spacings, **defaults | options)
    rig.position = 0.5
    return rig


def get_alarms(rig):
    return [(alarm.kind, rig.get_true_link(alarm.link)) for alarm in rig.list_active_alarms()]


def test_irregular_lines_keep_their_permit_and_report_each_kind_of_defect():
    totals = sum(map(simulate_short_view_line, [7, 11, 13, 17]), Counter())
    assert totals.keys().isdisjoint(FAILURES)
    assert totals["defects"] == totals["defects found on the first pass"] == 4


@pytest.mark.parametrize(
    "seed", [1197, 1437], ids=["one frame shows it on each pass", "the chain reverses at it"]
)
def test_a_cracked_plate_does_not_pass_twice(seed):
    totals = simulate_short_view_line(seed)
    assert totals["defects"] == 1 and totals.keys().isdisjoint(FAILURES)


def test_a_chain_that_rests_with_one_pin_in_view_stays_healthy_through_a_restart():
    rig = create_rig(interval_s=1.0)
    rig.run_chain(14.5, 0.25)
    rig.restart_line()
    frames = [rig.process_frame(0) for _ in range(30)]
    assert not any(frame.observation for frame in frames)
    assert rig.ok and rig.raised == []


def test_lone_pins_that_pass_without_any_link_are_no_evidence_of_health():
    rig = create_rig(interval_s=1.0)
    rig.run_chain(5, 0.25)
    assert rig.ok
    rig.view = 0.99
    rig.run_chain(12, 0.25)
    assert not rig.get_signals().permit and rig.list_active_alarms("cannot_see")


def test_a_guard_that_narrows_a_wide_image_makes_a_short_view():
    rig = create_rig(view_pitches=2.0)
    rig.calibrated_pitches = 7
    rig.run_chain(20, 0.25)
    assert rig.ok and rig.tracker.is_certain and rig.count_misfiled() == 0


def test_a_missing_pin_is_named_and_the_plates_carry_the_count():
    rig = create_rig()
    rig.run_chain(13, 0.15)
    rig.hidden = {6}
    rig.run_chain(8, 0.15)
    assert get_alarms(rig) == [("missing_pin", 6)]
    assert rig.get_signals().permit and rig.count_misfiled() == 0


def test_a_joint_whose_pins_share_no_frame_is_measured_by_the_plates():
    rig = create_rig()
    rig.spacings[7] = 1.6 * PITCH
    rig.run_chain(10, 0.1)
    assert get_alarms(rig) == [("joint_wear", 7)]
    assert rig.raised[0].value_pct == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize("speed", [0.7, -0.8])
def test_the_plates_overrule_the_assumption_of_a_slow_chain(speed):
    rig = create_rig(view_pitches=2.3)
    rig.run_chain(np.sign(speed) * 30, abs(speed))
    assert abs(rig.tracker.speed_mm_s) == pytest.approx(abs(speed) * 10 * PITCH, rel=0.05)
    assert rig.count_misfiled() == 0


@pytest.mark.parametrize("scatter_pct", [0.0, 0.35])
def test_outer_links_before_and_after_a_lone_inner_link_cancel_sway(scatter_pct):
    rng = np.random.default_rng(0)
    lengths_pct = np.resize([0, 2.0], 60) + rng.normal(0, scatter_pct, 60)
    lengths_pct[40] += 3  # a cracked outer plate
    scale_filter = ScaleFilter()
    results = []
    for frame_number in range(5 * len(lengths_pct)):
        count, phase = divmod(frame_number, 5)
        if phase < 3:  # two frames in five have a single pin
            scale_pct = -1.5 + 0.8 * np.sin(frame_number / 4)
            measured_pct = lengths_pct[count] + scale_pct + rng.normal(0, 0.05)
            scale_filter.advance_time(frame_number)
            scale_filter.add_length(count, measured_pct, 0.05, 0.0)
            scale_filter.tie_outer_links([count])
        elif phase == 4 and count:
            results.append(scale_filter.get_length(count - 1))
            scale_filter.remove_link(count - 1)
    pct, sigma_pct, correction_pct = np.transpose(results[4:])
    errors_pct = pct - lengths_pct[4:-1]
    assert np.sqrt(np.mean(errors_pct**2)) < 0.1 + scatter_pct / 2  # the sway's is 0.57
    assert np.mean(np.abs(errors_pct) < 1.96 * sigma_pct) > 0.9
    assert pct[40 - 4] == pytest.approx(lengths_pct[40], abs=0.8)
    assert correction_pct.mean() == pytest.approx(1.5, abs=0.15)


def test_the_close_up_of_an_oblique_frame_shows_the_plane():
    camera = create_virtual_camera((640, 240), 900, 3, roll=0.1, tilt=0.3j)
    tables = {"chain": {"kind": "roller", "pitch_mm": PITCH}, "calibration": {"file": "none"}}
    line = LineConfig("oblique", LineFile.model_validate(tables), camera)
    x_mm = camera.to_plane(np.indices((640, 240), float).T)[..., 0]
    image = np.round(128 + 100 * np.sin(x_mm / 10)).astype("u1")
    no_pins = Pins(np.zeros((0, 5)), *np.zeros((4, 0)))
    close_up = measure_pins(Frame(image, "oblique"), no_pins, line).summary.loose_pins.close_up
    strip = close_up.sample_strip(np.array([-80.0, -10.0]), np.array([2.0, 0.0]), (10, 80))
    expected = 128 + 100 * np.sin((np.arange(80) * 2 - 80) / 10)
    assert np.abs(np.exp(strip) - 4 - expected).max() < 4
    assert close_up.view_pitches == pytest.approx(2.25, abs=0.1)


def test_a_recording_whose_count_breaks_says_so():
    rig = create_rig(links=None)
    frames = []
    for number in range(50):
        if frame := rig.process_frame(0.2, blind=number % 20 > 12):
            frames.append(MeasuredFrame(None, frame))
    tracked = track_recording(frames, InspectionConfig.from_line(rig.line))
    assert not tracked.is_closed and tracked.uncounted_share > 0
    assert "moves could not be counted" in tracked.notes[-1]
