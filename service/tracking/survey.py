"""Pure functions from the lengths of a chain's links to its elongation and its joints' wear.

Elongation is in percent over the nominal pitch. `closed` joins the last link to the first.
"""

import math
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from service.config.chain import Chain
from service.geometry.types import Floats
from service.tracking.chain_map import LinkValues, create_unmeasured_values
from service.tracking.parameters import Elongation, Mapping
from service.tracking.passes import Reading

_UNSEEN_U_PCT = 2.0  # a section can be new while the rest is at its limit


@dataclass(frozen=True)
class SectionElongation:
    """The elongation over `pitches` links from link number `first`."""

    first: int
    pitches: int
    elongation_pct: float
    u_pct: float


@dataclass(frozen=True)
class WearEstimate:
    """The elongation of a running chain."""

    elongation_pct: float
    u_pct: float
    latest_pct: float = 0.0  # the elongation from each link's last pass, even if that was slack
    whole: bool = False  # nearly every link contributed
    pitches: int = 0  # the stretch of chain that has passed, up to some laps
    seen_share: float = 1.0  # of the loop
    link_count: int = 0  # that contributed
    median_pct: float = 0.0  # of the pairs of links, while the estimate is partial

    @property
    def is_partial(self) -> bool:
        """Whether the estimate is that of a section, which the rest may differ from."""
        return self.seen_share < Mapping.COMPLETE_SHARE

    @property
    def sampling_u_pct(self) -> float:
        """By how much the links that were not seen could change the chain's elongation."""
        return max(self.elongation_pct, _UNSEEN_U_PCT) * (1 - self.seen_share)


@dataclass(frozen=True)
class Survey:
    """Arrays are indexed by link number."""

    lengths_mm: Floats  # NaN where unmeasured
    pair_pct: Floats  # of each link with the next; NaN where either is unmeasured
    pair_u_pct: Floats
    joint_pct: Floats  # see `compute_joint_wear`
    joint_u_pct: Floats
    total: SectionElongation | None  # over the whole chain
    worst_section: SectionElongation | None
    worst_link: int | None
    coverage: float  # the measured share of the links


def find_longest_link(values: LinkValues) -> int | None:
    """Returns the index of the longest measured link, if any."""
    lengths_mm: Floats = np.fmax(values["mm"], 0)  # NaN becomes 0
    return int(lengths_mm.argmax()) if values["samples"].any() else None


def compute_median_elongation(values: LinkValues, chain: Chain) -> float:
    """Returns the median elongation of the pairs of adjacent links; there must be one."""
    pairs_mm: Floats = values["mm"][:-1] + values["mm"][1:]
    measured_mm: list[float] = pairs_mm[np.isfinite(pairs_mm)].tolist()
    return 50 * median_low(measured_mm) / chain.pitch_mm - 100


def _compute_mean_u(link_u_pct: float, link_count: int, chain: Chain) -> float:
    """Returns the u of the elongation over `link_count` links, each with `link_u_pct`."""
    sway_pct = Elongation.OFFSET_CHAIN_SYSTEMATIC_SHARE * link_u_pct * (chain.kind == "offset")
    return math.hypot(link_u_pct / link_count**0.5, max(Elongation.SYSTEMATIC_U_PCT, sway_pct))


def compute_elongation(
    values: LinkValues, chain: Chain, closed: bool, baseline_pct: float = 0
) -> SectionElongation | None:
    """Returns the elongation of the whole chain; None if no two adjacent links are measured.

    It averages pairs of one inner and one outer link, so unmeasured links cause no bias.
    """
    mm: Floats = values["mm"].astype(float)
    link_count = int(np.count_nonzero(~np.isnan(mm)))
    if closed:
        mm = np.append(mm, mm[:1])
    pairs_mm = mm[:-1] + mm[1:]
    pairs_mm = pairs_mm[~np.isnan(pairs_mm)]
    u_mm = values["u_mm"][values["samples"] > 0]
    if not len(pairs_mm) or not len(u_mm):
        return None
    elongation_pct = 50 * float(pairs_mm.sum()) / len(pairs_mm) / chain.pitch_mm - 100
    link_u_pct = 100 * float(u_mm.sum()) / len(u_mm) / chain.pitch_mm
    u_pct = _compute_mean_u(link_u_pct, link_count, chain)
    return SectionElongation(0, link_count, elongation_pct - baseline_pct, u_pct)


def compute_joint_wear(link_pct: Floats, u_pct: Floats, closed: bool) -> tuple[Floats, Floats]:
    """Returns each link's joint wear and its u, from the links' elongations; NaN where unknown.

    The mean elongation of a pair is assigned to its longer link, and a link that is the longer of
    two pairs takes the larger. One that is shorter than both neighbours keeps its own elongation.
    """
    ends = (link_pct[-1:], link_pct[:1]) if closed else ([np.nan], [np.nan])
    padded: Floats = np.concatenate([ends[0], link_pct, ends[1]])
    before = padded[:-2]
    after = padded[2:]
    exceeds_after = after <= link_pct
    pairs_before = (before <= link_pct) & ~(exceeds_after & (after > before))
    partners = np.arange(len(link_pct)) + np.where(pairs_before, -1, exceeds_after)
    partners %= max(len(link_pct), 1)
    is_unpaired = ~pairs_before & ~exceeds_after
    joint_pct: Floats = (link_pct + link_pct[partners]) / 2
    joint_pct[is_unpaired & np.isnan(before + after)] = np.nan
    pair_u_pct: Floats = np.hypot(u_pct, u_pct[partners]) / 2
    return joint_pct, np.where(is_unpaired, u_pct, pair_u_pct)


def compute_survey(
    values: LinkValues, chain: Chain, section_pitches: int, closed: bool, baseline_pct: float = 0
) -> Survey:
    """Returns every estimate of a chain, with `baseline_pct` subtracted."""
    link_pct = 100 * (values["mm"].astype(float) / chain.pitch_mm - 1) - baseline_pct
    u_pct = 100 * values["u_mm"].astype(float) / chain.pitch_mm
    section_pct = average_windows(link_pct, section_pitches, closed)
    worst_section = None
    if np.isfinite(section_pct).any():
        first = int(np.nanargmax(section_pct))
        link_u_pct = float(average_windows(u_pct, section_pitches, closed)[first])
        section_u_pct = _compute_mean_u(link_u_pct, section_pitches, chain)
        worst_section = SectionElongation(
            first, section_pitches, float(section_pct[first]), section_u_pct
        )
    return Survey(
        chain.pitch_mm * (1 + link_pct / 100),
        average_windows(link_pct, 2, closed),
        np.sqrt(average_windows(u_pct**2, 2, closed) / 2),
        *compute_joint_wear(link_pct, u_pct, closed),
        compute_elongation(values, chain, closed, baseline_pct),
        worst_section,
        find_longest_link(values),
        float(np.isfinite(link_pct).sum() / max(len(values), 1)),
    )


def average_windows(values: Floats, length: int, closed: bool) -> Floats:
    """Returns the mean of the `length` values from each index on; NaN where there are too few."""
    if length > len(values):
        return np.full(len(values), np.nan)
    tail = values[: length - 1] if closed else np.full(length - 1, np.nan)
    return np.convolve(np.concatenate([values, tail]), np.full(length, 1 / length), "valid")


def has_repeating_lengths(passes: dict[int, list[Reading]]) -> bool:
    """Returns whether nearly all links have the same length on their first and their last pass."""
    has_changed = [
        abs(first.mm - later[-1].mm) > math.hypot(first.comparison_u_mm, later[-1].comparison_u_mm)
        for first, *later in filter(None, passes.values())
        if later
    ]
    return bool(sum(has_changed) < max(2, Elongation.MAX_CHANGED_SHARE * len(has_changed)))


def combine_passes(passes: dict[int, list[Reading]], link_count: int) -> LinkValues:
    """Returns each link's weighted mean over its `passes`, which are keyed by link number.

    The passes share the error from dirt on the pins, so u is that of the best one.
    """
    values = create_unmeasured_values(link_count)
    for number, readings in passes.items():
        # Slack only shortens, so a pass that is clearly shorter than a confirmed one is excluded.
        longest = max(readings, key=lambda reading: (reading.sample_count > 1, reading.mm))
        mm, u_mm, samples = np.transpose(
            [(link.mm, link.u_mm, link.sample_count) for link in readings]
        )
        is_taut = mm > longest.mm - 2 * np.hypot(u_mm, longest.u_mm)
        mean_mm = np.average(mm[is_taut], weights=u_mm[is_taut] ** -2)
        values[number] = mean_mm, u_mm[is_taut].min(), np.nan, samples[is_taut].sum()
    return values
