"""Fault injection against the real service: storage, worker, clock and clients."""

import os
import resource
import signal
import socket
import sqlite3
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from datetime import datetime, timedelta
from itertools import islice

import pytest

from service.api.connections import MAX_CONNECTIONS
from service.config.line import load_line
from service.runtime.line import Line
from service.runtime.supervisor import Supervisor
from service.storage.engines import MAX_READERS
from service.storage.store import open_store
from service.tracking.tracker import Tracker
from tests.support import clients
from tests.support.fuzzing import fuzz_api
from tests.support.images import expect_cli_error, run_cli_process, write_line_variant
from tests.support.kills import fill_disk, kill_at_random, lock_database
from tests.support.serving import TIMEOUT_S, find_free_port, serve_line, wait_until

pytestmark = pytest.mark.live


@pytest.fixture
def slow_line(worn_line, tmp_path):
    """`worn_line` at a third of its frame rate, for tests that spend most of their time waiting."""
    return write_line_variant(
        worn_line, f"slow-{zlib.crc32(bytes(tmp_path))}", "fps = 30", "fps = 10"
    )


def is_stored(data_directory, alarm):
    with closing(
        sqlite3.connect(f"file:{data_directory / 'pinpitch.db'}?mode=ro", uri=True)
    ) as database:
        return database.execute(
            "SELECT 1 FROM alarms WHERE id = ? AND cleared_at", (alarm["id"],)
        ).fetchall()


def list_stored_actions(service, alarm):
    return [
        entry["action"] for entry in service.get("audit")["items"] if entry["alarm"] == alarm["id"]
    ]


def test_random_kills_lose_nothing(worn_line, tmp_path):
    _, witness = kill_at_random(
        write_line_variant(worn_line, "fast", "fps = 30", "fps = 150"), tmp_path, 4
    )
    assert witness.during_outages and witness.acknowledged and witness.laps


def test_a_full_locked_or_deleted_database_loses_no_alarm(slow_line, tmp_path):
    with serve_line(slow_line, tmp_path) as service:
        service.wait_for_signals(ok=1)
        fill_disk(service.process.pid)
        while_full = service.trigger_worker_fault()
        assert (service.is_ready(), is_stored(tmp_path, while_full)) == (False, [])
        fill_disk(service.process.pid, full=False)
        wait_until(lambda: is_stored(tmp_path, while_full))

        with lock_database(tmp_path):
            while_locked = service.trigger_worker_fault()
        wait_until(lambda: is_stored(tmp_path, while_locked))

        for file in tmp_path.glob("pinpitch.db*"):
            file.unlink()
        while_deleted = service.trigger_worker_fault()
        wait_until(lambda: service.is_ready() and is_stored(tmp_path, while_deleted))
        assert is_stored(tmp_path, while_full)


def test_a_postgresql_crash_or_hang_loses_no_alarm(slow_line, tmp_path, postgresql):
    database = postgresql.create_database()
    with serve_line(slow_line, tmp_path / "data", env=database) as service:
        service.wait_for_signals(ok=1)
        with postgresql.simulate_outage():
            while_down = service.trigger_worker_fault()
            assert (service.is_ready(), service.http.get("laps").status_code) == (False, 503)
        wait_until(service.is_ready)
        wait_until(lambda: list_stored_actions(service, while_down) == ["cleared", "raised"])
        arguments = "serve", "--config", slow_line, "--data", tmp_path / "other", "--port", 0
        assert "another pinpitch" in expect_cli_error(*arguments, env=os.environ | database)

        with ThreadPoolExecutor(60) as executor, postgresql.pause_processes():
            wait_until(lambda: not service.is_ready())
            reads = [executor.submit(service.http.get, "laps") for _ in range(60)]
            refused = islice(as_completed(reads, TIMEOUT_S), 60 - MAX_READERS)
            assert {read.result().status_code for read in refused} == {503}
            assert service.get("plc")["ok"] == 1
            assert service.get("links")["items"] and service.get("alarms", standing=True)["items"]
            assert "pinpitch_store_ok 0" in service.http.get(f"{service.url}/metrics").text
        wait_until(service.is_ready)


def test_a_failing_step_or_worker_start_is_a_fault_until_it_recovers(
    slow_line, tmp_path, monkeypatch
):
    def raise_error(*_):
        raise OSError(12, "Cannot allocate memory")

    def get_fault_message():
        faults = [alarm for alarm in line.snapshot.alarms if alarm.severity == "fault"]
        return faults[0].message if faults and not line.snapshot.compute_signals().ok else ""

    with open_store(tmp_path) as store, ExitStack() as cleanup:
        config = load_line(slow_line)
        line = Line(config, store, Supervisor(config, 1, tmp_path / "recordings"), {})
        line.start_thread()
        cleanup.callback(line.stop_thread)
        wait_until(lambda: line.snapshot.compute_signals().ok)
        monkeypatch.setattr(Tracker, Tracker.update_tracks.__name__, raise_error)
        wait_until(lambda: "could not be judged" in get_fault_message())
        monkeypatch.setattr("service.parallel.SPAWN_CONTEXT.Process.start", raise_error)
        wait_until(lambda: "no worker can be started" in get_fault_message())
        monkeypatch.undo()
        wait_until(lambda: line.snapshot.compute_signals().ok)


def test_wall_clock_jumps_affect_neither_signals_nor_the_trend(worn_line, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import datetime, pathlib, time\n"
        f"shift = lambda: float(pathlib.Path({str(tmp_path / 'shift')!r}).readlink().name)\n"
        "time.time = lambda real=time.time: real() + shift()\n"
        "class ShiftedDatetime(datetime.datetime):\n"
        "    now = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))\n"
        "from service.runtime import history, runner, worker_statistics\n"
        "history.datetime = runner.datetime = worker_statistics.datetime = ShiftedDatetime\n"
    )

    def shift_clock(seconds):
        (tmp_path / "next").symlink_to(str(seconds))
        (tmp_path / "next").replace(tmp_path / "shift")

    def list_lap_ids():
        return [lap["id"] for lap in service.get("laps")["items"]]

    shift_clock(0)
    with serve_line(worn_line, tmp_path / "data", env={"PYTHONPATH": str(tmp_path)}) as service:
        service.wait_for_signals(ok=1)
        for seconds in 0, 4e8, -4e8, 0:
            shift_clock(seconds)
            # By ID, since a new estimate of the scale revises a stored lap's values.
            lap_ids = list_lap_ids()
            # Two laps, so that the time between them is known on any clock.
            wait_until(lambda lap_ids=lap_ids: len({*list_lap_ids()} - {*lap_ids}) >= 2)
            assert (service.get("plc")["ok"], service.list_alarms(severity="fault")) == (1, [])
        years = {int(lap["time"][:4]) for lap in service.get("laps")["items"]}
        assert max(years) - min(years) > 20
        times = [datetime.fromisoformat(point["time"]) for point in service.get("trend")["items"]]
        assert timedelta(0) < times[-1] - times[0] < timedelta(minutes=10)
        shift_clock(-4e8)
        os.kill(worker := service.get_state()["worker"]["pid"], signal.SIGSTOP)
        service.wait_for_fault()
        assert service.list_alarms(severity="fault")[0]["raised_at"] < "2020"
        assert service.get("trend")["items"] and service.get("forecast")["expected"] is None
        with suppress(ProcessLookupError):  # the service may have replaced it
            os.kill(worker, signal.SIGCONT)


def test_the_service_exits_when_one_of_its_threads_dies(worn_line, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from threading import Thread\n"
        "Thread.run = lambda self, run=Thread.run: 1 / 0 if self.name == 'mqtt' else run(self)\n"
    )
    (plant := tmp_path / "plant.toml").write_text(
        f'[mqtt]\nhost = "127.0.0.1"\nport = {find_free_port()}'
    )
    options = "--config", worn_line, "--plant", plant, "--data", tmp_path / "data", "--port", 0
    result = run_cli_process("serve", *options, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, "the thread mqtt died" in result.stderr) == (1, True)


def test_stalled_clients_beyond_every_limit_do_not_lock_out_a_plc(slow_line, tmp_path):
    modbus_port = find_free_port()
    max_handles = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, max_handles), max_handles))
    (plant := tmp_path / "plant.toml").write_text('[plc]\naddresses = ["127.0.0.2"]\n')
    with (
        serve_line(slow_line, tmp_path, "--modbus-port", modbus_port, "--plant", plant) as service,
        ExitStack() as connections,
    ):
        url = service.http.base_url
        pid = service.process.pid
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (1024, 1024))

        def connect_and_send(port, text, source="127.0.0.1"):
            client = socket.create_connection(("127.0.0.1", port), TIMEOUT_S, (source, 0))
            connections.enter_context(client).sendall(text)
            return client

        service.wait_for_signals(ok=1)
        http_plc, modbus_plc = (
            connect_and_send(port, b"", "127.0.0.2") for port in (url.port, modbus_port)
        )
        for _ in range(12):
            for text in [b"", b"GET /api"] * 49 + [clients.encode_request(url, "events")]:
                connect_and_send(url.port, text)
            for _ in range(20):
                connect_and_send(modbus_port, b"")
            assert (
                connect_and_send(url.port, clients.encode_request(url, "plc"))
                .recv(99)
                .startswith(b"HTTP/1.1 200")
            )
            assert (
                len(connect_and_send(modbus_port, clients.MODBUS_READ).recv(99))
                == clients.MODBUS_RESPONSE_BYTES
            )
        http_plc.sendall(clients.encode_request(url, "plc"))
        assert http_plc.recv(99).startswith(b"HTTP/1.1 200")
        modbus_plc.sendall(clients.MODBUS_READ)
        assert len(modbus_plc.recv(99)) == clients.MODBUS_RESPONSE_BYTES
        assert MAX_CONNECTIONS < clients.count_sockets(pid) < MAX_CONNECTIONS + 120
        assert (
            connect_and_send(url.port, b"GET /" + b"a" * 70_000)
            .recv(99)
            .startswith(b"HTTP/1.1 400")
        )
        assert (service.get("plc")["ok"], service.list_alarms(severity="fault")) == (1, [])


def test_twenty_concurrent_clients_are_served_and_leak_no_socket(slow_line, tmp_path):
    modbus_port = find_free_port()
    round_trips_ms = []
    with serve_line(slow_line, tmp_path, "--modbus-port", modbus_port) as service:
        service.wait_for_signals(ok=1, identified=1)
        socket_count = clients.count_sockets(service.process.pid)
        clients.run_clients_for(
            6, clients.create_plant_clients(service, modbus_port, round_trips_ms)
        )
        wait_until(lambda: clients.count_sockets(service.process.pid) <= socket_count)
        assert round_trips_ms
        assert (service.get("plc")["ok"], service.list_alarms(severity="fault")) == (1, [])


def test_schemathesis_finds_no_server_error(slow_line, tmp_path):
    assert "passed" in fuzz_api(slow_line, tmp_path, example_count=8)
