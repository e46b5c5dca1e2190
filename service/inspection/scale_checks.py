"""Turns a baseline or a caliper reading into evidence of a line's scale."""

import math
from dataclasses import dataclass

import numpy as np

from service.errors import ConflictError
from service.geometry.scale import (
    compute_caliper_sigma_pct,
    create_length_evidence,
    create_new_chain_evidence,
)
from service.geometry.types import COVERAGE_FACTOR
from service.maintenance.work import Caliper, compare_caliper
from service.rules.chain_scale import ChainScale, CheckOutcome
from service.rules.chain_wear import ChainWearEvaluator
from service.rules.limits import NEW_CHAIN_PCT
from service.tracking.parameters import Elongation
from service.tracking.survey import WearEstimate
from service.tracking.tracker import Tracker
from service.tracking.update import Lap

_UNEVEN_WEAR_SHARE = 0.15  # the standard deviation of a joint's wear, over the mean wear
_OVERRULING_PCT = 0.25  # by which a checked chain must lie below its peak to lower that
_CHECK_ADVICE = "check the tension, chain.pitch_mm and the calibration"
_OUTCOMES = {
    CheckOutcome.AGREES: "they agree",
    CheckOutcome.RAISES: f"they disagree, and both count: {_CHECK_ADVICE}, then measure again",
    CheckOutcome.LOWERS: f"they disagree, and both count: {_CHECK_ADVICE}, then measure again",
    CheckOutcome.CONTRADICTS: f"they disagree: {_CHECK_ADVICE}",
}


@dataclass
class ScaleChecks:
    _scale: ChainScale
    _chain: ChainWearEvaluator
    _tracker: Tracker

    def add_baseline(self, entry_id: int) -> str:
        """Returns the outcome for the audit trail. Raises `ConflictError` unless the chain is new."""
        measured = self._chain.measured
        if measured is None or not self._chain.has_measured_lap or self._chain.is_slack:
            raise ConflictError("a baseline needs a whole measured lap: let the chain run first")
        shortfall = self._scale.shortfall
        true_pct = shortfall.to_true_pct(measured.elongation_pct)
        if true_pct - (shortfall.max_pct - shortfall.pct) > NEW_CHAIN_PCT:
            raise ConflictError(
                f"the chain measures {true_pct:+.2f} %, and a new one is within {NEW_CHAIN_PCT} %: "
                "a baseline here would hide wear"
            )
        evidence = create_new_chain_evidence(measured.elongation_pct, _get_noise_pct(measured))
        if self._scale.add_check(entry_id, evidence) is CheckOutcome.CONTRADICTS:
            self._scale.withdraw_check(entry_id)
            raise ConflictError(f"the chain measures {true_pct:+.2f} %: {_CHECK_ADVICE}")
        links = Lap(self._tracker.chain_map.ids, self._tracker.get_latest_values())
        self._scale.heads.set_baseline(entry_id, links)
        return f"baseline {evidence.shortfall_pct:+.3f} %"

    def add_caliper(self, entry_id: int, work: Caliper) -> str:
        """Returns the outcome for the audit trail."""
        caliper_pct, camera = self._compare_relative(work)
        text = f"caliper {caliper_pct:.2f} % ({work.describe_length()}); camera "
        if camera is None:
            return text + "has no figure there; so nothing is checked"
        relative_pct, sigma_pct = camera
        camera_pct = self._scale.shortfall.to_true_pct(relative_pct)
        sigma_pct = math.hypot(sigma_pct, compute_caliper_sigma_pct(work.mm))
        evidence = create_length_evidence(relative_pct, caliper_pct, sigma_pct)
        outcome = self._scale.add_check(entry_id, evidence)
        wear = self._chain.wear
        if (
            outcome is CheckOutcome.AGREES
            and wear
            and wear.elongation_pct - wear.latest_pct > _OVERRULING_PCT
        ):
            self._chain.restart_peak()
        difference_pct = camera_pct - caliper_pct
        return text + f"{camera_pct:.2f} %, difference {difference_pct:+.2f}; {_OUTCOMES[outcome]}"

    def compare_caliper(self, work: Caliper) -> tuple[float, float | None]:
        """Returns the caliper's elongation in percent, and the camera's for the same links."""
        caliper_pct, camera = self._compare_relative(work)
        return caliper_pct, camera and self._scale.shortfall.to_true_pct(camera[0])

    def _compare_relative(self, work: Caliper) -> tuple[float, tuple[float, float] | None]:
        """Returns the caliper's elongation, and the camera's relative one with its sigma.

        The camera knows the whole chain better than a few links, so it stands for them unless they
        clearly differ from it.
        """
        tracker = self._tracker
        measured = None if self._chain.is_predicted else self._chain.measured
        values = self._scale.heads.correct_lap(
            Lap(tracker.chain_map.ids, tracker.get_latest_values())
        ).values
        chain_pct = None
        if measured:
            is_shortened = measured.elongation_pct - measured.latest_pct > _OVERRULING_PCT
            chain_pct = measured.latest_pct if is_shortened else measured.elongation_pct
        pitch_mm = tracker.chain.pitch_mm
        caliper_pct, span_pct = compare_caliper(work, pitch_mm, chain_pct, values["mm"])
        if measured is None or chain_pct is None or span_pct is None:
            return caliper_pct, None
        sigmas_pct = [_get_noise_pct(measured)]
        if tracker.chain.kind == "roller" and work.pitches % 2:  # it has one inner link too many
            sigmas_pct.append(chain_pct / work.pitches)
        if work.first is not None:
            link_u_pct = 100 * float(np.nanmean(values["u_mm"])) / pitch_mm
            span_u_pct = link_u_pct / math.sqrt(work.pitches / 2)
            if abs(span_pct - chain_pct) > span_u_pct:
                return caliper_pct, (
                    span_pct,
                    math.hypot(span_u_pct / COVERAGE_FACTOR, *sigmas_pct),
                )
        other_share = max(1 - work.pitches / tracker.lap_pitches, 0)
        joint_count = work.pitches / 2
        sigmas_pct.append(_UNEVEN_WEAR_SHARE * caliper_pct * math.sqrt(other_share / joint_count))
        sigmas_pct.append(measured.sampling_u_pct / COVERAGE_FACTOR)
        return caliper_pct, (chain_pct, math.hypot(*sigmas_pct))


def _get_noise_pct(measured: WearEstimate) -> float:
    """Returns the sigma of the estimate's noise. Its constant errors become part of the shortfall."""
    variance = max(measured.u_pct**2 - Elongation.SYSTEMATIC_U_PCT**2, 0)
    return math.sqrt(variance) / COVERAGE_FACTOR
