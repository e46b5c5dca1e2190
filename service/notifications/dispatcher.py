"""Decides when to notify people and maintenance systems: new alarms, reminders, weekly reports.

The time of each notification is stored in the same transaction as its message, so a restart sends
nothing twice.
"""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from service.alarms.lifecycle import Alarm, list_messages, sort_by_severity
from service.config.plant import Audience, Recipient
from service.runtime.advice import build_advice
from service.runtime.feed import Feed
from service.runtime.snapshot import Snapshot
from service.storage.outbox import NotificationLog, Outbox

_POLL_INTERVAL_S = 0.5
_BATCH_DELAY_S = 3.0  # for an alarm's image to be stored, and its joint's other alarms to rise
_FIRST_REPORT_DELAY_S = 120.0  # after startup, for the lines to have measurements
_REPORT_TIME = timedelta(hours=6)  # on Mondays, in the computer's time zone
_REPORT_STORE_KEY = ""  # a report belongs to no line


def get_alarm_key(alarm: Alarm) -> str:
    """Returns the alarm's stored key. It includes the time, as IDs can repeat after a restore."""
    return f"{alarm.id} {alarm.raised_at.timestamp():.0f}"


def select_due_alarms(
    alarms: Sequence[Alarm], notified_at: Mapping[str, datetime], audience: Audience, now: datetime
) -> tuple[str, list[Alarm]] | None:
    """Returns the action ("raised" or "reminder") and its alarms, most severe first, or None.

    `alarms` are one line's standing alarms, and `notified_at` is indexed by `get_alarm_key`.
    """

    def get_age_s(since: datetime) -> float:
        return abs((now - since).total_seconds())  # the clock may have been set back

    new_alarms = []
    ignored_alarms = []
    for alarm in sort_by_severity(tuple(alarms)):
        if alarm.severity not in audience.severities:
            continue
        if get_alarm_key(alarm) in notified_at:
            if not alarm.acknowledged and not alarm.shelved_until:
                ignored_alarms.append(alarm)
        elif alarm.severity != "fault" or get_age_s(alarm.raised_at) >= audience.fault_after_s:
            new_alarms.append(alarm)
    if any(
        alarm.severity == "fault" or get_age_s(alarm.raised_at) >= _BATCH_DELAY_S
        for alarm in new_alarms
    ):
        return "raised", new_alarms
    reminder_interval_s = 60 * audience.remind_min if isinstance(audience, Recipient) else 0
    ages_s = [get_age_s(notified_at[get_alarm_key(alarm)]) for alarm in ignored_alarms]
    if reminder_interval_s and max(ages_s, default=0) >= reminder_interval_s:
        return "reminder", ignored_alarms
    return None


class NotificationDispatcher:
    """Polls the lines' snapshots in its own thread, and queues due notifications in the outbox."""

    def __init__(
        self, feeds: Sequence[Feed], audiences: dict[str, Audience], outbox: Outbox, base_url: str
    ) -> None:
        """The keys of `audiences` are outbox destinations."""
        self._feeds = feeds
        self._audiences = audiences
        self._outbox = outbox
        self._base_url = base_url.rstrip("/")
        # Read once, so that no notification depends on the database being available.
        store_keys = [_REPORT_STORE_KEY, *(feed.snapshot.config.store_key for feed in feeds)]
        self._logs = {
            (destination, store_key): outbox.load_notification_log(destination, store_key)
            for destination in audiences
            for store_key in store_keys
        }
        self._first_report_at_s = time.monotonic() + _FIRST_REPORT_DELAY_S
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="notices", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)

    def _run_loop(self) -> None:
        while not self._closing.wait(_POLL_INTERVAL_S):
            for destination, audience in self._audiences.items():
                self._notify_destination(destination, audience, datetime.now(UTC))

    def _notify_destination(self, destination: str, audience: Audience, now: datetime) -> None:
        snapshots = [feed.snapshot for feed in self._feeds if audience.is_subscribed_to(feed.id)]
        for snapshot in snapshots:
            log = self._logs[destination, snapshot.config.store_key]
            if due := select_due_alarms(snapshot.alarms, log.notified_at, audience, now):
                action, alarms = due
                for key in log.notified_at.keys() - map(get_alarm_key, snapshot.alarms):
                    del log.notified_at[key]
                log.notified_at |= dict.fromkeys(map(get_alarm_key, alarms), now)
                self._enqueue_message(log, self._build_message(snapshot, action, alarms, now))
        wants_report = isinstance(audience, Recipient) and audience.weekly
        if wants_report and time.monotonic() > self._first_report_at_s:
            log = self._logs[destination, _REPORT_STORE_KEY]
            week = f"{now.astimezone() - _REPORT_TIME:%G-W%V}"
            if week not in log.notified_at:
                log.notified_at = {week: now}
                summaries = [self._summarize_line(snapshot) for snapshot in snapshots]
                message = {"line": "", "action": "weekly", "week": week, "lines": summaries}
                self._enqueue_message(log, message)

    def _enqueue_message(self, log: NotificationLog, message: dict[str, Any]) -> None:
        self._outbox.enqueue_notification(log, message["line"], json.dumps(message))

    def _describe_line(self, snapshot: Snapshot, page: str) -> dict[str, Any]:
        config = snapshot.config
        return {
            "line": config.id,
            "asset": config.file.chain.asset,
            "simulated": config.simulated,
            "url": f"{self._base_url}/dashboard/#/lines/{quote(config.id)}/{page}",
        }

    def _build_message(
        self, snapshot: Snapshot, action: str, alarms: list[Alarm], now: datetime
    ) -> dict[str, Any]:
        serialized_alarms = [alarm.model_dump(mode="json") for alarm in alarms]
        return self._describe_line(snapshot, "alarms") | {
            "event": str(uuid4()),
            "time": now.isoformat(),
            "actor": "pinpitch",
            "action": action,
            "comment": "",
            "alarm": serialized_alarms[0],
            "alarms": serialized_alarms,
        }

    def _summarize_line(self, snapshot: Snapshot) -> dict[str, Any]:
        signals = snapshot.compute_signals()
        wear = snapshot.chain.wear
        return self._describe_line(snapshot, "report") | {
            "state": signals.state,
            "elongation_pct": wear.elongation_pct if wear else None,
            "seen": bool(signals.valid),
            "limit_pct": snapshot.config.file.limits.alarm_pct,
            "days_left": signals.days_left,
            "run_h": snapshot.chain.run_s / 3600,
            "messages": list_messages(snapshot.alarms),
            "advice": build_advice(snapshot, signals).text,
        }
