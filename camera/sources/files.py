"""Reads frames from image files, directories of images, and videos."""

import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from camera.errors import InputError
from camera.frame import Frame, FrameLoader
from camera.frame import Recording as Recording
from camera.sources.frame_table import TIMES_FILENAME, read_times
from camera.sources.images import IMAGE_SUFFIXES, is_image, read_frame
from camera.sources.repeats import DistinctFrames

OVERLAY_SUFFIX = ".overlay.jpg"  # annotated output, which is skipped in a frame directory


def get_natural_sort_key(path: Path) -> list[tuple[int, str]]:
    """Returns a sort key that orders `2.png` before `10.png`."""
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [(int(part) if i % 2 else 0, part) for i, part in enumerate(parts)]


class _ImageSequence:
    def __init__(self, files: list[Path], times: list[tuple[int, float | None]]) -> None:
        self._entries = [(file, *time) for file, time in zip(files, times, strict=True)]
        self.progress = 0.0

    def __iter__(self) -> Iterator[FrameLoader]:
        for count, entry in enumerate(self._entries, 1):
            self.progress = count / len(self._entries)
            yield partial(_read_image_frame, *entry)

    def read_frame(self, number: int, timestamp_s: float | None) -> Frame:
        return _read_image_frame(*next(entry for entry in self._entries if entry[1] == number))


def _read_image_frame(file: Path, number: int, timestamp_s: float | None) -> Frame:
    return replace(read_frame(file, str(file), number), timestamp_s=timestamp_s)


def open_recording(path: Path) -> Recording:
    """Opens an image, a directory of images or a video for tracking: without repeated frames."""
    recording = _open_all_frames(path)
    is_raw_recording = (path / TIMES_FILENAME).exists()  # each frame is an exposure of its own
    return recording if is_raw_recording else DistinctFrames(recording)


def _open_all_frames(path: Path) -> Recording:
    """A file's type is detected from its content."""
    if path.is_dir():
        if not (files := [file for file in path.iterdir() if _is_frame_file(file)]):
            raise InputError(f"{path} contains no images")
        files.sort(key=get_natural_sort_key)
        return _ImageSequence(files, read_times(path, files))
    if not path.is_file() or is_image(path):
        return _ImageSequence([path], [(0, None)])
    from camera.sources.video import VideoRecording  # FFmpeg takes a tenth of a second to load

    return VideoRecording(path)


def iter_frame_loaders(path: Path) -> Generator[FrameLoader]:
    """Yields every frame of an image, a directory of images or a video."""
    yield from _open_all_frames(path)


def _is_frame_file(file: Path) -> bool:
    is_excluded = file.name.startswith(".") or file.name.endswith(OVERLAY_SUFFIX)
    return file.suffix.lower() in IMAGE_SUFFIXES and not is_excluded and not file.is_dir()
