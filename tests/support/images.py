"""Runs the installed `pinpitch` command, and creates simulated lines."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2

from camera.simulation.source import RunningChain
from service.cli.demo_line import write_line_file
from service.config.line import load_line
from service.runtime.worker.sources import create_loop_config

PINPITCH = Path(sys.executable).with_name("pinpitch")
SEED = 2


def run_cli_process(*arguments, **options):
    """Runs `pinpitch` in a child process, and returns the `CompletedProcess`."""
    command = [PINPITCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def run_cli(*arguments):
    """Runs `pinpitch`, asserts exit status 0, and returns its standard output."""
    process = run_cli_process(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_cli_json(*arguments):
    """Runs `pinpitch` with `--json`, and returns the parsed output lines."""
    return [json.loads(line) for line in run_cli(*arguments, "--json").splitlines()]


def expect_cli_error(*arguments, **options):
    """Runs `pinpitch`, asserts exit status 1, and returns its one-line error message."""
    process = run_cli_process(*arguments, **options)
    assert process.returncode == 1, process.stderr
    (line,) = process.stderr.splitlines()
    assert line.startswith("pinpitch: ")
    return line


def create_line_and_chain(directory, size=1024, tables="", kind="roller", **loop_fields):
    """Writes a line file, and returns its path and a `RunningChain` seen by that line's camera.

    `size` is the image's side in pixels, `tables` is TOML to append to the file, and `loop_fields`
    override the fields of the simulated loop.
    """
    file = write_line_file(directory, "line", size, kind, 12, tables)
    line = load_line(file)
    loop = replace(create_loop_config(line), **{"seed": SEED} | loop_fields)
    return file, RunningChain(loop, line.calibration)


def write_looped_line(directory, fps):
    """Writes a 3,000-frame recording of a chain past its warning limit. Returns the line file."""
    tables = f'[camera]\nsource = "frames"\nfps = {fps}\n[limits]\nhold_s = 0.2\n'
    file, chain = create_line_and_chain(directory, 1024, tables, elongation_pct=1.7)
    (directory / "frames").mkdir()
    for number in range(3000):
        frame_file = directory / f"frames/{number}.bmp"
        # Two laps are rendered, so that no image repeats soon enough to count as a frozen camera.
        if number < 72:
            cv2.imwrite(frame_file, chain.render_at_travel(number / 3).image)
        else:
            frame_file.hardlink_to(directory / f"frames/{number % 72}.bmp")
    return file


def write_line_variant(file, name, old="", new=""):
    """Writes a copy of the line file `file` with the stem `name`, and returns its path.

    `old` is replaced by `new`. If `old` is empty, `new` is appended.
    """
    text = file.read_text()
    assert old in text
    variant_file = file.with_stem(name)
    variant_file.write_text(text.replace(old, new) if old else text + new)
    return variant_file
