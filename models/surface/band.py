"""Locates a long, narrow part in an image as a band, and crops square patches along it."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from models.geometry.ellipse import Floats
from models.geometry.pyramid import Image, Pyramid

PATCH_PX = 224
_MAX_PATCHES = 400
_SIDE_MARGIN = 0.1  # fraction of the band's height that a patch adds on each side
_END_MARGIN_PX = 10
_PLATE_HEIGHT_PITCHES = 0.8
_SEARCH_SIZE_PX = 1024  # segmentation uses the first pyramid level that is no larger
_MIN_CONTRAST = 12  # gray levels
_MIN_SEPARATION = 0.6  # Otsu's between-class variance over the total variance
_MIN_FILL = 0.75  # the part's area over the band's
_MIN_ASPECT_RATIO = 1.5
_MIN_HEIGHT_PX = 12


@dataclass(frozen=True)
class Band:
    """A rotated rectangle in pixels, centered on `x, y`. `theta` is in radians from +x to +y."""

    x: float
    y: float
    length: float
    height: float
    theta: float
    cropped: bool = False  # the band is the whole image, so patches get no margin

    def get_point(self, along_px: float, across_px: float = 0.0) -> complex:
        """Returns the point `x + yj` at `along_px` from the start and `across_px` from the axis."""
        rotation = complex(math.cos(self.theta), math.sin(self.theta))
        return complex(self.x, self.y) + rotation * complex(along_px - self.length / 2, across_px)

    @property
    def patch_side_px(self) -> float:
        """The side of a patch in the source image."""
        return self.height * (1 if self.cropped else 1 + 2 * _SIDE_MARGIN)

    def compute_patch_centers(self) -> Floats:
        """Returns distances (n,) in pixels from the start, at which patches overlap by half or more."""
        margin_px = 0 if self.cropped else _END_MARGIN_PX
        half_span = max((self.length - self.patch_side_px) / 2 + margin_px, 0)
        count = min(math.ceil(4 * half_span / self.patch_side_px) + 1, _MAX_PATCHES)
        return self.length / 2 + np.linspace(-half_span, half_span, count)

    def crop_patches(self, pyramid: Pyramid) -> Image:
        """Returns the patches (n, PATCH_PX, PATCH_PX), rotated so that the band is horizontal."""
        step = (self.get_point(self.patch_side_px) - self.get_point(0)) / PATCH_PX
        centers = [self.get_point(along_px) for along_px in self.compute_patch_centers().tolist()]
        return np.stack([crop_rotated(pyramid, center, step) for center in centers])


def crop_rotated(
    pyramid: Pyramid, center: complex, step: complex, size: tuple[int, int] = (PATCH_PX, PATCH_PX)
) -> Image:
    """Returns a rotated and scaled crop of `size` (width, height) around `center`.

    `center` and `step` are `x + yj` in source pixels. `step` is the displacement in the source
    image that corresponds to one pixel to the right in the crop.
    """
    level = max(math.floor(math.log2(abs(step)) + 0.3), 0)
    step /= 2**level
    center = (center + (0.5 + 0.5j)) / 2**level - (0.5 + 0.5j)
    corner = center - step * (complex(*size) - (1 + 1j)) / 2
    matrix = np.array([[step.real, -step.imag, corner.real], [step.imag, step.real, corner.imag]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(
        pyramid[level], matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(patch, np.uint8)


def create_full_image_band(size: tuple[int, int]) -> Band:
    """Returns the band that covers an image of `size` (width, height), along its longer side."""
    width, height = size
    theta = 0.0 if width >= height else math.pi / 2
    return Band((width - 1) / 2, (height - 1) / 2, max(size), min(size), theta, cropped=True)


def create_chain_band(centers: Floats) -> Band:
    """Returns a chain's band from the first to the last of its pins' ordered `centers` (n, 2)."""
    points = centers @ (1, 1j)
    center = complex(points[0] + points[-1]) / 2
    span = complex(points[-1] - points[0])
    pitch_px = float(np.quantile(np.abs(np.diff(points)), 0.5, method="lower"))
    theta = math.pi / 2 - (math.pi / 2 - math.atan2(span.imag, span.real)) % math.pi
    return Band(center.real, center.imag, abs(span), _PLATE_HEIGHT_PITCHES * pitch_px, theta)


def find_band(pyramid: Pyramid) -> Band | None:
    """Returns the band of the largest component after Otsu's threshold, if it is bar-shaped."""
    level = max(math.ceil(math.log2(max(pyramid.size) / _SEARCH_SIZE_PX)), 0)
    gray = cv2.GaussianBlur(pyramid[level], (0, 0), 1)
    is_bright = gray > cv2.threshold(gray, 0, 255, cv2.THRESH_OTSU)[0]
    if is_bright.all() or not is_bright.any():
        return None
    contrast = gray[is_bright].mean() - gray[~is_bright].mean()
    between_class_variance = is_bright.mean() * (1 - is_bright.mean()) * contrast**2
    if contrast < _MIN_CONTRAST or between_class_variance < _MIN_SEPARATION * gray.var():
        return None
    # The background, bright or dark, is the class that holds most of the image's border.
    border = np.concatenate([is_bright[0], is_bright[-1], is_bright[:, 0], is_bright[:, -1]])
    mask = _extract_largest_component(is_bright ^ (border.mean() > 0.5))
    outline = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
    cv2.drawContours(mask, [outline], 0, 1, cv2.FILLED)  # defects can be as dark as the background
    thickness = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3).max()
    # Opening removes thin attachments, which would bias the axis.
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (int(min(0.4 * thickness, 25)) | 1,) * 2)
    mask = _extract_largest_component(cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel) > 0)
    moments = cv2.moments(mask, binaryImage=True)
    if not moments["m00"]:
        return None
    theta = math.atan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    rotation = np.exp(1j * theta)
    centroid = complex(moments["m10"], moments["m01"]) / moments["m00"]
    aligned_points = (np.argwhere(mask) @ (1j, 1) - centroid) / rotation
    length = float(np.ptp(aligned_points.real)) + 1
    height = math.sqrt(
        12 * aligned_points.imag.var() + 1
    )  # a bar of h pixels has variance (h² - 1) / 12
    if (
        height * 2**level < _MIN_HEIGHT_PX
        or length < _MIN_ASPECT_RATIO * height
        or len(aligned_points) < _MIN_FILL * length * height
    ):
        return None
    center = centroid + rotation * (aligned_points.real.max() + aligned_points.real.min()) / 2
    center = (center + (0.5 + 0.5j)) * 2**level - (0.5 + 0.5j)
    return Band(float(center.real), float(center.imag), length * 2**level, height * 2**level, theta)


def _extract_largest_component(mask: NDArray[np.bool_]) -> Image:
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    largest_label = 1 + stats[1:, cv2.CC_STAT_AREA].argmax() if count > 1 else -1
    return np.asarray(labels == largest_label, np.uint8)
