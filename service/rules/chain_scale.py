"""A line's estimate of its chain's scale, and the evidence that it rests on.

`service.geometry.scale` defines the shortfall. The evidence is kept as of the time before the outer
links had grown, so that their growth is subtracted once.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from statistics import median
from typing import NamedTuple

from service.config.chain import MAX_SHORTFALL_PCT, Chain
from service.geometry.scale import (
    Evidence,
    Shortfall,
    apply_shortfall,
    compute_expected_shortfall_pct,
    create_calibration_evidence,
    describe_scale_fault,
    estimate_shortfall,
)
from service.geometry.spacing import Spacings
from service.geometry.sway import WINDOW_PITCHES
from service.geometry.types import COVERAGE_FACTOR
from service.rules.conditions import Condition, create_fault
from service.rules.frame_summary import FrameSummary
from service.rules.knocks import KnockCompensator, KnockState
from service.rules.limits import NEW_CHAIN_PCT
from service.rules.outer_links import OuterLinkState, OuterLinkWatcher
from service.rules.pin_heads import HeadState, PinHeads
from service.tracking.scenery import Pose, SceneryState, SceneryWatcher
from service.tracking.survey import compute_elongation
from service.tracking.tracker import Tracker
from service.tracking.update import TrackUpdate

_AGREEMENT_PCT = 0.25  # by which a caliper may differ from a correct camera
# A caliper that implies a shortfall below this has measured a tauter chain than the camera.
_MIN_CHECKED_SHORTFALL_PCT = {"roller": -0.3, "offset": -1.0}
_MAX_UNCHECKED_PCT = 0.75  # of shortfall beyond the expected one, on the calibration's word alone
_UNCOUNTED_MOVE_PITCHES = 0.3
_MAX_CHECKS = 50


class CheckOutcome(Enum):
    """The values are stored."""

    AGREES = "agrees"
    RAISES = "raises"  # the wear, by more than the camera allowed for
    LOWERS = "lowers"
    CONTRADICTS = "contradicts"  # no scale explains it, so it is no evidence


class ScaleCheck(NamedTuple):
    """A baseline or a caliper reading."""

    shortfall_pct: float
    sigma_pct: float
    outcome: CheckOutcome


@dataclass
class ScaleState:
    checks: dict[int, ScaleCheck] = field(default_factory=dict)  # by the work entry's ID
    # The shortfall that a calibration fails to show, and its sigma, as an earlier chain found it:
    calibration_error: list[float] | None = None
    outer_links: OuterLinkState = field(default_factory=OuterLinkState)  # of roller chain
    knocks: KnockState = field(default_factory=KnockState)  # of offset chain
    scenery: SceneryState = field(default_factory=SceneryState)
    heads: HeadState = field(default_factory=HeadState)

    def start_new_calibration(self) -> None:
        """Stored lengths keep their scale, so the checks and the history still hold."""
        self.calibration_error = None
        self.outer_links.start_new_calibration()
        self.knocks.start_new_calibration()
        self.scenery = SceneryState()


def describe_large_shortfall(chain: Chain, shortfall_pct: float) -> str | None:
    """Returns a message if `shortfall_pct` could as well be a wrong pitch or calibration."""
    limit_pct = compute_expected_shortfall_pct(chain) + _MAX_UNCHECKED_PCT
    if chain.outer_link_mm or shortfall_pct <= limit_pct:
        return None
    return f"the outer links measure {shortfall_pct:.2f} % short: compare chain.pitch_mm with a spare link"


def describe_short_chain(true_pct: float, u_pct: float) -> str | None:
    """Returns an error message if the elongation `true_pct` is below that of any new chain."""
    if true_pct + u_pct >= -NEW_CHAIN_PCT:
        return None
    return (
        f"the chain measures {-true_pct:.2f} % shorter than new: "
        "check the tension, chain.pitch_mm and the calibration"
    )


class ChainScale:
    def __init__(
        self,
        state: ScaleState,
        tracker: Tracker,
        sway_pct: float,
        calibration_sigma_pct: float | None,
        active: list[Condition],
    ) -> None:
        """`sway_pct` is the `u` of a length that no outer link corrects."""
        self._state = state
        self._tracker = tracker
        self._chain: Chain = tracker.chain
        self._is_roller = tracker.chain.kind == "roller"
        self._sway_sigma_pct = sway_pct / COVERAGE_FACTOR
        self._calibration_sigma_pct = calibration_sigma_pct
        self._scenery = SceneryWatcher(state.scenery)
        self._outer_links = OuterLinkWatcher(state.outer_links, self._sway_sigma_pct)
        has_moved = any(condition.kind == "camera_moved" for condition in active)
        self._knocks = KnockCompensator(state.knocks, self._sway_sigma_pct, has_moved)
        self.heads = PinHeads(state.heads, tracker.chain)
        self._map_pct: float | None = None  # the elongation of the map's last complete lap
        self._inputs: object = None
        self._shortfall = Shortfall()

    # Frames

    def compensate_frame(self, frame: FrameSummary) -> FrameSummary:
        """Returns `frame` at the scale that the view had before any knock."""
        if not (seen := frame.observation) or not seen.spacings:
            return frame
        if frame.thumbnail is not None:
            pose = self._scenery.check_thumbnail(frame.thumbnail, self._tracker.travel_pitches)
            if not self._is_roller:
                frame_pct = self._compute_frame_pct(seen.spacings)
                self._knocks.handle_pose(pose, frame_pct, self._scenery.max_growth_pct)
            elif pose is Pose.MOVED:
                self._outer_links.handle_camera_move()
        if not self._knock.pct:
            return frame
        spacings = apply_shortfall(seen.spacings, self._knock)
        return replace(frame, observation=replace(seen, spacings=spacings))

    def add_update(self, update: TrackUpdate, peak_pct: float | None) -> None:
        """`peak_pct` is the greatest relative elongation that laps have shown."""
        is_short_view = self._tracker.is_short_view
        link_count = len(self._tracker.chain_map)
        for _, reading in update.closed_passes:
            self.heads.add_pass(reading)
            if is_short_view and reading.correction_pct is not None:  # frames have none
                self._outer_links.add_correction(reading.correction_pct, 1.0, link_count)
        if update.laps:
            self._map_pct = None
        if not (seen := update.observation) or not seen.spacings:
            return
        move_pitches = _UNCOUNTED_MOVE_PITCHES if update.is_uncounted else update.move_pitches
        if not self._is_roller:
            pct, is_identified = self._estimate_chain_pct(update)
            held_pct = (peak_pct or 0.0) if is_identified else None
            self._knocks.add_elongation(pct, move_pitches, held_pct, link_count)
            self._widen_checks()
        elif not is_short_view:
            if seen.spacings.correction_pct is not None:
                self._outer_links.add_correction(
                    seen.spacings.correction_pct, move_pitches, link_count
                )
        elif self._state.outer_links.correction_pitches < 1:
            # The first pair of links gives a wear estimate before any pass has closed.
            for link in filter(None, map(self._tracker.get_reading, update.changed_counts)):
                if link.correction_pct is not None:
                    self._outer_links.add_correction(link.correction_pct, 0.0, link_count)

    # The estimate

    @property
    def shortfall(self) -> Shortfall:
        """Converts the tracker's lengths to true ones."""
        evidence = self._list_evidence()
        growth_pct = self._state.outer_links.growth_pct
        head_sigma_pct = self.heads.compute_mean_sigma_pct(self._tracker.lap_pitches)
        if (inputs := (evidence, growth_pct, head_sigma_pct)) != self._inputs:
            self._inputs = inputs
            initial = Shortfall()
            if evidence or self._is_roller:
                initial = estimate_shortfall(self._chain, evidence, head_sigma_pct)
            self._shortfall = Shortfall(
                initial.pct - growth_pct,
                initial.u_pct,
                initial.min_pct - growth_pct,
                initial.max_pct - growth_pct,
            )
        return self._shortfall

    @property
    def frame_shortfall(self) -> Shortfall:
        """Converts a frame's own lengths to true ones."""
        shortfall = self.shortfall
        return replace(shortfall, pct=100 * (1 - shortfall.factor * self._knock.factor))

    @property
    def averaged_level(self) -> tuple[float, float] | None:
        """The relative elongation and its sigma over several laps, if that is better than one lap's.

        It is for a short loop of offset chain, whose sway does not average out in a lap.
        """
        knocks = self._state.knocks
        is_short = 0 < len(self._tracker.chain_map) <= WINDOW_PITCHES
        if knocks.level_pct is None or not (is_short and self._scenery.is_watching):
            return None
        return knocks.level_pct, knocks.level_sigma_pct

    @property
    def is_checked(self) -> bool:
        confirming = CheckOutcome.AGREES, CheckOutcome.RAISES
        return any(check.outcome in confirming for check in self._state.checks.values())

    @property
    def is_contradicted(self) -> bool:
        """Whether the newest check found the chain much longer than the camera does."""
        checks = list(self._state.checks.values())[-1:]
        return any(c.outcome is CheckOutcome.CONTRADICTS and c.shortfall_pct < 0 for c in checks)

    @property
    def is_lost(self) -> bool:
        """Whether all links have changed at once, and nothing shows why."""
        return self._knocks.has_fault

    def get_faults(self) -> list[Condition]:
        outer = self._state.outer_links
        if self.is_lost:
            message = (
                f"all links have changed by {self._state.knocks.step_pct:+.2f} % at once, which is "
                "not wear: check the camera's mount and the tension, then record a caliper reading"
            )
            return [create_fault("camera_moved", message)]
        if outer.correction_pitches and not self.is_checked:
            u_pct = COVERAGE_FACTOR * outer.correction_sigma_pct
            if fault := describe_scale_fault(outer.correction_pct, u_pct):
                return [create_fault("wrong_scale", fault)]
        return []

    # Work

    def add_check(self, entry_id: int, evidence: Evidence) -> CheckOutcome:
        """Takes a baseline or a caliper reading."""
        state = self._state
        outcome = self._classify_check(evidence)
        if outcome is not CheckOutcome.CONTRADICTS:
            self._knocks.accept_step()
            self._widen_checks()
        pct = evidence.shortfall_pct + state.outer_links.growth_pct
        checks = [*state.checks.items(), (entry_id, ScaleCheck(pct, evidence.sigma_pct, outcome))]
        state.checks = dict(checks[-_MAX_CHECKS:])
        return outcome

    def withdraw_check(self, entry_id: int) -> None:
        self._state.checks.pop(entry_id, None)
        self.heads.withdraw_baseline(entry_id)

    def accept_view(self) -> None:
        """Takes the calibration as right, although all links have changed at once."""
        self._knocks.dismiss_step(len(self._tracker.chain_map))

    def apply_repair(self) -> None:
        self._knocks.reset_level()
        self._widen_checks()
        self._map_pct = None

    def start_new_chain(self) -> None:
        """Keeps what the old chain has shown of the calibration."""
        state = self._state
        self.apply_repair()
        if self._is_roller:
            outer = state.outer_links
            if outer.levels_pct and not outer.interruption and self._list_evidence():
                error_pct = self.shortfall.pct + outer.growth_pct - outer.zero_pct
                state.calibration_error = [error_pct, self.shortfall.u_pct / COVERAGE_FACTOR]
            state.checks = {}
            state.outer_links = OuterLinkState()
            self._outer_links = OuterLinkWatcher(state.outer_links, self._sway_sigma_pct)
        vars(state.heads).update(vars(HeadState()))

    @property
    def _knock(self) -> Shortfall:
        return Shortfall(100 - 100 / (1 + self._knocks.total_pct / 100))

    def _list_evidence(self) -> list[Evidence]:
        state = self._state
        evidence = [
            Evidence(pct, sigma_pct)
            for pct, sigma_pct, outcome in state.checks.values()
            if outcome is not CheckOutcome.CONTRADICTS
        ]
        error_pct, sigma_pct = state.calibration_error or (0.0, self._calibration_sigma_pct)
        if sigma_pct is None or (self._is_roller and not state.outer_links.correction_pitches):
            return evidence
        if self._is_roller:
            pct = state.outer_links.correction_pct + error_pct
            sigma_pct = math.hypot(sigma_pct, state.outer_links.correction_sigma_pct)
        else:
            pct = 100 / (1 + state.knocks.calibration_pct / 100) - 100
            sigma_pct = math.hypot(sigma_pct, state.knocks.calibration_sigma_pct)
        return [*evidence, create_calibration_evidence(pct, sigma_pct)]

    def _classify_check(self, evidence: Evidence) -> CheckOutcome:
        pct = evidence.shortfall_pct
        u_pct = COVERAGE_FACTOR * evidence.sigma_pct
        tolerance_pct = _AGREEMENT_PCT + u_pct
        if self.shortfall.min_pct - tolerance_pct <= pct <= self.shortfall.max_pct + tolerance_pct:
            return CheckOutcome.AGREES
        min_pct = _MIN_CHECKED_SHORTFALL_PCT[self._chain.kind]
        min_pct -= max(self._state.knocks.step_pct or 0.0, 0.0)  # the step may be real growth
        if not min_pct - u_pct <= pct <= MAX_SHORTFALL_PCT + u_pct:
            return CheckOutcome.CONTRADICTS
        return CheckOutcome.RAISES if pct < self.shortfall.pct else CheckOutcome.LOWERS

    def _widen_checks(self) -> None:
        """Each compensated knock makes the checks from before it less certain."""
        if added_pct := self._knocks.added_sigma_pct:
            self._knocks.added_sigma_pct = 0.0
            self._state.checks = {
                entry_id: check._replace(sigma_pct=math.hypot(check.sigma_pct, added_pct))
                for entry_id, check in self._state.checks.items()
            }

    def _estimate_chain_pct(self, update: TrackUpdate) -> tuple[float, bool]:
        """Returns the whole chain's elongation as one frame shows it, and whether by known links.

        Known links are compared with their last lap, so that uneven wear cancels.
        """
        assert update.observation and update.observation.spacings and update.counts is not None
        spacings = update.observation.spacings
        values = self._tracker.chain_map.previous_values
        pct_per_mm = 100 / self._chain.pitch_mm
        changes_mm = [
            mm - float(values["mm"][number])
            for count, mm, pitches in zip(
                update.counts.tolist(),
                spacings.mm.tolist(),
                spacings.pitches.tolist(),
                strict=False,
            )
            if pitches == 1
            and (number := self._tracker.get_number(count)) is not None
            and values["samples"][number]
        ]
        if changes_mm and self._map_pct is None:
            total = compute_elongation(values, self._chain, closed=True)
            self._map_pct = total.elongation_pct if total else None
        if changes_mm and self._map_pct is not None:
            return self._map_pct + pct_per_mm * median(changes_mm), True
        return self._compute_frame_pct(spacings), False

    def _compute_frame_pct(self, spacings: Spacings) -> float:
        return 100 * float(spacings.mm.sum() / spacings.pitches.sum()) / self._chain.pitch_mm - 100
