"""The frame type and the interface of frame sources."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]


@dataclass(frozen=True)
class Frame:
    image: Image  # grayscale, (height, width)
    source: str
    number: int = 0  # index in the source's sequence, including dropped frames
    # Only differences between timestamps are meaningful. This is the exposure time if the source
    # has a reliable clock, and otherwise the arrival time.
    timestamp_s: float | None = None
    arrived_s: float = field(default_factory=time.monotonic)
    focal_35mm: float | None = None  # a photo's 35 mm equivalent focal length, in mm


# Loads one frame when called, so that decoding can be distributed over threads or skipped.
FrameLoader = Callable[[], Frame]


class Recording(Protocol):
    """An ordered sequence of frames from a file or a directory."""

    @property
    def progress(self) -> float:
        """The fraction of the frames that has been yielded."""

    def __iter__(self) -> Iterator[FrameLoader]: ...

    def read_frame(self, number: int, timestamp_s: float | None) -> Frame:
        """Reads a frame again, given the `number` and `timestamp_s` that it was yielded with."""


class FrameSource(Protocol):
    """A camera, or a recording or simulator that replaces one."""

    dropped: int  # frames that were exposed but never read
    incomplete: int  # frames that arrived with data missing

    def read_frame(self, timeout_s: float) -> Frame | None:
        """Returns the next frame, or None after `timeout_s`.

        Raises `InputError` if the source has failed. The next call retries.
        """

    def close(self) -> None: ...
