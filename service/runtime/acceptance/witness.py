"""The acceptance run's tests of the PLC, whose reaction only a person can observe."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from service.alarms.lifecycle import Alarm
from service.errors import ConflictError
from service.runtime.acceptance.report import Check, Event, WitnessedTest
from service.storage.records import AuditEntry

_MAX_UNANSWERED_EVENTS = 5  # a loose cable can raise hundreds of faults
_EXPECTED_REACTIONS: dict[str, str] = {
    "blind": "the PLC stopped the line",
    "bits": "the PLC showed each bit",
}
_INSTRUCTIONS: dict[WitnessedTest, str] = {
    "blind": "cover the lens until the fault rises, then uncover it",
    "bits": "run the test mode to its end, and watch the PLC",
}
_ANSWERS = {True: "yes", False: "no", None: "not seen"}


class EndedEvent(NamedTuple):
    event: Event
    end_time: datetime


def list_blind_events(alarms: Iterable[Alarm]) -> list[EndedEvent]:
    events = []
    for alarm in alarms:
        if alarm.kind == "cannot_see" and alarm.cleared_at:
            duration_s = (alarm.cleared_at - alarm.raised_at).total_seconds()
            detail = f"the fault rose ({alarm.message}), and ended after {duration_s:.0f} s"
            event = Event(id=alarm.id, time=alarm.raised_at, detail=detail)
            events.append(EndedEvent(event, alarm.cleared_at))
    return events


def list_bit_events(entries: Iterable[AuditEntry]) -> list[EndedEvent]:
    """`entries` are those of the finished test modes."""
    return [
        EndedEvent(Event(id=entry.id, time=entry.time, detail="every bit was forced"), entry.time)
        for entry in entries
    ]


def evaluate_test(name: WitnessedTest, ended: list[EndedEvent], answers: list[AuditEntry]) -> Check:
    """The newest event that has an answer decides. Both lists are newest first."""
    answered = dict[int, Event]()
    for entry in reversed(answers):
        facts = entry.facts or {}
        if name in facts and (event := _find_answered_event(entry, ended)):
            earlier = answered.get(event.id)
            is_corrected = bool(earlier and (earlier.corrected or earlier.passed != facts[name]))
            answer = {"passed": facts[name], "witness": entry.actor, "corrected": is_corrected}
            answered[event.id] = event.model_copy(update=answer)
    unanswered = [event for event, _ in ended if event.id not in answered]
    events = [*answered.values(), *unanswered[:_MAX_UNANSWERED_EVENTS]]
    events.sort(key=lambda event: event.id, reverse=True)
    if not events:
        return Check(name=name, detail=_INSTRUCTIONS[name])
    decisive = next((event for event in events if event.passed is not None), events[0])
    detail = f"{_format_time(decisive)}: {decisive.detail}"
    if decisive.passed is not None:
        detail += f"; {_EXPECTED_REACTIONS[name]}: {_ANSWERS[decisive.passed]} ({decisive.witness})"
    awaits_witness = not decisive.passed and events[0].passed is None
    return Check(
        name=name,
        passed=decisive.passed,
        detail=detail,
        awaits_witness=awaits_witness,
        events=events,
    )


def describe_answer(
    check: Check, event_id: int | None, passed: bool | None
) -> tuple[str, dict[str, Any]]:
    """Returns the detail and facts of an answer's audit entry. The default event is the newest."""
    if not check.events:
        raise ConflictError(f"that test has not run yet: {check.detail}")
    event = next((event for event in check.events if event_id in (None, event.id)), None)
    if event is None:
        raise ConflictError(f"event {event_id} is none of this run's {check.name} tests")
    detail = f"{_EXPECTED_REACTIONS[check.name]} at {_format_time(event)}: {_ANSWERS[passed]}"
    stored_event = event.model_dump(mode="json", include={"id", "time", "detail"})
    return detail, {check.name: passed, "event": stored_event}


def _find_answered_event(answer: AuditEntry, ended: list[EndedEvent]) -> Event | None:
    if stored_event := (answer.facts or {}).get("event"):
        return Event(**stored_event)
    # An answer of release 0.2 names no event, and was about the last one before it.
    return next((event for event, end_time in ended if end_time <= answer.time), None)


def _format_time(event: Event) -> str:
    return f"{event.time:%Y-%m-%d %H:%M:%S} UTC"
