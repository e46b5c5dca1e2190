"""The pins that have lately been seen, carried along with the chain after they leave the view.

In a short view, a new pin may share no frame with the pin before it. Its distance from that pin on
the trail then gives its count, and measures the links in between. Positions are in pitches from
the station.
"""

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from service.geometry.run import MAX_GAP_PITCHES, count_whole_pitches
from service.geometry.types import Floats, Ints
from service.tracking.matching import clamp_values
from service.tracking.parameters import Following


@dataclass(frozen=True)
class Span:
    """The distance between two pins that no run has joined."""

    counts: range  # of the links between them
    pitches: float
    sigma_pitches: float

    def to_reversed(self) -> "Span":
        return replace(self, counts=range(1 - self.counts.stop, 1 - self.counts.start))


class PinTrail:
    def __init__(self, positions: Floats, counts: Ints) -> None:
        self._positions: dict[int, float] = dict(
            zip(counts.tolist(), positions.tolist(), strict=True)
        )
        self._unconfirmed: dict[int, Span] = {}  # by the count of the new pin

    def interpolate_counts(self, positions: Floats | float) -> Floats:
        """Returns the fractional counts at `positions`. Links beyond the trail count as nominal."""
        counts = sorted(self._positions)
        known = [self._positions[count] for count in counts]
        outside: Floats = positions - clamp_values(positions, known[0], known[-1])
        return np.asarray(np.interp(positions, known, counts) + outside)

    def find_nearest(self, position: float) -> tuple[int, float]:
        """Returns the count of the pin nearest to `position`, and the signed distance from it."""
        count = min(self._positions, key=lambda count: abs(position - self._positions[count]))
        return count, position - self._positions[count]

    def find_count(self, position: float, may_be_broken: bool) -> int | None:
        """Returns the count of a pin at `position`, or None if no pin of this chain can be there.

        `may_be_broken` allows a distance that only a broken joint explains.
        """
        nearest, distance = self.find_nearest(position)
        count = float(self.interpolate_counts(position))
        if abs(distance) < Following.PIN_TOLERANCE_PITCHES:
            return nearest
        if min(self._positions) < count < max(self._positions):
            is_whole = abs(count - round(count)) < Following.PIN_TOLERANCE_PITCHES
            return round(count) if is_whole else None
        link_count = count_whole_pitches(abs(distance), may_be_broken)
        return (
            None if link_count is None else nearest + (link_count if distance > 0 else -link_count)
        )

    def measure_move(self, positions: Floats, counts: Ints) -> float | None:
        """Returns the median move of the pins that are on the trail, or None if none is."""
        pins = zip(positions.tolist(), counts.tolist(), strict=True)
        moves = [end - self._positions[count] for end, count in pins if count in self._positions]
        return float(median(moves)) if moves else None

    def move_pins(self, move: float) -> None:
        self._positions = {count: position + move for count, position in self._positions.items()}

    def add_pins(
        self, positions: Floats, counts: Ints, is_run: bool, sigma_pitches: float | None
    ) -> list[Span]:
        """Adds a frame's pins. Returns the spans whose new pin has now been seen a second time.

        `sigma_pitches` is that of the trail's positions, or None if they are not measured.
        """
        seen: dict[int, float] = dict(zip(counts.tolist(), positions.tolist(), strict=True))
        confirmed = [self._unconfirmed.pop(count) for count in seen if count in self._unconfirmed]
        known = self._positions | seen
        for count in seen.keys() - self._positions.keys():
            if sigma_pitches is None or min(self._positions) < count < max(self._positions):
                continue
            if count > max(self._positions):
                neighbour = max(other for other in known if other < count)
            else:
                neighbour = min(other for other in known if other > count)
            if not (is_run and neighbour in seen):
                links = range(min(count, neighbour), max(count, neighbour))
                distance = abs(known[count] - known[neighbour])
                self._unconfirmed[count] = Span(links, distance, sigma_pitches)
        # The nearest pin stays however far it is, since it defines the count.
        limit = max(MAX_GAP_PITCHES, min(map(abs, known.values())))
        self._positions = {
            count: position
            for count, position in known.items()
            if count in seen or abs(position) <= limit
        }
        self._unconfirmed = {
            count: span for count, span in self._unconfirmed.items() if count in self._positions
        }
        return confirmed
