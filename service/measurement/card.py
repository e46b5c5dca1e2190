"""Finds the scale card in an image, and fits the camera to it: a calibration for that one image."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from camera.calibration import Calibration
from camera.frame import Frame, Image
from service.config.scale_inputs import ScaleInputs
from service.geometry.problems import ProblemKind, UnmeasurableError
from service.geometry.types import Bools, Floats, PlanePins
from service.measurement import card_pattern

_MAX_SEARCH_SIDE_PX = 2200
_MIN_CORNER_COUNT = 12
_MIN_CORNER_SIGMA_PX = 0.05
_MAX_RMS_SQUARES = 0.008  # of the fit; 0.1 mm on A4
_OUTLIER_SIGMAS = 4
_ITERATION_COUNT = 8
_WINDOW_MARGIN_RADII = 1.3  # a pin that is nearer the window's edge may be partly covered
_FILM_DIAGONAL_MM = 43.27  # of the format to which an equivalent focal length refers
_DEFAULT_FOCAL_35MM = 30.0  # a phone's main lens, as cropped for video

# The parameters are the rotation vector, the translation (see `_to_translation`), and then:
_LOG_FOCAL, _CENTER_X, _CENTER_Y, _K1, _K2, _SHEAR, _ASPECT, _BOW = range(6, 14)
# The standard deviations of their priors. The principal point is in units of the image's diagonal,
# and wanders with stabilization. Aspect and shear are from the printer and the rolling shutter.
# The bow is the depth of the card's middle behind the two points of support, in squares.
_PRIOR_SIGMAS = np.array([*[1e3] * 6, 0.4, 0.02, 0.02, 0.1, 0.1, 0.004, 0.004, 0.03])
_SUPPORT_SQUARES = (card_pattern.WINDOW_HALF_LENGTH_SQUARES + card_pattern.COLUMN_COUNT / 2) / 2
_KNOWN_LOG_FOCAL_SIGMA = 0.1  # with EXIF data; focusing and cropping still change it
_DIFFERENCE_STEP = 1e-5

# The card rests on a pin's top. The rim that is detected lies at it, or lower on a dome or chamfer.
_RIM_DEPTH_PITCHES = 0.005
_RIM_SIGMA_PITCHES = 0.008
# Errors that the fit cannot show, as a constant in mm and a fraction of the value:
_CHECK_LENGTH_SIGMA = 0.04, 0.0002  # reading and heat
_HEIGHT_SIGMA = 0.08, 0.05  # reading, and a card or a chain that is not quite flat
_BOW_SIGMA_FRACTION = 0.2  # the bow's shape and its points of support are assumed


@dataclass(frozen=True)
class CardView:
    """The plane's origin lies under the center of the window, and its x axis runs along it."""

    calibration: Calibration  # for the plane of the pins' ends
    half_window_mm: Floats  # (2,)
    scale_sigma: float  # relative, of a length in the window; it does not average out over frames

    def contains_pins(self, pins: PlanePins) -> Bools:
        """Returns the mask of the `pins` that lie wholly in the window."""
        margins_mm = _WINDOW_MARGIN_RADII * pins.diameters[:, None] / 2
        return np.asarray((np.abs(pins.centers) + margins_mm < self.half_window_mm).all(1))


def find_card(frame: Frame, inputs: ScaleInputs, pitch_mm: float) -> CardView:
    """Raises `UnmeasurableError` if `frame` does not show a flat card."""
    height_mm = inputs.card_height_mm
    assert inputs.card_mm and height_mm is not None
    square_mm = inputs.card_mm / card_pattern.CHECK_LENGTH_SQUARES
    points, pixels = _detect_corners(frame.image)
    fit = _CameraFit(points, pixels, frame)

    def calibrate(parameters: Floats) -> Calibration:
        return fit.create_calibration(
            parameters, square_mm, height_mm + _RIM_DEPTH_PITCHES * pitch_mm
        )

    calibration = calibrate(fit.parameters)
    # The innermost corners are one square from the window.
    half_window = np.array(
        [card_pattern.WINDOW_HALF_LENGTH_SQUARES, np.abs(points[:, 1]).min() - 1]
    )
    ends = np.array([points[:, 0].min(), points[:, 0].max()]).clip(-half_window[0], half_window[0])
    ends_px = calibration.to_pixels(np.outer(ends * square_mm, [1, 0]))

    def measure_log_length(parameters: Floats) -> float:
        return math.log(np.linalg.norm(np.diff(calibrate(parameters).to_plane(ends_px), axis=0)))

    probes = fit.parameters + _DIFFERENCE_STEP * np.eye(len(fit.parameters))
    log_lengths = np.array([measure_log_length(probe) for probe in probes])
    gradient = (log_lengths - measure_log_length(fit.parameters)) / _DIFFERENCE_STEP
    bow_sigma_mm = _BOW_SIGMA_FRACTION * fit.parameters[_BOW] * square_mm
    height_sigma_mm = math.hypot(
        _compute_sigma_mm(height_mm, *_HEIGHT_SIGMA), bow_sigma_mm, _RIM_SIGMA_PITCHES * pitch_mm
    )
    scale_sigma = math.hypot(
        math.sqrt(gradient @ fit.covariance @ gradient),
        _compute_sigma_mm(inputs.card_mm, *_CHECK_LENGTH_SIGMA) / inputs.card_mm,
        height_sigma_mm / calibration.camera_mm[2],
    )
    return CardView(calibration, half_window * square_mm, scale_sigma)


def _compute_sigma_mm(value_mm: float, constant_mm: float, fraction: float) -> float:
    return math.hypot(constant_mm, fraction * value_mm)


def _detect_corners(image: Image) -> tuple[Floats, Floats]:
    """Returns the visible corners of the pattern (n, 2) in squares, and in pixels."""
    factor = math.ceil(max(image.shape) / _MAX_SEARCH_SIDE_PX)
    height, width = (side // factor for side in image.shape)
    if min(height, width) < _MIN_CORNER_COUNT:
        raise UnmeasurableError(ProblemKind.NO_CARD)
    cropped = image[: height * factor, : width * factor]
    reduced = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
    board = card_pattern.create_board()
    corners, ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(reduced)
    if ids is None or np.size(ids) < _MIN_CORNER_COUNT:
        raise UnmeasurableError(ProblemKind.NO_CARD)
    center = card_pattern.COLUMN_COUNT / 2, card_pattern.ROW_COUNT / 2
    points: Floats = np.asarray(board.getChessboardCorners(), float)[np.ravel(ids), :2] - center
    if points[:, 1].min() * points[:, 1].max() >= 0 or not np.ptp(points[:, 0]):
        raise UnmeasurableError(ProblemKind.NO_CARD)  # only both borders fix the plane between them
    return points, (np.asarray(corners, float).reshape(-1, 2) + 0.5) * factor - 0.5


class _CameraFit:
    """The most probable camera for the corners at `points` (n, 2) and `pixels`, by Gauss-Newton.

    One view of a plane hardly fixes the focal length, so the parameters have priors, and what
    remains unknown is in `covariance`.
    """

    def __init__(self, points: Floats, pixels: Floats, frame: Frame) -> None:
        self._size = frame.image.shape[1], frame.image.shape[0]
        self._diagonal_px = math.hypot(*self._size)
        prior = np.zeros(len(_PRIOR_SIGMAS))
        prior[_LOG_FOCAL] = math.log((frame.focal_35mm or _DEFAULT_FOCAL_35MM) / _FILM_DIAGONAL_MM)
        prior_precisions = _PRIOR_SIGMAS**-2
        if frame.focal_35mm:
            prior_precisions[_LOG_FOCAL] = _KNOWN_LOG_FOCAL_SIGMA**-2
        points_3d = np.pad(points, ((0, 0), (0, 1)))
        is_solved, rvec, tvec = cv2.solvePnP(
            points_3d, pixels, self._to_matrix(prior), np.zeros(5), flags=cv2.SOLVEPNP_SQPNP
        )
        if not is_solved:
            raise UnmeasurableError(ProblemKind.NO_CARD)
        prior[:6] = np.concatenate([rvec, tvec], None)
        prior[5] /= math.exp(prior[_LOG_FOCAL])
        self.parameters = prior
        for _ in range(_ITERATION_COUNT):
            projected, jacobian = self._project_points(points)
            errors_px: Floats = np.linalg.norm(pixels - projected, axis=1)
            # The median distance of a two-dimensional normal variable is 1.18 sigmas.
            sigma_px = max(float(np.median(errors_px)) / 1.18, _MIN_CORNER_SIGMA_PX)
            weights = 1 / (sigma_px**2 + (errors_px / _OUTLIER_SIGMAS) ** 2)  # Cauchy's
            weighted = jacobian.T * weights.repeat(2)
            self.covariance = np.linalg.inv(weighted @ jacobian + np.diag(prior_precisions))
            gradient = weighted @ (pixels - projected).ravel()
            gradient += prior_precisions * (prior - self.parameters)
            step = self.covariance @ gradient
            # The projection is far from linear in the focal length, so its step is limited.
            self.parameters = self.parameters + step / max(abs(step[_LOG_FOCAL]) / 0.3, 1)
        square_px = np.ptp(pixels, axis=0).max() / np.ptp(points, axis=0).max()
        if not sigma_px < _MAX_RMS_SQUARES * square_px + 3 * _MIN_CORNER_SIGMA_PX:
            raise UnmeasurableError(ProblemKind.BENT_CARD)

    def create_calibration(
        self, parameters: Floats, square_mm: float, height_mm: float
    ) -> Calibration:
        """Returns the calibration of the plane that is `height_mm` behind the card's face."""
        normal = cv2.Rodrigues(parameters[:3])[0][:, 2]  # away from the camera
        tvec_mm = _to_translation(parameters) * square_mm + height_mm * normal
        distortion = _to_distortion(parameters)
        return Calibration(
            self._size, self._to_matrix(parameters), distortion, parameters[:3], tvec_mm
        )

    def _to_matrix(self, parameters: Floats) -> Floats:
        focal_px = self._diagonal_px * math.exp(parameters[_LOG_FOCAL])
        offset_px = self._diagonal_px * parameters[[_CENTER_X, _CENTER_Y]]
        x, y = np.subtract(self._size, 1) / 2 + offset_px
        return np.array([[focal_px, 0, x], [0, focal_px, y], [0, 0, 1]])

    def _project_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Returns the pixels (n, 2), and their derivatives (2 n, parameters)."""
        parameters = self.parameters
        matrix = self._to_matrix(parameters)
        x, y = points.T
        bow = 1 - (x / _SUPPORT_SQUARES) ** 2
        deformations = np.column_stack([y, y, bow])  # along the card's three axes
        printed = np.pad(points, ((0, 0), (0, 1))) + deformations * parameters[_SHEAR:]
        translation = _to_translation(parameters)
        pixels, derivatives = cv2.projectPoints(
            printed, parameters[:3], translation, matrix, _to_distortion(parameters)
        )
        # OpenCV's columns are rvec, tvec, fx, fy, cx, cy and the distortion coefficients.
        columns = np.asarray(derivatives, float)
        by_card_axes = columns[:, 3:6] @ cv2.Rodrigues(parameters[:3])[0]
        by_deformations = by_card_axes * deformations.repeat(2, 0)
        by_focal = matrix[0, 0] * columns[:, 6:8].sum(1, keepdims=True)
        by_focal += translation[2] * columns[:, 5:6]
        columns[:, 5] *= math.exp(parameters[_LOG_FOCAL])
        by_center = self._diagonal_px * columns[:, 8:10]
        parts = columns[:, :6], by_focal, by_center, columns[:, 10:12], by_deformations
        return np.asarray(pixels, float).reshape(-1, 2), np.hstack(parts)


def _to_translation(parameters: Floats) -> Floats:
    """Returns the card's position (3,) in squares.

    The parameter is the distance over the focal length, which an image fixes far better than either.
    """
    return np.asarray(parameters[3:6] * [1, 1, math.exp(parameters[_LOG_FOCAL])])


def _to_distortion(parameters: Floats) -> Floats:
    return np.array([parameters[_K1], parameters[_K2], 0, 0, 0])
