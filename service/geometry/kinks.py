"""Distinguishes a kink in a taut run from a run that sags. All lengths are in pitches."""

from itertools import combinations

import numpy as np

from service.geometry.types import Bools, Floats

MAX_BEND_PITCHES = 0.025
_COLLINEAR_TOLERANCE_PITCHES = 0.01
_MAX_LIFTED_PINS = 2
_MIN_COLLINEAR_PINS = 3
# At least one of a lifted pin's two links has a length in this range.
_MIN_RIGID_LINK_PITCHES = 0.97
_MAX_RIGID_LINK_PITCHES = 1.035


def find_kink(centers: Floats, sigmas: Floats) -> tuple[Bools, Bools] | None:
    """Returns the masks (n,) of the collinear pins and of the pins that a kink lifts off their line.

    `centers` (n, 2) are in order along a run that is not straight. A pin in neither mask has left
    the run at its end, as on a sprocket, or is a false detection. Returns None if the whole run is
    curved.
    """
    if len(centers) <= _MIN_COLLINEAR_PINS:
        return None
    tolerance = _COLLINEAR_TOLERANCE_PITCHES + 3 * sigmas
    points = (centers - centers.mean(0)) @ (1, 1j)
    points /= (points[-1] - points[0]) / abs(points[-1] - points[0])
    parabola = np.polyval(np.polyfit(points.real, points.imag, 2), points.real)
    if (np.abs(points.imag - parabola) < tolerance).all():
        return None
    # Of the lines through two pins, choose the one with the least truncated distance to all pins.
    first, second = np.transpose(list(combinations(range(len(points)), 2)))
    chords = points[second] - points[first]
    distances = np.abs(((points - points[first, None]) / (chords / np.abs(chords))[:, None]).imag)
    collinear: Bools = distances[np.minimum(distances, tolerance).sum(1).argmin()] < tolerance
    outliers = np.flatnonzero(~collinear)
    if collinear.sum() < _MIN_COLLINEAR_PINS or not len(outliers):
        return None
    if np.ptp(outliers) >= _MAX_LIFTED_PINS:
        return None
    lifted = np.zeros(len(points), bool)
    if collinear[0] and collinear[-1]:
        # A bolt above a covered pin is too far from both neighbors to share a link with either.
        lengths = np.abs(np.diff(points))
        is_rigid = (lengths > _MIN_RIGID_LINK_PITCHES) & (lengths < _MAX_RIGID_LINK_PITCHES)
        lifted[outliers] = is_rigid[outliers - 1] | is_rigid[outliers]
    return collinear, lifted
