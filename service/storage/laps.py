"""One line's laps in the database: a summary of the chain, and every link's length."""

import math
from collections.abc import Mapping
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Connection, bindparam, func, select

from service.geometry.types import Floats, Ints
from service.inspection.status import ChainStatus
from service.maintenance.trend import remove_clock_jumps
from service.maintenance.usage import UsageState
from service.storage.records import LineRepository, Window
from service.storage.schema import calibrations, lap_blocks, laps
from service.tracking.chain_map import LinkValues
from service.tracking.update import Lap

# The stored format of `lap_blocks.data`: _LINKS_PER_BLOCK readings, with mm 0 for no reading.
_READING_DTYPE = np.dtype([("mm", "<f4"), ("u_mm", "<f4")])
_LINKS_PER_BLOCK = 120  # four blocks fill a database page
_DELETE_BATCH_SIZE = 500
RECENT_LAPS = 1000  # these are all kept; of older laps, half as many for each doubling of the age


class LapSummary(BaseModel):
    id: int
    time: datetime
    chain: int = Field(description="Increases with each new chain.")
    elongation_pct: float
    u_pct: float
    coverage: float = Field(description="Fraction of the links that were measured and identified.")
    worst_link: int | None
    worst_section_pct: float | None
    weights: str | None = Field(default=None, description="The ID of the detector's weights.")
    calibration: str | None = Field(default=None, description="The ID of the calibration.")
    run_h: float | None = Field(default=None, description="This chain's observed running time.")
    distance_m: float | None = Field(default=None, description="This chain's observed travel.")
    baseline_pct: float = Field(default=0.0, description="Subtracted from both elongations.")
    baseline_u_pct: float | None = Field(default=None, description="Its part of `u_pct`.")


class LinkLap(BaseModel):
    id: int = Field(description="The lap's ID.")
    time: datetime
    pitch_mm: float
    u_mm: float


class LapLinks(NamedTuple):
    lap: LapSummary
    readings: LinkValues  # (links,) with the fields `mm` and `u_mm`; NaN where there is no reading


class Baseline(NamedTuple):
    """The best estimate of what to subtract from the relative elongations of chain `chain`."""

    chain: int
    pct: float
    u_pct: float

    @classmethod
    def from_status(cls, status: ChainStatus) -> Self:
        return cls(status.chain_number, status.baseline_pct, status.baseline_u_pct)

    def revise_lap(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Returns the columns of the lap `row` that this baseline changes."""
        if row["chain"] != self.chain:
            return {}
        change_pct = (row["baseline_pct"] or 0.0) - self.pct
        section_pct = row["worst_section_pct"]
        variance = max(row["u_pct"] ** 2 - (row["baseline_u_pct"] or 0.0) ** 2, 0)
        return {
            "elongation_pct": row["elongation_pct"] + change_pct,
            "worst_section_pct": None if section_pct is None else section_pct + change_pct,
            "u_pct": math.sqrt(variance + self.u_pct**2),
            "baseline_pct": self.pct,
            "baseline_u_pct": self.u_pct,
        }


def encode_lap(lap: Lap) -> dict[int, bytes]:
    """Returns the stored form of the lap's readings, by block number."""
    is_measured = lap.values["samples"] > 0
    return _encode_blocks(lap.ids[is_measured], lap.values[["mm", "u_mm"]][is_measured])


def _encode_blocks(link_ids: Ints, readings: LinkValues) -> dict[int, bytes]:
    blocks, block_indexes = np.unique(link_ids // _LINKS_PER_BLOCK, return_inverse=True)
    table = np.zeros((len(blocks), _LINKS_PER_BLOCK), _READING_DTYPE)
    table[block_indexes, link_ids % _LINKS_PER_BLOCK] = readings
    return {block: data.tobytes() for block, data in zip(blocks.tolist(), table, strict=True)}


class LapRepository(LineRepository):
    """Reads leave out a withdrawn calibration's laps, and revise the present chain's by `baseline`."""

    baseline = Baseline(0, 0.0, 0.0)  # the line's thread replaces it as the estimate changes

    def list_laps(self, window: Window) -> list[LapSummary]:
        query = self._select_rows(laps).where(self._is_valid)
        baseline = self.baseline
        rows = self._read_rows(window.apply_to(query, laps.c.id, laps.c.time))
        return [LapSummary(**row | baseline.revise_lap(row)) for row in rows]

    def get_trend(
        self,
        chain: int,
        first_lap: int = 0,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> tuple[Floats, ...]:
        """Returns five arrays (laps,) for chain number `chain`, oldest lap first.

        They are Unix time in s (without the clock's jumps), elongation_pct, u_pct, run_h and
        distance_m. The last two are NaN for laps that were stored before schema revision 0005.
        """
        query = self._select_rows(laps, chain=chain).where(laps.c.id >= first_lap, self._is_valid)
        baseline = self.baseline
        rows = (
            row | baseline.revise_lap(row) for row in self._read_rows(query.order_by(laps.c.id))
        )
        samples = [
            (
                row["time"].timestamp(),
                row["elongation_pct"],
                row["u_pct"],
                row["run_h"],
                row["distance_m"],
            )
            for row in rows
        ]
        table = np.array(samples, float).reshape(-1, 5)
        table[:, 0] = times_s = remove_clock_jumps(table[:, 0])
        start_s = since.timestamp() if since else -np.inf
        end_s = until.timestamp() if until else np.inf
        return tuple(table[(times_s >= start_s) & (times_s < end_s)].T)

    def get_link_history(self, link_id: int, window: Window) -> tuple[list[LinkLap], int | None]:
        """Returns the link's readings in a page of laps, and the next page's `before`, if any."""
        block, index = divmod(link_id, _LINKS_PER_BLOCK)
        size = _READING_DTYPE.itemsize
        reading = func.substr(lap_blocks.c.data, index * size + 1, size).label("reading")
        is_same_lap = (laps.c.line == lap_blocks.c.line) & (laps.c.id == lap_blocks.c.lap)
        query = (
            select(laps.c.id, laps.c.time, reading)
            .join_from(lap_blocks, laps, is_same_lap)
            .where(
                lap_blocks.c.line == self._store_key, lap_blocks.c.block == block, self._is_valid
            )
        )
        rows = self._read_rows(window.apply_to(query, lap_blocks.c.lap, laps.c.time))
        values = np.frombuffer(b"".join(row["reading"] for row in rows), _READING_DTYPE).tolist()
        factor = 1 - self.baseline.pct / 100
        readings = [
            LinkLap(
                id=row["id"], time=row["time"], pitch_mm=round(factor * mm, 4), u_mm=round(u_mm, 4)
            )
            for row, (mm, u_mm) in zip(rows, values, strict=True)
            if mm > 0
        ]
        return readings, rows[-1]["id"] if len(rows) == window.limit else None

    def find_lap_links(self, until: datetime | None, link_ids: Ints) -> LapLinks | None:
        """Returns the last lap before `until`, with the true lengths of `link_ids` on it."""
        if not (summaries := self.list_laps(Window(1, until=until))):
            return None
        readings = np.zeros(len(link_ids), _READING_DTYPE)
        blocks, indexes = np.divmod(link_ids, _LINKS_PER_BLOCK)
        for row in self._read_rows(self._select_rows(lap_blocks, lap=summaries[0].id)):
            is_inside = blocks == row["block"]
            readings[is_inside] = np.frombuffer(row["data"], _READING_DTYPE)[indexes[is_inside]]
        readings[readings["mm"] == 0] = np.nan, np.nan
        readings["mm"] *= 1 - summaries[0].baseline_pct / 100
        return LapLinks(summaries[0], readings)

    def get_link_lengths(self, lap_ids: list[int]) -> Floats:
        """Returns the lengths in mm (laps, links) of the links measured on all of `lap_ids`."""
        rows = self._read_rows(self._select_rows(lap_blocks).where(lap_blocks.c.lap.in_(lap_ids)))
        indexes = {block: index for index, block in enumerate({row["block"] for row in rows})}
        lengths_mm = np.zeros((len(lap_ids), len(indexes), _LINKS_PER_BLOCK))
        for row in rows:
            readings = np.frombuffer(row["data"], _READING_DTYPE)
            lengths_mm[lap_ids.index(row["lap"]), indexes[row["block"]]] = readings["mm"]
        return lengths_mm[:, (lengths_mm > 0).all(0)]

    def save_lap(
        self, connection: Connection, summary: LapSummary, blocks: Mapping[int, bytes]
    ) -> None:
        """`blocks` are from `encode_lap`."""
        self._save_model(connection, laps, summary)
        # The blocks exist already if this is the retry of a commit whose response was lost.
        self._delete_rows(connection, lap_blocks, lap_blocks.c.lap == summary.id)
        self._insert_blocks(connection, summary.id, blocks)

    def settle_chain(self, connection: Connection, baseline: Baseline) -> None:
        """Stores the laps of a chain that has ended as its last `baseline` revises them."""
        rows = connection.execute(self._select_rows(laps, chain=baseline.chain)).mappings()
        if values := [baseline.revise_lap(row) | {"lap_id": row["id"]} for row in rows]:
            is_lap = laps.c.line == self._store_key, laps.c.id == bindparam("lap_id")
            connection.execute(laps.update().where(*is_lap), values)

    def join_next_chain(self, connection: Connection, usage: UsageState) -> None:
        """Continues the chain that had ended with `usage` by the laps of the next one."""
        statement = laps.update().filter_by(line=self._store_key)
        connection.execute(
            statement.filter_by(chain=usage.chain_number + 1).values(
                run_h=laps.c.run_h + usage.run_s / 3600,
                distance_m=laps.c.distance_m + usage.distance_mm / 1000,
            )
        )
        is_later = laps.c.chain > usage.chain_number
        connection.execute(statement.where(is_later).values(chain=laps.c.chain - 1))

    def move_readings(self, connection: Connection, aliases: Mapping[int, int]) -> None:
        """Moves the readings of each link ID in `aliases` to the ID that it maps to."""
        pairs: Ints = np.array(sorted(aliases.items()), np.int64).reshape(-1, 2)
        blocks = np.unique(pairs // _LINKS_PER_BLOCK).tolist()
        alias_blocks = np.unique(pairs[:, 0] // _LINKS_PER_BLOCK).tolist()
        query = select(lap_blocks.c.lap).distinct().where(lap_blocks.c.line == self._store_key)
        for lap_id in connection.scalars(query.where(lap_blocks.c.block.in_(alias_blocks))).all():
            is_affected = lap_blocks.c.lap == lap_id, lap_blocks.c.block.in_(blocks)
            rows = connection.execute(self._select_rows(lap_blocks).where(*is_affected)).all()
            first_ids: Ints = np.array([row.block for row in rows]) * _LINKS_PER_BLOCK
            readings = np.frombuffer(b"".join(row.data for row in rows), _READING_DTYPE)
            is_measured = readings["mm"] > 0
            link_ids: Ints = np.add.outer(first_ids, np.arange(_LINKS_PER_BLOCK)).ravel()
            link_ids = link_ids[is_measured]
            if (is_alias := np.isin(link_ids, pairs[:, 0])).any():
                link_ids[is_alias] = pairs[pairs[:, 0].searchsorted(link_ids[is_alias]), 1]
                self._delete_rows(connection, lap_blocks, *is_affected)
                moved_blocks = _encode_blocks(link_ids, readings[is_measured])
                self._insert_blocks(connection, lap_id, moved_blocks)

    def downsample_laps(self, connection: Connection, newest_id: int) -> None:
        """Thins old laps by their sequence number, and so by distance. No clock has a say."""
        query = select(laps.c.id, laps.c.chain, laps.c.calibration).where(
            laps.c.line == self._store_key, laps.c.id <= newest_id - RECENT_LAPS
        )
        seen_periods = set()
        surplus_ids = []
        for lap_id, chain, calibration in connection.execute(query.order_by(laps.c.id)):
            # Periods of 2**level laps nest, so the lap that is kept later has been kept so far.
            level = ((newest_id - lap_id) // RECENT_LAPS).bit_length()
            period = chain, calibration, level, lap_id >> level
            if period in seen_periods:
                surplus_ids.append(lap_id)
            seen_periods.add(period)
        for batch in batched(surplus_ids, _DELETE_BATCH_SIZE):
            self._delete_rows(connection, lap_blocks, lap_blocks.c.lap.in_(batch))
            self._delete_rows(connection, laps, laps.c.id.in_(batch))

    @property
    def _is_valid(self) -> ColumnElement[bool]:
        periods = select(calibrations.c.calibration).filter_by(line=self._store_key)
        withdrawn_ids = periods.filter_by(withdrawn=True).except_(
            periods.filter_by(withdrawn=False)
        )
        return laps.c.calibration.is_(None) | laps.c.calibration.not_in(withdrawn_ids)

    def _insert_blocks(
        self, connection: Connection, lap_id: int, blocks: Mapping[int, bytes]
    ) -> None:
        rows = [
            {"line": self._store_key, "block": block, "lap": lap_id, "data": data}
            for block, data in blocks.items()
        ]
        if rows:
            connection.execute(lap_blocks.insert(), rows)
