"""Sends the outbox's messages to one recipient, with retries."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

# Takes a line ID and a JSON message, and returns once the receiver has accepted the message.
Sender = Callable[[str, str], None]
_POLL_INTERVAL_S = 0.2
# The back-off of rejected messages doubles between these.
_MIN_REJECTED_BACKOFF_S = 1.0
_MAX_REJECTED_BACKOFF_S = 60.0
_log = logging.getLogger(__name__)


class MessageRejectedError(Exception):
    """Raised by a `Sender` if the receiver rejects this message but may accept others."""


@dataclass(eq=False)
class Message:
    id: int
    destination: str
    line_id: str
    text: str
    action: str
    alarm_id: int  # 0 if it concerns no alarm
    delivered_to: set[str] = field(default_factory=set)  # recipients' names
    send_after_s: float = 0.0  # monotonic time


@dataclass
class Delivery:
    """Sends messages in order, with exponential back-off while the recipient is unavailable.

    A rejected message does not block those of other alarms, but the messages of one alarm never
    arrive out of order.
    """

    name: str  # for the log
    send: Sender
    list_messages: Callable[[], list[Message]]  # those that the recipient lacks, oldest first
    mark_delivered: Callable[[Message], None]
    max_backoff_s: float
    _rejected: set[Message] = field(default_factory=set)
    _rejected_backoff_s: float = 0.0
    _retry_rejected_at_s: float = 0.0

    def run_loop(self, closing: threading.Event) -> None:
        backoff_s = 0.0
        retry_at_s = 0.0
        newest_id = 0
        while not closing.wait(_POLL_INTERVAL_S):
            messages = self.list_messages()
            # A new message does not wait for the back-off: the recipient may have recovered.
            if not messages or (messages[-1].id <= newest_id and time.monotonic() < retry_at_s):
                continue
            newest_id = messages[-1].id
            try:
                self._send_messages(messages)
                backoff_s = 0.0
            except Exception as error:
                if not backoff_s:  # only the first failure of a series is logged
                    _log.warning("%s: alarms wait to be sent: %s", self.name, error)
                backoff_s = min(2 * (backoff_s or _POLL_INTERVAL_S), self.max_backoff_s)
            retry_at_s = time.monotonic() + backoff_s

    def _send_messages(self, messages: list[Message]) -> None:
        self._rejected.intersection_update(messages)
        if not self._rejected:
            self._schedule_retry(_MIN_REJECTED_BACKOFF_S)
        for new_message in [message for message in messages if message not in self._rejected]:
            for message in *self._list_rejected_predecessors(new_message), new_message:
                self._try_send(message)
        if time.monotonic() > self._retry_rejected_at_s:
            for message in [message for message in messages if message in self._rejected]:
                self._try_send(message)
            self._schedule_retry(min(2 * self._rejected_backoff_s, _MAX_REJECTED_BACKOFF_S))

    def _schedule_retry(self, backoff_s: float) -> None:
        self._rejected_backoff_s = backoff_s
        self._retry_rejected_at_s = time.monotonic() + backoff_s

    def _list_rejected_predecessors(self, message: Message) -> list[Message]:
        predecessors = (
            other
            for other in self._rejected
            if (other.line_id, other.alarm_id) == (message.line_id, message.alarm_id)
            and other.id < message.id
        )
        return sorted(predecessors, key=lambda other: other.id)

    def _try_send(self, message: Message) -> None:
        try:
            self.send(message.line_id, message.text)
        except MessageRejectedError as error:
            if message not in self._rejected:
                subject = f"a message about alarm {message.alarm_id} of {message.line_id}"
                subject = subject if message.alarm_id else "a report"
                _log.warning("%s: %s was refused: %s", self.name, subject, error)
            self._rejected.add(message)
            return
        # A message has the alarm's full state, so it supersedes the rejected ones before it.
        for finished in *self._list_rejected_predecessors(message), message:
            self.mark_delivered(finished)
            self._rejected.discard(finished)
