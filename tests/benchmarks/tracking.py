"""Long simulations at pin level: identity, false alarms and the forecast's interval.

The optional argument is the number of runs (default 1000).
"""

import sys
import time
from collections import Counter
from functools import partial

import numpy as np

from service.parallel import map_in_processes
from tests.support.rig import Rig, create_worn_spacings
from tests.support.runs import (
    is_forecast_correct,
    simulate_configured_run,
    simulate_unconfigured_run,
)


def benchmark_unconfigured_runs(name, marks, run_count):
    totals = Counter()
    for run in map_in_processes(
        partial(simulate_unconfigured_run, marks=marks), range(run_count), 10
    ):
        totals.update(run)
    certain_share = totals["certain"] / totals["frames"]
    print(f"nothing configured, {name}: {dict(totals)}; certain in {certain_share:.2%}")


def benchmark_configured_runs(run_count):
    runs = list(map_in_processes(simulate_configured_run, range(run_count), 10))
    misfiled_count, certain_count, frame_count = np.sum(runs, 0)
    print(
        f"length and speed configured, indistinct links: {misfiled_count} misfiled; "
        f"certain in {certain_count / frame_count:.2%}"
    )


def benchmark_identification():
    times_ms = []
    for seed in range(20):
        rig = Rig(
            create_worn_spacings(20_000, 1.0, np.random.default_rng(seed)), seed, view=7, marks=1
        )
        rig.fill_chain_map()
        start_s = time.process_time()
        while not rig.tracker.is_certain:
            rig.process_frame(0.3)
        times_ms.append(1000 * (time.process_time() - start_s))
    median_ms = np.median(times_ms)
    print(f"identifying 20,000 links: median {median_ms:.0f} ms, worst {max(times_ms):.0f} ms")


def benchmark_false_alarms(lap_count):
    rig = Rig(create_worn_spacings(16, 1.0, np.random.default_rng(0)), sway=0.01, missed=0.02)
    rig.run_chain(16 * lap_count + 1, 0.35)
    kinds = [alarm.kind for alarm in rig.raised[:5]]
    print(f"{len(rig.laps)} healthy laps with 1 % sway: {len(rig.raised)} alarms {kinds}")


def benchmark_forecasts(chain_count):
    results = [is_forecast_correct(seed) for seed in range(chain_count)]
    results = [result for result in results if result is not None]
    print(
        f"{chain_count} service lives: {len(results)} forecasts, "
        f"of which {np.mean(results):.1%} contain the true date"
    )


def main():
    run_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    benchmark_unconfigured_runs("distinct links", None, run_count)
    benchmark_unconfigured_runs("indistinct links", 0, run_count // 5)
    benchmark_configured_runs(run_count // 5)
    benchmark_identification()
    benchmark_false_alarms(run_count)
    benchmark_forecasts(run_count)


if __name__ == "__main__":
    main()
