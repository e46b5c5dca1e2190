"""Simulated plant clients, as coroutines that run until cancelled, and process resource usage."""

import asyncio
import ctypes
import os
import socket
import struct
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import httpx
import numpy as np

from tests.support.serving import AUTH, TIMEOUT_S, TOKEN

MODBUS_READ = struct.pack(">HHHBBHH", 1, 0, 6, 1, 3, 0, 9)
MODBUS_RESPONSE_BYTES = 27
_SO_ATTACH_FILTER = 26
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))


def encode_request(url, path):
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    return f"GET {url.path}{path} HTTP/1.1\r\n{headers}\r\n".encode()


async def repeat_call(period_s, job):
    await asyncio.sleep(period_s * np.random.default_rng().random())
    while True:
        start_s = time.perf_counter()
        await job()
        await asyncio.sleep(max(start_s + period_s - time.perf_counter(), 0))


async def poll_port(port, message, read_response, round_trips_ms, rate_hz=10, reconnects=False):
    """Sends `message` at `rate_hz`, and appends each round-trip time to `round_trips_ms`."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def poll_once():
        nonlocal reader, writer
        start_s = time.perf_counter()
        if reconnects:
            writer.close()
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(message)
        await read_response(reader)
        round_trips_ms.append(1e3 * (time.perf_counter() - start_s))

    try:
        await repeat_call(1 / rate_hz, poll_once)
    finally:
        writer.close()


def poll_http(url, round_trips_ms, **options):
    async def read_response(reader):
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")

    return poll_port(url.port, encode_request(url, "plc"), read_response, round_trips_ms, **options)


def poll_modbus(port, round_trips_ms):
    return poll_port(
        port, MODBUS_READ, lambda reader: reader.readexactly(MODBUS_RESPONSE_BYTES), round_trips_ms
    )


async def poll_paths(url, period_s, paths):
    async with httpx.AsyncClient(
        base_url=url, headers=AUTH, timeout=TIMEOUT_S, trust_env=False
    ) as client:

        async def get_paths():
            for path in paths:
                (await client.get(path)).raise_for_status()

        await repeat_call(period_s, get_paths)


async def read_events(url):
    async with (
        httpx.AsyncClient(base_url=url, headers=AUTH, timeout=TIMEOUT_S, trust_env=False) as client,
        client.stream("GET", "events") as stream,
    ):
        async for _ in stream.raise_for_status().aiter_raw():
            pass
    raise AssertionError("the event stream ended")


async def abandon_connections(url, period_s):
    """Opens an event stream or sends a partial request, then drops all packets, as if unplugged."""
    messages = [encode_request(url, "events"), b"GET /api"]
    with ExitStack() as connections:

        async def abandon_connection():
            client = connections.enter_context(socket.create_connection(("127.0.0.1", url.port)))
            messages.reverse()
            client.sendall(messages[0])
            await asyncio.sleep(0.1)
            program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
            client.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

        await repeat_call(period_s, abandon_connection)


def create_plant_clients(service, modbus_port, round_trips_ms):
    """Returns 20 clients: PLCs, event streams, dashboards, a scraper and a failing network."""
    url = service.http.base_url
    dashboard = str(url).rstrip("/"), "frame.jpg?max_px=1024", "links", "alarms?standing=true"
    history = "laps?format=csv", "alarms", "audit", "trend", "forecast", "links/3/history"
    return [
        *(poll_http(url, round_trips_ms, reconnects=index < 2) for index in range(10)),
        *(poll_modbus(modbus_port, round_trips_ms) for _ in range(4)),
        *(read_events(url) for _ in range(2)),
        poll_paths(url, 1, dashboard),
        poll_paths(url, 5, history),
        poll_paths(url, 5, [f"{service.url}/metrics"]),
        abandon_connections(url, 5),
    ]


@asynccontextmanager
async def keep_running(clients):
    """Runs `clients` during the block. An error in any of them is raised from the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client) for client in clients]
        yield
        for task in tasks:
            task.cancel()


def run_clients_for(duration_s, clients):
    async def run_clients():
        async with keep_running(clients):
            await asyncio.sleep(duration_s)

    asyncio.run(run_clients())


def list_process_tree(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [pid, *(descendant for child in children for descendant in list_process_tree(child))]


def read_resident_mb(*pids):
    """Returns the memory without mapped files. A page that processes share counts once."""
    rows = [
        line.split()
        for pid in pids
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    ]
    return sum(int(row[1]) for row in rows if row[0] in ("Pss_Anon:", "Pss_Shmem:")) >> 10


def read_cpu_time_s(*pids):
    """Returns the CPU time of the processes, without that of TLSimu's producer thread."""
    stats = [file.read_text() for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/stat")]
    rows = [stat.rpartition(")")[2].split() for stat in stats if "(producer)" not in stat]
    return sum(int(row[11]) + int(row[12]) for row in rows) / os.sysconf("SC_CLK_TCK")


def count_proc_entries(kind, *pids):
    """Counts file descriptors if `kind` is `fd`, and threads if it is `task`."""
    return sum(len(list(Path(f"/proc/{pid}/{kind}").iterdir())) for pid in pids)


def count_sockets(pid):
    descriptors = Path(f"/proc/{pid}/fd").iterdir()
    return sum(descriptor.is_socket() for descriptor in descriptors)
