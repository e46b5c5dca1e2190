"""When alarms rise, latch and clear."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from service.alarms.lifecycle import AlarmManager, Condition
from service.maintenance.work import CameraChecked, Removed, Replaced
from service.rules.conditions import create_link_condition
from tests.support.rig import PITCH, Rig, create_worn_spacings

NOW = datetime(2030, 1, 1, tzinfo=UTC)
WORN = Condition(kind="chain_wear", severity="alarm", message="worn")
BLIND = Condition(kind="cannot_see", severity="fault", message="blind")


def create_spacings(wear=1.0, links=24, **options):
    return create_worn_spacings(links, wear, np.random.default_rng(1), **options)


def get_kinds(alarms):
    return {(alarm.kind, alarm.severity) for alarm in alarms}


def find_inner_link_ahead(rig):
    return (int(rig.position) + 8 | 1) % len(rig.spacings)


def test_wear_latches_until_acknowledged_and_gone():
    book = AlarmManager([], 1)
    book.update_alarms([WORN], set(), NOW)
    book.update_alarms([], set(), NOW)
    assert [alarm.state for alarm in book.current] == ["returned"]
    book.update_alarms([WORN], set(), NOW)
    book.acknowledge_alarm(book.current[0], "shift", "", NOW)
    assert [(alarm.id, alarm.state) for alarm in book.current] == [(1, "acknowledged")]
    book.update_alarms([], {"chain_wear"}, NOW)
    assert book.current[0].active
    book.update_alarms([], set(), NOW)
    assert not book.current


def test_a_fault_clears_by_itself_and_acknowledging_it_later_leaves_the_next_active():
    book = AlarmManager([], 1)
    book.update_alarms([BLIND], set(), NOW)
    (cleared,) = book.update_alarms([], set(), NOW)
    assert not book.current
    book.update_alarms([BLIND], set(), NOW)
    book.acknowledge_alarm(cleared.alarm, "shift", "", NOW)
    assert [alarm.id for alarm in book.current] == [2]


def test_shelving_ends_by_itself_and_never_drops_the_alarm():
    book = AlarmManager([], 1)
    book.update_alarms([WORN], set(), NOW)
    book.shelve_alarm(book.current[0], NOW + timedelta(hours=1), "shift", "")
    book.update_alarms([WORN], set(), NOW + timedelta(minutes=59))
    assert [alarm.state for alarm in book.current] == ["shelved"]
    book.update_alarms([WORN], set(), NOW + timedelta(minutes=60))
    assert [alarm.state for alarm in book.current] == ["unacknowledged"]


def test_a_clock_that_is_set_back_does_not_lengthen_a_shelving():
    book = AlarmManager([], 1)
    book.update_alarms([WORN], set(), NOW)
    book.shelve_alarm(book.current[0], NOW + timedelta(hours=1), "shift", "")
    book.update_alarms([WORN], set(), NOW - timedelta(days=365))
    assert [alarm.state for alarm in book.current] == ["unacknowledged"]


def test_a_latched_alarm_follows_its_link_to_a_new_number():
    rig = Rig(create_spacings(links=16))
    rig.run_chain(40)
    link_id = int(rig.tracker.chain_map.ids[7])
    latched = create_link_condition(("joint_wear", "alarm", link_id), 7, PITCH, 4.0)
    rig.alarms.update_alarms([latched], set(), NOW)
    rig.apply_work(Removed(kind="removed", first=0, links=4))
    rig.process_frame(0)
    assert [(a.active, a.link, a.distance_mm, a.message) for a in rig.alarms.current] == [
        (False, 3, 300, "the joint at link 3 is 4.0 % long")
    ]


def test_a_healthy_swaying_chain_raises_nothing():
    rig = Rig(create_spacings(links=16), sway=0.01, missed=0.02)
    rig.run_chain(16 * 30)
    assert rig.raised == []
    assert rig.ok
    assert rig.pipeline.wear.elongation_pct == pytest.approx(
        100 * (rig.spacings.mean() / PITCH - 1), abs=0.05
    )


@pytest.mark.parametrize(
    ("wear", "severities"), [(1.4, []), (1.7, ["warning"]), (2.3, ["warning", "alarm"])]
)
def test_wear_is_held_for_three_seconds_and_a_part_is_not_called_the_chain(wear, severities):
    rig = Rig(create_spacings(wear, unevenness=0), clearance=0, eccentricity=0)
    rig.run_chain(0.3 * 28)
    assert rig.raised == []
    rig.run_chain(0.3 * 5)
    assert [(a.kind, a.severity) for a in rig.raised] == [("section_wear", s) for s in severities]
    assert rig.ok == ("alarm" not in severities)
    rig.run_chain(18)
    assert [alarm.severity for alarm in rig.list_active_alarms("chain_wear")] == severities


def test_a_chain_that_reads_a_little_shorter_keeps_its_alarm():
    rig = Rig(create_spacings(2.1, unevenness=0))
    for wear, active in (2.1, 2), (1.96, 2), (1.85, 2):
        rig.spacings = create_spacings(wear, unevenness=0)
        rig.run_chain(30)
        assert len(rig.list_active_alarms("chain_wear")) == active


def test_a_moment_past_the_limit_raises_nothing_although_the_estimate_stays_in_the_deadband():
    rig = Rig(create_spacings(1.43, unevenness=0))
    rig.position, rig.spacings[1] = 0.5, 1.04 * PITCH
    rig.process_frame(0.3)
    assert rig.pipeline.wear.elongation_pct > 1.5
    rig.run_chain(60, speed=0.39)
    assert 1.4 < rig.pipeline.wear.elongation_pct < 1.5
    assert "chain_wear" not in [alarm.kind for alarm in rig.raised]


@pytest.mark.parametrize("kind", ["roller", "offset"])
@pytest.mark.parametrize("view", [2.1, 6])
def test_a_joint_that_opens_alarms_on_its_first_pass_and_stays_active_out_of_view(kind, view):
    rig = Rig(
        create_spacings(kind=kind),
        view=view,
        sway=0.01 * (view > 3 and kind == "roller"),
        kind=kind,
    )
    rig.run_chain(40)
    opened = find_inner_link_ahead(rig)
    rig.spacings[opened] += 0.05 * PITCH
    number = round(opened - rig.position + rig.tracker.position) % 24
    rig.run_chain(11)
    (alarm,) = rig.list_active_alarms("sudden_change")
    assert (alarm.link, alarm.distance_mm) == (number, number * PITCH)
    rig.run_chain(12)
    rig.restart_line()
    rig.run_chain(3)
    assert rig.list_active_alarms("sudden_change") == [alarm]
    assert not rig.ok


@pytest.mark.parametrize(
    "stated", [{}, {"links": None}, {"max_speed_mm_s": None}, {"max_speed_mm_s": 5000.0}]
)
def test_a_worn_joint_alarms_even_where_links_have_no_names(stated):
    rig = Rig(create_spacings(), eccentricity=0, **stated)
    rig.spacings[find_inner_link_ahead(rig)] = 1.075 * PITCH
    rig.run_chain(20)
    (alarm,) = rig.list_active_alarms("joint_wear")
    assert alarm.value_pct == pytest.approx(3.75, abs=0.25)
    assert alarm.link is not None or stated
    rig.run_chain(100)
    assert rig.list_active_alarms("joint_wear")


def test_a_bad_joint_on_a_line_that_cannot_count_is_one_alarm_and_takes_no_more_memory():
    rig = Rig([100, 108] * 6, max_speed_mm_s=5000.0)
    rig.dirt[:] = 0
    rig.run_chain(200)
    assert [alarm.kind for alarm in rig.raised].count("joint_wear") == 1
    assert rig.list_active_alarms("joint_wear")
    assert len(rig.pipeline._links.findings["joint_wear"]) <= 110


def test_a_cause_of_occlusion_that_flickers_is_one_fault():
    rig = Rig(create_spacings())
    for frame in range(200):
        rig.sag, rig.view = 1.5, 6 if frame % 2 else 0.5
        rig.process_frame(0)
    assert sorted(alarm.kind for alarm in rig.raised) == ["slack_chain"]


def test_a_replaced_joint_clears_its_alarm():
    rig = Rig(create_spacings())
    rig.spacings[bad := find_inner_link_ahead(rig)] = 1.075 * PITCH
    rig.run_chain(30)
    (alarm,) = rig.list_active_alarms("joint_wear")
    rig.spacings[bad] = PITCH
    rig.apply_work(Replaced(kind="replaced", first=alarm.link, links=1))
    rig.run_chain(60)
    assert rig.list_active_alarms() == []


def test_a_worn_section_alarms_although_the_chain_does_not():
    spacings = create_spacings(0.5, 100)
    spacings[41:53:2] = 1.048 * PITCH
    rig = Rig(spacings)
    rig.position = 0
    rig.run_chain(130)
    assert get_kinds(rig.list_active_alarms()) == {
        ("section_wear", "warning"),
        ("section_wear", "alarm"),
    }
    assert (
        40
        <= round(rig.position - rig.tracker.position + rig.list_active_alarms()[0].link) % 100
        <= 44
    )


def test_a_stretched_outer_link_and_a_missing_pin_are_named():
    rig = Rig(create_spacings())
    rig.position, rig.spacings[8], rig.hidden = 0, 1.03 * PITCH, set()
    rig.run_chain(24)
    rig.hidden = {15}
    rig.run_chain(23)
    shift = round(rig.tracker.position - rig.position)
    assert [(a.link - shift) % 24 for a in rig.list_active_alarms("outer_link")] == [8]
    assert [(a.link - shift) % 24 for a in rig.list_active_alarms("missing_pin")] == [15]


def assert_never_ok(rig, pitches):
    for _ in range(round(pitches / 0.3)):
        rig.process_frame(0.3)
        assert not rig.ok


@pytest.mark.parametrize(
    ("spacings", "pitch_mm"),
    [
        (create_spacings(0.8, kind="offset", unevenness=0.05), PITCH),
        (create_spacings(2.5, kind="offset", unevenness=0.05), PITCH),
        (create_spacings(), 101.6),
        (create_spacings(), 76.2),
        (create_spacings(), 200.0),
    ],
    ids=[
        "offset 0.8 % as roller",
        "offset 2.5 % as roller",
        "pitch 101.6",
        "pitch 76.2",
        "pitch 200",
    ],
)
def test_a_wrong_kind_or_pitch_ends_in_a_fault_and_is_never_ok(spacings, pitch_mm):
    rig = Rig(spacings, view=7, pitch_mm=pitch_mm, clearance=0, eccentricity=0)
    assert_never_ok(rig, 60)
    assert ("wrong_scale", "fault") in get_kinds(rig.list_active_alarms())


def test_a_pitch_that_could_be_clearance_is_never_ok_without_a_check():
    rig = Rig(create_spacings(2.2), view=7, pitch_mm=101.0)
    rig.run_chain(2)
    assert_never_ok(rig, 60)
    assert "compare chain.pitch_mm with a spare link" in rig.reason


def test_a_sagging_run_ends_in_a_fault_and_is_never_ok():
    rig = Rig(create_spacings())
    rig.sag = 1.5
    assert_never_ok(rig, 33)
    assert get_kinds(rig.list_active_alarms()) == {("slack_chain", "fault")}


def test_wear_that_falls_is_a_fault_and_leaves_the_wear_alarm_latched():
    rig = Rig(create_spacings(2.3, unevenness=0.05))
    rig.run_chain(60)
    rig.spacings[:] = PITCH
    assert_never_ok(rig, 120)
    assert ("slack_chain", "fault") in get_kinds(rig.list_active_alarms())
    assert ("chain_wear", "alarm") in get_kinds(rig.alarms.current)


def test_occlusion_is_a_fault_within_the_limit_and_keeps_wear_alarms():
    rig = Rig(create_spacings(2.3, unevenness=0))
    rig.run_chain(20)
    for _ in range(21):
        rig.process_frame(0, blind=True)
    assert {("cannot_see", "fault"), ("chain_wear", "alarm")} <= get_kinds(rig.list_active_alarms())
    rig.run_chain(1)
    assert ("cannot_see", "fault") not in get_kinds(rig.list_active_alarms())
    assert ("chain_wear", "alarm") in get_kinds(rig.list_active_alarms())


def test_a_moved_camera_is_a_fault_until_checked():
    rig = Rig(create_spacings())
    rig.run_chain(10)
    rig.across = 70
    rig.run_chain(12)
    assert get_kinds(rig.list_active_alarms()) == {("camera_moved", "fault")}
    rig.apply_work(CameraChecked(kind="camera_checked"))
    rig.run_chain(1)
    assert rig.ok


def test_frames_too_far_apart_to_count_are_a_fault():
    rig = Rig(create_spacings(unevenness=0), max_speed_mm_s=5000.0)
    rig.run_chain(20)
    assert get_kinds(rig.list_active_alarms()) == {("falling_behind", "fault")}


def test_a_mistyped_link_count_loses_no_link():
    rig = Rig(create_spacings())
    rig.run_chain(26)
    record, right = rig.state.chain_map, rig.line
    ids, lengths = record.ids.tolist(), record.get_latest_values()["mm"].tolist()
    for links in 42, 26:
        rig.line = Rig(create_spacings(), links=links).line
        rig.restart_line()
        rig.run_chain(10)
        assert set(ids).isdisjoint(rig.state.chain_map.ids.tolist())
    rig.line = right
    rig.restart_line()
    record = rig.state.chain_map
    assert (record.ids.tolist(), record.get_latest_values()["mm"].tolist()) == (ids, lengths)
    assert record.next_id >= 24 + 42 + 26
    rig.run_chain(20)
    assert rig.tracker.is_certain
