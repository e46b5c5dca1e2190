"""EtherNet/IP: writes a line's signals to a tag of a Logix controller, and reads its inputs."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from pylogix import PLC
from pylogix.lgx_comm import Connection

from service.config.plant import Controller
from service.errors import ConflictError
from service.protocols.inputs import Inputs, Pulse, send_pulse
from service.runtime.feed import Feed
from service.runtime.signals import Signals

_POLL_INTERVAL_S = 0.05
_RETRY_INTERVAL_S = 1.0
_TIMEOUT_S = 1.0  # of one socket operation
_REPLY_TIMEOUT_S = 3.0  # of a reply that arrives in pieces
_DINT = 0xC4  # the CIP type code of a 32-bit integer
_HEADER_BYTES = 24  # of an encapsulation message; bytes 2 and 3 are the length of the rest
_INPUT_NAMES = "counter", "running", "acknowledge", "index"  # in the order of the inputs tag
_PULSES: tuple[Pulse, ...] = "acknowledge", "index"
_log = logging.getLogger(__name__)


class EtherNetIpClient:
    """Connects one line to its controller, in its own thread, and reconnects after any error."""

    def __init__(self, feed: Feed, inputs: Inputs, line_code: int, settings: Controller) -> None:
        self._feed = feed
        self._inputs = inputs
        self._line_code = line_code
        self._settings = settings
        self._closing = threading.Event()
        self._logged_error: str | None = None
        self._thread = threading.Thread(target=self._run_loop, name="ethernet_ip", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(5 * _TIMEOUT_S)

    def _run_loop(self) -> None:
        settings = self._settings
        host = settings.host
        while not self._closing.is_set():
            try:
                with PLC(host, settings.slot, _TIMEOUT_S, settings.micro800, settings.port) as plc:
                    plc.conn = _BoundedConnection(plc)
                    self._poll_controller(plc)
            except Exception as error:  # in pylogix, a malformed response can raise any type
                if str(error) != self._logged_error:
                    _log.warning("ethernet_ip: %s: %s", host, error, extra={"line": self._feed.id})
                self._logged_error = str(error)
                self._closing.wait(_RETRY_INTERVAL_S)

    def _poll_controller(self, plc: PLC) -> None:
        previous: dict[str, int] | None = None
        while not self._closing.wait(_POLL_INTERVAL_S):
            self._write_signals(plc, self._feed.get_signals())
            if tag := self._settings.inputs_tag:
                values = _unwrap_response(plc.Read(tag, len(_INPUT_NAMES)))
                current = dict(zip(_INPUT_NAMES, values, strict=True))
                self._apply_inputs(previous or current, current)
                previous = current
            self._logged_error = None
        self._write_signals(plc, self._feed.snapshot.get_offline_signals())

    def _write_signals(self, plc: PLC, signals: Signals) -> None:
        values = [self._line_code, *(value for _, value in signals)]
        _unwrap_response(plc.Write(self._settings.signals_tag, values, _DINT))

    def _apply_inputs(self, previous: dict[str, int], current: dict[str, int]) -> None:
        # A controller keeps its tags when its program stops, so `running` is only valid while
        # the program advances `counter`.
        if current["counter"] != previous["counter"]:
            self._inputs.set_running(current["running"] != 0)
        for pulse in _PULSES:
            if current[pulse] and not previous[pulse]:
                with suppress(ConflictError):
                    send_pulse(self._inputs, pulse, f"ethernet_ip {self._settings.host}")


class _BoundedConnection(Connection):  # type: ignore[misc]
    """pylogix's own receive loop never ends if the peer closes the socket in mid-reply."""

    def receive_data(self) -> bytes | None:
        """Returns one whole reply, or None on a socket error, at the stream's end or on timeout."""
        deadline_s = time.monotonic() + _REPLY_TIMEOUT_S
        reply = b""
        with suppress(OSError):
            while chunk := self.Socket.recv(_count_missing_bytes(reply)):
                reply += bytes(chunk)
                if not _count_missing_bytes(reply):
                    return reply
                if time.monotonic() > deadline_s:
                    break
        return None


def _count_missing_bytes(reply: bytes) -> int:
    payload_bytes = int.from_bytes(reply[2:4], "little") if len(reply) >= _HEADER_BYTES else 0
    return _HEADER_BYTES + payload_bytes - len(reply)


def _unwrap_response(response: Any) -> Any:
    """Returns the value of a pylogix response, or raises ConnectionError with its status."""
    if response.Status != "Success":
        raise ConnectionError(f"tag {response.TagName}: {response.Status}")
    return response.Value
