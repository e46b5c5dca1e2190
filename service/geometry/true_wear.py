"""The true elongation in a photo or a survey, from the relative one and what else is known.

A reference and an entered outer link are evidence of the outer links' shortfall. A caliper and a
scale card measure the elongation itself, so the noise of the relative elongation does not enter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from service.config.chain import Chain
from service.config.scale_inputs import ScaleInputs
from service.geometry.scale import (
    Evidence,
    Shortfall,
    compute_caliper_sigma_pct,
    compute_shortfall_pct,
    create_new_chain_evidence,
    estimate_shortfall,
)
from service.geometry.types import COVERAGE_FACTOR

HEAD_SIGMA_PCT = 0.22  # of a pin's head from its axis, along the chain, if that is not measured
_BATCH_SIGMA_PCT = 0.04  # of the shortfall, between two chains of one make
_LOOSE_REFERENCE_PROBABILITY = 0.3  # of a reference that shows no clearance
_MAX_DISAGREEMENT_WIDTHS = 2  # of the two intervals, between a direct and a relative elongation


class Estimate(NamedTuple):
    """An elongation in percent, with the half-width of its 95 % interval."""

    pct: float
    u_pct: float


class Interval(NamedTuple):
    """An elongation whose error is lopsided: an unknown clearance mostly makes it read long."""

    pct: float
    u_pct: float
    u_below_pct: float
    u_above_pct: float


class ScaleConflictError(Exception):
    """A direct measurement of the elongation is outside what the outer links allow."""

    def __init__(self, direct_pct: float, min_pct: float, max_pct: float) -> None:
        super().__init__(direct_pct, min_pct, max_pct)


@dataclass(frozen=True)
class TrueWear:
    interval: Interval  # of the chain's true elongation
    shortfall: Shortfall  # converts any relative length of this chain
    # What shows that the joints are open, as under tension. None if a caliper has confirmed it.
    opening: Estimate | None

    @staticmethod
    def from_true_estimate(estimate: Estimate, scale_u_pct: float = 0.0) -> "TrueWear":
        """For lengths that need no conversion, and whose scale adds `scale_u_pct`."""
        return convert_estimate(estimate, Shortfall(0.0, scale_u_pct, -scale_u_pct, scale_u_pct))


def widen_estimate(estimate: Estimate, shortfall: Shortfall) -> Interval:
    """Adds the uncertainty of `shortfall` to an elongation that is already converted by it."""
    widths_pct = (
        shortfall.u_pct,
        shortfall.max_pct - shortfall.pct,
        shortfall.pct - shortfall.min_pct,
    )
    return Interval(estimate.pct, *(math.hypot(estimate.u_pct, pct) for pct in widths_pct))


def compute_head_sigma_pct(outer_link_count: float) -> float:
    """Returns by how much the heads' offsets move the mean of so many outer links."""
    return HEAD_SIGMA_PCT * math.sqrt(2 / max(outer_link_count, 1))


def create_reference_evidence(inputs: ScaleInputs, head_sigma_pct: float) -> list[Evidence]:
    """Returns the evidence of the reference, if `inputs` have one."""
    if inputs.reference_pct is None or inputs.reference_u_pct is None:
        return []
    sigma_pct = math.hypot(
        inputs.reference_u_pct / COVERAGE_FACTOR, _BATCH_SIGMA_PCT, head_sigma_pct
    )
    evidence = create_new_chain_evidence(inputs.reference_pct, sigma_pct)
    if inputs.is_reference_loose:
        evidence = evidence._replace(blunder_probability=_LOOSE_REFERENCE_PROBABILITY)
    return [evidence]


def estimate_from_caliper(
    inputs: ScaleInputs, pitch_mm: float, unevenness_sigma_pct: float
) -> Estimate:
    """Returns the elongation by the caliper reading of `inputs`.

    `unevenness_sigma_pct` is by how much the caliper's stretch differs from the one in the images.
    """
    assert inputs.caliper_mm
    sigma_pct = math.hypot(
        compute_caliper_sigma_pct(inputs.caliper_mm),
        math.sqrt(2) * HEAD_SIGMA_PCT / inputs.count_caliper_pitches(pitch_mm),
        unevenness_sigma_pct,
    )
    return Estimate(inputs.compute_caliper_pct(pitch_mm), COVERAGE_FACTOR * sigma_pct)


def convert_estimate(relative: Estimate, shortfall: Shortfall) -> TrueWear:
    true = Estimate(shortfall.to_true_pct(relative.pct), relative.u_pct)
    return TrueWear(widen_estimate(true, shortfall), shortfall, relative)


def estimate_true_wear(
    chain: Chain, relative: Estimate, inputs: ScaleInputs, head_sigma_pct: float = 0.0
) -> TrueWear:
    """Returns the wear of a roller chain by the prior, the reference and the entered outer link.

    `head_sigma_pct` is for the offsets of the outer links' heads, unless `relative` includes it.
    """
    evidence = create_reference_evidence(inputs, head_sigma_pct)
    wear = convert_estimate(relative, estimate_shortfall(chain, evidence, head_sigma_pct))
    interval = wear.interval._replace(pct=max(wear.interval.pct, 0.0))  # a slack chain reads short
    return TrueWear(interval, wear.shortfall, relative)


def add_direct_estimate(
    wear: TrueWear, relative: Estimate, direct: Estimate, is_taut: bool, allowance_pct: float = 0.0
) -> TrueWear:
    """Returns `wear` combined with a `direct` measurement, or raises `ScaleConflictError`.

    `is_taut` says that `direct` was taken under tension. `allowance_pct` is the u of an error that
    `direct` may not have at all. It widens the result, but gives the usual clearance no more weight.
    """
    pct, u_pct, u_below_pct, u_above_pct = wear.interval
    min_pct = pct - _MAX_DISAGREEMENT_WIDTHS * math.hypot(u_below_pct, direct.u_pct, allowance_pct)
    max_pct = pct + _MAX_DISAGREEMENT_WIDTHS * math.hypot(u_above_pct, direct.u_pct, allowance_pct)
    if not min_pct <= direct.pct <= max_pct:
        raise ScaleConflictError(direct.pct, pct - u_below_pct, pct + u_above_pct)
    weight = u_pct**2 / (u_pct**2 + direct.u_pct**2)
    true_u_pct = math.hypot(direct.u_pct * math.sqrt(weight), allowance_pct * weight)
    true = Estimate(pct + weight * (direct.pct - pct), true_u_pct)
    shortfall_pct = compute_shortfall_pct(relative.pct, true.pct)
    shortfall_u_pct = min(math.hypot(true.u_pct, relative.u_pct), u_pct)
    bounds_pct = shortfall_pct - shortfall_u_pct, shortfall_pct + shortfall_u_pct
    return TrueWear(
        widen_estimate(true, Shortfall()),
        Shortfall(shortfall_pct, shortfall_u_pct, *bounds_pct),
        None if is_taut else wear.opening,
    )
