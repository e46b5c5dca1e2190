"""Planning and checking repairs, twin strands, and the forecast by use."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.alarms.lifecycle import Alarm
from service.config.chain import Chain
from service.maintenance.forecast import forecast_limit_date, rescale_to_recent_duty
from service.maintenance.repairs import Cut, plan_cuts
from service.maintenance.replacements import list_replacements
from service.maintenance.work import Replaced
from service.rules.motion import Motion
from service.rules.twins import Strand, compare_strands
from service.tracking.survey import compute_joint_wear
from tests.support.rig import FPS, Rig

ROLLER, DAY = Chain("roller", 100.0), 86_400.0
WORN = np.array([100.0, 102] * 50)


@given(st.sets(st.integers(0, 99), max_size=6))
def test_pieces_hold_every_bad_link_end_in_outer_links_and_lie_well_apart(bad):
    cuts = plan_cuts(bad, (), WORN, ROLLER)
    out = [number for cut in cuts for number in cut.list_links(100)]
    assert bad <= set(out)
    assert len(out) == len(set(out))
    for cut, following in zip(cuts, cuts[1:] + cuts[:1], strict=True):
        assert (cut.first % 2, cut.links % 2) == (0, 1)
        assert (following.first - cut.first - cut.links) % 100 > 6


def test_pieces_merge_across_link_0_and_too_many_ask_for_a_new_chain():
    assert plan_cuts([97, 3, 51], (), WORN, ROLLER) == [Cut(50, 3), Cut(96, 9)]
    assert plan_cuts([51], (), WORN, Chain("offset", 100.0)) == [Cut(51, 1)]
    assert plan_cuts([50], [50], np.full(100, 100.0), ROLLER) == [Cut(50, 1)]
    assert plan_cuts(range(1, 60, 6), (), WORN, ROLLER) is None
    assert plan_cuts([], (), WORN[:0], ROLLER) == plan_cuts([], (), WORN[:4], ROLLER) == []


def test_a_worn_section_lists_its_worn_links_and_not_a_new_one_at_its_start():
    mm = np.array([100.0, 101] * 5 + [100, 100] + [100, 105.5] * 4 + [100, 101] * 5)
    alarm = Alarm(
        kind="section_wear",
        severity="alarm",
        message="",
        link=10,
        id=1,
        raised_at=datetime.now(UTC),
    )
    listed = list_replacements(
        Rig([100, 102] * 4).line, mm, compute_joint_wear(mm - 100, 0 * mm, True)[0], (alarm,)
    )
    assert [(item.link, item.when) for item in listed] == [(n, "now") for n in (13, 15, 17, 19)]


@pytest.mark.parametrize(
    ("mended", "outcome"), [(True, "repair_confirmed"), (False, "repair_doubted")]
)
def test_a_repair_is_checked_when_its_links_pass(mended, outcome):
    rig = Rig([100, 102] * 20, marks=1)
    rig.run_chain(100)
    first = min(rig.get_link_number(10), rig.get_link_number(12))
    rig.apply_work(Replaced(kind="replaced", first=first, links=3))
    if mended:
        rig.replace_links(10, 3, 3)
    assert rig.pipeline.work.check_repairs() == []
    rig.run_chain(50)
    assert [result.action for result in rig.pipeline.work.check_repairs()] == [outcome]


def test_use_counts_only_while_the_chain_moves():
    rig = Rig([100, 102] * 20, marks=1)
    rig.run_chain(60)
    running_s = rig.now_s
    for _ in range(200):
        rig.process_frame(0)
    status = rig.pipeline.get_status()
    assert status.distance_mm == pytest.approx(6060, rel=0.03)
    assert status.run_s == pytest.approx(running_s, rel=0.1)


@given(st.integers(0, 39), st.sampled_from([1, -1]), st.sampled_from([1, -1]))
def test_twin_strands_are_aligned_however_each_is_numbered(shift, way, twin_way):
    def strand(pct, first, way):
        """Link `first` of the conveyor, which is in view, has this strand's number 0."""
        return Strand(pct[(first + way * np.arange(40)) % 40], Motion(0.0, 0, way, 0.5, 40), 100.0)

    both = np.random.default_rng(0).uniform(0, 3, 40)
    own, twin = strand(both + (np.arange(40) // 10 == 1), 0, way), strand(both, 0, twin_way)
    twin = Strand(np.roll(twin.pct, shift), replace(twin.motion, position=shift + 0.5), 100.0)
    found = compare_strands(own, twin, 10)
    assert found.worst == (10 if way > 0 else 21, pytest.approx(1))
    assert found.chain_pct == pytest.approx(0.25)


@pytest.mark.parametrize("kept_from", [0, 60, 999])
def test_a_shutdown_does_not_look_like_slow_wear(kept_from):
    days = np.arange(100.0)
    wear = 0.3 + 0.006 * days + np.random.default_rng(0).normal(0, 0.004, 100)
    times = DAY * (days + 90 * (days > 80))
    metres = np.where(days >= kept_from, 5000 * (days - kept_from), np.nan)
    even, duty = rescale_to_recent_duty(times, metres)
    assert duty == (pytest.approx(5000 / DAY) if kept_from < 100 else None)
    left_s = forecast_limit_date(even, wear, 2.0).expected_s - times[-1]
    assert left_s == pytest.approx(
        forecast_limit_date(DAY * days, wear, 2.0).expected_s - 99 * DAY, rel=0.01
    )


def test_double_the_duty_halves_the_time_left():
    metres = np.cumsum(np.where(np.arange(100) > 60, 10_000.0, 5000))
    wear = 0.3 + 1e-6 * metres + np.random.default_rng(0).normal(0, 0.004, 100)
    left_s = []
    for times in DAY * np.arange(100), DAY * metres / 5000:
        left_s.append(
            forecast_limit_date(rescale_to_recent_duty(times, metres)[0], wear, 2.0).expected_s
            - times[-1]
        )
    assert left_s[0] == pytest.approx(left_s[1] / 2, rel=0.1)


@pytest.mark.parametrize("pitches_per_s", [0.01, 0.04, 0.1])
def test_a_creeping_chain_gains_distance_and_run_time(pitches_per_s):
    rig = Rig([100, 102] * 20, marks=1)
    for _ in range(100 * FPS):
        rig.process_frame(pitches_per_s / FPS)
    status = rig.pipeline.get_status()
    assert status.motion.is_moving
    assert status.distance_mm == pytest.approx(100 * pitches_per_s * 101, rel=0.1)
    assert status.run_s == pytest.approx(100, rel=0.1)


def test_a_vibrating_chain_is_stationary():
    rig = Rig([100, 102] * 20, marks=1)
    for frame in range(20 * FPS):
        rig.process_frame(0.05 * (-1) ** frame)
    status = rig.pipeline.get_status()
    assert (status.motion.is_stationary, status.run_s, status.distance_mm) == (True, 0, 0)
