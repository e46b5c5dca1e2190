"""Groups pins into rows: of similar size, and evenly spaced along a line or around a sprocket.

A row predicts where a missed pin is, and an ellipse that is in no row is probably not a pin.
In this module, points and steps are complex numbers.
"""

import numpy as np
from numpy.typing import NDArray

from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints

_NEIGHBOUR_COUNT = 4
_MAX_SIZE_RATIO = 1.35
_MIN_STEP_RADII, _MAX_STEP_RADII = 2.5, 26.0
_MAX_STEP_RATIO = 1.25  # between the lengths of consecutive steps
_MAX_TURN_RAD = 0.75  # between the directions of consecutive steps
_GAP_TOLERANCE_STEPS = 0.25  # by which the step across a missed pin may differ from two steps
_OCCUPIED_STEPS = 0.45  # a predicted position this close to a pin is that pin
_DOUBLE_STEP_RADII = 10.0  # an isolated pair this far apart may have a missed pin in between
# These are added to a pin's own log odds.
_ISOLATED_LOG_ODDS = -2.5
_PAIR_LOG_ODDS = -1.0
_NEIGHBOUR_WEIGHT = 0.6  # of the mean log odds of the row's other pins
_MAX_NEIGHBOUR_LOG_ODDS = 6.0


def compute_neighbour_steps(centres: Floats) -> Floats:
    """Returns the vector to each of two or more `centres` (n, 2) from its nearest neighbour."""
    points = centres @ (1, 1j)
    distances = np.abs(points[:, None] - points)
    np.fill_diagonal(distances, np.inf)
    return np.asarray(centres - centres[distances.argmin(1)])


class Rows:
    """The rows among `ellipses` (n, 5). A row has at least three members.

    `labels` (n,) are equal within a row. `sizes` (n,) are the member counts, 1 outside a row.
    """

    def __init__(self, ellipses: Floats) -> None:
        count = len(ellipses)
        self._ellipses = ellipses
        self._points = points = ellipses[:, 0] + 1j * ellipses[:, 1]
        radii = ellipse.get_radii(ellipses)
        distances_radii = np.abs(points[:, None] - points) / radii[:, None]
        is_valid = is_similar_size(radii[:, None], radii)
        is_valid &= (distances_radii > _MIN_STEP_RADII) & (distances_radii < _MAX_STEP_RADII)
        neighbours = np.where(is_valid, distances_radii, np.inf).argsort(1)[:, :_NEIGHBOUR_COUNT]
        is_valid = np.take_along_axis(is_valid, neighbours, 1)
        steps = np.where(is_valid, points[neighbours] - points[:, None], 1)
        # For each pin and two of its neighbours: the outgoing step over the incoming step.
        ratios = -steps[:, None, :] / steps[:, :, None]
        is_single_step = is_valid & (np.abs(steps) < _MAX_STEP_RATIO**2 * np.abs(steps[:, :1]))
        is_valid_pair = is_valid[:, None, :] & is_single_step[:, :, None]
        is_even = np.abs(np.log(np.abs(ratios))) < np.log(_MAX_STEP_RATIO)
        is_even &= is_valid_pair & (np.abs(np.angle(ratios)) < _MAX_TURN_RAD)
        is_gap = is_valid_pair & (np.abs(ratios - 2) < _GAP_TOLERANCE_STEPS)
        is_triple = is_even | is_gap
        middle, first, second = np.nonzero(is_triple)
        self._triples = neighbours[middle, first], middle, neighbours[middle, second]
        self._ratios = ratios[is_triple]
        self._is_gap = is_gap[is_triple]
        self._nearest = np.where(is_valid[:, :1], neighbours[:, :1], -1).reshape(count)
        self.labels = _label_components(count, *self._triples)
        self.sizes = np.bincount(self.labels, minlength=count)[self.labels]

    def add_row_evidence(self, log_odds: Floats) -> Floats:
        """Returns each ellipse's log odds of being a pin, given its own `log_odds` and its row's."""
        capped = np.minimum(log_odds, _MAX_NEIGHBOUR_LOG_ODDS)
        sums = np.bincount(self.labels, capped, len(log_odds))[self.labels] - capped
        row_evidence = _NEIGHBOUR_WEIGHT * sums / np.maximum(self.sizes - 1, 1)
        pair_evidence = _PAIR_LOG_ODDS + _NEIGHBOUR_WEIGHT / 2 * capped[self._nearest]
        pair_evidence = np.maximum(pair_evidence, _ISOLATED_LOG_ODDS)
        other_evidence = np.where(self._nearest < 0, _ISOLATED_LOG_ODDS, pair_evidence)
        return np.asarray(log_odds + np.where(self.sizes > 1, row_evidence, other_evidence))

    def compute_directions(self) -> Floats:
        """Returns the unit vectors (n, 2) to each ellipse's nearest valid neighbour, or else 0."""
        steps = np.where(self._nearest < 0, 0, self._points[self._nearest] - self._points)
        steps = steps / (np.abs(steps) + 1e-9)
        return np.column_stack([steps.real, steps.imag])

    def predict_missing_pins(self, confident: Ints) -> Floats:
        """Returns the absent ellipses (m, 5) that would extend a row or fill a gap in it, next to
        the ellipses whose indexes are in `confident`."""
        points = self._points
        count = len(points)
        radii = ellipse.get_radii(self._ellipses)
        first, middle, last = self._triples
        # Worn links alternate between long and short, so the next ratio repeats the previous one.
        magnitudes = np.abs(self._ratios)
        step_keys = (middle * count + last)[~self._is_gap]
        by_step = dict(zip(step_keys, magnitudes[~self._is_gap], strict=True))
        next_magnitudes = np.array(list(map(by_step.get, first * count + middle, magnitudes)))
        ratios = np.where(self._is_gap, -0.5, next_magnitudes * self._ratios / magnitudes)
        row_steps = ratios * (points[last] - points[middle])
        paired = np.flatnonzero((self.sizes == 1) & (self._nearest >= 0))
        pair_steps = points[paired] - points[self._nearest[paired]]
        is_wide = np.abs(pair_steps) > _DOUBLE_STEP_RADII * radii[paired]
        half_steps = -pair_steps[is_wide] / 2
        sources = np.concatenate([last, paired, paired[is_wide]])
        steps = np.concatenate([row_steps, pair_steps, half_steps])
        positions = points[sources] + steps
        is_occupied = np.abs(positions[:, None] - points) < _OCCUPIED_STEPS * np.abs(steps)[:, None]
        is_occupied &= is_similar_size(radii[sources, None], radii)
        keep = ~is_occupied.any(1) & (np.bincount(confident, minlength=count)[sources] > 0)
        positions = positions[keep]
        return np.column_stack([positions.real, positions.imag, self._ellipses[sources[keep], 2:]])


def is_similar_size(radii: Floats, other_radii: Floats) -> NDArray[np.bool_]:
    return (radii < _MAX_SIZE_RATIO * other_radii) & (other_radii < _MAX_SIZE_RATIO * radii)


def _label_components(node_count: int, *members: Ints) -> Ints:
    """Returns each node's connected component. The `i`th entries of all `members` are connected."""
    parents = list(range(node_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, *others in zip(*(column.tolist() for column in members), strict=True):
        for other in others:
            parents[find_root(other)] = find_root(first)
    return np.array([find_root(index) for index in range(node_count)], np.int64)
