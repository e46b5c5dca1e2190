"""Estimates the elongation of a running chain over its last lap.

The chain map is used if the links are identified and it is nearly complete. Otherwise the most
recent links stand in for it, so that wear is measured even when identity is unknown.
"""

import math
from dataclasses import replace

import numpy as np

from service.config.chain import Chain
from service.geometry.types import Floats
from service.tracking.chain_map import LinkValues, create_unmeasured_values
from service.tracking.parameters import Elongation, Mapping
from service.tracking.survey import WearEstimate, compute_elongation, compute_median_elongation
from service.tracking.track import Track


class ElongationEstimator:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._estimate: WearEstimate | None = None
        self._earlier_values = create_unmeasured_values(0)  # the links before the current track
        self._earlier_first_count = 0
        self._skipped_track_count = 0
        self._restored_pitches = 0
        self._min_position = math.inf
        self._max_position = -math.inf

    def restore_estimate(self, wear: WearEstimate, lap_pitches: int) -> None:
        """Takes `wear` as the result of the lap before the first frame."""
        self._fill_lap(wear, lap_pitches)
        self._restored_pitches = lap_pitches

    def add_position(self, station_position: float) -> None:
        self._min_position = min(self._min_position, station_position)
        self._max_position = max(self._max_position, station_position)

    def end_track(self, track: Track, was_identified: bool, lap_pitches: int) -> None:
        """Keeps the links of a `track` that is ending, or the estimate if that covered a lap."""
        counts = track.sequence.counts
        covers_lap = len(self._earlier_values) + len(counts) >= Mapping.COMPLETE_SHARE * lap_pitches
        if was_identified and self._estimate and covers_lap:
            self._fill_lap(self._estimate, lap_pitches)
        elif counts:
            self._skipped_track_count += 1
            if (
                len(counts) > Elongation.VIEW_LINKS
                or abs(counts.start - self._earlier_first_count) >= len(counts)
                or self._skipped_track_count > Elongation.MAX_SKIPPED_TRACKS
            ):
                self._earlier_values = self._append_to_earlier(
                    track.sequence.get_values(), lap_pitches
                )
                self._earlier_first_count = counts.start
                self._skipped_track_count = 0

    def estimate_wear(
        self,
        map_values: LinkValues | None,
        last_pass_mm: Floats,
        track: Track,
        station_count: int,
        lap_pitches: int,
    ) -> WearEstimate | None:
        """Returns the new estimate, or the previous one if too few links are measured.

        `map_values` is None unless the links are identified. `last_pass_mm` has the length of each
        link of the map on its last pass, or 0.
        """
        values = map_values if map_values is not None else create_unmeasured_values(0)
        uses_map = int(np.count_nonzero(values["samples"])) >= Mapping.COMPLETE_SHARE * lap_pitches
        if not uses_map:
            window = track.sequence.get_window(station_count, lap_pitches)
            values = self._append_to_earlier(track.sequence.get_values(window), lap_pitches)
        if (total := compute_elongation(values, self._chain, closed=uses_map)) is None:
            return self._estimate
        latest_pct = total.elongation_pct
        if uses_map:
            slack_mm = np.fmax(values["mm"] - last_pass_mm, 0)[last_pass_mm > 0].sum()
            latest_pct -= 100 * float(slack_mm) / total.pitches / self._chain.pitch_mm
        pitches = self._restored_pitches + int(max(self._max_position - self._min_position, 0))
        # Tracks that break list the same links again, so the travel limits how many were seen.
        seen_links = max(pitches, min(total.pitches, pitches + Elongation.VIEW_LINKS))
        seen_links = max(seen_links, total.pitches * uses_map)
        self._estimate = WearEstimate(
            total.elongation_pct,
            total.u_pct,
            latest_pct,
            uses_map or len(track.sequence) >= lap_pitches,
            pitches,
            min(seen_links / lap_pitches, 1.0),
            total.pitches,
        )
        if self._estimate.is_partial:
            median_pct = compute_median_elongation(values, self._chain)
            self._estimate = replace(self._estimate, median_pct=median_pct)
        return self._estimate

    def _fill_lap(self, wear: WearEstimate, lap_pitches: int) -> None:
        self._earlier_values = create_unmeasured_values(lap_pitches)
        self._earlier_values["mm"] = self._chain.pitch_mm * (1 + wear.elongation_pct / 100)

    def _append_to_earlier(self, values: LinkValues, lap_pitches: int) -> LinkValues:
        """Returns the last lap of links. An unmeasured one keeps two tracks from forming a pair."""
        parts = [self._earlier_values, create_unmeasured_values(1), values]
        return np.concatenate(parts, dtype=values.dtype)[-lap_pitches - 1 :]
