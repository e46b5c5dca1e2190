"""Frames per second of detection on a GPU, and its pins' deviation from the CPU's.

    python -m tests.benchmarks.gpu [--frames 64] [--seconds 2] [--workers 12]

Every rate is for 2048 x 2048 frames. If `ultralytics` is installed, YOLO11n-OBB is timed too. It is
not a dependency. Functions import torch themselves, so that the worker processes do not load it.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import batched, cycle
from tempfile import NamedTemporaryFile

import numpy as np

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.detector import Detector
from models.geometry.patches import PATCH_PX
from models.runtime.backends import create_onnx_runtime
from models.runtime.gpu_validation import MAX_ERROR_PX
from models.weights import Weights
from service.parallel import SPAWN_CONTEXT, configure_frame_processing, map_in_processes
from service.runtime.gpu.client import GpuClient
from service.runtime.gpu.supervisor import GpuSupervisor

SIZE = 2048, 2048
WARM_UP_S = 0.3
PRECISIONS = "float32", "TF32", "float16"  # TF32 applies to convolutions only


class NoFallback:
    """Replaces a `GpuClient`'s CPU detector, so that only the GPU's frames are counted."""

    name = "none"

    def __call__(self, image, expected):
        return None


def render_frame(seed):
    """Returns a chain of about seven pins, at a random angle and offset."""
    angle, offset_px = np.random.default_rng(seed).uniform((-0.3, -400), (0.3, 400))
    camera = create_virtual_camera(SIZE, 0.8 * SIZE[0], 2.9, angle, 0.15j, 1j * offset_px, 0.03)
    return (
        RunningChain(LoopConfig("roller", 100, 22, 40, 900 + seed), camera).render_frame(seed).image
    )


def create_detector(weights, device, precision):
    import torch

    from models.runtime.program_runner import ProgramRunner
    from models.runtime.torch_backend import load_model

    model = load_model(weights, device)
    if precision == "float16":
        for network in model.rcnn.backbone, model.refiner:
            autocast = torch.autocast(device, torch.float16, cache_enabled=False)
            network.forward = autocast(network.forward)
        model.rcnn.backbone.register_forward_hook(lambda _, __, maps: {"0": maps["0"].float()})
    runner = ProgramRunner(model, weights)
    torch.backends.cudnn.allow_tf32 = precision == "TF32"
    runtime = replace(create_onnx_runtime(weights), search_frames=runner.search_frames)
    return Detector(weights, runtime)


def measure_fps(process_batch, frames, batch_size, duration_s):
    batches = list(batched(frames, batch_size))
    for batch in batches[0], batches[-1]:
        process_batch(batch)
    frame_count = 0
    start_s = time.perf_counter()
    for batch in cycle(batches):
        process_batch(batch)
        frame_count += len(batch)
        if (elapsed_s := time.perf_counter() - start_s) > duration_s:
            break
    return frame_count / elapsed_s


def describe_deviation(results, expected_results):
    """Compares centres and semi-axes with those of the nearest pin, in both directions."""
    errors_px = []
    unmatched_count = 0
    for pins, expected in zip(results, expected_results, strict=True):
        differences = np.abs(expected.ellipses[:, None, :4] - pins.ellipses[:, :4]).max(2)
        nearest_px = differences.min(1, initial=np.inf)
        is_matched = nearest_px < expected.ellipses[:, 2]
        errors_px.extend(nearest_px[is_matched])
        unmatched_count += len(pins) + len(expected) - 2 * is_matched.sum()
    return (
        f"{len(errors_px)} pins, {unmatched_count} lost or new; median {np.median(errors_px):.4f} px, "
        f"max {max(errors_px):.4f} px, {np.greater(errors_px, MAX_ERROR_PX).sum()} over {MAX_ERROR_PX} px"
    )


def print_in_process_rates(detector, frames, duration_s):
    def search_frames(batch):
        return list(detector.runtime.search_frames(batch))

    for batch_size in 16, 4, 1:
        fps = measure_fps(search_frames, frames, batch_size, duration_s)
        print(f"tensor program alone, one thread, batches of {batch_size}: {fps:.0f} frames/s")
    fps = measure_fps(detector.detect_batch, frames, len(frames), duration_s)
    print(f"detect_batch, one thread: {fps:.0f} frames/s")


def run_worker(endpoint, device, frames_file, commands):
    """Stands in for a line's worker. It sends the pins of all frames, then runs timing commands."""
    configure_frame_processing()
    frames = np.load(frames_file, mmap_mode="r").view(np.ndarray)
    gpu_client = GpuClient(endpoint, None, device, SIZE)
    detectors = {"gpu": gpu_client, "cpu": Detector.from_file()}
    gpu_client._cpu_detector = NoFallback()
    commands.send([detect_on_gpu(gpu_client, frame) for frame in frames])
    while True:
        name, thread_count, start_s, duration_s = commands.recv()
        with ThreadPoolExecutor(thread_count) as pool:
            arguments = detectors[name], frames, start_s, duration_s
            futures = [pool.submit(time_frames, *arguments) for _ in range(thread_count)]
        commands.send([latency_s for future in futures for latency_s in future.result()])


def detect_on_gpu(gpu_client, frame):
    """A frame that overflows the slots has no result until a larger program is loaded."""
    while (pins := gpu_client(frame)) is None:
        time.sleep(0.1)
    return pins


def time_frames(detector, frames, start_s, duration_s):
    """Returns the latencies of the frames that end within `duration_s` after `start_s`."""
    latencies_s = []
    for frame in cycle(frames):
        previous_s = time.monotonic()
        pins = detector(frame)
        if (now_s := time.monotonic()) > start_s + duration_s:
            break
        if now_s > start_s and pins is not None:
            latencies_s.append(now_s - previous_s)
    return latencies_s


def print_station_rates(frames, expected, device, duration_s, worker_count):
    """Times detection from frame to pins, in `worker_count` processes that share a GPU process."""
    with closing(GpuSupervisor()) as supervisor, NamedTemporaryFile(suffix=".npy") as frames_file:
        np.save(frames_file.name, frames)
        connections = []
        processes = []
        for _ in range(worker_count):
            connection, peer = SPAWN_CONTEXT.Pipe()
            arguments = supervisor.endpoint, device, frames_file.name, peer
            processes.append(SPAWN_CONTEXT.Process(target=run_worker, args=arguments, daemon=True))
            with peer:
                processes[-1].start()
            connections.append(connection)
        results = [pins for connection in connections for pins in connection.recv()]
        print(f"GPU process: {describe_deviation(results, expected * worker_count)}")
        print("| detector | workers | threads each | frames/s | p50 ms | p99 ms |")
        counts = sorted({1, min(4, worker_count), worker_count})
        cases = [("gpu", count, 1) for count in counts] + [("gpu", worker_count, 2)]
        for name, count, thread_count in *cases, ("cpu", 1, 1), ("cpu", worker_count, 1):
            command = name, thread_count, time.monotonic() + WARM_UP_S, duration_s
            for connection in connections[:count]:
                connection.send(command)
            latencies_s = np.concatenate([connection.recv() for connection in connections[:count]])
            p50_ms, p99_ms = 1e3 * np.percentile(latencies_s, (50, 99))
            cells = f"{len(latencies_s) / duration_s:.0f} | {p50_ms:.1f} | {p99_ms:.1f}"
            print(f"| {name} | {count} | {thread_count} | {cells} |")
        for process in processes:
            process.kill()


def measure_published_fps(frames, device, dtype, duration_s):
    """Times the published pipeline's network on 16 patches, with random weights."""
    import torch
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=2, min_size=PATCH_PX, max_size=PATCH_PX
    )
    model.to(device).eval()

    @torch.inference_mode()
    def detect_boxes(batch):
        image = torch.from_numpy(batch[0]).to(device) / 255
        patches = image.unfold(0, PATCH_PX, PATCH_PX).unfold(1, PATCH_PX, PATCH_PX).flatten(0, 1)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            results = model(list(patches[:, None].expand(-1, 3, -1, -1)))
        return torch.cat([result["boxes"] for result in results]).cpu()

    return measure_fps(detect_boxes, frames, 1, duration_s)


def print_yolo_rates(device, duration_s):
    """Times YOLO11n-OBB's network in float16 on 16 patches a frame, which are already on the GPU."""
    import torch

    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
    from ultralytics.nn.tasks import OBBModel

    layout = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    model = OBBModel("yolo11n-obb.yaml", verbose=False).fuse(verbose=False).eval().to(**layout)
    for batch_size in 1, 16:
        patches = torch.rand(16 * batch_size, 3, PATCH_PX, PATCH_PX, device=device).to(**layout)
        run_eagerly = torch.no_grad()(partial(model, patches))
        run_eagerly()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_eagerly()
        for name, run_network in ("eager", run_eagerly), ("as a CUDA graph", graph.replay):

            def process_batch(_, run_network=run_network):
                run_network()
                torch.cuda.synchronize()

            fps = measure_fps(process_batch, range(batch_size), batch_size, duration_s)
            print(f"YOLO11n-OBB, network only, {name}, batches of {batch_size}: {fps:.0f} frames/s")


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=2, help="the duration of each timing")
    parser.add_argument("--workers", type=int, default=12)
    args = parser.parse_args()
    configure_frame_processing()
    frames = list(map_in_processes(render_frame, range(args.frames)))
    weights = Weights.from_file()
    expected = Detector(weights, create_onnx_runtime(weights)).detect_batch(frames)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print_station_rates(frames, expected, "cuda", args.seconds, args.workers)
    print_in_process_rates(create_detector(weights, "cuda", "float32"), frames, args.seconds)
    for precision in PRECISIONS:
        results = create_detector(weights, "cuda", precision).detect_batch(frames)
        print(f"{precision}: {describe_deviation(results, expected)}")
    if find_spec("ultralytics"):
        print_yolo_rates("cuda", args.seconds)
    for dtype in torch.float32, torch.float16:
        fps = measure_published_fps(frames, "cuda", dtype, args.seconds)
        print(f"Faster R-CNN ResNet-50 FPN on 16 patches, {dtype}: {fps:.1f} frames/s")


if __name__ == "__main__":
    main()
