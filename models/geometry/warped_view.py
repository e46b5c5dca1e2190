"""A scaled and stretched view of an image, whose patches are resampled only when they are read."""

import numpy as np

from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Image, Ints, Pyramid, warp_window


class WarpedView:
    """A `Cropper` of the image of `pyramid` under the linear map `matrix` (2, 2).

    `size` (width, height) is that of the warped image's bounding box.
    """

    def __init__(self, pyramid: Pyramid, matrix: Floats) -> None:
        self._pyramid = pyramid
        self._inverse = np.linalg.inv(matrix)
        corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * pyramid.size @ matrix.T
        width, height = np.ceil(np.ptp(corners, axis=0)).astype(int).tolist()
        self.size = width, height
        # The image position of the view's top left corner. Pixel centres are at +0.5 here.
        self._origin = self._inverse @ corners.min(0)

    def crop_windows(self, level: int, corners: Ints, size: tuple[int, int]) -> Image:
        step = self._inverse * 2**level
        source_level = max(round(np.log2(np.linalg.norm(step, -2))), 0)
        step /= 2**source_level
        origins = self._origin / 2**source_level + (corners + 0.5) @ step.T - 0.5
        source = self._pyramid[source_level]
        warps = (np.column_stack([step, origin]) for origin in origins)
        return np.stack([warp_window(source, warp, size) for warp in warps])

    def map_to_image(self, ellipses: Floats) -> Floats:
        """Returns the view's `ellipses` (n, 5) in the image's pixels."""
        return ellipse.apply_affine(
            ellipses, self._inverse, self._origin + self._inverse.sum(1) / 2 - 0.5
        )
