"""All links of a registered chain at a past date, from a survey or from a stored lap."""

from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from service.config.asset import RegisteredChain
from service.geometry.types import Floats
from service.maintenance.chain_history import LinkSnapshot
from service.runtime.register.chains import Register, create_snapshot
from service.tracking.survey import compute_joint_wear


class LinkTable(NamedTuple):
    """The arrays are (links,), with NaN where a value is unknown."""

    time: datetime
    mm: Floats
    u_mm: Floats
    joint_pct: Floats
    growth_pct: Floats


def find_link_table(
    register: Register, chain: RegisteredChain, until: datetime | None
) -> LinkTable | None:
    """Returns the newest survey or lap before `until`. A lap has the line's present link numbers."""
    tables = []
    snapshots = [
        create_snapshot(survey, links)
        for survey, links in register.surveys.list_results([chain.id])[chain.id]
        if until is None or survey.time < until
    ]
    if snapshots:
        tables.append(_tabulate_survey(snapshots, chain.pitch_mm))
    line = register.get_line(chain)
    if line and (found := line.laps.find_lap_links(until, line.snapshot.chain.link_ids)):
        mm: Floats = found.readings["mm"].astype(float)
        joint_pct = _compute_joint_pct(mm, chain.pitch_mm, True)
        u_mm: Floats = found.readings["u_mm"].astype(float)
        tables.append(LinkTable(found.lap.time, mm, u_mm, joint_pct, joint_pct * np.nan))
    return max(tables, key=lambda table: table.time, default=None)


def _compute_joint_pct(mm: Floats, pitch_mm: float, is_closed: bool) -> Floats:
    link_pct: Floats = 100 * (mm.astype(float) / pitch_mm - 1)
    return compute_joint_wear(link_pct, np.zeros(len(mm)), is_closed)[0]


def _tabulate_survey(snapshots: list[LinkSnapshot], pitch_mm: float) -> LinkTable:
    *earlier, newest = snapshots
    joint_pct = _compute_joint_pct(newest.mm, pitch_mm, newest.is_closed)
    growth_pct: Floats = joint_pct * np.nan
    for snapshot in earlier:
        if snapshot.numbering == newest.numbering:
            growth_pct = joint_pct - _compute_joint_pct(snapshot.mm, pitch_mm, True)
    mm: Floats = newest.mm.astype(float)
    u_mm: Floats = np.hypot(newest.u_mm, mm * newest.point.shared_u_pct / 100)
    return LinkTable(
        datetime.fromtimestamp(newest.point.time_s, UTC), mm, u_mm, joint_pct, growth_pct
    )
