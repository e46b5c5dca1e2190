"""Frames from arrays that a program supplies."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camera.errors import InputError
from camera.frame import Frame, FrameLoader
from camera.sources.images import convert_array


class ArraySequence:
    """A `Recording` of `images`. Only a sequence can be read again, and reports its progress."""

    def __init__(self, images: Iterable[NDArray[Any]]) -> None:
        self._images = images
        self.progress = 0.0

    def __iter__(self) -> Iterator[FrameLoader]:
        count = 0
        for count, image in enumerate(self._images, 1):
            if isinstance(self._images, Sized):
                self.progress = count / len(self._images)
            yield partial(_get_frame, convert_array(image, count - 1))
        if not count:
            raise InputError("there are no images")

    def read_frame(self, number: int, timestamp_s: float | None) -> Frame:
        if not isinstance(self._images, Sequence | np.ndarray):
            raise InputError("an iterator's images cannot be read again")
        return convert_array(self._images[number], number)


def _get_frame(frame: Frame) -> Frame:
    return frame
