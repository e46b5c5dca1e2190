"""Pin heads sit off their axes, so each link reads too long or too short by a constant."""

import numpy as np

from service.config.chain import Chain
from service.geometry.types import Floats

_MIN_DIFFERENCE_COUNT = 3
# Of the scatter: each frame is scaled by its outer links, which evens them out a little.
_VISIBLE_SHARE = {"roller": 0.83, "offset": 1.0}
# Greater differences between links are wear or damage:
_MAX_OFFSET_PCT = 1.2
_MAX_SCATTER_PCT = {"roller": 0.5, "offset": 0.35}  # on offset chain, uneven wear adds to it


def estimate_head_scatter_pct(lengths_mm: Floats, chain: Chain) -> float:
    """Returns the standard deviation that the heads add to a link's length; 0 if unknown.

    `lengths_mm` are those of consecutive links, and NaN where unmeasured. Outer links do not wear,
    so the parity whose links differ less shows the heads alone.
    """
    differences_pct: Floats = 100 * (lengths_mm[2:] - lengths_mm[:-2]) / chain.pitch_mm
    scatters_pct = []
    for parity in 0, 1:
        group_pct = differences_pct[parity::2]
        group_pct = group_pct[np.abs(group_pct) < _MAX_OFFSET_PCT]
        if len(group_pct) >= _MIN_DIFFERENCE_COUNT:
            scatters_pct.append(float(group_pct @ group_pct / len(group_pct) / 2) ** 0.5)
    scatter_pct = min(scatters_pct, default=0.0) / _VISIBLE_SHARE[chain.kind]
    return min(scatter_pct, _MAX_SCATTER_PCT[chain.kind])


def compute_head_offsets_mm(lengths_mm: Floats, chain: Chain) -> Floats:
    """Returns by how much each link of a new, closed chain reads long; NaN where unknown.

    A cranked link swaps inner and outer links somewhere, so an odd roller chain gives none.
    """
    offsets_mm = np.full(len(lengths_mm), np.nan)
    step = 2 if chain.kind == "roller" else 1
    for first in range(0 if len(lengths_mm) % step else step):
        group_mm = lengths_mm[first::step]
        if np.isfinite(group_mm).any():
            offsets_mm[first::step] = group_mm - np.nanmean(group_mm)
    limit_mm = _MAX_OFFSET_PCT / 100 * chain.pitch_mm
    return offsets_mm.clip(-limit_mm, limit_mm)
