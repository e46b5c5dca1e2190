"""Device selection and GPU validation, with fake GPU runtimes."""

from dataclasses import replace

import pytest
import torch

from models.detection.detector import Detector
from models.detection.loading import DeviceDetector
from models.errors import ModelError
from models.networks.model import PinModel
from models.runtime import backends, gpu_validation
from models.runtime.reference_frame import render_reference_frame
from models.runtime.torch_backend import create_torch_runtime
from tests.models import gpus

CPU_NAME = "onnxruntime-8bit"
SIZE = 640, 512


@pytest.fixture
def install_gpu(monkeypatch, detector):
    """Returns a function that installs a fake `create_cuda_runtime`."""
    monkeypatch.setattr(Detector, "from_file", lambda path: detector)
    monkeypatch.setattr(gpu_validation, "TRIAL_TIMEOUT_S", 900)  # independent of the CPU's speed
    monkeypatch.setattr(backends, "find_missing_cuda_dependency", lambda: None)
    return lambda create_runtime: monkeypatch.setattr(
        backends, "create_cuda_runtime", create_runtime
    )


@pytest.fixture
def skip_child_trial(monkeypatch):
    """For tests of what follows the trial, or whose child process would only import torch."""
    monkeypatch.setattr(gpu_validation, "_run_trial_in_child", lambda *args: None)


def test_valid_gpu_is_used_with_every_batch_size_warmed_up(install_gpu):
    install_gpu(gpus.create_valid_runtime)
    detector = DeviceDetector(None, "cuda:1", SIZE)
    assert (detector.name, detector.note) == ("cuda:1", None)
    assert detector.error_px < 1e-3
    assert gpus.BATCH_SIZES["rcnn"] >= {1, 2, 4, 8, 16}
    assert gpus.BATCH_SIZES["refiner"] >= {1, 2, 4, 8, 16, 32, 64}


@pytest.mark.parametrize(
    ("create_runtime", "reason"),
    [
        (gpus.raise_unsupported_error, "CUDA error: no kernel image is available"),
        (gpus.kill_process, "its trial crashed with status -9"),
        (gpus.create_nan_gate_runtime, "it finds 0 pins where the CPU finds 4"),
        (gpus.create_biased_runtime, "px, and the limit is 0.05"),
        (gpus.create_large_batch_nan_runtime, "by nan px, and the limit is 0.05"),
    ],
)
def test_auto_falls_back_from_invalid_gpu_and_logs_reason(
    install_gpu, caplog, create_runtime, reason
):
    install_gpu(create_runtime)
    detector = DeviceDetector(None, "auto", SIZE)
    assert (detector.name, len(detector(render_reference_frame(SIZE)))) == (CPU_NAME, 4)
    assert detector.note.endswith(reason)
    assert caplog.messages == [detector.note]


def test_hanging_gpu_times_out(install_gpu, monkeypatch):
    install_gpu(gpus.wait_forever)
    monkeypatch.setattr(gpu_validation, "TRIAL_TIMEOUT_S", 1.5)
    assert "no answer in 1.5 s" in DeviceDetector(None, "auto", SIZE).note


def test_explicit_gpu_has_no_fallback_and_cpu_tries_no_gpu(install_gpu):
    install_gpu(gpus.raise_unsupported_error)
    with pytest.raises(ModelError, match="cuda:0 cannot be used: CUDA error: no kernel"):
        DeviceDetector(None, "cuda:0", SIZE)
    assert DeviceDetector(None, "cpu").note is None


def test_cpu_repeats_frame_on_which_gpu_fails(install_gpu, skip_child_trial):
    install_gpu(gpus.create_late_failure_runtime)
    detector = DeviceDetector(None, "auto", SIZE)
    assert detector.name == "cuda"
    assert len(detector(render_reference_frame(SIZE) + 1)) == 4
    assert (detector.name, "out of memory" in detector.note) == (CPU_NAME, True)


def test_first_batch_call_validates_other_batch_sizes(install_gpu, skip_child_trial):
    install_gpu(gpus.create_batch_failure_runtime)
    detector = DeviceDetector(None, "auto", SIZE)
    assert detector.name == "cuda"
    assert [len(pins) for pins in detector.detect_batch([render_reference_frame(SIZE)] * 2)] == [
        4,
        4,
    ]
    assert (detector.name, "out of memory" in detector.note) == (CPU_NAME, True)


def test_error_names_gpu_that_torch_does_not_see(install_gpu, skip_child_trial):
    with pytest.raises(ModelError, match=r"cuda:99 cannot be used: torch .* sees \d GPUs"):
        DeviceDetector(None, "cuda:99", SIZE)


def test_weights_that_detect_no_pin_cannot_be_validated(detector):
    weights = replace(detector.weights, pin_score=2.0)
    with pytest.raises(ModelError, match="cannot be checked"):
        gpu_validation.Reference.from_weights(weights, SIZE)


@pytest.mark.parametrize(
    ("is_eager", "size"),
    [
        (True, (1280, 1024)),
        (False, (100, 100)),
        (False, (1280, 1024)),
        (False, (2048, 896)),
        (False, (4096, 3000)),
    ],
)
def test_torch_passes_validation_on_cpu_with_tf32_disabled(detector, monkeypatch, is_eager, size):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    weights = detector.weights
    if is_eager:
        runtime = create_torch_runtime(PinModel.from_weights(weights))
    else:
        runtime = backends.create_program_runtime(weights, "cpu")
    reference = gpu_validation.Reference.from_weights(weights, size)
    error_px = gpu_validation.validate_detector(Detector(weights, runtime), reference)
    assert error_px <= gpu_validation.MAX_ERROR_PX
    assert not torch.backends.cudnn.allow_tf32
