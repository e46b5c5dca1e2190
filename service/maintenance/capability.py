"""A type 1 gauge study (VDA 5): whether the gauge's spread and bias are small beside its tolerance."""

from dataclasses import dataclass

import numpy as np

from service.geometry.types import Floats

MIN_LAPS = 3
MIN_CAPABILITY = 1.33  # the least Cg or Cgk that passes
BIAS_SHARE = 0.1  # of the tolerance, on each side, that the gauge may take up
_MIN_SPREAD_PCT = 0.0005


@dataclass(frozen=True)
class Spread:
    chain_pct: float  # standard deviation of the chain's elongation from lap to lap
    link_mm: float  # the same of one link, pooled


def compute_spread(lengths_mm: Floats, pitch_mm: float) -> Spread | None:
    """Returns the spread of `lengths_mm` (laps, links).

    The wear estimate is not used: it is held at its peak, and so would understate the spread.
    """
    if len(lengths_mm) < MIN_LAPS or not lengths_mm.size:
        return None
    chain_pct = float(100 * lengths_mm.mean(1).std(ddof=1) / pitch_mm)
    return Spread(chain_pct, float(np.sqrt(lengths_mm.var(0, ddof=1).mean())))


def compute_capability(tolerance_pct: float, spread_pct: float, bias_pct: float = 0.0) -> float:
    """Returns Cgk or, with no bias, Cg."""
    return (BIAS_SHARE * tolerance_pct - abs(bias_pct)) / (3 * max(spread_pct, _MIN_SPREAD_PCT))
