"""The next action on a line. Pages and messages show it as it is, and derive none of their own."""

import time
from datetime import date
from typing import Literal

from pydantic import BaseModel, Field

from service.alarms.lifecycle import Alarm, describe_returned_alarms
from service.config.wording import format_count, join_words
from service.maintenance.replacements import Piece
from service.maintenance.shutdown_plan import to_date
from service.runtime.plans import FirstLimit
from service.runtime.signals import Signals, State
from service.runtime.snapshot import Snapshot

Action = Literal[
    "replace_chain",
    "replace_links",
    "inspect_chain",
    "fix_fault",
    "acknowledge",
    "set_up",
    "check_scale",
    "wait",
    "plan",
    "none",
]
_MAX_NAMED_PIECES = 3
_MONTH_ONLY_AFTER_S = 60 * 86_400.0  # a date further ahead is not known to the day
_WEAR_KINDS = "chain_wear", "section_wear"
_VISIBILITY_REMEDY = "Check the camera, its light and its view"
_REMEDIES = {  # by alarm kind; the others are about the camera's view
    "camera_moved": "Check the camera's mount",
    "wrong_scale": "Check the calibration and the chain's settings",
    "slack_chain": "Check the chain's tension",
    "falling_behind": "Check the frame rate against the chain's speed",
    "cannot_store": "Check the disk and the database",
    "false_idle": "Check the PLC's running signal",
    "unmeasured": "Find out why links are not measured",
    "twin_difference": "Inspect both strands",
    **dict.fromkeys(("unclear_joint", "missing_pin", "surface_damage"), "Inspect {link}"),
}


class Advice(BaseModel):
    action: Action
    level: State = Field(description="How urgent it is.")
    text: str = Field(description="What to do.")
    reason: str | None = None
    link: int | None = Field(default=None, description="The link to look at first.")
    due: date | None = Field(default=None, description="For `plan`: 95 % sure to be in time.")


def build_advice(snapshot: Snapshot, signals: Signals) -> Advice:
    """Returns the most urgent action. `signals` are the snapshot's true ones."""
    return (
        _advise_replacement(snapshot)
        or _advise_on_fault(snapshot)
        or _advise_acknowledgement(snapshot, "alarm")
        or _advise_on_evidence(snapshot, signals)
        or _advise_on_held_wear(snapshot, signals)
    )


def describe_state(snapshot: Snapshot, signals: Signals) -> str:
    """Returns the label of `signals.state`, which also tells the causes of "unknown" apart."""
    state = signals.state
    if state == "unknown":
        if snapshot.chain.wear is None:
            return "No figure yet"
        return "Not checked" if signals.valid else "Not seen"
    if state == "ok":
        return "OK"
    is_active = any(alarm.severity == state for alarm in snapshot.active_alarms)
    return state.capitalize() + ("" if is_active else " over, not acknowledged")


def _list_active(snapshot: Snapshot, severity: str) -> list[Alarm]:
    """Returns the active alarms of `severity`: those on one link first, then the worst first."""
    alarms = (alarm for alarm in snapshot.active_alarms if alarm.severity == severity)
    return sorted(
        alarms,
        key=lambda a: (a.kind in _WEAR_KINDS, a.kind != "joint_wear", -(a.value_pct or 0)),
    )


def _describe_remedy(alarm: Alarm) -> str:
    name = "the chain" if alarm.link is None else f"link {alarm.link}"
    return _REMEDIES.get(alarm.kind, _VISIBILITY_REMEDY).format(link=name)


def _advise_replacement(snapshot: Snapshot) -> Advice | None:
    def create_advice(action: Action, text: str, reason: str, link: int | None = None) -> Advice:
        return Advice(action=action, level="alarm", text=f"{text} now", reason=reason, link=link)

    repair = snapshot.plans.repair
    if reason := snapshot.describe_worn_out_chain() or (repair and repair.whole_chain):
        return create_advice("replace_chain", "Replace the chain", reason)
    if not (alarms := _list_active(snapshot, "alarm")):
        return None
    alarm = alarms[0]
    link = None if alarm.kind == "section_wear" else alarm.link
    if repair and repair.pieces:
        text = f"Replace {_name_pieces(repair.pieces)}"
        return create_advice("replace_links", text, alarm.message, link)
    if alarm.kind == "twin_difference":
        return create_advice("inspect_chain", _describe_remedy(alarm), alarm.message)
    part = "worn section" if alarm.kind == "section_wear" else "damaged link"
    text = f"Find and replace the {part}" if link is None else f"Replace link {link}"
    return create_advice("replace_links", text, alarm.message, link)


def _name_pieces(pieces: list[Piece]) -> str:
    """A piece with one worn link is named after that link."""
    if len(pieces) > _MAX_NAMED_PIECES:
        return f"{len(pieces)} pieces of chain"
    names = [
        str(piece.worst.link) if piece.due_count == 1 else f"{piece.first} to {piece.last}"
        for piece in pieces
    ]
    is_single = sum(piece.due_count for piece in pieces) == 1
    return f"{'link' if is_single else 'links'} {join_words(names)}"


def _advise_on_fault(snapshot: Snapshot) -> Advice | None:
    if not (faults := _list_active(snapshot, "fault")):
        return None
    fault = faults[0]
    text = _describe_remedy(fault)
    return Advice(
        action="fix_fault", level="fault", text=text, reason=fault.message, link=fault.link
    )


def _advise_acknowledgement(
    snapshot: Snapshot, level: Literal["alarm", "warning"]
) -> Advice | None:
    alarms = [alarm for alarm in snapshot.alarms if alarm.severity == level]
    if not alarms or any(alarm.active for alarm in alarms):
        return None
    reason = describe_returned_alarms(alarms)
    if level == "alarm":
        reason += ", so the line has no permit"
    text = f"Acknowledge the {level}{'s' * (len(alarms) > 1)}"
    return Advice(action="acknowledge", level=level, text=text, reason=reason)


def _advise_on_evidence(snapshot: Snapshot, signals: Signals) -> Advice | None:
    """Returns what is missing for the chain's health to be known, if anything is."""

    def create_advice(action: Action, text: str, reason: str | None) -> Advice:
        return Advice(action=action, level="unknown", text=text, reason=reason)

    chain = snapshot.chain
    reason = None if signals.valid else snapshot.describe_invalid_frames()
    if snapshot.config.calibrated is None:
        return create_advice("set_up", "Calibrate the line", reason)
    if chain.wear is None:
        action: Action = "wait" if signals.valid else "set_up"
        text = "Let the chain run" if signals.valid else _VISIBILITY_REMEDY
        return create_advice(action, text, reason or "there is no wear figure yet")
    if chain.unverified_reason:
        text = "Record a baseline or a caliper reading"
        return create_advice("check_scale", text, chain.unverified_reason)
    return None


def _advise_on_held_wear(snapshot: Snapshot, signals: Signals) -> Advice:
    """What was due when the chain was last seen is still due, but only a seen chain is healthy."""
    advice = (
        _advise_on_warning(snapshot)
        or _advise_acknowledgement(snapshot, "warning")
        or _advise_plan(snapshot, signals)
    )
    if signals.valid:
        return advice
    reason = snapshot.describe_invalid_frames() + ". The line may run on" * signals.permit
    if advice.action in ("wait", "none"):
        text = "Wait until the chain is seen again"
        return Advice(action="wait", level="unknown", text=text, reason=reason)
    level = "unknown" if advice.level == "ok" else advice.level
    return advice.model_copy(update={"level": level, "reason": f"{advice.reason}; {reason}"})


def _advise_on_warning(snapshot: Snapshot) -> Advice | None:
    warnings = _list_active(snapshot, "warning")
    if not warnings or (warning := warnings[0]).kind in _WEAR_KINDS:
        return None
    return Advice(
        action="fix_fault" if warning.kind == "false_idle" else "inspect_chain",
        level="warning",
        text=_describe_remedy(warning),
        reason=warning.message,
        link=warning.link,
    )


def _advise_plan(snapshot: Snapshot, signals: Signals) -> Advice:
    """For a chain that has at most wear warnings."""
    warnings = {alarm.kind: alarm for alarm in _list_active(snapshot, "warning")}
    warning = warnings.get("chain_wear") or warnings.get("section_wear")
    level: State = "warning" if warning else "ok"
    if not isinstance(time_left := snapshot.get_time_left(), str):
        limit = FirstLimit("chain", None, time_left.forecast.earliest_s)
        if (part := snapshot.plans.first_limit) and part.earliest_s < limit.earliest_s:
            limit = part
        return _advise_date(limit, level, warning, signals.days_left)
    if warning:
        subject = "the chain" if warning.kind == "chain_wear" else "the worn section"
        text = f"Plan to replace {subject}"
        return Advice(action="plan", level=level, text=text, reason=warning.message)
    if snapshot.chain.awaited_repairs:
        reason = "a repair is recorded, and is checked when its new links next pass"
        return Advice(action="wait", level=level, text="Let the chain run", reason=reason)
    coverage = snapshot.chain.coverage
    subject = "all links" if coverage == 1 else "the links measured so far"
    reason = f"{subject} are within their limits"
    return Advice(action="none", level=level, text="No action is needed", reason=reason)


def _advise_date(limit: FirstLimit, level: State, warning: Alarm | None, days_left: int) -> Advice:
    subject = "the chain"
    if limit.link is not None:
        subject = f"{'the section from ' * (limit.kind == 'section')}link {limit.link}"
    due = to_date(time.time() + max(limit.earliest_s, 0))
    day = "" if limit.earliest_s > _MONTH_ONLY_AFTER_S else f"{due.day} "
    expected = f"in about {format_count(days_left, 'day')}"
    reason = f"the limit is expected {expected}, but may come by that date"
    if limit.kind != "chain":
        reason = f"a {limit.kind} may reach its limit by then, and the whole chain {expected}"
    return Advice(
        action="plan",
        level=level,
        text=f"Replace {subject} by {day}{due:%B %Y}",
        reason=f"{warning.message}; {reason}" if warning else reason,
        link=limit.link if limit.kind == "joint" else None,
        due=due,
    )
