"""The speed of everything that users call: commands, the live service, and its routes."""

import shutil
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from camera.simulation.source import LoopConfig, RunningChain
from service.config.line import load_line
from tests.support.clients import (
    list_process_tree,
    poll_http,
    read_cpu_time_s,
    read_resident_mb,
    run_clients_for,
)
from tests.support.images import SEED, create_line_and_chain, run_cli, write_line_variant
from tests.support.serving import (
    AUTH,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
)

TRIGGERED = 'trigger = "Software"\nfps = 79\n'


def measure_duration_s(*arguments):
    start_s = time.perf_counter()
    run_cli(*arguments)
    return time.perf_counter() - start_s


def benchmark_commands(directory, file, images):
    video = cv2.VideoWriter(
        str(directory / "run.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 79, (2048, 2048), False
    )
    for kind in "bmp", "jpg", "png":
        (directory / kind).mkdir()
    for index, image in enumerate(images):
        video.write(image)
        for kind in "bmp", "jpg", "png":
            cv2.imwrite(directory / f"{kind}/{index}.{kind}", image)
    video.release()
    startup_s = min(
        measure_duration_s("measure", "--config", file, directory / "bmp/0.bmp") for _ in range(2)
    )
    print(
        f"--help {min(measure_duration_s('--help') for _ in range(3)):.2f} s; one cold measure {startup_s:.2f} s"
    )
    for command, name in (
        ("measure", "bmp"),
        ("measure", "jpg"),
        ("measure", "png"),
        ("measure", "run.avi"),
        ("survey", "bmp"),
    ):
        repeat_count = 1 if command == "survey" else 4
        rate = (repeat_count * len(images) - 1) / (
            measure_duration_s(
                command, "--json", "--config", file, *[directory / name] * repeat_count
            )
            - startup_s
        )
        print(f"{command} {name}: {rate:.0f} frames/s", flush=True)
    print(
        f"simulate: {30 / measure_duration_s('simulate', '--out', directory / 'drawn', '--frames', 30):.1f} frames/s"
    )


def benchmark_service(directory, file, label, uploads=False):
    """Prints the service's throughput, latency and resource usage with ten PLCs at 10 Hz."""
    with serve_line(file, directory / "data", env=get_camera_hook_env(directory)) as service:
        service.wait_for_signals(valid=1)
        time.sleep(5)
        before = service.get_state()["worker"]
        start_s = time.perf_counter()
        round_trips_ms = []
        pids = list_process_tree(service.process.pid)
        start_cpu_s = read_cpu_time_s(*pids)
        run_clients_for(20, [poll_http(service.http.base_url, round_trips_ms) for _ in range(10)])
        state = service.get_state()
        elapsed_s = time.perf_counter() - start_s
        worker = state["worker"]
        laps = service.get("laps", limit=20)["items"]
        print(
            f"serve, {label}: {(worker['frames'] - before['frames']) / elapsed_s:.1f} frames/s; "
            f"{worker['dropped'] - before['dropped']} dropped; "
            f"{(read_cpu_time_s(*pids) - start_cpu_s) / elapsed_s:.2f} cores; "
            f"frame to signals p99 {worker['latency_ms']:.0f} ms; "
            f"round trip p99 {np.percentile(round_trips_ms, 99):.1f} ms; {read_resident_mb(*pids)} MB; "
            f"identity {state['identity']['certain']}; "
            f"mean coverage of {len(laps)} laps {np.mean([lap['coverage'] for lap in laps] or 0):.3f}; "
            f"{sum(bool(link['samples']) for link in service.get('links')['items'])} links measured",
            flush=True,
        )
        calls = {
            "frame.jpg": lambda: service.http.get("frame.jpg"),
            "upload": lambda: service.http.post(
                "measure", content=(directory / "jpg/0.jpg").read_bytes(), headers=AUTH
            ),
        }
        for name, call in calls.items() if uploads else ():
            durations_s = [call().raise_for_status().elapsed.total_seconds() for _ in range(5)]
            print(f"{name} meanwhile: {1e3 * np.median(durations_s):.0f} ms")
    shutil.rmtree(directory / "data")


def create_camera_line(directory):
    """Returns the file of a line on TLSimu, and the 96 images of one lap that its camera loops."""
    file, chain = create_line_and_chain(directory, 2048, format_tlsimu_table(), seed=2)
    images = [chain.render_at_travel(12 * step / 96).image for step in range(96)]
    file.write_text(file.read_text().replace("links = 12", "links = 12\nmax_speed_mm_s = 2000"))
    np.save(directory / "frames.npy", images)
    return file, images


def create_fast_line(file):
    """Returns a variant of `file` with ten pins in view, at 304 pitches/s under `TRIGGERED`."""
    tables = "pitch_mm = 100.0\npin_diameter_mm = 22.0\nlinks = 12\nmax_speed_mm_s = 2000"
    file = write_line_variant(file, "fast", tables, "pitch_mm = 70.0")
    chain = RunningChain(LoopConfig("roller", 70, 15, 40, SEED), load_line(file).calibration)
    set_camera_images(
        file.parent, *(chain.render_at_travel(5 * 40 * step / 52).image for step in range(52))
    )
    return file


def benchmark_services(directory, file, images):
    benchmark_service(directory, file, "camera running free", uploads=True)
    file.write_text(file.read_text() + TRIGGERED)
    benchmark_service(directory, file, "79 frames/s")
    surface = write_line_variant(file, "surface", new="[surface]\n")
    benchmark_service(directory, surface, "the same with [surface]")
    set_camera_images(directory, images[0])
    benchmark_service(directory, file, "a standing chain")
    benchmark_service(directory, create_fast_line(file), "304 pitches/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        file, images = create_camera_line(directory := Path(name))
        benchmark_commands(directory, file, images)
        benchmark_services(directory, file, images)
