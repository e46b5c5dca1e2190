"""Every query on a chain of 20,000 links with five years of laps and a million faults."""

import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np

from service.cli.demo_line import write_line_file
from service.config.line import load_line
from service.runtime.history import HistoryWriter
from service.storage import schema
from service.storage.store import open_store
from service.tracking.survey import WearEstimate
from service.tracking.update import Lap
from tests.support.serving import serve_line

LINK_COUNT = 20_000
DAY_COUNT = 5 * 365
FAULT_COUNT = 1_000_000  # one every half minute for a year, as a loose cable raises them
QUERIES = """
    plc survey links links?limit=100 links?format=csv links/12345/history?limit=5000
    laps laps?limit=5000 laps?limit=5000&format=csv trend forecast
    alarms alarms?limit=5000 alarms?since=2001-01-01&until=2002-01-01
    audit?limit=5000 audit?until=2002-01-01 maintenance replacements repeatability damage
"""


def write_history(line, data):
    """Stores two laps a day, and two an hour in the last month, with the normal downsampling."""
    rng = np.random.default_rng(0)
    now = datetime.now(UTC)
    relative_wear = 2 * (np.arange(LINK_COUNT) % 2) * rng.normal(1, 0.2, LINK_COUNT)
    with open_store(data) as store:
        history = HistoryWriter(line, store)
        history.checkpoint.maps.stated_links = LINK_COUNT
        record = history.checkpoint.chain_map
        record.reset_links(LINK_COUNT)
        for day in (
            *np.arange(0, DAY_COUNT - 30, 0.5),
            *np.arange(DAY_COUNT - 30, DAY_COUNT, 1 / 48),
        ):
            wear = 0.1 + 1.4 * day / DAY_COUNT + rng.normal(0, 0.01)
            timestamp = now - timedelta(days=DAY_COUNT - day)
            record.current_values["mm"] = (
                100 + wear * relative_wear + rng.normal(0, 0.05, LINK_COUNT)
            )
            record.current_values["u_mm"] = 0.1
            record.current_values["samples"] = 20
            lap = Lap(record.ids, record.end_lap())
            history.write_lap(lap, WearEstimate(wear, 0.05), timestamp)
            history.submit_barrier().result()
        store.database.submit_write(partial(add_faults, line=line.store_key, end=now)).result()


def add_faults(connection, line, end):
    for first in range(1, FAULT_COUNT, 10_000):
        alarms = []
        entries = []
        for alarm_id in range(first, first + 10_000):
            timestamp = end - timedelta(seconds=30 * (FAULT_COUNT - alarm_id))
            fault = {"kind": "cannot_see", "severity": "fault", "message": "no frames are coming"}
            alarms.append(
                {"id": alarm_id, "raised_at": timestamp, "cleared_at": timestamp, **fault}
            )
            entry = {
                "time": timestamp,
                "actor": "pinpitch",
                "alarm": alarm_id,
                "detail": fault["message"],
            }
            for step, action in enumerate(["raised", "cleared"]):
                entries.append(
                    {"id": 2 * alarm_id + step, "action": action, "comment": "", **entry}
                )
        for table, rows in (schema.alarms, alarms), (schema.audit, entries):
            connection.execute(table.insert(), [row | {"line": line} for row in rows])


with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    file = write_line_file(
        directory, "line", 512, "roller", LINK_COUNT, '[camera]\nsource = "simulator"\nfps = 0.01\n'
    )
    write_history(load_line(file), directory / "data")
    print(f"{sum(path.stat().st_size for path in directory.glob('data/*')) >> 20} MB on disk")
    with serve_line(file, directory / "data") as service:
        time.sleep(3)
        for query in QUERIES.split():
            durations_s = [
                service.http.get(query).raise_for_status().elapsed.total_seconds() for _ in range(5)
            ]
            print(
                f"{query}: median {1e3 * np.median(durations_s):.0f} ms, worst {1e3 * max(durations_s):.0f} ms"
            )
