"""The Modbus TCP server. Each line is one unit."""

import asyncio
import logging
import struct
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from pymodbus.constants import ExcCodes
from pymodbus.pdu import ModbusPdu, PDUexception
from pymodbus.server import ModbusTcpServer
from pymodbus.server.requesthandler import ServerRequestHandler
from pymodbus.simulator import DataType, SimData, SimDevice

from service.config.plant import Modbus, Networks, is_listed, is_loopback
from service.errors import ConflictError
from service.protocols.inputs import Inputs, Pulse, send_pulse
from service.runtime.feed import Feed
from service.runtime.signals import SIGNALS, Signals
from service.storage.line_registry import PlcAddress

MAP_VERSION = 1
TEST_INTEGER = -12345  # with TEST_FLOAT, a constant by which a PLC checks sign and word order
TEST_FLOAT = 123.456
LINE_CODE_REGISTER = 40
TEST_FLOAT_REGISTER = 48
ACKNOWLEDGE_REGISTER = 100
INDEX_PULSE_REGISTER = 101
RUNNING_REGISTER = 102
_BROADCAST_UNIT = 0  # a client with no unit configured sends this one or _DEFAULT_UNIT
_DEFAULT_UNIT = 255
_READ_FUNCTIONS = 3, 4
_WRITE_FUNCTIONS = 6, 16
_IDLE_TIMEOUT_S = 120.0  # a PLC that loses power never closes its connection
_MAX_LOGGED_HOSTS = 100
_client_host = ContextVar[str]("client_host")
_log = logging.getLogger(__name__)


def encode_registers(signals: Signals, line_code: int) -> list[int]:
    """Returns all read-only registers as unsigned 16-bit words. 32-bit values are high word first.

    They come from one `signals`, so the two words of a value are always consistent.
    """
    words = [MAP_VERSION, TEST_INTEGER]
    for name, value in signals:
        words += divmod(value, 2**16) if SIGNALS[name].wide else [value]
    words += [0] * (TEST_FLOAT_REGISTER - len(words))
    words[LINE_CODE_REGISTER : LINE_CODE_REGISTER + 2] = divmod(line_code, 2**16)
    words += struct.unpack(">2H", struct.pack(">f", TEST_FLOAT))
    return [word % 2**16 for word in words]  # two's complement for negative values


class _Connection(ServerRequestHandler):
    server: "ModbusService"
    host = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Closes an unlisted host's connection before it can evict another one."""
        peer = transport.get_extra_info("peername")  # None if it has already disconnected
        if peer and self.server.authorize_host(peer[0]):
            self.host = peer[0]
            super().connection_made(transport)
        else:
            transport.close()

    async def handle_request(self, pdu: ModbusPdu, addr: tuple[Any, ...] | None = None) -> None:
        if not self.transport:
            return
        if exception_code := self.server.validate_request(pdu, self.host):
            response = PDUexception(
                pdu.dev_id, pdu.function_code, exception_code, transaction_id=pdu.transaction_id
            )
            self.server_send(response, addr)
        else:
            _client_host.set(self.host)
            await super().handle_request(pdu, addr)


class ModbusService(ModbusTcpServer):
    """Loopback and `readers` may read. `settings.write_addresses` may read and write."""

    def __init__(
        self,
        lines: Sequence[tuple[Feed, Inputs, PlcAddress]],
        host: str,
        settings: Modbus,
        readers: Networks,
    ) -> None:
        self._readers = readers + settings.write_addresses
        self._writers = settings.write_addresses
        self._logged_hosts = set[str]()
        devices = []
        for feed, inputs, plc_address in lines:
            unit, code = plc_address.unit, plc_address.code
            assert unit
            _log.info("%s is Modbus unit %d, with line code %d", feed.id, unit, code)
            memory = [
                SimData(0, RUNNING_REGISTER, 0, DataType.REGISTERS),
                SimData(RUNNING_REGISTER, 1, 1, DataType.REGISTERS),
            ]
            action = partial(_handle_access, feed, inputs, code)
            devices.append(SimDevice(unit, memory, action=action))
        super().__init__(devices, address=(host, settings.port), max_silence=_IDLE_TIMEOUT_S)
        self._units = {device.id for device in devices}
        # With any other set of units, a PLC that names none could read the wrong conveyor.
        if self._units == {1}:
            self._units |= {_BROADCAST_UNIT, _DEFAULT_UNIT}
            context: Any = self.context
            # Both IDs share one memory, so that a rising edge is detected only once.
            context.devices[_DEFAULT_UNIT] = context.devices[1]

    def authorize_host(self, host: str) -> bool:
        """Returns whether `host` may connect, and logs the first refusal of each host."""
        if is_loopback(host) or is_listed(host, self._readers):
            return True
        if host not in self._logged_hosts and len(self._logged_hosts) < _MAX_LOGGED_HOSTS:
            self._logged_hosts.add(host)
            _log.warning("modbus: %s is refused: it is not in the plant file's plc.addresses", host)
        return False

    def validate_request(self, pdu: ModbusPdu, host: str) -> ExcCodes | None:
        """Returns the exception code with which to reject the request, or None to serve it."""
        if pdu.dev_id not in self._units:
            return ExcCodes.GATEWAY_NO_RESPONSE
        can_write = pdu.dev_id != _BROADCAST_UNIT and is_listed(host, self._writers)
        functions = _READ_FUNCTIONS + _WRITE_FUNCTIONS if can_write else _READ_FUNCTIONS
        return None if pdu.function_code in functions else ExcCodes.ILLEGAL_FUNCTION

    def is_full(self) -> bool:
        """Returns False, so that a PLC can always connect.

        At the limit, the connection that has been idle longest is evicted, listed hosts' last.
        """
        if super().is_full():
            peers: Iterable[Any] = self.active_connections.values()
            min(
                peers, key=lambda peer: (is_listed(peer.host, self._readers), peer.last_request)
            ).close()
        return False

    def callback_new_connection(self) -> ServerRequestHandler:
        return _Connection(self, None, None, None)


async def _handle_access(
    feed: Feed,
    inputs: Inputs,
    line_code: int,
    function_code: int,
    block_address: int,
    first_register: int,
    register_count: int,
    memory: list[int],
    new_values: list[int] | list[bool] | None,
) -> ExcCodes | None:
    """A unit's `SimDevice` action, which pymodbus calls before it reads or writes `memory`."""
    if new_values is None:
        words = encode_registers(feed.get_signals(), line_code)
        memory[: len(words)] = words
        return None
    if first_register < ACKNOWLEDGE_REGISTER:
        return ExcCodes.ILLEGAL_ADDRESS
    if set(new_values) - {0, 1}:
        return ExcCodes.ILLEGAL_VALUE
    levels = dict(enumerate(new_values, first_register))
    if RUNNING_REGISTER in levels:  # first, so that it applies even if a pulse is rejected
        inputs.set_running(bool(levels.pop(RUNNING_REGISTER)))
    rising_edges = [register for register, level in levels.items() if level > memory[register]]
    for register in rising_edges:
        pulse: Pulse = "acknowledge" if register == ACKNOWLEDGE_REGISTER else "index"
        try:
            await asyncio.to_thread(send_pulse, inputs, pulse, f"modbus {_client_host.get()}")
        except ConflictError:
            return ExcCodes.DEVICE_FAILURE
    return None
