"""The open findings on a chain's links.

Slack makes a worn joint read within limits, so one such reading does not close a finding. It takes
two later passes under tension, or a repair that names the link. A finding on an unidentified link
stays open until a whole lap has passed without it.
"""

import heapq
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from service.rules.conditions import Condition
from service.tracking.passes import Reading
from service.tracking.update import LinkKey

FindingKind = Literal[
    "section_wear",
    "joint_wear",
    "sudden_change",
    "outer_link",
    "missing_pin",
    "kinked_joint",
    "unclear_joint",
]
FINDING_KINDS: tuple[FindingKind, ...] = get_args(FindingKind)
SAME_JOINT_PCT = 0.5  # two readings of one joint differ by less
_MAX_SUSPECTS = 200
_SUSPECT_FRAMES = 5000  # within which a second frame confirms a suspect
_MAX_UNIDENTIFIED = 50  # findings of a kind: this many of the worst, and as many of the newest
_PASSES_TO_CLOSE = 2


@dataclass(frozen=True)
class Finding:
    key: LinkKey
    pct: float
    travel: float  # of the odometer when the link was last seen, within limits or not
    reading: Reading | None = None  # None if it was restored after a restart
    clean_passes: int = 0  # within limits, since `reading`

    @property
    def link_id(self) -> int | None:
        return self.key if isinstance(self.key, int) else None


class _Suspect(NamedTuple):
    """A link that only one frame has shown past its limit."""

    pct: float
    frame: int


class Findings(dict[FindingKind, dict[LinkKey, Finding]]):
    def __init__(self, active: list[Condition]) -> None:
        """The `active` conditions from before a restart stay open until readings close them."""
        super().__init__({kind: {} for kind in FINDING_KINDS})
        self._suspects = {kind: dict[LinkKey, _Suspect]() for kind in FINDING_KINDS}
        self._reported = {kind: set[LinkKey]() for kind in FINDING_KINDS}
        for index, condition in enumerate(sorted(active, key=lambda c: c.value_pct or 0), 1):
            if condition.kind in FINDING_KINDS:
                key = (0, -index) if condition.link_id is None else condition.link_id
                self[condition.kind][key] = Finding(key, condition.value_pct or 0, 0.0)
                self._reported[condition.kind].add(key)

    def select_reported(self, kind: FindingKind, max_count: int) -> list[Finding]:
        """Returns up to `max_count` findings on identified links, preferring those reported before.

        The worst finding on an unidentified link comes first, unless it could be one of them.
        """
        if not (findings := self[kind].values()):
            return []
        reported = self._reported[kind]
        identified = [finding for finding in findings if finding.link_id is not None]
        identified = heapq.nlargest(max_count, identified, lambda f: (f.key in reported, f.pct))
        self._reported[kind] = {finding.key for finding in identified}
        min_pct = max((finding.pct + SAME_JOINT_PCT for finding in identified), default=-math.inf)
        others = [f for f in findings if f.link_id is None and f.pct > min_pct]
        return heapq.nlargest(1, others, _get_pct) + identified

    def add_suspect(self, kind: FindingKind, finding: Finding, frame: int) -> None:
        """Opens `finding` only if another frame has shown the same link past the limit.

        Where either link is unidentified, an equal excess counts as the same link.
        """
        suspects = self._suspects[kind]

        def is_same_link(key: LinkKey, other: _Suspect) -> bool:
            if key == finding.key or (isinstance(key, int) and finding.link_id is not None):
                return key == finding.key
            is_recent = abs(frame - other.frame) < _SUSPECT_FRAMES
            return is_recent and abs(other.pct - finding.pct) < SAME_JOINT_PCT

        if finding.key in self[kind] or any(
            is_same_link(key, other) for key, other in suspects.items() if other.frame != frame
        ):
            self[kind][finding.key] = finding
        suspects.setdefault(finding.key, _Suspect(finding.pct, frame))
        if len(suspects) > _MAX_SUSPECTS:
            del suspects[next(iter(suspects))]

    def is_suspect(self, kind: FindingKind, key: LinkKey) -> bool:
        return key in self._suspects[kind]

    def has_any(self, kind: FindingKind) -> bool:
        return bool(self[kind] or self._suspects[kind])

    def add_clean_reading(
        self, kind: FindingKind, key: LinkKey, travel: float, pass_pitches: float
    ) -> None:
        """Counts a reading within limits. Readings less than `pass_pitches` apart are one pass.

        With `pass_pitches` 0, one reading closes the finding.
        """
        self._suspects[kind].pop(key, None)
        if (finding := self[kind].get(key)) and abs(travel - finding.travel) >= pass_pitches:
            self[kind][key] = replace(finding, travel=travel, clean_passes=finding.clean_passes + 1)
            if finding.clean_passes + 1 >= _PASSES_TO_CLOSE or not pass_pitches:
                del self[kind][key]

    def rename_key(self, old: LinkKey, new: LinkKey) -> None:
        for findings in self.values():
            if old in findings:
                findings[new] = replace(findings.pop(old), key=new)
        for suspects in self._suspects.values():
            if old in suspects:
                suspects.setdefault(new, suspects.pop(old))

    def shift_values(self, kind: FindingKind, change_pct: float, min_pct: float) -> None:
        """Adds `change_pct` to each finding, and closes those that it takes below `min_pct`."""
        self[kind] = {
            key: replace(finding, pct=finding.pct + change_pct)
            for key, finding in self[kind].items()
            if not finding.pct + change_pct < min_pct <= finding.pct
        }

    def close_matching(self, kind: FindingKind, predicate: Callable[[Finding], bool]) -> None:
        self[kind] = {key: finding for key, finding in self[kind].items() if not predicate(finding)}
        self._suspects[kind].clear()

    def expire_unidentified(
        self, link_ids: Container[LinkKey], travel: float, pitches: float
    ) -> None:
        """Drops the findings that are on none of `link_ids` and were last seen `pitches` ago."""
        for findings in self.values():
            unidentified = [finding for key, finding in findings.items() if key not in link_ids]
            recent = [
                finding for finding in unidentified if abs(travel - finding.travel) <= pitches
            ]
            # Where the count keeps breaking, one worn joint is found anew in every frame.
            worst = heapq.nlargest(_MAX_UNIDENTIFIED, recent, _get_pct)
            kept = {finding.key for finding in (*worst, *recent[-_MAX_UNIDENTIFIED:])}
            for finding in unidentified:
                if finding.key not in kept:
                    del findings[finding.key]

    def find_worst(self, kind: FindingKind) -> Finding | None:
        return max(self[kind].values(), key=_get_pct, default=None)

    def find_reading(self, condition: Condition) -> Reading | None:
        """Returns the latest reading of the link that `condition` is about."""
        findings = self[condition.kind] if condition.kind in FINDING_KINDS else {}
        if condition.link_id in findings:
            return findings[condition.link_id].reading
        unidentified = (finding for finding in findings.values() if finding.link_id is None)
        worst = max(unidentified, key=_get_pct, default=None)
        return worst.reading if worst else None


def _get_pct(finding: Finding) -> float:
    return finding.pct
