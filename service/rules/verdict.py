"""The verdict on a surveyed chain or on a photo, with its reasons. Both follow the same rules."""

import math
from typing import NamedTuple

import numpy as np

from service.config.limits import Limits
from service.geometry.true_wear import Estimate, Interval, TrueWear, widen_estimate
from service.geometry.types import Floats
from service.rules.conditions import Condition, Severity
from service.rules.findings import SAME_JOINT_PCT
from service.rules.limits import (
    Verdict,
    classify_wear,
    is_like_new,
    is_narrow,
    is_past_limit,
    is_within_limit,
)
from service.tracking.survey import Survey

_VERDICTS: dict[Severity, Verdict] = {"alarm": "replace", "fault": "cannot tell", "warning": "plan"}
_PRECEDENCE: tuple[Verdict, ...] = "replace", "cannot tell", "plan", "good"
_LIKE_NEW = (
    "the chain reads as new, as a slack, worn one would: it is good only if this run was taut"
)
_SHORTER_THAN_NEW = "the chain reads shorter than new: the run is not taut, or the scale is wrong"
_UNCLEAR_JOINTS = "the pins are too small or too unclear to judge single joints: come closer"
_SAME_JOINT_SHARE = 0.15  # of a broken joint's wear, by which two estimates of it may differ
_PART_SUBJECT = "the links that were seen are"

type _Reason = tuple[Verdict, str]


class _Joint(NamedTuple):
    """A joint that is not known to be within its limit."""

    link: int
    pct: float
    u_pct: float
    is_past_limit: bool  # beyond `u_pct`

    def describe_wear(self, location: str) -> _Reason:
        length = f"is {max(self.pct, 0):.1f} % long"
        if self.is_past_limit:
            return "replace", f"the joint {location} {length}"
        doubt = f"give or take {self.u_pct:.1f}, so it may be past its limit: use a caliper"
        return "cannot tell", f"the joint {location} {length}, {doubt}"


def assess_survey(
    survey: Survey,
    wear: TrueWear | None,
    conditions: list[Condition],
    limits: Limits,
    is_closed: bool,
) -> tuple[Verdict, list[str]]:
    """Returns the verdict and its reasons. `is_closed` says that `survey` is of the whole loop.

    `survey` has true lengths, without the scale's uncertainty. `wear` is None if it has no total.
    A part of a chain can be worn enough to replace, but only the whole of it can be good.
    """
    reasons = _list_link_reasons(survey, wear, conditions, limits)
    if wear is None:
        reasons.append(("cannot tell", "no two neighbouring links were measured"))
    else:
        subject = "the chain is" if is_closed else _PART_SUBJECT
        reasons.append(_assess_stretch(subject, wear.interval, limits))
        if section := survey.worst_section:
            subject = f"{section.pitches} pitches from link {section.first} are"
            estimate = Estimate(section.elongation_pct, section.u_pct)
            interval = widen_estimate(estimate, wear.shortfall)
            reasons.append(_assess_stretch(subject, interval, limits))
    if not is_closed:
        text = "the first links did not come round again: record more than a whole lap"
        reasons.append(("cannot tell", text))
    elif survey.coverage < 1:
        text = f"only {format_coverage(survey.coverage)} of the links were measured"
        reasons.append(("cannot tell", f"{text}: record another lap"))
    return _combine_reasons([reason for reason in reasons if reason[0] != "good"], wear)


def assess_photo(
    wear: TrueWear, pitch_count: int, joint_pct: Floats, joint_u_pct: Floats, limits: Limits
) -> tuple[Verdict, list[str]]:
    """Returns the verdict on the `pitch_count` links that one image shows, and its reasons.

    `joint_pct` is the true wear of each spacing's joint, and `joint_u_pct` its noise.
    """
    reasons = [_assess_stretch(f"these {pitch_count} pitches are", wear.interval, limits)]
    joints = _list_worn_joints(joint_pct, joint_u_pct, wear, limits)
    past_count = sum(is_past_limit(joint.pct, limits.joint_pct) for joint in joints)
    locations = [f"between pins {joint.link} and {joint.link + 1}" for joint in joints]
    joint_reasons = list(map(_Joint.describe_wear, joints[: max(past_count, 1)], locations))
    if others := locations[len(joint_reasons) :]:
        joint_reasons.append(("cannot tell", f"also uncertain: the joint {', '.join(others)}"))
    return _combine_reasons(joint_reasons + reasons, wear)


def assess_sample(wear: TrueWear, limits: Limits) -> tuple[Verdict, list[str]]:
    """Returns the verdict on the mean wear of some links, none of which can be judged alone."""
    reasons = [_assess_stretch(_PART_SUBJECT, wear.interval, limits)]
    return _combine_reasons([("cannot tell", _UNCLEAR_JOINTS), *reasons], wear)


def format_coverage(coverage: float) -> str:
    """Formats a fraction of the links. It rounds down, so that only all of them are 100 %."""
    return f"{int(100 * coverage + 1e-9)}%"


def _combine_reasons(reasons: list[_Reason], wear: TrueWear | None) -> tuple[Verdict, list[str]]:
    """Returns the worst verdict and the texts, worst first. Slack closes worn joints, so a chain
    whose joints do not show as open is not good."""
    is_good = all(verdict == "good" for verdict, _ in reasons)
    if is_good and wear and _may_be_slack(wear):
        is_short = wear.interval.pct + wear.interval.u_above_pct < 0
        reasons = [("cannot tell", _SHORTER_THAN_NEW if is_short else _LIKE_NEW), *reasons]
    reasons = sorted(reasons, key=lambda reason: _PRECEDENCE.index(reason[0]))
    return reasons[0][0] if reasons else "good", [text for _, text in reasons]


def _may_be_slack(wear: TrueWear) -> bool:
    if wear.opening is None:
        return False
    return is_like_new(*wear.opening) or is_like_new(wear.interval.pct, 0.0)


def _list_link_reasons(
    survey: Survey, wear: TrueWear | None, conditions: list[Condition], limits: Limits
) -> list[_Reason]:
    """A line waits for an uncertain joint's next pass, but a survey has to report it now."""
    joints = [condition for condition in conditions if condition.kind == "joint_wear"]
    worn = _list_worn_joints(survey.joint_pct, survey.joint_u_pct, wear, limits) if wear else []
    reasons = []
    if worn and all(joint.link is None for joint in joints):
        worst = worn[0]
        same = [
            joint
            for joint in joints
            if math.isclose(
                joint.value_pct or 0, worst.pct, rel_tol=_SAME_JOINT_SHARE, abs_tol=SAME_JOINT_PCT
            )
        ]
        worst = worst._replace(is_past_limit=worst.is_past_limit or bool(same))
        reasons.append(worst.describe_wear(f"at link {worst.link}"))
        conditions = [condition for condition in conditions if condition not in same]
    return reasons + [
        (_VERDICTS[condition.severity], condition.message) for condition in conditions
    ]


def _list_worn_joints(pct: Floats, u_pct: Floats, wear: TrueWear, limits: Limits) -> list[_Joint]:
    """Returns the joints that may be past their limit, worst first. NaN means unmeasured.

    A larger clearance than expected does not excuse a joint, since it stands out from the others.
    """
    joints = []
    for link in np.flatnonzero(np.isfinite(pct + u_pct)).tolist():
        estimate = Estimate(float(pct[link]), float(u_pct[link]))
        u_above_pct = widen_estimate(estimate, wear.shortfall).u_above_pct
        if not is_within_limit(estimate.pct, limits.joint_pct, u_above_pct):
            is_past = is_past_limit(estimate.pct, limits.joint_pct, estimate.u_pct)
            joints.append(_Joint(link, estimate.pct, u_above_pct, is_past))
    return sorted(joints, key=lambda joint: (joint.is_past_limit, joint.pct), reverse=True)


def _assess_stretch(subject: str, interval: Interval, limits: Limits) -> _Reason:
    pct, u_pct, u_below_pct, u_above_pct = interval
    verdict = classify_wear(pct, u_below_pct if pct >= limits.alarm_pct else u_above_pct, limits)
    if is_narrow(u_pct, limits) and pct >= limits.warning_pct:
        verdict = classify_wear(pct, 0.0, limits)
    if verdict == "plan" and is_like_new(pct, u_below_pct):
        verdict = "cannot tell"
    advice = f", give or take {u_pct:.2f}: use a caliper" if verdict == "cannot tell" else ""
    return verdict, f"{subject} {pct:.2f} % long{advice}"
