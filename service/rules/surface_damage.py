"""Surface damage by link. One inspection proves little, so only damage that repeats is raised."""

from dataclasses import dataclass, field
from typing import Protocol

from pydantic import BaseModel, Field

from service.rules.conditions import (
    MAX_CONDITIONS_PER_KIND,
    Condition,
    Severity,
    create_link_condition,
)
from service.tracking.passes import Reading
from service.tracking.tracker import Tracker

_CONFIRMATION_LAPS = 2  # to confirm damage, and to clear it


class Defect(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def score(self) -> float: ...


class Damage(BaseModel):
    kind: str
    score: float
    looks: int = Field(description="Laps in a row on which it was seen.")
    misses: int = Field(default=0, description="Laps since then on which it was not.")

    @property
    def confirmed(self) -> bool:
        return self.looks >= _CONFIRMATION_LAPS


@dataclass
class SurfaceState:
    # By link ID. Snapshots share the dictionary, so it is replaced and never modified.
    damage: dict[int, Damage] = field(default_factory=dict)


def update_damage(known: Damage | None, defect: Defect | None) -> Damage | None:
    """Returns a link's damage after an inspection that found `defect`."""
    if defect:
        count = known.looks + 1 if known and (known.kind == defect.kind or known.confirmed) else 1
        return Damage(kind=defect.kind, score=round(defect.score, 3), looks=count)
    if known and known.confirmed and known.misses + 1 < _CONFIRMATION_LAPS:
        return known.model_copy(update={"misses": known.misses + 1})
    return None


class SurfaceEvaluator:
    def __init__(self, state: SurfaceState, tracker: Tracker) -> None:
        self._state = state
        self._tracker = tracker
        self._last_change: dict[int | None, Reading] = {}

    def add_inspection(self, link_id: int, reading: Reading, defect: Defect | None) -> None:
        known = self._state.damage
        if (damage := update_damage(known.get(link_id), defect)) != known.get(link_id):
            others = {other_id: other for other_id, other in known.items() if other_id != link_id}
            self._state.damage = others | ({link_id: damage} if damage else {})
            self._last_change = {link_id: reading}

    def drop_removed_links(self) -> None:
        self._state.damage = {link_id: damage for link_id, _, damage in self._list_damage()}

    def get_conditions(self, severity: Severity) -> list[Condition]:
        entries = sorted(self._list_damage(), key=lambda entry: -entry[2].score)
        pitch_mm = self._tracker.chain.pitch_mm
        return [
            create_link_condition(
                ("surface_damage", severity, link_id), link, pitch_mm, None, damage.kind
            )
            for link_id, link, damage in entries
            if damage.confirmed
        ][:MAX_CONDITIONS_PER_KIND]

    def find_reading(self, condition: Condition) -> Reading | None:
        """Returns the reading at which the link of a condition that has just risen was inspected."""
        return self._last_change.get(condition.link_id)

    def _list_damage(self) -> list[tuple[int, int, Damage]]:
        """Returns the ID, number and damage of each damaged link that is still on the chain."""
        return [
            (link_id, link, damage)
            for link_id, damage in self._state.damage.items()
            if (link := self._tracker.chain_map.find_number(link_id)) is not None
        ]
