"""The state of one line from just before each of its work entries, for their withdrawal."""

from typing import NamedTuple, Self

from pydantic import TypeAdapter
from sqlalchemy import Connection

from service.alarms.lifecycle import Alarm
from service.inspection.withdrawal import LoggedWork
from service.maintenance.work import Removed, Replaced
from service.storage.checkpoints import decode_state, encode_state
from service.storage.records import LineRepository
from service.storage.schema import prior_states

_REPAIR = TypeAdapter[Replaced | Removed | None](Replaced | Removed | None)


class PriorState(NamedTuple):
    checkpoint: bytes
    alarms: list[Alarm]  # the active ones, except faults

    @classmethod
    def from_logged(cls, logged: LoggedWork) -> Self:
        return cls(encode_state(logged.state), logged.alarms)


class WorkStateRepository(LineRepository):
    def load_log(self, first_entry_id: int) -> list[LoggedWork]:
        """Returns the entries from `first_entry_id` on that have a state, oldest first."""
        query = self._select_rows(prior_states).where(prior_states.c.entry >= first_entry_id)
        return [
            LoggedWork(
                row["entry"],
                row["kind"],
                _REPAIR.validate_python(row["repair"]),
                decode_state(row["checkpoint"]),
                [Alarm(**fields) for fields in row["alarms"]],
            )
            for row in self._read_rows(query.order_by(prior_states.c.entry))
        ]

    def save_state(
        self,
        connection: Connection,
        entry_id: int,
        kind: str,
        repair: Replaced | Removed | None,
        prior: PriorState,
    ) -> None:
        self._replace_row(
            connection,
            prior_states,
            entry=entry_id,
            kind=kind,
            repair=repair and repair.model_dump(exclude={"comment"}),
            checkpoint=prior.checkpoint,
            alarms=[alarm.model_dump(mode="json") for alarm in prior.alarms],
        )

    def delete_states(self, connection: Connection, first_entry_id: int) -> None:
        self._delete_rows(connection, prior_states, prior_states.c.entry >= first_entry_id)
