"""Reads and writes Labelme files. A pin is a circle, or a polygon of five or more rim points.

Labelme puts pixel centers at +0.5, and `models.geometry.ellipse` at integer coordinates.
"""

import base64
import json
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from pydantic import BaseModel, FiniteFloat

from camera.frame import Image
from camera.sources.files import get_natural_sort_key
from camera.sources.images import IMAGE_SUFFIXES, read_image
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid
from models.training.sample import Sample
from service.config.documents import read_document
from service.errors import SetupError

_OUTLINE_SHAPE_TYPES = ("polygon", "points", "linestrip")
_RIM_POINT_COUNT = 8
_MAX_RESIDUAL_RADII = 0.12  # a point's distance from the fitted ellipse


class _Shape(BaseModel):
    label: str | None = None
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None


class _Document(BaseModel):
    shapes: list[_Shape]
    imagePath: str = ""
    imageData: str | None = None
    imageWidth: int | None = None
    imageHeight: int | None = None


class _InvalidShapeError(Exception):
    """A shape is not an ellipse. The message completes the sentence "shape 3 ..."."""


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    warnings: list[str]  # one for each invalid shape, whose region is ignored


def read_dataset(directory: Path, label: str | None = None) -> Dataset:
    """Reads every Labelme file below `directory`. With `label`, other shapes are background."""
    if not directory.is_dir():
        raise SetupError(f"{directory}: no such directory")
    files = [
        file
        for file in sorted(directory.rglob("*.json"), key=get_natural_sort_key)
        if not file.name.startswith(".") and not file.name.endswith(".calibration.json")
    ]
    if not files:
        raise SetupError(f"{directory} holds no Labelme (.json) files")
    warnings: list[str] = []
    return Dataset([_read_sample(file, label, warnings) for file in files], warnings)


def _read_sample(file: Path, label: str | None, warnings: list[str]) -> Sample:
    """Reads one Labelme file, and appends a message to `warnings` for each invalid shape."""
    document = read_document(file, _Document, json.loads, max_bytes=256 * 2**20)
    image = _load_image(document, file)
    if document.imageWidth and (document.imageWidth, document.imageHeight) != image.shape[::-1]:
        raise SetupError(
            f"{file} labels an image of {document.imageWidth} x {document.imageHeight}, but its image is "
            f"{image.shape[1]} x {image.shape[0]}: was it resized or rotated after labelling?"
        )
    pins = []
    ignored = []
    for number, shape in enumerate(document.shapes, 1):
        if label is not None and shape.label != label:
            continue
        points = np.reshape(shape.points, (-1, 2)) - 0.5
        try:
            pins.append(_fit_shape(points, shape.shape_type or "polygon"))
        except _InvalidShapeError as error:
            warnings.append(f"{file}: shape {number} ({shape.label!r}) {error}")
            if len(points):
                radius_px = max(np.ptp(points, axis=0).max() / 2, 10)
                ignored.append((*points.mean(0), radius_px, radius_px, 0))
    return Sample(
        Pyramid(image), np.reshape(pins, (-1, 5)), 0, np.reshape(ignored, (-1, 5)), str(file)
    )


def _load_image(document: _Document, file: Path) -> Image:
    """Returns the embedded image, or the one at `imagePath`, or the one so named beside `file`."""
    if document.imageData:
        try:
            return read_image(base64.b64decode(document.imageData), f"the image inside {file}")
        except ValueError as error:
            raise SetupError(f"{file}: imageData is not base64") from error
    stored_path = PureWindowsPath(document.imagePath)  # accepts both path separators
    for path in file.parent / stored_path.as_posix(), file.with_name(stored_path.name or file.name):
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            return read_image(path)
    raise SetupError(f"{file}: its image {document.imagePath!r} is missing")


def _fit_shape(points: Floats, shape_type: str) -> Floats:
    """Returns the ellipse (5,) of a shape's `points` (k, 2), or raises `_InvalidShapeError`."""
    if shape_type == "circle" and len(points) == 2:
        if not (radius_px := np.linalg.norm(points[1] - points[0])):
            raise _InvalidShapeError("is a circle of no size")
        return np.array([*points[0], radius_px, radius_px, 0])
    if shape_type not in _OUTLINE_SHAPE_TYPES:
        raise _InvalidShapeError(
            f"is a {shape_type}; draw a circle, or a polygon of five or more points on the rim"
        )
    if len(points) < 5:
        raise _InvalidShapeError(f"has {len(points)} points; an ellipse needs five")
    fitted = ellipse.fit_points(points)
    if fitted is None or fitted[2] > 2 * np.ptp(points, axis=0).max():
        raise _InvalidShapeError("does not lie round an ellipse")
    unit_points = np.linalg.solve(ellipse.to_axes(fitted[None])[0], (points - fitted[:2]).T)
    if not np.abs(np.linalg.norm(unit_points, axis=0) - 1).max() <= _MAX_RESIDUAL_RADII:
        raise _InvalidShapeError("is too far from an ellipse")
    return fitted


def write_labels(image_file: Path, size: tuple[int, int], ellipses: Floats) -> None:
    """Writes `ellipses` (n, 5) as a Labelme file beside `image_file`, of `size` (width, height).

    An existing file may hold manual corrections, so it is never replaced.
    """
    file = image_file.with_suffix(".json")
    shapes = [
        {"label": "pin", "points": rim, "group_id": None, "shape_type": "polygon", "flags": {}}
        for rim in (ellipse.sample_rims(ellipses, _RIM_POINT_COUNT) + 0.5).round(3).tolist()
    ]
    document: dict[str, object] = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_file.name,
        "imageData": None,
        "imageWidth": size[0],
        "imageHeight": size[1],
    }
    try:
        with file.open("x") as stream:
            json.dump(document, stream, indent=1)
    except FileExistsError as error:
        raise SetupError(f"{file} exists and may hold corrections: move it away first") from error
