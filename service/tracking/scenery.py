"""Watches the fixed scenery behind the chain, which moves in the image only if the camera does.

A thumbnail is cut into tiles. Those that stay in place while the chain runs are fixed scenery.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from service.geometry.types import Bools, Floats

Thumbnail = NDArray[np.int8]  # the band-passed log brightness, which the light's level leaves alone

_TILE_PX = 16
_MIN_CORRELATION = 0.7
_MAX_SHIFT_PX = 0.12  # a change of scale by 0.15 % moves most tiles further
_DAMPING = 0.05  # of the gradients' energy, for a tile with edges in one direction only
_MIN_STEP_PITCHES = 0.3  # of the chain's travel between two thumbnails that are learned from
_LEARNING_COUNT = 5  # thumbnails, before any tile counts as fixed
_AVERAGED_COUNT = 30
_MIN_FIXED_SHARE = 0.8  # of the thumbnails in which a fixed tile is in place
_MIN_FIXED_TILES = 6
_MAX_DISPLACED_SHARE = 0.4  # of the fixed tiles; fewer are hidden by a person or a load
_CONFIRMING_COUNT = 3  # consecutive thumbnails with displaced scenery...
_CONFIRMING_PITCHES = 6  # ...over this much travel
_MAX_DISTANCE_RATIO = 3  # the scenery's distance from the camera over the chain's
_SCALE_PER_SHIFT = 2  # in an oblique view: the chain's change of scale, per image size of shift


class Pose(Enum):
    UNKNOWN = auto()  # too little fixed scenery is in view
    STEADY = auto()
    SUSPECT = auto()  # the scenery is displaced or hidden
    MOVED = auto()  # it has stayed so, and its new position is the reference from now on


@dataclass
class SceneryState:
    reference: Thumbnail = field(default_factory=lambda: np.zeros((0, 0), np.int8))
    steadiness: Floats = field(default_factory=lambda: np.zeros(0))  # by tile, from 0 to 1
    learned_count: int = 0


class SceneryWatcher:
    def __init__(self, state: SceneryState) -> None:
        self._state = state
        self._displaced_count = 0
        self._learned_at_pitches = -math.inf
        self.max_growth_pct = math.inf  # of the chain's image, that the last `Pose.MOVED` explains

    @property
    def is_watching(self) -> bool:
        return int(self._fixed_tiles.sum()) >= _MIN_FIXED_TILES

    def check_thumbnail(self, thumbnail: Thumbnail, travel_pitches: float) -> Pose:
        """`travel_pitches` is the odometer's reading."""
        state = self._state
        if min(thumbnail.shape) < _TILE_PX:
            return Pose.UNKNOWN
        is_stale = state.learned_count >= _LEARNING_COUNT and not self.is_watching
        if is_stale or thumbnail.shape != state.reference.shape:
            state.reference = thumbnail
            state.steadiness = np.zeros(len(_cut_tiles(thumbnail)))
            state.learned_count = 0
            self._learned_at_pitches = travel_pitches
            return Pose.UNKNOWN
        is_in_place = _find_tiles_in_place(state.reference, thumbnail)
        if self.is_watching and 1 - is_in_place[self._fixed_tiles].mean() > _MAX_DISPLACED_SHARE:
            self._displaced_count += 1
            pitches = abs(travel_pitches - self._learned_at_pitches)
            if self._displaced_count < _CONFIRMING_COUNT or pitches < _CONFIRMING_PITCHES:
                return Pose.SUSPECT
            self.max_growth_pct = _estimate_max_growth_pct(
                state.reference, thumbnail, self._fixed_tiles
            )
            state.reference = thumbnail
            self._displaced_count = 0
            return Pose.MOVED
        self._displaced_count = 0
        if abs(travel_pitches - self._learned_at_pitches) >= _MIN_STEP_PITCHES:
            self._learned_at_pitches = travel_pitches
            state.learned_count = min(state.learned_count + 1, _AVERAGED_COUNT)
            state.steadiness += (is_in_place - state.steadiness) / state.learned_count
        return Pose.STEADY if self.is_watching else Pose.UNKNOWN

    @property
    def _fixed_tiles(self) -> Bools:
        is_learned = self._state.learned_count >= _LEARNING_COUNT
        return (self._state.steadiness >= _MIN_FIXED_SHARE) & is_learned


def _cut_tiles(thumbnail: Thumbnail) -> Floats:
    """Returns the tiles (n, 16, 16), each scaled to a norm of 1."""
    rows, columns = (size // _TILE_PX for size in thumbnail.shape)
    grid = thumbnail[: rows * _TILE_PX, : columns * _TILE_PX].astype(np.float32)
    grid = grid.reshape(rows, _TILE_PX, columns, _TILE_PX).swapaxes(1, 2)
    tiles: Floats = grid.reshape(-1, _TILE_PX, _TILE_PX)
    norms: Floats = np.sqrt(_sum_products(tiles, tiles) + 1)
    return tiles / norms[:, None, None]


def _find_tiles_in_place(reference: Thumbnail, thumbnail: Thumbnail) -> Bools:
    """A tile's shift is one step of Lucas and Kanade's method, which holds up to a pixel."""
    before = _cut_tiles(reference)
    after = _cut_tiles(thumbnail)
    dx, dy, change = _compute_gradients(before, after)
    xx, xy, yy = _sum_products(dx, dx), _sum_products(dx, dy), _sum_products(dy, dy)
    damping: Floats = _DAMPING * (xx + yy) + 1e-9
    xx += damping
    yy += damping
    x, y = _sum_products(dx, change), _sum_products(dy, change)
    determinant: Floats = xx * yy - xy * xy
    shift_x: Floats = (yy * x - xy * y) / determinant
    shift_y: Floats = (xx * y - xy * x) / determinant
    is_near = np.hypot(shift_x, shift_y) < _MAX_SHIFT_PX
    return np.asarray(is_near & (_sum_products(before, after) > _MIN_CORRELATION))


def _estimate_max_growth_pct(reference: Thumbnail, thumbnail: Thumbnail, is_fixed: Bools) -> float:
    """Returns by how much the chain can look larger after the camera's move; inf for a large move.

    It fits a scale, a rotation and a shift to the fixed tiles. A move along the axis scales the
    chain with the same sign as the scenery behind it, and by more.
    """
    before = _cut_tiles(reference)
    after = _cut_tiles(thumbnail)
    is_matched = is_fixed & (_sum_products(before, after) > _MIN_CORRELATION)
    if is_matched.sum() < (1 - _MAX_DISPLACED_SHARE) * is_fixed.sum():
        return math.inf
    dx, dy, change = _compute_gradients(before[is_matched], after[is_matched])
    height, width = thumbnail.shape
    rows, columns = np.divmod(np.flatnonzero(is_matched), width // _TILE_PX)
    x: Floats = (_TILE_PX * (columns + 0.5) - width / 2)[:, None, None]
    y: Floats = (_TILE_PX * (rows + 0.5) - height / 2)[:, None, None]
    terms: list[Floats] = [dx * x + dy * y, dy * x - dx * y, dx, dy]
    jacobian: Floats = np.reshape(terms, (len(terms), -1)).T
    solution: list[float] = np.linalg.lstsq(jacobian, -change.ravel())[0].tolist()
    growth, _, shift_x, shift_y = solution
    shift: float = math.hypot(shift_x, shift_y) / max(width, height)
    return 100 * (max(growth, _MAX_DISTANCE_RATIO * growth) + _SCALE_PER_SHIFT * shift)


def _compute_gradients(before: Floats, after: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns the tiles' derivatives (n, 14, 14) by x, by y and by time."""
    dx: Floats = (before[:, 1:-1, 2:] - before[:, 1:-1, :-2]) / 2
    dy: Floats = (before[:, 2:, 1:-1] - before[:, :-2, 1:-1]) / 2
    return dx, dy, (after - before)[:, 1:-1, 1:-1]


def _sum_products(first: Floats, second: Floats) -> Floats:
    sums: Floats = np.einsum("nij,nij->n", first, second)
    return sums
