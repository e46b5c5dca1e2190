"""The appearance of the link plates between a run's pins."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from service.config.chain import ChainKind
from service.geometry.problems import Problem, ProblemKind
from service.geometry.types import Floats

# A link's descriptor is the low-frequency part of its plate's DCT, without the mean.
DESCRIPTOR_SHAPE = (6, 11)  # across and along the chain
DESCRIPTOR_SIZE = DESCRIPTOR_SHAPE[0] * DESCRIPTOR_SHAPE[1] - 1
# The factor by which rotating the plate by 180° multiplies each coefficient.
_ROTATION_SIGNS = (1 - 2 * (np.indices(DESCRIPTOR_SHAPE).sum(0).ravel()[1:] % 2)).astype(np.int8)
CONFIDENT_OUTER_SCORE = 0.25  # the outer score from which a link's type is certain
WRONG_KIND_FRACTION = 0.2  # of the frames, in excess of those that show the stated kind
_ROLLER_WEAR_PCT = 0.3  # only roller chain shows so much wear relative to its own links


def reverse_descriptors[Array: NDArray[Any]](descriptors: Array) -> Array:
    """Returns the descriptors (links, DESCRIPTOR_SIZE) of a row of links, rotated by 180°."""
    return cast(Array, descriptors[::-1] * _ROTATION_SIGNS)


@dataclass(frozen=True)
class Plates:
    """Entry `i` of each array is for the run's link `i`, even if one of its pins is hidden."""

    descriptors: Floats  # (links, DESCRIPTOR_SIZE), with a norm of at most 1
    log_brightness: Floats  # log brightness
    outer_scores: Floats  # from -1 for an inner link to 1 for an outer link; 0 if unknown
    kind: ChainKind | None  # None if uncertain
    favors_offset: bool = False  # whether offset chain is the more likely kind

    def reverse_order(self) -> "Plates":
        """Returns the plates as seen from the run's other end."""
        arrays = (
            reverse_descriptors(self.descriptors),
            self.log_brightness[::-1],
            self.outer_scores[::-1],
        )
        return Plates(*arrays, self.kind, self.favors_offset)

    @property
    def even_outer_score(self) -> float:
        """Positive if the links 0, 2, 4... look like the outer ones."""
        return float(self.outer_scores[::2].sum() - self.outer_scores[1::2].sum()) / len(
            self.outer_scores
        )

    @property
    def outer_parity(self) -> int | None:
        """0 if the even links are the outer ones, 1 if the odd ones are, and None if uncertain."""
        is_confident = (
            len(self.outer_scores) > 2 and abs(self.even_outer_score) >= CONFIDENT_OUTER_SCORE
        )
        return int(self.even_outer_score < 0) if is_confident else None

    def is_another_kind(self, stated: ChainKind, min_wear_pct: float) -> bool:
        """Returns whether the plates contradict the `stated` kind of chain.

        `min_wear_pct` is the lower bound of the run's elongation, if measured as roller chain.
        """
        alternates = stated == "roller" and min_wear_pct > _ROLLER_WEAR_PCT
        return self.kind not in (None, stated) and not alternates

    def can_hide_wear(self, min_wear_pct: float) -> bool:
        """Returns whether this may be offset chain, which reads as new against its own links."""
        return self.favors_offset and min_wear_pct <= _ROLLER_WEAR_PCT


def is_mostly_another_kind(counts: Counter[str | None], stated: ChainKind) -> bool:
    """Returns whether a recording contradicts `stated`, given its frame count for each kind."""
    other_count = counts.total() - counts[stated] - counts[None]
    return other_count - counts[stated] > WRONG_KIND_FRACTION * counts.total()


def create_wrong_kind_problem(stated: ChainKind) -> Problem:
    return Problem(ProblemKind.WRONG_KIND, ("offset" if stated == "roller" else "roller", stated))
