"""Draws line charts of values between 0 and 1 side by side into one image file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

_SUPERSAMPLING = 2  # Pillow does not antialias lines; the sizes below are before downscaling
_WIDTH_PX = 1000
_HEIGHT_PX = 900
_X_AXIS_PX = (100, 960)
_Y_AXIS_PX = (790, 90)
_FONT_PX = 26
_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd")
UNIT_TICKS = (0, 0.2, 0.4, 0.6, 0.8, 1)


@dataclass(frozen=True)
class LineChart:
    x_label: str
    y_label: str
    x_ticks: Sequence[float]  # ascending; the first and the last are the limits of the axis
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]]  # x (n,) and y (n,) by legend label
    is_logarithmic: bool = False  # applies to the x axis


def save_charts(charts: Sequence[LineChart], file: Path) -> None:
    image = Image.new("RGB", (len(charts) * _WIDTH_PX, _HEIGHT_PX))
    for index, chart in enumerate(charts):
        image.paste(_render_chart(chart, has_legend=index == 0), (index * _WIDTH_PX, 0))
    image.reduce(_SUPERSAMPLING).save(file)


def _render_chart(chart: LineChart, has_legend: bool) -> Image.Image:
    image = Image.new("RGB", (_WIDTH_PX, _HEIGHT_PX), "white")
    canvas = ImageDraw.Draw(image)
    canvas.font = ImageFont.load_default(_FONT_PX)
    left, right = _X_AXIS_PX
    bottom, top = _Y_AXIS_PX
    x_limits = chart.x_ticks[0], chart.x_ticks[-1]
    scale = np.log if chart.is_logarithmic else np.positive

    def to_pixels(x: ArrayLike, y: ArrayLike) -> list[float]:
        """Returns x0, y0, x1, y1... A point beyond the limits is moved onto the chart's edge."""
        columns = np.interp(scale(np.clip(x, *x_limits)), scale(x_limits), _X_AXIS_PX)
        rows = np.interp(np.asarray(y), (0, 1), _Y_AXIS_PX)
        return list(np.column_stack([columns, rows]).flat)

    for tick in chart.x_ticks:
        column, _ = to_pixels(tick, 0)
        canvas.line((column, bottom, column, top), "lightgray", 2)
        canvas.text((column, bottom + _FONT_PX), f"{tick:g}", "black", anchor="mm")
    for tick in UNIT_TICKS:
        _, row = to_pixels(x_limits[0], tick)
        canvas.line((left, row, right, row), "lightgray", 2)
        canvas.text((left - _FONT_PX / 2, row), f"{tick:g}", "black", anchor="rm")
    canvas.text(((left + right) / 2, bottom + 2 * _FONT_PX), chart.x_label, "black", anchor="ma")
    canvas.text((left, top - _FONT_PX), chart.y_label, "black", anchor="ls")
    for index, (label, color) in enumerate(zip(chart.curves, cycle(_COLORS))):
        if points := to_pixels(*chart.curves[label]):
            canvas.line(points, color, 4)
        if has_legend:
            row = bottom - 1.5 * _FONT_PX * (len(chart.curves) - index)
            canvas.text((left + _FONT_PX, row), label, color, anchor="lm")
    return image
