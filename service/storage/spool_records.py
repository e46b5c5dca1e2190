"""The writes that a line's spool can hold.

The models' field names are the JSON keys of the spool's files, so a rename would break those.
"""

from typing import ClassVar

from pydantic import BaseModel
from sqlalchemy import Connection

from service.config.calibration import parse_calibration
from service.inspection.withdrawal import CALIBRATION_KIND
from service.storage.calibrations import CalibrationRepository
from service.storage.database import Database
from service.storage.laps import LapRepository, LapSummary
from service.storage.records import AuditEntry, RecordRepository
from service.storage.work_states import PriorState, WorkStateRepository


class Record(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    suffix: ClassVar[str]  # of its file

    def save_rows(self, connection: Connection, database: Database, store_key: str) -> None:
        raise NotImplementedError


class CheckpointRecord(Record, frozen=True):
    suffix = ".checkpoint"
    data: bytes

    def save_rows(self, connection: Connection, database: Database, store_key: str) -> None:
        RecordRepository(database, store_key).save_checkpoint(connection, self.data)


class LapRecord(Record, frozen=True):
    suffix = ".lap"
    summary: LapSummary
    blocks: dict[int, bytes]  # from `encode_lap`

    def save_rows(self, connection: Connection, database: Database, store_key: str) -> None:
        LapRepository(database, store_key).save_lap(connection, self.summary, self.blocks)


class EvidenceRecord(Record, frozen=True):
    suffix = ".evidence"
    alarm_id: int
    jpeg: bytes

    def save_rows(self, connection: Connection, database: Database, store_key: str) -> None:
        RecordRepository(database, store_key).save_evidence(connection, self.alarm_id, self.jpeg)


class CalibrationRecord(Record, frozen=True):
    """The calibration in use. If it is new, `prior` is the state from before its `entry`."""

    suffix = ".calibration"
    documents: list[str]  # the texts of the earlier files, and last of this one
    entry: AuditEntry | None
    prior: PriorState | None

    def save_rows(self, connection: Connection, database: Database, store_key: str) -> None:
        *earlier, calibration = map(parse_calibration, self.documents)
        calibrations = CalibrationRepository(database, store_key)
        is_new = calibrations.begin_period(connection, calibration, self.entry, earlier)
        if is_new and self.entry and self.prior:
            work_states = WorkStateRepository(database, store_key)
            work_states.save_state(connection, self.entry.id, CALIBRATION_KIND, None, self.prior)


RECORD_TYPES = {record_type.suffix: record_type for record_type in Record.__subclasses__()}
