"""Turns the chain's estimate and the links' findings into wear conditions."""

from collections.abc import Container

from service.config.limits import Limits
from service.rules.conditions import (
    MAX_CONDITIONS_PER_KIND,
    Condition,
    Severity,
    WearKind,
    create_link_condition,
)
from service.rules.coverage import OVERDUE_FAULT_SHARE, OVERDUE_LAPS
from service.rules.debounce import Debounce
from service.rules.findings import FINDING_KINDS, SAME_JOINT_PCT, Finding, FindingKind, Findings
from service.rules.limits import is_past_limit
from service.rules.link_checks import LinkChecks
from service.rules.pin_heads import PinHeads
from service.tracking.survey import WearEstimate
from service.tracking.tracker import Tracker
from service.tracking.update import TrackUpdate

_MAX_LOOP_PITCHES = 20_000  # after which a chain of unknown length has surely come round
_MAX_VIEW_PITCHES = 30
_EXPIRY_CHECKS_PER_LAP = 20
_MIN_REVISION_PCT = 0.005
_WIDE_U_PCT = 0.35  # from which a message gives u, and says how to narrow it
# A dirty pin looks like a missing one, and dirt must not stop a line. These kinds have no value.
_SEVERITIES: dict[FindingKind, Severity] = {"missing_pin": "warning", "unclear_joint": "fault"}


class WearEvaluator:
    """Compares readings with the limits, and owns the open findings."""

    def __init__(
        self,
        tracker: Tracker,
        limits: Limits,
        heads: PinHeads,
        baseline_pct: float,
        active: list[Condition],
    ) -> None:
        """The values of the `active` conditions have `baseline_pct` subtracted."""
        self._heads = heads
        self._baseline_pct = baseline_pct
        self._tracker = tracker
        self._limits = limits
        self.findings = Findings(active)
        if (tracker.chain.links or 0) % 2:  # an odd count explains a cranked link
            self.findings.close_matching("unclear_joint", lambda _: True)
        self._checks = LinkChecks(tracker, limits, heads, self.findings)
        self._debounce = Debounce(limits.hold_s, tracker, active)
        self._links_until_expiry = 0
        self._overdue_ids: list[int] = []
        if any(condition.kind == "unmeasured" for condition in active):
            is_overdue = tracker.chain_map.state["owed"] >= OVERDUE_LAPS
            self._overdue_ids = tracker.chain_map.ids[is_overdue].tolist()

    @property
    def section_pitches(self) -> int:
        return self._limits.section_pitches

    def set_limits(self, limits: Limits) -> None:
        """Applies `limits` to each link at its next pass."""
        self._limits = self._checks.limits = limits
        self._debounce.hold_s = limits.hold_s

    def update_findings(self, update: TrackUpdate, baseline_pct: float, is_taut: bool) -> None:
        tracker = self._tracker
        for old, new in update.key_changes:
            self.findings.rename_key(old, new)
        if abs(baseline_pct - self._baseline_pct) > _MIN_REVISION_PCT:
            self._revise_findings(baseline_pct)
        self._checks.check_links(update, self._baseline_pct, is_taut)
        self._links_until_expiry -= len(update.closed_passes)
        if self._links_until_expiry < 0 and is_taut:
            lap_pitches = len(tracker.chain_map) or _MAX_LOOP_PITCHES
            self.findings.expire_unidentified(
                set(tracker.chain_map.ids.tolist()),
                tracker.travel_pitches,
                lap_pitches + _MAX_VIEW_PITCHES,
            )
            self._links_until_expiry = lap_pitches // _EXPIRY_CHECKS_PER_LAP
        if update.laps:
            self._update_overdue_links()

    def apply_repair(
        self, link_count: int, removed_ids: Container[object], section_ids: Container[object]
    ) -> None:
        """Closes the findings that a repair of `link_count` links has resolved.

        `removed_ids` is empty if the repair's position is unknown. `section_ids` are the first
        links of the sections that reach into it. No repair can name an unidentified link, so the
        worst findings on such links are assumed to be the repaired ones.
        """
        for kind in FINDING_KINDS:
            findings = self.findings[kind].values()
            repaired_pct = [finding.pct for finding in findings if finding.key in removed_ids]
            others_pct = sorted(finding.pct for finding in findings if finding.link_id is None)
            while others_pct and len(repaired_pct) < max(link_count // 2, 1):
                repaired_pct.append(others_pct[-1])
                others_pct = [pct for pct in others_pct if pct < repaired_pct[-1] - SAME_JOINT_PCT]

            def is_repaired(finding: Finding, repaired_pct: list[float] = repaired_pct) -> bool:
                if finding.link_id is None:
                    return any(abs(finding.pct - pct) <= SAME_JOINT_PCT for pct in repaired_pct)
                return finding.link_id in removed_ids

            self.findings.close_matching(kind, is_repaired)
        self.findings.close_matching(
            "section_wear", lambda finding: finding.link_id is None or finding.key in section_ids
        )
        self._update_overdue_links()

    def start_new_chain(self) -> None:
        for kind in FINDING_KINDS:
            self.findings.close_matching(kind, lambda _: True)
        self._overdue_ids = []

    def update_level_conditions(self, wear: WearEstimate, now_s: float) -> list[Condition]:
        """Returns the debounced warnings and alarms of the chain and of its worst section."""
        conditions = self._assess_chain(wear, now_s)
        if section := self.findings.find_worst("section_wear"):
            # Of many sections, one reads long merely because its outer links' heads are eccentric.
            pct = section.pct - self._heads.compute_section_u_pct(self.section_pitches)
            conditions += [
                self._create_condition("section_wear", severity, section)
                for severity in self._list_levels_reached("section_wear", pct, now_s)
            ]
        return self._debounce.confirm_conditions(conditions, now_s)

    def get_link_conditions(self) -> list[Condition]:
        conditions = [
            self._create_condition(kind, _SEVERITIES.get(kind, "alarm"), finding)
            for kind in FINDING_KINDS
            if kind != "section_wear"
            for finding in self.findings.select_reported(kind, MAX_CONDITIONS_PER_KIND)
        ]
        if self._overdue_ids:
            chain_map = self._tracker.chain_map
            is_fault = len(self._overdue_ids) > OVERDUE_FAULT_SHARE * len(chain_map)
            first = f"link {chain_map.find_number(self._overdue_ids[0])}"
            message = f"{first} has not been measured for many laps: see what hides it"
            if len(self._overdue_ids) > 1:
                message = (
                    f"{len(self._overdue_ids)} links, the first of them {first}, have not been "
                    "measured for many laps: see what hides them"
                )
            severity: Severity = "fault" if is_fault else "warning"
            conditions.append(Condition(kind="unmeasured", severity=severity, message=message))
        return conditions

    def _revise_findings(self, baseline_pct: float) -> None:
        """Converts the open findings to a new estimate of the scale."""
        change_pct = self._baseline_pct - baseline_pct
        self._baseline_pct = baseline_pct
        self.findings.shift_values("section_wear", change_pct, 0.0)
        limits = self._limits
        self.findings.shift_values("joint_wear", change_pct, limits.joint_pct - limits.deadband_pct)

    def _assess_chain(self, wear: WearEstimate, now_s: float) -> list[Condition]:
        """A part of the loop is judged as a section, until it is long enough to have sections."""
        kind: WearKind = "chain_wear"
        pct = judged_pct = wear.elongation_pct
        message = f"the chain is {pct:.2f} % long"
        if wear.is_partial:
            if self.findings["section_wear"] or self._checks.has_checked_section:
                return []
            kind = "section_wear"
            # So few links may be long because of one joint, which has its own alarm.
            judged_pct = wear.median_pct - self._heads.compute_section_u_pct(wear.link_count)
            message = f"the {wear.link_count} pitches seen so far are {pct:.2f} % long"
        elif wear.u_pct > _WIDE_U_PCT:
            message += f", give or take {wear.u_pct:.2f}: a caliper reading narrows that"
        return [
            Condition(kind=kind, severity=severity, message=message, value_pct=round(pct, 3))
            for severity in self._list_levels_reached(kind, min(pct, judged_pct), now_s)
        ]

    def _list_levels_reached(self, kind: str, pct: float, now_s: float) -> list[Severity]:
        """The deadband keeps a level that has been reached, but must not help to reach one."""
        limits = self._limits
        levels: dict[Severity, float] = {"warning": limits.warning_pct, "alarm": limits.alarm_pct}
        return [
            severity
            for severity, limit_pct in levels.items()
            if is_past_limit(
                pct,
                limit_pct - limits.deadband_pct * self._debounce.has_held(kind, severity, now_s),
            )
        ]

    def _update_overdue_links(self) -> None:
        """A link that has been reported stays overdue until it is measured."""
        chain_map = self._tracker.chain_map
        unmeasured_ids = chain_map.ids[chain_map.state["owed"] > 0].tolist()
        overdue_ids = {*self._overdue_ids, *chain_map.find_overdue_ids(OVERDUE_LAPS).tolist()}
        self._overdue_ids = [link_id for link_id in unmeasured_ids if link_id in overdue_ids]

    def _create_condition(
        self, kind: FindingKind, severity: Severity, finding: Finding
    ) -> Condition:
        link = (
            None
            if finding.link_id is None
            else self._tracker.chain_map.find_number(finding.link_id)
        )
        return create_link_condition(
            (kind, severity, None if link is None else finding.link_id),
            link,
            self._tracker.chain.pitch_mm,
            None if kind in _SEVERITIES else finding.pct,
            self._limits.section_pitches,
        )
