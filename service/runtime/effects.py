"""Says what a work entry or new settings would change, for a person to confirm beforehand."""

import numpy as np

from service.config.line import LineConfig
from service.config.wording import format_count
from service.maintenance.work import (
    Baseline,
    Caliper,
    CameraChecked,
    NewChain,
    Remark,
    Removed,
    Replaced,
    Work,
    compare_caliper,
)
from service.runtime.acceptance import runs
from service.runtime.acceptance.settings import list_relevant_changes
from service.runtime.line import Line
from service.runtime.snapshot import Snapshot

_MAX_NAMED_ALARMS = 3
_VOID_RUN = "the acceptance run that is under way becomes void"


def describe_work(line: Line, work: Work) -> list[str]:
    """Returns no sentence for work that loses nothing. Raises if `work` does not fit the chain."""
    snapshot = line.snapshot
    match work:
        case Remark():
            return []
        case Caliper():
            lengths_mm = np.zeros(len(snapshot.chain.link_ids))
            compare_caliper(work, snapshot.config.chain.pitch_mm, None, lengths_mm)
            return []
        case Baseline():
            effects = [
                f"the chain{_describe_wear(snapshot)} is taken as new and taut",
                "that corrects the scale, and with it every figure in this chain's history",
            ]
        case CameraChecked():
            effects = [
                "the chain's present position in the image, and its scale, are taken as right"
            ]
        case NewChain():
            effects = _describe_new_chain(snapshot)
        case _:
            effects = _describe_repair(work, snapshot)
    if work.kind in runs.VOIDING_WORK and _has_open_run(line):
        effects.append(_VOID_RUN)
    return effects


def describe_settings(line: Line, config: LineConfig) -> list[str]:
    """Returns what `config` would interrupt or discard, beyond changing the values themselves."""
    snapshot = line.snapshot
    previous = snapshot.config
    effects = []
    if config.should_restart_worker(previous):
        effects.append("the camera restarts: an interlocked line stops for some seconds")
    if (config.chain.kind, config.chain.pitch_mm) != (previous.chain.kind, previous.chain.pitch_mm):
        effects.append(
            "the chain is measured against another size: if that is wrong, or if the chain then "
            "reads as new, the line loses its permit"
        )
    link_count = len(snapshot.chain.link_ids)
    if link_count and config.chain.links not in (None, previous.chain.links, link_count):
        effects.append(
            f"the histories of the {link_count} links are set aside, and the links are numbered "
            "anew: after a repair, record the work instead"
        )
    if wear := snapshot.chain.wear:
        was_past, is_past = (
            wear.elongation_pct >= each.file.limits.alarm_pct for each in (previous, config)
        )
        if was_past != is_past:
            outcome = (
                "past its limit, which stops an interlocked line" if is_past else "within its limit"
            )
            effects.append(f"the chain{_describe_wear(snapshot)} is then {outcome}")
    if list_relevant_changes(previous.settings, config.settings):
        reports = runs.list_reports(line)
        if reports and reports[0].state == "open":
            effects.append(_VOID_RUN)
        if runs.get_line_state(reports) == "passed":
            effects.append("the acceptance report becomes outdated")
    return effects


def _has_open_run(line: Line) -> bool:
    report = runs.find_latest_report(line)
    return report is not None and report.state == "open"


def _describe_wear(snapshot: Snapshot) -> str:
    wear = snapshot.chain.wear
    return f", which reads {wear.elongation_pct:.2f} %," if wear else ""


def _describe_new_chain(snapshot: Snapshot) -> list[str]:
    chain = snapshot.chain
    hours = format_count(round(chain.run_s / 3600), "run hour")
    effects = [
        f"the present chain{_describe_wear(snapshot)} is closed after {hours}: "
        "its trend and forecast leave the pages, and only its laps are kept"
    ]
    if link_count := len(chain.link_ids):
        effects.append(f"the histories and images of all {link_count} links end")
    effects += _describe_ended_alarms(snapshot, set(chain.link_ids.tolist()))
    if chain.origin != "count":
        effects.append("link 0 is forgotten, and has to be set again")
    if chain.is_scale_checked and snapshot.config.chain.kind == "roller":
        effects.append("the baseline and the caliper readings end with the old chain")
    return effects


def _describe_repair(work: Replaced | Removed, snapshot: Snapshot) -> list[str]:
    link_ids = snapshot.chain.link_ids
    work.validate_span(len(link_ids))
    if work.first is None:
        return [
            f"the chain's wear is lowered as if its longest {format_count(work.links, 'link')} "
            "had been replaced",
            "without a first link, every link keeps its history and its alarms",
        ]
    indexes = (work.first + np.arange(work.links)) % len(link_ids)
    added_count = (work.new_links or work.links) if isinstance(work, Replaced) else 0
    effects = []
    if work.links:
        name = f"links {work.first} to {indexes[-1]}" if work.links > 1 else f"link {work.first}"
        effects.append(f"the history and the images of {name} end")
    effects += _describe_ended_alarms(snapshot, set(link_ids[indexes].tolist()))
    if added_count:
        effects.append(
            f"{format_count(added_count, 'new link')} will be measured from link {work.first} on"
        )
    if change := added_count - work.links:
        link_count = len(link_ids)
        effects.append(
            f"the chain then has {link_count + change} links instead of {link_count}, "
            "and the later ones get other numbers"
        )
    return effects


def _describe_ended_alarms(snapshot: Snapshot, link_ids: set[int]) -> list[str]:
    messages = list(
        dict.fromkeys(
            alarm.message for alarm in snapshot.alarms if alarm.active and alarm.link_id in link_ids
        )
    )
    effects = [f"this alarm ends: {message}" for message in messages[:_MAX_NAMED_ALARMS]]
    if other_count := len(messages[_MAX_NAMED_ALARMS:]):
        effects.append(f"that also goes for {format_count(other_count, 'more alarm')}")
    return effects
