"""Scores a detector on labeled images, also noisy or dimmed, and plots its errors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from models.detection import metrics
from models.detection.detector import Detector
from models.detection.metrics import Comparison
from models.geometry.pyramid import Image, Pyramid
from models.training.sample import Sample
from service.measurement.overlay import render_comparison
from service.parallel import submit_in_order
from service.training.line_charts import UNIT_TICKS, LineChart, save_charts

# The brightness factor and the standard deviation of the added noise in gray levels, by name.
CONDITIONS = {
    "clean": (1.0, 0.0),
    "noise 8": (1.0, 8.0),
    "noise 16": (1.0, 16.0),
    "light 1/4": (0.25, 1.0),
    "light 1/10": (0.1, 1.0),
}
_MIN_AP_SCORE = 0.05  # average precision needs the low-scoring detections too
_MAX_WORST_IMAGES = 12
_ERROR_TICKS_PX = (0.03, 0.1, 0.3, 1, 3, 10)


def _degrade_image(image: Image, condition: str, seed: int) -> Image:
    brightness, noise_sigma = CONDITIONS[condition]
    if not noise_sigma:
        return image
    noise = noise_sigma * np.random.default_rng(seed).standard_normal(image.shape, np.float32)
    return np.asarray(np.clip(image * np.float32(brightness) + noise + 0.5, 0, 255), np.uint8)


def evaluate_samples(
    detector: Detector,
    samples: Sequence[Sample],
    condition: str,
    min_diameter_px: float,
    use_refiner: bool = True,
) -> list[Comparison]:
    """Returns a comparison of detections and labels for each sample, under one of `CONDITIONS`."""
    weights = replace(detector.weights, pin_score=_MIN_AP_SCORE)
    if not use_refiner:
        weights = replace(weights, candidate_score=_MIN_AP_SCORE)
    detector = Detector(weights, detector.runtime)

    def compare_sample(index: int) -> Comparison:
        image = _degrade_image(samples[index].pyramid[0], condition, index)
        if use_refiner:
            pins = detector(image)
            return metrics.match_detections(
                pins.ellipses, pins.score, samples[index], min_diameter_px
            )
        ellipses, scores = detector.find_candidates(Pyramid(image))
        return metrics.match_detections(ellipses, scores, samples[index], min_diameter_px)

    return [future.result() for future in submit_in_order(compare_sample, range(len(samples)))]


def save_plots(results: dict[str, list[Comparison]], min_iou: float, file: Path) -> None:
    """Plots precision by recall, AP by angle and center error, with a curve for each condition."""
    precision_curves = {}
    angle_curves = {}
    error_curves = {}
    angles_deg = sorted(metrics.AP_ANGLES_DEG)
    for condition, image_comparisons in results.items():
        comparison = metrics.merge_comparisons(image_comparisons)
        precision, recall = metrics.compute_precision_recall(comparison, min_iou)
        precision_curves[condition] = recall, precision
        precisions = [
            metrics.compute_average_precision(comparison, min_iou, angle) for angle in angles_deg
        ]
        angle_curves[condition] = angles_deg, precisions
        offsets_px = (comparison.detections - comparison.matched_truth)[comparison.iou > 0, :2]
        errors_px = np.sort(np.hypot(*offsets_px.T))
        fractions = np.arange(1, len(errors_px) + 1) / max(len(comparison.truth), 1)
        error_curves[condition] = errors_px, fractions
    charts = [
        LineChart("recall", f"precision at IoU {min_iou}", UNIT_TICKS, precision_curves),
        LineChart("angle error allowed (degrees)", "average precision", angles_deg, angle_curves),
        LineChart(
            "centre error (px)",
            "share of pins within it",
            _ERROR_TICKS_PX,
            error_curves,
            is_logarithmic=True,
        ),
    ]
    save_charts(charts, file)


def save_worst_images(
    samples: Sequence[Sample],
    results: list[Comparison],
    min_score: float,
    min_iou: float,
    directory: Path,
) -> None:
    """Replaces `worst-NN-*.jpg` in `directory` by overlays of the samples with the most errors."""
    error_counts = np.array([result.count_errors(min_score, min_iou) for result in results])
    for stale_file in directory.glob("worst-[0-9][0-9]-*.jpg"):
        stale_file.unlink()
    image_count = min(_MAX_WORST_IMAGES, int(np.count_nonzero(error_counts)))
    worst_indexes = np.argsort(-error_counts, kind="stable")[:image_count].tolist()
    for rank, index in enumerate(worst_indexes, 1):
        sample = samples[index]
        result = results[index]
        detections = result.detections[result.scores >= min_score]
        name = f"worst-{rank:02d}-{Path(sample.name).stem or index}.jpg"
        (directory / name).write_bytes(
            render_comparison(sample.pyramid[0], result.truth, detections)
        )
