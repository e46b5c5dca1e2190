"""The journal's content, and how it is merged with the database at startup.

The models' field names are the journal's JSON keys, so a rename would break stored journals.
"""

from itertools import count
from typing import Self
from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from service.alarms.lifecycle import Alarm
from service.storage import schema
from service.storage.receipts import Receipt
from service.storage.records import AuditEntry, RecordRepository, Window


class PendingWrite(BaseModel, frozen=True):
    """An audit entry, with the state of its alarm after that entry."""

    entry: AuditEntry
    alarm: Alarm | None = None
    event: UUID = Field(default_factory=uuid4)  # unlike `entry.id`, unique even after a restore
    receipt: Receipt | None = None  # of the request that caused it


class JournalState(BaseModel, frozen=True):
    standing: dict[int, Alarm] = {}  # by alarm ID
    pending: tuple[PendingWrite, ...] = ()  # in commit order
    last_stored: AuditEntry | None = None  # a database without it has been replaced or restored
    incomplete: bool = False  # some writes are neither here nor in the database

    def with_pending(self, write: PendingWrite) -> Self:
        alarms = self.standing | ({write.alarm.id: write.alarm} if write.alarm else {})
        alarms = {alarm_id: alarm for alarm_id, alarm in alarms.items() if alarm.standing}
        return self.model_copy(update={"standing": alarms, "pending": (*self.pending, write)})

    def with_committed(self, committed: PendingWrite) -> Self:
        pending = tuple(write for write in self.pending if write is not committed)
        return self.model_copy(update={"pending": pending, "last_stored": committed.entry})


def recover_state(saved: JournalState, records: RecordRepository) -> JournalState:
    """Returns the database's state, plus as pending writes everything that only `saved` has."""
    newest_entry = next(iter(records.list_audit_entries(Window(1))), None)
    state = JournalState(
        standing={alarm.id: alarm for alarm in records.list_standing_alarms()},
        last_stored=newest_entry,
        incomplete=saved.incomplete,
    )
    entry_ids = count(newest_entry.id + 1 if newest_entry else 1)
    alarm_ids = _remap_alarm_ids(saved, records)

    def renumber_write(write: PendingWrite) -> PendingWrite:
        alarm = write.alarm and write.alarm.model_copy(update={"id": alarm_ids[write.alarm.id]})
        ids = {"id": next(entry_ids), "alarm": alarm.id if alarm else None}
        entry = write.entry.model_copy(update=ids)
        return write.model_copy(update={"entry": entry, "alarm": alarm})

    for write in saved.pending:
        if not records.has_entry(write.entry):
            state = state.with_pending(renumber_write(write))
    is_database_replaced = saved.last_stored and not records.has_entry(saved.last_stored)
    if is_database_replaced or saved.incomplete:
        for alarm in saved.standing.values():
            if alarm.topic not in {other.topic for other in state.standing.values()}:
                entry = AuditEntry.create_now(0, "pinpitch", "recovered", alarm.message)
                state = state.with_pending(renumber_write(PendingWrite(entry=entry, alarm=alarm)))
    return state


def _remap_alarm_ids(saved: JournalState, records: RecordRepository) -> dict[int, int]:
    """Maps each saved alarm's ID to itself, or to a new ID if another stored alarm has that one."""
    alarms = {write.alarm.id: write.alarm for write in saved.pending if write.alarm}
    alarms |= saved.standing
    free_ids = count(max(records.get_next_id(schema.alarms), max(alarms, default=0) + 1))
    new_ids = {}
    for alarm_id, alarm in alarms.items():
        stored = records.get_alarm(alarm_id)
        is_conflict = stored and stored.raised_at != alarm.raised_at
        new_ids[alarm_id] = next(free_ids) if is_conflict else alarm_id
    return new_ids
