"""One strand's state in the worker: its last few frames, and what requests need to use them."""

import time
from collections import deque
from typing import NamedTuple

from camera.frame import Frame
from models.detection.detector import PinDetector
from models.surface.inspector import SurfaceInspector
from service.config.line import LineConfig
from service.measurement.results import Measurement
from service.parallel import release_free_memory
from service.recording.recorder import Recorder

_MAX_FRESH_AGE_S = 2.0
_CACHE_BYTES = 48 * 2**20
_FOLLOWED_FRAME_COUNT = 2
_RELEASE_INTERVAL_S = 3.0  # of free memory; reusing it afterwards costs page faults
_UNCALIBRATED_IMAGE_SIZE = (4096, 4096)


class CachedFrame(NamedTuple):
    frame: Frame
    result: Measurement


class RecentFrames:
    def __init__(self, config: LineConfig, detector: PinDetector, recorder: Recorder) -> None:
        self.config = config
        self.detector = detector
        self.recorder = recorder
        surface = config.file.surface
        self.inspector = SurfaceInspector.load(surface.weights) if surface else None
        self.is_slow = False  # the chain, according to the line's tracker
        self.recording_until_s = 0.0  # the end of a requested recording, on the monotonic clock
        self._release_due_s = 0.0
        calibration = config.calibrated
        width, height = calibration.image_size if calibration else _UNCALIBRATED_IMAGE_SIZE
        self._cache = deque[CachedFrame](maxlen=max(_CACHE_BYTES // (width * height), 2))

    @property
    def can_skip_frames(self) -> bool:
        return self.is_slow and time.monotonic() > self.recording_until_s

    def add_frame(self, frame: Frame, result: Measurement, is_followed: bool = False) -> None:
        """Frames that `TravelFilter` has followed are far apart, so fewer of them are cached."""
        self._cache.append(CachedFrame(frame, result))
        self.recorder.add_frame(frame, result)
        if is_followed:
            while len(self._cache) > _FOLLOWED_FRAME_COUNT:
                self._cache.popleft()
            if frame.arrived_s > self._release_due_s:
                self._release_due_s = frame.arrived_s + _RELEASE_INTERVAL_S
                release_free_memory()

    def find_frame(self, number: int | None) -> CachedFrame | None:
        return next((entry for entry in self._cache.copy() if entry.frame.number == number), None)

    def get_latest_frame(self) -> CachedFrame | None:
        return self._cache[-1] if self._cache else None

    def sample_fresh_frames(self, max_count: int) -> list[Frame]:
        """Returns evenly spaced frames of the last `_MAX_FRESH_AGE_S`, newest first."""
        since_s = time.monotonic() - _MAX_FRESH_AGE_S
        frames = [frame for frame, _ in self._cache.copy() if frame.arrived_s > since_s]
        return frames[:: -(len(frames) // max_count + 1)]

    def get_fresh_frame(self) -> Frame | None:
        """Returns the newest frame, or None if frames have stopped arriving."""
        return next(iter(self.sample_fresh_frames(1)), None)
