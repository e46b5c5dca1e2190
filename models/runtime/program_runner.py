"""Runs the tensor program. On a GPU, a batch is one graph replay and one download."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from models.detection.candidates import FrameSearch
from models.detection.program_output import ProgramOutput
from models.detection.tensor_program import TensorProgram
from models.errors import ModelError
from models.geometry.pyramid import Image
from models.networks.model import PinModel
from models.runtime.interface import INITIAL_SLOT_COUNT, MAX_BATCH_SIZE, MAX_SLOT_COUNT
from models.runtime.torch_backend import disable_tf32, use_device
from models.weights import Weights

# These bound the GPU memory. A frame beyond `MAX_FRAME_SIZES` is left to the CPU.
MAX_FRAME_SIZES = 4
_MAX_BATCH_PIXELS = MAX_BATCH_SIZE * 2448 * 2048
_MAX_BATCH_SLOTS = 512
_STREAM_POOL_SIZE = 32  # torch returns this many streams of each priority, in round-robin order
_CAPTURE_LOCK = threading.Lock()  # a capture synchronizes the device, which aborts any other
_streams_in_use = WeakKeyDictionary[object, torch.cuda.Stream]()


def _reserve_stream(owner: object) -> torch.cuda.Stream:
    """Returns a stream that is exclusive to `owner` for its lifetime.

    On a shared stream, a capture would record another program's work. Graphs that are captured on
    one stream also share its cuBLAS workspace, so they must not run concurrently.
    """
    with _CAPTURE_LOCK:
        for _ in range(_STREAM_POOL_SIZE):
            if (stream := torch.cuda.Stream()) not in list(_streams_in_use.values()):
                _streams_in_use[owner] = stream
                return stream
    raise ModelError(f"it already runs {_STREAM_POOL_SIZE} tensor programs, which is the limit")


class _CudaGraphs:
    """Recordings of `program`, one for each power of two up to `len(input_buffer)` frames.

    They share the input buffer and their memory, which is safe because one stream runs them all.
    """

    def __init__(self, program: TensorProgram, input_buffer: Tensor) -> None:
        self._program = program
        self._input = input_buffer
        self._stream = _reserve_stream(self)
        self._copy_stream = torch.cuda.Stream(priority=-1)  # from the pool that no capture uses
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # with their outputs
        self._lock = threading.Lock()

    def upload_frame(self, image: Image) -> Tensor:
        """Blocks only for the copy, which overlaps the batch in progress."""
        with torch.cuda.stream(self._copy_stream):
            pinned = torch.empty(image.shape, dtype=torch.uint8, pin_memory=True)
            np.copyto(pinned.numpy(), image)
            return pinned.cuda()

    def enqueue_batch(self, frames: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Returns a function that waits for the output. Earlier frames pad the batch."""
        batch_size = 1 << (len(frames) - 1).bit_length()
        with self._lock, torch.cuda.stream(self._stream):
            graph, device_output = self._graphs.get(batch_size) or self._capture_graph(batch_size)
            torch.stack(list(frames), out=self._input[: len(frames)])
            for frame in frames:
                frame.record_stream(self._stream)
            graph.replay()
            output = device_output[: len(frames)].clone()  # the next replay overwrites it
            event = torch.cuda.Event(blocking=True)  # the wait then sleeps instead of spinning
            event.record()

        def wait_for_output() -> Tensor:
            event.synchronize()
            with torch.cuda.stream(self._copy_stream):
                return output.cpu()

        return wait_for_output

    def _capture_graph(self, batch_size: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        frames = self._input[:batch_size]
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK:
            torch.cuda.synchronize()  # the buffer and the weights were written on another stream
            self._program(frames)  # the warm-up selects kernels and uploads constants
            with torch.cuda.graph(graph, self._memory_pool, self._stream, "thread_local"):
                output = self._program(frames)
        self._graphs[batch_size] = graph, output
        return graph, output


class BatchRunner:
    """Runs the program for one frame `size` (width, height) and `slot_count`. It is thread-safe.

    On a GPU, the first batch of each size records a CUDA graph. On a CPU it calls the program.
    """

    def __init__(
        self, model: PinModel, weights: Weights, size: tuple[int, int], slot_count: int
    ) -> None:
        self.slot_count = slot_count
        limit = min(_MAX_BATCH_PIXELS // (size[0] * size[1]), _MAX_BATCH_SLOTS // slot_count)
        self.max_batch_size = 1 << min(max(limit, 1), MAX_BATCH_SIZE).bit_length() - 1
        self._size = size
        self._program = TensorProgram(model, weights, size, slot_count)
        self._graphs: _CudaGraphs | None = None
        if (device := next(model.parameters()).device).type == "cuda":
            shape = self.max_batch_size, size[1], size[0]
            with use_device(device):
                input_buffer = torch.zeros(shape, dtype=torch.uint8, device=device)
                self._graphs = _CudaGraphs(self._program, input_buffer)

    def upload_frame(self, image: Image) -> Tensor:
        """Returns a copy of `image` on the device."""
        return self._graphs.upload_frame(image) if self._graphs else torch.from_numpy(image.copy())

    def enqueue_batch(self, frames: Sequence[Tensor]) -> Iterator[ProgramOutput]:
        """Queues up to `max_batch_size` uploaded `frames`. The iterator waits for their outputs."""
        if self._graphs:
            return self._split_output(self._graphs.enqueue_batch(frames))
        return self._split_output(lambda: self._program(torch.stack(list(frames))))

    def _split_output(self, get_output: Callable[[], Tensor]) -> Iterator[ProgramOutput]:
        for values in get_output().numpy():
            yield ProgramOutput(values, self._size, self.slot_count)


class ProgramRunner:
    """Searches frames of any size, with a `BatchRunner` for each. It is thread-safe."""

    def __init__(
        self, model: PinModel, weights: Weights, min_slot_count: int = INITIAL_SLOT_COUNT
    ) -> None:
        disable_tf32()
        self.name = f"torch-{next(model.parameters()).device.type}"
        self._model = model.eval()
        self._weights = weights
        self._min_slot_count = min_slot_count
        self._runners: dict[tuple[int, int], BatchRunner] = {}
        self._lock = threading.Lock()

    def search_frames(self, images: Sequence[Image]) -> Iterator[FrameSearch | None]:
        """Implements `Runtime.search_frames`. The GPU runs one batch ahead of the consumer."""
        previous: Iterator[FrameSearch | None] = iter(())
        for (height, width), group in groupby(images, np.shape):
            runner = self.get_runner((width, height))
            for batch in batched(group, runner.max_batch_size if runner else 1):
                current = self._submit_batch(runner, batch)
                yield from previous
                previous = current
        yield from previous

    def get_runner(self, size: tuple[int, int], min_slot_count: int = 0) -> BatchRunner | None:
        """Creates or enlarges the runner for `size`. Returns None beyond `MAX_FRAME_SIZES`."""
        slot_count = max(min_slot_count, self._min_slot_count)
        with self._lock:
            runner = self._runners.get(size)
            if not runner and len(self._runners) >= MAX_FRAME_SIZES:
                return None
            if not runner or runner.slot_count < slot_count:
                self._runners[size] = BatchRunner(self._model, self._weights, size, slot_count)
            return self._runners[size]

    def _submit_batch(
        self, runner: BatchRunner | None, images: Sequence[Image]
    ) -> Iterator[FrameSearch | None]:
        """Queues `images` at once, and returns an iterator that waits for the results."""
        if not runner:
            return iter([None] * len(images))
        outputs = runner.enqueue_batch([runner.upload_frame(image) for image in images])
        return map(self._parse_output, images, outputs)

    def _parse_output(self, image: Image, output: ProgramOutput) -> FrameSearch | None:
        """A frame that overflows the slots is repeated with twice as many, as later frames are."""
        search = output.parse_search()
        if search or output.slot_count >= MAX_SLOT_COUNT:
            return search
        runner = self.get_runner(output.size, 2 * output.slot_count)
        return next(self._submit_batch(runner, [image]))
