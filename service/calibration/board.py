"""Calibration from photos of a chessboard or a ChArUco board."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, Field

from camera.calibration import Calibration, Floats
from camera.frame import Frame, Image
from service.calibration import SIGMA_TO_U_PCT
from service.errors import ConflictError, SetupError

_MIN_PHOTOS = 6
_MIN_CHARUCO_CORNERS = 12
_MIN_IMAGE_SIDE_PX = 64
_MIN_COVERAGE = 0.35  # fraction of the image's area inside the convex hull of all corners
_MIN_COVERAGE_FOR_K3 = 0.8  # with less, k3 is unconstrained and diverges in the image's corners
_MIN_TILT_DEG = 15.0
_MAX_RMS_PX = 1.0  # for images up to 2048 px a side; proportional to the size beyond that
_MAX_FOCAL_U_PCT = 1.5
_OUTLIER_RATIO = 2.5  # a photo's reprojection error over the median one
_SEARCH_SIZE_PX = 1100  # a chessboard is detected at this size, and refined at full size


@dataclass(frozen=True)
class Board:
    corners: tuple[int, int]  # number of inner corners per row and per column
    square_mm: float
    marker_mm: float | None = None  # None for a chessboard
    dictionary: str = "4X4_250"  # name of the ArUco dictionary


class Corners(NamedTuple):
    board_mm: Floats  # (n, 3) in the board's coordinates, with z = 0
    image_px: Floats  # (n, 2)


class BoardReport(BaseModel):
    photos: int
    unused: list[str] = Field(description="Photos in which the board was not found.")
    left_out: list[str] = Field(default=[], description="Each unused photo, with the reason.")
    rms_px: float
    plane_rms_px: float
    coverage: float = Field(description="Fraction of the image that the corners span.")
    tilt_deg: float = Field(description="Largest angle between two poses of the board.")
    focal_px: float
    focal_u_pct: float
    distance_mm: float


def calibrate_board(
    photos: Iterable[Frame], plane_photo: Frame, board: Board, thickness_mm: float
) -> tuple[Calibration, BoardReport]:
    """Fits the intrinsics to `photos`, and the pose of the pins' plane to `plane_photo`.

    In `plane_photo`, the printed face is `thickness_mm` nearer the camera than the pins' faces.
    """
    size = plane_photo.image.shape[::-1]
    if (plane := find_corners(plane_photo.image, board)) is None:
        raise ConflictError(
            f"no board of {board.corners[0]} x {board.corners[1]} inner corners is found in {plane_photo.source}"
        )
    views: list[tuple[str, Corners]] = []
    photos_without_board = []
    rejections = []
    for photo in photos:
        if photo.image.shape[::-1] != size:
            rejections.append(f"{photo.source} differs in size from {plane_photo.source}")
        elif corners := find_corners(photo.image, board):
            views.append((photo.source, corners))
        else:
            photos_without_board.append(photo.source)
            rejections.append(f"{photo.source} shows no such board")
    max_rms_px = _MAX_RMS_PX * max(max(size) / 2048, 1)
    while True:  # drops the worst photo until none is an outlier
        hull, coverage = _require_coverage([corners for _, corners in views], size, rejections)
        rms_px, matrix, distortion, rvecs, _, sigmas, _, errors_px = cv2.calibrateCameraExtended(
            [corners.board_mm.astype(np.float32) for _, corners in views],
            [corners.image_px.astype(np.float32) for _, corners in views],
            size,
            np.eye(3),
            np.zeros(5),
            flags=0 if coverage > _MIN_COVERAGE_FOR_K3 else cv2.CALIB_FIX_K3,
        )
        worst_px = float(errors_px.max())
        if worst_px < max(_OUTLIER_RATIO * float(np.median(errors_px)), max_rms_px / 2):
            break
        name, _ = views.pop(int(errors_px.argmax()))
        rejections.append(f"{name} fits only to {worst_px:.1f} px, so its board is bent or blurred")
    normals = np.array([cv2.Rodrigues(rvec)[0][:, 2] for rvec in rvecs])
    tilt_deg = float(np.degrees(np.arccos(min(np.abs(normals @ normals.T).min(), 1))))
    focal_u_pct = float(SIGMA_TO_U_PCT * sigmas.ravel()[0] / matrix[0, 0])
    if tilt_deg < _MIN_TILT_DEG or not focal_u_pct < _MAX_FOCAL_U_PCT:
        raise ConflictError(
            "the photos do not fix the focal length: add some with the board tilted by 20 to 45 degrees, each way"
        )
    if rms_px > max_rms_px:
        raise ConflictError(
            f"the photos fit a lens only to {rms_px:.2f} px, the worst being {views[errors_px.argmax()][0]}: "
            "use a flat board and sharp photos"
        )

    plane_mm, plane_px = plane
    _, rvec, tvec = cv2.solvePnP(np.ascontiguousarray(plane_mm), plane_px, matrix, distortion)
    calibration = Calibration(
        size, np.asarray(matrix, float), np.ravel(distortion), np.ravel(rvec), np.ravel(tvec)
    )
    plane_errors_px = calibration.to_pixels(plane_mm[:, :2]) - plane_px
    plane_rms_px = float(np.sqrt((plane_errors_px**2).sum(1).mean()))
    if plane_rms_px > 1.5 * max_rms_px:
        raise ConflictError(
            f"the board in {plane_photo.source} fits only to {plane_rms_px:.2f} px: "
            "it is bent or blurred, or the lens was changed"
        )
    away_from_camera = calibration.rotation[:, 2] * -np.sign(calibration.camera_mm[2])
    board_center_mm = calibration.rotation @ plane_mm.mean(0)
    scale_u_pct = SIGMA_TO_U_PCT * plane_rms_px / plane_px.std(0).max() / np.sqrt(len(plane_px))
    calibration = replace(
        calibration,
        tvec_mm=calibration.tvec_mm + board_center_mm + thickness_mm * away_from_camera,
        scale_u_pct=float(scale_u_pct),
        covered=hull,
    )
    return calibration, BoardReport(
        photos=len(views),
        unused=photos_without_board,
        left_out=rejections,
        rms_px=rms_px,
        plane_rms_px=plane_rms_px,
        coverage=coverage,
        tilt_deg=tilt_deg,
        focal_px=matrix[0, 0],
        focal_u_pct=focal_u_pct,
        distance_mm=abs(calibration.camera_mm[2]),
    )


def _require_coverage(
    views: list[Corners], size: tuple[int, ...], rejections: list[str]
) -> tuple[Floats, float]:
    """Returns the convex hull (n, 2) of the corners, and the fraction of the image inside it.

    Raises `ConflictError`, quoting the first `rejections`, if `views` are too few or too clustered.
    """
    details = f" ({'; '.join(rejections[:3])})" if rejections else ""
    if len(views) < _MIN_PHOTOS:
        raise ConflictError(
            f"the board is found in {len(views)} photos{details}; "
            f"{_MIN_PHOTOS} or more are needed, and 15 are better"
        )
    points = np.concatenate([view.image_px for view in views], dtype=np.float32)
    hull = np.asarray(cv2.convexHull(points), np.float32).reshape(-1, 2)
    if (coverage := cv2.contourArea(hull) / (size[0] * size[1])) < _MIN_COVERAGE:
        raise ConflictError(
            f"the board covers only {coverage:.0%} of the image{details}: "
            "add photos with it near the edges and corners"
        )
    return hull, coverage


def find_corners(image: Image, board: Board) -> Corners | None:
    """Returns the inner corners of `board` with subpixel accuracy, or None if it is not found."""
    column_count, row_count = board.corners
    if min(image.shape) < max(_MIN_IMAGE_SIDE_PX, max(image.shape) / 10):
        return None
    grid = np.mgrid[:1, :row_count, :column_count][::-1].reshape(3, -1).T
    grid_mm: Floats = grid * float(board.square_mm)
    if board.marker_mm:
        # OpenCV 4.6 changed the layout of boards with an even number of rows, so both are tried.
        detections = (
            _create_charuco_detector(board, board.marker_mm, is_legacy).detectBoard(image)
            for is_legacy in (False, True)
        )
        corners, ids, _, _ = max(detections, key=lambda detection: np.size(detection[1]))
        grid_mm = grid_mm[np.ravel([] if ids is None else ids).astype(int)]
        if len(grid_mm) < _MIN_CHARUCO_CORNERS or np.linalg.matrix_rank(grid_mm - grid_mm[0]) < 2:
            return None
        window_ratio = (1 - board.marker_mm / board.square_mm) / 2  # excludes the markers
    else:
        scale = min(_SEARCH_SIZE_PX / max(image.shape), 1)
        downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        is_found, corners = cv2.findChessboardCorners(downscaled, board.corners)
        if not is_found:
            return None
        corners = (corners + 0.5) / scale - 0.5
        window_ratio = 0.3
    pixels = np.asarray(corners, np.float32).reshape(-1, 2)
    square_px = np.linalg.norm(np.diff(pixels, axis=0), axis=1).min()
    window = (int(np.clip(window_ratio * square_px, 2, 15)),) * 2
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-3
    refined = cv2.cornerSubPix(image, pixels, window, (-1, -1), criteria)
    return Corners(grid_mm, np.asarray(refined, float).reshape(-1, 2))


def _create_charuco_detector(
    board: Board, marker_mm: float, is_legacy: bool
) -> cv2.aruco.CharucoDetector:
    constant_name = f"DICT_{board.dictionary.upper().removeprefix('DICT_')}"
    if not hasattr(cv2.aruco, constant_name):
        raise SetupError(
            f"there is no ArUco dictionary {board.dictionary!r}; an example is 4X4_250"
        )
    if marker_mm >= board.square_mm:
        raise SetupError("a marker must be smaller than its square")
    square_counts = board.corners[0] + 1, board.corners[1] + 1
    dictionary = cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, constant_name))
    pattern = cv2.aruco.CharucoBoard(square_counts, board.square_mm, marker_mm, dictionary)
    pattern.setLegacyPattern(is_legacy)
    return cv2.aruco.CharucoDetector(pattern)
