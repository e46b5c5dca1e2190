"""Parses the output of `models.detection.tensor_program`. A line's worker does this without torch."""

from dataclasses import dataclass

import numpy as np

from models.detection.candidates import Candidates, FrameSearch, LevelSearch
from models.detection.refinement import Estimates
from models.geometry.ellipse import Floats
from models.geometry.patches import SEARCH_LEVELS, Tiling
from models.geometry.pyramid import Ints

# The columns of a row that describes a proposal, and of one that describes a slot.
PROPOSAL_COLUMNS = 8  # ellipse (5), score or 0 if masked, edge distance, patch index
SLOT_COLUMNS = 33  # proposal index or -1 if empty, ellipse (5), covariance (25), angle, log odds


@dataclass(frozen=True)
class ProgramOutput:
    """The output for one frame of `size` (width, height), from a program with `slot_count` slots."""

    values: Floats  # the overflow flag, the patches' gate scores, the proposals, and the slots
    size: tuple[int, int]
    slot_count: int

    def parse_search(self) -> FrameSearch | None:
        """Returns None if the frame has more candidates or proposals than the program holds."""
        values = self.values
        if not np.isfinite(values).all():
            raise RuntimeError("the tensor program's output contains NaN or infinity")
        if values[0]:
            return None
        tilings = [Tiling(self.size, level) for level in SEARCH_LEVELS]
        proposals_start = 1 + sum(tiling.patch_count for tiling in tilings)
        slots_start = len(values) - self.slot_count * SLOT_COLUMNS
        proposals = values[proposals_start:slots_start].reshape(-1, PROPOSAL_COLUMNS)
        slots = values[slots_start:].reshape(-1, SLOT_COLUMNS)
        slots = slots[slots[:, 0] >= 0]
        estimates = Estimates.from_local(
            slots[:, 1:6], slots[:, 6:31].reshape(-1, 5, 5), slots[:, 31], slots[:, 32]
        )
        levels = []
        first_patch = 0
        for tiling in tilings:
            patch_ids = proposals[:, 7].astype(np.int64) - first_patch
            keep = (proposals[:, 5] > 0) & (patch_ids >= 0) & (patch_ids < tiling.patch_count)
            gate_scores = values[1 + first_patch :][: tiling.patch_count]
            levels.append(_build_level(tiling, gate_scores, proposals[keep], patch_ids[keep]))
            first_patch += tiling.patch_count
        return FrameSearch(levels, proposals[slots[:, 0].astype(np.int64), :5], estimates)


def _build_level(
    tiling: Tiling, gate_scores: Floats, proposals: Floats, patch_ids: Ints
) -> LevelSearch:
    candidates = Candidates(proposals[:, :5], proposals[:, 5], proposals[:, 6])
    # Searching an empty patch changes nothing, so the host need not decide whether to search it.
    has_candidates = np.bincount(patch_ids, minlength=tiling.patch_count) > 0
    return LevelSearch(
        tiling, gate_scores * has_candidates, lambda mask: candidates[mask[patch_ids]]
    )
