"""The refiner's polar input, and the encoding of its output.

The frame is resampled in polar coordinates around an estimated ellipse, so that the rim of a
perfect estimate is a straight line at radius 1. A correction is five numbers in the estimate's
own axes: the centre's shift (2), the log of the scale (1), and the stretch (2). To first order
they are the Fourier coefficients of the rim's radius over the angle. An upright correction is
the same with those axes rotated back by the estimate's angle, so that pins can be compared.
"""

from typing import Any

import numpy as np

from models.geometry import ellipse
from models.geometry.arrays import Constant, get_namespace
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Sampler

RIM_ANGLES, SURROUND_ANGLES = 96, 48
RIM_RADII = 1 + 0.25 * np.sinh(np.arange(-19.5, 20) / 10)  # closest together at the rim
SURROUND_RADII = np.geomspace(1.3, 9, 16)
MIRRORING = np.array([1, -1, 1, 1, -1])  # maps a correction to that of the mirror image
_PIXEL_CENTRE = Constant(np.array([[0], [0], [0.5]]))  # shifts an affine map (3, 2)


class _View:
    """A polar grid. To avoid aliasing, it is sampled from the first pyramid level at which the
    pin's radius is at most `max_radius_px`."""

    def __init__(self, angle_count: int, radii: Floats, max_radius_px: float) -> None:
        self.shape = angle_count, len(radii)
        self.max_radius_px = max_radius_px
        points = ellipse.sample_unit_circle(angle_count)[:, None] * radii[:, None]
        homogeneous = np.pad(points.reshape(-1, 2), ((0, 0), (0, 1)), constant_values=1)
        # Maps a flattened affine map (3, 2) to the flattened images of the grid's points.
        self.grid = Constant(np.ascontiguousarray(np.kron(homogeneous.T, np.eye(2)), np.float32))


_VIEWS = _View(RIM_ANGLES, RIM_RADII, 56), _View(SURROUND_ANGLES, SURROUND_RADII, 5)


def unwrap_views(sampler: Sampler, estimates: Floats) -> tuple[Any, Any]:
    """Returns the rim and surround views (n, angles, radii) of `estimates` (n, 5).

    Samples outside the frame are 0.
    """
    xp = get_namespace(estimates)
    half = _PIXEL_CENTRE.get_like(estimates)
    to_frame = xp.concatenate([ellipse.to_axes(estimates).mT, estimates[:, None, :2]], 1)
    views = []
    for view in _VIEWS:
        levels = xp.ceil(xp.log2((ellipse.get_radii(estimates) / view.max_radius_px).clip(min=1)))
        scales = xp.full_like(levels, 0.5) ** levels
        to_level = (to_frame + half) * scales[:, None, None] - half
        points = xp.asarray(to_level, dtype=xp.float32).reshape(-1, 6) @ view.grid.get_like(half)
        views.append(
            sampler.sample_points(
                xp.asarray(levels, dtype=xp.int64), points.reshape(-1, *view.shape, 2)
            )
        )
    return views[0], views[1]


def mirror_views(views: Any) -> Any:
    """Returns the reflections of NumPy `views` (n, angles, radii) in the estimates' major axes."""
    return views.take(-np.arange(views.shape[1]), 1)


def insert_mirror_images(views: Any) -> Any:
    """Returns (2 n, angles, radii): each view, then its reflection in the estimate's major axis."""
    xp = get_namespace(views)
    angles = xp.arange(views.shape[1], device=views.device)
    return views[:, xp.concatenate([angles, -angles])].reshape(-1, *views.shape[1:])


def build_rotations(angles: Floats) -> Floats:
    """Returns the matrices (n, 5, 5) that make upright the corrections whose axes are rotated by
    `angles` (n,)."""
    matrices = np.zeros((len(angles), 5, 5))
    matrices[:, 2, 2] = 1
    for first, rotation in (0, np.exp(1j * angles)), (3, np.exp(2j * angles)):
        matrices[:, first, first] = matrices[:, first + 1, first + 1] = rotation.real
        matrices[:, first + 1, first] = rotation.imag
        matrices[:, first, first + 1] = -rotation.imag
    return matrices


def apply_corrections(estimates: Floats, corrections: Floats) -> Floats:
    """Returns the ellipses (n, 5) that result from `estimates` (n, 5) and `corrections` (n, 5)."""
    # As complex numbers, an ellipse is the image of the unit circle under z -> p z + q conj(z).
    # On a GPU, torch compiles the complex exp, abs and angle at run time, so they are avoided.
    xp = get_namespace(estimates)
    x, y, a, b, theta = estimates.T
    dx, dy, log_scale, stretch_cos, stretch_sin = corrections.T
    rotation = xp.cos(theta) + 1j * xp.sin(theta)
    stretch = stretch_cos + 1j * stretch_sin
    magnitude = xp.hypot(stretch_cos, stretch_sin) + 1e-30
    stretch_p = xp.cosh(magnitude)
    stretch_q = xp.sinh(magnitude) / magnitude * stretch
    p = (a + b) * stretch_p + (a - b) * stretch_q.conj()
    q = (a + b) * stretch_q + (a - b) * stretch_p
    shift = rotation * (a * dx + 1j * b * dy)
    scale = xp.exp(log_scale) / 2
    mean = scale * xp.hypot(p.real, p.imag)
    half = scale * xp.hypot(q.real, q.imag)
    double_angle = rotation * rotation * p * q
    theta = xp.arctan2(double_angle.imag, double_angle.real) / 2
    columns: Floats = xp.concatenate(
        [x + shift.real, y + shift.imag, mean + half, mean - half, theta]
    )
    return columns.reshape(5, -1).T


def encode_corrections(estimates: Floats, truth: Floats) -> Floats:
    """Inverts `apply_corrections`: returns the corrections (n, 5) from `estimates` to `truth`."""
    inverse = np.linalg.inv(ellipse.to_axes(estimates))
    shift = (inverse @ (truth - estimates)[:, :2, None])[..., 0]
    return np.column_stack(
        [shift, encode_shapes(ellipse.from_axes(shift, inverse @ ellipse.to_axes(truth)))]
    )


def encode_shapes(ellipses: Floats) -> Floats:
    """Returns the scale and stretch terms (n, 3) of the upright correction from a unit circle to
    each ellipse."""
    _, _, a, b, theta = ellipses.T
    stretch = np.log(a / b) / 2
    return np.column_stack(
        [np.log(a * b) / 2, stretch * np.cos(2 * theta), stretch * np.sin(2 * theta)]
    )
