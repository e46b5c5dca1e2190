"""Operators' and PLCs' commands. Pass a function of this module to `Line.execute_command`."""

import time
from datetime import UTC, datetime

from service.alarms.lifecycle import Alarm, AlarmChange
from service.errors import ConflictError
from service.runtime.bit_test import BitTest
from service.runtime.history import Stored
from service.runtime.line import Line
from service.runtime.runner import LineRunner


def acknowledge_alarm(runner: LineRunner, alarm: Alarm, actor: str, comment: str) -> Stored[Alarm]:
    """Only the first acknowledgement counts. A later one just records its `comment`."""
    alarm = runner.alarms.recent.get(alarm.id, alarm)
    if change := runner.alarms.acknowledge_alarm(alarm, actor, comment, datetime.now(UTC)):
        return _store_change(runner, change)
    if not comment:
        return alarm, runner.history.submit_barrier()
    _, stored = runner.history.write_audit_entry(
        actor, "commented", alarm.message, comment, alarm_id=alarm.id
    )
    return alarm, stored


def acknowledge_all_alarms(runner: LineRunner, actor: str) -> None:
    for alarm in runner.alarms.current:
        acknowledge_alarm(runner, alarm, actor, "")


def shelve_alarm(
    runner: LineRunner, alarm: Alarm, end_time: datetime | None, actor: str, comment: str
) -> Stored[Alarm]:
    """An `end_time` of None unshelves the alarm."""
    alarm = runner.alarms.recent.get(alarm.id, alarm)
    return _store_change(runner, runner.alarms.shelve_alarm(alarm, end_time, actor, comment))


def apply_index_pulse(runner: LineRunner, received_s: float, actor: str) -> bool:
    """Returns whether a pulse at the monotonic time `received_s` agrees with the link count."""
    fits, is_first = runner.pipeline.apply_index_pulse(received_s)
    if is_first:
        runner.history.write_audit_entry(
            actor, "indexed", "the index pulse has been placed on the chain"
        )
    return fits


def start_bit_test(runner: LineRunner, step_s: float, actor: str) -> None:
    if runner.bit_test or runner.has_alarm_or_fault:
        raise ConflictError("the test mode cannot begin during another, an alarm or a fault")
    runner.history.write_audit_entry(actor, "test_started", f"each bit is forced for {step_s:g} s")
    runner.bit_test = BitTest(time.monotonic(), step_s)


def stop_bit_test(runner: LineRunner, actor: str) -> None:
    runner.end_bit_test(actor, "test_stopped", "the test mode is ended early")


def _store_change(runner: LineRunner, change: AlarmChange) -> Stored[Alarm]:
    runner.feed.publish_event("alarm", change.alarm)
    return change.alarm, runner.history.write_alarm_change(change)


class LineInputs:
    """Implements the protocols' `Inputs` for one line."""

    def __init__(self, line: Line) -> None:
        self._line = line

    def acknowledge_alarm(self, alarm: Alarm, actor: str, comment: str) -> None:
        self._line.execute_command(acknowledge_alarm, alarm, actor, comment)

    def acknowledge_all(self, actor: str) -> None:
        self._line.execute_command(acknowledge_all_alarms, actor)

    def apply_index_pulse(self, actor: str) -> bool:
        return self._line.execute_command(apply_index_pulse, time.monotonic(), actor)

    def set_running(self, running: bool) -> None:
        self._line.set_running(running)
