"""The odometer's output: a frame with its counts. Pins are in the order of rising counts."""

import math
from dataclasses import dataclass, replace

from service.geometry.plates import reverse_descriptors
from service.geometry.types import Bools, Ints
from service.tracking.matching import LinkFeatures
from service.tracking.observation import Observation
from service.tracking.pin_trail import Span


@dataclass(frozen=True)
class Move:
    """Any frame that the odometer has followed, even one without a run."""

    frame_number: int
    counts: Ints  # of the pins
    position: float  # the count at the station, with its fraction
    move_pitches: float  # positive towards rising counts, so `position` then falls
    reach_pitches: float  # the largest move that the top speed allows
    is_short_view: bool
    spans: list[Span]

    def to_reversed(self) -> "Move":
        """Returns the move as counted in the opposite direction: link `c` becomes link `-c`."""
        return replace(
            self,
            counts=1 - self.counts[::-1],
            position=1 - self.position,
            move_pitches=-self.move_pitches,
            spans=[span.to_reversed() for span in self.spans],
        )


@dataclass(frozen=True)
class Step(Move):
    """A frame with a run."""

    observation: Observation
    links: LinkFeatures  # every link from the first pin on, with the background subtracted
    has_background: Bools  # for each link; see `BackgroundModel.subtract_background`
    is_counted: bool  # False starts a new count, unrelated to the previous one
    slope: float  # of the run, against its mean direction

    @property
    def station_count(self) -> int:
        return math.floor(self.position)

    @property
    def link_counts(self) -> range:
        return range(self.counts[0], self.counts[-1])

    def to_reversed(self) -> "Step":
        step = super().to_reversed()
        assert isinstance(step, Step)
        links = self.links
        return replace(
            step,
            observation=self.observation.to_reversed(),
            links=LinkFeatures(
                links.mm[::-1], links.u_mm[::-1], reverse_descriptors(links.descriptors)
            ),
            has_background=self.has_background[::-1],
        )
