"""The plate network's input: the chain around a pin, as it would look from square in front.

The patch is centered on the pin, and its x axis runs along the chain.
"""

import numpy as np

from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints

PATCH_SIZE = (64, 48)  # width and height
SAMPLES_PER_PITCH = 48
_LEVEL_ROUNDING = 0.3  # a level is used once its pixels are 2 ** -this of a sample wide


def compute_across_steps(ellipses: Floats, steps: Floats) -> Floats:
    """Returns the image vectors (n, 2) that are as long as `steps` (n, 2) on the chain's plane, and
    perpendicular to them there. The pins' `ellipses` (n, 5) or (1, 5) give the foreshortening."""
    axes = ellipse.to_axes(ellipses)
    on_plane = np.linalg.solve(axes, steps[..., None])
    return np.asarray((axes @ (on_plane[:, ::-1] * [[-1], [1]]))[..., 0])


def select_levels(pitches_px: Floats) -> Ints:
    """Returns the pyramid levels whose pixels are about as wide as a patch's samples."""
    levels = np.floor(np.log2(pitches_px / SAMPLES_PER_PITCH) + _LEVEL_ROUNDING)
    return np.asarray(levels.clip(min=0), np.int64)


def build_patch_maps(centers: Floats, steps: Floats, across: Floats, levels: Ints) -> Floats:
    """Returns the affine maps (n, 2, 3) from each patch's pixels to those of its pyramid level.

    `steps` and `across` (n, 2) are one pitch along the chain and across it, in frame pixels.
    """
    scales = 0.5 ** levels[:, None]
    matrices = np.stack([steps * scales, across * scales], 2) / SAMPLES_PER_PITCH
    origins = (centers + 0.5) * scales - 0.5 - matrices @ (np.subtract(PATCH_SIZE, 1) / 2)
    return np.concatenate([matrices, origins[..., None]], 2)
