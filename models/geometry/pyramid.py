"""An image pyramid, built on demand. A pixel of level `k` is `2**k` frame pixels wide."""

from collections.abc import Sequence
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
Ints = NDArray[np.int64]
_BLOCK_PX = 64  # the built region is aligned to blocks of this side


class Sampler(Protocol):
    def sample_points(self, levels: Ints, points: NDArray[Any]) -> Any:
        """Returns bilinear samples (n, h, w) at `points` (n, h, w, 2), which are x, y in the
        pixels of `levels` (n,). Samples outside the image are 0."""


class Cropper(Protocol):
    def crop_windows(self, level: int, corners: Ints, size: tuple[int, int]) -> NDArray[Any]:
        """Returns crops (n, height, width) of `size` (width, height), whose top left `corners`
        (n, 2) are x, y in the pixels of `level`. The border is replicated."""


class Pyramid:
    """A `Sampler` and `Cropper` on the CPU. Sampling builds only the region that it reads."""

    def __init__(self, image: Image) -> None:
        self.size = (image.shape[1], image.shape[0])
        self._levels = [image]
        self._built_box = (*self.size, 0, 0)  # left, top, right and bottom, in frame pixels
        self._built_level = 0  # the highest level at which `_built_box` is filled

    def __getitem__(self, level: int) -> Image:
        self._build_levels(level, (0, 0, *self.size))
        return self._levels[level]

    def _build_levels(self, level: int, box: Sequence[int]) -> None:
        if not level:
            return
        union = self._merge_box(box if 1 << level <= _BLOCK_PX else (0, 0, *self.size))
        if union != self._built_box:
            # The margin serves the next refinement pass, which samples a slightly different region.
            left, top, right, bottom = (side // _BLOCK_PX * _BLOCK_PX for side in union)
            padded = left - _BLOCK_PX, top - _BLOCK_PX, right + _BLOCK_PX, bottom + _BLOCK_PX
            self._built_box = self._merge_box(padded)
            self._built_level = 0
        for source_level in range(self._built_level, level):
            image = self._levels[source_level]
            if len(self._levels) == source_level + 1:
                self._levels.append(np.empty([-(-side // 2) for side in image.shape], np.uint8))
            left, top, right, bottom = (-(-side >> source_level + 1) for side in self._built_box)
            source = crop_window(image, 2 * left, 2 * top, 2 * (right - left), 2 * (bottom - top))
            target = self._levels[source_level + 1][top:bottom, left:right]
            cv2.resize(source, target.shape[::-1], target, interpolation=cv2.INTER_AREA)
        self._built_level = max(self._built_level, level)

    def _merge_box(self, box: Sequence[int]) -> tuple[int, int, int, int]:
        """Returns the bounding box of `box` and the built region, clipped to the frame."""
        left, top, right, bottom = self._built_box
        width, height = self.size
        return (
            min(max(min(box[0], left), 0), width - 1),
            min(max(min(box[1], top), 0), height - 1),
            max(min(max(box[2], right), width), 1),
            max(min(max(box[3], bottom), height), 1),
        )

    def crop_windows(self, level: int, corners: Ints, size: tuple[int, int]) -> Image:
        return np.stack([crop_window(self[level], x, y, *size) for x, y in corners.tolist()])

    def sample_points(
        self, levels: Ints, points: NDArray[Any], border: int = cv2.BORDER_CONSTANT
    ) -> Image:
        views = np.empty(points.shape[:3], np.uint8)
        self._build_around(levels, points)
        for level, coordinates, view in zip(levels.tolist(), points, views, strict=True):
            cv2.remap(self._levels[level], coordinates, None, cv2.INTER_LINEAR, view, border)
        return views

    def warp_windows(self, levels: Ints, maps: NDArray[Any], size: tuple[int, int]) -> Image:
        """Returns `warp_window` (n, height, width) of each of `levels` (n,) and `maps` (n, 2, 3)."""
        width, height = size
        corners = [[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]] @ maps.mT
        self._build_around(levels, corners.astype(np.float32))
        windows = zip(levels.tolist(), maps, strict=True)
        return np.array([warp_window(self._levels[level], map_, size) for level, map_ in windows])

    def _build_around(self, levels: Ints, points: NDArray[Any]) -> None:
        """Builds the region that interpolation at the float32 `points` (n, ..., 2) reads."""
        boxes = []
        for level, grid in zip(levels.tolist(), points, strict=True):
            if level:
                x, y, width, height = cv2.boundingRect(grid.reshape(-1, 2))
                boxes.append([side << level for side in (x, y, x + width + 1, y + height + 1)])
        if boxes:
            lefts, tops, rights, bottoms = zip(*boxes, strict=True)
            box = min(lefts), min(tops), max(rights), max(bottoms)
            self._build_levels(int(levels.max()), box)


def to_pyramid(image: Image | Pyramid) -> Pyramid:
    """A caller that passes a pyramid shares its levels with all others that process the frame."""
    return image if isinstance(image, Pyramid) else Pyramid(image)


def crop_window(image: Image, left: int, top: int, width: int, height: int) -> Image:
    """Returns a crop of `image`. Where it extends past an edge, the border is replicated."""
    crop = image[max(top, 0) : top + height, max(left, 0) : left + width]
    if crop.shape == (height, width):
        return crop
    pad_top = max(-top, 0)
    pad_left = max(-left, 0)
    pad_bottom = height - pad_top - crop.shape[0]
    pad_right = width - pad_left - crop.shape[1]
    padded = cv2.copyMakeBorder(
        crop, pad_top, pad_bottom, pad_left, pad_right, cv2.BORDER_REPLICATE
    )
    return np.asarray(padded, np.uint8)


def warp_window(image: Image, to_source: NDArray[Any], size: tuple[int, int]) -> Image:
    """Returns a window of `size` (width, height), whose pixels the affine map `to_source` (2, 3)
    takes to those of `image`. The border is replicated."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    window = cv2.warpAffine(image, to_source, size, None, flags, cv2.BORDER_REPLICATE)
    return np.asarray(window, np.uint8)
