"""The next action and the messages, for the states that the browser's tests do not reach."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from service.alarms.lifecycle import Alarm, AlarmManager
from service.maintenance.forecast import Forecast
from service.maintenance.replacements import list_replacements, plan_repair
from service.maintenance.wear_curves import SAMPLE_COUNT
from service.notifications.formatting import format_message
from service.rules.conditions import create_fault, create_link_condition
from service.runtime.advice import build_advice
from service.runtime.history import summarize_links
from service.runtime.plans import FirstLimit, Plans, TimeLeft
from tests.support.rig import PITCH, Rig

DAY_S = 86_400
NOW = datetime.now(UTC)
TIME_LEFT = TimeLeft(Forecast(DAY_S * (100.0 + np.arange(SAMPLE_COUNT))), None)


@pytest.fixture(scope="module")
def rig():
    rig = Rig([100, 102] * 30, marks=1)
    rig.run_chain(130, speed=0.39)
    return rig


def create_alarm(kind, link, severity="alarm"):
    condition = create_link_condition((kind, severity, link), link, PITCH, 4.0, 10)
    return Alarm(**vars(condition), id=link or 0, raised_at=NOW)


def get_advice(rig, unseen_s=0, **fields):
    snapshot = replace(rig.get_snapshot(), **fields)
    return build_advice(snapshot, snapshot.compute_signals(rig.now_s + unseen_s))


@pytest.mark.parametrize(
    ("alarms", "text"),
    [
        ([("joint_wear", 27)], "Replace link 27 now"),
        ([("joint_wear", 3), ("kinked_joint", 27)], "Replace links 3 and 27 now"),
        ([("joint_wear", n) for n in (3, 17, 31, 45)], "Replace 4 pieces of chain now"),
        ([("joint_wear", n) for n in range(1, 50, 6)], "Replace the chain now"),
        ([("joint_wear", None)], "Find and replace the damaged link now"),
        ([("section_wear", None)], "Find and replace the worn section now"),
        ([("missing_pin", 5, "warning")], "Inspect link 5"),
        ([("unclear_joint", 5, "fault")], "Inspect link 5"),
    ],
)
def test_advice_names_what_to_replace_or_inspect(rig, alarms, text):
    alarms = tuple(create_alarm(*arguments) for arguments in alarms)
    survey = summarize_links(rig.pipeline.get_links().values, rig.line, rig.state.wear.baseline_pct)
    plans = Plans(TIME_LEFT, repair=plan_repair(rig.line, survey, alarms, include_planned=False))
    assert get_advice(rig, alarms=alarms, plans=plans).text == text


@pytest.mark.parametrize(
    ("first_limit", "subject", "days"),
    [
        (None, "the chain", 110),
        (FirstLimit("section", None, 80 * DAY_S), "the chain", 80),
        (FirstLimit("section", 12, 80 * DAY_S), "the section from link 12", 80),
        (FirstLimit("joint", 21, 70 * DAY_S), "link 21", 70),
        (FirstLimit("joint", 21, 150 * DAY_S), "the chain", 110),
    ],
)
def test_the_date_is_that_of_the_part_that_may_fail_first(rig, first_limit, subject, days):
    advice = get_advice(rig, plans=Plans(TIME_LEFT, first_limit))
    assert abs(advice.due - datetime.now(UTC).date() - timedelta(days)) <= timedelta(1)
    assert advice.text == f"Replace {subject} by {advice.due:%B %Y}"
    assert "in about 200 days" in advice.reason


def test_an_unseen_chain_keeps_its_date_but_is_never_called_healthy(rig):
    assert get_advice(rig).action == "none"
    assert get_advice(rig, unseen_s=3).action == "wait"
    advice = get_advice(rig, unseen_s=3, plans=Plans(TIME_LEFT))
    assert (advice.action, advice.level) == ("plan", "unknown")


def test_a_link_past_its_limit_is_due_now_only_while_the_line_has_an_alarm(rig):
    mm = np.array([100.0, 102] * 10 + [100, 107] + [100, 102] * 10)
    joint_pct = np.where(mm > 100, (mm - 100) / 2, 0)

    def list_urgencies(*alarms):
        return {i.link: i.when for i in list_replacements(rig.line, mm, joint_pct, alarms)}

    assert list_urgencies() == {21: "plan"}
    assert list_urgencies(create_alarm("kinked_joint", 3)) == {3: "now", 21: "now"}


def test_a_flickering_fault_keeps_each_cause_once():
    manager = AlarmManager([], 1)
    for message in ["too dark", "only 2 pins", "only 3 pins", "no frames"] * 50:
        manager.update_alarms([create_fault("cannot_see", message)], set(), NOW)
    (change,) = manager.update_alarms([], set(), NOW)
    assert change.alarm.message == "too dark; then only 3 pins; then no frames"


def test_a_reminder_says_that_its_alarm_is_over():
    alarm = create_alarm("joint_wear", 27).model_copy(update={"cleared_at": NOW})
    fields = alarm.model_dump(mode="json")
    line = {"line": "belt", "asset": None, "simulated": False, "url": ""}
    texts = format_message(line | {"action": "reminder", "alarm": fields, "alarms": [fields]})
    assert all("now over" in text for text in texts)
