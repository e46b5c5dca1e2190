"""What a line knows of its pin heads' offsets from their axes."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from service.config.chain import Chain
from service.geometry.heads import (
    compute_head_offsets_mm,
    estimate_head_scatter_pct,
)
from service.geometry.types import COVERAGE_FACTOR, Floats
from service.tracking.passes import Reading
from service.tracking.update import Lap, LinkKey

_WINDOW_LINKS = 120
_RELIABLE_LINKS = 40  # from which the scatter replaces a stored one
_UPDATE_LINKS = 4
_MAX_REFERENCE_SIGMAS = 3  # of the scatter; a greater correction is sway


@dataclass
class HeadState:
    scatter_pct: float | None = None  # the standard deviation that the heads add to a link
    # From the baseline: its entry's ID, and by how much each link ID read long when it was new.
    baseline_id: int | None = None
    offsets_mm: dict[int, float] = field(default_factory=dict)


class PinHeads:
    def __init__(self, state: HeadState, chain: Chain) -> None:
        self._state = state
        self._chain = chain
        self._is_restored = state.scatter_pct is not None
        self._lengths_mm = deque[float](maxlen=_WINDOW_LINKS)
        self._corrections_pct = deque[float](maxlen=_RELIABLE_LINKS)
        self._last_count = 0
        self._pass_count = 0

    @property
    def scatter_pct(self) -> float:
        return self._state.scatter_pct or 0.0

    def add_pass(self, reading: Reading) -> None:
        if abs(reading.count - self._last_count) != 1:
            self._lengths_mm += [math.nan] * 2
        self._last_count = reading.count
        self._lengths_mm.append(reading.mm if reading.is_direct else math.nan)
        if reading.correction_pct is not None:
            self._corrections_pct.append(reading.correction_pct)
        self._pass_count += 1
        interval = _UPDATE_LINKS if self._pass_count < _RELIABLE_LINKS else _RELIABLE_LINKS
        if self._pass_count % interval or (self._is_restored and interval == _UPDATE_LINKS):
            return
        self._state.scatter_pct = estimate_head_scatter_pct(np.array(self._lengths_mm), self._chain)

    def set_baseline(self, entry_id: int, links: Lap) -> None:
        offsets_mm = compute_head_offsets_mm(links.values["mm"].astype(float), self._chain)
        is_known = np.isfinite(offsets_mm)
        ids: list[int] = links.ids[is_known].tolist()
        self._state.baseline_id = entry_id
        self._state.offsets_mm = dict(zip(ids, offsets_mm[is_known].round(4).tolist(), strict=True))

    def withdraw_baseline(self, entry_id: int) -> None:
        if self._state.baseline_id == entry_id:
            self._state.baseline_id = None
            self._state.offsets_mm = {}

    def correct_length(self, key: LinkKey, mm: float, u_mm: float) -> tuple[float, float]:
        """Returns a link's length between its pins' axes, and its u."""
        mm_per_pct = self._chain.pitch_mm / 100
        offset_mm = self._state.offsets_mm.get(key) if isinstance(key, int) else None
        if offset_mm is None:
            return mm, max(u_mm, COVERAGE_FACTOR * self.scatter_pct * mm_per_pct)
        return mm - offset_mm, math.sqrt(2) * u_mm  # the baseline has the same noise

    def correct_lap(self, lap: Lap) -> Lap:
        values = lap.values.copy()
        lengths_mm: Floats = values["mm"]
        u_mm: Floats = values["u_mm"]
        if not self._state.offsets_mm:
            min_u_mm = COVERAGE_FACTOR * self.scatter_pct * self._chain.pitch_mm / 100
            np.maximum(u_mm, min_u_mm, out=u_mm)
        elif len(values):
            rows = map(self.correct_length, lap.ids.tolist(), lengths_mm.tolist(), u_mm.tolist())
            lengths_mm[:], u_mm[:] = np.transpose(list(rows))
        return Lap(lap.ids, values)

    def compute_reference_error_pct(self, correction_pct: float | None) -> float:
        """Returns how much of a scale correction may come from outer links that read short."""
        if correction_pct is None or not self._corrections_pct or self._state.offsets_mm:
            return 0.0
        excess_pct = correction_pct - fmean(self._corrections_pct)
        return min(max(excess_pct, 0.0), _MAX_REFERENCE_SIGMAS * self.scatter_pct)

    def compute_mean_sigma_pct(self, link_count: float) -> float:
        """Returns the error that the outer links' heads leave in the scale of `link_count` links."""
        if self._chain.kind == "offset":
            return 0.0
        return self.scatter_pct / math.sqrt(max(link_count / 2, 1))

    def compute_section_u_pct(self, link_count: int) -> float:
        if self._state.offsets_mm:
            return 0.0
        return COVERAGE_FACTOR * self.compute_mean_sigma_pct(link_count)
