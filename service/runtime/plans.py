"""The part of a snapshot that looks ahead. Times are durations, which survive a clock's jump."""

from typing import NamedTuple

from service.maintenance.forecast import Forecast
from service.maintenance.prognosis import PartKind
from service.maintenance.replacements import RepairPlan


class TimeLeft(NamedTuple):
    forecast: Forecast  # of the whole chain, in seconds from now
    duty_m_s: float | None  # which it assumes


class FirstLimit(NamedTuple):
    """The section or joint that is forecast to reach its limit before the whole chain does."""

    kind: PartKind
    link: int | None  # its first link; None if the whole chain is to be replaced for it
    earliest_s: float  # from now: the start of the 90 % range


class Plans(NamedTuple):
    """A value is None until it has been computed."""

    time_left: TimeLeft | str | None = None  # or the reason that it is unknown
    first_limit: FirstLimit | None = None
    repair: RepairPlan | None = None  # only while an alarm is active
