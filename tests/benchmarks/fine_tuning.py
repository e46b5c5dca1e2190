"""Fine-tunes on 10 frames of a pin style that the shipped weights never saw, and scores both."""

import tempfile
import time
from pathlib import Path

from tests.support.images import run_cli, run_cli_json

SIMULATE_OPTIONS = "--style nutted --frames 200 --links 120 --size 1024 --seed 7"
# The chain moves 0.3 pitch per frame and seven pitches are in view, so the subsets share no pin.
SUBSETS = {"train": range(0, 80, 8), "test": range(120, 200, 2)}
METRICS = "pins", "recall", "precision", "median_position_px"

with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    run_cli("simulate", "--out", directory / "all", *SIMULATE_OPTIONS.split())
    for subset, indexes in SUBSETS.items():
        (directory / subset).mkdir()
        for index in indexes:
            for file in list(directory.glob(f"all/frames/{index:06d}.*")):
                file.rename(directory / subset / file.name)
    start_time = time.monotonic()
    weights_file = run_cli("train", directory / "train", "--out", directory / "run").strip()
    print(f"training took {time.monotonic() - start_time:.0f} s")
    for label, options in ("shipped", ()), ("fine-tuned", ("--weights", weights_file)):
        clean_result = run_cli_json("evaluate", directory / "test", *options)[0]
        print(label, {key: clean_result[key] for key in METRICS})
