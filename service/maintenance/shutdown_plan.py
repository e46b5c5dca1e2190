"""The shutdown plan: what will pass its limit before the shutdown after this one."""

import math
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Literal

from pydantic import BaseModel, Field

from service.config.asset import RegisteredChain
from service.maintenance.prognosis import Part, Prognosis
from service.maintenance.readings import get_noon_s
from service.maintenance.repairs import plan_cuts

DEFAULT_MIN_PROBABILITY = 0.1
_WHOLE_CHAIN_PROBABILITY = 0.5  # from which a new chain is ordered, and no pieces for the old one
_MIN_EXCESS_PCT = 0.25  # over the chain's wear, from which a section is more than the chain's noise


class PlanItem(BaseModel):
    asset: str
    name: str
    chain: str | None
    pitch_mm: float
    part: Literal["chain", "section", "joint", "damage"]
    where: str
    first: int | None = Field(description="The first link of the piece to take out.")
    worst_link: int | None
    wear_pct: float | None = Field(description="When it was last measured.")
    u_pct: float | None
    growth_pct: float | None = Field(description="Since the survey before.")
    limit_pct: float | None
    measured: date
    expected: date = Field(description="The median date at which it passes its limit.")
    probability: float = Field(description="That it passes its limit before the next shutdown.")
    probability_by_shutdown: float = Field(description="That it does before this one.")
    links_to_order: int | None = Field(
        description="Null if unknown; 0 if a new chain or another item's piece covers it."
    )
    note: str
    chain_id: int
    simulated: bool


class UnknownChain(BaseModel):
    chain_id: int
    asset: str
    name: str
    reason: str


class ShutdownPlan(BaseModel):
    shutdown: date
    next_shutdown: date
    min_probability: float
    chain_count: int
    items: list[PlanItem] = Field(description="By chain, the most urgent first.")
    unknown: list[UnknownChain] = Field(description="Chains that must be measured first.")


def to_date(time_s: float) -> date:
    return datetime.fromtimestamp(time_s, UTC).date()


def describe_missing_forecast(prognosis: Prognosis) -> str | None:
    if not prognosis.parts:
        return "it has never been measured"
    if prognosis.has_unexplained_fall:
        return (
            "its last reading is far below the one before: record the new chain, or measure again"
        )
    return None


def describe_assumptions(prognosis: Prognosis) -> str:
    notes = []
    if prognosis.point_count == 1:
        notes.append("one reading only, so a typical rate of wear is assumed")
    if prognosis.assumed_new_s:
        notes.append(
            f"taken as new from {to_date(prognosis.assumed_new_s)}, when its readings fell"
        )
    return "; ".join(notes)


def is_typical_section(part: Part, whole: Part) -> bool:
    """A section that hardly differs from the `whole` chain is a reason to replace the chain."""
    return part.kind == "section" and part.wear_pct < whole.wear_pct + _MIN_EXCESS_PCT


def build_shutdown_plan(
    chains: Iterable[tuple[RegisteredChain, Prognosis]],
    shutdown: date,
    next_shutdown: date,
    min_probability: float = DEFAULT_MIN_PROBABILITY,
) -> ShutdownPlan:
    groups = []
    unknown = []
    chain_count = 0
    for chain, prognosis in chains:
        chain_count += 1
        missing = describe_missing_forecast(prognosis)
        if reason := missing or prognosis.doubt:
            unknown.append(
                UnknownChain(chain_id=chain.id, asset=chain.asset, name=chain.name, reason=reason)
            )
        if missing:
            continue
        planner = _ChainPlanner(chain, prognosis, get_noon_s(shutdown), get_noon_s(next_shutdown))
        if items := planner.list_items(min_probability):
            groups.append(items)
    groups.sort(key=lambda items: min((-item.probability, item.expected) for item in items))
    return ShutdownPlan(
        shutdown=shutdown,
        next_shutdown=next_shutdown,
        min_probability=min_probability,
        chain_count=chain_count,
        items=[item for items in groups for item in items],
        unknown=unknown,
    )


class _ChainPlanner:
    def __init__(
        self, chain: RegisteredChain, prognosis: Prognosis, shutdown_s: float, next_s: float
    ) -> None:
        self._chain = chain
        self._prognosis = prognosis
        self._shutdown_s = shutdown_s
        self._next_s = next_s

    def list_items(self, min_probability: float) -> list[PlanItem]:
        """Returns the chain's own item first, if it has one, and then one for each piece."""
        prognosis = self._prognosis
        whole, *parts = prognosis.parts
        parts = [part for part in parts if self._get_probability(part) >= min_probability]
        is_whole_due = self._get_probability(whole) >= min_probability
        if not (parts or is_whole_due or prognosis.damage):
            return []
        typical = [part for part in parts if is_typical_section(part, whole)]
        distinct = [part for part in parts if not any(part is other for other in typical)]
        pieces = self._list_pieces(distinct)
        if pieces is None:
            typical += distinct or [whole._replace(times_s=0 * whole.times_s + whole.measured_s)]
            pieces = []
        if not (is_whole_due or typical):
            return pieces
        link_count = self._chain.links
        if prognosis.is_closed and prognosis.lengths_mm is not None:
            link_count = len(prognosis.lengths_mm)
        item = self._create_item(max([whole, *typical], key=self._get_probability))
        changes = {"part": "chain", "where": "the whole chain", "links_to_order": link_count}
        if item.part != "chain":
            notes = f"the wear and the date are those of a {item.part}", item.note
            changes["note"] = "; ".join(filter(None, notes))
        item = item.model_copy(update=changes | {"worst_link": None})
        if item.probability >= _WHOLE_CHAIN_PROBABILITY:
            pieces = [piece.model_copy(update={"links_to_order": 0}) for piece in pieces]
        return [item, *pieces]

    def _get_probability(self, part: Part) -> float:
        return part.compute_probability(max(self._next_s, self._prognosis.parts[0].measured_s))

    def _list_pieces(self, parts: list[Part]) -> list[PlanItem] | None:
        """Returns None if the pieces would make up over half of the chain."""
        prognosis = self._prognosis
        items = [self._create_item(part) for part in parts]
        spans = [part.pitches or 1 for part in parts]
        joint_links = {part.first for part in parts if part.kind == "joint"} - {None}
        for condition in prognosis.damage:
            if condition.kind == "joint_wear" and condition.link in joint_links:
                continue
            items.append(self._create_damage_item(condition.message, condition.link))
            spans.append(1)
        pieces = _drop_repeats([item for item in items if item.worst_link is None])
        if prognosis.lengths_mm is None or not prognosis.is_closed:
            return pieces
        link_count = len(prognosis.lengths_mm)
        located = [
            (item, {(item.worst_link + step) % link_count for step in range(span)})
            for item, span in zip(items, spans, strict=True)
            if item.worst_link is not None
        ]
        # The sections round one long joint are long because of it alone.
        joints = {min(links): item for item, links in located if item.part == "joint"}
        located = [
            (item, links)
            for item, links in located
            if item.part != "section" or not self._is_explained(links, joints)
        ]
        due = {link for _, links in located for link in links}
        cuts = plan_cuts(due, (), prognosis.lengths_mm, self._chain.create_chain())
        if cuts is None:
            return None
        for cut in cuts:
            numbers = cut.list_links(link_count)
            inside = [item for item, links in located if min(links) in numbers]
            inside.sort(key=lambda item: (-item.probability, -(item.wear_pct or math.inf)))
            sections = [item for item in inside if item.part == "section"][:1]
            span = f"links {cut.first} to {numbers[-1]}"
            for index, item in enumerate(sections + [i for i in inside if i.part != "section"]):
                changes = {"first": cut.first, "links_to_order": 0 if index else cut.links}
                if item.part == "section":
                    changes |= {"where": span, "worst_link": None}  # type: ignore[dict-item]
                pieces.append(item.model_copy(update=changes))
        return pieces

    def _is_explained(self, links: set[int], joints: dict[int, PlanItem]) -> bool:
        """Returns whether the section `links` is like the rest, apart from its listed `joints`."""
        whole = self._prognosis.parts[0]
        lengths_mm = self._prognosis.lengths_mm
        assert lengths_mm is not None
        joint_links = links & joints.keys()
        links_per_joint = 2 if self._chain.kind == "roller" else 1
        excess_pct = sum((joints[n].wear_pct or 0) - whole.wear_pct for n in joint_links)
        pct = 100 * (float(lengths_mm[list(links)].mean()) / self._chain.pitch_mm - 1)
        rest_pct = pct - links_per_joint * excess_pct / len(links)
        return bool(joint_links) and rest_pct < whole.wear_pct + _MIN_EXCESS_PCT

    def _create_item(self, part: Part) -> PlanItem:
        where = f"the joint at link {part.first}" if part.kind == "joint" else part.position
        if part.first is None and not part.position:
            where = f"a {part.kind} without a number: survey a whole lap"
        chain = self._chain
        return PlanItem(
            asset=chain.asset,
            name=chain.name,
            chain=chain.chain,
            pitch_mm=chain.pitch_mm,
            part=part.kind,
            where=where,
            first=None,
            worst_link=part.first,
            wear_pct=round(part.wear_pct, 3),
            u_pct=round(part.u_pct, 3),
            growth_pct=None if part.growth_pct is None else round(part.growth_pct, 3),
            limit_pct=part.limit_pct,
            measured=to_date(part.measured_s),
            expected=to_date(part.get_time_s(0.5)),
            probability=self._get_probability(part),
            probability_by_shutdown=part.compute_probability(self._shutdown_s),
            links_to_order=None,
            note=describe_assumptions(self._prognosis),
            chain_id=chain.id,
            simulated=chain.simulated,
        )

    def _create_damage_item(self, message: str, link: int | None) -> PlanItem:
        item = self._create_item(self._prognosis.parts[0])
        unknown = dict.fromkeys(("wear_pct", "u_pct", "limit_pct"))
        certain = dict.fromkeys(("probability", "probability_by_shutdown"), 1.0)
        changes = {"part": "damage", "where": message, "worst_link": link, "note": ""}
        return item.model_copy(update={**changes, **unknown, **certain, "expected": item.measured})


def _drop_repeats(items: list[PlanItem]) -> list[PlanItem]:
    """Keeps the most probable of the items that have the same description."""
    return list({item.where: item for item in sorted(items, key=lambda i: i.probability)}.values())
