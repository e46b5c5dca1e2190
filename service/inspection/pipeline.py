"""The inspection pipeline: from measured frames to tracked links, conditions and alarms.

A running line, `replay`, `survey` and the tests all call `InspectionPipeline.process_frame`. It has
no clock and no I/O, so a test can run a year of a line through it.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from service.alarms.lifecycle import Alarm, AlarmChange, AlarmManager
from service.errors import ConflictError
from service.geometry.problems import Problem, ProblemKind
from service.geometry.types import Ints
from service.inspection.config import InspectionConfig
from service.inspection.state import InspectionState
from service.inspection.status import ChainStatus
from service.inspection.work import WorkHandler
from service.rules.chain_scale import ChainScale
from service.rules.chain_wear import ChainWearEvaluator
from service.rules.conditions import Condition, create_fault, create_link_condition
from service.rules.coverage import CoverageMonitor
from service.rules.debounce import Debounce
from service.rules.frame_summary import FrameSummary
from service.rules.frame_validator import FrameValidator
from service.rules.instrument import InstrumentChecks
from service.rules.link_wear import WearEvaluator
from service.rules.motion import Motion, MotionDetector
from service.rules.surface_damage import Defect, SurfaceEvaluator
from service.rules.watchdog import VALID_S, Watchdog
from service.rules.worst_section import WorstSection
from service.tracking.observation import Observation
from service.tracking.passes import Reading
from service.tracking.survey import WearEstimate, find_longest_link
from service.tracking.tracker import Tracker
from service.tracking.update import Lap, TrackUpdate

PREVIEW_FRAME_COUNT = 40
_LEVEL_KINDS = {"chain_wear", "section_wear"}  # these need a trusted estimate
_DISTRUST_KINDS = {"wrong_scale", "slack_chain"}  # these make the estimate untrusted
_LINKS_PER_FRAME = 250  # on a longer chain, the longest link is not searched in every frame


class ExternalInputs(NamedTuple):
    """What the caller knows that frames do not show."""

    source_problem: str | None = None  # why no frames are coming
    conditions: Sequence[Condition] = ()
    unknown_kinds: Collection[str] = ()  # whose alarms stay as they are


class FrameOutcome(NamedTuple):
    frame: FrameSummary | None  # as validated
    update: TrackUpdate
    alarm_changes: list[AlarmChange]


class InspectionPipeline:
    """Owns the tracker, the rules and the alarms of one chain. It is not thread-safe."""

    def __init__(
        self,
        config: InspectionConfig,
        state: InspectionState,
        alarms: AlarmManager,
        previous: "InspectionPipeline | None" = None,
        restored: Sequence[Alarm] = (),
    ) -> None:
        """Resumes from `state`, which it modifies in place.

        The frames that a `previous` pipeline got from the same camera still count as evidence.
        The findings of `restored` alarms are reopened, in addition to those of the active ones.
        """
        self._config = config
        self._state = state
        self.alarms = alarms
        state.adapt_to_config(config)
        known = *alarms.current, *restored
        # After a crash an alarm can be newer than the state. Its link's ID must not be reused.
        next_ids = (alarm.link_id + 1 for alarm in known if alarm.link_id is not None)
        state.chain_map.next_id = max([state.chain_map.next_id, *next_ids])
        tracker = Tracker(config.chain, state.chain_map, config.station_mm, config.max_move_pitches)
        tracker.resume_first_lap(state.maps.first_lap)
        self.tracker = tracker

        active: list[Condition] = [alarm for alarm in known if alarm.active]
        limits = config.limits
        self.watchdog: Watchdog = (
            previous.watchdog
            if previous
            else Watchdog(state.watchdog, config.chain, limits, active)
        )
        state.watchdog = self.watchdog.state
        self._coverage_monitor = CoverageMonitor(state.coverage, tracker)
        self._worst_section = WorstSection(tracker)
        self._validator = FrameValidator(state.view, config.chain.pitch_mm, active)
        self._instrument = InstrumentChecks(config.chain.kind, active)
        self._scale = ChainScale(
            state.scale, tracker, config.sway_pct, config.calibration_sigma_pct, active
        )
        self._chain = ChainWearEvaluator(
            state.wear, self._scale, tracker, config.is_simulated, active
        )
        self._links = WearEvaluator(
            tracker, limits, self._scale.heads, state.wear.baseline_pct, active
        )
        self._surface = SurfaceEvaluator(state.surface, tracker)
        self._debounce = Debounce(limits.hold_s, tracker, active)
        self.work = WorkHandler(
            state,
            tracker,
            self._scale,
            self._chain,
            self._links,
            self._surface,
            self._validator,
        )
        self.wear: WearEstimate | None = None  # also None if there is a reason to distrust it
        self._was_trusted = state.wear.last_lap is not None
        self._motion_detector = MotionDetector()
        self._motion = Motion()
        self._frame_count = 0
        self._summarize_links()
        self._numbered_ids: Ints | None = None  # for which the alarms' link numbers are current
        self.set_config(config)

    def process_frame(
        self,
        frame: FrameSummary | None,
        now_s: float,
        wall_time: datetime,
        external: ExternalInputs = ExternalInputs(),  # noqa: B008
        arrived_s: float | None = None,
        on_tracked: Callable[[], None] = lambda: None,
    ) -> FrameOutcome:
        """Tracks the links in `frame`, evaluates the rules and updates the alarms.

        Without a frame it advances the timers, and applies what commands have changed. `now_s` and
        the frame's `arrived_s` are on one monotonic clock; `wall_time` only dates the alarms.
        `on_tracked` is called between tracking and evaluation, for the caller to time them.
        """
        if frame and self._config.pose:
            frame = self._scale.compensate_frame(self._validator.validate_frame(frame))
        update = self._track_frame(frame, now_s if arrived_s is None else arrived_s)
        on_tracked()
        conditions = self._evaluate_rules(update, now_s, external.source_problem)
        changes = self._renumber_alarms() + self.alarms.update_alarms(
            [*conditions, *external.conditions],
            {*self._get_unknown_kinds(), *external.unknown_kinds},
            wall_time,
        )
        return FrameOutcome(frame, update, changes)

    def set_config(self, config: InspectionConfig) -> None:
        """Applies new limits. Any other change needs a new pipeline."""
        self._config = config
        self.watchdog.set_limits(config.chain, config.limits)
        self._debounce.hold_s = config.limits.hold_s
        self._links.set_limits(config.limits)

    def prepare_for_recording(self, frames: Sequence[FrameSummary]) -> None:
        """Learns from a recording's first frames, so that those too can be counted."""
        inputs = (frame.observation or frame.loose_pins for frame in frames[:PREVIEW_FRAME_COUNT])
        self.tracker.warm_up([frame for frame in inputs if frame])

    def get_status(self) -> ChainStatus:
        state = self._state
        chain_map = self.tracker.chain_map
        watchdog = self.watchdog
        return ChainStatus(
            valid_at_s=watchdog.valid_at_s,
            permit_until_s=watchdog.permit_until_s,
            idle_until_s=watchdog.idle_until_s,
            problem=str(watchdog.problem) if watchdog.problem else None,
            cause=watchdog.cause,
            has_visibility_fault=watchdog.has_fault,
            wear=self.wear,
            unverified_reason=self._chain.unverified_reason,
            is_scale_checked=self._scale.is_checked,
            uncertainty_reason=self.tracker.uncertainty_reason,
            motion=replace(
                self._motion, forward=int(math.copysign(1, chain_map.net_travel_pitches))
            ),
            worst_link=self._worst_link,
            section_pct=self._worst_section.compute_wear_pct(state.wear.baseline_pct),
            coverage=self._coverage,
            link_ids=chain_map.ids,
            origin=chain_map.origin,
            baseline_pct=state.wear.baseline_pct,
            baseline_u_pct=self._scale.shortfall.u_pct,
            frame_shortfall=self._scale.frame_shortfall,
            chain_number=state.usage.chain_number,
            trend_from_lap=state.wear.trend_from_lap,
            damage=state.surface.damage,
            run_s=state.usage.run_s,
            distance_mm=state.usage.distance_mm,
            awaited_repairs=tuple(state.usage.repairs),
            is_length_confirmed=chain_map.is_length_confirmed,
            splices=chain_map.list_splices(),
        )

    def get_links(self) -> Lap:
        """Returns each link's ID and newest reading."""
        links = Lap(self.tracker.chain_map.ids, self.tracker.get_latest_values())
        return self._scale.heads.correct_lap(links)

    def get_survey_conditions(self) -> list[Condition]:
        """Returns the links' findings and any evidence of slack or a knock, without debouncing."""
        faults = self._chain.get_faults(self._config.limits.alarm_pct)
        faults = [fault for fault in faults if fault.kind in ("slack_chain", "camera_moved")]
        return self._links.get_link_conditions() + faults

    def find_reading(self, alarm: Alarm) -> Reading | None:
        """Returns the latest reading of the link of an alarm that has just risen."""
        source = self._surface if alarm.kind == "surface_damage" else self._links.findings
        return source.find_reading(alarm)

    def add_surface_inspection(self, link_id: int, reading: Reading, defect: Defect | None) -> None:
        self._surface.add_inspection(link_id, reading, defect)

    def set_reference_link(self, spacing: int | None, now_s: float) -> bool:
        """Makes the link at index `spacing` of the newest frame link 0.

        Returns False if that takes effect only once the links are identified.
        """
        self._require_count(now_s)
        if spacing is None:
            raise ConflictError("no link is measured at that pixel of the newest frame")
        return self.tracker.set_reference_link(spacing)

    def apply_index_pulse(self, now_s: float) -> tuple[bool, bool]:
        """Returns whether the pulse fits the count, and whether it is the first that does."""
        self._require_count(now_s)
        if not len(self.tracker.chain_map):
            raise ConflictError(f"links have no numbers yet: {self.tracker.uncertainty_reason}")
        is_first = self.tracker.chain_map.index_position is None
        fits = self.tracker.handle_index_pulse(now_s - self._motion.at_s)
        return fits, is_first and fits

    def _track_frame(self, frame: FrameSummary | None, arrived_s: float) -> TrackUpdate:
        tracker = self.tracker
        if frame:
            self.watchdog.add_frame(frame, arrived_s)
        if frame and frame.loose_pins:
            update = tracker.follow_frame(frame.loose_pins, arrived_s)
            if not update.is_followed:
                return update
        elif frame and frame.observation:
            update = self._track_run(frame, frame.observation, arrived_s)
        else:
            return tracker.pop_update()
        self._add_travel(update, arrived_s)
        self._scale.add_update(update, self._state.wear.peak_pct)
        update.laps = [self._scale.heads.correct_lap(lap) for lap in update.laps]
        if not self._frame_count % (1 + len(tracker.chain_map) // _LINKS_PER_FRAME):
            self._summarize_links()
        self._frame_count += 1
        return update

    def _track_run(
        self, frame: FrameSummary, observation: Observation, arrived_s: float
    ) -> TrackUpdate:
        tracker = self.tracker
        is_stopped = not self._motion_detector.is_moving(arrived_s)
        if is_stopped and self.wear and self.watchdog.is_idle(arrived_s):
            observation = replace(observation, spacings=None)  # a chain at rest may be slack
        update = tracker.update_tracks(observation, arrived_s)
        self._state.maps.first_lap = tracker.get_first_lap()
        self._validator.update_pin_count(observation, update.move_pitches, tracker.is_short_view)
        self._instrument.add_frame(frame, update)
        return update

    def _add_travel(self, update: TrackUpdate, arrived_s: float) -> None:
        """Updates the motion and all that follows travel. It may append a partial lap to `update`."""
        tracker = self.tracker
        travel = self._motion_detector.add_displacement(update.move_pitches, arrived_s)
        pitches = travel.pitches + self._coverage_monitor.add_frame(update, travel.pitches)
        self._state.usage.add_travel(travel.duration_s, pitches * tracker.chain.pitch_mm)
        self.watchdog.add_travel(travel, arrived_s)
        self._worst_section.add_passes(update, self._config.limits.section_pitches)
        speed_mm_s = tracker.speed_mm_s
        motion_state = self._motion_detector.get_state(is_counted=speed_mm_s is not None)
        self._motion = Motion(
            arrived_s,
            speed_mm_s,
            1,
            tracker.position,
            len(tracker.chain_map),
            motion_state,
            tracker.is_short_view,
        )

    def _summarize_links(self) -> None:
        values = self.get_links().values
        self._worst_link = find_longest_link(values)
        self._coverage = self._coverage_monitor.compute_coverage(values["samples"] > 0)
        self._worst_section.set_map_values(values, self._config.limits.section_pitches)

    def _evaluate_rules(
        self, update: TrackUpdate, now_s: float, source_problem: str | None
    ) -> list[Condition]:
        config = self._config
        watchdog = self.watchdog
        if now_s - self._motion.at_s > VALID_S:
            self._motion = self._motion.to_unknown()
        is_all_seen = config.is_shuttle and self._state.coverage.partial_lap_count > 0
        self._chain.update_estimate(update, is_all_seen)
        may_be_slack = self._motion.is_stationary or self._chain.is_slack or watchdog.is_idle(now_s)
        is_taut = config.can_close_findings and not (watchdog.problem or may_be_slack)
        self._links.update_findings(update, self._state.wear.baseline_pct, is_taut)

        conditions = self._update_trust(now_s)
        visibility_faults = watchdog.update_faults(now_s, source_problem)
        if not (conditions and watchdog.is_fault_from_moved_camera):  # else reported already
            conditions += visibility_faults
        conditions += watchdog.get_input_conditions()
        conditions += self._links.get_link_conditions()
        if not config.is_shuttle:
            conditions += self._coverage_monitor.get_conditions(self._coverage)
        if config.surface_severity:
            conditions += self._surface.get_conditions(config.surface_severity)
        if self.wear:
            conditions += self._links.update_level_conditions(self.wear, now_s)
        return conditions

    def _update_trust(self, now_s: float) -> list[Condition]:
        """Sets `wear`, and returns the debounced faults of the measurement."""
        faults = self._chain.get_faults(self._config.limits.alarm_pct)
        faults += self._instrument.get_faults()
        moved = Problem(ProblemKind.CAMERA_MOVED)
        was_moved = self._debounce.has_held("camera_moved", "fault", now_s)
        is_moved = self.watchdog.problem == moved or (
            was_moved and self._validator.has_camera_moved
        )
        if is_moved and not self._scale.is_lost:
            faults.append(create_fault("camera_moved", str(moved)))
        confirmed = self._debounce.confirm_conditions(faults, now_s)
        # Once trusted, the estimate stays until a fault is confirmed, so that `ok` cannot chatter.
        kinds = {fault.kind for fault in (confirmed if self._was_trusted else faults)}
        is_distrusted = kinds & _DISTRUST_KINDS or ("camera_moved" in kinds and self._scale.is_lost)
        self.wear = None if is_distrusted else self._chain.wear
        self._was_trusted |= self.wear is not None
        return confirmed

    def _get_unknown_kinds(self) -> set[str]:
        """Returns the kinds that cannot be evaluated now, whose alarms stay as they are."""
        if not self._frame_count and self._chain.wear is None:
            return _LEVEL_KINDS | _DISTRUST_KINDS
        return set() if self.wear else _LEVEL_KINDS

    def _renumber_alarms(self) -> list[AlarmChange]:
        """Keeps each alarm on its link. The map replaces its `ids` whenever a number changes."""
        chain_map = self.tracker.chain_map
        if chain_map.ids is self._numbered_ids:
            return []
        self._numbered_ids = chain_map.ids
        changes = []
        for alarm in self.alarms.current:
            if (
                alarm.link_id is None
                or (link := chain_map.find_number(alarm.link_id)) == alarm.link
            ):
                continue
            detail: object = self._config.limits.section_pitches
            if alarm.kind == "surface_damage":
                damage = self._state.surface.damage.get(alarm.link_id)
                detail = damage.kind if damage else "damaged"
            topic = alarm.kind, alarm.severity, alarm.link_id
            pitch_mm = self._config.chain.pitch_mm
            condition = create_link_condition(topic, link, pitch_mm, alarm.value_pct, detail)
            changes.append(self.alarms.set_link(alarm, condition))
        return changes

    def _require_count(self, now_s: float) -> None:
        if not (self.tracker.is_counting and self.watchdog.is_chain_visible(now_s)):
            raise ConflictError("the line cannot see its chain")
