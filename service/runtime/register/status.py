"""A registered chain's settings and state, as the plant page lists them."""

import math
from datetime import date, timedelta
from typing import Literal

from pydantic import Field

from service.config.asset import RegisteredChain
from service.maintenance.prognosis import Prognosis
from service.maintenance.shutdown_plan import (
    describe_assumptions,
    describe_missing_forecast,
    to_date,
)
from service.rules.limits import Verdict, WearLimits, classify_wear, is_past_limit

_DEADBAND_SHARE = 0.05  # of the limit
_VERDICTS_BY_URGENCY: tuple[Verdict, ...] = "replace", "cannot tell", "plan", "good"


class ChainStatus(RegisteredChain, frozen=True):
    verdict: Verdict = Field(default="cannot tell", description="When it was last measured.")
    note: str = ""
    wear_pct: float | None = Field(default=None, description="Estimated from its whole history.")
    u_pct: float | None = None
    worst_section_pct: float | None = None
    measured: date | None = None
    earliest: date | None = None
    expected: date | None = Field(
        default=None, description="When its worst section or a joint passes its limit."
    )
    latest: date | None = Field(default=None, description="With `earliest`, a 90 % range.")
    limited_by: Literal["chain", "section", "joint"] | None = None
    survey_due: date | None = Field(default=None, description="Null if it was never measured.")
    is_due: bool = Field(default=True, description="It should be surveyed or measured now.")


def build_status(chain: RegisteredChain, prognosis: Prognosis, today: date) -> ChainStatus:
    values = dict(chain.__dict__)
    missing = describe_missing_forecast(prognosis)
    if missing:
        return ChainStatus.model_construct(**values, note=missing)
    whole = prognosis.parts[0]
    first = min(
        prognosis.parts, key=lambda part: (part.get_time_s(0.5), -part.wear_pct / part.limit_pct)
    )
    worst = max(
        (part for part in prognosis.parts if part.kind != "joint"), key=lambda part: part.wear_pct
    )
    warning_pct = chain.create_named_chain().warning_pct
    limits = WearLimits(warning_pct, chain.limit_pct, _DEADBAND_SHARE * chain.limit_pct)
    verdicts = {classify_wear(part.wear_pct, part.u_pct, limits) for part in (whole, worst)}
    has_worn_joint = any(
        part.kind == "joint" and is_past_limit(part.wear_pct, part.limit_pct)
        for part in prognosis.parts
    )
    if prognosis.damage or has_worn_joint:
        verdicts.add("replace")
    if prognosis.line_verdict:
        verdicts = {prognosis.line_verdict}
    measured = to_date(whole.measured_s)
    earliest = to_date(first.get_time_s(0.05))
    survey_due = measured + timedelta(chain.survey_interval_days)
    if "replace" not in verdicts:  # measure again before it may have passed its limit
        survey_due = min(survey_due, max(earliest, measured + timedelta(7)))
    notes = [prognosis.doubt, describe_assumptions(prognosis)]
    if prognosis.doubt or earliest <= today > survey_due:
        verdicts.add("cannot tell")
    return ChainStatus.model_construct(
        **values,
        verdict=next(verdict for verdict in _VERDICTS_BY_URGENCY if verdict in verdicts),
        note="; ".join(filter(None, notes)),
        wear_pct=round(whole.wear_pct, 3),
        u_pct=round(whole.u_pct, 3),
        worst_section_pct=None if worst is whole else round(worst.wear_pct, 3),
        measured=measured,
        earliest=earliest,
        expected=to_date(first.get_time_s(0.5)),
        latest=to_date(first.get_time_s(0.95)),
        limited_by=first.kind,
        survey_due=survey_due,
        is_due=survey_due <= today,
    )


def get_urgency_key(status: ChainStatus) -> tuple[bool, float, str]:
    """Sorts the chains to replace first, then by the date at which the limit is reached."""
    days = status.expected.toordinal() if status.expected else math.inf
    return status.verdict != "replace", days, status.asset
