"""One line's alarms, audit trail, images and checkpoint in the database."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Connection, Select, Table, func, select

from service.alarms.lifecycle import Alarm
from service.storage.database import Database
from service.storage.schema import (
    alarms,
    audit,
    evidence,
    id_floors,
    lines,
    link_images,
    spool_positions,
)

MAX_EVIDENCE_BYTES = 200 * 2**20  # per line
MAX_REMOVED_IMAGE_BYTES = 100 * 2**20  # per line, of links that are no longer on the chain
# The SQL equivalent of `Alarm.standing`.
_IS_STANDING = alarms.c.cleared_at.is_(None) | (
    (alarms.c.severity != "fault") & alarms.c.acknowledged_at.is_(None)
)


class AuditEntry(BaseModel):
    id: int
    time: datetime
    actor: str
    action: str
    alarm: int | None = None
    detail: str = ""
    comment: str = ""
    facts: dict[str, Any] | None = Field(default=None, description="The values in `detail`.")

    @classmethod
    def create_now(cls, entry_id: int, actor: str, action: str, detail: str, **fields: Any) -> Self:
        time = datetime.now(UTC)
        return cls(id=entry_id, time=time, actor=actor, action=action, detail=detail, **fields)


@dataclass(frozen=True)
class Window:
    """A page of a history, newest first. `since` is inclusive; `before` and `until` are not."""

    limit: int = 100
    before: int | None = None  # an ID
    since: datetime | None = None
    until: datetime | None = None

    def contains_item(self, item_id: int, time: datetime) -> bool:
        """Returns whether the item is within the bounds, regardless of `limit`."""
        is_in_period = time >= (self.since or time) and (self.until is None or time < self.until)
        return is_in_period and (self.before is None or item_id < self.before)

    def apply_to[Query: Select[Any]](
        self, query: Query, id_column: ColumnElement[Any], time_column: ColumnElement[Any]
    ) -> Query:
        if self.before is not None:
            query = query.where(id_column < self.before)
        if self.since:
            query = query.where(time_column >= self.since)
        if self.until:
            query = query.where(time_column < self.until)
        return query.order_by(id_column.desc()).limit(self.limit)


class LineRepository:
    """The rows of one line. A method that takes a `connection` is for `Database.submit_write`."""

    def __init__(self, database: Database, store_key: str) -> None:
        self._read_rows = database.read_rows
        self._store_key = store_key

    def get_next_id(self, table: Table) -> int:
        query = select(func.max(table.c.id).label("id")).where(table.c.line == self._store_key)
        floors = self._read_rows(select(id_floors).filter_by(table_name=table.name))
        next_id = int(self._read_rows(query)[0]["id"] or 0) + 1
        return max([next_id, *(int(row["first_id"]) for row in floors)])

    def _select_rows(self, table: Table, **values: object) -> Select[Any]:
        return select(table).filter_by(line=self._store_key, **values)

    def _find_row(self, table: Table, **values: object) -> dict[str, Any] | None:
        return next(iter(self._read_rows(self._select_rows(table, **values))), None)

    def _delete_rows(self, connection: Connection, table: Table, *conditions: Any) -> None:
        connection.execute(table.delete().where(table.c.line == self._store_key, *conditions))

    def _replace_row(self, connection: Connection, table: Table, **values: object) -> None:
        values["line"] = self._store_key
        self._delete_rows(
            connection, table, *(key == values[key.name] for key in table.primary_key)
        )
        connection.execute(table.insert(), values)

    def _save_model(self, connection: Connection, table: Table, model: BaseModel) -> None:
        """Stores the fields that `table`'s columns name. A renamed field raises AttributeError."""
        values = {name: getattr(model, name) for name in set(table.c.keys()) - {"line"}}
        self._replace_row(connection, table, **values)


class RecordRepository(LineRepository):
    def load_checkpoint(self) -> bytes | None:
        return row["memory"] if (row := self._find_row(lines)) else None

    def save_checkpoint(self, connection: Connection, data: bytes) -> None:
        self._replace_row(connection, lines, memory=data)

    def get_spool_serial(self) -> int:
        return row["serial"] if (row := self._find_row(spool_positions)) else 0

    def save_spool_serial(self, connection: Connection, serial: int) -> None:
        self._replace_row(connection, spool_positions, serial=serial)

    def list_standing_alarms(self) -> list[Alarm]:
        query = self._select_rows(alarms).where(_IS_STANDING).order_by(alarms.c.id)
        return [Alarm(**row) for row in self._read_rows(query)]

    def list_alarms(self, window: Window) -> list[Alarm]:
        query = window.apply_to(self._select_rows(alarms), alarms.c.id, alarms.c.raised_at)
        return [Alarm(**row) for row in self._read_rows(query)]

    def get_alarm(self, alarm_id: int) -> Alarm | None:
        return Alarm(**row) if (row := self._find_row(alarms, id=alarm_id)) else None

    def save_alarm(self, connection: Connection, alarm: Alarm) -> None:
        self._save_model(connection, alarms, alarm)

    def list_audit_entries(
        self, window: Window, actions: tuple[str, ...] = (), excluded_ids: Collection[int] = ()
    ) -> list[AuditEntry]:
        """Returns the entries with one of `actions`, or with any action if that is empty."""
        query = self._select_rows(audit).where(audit.c.id.not_in(excluded_ids))
        id_column: ColumnElement[int] = audit.c.id
        if actions:
            query = query.where(audit.c.action.in_(actions))
            # To avoid a sort by the bare ID, SQLite would scan the trail and not `audit_by_action`.
            id_column += 0
        rows = self._read_rows(window.apply_to(query, id_column, audit.c.time))
        return [AuditEntry(**row) for row in rows]

    def list_operator_entries(self, alarm_ids: Collection[int]) -> list[AuditEntry]:
        """Returns these alarms' audit entries by actors other than the service, oldest first."""
        conditions = audit.c.alarm.in_(alarm_ids), audit.c.actor != "pinpitch"
        rows = self._read_rows(self._select_rows(audit).where(*conditions))
        return sorted((AuditEntry(**row) for row in rows), key=lambda entry: entry.id)

    def has_entry(self, entry: AuditEntry) -> bool:
        """Compares the time too, since a restored database can have another entry with this ID."""
        return self._find_row(audit, id=entry.id, time=entry.time) is not None

    def is_entry_stored(self, connection: Connection, entry_id: int) -> bool:
        return connection.execute(self._select_rows(audit, id=entry_id)).first() is not None

    def save_entry(self, connection: Connection, entry: AuditEntry) -> None:
        self._save_model(connection, audit, entry)

    def get_link_image(self, link_id: int) -> tuple[datetime, bytes] | None:
        """Returns the capture time and the JPEG."""
        row = self._find_row(link_images, link_id=link_id)
        return (row["time"], row["jpeg"]) if row else None

    def save_link_image(
        self, connection: Connection, link_id: int, time: datetime, jpeg: bytes
    ) -> None:
        self._replace_row(connection, link_images, link_id=link_id, time=time, jpeg=jpeg)

    def prune_link_images(self, connection: Connection, link_ids: set[int]) -> None:
        """Deletes images of the links that are not in `link_ids`, beyond MAX_REMOVED_IMAGE_BYTES.

        The newest links' images stay, since a withdrawal can bring those links back.
        """
        query = select(link_images.c.link_id, func.length(link_images.c.jpeg))
        query = query.where(link_images.c.line == self._store_key)
        byte_count = 0
        for link_id, size in connection.execute(query.order_by(-link_images.c.link_id)).all():
            byte_count += size * (link_id not in link_ids)
            if link_id not in link_ids and byte_count > MAX_REMOVED_IMAGE_BYTES:
                self._delete_rows(connection, link_images, link_images.c.link_id == link_id)

    def move_link_images(self, connection: Connection, aliases: Mapping[int, int]) -> None:
        """Moves the image of each link ID in `aliases` to the ID that it maps to."""
        query = select(link_images.c.link_id).where(link_images.c.line == self._store_key)
        for link_id in aliases.keys() & set(connection.scalars(query)):
            if (target_id := aliases[link_id]) != link_id:
                self._delete_rows(connection, link_images, link_images.c.link_id == target_id)
                statement = link_images.update().filter_by(line=self._store_key, link_id=link_id)
                connection.execute(statement.values(link_id=target_id))

    def get_evidence(self, alarm_id: int) -> bytes | None:
        """Returns the alarm's JPEG."""
        return row["jpeg"] if (row := self._find_row(evidence, alarm=alarm_id)) else None

    def save_evidence(self, connection: Connection, alarm_id: int, jpeg: bytes) -> None:
        """Stores the image, and evicts the oldest ones beyond MAX_EVIDENCE_BYTES.

        Faults' images are evicted first, since a loose cable raises thousands of faults. A standing
        alarm's image is never evicted.
        """
        self._replace_row(connection, evidence, alarm=alarm_id, bytes=len(jpeg), jpeg=jpeg)
        priority = _IS_STANDING.desc(), alarms.c.severity == "fault", evidence.c.alarm.desc()
        total = func.sum(evidence.c.bytes).over(order_by=priority).label("total")
        is_same_alarm = (alarms.c.line == evidence.c.line) & (alarms.c.id == evidence.c.alarm)
        sizes = (
            select(evidence.c.alarm, total, _IS_STANDING.label("pinned"))
            .outerjoin(alarms, is_same_alarm)
            .where(evidence.c.line == self._store_key)
            .subquery()
        )
        evicted = select(sizes.c.alarm).where(sizes.c.total > MAX_EVIDENCE_BYTES, ~sizes.c.pinned)
        self._delete_rows(connection, evidence, evidence.c.alarm.in_(evicted))
