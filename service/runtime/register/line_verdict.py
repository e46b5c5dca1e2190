"""Makes a line's entry in the register agree with the line's own pages and signals."""

import math
import time

from service.maintenance.prognosis import Prognosis
from service.maintenance.shutdown_plan import is_typical_section
from service.runtime.plans import FirstLimit, TimeLeft
from service.runtime.snapshot import Snapshot


def describe_doubt(snapshot: Snapshot) -> str | None:
    """Returns why the line's measurements are no evidence of health now."""
    faults = (alarm.message for alarm in snapshot.active_alarms if alarm.severity == "fault")
    return snapshot.chain.unverified_reason or next(faults, None)


def adopt_line_results(prognosis: Prognosis, snapshot: Snapshot) -> None:
    """Gives `prognosis` the line's wear, forecast and verdict. Its newest point is the line's."""
    if (wear := snapshot.chain.wear) is None:
        return
    u_pct = math.ceil(100 * wear.u_pct) / 100  # as the signal `u_bp` is
    whole = prognosis.parts[0]._replace(wear_pct=wear.elongation_pct, u_pct=u_pct)
    is_worn_out = snapshot.describe_worn_out_chain() is not None
    if is_worn_out:
        whole = whole._replace(times_s=whole.times_s.clip(max=whole.measured_s))
    elif isinstance(time_left := snapshot.get_time_left(), TimeLeft):
        whole = whole._replace(times_s=time_left.forecast.shift_times(time.time()).times_s)
    prognosis.parts[0] = whole
    severities = {alarm.severity for alarm in snapshot.active_alarms}
    if is_worn_out or "alarm" in severities:
        prognosis.line_verdict = "replace"
    else:
        prognosis.line_verdict = "plan" if "warning" in severities else "good"


def find_first_limit(prognosis: Prognosis) -> FirstLimit | None:
    """Returns the section or joint that passes its limit first, unless the whole chain does."""
    if not prognosis.parts:
        return None
    first = min(prognosis.parts, key=lambda part: part.get_time_s(0.5))
    if first.kind == "chain":
        return None
    link = None if is_typical_section(first, prognosis.parts[0]) else first.first
    return FirstLimit(first.kind, link, first.get_time_s(0.05) - time.time())
