"""The stored form of a line's state, and a data directory that release 0.2.0 wrote."""

import io
import json
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from service.errors import SetupError
from service.maintenance.work import Baseline
from service.runtime.history import HistoryWriter
from service.storage.checkpoints import decode_state, encode_state
from service.storage.records import RecordRepository, Window
from service.storage.store import open_store
from tests.support.rig import Rig, create_worn_spacings

ARCHIVE = Path(__file__).parents[2] / "support/stored/data-0.2.0.zip"


@pytest.fixture
def store(tmp_path):
    """Twelve laps of a 40-link chain with a worn joint at link 0. Every stored key is in use."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    with open_store(tmp_path) as store:
        yield store


def unpack_state(data):
    arrays = dict(np.load(io.BytesIO(data)))
    document = json.loads(arrays.pop("text").item())
    return document, {name: (array.dtype, array.tobytes()) for name, array in arrays.items()}


def test_a_released_state_keeps_its_links_and_its_wear(store):
    released = RecordRepository(store.database, "line").load_checkpoint()
    document, arrays = unpack_state(released)
    migrated, migrated_arrays = unpack_state(encode_state(state := decode_state(released)))
    assert arrays.items() <= migrated_arrays.items()
    converted = {"laps_pct", "peak_pct", "last_lap"}
    assert all(
        migrated[key] == document[key] for key in document.keys() & migrated.keys() - converted
    )
    baseline_pct = document["baseline_pct"]
    assert state.wear.peak_pct - baseline_pct == pytest.approx(document["peak_pct"])
    assert [check.shortfall_pct for check in state.scale.checks.values()] == [baseline_pct]
    assert state.scale.outer_links.correction_pct == document["ruler_first_pct"]


@pytest.mark.parametrize("kind", ["roller", "offset"])
def test_the_scale_s_evidence_survives_a_restart(kind):
    rig = Rig(create_worn_spacings(16, 0.1, np.random.default_rng(1), kind), marks=1, kind=kind)
    rig.run_chain(30, 0.4)
    rig.apply_work(Baseline(kind="baseline"))
    rig.knock_camera(1.005)
    rig.run_chain(15, 0.4)
    assert repr(decode_state(encode_state(rig.state)).scale) == repr(rig.state.scale)


def test_every_attribute_of_the_state_is_stored(store):
    state = decode_state(RecordRepository(store.database, "line").load_checkpoint())
    for component in state.wear, state.view, state.usage, state.surface, state.maps:
        defaults = type(component)()
        for field in fields(component):
            assert repr(getattr(component, field.name)) != repr(getattr(defaults, field.name))


def test_a_line_of_release_0_2_goes_on_with_its_links_laps_and_alarms(store):
    rig = Rig(
        create_worn_spacings(40, 1.2, np.random.default_rng(1)),
        marks=1,
        run_px=[1024.0, 1024.0],
        clearance=0,
        eccentricity=0,
    )
    rig.spacings[13] = 108
    history = HistoryWriter(replace(rig.line, id="line"), store)
    rig.state, rig.alarms = history.checkpoint, history.create_alarm_manager()
    alarm_ids = [alarm.id for alarm in rig.alarms.current]
    assert len(history.laps.get_link_history(0, Window())[0]) == 2
    assert history.work_states.load_log(0)[0].state.usage.chain_number == 2

    rig.restart_line()
    rig.run_chain(45, 0.4)
    assert [rig.get_true_link(number) for number in (0, 1)] == [13, 14]
    assert [(alarm.id, alarm.link) for alarm in rig.list_active_alarms("joint_wear")] == [
        (alarm_ids[0], 0)
    ]
    assert rig.pipeline.wear.elongation_pct == pytest.approx(1.3, abs=0.05)


def test_a_state_of_a_later_version_is_refused():
    np.savez(file := io.BytesIO(), text=np.array(json.dumps({"version": 3})))
    with pytest.raises(SetupError, match="upgrade pinpitch"):
        decode_state(file.getvalue())
