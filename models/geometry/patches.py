"""Tiles a frame into numbered patches, and maps detections in them back to the frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.geometry import ellipse
from models.geometry.arrays import get_namespace
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Cropper, Ints

PATCH_PX = 512
MARGIN_PX = 32  # added on every side of a patch, so that a small pin on a seam is whole in one
GATE_LEVEL = 2
GATE_CELL_PX = 64
_GATE_RESPONSE_CELLS = 1.6  # the distance from a pin up to which it raises the score of a cell

# One network covers radii of 6 to 84 px. Larger pins are found by the same network in an
# overview: the frame two pyramid levels down, which is tiled in the same way.
RADII_PX = (6.0, 84.0)
OVERVIEW_LEVEL = 2
OVERVIEW_MIN_RADIUS_PX = 60.0
SEARCH_LEVELS = (0, OVERVIEW_LEVEL)
_SUPPRESSION_BATCH_SIZE = 32  # ellipses that are compared with all others at once


@dataclass(frozen=True)
class Tiling:
    """Patches numbered row by row over pyramid `level` of a frame of `size` (width, height)."""

    size: tuple[int, int]
    level: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        side_px = PATCH_PX << self.level
        return -(-self.size[1] // side_px), -(-self.size[0] // side_px)

    @property
    def patch_count(self) -> int:
        row_count, column_count = self.shape
        return row_count * column_count

    @property
    def min_radius_px(self) -> float:
        """The smallest radius that counts at this level. Level 0 detects smaller pins better."""
        return 0.8 * OVERVIEW_MIN_RADIUS_PX if self.level else 0.0

    def find_patch_ids(self, points: Floats) -> Ints:
        """Returns the ID of the patch that contains, or is nearest to, each frame point (n, 2)."""
        row_count, column_count = self.shape
        last_cell = column_count - 1, row_count - 1
        cells = np.clip((points + 0.5) // (PATCH_PX << self.level), 0, last_cell)
        return np.asarray(cells[:, 1] * column_count + cells[:, 0], np.int64)

    def mask_intersecting(self, circles: Floats) -> NDArray[np.bool_]:
        """Returns, by patch ID, whether the patch intersects any circle (n, 3): x, y and radius."""
        half_side = (PATCH_PX << self.level) / 2
        centres = np.indices(self.shape).reshape(2, -1).T[:, None, ::-1] * 2 * half_side + half_side
        gaps = np.maximum(np.abs(centres - circles[:, :2]) - half_side, 0)
        return np.asarray((np.linalg.norm(gaps, axis=2) < circles[:, 2]).any(1))

    def crop_gate_input(self, pyramid: Cropper) -> NDArray[Any]:
        """Returns the downscaled frame (1, height, width), padded to whole patches."""
        row_count, column_count = self.shape
        side_px = PATCH_PX >> GATE_LEVEL
        size = column_count * side_px, row_count * side_px
        return pyramid.crop_windows(self.level + GATE_LEVEL, np.zeros((1, 2), np.int64), size)

    def mask_gate_cells(self, points: Floats, max_distances_px: Floats) -> NDArray[np.bool_]:
        """Marks the gate's cells (height, width) that respond to a pin at one of `points` (n, 2),
        and are within its `max_distances_px` (n,)."""
        cell_px = GATE_CELL_PX << self.level
        limits_px = np.minimum(max_distances_px, _GATE_RESPONSE_CELLS * cell_px)
        rows, columns = (
            np.abs((np.arange(count * PATCH_PX // GATE_CELL_PX)[:, None] + 0.5) * cell_px - axis)
            < limits_px
            for count, axis in zip(self.shape, points.T[::-1], strict=True)
        )
        return np.asarray(rows @ columns.T)

    def reduce_gate_scores(self, gate_output: Floats) -> Floats:
        """Reduces the gate's output (n, 2, height, width) to each patch's maximum (n, patches)."""
        row_count, column_count = self.shape
        side = PATCH_PX // GATE_CELL_PX
        channel = int(self.level == OVERVIEW_LEVEL)
        cells = gate_output[:, channel].reshape(-1, row_count, side, column_count, side)
        scores: Floats = get_namespace(cells).amax(cells, (2, 4))
        return scores.reshape(-1, self.patch_count)

    def crop_patches(self, pyramid: Cropper, patch_ids: Ints, input_level: int) -> NDArray[Any]:
        """Returns the patches with their margins (n, side, side), at the R-CNN's `input_level`."""
        side_px = (PATCH_PX + 2 * MARGIN_PX) >> input_level
        corners = self.get_corners(patch_ids) >> input_level
        return pyramid.crop_windows(self.level + input_level, corners, (side_px, side_px))

    def get_corners(self, patch_ids: Ints) -> Ints:
        """Returns the top left corners (n, 2) of the patches' margins, in pixels of `level`."""
        row, column = np.divmod(patch_ids, self.shape[1])
        return np.asarray(np.column_stack([column, row]) * PATCH_PX - MARGIN_PX, np.int64)


def map_to_frame(
    ellipses: Floats, corners: Ints, scales: Ints, input_level: int
) -> tuple[Floats, Floats]:
    """Maps the R-CNN's `ellipses` (n, 5) from its input pixels to the frame.

    `corners` (n, 2) are from `Tiling.get_corners`, and `scales` (n,) or (1,) are
    `2 ** Tiling.level`. Also returns each centre's distance (n,) to the outer edge of its patch's
    margin, in radii. That is capped at 1, where the patch shows the whole pin.
    """
    xp = get_namespace(ellipses)
    local = xp.concatenate([ellipses[:, :4] * (1 << input_level), ellipses[:, 4:]], 1)
    centres = local[:, :2]
    edge_px = xp.amin(xp.minimum(centres, PATCH_PX + 2 * MARGIN_PX - centres), 1)
    edge_distances = (edge_px / ellipse.get_radii(local)).clip(max=1)
    frame_centres = (centres + corners) * scales[:, None] - 0.5
    matrices = ellipse.to_axes(local) * scales[:, None, None]
    return ellipse.from_axes(frame_centres, matrices), edge_distances


def is_distinct(first: Floats, second: Floats) -> NDArray[np.bool_]:
    """Returns whether the centres of two broadcast arrays of ellipses (..., 5) are further apart
    than the larger radius. Otherwise the two are duplicates."""
    xp = get_namespace(first)
    distances = xp.hypot(first[..., 0] - second[..., 0], first[..., 1] - second[..., 1])
    mask: NDArray[np.bool_] = distances > xp.maximum(first[..., 2], second[..., 2])
    return mask


def suppress_duplicates(ellipses: Floats, scores: Floats) -> Ints:
    """Non-maximum suppression: returns the indexes of the `ellipses` (n, 5) to keep, highest score
    first. Duplicates are dropped, not merged, because a partly visible pin would shift the centre."""
    remaining = np.argsort(-scores, kind="stable")
    kept = []
    while remaining.size:
        rest = ellipses[remaining]
        are_distinct = is_distinct(rest[:_SUPPRESSION_BATCH_SIZE, None], rest)
        is_remaining = np.ones(len(rest), bool)
        for index, row in enumerate(are_distinct):
            if is_remaining[index]:
                kept.append(remaining[index])
                is_remaining &= row
        remaining = remaining[_SUPPRESSION_BATCH_SIZE:][is_remaining[_SUPPRESSION_BATCH_SIZE:]]
    return np.array(kept, np.int64)
