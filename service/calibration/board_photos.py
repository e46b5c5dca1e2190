"""Stores one line's calibration board photos in a directory, and calibrates from them.

A photo is `photos/ID.png` or `plane.png`. Its display name is in a `.name` file beside it.
"""

import hashlib
from pathlib import Path

import cv2
from pydantic import BaseModel, Field

from camera.calibration import Calibration
from camera.frame import Frame, Image
from camera.sources.images import encode_image, read_image
from service.calibration.board import Board, BoardReport, calibrate_board, find_corners
from service.errors import ConflictError

_MAX_PHOTOS = 60
_PLANE_ID = "plane"
_THUMBNAIL_PX = 240


class BoardPhoto(BaseModel):
    id: str = Field(description=f"`{_PLANE_ID}` for the board that lies on the pins' faces.")
    name: str


class BoardPhotos(BaseModel):
    photos: int
    plane: bool
    items: list[BoardPhoto]


def list_photos(directory: Path) -> BoardPhotos:
    files = _find_files(directory)
    items = [BoardPhoto(id=photo_id, name=_read_name(file)) for photo_id, file in files.items()]
    has_plane = _PLANE_ID in files
    return BoardPhotos(photos=len(files) - has_plane, plane=has_plane, items=items)


def store_photo(
    directory: Path, photo: Path | Image, name: str, board: Board, is_plane: bool
) -> None:
    """Stores `photo`, a file or its pixels. Raises `ConflictError` unless it shows `board`."""
    if list_photos(directory).photos >= _MAX_PHOTOS and not is_plane:
        raise ConflictError(f"{_MAX_PHOTOS} photos are enough: calibrate, or remove some")
    image = read_image(photo, name) if isinstance(photo, Path) else photo
    if find_corners(image, board) is None:
        raise ConflictError(
            "no board of {} x {} inner corners is found in this image".format(*board.corners)
        )
    stem = _PLANE_ID if is_plane else f"photos/{hashlib.sha256(image.tobytes()).hexdigest()[:12]}"
    (directory / "photos").mkdir(parents=True, exist_ok=True)
    (directory / f"{stem}.name").write_text(name, "utf-8")
    (directory / f"{stem}.png").write_bytes(encode_image(image, ".png"))


def remove_photo(directory: Path, photo_id: str) -> None:
    if file := _find_files(directory).get(photo_id):
        file.unlink(missing_ok=True)
        file.with_suffix(".name").unlink(missing_ok=True)


def render_thumbnail(directory: Path, photo_id: str) -> bytes | None:
    """Returns a downscaled JPEG, or None if `photo_id` is unknown."""
    if (file := _find_files(directory).get(photo_id)) is None:
        return None
    image = read_image(file)
    scale = _THUMBNAIL_PX / max(image.shape)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return encode_image(downscaled, ".jpg")


def calibrate_photos(
    directory: Path, board: Board, thickness_mm: float
) -> tuple[Calibration, BoardReport]:
    files = _find_files(directory)
    if (plane_file := files.pop(_PLANE_ID, None)) is None or not files:
        raise ConflictError(
            "take photos of the board first, and one of it lying on the pins' faces"
        )
    photos = (Frame(read_image(file), _read_name(file)) for file in files.values())
    plane_photo = Frame(read_image(plane_file), _read_name(plane_file))
    return calibrate_board(photos, plane_photo, board, thickness_mm)


def _find_files(directory: Path) -> dict[str, Path]:
    """Returns the image files by photo ID, oldest first."""
    files = *directory.glob("photos/*.png"), *directory.glob(f"{_PLANE_ID}.png")
    return {file.stem: file for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)}


def _read_name(image_file: Path) -> str:
    name_file = image_file.with_suffix(".name")
    return name_file.read_text("utf-8") if name_file.exists() else image_file.stem
