"""The paper's metrics for an ellipse detector: IoU, average precision, F1 and errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.training.sample import Sample

AP_IOUS = (0.70, 0.75, 0.80, 0.85, 0.90)
AP_ANGLES_DEG = (45, 40, 35, 30, 25, 20, 15, 10, 5)
# Bins of b / a. The angle of a near-circle is undefined, so the mean over all pins is uninformative.
_ROUNDNESS_BINS = {
    "b/a under 0.8": (0.0, 0.8),
    "b/a 0.8 to 0.95": (0.8, 0.95),
    "b/a over 0.95": (0.95, 1.1),
}
MATCH_IOU = 0.5
_MIN_VISIBILITY = 0.5


@dataclass(frozen=True)
class Comparison:
    """One image's detections, highest score first, matched to its ground truth."""

    detections: Floats  # (n, 5)
    scores: Floats  # (n,)
    truth: Floats  # (m, 5): the labels that must be found
    matched_truth: Floats  # (n, 5): each detection's label; NaN for a false positive
    iou: Floats  # (n,): with that label; 0 for a false positive

    @property
    def angle_error_deg(self) -> Floats:
        difference: Floats = np.degrees(self.detections[:, 4] - self.matched_truth[:, 4])
        return np.abs((difference + 90) % 180 - 90)

    def count_errors(self, min_score: float, min_iou: float) -> int:
        """Returns the number of false positives plus false negatives."""
        reported = self.scores >= min_score
        return int(len(self.truth) + reported.sum() - 2 * (self.iou[reported] >= min_iou).sum())


def match_detections(
    detections: Floats, scores: Floats, sample: Sample, min_px: float
) -> Comparison:
    """Matches detections (n, 5) to the sample's labels, greedily by score.

    Labels with a diameter under `min_px`, or mostly outside the image, are ignored, as COCO ignores
    crowds: missing one is not a false negative, and detecting one is not a false positive.
    """
    labels = sample.ellipses
    required = (2 * ellipse.get_radii(labels) >= min_px) & (
        ellipse.compute_visibility(labels, sample.pyramid.size) >= _MIN_VISIBILITY
    )
    truth = labels[required]
    ignored = np.concatenate([labels[~required], sample.ignored])
    order = np.argsort(-scores, kind="stable")
    detections, scores = detections[order], scores[order]
    overlaps = ellipse.compute_iou(detections, truth)
    matched_truth = np.full(detections.shape, np.nan)
    iou = np.zeros(len(detections))
    for index, row in enumerate(overlaps):
        if row.max(initial=0) >= MATCH_IOU:
            matched_truth[index], iou[index] = truth[row.argmax()], row.max()
            overlaps[:, row.argmax()] = 0
    counted = (iou > 0) | (
        (ellipse.compute_iou(detections, ignored).max(1, initial=0) < 0.1)
        & (2 * ellipse.get_radii(detections) >= min_px)
    )
    return Comparison(
        detections[counted], scores[counted], truth, matched_truth[counted], iou[counted]
    )


def merge_comparisons(comparisons: Sequence[Comparison]) -> Comparison:
    """Merges the comparisons of several images, sorted by score."""
    columns = {
        name: np.concatenate([vars(part)[name] for part in comparisons])
        for name in vars(comparisons[0])
    }
    order = np.argsort(-columns["scores"], kind="stable")
    return Comparison(
        **{name: column if name == "truth" else column[order] for name, column in columns.items()}
    )


def compute_precision_recall(
    comparison: Comparison, min_iou: float, max_angle_deg: float = 90
) -> tuple[Floats, Floats]:
    is_correct = (comparison.iou >= min_iou) & (comparison.angle_error_deg <= max_angle_deg)
    true_positives = np.cumsum(is_correct)
    precision = true_positives / np.arange(1, len(true_positives) + 1)
    return precision, true_positives / max(len(comparison.truth), 1)


def compute_average_precision(
    comparison: Comparison, min_iou: float, max_angle_deg: float = 90
) -> float:
    precision, recall = compute_precision_recall(comparison, min_iou, max_angle_deg)
    return float(np.maximum.accumulate(precision[::-1])[::-1] @ np.diff(recall, prepend=0))


def compute_metrics(
    comparisons: Sequence[Comparison], min_score: float, min_iou: float
) -> dict[str, float | None]:
    """Returns the metrics by name, with ratios from 0 to 1.

    Average precision uses every detection, and the other metrics those that reach `min_score`.
    """
    comparison = merge_comparisons(comparisons)
    reported = comparison.scores >= min_score
    matched = reported & (comparison.iou > 0)
    reported_count = int(reported.sum())
    pin_count = len(comparison.truth)
    truth = comparison.matched_truth[matched]
    error = comparison.detections[matched] - truth
    angle_errors_deg = comparison.angle_error_deg[matched]
    distances_px = np.hypot(error[:, 0], error[:, 1])
    _, _, a, b, _ = truth.T
    roundness = b / a
    by_iou = {f"ap_{100 * iou:.0f}": compute_average_precision(comparison, iou) for iou in AP_IOUS}
    by_angle = {
        f"ap_angle_{deg}": compute_average_precision(comparison, min_iou, deg)
        for deg in AP_ANGLES_DEG
    }

    def compute_mean(values: NDArray[Any]) -> float | None:
        return float(values.mean()) if values.size else None

    return {
        "pins": pin_count,
        "recall": float(matched.sum() / max(pin_count, 1)),
        "precision": float(matched.sum() / max(reported_count, 1)),
        "mean_iou": compute_mean(comparison.iou[matched]),
        "f1": float(
            2 * (comparison.iou[reported] >= min_iou).sum() / max(pin_count + reported_count, 1)
        ),
        "reliability": compute_mean(
            np.array(
                [
                    not part.count_errors(min_score, min_iou)
                    for part in comparisons
                    if len(part.truth)
                ]
            )
        ),
        "ap": float(np.mean(list(by_iou.values()))),
        **by_iou,
        "ap_angle": float(np.mean(list(by_angle.values()))),
        **by_angle,
        "position_px": compute_mean(distances_px),
        "median_position_px": float(np.median(distances_px)) if distances_px.size else None,
        "radius_px": compute_mean(np.abs(error[:, 2:4])),
        "angle_deg": compute_mean(angle_errors_deg),
        **{
            f"angle_deg, {name}": compute_mean(
                angle_errors_deg[(roundness >= low) & (roundness < high)]
            )
            for name, (low, high) in _ROUNDNESS_BINS.items()
        },
    }
