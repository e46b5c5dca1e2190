"""Array types, and the pins of a frame in the measuring plane."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Points = NDArray[np.complexfloating[Any, Any]]  # x + yj
Bools = NDArray[np.bool_]

COVERAGE_FACTOR = 1.96  # times a standard deviation is `u`, the half-width of the 95 % interval


@dataclass(frozen=True)
class PlanePins:
    """Detections in the plane of the pins' faces, as parallel arrays in mm.

    Without a calibration the plane is the image, and the unit is the pixel.
    """

    centers: Floats  # (n, 2)
    diameters: Floats
    sigmas: Floats  # standard deviation of a center along one axis; infinite if unusable
    scores: Floats

    def __getitem__(self, index: Ints | Bools) -> "PlanePins":
        return PlanePins(**{name: column[index] for name, column in vars(self).items()})
