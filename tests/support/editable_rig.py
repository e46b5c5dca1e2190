"""A rig whose line has a file, so that its settings can be changed as on a served line."""

import numpy as np

from service.config.calibration import save_calibration
from service.config.line import load_line
from service.geometry.problems import ProblemKind
from tests.support.rig import FPS, Rig, create_worn_spacings

LINK_COUNT = 20
BLIND_S = 2
# No worker runs, so the source is never opened.
_LINE_FILE = f"""\
[chain]
kind = "roller"
pitch_mm = 100
links = {LINK_COUNT}
max_speed_mm_s = 400

[calibration]
file = "calibration.json"

[camera]
source = "/dev/video0"

[limits]
blind_s = {BLIND_S}
hold_s = 0.2
"""


def create_editable_rig(directory, wear_pct=0.8):
    """Pass the same `directory` to the station."""
    spacings = create_worn_spacings(LINK_COUNT, wear_pct, np.random.default_rng(1), "roller", 0.05)
    rig = Rig(spacings, marks=1)
    save_calibration(directory / "calibration.json", rig.line.calibrated)
    (directory / "rig.toml").write_text(_LINE_FILE)
    rig.line = load_line(directory / "rig.toml")
    return rig


def measure_chain(rig, error_pct=0.0):
    """Returns the fields of a caliper reading of the whole chain that is `error_pct` too long."""
    length_mm = rig.true_spacings.sum() + error_pct * LINK_COUNT
    return {"pitches": LINK_COUNT, "mm": round(float(length_mm), 2)}


def cover_lens(station):
    """Covers the lens of the stationary chain until the fault rises, and then lets it end."""
    station.rig.covered = ProblemKind.DARK
    station.run_frames(2 * BLIND_S * FPS, 0.0)
    assert station.list_alarms("cannot_see")
    station.rig.covered = None
    station.run_laps(1)
    assert not station.list_alarms("cannot_see")
