"""Starts and ends acceptance runs, and builds or loads their reports."""

from datetime import UTC, datetime
from itertools import pairwise

import numpy as np

from service.config.changes import Changed, Settings, to_changed_items
from service.errors import ConflictError
from service.geometry.types import Floats
from service.runtime.acceptance import gauge, witness
from service.runtime.acceptance.report import Acceptance, Check, Reading, RunState, WitnessedTest
from service.runtime.acceptance.settings import list_relevant_changes
from service.runtime.history import Stored
from service.runtime.line import Line
from service.runtime.queries import list_alarms
from service.runtime.work_log import list_withdrawn_ids, list_work
from service.storage.records import AuditEntry, Window

VOIDING_WORK = "replaced", "removed", "new_chain"
_STARTED = "acceptance_started"
_WITNESSED = "acceptance_witnessed"
_ENDED = "acceptance_ended"
_CHANGED = "setting_changed"
_MAX_ENTRIES = 5000


def start_run(line: Line, laps: int, actor: str) -> Stored[AuditEntry]:
    """Starts a run. One that is still open is stored as abandoned."""
    with line.work_lock:
        if (report := find_latest_report(line)) and not report.ended:
            _store_report(line, report.model_copy(update={"abandoned": True}), actor)
        facts = {"laps": laps, "settings": line.config.settings}
        return line.write_audit_entry(actor, _STARTED, f"over {laps} laps", facts=facts)


def record_witness(
    line: Line, name: WitnessedTest, event_id: int | None, passed: bool | None, actor: str
) -> Stored[AuditEntry]:
    """Records the PLC's reaction to one event. It replaces an earlier answer to that event."""
    check = next(check for check in _get_open_report(line).checks if check.name == name)
    detail, facts = witness.describe_answer(check, event_id, passed)
    return line.write_audit_entry(actor, _WITNESSED, detail, facts=facts)


def end_run(line: Line, actor: str) -> Stored[AuditEntry]:
    """Stores the final report, because its laps will be thinned out. An open check fails it."""
    with line.work_lock:
        return _store_report(line, _get_open_report(line), actor)


def find_latest_report(line: Line) -> Acceptance | None:
    """Returns the report of the current run, or else of the last one."""
    return next(iter(list_reports(line, entry_count=2)), None)


def list_reports(line: Line, entry_count: int = _MAX_ENTRIES) -> list[Acceptance]:
    """Returns the reports that the last `entry_count` starts and ends give, newest first."""
    entries = line.records.list_audit_entries(Window(entry_count), (_STARTED, _ENDED))
    is_open = bool(entries) and entries[0].action == _STARTED
    reports = [_build_report(line, entries[0])] if is_open else []
    withdrawn_ids = set(list_withdrawn_ids(line))
    return reports + [
        _load_report(previous, entry, line.config.settings, withdrawn_ids)
        for entry, previous in pairwise(entries)
        if entry.action == _ENDED
    ]


def get_line_state(reports: list[Acceptance]) -> RunState | None:
    """Returns the state of the newest finished run, which holds until another one is finished."""
    finished = (report for report in reports if report.ended and not report.abandoned)
    report = next(finished, reports[0] if reports else None)
    return report.state if report else None


def _get_open_report(line: Line) -> Acceptance:
    if (report := find_latest_report(line)) is None or report.ended:
        raise ConflictError("no acceptance run is under way")
    return report


def _store_report(line: Line, report: Acceptance, actor: str) -> Stored[AuditEntry]:
    passed = bool(report.passed) and not report.abandoned
    final = {"ended": datetime.now(UTC), "ended_by": actor, "passed": passed}
    facts = report.model_copy(update=final).model_dump(mode="json", exclude={"state"})
    detail = "abandoned" if report.abandoned else "passed" if passed else "failed"
    return line.write_audit_entry(actor, _ENDED, detail, facts=facts)


def _load_report(
    start: AuditEntry, end: AuditEntry, settings: Settings, withdrawn_ids: set[int]
) -> Acceptance:
    """Returns the report that `end` has stored, marked with what has changed since."""
    facts = end.facts or {}
    report = Acceptance.model_validate({"id": start.id} | facts)
    if not report.void:
        report.changes = to_changed_items(list_relevant_changes(report.settings, settings))
    if withdrawn_ids.intersection(entry.id for entry in report.calipers):
        report.doubts.append("one of its caliper readings has been withdrawn")
    if "readings" not in facts:  # release 0.2 stored it, and checked only the mean difference
        report.readings = gauge.list_readings(report.calipers, report.settings)
        if report.passed and not all(reading.passed for reading in report.readings):
            report.doubts.append("a caliper reading is outside the limit, and only the mean is not")
    return report


def _build_report(line: Line, start: AuditEntry) -> Acceptance:
    facts = start.facts or {}
    window = Window(_MAX_ENTRIES, since=start.time)
    scale_entries = line.records.list_audit_entries(window, gauge.SCALE_ACTIONS)
    readings = gauge.list_readings(scale_entries, facts["settings"])
    counted_ids = {reading.entry for reading in readings if reading.passed is not None}
    answers = line.records.list_audit_entries(window, (_WITNESSED,))
    bit_tests = line.records.list_audit_entries(window, ("test_finished",))
    blind_events = witness.list_blind_events(list_alarms(line, window))
    checks = [
        *_evaluate_gauge(line, start, readings),
        witness.evaluate_test("blind", blind_events, answers),
        witness.evaluate_test("bits", witness.list_bit_events(bit_tests), answers),
    ]
    changes = list(filter(_voids_run, list_work(line, window, (_CHANGED, *VOIDING_WORK))))
    outcomes = {check.passed for check in checks}
    return Acceptance(
        id=start.id,
        started=start.time,
        started_by=start.actor,
        simulated=line.config.simulated,
        settings=facts["settings"],
        void=f"the line has changed since the start: {changes[-1].detail}" if changes else None,
        passed=False if changes or False in outcomes else None if None in outcomes else True,
        changes=[
            Changed.model_validate(entry.facts)
            for entry in changes[::-1]
            if entry.action == _CHANGED
        ],
        checks=checks,
        calipers=[entry for entry in scale_entries if entry.id in counted_ids],
        readings=readings,
    )


def _evaluate_gauge(line: Line, start: AuditEntry, readings: list[Reading]) -> list[Check]:
    facts = start.facts or {}
    # The first laps, so that a run cannot pass by waiting for better ones.
    laps = line.laps.list_laps(Window(10**6, since=start.time))[::-1][: facts["laps"]]
    lengths_mm: Floats = np.zeros((0, 0))
    if len(laps) == facts["laps"]:
        lengths_mm = line.laps.get_link_lengths([lap.id for lap in laps])
    return gauge.evaluate_gauge(facts["settings"], facts["laps"], laps, lengths_mm, readings)


def _voids_run(entry: AuditEntry) -> bool:
    if entry.action in VOIDING_WORK:
        return True
    facts = entry.facts or {}
    key = facts["setting"]
    return bool(list_relevant_changes({key: facts["old"]}, {key: facts["new"]}))
