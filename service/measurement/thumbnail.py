"""The small image by which a line watches its camera's pose."""

import cv2
import numpy as np

from camera.frame import Image
from models.geometry.pyramid import Pyramid, to_pyramid
from service.config.chain import ChainKind
from service.tracking.scenery import Thumbnail

_ROLLER_INTERVAL_FRAMES = 7  # a prime, so that it also holds where every nth frame is dropped
_MAX_SIZE_PX = 256
_DARK_LEVEL = 8  # keeps the noise of black areas small
_FINE_SIGMA_PX = 0.9
_COARSE_SIGMA_PX = 3.0
_GAIN = 400  # per unit of log brightness


def is_thumbnail_due(kind: ChainKind, frame_number: int) -> bool:
    """On offset chain each frame needs one, since a knock would spoil its lengths."""
    return kind == "offset" or not frame_number % _ROLLER_INTERVAL_FRAMES


def downscale_image(pyramid: Pyramid, factor: int) -> Image:
    """Averages blocks of `factor` pixels a side. Halving is by far OpenCV's fastest case."""
    width, height = (max(side // factor, 1) for side in pyramid.size)
    level = (factor & -factor).bit_length() - 1
    factor >>= level
    cropped = pyramid[level][: height * factor, : width * factor]
    return np.asarray(cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def create_thumbnail(image: Image | Pyramid) -> Thumbnail:
    pyramid = to_pyramid(image)
    small = downscale_image(pyramid, -(-max(pyramid.size) // _MAX_SIZE_PX))
    log_brightness = np.log(small.astype(np.float32) + _DARK_LEVEL)
    fine, coarse = (
        cv2.GaussianBlur(log_brightness, (0, 0), sigma_px)
        for sigma_px in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX)
    )
    detail = np.rint(_GAIN * (fine - coarse))
    return np.asarray(detail.clip(-127, 127), np.int8)
