"""Requests to a real worker process that is slow, suspended or unresponsive."""

import os
import signal
import time
from dataclasses import dataclass

import pytest

from service.config.line import load_line
from service.errors import ConflictError
from service.runtime.supervisor import Supervisor
from service.runtime.worker.requests import OverlayRequest
from tests.support.images import write_line_variant
from tests.support.serving import wait_until

pytestmark = pytest.mark.live
RESPONSE_TIMEOUT = "service.runtime.supervisor._RESPONSE_TIMEOUT_S"


@dataclass
class EchoRequest:
    value: object

    def compute_response(self, recent):
        if isinstance(self.value, Exception):
            raise self.value
        return self.value


class HangingRequest:
    def compute_response(self, recent):
        time.sleep(3600)


def test_responses_match_their_requests_across_timeouts_and_restarts(worn_line, monkeypatch):
    def poll_until(probe):
        return wait_until(lambda: [supervisor.receive_report(0.01), probe()][1])

    def request_image():
        return supervisor.send_request(OverlayRequest(max_px=1024))

    def get_response(future):
        poll_until(future.done)
        return future.result()

    config = load_line(write_line_variant(worn_line, "supervised", "fps = 30", "fps = 5"))
    supervisor = Supervisor(config, 1, worn_line.parent)
    try:
        supervisor.receive_report(0)
        for _ in "while it starts", "while it runs":
            os.kill(supervisor.status.pid, signal.SIGSTOP)
            with monkeypatch.context() as patch:
                patch.setattr(RESPONSE_TIMEOUT, 0.01)
                assert not any(request_image() for _ in range(12))
            os.kill(supervisor.status.pid, signal.SIGCONT)
            assert poll_until(request_image).startswith(b"\xff\xd8")

        # More than the pipe holds: submitting must not block on a worker that does not read.
        os.kill(supervisor.status.pid, signal.SIGSTOP)
        values = [bytes([index]) * 200_000 for index in range(8)]
        futures = [supervisor.submit_request(EchoRequest(value)) for value in values]
        expired = supervisor.submit_request(EchoRequest("late"), deadline_s=time.monotonic())
        failing = supervisor.submit_request(EchoRequest(ConflictError("rejected")))
        os.kill(supervisor.status.pid, signal.SIGCONT)
        assert list(map(get_response, futures)) == values
        assert get_response(expired) is None
        with pytest.raises(ConflictError, match="rejected"):
            get_response(failing)
        assert supervisor.status.restarts == 0

        monkeypatch.setattr("service.runtime.worker_client._UNRESPONSIVE_AFTER_S", 0)
        assert get_response(supervisor.submit_request(HangingRequest())) is None
        assert supervisor.status.restarts == 1
        assert supervisor.status.problem == "the worker stopped sending images"
    finally:
        supervisor.stop_worker(0)


def send_partial_report(strands, lane_count, gpu_endpoint, reports, requests):
    os.write(reports.fileno(), (1000).to_bytes(4) + b"the first bytes")
    time.sleep(3600)


def test_a_worker_that_stops_within_a_report_is_replaced(worn_line, monkeypatch):
    monkeypatch.setattr("service.runtime.supervisor.run_worker", send_partial_report)
    supervisor = Supervisor(load_line(worn_line), 1, worn_line.parent)
    try:
        wait_until(lambda: supervisor.receive_report(0.1) or supervisor.status.restarts)
        assert (supervisor.status.restarts, supervisor.status.problem) == (1, "the worker hung")
    finally:
        supervisor.stop_worker()
