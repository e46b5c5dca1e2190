"""Image statistics for aiming, lighting and focusing a camera."""

import cv2
import numpy as np
from pydantic import BaseModel, Field

from camera.frame import Frame
from models.detection.detector import PinDetector
from models.geometry.pyramid import Pyramid


class AimStatistics(BaseModel):
    """Image statistics for aiming and focusing. They need no calibration."""

    grey: float = Field(
        description="Median grey level around the pins, or of the image if there are none."
    )
    saturated: float = Field(description="Fraction of those pixels that are saturated.")
    sharpness: float = Field(description="Ratio of fine to coarse detail; highest in focus.")
    pins: int
    pin_px: float | None = Field(description="Median diameter.")
    sigma_px: float | None = Field(description="Median standard deviation of a pin's centre.")


def compute_aim_statistics(frame: Frame, detector: PinDetector) -> AimStatistics:
    pins = detector(frame.image)
    centers = pins.ellipses[:, :2]
    diameters_px = 2 * pins.ellipses[:, 2:3]
    boxes = np.hstack([centers - diameters_px, centers + diameters_px]).clip(0).astype(int).tolist()
    crops = [frame.image[top:bottom, left:right] for left, top, right, bottom in boxes]
    crops = crops or [frame.image]
    gray_values = np.concatenate([crop[::2, ::2].ravel() for crop in crops])
    fine, coarse = (
        sum(float(cv2.Laplacian(Pyramid(crop)[level], cv2.CV_32F).std()) for crop in crops)
        for level in (1, 3)
    )
    return AimStatistics(
        grey=float(np.median(gray_values)),
        saturated=float((gray_values >= 254).mean()),
        sharpness=100 * fine / (coarse + 1),
        pins=len(pins),
        pin_px=float(np.median(diameters_px)) if len(pins) else None,
        sigma_px=float(np.median(pins.sigma_px)) if len(pins) else None,
    )
