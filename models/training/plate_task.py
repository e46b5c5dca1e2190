"""The plate network's training task."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.functional import binary_cross_entropy_with_logits

from models.errors import ModelError
from models.geometry import ellipse, plate_patches
from models.networks.layers import Losses
from models.networks.plate_classifier import PlateClassifier
from models.training.image_store import create_image_store, jitter_exposures
from models.training.sample import Sample

_PATCHES_PER_BATCH_ENTRY = 4
_MIN_PITCH_PX = 16.0
_LABEL_SMOOTHING = 0.01
_INVERTED_FRACTION = 0.15  # of the patches; it makes the network rely on outlines, not on shading


class PlateTask:
    """Trains on the pins of the samples that have `plate_steps`."""

    def __init__(self, model: PlateClassifier, samples: Sequence[Sample], batch_size: int) -> None:
        self._model = model
        self._batch_size = _PATCHES_PER_BATCH_ENTRY * batch_size
        self._device = next(model.parameters()).device
        self._store = create_image_store([sample.pyramid for sample in samples], self._device)
        rows = [np.empty((0, 8))]
        for index, sample in enumerate(samples):
            if sample.plate_steps is not None and not sample.close_up:
                keep = ellipse.is_inside_image(sample.ellipses[:, :2], sample.pyramid.size)
                keep &= np.linalg.norm(sample.plate_steps, axis=1) >= _MIN_PITCH_PX
                labels = np.hstack([sample.ellipses, sample.plate_steps])[keep]
                rows.append(np.insert(labels, 0, index, axis=1))
        self._examples = np.concatenate(rows)  # (n, 8): sample index, ellipse and plate step
        if not len(self._examples):
            raise ModelError("the plate network needs simulated or ray-traced images with pins")
        # An image with many small pins shows little more than one with a few large ones.
        indexes = self._examples[:, 0].astype(np.int64)
        self._cumulative_weights = np.cumsum(np.bincount(indexes)[indexes] ** -0.7)

    def __call__(self, rng: Generator) -> Losses:
        count = self._batch_size
        thresholds = self._cumulative_weights[-1] * rng.random(count)
        examples = self._examples[self._cumulative_weights.searchsorted(thresholds)]
        pins = examples[:, 1:6]
        steps = examples[:, 6:]
        across = plate_patches.compute_across_steps(pins, steps)
        # The errors of a measured pitch and of the foreshortening, then a random reflection.
        mixing = np.eye(2) + rng.normal(0, [[0.05, 0.025], [0.1, 0.1]], (count, 2, 2))
        signs = rng.choice([-1, 1], (count, 2, 1))
        steps, across = (signs * mixing @ np.stack([steps, across], 1)).swapaxes(0, 1)
        centers = pins[:, :2] + rng.normal(0, 0.1, (count, 2)) * pins[:, 3:4]
        levels = plate_patches.select_levels(np.linalg.norm(steps, axis=1))
        maps = plate_patches.build_patch_maps(centers, steps, across, levels)
        indexes = examples[:, 0].astype(np.int64)
        patches = self._store.warp_images(indexes, levels, maps, plate_patches.PATCH_SIZE)
        patches = jitter_exposures(patches, rng)
        inverted_count = round(_INVERTED_FRACTION * count)
        patches[:inverted_count] = 255 - patches[:inverted_count]
        targets = 0.5 + (0.5 - _LABEL_SMOOTHING) * signs[:, 0, 0].astype(np.float32)
        logits = self._model(patches)
        loss = binary_cross_entropy_with_logits(logits, torch.from_numpy(targets).to(self._device))
        return {"side": loss}
