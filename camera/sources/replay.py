"""Plays a directory of images or a video as a frame source, at a fixed frame rate."""

from collections.abc import Generator
from pathlib import Path

from camera.frame import Frame, FrameLoader
from camera.sources.files import iter_frame_loaders, open_recording
from camera.sources.rate_limiter import RateLimiter


class ReplaySource:
    dropped = incomplete = 0

    def __init__(self, path: Path, fps: float) -> None:
        self._loaders = iter_frame_loaders(path) if path.is_dir() else _iter_distinct_frames(path)
        self._rate_limiter = RateLimiter(fps)

    def read_frame(self, timeout_s: float) -> Frame | None:
        if not self._rate_limiter.wait_for_frame(timeout_s):
            return None
        load_frame = next(self._loaders, None)
        return load_frame() if load_frame else None

    def close(self) -> None:
        self._loaders.close()


def _iter_distinct_frames(path: Path) -> Generator[FrameLoader]:
    yield from open_recording(path)
