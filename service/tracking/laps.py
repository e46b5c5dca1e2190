"""Accumulates the chain's travel into laps and into its running direction."""

import math

from service.tracking.chain_map import ChainMap
from service.tracking.parameters import Mapping


class LapCounter:
    """Positions are fractional link numbers at the station. `travel` is the odometer's, in pitches."""

    def __init__(self, chain_map: ChainMap) -> None:
        self._chain_map = chain_map
        # Where the last identified track ended: the link's ID, and the position's fraction plus travel.
        self._interruption: tuple[int, float] | None = None

    @property
    def lap_pitches(self) -> int:
        return len(self._chain_map) or Mapping.NOMINAL_LAP_PITCHES

    def mark_interruption(self, position: float, travel: float) -> None:
        self._interruption = int(self._chain_map.ids[int(position)]), position % 1 + travel

    def add_travel(self, move_pitches: float, position: float | None, travel: float) -> None:
        """Adds one move and, once `position` is known again, the travel during an interruption."""
        chain_map = self._chain_map
        if self._interruption and position is not None:
            link_id, phase = self._interruption
            self._interruption = None
            if (number := chain_map.find_number(link_id)) is not None:
                # Position plus travel is constant while every move is counted.
                sign = math.copysign(1, chain_map.net_travel_pitches)
                forward = sign * (number + phase - position - travel)
                rollback = min(Mapping.MAX_ROLLBACK_PITCHES, len(chain_map) / 4)
                chain_map.lap_travel_pitches += sign * (
                    (forward + rollback) % len(chain_map) - rollback
                )
        limit = Mapping.NOMINAL_LAP_PITCHES
        chain_map.lap_travel_pitches += move_pitches
        chain_map.net_travel_pitches = min(
            max(chain_map.net_travel_pitches + move_pitches, -limit), limit
        )

    def consume_lap(self) -> bool:
        """Returns whether a lap is complete, and if so starts the next."""
        is_complete = abs(self._chain_map.lap_travel_pitches) >= self.lap_pitches
        self._chain_map.lap_travel_pitches = math.fmod(
            self._chain_map.lap_travel_pitches, self.lap_pitches
        )
        return is_complete
