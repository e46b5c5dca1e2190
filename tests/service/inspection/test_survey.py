"""A survey and a line judge the same frames alike."""

import numpy as np
import pytest

from service.config.chain import Chain
from service.config.scale_inputs import ScaleInputs
from service.geometry.true_wear import Estimate, add_direct_estimate, estimate_true_wear
from service.inspection.config import InspectionConfig
from service.measurement.frame import MeasuredFrame
from service.measurement.survey_estimate import survey_recording
from tests.support.rig import PITCH, Rig, create_worn_spacings


def run_line_and_survey(spacings_mm, **rig_options):
    """Returns the line's `permit` and the survey, after two laps."""
    rig = Rig(spacings_mm, marks=1, **rig_options)
    frames = []
    for _ in range(7 * len(spacings_mm)):
        frames.append(MeasuredFrame(None, rig.process_frame(0.3)))
    survey, _ = survey_recording(frames, InspectionConfig.from_line(rig.line))
    return rig.get_signals().permit, survey


@pytest.mark.parametrize(
    ("reading_pct", "clearance_mm", "words"), [(0.1, 0.4, "reads as new"), (-0.36, 0, "not taut")]
)
def test_a_worn_chain_whose_joints_slack_has_closed_is_not_good(reading_pct, clearance_mm, words):
    spacings_mm = create_worn_spacings(24, 2.6, np.random.default_rng(0))
    spacings_mm[1::2] = PITCH * (1 + 2 * reading_pct / 100)
    permit, survey = run_line_and_survey(spacings_mm, clearance=clearance_mm)
    assert survey.elongation_pct == pytest.approx(reading_pct, abs=0.05)
    assert (permit, survey.verdict) == (0, "cannot tell")
    assert words in survey.reasons[0]


@pytest.mark.parametrize(
    ("wear_pct", "permit", "verdict"), [(0.8, 1, "good"), (1.7, 1, "plan"), (2.6, 0, "replace")]
)
def test_a_taut_chain_gets_the_verdict_that_matches_its_permit(wear_pct, permit, verdict):
    line_permit, survey = run_line_and_survey(
        create_worn_spacings(24, wear_pct, np.random.default_rng(0), unevenness=0.05)
    )
    assert (line_permit, survey.verdict) == (permit, verdict)


def test_an_outer_link_that_reads_short_makes_no_bad_joint_and_no_wrong_count():
    """With two outer links in view, one head 1.3 % off its axis scales whole frames."""
    spacings_mm = create_worn_spacings(16, 1.0, np.random.default_rng(8))
    rig = Rig(spacings_mm, 8, view=4.7, marks=1, eccentricity=0.35)
    frames = [MeasuredFrame(None, rig.process_frame(0.7)) for _ in range(26)]
    survey, _ = survey_recording(frames, InspectionConfig.from_line(rig.line))
    assert rig.raised == []
    assert (survey.loop_links, survey.verdict) == (16, "cannot tell")


def test_an_allowance_widens_a_direct_measurement_without_moving_it():
    relative = Estimate(1.7, 0.2)
    assumed = estimate_true_wear(Chain("roller", 38.1), relative, ScaleInputs())
    plain, widened = (
        add_direct_estimate(assumed, relative, Estimate(1.0, 0.2), False, allowance_pct).interval
        for allowance_pct in (0.0, 0.8)
    )
    assert assumed.interval.pct > 1.5
    assert widened.pct == plain.pct == pytest.approx(1.0, abs=0.03)
    assert (plain.u_pct, widened.u_pct) == pytest.approx((0.2, 0.8), abs=0.03)
