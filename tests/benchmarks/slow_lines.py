"""CPU and memory of a station of slow lines: 2048 x 2048 cameras on chains at 0.3 pitch/s.

The arguments are the number of lines (default: 12), their frame rate (10) and the seconds (30).
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from service.config.calibration import save_calibration
from tests.support.clients import list_process_tree, read_cpu_time_s, read_resident_mb
from tests.support.images import SEED, create_line_and_chain, write_line_variant
from tests.support.serving import (
    format_tlsimu_table,
    get_camera_hook_env,
    run_service,
    set_camera_images,
    wait_until,
)

SIZE_PX = 2048
PITCH_PX = 320
PITCHES_S = 0.3
WARM_UP_S = 15  # in which the recorder's buffer fills


def create_slow_line(directory, fps):
    """Returns a line's file. Its camera loops over one pair of links, which keeps the images few."""
    tables = format_tlsimu_table(SIZE_PX) + f'trigger = "Software"\nfps = {fps}\n'
    file, _ = create_line_and_chain(directory, SIZE_PX, tables)
    # Links that all look the same can be counted only below a stated top speed.
    file.write_text(file.read_text().replace("[chain]", "[chain]\nmax_speed_mm_s = 300"))
    camera = create_virtual_camera((SIZE_PX, SIZE_PX), 2500, PITCH_PX / 100)
    save_calibration(file.with_suffix(".calibration.json"), camera)
    chain = RunningChain(LoopConfig("roller", 100, 22, 40, SEED, elongation_pct=0), camera)
    pair = chain.render_at_travel(10).image[:, 2 * PITCH_PX : 4 * PITCH_PX]
    shifts_px = np.linspace(0, 2 * PITCH_PX, round(2 * fps / PITCHES_S), endpoint=False)
    matrices = (np.array([[1, 0, shift_px], [0, 1, 0]]) for shift_px in shifts_px)
    size = camera.image_size
    images = (cv2.warpAffine(pair, matrix, size, borderMode=cv2.BORDER_WRAP) for matrix in matrices)
    set_camera_images(directory, *images)
    return file


def main(line_count=12, fps=10, duration_s=30):
    with tempfile.TemporaryDirectory() as name:
        file = create_slow_line(directory := Path(name), fps)
        files = [write_line_variant(file, f"belt-{index}") for index in range(line_count)]
        options = [argument for path in files for argument in ("--config", path)]
        options += "--data", directory / "data"
        env = get_camera_hook_env(directory)
        with run_service("serve", *options, line="belt-0", env=env) as service:

            def get_lines():
                return service.get(f"{service.url}/api/v1/lines")["items"]

            def read_counters():
                frame_count = sum(line["worker"]["frames"] for line in get_lines())
                cpu_s = read_cpu_time_s(pids[0]), read_cpu_time_s(*pids[1:])
                return np.array([time.monotonic(), frame_count, *cpu_s])

            wait_until(lambda: all(line["worker"]["frames"] for line in get_lines()))
            time.sleep(WARM_UP_S)
            pids = list_process_tree(service.process.pid)
            before = read_counters()
            time.sleep(duration_s)
            elapsed_s, *deltas = read_counters() - before
            measured_fps, service_cores, worker_cores = np.divide(deltas, elapsed_s)
            alarm_count = sum(
                len(service.get(f"{service.url}/api/v1/lines/{path.stem}/alarms")["items"])
                for path in files
            )
            print(
                f"{line_count} lines at {fps} frames/s: {measured_fps / line_count:.1f} measured a "
                f"second each; {service_cores + worker_cores:.2f} cores, {service_cores:.2f} in the "
                f"service; {read_resident_mb(*pids)} MB, {read_resident_mb(pids[0])} in the "
                f"service; {alarm_count} alarms since the start"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
