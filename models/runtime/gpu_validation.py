"""Validates a GPU against the CPU before it measures anything."""

import faulthandler
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from models.detection.detector import Detector
from models.detection.pins import Pins
from models.detection.refinement import PIN_BATCH_SIZE
from models.errors import ModelError
from models.geometry import polar
from models.geometry.ellipse import Floats
from models.geometry.patches import Tiling
from models.geometry.pyramid import Image, Pyramid
from models.runtime.backends import create_cpu_runtime
from models.runtime.interface import PATCH_BATCH_SIZE, Runtime
from models.runtime.outputs import RefinerOutput
from models.runtime.reference_frame import render_reference_frame
from models.weights import Weights

MAX_ERROR_PX = 0.05
TRIAL_TIMEOUT_S = 40.0
_CHILD_PROGRAM = "from models.runtime.gpu_validation import _serve_trial; _serve_trial()"


@dataclass(frozen=True)
class Reference:
    """The CPU's float32 results on the reference frame."""

    weights: Weights
    image: Image
    pins: Pins
    refined_px: Floats  # (pins, 5) from `_refine_once`

    @classmethod
    def from_weights(cls, weights: Weights, size: tuple[int, int]) -> "Reference":
        detector = Detector(weights, create_cpu_runtime(weights))
        pins = detector(image := render_reference_frame(size))
        if not len(pins):
            raise ModelError("these weights find no pin in the test frame, so it cannot be checked")
        return cls(weights, image, pins, _refine_once(detector.runtime, image, pins.ellipses))


def validate_gpu(
    create_runtime: Callable[[], Runtime], reference: Reference
) -> tuple[Detector, float]:
    """Returns the warmed-up detector, and its largest difference from the CPU in pixels.

    Raises `ModelError` with the reason. The first trial runs in a child process, which isolates a
    driver that hangs or crashes. `create_runtime` must be picklable.
    """
    _run_trial_in_child(create_runtime, reference)
    return _run_trial(create_runtime, reference)


def summarize_error(error: Exception) -> str:
    """Returns the message's first line. CUDA's further lines are debugging advice."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _run_trial(
    create_runtime: Callable[[], Runtime], reference: Reference
) -> tuple[Detector, float]:
    try:
        detector = Detector(reference.weights, create_runtime())
        return detector, validate_detector(detector, reference)
    except Exception as error:  # torch and the driver raise many types
        raise ModelError(summarize_error(error)) from error


def validate_detector(detector: Detector, reference: Reference) -> float:
    """Returns the largest difference from `reference` in pixels, or raises `ModelError`.

    This covers what single frames need. `validate_batch` covers the tensor program's larger batches.
    """
    error_px = validate_batch(detector, reference, 1)
    if detector.runtime.search_frames:
        return error_px
    return max(error_px, _validate_network_batches(detector, reference))


def validate_batch(detector: Detector, reference: Reference, frame_count: int) -> float:
    """Validates one batch of `frame_count` reference frames, as `validate_detector` does one."""
    expected = reference.pins
    errors_px = []
    for pins in detector.detect_batch([reference.image] * frame_count):
        if len(pins) != len(expected):
            raise ModelError(f"it finds {len(pins)} pins where the CPU finds {len(expected)}")
        errors_px.append(
            _stack_lengths_px(pins.ellipses, pins.sigma_px)
            - _stack_lengths_px(expected.ellipses, expected.sigma_px)
        )
    return _check_errors(errors_px)


def _validate_network_batches(detector: Detector, reference: Reference) -> float:
    """Runs the eager networks at each batch size, because cuDNN selects its kernels by shape."""
    runtime = detector.runtime
    pyramid = Pyramid(reference.image)
    input_level = detector.weights.design.input_level
    for count in list_powers_of_two(PATCH_BATCH_SIZE):
        patch_ids = np.resize(reference.pins.patch_id, count)
        runtime.rcnn(Tiling(pyramid.size).crop_patches(pyramid, patch_ids, input_level))
    errors_px = []
    for count in list_powers_of_two(PIN_BATCH_SIZE):
        indexes = np.arange(count) % len(reference.pins)
        refined_px = _refine_once(runtime, reference.image, reference.pins.ellipses[indexes])
        errors_px.append(refined_px - reference.refined_px[indexes])
    return _check_errors(errors_px)


def _check_errors(errors_px: list[Floats]) -> float:
    error_px = float(np.abs(np.concatenate(errors_px)).max())
    if not error_px <= MAX_ERROR_PX:  # also true for NaN
        raise ModelError(
            f"its pins differ from the CPU's by {error_px:.3f} px, and the limit is {MAX_ERROR_PX}"
        )
    return error_px


def list_powers_of_two(maximum: int) -> list[int]:
    return [1 << exponent for exponent in range(maximum.bit_length())]


def _refine_once(runtime: Runtime, image: Image, ellipses: Floats) -> Floats:
    output = RefinerOutput.from_rows(runtime.refiner(*polar.unwrap_views(Pyramid(image), ellipses)))
    refined = polar.apply_corrections(ellipses, output.corrections)
    return _stack_lengths_px(refined, output.sigma_radii * ellipses[:, 2])


def _stack_lengths_px(ellipses: Floats, sigma_px: Floats) -> Floats:
    """Returns the centres, semi-axes and sigmas (n, 5). A circular pin's angle is undefined."""
    return np.column_stack([ellipses[:, :4], sigma_px])


def _run_trial_in_child(create_runtime: Callable[[], Runtime], reference: Reference) -> None:
    # `multiprocessing` does not allow a daemon process, such as a pool's worker, to have children.
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    request = pickle.dumps((TRIAL_TIMEOUT_S, create_runtime, reference))
    try:
        stdout, _ = child.communicate(request, TRIAL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ModelError(f"it gave no answer in {TRIAL_TIMEOUT_S:g} s") from None
    finally:
        child.kill()  # without waiting, because a process that is stuck in a driver may never exit
    if child.returncode:
        reason = stdout.decode(errors="replace").strip().rpartition("\n")[2]
        crash_reason = f"its trial crashed with status {child.returncode}"
        raise ModelError(reason if child.returncode == 1 and reason else crash_reason)


def _serve_trial() -> None:
    timeout_s, create_runtime, reference = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(2 * timeout_s, exit=True)  # in case the parent has exited
    try:
        _run_trial(create_runtime, reference)
    except ModelError as error:
        print(error)
        sys.exit(1)
