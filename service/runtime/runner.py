"""A line's mutable state and its processing step. Only the line's thread uses this module."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import get_args

from models.runtime.backends import find_missing_cuda_dependency
from service.alarms.lifecycle import Alarm, AlarmChange
from service.config.changes import SettingChange
from service.config.line import LineConfig
from service.geometry.types import Ints
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import ExternalInputs, InspectionPipeline
from service.inspection.withdrawal import Withdrawal
from service.rules.conditions import WearKind
from service.rules.frame_summary import FrameSummary
from service.runtime.bit_test import BitTest
from service.runtime.evidence import Evidence
from service.runtime.feed import Feed
from service.runtime.history import SYSTEM_ACTOR, HistoryWriter
from service.runtime.planner import Planner
from service.runtime.shared_worker import Worker
from service.runtime.snapshot import Snapshot
from service.runtime.status import WorkerStatus
from service.runtime.surface_inspection import SurfaceInspection
from service.runtime.twin import TwinComparator
from service.runtime.worker.process import Report
from service.runtime.worker_statistics import add_report, add_timings
from service.storage import checkpoints
from service.storage.laps import Baseline
from service.storage.store import Store
from service.storage.work_states import PriorState
from service.tracking.update import Lap, TrackUpdate

# The time for the first frame to arrive before that is a fault.
_CPU_START_TIMEOUT_S = 15.0
_GPU_START_TIMEOUT_S = 90.0  # a GPU is first validated against the CPU
# A wrong scale raises these, and otherwise only new readings would end them.
_CALIBRATION_KINDS = "slack_chain", "section_wear"


class LineRunner:
    """Owns the pipeline, the alarms and the history writer, and publishes to `feed`."""

    def __init__(
        self, config: LineConfig, store: Store, worker: Worker, feeds: dict[str, Feed]
    ) -> None:
        """Adds its feed to `feeds`, in which twin strands look each other up."""
        self.config = config
        self.history = HistoryWriter(config, store)
        self.alarms = self.history.create_alarm_manager()
        has_gpu = config.file.model.device != "cpu" and find_missing_cuda_dependency() is None
        prior = self.capture_state()
        self.reset_pipeline(_GPU_START_TIMEOUT_S if has_gpu else _CPU_START_TIMEOUT_S)
        self.history.apply_config(config, SYSTEM_ACTOR, prior)
        self.bit_test: BitTest | None = None
        self._worker = worker
        self._worker_status = WorkerStatus()
        self._evidence = Evidence(worker, self.history.records, store.database, self.history.spool)
        self._surface = SurfaceInspection(worker)
        self.planner = Planner(self.history.laps)
        self._twin = TwinComparator(feeds)
        self._last_lap: Lap | None = None
        self._lap_count = 0
        self._resumed_ids = set[int]()  # of alarms that keep their evidence if they rise again
        self._alarm_changes = list[AlarmChange]()  # of a command, for the next step to store
        self._link_ids: Ints | None = None  # at the last `_prune_removed_links`
        self.feed = feeds[config.id] = Feed(Snapshot(config))
        self._publish_snapshot()

    def process_report(self, report: Report | None) -> None:
        """The line's step: receive, inspect, store, publish. None only advances the timers."""
        if prior := self.history.end_transaction():
            self._roll_back(prior)
        now_s = time.monotonic()
        report = report if report and self._is_current(report) else None
        stage_ends_s = list[float]()
        _, update, alarm_changes = self.pipeline.process_frame(
            self._receive_inputs(report, now_s),
            now_s,
            datetime.now(UTC),
            self._get_external_inputs(),
            report.arrived_s if report else None,
            lambda: stage_ends_s.append(time.monotonic()),
        )
        self._prune_removed_links()
        self._store_outcome(update, self._alarm_changes + alarm_changes)
        self._alarm_changes = []
        self._update_bit_test(now_s)
        if report and report.measured:
            self._worker_status = add_timings(self._worker_status, report, now_s, *stage_ends_s)
            self._inspect_center_link(report.frame_number)
        self._publish_snapshot()

    @property
    def has_alarm_or_fault(self) -> bool:
        return any(alarm.severity != "warning" for alarm in self.alarms.current)

    def apply_config(
        self, config: LineConfig, actor: str, worker_continues: bool
    ) -> list[SettingChange]:
        """Applies `config`. `permit` is unaffected unless the worker process has to restart."""
        is_same_geometry = config.geometry == self.config.geometry
        prior = self.capture_state()
        self.config = config
        if worker_continues and is_same_geometry:
            self.pipeline.set_config(InspectionConfig.from_line(config))
        else:
            self.reset_pipeline(previous=self.pipeline if worker_continues else None)
        return self.history.apply_config(config, actor, prior)

    def reset_pipeline(
        self, start_timeout_s: float = 0.0, previous: InspectionPipeline | None = None
    ) -> None:
        """Builds a pipeline from the checkpoint. It expects frames after `start_timeout_s`."""
        checkpoint = self.history.checkpoint
        previous_count = checkpoint.maps.stated_links
        config = InspectionConfig.from_line(self.config)
        self.pipeline = InspectionPipeline(config, checkpoint, self.alarms, previous)
        self.pipeline.watchdog.expect_frames(time.monotonic() + start_timeout_s)
        stated_count = checkpoint.maps.stated_links
        if previous_count != stated_count and previous_count in checkpoint.maps.archived:
            outcome = "those links' histories are set aside until it is again"
            detail = f"chain.links was {previous_count}; {outcome}"
            self.history.write_audit_entry(SYSTEM_ACTOR, "recounted", detail)
        elif stated_count not in (0, previous_count, count := len(checkpoint.chain_map)):
            detail = f"chain.links says {stated_count}, but the loop was found to have {count}"
            self.history.write_audit_entry(SYSTEM_ACTOR, "counted", detail)

    def capture_state(self) -> PriorState:
        alarms = [
            alarm for alarm in self.alarms.current if alarm.active and alarm.severity != "fault"
        ]
        return PriorState(checkpoints.encode_state(self.history.checkpoint), alarms)

    def withdraw_entry(self, withdrawal: Withdrawal, stored_alarms: Mapping[int, Alarm]) -> None:
        """`stored_alarms` has the alarms from before the entry as they are now, by ID."""
        if changes_map := withdrawal.withdrawn.changes_map:
            self.pipeline.tracker.end_count()  # which stores the readings of the links in view
            for action, detail in self.pipeline.tracker.pop_update().audit_entries:
                self.history.write_audit_entry(SYSTEM_ACTOR, action, detail)
        withdrawal.merge_state(self.history.checkpoint)
        ended = [stored_alarms[alarm.id] for alarm in withdrawal.ended_alarms]
        now = datetime.now(UTC)
        for alarm in self.alarms.current:
            # An earlier move may have replaced it.
            if alarm in self.alarms.current and (condition := withdrawal.relocate_alarm(alarm)):
                self._alarm_changes += self.alarms.move_alarm(alarm, condition, now)
        self._alarm_changes += self.alarms.resume_alarms(ended, now)
        self._resumed_ids = {alarm.id for alarm in ended}
        if changes_map:
            self._rebuild_pipeline(withdrawal.unrefuted_alarms)

    def withdraw_calibrations(self, withdrawal: Withdrawal, config: LineConfig) -> None:
        """Goes back to the calibration of `config`, which the withdrawn entry has replaced."""
        earlier_ids = {alarm.id for alarm in withdrawal.withdrawn.alarms}
        self._alarm_changes += [
            self.alarms.clear_alarm(alarm, datetime.now(UTC))
            for alarm in self.alarms.current
            if alarm.active and alarm.kind in _CALIBRATION_KINDS and alarm.id not in earlier_ids
        ]
        self.config = config
        self.withdraw_entry(withdrawal, {})

    def end_bit_test(self, actor: str, action: str, reason: str) -> None:
        if self.bit_test:
            self.bit_test = None
            self.history.write_audit_entry(actor, action, reason)

    def _roll_back(self, prior: PriorState) -> None:
        checkpoint = checkpoints.decode_state(prior.checkpoint)
        checkpoint.carry_over(self.history.checkpoint)
        self.history.checkpoint = checkpoint
        self._rebuild_pipeline(prior.alarms)

    def _rebuild_pipeline(self, reopened: list[Alarm]) -> None:
        """Resumes from a changed checkpoint, with the findings of the `reopened` alarms."""
        config = InspectionConfig.from_line(self.config)
        topics = {alarm.topic for alarm in self.alarms.current if alarm.active}
        reopened = [alarm for alarm in reopened if alarm.topic not in topics]
        self.pipeline = InspectionPipeline(
            config, self.history.checkpoint, self.alarms, self.pipeline, reopened
        )

    def _is_current(self, report: Report) -> bool:
        """False for a report from before a change of the configuration."""
        is_stale = report.measured and report.geometry != self.config.geometry
        return not (is_stale or self._worker.status.is_outdated)

    def _receive_inputs(self, report: Report | None, now_s: float) -> FrameSummary | None:
        """Passes on the worker's state and surface result. Returns the frame to inspect, if any."""
        if inspection := self._surface.pop_result():
            self.pipeline.add_surface_inspection(*inspection)
        if has_failed := self._worker.status.has_failed:
            self.pipeline.watchdog.mark_source_lost()
        if report is None:
            return None
        self.pipeline.watchdog.expect_frames(now_s)
        self._worker_status = add_report(self._worker_status, report)
        return report.measured.summary if report.measured and not has_failed else None

    def _get_external_inputs(self) -> ExternalInputs:
        twin_conditions = self._twin.update_conditions(self.config, self.alarms.current)
        unknown_kinds = ["twin_difference"] if twin_conditions is None else []
        if self.history.has_open_transaction:  # work ends no alarm until it is stored
            unknown_kinds += get_args(WearKind)
        conditions = self.history.get_faults() + (twin_conditions or [])
        return ExternalInputs(self._worker.status.problem, conditions, unknown_kinds)

    def _prune_removed_links(self) -> None:
        if (link_ids := self.pipeline.tracker.chain_map.ids) is not self._link_ids:
            self._link_ids = link_ids
            remaining = set(link_ids.tolist())
            self._evidence.prune_links(remaining)
            self._surface.prune_links(remaining)

    def _store_outcome(self, update: TrackUpdate, alarm_changes: list[AlarmChange]) -> None:
        previous_checkpoint = self.history.saved_checkpoint
        for action, detail in update.audit_entries:
            self.history.write_audit_entry(SYSTEM_ACTOR, action, detail)
        for outcome in self.pipeline.work.check_repairs() if update.closed_passes else ():
            facts = {"entry": outcome.entry_id}
            self.history.write_audit_entry(
                SYSTEM_ACTOR, outcome.action, outcome.detail, facts=facts
            )
        if update.laps:
            self.history.laps.baseline = Baseline.from_status(self.pipeline.get_status())
            self._last_lap = self.pipeline.get_links()
            self._lap_count += 1
        for lap in update.laps:
            if wear := self.pipeline.wear:
                summary = self.history.write_lap(
                    lap, wear, datetime.now(UTC), self._worker_status.weights_id
                )
                self.feed.publish_event("lap", summary)
        self._store_alarm_changes(alarm_changes, previous_checkpoint)
        self.history.save_checkpoint_if_due()

    def _store_alarm_changes(
        self, changes: list[AlarmChange], previous_checkpoint: bytes | None
    ) -> None:
        for change in changes:
            self.history.write_alarm_change(change)
        self.history.flush_alarms()
        for change in changes:
            self.feed.publish_event("alarm", change.alarm)
        raised = [change.alarm for change in changes if change.action == "raised"]
        resumed_ids = self._resumed_ids.intersection(alarm.id for alarm in raised)
        self._resumed_ids -= resumed_ids
        raised = [alarm for alarm in raised if alarm.id not in resumed_ids]
        for alarm in raised:
            reading = self.pipeline.find_reading(alarm)
            self._evidence.capture_alarm(alarm, reading, self.config.file.chain.units)
        if raised and self.config.file.recorder.disk_mb:
            # A replay detects a link's growth only against a state from before it was measured.
            has_grown = any(alarm.kind == "sudden_change" for alarm in raised)
            encoded = previous_checkpoint if has_grown else None
            encoded = encoded or checkpoints.encode_state(self.history.checkpoint)
            self._evidence.record_alarms(raised, encoded)

    def _update_bit_test(self, now_s: float) -> None:
        if self.bit_test and self.has_alarm_or_fault:
            reason = "a true alarm or fault has ended the test mode"
            self.end_bit_test(SYSTEM_ACTOR, "test_stopped", reason)
        elif self.bit_test and not self.bit_test.get_step(now_s):
            self.end_bit_test(SYSTEM_ACTOR, "test_finished", "every bit has been forced")

    def _inspect_center_link(self, frame_number: int) -> None:
        tracker = self.pipeline.tracker
        if (center := tracker.get_station_link()) and center[1].frame_number == frame_number:
            self._evidence.capture_link(*center)
            if self.config.file.surface:
                # The gross distance, so that a chain that shuttles is inspected again.
                pitches = self.history.checkpoint.usage.distance_mm / self.config.chain.pitch_mm
                self._surface.request_inspection(*center, pitches / tracker.lap_pitches)

    def _publish_snapshot(self) -> None:
        chain = self.pipeline.get_status()
        self.history.laps.baseline = Baseline.from_status(chain)
        self._evidence.update_motion(chain.motion, self.config.chain.pitch_mm)
        self.feed.snapshot = Snapshot(
            config=self.config,
            chain=chain,
            alarms=self.alarms.current,
            recent_alarms=self.alarms.recent,
            worker=self._worker_status,
            process=self._worker.status,
            last_lap=self._last_lap,
            lap_count=self._lap_count,
            last_entry_id=self.history.last_entry_id,
            plans=self.planner.get_plans(self.config, chain, self.pipeline),
            twin_difference=self._twin.difference,
            bit_test=self.bit_test,
        )
