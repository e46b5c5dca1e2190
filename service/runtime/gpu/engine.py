"""An engine turns a frame into a response, for all channels with one `EngineKey`."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, Protocol

from camera.frame import Image
from models.detection.detector import Detector
from models.detection.pins import Pins
from models.detection.program_output import ProgramOutput
from models.errors import ModelError
from models.geometry.ellipse import Floats
from models.runtime import gpu_validation
from models.runtime.backends import create_cpu_runtime
from models.runtime.interface import MAX_SLOT_COUNT
from models.weights import Weights
from service.runtime.gpu.channel import EngineKey

if TYPE_CHECKING:  # the service imports this module, and must not load torch
    from torch import Tensor

    from models.runtime.program_runner import BatchRunner


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, image: Image, expected: Floats | None = None) -> ProgramOutput | Pins: ...


type EngineLoader = Callable[[Weights, EngineKey], Engine]


class BatchingEngine:
    """Batches the frames of concurrent calls.

    No frame waits for a batch to fill: a batch starts as soon as the previous one has ended, with
    the frames that have arrived by then, oldest first.
    """

    def __init__(self, name: str, runner: "BatchRunner") -> None:
        self.name = name
        self._runner = runner
        self._pending: deque[tuple[Tensor, Future[ProgramOutput]]] = deque()
        self._executor = ThreadPoolExecutor(1, "batches")

    def __call__(self, image: Image, expected: Floats | None = None) -> ProgramOutput:
        future = Future[ProgramOutput]()
        self._pending.append((self._runner.upload_frame(image), future))
        self._executor.submit(self._run_batch)
        return future.result()

    def _run_batch(self) -> None:
        if not (frame_count := min(len(self._pending), self._runner.max_batch_size)):
            return  # an earlier batch included this call's frame
        frames, futures = zip(*(self._pending.popleft() for _ in range(frame_count)), strict=True)
        try:
            outputs = list(self._runner.enqueue_batch(frames))
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, output in zip(futures, outputs, strict=True):
                future.set_result(output)


def load_engine(weights: Weights, key: EngineKey) -> Engine:
    """Returns an engine that has reproduced the CPU's pins at each of its batch sizes."""
    from models.runtime.program_runner import ProgramRunner
    from models.runtime.torch_backend import create_torch_runtime, load_model

    model = load_model(weights, key.device)
    reference = gpu_validation.Reference.from_weights(weights, key.size)
    if not weights.design.is_exportable:
        detector = Detector(weights, create_torch_runtime(model))
        gpu_validation.validate_detector(detector, reference)
        return detector
    program = ProgramRunner(model, weights, key.min_slot_count)
    runtime = replace(
        create_cpu_runtime(weights), gate=_reject_fallback, search_frames=program.search_frames
    )
    detector = Detector(weights, runtime)
    gpu_validation.validate_batch(detector, reference, 1)  # this may add slots
    runner = program.get_runner(key.size)
    assert runner
    # The largest graph is recorded first, so that the others reuse its memory.
    for frame_count in reversed(gpu_validation.list_powers_of_two(runner.max_batch_size)[1:]):
        gpu_validation.validate_batch(detector, reference, frame_count)
    return BatchingEngine(program.name, runner)


def _reject_fallback(*_: object) -> NoReturn:
    """Replaces the CPU's gate, because a validation that fell back would test only the CPU."""
    raise ModelError(f"these weights find over {MAX_SLOT_COUNT} candidates in the test frame")
