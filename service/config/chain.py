"""A chain's nominal properties."""

from dataclasses import dataclass
from typing import Literal

ChainKind = Literal["roller", "offset"]
MIN_LINKS = 4
MAX_LINKS = 100_000
MIN_PITCH_MM = 1
MAX_PITCH_MM = 5000
MAX_SPEED_MM_S = 30_000
MIN_WEAR_LIMIT_PCT = 0.2
MAX_WEAR_LIMIT_PCT = 10
MIN_SPROCKET_TEETH = 4
MAX_SPROCKET_TEETH = 500
# The outer links of any chain that is made or fit to run are shorter than the pitch by:
MIN_SHORTFALL_PCT = -0.5
MAX_SHORTFALL_PCT = 2.5


@dataclass(frozen=True)
class Chain:
    """The field names are those of the line file's [chain] table. `links` is the link count."""

    kind: ChainKind
    pitch_mm: float
    pin_diameter_mm: float | None = None
    links: int | None = None
    max_speed_mm_s: float | None = None
    outer_link_mm: float | None = None  # between an outer link's pins, if that is known


def check_outer_link(kind: ChainKind, pitch_mm: float, outer_link_mm: float) -> None:
    """Raises `ValueError` if no such chain can have outer links of `outer_link_mm`."""
    if kind == "offset":
        raise ValueError("offset chain has no outer links: leave outer_link_mm out")
    if not MIN_SHORTFALL_PCT <= 100 * (1 - outer_link_mm / pitch_mm) <= MAX_SHORTFALL_PCT:
        raise ValueError(
            f"outer_link_mm is {outer_link_mm:g}, but it is the distance between the centres of an "
            f"outer link's pins, which is a little under the pitch of {pitch_mm:g} mm"
        )
