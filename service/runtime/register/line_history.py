"""What a running line adds to its chain's entry in the register."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from service.config.asset import MAX_TEXT_LENGTH
from service.config.line import LineConfig
from service.geometry.types import Floats
from service.maintenance.chain_history import ChainHistory, LinkSnapshot, build_history
from service.maintenance.forecast import rescale_to_recent_duty
from service.maintenance.readings import Entry
from service.maintenance.wear_curves import Point, Source
from service.rules.conditions import Condition
from service.runtime.line import Line
from service.runtime.queries import survey_links
from service.runtime.snapshot import Snapshot
from service.storage.records import Window

_GROWTH_AGES_DAYS = 90, 30, 7  # of the laps that each link's latest reading is compared with
_LINE_NUMBERING = 0  # no survey has this ID
_MIN_LAP_U_PCT = 0.01


def describe_asset(config: LineConfig) -> dict[str, object]:
    """Returns the fields of an `Asset` that the line's file decides."""
    chain = config.file.chain
    limits = config.file.limits
    values: dict[str, object] = {
        "chain": chain.name and chain.name[:MAX_TEXT_LENGTH],
        "pitch_mm": chain.pitch_mm,
        "kind": chain.kind,
        "links": chain.links,
        "limit_pct": limits.alarm_pct,
        "joint_limit_pct": limits.joint_pct,
    }
    return {name: value for name, value in values.items() if value is not None}


def build_line_history(
    line: Line, entries: Sequence[Entry], surveys: Sequence[LinkSnapshot]
) -> ChainHistory:
    """Returns the history of the line's present chain, with what was entered before its camera."""
    status = line.snapshot.chain
    times_s, pct, u_pct, *_ = line.laps.get_trend(status.chain_number)
    rows = zip(times_s.tolist(), pct.tolist(), u_pct.tolist(), strict=True)
    laps = [_create_point(*row, status.baseline_u_pct) for row in rows]
    new_chain_s = -math.inf
    if status.chain_number > 1:
        new_chain_s = laps[0].time_s if laps else time.time()
    repair_times_s = []
    if status.trend_from_lap and (
        before := line.laps.list_laps(Window(1, before=status.trend_from_lap))
    ):
        repair_times_s = [before[0].time.timestamp() + 1e-3]
    snapshots = _list_snapshots(line)
    if snapshots and not status.trend_from_lap and laps:  # it has been repaired since its last lap
        repair_times_s.append(laps[-1].time_s + 1e-3)
    # Only the newest snapshot is a point: the others are among the laps already.
    history = build_history(entries, [*surveys, *snapshots[-1:]], laps, new_chain_s, repair_times_s)
    if snapshots and len(snapshots[-1].mm):
        history.snapshots = snapshots
        history.repairs = []  # their link numbers are a survey's
    return history


def rescale_to_duty(history: ChainHistory, line: Line) -> ChainHistory:
    """Returns `history` with times as if the line had always run at its recent duty.

    Before the first lap the distance is unknown, so calendar time is kept.
    """
    times_s, *_, distance_m = line.laps.get_trend(line.snapshot.chain.chain_number)
    if not len(times_s):
        return history
    shifts_s: Floats = rescale_to_recent_duty(times_s, distance_m)[0] - times_s

    def shift_times(values_s: list[float]) -> list[float]:
        shifted_s: Floats = np.interp(values_s, times_s, shifts_s) + values_s
        return list(shifted_s.tolist())

    shifted_s = shift_times([point.time_s for point in history.points])
    points = [p._replace(time_s=s) for p, s in zip(history.points, shifted_s, strict=True)]
    return replace(
        history, points=sorted(points), repair_times_s=shift_times(history.repair_times_s)
    )


def _create_point(time_s: float, pct: float, u_pct: float, shared_u_pct: float) -> Point:
    own_u_pct = math.sqrt(max(u_pct**2 - shared_u_pct**2, _MIN_LAP_U_PCT**2))
    return Point(time_s, pct, own_u_pct, Source.LAP, shared_u_pct)


def _list_snapshots(line: Line) -> list[LinkSnapshot]:
    """Returns some earlier laps of the present links, and last their latest readings."""
    snapshot, values, survey = survey_links(line)
    status = snapshot.chain
    if status.wear is None:
        return []
    now = datetime.now(UTC)
    snapshots = {}
    for age_days in _GROWTH_AGES_DAYS:
        found = line.laps.find_lap_links(now - timedelta(age_days), status.link_ids)
        if found and found.lap.chain == status.chain_number:
            lap, readings = found
            point = _create_point(
                lap.time.timestamp(), lap.elongation_pct, lap.u_pct, status.baseline_u_pct
            )
            u_mm = readings["u_mm"]
            snapshots[lap.id] = LinkSnapshot(point, readings["mm"], u_mm, u_mm, _LINE_NUMBERING)
    # The estimate is held while the chain stands or is not seen, so it has its last lap's time.
    newest = line.laps.list_laps(Window(1))
    is_held = newest and newest[0].chain == status.chain_number
    time_s = newest[0].time.timestamp() + 2e-3 if is_held else now.timestamp()
    point = _create_point(
        time_s, status.wear.elongation_pct, status.wear.u_pct, status.baseline_u_pct
    )
    u_mm = values["u_mm"]
    latest = LinkSnapshot(point, survey.lengths_mm, u_mm, u_mm, _LINE_NUMBERING)
    return [*snapshots.values(), latest]


def list_damage(snapshot: Snapshot) -> list[Condition]:
    """Returns the active alarms that no forecast of the chain or of a numbered section covers."""
    return [
        alarm
        for alarm in snapshot.alarms
        if alarm.active
        and alarm.severity == "alarm"
        and alarm.kind != "chain_wear"
        and (alarm.kind != "section_wear" or alarm.link is None)
    ]
