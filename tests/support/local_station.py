"""A real line with its database, journal and REST API in this process. A `Rig` is its camera."""

import asyncio
import errno
import itertools
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from service.api.access import AccessPolicy
from service.api.app import create_app
from service.api.jobs import JobPool
from service.calibration.trial import Trial
from service.config.calibration import load_calibration, save_calibration
from service.config.plant import Plant
from service.measurement.frame import MeasuredFrame
from service.runtime.line import Line
from service.runtime.shared_worker import SharedWorker
from service.runtime.supervisor import Supervisor
from service.runtime.worker.process import Report
from service.runtime.worker.requests import LinkImageRequest, OverlayRequest, TrialRequest
from service.storage.guards import FileGuard, ServerGuard
from service.storage.spool import Spool
from service.storage.store import open_store
from service.storage.tokens import TokenStore
from tests.support.rig import FPS
from tests.support.serving import AUTH, TIMEOUT_S, TOKEN

MARKED_SPACING = 2
_STEP_PITCHES = 0.39
_image_numbers = itertools.count()


class _RigWorker(SharedWorker):
    """Has no process. Each of its images is a different text."""

    trial = Trial(verdict="differs", reason="it changes the wear")

    def submit_request(self, request):
        response = Future()
        is_image = isinstance(request, LinkImageRequest | OverlayRequest)
        response.set_result(b"image %d" % next(_image_numbers) if is_image else None)
        return response

    def send_request(self, request):
        return self.trial if isinstance(request, TrialRequest) else None

    def apply_config(self, config):
        return True


class LocalStation:
    """The line's monotonic clock is the rig's, and its thread steps only for a command."""

    def __init__(self, rig, directory):
        self.rig = rig
        self.directory = directory
        self.is_outage = False  # every database write fails at once
        self._calibration_file = directory / "calibration.json"
        self._service = ExitStack()
        self._patch = patch = pytest.MonkeyPatch()
        self._app = None
        directory.mkdir(exist_ok=True)
        save_calibration(self._calibration_file, rig.line.calibrated)
        clock = SimpleNamespace(monotonic=lambda: rig.now_s, time=time.time)
        for module in "runner", "commands", "work_log", "evidence", "worker_statistics":
            patch.setattr(f"service.runtime.{module}.time", clock)
        patch.setattr("service.runtime.line._MAX_STEP_INTERVAL_S", 3600)
        patch.setattr("service.runtime.command_queue._COMMAND_TIMEOUT_S", TIMEOUT_S)
        patch.setattr("service.runtime.transactions._PROBE_TIMEOUT_S", TIMEOUT_S)
        patch.setattr("service.storage.database._RETRY_INTERVAL_S", 0.05)
        patch.setattr("service.storage.database._STALL_TIMEOUT_S", TIMEOUT_S)
        for guard in FileGuard, ServerGuard:

            def ensure_ownership(guard, original=guard.ensure_ownership):
                if self.is_outage:
                    raise OSError(errno.ENOSPC, "No space left on device")
                original(guard)

            patch.setattr(guard, "ensure_ownership", ensure_ownership)

        def write_file(spool, path, record, original=Spool._write_file):
            if not self._is_killed:
                original(spool, path, record)

        patch.setattr(Spool, "_write_file", write_file)
        self.start_service()

    def close(self):
        self._service.close()
        self._patch.undo()

    def start_service(self):
        self.is_outage = self._is_killed = False
        self.store = store = self._service.enter_context(open_store(self.directory / "data"))
        file = self.rig.line.file
        table = file.calibration.model_copy(update={"file": self._calibration_file})
        config = replace(
            self.rig.line,
            file=file.model_copy(update={"calibration": table}),
            calibrated=load_calibration(self._calibration_file),
        )
        self.worker = _RigWorker(Supervisor(config, 1, store.directory), config, store.directory)
        self.line = Line(config, store, self.worker, {})
        self.line.start_thread()
        self._service.callback(self.line.stop_thread)
        access = AccessPolicy(TokenStore(store.database, store.directory, TOKEN), False, Plant())
        self._app = create_app([self.line], access, JobPool(), store.receipts, bytes, lambda: False)
        self.wait_for_writes()

    def stop_service(self):
        self._service.close()

    def kill_service(self):
        """Stops without the last checkpoint, and without the writes that are still queued."""
        self.is_outage = self._is_killed = True
        self._service.close()

    def wait_for_writes(self):
        """During an outage, it waits until the spool has them."""
        if self.is_outage:
            self.line.execute_command(lambda runner: runner.history.spool).update_files()
        else:
            self.store.database.submit_write(lambda _: None).result(TIMEOUT_S)

    def run_laps(self, lap_count):
        self.run_frames(round(lap_count * len(self.rig.spacings) / _STEP_PITCHES), _STEP_PITCHES)

    def run_frames(self, frame_count, step_pitches):
        rig = self.rig
        result = SimpleNamespace(find_link_at=lambda x, y: MARKED_SPACING)

        def process_frames(runner):
            for _ in range(frame_count):
                rig.position += step_pitches
                rig.frame += 1
                rig.now_s += 1 / FPS
                report = Report(
                    None,
                    measured=MeasuredFrame(result, rig.capture_frame()),
                    frame_number=rig.frame,
                    arrived_s=rig.now_s,
                    geometry=runner.config.geometry,
                )
                runner.process_report(report)

        self.line.execute_command(process_frames)
        self.wait_for_writes()

    def get_signals(self):
        return self.line.snapshot.compute_signals(self.rig.now_s)

    def list_alarms(self, kind=None):
        """Returns the active alarms of `kind`, or of any kind."""
        return [a for a in self.line.snapshot.alarms if a.active and kind in (None, a.kind)]

    def send_request(self, method, path, body=None, key=None):
        url = f"http://localhost/api/v1/lines/{self.line.config.id}/"
        headers = AUTH | ({"Idempotency-Key": key} if key else {})
        client = httpx.AsyncClient(transport=httpx.ASGITransport(self._app), base_url=url)
        return asyncio.run(client.request(method, path, json=body, headers=headers))

    def get_json(self, path):
        self.wait_for_writes()
        return self.send_request("GET", path).raise_for_status().json()

    def get_items(self, path):
        return self.get_json(path)["items"]

    def record_work(self, kind, **fields):
        """Returns the entry's ID."""
        response = self.send_request("POST", "maintenance", {"kind": kind, **fields})
        assert response.is_success, response.text
        return response.json()["id"]

    def withdraw_work(self, entry_id):
        response = self.send_request("DELETE", f"maintenance/{entry_id}")
        assert response.is_success, response.text

    def mark_link(self):
        """Points out a link in view as link 0, and returns its index among the rig's links."""
        self.run_frames(2, 0.0)
        self.send_request("POST", "mark", {"x": 0, "y": 0}).raise_for_status()
        return self.rig.true_links[MARKED_SPACING]
