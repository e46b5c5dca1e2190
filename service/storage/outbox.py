"""The queue of outgoing messages.

Messages are sent from memory, so a database outage delays none. Each is also committed with its
alarm until every recipient has it, so a restart loses none.
"""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count

from sqlalchemy import Connection, select

from service.storage.database import Database, Write
from service.storage.delivery import Delivery, Message, Sender
from service.storage.schema import notices, outbox

_DEFAULT_MAX_BACKOFF_S = 5.0
# A message waits this long for its transaction. By then the journal has the alarm instead.
_WRITE_TIMEOUT_S = 1.0
_CLOSE_TIMEOUT_S = 1.0
# Such a message replaces an unsent one of its line, which bounds an invalid mailbox's backlog.
_PERIODIC_ACTIONS = "reminder", "weekly"
_DELIVERED_KEY = "delivered_to"  # in the stored JSON of a message that only some recipients have


@dataclass
class NotificationLog:
    """When `destination` was last notified of each alarm of one line, or of a weekly report."""

    destination: str
    store_key: str
    notified_at: dict[str, datetime]


class Outbox:
    """Thread-safe."""

    def __init__(self, database: Database, destinations: Collection[str]) -> None:
        """`destinations` receive every alarm change."""
        self._database = database
        self._destinations = destinations
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []
        self._recipients: dict[str, set[str]] = {}  # by destination
        self._pending = defaultdict[str, dict[int, Message]](dict)  # by destination and ID
        rows = database.read_rows(select(outbox).order_by(outbox.c.id))
        for row in rows:
            self._add_message(row["id"], row["destination"], row["line"], row["message"])
        self._message_ids = count(rows[-1]["id"] + 1 if rows else 1)

    def start_delivery(self, destination: str, send: Sender) -> None:
        """Starts a thread that sends `destination`'s messages in order, each at least once."""
        self.start_group_delivery(destination, {"": send}, _DEFAULT_MAX_BACKOFF_S)

    def start_group_delivery(
        self, destination: str, senders: Mapping[str, Sender], max_backoff_s: float
    ) -> None:
        """Like `start_delivery`, with a thread and a back-off for each recipient in `senders`."""
        with self._lock:
            self._recipients[destination] = set(senders)
            for message in list(self._pending[destination].values()):
                if senders and message.delivered_to >= senders.keys():  # the others were removed
                    self._remove_message(message)
        for recipient, send in senders.items():
            delivery = Delivery(
                f"{destination} ({recipient})" if recipient else destination,
                send,
                partial(self._list_messages, destination, recipient),
                partial(self._mark_delivered, recipient),
                max_backoff_s,
            )
            thread = threading.Thread(
                target=delivery.run_loop, args=(self._closing,), name=destination, daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def enqueue_alarm_change(self, line_id: str, text: str) -> Write:
        """Queues `text` for each destination that receives every alarm change.

        Returns the write that stores it, which belongs in the alarm's transaction.
        """
        return self._enqueue_messages(self._destinations, line_id, text)

    def load_notification_log(self, destination: str, store_key: str) -> NotificationLog:
        query = select(notices).filter_by(destination=destination, line=store_key)
        times = rows[0]["told"] if (rows := self._database.read_rows(query)) else {}
        notified_at = {key: datetime.fromisoformat(text) for key, text in times.items()}
        return NotificationLog(destination, store_key, notified_at)

    def enqueue_notification(self, log: NotificationLog, line_id: str, text: str) -> None:
        """Queues `text` for `log.destination`, and saves `log` in the same transaction."""
        primary_key = {"destination": log.destination, "line": log.store_key}
        times = {key: timestamp.isoformat() for key, timestamp in log.notified_at.items()}
        store_message = self._enqueue_messages([log.destination], line_id, text)

        def write_rows(connection: Connection) -> None:
            connection.execute(notices.delete().filter_by(**primary_key))
            connection.execute(notices.insert(), {**primary_key, "told": times})
            store_message(connection)

        self._database.submit_write(write_rows)

    def count_pending(self) -> dict[str, int]:
        """Returns the number of messages that a recipient still lacks, by destination."""
        with self._lock:
            names = *self._destinations, *self._recipients
            return {name: len(self._pending[name]) for name in names}

    def close(self) -> None:
        self._closing.set()
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            thread.join(deadline_s - time.monotonic())

    def _add_message(self, message_id: int, destination: str, line_id: str, text: str) -> Message:
        content = json.loads(text)
        alarm_id = content.get("alarm", {}).get("id", 0)
        message = Message(message_id, destination, line_id, text, content.get("action"), alarm_id)
        message.delivered_to.update(content.get(_DELIVERED_KEY, ()))
        self._pending[destination][message_id] = message
        return message

    def _enqueue_messages(self, destinations: Collection[str], line_id: str, text: str) -> Write:
        with self._lock:
            messages = [
                self._add_message(next(self._message_ids), destination, line_id, text)
                for destination in destinations
            ]
            for message in messages:
                message.send_after_s = time.monotonic() + _WRITE_TIMEOUT_S
                if message.action in _PERIODIC_ACTIONS:
                    self._remove_predecessors(message)

        def write_messages(connection: Connection) -> None:
            for message in messages:
                self._write_message(message, connection)
                message.send_after_s = 0.0

        return write_messages

    def _remove_predecessors(self, message: Message) -> None:
        for other in list(self._pending[message.destination].values())[:-1]:
            if (other.line_id, other.action) == (message.line_id, message.action):
                self._remove_message(other)

    def _list_messages(self, destination: str, recipient: str) -> list[Message]:
        messages = []
        with self._lock:
            now_s = time.monotonic()
            for message in self._pending[destination].values():
                if message.send_after_s > now_s:
                    break
                if recipient not in message.delivered_to:
                    messages.append(message)
        return messages

    def _mark_delivered(self, recipient: str, message: Message) -> None:
        with self._lock:
            message.delivered_to.add(recipient)
            if message.delivered_to >= self._recipients[message.destination]:
                self._remove_message(message)
            else:
                self._database.submit_write(partial(self._write_message, message))

    def _remove_message(self, message: Message) -> None:
        self._pending[message.destination].pop(message.id, None)
        self._database.submit_write(partial(self._write_message, message))

    def _write_message(self, message: Message, connection: Connection) -> None:
        """Stores the message's current state, so the order of such writes is irrelevant."""
        with self._lock:
            is_pending = message.id in self._pending[message.destination]
            delivered_to = sorted(message.delivered_to)
        connection.execute(outbox.delete().filter_by(id=message.id))
        if is_pending:
            text = message.text
            if delivered_to:
                text = json.dumps(json.loads(text) | {_DELIVERED_KEY: delivered_to})
            row = {"id": message.id, "destination": message.destination, "line": message.line_id}
            connection.execute(outbox.insert(), row | {"message": text})
