"""Compares new weights with the current ones, on labeled frames that neither was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.detection import metrics
from models.detection.detector import Detector
from models.detection.rows import Rows
from models.training.sample import Sample
from service.geometry.types import Floats
from service.parallel import submit_in_order

# New weights have a regression if an error grows by more than this.
_COUNT_TOLERANCE = 0.02  # fraction of the labeled pins
_WEAR_TOLERANCE_PCT = 0.04
_SPACING_TOLERANCE_PCT = 0.08


@dataclass(frozen=True)
class Score:
    """One detector's errors. The last three cover only the pins that both detectors find."""

    pin_count: int
    missed_count: int
    false_count: int  # false positives
    center_error_px: float  # median
    spacing_error_pct: float  # RMS
    wear_error_pct: float  # RMS, of a single frame


def compare_weights(old: Detector, new: Detector, samples: Sequence[Sample]) -> tuple[Score, Score]:
    """Returns the scores of `old` and `new` on `samples`."""

    def compare_sample(sample: Sample) -> list[metrics.Comparison]:
        detections = (detector(sample.pyramid[0]) for detector in (old, new))
        return [
            metrics.match_detections(pins.ellipses, pins.score, sample, 0) for pins in detections
        ]

    pairs = [future.result() for future in submit_in_order(compare_sample, samples)]
    old_results, new_results = zip(*pairs, strict=True)
    return _compute_score(old_results, new_results), _compute_score(new_results, old_results)


def find_regressions(old: Score, new: Score) -> list[str]:
    """Returns a phrase that completes "the new weights ..." for each error that has grown."""
    tolerance = _COUNT_TOLERANCE * old.pin_count
    checks = {
        "miss more pins": new.missed_count > old.missed_count + tolerance,
        "report more things that are no pin": new.false_count > old.false_count + tolerance,
        "measure spacings less well": new.spacing_error_pct
        > old.spacing_error_pct + _SPACING_TOLERANCE_PCT,
        "measure wear less well": new.wear_error_pct > old.wear_error_pct + _WEAR_TOLERANCE_PCT,
    }
    return [phrase for phrase, is_regression in checks.items() if is_regression]


def _compute_score(
    results: Sequence[metrics.Comparison], other_results: Sequence[metrics.Comparison]
) -> Score:
    errors = []
    for result, other_result in zip(results, other_results, strict=True):
        centers_px = _get_detected_centers(result)
        centers_px[np.isnan(_get_detected_centers(other_result))] = np.nan
        errors.append(_compute_errors(result.truth, centers_px))
    center_px, spacing_pct, wear_pct = map(np.concatenate, zip(*errors, strict=True))
    total = metrics.merge_comparisons(list(results))
    match_count = int((total.iou > 0).sum())
    return Score(
        pin_count=len(total.truth),
        missed_count=len(total.truth) - match_count,
        false_count=len(total.iou) - match_count,
        center_error_px=float(np.median(center_px)) if len(center_px) else np.nan,
        spacing_error_pct=_compute_rms(spacing_pct),
        wear_error_pct=_compute_rms(wear_pct),
    )


def _compute_rms(errors: Floats) -> float:
    return float(np.sqrt(np.mean(errors**2))) if len(errors) else np.nan


def _get_detected_centers(result: metrics.Comparison) -> Floats:
    """Returns the center (labels, 2) of each label's detection in pixels, or NaN if it has none."""
    centers_px = np.full((len(result.truth), 2), np.nan)
    detections, labels = np.nonzero((result.matched_truth[:, None] == result.truth).all(2))
    centers_px[labels] = result.detections[detections, :2]
    return centers_px


def _compute_errors(truth: Floats, centers_px: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns the center errors in pixels, and the spacing and wear errors in % of a pitch.

    `truth` is (n, 5) and `centers_px` (n, 2). Spacings and wear are those of the longest row of
    pins. The wear error has one element, or none if that row has too few detections.
    """
    center_px = np.linalg.norm(centers_px - truth[:, :2], axis=1)
    center_px = center_px[np.isfinite(center_px)]
    if len(truth) < 3 or (rows := Rows(truth)).sizes.max() < 3:
        return center_px, np.zeros(0), np.zeros(0)
    row = np.flatnonzero(rows.labels == rows.labels[rows.sizes.argmax()])
    row = row[truth[row, np.ptp(truth[row, :2], axis=0).argmax()].argsort()]
    true_px = np.linalg.norm(np.diff(truth[row, :2], axis=0), axis=1)
    detected_px = np.linalg.norm(np.diff(centers_px[row], axis=0), axis=1)
    pitches = np.maximum((true_px / true_px.min()).round(), 1)
    spacing_pct = 100 * (detected_px / true_px - 1)
    is_odd = np.cumsum(pitches) % 2 == 1
    is_valid = np.isfinite(spacing_pct) & (pitches == 1)
    odd_pct = spacing_pct[is_valid & is_odd]
    even_pct = spacing_pct[is_valid & ~is_odd]
    # On roller chain, wear is half the difference between the inner and the outer links' lengths.
    wear_pct = [(odd_pct.mean() - even_pct.mean()) / 2] if len(odd_pct) and len(even_pct) else []
    return center_px, spacing_pct[is_valid], np.array(wear_pct)
