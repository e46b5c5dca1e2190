"""A private PostgreSQL server on loopback, which a test can crash and suspend."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.support.serving import find_free_port, find_tool, wait_until

_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


class PostgresServer:
    def __init__(self, directory):
        self._directory = directory
        self._port = str(find_free_port())
        self._url = f"postgresql://tests@127.0.0.1:{self._port}"
        self._popen_options = {"user": _USER, "cwd": directory, "stderr": subprocess.DEVNULL}
        command = [find_tool("initdb"), "-N", "-A", "trust", "-U", "tests", "-E", "UTF8", directory]
        subprocess.check_output(command, **self._popen_options)

    def start_process(self):
        listen_options = "-h", "127.0.0.1", "-p", self._port
        command = [find_tool("postgres"), "-D", self._directory, *listen_options, "-k", "", "-F"]
        self._process = subprocess.Popen(command, **self._popen_options)
        wait_until(lambda: not subprocess.call([find_tool("pg_isready"), "-q", *listen_options]))

    def kill_process(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def simulate_outage(self):
        self.kill_process()
        try:
            yield
        finally:
            self.start_process()

    @contextmanager
    def pause_processes(self):
        pid = self._process.pid
        os.kill(pid, signal.SIGSTOP)
        children = [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        try:
            _send_signal(children, signal.SIGSTOP)
            yield
        finally:
            _send_signal([*children, pid], signal.SIGCONT)

    def create_database(self):
        """Returns the environment variables that select a new, empty database."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"PINPITCH_DATABASE": f"{self._url}/{name}"}


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


@contextmanager
def run_private_server():
    with tempfile.TemporaryDirectory() as directory:
        if _USER:
            shutil.chown(directory, _USER)
        (server := PostgresServer(directory)).start_process()
        try:
            yield server
        finally:
            server.kill_process()
