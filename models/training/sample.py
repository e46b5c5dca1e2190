"""Labeled images for training and evaluation."""

from dataclasses import dataclass, field

import numpy as np

from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid


@dataclass(frozen=True)
class Sample:
    """An image with the ground-truth ellipses of its pins."""

    pyramid: Pyramid
    ellipses: Floats  # (n, 5) in the image's pixels
    level: int = 0  # the image's pyramid level: 1 if it is rendered at half a frame's resolution
    # Regions (n, 5) without reliable labels. They count neither as pins nor as background.
    ignored: Floats = field(default_factory=lambda: np.empty((0, 5)))
    name: str = ""
    close_up: bool = False  # the image is sharp only around its pins, so only the refiner uses it
    # (n, 2): one pitch from each pin towards the link whose plate is on top there; 0 if unknown.
    plate_steps: Floats | None = None


@dataclass(frozen=True)
class SurfaceSample:
    """A close-up of a part's surface, with its class."""

    pyramid: Pyramid
    label: str
    is_defect_free: bool
    mask: Pyramid | None = None  # 255 on the defect; None if its location is unknown
    any_orientation: bool = True  # False if the part's long axis is always horizontal
