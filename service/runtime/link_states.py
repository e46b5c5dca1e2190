"""Each link's state. It is "alarm" for exactly the links that the work sheet replaces now."""

from typing import Literal, NamedTuple

import numpy as np

from service.geometry.types import Bools
from service.maintenance.replacements import find_due_links, plan_repair
from service.rules.coverage import OVERDUE_LAPS
from service.runtime.line import Line
from service.runtime.queries import LinkSurvey, survey_links

LinkState = Literal["ok", "warning", "alarm", "unmeasured", "unknown"]
_LEVEL_KINDS = "chain_wear", "section_wear"  # these are about many links


class LinkStates(NamedTuple):
    links: LinkSurvey
    states: list[LinkState]
    reasons: dict[int, str]  # by link, for "alarm" and "warning"

    def describe_link(self, link: int) -> str | None:
        """Returns the reason for the link's state, or the piece with which it has to come out."""
        snapshot, _, survey = self.links
        state = self.states[link]
        notes = [self.reasons.get(link)]
        if state == "warning" and link not in self.reasons:
            notes = [f"its joint is {survey.joint_pct[link]:.2f} % long"]
        if state == "unknown":
            notes = [snapshot.get_not_ok_reason()]
        repair = plan_repair(snapshot.config, survey, snapshot.active_alarms, False)
        if snapshot.describe_worn_out_chain() or repair.whole_chain:
            notes.append("the whole chain is to be replaced")
        notes += [
            f"it comes out with links {piece.first} to {piece.last}"
            for piece in repair.pieces
            if 1 < piece.links > (link - piece.first) % len(self.states)
        ]
        return "; ".join(filter(None, notes)) or None

    def list_alarm_ids(self, link: int) -> list[int]:
        """Returns the link's own standing alarms, and those of many links that it is worn for."""
        snapshot = self.links.snapshot
        section_pitches = snapshot.config.file.limits.section_pitches
        state = self.states[link]
        alarm_ids = []
        for alarm in snapshot.alarms:
            applies = alarm.link == link
            if alarm.kind in _LEVEL_KINDS:
                # Only the worst section has the alarm, which also stands for the others.
                is_inside = alarm.kind == "chain_wear" or (
                    alarm.link is not None
                    and (link - alarm.link) % len(self.states) < section_pitches
                )
                is_due = state == alarm.severity == "alarm"
                applies = alarm.active and state in ("alarm", "warning") and (is_inside or is_due)
            alarm_ids += [alarm.id] * applies
        return alarm_ids


def classify_links(line: Line) -> LinkStates:
    snapshot, values, survey = links = survey_links(line)
    is_overdue: Bools = line.execute_command(
        lambda runner: runner.pipeline.tracker.chain_map.state["owed"] >= OVERDUE_LAPS
    )
    is_trusted = snapshot.chain.wear is not None and not snapshot.chain.unverified_reason
    states = np.full(len(values), "ok" if is_trusted else "unknown", object)
    if len(is_overdue) == len(values):  # else a repair was recorded between the two commands
        states[is_overdue] = "unmeasured"
    states[np.isnan(values["mm"])] = "unmeasured"
    states[survey.joint_pct >= snapshot.config.file.limits.warning_pct] = "warning"
    reasons = {
        alarm.link: alarm.message
        for alarm in snapshot.active_alarms
        if alarm.kind not in _LEVEL_KINDS and alarm.link is not None and alarm.link < len(values)
    }
    states[list(reasons)] = "warning"
    due = find_due_links(
        snapshot.config, survey.lengths_mm, survey.joint_pct, snapshot.active_alarms
    )
    states[list(due)] = "alarm"
    return LinkStates(links, states.tolist(), reasons | due)
