"""Random kills, a soak at full rate with 20 clients, and Schemathesis.

Arguments: the kill count, the soak's minutes, and the examples per route. 0 skips that part.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.interfaces import create_camera_line
from tests.support.clients import (
    count_proc_entries,
    create_plant_clients,
    keep_running,
    list_process_tree,
    read_resident_mb,
)
from tests.support.fuzzing import fuzz_api
from tests.support.images import write_looped_line
from tests.support.kills import kill_at_random
from tests.support.serving import find_free_port, get_camera_hook_env, serve_line

PERIOD_COUNT = 10  # the first is the warm-up
MAX_GROWTH = {"MB": 1.05, "handles": 1.1, "threads": 1.2, "poll p99 ms": 1.5, "frame p99 ms": 1.5}


async def sample_soak(service, modbus_port, minutes):
    """Returns a row of metrics for each period."""
    round_trips_ms = []
    rows = []
    async with keep_running(create_plant_clients(service, modbus_port, round_trips_ms)):
        frame_count = service.get_state()["worker"]["frames"]
        start_s = time.monotonic()
        for period in range(1, PERIOD_COUNT + 1):
            await asyncio.sleep(60 * minutes / PERIOD_COUNT)
            worker = (await asyncio.to_thread(service.get_state))["worker"]
            now_s = time.monotonic()
            pids = list_process_tree(service.process.pid)
            row = {
                "minute": minutes * period / PERIOD_COUNT,
                "frames/s": (worker["frames"] - frame_count) / (now_s - start_s),
                "MB": read_resident_mb(*pids),
                "handles": count_proc_entries("fd", *pids),
                "threads": count_proc_entries("task", *pids),
                "poll p99 ms": np.percentile(round_trips_ms, 99),
                "frame p99 ms": worker["latency_ms"],
            }
            print(", ".join(f"{name} {value:.3g}" for name, value in row.items()), flush=True)
            rows.append(row)
            frame_count = worker["frames"]
            start_s = now_s
            round_trips_ms.clear()
    return rows


def run_soak(directory, minutes):
    file, _ = create_camera_line(directory)
    modbus_port = find_free_port()
    options = "--modbus-port", modbus_port
    with serve_line(
        file, directory / "data", *options, env=get_camera_hook_env(directory)
    ) as service:
        service.wait_for_signals(ok=1, identified=1)
        rows = asyncio.run(sample_soak(service, modbus_port, minutes))
        worker = service.get_state()["worker"]
        alarms = service.list_alarms()
        laps = service.get("laps")["items"][0]["id"]
    print(f"{worker['frames']} frames, {laps} laps, {worker['restarts']} restarts, alarms {alarms}")
    assert not worker["restarts"] and not alarms
    for name, max_ratio in MAX_GROWTH.items():
        early, late = (np.median([row[name] for row in part]) for part in (rows[1:4], rows[-3:]))
        assert late <= max_ratio * early, f"{name} grew from {early:.3g} to {late:.3g}"


def run_kills(directory, kill_count):
    kill_counts, checker = kill_at_random(
        write_looped_line(directory, fps=150), directory / "data", kill_count
    )
    for (process, outage), count in sorted(kill_counts.items(), key=str):
        print(f"{count} kills of the {process}" + f", database {outage}" * bool(outage))
    print(
        f"lost none of {len(checker.alarms)} alarms ({len(checker.during_outages)} of them raised in "
        f"an outage), {len(checker.acknowledged)} acknowledgements and {len(checker.laps)} laps"
    )


def run_fuzzing(directory, example_count):
    print(
        fuzz_api(write_looped_line(directory, fps=5), directory, example_count).partition(
            "SUMMARY"
        )[2]
    )


if __name__ == "__main__":
    amounts = map(int, sys.argv[1:] or (100, 30, 300))
    for run, amount in zip((run_kills, run_soak, run_fuzzing), amounts, strict=True):
        with tempfile.TemporaryDirectory() as name:
            if amount:
                run(Path(name), amount)
