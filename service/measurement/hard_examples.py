"""Selects frames with a missed or low-scoring pin that looks unlike those selected before."""

from collections import deque

import numpy as np

from camera.frame import Frame
from models.geometry.pyramid import Pyramid
from models.surface.band import crop_rotated
from service.geometry.types import Floats
from service.measurement.results import Measurement

_MIN_CONFIDENT_SCORE = 0.8
_THUMBNAIL_PX = 16
_THUMBNAIL_SIDE_RADII = 5
_MAX_CORRELATION = 0.8  # of a new thumbnail with each earlier one
_CHECK_INTERVAL_S = 0.5
_MAX_BACKOFF_S = 600.0


class HardExampleSampler:
    """Its backoff grows with each selected frame, so that the sample spans days and not minutes."""

    def __init__(self) -> None:
        self._thumbnails = deque[Floats](maxlen=200)
        self._due_s = 0.0

    def select_frame(self, frame: Frame, result: Measurement) -> bool:
        """Returns whether `frame` is a new hard example, and if so remembers it."""
        if frame.arrived_s < self._due_s or (center := _locate_hardest_pin(result)) is None:
            return False
        step_px = _THUMBNAIL_SIDE_RADII * result.pins[0].a / _THUMBNAIL_PX
        crop = crop_rotated(Pyramid(frame.image), center, step_px, (_THUMBNAIL_PX, _THUMBNAIL_PX))
        thumbnail = crop.ravel().astype(float)
        thumbnail -= thumbnail.mean()
        thumbnail /= np.linalg.norm(thumbnail) + 1e-6
        is_distinct = all(thumbnail @ other < _MAX_CORRELATION for other in self._thumbnails)
        if is_new := is_distinct and bool(thumbnail.any()):
            self._thumbnails.append(thumbnail)
        backoff_s = min(len(self._thumbnails) ** 2, _MAX_BACKOFF_S) if is_new else _CHECK_INTERVAL_S
        self._due_s = frame.arrived_s + backoff_s
        return is_new


def _locate_hardest_pin(result: Measurement) -> complex | None:
    """Returns the pixel of the first missed pin, or else of the lowest-scoring uncertain one."""
    centers = [complex(pin.x, pin.y) for pin in result.pins]
    for gap in result.spacings:
        if gap.pitches > 1:
            return centers[gap.start] + (centers[gap.to] - centers[gap.start]) / gap.pitches
    if len(centers) < 2:
        return None
    pin = min(result.pins, key=lambda pin: pin.score)
    return None if result.valid and pin.score >= _MIN_CONFIDENT_SCORE else complex(pin.x, pin.y)
