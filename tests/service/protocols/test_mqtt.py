"""MQTT against Mosquitto with an access list, and against a broker that lacks MQTT 5."""

import json
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from select import select

import pytest

from service.config.plant import Mqtt
from service.protocols.mqtt import MqttService
from service.storage.store import open_store
from tests.service.protocols.line_files import create_feed
from tests.support.serving import TIMEOUT_S, find_free_port, find_tool, wait_until

ALARM = json.dumps({"alarm": {"id": 1}})
UNSUPPORTED_VERSION_CONNACK = b"\x20\x02\x00\x01"
VERSION_OFFSET = 9  # in a CONNECT packet whose length takes two bytes


@pytest.fixture
def broker(tmp_path):
    """Mosquitto's process, with its `port`. Its access list `acl` lets clients only read."""
    port = find_free_port()
    (tmp_path / "acl").write_text("topic read #\n")
    (tmp_path / "mosquitto.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nuser root\nacl_file {tmp_path}/acl\n"
    )
    command = [find_tool("mosquitto"), "-c", tmp_path / "mosquitto.conf"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert any(b"running" in line for line in process.stderr)
        process.port = port
        yield process
        process.kill()


@contextmanager
def deliver_alarm(directory, port):
    """Queues one alarm for the broker at `port`, and yields the outbox."""
    settings = Mqtt(host="127.0.0.1", port=port, tls=False)
    with (
        open_store(directory / "data", ["mqtt"]) as store,
        closing(MqttService([(create_feed(), None)], settings)) as mqtt,
    ):
        store.database.submit_write(store.outbox.enqueue_alarm_change("line", ALARM))
        store.outbox.start_delivery("mqtt", mqtt.send_alarm)
        yield store.outbox


def test_denied_publish_is_logged_and_repeated_until_it_is_allowed(tmp_path, broker, caplog):
    with deliver_alarm(tmp_path, broker.port) as outbox:
        for subtopic in "alarm", "state":
            warning = f"denies publishing to pinpitch/line/{subtopic}: Not authorized"
            wait_until(lambda warning=warning: warning in caplog.text)
        assert outbox.count_pending() == {"mqtt": 1}
        (tmp_path / "acl").write_text("topic readwrite #\n")
        broker.send_signal(signal.SIGHUP)
        wait_until(lambda: outbox.count_pending() == {"mqtt": 0})


def forward_only_version_3(listener, broker_port, refusal):
    """Answers MQTT 5 with `refusal`, and forwards older connections until `listener` is closed."""
    while True:
        try:
            client, _ = listener.accept()
        except OSError:
            return
        with suppress(OSError), client:
            if client.recv(4096, socket.MSG_PEEK)[VERSION_OFFSET] == 5:
                client.recv(4096)
                client.sendall(refusal)
                continue
            with socket.create_connection(("127.0.0.1", broker_port)) as server:
                peers = {client: server, server: client}
                while data := (source := select(list(peers), [], [])[0][0]).recv(4096):
                    peers[source].sendall(data)


@pytest.mark.parametrize("refusal", [UNSUPPORTED_VERSION_CONNACK, b""], ids=["CONNACK", "close"])
def test_broker_without_mqtt_5_is_still_served(tmp_path, broker, refusal, caplog, monkeypatch):
    monkeypatch.setattr("service.protocols.mqtt_connection._MAX_UNANSWERED_CONNECTS", 1)
    monkeypatch.setattr("service.protocols.mqtt_connection._MIN_RECONNECT_DELAY_S", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        arguments = listener, broker.port, refusal
        threading.Thread(target=forward_only_version_3, args=arguments, daemon=True).start()
        with deliver_alarm(tmp_path, listener.getsockname()[1]) as outbox:
            wait_until(lambda: outbox.count_pending() == {"mqtt": 0})
    assert "lacks MQTT 5" in caplog.text
