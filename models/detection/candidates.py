"""Decides which patches the R-CNN searches, and selects one candidate for each pin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.detection.refinement import Estimates
from models.detection.rows import Rows, compute_neighbour_steps
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import Tiling, suppress_duplicates
from models.geometry.pyramid import Ints

MAX_PINS = 2048  # in one frame
LOW_GATE_RATIO = 0.15  # the gate's low threshold over its high one, `Weights.gate_score`
_MIN_ROW_SCORE = 0.7  # candidates from this score count towards a row of pins
_MIN_ROW_PINS = 4
_SPECK_RADIUS_PX = 10.0


@dataclass(frozen=True)
class Candidates:
    """The R-CNN's detections as parallel arrays. A pin near a seam can appear several times."""

    ellipses: Floats  # (n, 5) in the frame
    score: Floats
    edge_distance: Floats  # from the centre to the edge of its patch, in radii, at most 1

    @classmethod
    def from_parts(cls, parts: Sequence["Candidates"]) -> "Candidates":
        return cls(
            np.concatenate([np.empty((0, 5)), *(part.ellipses for part in parts)]),
            np.concatenate([np.empty(0), *(part.score for part in parts)]),
            np.concatenate([np.empty(0), *(part.edge_distance for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> "Candidates":
        return Candidates(self.ellipses[index], self.score[index], self.edge_distance[index])

    @property
    def priority(self) -> Floats:
        """The rank among duplicates: it favours a high score, and a patch that shows the whole pin."""
        return self.score * (1.5 + self.edge_distance)

    def remove_duplicates(self) -> "Candidates":
        return self[suppress_duplicates(self.ellipses, self.priority)[:MAX_PINS]]

    def remove_specks(self) -> "Candidates":
        """Drops small candidates that are in no row, because dirt resembles a small pin."""
        is_large = ellipse.get_radii(self.ellipses) >= _SPECK_RADIUS_PX
        return self if is_large.all() else self[is_large | (Rows(self.ellipses).sizes > 1)]


class LevelSearch:
    """The state of the search of one frame at one pyramid level. Masks are indexed by patch ID."""

    def __init__(
        self,
        tiling: Tiling,
        gate_scores: Floats,
        run_rcnn: Callable[[NDArray[np.bool_]], Candidates],
    ) -> None:
        self.candidates = Candidates.from_parts([])
        self._tiling = tiling
        self._gate_scores = gate_scores
        self._run_rcnn = run_rcnn
        self._is_searched = np.zeros(len(gate_scores), bool)

    def search_patches(self, mask: NDArray[np.bool_]) -> None:
        if mask.any():
            self._is_searched |= mask
            self.candidates = Candidates.from_parts([self.candidates, self._run_rcnn(mask)])

    def mask_unsearched(self, min_gate_score: float) -> NDArray[np.bool_]:
        return ~self._is_searched & (self._gate_scores >= min_gate_score)

    def find_row(self) -> Candidates:
        """Returns the confident candidates that are in a row."""
        confident = self.candidates[self.candidates.score >= _MIN_ROW_SCORE].remove_duplicates()
        return confident[Rows(confident.ellipses).sizes > 1]

    def mask_row_continuation(self, row: Candidates) -> NDArray[np.bool_]:
        """Marks the patches one and two steps beyond each pin, away from its nearest neighbour."""
        points = row.ellipses[:, :2]
        if len(points) > 1:
            steps = compute_neighbour_steps(points)
            points = np.concatenate([points + steps, points + 2 * steps])
        patch_ids = self._tiling.find_patch_ids(points)
        return np.bincount(patch_ids, minlength=len(self._is_searched)) > 0


@dataclass(frozen=True)
class FrameSearch:
    """The result of `models.detection.tensor_program` for one frame."""

    levels: Sequence[LevelSearch]  # their R-CNN results are precomputed
    initial_ellipses: Floats  # (n, 5): the candidates that the program selected
    estimates: Estimates  # those candidates after refinement


def select_candidates(levels: Sequence[LevelSearch], high_threshold: float) -> Candidates:
    """Returns one candidate for each pin.

    Patches whose gate score reaches `high_threshold` are searched first. Those that reach the low
    threshold follow where a row of pins continues into them, or all of them if there is no row.
    """
    masks = [level.mask_unsearched(high_threshold) for level in levels]
    while True:
        for level, mask in zip(levels, masks, strict=True):
            level.search_patches(mask)
        masks = [level.mask_unsearched(LOW_GATE_RATIO * high_threshold) for level in levels]
        if any(mask.any() for mask in masks):
            rows = [level.find_row() for level in levels]
            if sum(map(len, rows)) >= _MIN_ROW_PINS:
                for level, row, mask in zip(levels, rows, masks, strict=True):
                    mask &= level.mask_row_continuation(row)
        if not any(mask.any() for mask in masks):
            candidates = Candidates.from_parts([level.candidates for level in levels])
            return candidates.remove_duplicates().remove_specks()
