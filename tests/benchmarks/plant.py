"""The simulated plant: false stops, missed defects and errors of the wear. Arguments: lines, laps."""

import sys
from collections import Counter
from functools import partial

from service.parallel import map_in_processes
from tests.support.plant import COUNTS, run_plant_line

FIRST_SEED = 1000  # the tests use lower ones

if __name__ == "__main__":
    tally = Counter()
    seeds = range(FIRST_SEED, FIRST_SEED + (int(sys.argv[1]) if sys.argv[1:] else 500))
    run_line = partial(run_plant_line, laps=int(sys.argv[2]) if sys.argv[2:] else 18)
    for seed, run in zip(seeds, map_in_processes(run_line, seeds, 5), strict=True):
        tally.update(run)
        if set(run) - COUNTS:
            print(f"line {seed}: {dict(run)}", flush=True)
    print(dict(tally))
