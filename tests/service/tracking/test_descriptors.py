"""Counting and identifying links by their descriptors, with no length or top speed configured."""

from collections import Counter
from copy import deepcopy
from functools import cache

import numpy as np
import pytest

from service.maintenance.work import Removed, Replaced
from service.tracking.chain_map import Splice
from tests.support.rig import FPS, PITCH, Rig, create_worn_spacings
from tests.support.runs import IDEAL_CHAIN, simulate_unconfigured_run


def create_rig(link_count=40, wear_pct=0.1, **options):
    defaults = {"links": None, "max_speed_mm_s": None, "marks": 1, "view": 7}
    return Rig(
        create_worn_spacings(link_count, wear_pct, np.random.default_rng(1)), **defaults | options
    )


@cache
def run_once(pitches, speed, **options):
    """Returns a shared rig that has run for `pitches`. Tests change only a deep copy of it."""
    rig = create_rig(**options)
    rig.run_chain(pitches, speed)
    return rig


def create_configured_rig(marks):
    """Returns a worn chain with a configured length and top speed, after two laps."""
    return deepcopy(run_once(90, 0.3, wear_pct=1.4, marks=marks, links=40, max_speed_mm_s=400.0))


def create_mapped_rig(link_count=40, wear_pct=0.1):
    rig = deepcopy(run_once(2.6 * link_count, 0.9, link_count=link_count, wear_pct=wear_pct))
    assert rig.tracker.is_certain and rig.tracker.chain_map.is_length_confirmed
    return rig


def get_ids_by_true_link(rig):
    ids = rig.tracker.chain_map.ids.tolist()
    return {
        int(rig.serials[rig.get_true_link(number)]): link_id for number, link_id in enumerate(ids)
    }


def test_irregular_runs_need_no_configuration():
    totals = sum((simulate_unconfigured_run(seed, laps=4) for seed in range(10)), Counter())
    assert set(totals) == {"runs", "frames", "certain", "worn joints"}
    assert totals["certain"] / totals["frames"] > 0.97


@pytest.mark.parametrize("seed", [354, 744, 843, 904])
def test_a_cranked_link_or_missed_pins_cause_no_wrong_length_or_alarm(seed):
    assert set(+simulate_unconfigured_run(seed)) - {"worn joints"} == {"runs", "frames", "certain"}


def test_indistinct_links_hide_no_worn_joint():
    totals = sum((simulate_unconfigured_run(seed, marks=0, laps=3) for seed in range(6)), Counter())
    assert set(totals) - {"certain"} == {"runs", "frames", "worn joints"}


@pytest.mark.parametrize("top_speed", [None, 300.0])
@pytest.mark.parametrize("speed", [0.3, 0.8, -1.7, 2.0, 2.2, 3.9])
def test_any_move_that_leaves_three_pins_in_common_is_counted(speed, top_speed):
    rig = create_rig(max_speed_mm_s=top_speed)
    rig.spacings[worn_link := 13] = 1.1 * PITCH
    rig.run_chain(np.sign(speed) * 90, abs(speed))
    assert rig.get_signals().speed_mm_s == pytest.approx(abs(speed) * PITCH * FPS, rel=0.03)
    assert (len(rig.tracker.chain_map), rig.count_misfiled()) == (40, 0)
    assert [(alarm.kind, rig.get_true_link(alarm.link)) for alarm in rig.list_active_alarms()] == [
        ("joint_wear", worn_link)
    ]
    assert len(rig.raised) == 1


@pytest.mark.parametrize("speed", [0.8, 1.7, 2.0, 2.2])
def test_a_worn_joint_raises_an_alarm_despite_a_wrong_count(speed):
    rig = create_rig(marks=0, links=40, max_speed_mm_s=400.0)
    rig.position = 0.2
    rig.spacings[13] = 1.1 * PITCH
    rig.run_chain(25, speed)
    assert rig.list_active_alarms("joint_wear") and not rig.ok


def test_moves_larger_than_the_view_are_resolved_by_the_chain_map():
    rig = create_mapped_rig()
    lap_count = len(rig.laps)
    certain_count = 0
    for _ in range(30):
        rig.process_frame(rig.rng.uniform(8, 10))
        certain_count += rig.tracker.is_certain
    assert certain_count >= 27 and rig.count_misfiled() == 0 and len(rig.laps) >= lap_count + 5


def test_the_length_is_found_on_the_first_lap_and_confirmed_on_the_next():
    rig = create_rig(60)
    rig.run_chain(50, 1.3)
    assert "come round" in rig.tracker.uncertainty_reason
    rig.restart_line()
    rig.run_chain(25, 1.3)
    chain_map = rig.tracker.chain_map
    assert (len(chain_map), chain_map.is_length_confirmed, rig.tracker.is_certain) == (
        60,
        False,
        True,
    )
    rig.run_chain(65, 1.3)
    assert chain_map.is_length_confirmed


def test_periodic_attachments_do_not_close_the_loop():
    rig = create_rig(48, marks=1, **IDEAL_CHAIN)
    rig.descriptors[:48] *= 0
    rig.descriptors[:48:4] = 2 * rig.create_descriptors(1)
    rig.line = create_rig(48, max_speed_mm_s=400.0).line
    rig.restart_line()
    rig.run_chain(100)
    assert len(rig.tracker.chain_map) == 0


@pytest.mark.parametrize("configured_links", [20, 36, 44, 80])
def test_a_wrong_configured_length_is_reported(configured_links):
    rig = create_rig(links=configured_links)
    rig.run_chain(70, 0.9)
    assert f"has 40 links, not {configured_links}" in rig.tracker.uncertainty_reason


def test_a_configured_length_does_not_override_a_confirmed_one():
    rig = create_mapped_rig()
    before = get_ids_by_true_link(rig)
    rig.line = create_rig(links=42).line
    rig.restart_line()
    rig.run_chain(3)
    assert get_ids_by_true_link(rig) == before


@pytest.mark.parametrize("links", [40, 20_000])
def test_identity_returns_with_the_first_frames_after_a_restart(links):
    rig = create_rig(links)
    rig.fill_chain_map()
    rig.position += 0.37 * links
    rig.run_chain(0.6)
    assert rig.tracker.position == pytest.approx(rig.position % links, abs=0.1)


def test_stored_descriptors_follow_gradual_change():
    rig = create_mapped_rig()
    before = get_ids_by_true_link(rig)
    initial_descriptors = rig.descriptors.copy()
    for _ in range(12):
        rig.descriptors = 0.9 * rig.descriptors + 0.436 * rig.create_descriptors(
            len(rig.descriptors)
        )
        rig.run_chain(40, 1.9)
    assert (initial_descriptors * rig.descriptors).sum(1).mean() < 0.35
    rig.restart_line()
    rig.position += 11
    rig.run_chain(1)
    assert get_ids_by_true_link(rig) == before


@pytest.mark.parametrize("restart", [False, True])
def test_a_chain_that_is_cleaned_keeps_its_histories(restart):
    rig = create_mapped_rig(wear_pct=1.2)
    before = get_ids_by_true_link(rig)
    rig.descriptors = rig.create_descriptors(len(rig.descriptors))
    if restart:
        rig.restart_line()
    rig.run_chain(120, 0.35)
    assert (get_ids_by_true_link(rig), rig.count_misfiled()) == (before, 0)


@pytest.mark.parametrize(("removed", "added"), [(2, 0), (0, 2), (4, 2), (2, 2), (6, 6), (14, 10)])
def test_an_unrecorded_splice_is_proposed_and_other_links_keep_their_ids(removed, added):
    rig = create_mapped_rig(60, wear_pct=1.2)
    before = get_ids_by_true_link(rig)
    first = (int(rig.position) + 12) % 40 // 2 * 2
    number = rig.get_link_number(first)
    rig.replace_links(first, removed, added)
    rig.run_chain(150, 0.7)
    assert rig.pipeline.get_status().splices == [Splice(number, removed, added)]
    assert rig.raised == [] and (rig.count_misfiled() == 0 or removed == added)
    if added:
        rig.apply_work(Replaced(kind="replaced", first=number, links=removed, new_links=added))
    else:
        rig.apply_work(Removed(kind="removed", first=number, links=removed))
    rig.run_chain(70, 0.7)
    after = get_ids_by_true_link(rig)
    assert len(after.items() & before.items()) == 60 - removed
    assert (len(after), rig.pipeline.get_status().splices) == (60 - removed + added, [])


@pytest.mark.parametrize("marks", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_new_links_in_a_worn_chain_are_not_taken_for_cracked_plates(seed, marks):
    rig = create_rig(wear_pct=1.2, seed=seed, marks=marks, links=40, max_speed_mm_s=400.0)
    rig.spacings[10:16] = PITCH
    rig.run_chain(85, 0.35)
    assert rig.raised == []


def test_a_cracked_outer_plate_on_a_new_chain_is_detected():
    rig = create_rig(wear_pct=0, links=40)
    rig.spacings[12] = 1.025 * PITCH
    rig.run_chain(50)
    assert [rig.get_true_link(alarm.link) for alarm in rig.list_active_alarms("outer_link")] == [12]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("direction", [1, -1])
def test_links_are_numbered_in_the_order_in_which_they_pass(direction, is_reversed):
    rig = create_rig()
    rig.is_reversed = is_reversed
    rig.run_chain(direction * 60, 0.9)
    assert (rig.get_true_link(1) - rig.get_true_link(0)) % 40 == direction % 40


@pytest.mark.parametrize(("marks", "pitches"), [(1, 0.6), (0, 40)])
def test_a_reversed_calibration_changes_no_link_number(marks, pitches):
    rig = create_configured_rig(marks)
    true_links = [rig.get_true_link(n) for n in range(40)]
    ids = rig.tracker.chain_map.ids.tolist()
    rig.replace_calibration(turned=True)
    rig.run_chain(pitches)
    assert [rig.get_true_link(n) for n in range(40)] == true_links
    rig.run_chain(50)
    assert (rig.tracker.chain_map.ids.tolist(), rig.count_misfiled()) == (ids, 0)


@pytest.mark.parametrize("reference", ["paint", "pulse", "paint after a repair"])
def test_a_new_link_0_loses_no_history_although_identity_is_uncertain(reference):
    rig = create_configured_rig(marks=0)
    before = get_ids_by_true_link(rig)
    if "repair" in reference:
        rig.apply_work(Replaced(kind="replaced", first=0, links=2))
    rig.restart_line()
    rig.run_chain(0.6)
    assert not rig.tracker.is_certain
    painted_link = rig.true_links[2]
    assert not (
        rig.tracker.handle_index_pulse(0)
        if reference == "pulse"
        else rig.tracker.set_reference_link(2)
    )
    rig.run_chain(60)
    assert len(get_ids_by_true_link(rig).items() & before.items()) == 40 - 2 * (
        "repair" in reference
    )
    assert reference == "pulse" or (rig.get_true_link(0), rig.tracker.chain_map.origin) == (
        painted_link,
        "mark",
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_link_0_can_be_set_before_the_loop_closes(direction):
    rig = create_rig()
    for _ in range(10):
        rig.process_frame(0)
    painted_link = rig.true_links[2]
    rig.tracker.set_reference_link(2)
    rig.run_chain(direction * 60)
    assert (rig.get_true_link(0), rig.tracker.chain_map.origin) == (painted_link, "mark")
