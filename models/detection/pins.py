"""The pins detected in one frame."""

from dataclasses import dataclass

from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints


@dataclass(frozen=True)
class Pins:
    """Parallel arrays with one entry per pin."""

    ellipses: Floats  # (n, 5), see `models.geometry.ellipse`
    score: Floats  # 0 to 1
    sigma_px: Floats  # standard deviation of the centre along one axis
    visibility: Floats  # fraction of the ellipse's area inside the frame
    patch_id: Ints  # of the patch that contains the centre, see `models.geometry.patches`

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Ints) -> "Pins":
        return Pins(**{name: column[index] for name, column in vars(self).items()})
