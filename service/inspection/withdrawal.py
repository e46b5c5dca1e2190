"""Derives a line's state without one of its work entries.

The log keeps the state from just before each entry. So the state before the next entry, or the
present one, holds all that was measured after it. A withdrawal starts from the state before the
withdrawn entry, and alternately merges in those measurements and applies the next entry again.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple, Self

from service.alarms.lifecycle import Alarm, AlarmManager
from service.errors import ConflictError
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.state import InspectionState
from service.maintenance.map_merge import MapMerger
from service.maintenance.work import CameraChecked, NewChain, Removed, Replaced, Work
from service.rules.chain_scale import ScaleState
from service.rules.chain_wear import WearState
from service.rules.conditions import Condition, create_link_condition

# A change of the calibration is logged too. It is withdrawn with all later ones, and with the
# lengths that they have measured.
CALIBRATION_KIND = "calibration"
_CHAIN_KINDS = "replaced", "removed", "new_chain"
_REMEASURED_LAPS = 3  # after which a link's readings have confirmed or refuted an old finding
_RELEASED_CHECK_ID = 0  # of the check that a state of version 1 is migrated to


@dataclass
class LoggedWork:
    """A work entry, with the line's state and active alarms from just before it."""

    entry_id: int
    kind: str
    repair: Replaced | Removed | None  # with the link numbers of `state`
    state: InspectionState
    alarms: list[Alarm]

    @property
    def changes_map(self) -> bool:
        """Whether its withdrawal replaces the chain map, so that a pipeline has to be rebuilt."""
        return self.kind in (*_CHAIN_KINDS, CALIBRATION_KIND)


class EndedChain(NamedTuple):
    number: int
    baseline_pct: float
    baseline_u_pct: float


class _Period(NamedTuple):
    """What the line really had at the start of the period that follows an entry."""

    run_s: float
    distance_mm: float
    peak_pct: float | None  # from before an entry that may have overruled it

    @classmethod
    def from_entry(cls, logged: LoggedWork) -> Self:
        if logged.kind == "new_chain":
            return cls(0.0, 0.0, None)
        peak_pct = None if logged.kind in _CHAIN_KINDS else logged.state.wear.peak_pct
        return cls(logged.state.usage.run_s, logged.state.usage.distance_mm, peak_pct)


class Withdrawal:
    """Takes the first entry out of a log. Creating it replays the log, which can be slow.

    Then `merge_state` takes the entry out of the line's present state.
    """

    def __init__(self, log: list[LoggedWork], config: InspectionConfig) -> None:
        """Modifies `log`. Raises `ConflictError` if a later entry cannot apply without the first."""
        withdrawn = log[0]
        self._config = config
        self.withdrawn = withdrawn
        self._derived = state = deepcopy(withdrawn.state)
        self._merged_map = state.chain_map
        self._start_distance_mm = state.usage.distance_mm
        # These hold until a surviving entry of the same kind.
        self._continues_chain = withdrawn.kind == "new_chain"
        self._keeps_view = withdrawn.kind == "camera_checked"
        self._period = _Period.from_entry(withdrawn)._replace(peak_pct=None)
        self.maps = MapMerger(config.chain.pitch_mm, withdrawn.kind != CALIBRATION_KIND)
        self.maps.is_detached = self._continues_chain
        self.ended_chains = list[EndedChain]()  # by the later entries

        applied = deepcopy(state)
        remaining = self._apply_entry(withdrawn, applied, withdrawn.alarms)
        # The alarms that the entry has ended, and those of them that no later readings contradict.
        self.ended_alarms = [alarm for alarm in withdrawn.alarms if alarm not in remaining]
        if not self.maps.trusts_lengths:
            self.ended_alarms = []
        self.unrefuted_alarms = self.ended_alarms
        if withdrawn.repair and len(applied.chain_map) == len(state.chain_map):
            pairs = zip(applied.chain_map.ids.tolist(), state.chain_map.ids.tolist(), strict=True)
            self.maps.aliases = {new_id: old_id for new_id, old_id in pairs if new_id != old_id}

        # The later entries, as they would have been logged without this one.
        self.later_work = [self._add_entry(logged) for logged in log[1:]]
        if withdrawn.kind == CALIBRATION_KIND:
            self.later_work = [work for work in self.later_work if work.kind != CALIBRATION_KIND]

    def merge_state(self, later: InspectionState) -> None:
        """Changes `later` in place to what it would be without the withdrawn entry."""
        derived = self._derived
        derived.chain_map.next_id = later.chain_map.next_id
        config = self._get_config(later)
        if self.maps.trusts_lengths:
            derived.adapt_to_config(config)
            self._merge_scale(derived.scale, later.scale)
        else:
            derived.adapt_to_config(replace(config, pose=derived.view.pose))
            self._discard_lengths(derived, later)
        if self._keeps_view:
            later.view.home = derived.view.home or later.view.home
        usage = later.usage
        usage.chain_number = derived.usage.chain_number
        usage.add_travel(
            derived.usage.run_s - self._period.run_s,
            derived.usage.distance_mm - self._period.distance_mm,
        )
        usage.repairs.pop(self.withdrawn.entry_id, None)
        if self.withdrawn.changes_map:
            self._merge_links(derived, later)
        if self.maps.trusts_lengths:
            self._merge_wear(derived.wear, later.wear)

    def relocate_alarm(self, alarm: Alarm) -> Condition | None:
        """Returns the condition of a present alarm on its true link, or None if that is unchanged.

        An alarm that a wrong count may have put on another link loses its link, and stays.
        """
        if alarm.link_id is None:
            return None
        link_id = self.maps.to_derived_id(alarm.link_id)
        if self.maps.is_miscounted and not self._is_link_certain(alarm, link_id):
            topic = alarm.kind, alarm.severity, None
            return create_link_condition(topic, None, self._config.chain.pitch_mm, alarm.value_pct)
        return None if link_id == alarm.link_id else alarm.model_copy(update={"link_id": link_id})

    def _is_link_certain(self, alarm: Alarm, link_id: int) -> bool:
        """Returns whether `alarm` is older than the entry, or its link's own length supports it."""
        is_older = any(alarm.id == older.id for older in self.withdrawn.alarms)
        if is_older or alarm.kind in ("section_wear", "surface_damage"):
            return True
        number = self._merged_map.find_number(link_id)
        if number is None or alarm.kind != "joint_wear":
            return False
        min_mm = self._config.chain.pitch_mm * (1 + self._config.limits.joint_pct / 100)
        return bool(self._merged_map.get_latest_values()["mm"][number] >= min_mm)

    def _add_entry(self, logged: LoggedWork) -> LoggedWork:
        """Merges the state before `logged`, and applies it. Returns it as it should be logged."""
        period = _Period.from_entry(logged)
        self.merge_state(logged.state)
        repair = logged.repair
        if repair and repair.first is not None and self.withdrawn.changes_map:
            repair = repair.model_copy(update={"first": self.maps.to_derived_number(repair.first)})
        alarms = {alarm.topic: alarm for alarm in self.unrefuted_alarms}
        for alarm in logged.alarms:
            if condition := self.relocate_alarm(alarm):
                alarm = alarm.model_copy(update=vars(condition))
            alarms[alarm.topic] = alarm
        rebased = replace(logged, repair=repair, alarms=list(alarms.values()))

        self._derived = deepcopy(logged.state)
        self._period = period
        if logged.kind == "new_chain":
            self.ended_chains.append(self._summarize_chain(deepcopy(logged.state)))
            self.ended_alarms = self.unrefuted_alarms = []
            self._continues_chain = self.maps.is_detached = False
        self._keeps_view &= logged.kind != "camera_checked"
        try:
            remaining = self._apply_entry(rebased, self._derived, self.unrefuted_alarms)
        except ConflictError as error:
            message = f"entry {logged.entry_id} depends on it ({error}): withdraw that one first"
            raise ConflictError(message) from None
        self.unrefuted_alarms = [
            alarm
            for alarm in self.unrefuted_alarms
            if alarm in remaining or alarm.kind == "chain_wear"
        ]
        return rebased

    def _discard_lengths(self, derived: InspectionState, later: InspectionState) -> None:
        # A later check holds if the stored lengths kept their scale under the new calibration.
        knocks = self.withdrawn.state.scale.knocks
        if self._config.chain.kind == "roller" or knocks.level_pct is not None:
            derived.scale.checks = later.scale.checks | derived.scale.checks
            derived.scale.checks = dict(sorted(derived.scale.checks.items()))
        later.wear = derived.wear
        later.scale = derived.scale
        later.view = derived.view

    def _merge_wear(self, derived: WearState, later: WearState) -> None:
        later.is_verified = derived.is_verified or (later.is_verified and not self._continues_chain)
        if self.maps.is_miscounted:  # so its laps were not of the whole chain
            later.peak_pct = derived.peak_pct
            later.laps_pct = derived.laps_pct
        if (before_pct := self._period.peak_pct) and (later.peak_pct or 0.0) < before_pct:
            return  # a surviving check has overruled the peak
        peaks_pct = [pct for pct in (derived.peak_pct, later.peak_pct) if pct is not None]
        later.peak_pct = max(peaks_pct, default=None)
        later.trend_from_lap = derived.trend_from_lap or later.trend_from_lap
        if self.withdrawn.changes_map and not (later.last_lap and later.last_lap.pitches):
            later.laps_pct = derived.laps_pct  # since no lap has been measured in this period
            later.last_lap = derived.last_lap or later.last_lap

    def _merge_scale(self, derived: ScaleState, later: ScaleState) -> None:
        entry_id = self.withdrawn.entry_id
        if later.checks.pop(entry_id, None) is None and not self.withdrawn.changes_map:
            later.checks.pop(_RELEASED_CHECK_ID, None)
        later.checks = dict(sorted((derived.checks | later.checks).items()))
        later.calibration_error = derived.calibration_error
        heads = later.heads
        if heads.baseline_id in (None, entry_id):
            heads.baseline_id = derived.heads.baseline_id
            heads.offsets_mm = derived.heads.offsets_mm
        if self._continues_chain and derived.outer_links.levels_pct:
            later.outer_links = derived.outer_links  # which know how far they have grown
        if self._keeps_view and derived.knocks.step_pct is not None:
            vars(later.knocks).update(vars(derived.knocks))

    def _merge_links(self, derived: InspectionState, later: InspectionState) -> None:
        maps = self.maps
        later_ids = set(later.chain_map.ids.tolist())
        later.maps.current = chain_map = maps.merge_maps(derived.chain_map, later.chain_map)
        self._merged_map = chain_map
        later.maps.archived = derived.maps.archived | later.maps.archived
        if len(chain_map):
            later.maps.first_lap = []
        heads = later.scale.heads
        if heads.baseline_id != derived.scale.heads.baseline_id:
            heads.offsets_mm = {maps.to_derived_id(key): mm for key, mm in heads.offsets_mm.items()}
        for entry_id, link_ids in derived.usage.repairs.items():
            if not later_ids.issuperset(link_ids):
                later.usage.repairs.setdefault(entry_id, link_ids)

        lap_mm = len(chain_map) * self._config.chain.pitch_mm
        travel_mm = later.usage.distance_mm - self._start_distance_mm
        is_remeasured = 0 < _REMEASURED_LAPS * lap_mm <= travel_mm

        def is_refuted(link_id: int | None) -> bool:
            return is_remeasured and link_id not in maps.unmeasured_ids

        # A pin that a new link has never shown counts as covered, so its alarm would not return.
        self.unrefuted_alarms = [
            alarm
            for alarm in self.unrefuted_alarms
            if alarm.kind in ("missing_pin", "chain_wear") or not is_refuted(alarm.link_id)
        ]
        damage = {
            link_id: known
            for link_id, known in derived.surface.damage.items()
            if link_id not in later_ids and not is_refuted(link_id)
        }
        damage |= {maps.to_derived_id(key): known for key, known in later.surface.damage.items()}
        later.surface.damage = damage

    def _apply_entry(
        self, logged: LoggedWork, state: InspectionState, alarms: list[Alarm]
    ) -> list[Alarm]:
        """Applies `logged` to `state`, and returns those of `alarms` whose finding stays open.

        A check is not applied: it compared a reading with the camera's, which is merged instead.
        """
        work: Work | None = logged.repair
        if logged.kind == "new_chain":
            work = NewChain(kind="new_chain")
        elif logged.kind == "camera_checked":
            work = CameraChecked(kind="camera_checked")
        handler = InspectionPipeline(self._get_config(state), state, AlarmManager(alarms, 0)).work
        if work:
            handler.apply_work(work, logged.entry_id)
        return [alarm for alarm in alarms if handler.has_finding(alarm)]

    def _summarize_chain(self, state: InspectionState) -> EndedChain:
        pipeline = InspectionPipeline(self._get_config(state), state, AlarmManager([], 0))
        pipeline.process_frame(None, 0.0, datetime.fromtimestamp(0, UTC))
        status = pipeline.get_status()
        return EndedChain(status.chain_number, status.baseline_pct, status.baseline_u_pct)

    def _get_config(self, state: InspectionState) -> InspectionConfig:
        """Returns the configuration under which `state` was saved, as far as a state depends on it."""
        chain = replace(self._config.chain, links=state.maps.stated_links or None)
        if chain_type := state.wear.chain_type:
            chain = replace(chain, kind=chain_type[0], pitch_mm=chain_type[1])  # type: ignore[arg-type]
        return replace(self._config, chain=chain, pose=state.view.pose, run_px=state.view.run_px)
