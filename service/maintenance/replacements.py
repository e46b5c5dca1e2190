"""Which links to replace, and how soon."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from service.config.line import LineConfig
from service.geometry.types import Floats
from service.maintenance.repairs import plan_cuts
from service.rules.conditions import Condition
from service.tracking.survey import Survey, average_windows


class Replacement(BaseModel):
    link: int
    distance_mm: float = Field(description="Along the chain from link 0.")
    pitch_mm: float | None
    pair_pct: float | None = Field(description="The link's `joint_pct`, as in the list of links.")
    when: Literal["now", "plan"]
    reason: str
    simulated: bool


class Piece(NamedTuple):
    """The `links` links from `first` to `last`, which are taken out together."""

    first: int
    last: int
    links: int
    due_count: int  # of its links that are to be replaced for their own sake
    worst: Replacement


class RepairPlan(NamedTuple):
    pieces: list[Piece]
    whole_chain: str | None = None  # why to fit a new chain instead


def find_due_links(
    line: LineConfig, mm: Floats, joint_pct: Floats, conditions: Sequence[Condition]
) -> dict[int, str]:
    """Returns the reason for each link to replace now. `conditions` hold now; `mm` are true lengths.

    Only an alarm stops the line, so without one no link is due. With one, so are all that are past a
    limit, which lets one stop clear them all. A link's own alarm gives its reason before a section's.
    """
    if not (alarms := [condition for condition in conditions if condition.severity == "alarm"]):
        return {}
    return _find_links_past_limit(line, mm, joint_pct, alarms)


def list_replacements(
    line: LineConfig, mm: Floats, joint_pct: Floats, conditions: Sequence[Condition]
) -> list[Replacement]:
    """Returns the links of `find_due_links`, then the others that are past any limit."""
    due = find_due_links(line, mm, joint_pct, conditions)
    reasons = _describe_joints(joint_pct, line.file.limits.alarm_pct)
    reasons |= due or _find_links_past_limit(line, mm, joint_pct, [])
    return [
        Replacement(
            link=link,
            distance_mm=link * line.chain.pitch_mm,
            pitch_mm=None if np.isnan(mm[link]) else round(float(mm[link]), 3),
            pair_pct=None if np.isnan(joint_pct[link]) else round(joint_pct[link], 3),
            when="now" if link in due else "plan",
            reason=reasons[link],
            simulated=line.simulated,
        )
        for link in sorted(reasons, key=lambda link: (link not in due, link))
    ]


def plan_repair(
    line: LineConfig, survey: Survey, conditions: Sequence[Condition], include_planned: bool
) -> RepairPlan:
    """Groups the links to replace now into pieces; with `include_planned`, also the others."""
    mm = survey.lengths_mm
    items = {
        item.link: item
        for item in list_replacements(line, mm, survey.joint_pct, conditions)
        if include_planned or item.when == "now"
    }
    outer_links = {item.link or 0 for item in conditions if item.kind == "outer_link"}
    if (cuts := plan_cuts(items, outer_links, mm, line.chain)) is None:
        return RepairPlan([], "over half of its links need replacing")
    pieces = []
    for cut in cuts:
        numbers = cut.list_links(len(mm))
        inside = [items[number] for number in numbers if number in items]
        worst = max(inside, key=lambda item: (item.when == "now", item.pair_pct or 0))
        pieces.append(Piece(cut.first, numbers[-1], cut.links, len(inside), worst))
    return RepairPlan(pieces)


def _describe_joints(joint_pct: Floats, limit_pct: float) -> dict[int, str]:
    links = np.flatnonzero(joint_pct >= limit_pct).tolist()
    return {link: f"its pair is {joint_pct[link]:.2f} % long" for link in links}


def _find_links_past_limit(
    line: LineConfig, mm: Floats, joint_pct: Floats, alarms: Sequence[Condition]
) -> dict[int, str]:
    """Returns the reasons of the links that are damaged, and of every worn section's worn links.

    A section that is past its limit only because of a damaged link is not worn.
    """
    limits = line.file.limits
    located = [(a.link, a) for a in alarms if a.link is not None and a.link < len(mm)]
    damaged = _describe_joints(joint_pct, limits.joint_pct)
    damaged |= {link: alarm.message for link, alarm in located if alarm.kind != "section_wear"}
    is_raised = any(alarm.kind == "section_wear" for alarm in alarms)
    # A raised alarm stays until every section is below its limit by the deadband.
    section_limit_pct = limits.alarm_pct - limits.deadband_pct * is_raised
    link_pct: Floats = 100 * (mm / line.chain.pitch_mm - 1)
    section_pct = average_windows(link_pct, limits.section_pitches, True)
    link_pct[list(damaged)] = 0
    repaired_pct = average_windows(link_pct, limits.section_pitches, True)
    firsts = np.flatnonzero(repaired_pct >= section_limit_pct).tolist()
    sections = [
        (first, f"{limits.section_pitches} pitches from link {first} are {pct:.2f} % long")
        for pct, first in sorted(zip(section_pct[firsts].tolist(), firsts, strict=True))
    ]
    sections += [
        (first, alarm.message)
        for first, alarm in located
        if alarm.kind == "section_wear"
        and not repaired_pct[first] < min(section_pct[first], section_limit_pct)
    ]
    # A section may well begin or end with new links.
    is_worn = (joint_pct >= min(limits.warning_pct, section_limit_pct)).tolist()
    reasons = dict[int, str]()
    for first, reason in sections:
        links = ((first + step) % len(mm) for step in range(limits.section_pitches))
        reasons |= {link: reason for link in links if is_worn[link]}
    return reasons | damaged
