"""Changes of a line's state that are stored with their audit entry, or else not made at all."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from service.errors import StoreError
from service.runtime.command_queue import UnconfirmedError
from service.runtime.history import StateChange, Stored
from service.runtime.line import Line
from service.runtime.runner import LineRunner
from service.storage.records import AuditEntry
from service.storage.work_states import PriorState

_PROBE_TIMEOUT_S = 5.0
_COMMIT_TIMEOUT_S = 120.0  # a withdrawal may have to rewrite months of a long chain's laps
_POLL_INTERVAL_S = 0.1
_REFUSAL = "nothing has been changed, because {}: send it again when the database works"
_STALLED = "the database does not answer"


@contextmanager
def lock_state(line: Line) -> Iterator[None]:
    """Excludes other transactions, once all earlier writes are stored. Raises `StoreError`."""
    with line.work_lock:
        is_stored = False
        if not line.store_problem:
            # Only a write of the real size shows a locked database or a full disk.
            saved = line.execute_command(lambda runner: runner.history.save_checkpoint())
            is_stored = _wait_for_commit(line, saved, _PROBE_TIMEOUT_S)
        if not is_stored:
            raise StoreError(_REFUSAL.format(line.store_problem or _STALLED))
        yield


def run_transaction(
    line: Line, actor: str, command: Callable[[LineRunner, PriorState], StateChange]
) -> AuditEntry:
    """Runs `command` on the line's thread, and returns its entry once that is stored.

    Call it within `lock_state`. If the database fails meanwhile, the change is rolled back.
    """

    def begin_transaction(runner: LineRunner) -> Stored[AuditEntry]:
        prior = runner.capture_state()
        return runner.history.begin_transaction(actor, command(runner, prior), prior)

    entry, committed = line.execute_command(begin_transaction)
    is_stored = _wait_for_commit(line, committed, _COMMIT_TIMEOUT_S)
    if not is_stored and not (line.database.cancel_write(committed) or committed.done()):
        raise UnconfirmedError("done, but the database has not confirmed it yet")
    line.run_step()  # which ends the alarms that the change has resolved, or rolls it back
    if committed.cancelled() or committed.exception():
        raise StoreError(_REFUSAL.format(line.store_problem or _STALLED))
    return entry


def _wait_for_commit(line: Line, committed: Future[None], timeout_s: float) -> bool:
    """Returns False after `timeout_s`, or as soon as the database reports an error."""
    deadline_s = time.monotonic() + timeout_s
    while not wait([committed], _POLL_INTERVAL_S).done:
        if line.database.write_error or time.monotonic() > deadline_s:
            return False
    return committed.exception() is None
