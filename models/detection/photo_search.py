"""Searches one photo thoroughly, in about a second.

A line's frames show pins of a known size from a known side, and come too fast for more than one
look. A photo's pins can have any size and slant, so the R-CNN searches every patch of several
scaled and stretched views, and then a view that is rectified by the pins found so far.

If that finds no row, the search is repeated with the oblique weights. They know steep views and long,
wired pins, but take more studs and rollers for pins, and so do not replace the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from models.detection.candidates import MAX_PINS
from models.detection.detector import Detector
from models.detection.loading import DeviceDetector
from models.detection.pins import Pins
from models.detection.refinement import Estimates, refine_ellipses
from models.detection.rows import Rows
from models.detection.similarity import ReferencePins
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import Tiling, is_distinct, suppress_duplicates
from models.geometry.pyramid import Image, Pyramid, to_pyramid
from models.geometry.warped_view import WarpedView
from models.weights import SHIPPED_OBLIQUE_WEIGHTS_PATH

_SCALES = 2.0 ** np.arange(1.5, -4, -0.5)
_STRETCHED_SCALES = (2.0, 1.0, 0.5, 0.25)
_STRETCH = 1.8  # a pin seen at 56 degrees from its axis becomes a circle
_STRETCH_ANGLES_RAD = np.radians([0, 45, 90, 135])
_MAX_VIEW_PIXELS = 13e6
_MAX_STRETCHED_VIEW_PIXELS = 5e6
_MIN_VIEW_SIDE_PX = 200  # of a reduced view's longer side
_RECTIFIED_RADII_PX = (16.0, 28.0)  # the R-CNN is at its best for pins of these radii
# Detections in different views are of one object if they differ by less than this.
_SAME_CENTRE_RADII = 0.6
_SAME_LOG_RADIUS = 0.5
_VOTE_COUNT = 3  # an object's score is the mean of its scores in this many views, the best ones
_MIN_VOTED_SCORE = 0.2
_MAX_REFINED_COUNT = 300  # objects; this bounds the time, and rows complete a larger number
_REFERENCE_ROUNDS = 3  # in each, the certain pins of the last one are the references
_MIN_SETTLED_LOG_ODDS = 0.5  # of an estimate that later views do not replace
_CERTAIN_SCORE = 0.95
_MIN_UNREFERENCED_SCORE = 0.7  # of a pin in a photo that has no reference pins
_MIN_ROW_PINS = 4  # three bolts are often evenly spaced by chance
_MAX_LOG_PITCH_RATIO = 0.35
_MAX_STEP_CHANGE = 0.45  # the length of the difference of two consecutive steps, in steps
_MIN_LONE_SCORE = 0.985  # of a pin that is in no triple of evenly spaced pins
_MIN_REFERENCE_SIZE_RATIO = 0.35  # to the largest one; a smaller chain is in the background
_MIN_MEMBER_LOG_ODDS = -1.0  # of an object that can start a row
_MIN_CLEAREST_LOG_ODDS = 1.0  # the mean of the clearest row, if it is to be a reference
_MIN_REFERENCE_LOG_ODDS = 3.0  # the mean of a row that is a reference, unless it is the clearest


@dataclass(frozen=True)
class _Detections:
    """The R-CNN's detections in one view, in the image's pixels."""

    ellipses: Floats
    scores: Floats


@dataclass(frozen=True)
class PhotoDetector:
    """A `PinDetector` for single photos. It uses the single networks of `detector`."""

    detector: Detector

    @classmethod
    def from_detector(cls, detector: Detector | DeviceDetector) -> "PhotoDetector":
        """The search runs on the CPU, since its views have no fixed shape."""
        return cls(detector.cpu_detector if isinstance(detector, DeviceDetector) else detector)

    @property
    def name(self) -> str:
        return self.detector.name

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins:
        """Returns the pins of radius 3 px and more. It searches everywhere, despite `expected`."""
        pyramid = to_pyramid(image)
        pins = self.search_photo(pyramid)
        if _count_certain_row_pins(pins) >= _MIN_ROW_PINS - 1:
            return pins
        oblique_pins = _load_oblique_detector().search_photo(pyramid)
        return oblique_pins if _count_certain_row_pins(oblique_pins) >= _MIN_ROW_PINS else pins

    def search_photo(self, pyramid: Pyramid) -> Pins:
        """Returns the pins that the weights of `detector` find."""
        views = [self._search_view(pyramid, matrix) for matrix in self._list_views(pyramid.size)]
        # A pin that a line's search is sure of keeps that estimate, so that both searches agree.
        candidates = self.detector.find_candidates(pyramid)
        estimates = refine_ellipses(self.detector.runtime.refiner, pyramid, *candidates)
        estimates = estimates[estimates.log_odds > _MIN_SETTLED_LOG_ODDS]
        estimates += self._refine_objects(pyramid, views, estimates)
        references = _select_references(self.detector.complete_rows(pyramid, estimates)[0])
        if not len(references):
            pins = self.detector.select_pins(pyramid, estimates)
            return pins[np.flatnonzero(pins.score >= _MIN_UNREFERENCED_SCORE)]
        rectified = [
            self._search_view(pyramid, m) for m in _list_rectifications(references, pyramid.size)
        ]
        estimates += self._refine_objects(
            pyramid, rectified, estimates[estimates.log_odds > _MIN_SETTLED_LOG_ODDS]
        )
        for _ in range(_REFERENCE_ROUNDS):
            pins = self._select_similar_pins(pyramid, estimates, references)
            certain = pins.ellipses[pins.score >= _CERTAIN_SCORE]
            if len(certain) <= len(references):
                break
            references = certain
        return pins

    def _select_similar_pins(
        self, pyramid: Pyramid, estimates: Estimates, references: Floats
    ) -> Pins:
        rescore = ReferencePins(pyramid, references).rescore_estimates
        estimates = rescore(estimates)
        # Weak objects would displace a row's pins as each other's neighbours.
        estimates = estimates[estimates.log_odds > _MIN_MEMBER_LOG_ODDS]
        estimates = estimates[suppress_duplicates(estimates.ellipses, estimates.log_odds)]
        pitch_radii = _compute_pitch_radii(references)
        # The second time, the objects that are not pins have no part in the rows and their fit.
        for _ in range(2):
            pins = self.detector.select_pins(pyramid, estimates, rescore)
            pins = pins[np.flatnonzero(_find_chain_members(pins, pitch_radii))]
            estimates = estimates[~is_distinct(estimates.ellipses[:, None], pins.ellipses).all(1)]
        return pins

    def _list_views(self, size: tuple[int, int]) -> list[Floats]:
        """Returns the linear maps (2, 2) of the first look. A large image is not enlarged."""
        pixel_count = size[0] * size[1]
        scales = _SCALES[(_SCALES**2 * pixel_count <= _MAX_VIEW_PIXELS) | (_SCALES == 1)]
        scales = scales[(scales * max(size) >= _MIN_VIEW_SIDE_PX) | (scales >= 1)]
        stretches = [_build_stretch(_STRETCH**0.5, _STRETCH**-0.5, a) for a in _STRETCH_ANGLES_RAD]
        return [scale * np.eye(2) for scale in scales] + [
            scale * stretch
            for scale in _STRETCHED_SCALES
            if scale in scales and scale**2 * pixel_count <= _MAX_STRETCHED_VIEW_PIXELS
            for stretch in stretches
        ]

    def _search_view(self, pyramid: Pyramid, matrix: Floats) -> _Detections:
        view = WarpedView(pyramid, matrix)
        tiling = Tiling(view.size)
        found = self.detector.run_rcnn(view, tiling, np.ones(tiling.patch_count, bool))
        found = found.remove_duplicates()
        ellipses = view.map_to_image(found.ellipses)
        keep = ellipse.compute_visibility(ellipses, pyramid.size) > 0
        return _Detections(ellipses[keep], found.score[keep])

    def _refine_objects(
        self, pyramid: Pyramid, views: Sequence[_Detections], known: Estimates
    ) -> Estimates:
        """Refines each object that `views` agree on, except those that are `known`."""
        ellipses, scores = _merge_views(views)
        new = np.flatnonzero(is_distinct(ellipses[:, None], known.ellipses).all(1))
        best = new[np.argsort(-scores[new], kind="stable")[:_MAX_REFINED_COUNT]]
        return refine_ellipses(self.detector.runtime.refiner, pyramid, ellipses[best], scores[best])


@cache
def _load_oblique_detector() -> PhotoDetector:
    return PhotoDetector(Detector.from_file(SHIPPED_OBLIQUE_WEIGHTS_PATH))


def _count_certain_row_pins(pins: Pins) -> int:
    is_in_row = Rows(pins.ellipses).sizes > 1
    return int(np.count_nonzero(is_in_row & (pins.score >= _CERTAIN_SCORE)))


def _build_stretch(along: float, across: float, angle_rad: float) -> Floats:
    """Returns the map (2, 2) that scales by `along` in the direction `angle_rad`, and by `across`
    perpendicular to it."""
    direction = np.array([np.cos(angle_rad), np.sin(angle_rad)])
    return across * np.eye(2) + (along - across) * np.outer(direction, direction)


def _list_rectifications(pins: Floats, size: tuple[int, int]) -> list[Floats]:
    """Returns the maps (2, 2) under which the median of `pins` (n, 5) is a circle."""
    moments = np.median(ellipse.compute_moments(ellipse.to_axes(pins)), axis=1, keepdims=True)
    _, _, a, b, theta = ellipse.from_moments(np.zeros((1, 2)), *moments)[0]
    b = max(b, a / 3)
    max_radius_px = np.sqrt(_MAX_VIEW_PIXELS * a * b / (size[0] * size[1]))
    radii_px = np.multiply(_RECTIFIED_RADII_PX, min(max_radius_px / _RECTIFIED_RADII_PX[-1], 1))
    return [_build_stretch(radius / a, radius / b, theta) for radius in radii_px]


def _match_ellipses(first: Floats, second: Floats) -> NDArray[np.bool_]:
    """Returns whether each of `first` (n, 5) and each of `second` (m, 5) are one object (n, m)."""
    distances_px = np.abs(first[:, None, :2] @ (1, 1j) - second[:, :2] @ (1, 1j))
    radii = ellipse.get_radii(first)[:, None], ellipse.get_radii(second)
    is_near = distances_px < _SAME_CENTRE_RADII * np.minimum(*radii)
    return np.asarray(is_near & (np.abs(np.log(radii[0] / radii[1])) < _SAME_LOG_RADIUS))


def _merge_views(views: Sequence[_Detections]) -> tuple[Floats, Floats]:
    """Returns the mean ellipse (n, 5) and the score (n,) of each object that `views` agree on."""
    scores = np.concatenate([view.scores for view in views])
    best = np.argsort(-scores, kind="stable")[:MAX_PINS]
    scores = scores[best]
    ellipses = np.concatenate([view.ellipses for view in views])[best]
    matches = _match_ellipses(ellipses, ellipses)
    moments = np.column_stack(
        [ellipses[:, :2], *ellipse.compute_moments(ellipse.to_axes(ellipses))]
    )
    vote_count = min(_VOTE_COUNT, len(views))
    is_free = np.ones(len(scores), bool)
    rows = []
    for index in np.argsort(-scores * (matches @ scores), kind="stable"):
        if is_free[index]:
            members = matches[index] & is_free
            is_free &= ~members
            score = scores[members][:vote_count].sum() / vote_count
            if score >= _MIN_VOTED_SCORE:
                rows.append((score, *np.average(moments[members], 0, scores[members] ** 2)))
    table = np.reshape(rows, (-1, 6))
    return ellipse.from_moments(table[:, 1:3], *table[:, 3:].T), table[:, 0]


def _compute_distances_radii(ellipses: Floats) -> Floats:
    """Returns the distances (n, n) on the chain's plane in radii, as each pair's shapes imply."""
    inverses = np.linalg.inv(ellipse.to_axes(ellipses))
    distances = np.linalg.norm((ellipses[:, :2] - ellipses[:, None, :2]) @ inverses.mT, axis=2)
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances + distances.T) / 2


def _compute_pitch_radii(pins: Floats) -> float:
    return float(np.median(_compute_distances_radii(pins).min(1)))


def _find_chain_members(pins: Pins, pitch_radii: float) -> NDArray[np.bool_]:
    """Marks the `pins` that are in a nearly straight triple with steps of one pitch, and certain
    ones that are not beside the middle of such a triple.

    This is stricter than `Rows`, which a bolt beside the chain joins by chance when the whole image
    is searched.
    """
    log_pitches = np.log(_compute_distances_radii(pins.ellipses) / pitch_radii)
    points = pins.ellipses[:, :2] @ (1, 1j)
    is_end, is_middle = np.zeros((2, len(points)), bool)
    for middle, is_link in enumerate(np.abs(log_pitches) < _MAX_LOG_PITCH_RATIO):
        steps = points[is_link] - points[middle]
        is_even = np.abs(steps[:, None] + steps) < _MAX_STEP_CHANGE * np.abs(steps)
        is_end[is_link] |= is_even.any(0) | is_even.any(1)
        is_middle[middle] = is_even.any()
    is_beside_chain = (log_pitches[:, is_middle] < _MAX_LOG_PITCH_RATIO).any(1)
    return np.asarray(is_end | is_middle | ((pins.score >= _MIN_LONE_SCORE) & ~is_beside_chain))


def _select_references(estimates: Estimates) -> Floats:
    """Returns the pins (n, 5) of the clearest row, and of any other that is clear by itself."""
    estimates = estimates[estimates.log_odds > _MIN_MEMBER_LOG_ODDS]
    rows = Rows(estimates.ellipses)
    totals = np.bincount(rows.labels, estimates.log_odds, len(estimates))[rows.labels]
    totals[rows.sizes == 1] = 0
    is_clear = (totals >= _MIN_REFERENCE_LOG_ODDS * rows.sizes) & (rows.sizes >= _MIN_ROW_PINS)
    is_clear |= (totals == totals.max(initial=0)) & (totals > _MIN_CLEAREST_LOG_ODDS * rows.sizes)
    references = estimates.ellipses[is_clear]
    radii = ellipse.get_radii(references)
    return references[radii >= _MIN_REFERENCE_SIZE_RATIO * radii.max(initial=0)]
