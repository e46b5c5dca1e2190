"""The pin model's training tasks. Calling one samples a batch and returns its named losses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch.nn.functional import avg_pool2d

from models.detection.detector import Detector
from models.detection.rows import compute_neighbour_steps
from models.geometry import ellipse, polar
from models.geometry.ellipse import Floats
from models.geometry.patches import GATE_LEVEL, RADII_PX, suppress_duplicates
from models.geometry.pyramid import Ints
from models.networks.layers import Losses
from models.networks.model import PinModel
from models.runtime.outputs import RcnnOutput
from models.runtime.torch_backend import create_torch_runtime
from models.training.crops import CropSampler
from models.training.image_store import ImageStore, create_image_store, jitter_exposures
from models.training.sample import Sample
from models.weights import Weights

_REFINER_PASSES = 2
_MINING_BATCH_SIZE = 50  # images in which the R-CNN looks for false positives at once
_MIN_NEGATIVE_SCORE = 0.05
_MIN_POSITIVE_VISIBILITY = 0.35  # fraction of a pin's rim inside the image
_MIN_RADIUS_PX = 0.8 * RADII_PX[0]
_FALSE_POSITIVE_FRACTION = 0.27  # of a refiner batch
_OFF_PIN_FRACTION = 0.05  # of a refiner batch
# The classes of an estimate.
_POSITIVE = 1.0
_NEGATIVE = 0.0
_IGNORED = -1.0
# The columns of an array (n, 12) of refiner examples.
_SAMPLE_INDEX = 0
_ESTIMATE = slice(1, 6)
_NEAREST_LABEL = slice(6, 11)
_LABEL_IS_PIN = 11  # 0 if the nearest label is an ignored region


class TrainingTask(Protocol):
    def __call__(self, rng: Generator) -> Losses: ...


class DetectionTask:
    """Trains the R-CNN and the gate on the same crops."""

    def __init__(self, model: PinModel, samples: Sequence[Sample], batch_size: int) -> None:
        self._model = model
        self._batch_size = batch_size
        scenes = [sample for sample in samples if not sample.close_up]
        device = next(model.parameters()).device
        self._crops = CropSampler(scenes, model.design.input_level, device)

    def __call__(self, rng: Generator) -> Losses:
        images, targets = self._crops.sample_batch(rng, self._batch_size)
        downscale = 1 << (GATE_LEVEL - self._model.design.input_level)
        gate_images = avg_pool2d(images.float(), downscale)
        rcnn_losses = self._model.rcnn.compute_losses(images, targets)
        return rcnn_losses | self._model.gate.compute_losses(gate_images, targets, downscale)


class RefinerTask:
    """Trains the refiner on jittered ellipses.

    The positives are the labels. The negatives are the R-CNN's false positives, and off-pin
    positions: those that extrapolating a row of pins predicts, but that have no pin.
    """

    def __init__(self, model: PinModel, samples: Sequence[Sample], batch_size: int) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._store = create_image_store([sample.pyramid for sample in samples], self._device)
        self._batch_size = 2 * batch_size
        weights = Weights(model.design, {}, gate_score=0.0, candidate_score=_MIN_NEGATIVE_SCORE)
        detector = Detector(weights, create_torch_runtime(model))
        positives = []
        false_positives = []
        off_pin = []
        detections = _detect_candidates(
            [sample for sample in samples if not sample.close_up], detector
        )
        for index, sample in enumerate(samples):
            rims = ellipse.sample_rims(sample.ellipses, 16)
            visibility = ellipse.is_inside_image(rims, sample.pyramid.size).mean(1)
            visible_pins = sample.ellipses[visibility >= _MIN_POSITIVE_VISIBILITY]
            positives.append(_build_examples(index, sample, visible_pins))
            if not sample.close_up:
                false_positives.append(_build_negatives(index, sample, next(detections)))
                off_pin.append(_build_negatives(index, sample, _extrapolate_pins(sample, index)))
        self._off_pin = _ExamplePool(np.concatenate(off_pin))
        self._false_positives, self._positives = (
            _ExamplePool(examples) if len(examples) else self._off_pin
            for examples in map(np.concatenate, (false_positives, positives))
        )

    def __call__(self, rng: Generator) -> Losses:
        examples = self._sample_examples(rng)
        sampler = _BatchSampler(self._store, examples[:, _SAMPLE_INDEX].astype(np.int64))
        estimates = _jitter_ellipses(examples[:, _ESTIMATE], rng)
        mean_losses = dict[str, torch.Tensor]()
        for _ in range(_REFINER_PASSES):
            truth, classes = _match_labels(estimates, examples)
            # Half the batches are mirrored, which changes the sign of two corrections.
            is_mirrored = bool(rng.integers(2))
            signs = polar.MIRRORING**is_mirrored
            target = (polar.encode_corrections(estimates, truth) * signs).astype(np.float32)
            labels = target, classes == _POSITIVE, classes != _IGNORED
            losses, corrections = self._model.refiner.compute_losses(
                *self._unwrap_views(sampler, estimates, is_mirrored, rng),
                *(torch.from_numpy(array).to(self._device) for array in labels),
            )
            for name, loss in losses.items():
                mean_losses[name] = mean_losses.get(name, 0) + loss / _REFINER_PASSES
            estimates = polar.apply_corrections(estimates, corrections.cpu().numpy() * signs)
        return mean_losses

    def _unwrap_views(
        self, sampler: "_BatchSampler", estimates: Floats, is_mirrored: bool, rng: Generator
    ) -> list[torch.Tensor]:
        on_device: Any = torch.tensor(estimates, device=self._device)
        with torch.autocast(self._device.type, enabled=False):  # bfloat16 would round the positions
            views = polar.unwrap_views(sampler, on_device)
        return [
            jitter_exposures(view.flip(1).roll(1, 1) if is_mirrored else view, rng)
            for view in views
        ]

    def _sample_examples(self, rng: Generator) -> Floats:
        false_positive_count = round(_FALSE_POSITIVE_FRACTION * self._batch_size)
        off_pin_count = round(_OFF_PIN_FRACTION * self._batch_size)
        positive_count = self._batch_size - false_positive_count - off_pin_count
        positives = self._positives.sample_examples(rng, positive_count)
        false_positives = self._false_positives.sample_examples(rng, false_positive_count)
        off_pin = self._off_pin.sample_examples(rng, off_pin_count)
        return np.concatenate([positives, false_positives, off_pin])


class _ExamplePool:
    """Samples examples with replacement, favoring large ellipses, which show the fine detail."""

    def __init__(self, examples: Floats) -> None:
        self._examples = examples
        self._cumulative_weights = np.cumsum(ellipse.get_radii(examples[:, _ESTIMATE]) ** 0.7)

    def sample_examples(self, rng: Generator, count: int) -> Floats:
        thresholds = self._cumulative_weights[-1] * rng.random(count)
        return np.asarray(self._examples[self._cumulative_weights.searchsorted(thresholds)])


@dataclass(frozen=True)
class _BatchSampler:
    """A `Sampler` of tensors that reads `points[i]` from the image `indexes[i]` of `store`."""

    store: ImageStore
    indexes: Ints

    def sample_points(self, levels: Any, points: Any) -> torch.Tensor:
        return self.store.sample_points(self.indexes, levels, points)


def _detect_candidates(samples: Sequence[Sample], detector: Detector) -> Iterator[Floats]:
    """Yields the R-CNN's detections (n, 5) in each sample's pixels."""
    for (level, _), group in groupby(samples, lambda sample: (sample.level, sample.pyramid.size)):
        if not level:
            yield from (detector.find_candidates(sample.pyramid)[0] for sample in group)
            continue
        for batch in batched(group, _MINING_BATCH_SIZE):
            rows = detector.runtime.rcnn(np.stack([sample.pyramid[0] for sample in batch]))
            output = RcnnOutput.from_rows(rows, _MIN_NEGATIVE_SCORE)
            detections = ellipse.apply_affine(output.ellipses, np.eye(2), np.full(2, -0.5))
            for index in range(len(batch)):
                own = output.batch_index == index
                yield detections[own][suppress_duplicates(detections[own], output.score[own])]


def _extrapolate_pins(sample: Sample, sample_index: int) -> Floats:
    """Returns ellipses (n, 5) one spacing beyond each pin, and one halfway between two pins.

    A sample with fewer than two pins gives one ellipse, whose position `sample_index` varies.
    """
    if len(pins := sample.ellipses) < 2:
        return np.array([(*np.divide(sample.pyramid.size, 2 + sample_index % 3), 15, 15, 0)])
    steps = np.pad(compute_neighbour_steps(pins[:, :2]), ((0, 0), (0, 3)))
    beyond: Floats = pins + steps
    halfway: Floats = pins[:1] - steps[:1] / 2
    ellipses = np.concatenate([beyond, halfway])
    return ellipses[ellipse.is_inside_image(ellipses[:, :2], sample.pyramid.size)]


def _build_examples(sample_index: int, sample: Sample, estimates: Floats) -> Floats:
    """Returns an example (n, 12) for each of `estimates` of at least `_MIN_RADIUS_PX`."""
    estimates = estimates[ellipse.get_radii(estimates) >= _MIN_RADIUS_PX]
    # The distant last row is the nearest label in a sample that has no other.
    labels = np.concatenate([sample.ellipses, sample.ignored, [(-1e6, -1e6, 1, 1, 0)]])
    offsets_px = estimates[:, None, :2] - labels[:, :2]
    distances_px = np.linalg.norm(offsets_px, axis=2)
    nearest = (distances_px / ellipse.get_radii(labels)).argmin(1)
    is_pin = nearest < len(sample.ellipses)
    sample_indexes = np.full(len(estimates), sample_index)
    return np.column_stack([sample_indexes, estimates, labels[nearest], is_pin])


def _build_negatives(sample_index: int, sample: Sample, estimates: Floats) -> Floats:
    examples = _build_examples(sample_index, sample, estimates)
    _, classes = _match_labels(examples[:, _ESTIMATE], examples)
    return np.asarray(examples[classes == _NEGATIVE])


def _match_labels(estimates: Floats, examples: Floats) -> tuple[Floats, Floats]:
    """Returns the target ellipse (n, 5) and the class (n,) of each of `estimates`.

    A positive's target is its example's nearest label. Any other estimate is its own target.
    """
    labels = examples[:, _NEAREST_LABEL]
    distance_px = np.linalg.norm(estimates[:, :2] - labels[:, :2], axis=1)
    distance_radii = distance_px / ellipse.get_radii(labels)
    size_error = np.abs(np.log(estimates[:, 2:4] / labels[:, 2:4])).max(1)
    is_positive = (distance_radii < 0.7) & (size_error < 0.75) & (examples[:, _LABEL_IS_PIN] > 0)
    is_near_label = (distance_radii < 1.2) & (size_error < 1)
    classes = np.where(is_positive, _POSITIVE, np.where(is_near_label, _IGNORED, _NEGATIVE))
    return np.where(is_positive[:, None], labels, estimates), classes


def _jitter_ellipses(ellipses: Floats, rng: Generator) -> Floats:
    """Returns `ellipses` (n, 5) with errors like the R-CNN's, including its bias towards circles."""
    count = len(ellipses)
    rounder = ellipses.copy()
    axis_factor = (ellipses[:, 2] / ellipses[:, 3]) ** rng.uniform(0, 0.5, count)
    rounder[:, 2:4] *= np.column_stack([1 / axis_factor, axis_factor])
    errors = rng.normal(0, (0.09, 0.09, 0.11, 0.03, 0.03), (count, 5))
    errors *= np.exp(rng.normal(0, 0.6, (count, 1)))
    # 5 % of the ellipses are enlarged, as if they were fitted to a washer.
    errors[:, 2] += rng.uniform(0.2, 0.7, count) * (rng.random(count) < 0.05)
    return polar.apply_corrections(rounder, errors.clip(-0.7, 0.7))
