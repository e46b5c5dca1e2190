"""MQTT: each line's retained state, its alarms, and its `running` input."""

import json
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from service.config.plant import Mqtt
from service.protocols.inputs import Inputs
from service.protocols.mqtt_connection import BrokerConnection
from service.runtime.feed import Feed
from service.runtime.signals import BOOLEANS, Signals

_POLL_INTERVAL_S = 0.1
_REPUBLISH_INTERVAL_S = 1.0
# A change of one of these is published at once.
_DISCRETE_SIGNALS = {*BOOLEANS, "alarm_bits", "more_alarm_bits", "test_step"}


class MqttService:
    """Publishes the lines' states from its own thread.

    Each line has its own connection, because a connection has only one last will, and every
    retained state with `ok` or `permit` set must be replaced if the service dies.
    """

    def __init__(self, lines: Sequence[tuple[Feed, Inputs]], settings: Mqtt) -> None:
        self._closing = threading.Event()
        self._connections = {
            feed.id: (feed, BrokerConnection(settings, feed.id, _encode_last_will(feed), inputs))
            for feed, inputs in lines
        }
        self._thread = threading.Thread(target=self._publish_states, name="mqtt", daemon=True)
        self._thread.start()

    def send_alarm(self, line_id: str, message: str) -> None:
        """Returns once the broker has accepted it. `line_id` may be a line no longer served."""
        _, connection = self._connections.get(line_id) or next(iter(self._connections.values()))
        connection.publish_alarm(line_id, message)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        for feed, connection in self._connections.values():
            connection.publish_state(_encode_last_will(feed))
            connection.close()

    def _publish_states(self) -> None:
        published: dict[str, tuple[dict[str, int], float]] = {}  # values and time, by line ID
        while not self._closing.wait(_POLL_INTERVAL_S):
            for line_id, (feed, connection) in self._connections.items():
                connection.negotiate_version()
                signals = feed.get_signals()
                values = signals.model_dump(include=_DISCRETE_SIGNALS)
                previous_values, published_at_s = published.get(line_id, ({}, 0.0))
                is_due = time.monotonic() - published_at_s >= _REPUBLISH_INTERVAL_S
                if connection.is_connected and (is_due or values != previous_values):
                    # Only QoS 1 reveals a denial. It is used once, since the client repeats such
                    # a message after a reconnection, when the state is stale.
                    qos = int(line_id not in published)
                    connection.publish_state(_encode_state(signals, online=True), qos)
                    published[line_id] = values, time.monotonic()


def _encode_last_will(feed: Feed) -> str:
    return _encode_state(feed.snapshot.get_offline_signals(), online=False)


def _encode_state(signals: Signals, online: bool) -> str:
    timestamp = datetime.now(UTC).isoformat() if online else None
    return json.dumps({"online": online, "time": timestamp, **dict(signals)})
