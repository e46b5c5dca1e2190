"""A chain's condition at one moment, as values that any thread may read."""

import math
from dataclasses import dataclass, field

import numpy as np

from service.geometry.problems import Cause
from service.geometry.scale import Shortfall
from service.geometry.types import Ints
from service.rules.motion import Motion
from service.rules.surface_damage import Damage
from service.tracking.chain_map import Origin, Splice
from service.tracking.survey import WearEstimate


@dataclass(frozen=True)
class ChainStatus:
    valid_at_s: float = -math.inf  # when the last valid frame arrived
    permit_until_s: float = -math.inf  # see `Watchdog`
    idle_until_s: float = -math.inf
    problem: str | None = None  # why the newest frame is not valid
    cause: Cause | None = None
    has_visibility_fault: bool = False  # the watchdog has a fault
    wear: WearEstimate | None = None  # is held while the chain cannot be seen
    unverified_reason: str | None = None  # why `wear` is not yet evidence of health
    is_scale_checked: bool = False  # a baseline or a caliper reading has confirmed the scale
    uncertainty_reason: str | None = "no frame has been measured yet"
    motion: Motion = field(default_factory=Motion)
    worst_link: int | None = None
    section_pct: float | None = None  # the worst section's wear, less the baseline
    coverage: float | None = None  # see `CoverageMonitor.compute_coverage`
    link_ids: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    origin: Origin = "count"
    baseline_pct: float = 0.0  # a stored length's elongation less this is the true one
    baseline_u_pct: float = 0.0  # its part of `wear.u_pct`
    frame_shortfall: Shortfall | None = None  # converts a frame's own lengths
    chain_number: int = 1
    trend_from_lap: int | None = None
    run_s: float = 0.0
    distance_mm: float = 0.0
    awaited_repairs: tuple[int, ...] = ()  # the IDs of their audit entries
    is_length_confirmed: bool = False  # the loop's length has been confirmed
    splices: list[Splice] = field(default_factory=list)  # that nobody has recorded
    damage: dict[int, Damage] = field(default_factory=dict)
