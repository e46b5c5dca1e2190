"""Commands to a line's thread, through `Line` and through the REST API."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from service.api.access import AccessPolicy
from service.api.app import create_app
from service.api.jobs import JobPool
from service.config.line import load_line
from service.config.plant import Plant
from service.errors import ConflictError
from service.runtime import commands
from service.runtime.command_queue import LineUnavailableError, UnconfirmedError
from service.runtime.line import Line
from service.runtime.shared_worker import SharedWorker
from service.runtime.supervisor import Supervisor
from service.storage.records import Window
from service.storage.store import open_store
from service.storage.tokens import TokenStore
from tests.support.serving import AUTH, TIMEOUT_S, TOKEN

CONFIG = load_line(Path(__file__).parents[2] / "support/stored/line.toml")
COMMAND_TIMEOUT = "service.runtime.command_queue._COMMAND_TIMEOUT_S"


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


@pytest.fixture
def line(store, monkeypatch):
    """A running line that gets no reports, and steps only when a command wakes its thread."""
    monkeypatch.setattr("service.runtime.line._MAX_STEP_INTERVAL_S", 3600)
    monkeypatch.setattr("service.runtime.runner._CPU_START_TIMEOUT_S", 3600)
    monkeypatch.setattr(COMMAND_TIMEOUT, TIMEOUT_S)
    worker = SharedWorker(Supervisor(CONFIG, 1, store.directory), CONFIG, store.directory)
    line = Line(CONFIG, store, worker, {})
    line.start_thread()
    yield line
    line.stop_thread()


@pytest.fixture
def call_api(line, store):
    """A function that sends a request to the line's REST routes, in this process."""
    access = AccessPolicy(TokenStore(store.database, store.directory, TOKEN), True, Plant())
    app = create_app([line], access, JobPool(), store.receipts, bytes, lambda: False)
    url = f"http://localhost/api/v1/lines/{CONFIG.id}"
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=url, headers=AUTH)
    return lambda *args, **options: asyncio.run(client.request(*args, **options))


@contextmanager
def block_thread(line, monkeypatch):
    """Blocks the line's thread inside a command, during which other commands time out at once."""
    blocked = threading.Event()
    released = threading.Event()
    with ThreadPoolExecutor(1) as executor, monkeypatch.context() as patch:
        executor.submit(line.execute_command, lambda _: (blocked.set(), released.wait()))
        try:
            assert blocked.wait(TIMEOUT_S)
            patch.setattr(COMMAND_TIMEOUT, 0.01)
            yield
        finally:
            released.set()


def list_actions(line):
    line.execute_command(lambda runner: runner.history.submit_barrier()).result(TIMEOUT_S)
    return [entry.action for entry in line.records.list_audit_entries(Window())]


def test_a_command_runs_on_the_line_thread_and_is_published_before_it_returns(line):
    assert line.execute_command(lambda _: threading.current_thread().name) == CONFIG.id
    for _ in range(20):
        line.execute_command(commands.start_bit_test, 30, "admin")
        assert line.feed.get_signals().test_step
        with pytest.raises(ConflictError, match="during another"):
            line.execute_command(commands.start_bit_test, 30, "admin")
        line.execute_command(commands.stop_bit_test, "admin")
        assert not line.feed.get_signals().test_step


def test_a_command_interrupts_the_wait_for_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(Supervisor, "_start_worker", lambda _: None)
    supervisor = Supervisor(CONFIG, 1, tmp_path)
    supervisor.cancel_wait()
    assert supervisor.receive_report(3600) is None


def test_a_command_that_times_out_in_the_queue_is_never_applied(line, monkeypatch):
    with block_thread(line, monkeypatch), pytest.raises(LineUnavailableError, match="discarded"):
        line.execute_command(commands.start_bit_test, 30, "admin")
    assert list_actions(line) == []
    assert line.snapshot.bit_test is None


def test_a_late_audit_entry_is_reported_as_unconfirmed_and_then_written(line, monkeypatch):
    with block_thread(line, monkeypatch), pytest.raises(UnconfirmedError, match="takes effect"):
        line.write_audit_entry("admin", "recording_deleted", "a name")
    assert list_actions(line) == ["recording_deleted"]


def test_a_stopped_line_rejects_commands(line):
    line.stop_thread()
    with pytest.raises(LineUnavailableError, match="has stopped"):
        line.execute_command(commands.stop_bit_test, "admin")


def test_a_stuck_line_answers_reads_and_a_discarded_write_can_be_retried(
    line, call_api, monkeypatch
):
    options = {"json": {"kind": "lubricated"}, "headers": {"Idempotency-Key": "1"}}
    with block_thread(line, monkeypatch):
        assert call_api("POST", "maintenance", **options).status_code == 503
        assert all(call_api("GET", path).is_success for path in ("plc", "alarms", "audit"))
    assert call_api("POST", "maintenance", **options).is_success
    assert list_actions(line) == ["lubricated"]


def test_a_retry_does_not_repeat_a_write_that_is_not_stored_yet(line, call_api, store, monkeypatch):
    monkeypatch.setattr("service.api.dependencies._STORE_TIMEOUT_S", 0.01)
    options = {"json": {"kind": "lubricated"}, "headers": {"Idempotency-Key": "1"}}
    released = threading.Event()
    store.database.submit_write(lambda _: released.wait(TIMEOUT_S))
    responses = [call_api("POST", "maintenance", **options) for _ in range(2)]
    released.set()
    assert [response.status_code for response in responses] == [503, 503]
    assert responses[1].json()["detail"].startswith("done, but not stored yet")
    assert list_actions(line) == ["lubricated"]
    assert call_api("POST", "maintenance", **options).json()["action"] == "lubricated"
    assert list_actions(line) == ["lubricated"]


def test_a_key_with_another_body_is_rejected(line, call_api):
    def post_note(comment):
        body = {"kind": "note", "comment": comment}
        return call_api("POST", "maintenance", json=body, headers={"Idempotency-Key": "1"})

    assert post_note("\0").status_code == 422  # a rejected request does not use up its key
    first, other, retry, too_large = map(post_note, ["a", "b", "a", "a" * 2**17])
    assert (first.status_code, other.status_code, too_large.status_code) == (200, 422, 413)
    assert "another body" in other.json()["detail"][0]["msg"]
    assert retry.json() == first.json()
    assert list_actions(line) == ["note"]


def test_work_entries_can_be_withdrawn_in_any_order_and_once(line, call_api):
    def record_new_chain():
        return call_api("POST", "maintenance", json={"kind": "new_chain"}).json()["id"]

    first_id = record_new_chain()
    second_id = record_new_chain()
    assert line.snapshot.chain.chain_number == 3
    assert call_api("DELETE", f"maintenance/{first_id}").is_success
    assert line.snapshot.chain.chain_number == 2
    assert call_api("DELETE", f"maintenance/{first_id}").status_code == 409
    assert [entry["id"] for entry in call_api("GET", "maintenance").json()["items"]] == [second_id]
    assert call_api("DELETE", f"maintenance/{second_id}").is_success
    assert line.snapshot.chain.chain_number == 1
    assert call_api("GET", "work-sheet").json()["unmeasured"] == CONFIG.chain.links
