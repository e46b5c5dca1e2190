"""Queries that need more of a running line than its snapshot."""

from typing import NamedTuple

from service.alarms.lifecycle import Alarm
from service.maintenance.replacements import Replacement, list_replacements
from service.runtime.history import summarize_links
from service.runtime.line import Line
from service.runtime.snapshot import Snapshot
from service.storage.records import Window
from service.tracking.chain_map import LinkValues
from service.tracking.survey import Survey


class LinkSurvey(NamedTuple):
    """Each link's latest reading and the chain's statistics, with the snapshot of the same step."""

    snapshot: Snapshot
    values: LinkValues
    survey: Survey

    def list_replacements(self) -> list[Replacement]:
        snapshot, _, survey = self
        return list_replacements(
            snapshot.config, survey.lengths_mm, survey.joint_pct, snapshot.active_alarms
        )


def survey_links(line: Line) -> LinkSurvey:
    # A command, because copying up to 100,000 readings into every snapshot would be too slow.
    snapshot, values = line.execute_command(
        lambda runner: (runner.feed.snapshot, runner.pipeline.get_links().values)
    )
    survey = summarize_links(values, snapshot.config, snapshot.chain.baseline_pct)
    return LinkSurvey(snapshot, values, survey)


def find_alarm(line: Line, alarm_id: int) -> Alarm | None:
    return line.snapshot.recent_alarms.get(alarm_id) or line.records.get_alarm(alarm_id)


def list_alarms(line: Line, window: Window) -> list[Alarm]:
    """Returns the alarms in `window`, newest first, including those that are not stored yet."""
    recent = {
        alarm.id: alarm
        for alarm in line.snapshot.recent_alarms.values()
        if window.contains_item(alarm.id, alarm.raised_at)
    }
    alarms = {alarm.id: alarm for alarm in line.records.list_alarms(window)} | recent
    return [alarms[alarm_id] for alarm_id in sorted(alarms, reverse=True)[: window.limit]]
