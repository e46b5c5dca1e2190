"""Tells a white background from glare, since both saturate most of a photo."""

import numpy as np

from camera.frame import Image
from models.geometry.pyramid import Pyramid

_LEVEL = 2
_SATURATED_LEVEL = 250
_MIN_SATURATED_BORDER_FRACTION = 0.5
_MAX_SUBJECT_LEVEL = 200
_MIN_SUBJECT_FRACTION = 0.5  # of the unsaturated pixels; glare leaves them close to white
_MIN_SUBJECT_AREA_FRACTION = 0.02  # of the image


def has_white_background(image: Image) -> bool:
    """Returns whether `image` shows a well-exposed subject that white surrounds."""
    reduced = Pyramid(image)[_LEVEL]
    border = np.concatenate([reduced[0], reduced[-1], reduced[:, 0], reduced[:, -1]])
    subject_count = np.count_nonzero(reduced <= _MAX_SUBJECT_LEVEL)
    return bool(
        (border >= _SATURATED_LEVEL).mean() >= _MIN_SATURATED_BORDER_FRACTION
        and subject_count >= _MIN_SUBJECT_FRACTION * np.count_nonzero(reduced < _SATURATED_LEVEL)
        and subject_count >= _MIN_SUBJECT_AREA_FRACTION * reduced.size
    )
