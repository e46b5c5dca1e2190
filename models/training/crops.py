"""Random crops of labeled images, for the R-CNN and the gate."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import OVERVIEW_LEVEL, RADII_PX
from models.geometry.pyramid import Ints
from models.networks.layers import Targets
from models.training.image_store import create_image_store, jitter_exposures
from models.training.sample import Sample

_CROP_PX = 448  # at pyramid level 0
_MIN_VISIBLE_RIM = 0.4  # a pin with a smaller fraction of its rim in the crop is ignored


class CropSampler:
    """Samples crops at pyramid level `input_level`, with random rotation, scale and exposure."""

    def __init__(self, samples: Sequence[Sample], input_level: int, device: torch.device) -> None:
        self._input_level = input_level
        self._side_px = _CROP_PX >> input_level
        self._device = device
        self._store = create_image_store([sample.pyramid for sample in samples], device)
        self._sizes = np.array([sample.pyramid.size for sample in samples])
        self._levels = np.array([sample.level for sample in samples])
        # The labels of all samples in sequence: each sample's pins, then its ignored regions.
        # The last row keeps the start of a sample without labels in range.
        parts = [part for sample in samples for part in (sample.ellipses, sample.ignored)]
        self._labels = np.concatenate([*parts, np.zeros((1, 5))])
        self._pin_counts = np.array([len(sample.ellipses) for sample in samples])
        self._label_counts = self._pin_counts + [len(sample.ignored) for sample in samples]
        self._starts = self._label_counts.cumsum() - self._label_counts

    def sample_batch(self, rng: Generator, count: int) -> tuple[torch.Tensor, Targets]:
        """Returns `count` crops (count, side, side) and their zero-padded targets, in which pixel
        centers are at +0.5."""
        indexes = rng.integers(len(self._sizes), size=count)
        centers, levels = self._sample_centers(rng, indexes)
        matrices = (
            _sample_distortions(rng, self._levels[indexes] == 0) * 0.5 ** levels[:, None, None]
        )
        shifts = self._side_px / 2 - (matrices @ centers[..., None])[..., 0]

        source_levels = levels.clip(min=0)
        strides = 2.0 ** source_levels[:, None, None]
        inverses = np.linalg.inv(matrices)
        origins = -inverses @ shifts[..., None] - (strides - 1) / 2
        to_source = np.concatenate([inverses, origins], 2) / strides
        images = self._store.warp_images(indexes, source_levels, to_source, (self._side_px,) * 2)
        return jitter_exposures(images, rng), self._build_targets(indexes, matrices, shifts)

    def _sample_centers(self, rng: Generator, indexes: Ints) -> tuple[Floats, Ints]:
        """Returns each crop's center (n, 2) in its image, and its level (n,) above the image's."""
        count = len(indexes)
        is_frame = self._levels[indexes] == 0
        margins = np.where(is_frame, 0, 0.22)[:, None]
        centers = self._sizes[indexes] * rng.uniform(margins, 1 - margins, (count, 2))
        # A whole frame is mostly background, so most of its crops include a pin.
        pin_counts = self._pin_counts[indexes]
        is_on_pin = is_frame & (pin_counts > 0) & (rng.random(count) < 0.7)
        pins = self._labels[self._starts[indexes] + rng.integers(pin_counts.clip(min=1))]
        is_large = is_on_pin & (pins[:, 2] > RADII_PX[1] * rng.uniform(0.7, 1, count))
        levels = self._input_level - self._levels[indexes] + OVERVIEW_LEVEL * is_large
        offsets = rng.uniform(-0.5, 0.5, (count, 2)) * self._side_px * 2.0 ** levels[:, None]
        centers[is_on_pin] = (pins[:, :2] + offsets)[is_on_pin]
        return centers, levels

    def _build_targets(self, indexes: Ints, matrices: Floats, shifts: Floats) -> Targets:
        """`matrices` (n, 2, 2) and `shifts` (n, 2) map the pixels of each image to its crop."""
        crops = np.repeat(np.arange(len(indexes)), self._label_counts[indexes])
        ranks = _rank_within_groups(crops)
        images = indexes[crops]
        labels = self._labels[self._starts[images] + ranks]
        matrices = matrices[crops]
        shifts = shifts[crops]

        rims = ellipse.sample_rims(labels, 32)
        rims_in_crop = rims @ matrices.mT + shifts[:, None] + 0.5
        is_visible = ((rims >= -0.5) & (rims <= self._sizes[images, None] - 0.5)).all(2)
        is_visible &= ((rims_in_crop >= 0) & (rims_in_crop <= self._side_px)).all(2)
        box_min = rims_in_crop.min(1, where=is_visible[..., None], initial=np.inf)
        box_max = rims_in_crop.max(1, where=is_visible[..., None], initial=-np.inf)
        centers = (matrices @ labels[:, :2, None])[..., 0] + shifts + 0.5
        in_crop = ellipse.from_axes(centers, matrices @ ellipse.to_axes(labels))
        is_target = (ranks < self._pin_counts[images]) & (is_visible.mean(1) >= _MIN_VISIBLE_RIM)
        is_target &= ellipse.get_radii(in_crop) * 2**self._input_level >= 0.75 * RADII_PX[0]

        keep = is_visible.any(1)
        slots = _rank_within_groups(crops[keep])
        table = np.zeros((len(indexes), slots.max(initial=0) + 1, 11), np.float32)
        rows = np.column_stack([in_crop, box_min, box_max, is_target, ~is_target])
        table[crops[keep], slots] = rows[keep]
        ellipses, boxes, flags = torch.from_numpy(table).to(self._device).split([5, 4, 2], 2)
        return Targets(ellipses, boxes, flags[..., 0] > 0, flags[..., 1] > 0)


def _sample_distortions(rng: Generator, is_frame: NDArray[np.bool_]) -> Floats:
    """Returns a random rotation, reflection and scale (n, 2, 2) for each entry of `is_frame`."""
    count = len(is_frame)
    angles = np.pi / 2 * rng.integers(4, size=count)
    angles += rng.uniform(0, np.pi / 2, count) * (rng.random(count) < 0.3)
    scales = np.exp(rng.normal(0, 0.04, (count, 2)) + rng.uniform(-0.15, 0.15, (count, 1)))
    scales[:, 0] *= rng.choice([-1, 1], count)
    # A site's frames lack distant and oblique views.
    shrinking = rng.uniform(0.55, 1, (count, 1)) * np.ones(2)
    shrinking[np.arange(count), rng.integers(2, size=count)] *= rng.uniform(0.5, 1, count)
    is_shrunk = is_frame & (rng.random(count) < 0.4)
    scales[is_shrunk] *= shrinking[is_shrunk]
    return ellipse.to_axes(np.column_stack([np.zeros((count, 2)), scales, angles]))


def _rank_within_groups(groups: Ints) -> Ints:
    """Returns each entry's index among the equal entries of the sorted `groups`."""
    return np.arange(len(groups)) - groups.searchsorted(groups)
