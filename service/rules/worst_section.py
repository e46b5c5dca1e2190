"""The wear of a running chain's worst section, whether or not that is past a limit."""

import math

import numpy as np

from service.tracking.chain_map import LinkValues
from service.tracking.survey import average_windows
from service.tracking.tracker import Tracker
from service.tracking.update import TrackUpdate


class WorstSection:
    """Uses the chain map and, while links have no numbers, the sections of the last two laps."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._ids = tracker.chain_map.ids
        # Mean link lengths.
        self._mapped_mm = -math.inf
        self._current_lap_mm = -math.inf
        self._previous_lap_mm = -math.inf

    def add_passes(self, update: TrackUpdate, section_pitches: int) -> None:
        tracker = self._tracker
        if update.laps:
            self._previous_lap_mm = self._current_lap_mm
            self._current_lap_mm = -math.inf
        if tracker.chain_map.ids is not self._ids:  # the links were mapped or repaired
            self._ids = tracker.chain_map.ids
            self._current_lap_mm = self._previous_lap_mm = -math.inf
        for key, reading in update.closed_passes:
            if isinstance(key, int):
                continue
            for first in reading.count, reading.count + 1 - section_pitches:
                links = map(tracker.get_reading, range(first, first + section_pitches))
                total_mm = sum(link.mm if link else -math.inf for link in links)
                self._current_lap_mm = max(self._current_lap_mm, total_mm / section_pitches)

    def set_map_values(self, values: LinkValues, section_pitches: int) -> None:
        means_mm = average_windows(values["mm"], section_pitches, closed=True)
        self._mapped_mm = float(np.fmax.reduce(means_mm, initial=-math.inf))

    def compute_wear_pct(self, baseline_pct: float) -> float | None:
        """Returns None until all links of some section have been measured."""
        mean_mm = max(self._mapped_mm, self._current_lap_mm, self._previous_lap_mm)
        if mean_mm < 0:
            return None
        return 100 * (mean_mm / self._tracker.chain.pitch_mm - 1) - baseline_pct
