"""Simulated photos of calibration boards."""

from dataclasses import replace

import cv2
import numpy as np

from camera.simulation.raster.scene import create_virtual_camera

SQUARES = (12, 9)
SQUARE_MM = 40.0
_TEXELS_PER_SQUARE = 60
CHARUCO = cv2.aruco.CharucoBoard(
    SQUARES, SQUARE_MM, 28, cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_250)
)
_PATTERN_IMAGES = {
    "chessboard": np.kron(
        np.indices(SQUARES[::-1]).sum(0) % 2, np.full((_TEXELS_PER_SQUARE, _TEXELS_PER_SQUARE), 255)
    ).astype(np.uint8),
    "charuco": CHARUCO.generateImage(
        (SQUARES[0] * _TEXELS_PER_SQUARE, SQUARES[1] * _TEXELS_PER_SQUARE)
    ),
}


def render_board(camera, pattern):
    """Returns `camera`'s image of the board `pattern`, centered on the plane's origin."""
    side_px = camera.image_size[0]
    coarse = camera.to_plane(
        (np.mgrid[: side_px // 4, : side_px // 4][::-1].transpose(1, 2, 0) + 0.5) * 4 - 0.5
    )
    points_mm = cv2.resize(coarse.astype(np.float32), (side_px, side_px))
    texels = ((points_mm / SQUARE_MM + np.divide(SQUARES, 2)) * _TEXELS_PER_SQUARE - 0.5).astype(
        np.float32
    )
    board_image = cv2.GaussianBlur(
        np.pad(_PATTERN_IMAGES[pattern], 8, constant_values=255), (0, 0), 1.2
    )
    image = cv2.remap(board_image, texels + 8, None, cv2.INTER_LINEAR, borderValue=255)
    return (0.75 * image + 20 + np.random.default_rng(0).normal(0, 2, image.shape)).astype(np.uint8)


def generate_poses(true_camera, tilt=0.45, spread=170, px_per_mm=1.25):
    """Yields eight poses around the board of a camera with the intrinsics of `true_camera`.

    `tilt` is in radians, and `spread` is the board's distance from the image center in pixels.
    """
    side_px = true_camera.image_size[0]
    focal_px = true_camera.camera_matrix[0, 0]
    for direction in np.exp(2j * np.pi * np.arange(8) / 8):
        pose = create_virtual_camera(
            (side_px, side_px),
            focal_px,
            px_per_mm,
            0.3 * direction.real,
            1j * tilt * direction,
            spread * direction,
        )
        yield replace(pose, distortion=true_camera.distortion)


def warp_board_image(image):
    """Returns `image` with a sinusoidal warp, as if the board were not flat."""
    y, x = np.indices(image.shape, np.float32)
    return cv2.remap(image, x, y + 6 * np.sin(x / 70), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
