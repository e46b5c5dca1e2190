"""Line files for the protocol tests, which need a valid measurement but no high frame rate."""

import shutil
from pathlib import Path

from service.config.editing import save_changes
from service.config.line import load_line
from service.runtime.feed import Feed
from service.runtime.snapshot import Snapshot


def copy_line_file(path, directory, fps):
    """Copies the line file at `path` to `directory`, to replay the same frames at `fps`."""
    tables = load_line(path).file
    copy_path = shutil.copyfile(path, directory / path.name)
    changes = {
        "calibration.file": str(tables.calibration.file),
        "camera.source": str(tables.camera.source),
        "camera.fps": fps,
    }
    save_changes(copy_path, changes)
    return copy_path


def create_feed(*alarms):
    """Returns the feed of a line named `line` that has no worker, with these standing alarms."""
    config = load_line(Path(__file__).parents[2] / "support/stored/line.toml")
    return Feed(Snapshot(config, alarms=alarms))
