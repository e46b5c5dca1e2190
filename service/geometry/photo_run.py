"""Finds the straight run of chain in an image with no calibration. Lengths are in pixels."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from service.config.chain import Chain
from service.geometry.kinks import MAX_BEND_PITCHES
from service.geometry.problems import ProblemKind, UnmeasurableError
from service.geometry.run import MAX_DETECTIONS, MAX_SIGMA_PITCHES, Run, find_run
from service.geometry.types import Bools, Floats, PlanePins, Points

MIN_PINS = 4
_MIN_SEGMENT_PINS = 5  # of the straight part of a bent run; fewer could be part of a sag
_MAX_SEGMENT_BEND_PITCHES = 0.01  # at `_MIN_SEGMENT_PINS`
_MAX_LENGTH_RATIO = 1.18  # longest link over shortest; more could be a missed pin in perspective
_MAX_BAD_JOINT_PITCHES = 1.7  # for the same reason
_PERSPECTIVES = np.linspace(-0.45, 0.45, 19)  # relative change of depth from the middle to an end
_MIN_TRIED_PERSPECTIVES = 3  # before a row is accepted that lens distortion leaves uneven


def find_photo_run(pins: PlanePins) -> Run:
    """Returns the longest evenly spaced run under any of the `_PERSPECTIVES`.

    The run's direction and positions are those of the rectified view, not of the image.
    """
    is_whole = np.isfinite(pins.sigmas)
    indexes = np.flatnonzero(is_whole)[:MAX_DETECTIONS]
    if len(indexes) < MIN_PINS:
        raise UnmeasurableError(ProblemKind.SHORT_ROW)
    points = pins.centers @ (1, 1j)
    row = indexes[_find_longest_row(points[indexes], pins.diameters[indexes])]
    centroid = points[row].mean()
    axis = np.exp(0.5j * np.angle(((points[row] - centroid) ** 2).sum()))
    aligned = (points - centroid) / axis
    positions = aligned[row].real
    perspectives = _PERSPECTIVES / np.abs(positions).max()

    # Pins shrink with their depth, so their sizes usually give the perspective at the first try.
    sizes = pins.diameters[row] / pins.diameters[row].mean()
    initial_guess = np.clip(-(positions @ sizes) / (positions @ positions), *perspectives[[0, -1]])
    candidates = []
    row_ratio = np.inf  # the lowest length ratio of a run that has the whole row
    nearest_first = perspectives[np.abs(perspectives - initial_guess).argsort()]
    for perspective in (initial_guess, *nearest_first):
        magnification = np.maximum(1 - perspective * aligned.real, 0.1)
        rectified = aligned / magnification
        pitch = float(np.quantile(np.diff(np.sort(rectified[row].real)), 0.5, method="lower"))
        centers = np.column_stack([rectified.real, rectified.imag])
        # A noisy pin still shows where the row is. Its error enters the result's uncertainty later.
        sigmas = np.where(is_whole, pins.sigmas.clip(max=0.99 * MAX_SIGMA_PITCHES * pitch), np.inf)
        plane_pins = PlanePins(centers, pins.diameters / magnification, sigmas, pins.scores)
        with suppress(UnmeasurableError):
            run = find_run(plane_pins, Chain("roller", pitch))
            length_ratio = _compute_length_ratio(_compute_link_lengths(run))
            candidates.append((run, length_ratio, rectified))
            if len(run.pins) >= len(row):
                row_ratio = min(row_ratio, length_ratio)
        is_early = len(candidates) < _MIN_TRIED_PERSPECTIVES
        if row_ratio < (_MAX_LENGTH_RATIO**0.5 if is_early else _MAX_LENGTH_RATIO):
            break
    best = max(candidates, key=lambda entry: (len(entry[0].pins), -entry[1]), default=None)
    if best is None or (np.diff(best[0].pitch_offsets) == 1).sum() < MIN_PINS - 1:
        raise UnmeasurableError(ProblemKind.NO_EVEN_ROW)
    run, _, rectified = best
    if run.bend_pitches > MAX_BEND_PITCHES:
        run = _find_straight_segment(run, rectified[run.pins], pins.sigmas[run.pins])
    run.require_straight()
    if _compute_length_ratio(_remove_bad_joint(_compute_link_lengths(run))) > _MAX_LENGTH_RATIO:
        raise UnmeasurableError(ProblemKind.UNEVEN_PINS)
    return run


def _find_longest_row(points: Points, diameters: Floats) -> Bools:
    """Returns the mask of the `points` on the line that passes through the most of them."""
    vectors = points - points[:, None]
    to_neighbors = np.take_along_axis(vectors, np.argsort(np.abs(vectors), 1)[:, 1:4], 1)
    offsets = (vectors[:, None] * (np.abs(to_neighbors) / to_neighbors)[..., None]).imag
    rows = (np.abs(offsets) < diameters).reshape(-1, len(points))
    return np.asarray(rows[rows.sum(1).argmax()])


def _compute_link_lengths(run: Run) -> Floats:
    """Returns each spacing's length less that of all its links but one, taken as typical links.

    So the error of a miscounted span is not divided among its links.
    """
    lengths: Floats = np.diff(run.along_mm)
    link_counts = np.diff(run.pitch_offsets)
    return lengths - (link_counts - 1) * float(np.median(lengths / link_counts))


def _compute_length_ratio(lengths: Floats) -> float:
    return float(lengths.max() / lengths.min())


def _remove_bad_joint(lengths: Floats) -> Floats:
    """Returns `lengths` without the longest, if that is a plausible bad joint between other links."""
    longest = int(lengths.argmax())
    is_interior = len(lengths) >= _MIN_SEGMENT_PINS and 0 < longest < len(lengths) - 1
    is_bad_joint = is_interior and lengths[longest] < _MAX_BAD_JOINT_PITCHES * np.median(lengths)
    return np.delete(lengths, longest) if is_bad_joint else lengths


def _find_straight_segment(run: Run, points: Points, sigmas: Floats) -> Run:
    """Returns the longest straight part of `run`, as before a sprocket, or `run` if it has none."""
    pitch = np.ptp(run.along_mm) / run.pitch_offsets[-1]
    for count in range(len(points) - 1, _MIN_SEGMENT_PINS - 1, -1):
        segments = np.lib.stride_tricks.sliding_window_view(np.arange(len(points)), count)
        centered = points[segments] - points[segments].mean(1, keepdims=True)
        axes = np.exp(0.5j * np.angle((centered**2).sum(1, keepdims=True)))
        bends = (np.abs((centered / axes).imag) - sigmas[segments]).max(1) / pitch
        if bends.min() < min(
            _MAX_SEGMENT_BEND_PITCHES * (count / _MIN_SEGMENT_PINS) ** 2, MAX_BEND_PITCHES
        ):
            segment = segments[bends.argmin()]
            return replace(
                run,
                pins=run.pins[segment],
                pitch_offsets=run.pitch_offsets[segment] - run.pitch_offsets[segment[0]],
                along_mm=run.along_mm[segment],
                bend_pitches=float(bends.min()),
                lift_mm=np.zeros(count),
            )
    return run
