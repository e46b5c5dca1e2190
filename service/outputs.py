"""Starts the protocols and notifiers that run beside the HTTP server, each in its own thread."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from service.config.plant import Audience, Plant
from service.errors import SetupError, StoreError
from service.notifications.dispatcher import NotificationDispatcher
from service.notifications.webhook import WebhookSender
from service.protocols.ethernet_ip import EtherNetIpClient
from service.protocols.mqtt import MqttService
from service.runtime.commands import LineInputs
from service.runtime.line import Line
from service.storage.line_registry import PlcAddress
from service.storage.store import Store
from service.storage.tokens import TokenStore

_EVIDENCE_TIMEOUT_S = 3.0


def connect_plant(
    lines: list[Line],
    addresses: dict[str, PlcAddress],
    plant: Plant,
    host: str,
    store: Store,
    tokens: TokenStore,
    exit_stack: ExitStack,
) -> None:
    """Starts MQTT, the webhook, EtherNet/IP and OPC UA as configured. `exit_stack` closes them."""
    endpoints = [(line.feed, LineInputs(line)) for line in lines]
    if plant.mqtt and lines:
        with translate_secret_errors("mqtt"):
            mqtt = MqttService(endpoints, plant.mqtt)
        exit_stack.callback(mqtt.close)
        store.outbox.start_delivery("mqtt", mqtt.send_alarm)
    if plant.webhook:
        with translate_secret_errors("webhook"):
            store.outbox.start_delivery("webhook", WebhookSender(plant.webhook).send_alarm)
    for feed, commands in endpoints:
        if controller := plant.ethernet_ip.get(feed.id):
            client = EtherNetIpClient(feed, commands, addresses[feed.id].code, controller)
            exit_stack.callback(client.close)
    if plant.opcua:
        # asyncua takes most of a second to import.
        from service.protocols.opcua.server import OpcUaService

        with translate_secret_errors("opcua"):
            opcua = OpcUaService(endpoints, host, plant.opcua, tokens, store.directory)
        exit_stack.callback(opcua.close)


def start_notifications(
    lines: list[Line], plant: Plant, store: Store, base_url: str, exit_stack: ExitStack
) -> None:
    """Starts notifying the plant file's recipients, with links to the dashboard at `base_url`."""
    records = {line.config.id: line.records for line in lines}

    def load_evidence(line_id: str, alarm_id: int) -> bytes | None:
        """Returns None if the database fails or hangs, so that the message is sent anyway."""
        images: list[bytes | None] = [None]

        def read_image() -> None:
            with suppress(StoreError):
                images[0] = records[line_id].get_evidence(alarm_id)

        if line_id in records:
            thread = threading.Thread(target=read_image, name="evidence", daemon=True)
            thread.start()
            thread.join(_EVIDENCE_TIMEOUT_S)
        return images[0]

    audiences: dict[str, Audience] = {}
    if plant.webhook and plant.webhook.send == "new":
        audiences["webhook"] = plant.webhook
    for name, recipient in plant.notify.items():
        # Apprise imports over a hundred plugins.
        from service.notifications.apprise_notifier import MAX_BACKOFF_S, create_senders

        with translate_secret_errors(f"notify.{name}"):
            senders = create_senders(recipient, load_evidence)
        destination = f"to {name}"  # stored with each pending message
        store.outbox.start_group_delivery(destination, senders, MAX_BACKOFF_S)
        audiences[destination] = recipient
    if audiences:
        feeds = [line.feed for line in lines]
        exit_stack.callback(NotificationDispatcher(feeds, audiences, store.outbox, base_url).close)


@contextmanager
def translate_secret_errors(table_name: str) -> Iterator[None]:
    """Raises a SetupError that names the plant file's table if one of its secrets is invalid."""
    try:
        yield
    except (ssl.SSLError, ValueError) as error:
        raise SetupError(
            f"{table_name}: a certificate, key or secret in the plant file cannot be used: {error}"
        ) from error
