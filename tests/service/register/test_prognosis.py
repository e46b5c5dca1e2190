"""The forecast from mixed readings, the matching of surveys, and the shutdown plan."""

from datetime import timedelta

import numpy as np
import pytest

from service.config.asset import RegisteredChain
from service.geometry.plates import DESCRIPTOR_SIZE, reverse_descriptors
from service.maintenance.chain_history import LinkSnapshot, build_history
from service.maintenance.link_matching import match_links
from service.maintenance.prognosis import compute_prognosis
from service.maintenance.readings import Entry, get_noon_s
from service.maintenance.shutdown_plan import build_shutdown_plan
from service.maintenance.wear_curves import Point, Source
from service.tracking.matching import LinkFeatures
from tests.support.simulated_plants import TODAY, simulate_plan

CHAIN = RegisteredChain(id=1, asset="CV-1", pitch_mm=100, links=120)


def create_readings(*pcts, position=""):
    """Returns monthly readings that end today."""
    days = [TODAY - timedelta(30 * age) for age in reversed(range(len(pcts)))]
    return [Entry(day, "caliper", pct, 0.05, position) for day, pct in zip(days, pcts, strict=True)]


def create_survey(age_days, wear_pct, bias_pct=0.0):
    wear_pct = np.asarray(wear_pct, float)
    mm = 100 + 2 * wear_pct * (np.arange(len(wear_pct)) % 2) + bias_pct
    time_s = get_noon_s(TODAY - timedelta(age_days))
    point = Point(time_s, mm.mean() - 100, 0.03, Source.SURVEY, 0.5)
    return LinkSnapshot(point, mm, np.full(len(mm), 0.2), np.full(len(mm), 0.1), numbering=1)


def get_prognosis(entries=(), surveys=()):
    return compute_prognosis(CHAIN, build_history(entries, surveys), 10)


def get_plan(entries=(), surveys=(), days=180):
    chains = [(CHAIN, get_prognosis(entries, surveys))]
    return build_shutdown_plan(chains, TODAY + timedelta(10), TODAY + timedelta(days))


def test_the_plan_holds_what_passes_its_limit_with_calibrated_probabilities():
    probability, has_passed, is_listed = np.vstack([simulate_plan(s, 10) for s in range(30)]).T
    assert is_listed[has_passed > 0].mean() >= 0.95
    for low, high in (0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1.1):
        inside = (low <= probability) & (probability < high)
        sigma = np.sqrt((probability * (1 - probability))[inside].sum())
        assert abs((has_passed - probability)[inside].sum()) < 3 * sigma + 1


def test_a_caliper_reading_removes_the_clearance_that_all_surveys_share():
    surveys = [create_survey(30 * age, [1.0 - 0.1 * age] * 120, 0.3) for age in (3, 2, 1, 0)]
    alone = get_prognosis([], surveys).parts[0]
    assert (alone.wear_pct, alone.u_pct) == pytest.approx((1.3, 0.5), abs=0.12)
    narrowed = get_prognosis(create_readings(1.0), surveys).parts[0]
    assert narrowed.wear_pct == pytest.approx(1.0, abs=0.05)
    assert narrowed.u_pct < 0.15
    days = (narrowed.get_time_s(0.5) - get_noon_s(TODAY)) / 86_400
    assert days == pytest.approx(300, rel=0.2)


def test_a_fall_is_a_new_chain_only_once_it_is_recorded_or_confirmed():
    worn = 1.5, 1.6, 1.7, 1.8, 1.9
    plan = get_plan(create_readings(*worn, 0.1))
    assert (plan.items, "far below" in plan.unknown[0].reason) == ([], True)
    new_chain = Entry(TODAY, "new_chain", 0.075, 0.15)
    for entries in [*create_readings(*worn, 0.1), new_chain], create_readings(*worn, 0.1, 0.15):
        plan = get_plan(entries, days=60)
        assert (plan.items, plan.unknown) == ([], [])
    (item,) = get_plan(create_readings(1.5, 1.6, 0.17, 1.8, 1.9)).items  # a typing error
    assert (item.part, item.links_to_order, item.probability > 0.95) == ("chain", 120, True)
    assert "never been measured" in get_plan().unknown[0].reason


def test_the_worst_measured_position_is_listed_although_the_mean_is_low():
    entries = create_readings(0.3, 0.32, 0.34, 0.36, position="A")
    entries += create_readings(1.5, 1.6, 1.7, 1.8, position="B")
    assert [(item.part, item.where) for item in get_plan(entries).items] == [("section", "B")]


def test_sections_and_a_growing_joint_are_listed_as_pieces_until_they_are_replaced():
    before = np.full(120, 0.5)
    before[20:40] = 2.1
    before[91] = 1.2
    after = before + 0.01
    after[91] = 2.2
    after[71] = before[71] = 1.8  # long, but not growing
    surveys = [create_survey(age, before - age / 3000) for age in (120, 60, 30)]
    surveys.append(create_survey(0, after))
    section, joint = get_plan(create_readings(0.8), surveys).items
    assert (section.part, section.probability > 0.9) == ("section", True)
    assert section.first <= 20 <= 40 < section.first + section.links_to_order <= section.first + 33
    assert (joint.worst_link, joint.first, joint.links_to_order) == (91, 90, 3)
    assert joint.growth_pct == pytest.approx(1.0, abs=0.05)
    repairs = [
        Entry(TODAY, "replaced", first=item.first, pitches=item.links_to_order)
        for item in (section, joint)
    ]
    assert get_plan([*create_readings(0.8), *repairs], surveys).items == []


def create_links(rng, link_count, marks):
    descriptors = marks * rng.normal(size=(link_count, DESCRIPTOR_SIZE))
    descriptors += 3 * rng.normal(size=(2, DESCRIPTOR_SIZE))[np.arange(link_count) % 2]
    return 100 + np.arange(link_count) % 2 * rng.normal(2, 0.3, link_count), descriptors


def observe_links(rng, mm, descriptors):
    mm = mm + rng.normal(0, 0.05, len(mm))
    return LinkFeatures(mm, 0 * mm + 0.1, descriptors + rng.normal(size=descriptors.shape))


@pytest.mark.parametrize(("link_count", "marks"), [(20, 1), (200, 0.3), (400, 0)])
def test_surveys_are_matched_in_either_direction_and_other_chains_never(link_count, marks):
    rng = np.random.default_rng(0)
    for trial in range(20):
        mm, descriptors = create_links(rng, link_count, marks)
        known = observe_links(rng, mm, descriptors)
        numbers = np.roll(np.arange(link_count), rng.integers(link_count))
        mm[7] += 6  # a joint fails, and all wear on
        mm[1::2] += 0.5
        mm, descriptors = mm[numbers], descriptors[numbers]
        if trial % 2:
            numbers, mm, descriptors = numbers[::-1], mm[::-1], reverse_descriptors(descriptors)
        query = observe_links(rng, mm, descriptors)
        assert match_links(query, known).numbers.tolist() == numbers.tolist()
        assert match_links(query, observe_links(rng, *create_links(rng, link_count, marks))) is None


def test_a_chain_that_repeats_itself_is_not_matched():
    rng = np.random.default_rng(0)
    mm, descriptors = create_links(rng, 20, 1)
    links = np.tile(mm, 3), np.tile(descriptors, (3, 1))
    assert match_links(observe_links(rng, *links), observe_links(rng, *links)) is None
