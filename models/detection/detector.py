"""Detects the pins in a frame: the gate selects patches, the R-CNN searches them, and the refiner
measures each candidate. Rows of pins then predict missed ones, and are fitted jointly."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from models.detection.candidates import (
    MAX_PINS,
    Candidates,
    FrameSearch,
    LevelSearch,
    select_candidates,
)
from models.detection.joint_fit import fit_rows_jointly
from models.detection.pins import Pins
from models.detection.refinement import GUIDED, TRACKED, Estimates, refine_ellipses, split_batches
from models.detection.rows import Rows, compute_neighbour_steps, is_similar_size
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import (
    PATCH_PX,
    SEARCH_LEVELS,
    Tiling,
    map_to_frame,
    suppress_duplicates,
)
from models.geometry.pyramid import Cropper, Image, Ints, Pyramid, to_pyramid
from models.runtime import quantization
from models.runtime.backends import create_cpu_runtime, create_onnx_runtime
from models.runtime.interface import Runtime
from models.runtime.outputs import RcnnOutput
from models.runtime.reference_frame import render_reference_frame
from models.weights import SHIPPED_WEIGHTS_PATH, Weights

OCCLUDED_SIGMA_RATIO = (
    3.5  # a pin whose sigma is this multiple of its row's median is occluded or missing
)

_MIN_VISIBILITY = 0.3
_MIN_LOG_ODDS = -3.0  # with lower log odds of its own, an ellipse is not a pin even in a row
_CONFIDENT_LOG_ODDS = 0.0  # with higher log odds, an expected pin needs no search
_MAX_COMPLETION_ROUNDS = 30  # in each round, a row can grow by one pin at each end
_PREDICTED_SCORE = 0.2  # replaces the R-CNN's score for an ellipse that was predicted
_MIN_PREDICTED_MARGIN_RADII = 0.5  # most pins nearer to the frame's edge are not worth refining
_UNCERTAIN_SIGMA_RADII = 0.06
_TRANSVERSE_VARIANCE_FRACTION = 0.25  # `sigma_px` covers at least this of the variance across a row
_log = logging.getLogger(__name__)

Rescorer = Callable[[Estimates], Estimates]


class PinDetector(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins: ...


class Detector:
    """A thread-safe `PinDetector`."""

    def __init__(self, weights: Weights, runtime: Runtime) -> None:
        self.weights = weights
        self.runtime = runtime

    @property
    def name(self) -> str:
        return self.runtime.name

    @classmethod
    def from_file(cls, path: Path | None = None) -> "Detector":
        """Returns a CPU detector, quantized to 8 bits if that reproduces the float32 pins.

        `models.detection.loading.DeviceDetector` also supports GPUs.
        """
        weights = Weights.from_file(path or SHIPPED_WEIGHTS_PATH)
        float32 = cls(weights, create_cpu_runtime(weights))
        if not any(name.endswith(quantization.GRAPH_SUFFIX) for name in weights.graphs):
            return float32
        quantized = cls(weights, create_onnx_runtime(weights, quantized=True))
        image = render_reference_frame((PATCH_PX, PATCH_PX))
        difference = quantization.compare_detectors(float32, quantized, [image])
        if not difference.is_small:
            _log.warning("float32 is used, since in 8 bits on this processor %s", difference)
        return quantized if difference.is_small else float32

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins:
        """Returns the pins in a grey `image` (height, width), ordered by patch ID and then by x.

        With `expected` ellipses (n, 5), only their rows are certain to be detected. The tensor
        program ignores `expected`, because it always searches the whole frame.
        """
        pyramid = to_pyramid(image)
        search_frames = self.runtime.search_frames
        search = next(search_frames([pyramid[0]])) if search_frames else None
        return self.finish_frame(pyramid, search, expected)

    def detect_guided(self, pyramid: Pyramid, expected: Floats | None = None) -> Pins:
        """Returns the pins of the whole frame, faster if most of them are `expected` (n, 5).

        The R-CNN skips the patches in which the gate responds only to expected pins.
        """
        return self.select_pins(pyramid, self._compute_estimates(pyramid, expected, is_guided=True))

    def detect_batch(self, images: Sequence[Image]) -> list[Pins]:
        """Returns the pins of each image. The images may differ in size."""
        if not self.runtime.search_frames:
            return [self(image) for image in images]
        return list(map(self.finish_frame, images, self.runtime.search_frames(images)))

    def finish_frame(
        self, image: Image | Pyramid, search: FrameSearch | None, expected: Floats | None = None
    ) -> Pins:
        """Runs the host's part of detection, which is all of it if `search` is None."""
        pyramid = to_pyramid(image)
        if search is None:
            estimates = self._compute_estimates(pyramid, expected)
        else:
            estimates = self._collect_estimates(pyramid, search)
        return self.select_pins(pyramid, estimates)

    def select_pins(
        self, pyramid: Pyramid, estimates: Estimates, rescore: Rescorer | None = None
    ) -> Pins:
        """Completes the rows of `estimates`, and returns those that are pins after a joint fit."""
        estimates, rows = self.complete_rows(pyramid, estimates, rescore)
        estimates = replace(estimates, log_odds=rows.add_row_evidence(estimates.log_odds))
        is_rimless = _find_rimless_pins(estimates, rows, pyramid.size)
        keep = (estimates.scores >= self.weights.pin_score) & ~is_rimless
        estimates = fit_rows_jointly(estimates[keep], rows.labels[keep], max(pyramid.size))
        ellipses = estimates.ellipses
        sigma_px = _compute_sigma_px(estimates, rows.compute_directions()[keep])
        visibility = ellipse.compute_visibility(ellipses, pyramid.size)
        patch_ids = Tiling(pyramid.size).find_patch_ids(ellipses[:, :2])
        pins = Pins(ellipses, estimates.scores, sigma_px, visibility, patch_ids)
        order = np.lexsort((ellipses[:, 0], patch_ids))
        return pins[order[visibility[order] >= _MIN_VISIBILITY]]

    def _collect_estimates(self, pyramid: Pyramid, search: FrameSearch) -> Estimates:
        """Returns the tensor program's estimates for the candidates that the CPU path selects.

        The program searches every patch over the gate's low threshold, and the CPU path only those
        that continue a row. Where that changes a selection, the host refines the candidate.
        """
        candidates = select_candidates(search.levels, self.weights.gate_score)
        matches = (candidates.ellipses[:, None] == search.initial_ellipses).all(2)
        estimates = search.estimates[matches.nonzero()[1]]
        if len(rest := candidates[~matches.any(1)]):
            estimates += refine_ellipses(self.runtime.refiner, pyramid, rest.ellipses, rest.score)
        return estimates

    def _compute_estimates(
        self, pyramid: Pyramid, expected: Floats | None, is_guided: bool = False
    ) -> Estimates:
        """Refines the `expected` ellipses, or else the R-CNN's candidates.

        An expected ellipse gets the low prior `_PREDICTED_SCORE`, and the R-CNN searches around any
        that the refiner does not confirm. So `expected` can neither add a pin nor hide a shifted one.
        """
        refiner = self.runtime.refiner
        if expected is None or len(predicted := _select_in_frame(expected, pyramid.size)) < 2:
            return refine_ellipses(refiner, pyramid, *self.find_candidates(pyramid))
        precision = GUIDED if is_guided else TRACKED
        estimates = refine_ellipses(refiner, pyramid, predicted, _PREDICTED_SCORE, False, precision)
        is_confirmed = _is_near_prediction(predicted, estimates.ellipses)
        is_confirmed &= estimates.log_odds > _CONFIDENT_LOG_ODDS
        estimates = estimates[is_confirmed]
        # Row completion recovers a pin that the frame's edge truncates.
        is_complete = (is_confirmed | (_compute_margins_radii(predicted, pyramid.size) < 1)).all()
        if is_complete and not is_guided:
            return estimates
        regions = _surround_pins(predicted)[~is_confirmed & ~is_complete]
        explained = _surround_pins(expected) if is_guided else None
        ellipses, scores = self.find_candidates(pyramid, regions, explained)
        if not len(ellipses):
            return estimates
        new = _find_new_ellipses(estimates.ellipses, ellipses)
        return estimates + refine_ellipses(refiner, pyramid, ellipses[new], scores[new])

    def complete_rows(
        self, pyramid: Pyramid, estimates: Estimates, rescore: Rescorer | None = None
    ) -> tuple[Estimates, Rows]:
        """Adds estimates at the positions where the rows of `estimates` lack a pin.

        `rescore` is applied to the added estimates.
        """
        attempted = np.empty((0, 5))
        for rounds_left in reversed(range(_MAX_COMPLETION_ROUNDS)):
            estimates = estimates[estimates.log_odds > _MIN_LOG_ODDS]
            # Refinement can move two candidates onto one pin; the more precise one is preferred.
            estimates = estimates[
                suppress_duplicates(estimates.ellipses, estimates.scores / estimates.sigma_radii)
            ]
            rows = Rows(estimates.ellipses)
            confident = np.flatnonzero(rows.add_row_evidence(estimates.log_odds) > 0)
            predicted = _select_in_frame(rows.predict_missing_pins(confident), pyramid.size)
            if len(predicted):
                predicted = predicted[_find_new_ellipses(attempted, predicted)]
                attempted = np.concatenate([attempted, predicted])
            if not len(predicted) or not rounds_left or len(estimates) + len(predicted) > MAX_PINS:
                break
            added = refine_ellipses(
                self.runtime.refiner, pyramid, predicted, _PREDICTED_SCORE, force=True
            )
            added = added[_is_near_prediction(predicted, added.ellipses)]
            estimates += rescore(added) if rescore else added
        return estimates, rows

    def find_candidates(
        self, pyramid: Pyramid, regions: Floats | None = None, explained: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Returns the R-CNN's ellipses (n, 5) in the frame and their scores (n,), one per pin.

        `regions` are circles (n, 3) as x, y and radius. Only patches that intersect one are
        searched, unless the gate is sure of a pin other than those in the `explained` circles.
        """
        levels = [self._run_gate(pyramid, level, regions, explained) for level in SEARCH_LEVELS]
        candidates = select_candidates(levels, self.weights.gate_score)
        return candidates.ellipses, candidates.score

    def _run_gate(
        self, pyramid: Pyramid, level: int, regions: Floats | None, explained: Floats | None
    ) -> LevelSearch:
        tiling = Tiling(pyramid.size, level)
        cells = self.runtime.gate(tiling.crop_gate_input(pyramid))
        scores = tiling.reduce_gate_scores(cells)[0]
        is_searched = True if regions is None else tiling.mask_intersecting(regions)
        if explained is not None:
            other_cells = cells * ~tiling.mask_gate_cells(explained[:, :2], explained[:, 2] / 2)
            if (tiling.reduce_gate_scores(other_cells) >= self.weights.gate_score).any():
                is_searched = True
        return LevelSearch(tiling, scores * is_searched, partial(self.run_rcnn, pyramid, tiling))

    def run_rcnn(self, pyramid: Cropper, tiling: Tiling, mask: NDArray[np.bool_]) -> Candidates:
        """Returns the R-CNN's detections in the patches whose entry of `mask` is set."""
        input_level = self.weights.design.input_level
        scales = np.array([1 << tiling.level])
        parts = []
        for patch_ids in split_batches(np.flatnonzero(mask), self.runtime.patch_batch_size):
            rows = self.runtime.rcnn(tiling.crop_patches(pyramid, patch_ids, input_level))
            output = RcnnOutput.from_rows(rows, self.weights.candidate_score)
            corners = tiling.get_corners(patch_ids[output.batch_index])
            ellipses, edge_distances = map_to_frame(output.ellipses, corners, scales, input_level)
            parts.append(Candidates(ellipses, output.score, edge_distances))
        candidates = Candidates.from_parts(parts)
        return candidates[ellipse.get_radii(candidates.ellipses) >= tiling.min_radius_px]


def _surround_pins(ellipses: Floats) -> Floats:
    """Returns circles (n, 3) around two or more `ellipses`, which reach their nearest neighbours."""
    centres = ellipses[:, :2]
    return np.column_stack([centres, np.linalg.norm(compute_neighbour_steps(centres), axis=1)])


def _select_in_frame(ellipses: Floats, size: tuple[int, int]) -> Floats:
    return ellipses[_compute_margins_radii(ellipses, size) > _MIN_PREDICTED_MARGIN_RADII]


def _compute_margins_radii(ellipses: Floats, size: tuple[int, int]) -> Floats:
    """Returns the distance from each centre to the frame's nearest edge, in radii."""
    margins_px: Floats = np.minimum(ellipses[:, :2], size - ellipses[:, :2]).min(1)
    return margins_px / ellipse.get_radii(ellipses)


def _find_new_ellipses(known: Floats, others: Floats) -> Ints:
    """Returns the indexes of the `others` that duplicate neither a `known` nor an earlier ellipse."""
    kept = suppress_duplicates(
        np.concatenate([known, others]), -np.arange(len(known) + len(others), dtype=float)
    )
    return kept[kept >= len(known)] - len(known)


def _is_near_prediction(predicted: Floats, refined: Floats) -> NDArray[np.bool_]:
    """Returns whether each `refined` ellipse is close to its `predicted` position and size."""
    radii = ellipse.get_radii(predicted)
    is_near = np.linalg.norm(refined[:, :2] - predicted[:, :2], axis=1) < 1.5 * radii
    return np.asarray(is_near & is_similar_size(radii, ellipse.get_radii(refined)))


def _find_rimless_pins(pins: Estimates, rows: Rows, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Marks the pins that are inside the frame and far more uncertain than their row.

    The refiner can locate an overexposed pin from its plate alone. But in a row of distinct pins,
    one without a rim is occluded or missing.
    """
    sigmas = pins.sigma_radii
    is_rimless = sigmas > _UNCERTAIN_SIGMA_RADII
    for index in np.flatnonzero(is_rimless):
        is_in_row = rows.labels == rows.labels[index]
        median_sigma = np.median(sigmas[is_in_row])
        is_whole = ellipse.compute_visibility(pins.ellipses[index, None], size)[0] > 0.9
        is_rimless[index] = is_whole and sigmas[index] > OCCLUDED_SIGMA_RATIO * median_sigma
    return np.asarray(is_rimless)


def _compute_sigma_px(pins: Estimates, directions: Floats) -> Floats:
    """Returns the centres' standard deviations along the unit vectors `directions` (n, 2).

    For a zero vector, the variance is the mean over both axes.
    """
    covariances = pins.covariances[:, :2, :2]
    total = covariances.trace(axis1=1, axis2=2)
    lengthwise = (directions[:, None] @ covariances @ directions[..., None])[:, 0, 0]
    variances = np.maximum(lengthwise, _TRANSVERSE_VARIANCE_FRACTION * (total - lengthwise))
    sigma_radii: Floats = np.sqrt(np.where(directions.any(1), variances, total / 2))
    return sigma_radii * ellipse.get_radii(pins.ellipses)
