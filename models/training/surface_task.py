"""The surface classifier's training task: class-balanced, augmented patches."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator

from models.geometry.pyramid import Image, Pyramid
from models.networks.layers import Losses
from models.networks.surface_classifier import SurfaceModel
from models.surface.band import PATCH_PX, crop_rotated
from models.training.image_store import jitter_exposures
from models.training.sample import SurfaceSample

_DEFECT_FREE_FRACTION = 0.4  # of a batch
_MAX_PASTED_FRACTION = 0.05  # of a patch's area
_EMPTY_MASK = Pyramid(np.zeros((1, 1), np.uint8))


class SurfaceTask:
    """Samples every defect class equally often, regardless of its number of images."""

    def __init__(
        self, model: SurfaceModel, samples: Sequence[SurfaceSample], batch_size: int
    ) -> None:
        self._model = model
        self._batch_size = batch_size
        # Class 0 is the defect-free one.
        self._samples_by_class = [
            [sample for sample in samples if sample.label == name] for name in model.classes
        ]
        weights = np.array([bool(members) for members in self._samples_by_class], float)
        defect_free_odds = _DEFECT_FREE_FRACTION / (1 - _DEFECT_FREE_FRACTION)
        weights[0] *= defect_free_odds * max(weights[1:].sum(), 1)
        self._class_probabilities = weights / weights.sum()

    def __call__(self, rng: Generator) -> Losses:
        class_count = len(self._samples_by_class)
        labels = rng.choice(class_count, self._batch_size, p=self._class_probabilities)
        samples = [self._choose_sample(label, rng) for label in labels.tolist()]
        examples = [self._create_example(sample, rng) for sample in samples]
        patches, masks = map(np.stack, zip(*examples, strict=True))
        has_mask = np.array([sample.mask is not None for sample in samples])
        device = next(self._model.parameters()).device
        return self._model.compute_losses(
            *(torch.from_numpy(array).to(device) for array in (patches, labels, masks, has_mask))
        )

    def _choose_sample(self, class_index: int, rng: Generator) -> SurfaceSample:
        members = self._samples_by_class[class_index]
        return members[rng.integers(len(members))]

    def _create_example(self, sample: SurfaceSample, rng: Generator) -> tuple[Image, Image]:
        """Returns a patch and its mask.

        Real defects are scarce, so most small ones are pasted onto a defect-free patch, as a
        ratio to the brightness around them.
        """
        patch, mask = _crop_random_patch(sample, rng)
        if (
            not sample.any_orientation
            or not 0 < mask.mean() < _MAX_PASTED_FRACTION
            or not self._samples_by_class[0]
            or rng.random() < 0.4
        ):
            return patch, mask
        background, _ = _crop_random_patch(self._choose_sample(0, rng), rng)
        dilated = cv2.dilate(mask, np.ones((5, 5), np.uint8))
        outside = (1 - dilated).astype(np.float32)
        local_mean = cv2.blur(patch * outside, (31, 31)) / (cv2.blur(outside, (31, 31)) + 1e-3)
        strength = cv2.blur(dilated.astype(np.float32), (3, 3)) * rng.uniform(0.6, 1.3)
        ratio = ((patch + 3.0) / (local_mean + 3)).clip(0.1, 3) ** strength
        return np.asarray((background * ratio).clip(0, 255), np.uint8), mask


def _crop_random_patch(sample: SurfaceSample, rng: Generator) -> tuple[Image, Image]:
    """Returns an augmented patch (PATCH_PX, PATCH_PX), and its mask with 1 on the defect."""
    size = np.array(sample.pyramid.size)
    defect_pixels = np.argwhere(sample.mask[0]) if sample.mask else np.zeros((0, 2))
    side_px = size.min() * np.exp(rng.uniform(-0.22, 0.08))
    target = size * rng.random(2)
    if len(defect_pixels):
        defect_pixel = defect_pixels[rng.integers(len(defect_pixels))][::-1]
        target = defect_pixel + side_px * rng.uniform(-0.42, 0.42, 2)
    elif sample.mask is None and rng.random() < (0.5 if sample.is_defect_free else 1):
        side_px = size.max()  # the defect can be anywhere, so the patch covers the whole image
    max_shift = np.maximum(size - side_px, 0) / 2 + 0.02 * side_px
    center = complex(*np.clip(target, (size - 1) / 2 - max_shift, (size - 1) / 2 + max_shift))
    quarter_turns = rng.integers(4) if sample.any_orientation else 2 * rng.integers(2)
    step = complex(side_px / PATCH_PX * 1j**quarter_turns * np.exp(1j * rng.normal(0, 0.03)))
    patch = crop_rotated(sample.pyramid, center, step)
    mask = crop_rotated(sample.mask or _EMPTY_MASK, center, step)
    coarse_shading = np.exp(rng.normal(0, 0.12, (3, 3))).astype(np.float32)
    shading = cv2.resize(coarse_shading, patch.shape, interpolation=cv2.INTER_CUBIC)
    shaded = np.asarray(cv2.multiply(patch, shading, dtype=cv2.CV_8U), np.uint8)
    patch = jitter_exposures(torch.from_numpy(shaded)[None], rng)[0].numpy()
    row_step = rng.choice([-1, 1])  # -1 flips vertically
    return patch[::row_step], np.asarray(mask[::row_step] > 60, np.uint8)
