"""Fakes of `create_cuda_runtime`, in a module that the validation's child process can import."""

import os
import signal
from dataclasses import replace

import numpy as np

from models.runtime.backends import create_onnx_runtime
from models.runtime.reference_frame import render_reference_frame

BATCH_SIZES = {"rcnn": set(), "refiner": set()}


def create_valid_runtime(weights, device):
    runtime = create_onnx_runtime(weights)

    def record_batch_sizes(name):
        def run_network(*arrays):
            BATCH_SIZES[name].add(len(arrays[0]))
            return getattr(runtime, name)(*arrays)

        return run_network

    return replace(runtime, name=device, **{name: record_batch_sizes(name) for name in BATCH_SIZES})


def raise_unsupported_error(weights, device):
    raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider...")


def kill_process(weights, device):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_forever(weights, device):
    signal.pause()


def create_nan_gate_runtime(weights, device):
    runtime = create_valid_runtime(weights, device)
    return replace(runtime, gate=lambda image: runtime.gate(image) * np.nan)


def _create_offset_runtime(weights, device, offset_radii, min_batch_size):
    runtime = create_valid_runtime(weights, device)

    def run_refiner(*views):
        rows = runtime.refiner(*views)
        rows[:, 0] += offset_radii if len(rows) >= min_batch_size else 0
        return rows

    return replace(runtime, refiner=run_refiner)


def create_biased_runtime(weights, device):
    return _create_offset_runtime(weights, device, 0.003, 1)  # 0.07 px


def create_large_batch_nan_runtime(weights, device):
    return _create_offset_runtime(weights, device, np.nan, 64)


def _create_failing_runtime(weights, device, should_fail):
    def search_frames(images):
        if should_fail(images):
            raise RuntimeError("CUDA out of memory")
        return iter([None] * len(images))

    return replace(create_valid_runtime(weights, device), search_frames=search_frames)


def create_late_failure_runtime(weights, device):
    def is_other_frame(images):
        return not np.array_equal(images[0], render_reference_frame(images[0].shape[::-1]))

    return _create_failing_runtime(weights, device, is_other_frame)


def create_batch_failure_runtime(weights, device):
    return _create_failing_runtime(weights, device, lambda images: len(images) == 4)
