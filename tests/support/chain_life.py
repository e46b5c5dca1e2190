"""Takes a `ServedStation` through the states of a chain's life, in the order of `STAGES`."""

import numpy as np

from service.geometry.problems import ProblemKind
from service.storage.schema import laps
from tests.support.rig import PITCH, Rig

LINK_COUNT = 24
WORN_LINK = 11  # among the rig's links
_LAP_INTERVAL_S = 15 * 86_400


def create_new_rig():
    return Rig(np.full(LINK_COUNT, PITCH), marks=1, eccentricity=0.02, clearance=0.1)


def wear_chain(station, wear_pct, lap_count):
    """Wears every joint evenly to `wear_pct`, a little on each of `lap_count` laps."""
    inner_mm = station.rig.spacings[1::2]
    for mm in np.linspace(inner_mm, PITCH * (1 + 2 * wear_pct / 100), lap_count + 1)[1:]:
        inner_mm[:] = mm
        station.run_laps(1)


def spread_laps(station):
    """Dates the stored laps back, one `_LAP_INTERVAL_S` apart."""
    newest_id = station.service.get("laps")["items"][0]["id"]
    statement = f"UPDATE {laps.name} SET time = time - ({newest_id} - id) * {_LAP_INTERVAL_S}"
    station.store.database.submit_write(lambda database: database.exec_driver_sql(statement))
    station.wait_for_writes()


def record_work(station, kind, **fields):
    station.service.post("maintenance", {"kind": kind, **fields}).raise_for_status()


def fit_new_chain(station):
    station.run_laps(2.2)
    record_work(station, "baseline")
    station.run_laps(0.2)


def cover_lens(station):
    station.rig.covered = ProblemKind.DARK
    station.run_frames(120, 0.0)


def wear_to_warning(station):
    station.rig.covered = None
    wear_chain(station, 1.6, 12)
    station.run_laps(1.6)
    spread_laps(station)


def break_joint(station):
    station.rig.spacings[WORN_LINK] = 1.08 * PITCH
    station.run_laps(1.7)


def replace_pieces(station):
    """Does what the work sheet says, and lets the new links pass."""
    (piece,) = station.service.get("work-sheet")["pieces"]
    station.get_link_number(WORN_LINK)
    rig = station.rig
    true_first = min(map(rig.get_true_link, (piece["first"], piece["last"])))
    rig.replace_links(true_first, piece["links"], piece["links"])
    record_work(station, "replaced", first=piece["first"], links=piece["links"])
    station.run_laps(1.7)


def wear_past_limit(station):
    station.acknowledge_alarms()
    wear_chain(station, 2.1, 3)
    station.run_laps(1.6)


STAGES = {
    "new": fit_new_chain,
    "unseen": cover_lens,
    "warning": wear_to_warning,
    "broken joint": break_joint,
    "just repaired": replace_pieces,
    "past its limit": wear_past_limit,
}
