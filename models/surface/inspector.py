"""Classifies the patches along a band, and merges the damaged cells into defects."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from models.geometry.pyramid import Pyramid
from models.runtime.backends import load_onnx_network
from models.surface.band import Band
from models.weights import SHIPPED_SURFACE_WEIGHTS_PATH, Weights

_BATCH_SIZE = 16
_MIN_GAP_PATCHES = 0.15  # damaged cells that are closer than this belong to one defect


@dataclass(frozen=True)
class Defect:
    kind: str
    score: float
    start: float  # `start` and `end` are in pixels from the band's start
    end: float


class SurfaceInspector:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._network = load_onnx_network(weights.graphs["surface"])

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        return cls(Weights.from_file(path or SHIPPED_SURFACE_WEIGHTS_PATH, surface=True))

    def __call__(self, pyramid: Pyramid, band: Band) -> list[Defect]:
        """Returns the defects on `band`, ordered by their start."""
        patches = band.crop_patches(pyramid)
        batches = np.split(patches, range(_BATCH_SIZE, len(patches), _BATCH_SIZE))
        # The shape is (patches, defect classes, cells along the band); class 0 is defect-free.
        scores = np.concatenate([self._network(batch) for batch in batches])[:, 1:]
        cell_px = band.patch_side_px / scores.shape[2]
        patch_starts_px = band.compute_patch_centers() - band.patch_side_px / 2
        cell_starts_px = patch_starts_px[:, None] + cell_px * np.arange(scores.shape[2])
        is_damaged = scores.max(1) >= self.weights.defect_score
        is_damaged &= (cell_starts_px > -cell_px) & (cell_starts_px < band.length)
        order = np.argsort(cell_starts_px[is_damaged])
        starts_px = cell_starts_px[is_damaged][order]
        cell_scores = scores.transpose(0, 2, 1)[is_damaged][order]
        gaps = np.flatnonzero(np.diff(starts_px) > _MIN_GAP_PATCHES * band.patch_side_px) + 1
        return [
            Defect(
                kind=self.weights.classes[1 + int(cell_scores[cells].sum(0).argmax())],
                score=float(cell_scores[cells].max()),
                start=max(float(starts_px[cells[0]]), 0),
                end=min(float(starts_px[cells[-1]] + cell_px), band.length),
            )
            for cells in np.split(np.arange(len(starts_px)), gaps)
            if len(cells)
        ]
