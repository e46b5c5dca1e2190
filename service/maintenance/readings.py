"""The dated entries of a registered chain's history: caliper readings, repairs and new chains."""

import math
from datetime import UTC, date, datetime, time
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from service.config.asset import Text
from service.geometry.scale import NEW_LENGTH_PCT, compute_caliper_sigma_pct
from service.geometry.types import COVERAGE_FACTOR
from service.maintenance.work import Count, Link

EARLIEST_DATE = date(1980, 1, 1)
_RANGE_PCT = -1.0, 10.0  # a reading outside it is a typing error
_PERCENTAGE_U_PCT = 0.1  # of a reading whose length is unknown
_NEW_CHAIN_U_PCT = 0.15


class Entry(NamedTuple):
    """A stored entry. A tuple, because a plant has hundreds of thousands."""

    date: date
    kind: Literal["caliper", "replaced", "new_chain"]
    elongation_pct: float | None = None
    u_pct: float | None = None
    position: str = ""
    first: int | None = None
    pitches: int | None = None
    length_mm: float | None = None
    comment: str = ""
    actor: str = ""
    id: int = 0

    @property
    def identity(self) -> tuple[object, ...]:
        """Entries of a chain with the same identity are duplicates."""
        pct = None if self.elongation_pct is None else round(self.elongation_pct, 3)
        return self.date, self.kind, self.position.casefold(), self.first, pct


def get_noon_s(day: date) -> float:
    """Returns the Unix time that stands for a date: noon UTC is on it in nearly every time zone."""
    return datetime.combine(day, time(12), UTC).timestamp()


def is_plausible_elongation(pct: float) -> bool:
    return _RANGE_PCT[0] <= pct <= _RANGE_PCT[1]


def validate_date(day: date, today: date) -> None:
    if (day - today).days > 1:  # the user's time zone may be ahead
        raise ValueError(f"the date {day} is in the future")
    if day < EARLIEST_DATE:
        raise ValueError(f"the date {day} is before {EARLIEST_DATE.year}")


class _Input(BaseModel, extra="forbid", allow_inf_nan=False):
    date: date
    comment: Text = ""


class CaliperInput(_Input):
    """Either `elongation_pct`, or `length_mm` between pins' centres over `pitches`."""

    kind: Literal["caliper"]
    elongation_pct: float | None = None
    length_mm: Annotated[float, Field(gt=0, le=1e9)] | None = None
    pitches: Count | None = None
    u_pct: Annotated[float, Field(ge=0.001, le=5)] | None = None
    position: Text = Field(default="", description="A name for the section that was measured.")

    def create_entry(self, pitch_mm: float) -> Entry:
        """Raises `ValueError` if the reading is incomplete, or impossible for `pitch_mm`."""
        pct = self.elongation_pct
        u_pct = _PERCENTAGE_U_PCT
        if self.length_mm and self.pitches and pct is None:
            pct = 100 * (self.length_mm / (self.pitches * pitch_mm) - 1)
            if not is_plausible_elongation(pct):
                raise ValueError(
                    f"{self.length_mm:g} mm is not {self.pitches} pitches of {pitch_mm:g} mm: "
                    f"it would be {pct:+.1f} % long"
                )
            u_pct = COVERAGE_FACTOR * compute_caliper_sigma_pct(self.length_mm)
        elif pct is None or self.length_mm:
            raise ValueError("give either elongation_pct, or length_mm with pitches")
        elif not (math.isfinite(pct) and is_plausible_elongation(pct)):
            raise ValueError(f"{pct:g} % is outside {_RANGE_PCT[0]:g} to {_RANGE_PCT[1]:g} %")
        return Entry(
            self.date,
            self.kind,
            round(pct, 6),
            self.u_pct or round(u_pct, 4),
            " ".join(self.position.split()),
            pitches=self.pitches,
            length_mm=self.length_mm,
            comment=self.comment,
        )


class RepairInput(_Input):
    """`links` links from `first`, by the newest survey's numbers, or the section `position`."""

    kind: Literal["replaced"]
    first: Link | None = None
    links: Count | None = None
    position: Text = ""

    def create_entry(self, pitch_mm: float) -> Entry:
        position = " ".join(self.position.split())
        if (self.first is None) != (self.links is None) or (self.first is None and not position):
            raise ValueError("give the first link and the number of links, or the position")
        return Entry(
            self.date, self.kind, None, None, position, self.first, self.links, None, self.comment
        )


class NewChainInput(_Input):
    kind: Literal["new_chain"]

    def create_entry(self, pitch_mm: float) -> Entry:
        return Entry(self.date, self.kind, NEW_LENGTH_PCT, _NEW_CHAIN_U_PCT, comment=self.comment)


EntryInput = Annotated[CaliperInput | RepairInput | NewChainInput, Field(discriminator="kind")]
