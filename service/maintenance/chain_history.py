"""Merges a chain's readings, surveys and laps into the history of its present life."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from service.geometry.types import Floats
from service.maintenance.readings import Entry, get_noon_s
from service.maintenance.wear_curves import Point, Source
from service.rules.conditions import Condition

WORST_POSITION = "the worst measured section"  # of a day's readings that have no position
_HALF_DAY_S = 43_200
_MAX_NEW_PCT = 0.5  # a reading on the day of a new chain that is above this is of the old one
# A fall is no noise if it exceeds both of these, and the readings' u:
_MIN_FALL_PCT = 0.4
_MIN_FALL_SHARE = 0.4


class LinkSnapshot(NamedTuple):
    """Every link's true length at one time, from a survey or a lap. NaN is unmeasured."""

    point: Point  # the whole chain's elongation
    mm: Floats
    u_mm: Floats  # without the error that all links share
    repeat_u_mm: Floats  # also without the link's own constant error, which cancels in its growth
    numbering: int  # snapshots with the same value use the same link numbers
    is_closed: bool = True
    damage: Sequence[Condition] = ()  # the alarms on its links


@dataclass
class ChainHistory:
    points: list[Point] = field(default_factory=list)  # in time order
    positions: dict[str, list[Point]] = field(default_factory=dict)
    snapshots: list[LinkSnapshot] = field(default_factory=list)
    repairs: list[Entry] = field(default_factory=list)
    repair_times_s: list[float] = field(default_factory=list)
    assumed_new_s: float | None = None  # when the readings fell, with no new chain recorded
    has_unexplained_fall: bool = False  # the last reading is far below those before it


def build_history(
    entries: Iterable[Entry],
    snapshots: Sequence[LinkSnapshot] = (),
    laps: Sequence[Point] = (),
    new_chain_s: float = -math.inf,
    repair_times_s: Sequence[float] = (),
) -> ChainHistory:
    """`laps`, `new_chain_s` and `repair_times_s` come from the line, if the chain has one."""
    entries = sorted(entries, key=lambda entry: entry.date)
    points = [*laps, *(snapshot.point for snapshot in snapshots)]
    new_chain = next((entry for entry in reversed(entries) if entry.kind == "new_chain"), None)
    if new_chain and (noon_s := get_noon_s(new_chain.date)) > new_chain_s:
        new_chain_s = noon_s
        points.append(_to_point(new_chain))

    def is_present(point: Point) -> bool:
        if abs(point.time_s - new_chain_s) < _HALF_DAY_S and point.source is not Source.LAP:
            return point.pct < _MAX_NEW_PCT
        return point.time_s >= new_chain_s

    readings = [(entry, _to_point(entry)) for entry in entries if entry.kind == "caliper"]
    readings = [(entry, point) for entry, point in readings if is_present(point)]
    history = ChainHistory(repairs=[entry for entry in entries if entry.kind == "replaced"])
    history.repair_times_s = sorted(
        [*repair_times_s, *(get_noon_s(entry.date) for entry in history.repairs)]
    )
    points = [*filter(is_present, points), *_average_days(readings, history.positions)]
    history.points = _drop_spikes(sorted(points))
    _cut_at_last_fall(history)
    start_s = history.points[0].time_s if history.points else math.inf
    history.snapshots = sorted(
        (item for item in snapshots if item.point.time_s >= start_s and is_present(item.point)),
        key=lambda item: item.point.time_s,
    )
    repaired_s = {repair.position.casefold(): get_noon_s(repair.date) for repair in history.repairs}
    for position, series in list(history.positions.items()):
        key = "" if position == WORST_POSITION else position.casefold()
        series = [
            point
            for point in series
            if point.time_s >= start_s and point.time_s > repaired_s.get(key, -math.inf)
        ]
        section = ChainHistory(_drop_spikes(series))
        _cut_at_last_fall(section)
        history.positions[position] = section.points
    history.positions = {name: series for name, series in history.positions.items() if series}
    return history


def _to_point(entry: Entry) -> Point:
    return Point(get_noon_s(entry.date), entry.elongation_pct or 0.0, entry.u_pct or 0.0)


def _average_days(
    readings: list[tuple[Entry, Point]], positions: dict[str, list[Point]]
) -> list[Point]:
    """Returns the mean of each day's `readings`, and adds each position's to `positions`."""
    means = []
    names = dict[str, str]()  # the first spelling of each position
    for _, group in groupby(readings, lambda reading: reading[0].date):
        day = list(group)
        unnamed = [point for entry, point in day if not entry.position]
        if len(unnamed) > 1:
            positions.setdefault(WORST_POSITION, []).append(max(unnamed))
        for entry, point in day:
            if entry.position:
                name = names.setdefault(entry.position.casefold(), entry.position)
                positions.setdefault(name, []).append(point)
        mean = day[0][1]
        if len(day) > 1:
            u_pct = fmean(point.u_pct for _, point in day) / len(day) ** 0.5
            mean = Point(mean.time_s, fmean(point.pct for _, point in day), u_pct)
        means.append(mean)
    return means


def _is_fall(before: Point, after: Point) -> bool:
    fall_pct = before.pct - after.pct
    if fall_pct < max(_MIN_FALL_PCT, _MIN_FALL_SHARE * before.pct):
        return False
    is_one_source = before.source is after.source
    shared_u_pct = 0.0 if is_one_source else math.hypot(before.shared_u_pct, after.shared_u_pct)
    return fall_pct > math.hypot(before.u_pct, after.u_pct, shared_u_pct)


def _drop_spikes(points: list[Point]) -> list[Point]:
    """Drops each point that both its neighbours contradict: a typing error, or a slack chain."""
    kept = points[:1]
    for point, following in pairwise(points[1:]):
        previous = kept[-1]
        is_low = _is_fall(previous, point) and following.pct > (previous.pct + point.pct) / 2
        is_high = _is_fall(point, following) and _is_fall(point, previous)
        if not (is_low or (is_high and following.pct > previous.pct - _MIN_FALL_PCT)):
            kept.append(point)
    return kept + points[1:][-1:]


def _cut_at_last_fall(history: ChainHistory) -> None:
    """Takes a fall that a later reading confirms for a new chain that was not recorded."""
    points = history.points
    for index in range(len(points) - 1, 0, -1):
        before, after = points[index - 1], points[index]
        if not _is_fall(before, after) or after.source is before.source is Source.LAP:
            continue
        repairs_s: Floats = np.array(history.repair_times_s)
        if ((before.time_s <= repairs_s) & (repairs_s <= after.time_s)).any():
            continue
        history.points = points[index:]
        history.assumed_new_s = after.time_s
        history.has_unexplained_fall = index == len(points) - 1
        return
