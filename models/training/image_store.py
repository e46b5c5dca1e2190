"""The training images, and the resampling of a batch of them on the device that trains.

On a GPU all pyramids are uploaded once, and a step sends only a few numbers for each view.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import avg_pool2d

from models.geometry.ellipse import Floats
from models.geometry.pyramid import Ints, Pyramid, warp_window

_LEVEL_COUNT = 9  # enough for the surround view of a pin whose radius is 1280 px
_UPLOAD_CHUNK_PIXELS = 1 << 26
_MAX_FREE_MEMORY_FRACTION = 0.5  # of a GPU's; more images than fit in it stay on the host
_PYRAMID_BYTES_PER_PIXEL = 4 / 3


class ImageStore(Protocol):
    """In both methods, view `i` is read from level `levels[i]` of image `indexes[i]`. They return
    bilinear samples (n, height, width) as uint8."""

    def warp_images(
        self, indexes: Ints, levels: Ints, to_source: Floats, size: tuple[int, int]
    ) -> Tensor:
        """The affine maps `to_source` (n, 2, 3) go from the pixels of a view of `size` (width,
        height) to those of its level. The border is replicated."""

    def sample_points(self, indexes: Ints, levels: Tensor, points: Tensor) -> Tensor:
        """`points` (n, height, width, 2) are x, y in the level's pixels. Outside it, samples are 0."""


def create_image_store(pyramids: Sequence[Pyramid], device: torch.device) -> ImageStore:
    if device.type == "cuda":
        pixel_count = sum(pyramid[0].size for pyramid in set(pyramids))
        available_bytes = _MAX_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        if _PYRAMID_BYTES_PER_PIXEL * pixel_count < available_bytes:
            return TensorImageStore(pyramids, device)
    return HostImageStore(pyramids, device)


@dataclass(frozen=True)
class HostImageStore:
    """Resamples with OpenCV, which is faster than torch on a CPU and leaves the images mapped."""

    pyramids: Sequence[Pyramid]
    device: torch.device

    def warp_images(
        self, indexes: Ints, levels: Ints, to_source: Floats, size: tuple[int, int]
    ) -> Tensor:
        views = [
            warp_window(self.pyramids[index][level], warp, size)
            for index, level, warp in zip(indexes.tolist(), levels.tolist(), to_source, strict=True)
        ]
        return torch.from_numpy(np.stack(views)).to(self.device)

    def sample_points(self, indexes: Ints, levels: Tensor, points: Tensor) -> Tensor:
        rows = zip(indexes, levels.cpu().numpy(), points.cpu().numpy(), strict=True)
        views = [
            self.pyramids[index].sample_points(level[None], grid[None])
            for index, level, grid in rows
        ]
        return torch.from_numpy(np.concatenate(views)).to(self.device)


class TensorImageStore:
    """Holds every level of every image in one flat tensor. A repeated image is stored once."""

    def __init__(self, pyramids: Sequence[Pyramid], device: torch.device) -> None:
        by_size = defaultdict[tuple[int, int], list[Pyramid]](list)
        for pyramid in dict.fromkeys(pyramids):
            by_size[pyramid.size].append(pyramid)
        level_sizes = {
            size: -(-np.array(size) >> np.arange(_LEVEL_COUNT)[:, None]) for size in by_size
        }
        total = sum(
            len(by_size[size]) * int(sizes.prod(1).sum()) for size, sizes in level_sizes.items()
        )
        self._pixels = torch.empty(total, dtype=torch.uint8, device=device)
        table_rows: dict[Pyramid, Ints] = {}
        end = 0
        for size, group in by_size.items():
            sizes = level_sizes[size]
            for chunk in batched(group, max(_UPLOAD_CHUNK_PIXELS // (size[0] * size[1]), 1)):
                table = np.zeros((len(chunk), _LEVEL_COUNT, 3), np.int64)
                table[..., :2] = sizes
                images = torch.from_numpy(np.stack([pyramid[0] for pyramid in chunk])).to(device)
                for level in range(_LEVEL_COUNT):
                    table[:, level, 2] = end + sizes[level].prod() * np.arange(len(chunk))
                    self._pixels[end : end + images.numel()] = images.flatten()
                    end += images.numel()
                    images = (avg_pool2d(images.float(), 2, ceil_mode=True) + 0.5).byte()
                table_rows.update(zip(chunk, table, strict=True))
        # (images, levels, 3): each level's width, height and offset in `_pixels`.
        self._table = self._upload_array(np.stack([table_rows[pyramid] for pyramid in pyramids]))

    def warp_images(
        self, indexes: Ints, levels: Ints, to_source: Floats, size: tuple[int, int]
    ) -> Tensor:
        warps = self._upload_array(to_source.astype(np.float32))[:, None, None]
        x, y = (torch.arange(side, device=warps.device) for side in size)
        points = warps[..., 0] * x[:, None] + (warps[..., 1] * y[:, None, None] + warps[..., 2])
        return self._interpolate(indexes, self._upload_array(levels), points, replicate=True)

    def sample_points(self, indexes: Ints, levels: Tensor, points: Tensor) -> Tensor:
        return self._interpolate(indexes, levels, points, replicate=False)

    def _interpolate(
        self, indexes: Ints, levels: Tensor, points: Tensor, replicate: bool
    ) -> Tensor:
        table = self._table[self._upload_array(indexes), levels.clamp(0, _LEVEL_COUNT - 1)]
        width, height, offset = table.T[..., None, None]

        def list_neighbors(coordinates: Tensor, side: Tensor) -> list[tuple[Tensor, Tensor]]:
            """Returns the index and the weight of the lower and of the upper pixel on one axis."""
            lower = coordinates.floor()
            fraction = coordinates - lower
            neighbors = []
            for position, weight in (lower, 1 - fraction), (lower + 1, fraction):
                inside = torch.minimum(position.clamp(min=0), side - 1)
                neighbors.append(
                    (inside.long(), weight if replicate else weight * (inside == position))
                )
            return neighbors

        columns = list_neighbors(points[..., 0], width)
        views = torch.zeros_like(points[..., 0])
        for row, row_weight in list_neighbors(points[..., 1], height):
            row_offset = offset + row * width
            for column, column_weight in columns:
                views.addcmul_(self._pixels[row_offset + column] * column_weight, row_weight)
        return views.round().byte()

    def _upload_array(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self._pixels.device)


def jitter_exposures(images: Tensor, rng: Generator) -> Tensor:
    """Returns uint8 `images` (n, height, width), each with a random gain and gamma.

    0, which means "outside the frame", stays 0.
    """
    factors = np.exp(rng.normal(0, (0.12, 0.2), (len(images), 2))).astype(np.float32)
    gamma, gain = torch.from_numpy(factors).to(images.device).T[..., None]
    curves: Tensor = 255 * gain * torch.linspace(0, 1, 256, device=images.device) ** gamma
    return curves.clamp(max=255).ceil().byte().gather(1, images.flatten(1).long()).view_as(images)
