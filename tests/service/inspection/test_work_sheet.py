"""Doing what the work sheet says clears every alarm in one stop."""

from contextlib import closing

import numpy as np

from tests.support.local_station import LocalStation
from tests.support.rig import PITCH, Rig


def test_one_stop_clears_the_alarms_of_separate_stretches(tmp_path):
    # The third stretch is within the limit, but the deadband would hold the alarm on it.
    wear_pct = np.ravel([[0.3] * 6 + [worn] * 12 + [0.3] * 8 for worn in (2.4, 2.3, 1.98)])
    spacings = PITCH * (1 + 2 * (np.arange(len(wear_pct)) % 2) * wear_pct / 100)
    rig = Rig(spacings, marks=1, eccentricity=0.05)
    with closing(LocalStation(rig, tmp_path)) as station:
        station.run_laps(1.6)
        assert "alarm" in {alarm.severity for alarm in station.list_alarms("section_wear")}
        sheet = station.get_json("work-sheet")
        assert (sheet["whole_chain"], len(sheet["pieces"])) == (None, 3)

        rig.pipeline = station.line.execute_command(lambda runner: runner.pipeline)
        ends = [(piece["first"], piece["last"]) for piece in sheet["pieces"]]
        true_firsts = [min(map(rig.get_true_link, pair)) for pair in ends]
        for piece, true_first in zip(sheet["pieces"], true_firsts, strict=True):
            rig.replace_links(true_first, piece["links"], piece["links"])
            station.record_work("replaced", first=piece["first"], links=piece["links"])
        assert sum(piece["links"] for piece in sheet["pieces"]) == 3 * 13
        assert rig.spacings.max() < 1.01 * PITCH

        alarm_ids = {alarm["id"] for alarm in station.get_items("alarms")}
        station.run_laps(0.1)
        assert station.list_alarms() == []
        station.run_laps(1)
        assert {alarm["id"] for alarm in station.get_items("alarms")} == alarm_ids
        after = station.get_json("work-sheet")
        assert after["pieces"] == []
        assert abs(sheet["after_pct"] - after["elongation_pct"]) < 0.1
