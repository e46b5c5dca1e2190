"""A stratified split into training and validation samples."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import cv2
import numpy as np

from models.errors import ModelError
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Image
from models.training.sample import Sample, SurfaceSample

_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_GROUPS = 500
_MIN_SAME_PART_CORRELATION = 0.65


def split_samples[AnySample: (Sample, SurfaceSample)](
    samples: Sequence[AnySample],
    get_stratum: Callable[[AnySample], Hashable],
    group_indexes: Sequence[int] | None = None,
) -> tuple[list[AnySample], list[AnySample]]:
    """Returns the training and the validation samples, with each stratum in the same proportion.

    `group_indexes` has, for each sample, the index of the sample that represents its group. A
    group is never divided, so it cannot leak into validation. Identical images are always a group.
    """
    groups_by_checksum = defaultdict(list)
    for sample, index in zip(samples, group_indexes or range(len(samples)), strict=True):
        groups_by_checksum[zlib.crc32(samples[index].pyramid[0].tobytes())].append(sample)
    strata = defaultdict(list)
    for _, group in sorted(groups_by_checksum.items()):  # a shuffle independent of file names
        strata[get_stratum(group[0])].append(group)
    training: list[AnySample] = []
    validation: list[AnySample] = []
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_GROUPS / len(groups_by_checksum))
    for _, groups in sorted(strata.items(), key=lambda entry: str(entry[0]), reverse=True):
        count = max(round(fraction * len(groups)), len(groups) > 1)
        validation += [sample for group in groups[:count] for sample in group]
        training += [sample for group in groups[count:] for sample in group]
    if not validation:
        raise ModelError("training needs at least two different images of a kind")
    return training, validation


def group_by_part(samples: Sequence[SurfaceSample]) -> list[int]:
    """Returns for each sample the index of the first one of its class that shows the same part."""
    descriptors = np.array([_compute_descriptor(sample.pyramid[0]) for sample in samples])
    labels = np.array([sample.label for sample in samples])
    group_indexes = np.arange(len(samples))
    for descriptor, label in zip(descriptors, labels, strict=True):
        is_same_part = (descriptors @ descriptor > _MIN_SAME_PART_CORRELATION) & (labels == label)
        merged = group_indexes[is_same_part]
        group_indexes[np.isin(group_indexes, merged)] = merged.min(initial=len(samples))
    return list(map(int, group_indexes))


def _compute_descriptor(image: Image) -> Floats:
    """Returns a unit vector (196,) of the texture, without shading and axis-parallel edges."""
    thumbnail = np.log(cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA) + 5.0)
    texture = (thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 2))[1:-1, 1:-1]
    texture = texture - texture.mean(0) - texture.mean(1, keepdims=True) + texture.mean()
    return np.ravel(texture / (np.linalg.norm(texture) + 1e-9))


def has_pins(sample: Sample) -> bool:
    return len(sample.ellipses) > 0
