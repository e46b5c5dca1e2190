"""Runs the plate network, which tells which of a pin's two links has its plate on top."""

from functools import cache

import numpy as np

from models.geometry import ellipse, plate_patches
from models.geometry.arrays import compute_row_medians
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid
from models.runtime.backends import load_onnx_network
from models.runtime.interface import Network
from models.weights import SHIPPED_PLATE_WEIGHTS_PATH, Weights

_SHAPE_REGULARIZATION = 1e-3  # added to the moments of a unit ellipse, so that it has an inverse


@cache
def _load_network() -> Network:
    return load_onnx_network(Weights.from_file(SHIPPED_PLATE_WEIGHTS_PATH).graphs["plates"])


def classify_plate_sides(pyramid: Pyramid, joints: Floats, ellipses: Floats) -> Floats:
    """Returns the log odds (n,) that the plate on top at each of the consecutive `joints` (n, 2)
    belongs to the link after it. The median shape of `ellipses` (m, 5) gives the foreshortening."""
    links = joints[1:] - joints[:-1]
    steps = np.concatenate([links[:1], (links[1:] + links[:-1]) / 2, links[-1:]])
    unit_axes = ellipse.to_axes(ellipses) / ellipses[:, 2, None, None]
    xx, xy, yy = compute_row_medians(np.array(ellipse.compute_moments(unit_axes)))[:, None]
    shape = ellipse.from_moments(
        joints[:1], xx + _SHAPE_REGULARIZATION, xy, yy + _SHAPE_REGULARIZATION
    )
    across = plate_patches.compute_across_steps(shape, steps)
    levels = plate_patches.select_levels(np.linalg.norm(steps, axis=1))
    maps = plate_patches.build_patch_maps(joints, steps, across, levels)
    return _load_network()(pyramid.warp_windows(levels, maps, plate_patches.PATCH_SIZE))
