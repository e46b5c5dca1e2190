"""Random work, withdrawals, laps, kills, database outages and restores on a real line.

The chain's true links have serial numbers, and two of them are worn past the joint limit. Work is
either done and recorded, or only recorded. Once the wrong entries are withdrawn, in any order, the
line has to show the true chain, with every lap of each link's history.
"""

import shutil
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_allclose

from service.storage.backup import create_backup, restore_backup
from tests.support.local_station import LocalStation
from tests.support.rig import PITCH, Rig, create_worn_spacings
from tests.support.serving import wait_until

_LINK_COUNT = 20
_BAD_LINKS = 5, 13
_LENGTH_TOLERANCE_MM = 1.0  # an inner link is 2 mm longer than an outer one, and a bad one 7 more
_WRONG_WORK = {
    "new_chain": {"kind": "new_chain"},
    "replaced": {"kind": "replaced", "links": 3},
    "removed": {"kind": "removed", "links": 2},
    "lengthened": {"kind": "replaced", "links": 1, "new_links": 3},
    "unplaced": {"kind": "replaced", "links": 2},
    "caliper": {"kind": "caliper", "pitches": 10, "mm": 10.12 * PITCH},
    "camera_checked": {"kind": "camera_checked"},
}
_RESIZING = "removed", "lengthened"  # after these, the line measures a chain that does not exist


@dataclass
class _Model:
    """What the entries that the line has answered must lead to."""

    entries: dict[int, str] = field(default_factory=dict)  # the surviving ones' kinds, by ID
    wrong: dict[int, str] = field(default_factory=dict)  # keys of `_WRONG_WORK`, by ID
    first_serial: int = 0  # of the true link that is link 0
    link_ids: dict[int, int] = field(default_factory=dict)  # by the true link's serial number
    lap_ids: set[int] = field(default_factory=set)


class WorkLogMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self._directory = Path(tempfile.mkdtemp())
        self.station = None
        self.model = _Model()
        self._backup = None  # the model and the true chain that `backup.db` belongs to

    @initialize(seed=st.integers(0, 99), name=st.sampled_from(list(_WRONG_WORK)))
    def start_line(self, seed, name):
        spacings = create_worn_spacings(_LINK_COUNT, 0.7, np.random.default_rng(seed))
        spacings[list(_BAD_LINKS)] += 7
        self.rig = Rig(spacings, seed, marks=1, eccentricity=0.0)
        self.station = LocalStation(self.rig, self._directory)
        self.station.run_laps(1.4)
        self.point_out_link()
        self._learn_link_ids()
        self.record_wrong_work(name, seed / 100)

    def has_wrong_work(self, *names):
        return any(name in names for name in self.model.wrong.values())

    def teardown(self):
        try:
            if self.station:
                self._check_final_state()
        finally:
            if self.station:
                self.station.close()
            shutil.rmtree(self._directory)

    @rule(lap_count=st.sampled_from([0.4, 1.2]))
    def run_laps(self, lap_count):
        self.station.run_laps(lap_count)
        self.model.lap_ids |= {lap["id"] for lap in self.station.get_items("laps")}

    @rule(name=st.sampled_from(list(_WRONG_WORK)), position=st.floats(0, 0.999))
    def record_wrong_work(self, name, position):
        fields = dict(_WRONG_WORK[name])
        if name in ("replaced", "removed", "lengthened"):
            fields["first"] = int(position * len(self.station.line.snapshot.chain.link_ids))
        self.model.wrong[self._record_work(**fields)] = name

    @precondition(lambda self: not self.has_wrong_work("new_chain", *_RESIZING))
    @rule(first=st.sampled_from([4, 8, 12]), new_count=st.sampled_from([3, 5]))
    def replace_links(self, first, new_count):
        """True work, which spares link 0."""
        rig = self.rig
        if self.model.first_serial in rig.serials[first : first + 3]:
            return
        number = (first - self._get_first_index()) % len(rig.spacings)
        previous_ids = set(self.station.line.snapshot.chain.link_ids.tolist())
        self._record_work("replaced", first=number, links=3, new_links=new_count)
        rig.replace_links(first, 3, new_count)
        link_ids = self.station.line.snapshot.chain.link_ids.tolist()
        new_ids = [link_id for link_id in link_ids if link_id not in previous_ids]
        self.model.link_ids |= zip(rig.serials[first:].tolist(), new_ids, strict=False)
        self._backup = None  # a backup from before it would not know of the work

    @precondition(lambda self: not self.has_wrong_work(*_RESIZING))
    @rule()
    def record_reading(self):
        rig = self.rig
        self._record_work("caliper", pitches=len(rig.spacings), mm=rig.true_spacings.sum())

    @precondition(lambda self: not self.has_wrong_work(*_RESIZING))
    @rule()
    def point_out_link(self):
        self.station.run_laps(0.4)
        if self.station.line.snapshot.chain.uncertainty_reason is None:
            self.model.first_serial = int(self.rig.serials[self.station.mark_link()])

    @precondition(lambda self: self.model.wrong)
    @rule(data=st.data())
    def withdraw_wrong_work(self, data):
        self._withdraw_work(data.draw(st.sampled_from(sorted(self.model.wrong))))

    @rule()
    def kill_service(self):
        self.station.kill_service()
        self.station.start_service()

    @rule(is_killed=st.booleans(), lap_count=st.sampled_from([0.3, 1.1]))
    def fail_database(self, is_killed, lap_count=0.3):
        station = self.station
        station.is_outage = True
        wait_until(lambda: station.line.store_problem)
        assert station.send_request("POST", "maintenance", {"kind": "new_chain"}).status_code == 503
        for entry_id in self.model.wrong:
            assert station.send_request("DELETE", f"maintenance/{entry_id}").status_code == 503
        stored_count = len(station.get_items("laps")) - station.line.snapshot.lap_count
        station.run_laps(lap_count)
        expected_count = stored_count + station.line.snapshot.lap_count
        if is_killed:
            self.kill_service()
        station.is_outage = False
        laps = station.get_items("laps")
        assert len(laps) == expected_count
        self.model.lap_ids |= {lap["id"] for lap in laps}

    @rule()
    def back_up_or_restore(self):
        path = self._directory / "backup.db"
        data_directory = self._directory / "data"
        if self._backup is None:
            path.unlink(missing_ok=True)
            self.station.wait_for_writes()
            create_backup(data_directory, path)
            self._backup = deepcopy(self.model)
        else:
            self.station.stop_service()
            restore_backup(path, data_directory)
            self.station.start_service()
            self.model = deepcopy(self._backup)

    @invariant()
    def check_entries_and_chain_number(self):
        listed = {entry["id"]: entry["action"] for entry in self.station.get_items("maintenance")}
        assert listed == self.model.entries
        chain = self.station.line.snapshot.chain
        assert chain.chain_number == 1 + list(listed.values()).count("new_chain")
        assert set(chain.awaited_repairs) <= set(listed)

    def _check_final_state(self):
        station = self.station
        rig = self.rig
        for entry_id in rig.rng.permutation(sorted(self.model.wrong)).tolist():
            self._withdraw_work(entry_id)
        self.check_entries_and_chain_number()
        order = np.roll(np.arange(len(rig.spacings)), -self._get_first_index())
        serials = rig.serials[order].tolist()
        chain = station.line.snapshot.chain
        assert chain.origin == "mark"
        assert chain.link_ids.tolist() == [self.model.link_ids[serial] for serial in serials]
        bad_links = {number for number, serial in enumerate(serials) if serial in _BAD_LINKS}
        assert bad_links <= {alarm.link for alarm in station.list_alarms("joint_wear")}
        laps = station.get_items("laps")
        assert self.model.lap_ids <= {lap["id"] for lap in laps}
        assert {lap["chain"] for lap in laps} <= {1}
        assert np.all(np.diff([lap["distance_m"] for lap in laps]) < 0)
        for number in bad_links:
            lengths_mm = [lap["pitch_mm"] for lap in station.get_items(f"links/{number}/history")]
            true_mm = rig.true_spacings[order[number]]
            assert_allclose(lengths_mm, true_mm, atol=_LENGTH_TOLERANCE_MM)

        station.run_laps(1.3)
        lengths_mm = [link["pitch_mm"] for link in station.get_items("links")]
        assert_allclose(lengths_mm, rig.true_spacings[order], atol=_LENGTH_TOLERANCE_MM)
        wear_pct = station.line.snapshot.chain.wear.elongation_pct
        assert wear_pct == pytest.approx(rig.true_pct, abs=0.15)
        assert {alarm.link for alarm in station.list_alarms("joint_wear")} - {None} == bad_links

    def _record_work(self, kind, **fields):
        entry_id = self.station.record_work(kind, **fields)
        self.model.entries[entry_id] = kind
        return entry_id

    def _withdraw_work(self, entry_id):
        self.station.withdraw_work(entry_id)
        del self.model.entries[entry_id], self.model.wrong[entry_id]

    def _get_first_index(self):
        return self.rig.serials.tolist().index(self.model.first_serial)

    def _learn_link_ids(self):
        serials = np.roll(self.rig.serials, -self._get_first_index()).tolist()
        link_ids = self.station.line.snapshot.chain.link_ids.tolist()
        self.model.link_ids = dict(zip(serials, link_ids, strict=True))
