"""Healthy chains that must neither stop their line nor flood its list of alarms."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from service.geometry.problems import Problem, ProblemKind
from service.maintenance.work import Replaced
from service.runtime.signals import ALARM_BITS
from tests.service.inspection.test_unhealthy import create_learned_rig, create_rig, is_stopped_for
from tests.support.plant import COUNTS, run_plant_line
from tests.support.rig import FPS, PITCH, Rig, create_worn_spacings

DARK = ProblemKind.DARK


def run_permitted(rig, seconds, speed=0.3):
    for _ in range(round(seconds * FPS)):
        rig.process_frame(speed)
        assert rig.get_signals().permit, rig.reason
    return rig.raised == []


def test_a_carrier_takes_ok_away_but_not_permit():
    rig = create_learned_rig()
    for _ in range(4):
        rig.covered = ProblemKind.NO_CHAIN
        assert run_permitted(rig, 3.5)
        signals = rig.get_signals()
        assert (signals.ok, signals.valid, signals.fault, rig.reason) == (
            0,
            0,
            0,
            "no chain in view",
        )
        assert (signals.held_bp, signals.held_age_s) == (pytest.approx(100, abs=8), 3)
        rig.covered = None
        assert run_permitted(rig, 4.1) and rig.ok


def test_a_long_cover_is_one_fault_with_a_bit_for_its_cause():
    rig = create_learned_rig()
    rig.covered = DARK
    assert run_permitted(rig, 9.8)
    rig.run_chain(30)
    assert [(alarm.kind, alarm.message) for alarm in rig.raised] == [
        ("cannot_see", str(Problem(DARK)))
    ]
    assert rig.get_signals().alarm_bits == sum(
        1 << ALARM_BITS.index(k) for k in ("cannot_see", "dark")
    )
    rig.running = False  # the interlock has stopped the line, which is no reason to start it again
    rig.process_frame(0)
    assert is_stopped_for(rig, "dark")


def test_the_lights_go_off_on_a_line_that_is_stopped_and_the_service_restarts():
    rig = create_learned_rig()
    rig.running, rig.covered = False, DARK
    assert run_permitted(rig, 100, 0) and rig.get_signals().idle
    rig.restart_line()
    assert run_permitted(rig, 30, 0)
    rig.running, rig.covered = True, None
    assert run_permitted(rig, 5) and not rig.get_signals().idle


def test_idle_lapses_and_never_excuses_a_dead_camera():
    rig = create_learned_rig()
    rig.running, rig.covered = False, DARK
    run_permitted(rig, 5, 0)
    for _ in range(21):
        rig.process_frame(0, blind=True)
    assert is_stopped_for(rig, "no frames")
    rig.process_frame(0)
    assert rig.get_signals().permit
    rig.running = None
    for _ in range(160):
        rig.process_frame(0)
    assert is_stopped_for(rig, "dark") and not rig.get_signals().idle


def test_a_plc_that_says_idle_of_a_running_chain_is_not_believed():
    rig = create_learned_rig()
    rig.running = False
    rig.spacings[21] = 1.08 * PITCH
    rig.run_chain(40)
    assert rig.list_active_alarms("joint_wear") and not rig.get_signals().idle
    rig.covered = DARK
    rig.run_chain(32)
    assert rig.list_active_alarms("cannot_see")


def test_two_missed_pins_as_the_chain_goes_slack_are_no_broken_joint():
    rig = create_rig(0.2, clearance=1.8, eccentricity=0.05)
    rig.run_chain(3)
    rig.slack = np.tile([0, 4.0], 20)
    rig.hidden = {2, 5}
    rig.process_frame(0)
    rig.hidden = set()
    for _ in range(5):
        rig.process_frame(0)
    assert rig.list_active_alarms("joint_wear") == []


def test_a_pin_that_is_missed_between_two_short_links_is_no_broken_joint():
    rig = create_rig(0.4, length=41, clearance=1.8, eccentricity=0.05, links=41)
    rig.position, rig.hidden = 36.3, {0}
    rig.run_chain(12, 1.1)
    assert "48." not in str(rig.raised)


def test_an_indexing_line_may_sag_at_each_rest():
    rig = create_learned_rig()
    for _ in range(12):
        rig.running, rig.sag, rig.slack = False, 1.5, rig.spacings - PITCH
        assert run_permitted(rig, 12, 0)
        rig.running, rig.sag, rig.slack = True, 0, 0
        assert run_permitted(rig, 1.4, 0.5)
    assert rig.pipeline.wear.elongation_pct == pytest.approx(1, abs=0.08)


def test_attachments_on_every_sixth_pin_raise_nothing_and_hide_nothing():
    rig = create_rig(length=42)
    rig.hidden = set(range(3, 42, 6))
    rig.run_chain(3)
    assert run_permitted(rig, 50)
    assert not np.isnan(rig.pipeline.get_links().values["mm"]).any()
    rig.spacings[21] = 1.08 * PITCH
    rig.run_chain(42)
    assert [rig.get_true_link(alarm.link) for alarm in rig.list_active_alarms("joint_wear")] == [21]


@pytest.mark.parametrize("speed", [0.4, 2.2])
@pytest.mark.parametrize(("hidden", "links"), [(set(), None), ({0}, 41), ({40}, 41)])
def test_a_pin_that_is_missed_at_a_cranked_link_is_no_broken_joint(speed, hidden, links):
    spacings = create_worn_spacings(41, 1.0, np.random.default_rng(0))
    rig = Rig(spacings, view=7, missed=0.08, marks=1, links=links, max_speed_mm_s=None)
    rig.hidden = hidden
    rig.run_chain(600 * speed, speed)
    assert rig.raised == [] and len(rig.state.chain_map) == 41


def test_a_cranked_link_with_a_covered_pin_is_asked_about_and_is_no_wear():
    spacings = create_worn_spacings(41, 1.0, np.random.default_rng(0))
    rig = Rig(spacings, view=7, marks=1, links=None, max_speed_mm_s=None)
    rig.hidden = {0}
    rig.run_chain(150, 0.4)
    rig.restart_line()
    rig.run_chain(5, 0.4)
    signals = rig.get_signals()
    assert (signals.permit, signals.alarm, signals.more_alarm_bits) == (0, 0, 4)
    assert "give chain.links" in rig.reason
    chain = rig.line.file.chain.model_copy(update={"links": 41})
    rig.line = replace(rig.line, file=rig.line.file.model_copy(update={"chain": chain}))
    rig.restart_line()
    rig.run_chain(100, 0.4)
    assert rig.get_signals().permit and {alarm.kind for alarm in rig.raised} == {"unclear_joint"}


@pytest.mark.parametrize("marks", [0, 1])
def test_fresh_grease_shortens_the_chain_without_a_flicker(marks):
    rig = create_learned_rig(marks=marks, links=40, max_speed_mm_s=600.0)
    rig.slack = 0.3 * (rig.spacings - PITCH)
    for _ in range(600):
        rig.process_frame(0.3)
        assert rig.ok
    assert rig.raised == [] and rig.pipeline.wear.elongation_pct > 0.9


def test_a_chain_that_goes_slack_is_one_fault_and_ok_falls_once():
    rig, oks = create_learned_rig(), []
    rig.slack = 0.55 * (rig.spacings - PITCH)
    for _ in range(600):
        rig.process_frame(0.3)
        oks.append(rig.ok)
        assert rig.ok or "slack" in rig.reason
    assert np.count_nonzero(np.diff(oks)) == 1 == len(rig.raised)


def test_a_chain_that_is_parked_within_its_sway_has_the_right_scale():
    rig = create_rig(sway_mm=4.0)
    rig.scale = 1.008
    rig.process_frame(0)
    assert run_permitted(rig, 20, 0)


@pytest.mark.parametrize("laps", [0.2, 3])
def test_coasting_slack_for_four_pitches_is_no_sudden_change_on_the_next_lap(laps):
    rig = create_learned_rig(1.4, length=16, laps=laps, links=16, view=5)
    rig.slack = rig.spacings - PITCH
    rig.run_chain(4, 0.15)
    rig.slack = 0
    assert run_permitted(rig, 20)


@pytest.mark.parametrize("marks", [0, 1])
def test_a_chain_that_is_half_new_is_not_slack(marks):
    rig = create_rig(1.3, length=600, marks=marks, view=8)
    rig.spacings[300:] = PITCH
    rig.run_chain(6, 1.9)
    assert run_permitted(rig, 80, 1.9)


def test_new_links_that_are_recorded_lower_the_estimate_without_a_fault():
    rig = create_learned_rig(1.4)
    rig.apply_work(Replaced(kind="replaced", first=rig.get_link_number(10), links=20))
    rig.replace_links(10, 20, 20)
    assert run_permitted(rig, 30, 0.5)
    assert rig.pipeline.wear.elongation_pct == pytest.approx(0.7, abs=0.08)


def test_twenty_bad_joints_rise_once_each():
    rig = create_rig(0.2, length=240, eccentricity=0.1)
    rig.spacings[1::12] = rig.rng.uniform(107, 107.3, 20)
    rig.run_chain(270, 1.3)
    changes = len(rig.changes)
    rig.run_chain(480, 1.3)
    assert len(rig.list_active_alarms("joint_wear")) == 20 and rig.changes[changes:] == []


@pytest.mark.parametrize(("seed", "laps"), [(179, 11), (404, 14)])
def test_a_splice_that_was_first_misplaced_leaves_no_link_unmeasured(seed, laps):
    assert set(run_plant_line(seed, laps)) <= COUNTS


def test_a_plant_s_lines_stop_for_every_defect_and_for_nothing_else():
    tally = sum((run_plant_line(seed, laps=8) for seed in range(16)), Counter())
    assert set(tally) == COUNTS
    assert tally["within_u"] >= 0.93 * tally["estimates"]
