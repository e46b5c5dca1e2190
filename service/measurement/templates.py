"""Corrects predicted pin positions by matching them to the pins of the previous frame.

Chains surge and sway, so a prediction is a few pixels off. Optical flow corrects that at a sixth of
the cost of a refiner pass.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from camera.frame import Image
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.pyramid import crop_window

_TEMPLATES_PER_PIN = 2
# In the pixels of a downscaled tile:
_TILE_PX = 48
_FLOW_WINDOW_PX = 21
_PIN_RADIUS_PX = 9
_FLOW_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03


def extract_tiles(
    image: Image, centers: Floats, scales: Sequence[float], tile_px: int, interpolation: int
) -> Image:
    """Returns squares (n, tile_px, tile_px) around `centers` (n, 2), downscaled by `scales` (n,)."""
    tiles = np.empty((len(centers), tile_px, tile_px), np.uint8)
    for (x, y), scale, tile in zip(centers.tolist(), scales, tiles, strict=True):
        side_px = round(tile_px * scale)
        crop = crop_window(
            image, round(x) - side_px // 2, round(y) - side_px // 2, side_px, side_px
        )
        cv2.resize(crop, tile.shape, tile, interpolation=interpolation)
    return tiles


class PinTemplates:
    """Tiles of `image` around two or more pins `ellipses` (n, 5)."""

    def __init__(self, image: Image, ellipses: Floats) -> None:
        self._centers = ellipses[:, :2]
        self._radius_px = float(ellipses[:, 2].mean())
        self._scale = max(round(self._radius_px / _PIN_RADIUS_PX), 1)
        self._tiles, self._tile_centers = self._extract_tiles(image, self._centers)

    def align_ellipses(self, image: Image, predicted: Floats) -> Floats:
        """Returns the `predicted` ellipses (n, 5), each shifted to match a nearby template.

        Those that cross the image's edge or match nothing are shifted by the mean of the others.
        """
        centers = predicted[:, :2]
        margin_px = 1.2 * self._radius_px
        inner_size = image.shape[1] - 2 * margin_px, image.shape[0] - 2 * margin_px
        if not len(
            inside := np.flatnonzero(ellipse.is_inside_image(centers - margin_px, inner_size))
        ):
            return predicted
        tiles, tile_centers = self._extract_tiles(image, centers[inside])
        # A pin's own template matches best, and the chain's direction is unknown.
        distances = np.abs(centers[inside, None] - self._centers).sum(2)
        nearest = distances.argsort(1)[:, :_TEMPLATES_PER_PIN].ravel()
        tile_offsets = np.outer(np.arange(len(nearest)), (0, _TILE_PX))  # stacked into one image
        starts = (tile_centers.repeat(_TEMPLATES_PER_PIN, 0) + tile_offsets).astype(np.float32)
        ends, status, errors = cv2.calcOpticalFlowPyrLK(
            self._tiles[nearest].reshape(-1, _TILE_PX),
            tiles.repeat(_TEMPLATES_PER_PIN, 0).reshape(-1, _TILE_PX),
            (self._tile_centers[nearest] + tile_offsets).astype(np.float32),
            starts.copy(),
            winSize=(_FLOW_WINDOW_PX, _FLOW_WINDOW_PX),
            maxLevel=1,
            criteria=_FLOW_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        )
        shifts = (np.asarray(ends, float) - starts) * self._scale
        is_valid = (status[:, 0] > 0) & (np.abs(shifts).max(1) < margin_px)
        costs = np.where(is_valid, errors[:, 0], np.inf).reshape(-1, _TEMPLATES_PER_PIN)
        best = costs.argmin(1) + np.arange(0, len(nearest), _TEMPLATES_PER_PIN)
        shifts = shifts[best]
        if not (matched := is_valid[best]).any():
            return predicted
        aligned = predicted.copy()
        aligned[:, :2] += shifts[matched].mean(0)
        aligned[inside[matched], :2] = centers[inside[matched]] + shifts[matched]
        return aligned

    def _extract_tiles(self, image: Image, centers: Floats) -> tuple[Image, Floats]:
        """Returns the tiles around `centers` (n, 2), and each center in its tile's pixels."""
        scale = self._scale
        tiles = extract_tiles(image, centers, [scale] * len(centers), _TILE_PX, cv2.INTER_LINEAR)
        origins = np.rint(centers) - _TILE_PX * scale // 2 + (scale - 1) / 2
        return tiles, (centers - origins) / scale
