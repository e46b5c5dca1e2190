"""The shutdown plan's calibration on 300 simulated plants, and its speed with 1,000 chains.

python -m tests.benchmarks.register
"""

import csv
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from pinpitch import Client
from tests.support.serving import TOKEN, run_service
from tests.support.simulated_plants import TODAY, simulate_chain, simulate_plan


def print_calibration():
    results = np.vstack([simulate_plan(seed, chain_count=10) for seed in range(300)])
    probability, has_passed, is_listed = results.T
    print(f"{int(has_passed.sum())} of {len(results)} chains pass their limit")
    print(f"the plan holds {is_listed[has_passed > 0].mean():.1%} of them")
    print(f"{has_passed[is_listed > 0].mean():.1%} of the listed chains pass it")
    for low, high in pairwise([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1.01]):
        inside = (low <= probability) & (probability < high)
        stated, observed = probability[inside].mean(), has_passed[inside].mean()
        print(f"{inside.sum():5} chains: stated {stated:6.1%}, observed {observed:6.1%}")


def write_plant(file, today):
    rng = np.random.default_rng(0)
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["Asset", "Pitch (mm)", "Links", "Date", "Length (mm)", "Pitches"])
        for index in range(1000):
            chain, entries, _ = simulate_chain(rng, index, month_count=120)
            size = chain.asset, chain.pitch_mm, chain.links
            writer.writerows(
                (*size, e.date + (today - TODAY), e.length_mm, e.pitches) for e in entries
            )


def print_duration(name, function):
    start_s = time.perf_counter()
    result = function()
    print(f"{name}: {time.perf_counter() - start_s:.2f} s")
    return result


def print_speed(directory):
    today = datetime.now(UTC).date()
    dates = today + timedelta(14), today + timedelta(196)
    write_plant(file := directory / "readings.csv", today)
    for first_request in "import", "list", "plan":
        with (
            run_service("serve", "--data", directory / "data", line="none") as service,
            Client(service.url, TOKEN) as client,
        ):
            get_plan = partial(client.get_shutdown_plan, *dates)
            if first_request != "import":
                client.send_request("GET", "health")  # which waits until the service answers
                request = client.list_chains if first_request == "list" else get_plan
                print_duration(f"the first {first_request} after a restart", request)
                continue
            result = print_duration("import", lambda: client.import_readings(file, commit=True))
            print(result["new_readings"], "readings,", result["unusable_rows"], "unusable rows")
            for _ in range(3):
                print_duration("the plant page's list", client.list_chains)
                print_duration("the plan", get_plan)
            print_duration("as xlsx", partial(get_plan, format="xlsx"))


if __name__ == "__main__":
    print_calibration()
    with tempfile.TemporaryDirectory() as name:
        print_speed(Path(name))
