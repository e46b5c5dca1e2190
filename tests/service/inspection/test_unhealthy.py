"""Chains that must not pass for healthy. Every test reads the PLC's own signals."""

import numpy as np
import pytest

from service.errors import ConflictError
from service.geometry.problems import ProblemKind
from service.maintenance.work import Baseline, Caliper, NewChain, Replaced
from tests.support.plant import COUNTS, run_plant_line
from tests.support.rig import PITCH, Rig, create_worn_spacings


def create_rig(wear=1.0, length=40, kind="roller", seed=0, **options):
    unstated = {"links": None, "max_speed_mm_s": None, "marks": 1, "view": 7, "kind": kind}
    spacings = create_worn_spacings(length, wear, np.random.default_rng(1), kind, unevenness=0.05)
    rig = Rig(spacings, seed, **unstated | options)
    rig.position = 0.3
    return rig


def create_learned_rig(*arguments, laps=2, **options):
    rig = create_rig(*arguments, **options)
    rig.run_chain(laps * len(rig.spacings), 0.5)
    return rig


def is_stopped_for(rig, words):
    signals = rig.get_signals()
    return (signals.ok, signals.permit) == (0, 0) and words in rig.reason


def create_return_run(rig):
    """A slack run below the taut one, going the other way."""
    return [(PITCH * (pin + rig.position % 1), 150) for pin in range(-4, 4)]


@pytest.mark.parametrize("position", [9, 9.5])
def test_a_joint_that_opens_in_mid_view_is_a_sudden_change(position):
    rig = create_rig(0.3, length=24, links=24)
    rig.run_chain(48 + position - rig.position, 0.5)
    rig.spacings[9] += 3.5
    rig.run_chain(32, 0.5)
    (alarm,) = rig.list_active_alarms("sudden_change")
    assert alarm.link == rig.get_link_number(9)
    assert alarm.value_pct == pytest.approx(3.5, abs=0.5)


def test_two_runs_are_refused_even_while_the_taut_one_is_covered():
    rig = create_rig(2.6)
    for frame in range(130):
        rig.others, rig.view = create_return_run(rig), 0 if frame % 20 > 15 else 7
        rig.process_frame(0.3)
        assert is_stopped_for(rig, "chain.run_px")
    assert rig.pipeline.wear is None


def test_the_run_that_is_named_is_the_only_one_measured():
    rig = create_rig(2.6, run_px=[1024.0, 1024.0])
    for frame in range(130):
        rig.others, rig.view = create_return_run(rig), 0 if frame % 20 > 15 else 5
        rig.process_frame(0.3)
    assert is_stopped_for(rig, "long")
    assert rig.pipeline.wear.elongation_pct == pytest.approx(2.6, abs=0.1)


@pytest.mark.parametrize("stretch", [0, 0.1])
@pytest.mark.parametrize("pins", [[21], [21, 22]])
@pytest.mark.parametrize("lift_mm", [7, 15, 30])
def test_a_joint_that_lifts_off_the_line_alarms_on_its_first_pass(lift_mm, pins, stretch):
    rig = create_learned_rig()
    rig.spacings[21] += stretch * PITCH
    rig.lifted = dict.fromkeys(pins, lift_mm)
    rig.run_chain(30)
    assert {
        rig.get_true_link(alarm.link) for alarm in rig.list_active_alarms("kinked_joint")
    } == set(pins)
    assert [rig.get_true_link(alarm.link) for alarm in rig.list_active_alarms("joint_wear")] == [
        21
    ] * bool(stretch)
    assert rig.get_signals().more_alarm_bits == 1 and not rig.get_signals().permit


def test_a_bend_that_spoils_every_frame_of_its_links_alarms_on_its_second_pass():
    rig = create_learned_rig(view=5)
    rig.lifted = {19: 8, 20: 20, 21: 26, 22: 20, 23: 8}
    rig.run_chain(70)
    assert is_stopped_for(rig, "does not lie straight")


def test_a_bolt_above_a_covered_pin_is_no_kink():
    rig = create_rig()
    for _ in range(200):
        bolt = PITCH * 1.01 * ((21 - rig.position - 0.3 + 20) % 40 - 20)
        rig.hidden, rig.others = {21}, [(bolt, 35)] * (abs(bolt) < 350)
        rig.process_frame(0.3)
    assert rig.raised == []


@pytest.mark.parametrize("kind", ["roller", "offset"])
@pytest.mark.parametrize("covered", [{21}, {22}, {21, 22}, {22, 23}])
def test_a_long_joint_beside_a_covered_pin_alarms(covered, kind):
    rig = create_rig(kind=kind)
    rig.spacings[21], rig.hidden = 1.3 * PITCH, covered
    rig.run_chain(30)
    assert rig.list_active_alarms("joint_wear")


@pytest.mark.parametrize("view", [3, 4, 6])
@pytest.mark.parametrize("length", [1.45, 1.7, 1.95, 2.02, 2.1, 2.25, 2.4])
def test_a_broken_joint_alarms_on_its_first_pass(length, view):
    rig = create_rig(view=view + 0.4)
    rig.spacings[21] = length * PITCH
    rig.run_chain(30, 0.1)
    assert is_stopped_for(rig, "the joint at") or is_stopped_for(rig, "or a broken joint")


def test_a_joint_of_nearly_two_pitches_is_not_taken_for_two_links_with_clearance():
    rig = create_rig(0.6, clearance=1.5, view=6.6)
    rig.spacings[21] = 1.94 * PITCH
    rig.run_chain(30, 1.1)
    assert "the joint at an unidentified link is 47." in rig.reason


def test_a_joint_of_two_pitches_on_an_even_loop_is_no_cranked_link():
    rig = create_rig(links=40)
    rig.spacings[21] = 2.02 * PITCH
    rig.run_chain(30, 0.1)
    assert is_stopped_for(rig, "the joint at") and rig.get_signals().alarm


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_plate_that_lies_in_view_is_no_chain(ran_before):
    rig = create_learned_rig() if ran_before else create_rig()
    rig.view, rig.others = 0, [(0, 0), (100, 0)]
    for _ in range(105):
        rig.process_frame(0)
    signals = rig.get_signals()
    assert (signals.valid, signals.identified, signals.fault) == (0, 0, 1)
    assert is_stopped_for(rig, "only 2 pins")


def test_a_glimpse_does_not_clear_a_fault():
    rig = create_learned_rig()
    for frame in range(400):
        rig.covered = None if frame > 110 and not frame % 30 else ProblemKind.DARK
        rig.process_frame(0.3)
        assert frame < 102 or not rig.get_signals().permit
    assert [alarm.kind for alarm in rig.raised] == ["cannot_see"]


@pytest.mark.parametrize("marks", [0, 1])
@pytest.mark.parametrize("first", [10, None])
def test_a_repair_does_not_make_a_slack_chain_new(first, marks):
    rig = create_learned_rig(2.4, marks=marks, links=40, max_speed_mm_s=600.0)
    for alarm in rig.alarms.current:
        rig.alarms.acknowledge_alarm(alarm, "shift", "", alarm.raised_at)
    rig.apply_work(Replaced(kind="replaced", first=first, links=2))
    rig.slack = rig.spacings - PITCH
    for _ in range(400):
        rig.process_frame(0.3)
        assert not rig.get_signals().permit
    assert rig.list_active_alarms("slack_chain") and rig.get_signals().alarm


def test_a_bad_joint_that_coasts_slack_into_view_keeps_its_alarm():
    rig = create_rig(0.1, clearance=0, eccentricity=0)
    rig.spacings[21] = 1.08 * PITCH
    rig.run_chain(95, 0.5)
    (alarm,) = rig.list_active_alarms("joint_wear")
    rig.slack = rig.spacings - PITCH
    rig.run_chain(11)
    for _ in range(50):
        rig.process_frame(0)
    assert [other.id for other in rig.list_active_alarms("joint_wear")] == [alarm.id]
    assert rig.pipeline.get_links().values["mm"][alarm.link] == pytest.approx(108, abs=0.3)


def test_a_repair_at_an_unknown_position_clears_only_the_joint_that_reads_within_limits():
    rig = create_rig()
    rig.spacings[[11, 31]] = 1.08 * PITCH
    rig.run_chain(80, 0.5)
    rig.spacings[11] = PITCH
    rig.apply_work(Replaced(kind="replaced", links=2))
    rig.run_chain(1)
    assert len(rig.list_active_alarms("joint_wear")) == 2
    rig.run_chain(100, 0.5)
    assert [rig.get_true_link(alarm.link) for alarm in rig.list_active_alarms("joint_wear")] == [31]


@pytest.mark.parametrize(("scale", "grown", "permit"), [(1, 1.0047, 0), (1.0047, 1, 1)])
def test_outer_links_that_are_long_from_the_first_day_need_a_caliper(scale, grown, permit):
    rig = create_rig(1.7, clearance=0, eccentricity=0)
    rig.scale, rig.spacings = scale, rig.spacings * grown
    rig.run_chain(120, 0.9)
    assert is_stopped_for(rig, "cannot tell")
    rig.apply_work(Caliper(kind="caliper", pitches=20, mm=rig.spacings[:20].sum()))
    rig.run_chain(40, 0.9)
    assert (rig.get_signals().permit, rig.get_signals().fault) == (permit, 0)


def test_offset_chain_waits_for_a_check_of_its_pitch():
    rig = create_learned_rig(2.5, kind="offset", pitch_mm=101.6)
    assert is_stopped_for(rig, "chain.pitch_mm")
    rig = create_learned_rig(1.0, kind="offset")
    rig.apply_work(Caliper(kind="caliper", pitches=10, mm=1010))
    rig.process_frame(0.3)
    assert rig.ok
    rig.line = create_rig(kind="offset", pitch_mm=101.6).line
    rig.restart_line()
    rig.run_chain(10)
    assert not rig.get_signals().permit


@pytest.mark.parametrize(
    "check",
    [
        Baseline(kind="baseline"),
        Caliper(kind="caliper", pitches=10, mm=1001),
        NewChain(kind="new_chain"),
    ],
)
def test_a_chain_that_reads_as_new_waits_for_a_check(check):
    rig = create_learned_rig(0.05)
    assert is_stopped_for(rig, "reads as new") and rig.raised == []
    assert "disagree" in rig.apply_work(Caliper(kind="caliper", pitches=10, mm=1024))
    rig.process_frame(0.3)
    assert not rig.ok
    rig.apply_work(check)
    rig.restart_line()
    rig.run_chain(1)
    assert (rig.get_signals().ok, rig.get_signals().permit) == (1, 1)


def test_a_check_holds_only_for_the_run_that_was_checked():
    rig = create_learned_rig(0.05)
    rig.apply_work(Baseline(kind="baseline"))
    rig.line = create_rig(run_px=[1024, 1024]).line
    rig.restart_line()
    rig.run_chain(10)
    assert is_stopped_for(rig, "reads as new")


def test_a_new_chain_s_baseline_needs_a_lap_of_that_chain():
    rig = create_learned_rig(0.05)
    rig.apply_work(NewChain(kind="new_chain"))
    rig.run_chain(2)
    with pytest.raises(ConflictError, match="whole measured lap"):
        rig.apply_work(Baseline(kind="baseline"))
    rig.run_chain(60)
    assert rig.apply_work(Baseline(kind="baseline")).startswith("baseline +")


def test_joints_that_open_and_close_from_lap_to_lap_are_slack():
    rig = create_rig(1.4)
    for _ in range(1000):
        behind = (int(rig.position) - 10) % 40
        if not rig.frame:
            rig.slack = (rig.spacings - PITCH) * rig.rng.random(40)
        rig.slack[behind] = (rig.spacings[behind] - PITCH) * rig.rng.random()
        rig.process_frame(0.5)
        if rig.list_active_alarms("slack_chain"):
            break
    assert len(rig.laps) <= 3
    assert is_stopped_for(rig, "open and close")


def test_inner_links_that_are_shorter_than_new_are_slack():
    rig = create_rig(2.0, clearance=0, eccentricity=0)
    rig.slack = rig.spacings - PITCH + 0.7 * (np.arange(40) % 2)
    rig.run_chain(40)
    assert is_stopped_for(rig, "pushed together")


@pytest.mark.parametrize(("hidden", "severity"), [(8, "warning"), (18, "fault")])
def test_links_that_go_unmeasured_lap_after_lap_are_reported(hidden, severity):
    rig = create_learned_rig()
    rig.hidden = set(range(10, 10 + hidden))
    rig.run_chain(40 * 16, 1.9)
    assert [(alarm.kind, alarm.severity) for alarm in rig.raised] == [("unmeasured", severity)]


def test_a_joint_of_two_pitches_that_closes_at_a_stop_is_no_inserted_link():
    assert set(run_plant_line(1474, laps=6)) <= COUNTS
