"""Detection as one tensor program with fixed shapes, from a batch of frames to refined estimates.

The program reads no value on the host and copies nothing from it, so a CUDA graph can record it.
It calls the networks and the geometry of the CPU path. Where that path has lists of variable
length, the program has a fixed number of slots and a mask.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d

from models.detection import refinement
from models.detection.candidates import LOW_GATE_RATIO, Candidates
from models.detection.program_output import SLOT_COLUMNS
from models.geometry.patches import SEARCH_LEVELS, Tiling, is_distinct, map_to_frame
from models.geometry.pyramid import Ints
from models.networks import fast
from models.networks.layers import normalize_intensity
from models.networks.model import PinModel
from models.weights import Weights

_PROPOSALS_PER_SLOT = 8
# Each iteration restores candidates that only a suppressed one had suppressed. The host refines
# any candidate that a longer chain of overlaps leaves out.
_NMS_ITERATIONS = 3


class _PyramidLayout:
    """The offset of each pixel in a buffer that holds all pyramid levels of a frame, row by row.

    It is a `Cropper` whose crops contain those offsets instead of intensities.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        level_count = (max(size) - 1).bit_length() + 1  # the last level is one pixel
        self.sizes = -(-np.array(size) >> np.arange(level_count)[:, None])
        self.offsets = self.sizes.prod(1).cumsum() - self.sizes.prod(1)

    def crop_windows(self, level: int, corners: Ints, size: tuple[int, int]) -> Ints:
        level = min(level, len(self.sizes) - 1)
        width, height = self.sizes[level]
        x = np.clip(corners[:, :1] + np.arange(size[0]), 0, width - 1)
        y = np.clip(corners[:, 1:] + np.arange(size[1]), 0, height - 1)
        return np.asarray(self.offsets[level] + y[:, :, None] * width + x[:, None])


class _TensorPyramid:
    """The pyramids of `frames` (batch, height, width), in a `_PyramidLayout` for each frame."""

    def __init__(self, frames: Tensor, level_table: Tensor) -> None:
        """`level_table` (levels, 3) holds each level's width, height and offset."""
        levels = [frames]
        for _ in range(len(level_table) - 1):
            # float16 represents a mean of four bytes exactly. OpenCV also rounds halves up.
            levels.append((avg_pool2d(levels[-1].half(), 2, ceil_mode=True) + 0.5).byte())
        self.pixels = torch.cat([level.flatten(1) for level in levels], 1)
        self._level_table = level_table

    def sample_points(self, levels: Any, points: Any) -> Tensor:
        """Implements `Sampler`. The views are in frame order, with equally many for each frame."""
        table = self._level_table[levels.clamp(0, len(self._level_table) - 1)]
        sizes = table[:, None, :2, None]
        shape = points.shape[:3]
        points = points.flatten(1, 2)[..., None]
        # Axes: view, point, x or y, and the lower or upper neighbour.
        neighbours = points.floor() + torch.arange(2, device=points.device)
        indexes = torch.minimum(neighbours.long().clamp(min=0), sizes - 1)
        weights = (1 - (points - neighbours).abs()) * (indexes == neighbours)
        row_offsets = table[:, None, 2:] + indexes[:, :, 1] * table[:, None, :1]
        offsets = row_offsets[..., None] + indexes[:, :, :1]
        values = self.pixels.gather(1, offsets.reshape(len(self.pixels), -1)).view_as(offsets)
        rows = values[..., 0] * weights[:, :, 0, :1] + values[..., 1] * weights[:, :, 0, 1:]
        views: Tensor = rows[..., 0] * weights[:, :, 1, 0] + rows[..., 1] * weights[:, :, 1, 1]
        return views.round().reshape(shape)


class TensorProgram:
    """The detector for frames of `size` (width, height) with up to `slot_count` candidates each."""

    def __init__(
        self, model: PinModel, weights: Weights, size: tuple[int, int], slot_count: int
    ) -> None:
        self.slot_count = slot_count
        self._proposal_count = _PROPOSALS_PER_SLOT * slot_count
        self._model = model
        self._weights = weights
        self._tilings = [Tiling(size, level) for level in SEARCH_LEVELS]
        layout = _PyramidLayout(size)
        device = next(model.parameters()).device

        def upload_array(array: NDArray[Any]) -> Tensor:
            return torch.tensor(array, device=device)

        def build_patch_table(get_rows: Callable[[Tiling, Ints], NDArray[Any]]) -> Tensor:
            parts = [get_rows(tiling, np.arange(tiling.patch_count)) for tiling in self._tilings]
            return upload_array(np.concatenate(parts))

        self._level_table = upload_array(np.column_stack([layout.sizes, layout.offsets]))
        self._gate_offsets = [upload_array(t.crop_gate_input(layout)[0]) for t in self._tilings]
        # These are indexed by patch index, which counts the patch IDs of all levels in sequence.
        self._patch_offsets = build_patch_table(
            lambda tiling, ids: tiling.crop_patches(layout, ids, weights.design.input_level)
        )
        self._corners = build_patch_table(Tiling.get_corners)
        self._scales = build_patch_table(lambda tiling, ids: np.full(len(ids), 1 << tiling.level))
        self._min_radii_px = build_patch_table(
            lambda tiling, ids: np.full(len(ids), tiling.min_radius_px)
        )

    @torch.no_grad()
    def __call__(self, frames: Tensor) -> Tensor:
        """Maps uint8 `frames` (batch, height, width) to the `ProgramOutput.values` of each."""
        pyramid = _TensorPyramid(frames, self._level_table)
        gate_scores = self._run_gate(pyramid)
        proposals, has_more_proposals = self._run_rcnn(pyramid, gate_scores)
        selected, has_more_candidates = self._suppress_duplicates(proposals)
        slots = self._refine_slots(pyramid, proposals, selected)
        has_overflowed = has_more_proposals | has_more_candidates
        parts = has_overflowed[:, None], gate_scores, proposals.flatten(1), slots.flatten(1)
        return torch.cat([part.double() for part in parts], 1)

    def _run_gate(self, pyramid: _TensorPyramid) -> Tensor:
        """Returns the gate's scores (batch, patches)."""
        scores: list[Any] = [
            tiling.reduce_gate_scores(self._model.gate(pyramid.pixels[:, offsets]))
            for tiling, offsets in zip(self._tilings, self._gate_offsets, strict=True)
        ]
        return torch.cat(scores, 1)

    def _run_rcnn(self, pyramid: _TensorPyramid, gate_scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the best proposals (batch, proposals, `PROPOSAL_COLUMNS`), and whether each frame
        has more over the proposer's threshold."""
        rcnn = self._model.rcnn
        assert isinstance(rcnn.proposer, fast.CentreProposer)
        frame_count, patch_count = gate_scores.shape
        patches = normalize_intensity(pyramid.pixels[:, self._patch_offsets].flatten(0, 1))
        features = rcnn.backbone(patches)
        cells = rcnn.proposer.predict_cells(features)
        is_searched = gate_scores >= LOW_GATE_RATIO * self._weights.gate_score
        cell_scores = (cells.scores * is_searched.reshape(-1, 1)).reshape(frame_count, -1)
        top_scores, top_indexes = cell_scores.topk(self._proposal_count + 1)
        is_proposed = top_scores >= fast.MIN_PROPOSAL_SCORE
        cell_count = cells.scores.shape[1]
        patch_indexes = top_indexes[:, :-1] // cell_count
        first_patches = patch_count * torch.arange(frame_count, device=patches.device)[:, None]
        rois = cells.decode_proposals(
            (first_patches + patch_indexes).flatten(), top_indexes[:, :-1].flatten() % cell_count
        )
        rows: Any = rcnn.predict_ellipses(patches, features, rois).double()
        patch_indexes = patch_indexes.flatten()
        tables: Any = self._corners[patch_indexes], self._scales[patch_indexes]
        mapped: Any = map_to_frame(
            rows[:, 2:], tables[0], tables[1], self._weights.design.input_level
        )
        ellipses, edge_distances = mapped
        is_valid = is_proposed[:, :-1].flatten() & (rows[:, 1] >= self._weights.candidate_score)
        is_valid &= ellipses[:, 2] >= self._min_radii_px[patch_indexes]
        columns = ellipses, rows[:, 1] * is_valid, edge_distances, patch_indexes.double()
        return torch.column_stack(columns).unflatten(0, (frame_count, -1)), is_proposed[:, -1]

    def _suppress_duplicates(self, proposals: Any) -> tuple[Tensor, Tensor]:
        """Returns each slot's proposal index (batch, slots), -1 for an empty slot, and whether each
        frame has more candidates than slots."""
        priority: Any = Candidates(
            proposals[..., :5], proposals[..., 5], proposals[..., 6]
        ).priority
        are_distinct: Any = is_distinct(proposals[:, :, None], proposals[:, None])
        is_suppressed_by = ~are_distinct & (priority[:, :, None] < priority[:, None])
        keep = priority > 0
        for _ in range(_NMS_ITERATIONS):
            keep = ~(is_suppressed_by & keep[:, None]).any(2)
        top_priorities, top_indexes = (priority * keep).topk(self.slot_count + 1)
        return top_indexes.masked_fill(top_priorities <= 0, -1)[:, :-1], top_priorities[:, -1] > 0

    def _refine_slots(self, pyramid: _TensorPyramid, proposals: Tensor, selected: Tensor) -> Tensor:
        """Returns rows (batch, slots, `SLOT_COLUMNS`). A converged slot ignores later passes."""
        rows: Any = proposals.take_along_dim(selected.clamp(min=0)[..., None], 1).flatten(0, 1)
        prior_log_odds = refinement.compute_prior_log_odds(rows[:, 5])
        state: Any = torch.nn.functional.pad(rows[:, :5], (0, SLOT_COLUMNS - 6))
        is_active = torch.ones_like(selected.flatten(), dtype=torch.bool)
        for _ in range(refinement.MAX_PASSES):
            result: Any = refinement.run_pass(
                self._model.refiner, pyramid, state[:, :5], prior_log_odds
            )
            columns = result.ellipses, result.covariances.flatten(1), state[:, 4], result.log_odds
            state = torch.where(is_active[:, None], torch.column_stack(columns), state)
            is_active = is_active & result.is_active
        return torch.cat([selected[..., None].double(), state.unflatten(0, selected.shape)], 2)
