"""A line's CPU, memory and network usage: alone, with other lines, on PostgreSQL and on a pool."""

import os
import tempfile
import time
from pathlib import Path

from tests.benchmarks.interfaces import create_camera_line
from tests.support.clients import (
    list_process_tree,
    poll_http,
    read_cpu_time_s,
    read_resident_mb,
    run_clients_for,
)
from tests.support.images import write_line_variant
from tests.support.postgresql import run_private_server
from tests.support.ray_pool import run_ray_pool
from tests.support.serving import get_camera_hook_env, run_service, wait_until

DURATION_S = 30


def read_system_cpu_time_s():
    ticks = Path("/proc/stat").read_text().split()[1:8]
    return (sum(map(int, ticks)) - int(ticks[3]) - int(ticks[4])) / os.sysconf("SC_CLK_TCK")


def read_loopback_mbit():
    return 8e-6 * int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def benchmark_lines(label, file, line_count, fps, tables="", env=None):
    """Prints the resource usage of `line_count` lines, each polled by one PLC at 10 Hz."""
    paced = write_line_variant(
        file, "paced", "max_speed_mm_s = 2000", f"max_speed_mm_s = {20 * fps}"
    )
    tables = f'trigger = "Software"\nfps = {fps}\n{tables}'
    files = [write_line_variant(paced, f"belt-{index}", new=tables) for index in range(line_count)]
    options = [argument for path in files for argument in ("--config", path)]
    env = get_camera_hook_env(file.parent) | (env or {})
    with (
        tempfile.TemporaryDirectory() as data,
        run_service("serve", *options, "--data", data, line="belt-0", env=env) as service,
    ):

        def get_lines():
            return service.get(f"{service.url}/api/v1/lines")["items"]

        def read_counters():
            frames = sum(line["worker"]["frames"] for line in get_lines())
            return (
                time.monotonic(),
                frames,
                read_cpu_time_s(*pids),
                read_system_cpu_time_s(),
                read_loopback_mbit(),
            )

        wait_until(lambda: all(line["worker"]["frames"] > 50 for line in get_lines()))
        pids = list_process_tree(service.process.pid)
        before = read_counters()
        urls = [service.http.base_url.join(f"../{path.stem}/") for path in files]
        run_clients_for(DURATION_S, [poll_http(url, []) for url in urls])
        elapsed_s, *deltas = (
            end - start for end, start in zip(read_counters(), before, strict=True)
        )
        frames, cores, machine, mbit = (delta / elapsed_s for delta in deltas)
        print(
            f"{label}: {frames / line_count:.1f} frames/s each; {cores:.2f} cores, {machine:.2f} with all "
            f"else; {read_resident_mb(*pids)} MB; {mbit:.2f} Mbit/s; {[line['state'] for line in get_lines()]}",
            flush=True,
        )


with tempfile.TemporaryDirectory() as name:
    file, _ = create_camera_line(directory := Path(name))
    for line_count, fps in (1, 15), (4, 15), (10, 5):
        benchmark_lines(f"{line_count} lines", file, line_count, fps)
    with run_private_server() as server:
        benchmark_lines("1 line on PostgreSQL", file, 1, 15, env=server.create_database())
    os.environ["PINPITCH_POOL_TOKEN"] = "a-secret-for-the-pool"
    with run_ray_pool(directory) as (urls, _):
        benchmark_lines("1 line on a pool", file, 1, 15, f"[model]\npool = {urls}\n")
