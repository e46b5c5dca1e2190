"""The whole chain's wear estimate, and whether it can be trusted.

Wear only grows, and slack only shortens. So the estimate is held at the peak that whole laps have
shown, and a chain that reads much shorter than that peak is slack.

The state holds relative elongations, as the tracker measures them. They become true ones on the
way out, so a new estimate of the scale changes none of it.
"""

import math
from dataclasses import dataclass, field, replace
from statistics import median

from service.geometry.scale import NEW_LENGTH_PCT
from service.geometry.types import COVERAGE_FACTOR
from service.rules.chain_scale import ChainScale, describe_large_shortfall, describe_short_chain
from service.rules.conditions import Condition, create_fault
from service.rules.limits import NEW_CHAIN_PCT, is_like_new, is_past_limit
from service.tracking.parameters import Elongation
from service.tracking.survey import WearEstimate
from service.tracking.tracker import Tracker
from service.tracking.update import TrackUpdate

_LINKS_PER_FRAME = 1000  # a longer chain's elongation is recomputed less often than every frame
_NOISE_PCT = 0.05  # of a lap's estimate
_NOISY_LAP_U = 1.25  # times its u, by which a noisy lap counts less towards the peak
_SLACK_SHARE = 0.4  # of the peak: a larger fall is not explained by grease
_MIN_SLACK_PCT = 0.25
_MAX_SLACK_PCT = 0.5
_SHORTER_THAN_NEW_PCT = -0.12
_PEAK_LAPS = 3  # whose median is a candidate for the peak
_MIN_OPEN_LAPS = 10  # while the loop's length is unknown, the peak is the least wear of these...
_MAX_OPEN_LAPS = 100  # ...to these laps
_SWAY_PITCHES = 20  # over which sway begins to average out
_MAX_SCALE_DOUBT_PCT = 0.25  # if the chain may be longer by more, that counts against the limit
_MAX_CLEARANCE_PCT = 0.5  # if unknown; links that alternate by more are under tension
_CHECK_ADVICE = "record a baseline or a caliper reading"


@dataclass
class WearState:
    baseline_pct: float = 0.0  # a relative elongation less this is a true one
    last_lap: WearEstimate | None = None
    laps_pct: list[float] = field(default_factory=list)  # the latest laps
    peak_pct: float | None = None  # the most that laps have shown, less what was repaired
    trend_from_lap: int | None = None  # ID of the first lap since a repair
    is_verified: bool = False  # the chain has shown wear, or was recorded as new
    chain_type: list[str | float] | None = None  # the kind and pitch that this state assumes


class ChainWearEvaluator:
    def __init__(
        self,
        state: WearState,
        scale: ChainScale,
        tracker: Tracker,
        is_simulated: bool,
        active: list[Condition],
    ) -> None:
        self._state = state
        self._scale = scale
        self._tracker = tracker
        self._is_roller = tracker.chain.kind == "roller"
        self._is_simulated = is_simulated
        self._has_shortened = any(condition.kind == "slack_chain" for condition in active)
        self._is_flapping = False
        self._frames_to_skip = 0
        self._lap_u_pct = 0.0
        self.measured: WearEstimate | None = None  # relative, and not held at the peak
        self._resume_last_lap()

    def update_estimate(self, update: TrackUpdate, is_all_seen: bool) -> None:
        """`is_all_seen` says that the links which have not passed never will."""
        tracker = self._tracker
        self._frames_to_skip -= bool(update.changed_counts)
        if (update.changed_counts and self._frames_to_skip < 0) or update.laps:
            if estimate := tracker.estimate_wear():
                estimate = (
                    replace(estimate, seen_share=1.0, whole=True) if is_all_seen else estimate
                )
                self.measured = self._average_sway(estimate)
                self._lap_u_pct = estimate.u_pct
            self._frames_to_skip = len(tracker.chain_map) // _LINKS_PER_FRAME
            self._check_shortening()
        if (measured := self.measured) is None:
            return
        shortfall = self._scale.shortfall
        true_pct = shortfall.to_true_pct(measured.elongation_pct)
        self._state.baseline_pct = measured.elongation_pct - true_pct
        u_pct = math.hypot(
            measured.u_pct, min(shortfall.max_pct - shortfall.pct, _MAX_CLEARANCE_PCT)
        )
        if self._is_roller and not is_like_new(min(true_pct, measured.elongation_pct), u_pct):
            self._state.is_verified |= measured.pitches >= _SWAY_PITCHES or not self._is_simulated
        if update.laps:
            self._is_flapping = tracker.chain_map.has_loose_joints()
            if not self._scale.get_faults() and not self._describe_slack(measured):
                self._end_lap(measured)

    @property
    def wear(self) -> WearEstimate | None:
        """The true elongation, held at the peak."""
        if (measured := self.measured) is None:
            return None
        shortfall = self._scale.shortfall
        pct = measured.elongation_pct
        if self._state.peak_pct is not None:
            pct = max(pct, self._state.peak_pct - _NOISE_PCT / 2)
        return replace(
            measured,
            elongation_pct=shortfall.to_true_pct(pct),
            u_pct=math.hypot(measured.u_pct, shortfall.u_pct, measured.sampling_u_pct),
            latest_pct=shortfall.to_true_pct(measured.latest_pct),
            median_pct=shortfall.to_true_pct(measured.median_pct),
        )

    @property
    def has_measured_lap(self) -> bool:
        return bool(self._state.last_lap and self._state.last_lap.pitches)

    @property
    def is_predicted(self) -> bool:
        """Whether the estimate is what recorded work should have left, and not yet a measurement."""
        is_whole = self.measured and self.measured.whole
        return bool(self._state.last_lap and not self.has_measured_lap and not is_whole)

    @property
    def is_slack(self) -> bool:
        return self._has_shortened or self._is_flapping

    @property
    def unverified_reason(self) -> str | None:
        """Why the estimate is not yet evidence of health."""
        scale = self._scale
        if self._is_simulated:
            return None
        chain = self._tracker.chain
        if not scale.is_checked and (
            reason := describe_large_shortfall(chain, scale.shortfall.pct)
        ):
            return f"{reason}, then {_CHECK_ADVICE}"
        may_be_slack = scale.is_contradicted and self._reads_as_new()
        if (self._state.is_verified or scale.is_checked) and not may_be_slack:
            return None
        if not self._is_roller:
            return (
                "offset chain has no outer links to prove chain.pitch_mm by: check the pitch "
                f"against a spare link, then {_CHECK_ADVICE}"
            )
        return (
            "the chain reads as new, as a slack one would: "
            f"see that the run is taut, then {_CHECK_ADVICE}"
        )

    def get_faults(self, alarm_pct: float) -> list[Condition]:
        """Returns the reasons to distrust the estimate."""
        if faults := self._scale.get_faults():
            return faults
        if (measured := self.measured) is None or (wear := self.wear) is None:
            return []
        if message := self._describe_slack(measured):
            return [create_fault("slack_chain", message)]
        shortfall = self._scale.shortfall
        doubt_pct = min(shortfall.pct - shortfall.min_pct, shortfall.u_pct)
        is_averaged = measured.pitches >= _SWAY_PITCHES
        if is_averaged and (message := describe_short_chain(wear.elongation_pct, measured.u_pct)):
            return [create_fault("wrong_scale", message)]
        upper_pct = wear.elongation_pct + doubt_pct
        if (
            is_averaged
            and doubt_pct > _MAX_SCALE_DOUBT_PCT
            and is_past_limit(upper_pct, alarm_pct)
            and not is_past_limit(wear.elongation_pct, alarm_pct)
        ):
            message = (
                f"cannot tell: the chain is {wear.elongation_pct:.2f} % long, but its scale is so "
                f"uncertain that it could be {upper_pct:.2f} %: record a caliper reading"
            )
            return [create_fault("wrong_scale", message)]
        return []

    def restart_peak(self) -> None:
        """Forgets what earlier laps have shown, since a check under tension has overruled them."""
        self._reset_laps(None)

    def start_new_chain(self) -> None:
        state = self._state
        self._scale.start_new_chain()
        state.is_verified |= self._is_roller
        state.baseline_pct = self._scale.shortfall.pct
        if state.last_lap:
            state.last_lap = WearEstimate(state.baseline_pct + NEW_LENGTH_PCT, NEW_CHAIN_PCT)
        self._reset_laps(None)
        self._resume_last_lap()

    def apply_repair(self, new_share: float, change_pct: float | None) -> None:
        """Lowers the estimate after `new_share` of the links were replaced.

        `change_pct` is the change that the chain map predicts, if it can. The peak is lowered and
        not discarded, so that slack is still detected after a repair.
        """
        state = self._state
        self._scale.apply_repair()
        last = state.last_lap
        before_pct = state.peak_pct or (last.elongation_pct if last else 0.0)
        wear_pct = max(before_pct - state.baseline_pct, 0.0)
        change_pct = min(change_pct or 0.0, -new_share * wear_pct * (1 if change_pct else 2))
        if last:
            state.last_lap = replace(
                last, elongation_pct=last.elongation_pct + change_pct, pitches=0
            )
        self._reset_laps(state.peak_pct and state.peak_pct + change_pct)
        self._resume_last_lap()

    def _reads_as_new(self) -> bool:
        return (wear := self.wear) is not None and is_like_new(wear.latest_pct, 0.0)

    def _average_sway(self, estimate: WearEstimate) -> WearEstimate:
        if not estimate.whole or (level := self._scale.averaged_level) is None:
            return estimate
        pct, sigma_pct = level
        u_pct = math.hypot(COVERAGE_FACTOR * sigma_pct, Elongation.SYSTEMATIC_U_PCT)
        if u_pct > estimate.u_pct or abs(pct - estimate.elongation_pct) > 2 * estimate.u_pct:
            return estimate
        return replace(estimate, elongation_pct=pct, u_pct=u_pct)

    def _resume_last_lap(self) -> None:
        """Uses the last lap's estimate until frames give a new one."""
        state = self._state
        self.measured = None
        if last := state.last_lap:
            pct = last.elongation_pct
            self.measured = WearEstimate(pct, last.u_pct, pct, pitches=_SWAY_PITCHES)
            if state.peak_pct is not None or state.laps_pct:
                self._tracker.restore_wear(self.measured)

    def _end_lap(self, measured: WearEstimate) -> None:
        state = self._state
        state.last_lap = measured
        is_closed = bool(len(self._tracker.chain_map))
        if is_closed and not measured.whole:
            return
        # The greatest of many noisy laps would lie above the truth.
        is_noisy = measured.u_pct > 2 * _NOISE_PCT
        pct = measured.elongation_pct - is_noisy * _NOISY_LAP_U * measured.u_pct
        state.laps_pct = [*state.laps_pct, pct][-(_PEAK_LAPS if is_closed else _MAX_OPEN_LAPS) :]
        if is_closed or len(state.laps_pct) >= _MIN_OPEN_LAPS:
            # Of an open loop, any stretch may be newer than the rest.
            level = median(state.laps_pct) if is_closed else min(state.laps_pct)
            state.peak_pct = level if state.peak_pct is None else max(level, state.peak_pct)

    def _reset_laps(self, peak_pct: float | None) -> None:
        state = self._state
        self._has_shortened = self._is_flapping = False
        state.laps_pct = []
        state.peak_pct = peak_pct
        state.trend_from_lap = None

    def _check_shortening(self) -> None:
        measured = self.measured
        peak_pct = self._state.peak_pct
        if measured is None or peak_pct is None:
            self._has_shortened &= measured is None
        elif measured.whole or not len(self._tracker.chain_map):
            wear_pct = peak_pct - self._state.baseline_pct
            limit_pct = min(max(_SLACK_SHARE * wear_pct, _MIN_SLACK_PCT), _MAX_SLACK_PCT)
            limit_pct = limit_pct / 2 if self._has_shortened else limit_pct + self._lap_u_pct
            self._has_shortened = peak_pct - measured.latest_pct > limit_pct

    def _describe_slack(self, measured: WearEstimate) -> str | None:
        state = self._state
        if self._has_shortened and state.peak_pct is not None:
            return (
                f"wear has fallen from {state.peak_pct - state.baseline_pct:.2f} to "
                f"{measured.latest_pct - state.baseline_pct:.2f} %: "
                "the run is slack, or a repair was not recorded"
            )
        if self._is_flapping:
            return "joints open and close from lap to lap: the run is slack"
        is_short = measured.elongation_pct + measured.u_pct < _SHORTER_THAN_NEW_PCT
        if is_short and self._is_roller and measured.pitches >= _SWAY_PITCHES:
            return "the inner links are shorter than new: the run is pushed together, not taut"
        return None
