"""Compares each link with the limits as it passes."""

import math
from dataclasses import replace

import numpy as np

from service.config.limits import Limits
from service.geometry.plates import CONFIDENT_OUTER_SCORE
from service.geometry.run import MAX_GAP_PITCHES
from service.geometry.spans import estimate_longest_link
from service.geometry.types import Floats
from service.rules.findings import SAME_JOINT_PCT, Finding, FindingKind, Findings
from service.rules.limits import is_past_limit, is_within_limit
from service.rules.pin_heads import PinHeads
from service.tracking.chain_map import LinkValues
from service.tracking.passes import Reading
from service.tracking.survey import compute_joint_wear
from service.tracking.tracker import Tracker
from service.tracking.update import BrokenJoint, LinkKey, TrackUpdate

_MISPLACED_PIN_PCT = -1.0  # beside a spacing this short, a long one is a badly located pin
_INNER_LINK_WEAR_PCT = 0.3  # by which inner links must be longer to be recognized by length
# Of a possible scale error, taken out of a joint. It may be sway, and all of it would delay alarms.
_JOINT_REFERENCE_SHARE = 0.5
_MAX_PASS_PITCHES = 12  # of travel, within which readings of a link belong to one pass
_MAX_PASS_LAPS = 0.75
_KINK_REACH_LINKS = 6  # over which one kink can bend the run
_PARTIAL_GROWTH_SHARE = 0.4  # of `sudden_pct`, from which the next pass's growth is added


class LinkChecks:
    """Opens and closes entries of `findings`."""

    def __init__(
        self, tracker: Tracker, limits: Limits, heads: PinHeads, findings: Findings
    ) -> None:
        self._heads = heads
        self.limits = limits
        self._tracker = tracker
        self._findings = findings
        self._pct_per_mm = 100 / tracker.chain.pitch_mm
        self._baseline_pct = 0.0
        self._is_taut = False
        self.has_checked_section = False
        self._lengths: dict[int, tuple[float, float] | None] = {}  # by count, for one frame
        self._bent_ids = set[int]()  # of the links whose last pass was curved
        self._values_before_growth: dict[LinkKey, tuple[LinkValues, float]] = {}  # with the travel

    def check_links(self, update: TrackUpdate, baseline_pct: float, is_taut: bool) -> None:
        """A reading within limits counts against a finding only if the chain `is_taut`."""
        self._baseline_pct = baseline_pct
        self._is_taut = is_taut
        self._lengths = {}
        if update.changed_counts:
            self._check_joints(update.changed_counts)
            self._check_frame(update)
        for count in sorted(set(update.changed_counts)):
            if link := self._tracker.get_reading(count):
                self._check_growth(link)
                lift_pct = self._pct_per_mm * link.lift_mm
                self._apply_limit("kinked_joint", self.limits.kink_pct, link, lift_pct, 0.0)
                self._check_pin(link)
                if self._tracker.chain.kind == "roller":
                    self._check_outer_plate(link)
                for first in count, count + 1 - self.limits.section_pitches:
                    self._check_section(first)
        for joint in update.broken_joints:
            self._check_broken_joint(joint)
        for count, is_bent in update.bent_by_count.items():
            if is_bent or self._bent_ids:
                self._check_bend(count, is_bent)

    def _check_joints(self, changed: list[int]) -> None:
        """A new reading also changes the pairs that its neighbours are in."""
        counts = sorted({count + step for count in changed for step in (-2, -1, 0, 1, 2)})
        links = [self._tracker.get_reading(count) for count in counts]
        mm: Floats = np.array([(self._get_length(count) or (np.nan,))[0] for count in counts])
        # Only noise delays an alarm. The heads' offsets never average out, and may hide as much.
        u_mm: Floats = np.array([link.u_mm if link else np.nan for link in links])
        affected = {count + step for count in changed for step in (-1, 0, 1)}
        joints = compute_joint_wear(
            self._pct_per_mm * mm - 100, self._pct_per_mm * u_mm, closed=False
        )
        for link, pct, u_pct in zip(links, *(column.tolist() for column in joints), strict=True):
            if link and link.count in affected:
                wear_pct = pct - self._baseline_pct
                if wear_pct > self.limits.joint_pct:
                    reference_pct = self._compute_reference_error_pct(link.correction_pct)
                    wear_pct -= _JOINT_REFERENCE_SHARE * reference_pct
                self._apply_limit("joint_wear", self.limits.joint_pct, link, wear_pct, u_pct)

    def _check_frame(self, update: TrackUpdate) -> None:
        """Checks the frame's own spacings, since after a miscount a reading mixes several links.

        The spacings at the run's ends are skipped, since their far pin could be a bolt.
        """
        observation = update.observation
        if observation is None or update.counts is None or not (spacings := observation.spacings):
            return
        tracker = self._tracker
        limit_pct = self.limits.joint_pct
        pitches = spacings.pitches
        pct = self._pct_per_mm * spacings.mm - 100 * pitches
        if len(pct) < 3 or (pitches.max() == 1 and pct.max() < limit_pct):
            return
        pair_pct = (pct[1:] + pct[:-1]) / (pitches[1:] + pitches[:-1])
        inner_link_pct = 2 * min(max(float(np.median(pair_pct)), 0), limit_pct + self._baseline_pct)
        link_pct = estimate_longest_link(pct, pitches, inner_link_pct)
        reference_pct = self._compute_reference_error_pct(spacings.correction_pct)
        reference_pct *= _JOINT_REFERENCE_SHARE
        for row in range(1, len(pct) - 1):
            if min(pct[row - 1], pct[row + 1]) < _MISPLACED_PIN_PCT:
                continue
            # A span across a hidden pin holds an outer link, which has no wear.
            is_single = pitches[row - 1 : row + 2] == 1
            partner_pct = (pct[row - 1 : row + 2] * is_single).min() if is_single[1] else 0.0
            joint_pct = float(link_pct[row] + partner_pct) / 2 - self._baseline_pct - reference_pct
            if not is_past_limit(joint_pct, limit_pct, self._pct_per_mm * spacings.u_mm[row] / 2):
                continue
            links = [tracker.get_reading(count) for count in range(*update.counts[row : row + 2])]
            if not any(
                tracker.get_key(r.count) in self._findings["joint_wear"] for r in links if r
            ):
                finding = Finding(
                    (-observation.frame_number - 1, row),
                    joint_pct,
                    tracker.travel_pitches,
                    links[0],
                )
                self._findings.add_suspect("joint_wear", finding, observation.frame_number)

    def _check_broken_joint(self, joint: BrokenJoint) -> None:
        if not is_past_limit(joint.wear_pct, self.limits.joint_pct):
            return
        finding = Finding(joint.key, joint.wear_pct, self._tracker.travel_pitches, joint.reading)
        kind: FindingKind = "unclear_joint" if joint.may_be_cranked else "joint_wear"
        if joint.reading and not joint.is_confirmed:
            self._findings.add_suspect(kind, finding, joint.reading.frame_number)
        else:
            self._findings[kind][joint.key] = finding

    def _check_growth(self, link: Reading) -> None:
        if (previous := self._get_previous_lap_value(link)) is None:
            return
        limit_pct = self.limits.sudden_pct
        reference = self._select_growth_reference(link, previous)
        pct = self._pct_per_mm * (link.mm - float(reference["mm"]))
        if is_past_limit(pct, limit_pct):
            # A link that is no longer than others of its parity was slack on the previous lap.
            peers_mm = min((r.mm for r in self._get_neighbours(link, -2, 2)), default=math.inf)
            if self._pct_per_mm * (link.mm - peers_mm) < limit_pct / 2:
                return
            loss_pct = self._get_neighbour_loss_pct(link)
            if loss_pct > limit_pct / 2 and pct - loss_pct < limit_pct:
                return
        u_pct = self._pct_per_mm * math.hypot(link.u_mm, reference["u_mm"])
        self._apply_limit("sudden_change", limit_pct, link, pct, u_pct)

    def _select_growth_reference(self, link: Reading, previous: LinkValues) -> LinkValues:
        """Returns `previous`, or the value before it if the link had already grown on that pass.

        A joint that opens in mid-view shows a part of that on one pass, and the rest on the next.
        """
        tracker = self._tracker
        key = tracker.get_key(link.count)
        earlier, travel = self._values_before_growth.get(key, (previous, math.inf))
        if 0.5 < abs(tracker.travel_pitches - travel) / tracker.lap_pitches < 1.5:
            return earlier
        self._values_before_growth.pop(key, None)
        pct = self._get_growth_pct(link)
        min_pct = _PARTIAL_GROWTH_SHARE * self.limits.sudden_pct
        if pct >= min_pct and self._get_neighbour_loss_pct(link) < pct / 2:
            self._values_before_growth[key] = previous.copy(), tracker.travel_pitches
        return previous

    def _get_neighbour_loss_pct(self, link: Reading) -> float:
        """Length that has only moved to `link` from a neighbour belongs to a hidden pin."""
        neighbours = self._get_neighbours(link, -2, -1, 1, 2)
        return -min(map(self._get_growth_pct, neighbours), default=0.0)

    def _check_pin(self, link: Reading) -> None:
        """A pin that has never been seen is not missing but covered, as by an attachment."""
        tracker = self._tracker
        key = tracker.get_key(link.count)
        if link.is_direct and self._findings["unclear_joint"]:
            self._findings.add_clean_reading("unclear_joint", key, tracker.travel_pitches, 0)
        if link.is_pin_missing is False and self._findings["missing_pin"]:
            self._findings.add_clean_reading("missing_pin", key, tracker.travel_pitches, 0)
        elif link.is_pin_missing:
            number = tracker.get_number(link.count)
            if number is not None and tracker.chain_map.state["direct"][number]:
                self._findings["missing_pin"][key] = Finding(
                    key, 100.0, tracker.travel_pitches, link
                )

    def _check_outer_plate(self, link: Reading) -> None:
        mm, u_mm = self._get_length(link.count) or (link.mm, link.u_mm)
        pct = self._pct_per_mm * mm - 100
        limit_pct = self.limits.outer_link_pct
        if is_past_limit(pct, limit_pct):
            # A length from several frames can only confirm what one frame has shown.
            is_suspect = self._findings.is_suspect("outer_link", self._tracker.get_key(link.count))
            if not ((link.is_direct or is_suspect) and self._is_outer(link)):
                return
            pct -= self._compute_reference_error_pct(link.correction_pct)
            u_mm = max(u_mm, link.comparison_u_mm)
        self._apply_limit("outer_link", limit_pct, link, pct, self._pct_per_mm * u_mm)

    def _compute_reference_error_pct(self, correction_pct: float | None) -> float:
        if self._tracker.is_short_view:  # the scale filter has it in the link's u
            return 0.0
        return self._heads.compute_reference_error_pct(correction_pct)

    def _is_outer(self, link: Reading) -> bool:
        """Decides by the plates or, where they are ambiguous, by two clearly worn neighbours."""
        if len(adjacent := self._get_neighbours(link, -1, 1)) < 2:
            return False
        outerness = (link.outerness - (adjacent[0].outerness + adjacent[1].outerness) / 2) / 2
        if abs(outerness) >= CONFIDENT_OUTER_SCORE:
            return link.outerness > 0 > max(r.outerness for r in adjacent)
        # With an odd count, the parity flips at the cranked link, which is neither kind.
        peers_mm = max((r.mm + r.u_mm for r in self._get_neighbours(link, -2, 2)), default=math.inf)
        return self._pct_per_mm * (min(r.mm for r in adjacent) - peers_mm) > _INNER_LINK_WEAR_PCT

    def _check_section(self, first: int) -> None:
        limits = self.limits
        counts = range(first, first + limits.section_pitches)
        if None in (self._get_length(counts[0]), self._get_length(counts[-1])):
            return
        lengths = list(filter(None, map(self._get_length, counts)))
        if len(lengths) < len(counts):
            return
        self.has_checked_section = True
        mean_mm = sum(mm for mm, _ in lengths) / len(lengths)
        pct = self._pct_per_mm * mean_mm - 100 - self._baseline_pct
        if not self._findings["section_wear"] and pct < limits.warning_pct - limits.deadband_pct:
            return
        links = list(filter(None, map(self._tracker.get_reading, counts)))
        key = self._tracker.get_key(first)
        findings = self._findings["section_wear"]
        known = findings.get(key)
        if known and pct < known.pct - limits.deadband_pct and not self._is_same_pass(known):
            self._add_clean_reading("section_wear", links[0])
        elif is_past_limit(pct, limits.warning_pct - limits.deadband_pct):
            newest = max(links, key=lambda link: link.frame_number)
            reading = replace(
                links[0], frame_number=newest.frame_number, spacing_index=newest.spacing_index
            )
            findings[key] = Finding(key, pct, self._tracker.travel_pitches, reading)
        elif known and self._is_same_pass(known):
            del findings[key]

    def _is_same_pass(self, finding: Finding) -> bool:
        """Within one pass, a later estimate supersedes the finding's."""
        is_near = abs(self._tracker.travel_pitches - finding.travel) < self._pass_pitches
        return self._is_taut and is_near and bool(finding.reading) and not finding.clean_passes

    def _check_bend(self, count: int, is_bent: bool) -> None:
        """A curve that comes with one link on two passes, and not with the rest, is no sag."""
        tracker = self._tracker
        if not isinstance(key := tracker.get_key(count), int):
            return
        nearby = range(count - _KINK_REACH_LINKS, count + _KINK_REACH_LINKS + 1)
        if is_bent and key in self._bent_ids and any(map(tracker.get_reading, nearby)):
            findings = self._findings["kinked_joint"]
            if key in findings or not any(tracker.get_key(other) in findings for other in nearby):
                findings[key] = Finding(key, 0.0, tracker.travel_pitches)
        self._bent_ids = self._bent_ids | {key} if is_bent else self._bent_ids - {key}

    def _apply_limit(
        self, kind: FindingKind, limit_pct: float, link: Reading, pct: float, u_pct: float
    ) -> None:
        if is_past_limit(pct, limit_pct, u_pct):
            self._open_finding(kind, link, pct)
        elif self._findings.has_any(kind) and is_within_limit(
            pct, limit_pct - self.limits.deadband_pct, u_pct
        ):
            self._add_clean_reading(kind, link)

    def _open_finding(self, kind: FindingKind, link: Reading, pct: float) -> None:
        """Across a hidden pin, a worn link's excess may be assigned to another link of the span."""
        finding = Finding(
            self._tracker.get_key(link.count), pct, self._tracker.travel_pitches, link
        )
        findings = self._findings[kind]
        steps = range(1 - MAX_GAP_PITCHES, MAX_GAP_PITCHES)
        span_keys = {self._tracker.get_key(link.count + step) for step in steps if step}
        others = [findings[key] for key in span_keys & findings.keys()]
        if others and not link.is_direct and finding.key not in findings:
            return
        if link.sample_count > 1 or (kind != "kinked_joint" and self._is_as_on_previous_lap(link)):
            findings[finding.key] = finding
            for other in others if link.is_direct else ():
                is_inferred = other.reading is not None and not other.reading.is_direct
                if is_inferred and abs(other.pct - pct) < SAME_JOINT_PCT:
                    del findings[other.key]
        elif all(
            self._pct_per_mm * other.mm - 100 >= _MISPLACED_PIN_PCT
            for other in self._get_neighbours(link, -1, 1)
        ):
            self._findings.add_suspect(kind, finding, link.frame_number)

    def _add_clean_reading(self, kind: FindingKind, link: Reading) -> None:
        tracker = self._tracker
        key = tracker.get_key(link.count)
        is_open = key in self._findings[kind] or self._findings.is_suspect(kind, key)
        if not (is_open and self._is_taut and link.sample_count > 1):
            return
        neighbours = self._get_neighbours(link, -3, -2, -1, 1, 2, 3)
        if not any(map(tracker.is_shorter_than_stored, neighbours)):
            self._findings.add_clean_reading(kind, key, tracker.travel_pitches, self._pass_pitches)

    @property
    def _pass_pitches(self) -> float:
        return min(_MAX_PASS_PITCHES, _MAX_PASS_LAPS * self._tracker.lap_pitches)

    def _get_length(self, count: int) -> tuple[float, float] | None:
        """Returns the length between the pins' axes and its u; None if the link has no reading."""
        if count not in self._lengths:
            link = self._tracker.get_reading(count)
            key = self._tracker.get_key(count)
            self._lengths[count] = (
                self._heads.correct_length(key, link.mm, link.u_mm) if link else None
            )
        return self._lengths[count]

    def _get_neighbours(self, link: Reading, *steps: int) -> list[Reading]:
        return [other for step in steps if (other := self._tracker.get_reading(link.count + step))]

    def _get_previous_lap_value(self, link: Reading) -> LinkValues | None:
        """Returns None if the link is unidentified, or has not been measured before."""
        if (number := self._tracker.get_number(link.count)) is None:
            return None
        value: LinkValues = self._tracker.chain_map.previous_values[number]
        return value if value["samples"] else None

    def _get_growth_pct(self, link: Reading) -> float:
        previous = self._get_previous_lap_value(link)
        return 0.0 if previous is None else self._pct_per_mm * (link.mm - float(previous["mm"]))

    def _is_as_on_previous_lap(self, link: Reading) -> bool:
        value = self._get_previous_lap_value(link)
        return value is not None and bool(abs(value["mm"] - link.mm) < value["u_mm"] + link.u_mm)
