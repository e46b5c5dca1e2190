"""One line's connection to the MQTT broker."""

import logging
import ssl

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from service.config.plant import Mqtt, read_secret
from service.protocols.inputs import Inputs
from service.storage.delivery import MessageRejectedError

_KEEPALIVE_S = 2  # a broker publishes the last will after 1.5 times this
_PUBLISH_TIMEOUT_S = 5.0
_MIN_RECONNECT_DELAY_S = 1
_MAX_RECONNECT_DELAY_S = 5
_UNSUPPORTED_VERSION_CODE = 0x84
# Some brokers close an MQTT 5 connection without a CONNACK, but so does one that is restarting.
_MAX_UNANSWERED_CONNECTS = 3
_RUNNING_PAYLOADS = {b"0": False, b"1": True}
_log = logging.getLogger(__name__)


class BrokerConnection:
    """Reconnects by itself. It prefers MQTT 5, since 3.1.1 acknowledges even a denied message."""

    def __init__(self, settings: Mqtt, line_id: str, last_will: str, inputs: Inputs) -> None:
        self._settings = settings
        self._line_id = line_id
        self._last_will = last_will
        self._inputs = inputs
        self._password = read_secret(settings.password_file) if settings.password_file else None
        self._ssl_context = None
        if settings.tls:
            self._ssl_context = ssl.create_default_context(cafile=settings.ca_file)
            if settings.certificate:
                self._ssl_context.load_cert_chain(settings.certificate, settings.key)
        self._logged_warnings = set[str]()  # since the last successful connection
        self._denials: dict[int, ReasonCode] = {}  # by message ID
        self._state_message_id: int | None = None
        self._unanswered_count = 0
        self._has_answered = False  # in the client's protocol version
        self._has_accepted_version_3 = False
        self._client = self._start_client(MQTTProtocolVersion.MQTTv5)

    @property
    def is_connected(self) -> bool:
        return self._has_answered and self._client.is_connected()

    def publish_state(self, state: str, qos: int = 0) -> None:
        topic = self._get_topic(self._line_id, "state")
        message_id = self._client.publish(topic, state, qos, retain=True).mid
        if qos:
            self._state_message_id = message_id
        elif self._state_message_id in self._denials:
            code = self._denials.pop(self._state_message_id)
            self._state_message_id = None
            self._warn_once(f"denies publishing to {topic}: {code}")

    def publish_alarm(self, line_id: str, message: str) -> None:
        """Raises MessageRejectedError if the broker denies it."""
        if not self.is_connected:
            raise ConnectionError("the broker is not connected")
        topic = self._get_topic(line_id, "alarm")
        delivery = self._client.publish(topic, message, qos=1)
        delivery.wait_for_publish(_PUBLISH_TIMEOUT_S)
        if not delivery.is_published():
            raise TimeoutError("the broker did not acknowledge")
        if (code := self._denials.pop(delivery.mid, None)) is not None:
            raise MessageRejectedError(f"the broker denies publishing to {topic}: {code}")

    def negotiate_version(self) -> None:
        """Switches between MQTT 5 and 3.1.1 while the broker accepts neither. Call it regularly."""
        if self._has_answered or self._unanswered_count < _MAX_UNANSWERED_CONNECTS:
            return
        self.close()
        self._unanswered_count = 0
        is_version_5 = self._client.protocol == MQTTProtocolVersion.MQTTv5
        self._client = self._start_client(
            MQTTProtocolVersion.MQTTv311 if is_version_5 else MQTTProtocolVersion.MQTTv5
        )

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def _get_topic(self, line_id: str, subtopic: str) -> str:
        return f"{self._settings.prefix}/{line_id}/{subtopic}"

    def _start_client(self, version: MQTTProtocolVersion) -> Client:
        settings = self._settings
        client = Client(CallbackAPIVersion.VERSION2, protocol=version)
        if self._ssl_context:
            client.tls_set_context(self._ssl_context)
        if settings.username:
            client.username_pw_set(settings.username, self._password)
        client.on_connect = self._on_connect
        client.on_disconnect = self._on_disconnect
        client.on_publish = self._on_publish
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message if settings.inputs else None
        client.on_connect_fail = lambda *_: self._warn_once(
            "cannot be reached, or its certificate is not trusted"
        )
        state_topic = self._get_topic(self._line_id, "state")
        client.will_set(state_topic, self._last_will, qos=1, retain=True)
        client.reconnect_delay_set(_MIN_RECONNECT_DELAY_S, _MAX_RECONNECT_DELAY_S)
        port = settings.port or (8883 if settings.tls else 1883)
        client.connect_async(settings.host, port, _KEEPALIVE_S)
        client.loop_start()
        return client

    def _warn_once(self, text: str) -> None:
        if text not in self._logged_warnings:
            self._logged_warnings.add(text)
            _log.warning("mqtt: %s %s", self._settings.host, text, extra={"line": self._line_id})

    def _on_connect(
        self, client: Client, _: object, __: object, code: ReasonCode, ___: object
    ) -> None:
        is_version_3 = client.protocol != MQTTProtocolVersion.MQTTv5
        # The broker may have been down during the MQTT 5 attempts, so they are repeated once.
        is_first_fallback = is_version_3 and not self._has_accepted_version_3
        self._has_accepted_version_3 |= is_version_3
        if code.value == _UNSUPPORTED_VERSION_CODE or is_first_fallback:
            self._has_answered = False
            self._unanswered_count = _MAX_UNANSWERED_CONNECTS
            return
        self._has_answered = True
        if code.is_failure:
            self._warn_once(f"refuses: {code}")
            return
        self._logged_warnings.clear()
        if is_version_3:
            self._warn_once("lacks MQTT 5, so it cannot report a message that it denies")
        if self._settings.inputs:
            client.subscribe(self._get_topic(self._line_id, "running"))

    def _on_disconnect(self, *_: object) -> None:
        self._unanswered_count += 1

    def _on_publish(
        self, _: Client, __: object, message_id: int, code: ReasonCode, ___: object
    ) -> None:
        if code.is_failure:
            self._denials[message_id] = code
        else:  # IDs wrap around
            self._denials.pop(message_id, None)

    def _on_subscribe(
        self, _: Client, __: object, ___: int, codes: list[ReasonCode], ____: object
    ) -> None:
        if codes[0].is_failure:
            topic = self._get_topic(self._line_id, "running")
            self._warn_once(f"denies subscribing to {topic}: {codes[0]}")

    def _on_message(self, _: Client, __: object, message: MQTTMessage) -> None:
        if message.retain:  # its age is unknown
            return
        if (running := _RUNNING_PAYLOADS.get(bytes(message.payload).strip())) is None:
            self._warn_once("sends a `running` that is neither 0 nor 1")
        else:
            self._inputs.set_running(running)
