"""Factory-made chains on a line: the scale's evidence, knocks of the camera, and eccentric heads."""

from dataclasses import replace

import numpy as np
import pytest

from service.errors import ConflictError
from service.maintenance.work import Baseline, Caliper, CameraChecked, NewChain
from service.rules.outer_links import OuterLinkState, OuterLinkWatcher
from tests.service.inspection.test_unhealthy import create_rig, is_stopped_for
from tests.support.rig import PITCH

SPEED = 1.3  # pitches a frame


def create_checked_rig(wear, **options):
    rig = create_rig(wear, length=24, **options)
    rig.run_chain(110, SPEED)
    record_caliper(rig)
    return rig


def record_caliper(rig, error_pct=0.0):
    mm = rig.true_spacings[:20].sum() * (1 + error_pct / 100)
    return rig.apply_work(Caliper(kind="caliper", pitches=20, mm=mm))


def assert_true_wear(rig, max_u_pct):
    wear = rig.pipeline.wear
    assert abs(wear.elongation_pct - rig.true_pct) <= wear.u_pct <= max_u_pct


def set_calibration(rig, **changes):
    rig.line = replace(rig.line, calibrated=replace(rig.line.calibrated, **changes))
    rig.restart_line()


def fit_calibration_to_chain(rig):
    """Such a calibration makes the outer links measure one pitch."""
    rig.scale = PITCH / (PITCH - rig.clearance)
    set_calibration(rig, covered=np.array([[0.0, 0], [2047, 2047]]))


@pytest.mark.parametrize("clearance", [0, 0.4, 1.8])
def test_clearance_is_not_wear(clearance):
    rig = create_rig(1.65, clearance=clearance, sway=0.003)
    rig.run_chain(130, SPEED)
    assert_true_wear(rig, 0.35)
    assert {alarm.severity for alarm in rig.raised} == {"warning"}
    assert "they agree" in record_caliper(rig)
    rig.run_chain(2)
    assert_true_wear(rig, 0.1)
    assert rig.ok


def test_eccentric_heads_do_not_move_the_wear_once_all_links_have_crossed_the_view():
    rig = create_rig(1.0, length=12, links=12, eccentricity=0.3)
    rig.run_chain(12 + rig.view)
    wear_pct = []
    for _ in range(60):
        rig.process_frame(0.3)
        wear_pct.append(rig.pipeline.wear.elongation_pct)
    assert wear_pct == pytest.approx([rig.true_pct] * 60, abs=0.05)


def test_a_calibration_from_the_chain_leaves_the_clearance_in_u_until_a_check():
    rig = create_rig(0.9, clearance=0.7, eccentricity=0.1)
    fit_calibration_to_chain(rig)
    rig.run_chain(90, SPEED)
    assert_true_wear(rig, 1.0)
    assert "a caliper reading narrows that" in rig.list_active_alarms("chain_wear")[0].message
    record_caliper(rig)
    rig.run_chain(1)
    assert_true_wear(rig, 0.12)
    assert rig.list_active_alarms() == []


def test_an_entered_outer_link_length_is_evidence():
    rig = create_rig(0.9, clearance=0.7, eccentricity=0.1, outer_link_mm=99.3)
    fit_calibration_to_chain(rig)
    rig.run_chain(90, SPEED)
    assert_true_wear(rig, 0.15)


def test_a_new_chain_inherits_what_the_old_one_showed_of_the_calibration():
    rig = create_rig(0.9, length=24, clearance=0.7, eccentricity=0.1)
    fit_calibration_to_chain(rig)
    rig.run_chain(220, 1.9)
    record_caliper(rig)
    rig.apply_work(NewChain(kind="new_chain"))
    rig.spacings[:], rig.clearance = 1.001 * PITCH, 0.3
    rig.run_chain(60, 0.4)
    assert_true_wear(rig, 0.35)


def test_a_caliper_reading_that_would_hide_wear_widens_u_and_clears_no_alarm():
    rig = create_rig(2.2, length=24)
    rig.run_chain(110, SPEED)
    assert "they disagree" in record_caliper(rig, -0.7)
    rig.run_chain(45, SPEED)
    assert not rig.get_signals().permit and rig.list_active_alarms("chain_wear")
    assert_true_wear(rig, 1.0)


def test_a_check_clears_the_fault_of_a_wrong_calibration():
    rig = create_rig(1.0, length=24)
    rig.scale = 1.012
    rig.run_chain(70, SPEED)
    assert is_stopped_for(rig, "need a correction")
    record_caliper(rig)
    rig.run_chain(3)
    assert rig.ok
    assert_true_wear(rig, 0.5)
    record_caliper(rig)
    rig.run_chain(1)
    assert_true_wear(rig, 0.1)


def test_a_baseline_needs_a_lap_of_a_new_chain():
    rig = create_rig(0.1, length=24, clearance=1.2)
    with pytest.raises(ConflictError, match="whole measured lap"):
        rig.apply_work(Baseline(kind="baseline"))
    rig.run_chain(100, SPEED)
    rig.apply_work(Baseline(kind="baseline"))
    rig.restart_line()
    rig.run_chain(30, SPEED)
    assert_true_wear(rig, 0.1)
    rig = create_rig(0.6, length=24)
    rig.run_chain(100, SPEED)
    with pytest.raises(ConflictError, match="would hide wear"):
        rig.apply_work(Baseline(kind="baseline"))


def test_a_link_s_u_holds_its_heads_and_a_baseline_takes_them_out():
    rig = create_rig(0.1)

    def compare_pairs():
        """Returns the errors of the pairs of links, and their u, in mm."""
        values = rig.pipeline.get_links().values
        true_mm = rig.true_spacings[[rig.get_true_link(number) for number in range(40)]]
        errors = values["mm"] * (1 - rig.state.wear.baseline_pct / 100) - true_mm
        return errors + np.roll(errors, 1), np.hypot(values["u_mm"], np.roll(values["u_mm"], 1))

    rig.run_chain(100, 0.7)
    errors, u_mm = compare_pairs()
    assert errors.std() > 0.25 and np.mean(np.abs(errors) <= u_mm) >= 0.9
    rig.apply_work(Baseline(kind="baseline"))
    rig.spacings[1::2] += 2
    rig.restart_line()
    rig.run_chain(90, 0.7)
    errors, narrow_u_mm = compare_pairs()
    assert errors.std() < 0.15 and np.mean(np.abs(errors) <= narrow_u_mm) >= 0.9
    assert narrow_u_mm.mean() < 0.7 * u_mm.mean()


@pytest.mark.parametrize("scale", [1.0047, 0.992])
@pytest.mark.parametrize("is_down", [False, True])
def test_a_knock_that_moves_the_scenery_is_compensated_on_offset_chain(scale, is_down):
    rig = create_checked_rig(1.7, kind="offset")
    rig.knock_camera(scale)
    if is_down:
        rig.restart_line()
    rig.run_chain(260, 1.9)
    assert rig.ok and [alarm for alarm in rig.raised if alarm.severity != "warning"] == []
    assert_true_wear(rig, 0.1)


@pytest.mark.parametrize(("scale", "growth"), [(0.997, 1.0175), (1.002, 1.012)])
def test_growth_at_the_moment_of_a_knock_is_not_compensated(scale, growth):
    rig = create_checked_rig(0.8, kind="offset")
    rig.knock_camera(scale)
    rig.spacings *= growth
    rig.run_chain(45, SPEED)
    assert is_stopped_for(rig, "at once")
    record_caliper(rig)
    rig.run_chain(60, SPEED)
    assert_true_wear(rig, 0.15)


def test_all_links_growing_at_once_is_a_fault_and_no_wear():
    rig = create_checked_rig(1.7, kind="offset")
    rig.scale = 1.0047
    rig.run_chain(60, SPEED)
    rig.restart_line()
    rig.run_chain(30, SPEED)
    assert is_stopped_for(rig, "at once")
    assert [alarm.kind for alarm in rig.raised if alarm.severity != "warning"] == ["camera_moved"]
    record_caliper(rig)
    rig.run_chain(120, SPEED)
    assert rig.ok
    assert_true_wear(rig, 0.12)


def test_a_checked_camera_s_lengths_count_again():
    rig = create_checked_rig(1.0, kind="offset")
    rig.spacings *= 1.005  # the run had been slack
    rig.run_chain(60, SPEED)
    rig.apply_work(CameraChecked(kind="camera_checked"))
    rig.run_chain(120, SPEED)
    assert rig.pipeline.wear.elongation_pct == pytest.approx(rig.true_pct, abs=0.1)


def test_a_new_calibration_revises_offset_chain_without_a_fault():
    rig = create_rig(1.0, length=24, kind="offset")
    rig.scale = 1.004  # the first calibration is wrong
    rig.run_chain(110, SPEED)
    rig.scale = 1.0
    set_calibration(rig, rvec=rig.line.calibrated.rvec + 0.001)
    rig.run_chain(110, SPEED)
    assert rig.raised == []
    assert_true_wear(rig, 0.2)


def test_a_loop_that_is_partly_seen_is_not_judged_by_its_first_links():
    rig = create_rig(1.9, length=32, links=32, view=4.3, eccentricity=0)
    rig.position, rig.spacings[12:] = 2, PITCH
    for _ in range(100):
        rig.process_frame(0.4)
        wear = rig.pipeline.wear
        assert abs(wear.elongation_pct - rig.true_pct) <= wear.u_pct
    assert {(alarm.kind, alarm.severity) for alarm in rig.raised} == {("section_wear", "warning")}


def follow_outer_links(rises_pct):
    """Returns the growth after one block of travel at each rise, under sway."""
    watcher = OuterLinkWatcher(state := OuterLinkState(), 0.2)
    for pitch, rise_pct in enumerate(np.repeat(rises_pct, 50)):
        watcher.add_correction(0.4 - rise_pct + 0.3 * np.sin(pitch / 2), 4.0, 0)
    return state.growth_pct


@pytest.mark.parametrize(
    ("rises_pct", "growth_pct"),
    [
        ([*np.linspace(0, 0.5, 20), *[0.5] * 10], 0.45),
        ([0] * 3 + [0.5] * 15, 0),
        ([*np.linspace(0, 0.25, 8)] * 6, 0),
    ],
    ids=["growth over weeks", "a step", "heat in each shift"],
)
def test_only_a_slow_rise_of_the_outer_links_is_wear(rises_pct, growth_pct):
    assert follow_outer_links(rises_pct) == pytest.approx(growth_pct, abs=0.03)


def test_outer_links_that_have_grown_add_to_the_wear():
    rig = create_checked_rig(1.7)
    rig.spacings *= 1.0045
    rig.state.scale.outer_links.levels_pct = [0.5] * 10
    rig.run_chain(40, SPEED)
    assert_true_wear(rig, 0.15)
    assert is_stopped_for(rig, "the chain is 2.")
