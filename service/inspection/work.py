"""Applies maintenance work to the state of an inspection pipeline."""

from dataclasses import dataclass

import numpy as np

from service.inspection.scale_checks import ScaleChecks
from service.inspection.state import InspectionState
from service.maintenance.repairs import RepairOutcome, check_repairs
from service.maintenance.work import (
    Baseline,
    Caliper,
    CameraChecked,
    NewChain,
    Remark,
    Removed,
    Replaced,
    Work,
    predict_change_pct,
)
from service.rules.chain_scale import ChainScale
from service.rules.chain_wear import ChainWearEvaluator
from service.rules.conditions import Condition
from service.rules.findings import FINDING_KINDS
from service.rules.frame_validator import FrameValidator
from service.rules.link_wear import WearEvaluator
from service.rules.surface_damage import SurfaceEvaluator
from service.tracking.tracker import Tracker


@dataclass
class WorkHandler:
    _state: InspectionState
    _tracker: Tracker
    _scale: ChainScale
    _chain: ChainWearEvaluator
    _links: WearEvaluator
    _surface: SurfaceEvaluator
    _validator: FrameValidator

    def apply_work(self, work: Work, entry_id: int) -> str:
        """Returns the outcome for the audit trail. Raises `ConflictError` if `work` cannot apply."""
        usage = self._state.usage
        match work:
            case Baseline():
                return self._scale_checks.add_baseline(entry_id)
            case Caliper():
                return self._scale_checks.add_caliper(entry_id, work)
            case Remark():
                hours = usage.run_s / 3600
                return f"after {hours:.0f} run hours and {usage.distance_mm / 1e6:.1f} km"
            case CameraChecked():
                self._validator.reset_home()
                self._scale.accept_view()
                return "the chain's present position in the image is taken as right"
            case NewChain():
                self._tracker.apply_repair(
                    lambda chain_map: chain_map.reset_links(self._state.maps.stated_links)
                )
                self._state.maps.archived = {}
                usage.start_new_chain()
                self._chain.start_new_chain()
                self._links.start_new_chain()
                detail = f"chain {usage.chain_number} begins"
            case _:
                detail = self._apply_repair(work, entry_id)
        self._surface.drop_removed_links()
        self._state.maps.first_lap = []
        return detail

    def compare_caliper(self, work: Caliper) -> tuple[float, float | None]:
        """Returns the caliper's elongation in percent, and the camera's for the same links."""
        return self._scale_checks.compare_caliper(work)

    def check_repairs(self) -> list[RepairOutcome]:
        """Returns the outcome of each repair whose new links have just been measured."""
        state = self._state
        chain = self._tracker.chain
        return check_repairs(state.usage.repairs, state.chain_map, chain, state.wear.baseline_pct)

    def has_finding(self, condition: Condition) -> bool:
        """Returns whether the link, or the unidentified link, of `condition` still has its finding."""
        if condition.kind in FINDING_KINDS:
            findings = self._links.findings[condition.kind].values()
            return any(finding.link_id == condition.link_id for finding in findings)
        return condition.link_id in self._state.surface.damage

    @property
    def _scale_checks(self) -> ScaleChecks:
        return ScaleChecks(self._scale, self._chain, self._tracker)

    def _apply_repair(self, work: Replaced | Removed, entry_id: int) -> str:
        tracker = self._tracker
        work.validate_span(len(tracker.chain_map))
        previous_ids = tracker.chain_map.ids
        new_share = min(work.links / tracker.lap_pitches, 1.0)
        change_pct = predict_change_pct(
            work, tracker.get_latest_values(), tracker.chain, self._state.wear.baseline_pct
        )
        tracker.apply_repair(work.apply_to_map)
        self._chain.apply_repair(new_share, change_pct)
        removed_ids, section_ids = set[int](), set[int]()
        if work.first is not None:
            removed_ids = set(previous_ids.tolist()) - set(tracker.chain_map.ids.tolist())
            firsts = np.arange(work.first + 1 - self._links.section_pitches, work.first)
            section_ids = set(previous_ids[firsts % len(previous_ids)].tolist())
        if new_ids := np.setdiff1d(tracker.chain_map.ids, previous_ids).tolist():
            self._state.usage.repairs[entry_id] = new_ids
        self._links.apply_repair(work.links, removed_ids, section_ids)
        return work.describe_outcome(len(tracker.chain_map))
