"""Frames a second, latency, each stage's share and peak memory, beside the published pipeline.

With YOLO_PYTHON naming the Python of an environment that has `ultralytics`, `onnx` and
`onnxruntime`, YOLO11n-OBB is timed too. It is not a dependency.
"""

import os
import resource
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import replace

import numpy as np

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.detector import Detector
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.measurement.frame import measure_frame
from service.parallel import get_frame_thread_count, map_in_processes, submit_in_order

# Image size in px, px per mm, the chain's angle in radians, and its offset from the center in px.
SCENES = {
    "horizontal, 7 pins": ((2048, 2048), 2.9, 0.03, 250j),
    "horizontal on a seam": ((2048, 2048), 2.9, 0.0, 0j),
    "diagonal, 10 pins": ((2048, 2048), 2.9, 0.72, 90j),
    "few: 3 pins": ((2048, 2048), 6.5, 0.03, 250j),
    "many: 20 pins": ((2048, 2048), 1.0, 0.03, 250j),
    "empty": ((2048, 2048), 2.9, 0.0, 1900j),
    "2448 x 2048": ((2448, 2048), 2.9, 0.03, 250j),
    "20 megapixels": ((5472, 3648), 7.0, 0.03, 450j),
}
YOLO = """
import time, numpy, onnxruntime
from ultralytics import YOLO
file = YOLO("yolo11n-obb.yaml").export(format="onnx", imgsz=512, batch=16, simplify=False)
session, times = onnxruntime.InferenceSession(file), []
patches = {session.get_inputs()[0].name: numpy.random.rand(16, 3, 512, 512).astype("f4")}
for _ in range(12):
    start_s = time.perf_counter()
    session.run(None, patches)
    times.append(time.perf_counter() - start_s)
print(numpy.median(times[2:]))
"""


def render_scene(job):
    (size, px_per_mm, angle, offset), seed = job
    camera = create_virtual_camera(size, 0.8 * size[0], px_per_mm, angle, 0.15j, offset, 0.03)
    return camera, RunningChain(LoopConfig("roller", 100, 22, 40, 900 + seed), camera).render_frame(
        seed
    ).image


def wrap_with_timer(durations_s, name, network):
    """Returns `network`, wrapped to add the duration of each call to `durations_s[name]`."""

    def run_network(*arrays):
        start_s = time.perf_counter()
        result = network(*arrays)
        durations_s[name] += time.perf_counter() - start_s
        return result

    return run_network


def benchmark_scene(name, scene, default_detector):
    cameras, images = zip(
        *map_in_processes(render_scene, [(scene, seed) for seed in range(6)]), strict=True
    )
    tables = {"chain": {"kind": "roller", "pitch_mm": 100}, "calibration": {"file": "none"}}
    line = LineConfig(name, LineFile.model_validate(tables), cameras[0])
    durations_s = Counter()
    stages = {
        stage: wrap_with_timer(durations_s, stage, getattr(default_detector.runtime, stage))
        for stage in ("gate", "rcnn", "refiner")
    }
    detector = Detector(default_detector.weights, replace(default_detector.runtime, **stages))

    def measure_image(image):
        start_s = time.perf_counter()
        valid = measure_frame(Frame(image, name), detector, line).result.valid
        return time.perf_counter() - start_s, valid

    list(map(measure_image, images))
    durations_s.clear()
    start_s = time.perf_counter()
    seconds, valid = np.array(
        [future.result() for future in submit_in_order(measure_image, images * 25)]
    ).T
    rate = len(seconds) / (time.perf_counter() - start_s)
    shares = [durations_s[stage] / seconds.sum() for stage in stages]
    cells = [f"{rate:.0f}", *(f"{1e3 * np.percentile(seconds, q):.0f}" for q in (50, 99))]
    print(
        f"| {name} |",
        " | ".join(cells + [f"{share:.0%}" for share in (*shares, 1 - sum(shares), valid.mean())]),
        "|",
        flush=True,
    )
    return rate


def measure_published_network_s():
    """Returns the time per frame of the published network, on 16 patches."""
    import torch

    from models.architecture import Design
    from models.networks.rcnn import EllipseRCNN

    network = EllipseRCNN(Design("paper")).eval()
    times = []
    with torch.inference_mode():
        for patch in torch.randint(256, (6, 1, 512, 512), dtype=torch.uint8):
            start_s = time.perf_counter()
            network(patch)
            times.append(time.perf_counter() - start_s)
    return 16 * np.median(times[1:])


if __name__ == "__main__":
    default_detector = Detector.from_file()
    print(f"{default_detector.runtime.name} on {get_frame_thread_count()} threads")
    print("| scene | frames/s | p50 ms | p99 ms | gate | R-CNN | refiner | rest | valid |")
    rate, *_ = [benchmark_scene(name, scene, default_detector) for name, scene in SCENES.items()]
    print(
        f"peak memory, with the test images: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB"
    )
    baselines_s = {"`paper`, 16 patches, eager float32": measure_published_network_s()}
    if python := os.environ.get("YOLO_PYTHON"):
        with tempfile.TemporaryDirectory() as directory:
            offline = {
                "YOLO_OFFLINE": "1",
                "YOLO_AUTOINSTALL": "false",
                "YOLO_CONFIG_DIR": directory,
                "ORT_DISABLE_TELEMETRY": "1",
            }
            output = subprocess.check_output(
                [python, "-c", YOLO], cwd=directory, env=os.environ | offline, text=True
            )
        baselines_s["YOLO11n-OBB, 16 patches, network only"] = float(output.split()[-1])
    for name, seconds in baselines_s.items():
        print(
            f"{name}: {seconds:.3f} s a frame; the first scene is {seconds * rate:.0f} times as fast"
        )
