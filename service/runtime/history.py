"""Writes one line's alarms, laps, audit trail and checkpoint to the store."""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import datetime
from itertools import count
from typing import Any, NamedTuple

from sqlalchemy import Connection

from service.alarms.lifecycle import AlarmChange, AlarmManager
from service.config.calibration import format_calibration, load_earlier_calibrations
from service.config.changes import SettingChange, compare_settings
from service.config.line import LineConfig
from service.inspection.state import InspectionState
from service.rules.conditions import Condition, create_fault
from service.storage import checkpoints, schema
from service.storage.calibrations import CalibrationRepository
from service.storage.database import Write, has_write_failed
from service.storage.laps import LapRepository, LapSummary, encode_lap
from service.storage.receipts import create_provisional_receipt, save_receipt
from service.storage.records import AuditEntry, RecordRepository
from service.storage.recovery import PendingWrite
from service.storage.spool import Spool
from service.storage.spool_records import CalibrationRecord, CheckpointRecord, LapRecord
from service.storage.store import Store
from service.storage.work_states import PriorState, WorkStateRepository
from service.tracking.chain_map import LinkValues
from service.tracking.survey import Survey, WearEstimate, compute_survey
from service.tracking.update import Lap

type Stored[T] = tuple[T, Future[None]]  # a result, and the database write that stores it
SYSTEM_ACTOR = "pinpitch"
_THINNING_INTERVAL_LAPS = 50
_CHECKPOINT_INTERVAL_S = 20.0
# Their sum is well below the 2 s for which a frame is valid.
_DATABASE_TIMEOUT_S = 0.2
_JOURNAL_TIMEOUT_S = 0.8
_log = logging.getLogger(__name__)


def summarize_links(values: LinkValues, config: LineConfig, baseline_pct: float) -> Survey:
    return compute_survey(
        values, config.chain, config.file.limits.section_pitches, True, baseline_pct
    )


class StateChange(NamedTuple):
    """The audit entry of a change of a line's state, and the other rows that belong to it."""

    action: str
    detail: str
    comment: str = ""
    facts: dict[str, Any] | None = None
    write_rows: Write = lambda _: None


class _Transaction(NamedTuple):
    committed: Future[None]
    prior: PriorState


class HistoryWriter:
    """Not thread-safe. A write returns immediately, with a future of the database's commit.

    Until that commit the journal holds alarms and audit entries, and the spool holds laps and the
    checkpoint. An entry that must be atomic with the checkpoint is a transaction, and is in neither.
    """

    def __init__(self, config: LineConfig, store: Store) -> None:
        self._config = config
        self._database = store.database
        self._outbox = store.outbox
        self._receipts = store.receipts
        self.records = RecordRepository(store.database, config.store_key)
        self.laps = LapRepository(store.database, config.store_key)
        self.work_states = WorkStateRepository(store.database, config.store_key)
        self.calibrations = CalibrationRepository(store.database, config.store_key)
        self.spool = Spool(store, config.store_key)
        spooled = self.spool.pop_recovered(CheckpointRecord)
        saved = spooled.data if spooled else self.records.load_checkpoint()
        self.checkpoint = checkpoints.decode_state(saved) if saved else InspectionState()
        self.saved_checkpoint = saved  # encoded
        self._save_at_s = time.monotonic() + _CHECKPOINT_INTERVAL_S
        lap = self.spool.pop_recovered(LapRecord)
        self._lap_ids = count(lap.summary.id + 1 if lap else self.records.get_next_id(schema.laps))
        self._journal = store.open_journal(config.store_key)
        self._unflushed_write: Future[None] | None = None
        self._is_chain_map_saved = False
        self.last_entry_id = 0
        self._transaction: _Transaction | None = None  # until it is committed or rolled back
        state = self._journal.state
        entry_ids = (write.entry.id + 1 for write in state.pending)
        self.next_entry_id = max(entry_ids, default=self.records.get_next_id(schema.audit))
        alarm_ids = [write.alarm.id + 1 for write in state.pending if write.alarm]
        self._next_alarm_id = max([self.records.get_next_id(schema.alarms), *alarm_ids])
        for write in state.pending:
            if write.receipt:
                store.receipts.cache_receipt(write.receipt)
            self._submit_pending(write, self._database.submit_write)

    def create_alarm_manager(self) -> AlarmManager:
        """Returns the alarms as they were when the service last stopped."""
        state = self._journal.state
        unacknowledged = {"acknowledged_at": None, "acknowledged_by": None}
        alarms = [
            # An acknowledgement from before a loss does not cover that loss.
            alarm.model_copy(update=unacknowledged)
            if state.incomplete and alarm.kind == "cannot_store"
            else alarm
            for alarm in state.standing.values()
        ]
        return AlarmManager(alarms, self._next_alarm_id)

    def apply_config(
        self, config: LineConfig, actor: str, prior: PriorState | None = None
    ) -> list[SettingChange]:
        """Audits each setting of `config` that differs from those the line last ran with.

        `prior` is the state from before the change, for going back on a new calibration.
        """
        previous = self.checkpoint.settings
        self.checkpoint.settings = config.settings
        self._config = config
        changes = compare_settings(previous or config.settings, config.settings)
        entries = {
            change.setting: self.write_audit_entry(
                actor, "setting_changed", str(change), facts=change._asdict()
            )[0]
            for change in changes
        }
        if config.calibrated:
            earlier = load_earlier_calibrations(config.file.calibration.file)
            documents = [*map(format_calibration, (*earlier, config.calibrated))]
            entry = entries.get("calibration")
            record = CalibrationRecord(documents=documents, entry=entry, prior=prior)
            self.spool.submit_records([record])
        if previous is None:
            self.save_checkpoint()
        return changes

    def get_faults(self) -> list[Condition]:
        """Returns `cannot_store` while an alarm could be lost, or a loss is unacknowledged."""
        if (database := self._database.problem) and (journal := self._journal.problem):
            message = f"alarms cannot be stored: {database}, nor can the journal: {journal}"
        elif self._journal.state.incomplete:
            message = (
                "alarms could not be stored before the last stop, and some may be lost: "
                "let the chain run a lap or inspect it, then acknowledge this fault"
            )
        else:
            return []
        return [create_fault("cannot_store", message)]

    def write_alarm_change(self, change: AlarmChange) -> Future[None]:
        alarm = change.alarm
        log_fields = {
            "line": self._config.id,
            "alarm": alarm.id,
            "kind": alarm.kind,
            "action": change.action,
            "actor": change.actor,
        }
        summary = f"{alarm.kind} {alarm.severity} {change.action}"
        _log.info("%s: %s: %s", self._config.id, summary, alarm.message, extra=log_fields)
        entry = self._create_entry(
            change.actor, change.action, alarm.message, comment=change.comment, alarm=alarm.id
        )
        write = PendingWrite(entry=entry, alarm=alarm, receipt=create_provisional_receipt(alarm))
        self._journal.add_write(write)
        if (alarm.kind, change.action) == ("cannot_store", "acknowledged"):
            self._journal.accept_loss()
        # An alarm names its link by ID, which is meaningless without the checkpoint's chain map.
        # One checkpoint serves all the alarms of a frame.
        submit: Callable[[Write], Future[None]] = self._database.submit_write
        if alarm.link_id is not None and not self._is_chain_map_saved:
            submit = self.save_checkpoint
            self._is_chain_map_saved = True
        self._unflushed_write = self._submit_pending(write, submit)
        return self._unflushed_write

    def flush_alarms(self) -> None:
        """Call before publishing: an alarm that a PLC has read must survive a power cut."""
        if last_write := self._unflushed_write:
            self._unflushed_write = None
            self._is_chain_map_saved = False
            if not self._database.problem:
                wait([last_write], _DATABASE_TIMEOUT_S)
            if not last_write.done():
                self._journal.flush_writes(_JOURNAL_TIMEOUT_S)

    def write_lap(
        self, lap: Lap, wear: WearEstimate, end_time: datetime, weights_id: str | None = None
    ) -> LapSummary:
        statistics = summarize_links(lap.values, self._config, self.checkpoint.wear.baseline_pct)
        section = statistics.worst_section
        summary = LapSummary(
            id=next(self._lap_ids),
            time=end_time,
            chain=self.checkpoint.usage.chain_number,
            elongation_pct=wear.elongation_pct,
            u_pct=wear.u_pct,
            coverage=statistics.coverage,
            worst_link=statistics.worst_link,
            worst_section_pct=section.elongation_pct if section else None,
            weights=weights_id,
            run_h=self.checkpoint.usage.run_s / 3600,
            distance_m=self.checkpoint.usage.distance_mm / 1000,
            calibration=self._config.calibration_id,
            baseline_pct=self.checkpoint.wear.baseline_pct,
            baseline_u_pct=self.laps.baseline.u_pct,
        )
        self.checkpoint.wear.trend_from_lap = self.checkpoint.wear.trend_from_lap or summary.id
        self.save_checkpoint(lap=LapRecord(summary=summary, blocks=encode_lap(lap)))
        if summary.id % _THINNING_INTERVAL_LAPS == 0:
            self._database.submit_write(
                lambda connection: self.laps.downsample_laps(connection, summary.id)
            )
        return summary

    def write_audit_entry(
        self,
        actor: str,
        action: str,
        detail: str,
        comment: str = "",
        facts: dict[str, Any] | None = None,
        alarm_id: int | None = None,
    ) -> Stored[AuditEntry]:
        entry = self._create_entry(
            actor, action, detail, comment=comment, facts=facts, alarm=alarm_id
        )
        self._log_entry(entry)
        write = PendingWrite(entry=entry, receipt=create_provisional_receipt(entry))
        self._journal.add_write(write)
        return entry, self._submit_pending(write, self.save_checkpoint)

    def begin_transaction(
        self, actor: str, change: StateChange, prior: PriorState
    ) -> Stored[AuditEntry]:
        """Stores the checkpoint, which `change` has made from `prior`, with its entry and rows."""
        entry = self._create_entry(
            actor, change.action, change.detail, comment=change.comment, facts=change.facts
        )
        self.saved_checkpoint = checkpoint = checkpoints.encode_state(self.checkpoint)
        receipt = create_provisional_receipt(entry)

        def write_change(connection: Connection) -> None:
            if self.records.is_entry_stored(connection, entry.id):
                return  # this is the retry of a commit whose response was lost
            self.records.save_entry(connection, entry)
            self.records.save_checkpoint(connection, checkpoint)
            change.write_rows(connection)
            if receipt:
                save_receipt(connection, receipt)

        committed = self._database.submit_write(write_change)
        self._transaction = _Transaction(committed, prior)
        committed.add_done_callback(
            lambda _: None if has_write_failed(committed) else self._log_entry(entry)
        )
        if receipt:
            self._receipts.cache_on_commit(receipt, committed)
        return entry, committed

    @property
    def has_open_transaction(self) -> bool:
        return self._transaction is not None

    def end_transaction(self) -> PriorState | None:
        """Ends a transaction that is done. If it has failed, returns the state to go back to."""
        if (transaction := self._transaction) is None or not transaction.committed.done():
            return None
        self._transaction = None
        return transaction.prior if has_write_failed(transaction.committed) else None

    def submit_barrier(self) -> Future[None]:
        """Returns a future that is done once all earlier writes are committed."""
        return self._database.submit_write(lambda _: None)

    def save_checkpoint_if_due(self) -> None:
        if time.monotonic() > self._save_at_s:
            self.save_checkpoint()

    def save_checkpoint(
        self, extra_write: Write | None = None, lap: LapRecord | None = None
    ) -> Future[None]:
        """Saves the checkpoint, `lap` and `extra_write` in one commit.

        If an open transaction fails, only `extra_write` is committed.
        """
        self.saved_checkpoint = checkpoints.encode_state(self.checkpoint)
        self._save_at_s = time.monotonic() + _CHECKPOINT_INTERVAL_S
        records = [CheckpointRecord(data=self.saved_checkpoint), *([lap] if lap else [])]
        transaction = self._transaction.committed if self._transaction else None
        return self.spool.submit_records(records, extra_write, transaction)

    def _log_entry(self, entry: AuditEntry) -> None:
        extra = {"line": self._config.id, "action": entry.action, "actor": entry.actor}
        _log.info("%s: %s: %s", self._config.id, entry.action, entry.detail, extra=extra)

    def _submit_pending(
        self, pending: PendingWrite, submit: Callable[[Write], Future[None]]
    ) -> Future[None]:
        entry = pending.entry
        alarm = pending.alarm
        config = self._config
        if alarm:  # queued now, so that it is sent even while the database is locked
            message = {
                "line": config.id,
                "asset": config.file.chain.asset,
                "simulated": config.simulated,
                "event": str(pending.event),
                **entry.model_dump(mode="json", include={"time", "actor", "action", "comment"}),
                "alarm": alarm.model_dump(mode="json"),
            }
            store_message = self._outbox.enqueue_alarm_change(config.id, json.dumps(message))

        def write_entry(connection: Connection) -> None:
            self.records.save_entry(connection, entry)
            if pending.receipt:
                save_receipt(connection, pending.receipt)
            if alarm:
                self.records.save_alarm(connection, alarm)
                store_message(connection)

        stored = submit(write_entry)
        stored.add_done_callback(lambda _: self._journal.mark_committed(pending))
        if pending.receipt:
            self._receipts.cache_on_commit(pending.receipt, stored)
        return stored

    def _create_entry(self, actor: str, action: str, detail: str, **fields: Any) -> AuditEntry:
        self.last_entry_id = self.next_entry_id
        self.next_entry_id += 1
        return AuditEntry.create_now(self.last_entry_id, actor, action, detail, **fields)
