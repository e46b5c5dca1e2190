"""The calibrations that one line has used, in order. One that it has gone back on is withdrawn."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import Connection, func, select

from camera.calibration import Calibration
from service.config.calibration import format_calibration, parse_calibration
from service.storage.records import AuditEntry, LineRepository
from service.storage.schema import calibrations, laps


class CalibrationSummary(BaseModel):
    calibration: str = Field(description="Its ID.")
    time: datetime | None = Field(description="When it last came into use, if that is known.")
    actor: str | None
    in_use: bool
    withdrawn: bool = Field(description="Its laps are left out of every history.")
    laps: int = Field(description="The stored laps that were measured with it.")


class Period(NamedTuple):
    id: int
    calibration_id: str
    entry_id: int | None  # under which the line's state from before it is stored


class CalibrationRepository(LineRepository):
    """A row is one period of use. A calibration is withdrawn if all its periods are."""

    def list_calibrations(self) -> list[CalibrationSummary]:
        """Returns each calibration once, the most recently used first."""
        query = select(laps.c.calibration, func.count().label("count"))
        query = query.where(laps.c.line == self._store_key).group_by(laps.c.calibration)
        lap_counts = {row["calibration"]: row["count"] for row in self._read_rows(query)}
        surviving_ids = [period.calibration_id for period in self.list_periods()]
        summaries = dict[str, CalibrationSummary]()
        for row in self._read_rows(self._select_rows(calibrations).order_by(-calibrations.c.id)):
            calibration_id = row["calibration"]
            summary = CalibrationSummary(
                calibration=calibration_id,
                time=row["time"],
                actor=row["actor"],
                withdrawn=calibration_id not in surviving_ids,
                in_use=[calibration_id] == surviving_ids[-1:],
                laps=lap_counts.get(calibration_id, 0),
            )
            summaries.setdefault(calibration_id, summary)
        return sorted(summaries.values(), key=lambda summary: not summary.in_use)

    def list_periods(self) -> list[Period]:
        """Returns the periods that are not withdrawn, oldest first."""
        query = self._select_rows(calibrations, withdrawn=False).order_by(calibrations.c.id)
        return [
            Period(row["id"], row["calibration"], row["entry"]) for row in self._read_rows(query)
        ]

    def find_calibration(self, calibration_id: str) -> Calibration | None:
        query = self._select_rows(calibrations, calibration=calibration_id)
        rows = self._read_rows(query.order_by(calibrations.c.id))
        return parse_calibration(rows[-1]["document"]) if rows else None

    def begin_period(
        self,
        connection: Connection,
        calibration: Calibration,
        entry: AuditEntry | None,
        earlier: Sequence[Calibration],
    ) -> bool:
        """Returns False if `calibration` is in use already. `earlier` ones precede a line's first."""
        query = self._select_rows(calibrations).order_by(calibrations.c.id)
        rows = connection.execute(query).all()
        if [row.calibration for row in rows if not row.withdrawn][-1:] == [calibration.id]:
            return False
        start = {"entry": entry.id, "time": entry.time, "actor": entry.actor} if entry else {}
        for period_id, used in enumerate([*(() if rows else earlier), calibration], len(rows) + 1):
            self._replace_row(
                connection,
                calibrations,
                id=period_id,
                calibration=used.id,
                document=format_calibration(used),
                withdrawn=False,
                **(start if used is calibration else {}),
            )
        return True

    def withdraw_periods(self, connection: Connection, first_id: int) -> None:
        is_later = calibrations.c.line == self._store_key, calibrations.c.id >= first_id
        connection.execute(calibrations.update().where(*is_later).values(withdrawn=True))
