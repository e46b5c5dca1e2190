"""The one comparison of wear with its limits, for photos, surveys, lines and work sheets."""

from functools import lru_cache
from typing import Literal, NamedTuple

from service.config.limits import Limits

Verdict = Literal["good", "plan", "replace", "cannot tell"]
NEW_CHAIN_PCT = 0.35  # a new chain's elongation is within this of 0


class WearLimits(NamedTuple):
    warning_pct: float
    alarm_pct: float
    deadband_pct: float


@lru_cache  # it is called for each link of each frame
def _create_single_limit(limit_pct: float) -> WearLimits:
    """Returns limits with no warning level, as those of a single link are."""
    return WearLimits(limit_pct, limit_pct, 0.0)


def is_narrow(u_pct: float, limits: Limits | WearLimits) -> bool:
    """Returns whether an interval of the half-width `u_pct` fits into the warning band."""
    return u_pct <= limits.alarm_pct - limits.warning_pct + limits.deadband_pct


def classify_wear(pct: float, u_pct: float, limits: Limits | WearLimits) -> Verdict:
    """Classifies an elongation `pct` whose 95 % interval has the half-width `u_pct`.

    An interval that fits into the warning band is judged by its middle; a wider one must lie past
    the alarm limit as a whole. NaN gives "cannot tell".
    """
    if (pct if is_narrow(u_pct, limits) else pct - u_pct) >= limits.alarm_pct:
        return "replace"
    is_below_alarm = (pct if u_pct <= limits.deadband_pct else pct + u_pct) < limits.alarm_pct
    if not is_below_alarm:
        return "cannot tell"
    return "plan" if pct >= limits.warning_pct else "good"


def is_past_limit(pct: float, limit_pct: float, u_pct: float = 0.0) -> bool:
    """Returns whether `pct` is at or past `limit_pct` by at least `u_pct`."""
    return classify_wear(pct, u_pct, _create_single_limit(limit_pct)) == "replace"


def is_within_limit(pct: float, limit_pct: float, u_pct: float) -> bool:
    """Returns whether `pct` is below `limit_pct` by more than `u_pct`."""
    return classify_wear(pct, u_pct, _create_single_limit(limit_pct)) == "good"


def is_like_new(pct: float, u_pct: float) -> bool:
    """Returns whether an elongation could be a new chain's, and so also a slack, worn one's."""
    return not is_past_limit(pct, NEW_CHAIN_PCT, u_pct)
