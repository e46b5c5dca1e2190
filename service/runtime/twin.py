"""Compares a line's wear with its twin strand's after each lap."""

import numpy as np

from service.alarms.lifecycle import Alarm
from service.config.line import LineConfig
from service.rules.conditions import Condition
from service.rules.twins import Difference, Strand, compare_strands, get_twin_conditions
from service.runtime.feed import Feed
from service.runtime.snapshot import Snapshot


class TwinComparator:
    """Reads only the two lines' snapshots, so neither line ever waits for the other."""

    def __init__(self, feeds: dict[str, Feed]) -> None:
        self._feeds = feeds
        self._compared_key: tuple[object, ...] = ()
        self.difference: Difference | None = None

    def update_conditions(
        self, config: LineConfig, alarms: tuple[Alarm, ...]
    ) -> list[Condition] | None:
        """Returns the `twin_difference` conditions, or None before the first comparison."""
        if config.file.twin is None:
            self.difference = None
            self._compared_key = ()
            return []
        twin_id = config.file.twin.line
        snapshots = self._feeds[config.id].snapshot, self._feeds[twin_id].snapshot
        key = twin_id, *(snapshot.lap_count for snapshot in snapshots)
        if key != self._compared_key:
            own, twin = map(_extract_strand, snapshots)
            section_pitches = config.file.limits.section_pitches
            if own and twin and (result := compare_strands(own, twin, section_pitches)):
                self.difference = result
                self._compared_key = key
        is_active = any(alarm.kind == "twin_difference" and alarm.active for alarm in alarms)
        return get_twin_conditions(self.difference, config, is_active) if self.difference else None


def _extract_strand(snapshot: Snapshot) -> Strand | None:
    """Returns None without a trusted wear estimate, or if links were renumbered since the lap."""
    lap = snapshot.last_lap
    chain = snapshot.chain
    if lap is None or chain.wear is None or not np.array_equal(lap.ids, chain.link_ids):
        return None
    pitch_mm = snapshot.config.chain.pitch_mm
    elongations_pct = 100 * (lap.values["mm"].astype(float) / pitch_mm - 1) - chain.baseline_pct
    u_mm = lap.values["u_mm"][lap.values["samples"] > 0]
    link_u_pct = 100 * float(u_mm.sum()) / max(len(u_mm), 1) / pitch_mm
    return Strand(elongations_pct, chain.motion, pitch_mm, link_u_pct)
