"""The networks' outputs as named fields. Each exported graph returns a single array."""

from dataclasses import dataclass

import numpy as np

from models.geometry.arrays import get_namespace
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints


@dataclass(frozen=True)
class RcnnOutput:
    """Parallel arrays with one entry per detection."""

    batch_index: Ints  # of the patch in the batch
    score: Floats
    ellipses: Floats  # (n, 5) in the network's input pixels, whose centres are at +0.5

    @classmethod
    def from_rows(cls, rows: Floats, min_score: float) -> "RcnnOutput":
        """Parses the `rows` (n, 7) of `EllipseRCNN.forward` that score at least `min_score`."""
        kept = rows[rows[:, 1] >= min_score].astype(np.float64)
        return cls(batch_index=kept[:, 0].astype(np.int64), score=kept[:, 1], ellipses=kept[:, 2:])


@dataclass(frozen=True)
class RefinerOutput:
    """Parallel arrays with one entry per ellipse."""

    corrections: Floats  # (n, 5), see `models.geometry.polar`
    sigma_radii: Floats  # standard deviation of the centre along one axis
    score: Floats  # probability that the ellipse is on a pin
    covariances: Floats  # (n, 5, 5) of the corrections

    @classmethod
    def from_rows(cls, rows: Floats) -> "RefinerOutput":
        """Parses the `rows` (n, 7) or (n, 32) of `Refiner.forward`."""
        xp = get_namespace(rows)
        rows = xp.asarray(rows, dtype=xp.float64)
        if rows.shape[1] > 7:
            covariances = rows[:, 7:].reshape(-1, 5, 5)
        else:  # see `Design.covariance`
            covariances = rows[:, 5, None, None] ** 2 * xp.eye(5, device=rows.device)
        return cls(rows[:, :5], sigma_radii=rows[:, 5], score=rows[:, 6], covariances=covariances)
