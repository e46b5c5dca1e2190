"""Finds the run of chain among a frame's detections: its pins in order, without false ones."""

from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np

from service.config.chain import Chain
from service.geometry.kinks import MAX_BEND_PITCHES, find_kink
from service.geometry.problems import ProblemKind, UnmeasurableError
from service.geometry.types import Bools, Floats, Ints, PlanePins

MAX_DETECTIONS = 400
MAX_GAP_PITCHES = 4  # between two consecutive detected pins
RUN_HALF_WIDTH_PITCHES = 0.6  # no other run can lie closer to a run's line
_MAX_OFFSET_PITCHES = 0.42  # of a pin from its run's line
_FULL_PENALTY_OFFSET_PITCHES = 0.25  # from which a pin's penalty for its offset stops growing
_MAX_DIAMETER_RATIO = 1.25  # between two pins of one run
_MAX_STATED_DIAMETER_RATIO = 1.5  # between a pin and `chain.pin_diameter_mm`
_MIN_LINK_PITCHES = 0.92
_MAX_NORMAL_LINK_PITCHES = 1.13
_MAX_STRETCHED_LINK_PITCHES = 1.4  # a longer link is a broken joint
MAX_SIGMA_PITCHES = 0.01
_MAX_CANDIDATE_LINES = 12
_MIN_SECOND_RUN_PINS = 4


@dataclass(frozen=True)
class Run:
    """A straight stretch of chain. Arrays (n,) have an entry for each pin, along `direction`."""

    pins: Ints  # indexes into the frame's detections
    pitch_offsets: (
        Ints  # whole pitches from the first pin; they skip a number where a pin is hidden
    )
    direction: Floats  # unit vector (2,)
    along_mm: Floats  # position along `direction`, in mm from the plane's origin
    across_mm: float  # position of the run's line along `normal`, in mm from the plane's origin
    bend_pitches: (
        float  # largest distance of a pin from the line, in pitches, less noise; without kinks
    )
    lift_mm: Floats  # distance from the line for the pins of a kink; 0 for the others
    sigmas_mm: Floats  # see `PlanePins.sigmas`
    diameter_mm: float  # the pins' mean

    @property
    def normal(self) -> Floats:
        return np.array([-self.direction[1], self.direction[0]])

    def project_detections(self, pins: PlanePins) -> Floats:
        """Returns the positions in mm of all detections on the run, even those too noisy to use."""
        offsets_mm = np.abs(pins.centers @ self.normal - self.across_mm)
        pitch_mm = (self.along_mm[-1] - self.along_mm[0]) / self.pitch_offsets[-1]
        is_similar = _is_similar_size(pins.diameters, pins.diameters[self.pins[0]])
        is_near = offsets_mm < _MAX_OFFSET_PITCHES * pitch_mm
        on_run = (offsets_mm < pins.diameters) | (is_similar & is_near)
        return np.asarray(pins.centers[on_run] @ self.direction)

    def require_straight(self) -> None:
        if self.bend_pitches > MAX_BEND_PITCHES:
            raise UnmeasurableError(ProblemKind.CURVED_RUN)


class _Step(IntEnum):
    """How a sequence of pins reaches its last pin."""

    START = auto()
    LINK = auto()
    GAP = auto()  # several links, with hidden pins
    BROKEN_JOINT = auto()


# A bolt in the middle of a plate lies where a joint broken by half a pitch would put a pin, so a
# broken joint needs a link on each side.
_FORBIDDEN_TRANSITIONS = {
    steps
    for steps in product(_Step, _Step)
    if _Step.BROKEN_JOINT in steps and _Step.LINK not in steps
}


class _Sequence(NamedTuple):
    score: float
    indexes: list[int]
    pitch_offsets: list[int]
    has_link: bool  # whether any step is a `_Step.LINK`


def find_run(pins: PlanePins, chain: Chain, through_mm: Floats | None = None) -> Run:
    """Returns the best-scoring row of similar pins that lie whole pitches apart.

    With `through_mm` (2,), only rows that pass through that point are candidates.
    """
    usable = _select_usable_pins(pins, chain)
    points = pins.centers[usable] / chain.pitch_mm
    diameters = pins.diameters[usable]
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    is_similar = _is_similar_size(diameters[:, None], diameters)
    is_link = (distances > _MIN_LINK_PITCHES) & (distances < _MAX_STRETCHED_LINK_PITCHES)
    first, second = np.nonzero(np.triu(is_similar & is_link))
    if not len(first):
        neighbor_mm = np.median(np.partition(distances, 1, axis=1)[:, 1]) * chain.pitch_mm
        raise UnmeasurableError(ProblemKind.NO_PINS_AT_PITCH, chain.pitch_mm, neighbor_mm)

    # Each possible link defines a candidate line. `offsets` and `rows` are (lines, pins).
    directions = (points[second] - points[first]) / distances[first, second, None]
    normals = directions[:, ::-1] * (1, -1)
    offsets = np.abs(normals @ points.T - (normals * points[first]).sum(1, keepdims=True))
    rows: Bools = (offsets < _MAX_OFFSET_PITCHES) & (is_similar[first] | is_similar[second])
    if through_mm is not None:
        point_offsets = np.abs(((through_mm / chain.pitch_mm - points[first]) * normals).sum(1))
        if not (rows := rows & (point_offsets < RUN_HALF_WIDTH_PITCHES)[:, None]).any():
            raise UnmeasurableError(ProblemKind.NO_CHAIN_ON_RUN)
    best = _Sequence(0.0, [], [], False)
    tried_rows = set[bytes]()
    for line in np.argsort(np.where(rows, offsets - 1, 0).sum(1), kind="stable"):
        row = rows[line]
        if row.tobytes() in tried_rows or len(tried_rows) == _MAX_CANDIDATE_LINES or not row.any():
            continue
        tried_rows.add(row.tobytes())
        members = np.flatnonzero(row)
        members = members[np.argsort((points @ directions[line])[members])]
        penalties = np.minimum(offsets[line, members] / _FULL_PENALTY_OFFSET_PITCHES, 1) ** 2 / 2
        scores = pins.scores[usable][members] - penalties
        sequence = _find_best_sequence((points[members] @ (1, 1j)).tolist(), scores.tolist())
        if sequence and sequence.score > best.score:
            best = sequence
            indexes = usable[members[best.indexes]]
    if not best.score:
        raise UnmeasurableError(ProblemKind.NO_ROW)
    if len(best.indexes) > 2 and (np.diff(best.indexes) > 1).all():
        raise UnmeasurableError(ProblemKind.PINS_TOO_CLOSE, chain.pitch_mm)
    return _fit_run(pins, indexes, np.array(best.pitch_offsets), chain.pitch_mm)


def has_second_run(pins: PlanePins, chain: Chain, run: Run) -> bool:
    """Returns whether the detections beside `run` form another run, such as the return run."""
    if len(run.pins) == len(pins.scores):
        return False
    offsets_mm = np.abs(pins.centers @ run.normal - run.across_mm)
    is_candidate = offsets_mm > RUN_HALF_WIDTH_PITCHES * chain.pitch_mm
    is_candidate &= _is_similar_size(pins.diameters, median(pins.diameters[run.pins].tolist()))
    min_pin_count = max(min(_MIN_SECOND_RUN_PINS, len(run.pins)), 3)
    if is_candidate.sum() < min_pin_count:
        return False
    try:
        second_run = find_run(pins[is_candidate], chain)
    except UnmeasurableError:
        return False
    return bool((np.diff(second_run.pitch_offsets) == 1).sum() >= min_pin_count - 1)


def select_run_pins(
    pins: PlanePins, point_mm: Floats, direction: Floats, diameter_mm: float | None, pitch_mm: float
) -> Bools:
    """Returns the mask of the usable pins of `diameter_mm` (None: any) on a known run's line."""
    offsets_mm = np.abs((pins.centers - point_mm) @ (-direction[1], direction[0]))
    is_usable = pins.sigmas < MAX_SIGMA_PITCHES * pitch_mm
    if diameter_mm:
        is_usable &= _is_similar_size(pins.diameters, diameter_mm)
    return np.asarray(is_usable & (offsets_mm < _MAX_OFFSET_PITCHES * pitch_mm))


def count_whole_pitches(pitches: float, may_be_broken: bool) -> int | None:
    """Returns the number of links between two pins that are `pitches` apart; None if impossible."""
    if (classified := _classify_step(pitches)) is None:
        return None
    step, link_count, cost = classified
    is_intact = step is _Step.GAP or not cost
    return link_count if is_intact or may_be_broken else None


def _is_similar_size(
    diameters: Floats, reference: Floats | float, max_ratio: float = _MAX_DIAMETER_RATIO
) -> Bools:
    return np.asarray(np.abs(np.log(diameters / reference)) < np.log(max_ratio))


def _select_usable_pins(pins: PlanePins, chain: Chain) -> Ints:
    """Returns the indexes of the pins that are precise enough and have the stated diameter."""
    if len(pins.scores) > MAX_DETECTIONS:
        raise UnmeasurableError(ProblemKind.TOO_MANY_PINS, len(pins.scores), MAX_DETECTIONS)
    usable = pins.sigmas < MAX_SIGMA_PITCHES * chain.pitch_mm
    if usable.sum() < 2:
        raise UnmeasurableError(ProblemKind.NO_CLEAR_PINS if len(usable) else ProblemKind.NO_CHAIN)
    if stated_mm := chain.pin_diameter_mm:
        diameters_mm = pins.diameters[usable].tolist()
        usable &= _is_similar_size(pins.diameters, stated_mm, _MAX_STATED_DIAMETER_RATIO)
        if usable.sum() < 2:
            raise UnmeasurableError(ProblemKind.WRONG_PIN_DIAMETER, median(diameters_mm), stated_mm)
    return np.flatnonzero(usable)


def _classify_step(pitches: float) -> tuple[_Step, int, float] | None:
    """Returns the type, link count and cost of a step of this length, or None if it is impossible."""
    if _MIN_LINK_PITCHES < pitches < _MAX_STRETCHED_LINK_PITCHES:
        return _Step.LINK, 1, 0.0 if pitches < _MAX_NORMAL_LINK_PITCHES else 0.3
    count = round(pitches / 1.02)
    if 2 <= count <= MAX_GAP_PITCHES and count - 0.08 < pitches < 1.05 * count + 0.15:
        return _Step.GAP, count, 0.2 * count - 0.1
    count = int(pitches)
    return (_Step.BROKEN_JOINT, count, 0.5 + 0.2 * count) if 0 < count < MAX_GAP_PITCHES else None


def _find_best_sequence(points: list[complex], scores: list[float]) -> _Sequence | None:
    """Returns the subsequence of `points` with the highest sum of `scores` less step costs.

    `points` are in pitches, in order along a line.
    """
    # Dynamic programming: for each point, the best sequence that ends there with each type of step.
    table: list[dict[_Step, _Sequence]] = []
    for index, point in enumerate(points):
        best = {_Step.START: _Sequence(scores[index], [index], [0], False)}
        for previous_point, sequences in zip(points, table, strict=False):
            if (classified := _classify_step(abs(point - previous_point))) is None:
                continue
            step, link_count, cost = classified
            is_link = step is _Step.LINK
            for previous_step, (score, indexes, offsets, has_link) in sequences.items():
                if (previous_step, step) in _FORBIDDEN_TRANSITIONS:
                    continue
                score += scores[index] - cost
                if step not in best or score > best[step].score:
                    offsets = [*offsets, offsets[-1] + link_count]
                    best[step] = _Sequence(score, [*indexes, index], offsets, has_link or is_link)
        table.append(best)
    complete = (
        sequence
        for sequences in table
        for step, sequence in sequences.items()
        if sequence.has_link and step is not _Step.BROKEN_JOINT
    )
    return max(complete, default=None)


def _fit_run(pins: PlanePins, indexes: Ints, pitch_offsets: Ints, pitch_mm: float) -> Run:
    """Fits a line to the pins at `indexes`; if they have a kink, only to the collinear ones."""
    run = _fit_line(pins, indexes, pitch_offsets, np.ones(len(indexes), bool), pitch_mm)
    if run.bend_pitches <= MAX_BEND_PITCHES:
        return run
    kink = find_kink(pins.centers[run.pins] / pitch_mm, pins.sigmas[run.pins] / pitch_mm)
    if kink is None:
        return run
    collinear, lifted = kink
    kept = collinear | lifted
    if not (np.diff(run.pitch_offsets[kept]) == 1).any():
        return run
    return _fit_line(pins, run.pins[kept], run.pitch_offsets[kept], collinear[kept], pitch_mm)


def _fit_line(
    pins: PlanePins, indexes: Ints, pitch_offsets: Ints, collinear: Bools, pitch_mm: float
) -> Run:
    centers = pins.centers[indexes]
    centroid = centers[collinear].mean(0)
    direction = np.linalg.svd(centers[collinear] - centroid, full_matrices=False)[2][0]
    direction *= np.sign(direction[np.abs(direction).argmax()])
    if (centers[-1] - centers[0]) @ direction < 0:
        indexes, centers, collinear = indexes[::-1], centers[::-1], collinear[::-1]
        pitch_offsets = -pitch_offsets[::-1]
    normal = direction[::-1] * (-1, 1)
    offsets_mm = np.abs((centers - centroid) @ normal)
    return Run(
        pins=indexes,
        pitch_offsets=pitch_offsets - pitch_offsets[0],
        direction=direction,
        along_mm=centers @ direction,
        across_mm=float(centroid @ normal),
        bend_pitches=float((offsets_mm - 3 * pins.sigmas[indexes])[collinear].max() / pitch_mm),
        lift_mm=np.where(collinear, 0, offsets_mm),
        sigmas_mm=pins.sigmas[indexes],
        diameter_mm=float(pins.diameters[indexes].mean()),
    )
