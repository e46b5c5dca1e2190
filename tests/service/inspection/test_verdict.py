"""The rules that turn wear, with its uncertainty, into the verdict of a survey or a photo."""

import numpy as np
import pytest

from service.config.chain import Chain
from service.config.limits import Limits
from service.config.scale_inputs import ScaleInputs
from service.geometry.photo import fit_photo
from service.geometry.photo_run import find_photo_run
from service.geometry.stretches import compute_joints
from service.geometry.true_wear import Estimate, TrueWear, estimate_true_wear
from service.geometry.types import PlanePins
from service.rules.conditions import Condition
from service.rules.verdict import assess_photo, assess_survey, format_coverage
from service.tracking.chain_map import create_unmeasured_values
from service.tracking.survey import compute_survey

UNNAMED = Condition(kind="joint_wear", severity="alarm", message="somewhere", value_pct=3.7)
DOUBT = ", give or take 0.7, so it may be past its limit: use a caliper"


def assess_loop(lengths_mm, u_mm, findings=()):
    values = create_unmeasured_values(len(lengths_mm))
    values["mm"], values["u_mm"], values["samples"] = lengths_mm, u_mm, 9
    survey = compute_survey(values, Chain("roller", 100), 10, closed=True)
    wear = TrueWear.from_true_estimate(Estimate(survey.total.elongation_pct, survey.total.u_pct))
    return assess_survey(survey, wear, list(findings), Limits(), is_closed=True)


def assess_stretch(wear):
    """Returns the verdict on a photo whose joints are surely within their limit."""
    return assess_photo(wear, 8, np.zeros(8), np.zeros(8), Limits())


@pytest.mark.parametrize(
    ("link_mm", "u_mm", "findings", "expected_verdict", "ending"),
    [
        (107, 0.3, [], "replace", "3.5 % long"),
        (107, 1.0, [], "cannot tell", f"3.5 % long{DOUBT}"),
        (107, 1.0, [UNNAMED], "replace", "3.5 % long"),
        (105, 1.0, [], "cannot tell", f"2.5 % long{DOUBT}"),
    ],
)
def test_a_survey_names_a_joint_that_may_be_past_its_limit(
    link_mm, u_mm, findings, expected_verdict, ending
):
    lengths_mm = np.tile([100, 100.4], 20)
    lengths_mm[7] = link_mm
    reason = f"the joint at link 7 is {ending}"
    assert assess_loop(lengths_mm, u_mm, findings) == (expected_verdict, [reason])


@pytest.mark.parametrize(
    ("pct", "u_pct", "expected_verdict"),
    [(2.1, 0.5, "replace"), (2.9, 1.4, "cannot tell"), (3.5, 1.4, "replace"), (1.6, 0.1, "plan")],
)
def test_a_photo_with_a_wide_u_says_replace_only_if_it_is_sure(pct, u_pct, expected_verdict):
    assert assess_stretch(TrueWear.from_true_estimate(Estimate(pct, u_pct)))[0] == expected_verdict


@pytest.mark.parametrize(("pct", "expected_verdict"), [(0.1, "cannot tell"), (0.8, "good")])
def test_a_photo_and_a_survey_judge_a_chain_that_reads_as_new_alike(pct, expected_verdict):
    photo_verdict, photo_reasons = assess_stretch(TrueWear.from_true_estimate(Estimate(pct, 0.05)))
    survey_verdict, survey_reasons = assess_loop(np.tile([100, 100 + 2 * pct], 20), 0.1)
    assert photo_verdict == survey_verdict == expected_verdict
    assert photo_reasons[:-1] == survey_reasons


@pytest.mark.parametrize(
    ("relative_pct", "expected_verdict"), [(1.2, "good"), (2.3, "cannot tell"), (3.6, "replace")]
)
def test_an_unknown_clearance_only_keeps_a_chain_from_being_condemned(
    relative_pct, expected_verdict
):
    wear = estimate_true_wear(Chain("roller", 100), Estimate(relative_pct, 0.1), ScaleInputs())
    assert assess_stretch(wear)[0] == expected_verdict


@pytest.mark.parametrize("index", [0, 2, 4])
def test_a_photo_of_six_pins_with_a_bad_joint_is_never_good_and_names_it(index):
    rng = np.random.default_rng(index)
    within_count = 0
    for _ in range(40):
        lengths = np.tile([100 + rng.uniform(0.5, 2.5), 100], 3)[:5]
        lengths[index] = 107
        along = np.append(0, lengths.cumsum()) / 256 - 1
        depth = 1 + rng.normal(0, 0.1) * along
        x = 900 * along / depth * (1 + rng.normal(0, 0.015) * (along / depth) ** 2)
        centers = np.column_stack([x, 0 * x]) + 1000 + rng.normal(0, 0.3, (6, 2))
        pins = PlanePins(centers, 60 / depth, np.full(6, 0.3), np.ones(6))
        fit = fit_photo(find_photo_run(pins), pins, 100, (2000, 2000), outer_parity=1)
        joints = compute_joints(fit.spacings, fit.own_mm, fit.own_u_mm, 100)
        estimate = Estimate(fit.spacings.elongation_pct, fit.spacings.u_pct)
        verdict, reasons = assess_photo(TrueWear.from_true_estimate(estimate), 5, *joints, Limits())
        assert verdict in ("replace", "cannot tell")
        assert any(f"between pins {index} and {index + 1}" in reason for reason in reasons)
        stretches_pct = np.array([lengths[:4].mean(), lengths[1:].mean()]) - 100
        within_count += np.abs(stretches_pct - estimate.pct).max() <= estimate.u_pct
    assert within_count >= 36


def test_only_all_links_are_a_coverage_of_100_percent():
    assert list(map(format_coverage, (1, 0.999, 0.29))) == ["100%", "99%", "29%"]
