"""Frames per second through `pinpitch serve`, on a GPU and on the CPU of the same host.

    python -m tests.benchmarks.gpu_service [--lines 12] [--fps 30 1000] [--devices cuda cpu]

Every line plays one recording of 2048 x 2048 frames. At 1000 frames/s it runs as fast as it can.
"""

import argparse
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from camera.simulation.source import RunningChain
from service.cli.demo_line import write_line_file
from service.config.line import load_line
from service.parallel import map_in_processes
from service.runtime.worker.sources import create_loop_config
from tests.support.serving import run_service, wait_until

LINK_COUNT = 12
FRAMES_PER_PITCH = 3
RENDERED_COUNT = 2 * LINK_COUNT * FRAMES_PER_PITCH  # fewer would look like a frozen camera
FRAME_COUNT = 12_000


def write_line(directory, name, fps):
    tables = f'[camera]\nsource = "frames"\nfps = {fps}\n'
    return write_line_file(directory, name, 2048, "roller", LINK_COUNT, tables)


def render_frame(line_file, number):
    line = load_line(line_file)
    chain = RunningChain(create_loop_config(line), line.calibration)
    rendered = chain.render_at_travel(number / FRAMES_PER_PITCH, 0, np.random.default_rng(number))
    cv2.imwrite(line_file.with_name("frames") / f"{number}.bmp", rendered.image)


def write_recording(directory):
    (frames := directory / "frames").mkdir()
    render_numbered_frame = partial(render_frame, write_line(directory, "renderer", 1))
    list(map_in_processes(render_numbered_frame, range(RENDERED_COUNT)))
    for number in range(RENDERED_COUNT, FRAME_COUNT):
        (frames / f"{number}.bmp").hardlink_to(frames / f"{number % RENDERED_COUNT}.bmp")


@contextmanager
def serve_recording(directory, line_count, fps, device):
    """Yields a function that returns the lines' states, once every line measures frames."""
    files = [write_line(directory, f"line-{index}", fps) for index in range(line_count)]
    options = [part for file in files for part in ("--config", file)]
    with (
        TemporaryDirectory() as data,
        run_service("serve", *options, "--data", data, "--device", device, line="") as service,
    ):

        def get_states():
            urls = [f"{service.url}/api/v1/lines/{file.stem}" for file in files]
            return [service.get(url) for url in urls]

        wait_until(lambda: all(state["worker"]["frames"] > 30 for state in get_states()))
        yield get_states


def describe_rate(get_states, duration_s):
    start_s = time.monotonic()
    first_count = sum(state["worker"]["frames"] for state in get_states())
    time.sleep(duration_s)
    elapsed_s = time.monotonic() - start_s
    states = get_states()
    workers = [state["worker"] for state in states]
    fps = (sum(worker["frames"] for worker in workers) - first_count) / elapsed_s
    latency_ms = np.median([worker["latency_ms"] for worker in workers])
    runtimes = ", ".join(sorted({worker["runtime"] for worker in workers}))
    valid_count = sum(state["signals"]["fault"] == 0 for state in states)
    return f"{runtimes} | {fps:.0f} | {latency_ms:.0f} | {valid_count}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=12)
    parser.add_argument("--fps", type=int, nargs="+", default=[30, 1000], help="of each line")
    parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"])
    parser.add_argument("--seconds", type=float, default=10, help="the duration of each timing")
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        write_recording(directory := Path(name))
        print("| lines | frames/s offered | runtime | frames/s | p99 ms | lines without a fault |")
        for fps in args.fps:
            for device in args.devices:
                with serve_recording(directory, args.lines, fps, device) as get_states:
                    cells = describe_rate(get_states, args.seconds)
                print(f"| {args.lines} | {args.lines * fps} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
