"""Stores raw frames as a directory of images and a CSV table of frame numbers and timestamps."""

import csv
import math
from pathlib import Path

from camera.errors import InputError
from camera.frame import Frame
from camera.sources.images import encode_image

TIMES_FILENAME = "times.csv"
_COLUMNS = "file", "number", "seconds"


def write_frame(directory: Path, frame: Frame) -> None:
    """Appends `frame` to `directory`, which remains readable after a crash at any point."""
    name = f"{frame.number:09d}.bmp"
    timestamp_s = frame.arrived_s if frame.timestamp_s is None else frame.timestamp_s
    with (directory / TIMES_FILENAME).open("a", newline="") as table:
        writer = csv.writer(table)
        if not table.tell():
            writer.writerow(_COLUMNS)
        writer.writerow((name, frame.number, timestamp_s))
    temporary_file = directory / ".draft"
    temporary_file.write_bytes(encode_image(frame.image, ".bmp"))
    temporary_file.replace(directory / name)


def read_times(directory: Path, files: list[Path]) -> list[tuple[int, float | None]]:
    """Returns the frame number and timestamp in seconds of each of `files`.

    If `directory` has no table, the files are numbered from 0 and their timestamps are None.
    """
    if not (table := directory / TIMES_FILENAME).exists():
        return [(number, None) for number in range(len(files))]
    try:
        rows = csv.DictReader(table.read_text("utf-8-sig").splitlines())
        times_by_name = {row["file"]: (int(row["number"]), float(row["seconds"])) for row in rows}
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise InputError(
            f"{table} must be UTF-8 text with the columns {','.join(_COLUMNS)}, and a number in the last two"
        ) from error
    for file in files:
        if file.name not in times_by_name or not math.isfinite(times_by_name[file.name][1]):
            raise InputError(f"{table} has no time for {file.name}")
    return [times_by_name[file.name] for file in files]
