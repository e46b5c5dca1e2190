"""Draws detections, spacings and surface defects on a frame."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from camera.frame import Image
from camera.sources.images import encode_image
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import PATCH_PX, Tiling
from models.surface.band import Band
from service.config.units import Units, format_length
from service.measurement.results import Detection, Measurement, PhotoMeasurement, Surface

Color = tuple[int, int, int]  # blue, green, red
_GREEN = (80, 255, 80)
_BLUE = (255, 220, 120)
_YELLOW = (0, 215, 255)
_RED = (90, 90, 255)
_WHITE = (255, 255, 255)
_MAX_CANVAS_PIXELS = 26_000_000
_SUBPIXEL_BITS = 4


class _Canvas:
    """A color copy of an image, with line width and font size in proportion to its size.

    A huge photo's copy is reduced. Coordinates are always those of the original.
    """

    def __init__(self, image: Image) -> None:
        self.scale = max(max(image.shape) / 1400, 0.45)
        self.zoom = 1 / math.ceil(math.sqrt(image.size / _MAX_CANVAS_PIXELS))
        if self.zoom < 1:
            reduced = cv2.resize(image, None, None, self.zoom, self.zoom, cv2.INTER_AREA)
            image = np.asarray(reduced, np.uint8)
        self.image = np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR), np.uint8)
        self._thickness_px = max(round(2 * self.scale * self.zoom), 1)

    def draw_polygons(self, polygons: ArrayLike, color: Color, bold: bool = False) -> None:
        """Draws `polygons` (n, vertices, 2)."""
        points = np.round(np.asarray(polygons) * self.zoom * 2**_SUBPIXEL_BITS).astype(np.int32)
        thickness_px = self._thickness_px * (1 + bold)
        cv2.polylines(
            self.image, list(points), True, color, thickness_px, cv2.LINE_AA, _SUBPIXEL_BITS
        )

    def draw_box(self, low: ArrayLike, high: ArrayLike, color: Color, bold: bool = False) -> None:
        self.draw_polygons([np.where([(0, 0), (1, 0), (1, 1), (0, 1)], high, low)], color, bold)

    def draw_text(self, text: str, x: float, y: float, color: Color, centered: bool = True) -> None:
        font = cv2.FONT_HERSHEY_SIMPLEX, 0.8 * self.scale * self.zoom
        (width, height), descent = cv2.getTextSize(text, *font, self._thickness_px)
        left = round(x * self.zoom - centered * width / 2)
        base = round(y * self.zoom)
        corners = (left - 3, base - height - 3), (left + width + 3, base + descent)
        cv2.rectangle(self.image, *corners, (0, 0, 0), -1)
        cv2.putText(self.image, text, (left, base), *font, color, self._thickness_px, cv2.LINE_AA)

    def draw_headline(self, text: str, color: Color) -> None:
        self.draw_text(text.strip(), 20 * self.scale, 45 * self.scale, color, centered=False)

    def encode_jpeg(self, max_px: int | None = None) -> bytes:
        size = self.image.shape[:2]
        factor = 1 / min(math.ceil(max(size) / (max_px or max(size))), *size)
        resized = cv2.resize(self.image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        return encode_image(resized, ".jpg")


def render_overlay(
    image: Image,
    result: Detection | Measurement,
    note: str = "",
    flagged_index: int | None = None,
    show_patches: bool = False,
    max_px: int | None = None,
    crop_to_run: bool = False,
    units: Units = "metric",
) -> bytes:
    """Returns a JPEG of `image` with `result` drawn on it, at most `max_px` on its longer side.

    `note` is put before the headline, and the spacing that starts at pin `flagged_index` is boxed.
    `show_patches` draws the patch grid. With `crop_to_run`, a valid frame is cropped to its run.
    """
    canvas = _Canvas(image)
    ellipses = np.reshape([(pin.x, pin.y, pin.a, pin.b, pin.theta) for pin in result.pins], (-1, 5))
    canvas.draw_polygons(ellipse.sample_rims(ellipses), _GREEN)
    rows, columns = Tiling(image.shape[::-1]).shape
    for patch in range(rows * columns * show_patches):
        bottom, right = (PATCH_PX * (index + 1) for index in divmod(patch, columns))
        canvas.draw_box((right - PATCH_PX, bottom - PATCH_PX), (right, bottom), _WHITE)
        canvas.draw_text(str(patch), right - 30 * canvas.scale, bottom - 16 * canvas.scale, _WHITE)
    if isinstance(result, Detection):
        for pin in result.pins:
            canvas.draw_text(f"{pin.score:.2f}", pin.x, pin.y - pin.a - 16 * canvas.scale, _GREEN)
        canvas.draw_headline(f"{note}  {len(result.pins)} pins", _WHITE)
        return canvas.encode_jpeg(max_px)
    for spacing in result.spacings:
        ends = ellipses[[spacing.start, spacing.to], :2]
        x, y, radius = ellipses[[spacing.start, spacing.to], :3].mean(0)
        color = _BLUE if spacing.outer else _YELLOW
        canvas.draw_polygons([ends], color)
        label = format_length(spacing.mm, units).removesuffix(" mm")
        canvas.draw_text(label, x, y - radius - 16 * canvas.scale, color)
        if spacing.start == flagged_index:
            canvas.draw_box(ends.min(0) - 2.5 * radius, ends.max(0) + 2.5 * radius, _RED, bold=True)
    if isinstance(result, PhotoMeasurement) and result.valid:  # its reasons name pins by index
        _draw_pin_numbers(canvas, ellipses)
    if crop_to_run and result.valid:
        canvas.image = _crop_to_run(canvas.image, ellipses * canvas.zoom)
    # A few links' elongation must not be taken for the chain's.
    scope = " in view" * (result.valid and result.elongation_pct is not None)
    headline = f"{note}  {describe_measurement(result)}{scope}"
    canvas.draw_headline(headline, _WHITE if result.valid else _RED)
    return canvas.encode_jpeg(max_px)


def _draw_pin_numbers(canvas: _Canvas, pins: Floats) -> None:
    """Draws each index below its pin (n, 5), or beside it if the run is upright in the image."""
    is_upright = np.ptp(pins[:, 1]) > np.ptp(pins[:, 0])
    for index, (x, y, radius) in enumerate(pins[:, :3]):
        offset = radius + 30 * canvas.scale
        left, base = (x + offset, y + 8 * canvas.scale) if is_upright else (x, y + offset)
        canvas.draw_text(str(index), left, base, _GREEN)


def _crop_to_run(image: Image, pins: Floats) -> Image:
    """Returns the full-length strip around `pins` (n, 5). Rounded edges keep it steady in video."""
    along = int(np.ptp(pins[:, :2], axis=0).argmax())
    across = 1 - along
    step = max(image.shape[along] // 32, 1)
    ends = np.polyval(np.polyfit(pins[:, along], pins[:, across], 1), [0, image.shape[across]])
    margin = max(5 * float(np.median(pins[:, 2])), 3 * step)
    low, high = (step * round(edge / step) for edge in (ends.min() - margin, ends.max() + margin))
    strip = slice(max(low, 0), high)
    return np.ascontiguousarray(image[strip] if across else image[:, strip])


def render_surface_overlay(image: Image, result: Surface) -> bytes:
    canvas = _Canvas(image)
    if result.band is None:
        canvas.draw_headline(result.reason or "", _RED)
        return canvas.encode_jpeg()
    band = Band(**vars(result.band))

    def compute_corners(start: float, end: float) -> list[tuple[float, float]]:
        corners = (start, -1), (end, -1), (end, 1), (start, 1)
        points = (band.get_point(along, side * band.height / 2) for along, side in corners)
        return [(point.real, point.imag) for point in points]

    canvas.draw_polygons([compute_corners(0, band.length)], _GREEN)
    for defect in result.defects:
        canvas.draw_polygons([outline := compute_corners(defect.start, defect.end)], _RED)
        x, y = outline[0]
        text = f"{defect.kind} {defect.score:.2f}"
        canvas.draw_text(text, x, max(y, 24 * canvas.scale), _RED, centered=False)
    return canvas.encode_jpeg()


def render_comparison(image: Image, labels: Floats, detections: Floats) -> bytes:
    """Returns a JPEG with the ellipses `labels` in green and `detections` in red."""
    canvas = _Canvas(image)
    canvas.draw_polygons(ellipse.sample_rims(labels), _GREEN)
    canvas.draw_polygons(ellipse.sample_rims(detections), _RED)
    return canvas.encode_jpeg()


def describe_measurement(result: Measurement) -> str:
    if not result.valid:
        return f"not valid: {result.reason}"
    if result.elongation_pct is None:
        return "too few pins for an elongation"
    return f"elongation {result.elongation_pct:.2f} +/- {result.u_pct:.2f} %"
