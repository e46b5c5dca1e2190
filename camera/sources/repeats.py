"""Skips the frames that a recorder or a converter repeats to fill a higher frame rate.

They would show a chain that stops and jumps, and would count one exposure as several measurements.
A repeat is rarely exact after compression, so it is recognized by how little it differs from its
predecessor compared with the next new frame.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np

from camera.frame import Frame, FrameLoader, Image, Recording

_MAX_REPEAT_COUNT = 15  # in a row; more are a stationary chain, whose frames are all kept
_MAX_CONTRAST_FRACTION = 0.15  # a repeat's difference is less than this part of the contrast,
_MAX_STEP_FRACTION = 0.25  # and less than this part of the difference between new frames
_MIN_HALVING_COUNT = 3  # so that the blocks whose means are compared are at least 8 px a side
_MAX_BLOCKS_PER_SIDE = 256
_LOADER_THREAD_COUNT = 4


class _Sample(NamedTuple):
    frame: Frame
    block_means: Image


class DistinctFrames:
    """A `Recording` without repeated frames. The others are renumbered without gaps."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._original_numbers: dict[int, int] = {}

    @property
    def progress(self) -> float:
        return self._recording.progress

    def __iter__(self) -> Iterator[FrameLoader]:
        for number, frame in enumerate(_skip_repeats(_load_samples(self._recording))):
            self._original_numbers[number] = frame.number
            yield partial(replace, frame, number=number)

    def read_frame(self, number: int, timestamp_s: float | None) -> Frame:
        original_number = self._original_numbers.get(number, number)
        return replace(self._recording.read_frame(original_number, timestamp_s), number=number)


def _load_samples(recording: Iterable[FrameLoader]) -> Iterator[_Sample]:
    """Iterates over `recording` in a thread of its own, since that decodes a video."""
    loaders = iter(recording)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(_LOADER_THREAD_COUNT) as pool:

        def submit_next() -> Future[_Sample | None]:
            return pool.submit(_load_sample, reader.submit(lambda: next(loaders, None)))

        futures = deque(submit_next() for _ in range(_LOADER_THREAD_COUNT))
        while sample := futures.popleft().result():
            futures.append(submit_next())
            yield sample


def _load_sample(next_loader: Future[FrameLoader | None]) -> _Sample | None:
    """Returns None after the last frame."""
    if not (load_frame := next_loader.result()):
        return None
    frame = load_frame()
    means = frame.image
    for halving_count in count():  # halving is by far OpenCV's fastest way to average blocks
        if halving_count >= _MIN_HALVING_COUNT and max(means.shape) <= _MAX_BLOCKS_PER_SIDE:
            break
        height, width = (max(side // 2, 1) for side in means.shape)
        cropped = means[: 2 * height, : 2 * width]
        means = np.asarray(cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA))
    return _Sample(frame, means)


def _skip_repeats(samples: Iterable[_Sample]) -> Iterator[Frame]:
    candidates: list[tuple[Frame, int]] = []  # each with its difference from its predecessor
    previous: Image | None = None
    is_stationary = False
    step = 0  # the difference of the latest new frame

    def pop_new_frames(max_repeat_difference: float) -> list[Frame]:
        frames = [frame for frame, change in candidates if change >= max_repeat_difference]
        candidates.clear()
        return frames

    for frame, means in samples:
        if previous is None or previous.shape != means.shape:
            yield from (*pop_new_frames(0), frame)
        else:
            difference = int(cv2.absdiff(means, previous).max())
            if difference > _MAX_CONTRAST_FRACTION * int(np.ptp(means)):
                step = difference
                is_stationary = False
                yield from (*pop_new_frames(_MAX_STEP_FRACTION * step), frame)
            else:
                candidates.append((frame, difference))
                if is_stationary or len(candidates) > _MAX_REPEAT_COUNT:
                    is_stationary = True
                    yield from pop_new_frames(0)
        previous = means
    yield from pop_new_frames(_MAX_STEP_FRACTION * step)
