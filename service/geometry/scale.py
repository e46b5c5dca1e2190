"""The estimate of a chain's scale from all the evidence.

Lengths are first measured relative to the outer links, as if those had the nominal pitch. Makers
punch the outer plates short by the joints' clearance, so a true length is a relative one less the
outer links' shortfall. The shortfall is a constant of each chain, in percent of the pitch.

Offset chain has no outer links. Its lengths are relative to the calibration, whose error is then
the shortfall.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from service.config.chain import MAX_SHORTFALL_PCT, MIN_SHORTFALL_PCT, Chain
from service.geometry.spacing import Spacings
from service.geometry.types import COVERAGE_FACTOR, Floats

# ISO 606 lets a new chain be 0 to 0.15 % long.
NEW_LENGTH_PCT = 0.075
_NEW_LENGTH_SIGMA_PCT = 0.04
# Between the standards' least clearance, 0.025 to 0.05 mm, and the 0.11 mm seen on photos.
_CLEARANCE_MM = 0.08
_CLEARANCE_SIGMA_MM = 0.03
# Some chains are much looser, and on a few the outer links have stretched. The excess over the
# expected shortfall is exponential. Each is its probability and its mean excess in percent.
_LOOSE_CHAIN = 0.396, 0.45
_STRETCHED_CHAIN = 0.004, -0.4
_CALIBRATION_SIGMA_PCT = 0.055  # from the placing of the board, and from heat
_CALIPER_SIGMA_MM = 0.03
_CALIPER_SIGMA_PCT = 0.02  # from tension and heat
_GRID_PCT = np.arange(-1200, 1201) / 200
_MIN_SIGMA_PCT = 0.01  # which the grid resolves
_TAIL_PROBABILITY = 0.025


class Evidence(NamedTuple):
    """One measurement of the shortfall. It may be a blunder, with the wider `blunder_sigma_pct`."""

    shortfall_pct: float
    sigma_pct: float
    blunder_probability: float = 0.01
    blunder_sigma_pct: float = 1.0


@dataclass(frozen=True)
class Shortfall:
    """The estimate of the shortfall. The default stands for lengths that are true already."""

    pct: float = 0.0
    u_pct: float = 0.0  # the error is within this with a probability of 95 %
    # The central 95 % interval, which lies mostly above `pct` while little is known:
    min_pct: float = 0.0
    max_pct: float = 0.0

    @property
    def factor(self) -> float:
        """The ratio of a true length to a relative one."""
        return 1 - self.pct / 100

    def to_true_pct(self, relative_pct: float) -> float:
        """Converts an elongation relative to the outer links to one over the nominal pitch."""
        return (100 + relative_pct) * self.factor - 100


def compute_shortfall_pct(relative_pct: float, true_pct: float) -> float:
    """Returns the shortfall with which the elongation `relative_pct` is truly `true_pct`."""
    return 100 * (relative_pct - true_pct) / (100 + relative_pct)


def create_length_evidence(relative_pct: float, true_pct: float, sigma_pct: float) -> Evidence:
    """For links whose true elongation is known. `sigma_pct` is that of the difference."""
    return Evidence(compute_shortfall_pct(relative_pct, true_pct), sigma_pct)


def create_new_chain_evidence(relative_pct: float, sigma_pct: float) -> Evidence:
    """For a taut chain that is known to be new, and measures `relative_pct` with `sigma_pct`."""
    return create_length_evidence(
        relative_pct, NEW_LENGTH_PCT, math.hypot(sigma_pct, _NEW_LENGTH_SIGMA_PCT)
    )


def create_calibration_evidence(correction_pct: float, sigma_pct: float) -> Evidence:
    """For outer links that need `correction_pct` on average under a calibration.

    `sigma_pct` is from the calibration's fit, and from the sway that has not averaged out.
    """
    return Evidence(
        compute_shortfall_pct(correction_pct, 0.0),
        math.hypot(sigma_pct, _CALIBRATION_SIGMA_PCT),
        blunder_probability=0.03,  # a wrong board, or a camera that has moved since
        blunder_sigma_pct=0.45,
    )


def compute_caliper_sigma_pct(length_mm: float) -> float:
    return math.hypot(100 * _CALIPER_SIGMA_MM / length_mm, _CALIPER_SIGMA_PCT)


def compute_expected_shortfall_pct(chain: Chain) -> float:
    """Returns the shortfall that is most probable for a chain of this size."""
    if chain.kind == "offset":
        return 0.0
    return max(100 * _CLEARANCE_MM / chain.pitch_mm - NEW_LENGTH_PCT, 0.0)


def estimate_shortfall(
    chain: Chain,
    evidence: Iterable[Evidence] = (),
    head_sigma_pct: float = 0.0,
    max_pct: float = math.inf,
    center_pct: float | None = None,
) -> Shortfall:
    """Combines the prior for `chain`, its `outer_link_mm` and `evidence`.

    Offset chain needs some evidence. Pin heads sit off their axes, which moves the measured outer
    links' mean by `head_sigma_pct`. A larger shortfall than `max_pct` would make the chain shorter
    than new. `center_pct` replaces the estimate.
    """
    density = _compute_prior(chain, round(head_sigma_pct, 2)).copy()
    evidence = list(evidence)
    if chain.outer_link_mm:
        stated_pct = 100 * (1 - chain.outer_link_mm / chain.pitch_mm)
        sigma_pct = math.hypot(compute_caliper_sigma_pct(chain.pitch_mm), head_sigma_pct)
        evidence.append(Evidence(stated_pct, sigma_pct))
    for pct, sigma_pct, blunder_probability, blunder_sigma_pct in evidence:
        likelihood = (1 - blunder_probability) * _compute_normal(pct, sigma_pct)
        likelihood += blunder_probability * _compute_normal(
            pct, math.hypot(sigma_pct, blunder_sigma_pct)
        )
        density = density * (likelihood + 1e-30)
        density /= density.max()
    density[max(max_pct, _GRID_PCT[0]) < _GRID_PCT] = 0
    probabilities: Floats = density / density.sum()
    quantiles = _TAIL_PROBABILITY, 0.5, 1 - _TAIL_PROBABILITY
    low, median, high = _GRID_PCT[np.searchsorted(probabilities.cumsum(), quantiles)].tolist()
    # The prior's long tail is a guess, so without evidence it must not lower the wear.
    pct = median if evidence else float(_GRID_PCT[density.argmax()])
    pct = pct if center_pct is None else center_pct
    errors_pct: Floats = np.abs(_GRID_PCT - pct)
    order = errors_pct.argsort(kind="stable")
    covering = np.searchsorted(probabilities[order].cumsum(), 1 - 2 * _TAIL_PROBABILITY)
    return Shortfall(pct, float(errors_pct[order[covering]]), min(low, pct), max(high, pct))


@lru_cache(maxsize=1024)
def estimate_frame_shortfall(
    chain: Chain, correction_pct: float, scale_u_pct: float | None
) -> Shortfall:
    """Returns the shortfall of a roller chain of which one calibrated frame is all that is known.

    One frame cannot tell a shortfall from sway, whose stated size may be wrong. So its
    `correction_pct` sets the uncertainty, but does not move the estimate. `scale_u_pct` is None
    if the calibration is no evidence.
    """
    if scale_u_pct is None:
        return estimate_shortfall(chain)
    evidence = create_calibration_evidence(correction_pct, scale_u_pct / COVERAGE_FACTOR)
    center_pct = None if chain.outer_link_mm else compute_expected_shortfall_pct(chain)
    return estimate_shortfall(chain, [evidence], center_pct=center_pct)


def apply_shortfall(spacings: Spacings, shortfall: Shortfall) -> Spacings:
    """Converts relative `spacings` to true ones."""
    mm = spacings.mm * shortfall.factor
    u_mm = np.hypot(spacings.u_mm, mm * shortfall.u_pct / 100)
    if spacings.elongation_pct is None or spacings.u_pct is None:
        return replace(spacings, mm=mm, u_mm=u_mm)
    return replace(
        spacings,
        mm=mm,
        u_mm=u_mm,
        elongation_pct=shortfall.to_true_pct(spacings.elongation_pct),
        u_pct=math.hypot(spacings.u_pct, shortfall.u_pct),
    )


def describe_scale_fault(correction_pct: float, u_pct: float = 0.0) -> str | None:
    """Returns an error message if no chain's outer links need the mean `correction_pct`."""
    if MIN_SHORTFALL_PCT - u_pct <= correction_pct <= MAX_SHORTFALL_PCT + u_pct:
        return None
    return (
        f"the outer links need a correction of {correction_pct:+.1f} % on average: "
        "check chain.kind, chain.pitch_mm and the calibration"
    )


@lru_cache(maxsize=64)
def _compute_prior(chain: Chain, head_sigma_pct: float) -> Floats:
    if chain.kind == "offset":
        return np.ones_like(_GRID_PCT)
    excess: Floats = (1 - _LOOSE_CHAIN[0] - _STRETCHED_CHAIN[0]) * (_GRID_PCT == 0)
    for probability, mean_pct in _LOOSE_CHAIN, _STRETCHED_CHAIN:
        tail: Floats = np.exp(-np.abs(_GRID_PCT / mean_pct)) * (_GRID_PCT / mean_pct > 0)
        excess += probability * tail / tail.sum()
    clearance_sigma_pct = 100 * _CLEARANCE_SIGMA_MM / chain.pitch_mm
    sigma_pct = math.hypot(clearance_sigma_pct, _NEW_LENGTH_SIGMA_PCT, head_sigma_pct)
    usual = _compute_normal(compute_expected_shortfall_pct(chain), sigma_pct)
    return np.convolve(excess, usual, "same")


def _compute_normal(mean_pct: float, sigma_pct: float) -> Floats:
    """Returns the normal density on the grid, times a constant."""
    sigma_pct = max(sigma_pct, _MIN_SIGMA_PCT)
    scores: Floats = (_GRID_PCT - mean_pct) / sigma_pct
    # The limit avoids denormal results, which are slow.
    exponents: Floats = np.minimum(scores**2 / 2, 200)
    return np.exp(-exponents) / sigma_pct
