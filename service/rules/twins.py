"""Compares the two strands of one conveyor. Strands that wear unevenly skew what they carry."""

import math
from dataclasses import dataclass

import numpy as np

from service.config.line import LineConfig
from service.geometry.types import Floats
from service.rules.conditions import Condition
from service.rules.limits import is_past_limit
from service.rules.motion import Motion

_MAX_AGE_S = 1.0  # between the moments at which the strands' positions were taken
_CLEAR_SHARE = 0.8  # of the limit, below which an active alarm clears


@dataclass(frozen=True)
class Strand:
    pct: Floats  # each link's elongation; NaN if it is not measured
    motion: Motion
    pitch_mm: float
    link_u_pct: float = 0.0  # of one link


@dataclass(frozen=True)
class Difference:
    """This strand's elongation less its twin's."""

    chain_pct: float
    sections_pct: Floats  # of the section from each link on; empty if the strands cannot be aligned
    section_u_pct: float = 0.0

    @property
    def worst(self) -> tuple[int | None, float]:
        if not np.isfinite(self.sections_pct).any():
            return None, self.chain_pct
        link = int(np.nanargmax(np.abs(self.sections_pct)))
        return link, float(self.sections_pct[link])


def compare_strands(own: Strand, twin: Strand, section_pitches: int) -> Difference | None:
    """Returns None if the strands cannot be compared now.

    Links that pass their cameras at the same moment are assumed to lie side by side.
    """
    ours, theirs = own.motion, twin.motion
    link_count = len(own.pct)
    if not (np.isfinite(own.pct).any() and np.isfinite(twin.pct).any()):
        return None
    if len(twin.pct) != link_count or section_pitches > link_count:
        return Difference(float(np.nanmean(own.pct) - np.nanmean(twin.pct)), np.zeros(0))
    if (
        ours.position is None
        or theirs.position is None
        or abs(ours.at_s - theirs.at_s) > _MAX_AGE_S
    ):
        return None
    their_position = (
        theirs.position - (theirs.speed_mm_s or 0) * (ours.at_s - theirs.at_s) / twin.pitch_mm
    )
    ahead = ours.forward * theirs.forward * (np.arange(link_count) + 0.5 - ours.position)
    differences_pct = own.pct - twin.pct[np.floor(their_position + ahead).astype(int) % link_count]
    if not np.isfinite(differences_pct).any():
        return None
    sections = np.convolve(
        np.append(differences_pct, differences_pct[: section_pitches - 1]),
        np.full(section_pitches, 1 / section_pitches),
        "valid",
    )
    known = sections[np.isfinite(sections)]
    chain_pct = float(known.mean() if len(known) else np.nanmean(differences_pct))
    u_pct = math.hypot(own.link_u_pct, twin.link_u_pct) / math.sqrt(section_pitches / 2)
    return Difference(chain_pct, sections, u_pct)


def get_twin_conditions(
    difference: Difference, line: LineConfig, is_active: bool
) -> list[Condition]:
    twin = line.file.twin
    link, pct = difference.worst
    # Of many sections, one differs merely by its pin heads' offsets.
    certain_pct = max(abs(pct) - difference.section_u_pct, abs(difference.chain_pct))
    if twin is None or not is_past_limit(
        certain_pct, twin.limit_pct * (_CLEAR_SHARE if is_active else 1)
    ):
        return []
    location = (
        "" if link is None else f" over {line.file.limits.section_pitches} pitches from link {link}"
    )
    message = f"this strand is {abs(pct):.2f} points {'longer' if pct > 0 else 'shorter'} than {twin.line}{location}"
    return [
        Condition(
            kind="twin_difference", severity=twin.severity, message=message, value_pct=round(pct, 3)
        )
    ]
