"""Alarms and their life cycle, after ISA-18.2."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field, computed_field

from service.config.wording import join_words
from service.errors import ConflictError
from service.rules.conditions import Condition, Topic

MAX_SHELVING_DURATION = timedelta(days=1)
_MAX_ENDED_ALARMS = 200
_MAX_EARLIER_MESSAGES = 8
_NUMBER = re.compile(r"[\d.]+")
_RESUMPTION_TIMEOUT = timedelta(minutes=10)
State = Literal["unacknowledged", "acknowledged", "returned", "shelved", "normal"]


class Alarm(Condition, frozen=True):
    id: int
    raised_at: datetime
    cleared_at: datetime | None = None
    acknowledged_at: datetime | None = None
    acknowledged_by: str | None = None
    shelved_until: datetime | None = None
    earlier_messages: tuple[str, ...] = Field(
        default=(), description="An active fault's earlier causes. They join `message` at its end."
    )

    @computed_field(description="Its condition holds.")  # type: ignore[prop-decorator]
    @property
    def active(self) -> bool:
        return self.cleared_at is None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def acknowledged(self) -> bool:
        return self.acknowledged_at is not None

    @computed_field(description="It sets its PLC bit: wear latches until acknowledged and gone.")  # type: ignore[prop-decorator]
    @property
    def standing(self) -> bool:
        return self.active or (self.severity != "fault" and not self.acknowledged)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def state(self) -> State:
        if not self.standing:
            return "normal"
        if self.shelved_until:
            return "shelved"
        if not self.active:
            return "returned"
        return "acknowledged" if self.acknowledged else "unacknowledged"


def sort_by_severity(alarms: tuple[Alarm, ...]) -> list[Alarm]:
    """Within a severity, active alarms come first."""
    severities = "alarm", "fault", "warning"
    return sorted(alarms, key=lambda alarm: (severities.index(alarm.severity), not alarm.active))


def list_messages(alarms: Sequence[Alarm]) -> list[str]:
    """Returns what holds now, the most severe first, and then what only awaits acknowledgement."""
    ordered = sort_by_severity(tuple(alarms))
    messages = list(dict.fromkeys(alarm.message for alarm in ordered if alarm.active))
    for severity in "alarm", "warning":
        if returned := [a for a in ordered if a.severity == severity and not a.active]:
            messages.append(describe_returned_alarms(returned))
    return messages


def describe_returned_alarms(alarms: Sequence[Alarm]) -> str:
    """Names `alarms` of one severity by their kinds, since their messages are no longer true."""
    kinds = join_words(list(dict.fromkeys(alarm.kind.replace("_", " ") for alarm in alarms)))
    noun = alarms[0].severity
    subject = f"{noun} for {kinds} is" if len(alarms) == 1 else f"{noun}s for {kinds} are"
    return f"the {subject} over, but not acknowledged"


def _add_cause(messages: tuple[str, ...], message: str) -> tuple[str, ...]:
    """Appends `message`, unless one of `messages` differs from it only in its numbers."""
    is_known = _NUMBER.sub("", message) in (_NUMBER.sub("", other) for other in messages)
    return messages if is_known else (*messages, message)


def _revise_message(alarm: Alarm, condition: Condition) -> Alarm:
    """Returns `alarm` with the values of `condition`. A fault keeps each cause that it has had."""
    earlier = alarm.earlier_messages
    if alarm.severity == "fault" and len(_add_cause((alarm.message,), condition.message)) > 1:
        earlier = _add_cause(earlier, alarm.message)[:_MAX_EARLIER_MESSAGES]
    return alarm.model_copy(update=vars(condition) | {"earlier_messages": earlier})


Action = Literal["raised", "cleared", "identified", "acknowledged", "shelved", "unshelved"]


@dataclass(frozen=True)
class AlarmChange:
    action: Action
    alarm: Alarm
    actor: str = "pinpitch"
    comment: str = ""


class AlarmManager:
    """Owns the alarms of one line that set a PLC bit: active ones, and latched ones."""

    def __init__(self, alarms: list[Alarm], next_id: int) -> None:
        self._latched = {alarm.topic: alarm for alarm in alarms}
        self._ended = deque[Alarm](maxlen=_MAX_ENDED_ALARMS)  # the database may not have these yet
        self._next_id = next_id
        self._resumable = dict[Topic, tuple[Alarm, datetime]]()  # with the time of the withdrawal

    @property
    def current(self) -> tuple[Alarm, ...]:
        return tuple(self._latched.values())

    @property
    def recent(self) -> dict[int, Alarm]:
        """These alarms and the latest that have ended, by ID."""
        return {alarm.id: alarm for alarm in (*self._ended, *self.current)}

    def update_alarms(
        self, conditions: list[Condition], unknown_kinds: set[str], now: datetime
    ) -> list[AlarmChange]:
        """Raises an alarm for each new condition, and clears those whose condition has ended.

        Alarms of `unknown_kinds` stay as they are.
        """
        holding = {condition.topic: condition for condition in conditions}
        changes = []
        for topic, condition in holding.items():
            alarm = self._latched.get(topic) or self._pop_resumable(topic, now)
            action = None
            unidentified = (*topic[:2], None)
            if alarm is None and unidentified not in holding and unidentified in self._latched:
                alarm, action = self._latched.pop(unidentified), "identified"
            if alarm is None:
                alarm = Alarm(**vars(condition), id=self._next_id, raised_at=now)
                self._next_id += 1
                changes.append(self._apply_change("raised", alarm))
            elif not alarm.active:
                changes.append(
                    self._apply_change("raised", alarm, **vars(condition), cleared_at=None)
                )
            elif action or (condition.link is not None and alarm.link is None):
                changes.append(self._apply_change("identified", alarm, **vars(condition)))
            elif alarm.message != condition.message:
                self._latched[topic] = _revise_message(alarm, condition)
        for alarm in self.current:
            until = alarm.shelved_until  # lies too far ahead if the clock has been set back
            if until and not now < until <= now + MAX_SHELVING_DURATION + timedelta(minutes=1):
                changes.append(self._apply_change("unshelved", alarm, shelved_until=None))
        for alarm in self.current:
            if alarm.active and alarm.topic not in holding and alarm.kind not in unknown_kinds:
                changes.append(self.clear_alarm(alarm, now))
        return changes

    def set_link(self, alarm: Alarm, renumbered: Condition) -> AlarmChange:
        """Gives `alarm` the link number, distance and message of `renumbered`.

        The message of a link that has been taken out keeps the number that it last had.
        """
        fields = vars(renumbered)
        if renumbered.link is None and alarm.link is not None:
            name = f"link {alarm.link}"
            fields = fields | {"message": alarm.message.replace(name, f"the former {name}", 1)}
        return self._apply_change("identified", alarm, **fields)

    def clear_alarm(self, alarm: Alarm, now: datetime) -> AlarmChange:
        message = "; then ".join(_add_cause(alarm.earlier_messages, alarm.message))
        return self._apply_change(
            "cleared", alarm, cleared_at=now, message=message, earlier_messages=()
        )

    def move_alarm(self, alarm: Alarm, condition: Condition, now: datetime) -> list[AlarmChange]:
        """Moves `alarm` to the link of `condition`, where it replaces any alarm of the same topic."""
        changes = []
        del self._latched[alarm.topic]
        if earlier := self._latched.get(condition.topic):
            earlier = earlier.model_copy(update={"cleared_at": earlier.cleared_at or now})
            comment = f"it goes on as alarm {alarm.id}"
            changes.append(
                self.acknowledge_alarm(earlier, "pinpitch", comment, now)
                or self._apply_change("cleared", earlier)
            )
        fields = condition.model_dump(include=set(Condition.model_fields))
        return [*changes, self._apply_change("identified", alarm, **fields)]

    def resume_alarms(self, ended: Iterable[Alarm], now: datetime) -> list[AlarmChange]:
        """Takes the alarms that a withdrawn entry had `ended`.

        One whose condition returns goes on with its ID, and so with its image and acknowledgement.
        If another alarm has taken its place, that one gets the acknowledgement.
        """
        changes = []
        for alarm in (self.recent.get(alarm.id, alarm) for alarm in ended):
            if (successor := self._latched.get(alarm.topic)) is None:
                self._resumable[alarm.topic] = alarm, now
            elif successor.active and alarm.acknowledged_by not in (None, "pinpitch"):
                comment = f"as alarm {alarm.id}"
                if change := self.acknowledge_alarm(
                    successor, alarm.acknowledged_by or "", comment, now
                ):
                    changes.append(change)
        return changes

    def acknowledge_alarm(
        self, alarm: Alarm, actor: str, comment: str, now: datetime
    ) -> AlarmChange | None:
        """Returns None if `alarm` has been acknowledged before."""
        if alarm.acknowledged:
            return None
        alarm = alarm.model_copy(update={"acknowledged_at": now, "acknowledged_by": actor})
        return self._store_change(AlarmChange("acknowledged", alarm, actor, comment))

    def shelve_alarm(
        self, alarm: Alarm, until: datetime | None, actor: str, comment: str
    ) -> AlarmChange:
        if not alarm.standing:
            raise ConflictError(f"alarm {alarm.id} is over, so there is nothing to shelve")
        alarm = alarm.model_copy(update={"shelved_until": until})
        return self._store_change(
            AlarmChange("shelved" if until else "unshelved", alarm, actor, comment)
        )

    def _pop_resumable(self, topic: Topic, now: datetime) -> Alarm | None:
        if topic not in self._resumable:
            return None
        alarm, since = self._resumable.pop(topic)
        return alarm if not alarm.active and abs(now - since) < _RESUMPTION_TIMEOUT else None

    def _apply_change(self, action: Action, alarm: Alarm, **fields: object) -> AlarmChange:
        return self._store_change(AlarmChange(action, alarm.model_copy(update=fields)))

    def _store_change(self, change: AlarmChange) -> AlarmChange:
        alarm = change.alarm
        if alarm.standing:
            self._latched[alarm.topic] = alarm
            return change
        self._ended.append(alarm)
        if alarm.topic in self._latched and self._latched[alarm.topic].id == alarm.id:
            del self._latched[alarm.topic]
        return change
