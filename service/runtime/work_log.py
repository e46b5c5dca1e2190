"""Records maintenance work on a running line's chain, lists it, and withdraws a wrong entry."""

import time
from datetime import timedelta
from functools import partial

from sqlalchemy import Connection

from service.alarms.lifecycle import Alarm
from service.errors import ConflictError
from service.inspection.config import InspectionConfig
from service.inspection.withdrawal import Withdrawal
from service.maintenance.work import (
    REMARK_KINDS,
    WORK_KINDS,
    Caliper,
    Remark,
    Removed,
    Replaced,
    Work,
)
from service.runtime.history import HistoryWriter, StateChange, Stored
from service.runtime.line import Line
from service.runtime.queries import find_alarm
from service.runtime.runner import LineRunner
from service.runtime.transactions import lock_state, run_transaction
from service.storage.laps import Baseline
from service.storage.records import AuditEntry, Window
from service.storage.work_states import PriorState

_MAX_WITHDRAWALS = 10_000
_MAX_CLEARING_DELAY = timedelta(minutes=1)  # after an entry, for an alarm to have ended by it
# These can be withdrawn without a stored state, which an earlier release kept for one entry only.
_STATELESS_KINDS = *REMARK_KINDS, "caliper"


def record_remark(runner: LineRunner, remark: Remark, actor: str) -> Stored[AuditEntry]:
    """A command for `Line.execute_command`. It changes no state, so the journal can hold it."""
    detail = runner.pipeline.work.apply_work(remark, runner.history.next_entry_id)
    return runner.history.write_audit_entry(actor, remark.kind, detail, remark.comment)


def record_work(line: Line, work: Work, actor: str) -> AuditEntry:
    """Returns the stored entry. After a `StoreError`, nothing has changed."""
    with lock_state(line):
        return run_transaction(line, actor, partial(_apply_work, work))


def withdraw_work(line: Line, entry_id: int, actor: str) -> AuditEntry:
    """Gives the line the state that the measurements and the other entries lead to."""
    with lock_state(line):
        entry = next(iter(list_work(line, Window(1, entry_id + 1))), None)
        if entry is None or entry.id != entry_id:
            raise ConflictError(f"entry {entry_id} is no work that still counts")
        log = [] if entry.action in REMARK_KINDS else line.work_states.load_log(entry_id)
        if log and log[0].entry_id == entry_id:
            stored = {alarm.id: find_alarm(line, alarm.id) or alarm for alarm in log[0].alarms}
            log[0].alarms = [
                alarm
                for alarm in log[0].alarms
                if alarm.link_id is not None or _has_ended_by(stored[alarm.id], entry)
            ]
            withdrawal = Withdrawal(log, InspectionConfig.from_line(line.config))
            return run_transaction(line, actor, partial(_withdraw_entry, entry, withdrawal, stored))
        if entry.action not in _STATELESS_KINDS:
            raise ConflictError(
                f"entry {entry_id} is from before the upgrade, and what it replaced was not kept"
            )
        return run_transaction(line, actor, lambda *_: _describe_withdrawal(entry))


def mark_link(
    line: Line, x: float, y: float, actor: str, distance_m: float | None = None
) -> AuditEntry:
    """Makes the link at pixel (`x`, `y`) of the latest frame link 0, durably or not at all.

    With `distance_m`, the chain must still be stationary after that total distance.
    """

    def set_reference_link(runner: LineRunner, _: PriorState) -> StateChange:
        chain = runner.feed.snapshot.chain
        is_at_rest = chain.motion.is_stationary and chain.distance_mm / 1000 == distance_m
        if distance_m is not None and not is_at_rest:
            raise ConflictError("the chain has moved: stop it, and point the link out again")
        latest = runner.feed.snapshot.worker.latest
        spacing_index = latest.result.find_link_at(x, y) if latest else None
        detail = f"link 0 is the link at pixel {x:.0f}, {y:.0f}"
        if not runner.pipeline.set_reference_link(spacing_index, time.monotonic()):
            detail += ", as soon as the running chain's links are identified"
        return StateChange("marked", detail)

    with lock_state(line):
        return run_transaction(line, actor, set_reference_link)


def list_work(line: Line, window: Window, kinds: tuple[str, ...] = WORK_KINDS) -> list[AuditEntry]:
    """Returns the audit entries with the actions `kinds`, except the withdrawn ones."""
    return line.records.list_audit_entries(window, kinds, list_withdrawn_ids(line))


def list_withdrawn_ids(line: Line) -> list[int]:
    withdrawals = line.records.list_audit_entries(Window(_MAX_WITHDRAWALS), ("withdrawn",))
    return [(entry.facts or {})["entry"] for entry in withdrawals]


def _apply_work(work: Work, runner: LineRunner, prior: PriorState) -> StateChange:
    history = runner.history
    handler = runner.pipeline.work
    entry_id = history.next_entry_id
    status = runner.pipeline.get_status()
    baseline = Baseline.from_status(status)
    facts = work.model_dump(exclude={"kind", "comment"})
    if isinstance(work, Caliper):
        facts["caliper_pct"], facts["camera_pct"] = handler.compare_caliper(work)
    if work.kind in ("caliper", "baseline") and status.frame_shortfall:
        facts["scale_factor"] = status.frame_shortfall.factor  # for the acceptance run
    detail = handler.apply_work(work, entry_id)

    def write_rows(connection: Connection) -> None:
        repair = work if isinstance(work, Replaced | Removed) else None
        history.work_states.save_state(connection, entry_id, work.kind, repair, prior)
        if work.kind == "new_chain":
            history.laps.settle_chain(connection, baseline)

    return StateChange(work.kind, detail, work.comment, facts or None, write_rows)


def _has_ended_by(alarm: Alarm, entry: AuditEntry) -> bool:
    return alarm.cleared_at is not None and alarm.cleared_at < entry.time + _MAX_CLEARING_DELAY


def _withdraw_entry(
    entry: AuditEntry,
    withdrawal: Withdrawal,
    stored_alarms: dict[int, Alarm],
    runner: LineRunner,
    _: PriorState,
) -> StateChange:
    runner.withdraw_entry(withdrawal, stored_alarms)
    change = _describe_withdrawal(entry)
    if withdrawal.maps.has_lost_links:
        outcome = "the links could not be recognized, so their histories are not joined"
        change = change._replace(detail=f"{change.detail}; {outcome}")
    return change._replace(write_rows=partial(write_withdrawal, runner.history, withdrawal))


def _describe_withdrawal(entry: AuditEntry) -> StateChange:
    detail = f"entry {entry.id} ({entry.action.replace('_', ' ')}: {entry.detail})"
    return StateChange("withdrawn", detail, facts={"entry": entry.id})


def write_withdrawal(
    history: HistoryWriter, withdrawal: Withdrawal, connection: Connection
) -> None:
    """Stores the rows that `withdrawal` changes, except the checkpoint."""
    withdrawn = withdrawal.withdrawn
    states = history.work_states
    states.delete_states(connection, withdrawn.entry_id)
    for logged in withdrawal.later_work:
        prior = PriorState.from_logged(logged)
        states.save_state(connection, logged.entry_id, logged.kind, logged.repair, prior)
    if withdrawn.kind == "new_chain":
        history.laps.join_next_chain(connection, withdrawn.state.usage)
    for chain in withdrawal.ended_chains:
        history.laps.settle_chain(connection, Baseline(*chain))
    history.laps.move_readings(connection, withdrawal.maps.aliases)
    history.records.move_link_images(connection, withdrawal.maps.aliases)
