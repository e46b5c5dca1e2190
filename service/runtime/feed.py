"""What a line publishes. Outputs to the plant read this, and never the line itself."""

from collections import deque
from typing import NamedTuple

from pydantic import BaseModel

from service.runtime.signals import Signals
from service.runtime.snapshot import Snapshot


class Event(NamedTuple):
    number: int
    name: str
    content: BaseModel


class Feed:
    """Readers need no lock: the line's thread only replaces `snapshot` and appends events."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.id = snapshot.config.id
        self.snapshot = snapshot
        self._events = deque[Event](maxlen=1000)

    def get_signals(self) -> Signals:
        """Returns the signals for a PLC, including any that the test mode forces."""
        return self.snapshot.compute_outputs()

    def publish_event(self, name: str, content: BaseModel) -> None:
        self._events.append(Event(self.last_event_number + 1, name, content))

    @property
    def last_event_number(self) -> int:
        return self._events[-1].number if self._events else 0

    def get_events_after(self, number: int) -> list[Event]:
        if self.last_event_number <= number:
            return []
        return [event for event in self._events.copy() if event.number > number]
