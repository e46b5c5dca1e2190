"""The signals' values, independent of the protocol that carries them."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.config.line_file import BayTable, MarkTable
from service.protocols import modbus
from service.rules.conditions import create_fault
from service.runtime.bit_test import STEPS, BitTest
from service.runtime.signals import ALARM_BITS, BOOLEANS, SIGNALS, Signals
from tests.support.rig import Rig


@pytest.mark.parametrize("direction", [1, -1])
def test_mark_is_set_while_the_worn_link_passes_the_sprayer(direction):
    rig = Rig([100, 102] * 20)
    worn_link = 11
    rig.spacings[worn_link] = 108
    rig.position = worn_link - 8 * direction
    file = rig.line.file.model_copy(update={"mark": MarkTable(distance_mm=1010)})
    rig.line = replace(rig.line, file=file)
    marked = []
    for _ in range(300):
        rig.process_frame(0.1 * direction)
        marked += [rig.position - 10 * direction] * rig.get_signals().mark
    assert (min(marked), max(marked)) == pytest.approx((worn_link, worn_link + 1), abs=0.2)


@pytest.mark.parametrize("direction", [1, -1])
def test_to_bay_mm_counts_down_to_the_arrival_of_the_worst_link(direction):
    rig = Rig([100, 102] * 20)
    rig.spacings[11] = 104
    rig.line = replace(
        rig.line, file=rig.line.file.model_copy(update={"bay": BayTable(distance_mm=1010)})
    )
    assert rig.get_signals().to_bay_mm == -1
    rig.run_chain(100 * direction)
    for _ in range(150):
        rig.process_frame(0.3 * direction)
        pitches = (direction * (11.5 - rig.position) + 10) % 40
        if 0.5 < pitches < 39.5:
            assert rig.get_signals().to_bay_mm == pytest.approx(101 * pitches, abs=15)


BITS = {name: st.integers(0, 1) for name in BOOLEANS}
WORDS = {"alarm_bits": st.integers(0, 2**16 - 1), "more_alarm_bits": st.integers(0, 31)}


@given(st.builds(Signals, **BITS, **WORDS), st.floats(0, 2 * len(STEPS)))
def test_the_test_mode_never_forces_a_signal_towards_healthy(actual, now_s):
    forced = BitTest(0.0, 1.0).apply_overrides(actual, now_s)
    for name in "ok", "permit", "valid", "identified":
        assert getattr(forced, name) <= getattr(actual, name)
    for name in "warning", "alarm", "fault", "alarm_bits", "more_alarm_bits":
        assert getattr(actual, name) & ~getattr(forced, name) == 0
    if actual.alarm or actual.fault or now_s >= len(STEPS):
        assert forced == actual


def test_the_test_mode_toggles_every_bit_once():
    rig = Rig([100, 102] * 20)
    rig.run_chain(100)
    actual = rig.get_signals().model_copy(update={"simulated": 0, "heartbeat": 7})
    toggled = []
    for step in range(len(STEPS)):
        forced = BitTest(0.0, 1.0).apply_overrides(actual, step + 0.5)
        assert (forced.test_step, forced.ne107) == (step + 1, 2)
        toggled += [
            item for item in set(forced) - set(actual) if item[0] not in ("test_step", "ne107")
        ]
    assert len(toggled) == len(set(toggled)) == len(STEPS) == len(BOOLEANS) + 1 + len(ALARM_BITS)


def test_a_fault_clears_ok_although_frames_are_valid_and_wear_is_known():
    rig = Rig([100, 102] * 20)
    rig.run_chain(10)
    assert rig.ok
    rig.alarms.update_alarms(
        [create_fault("cannot_store", "the disk is full")], set(), datetime.now(UTC)
    )
    signals = rig.get_signals()
    assert (signals.valid, signals.fault, signals.ok, signals.permit) == (1, 1, 0, 0)
    assert signals.elongation_bp == pytest.approx(100, abs=signals.u_bp)


def test_the_documented_register_table_matches_the_code():
    manual = (Path(__file__).parents[3] / "docs/plant.md").read_text()
    address = 2
    for name, signal in SIGNALS.items():
        unit = f" In {signal.unit}." if signal.unit else ""
        unknown = "" if signal.unknown is None else f" {signal.unknown} when unknown."
        description = f"{Signals.model_fields[name].description}{unit}{unknown}"
        assert (
            f"| {address} | {'DINT' if signal.wide else 'INT'} | `{name}` | {description} |"
            in manual
        )
        address += 1 + signal.wide
    assert f"| 0 | INT | map version | {modbus.MAP_VERSION}. |" in manual
    assert f"| 1 | INT | test | Always {modbus.TEST_INTEGER}. |" in manual
    assert f"| {modbus.TEST_FLOAT_REGISTER} | REAL | test | Always {modbus.TEST_FLOAT}" in manual
    assert f"| {modbus.ACKNOWLEDGE_REGISTER} | INT | acknowledge |" in manual
    assert f"| {modbus.INDEX_PULSE_REGISTER} | INT | index pulse |" in manual
