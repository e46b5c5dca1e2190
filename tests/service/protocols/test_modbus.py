"""Modbus unit addressing and host authorization."""

import asyncio
import re
import socket
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from service.config.line import load_line
from service.config.plant import Modbus
from service.protocols.modbus import ModbusService
from service.runtime.feed import Feed
from service.runtime.snapshot import Snapshot
from service.storage.line_registry import PlcAddress
from tests.support.serving import find_free_port, find_tool

LINE = load_line(Path(__file__).parents[2] / "support/stored/line.toml")
LINE_CODES = {1: 999_999_999, 2: 40_000, 3: 7}


def run_with_server(units, check_server):
    """Serves `units`, and calls `check_server` with the port and the list of acknowledged units."""
    port = find_free_port()
    acknowledged = []
    lines = [
        (
            Feed(Snapshot(replace(LINE, id=f"belt-{unit}"))),
            SimpleNamespace(acknowledge_all=lambda _, unit=unit: acknowledged.append(unit)),
            PlcAddress(unit=unit, code=LINE_CODES[unit]),
        )
        for unit in units
    ]

    async def run_server():
        settings = Modbus(port=port, write_addresses=["127.0.0.1"])
        server = ModbusService(lines, "127.0.0.1", settings, [])
        await server.serve_forever(background=True)
        try:
            await asyncio.to_thread(check_server, port, acknowledged)
        finally:
            await server.shutdown()

    asyncio.run(run_server())


def read_line_code(port, unit):
    options = f"-0 -1 -B -o 10 -p {port} -a {unit} -t 4:int -r 40 127.0.0.1".split()
    result = subprocess.run([find_tool("mbpoll"), *options], capture_output=True, text=True)
    return int(match[1]) if (match := re.search(r"\[40\]:\s+(\d+)", result.stdout)) else None


def send_request(connection, unit, function_code, register, value):
    """Returns the exception code, or None for success."""
    connection.sendall(struct.pack(">HHHBBHH", 77, 0, 6, unit, function_code, register, value))
    response = connection.recv(99)
    assert (response[1], response[6], response[7] & 0x7F) == (77, unit, function_code)
    return response[8] if response[7] & 0x80 else None


def test_single_line_serves_unit_255_and_rejects_broadcast_writes():
    def check_server(port, acknowledged):
        assert [read_line_code(port, unit) for unit in (1, 255, 2)] == [
            LINE_CODES[1],
            LINE_CODES[1],
            None,
        ]
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            assert send_request(connection, 0, 3, 0, 2) is None
            assert send_request(connection, 0, 6, 100, 1) == 1
            assert acknowledged == []
            assert [send_request(connection, unit, 6, 100, 1) for unit in (255, 1)] == [None, None]
            assert acknowledged == [1]
            # "Force listen only" would disable all responses.
            assert send_request(connection, 1, 8, 4, 0) == 1

    run_with_server([1], check_server)


def test_unassigned_unit_reaches_no_line():
    def check_server(port, acknowledged):
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            for unit in {0, 1, 2, 3, 255} - set(units):
                assert send_request(connection, unit, 3, 0, 2) == 11
                assert send_request(connection, unit, 6, 100, 1) == 11
        assert [read_line_code(port, unit) for unit in units] == [
            LINE_CODES[unit] for unit in units
        ]
        assert not acknowledged

    for units in [3, 1], [2]:
        run_with_server(units, check_server)


def test_unlisted_hosts_are_disconnected_and_evict_no_connection(monkeypatch):
    def check_server(port, _):
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            for _ in range(150):
                with socket.create_connection(
                    ("127.0.0.1", port), 60, ("127.0.0.9", 0)
                ) as unlisted:
                    assert unlisted.recv(1) == b""
            assert send_request(connection, 1, 3, 0, 2) is None

    monkeypatch.setattr("service.protocols.modbus.is_loopback", lambda host: False)
    run_with_server([1], check_server)
