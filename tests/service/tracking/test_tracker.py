"""Counting and identifying links that have no distinct descriptors, and the wear forecast."""

from copy import deepcopy

import numpy as np
import pytest

from service.maintenance.forecast import forecast_limit_date
from service.maintenance.work import NewChain, Removed, Replaced
from tests.support.rig import FPS, PITCH, Rig, create_worn_spacings
from tests.support.runs import IDEAL_CHAIN, is_forecast_correct, simulate_configured_run


def create_spacings(link_count=24, wear_pct=1.0, **options):
    return create_worn_spacings(link_count, wear_pct, np.random.default_rng(1), **options)


@pytest.fixture(scope="module")
def shared_rig():
    rig = Rig(create_spacings(40), **IDEAL_CHAIN)
    rig.run_chain(50)
    return rig


@pytest.fixture
def rig(shared_rig):
    """A chain of 40 links after its first lap."""
    return deepcopy(shared_rig)


def assert_lengths_stored(rig, tolerance_mm=0.3):
    """Asserts that the chain map has the true lengths, at some rotation. The chain must be ideal."""
    stored_mm = rig.tracker.chain_map.get_latest_values()["mm"]
    rotations = (np.roll(rig.spacings, shift) for shift in range(len(stored_mm)))
    assert min(np.abs(true_mm - stored_mm).max() for true_mm in rotations) < tolerance_mm


def test_no_reading_is_stored_under_another_link_on_irregular_runs():
    misfiled, certain, frames = np.sum([simulate_configured_run(seed) for seed in range(12)], 0)
    assert misfiled == 0
    assert certain / frames >= 0.95


@pytest.mark.parametrize("view", [2.05, 6])
def test_links_are_counted_through_stops_and_reversals(view):
    rig = Rig(create_spacings(), view=view, **IDEAL_CHAIN)
    rig.run_chain(10, 0.39)
    for _ in range(20):
        rig.process_frame(0)
    assert rig.tracker.speed_mm_s == pytest.approx(0, abs=2)
    rig.run_chain(-7, 0.2)
    assert rig.tracker.speed_mm_s == pytest.approx(0.2 * PITCH * FPS, rel=0.05)
    rig.run_chain(50)
    assert rig.tracker.is_certain
    assert (len(rig.laps), rig.count_misfiled()) == (2, 0)
    assert_lengths_stored(rig, 0.4)


def test_an_ambiguous_move_is_not_counted():
    rig = Rig(create_spacings(wear_pct=0), **IDEAL_CHAIN)
    rig.run_chain(30)
    for _ in range(3):
        rig.process_frame(0.25, blind=True)
    rig.process_frame(0.25)
    assert not rig.tracker.is_certain
    assert "interrupted" in rig.tracker.uncertainty_reason


def test_identical_links_are_reported_as_uncountable():
    rig = Rig(create_spacings(wear_pct=0.2, unevenness=0), max_speed_mm_s=None, **IDEAL_CHAIN)
    rig.run_chain(60)
    assert "max_speed_mm_s" in rig.tracker.uncertainty_reason
    assert (rig.get_signals().identified, rig.count_misfiled()) == (0, 0)
    assert rig.pipeline.wear.elongation_pct == pytest.approx(0.2, abs=0.07)


def test_indistinct_links_are_counted_by_their_lengths():
    rig = Rig(create_spacings(40, wear_pct=1.4), view=7, max_speed_mm_s=None)
    rig.run_chain(150, 1.8)
    assert abs(rig.tracker.speed_mm_s) == pytest.approx(1.8 * PITCH * FPS, rel=0.03)
    assert rig.count_misfiled() == 0


def test_a_painted_link_restores_identity_on_an_unworn_chain():
    rig = Rig(create_spacings(wear_pct=0), **IDEAL_CHAIN)
    rig.run_chain(5)
    painted_link = rig.true_links[2]
    rig.tones[painted_link] = 0.6
    rig.tracker.set_reference_link(2)
    rig.run_chain(60)
    ids = rig.tracker.chain_map.ids.tolist()
    rig.restart_line()
    rig.position += 7.4
    rig.run_chain(3)
    assert not rig.tracker.is_certain
    rig.run_chain(34)
    assert (painted_link + rig.tracker.position) % 24 == pytest.approx(rig.position % 24, abs=0.6)
    assert rig.tracker.chain_map.ids.tolist() == ids


def test_an_index_pulse_restores_identity_on_an_unworn_chain():
    rig = Rig(create_spacings(wear_pct=0), **IDEAL_CHAIN)
    rig.run_chain(5)
    assert rig.tracker.handle_index_pulse(0)
    sensor = rig.position
    position = rig.tracker.position
    assert 0 <= position < 1
    rig.run_chain(30)
    rig.restart_line()
    rig.position = sensor + 48 - 3
    rig.run_chain(3)
    assert not rig.tracker.is_certain
    assert rig.tracker.handle_index_pulse(0)
    rig.process_frame(0)
    assert rig.tracker.position == pytest.approx(position, abs=0.05)


def test_a_wrong_link_count_is_reported():
    rig = Rig(create_spacings(40), links=36)
    rig.run_chain(160)
    assert "chain.links" in rig.tracker.uncertainty_reason
    assert not any(lap.values["samples"].any() for lap in rig.laps[1:])


def test_another_chain_is_not_identified_as_the_stored_one(rig):
    rig.spacings = create_worn_spacings(40, 1.0, np.random.default_rng(2))
    rig.restart_line()
    rig.run_chain(80)
    assert not rig.tracker.is_certain


def test_remaining_links_keep_their_ids_after_a_removal(rig):
    first = next(
        n for n in range(10, 30) if rig.get_true_link(n) % 2 == 0 and rig.get_true_link(n) < 38
    )
    true_first = rig.get_true_link(first)
    ids = rig.tracker.chain_map.ids.tolist()
    rig.spacings = np.delete(rig.spacings, [true_first, true_first + 1])
    rig.dirt = np.delete(rig.dirt, [true_first, true_first + 1])
    rig.apply_work(Removed(kind="removed", first=first, links=2))
    rig.run_chain(90)
    assert rig.tracker.is_certain
    assert rig.tracker.chain_map.ids.tolist() == ids[:first] + ids[first + 2 :]
    assert_lengths_stored(rig)


def test_replaced_links_and_a_new_chain_start_new_histories(rig):
    ids = rig.tracker.chain_map.ids.tolist()
    rig.spacings[[rig.get_true_link(n) for n in range(5, 11)]] = PITCH
    rig.apply_work(Replaced(kind="replaced", first=5, links=6))
    rig.run_chain(90)
    new_ids = rig.tracker.chain_map.ids.tolist()
    assert [n for n in range(40) if new_ids[n] != ids[n]] == [5, 6, 7, 8, 9, 10]
    assert_lengths_stored(rig)
    rig.spacings[:] = PITCH
    rig.apply_work(NewChain(kind="new_chain"))
    rig.run_chain(50)
    assert not set(rig.tracker.chain_map.ids.tolist()) & set(new_ids)
    assert rig.ok


def test_the_forecast_interval_contains_the_true_date():
    results = [is_forecast_correct(seed) for seed in range(60)]
    assert results.count(None) <= 3
    assert results.count(True) >= 0.85 * (60 - results.count(None))


@pytest.mark.parametrize(
    ("days", "pct_per_day", "reason"),
    [(5, 0.01, "too little data"), (60, 0.0, "no steady wear"), (60, 0.05, "has been reached")],
)
def test_no_forecast_is_given_without_a_usable_trend(days, pct_per_day, reason):
    times_days = np.arange(0, days, 0.25)
    wear_pct = (
        0.3 + pct_per_day * times_days + np.random.default_rng(0).normal(0, 0.02, len(times_days))
    )
    assert reason in forecast_limit_date(86_400 * times_days, wear_pct, 2.0)
