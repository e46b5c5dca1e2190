"""Heavy conveyors with 1.5 to 3 pitches in view: false stops, late alarms and misfiled readings.

The optional arguments are the number of lines (default 500) and the first seed (default 0).
"""

import sys
from collections import Counter

from service.parallel import map_in_processes
from tests.support.short_view import FAILURES, simulate_short_view_line


def main():
    line_count = int(sys.argv[1]) if sys.argv[1:] else 500
    first_seed = int(sys.argv[2]) if sys.argv[2:] else 0
    seeds = range(first_seed, first_seed + line_count)
    totals = Counter(dict.fromkeys(FAILURES, 0))
    for seed, line in zip(
        seeds, map_in_processes(simulate_short_view_line, seeds, 10), strict=True
    ):
        totals.update(line)
        if failures := line.keys() & FAILURES:
            print(f"seed {seed}: {', '.join(sorted(failures))}", flush=True)
    for name, count in totals.items():
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
