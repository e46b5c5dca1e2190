"""Ellipse geometry on arrays of shape (n, 5): `x, y, a, b, theta`.

+-------> x       Pixel centres lie at integer coordinates. The semi-axes are `a >= b`, and
| \\ theta         `theta`, in (-pi/2, pi/2], runs from +x towards +y to the major axis.
v  \\ a
y
"""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from models.geometry.arrays import get_namespace

Floats = NDArray[np.floating[Any]]


def get_radii(ellipses: Floats) -> Floats:
    """Returns the semi-major axes (n,). A length "in radii" is a multiple of this."""
    return ellipses[:, 2]


def to_axes(ellipses: Floats) -> Floats:
    """Returns the matrices (n, 2, 2) that map the unit circle to each ellipse."""
    xp = get_namespace(ellipses)
    _, _, a, b, theta = ellipses.T
    cos = xp.cos(theta)
    sin = xp.sin(theta)
    entries: Floats = xp.concatenate([a * cos, -b * sin, a * sin, b * cos])
    return entries.reshape(4, -1).T.reshape(-1, 2, 2)


def from_axes(centres: Floats, matrices: Floats) -> Floats:
    """Inverts `to_axes` for `centres` (n, 2) and arbitrary `matrices` (n, 2, 2)."""
    return from_moments(centres, *compute_moments(matrices))


def compute_moments(matrices: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns the second moments xx, xy and yy (n,) of `matrices` from `to_axes`.

    Unlike angles, moments can be averaged.
    """
    products = matrices @ matrices.mT
    return products[:, 0, 0], products[:, 0, 1], products[:, 1, 1]


def from_moments(centres: Floats, xx: Floats, xy: Floats, yy: Floats) -> Floats:
    xp = get_namespace(centres)
    mean = (xx + yy) / 2
    half_difference = (xx - yy) / 2
    anisotropy = xp.hypot(half_difference, xy)
    a = xp.sqrt(mean + anisotropy)
    b = xp.sqrt((mean - anisotropy).clip(min=0))
    theta = np.pi / 2 - (np.pi / 2 - xp.arctan2(xy, half_difference) / 2) % np.pi
    columns: Floats = xp.concatenate([centres[:, 0], centres[:, 1], a, b, theta])
    return columns.reshape(5, -1).T


def apply_affine(ellipses: Floats, matrix: Floats, shift: Floats) -> Floats:
    """Returns the ellipses under the affine map `p -> matrix @ p + shift`."""
    return from_axes(ellipses[:, :2] @ matrix.T + shift, matrix @ to_axes(ellipses))


@cache
def sample_unit_circle(point_count: int) -> Floats:
    """Returns read-only points (point_count, 2)."""
    angles = np.arange(point_count) * (2 * np.pi / point_count)
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    points.flags.writeable = False
    return points


def sample_rims(ellipses: Floats, point_count: int = 64) -> Floats:
    """Returns points (n, point_count, 2) on the outline of each ellipse."""
    offsets: Floats = sample_unit_circle(point_count) @ to_axes(ellipses).mT
    return ellipses[:, None, :2] + offsets


def is_inside_image(points: Floats, size: tuple[float, float]) -> NDArray[np.bool_]:
    """Returns whether each point (..., 2) lies in an image of `size` (width, height)."""
    x, y = points[..., 0], points[..., 1]
    return (x >= -0.5) & (y >= -0.5) & (x <= size[0] - 0.5) & (y <= size[1] - 0.5)


def compute_visibility(ellipses: Floats, size: tuple[int, int]) -> Floats:
    """Returns the fraction (n,) of each ellipse's area inside an image of `size` (width, height)."""
    fractions = np.ones(len(ellipses))
    for index, (x, y, radius, _, _) in enumerate(ellipses.tolist()):
        if not min(x, y, size[0] - 1 - x, size[1] - 1 - y) >= radius:
            outline = sample_rims(ellipses[index, None])[0]
            if not is_inside_image(outline, size).all():
                clipped = np.clip(outline, -0.5, np.array(size) - 0.5)
                fractions[index] = _compute_area(clipped) / _compute_area(outline)
    return fractions


def _compute_area(polygon: Floats) -> float:
    return cv2.contourArea((polygon - polygon[0]).astype(np.float32))


def compute_iou(first: Floats, second: Floats) -> Floats:
    """Returns the intersection over union (n, m) of `first` (n, 5) with `second` (m, 5)."""
    overlaps = np.zeros((len(first), len(second)))
    distances = np.linalg.norm(first[:, None, :2] - second[:, :2], axis=2)
    first_rims, second_rims = sample_rims(first, 128), sample_rims(second, 128)
    for i, j in np.argwhere(distances < get_radii(first)[:, None] + get_radii(second)):
        p, q = (
            (outline - first[i, :2]).astype(np.float32)
            for outline in (first_rims[i], second_rims[j])
        )
        areas = cv2.contourArea(p), cv2.contourArea(q)
        intersection = min(cv2.intersectConvexConvex(p, q)[0], *areas)
        overlaps[i, j] = intersection / (sum(areas) - intersection)
    return overlaps


def fit_points(points: Floats) -> Floats | None:
    """Returns the least-squares ellipse (5,) of five or more `points` (k, 2), or None if the
    points determine no ellipse."""
    mean = points.mean(0)
    scale = np.sqrt(((points - mean) ** 2).sum(1).mean())
    if len(points) < 5 or not scale > 0:
        return None
    x, y = ((points - mean) / scale).T
    # The points' mean is inside the ellipse, so the conic's constant term can be fixed at 1.
    terms = np.column_stack([x * x, 2 * x * y, y * y, 2 * x, 2 * y])
    (xx, xy, yy, *linear), _, rank, _ = np.linalg.lstsq(terms, np.ones(len(x)), rcond=1e-9)
    quadratic_form = np.array([[xx, xy], [xy, yy]])
    eigenvalues, eigenvectors = np.linalg.eigh(quadratic_form)
    if rank < 5 or eigenvalues[0] <= 1e-6:
        return None
    centre = -np.linalg.solve(quadratic_form, linear)
    matrix = eigenvectors * np.sqrt((1 + centre @ quadratic_form @ centre) / eigenvalues) * scale
    fitted: Floats = from_axes((mean + scale * centre)[None], matrix[None])[0]
    return fitted
