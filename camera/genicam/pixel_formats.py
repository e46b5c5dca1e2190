"""Converts the supported GenICam pixel formats to 8-bit grayscale."""

import re
from typing import Any

import cv2
import numpy as np

from camera.errors import InputError
from camera.frame import Image
from camera.sources.images import to_uint8

_FORMAT_PATTERN = re.compile(
    r"(?P<layout>Mono|Bayer(?:RG|GR|GB|BG))(?P<bits>8|10|12|14|16)(?:p|Packed)?"
)
_UNPACKING_BUG_SUFFIXES = (
    "10Packed",
    "14p",
)  # format suffixes that harvesters 1.4.3 decodes incorrectly
_BAYER_CONVERSIONS = {
    "BayerRG": cv2.COLOR_BayerRGGB2GRAY,
    "BayerGR": cv2.COLOR_BayerGRBG2GRAY,
    "BayerGB": cv2.COLOR_BayerGBRG2GRAY,
    "BayerBG": cv2.COLOR_BayerBGGR2GRAY,
}
EIGHT_BIT_FORMATS = "Mono8", *(f"{layout}8" for layout in _BAYER_CONVERSIONS)


def has_unpacking_bug(pixel_format: str) -> bool:
    return pixel_format.endswith(_UNPACKING_BUG_SUFFIXES)


def is_supported_format(pixel_format: str) -> bool:
    return bool(_FORMAT_PATTERN.fullmatch(pixel_format)) and not has_unpacking_bug(pixel_format)


def to_gray(pixels: Any, width: int, height: int, pixel_format: str) -> Image:
    """Returns a uint8 image (height, width). It is a copy, because the driver reuses its buffer."""
    if not (match := _FORMAT_PATTERN.fullmatch(pixel_format)) or has_unpacking_bug(pixel_format):
        raise InputError(
            f"the camera sends {pixel_format}: set camera.pixel_format to Mono8 or 8-bit Bayer"
        )
    image = to_uint8(pixels.reshape(height, -1)[:, :width], int(match["bits"]))
    if match["layout"] == "Mono":
        return image
    return np.asarray(cv2.cvtColor(image, _BAYER_CONVERSIONS[match["layout"]]), np.uint8)
