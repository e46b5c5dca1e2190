"""The interface between the detector and an inference backend."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from models.detection.candidates import FrameSearch
from models.geometry.pyramid import Image

PATCH_BATCH_SIZE = 16
MAX_BATCH_SIZE = 16  # frames in one run of the tensor program
INITIAL_SLOT_COUNT = 16  # candidates that the tensor program refines in each frame
MAX_SLOT_COUNT = 128  # a frame with more candidates is left to the CPU

Network = Callable[..., NDArray[Any]]


@dataclass(frozen=True)
class Runtime:
    """The three networks as functions of NumPy arrays."""

    name: str
    gate: Network
    rcnn: Network  # its result is parsed by `models.runtime.outputs.RcnnOutput`
    refiner: Network  # its result is parsed by `models.runtime.outputs.RefinerOutput`
    # Runs the tensor program on whole frames. It yields None for a frame that the program cannot
    # hold; the three networks process that frame, and complete the rows of all frames.
    search_frames: Callable[[Sequence[Image]], Iterator[FrameSearch | None]] | None = None
    patch_batch_size: int = PATCH_BATCH_SIZE  # for `rcnn`
