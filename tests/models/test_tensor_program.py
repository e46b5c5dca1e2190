"""The fixed-shape detector against the CPU path. It runs on the CPU, and on a GPU if there is one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from models.detection.detector import Detector
from models.detection.program_output import ProgramOutput
from models.detection.tensor_program import TensorProgram
from models.geometry.pyramid import Pyramid
from models.networks.model import PinModel
from models.runtime import program_runner
from models.runtime.backends import create_onnx_runtime, create_program_runtime
from models.runtime.interface import INITIAL_SLOT_COUNT
from models.runtime.reference_frame import render_reference_frame
from tests.models.images import render_chain
from tests.support.pins import assert_same_pins

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZE = 640, 512


class HostDependencyRecorder(TorchDispatchMode):
    """Records the operations that a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            depends_on_host = any(i is not None and i.dtype == torch.bool for i in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            depends_on_host = name.startswith("lift_fresh") or tags & set(operation.tags)
        if depends_on_host:
            self.operations.append(name)
        return operation(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def float32_detector(detector):
    return Detector(detector.weights, create_onnx_runtime(detector.weights))


@pytest.fixture(scope="module")
def model(detector):
    return PinModel.from_weights(detector.weights).eval()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def program_detector(request, detector):
    """Its CPU networks for the search are None, so that a fallback to them fails."""
    runtime = create_program_runtime(detector.weights, request.param)
    return Detector(detector.weights, replace(runtime, gate=None, rcnn=None))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.new_tensor([3.0, 4.0]),
        lambda x: x[[0, 0, 1]],
        lambda x: x * torch.from_numpy(np.ones(2)),
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
    ],
)
def test_recorder_detects_host_dependency(function):
    tensor = torch.ones(2)
    with HostDependencyRecorder() as recorder:
        function(tensor)
    assert recorder.operations


def test_program_has_no_host_dependency(detector, model):
    program = TensorProgram(model, detector.weights, SIZE, 2)
    frames = torch.tensor(np.stack([render_reference_frame(SIZE)] * 2))
    program(frames)  # the warm-up that precedes a capture
    with HostDependencyRecorder() as recorder:
        program(frames)
    assert recorder.operations == []


def test_program_runs_on_device_without_values(detector, monkeypatch):
    """On the meta device, reading a value or mixing in a host array raises an error."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())  # not on meta
    model = PinModel(detector.weights.design).eval().to("meta")
    program = TensorProgram(model, detector.weights, SIZE, 2)
    assert len(program(torch.empty((3, *SIZE[::-1]), dtype=torch.uint8, device="meta"))) == 3


@pytest.mark.parametrize("pin_diameter_px", [20, 70, 260])
def test_program_matches_cpu_path(program_detector, float32_detector, pin_diameter_px):
    image = render_chain(pin_diameter_px)[0][:1197, :1595]
    expected = float32_detector(image)
    assert len(expected) > 0
    assert_same_pins(program_detector(image), expected)


def test_program_refines_every_candidate_of_cpu_path(program_detector, float32_detector):
    image = render_reference_frame(SIZE)
    (search,) = program_detector.runtime.search_frames([image])
    expected, _ = float32_detector.find_candidates(Pyramid(image))
    assert search.initial_ellipses[:, :4] == pytest.approx(expected[:, :4], abs=0.01)
    estimates = program_detector._collect_estimates(None, search)  # no pyramid, so no refinement
    assert np.array_equal(estimates.ellipses, search.estimates.ellipses)


def test_host_refines_candidate_that_program_omitted(program_detector, float32_detector):
    image = render_reference_frame(SIZE)
    (search,) = program_detector.runtime.search_frames([image])
    none = np.arange(0)
    search = replace(search, initial_ellipses=np.empty((0, 5)), estimates=search.estimates[none])
    assert_same_pins(program_detector.finish_frame(image, search), float32_detector(image))


def test_batch_keeps_order_across_sizes_and_padding(program_detector, float32_detector):
    frame = render_reference_frame(SIZE)
    images = [frame, frame[::-1], frame[:, ::-1], frame.T, np.zeros((1, 1), np.uint8), frame // 2]
    results = program_detector.detect_batch(images)
    assert [len(pins) for pins in results] == [4, 4, 4, 4, 0, 4]
    for pins, image in zip(results, images, strict=True):
        assert_same_pins(pins, float32_detector(image))


def test_threads_get_their_own_results(program_detector, float32_detector):
    images = [np.roll(render_reference_frame(SIZE), 20 * shift, 0) for shift in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for pins, image in zip(pool.map(program_detector, images), images, strict=True):
            assert_same_pins(pins, float32_detector(image))


def test_slots_grow_to_hold_every_pin(program_detector, float32_detector):
    image = np.hstack([render_reference_frame((1280, 512))] * 2)
    expected = float32_detector(image)
    assert len(expected) > INITIAL_SLOT_COUNT
    assert_same_pins(program_detector(image), expected)


def test_excess_proposals_are_reported(detector, model, monkeypatch):
    monkeypatch.setattr("models.detection.tensor_program._PROPOSALS_PER_SLOT", 2)
    program = TensorProgram(model, detector.weights, SIZE, 1)
    output = program(torch.tensor(render_reference_frame(SIZE)[None]))
    assert ProgramOutput(output[0].numpy(), SIZE, 1).parse_search() is None


@pytest.mark.parametrize("limit", [("MAX_SLOT_COUNT", 2), ("MAX_FRAME_SIZES", 0)])
def test_cpu_processes_frame_beyond_limits(detector, model, float32_detector, monkeypatch, limit):
    monkeypatch.setattr(program_runner, *limit)
    runner = program_runner.ProgramRunner(model, detector.weights, min_slot_count=1)
    runtime = replace(float32_detector.runtime, search_frames=runner.search_frames)
    image = render_reference_frame(SIZE)
    assert list(runtime.search_frames([image])) == [None]
    assert_same_pins(Detector(detector.weights, runtime)(image), float32_detector(image))


def test_non_finite_output_raises_error():
    with pytest.raises(RuntimeError, match="NaN"):
        ProgramOutput(np.array([0.0, np.nan]), SIZE, 2).parse_search()
