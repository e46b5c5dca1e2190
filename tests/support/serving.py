"""Runs the real service on loopback, and waits for its state."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.images import PINPITCH

TLSIMU = Path(__file__).parents[2] / ".producers/genicam/TLSimu.cti"
TOKEN = "a-token-for-tests"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
TIMEOUT_S = 300  # only a failing test waits so long
_POLL_INTERVAL_S = 0.02
_SLOW_POLL_INTERVAL_S = 0.1  # after the first second, so that polling does not starve the service
# The manual's limits, in the time since the last valid frame.
_MAX_VALID_AGE_MS = 2000
_MAX_FAULT_DELAY_MS = 3000


def find_tool(name):
    """Returns the path of a program that `.ci/run` installs. Outside CI, skips if it is missing."""
    directories = ["/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    path = shutil.which(name) or shutil.which(name, path=os.pathsep.join(directories))
    if not path and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    return path or name


def create_certificate(directory):
    """Writes a self-signed certificate for localhost to cert.pem and key.pem in `directory`."""
    subject = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"
    files = "-keyout", directory / "key.pem", "-out", directory / "cert.pem"
    command = [
        find_tool("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        *files,
    ]
    subprocess.run(command, check=True, capture_output=True)


def format_tlsimu_table(size_px=2048):
    """Returns the `[camera]` table for the TLSimu producer, with a square region."""
    source = f'[camera]\nsource = "genicam"\nproducer = "{TLSIMU}"\n'
    return source + f'serial = "SN_InterfaceA_0"\nregion = [0, 0, {size_px}, {size_px}]\n'


def get_camera_hook_env(directory):
    """Returns the environment in which TLSimu sends the images of `set_camera_images`."""
    return {
        "PYTHONPATH": str(Path(__file__).with_name("camera_hook")),
        "PINPITCH_TEST_CAMERA": str(directory),
    }


def set_camera_images(directory, *images):
    """Makes the camera that is hooked to `directory` send `images` in a loop."""
    np.save(directory / "next.npy", images)
    (directory / "next.npy").replace(directory / "frames.npy")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(predicate, timeout_s=TIMEOUT_S):
    """Polls `predicate`, and returns its first truthy result."""
    start_s = time.monotonic()
    while not (result := predicate()):
        elapsed_s = time.monotonic() - start_s
        assert elapsed_s < timeout_s, f"still {result!r} after {timeout_s} s"
        time.sleep(_POLL_INTERVAL_S if elapsed_s < 1 else _SLOW_POLL_INTERVAL_S)
    return result


def _authorize_reads(request):
    if request.method == "GET":
        request.headers.setdefault("Authorization", AUTH["Authorization"])
    return request


class Service:
    """A running service's process, and a REST client whose paths are relative to one line.

    `http` sends TOKEN with each GET that has no other token, but not with other methods.
    """

    def __init__(self, process, url, line_id):
        self.process = process
        self.url = url
        line_url = f"{url}/api/v1/lines/{line_id}"
        self.http = httpx.Client(
            base_url=line_url, auth=_authorize_reads, timeout=TIMEOUT_S, trust_env=False
        )

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def post(self, path, body=None):
        return self.http.post(path, json=body, headers=AUTH)

    def patch_settings(self, settings):
        return self.http.patch("settings", json=settings, headers=AUTH)

    def list_audit_entries(self, action):
        """Returns the audit entries with this `action`, newest first."""
        return [entry for entry in self.get("audit")["items"] if entry["action"] == action]

    def list_alarms(self, **expected):
        """Returns the alarms whose fields have the `expected` values, newest first."""
        return [alarm for alarm in self.get("alarms")["items"] if expected.items() <= alarm.items()]

    def get_state(self):
        return self.get(str(self.http.base_url).rstrip("/"))

    def is_ready(self):
        return self.http.get(f"{self.url}/api/v1/ready").is_success

    def wait_for_signals(self, timeout_s=TIMEOUT_S, **expected):
        """Returns the PLC signals once they have the `expected` values."""
        try:
            return wait_until(
                lambda: expected.items() <= (signals := self.get("plc")).items() and signals,
                timeout_s,
            )
        except AssertionError:
            raise AssertionError(f"the signals were never {expected}: {self.get_state()}") from None

    def wait_for_frames(self, frame_count):
        """Waits until the worker has measured `frame_count` more frames."""
        target = self.get_state()["worker"]["frames"] + frame_count
        wait_until(lambda: self.get_state()["worker"]["frames"] >= target)

    def wait_for_fault(self, **expected):
        """Returns the PLC signals once they show a fault, and asserts that it came in time.

        Call it right after valid frames stop. The deadline is checked on the service's own clock,
        `age_ms`, and only once the line has processed reports after it, so a stalled machine
        cannot fail the check.
        """
        expected |= {"ok": 0, "fault": 1}
        deadline_ms = self.get("plc")["age_ms"] + _MAX_FAULT_DELAY_MS
        late_heartbeats = set()

        def poll_signals():
            signals = self.get("plc")
            assert signals["age_ms"] <= _MAX_VALID_AGE_MS or not signals["ok"], signals
            if expected.items() <= signals.items():
                return signals
            if signals["age_ms"] > deadline_ms:
                late_heartbeats.add(signals["heartbeat"])
            # The second report may have been in progress at the deadline; the third was not.
            assert len(late_heartbeats) < 3, f"expected {expected} by {deadline_ms} ms: {signals}"
            return None

        return wait_until(poll_signals)

    def trigger_worker_fault(self):
        """Kills the worker, waits for the line to recover, and returns the fault that was raised."""
        self.wait_for_signals(ok=1)
        os.kill(self.get_state()["worker"]["pid"], signal.SIGKILL)
        self.wait_for_fault()
        alarm = self.get("alarms", standing=True)["items"][0]
        self.wait_for_signals(ok=1)
        return alarm


@contextmanager
def run_service(*arguments, line, env=None) -> Iterator[Service]:
    """Runs `pinpitch` with `arguments` on a free port, and yields a client for the line `line`."""
    environment = os.environ | {"PINPITCH_TOKEN": TOKEN} | (env or {})
    command = [PINPITCH, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (token for text in process.stdout for token in text.split() if "://" in token)
            url = next(urls, None)
            assert url, f"pinpitch exited with status {process.wait()} before printing its URL"
            service = Service(process, url.rstrip("/"), line)
            with service.http:
                yield service
        finally:
            process.terminate()
            try:
                process.wait(TIMEOUT_S)
            finally:
                process.kill()  # Popen.__exit__ would wait for a hung service forever


def serve_line(config, data, *options, env=None) -> AbstractContextManager[Service]:
    """Runs `pinpitch serve` for the line file `config` and the data directory `data`."""
    return run_service(
        "serve", "--config", config, "--data", data, *options, line=config.stem, env=env
    )
