"""The calibration file: OpenCV's camera model and the pins' plane, as JSON."""

import json
import shutil
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    PositiveInt,
    RootModel,
    field_validator,
    model_validator,
)

from camera.calibration import Calibration
from models.atomic_file import write_atomically
from service.config.documents import read_document

_FORMAT_VERSION = 1
_Vector3 = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class _Plane(BaseModel):
    rvec: _Vector3
    tvec_mm: _Vector3


class _CalibrationFile(BaseModel, extra="forbid"):
    """The field names are the file's keys."""

    format: int = _FORMAT_VERSION
    image_size: tuple[PositiveInt, PositiveInt]
    camera_matrix: tuple[_Vector3, _Vector3, _Vector3]
    distortion: list[FiniteFloat]
    plane: _Plane
    scale_u_pct: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    covered: Annotated[list[tuple[FiniteFloat, FiniteFloat]], Field(min_length=2)] | None = None

    @field_validator("format")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version > _FORMAT_VERSION:
            raise ValueError(f"{version} is newer than this pinpitch reads: upgrade it")
        return version

    @model_validator(mode="after")
    def _check_camera_model(self) -> Self:
        (fx, _, _), (_, fy, _), last_row = self.camera_matrix
        if min(fx, fy) <= 0 or last_row != (0, 0, 1):
            raise ValueError("camera_matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        if len(self.distortion) not in (4, 5, 8, 12, 14):
            raise ValueError("distortion must hold 4, 5, 8, 12 or 14 numbers")
        if not np.isfinite(self.to_calibration().center_mm).all():
            raise ValueError("the camera does not face the plane given by rvec and tvec_mm")
        return self

    def to_calibration(self) -> Calibration:
        arrays = self.camera_matrix, self.distortion, self.plane.rvec, self.plane.tvec_mm
        matrix, distortion, rvec, tvec_mm = (np.array(values, float) for values in arrays)
        covered = np.array(self.covered) if self.covered else None
        return Calibration(
            self.image_size, matrix, distortion, rvec, tvec_mm, self.scale_u_pct, covered
        )


def load_calibration(path: Path) -> Calibration | None:
    """Returns None for the placeholder `{}` that `pinpitch init` writes."""
    model = RootModel[_CalibrationFile | None]
    file = read_document(path, model, lambda text: json.loads(text) or None).root
    return file.to_calibration() if file else None


def parse_calibration(text: str) -> Calibration:
    return _CalibrationFile.model_validate_json(text).to_calibration()


def format_calibration(calibration: Calibration) -> str:
    document = {
        "format": _FORMAT_VERSION,
        "image_size": calibration.image_size,
        "camera_matrix": calibration.camera_matrix.tolist(),
        "distortion": calibration.distortion.tolist(),
        "plane": {"rvec": calibration.rvec.tolist(), "tvec_mm": calibration.tvec_mm.tolist()},
        "scale_u_pct": calibration.scale_u_pct,
        "covered": None if calibration.covered is None else calibration.covered.round(1).tolist(),
    }
    return _CalibrationFile.model_validate(document).model_dump_json(indent=1) + "\n"


def save_calibration(path: Path, calibration: Calibration) -> None:
    """Writes `path` atomically. An existing file is backed up as `path`.1, .2 and so on."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(format_calibration(calibration))
        if path.is_file():
            shutil.copy(path, f"{path}.{len(_list_backups(path)) + 1}")


def load_earlier_calibrations(path: Path) -> list[Calibration]:
    """Returns the valid calibrations that `path` held before it was saved, oldest first."""
    earlier = []
    for backup in _list_backups(path):
        with suppress(OSError, ValueError):
            earlier.append(parse_calibration(backup.read_text()))
    return earlier


def _list_backups(path: Path) -> list[Path]:
    return list(takewhile(Path.exists, (Path(f"{path}.{number}") for number in count(1))))
