"""Injects a test's images into the real producer's buffers, in whichever process fetches them.

The directory in PINPITCH_TEST_CAMERA contains `frames.npy`, which is played in a loop. Marker files
beside it inject faults: `silent` stops acquisition, `frozen` disables the noise, and `incomplete`
marks every buffer as incomplete.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from genicam import gentl
from harvesters.core import ImageAcquirer

_directory = Path(os.environ["PINPITCH_TEST_CAMERA"])
_original_fetch = ImageAcquirer.try_fetch
_original_start = ImageAcquirer.start
_original_is_complete = gentl.Buffer.is_complete
_rng = np.random.default_rng(0)
_THREAD_NAME_FILE = Path("/proc/thread-self/comm")
# A real camera fills its buffers without the worker, so that work counts as the producer's time.
_transfer = ThreadPoolExecutor(1, initializer=_THREAD_NAME_FILE.write_text, initargs=["producer"])


@functools.lru_cache(1)
def _load_frames(inode):
    """`inode` is the cache key, so that a replaced file is loaded again."""
    return np.load(_directory / "frames.npy", mmap_mode="r")


def _fill_buffer(address, frame_id):
    frames = _load_frames((_directory / "frames.npy").stat().st_ino)
    image = frames[frame_id % len(frames)]
    ctypes.memmove(address, image.ctypes.data, image.nbytes)
    if not (_directory / "frozen").exists():
        noisy_row = image[7] ^ _rng.integers(2, size=image.shape[1], dtype=np.uint8)
        ctypes.memmove(address + 7 * noisy_row.nbytes, noisy_row.ctypes.data, noisy_row.nbytes)


def try_fetch(self, **options):
    silent = (_directory / "silent").exists()
    if silent:
        self.remote_device.node_map.AcquisitionStop.execute()
    buffer = _original_fetch(self, **options)
    if buffer is not None and silent:
        return buffer.queue()
    if buffer is not None:
        address = buffer.payload.components[0].data.ctypes.data
        _transfer.submit(_fill_buffer, address, buffer.module.frame_id).result()
    return buffer


def start_acquisition(self, **options):
    """Names the producer's thread "producer", so that its CPU time can be measured separately.

    A new thread inherits the name of the thread that creates it.
    """
    _THREAD_NAME_FILE.write_text("producer")
    _original_start(self, **options)
    _THREAD_NAME_FILE.write_text("grabber")


ImageAcquirer.try_fetch = try_fetch
ImageAcquirer.start = start_acquisition
gentl.Buffer.is_complete = lambda self: (
    _original_is_complete(self) and not (_directory / "incomplete").exists()
)
