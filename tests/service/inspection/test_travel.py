"""Chains that creep or shuttle, and a PLC whose `running` input is wrong."""

from dataclasses import replace

import numpy as np
import pytest

from service.geometry.problems import ProblemKind
from service.rules.conditions import create_fault
from service.rules.debounce import Debounce
from service.rules.motion import Motion, MotionDetector
from service.runtime.evidence import compute_frame_interval_s
from service.runtime.signals import ALARM_BITS, UNKNOWN
from tests.service.inspection.test_unhealthy import create_learned_rig, create_rig, is_stopped_for
from tests.support.rig import FPS, PITCH

FALSE_IDLE_BIT = 1 << ALARM_BITS.index("false_idle") - 16


def run_slowly(rig, seconds, pitches_per_s):
    """Runs at one frame a second, and returns the values that `permit` had."""
    permits = set()
    for _ in range(seconds):
        rig.now_s += 1 - 1 / FPS
        rig.process_frame(pitches_per_s)
        permits.add(rig.get_signals().permit)
    return permits


def run_shuttle(rig, round_trips, stroke_pitches=12):
    for _ in range(round_trips):
        rig.run_chain(stroke_pitches, 0.4)
        rig.run_chain(-stroke_pitches, 0.4)


def declare_shuttle(rig):
    chain = rig.line.file.chain.model_copy(update={"travel": "shuttle"})
    rig.line = replace(rig.line, file=rig.line.file.model_copy(update={"chain": chain}))
    rig.restart_line()


@pytest.mark.parametrize("fps", [1, 10])
@pytest.mark.parametrize("pitches_per_s", [0.02, 0.3, 2])
@pytest.mark.parametrize("visible_share", [1, 0.5])
def test_distance_and_run_time_count_at_any_speed(pitches_per_s, fps, visible_share):
    """With a `visible_share` of 0.5, no run is seen for half of each pitch."""
    detector = MotionDetector()
    times_s = np.arange(0, 600, 1 / fps)
    positions = pitches_per_s * times_s
    is_seen = positions % 1 < visible_share
    moves = np.diff(positions[is_seen], prepend=0)
    run_s, pitches = np.sum(list(map(detector.add_displacement, moves, times_s[is_seen])), 0)
    assert run_s == pytest.approx(times_s[is_seen][-1], rel=0.02)
    assert pitches == pytest.approx(positions[is_seen][-1], rel=0.01)


def test_an_indexing_chain_gains_its_whole_distance_but_no_run_time_at_rest():
    detector = MotionDetector()
    moves = ([0.5, 0.5] + [0.0] * 58) * 10
    run_s, pitches = np.sum(list(map(detector.add_displacement, moves, range(600))), 0)
    assert pitches == 10 and 10 <= run_s <= 30


def test_motion_is_unknown_during_a_gap_in_the_frames_and_never_stationary():
    rig = create_rig()
    states = []
    for is_blind in [False] * 10 + [True] * 30 + [False] * 10:
        rig.process_frame(0.3, blind=is_blind)
        states.append(rig.pipeline.get_status().motion.state)
    assert (states[9], states[39], states[-1]) == ("running", "unknown", "running")
    assert "stopped" not in states


@pytest.mark.parametrize("pitches_per_s", [0.02, 0.1, 0.5, 3])
def test_the_recorder_buffers_frames_by_travel(pitches_per_s):
    motion = Motion(speed_mm_s=pitches_per_s * PITCH, state="running")
    assert 0.24 < compute_frame_interval_s(motion, PITCH) * pitches_per_s < 0.71
    motion = replace(motion, is_short_view=True)
    assert compute_frame_interval_s(motion, PITCH) * pitches_per_s == pytest.approx(0.25)


def test_a_creeping_chain_may_be_covered_for_four_pitches_even_after_a_restart():
    rig = create_rig()
    run_slowly(rig, 110, 0.02)
    rig.restart_line()
    run_slowly(rig, 2, 0.02)
    rig.covered = ProblemKind.NO_CHAIN
    assert run_slowly(rig, 180, 0.02) == {1}
    run_slowly(rig, 30, 0.02)
    assert is_stopped_for(rig, "no chain in view")


@pytest.mark.parametrize("is_stated", [False, True])
def test_a_creeping_chain_that_can_run_fast_is_covered_only_for_blind_s(is_stated):
    rig = create_rig(max_speed_mm_s=300.0 if is_stated else None)
    rig.run_chain(0 if is_stated else 5)
    run_slowly(rig, 70, 0.02)
    rig.covered = ProblemKind.NO_CHAIN
    run_slowly(rig, 11, 0.02)
    assert is_stopped_for(rig, "no chain in view")


@pytest.mark.parametrize(("moving_s", "expected_s"), [(0, 3), (8, 10), (30, 20)])
def test_a_condition_on_a_creeping_chain_must_hold_for_a_pitch_or_until_it_stops(
    moving_s, expected_s
):
    rig = create_rig(max_speed_mm_s=10.0)
    debounce = Debounce(3.0, rig.tracker, [])
    for _ in range(8):
        run_slowly(rig, 1, 0.05)
        debounce.confirm_conditions([], rig.now_s)
    held_s = 0
    while not debounce.confirm_conditions([create_fault("slack_chain", "")], rig.now_s):
        run_slowly(rig, 1, 0.05 * (held_s < moving_s))
        held_s += 1
    assert held_s == pytest.approx(expected_s, abs=1)


@pytest.mark.parametrize("is_checkpoint_stale", [False, True])
def test_a_restart_keeps_cannot_see_although_the_plc_reports_a_stop(is_checkpoint_stale):
    rig = create_learned_rig(laps=0.3)
    rig.covered = ProblemKind.DARK
    rig.run_chain(33)
    rig.running = False
    if is_checkpoint_stale:
        rig.state.watchdog.occluded_s = 0.0
    rig.restart_line()
    assert run_slowly(rig, 30, 0) == {0} and is_stopped_for(rig, "dark")
    rig.covered = None
    rig.run_chain(1)
    assert rig.get_signals().permit


def test_a_restart_that_brings_back_the_camera_of_a_stopped_dark_line_clears_cannot_see():
    rig = create_learned_rig(laps=2)
    rig.running, rig.covered = False, ProblemKind.DARK
    for _ in range(30):
        rig.process_frame(0, blind=True)
    assert is_stopped_for(rig, "no frames")
    rig.restart_line()
    assert run_slowly(rig, 15, 0) == {1}


def test_a_plc_that_reports_a_moving_chain_as_stopped_is_warned_of_and_ignored_after_a_restart():
    rig = create_learned_rig(laps=1.3)
    rig.running = False
    rig.run_chain(33)
    signals = rig.get_signals()
    assert (signals.warning, signals.idle, signals.permit) == (1, 0, 1)
    assert signals.more_alarm_bits == FALSE_IDLE_BIT
    rig.restart_line()
    rig.covered = ProblemKind.DARK
    rig.run_chain(33)
    assert is_stopped_for(rig, "dark")
    rig.running, rig.covered = True, None
    rig.run_chain(3)
    rig.running = False
    rig.process_frame(0)
    assert rig.get_signals().idle and not rig.list_active_alarms()


def test_a_slow_chain_may_settle_by_half_a_pitch_after_its_drive_stops():
    rig = create_rig()
    run_slowly(rig, 10, 0.02)
    rig.running = False
    run_slowly(rig, 25, 0.02)
    assert rig.get_signals().idle and rig.raised == []


def test_a_shuttle_has_laps_and_is_not_healthy_until_it_is_declared():
    rig = create_rig(length=60, links=60, view=4.3)
    rig.spacings[31:47:2] = 1.064 * PITCH
    run_shuttle(rig, 3)
    rig.restart_line()
    run_shuttle(rig, 2)
    assert is_stopped_for(rig, "of 60 links") and len(rig.laps) == 1
    assert rig.get_signals().coverage_bp == pytest.approx(2600, abs=250)
    declare_shuttle(rig)
    run_shuttle(rig, 8)
    assert rig.ok and [alarm.kind for alarm in rig.raised] == ["unmeasured"]
    assert rig.get_signals().section_bp == pytest.approx(100, abs=rig.get_signals().u_bp)
    assert len(rig.laps) >= 3 and rig.count_misfiled() == 0
    assert all(14 <= np.count_nonzero(lap.values["samples"]) <= 17 for lap in rig.laps)


def test_a_whole_lap_ends_a_shuttle_s_fault_until_the_other_links_are_overdue():
    rig = create_rig(length=24, links=24, view=4.3, max_speed_mm_s=400.0)
    run_shuttle(rig, 6, 4.8)
    assert is_stopped_for(rig, "of 24 links")
    rig.run_chain(30, 0.4)
    run_shuttle(rig, 7, 4.8)
    assert rig.ok and rig.get_signals().coverage_bp == 10_000
    run_shuttle(rig, 12, 4.8)
    assert is_stopped_for(rig, "of 24 links") and rig.get_signals().coverage_bp < 5000


def test_a_shuttle_that_is_covered_at_one_end_of_its_stroke_does_not_seem_to_advance():
    rig = create_rig(length=60, links=60, max_speed_mm_s=400.0)
    for _ in range(5):
        rig.run_chain(12, 0.4)
        rig.covered = ProblemKind.NO_CHAIN
        rig.run_chain(-4, 0.4)
        rig.covered = None
        rig.run_chain(-8, 0.4)
    assert is_stopped_for(rig, "of 60 links")
    assert rig.pipeline.get_status().distance_mm == pytest.approx(5 * 24 * PITCH, rel=0.05)


def test_a_shuttle_of_unknown_length_is_not_healthy():
    rig = create_rig(length=60, view=4.3, max_speed_mm_s=400.0)
    run_shuttle(rig, 9)
    assert is_stopped_for(rig, "unknown length") and len(rig.laps) == 1
    assert rig.get_signals().coverage_bp == -1


def test_a_first_lap_with_reversals_keeps_permit_while_coverage_rises():
    rig = create_rig(length=40, links=40)
    coverages_bp = []
    for pitches in 6, -6, 6, -6, 22, -22, 22, *(3, -2) * 14:
        rig.run_chain(pitches, 0.5)
        coverages_bp.append(rig.get_signals().coverage_bp)
    assert rig.raised == [] and rig.ok
    assert coverages_bp == sorted(coverages_bp)
    assert coverages_bp[0] < 3500 and coverages_bp[-1] == 10_000


@pytest.mark.parametrize("links", [40, None])
def test_the_worst_section_is_a_signal_below_its_limit_too(links):
    rig = create_rig(0.5, links=links, eccentricity=0, outer_link_mm=99.6)
    rig.spacings[11:21:2] = 1.024 * PITCH
    rig.run_chain(1)
    assert rig.get_signals().section_bp == UNKNOWN
    for _ in range(2):
        rig.run_chain(30, 0.5)
        assert rig.get_signals().section_bp == pytest.approx(120, abs=8)
