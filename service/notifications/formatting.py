"""Formats a notification as the text of a mail or a chat message."""

from typing import Any

from service.config.wording import format_count

_MAX_LISTED_ALARMS = 20
_STATES_BY_URGENCY = "alarm", "fault", "unknown", "warning", "ok"


def format_message(message: dict[str, Any]) -> tuple[str, str]:
    """Returns the title and the body."""
    is_report = message["action"] == "weekly"
    return _format_weekly_report(message) if is_report else _format_alarms(message)


def _format_alarms(message: dict[str, Any]) -> tuple[str, str]:
    """Returns the title and the body."""
    rows = []
    for alarm in message["alarms"][:_MAX_LISTED_ALARMS]:
        raised_at = alarm["raised_at"][:16].replace("T", " ")
        time = f"since {raised_at} UTC" if alarm["active"] else f"of {raised_at} UTC, now over"
        rows.append(f"{alarm['severity'].capitalize()} {time}: {alarm['message']}.")
    if omitted_count := len(message["alarms"]) - len(rows):
        rows.append(f"And {omitted_count} more.")
    first = message["alarm"]
    subject = first["severity"].capitalize() + ("" if first["active"] else " (now over)")
    title = f"{subject} on {_format_line_name(message)}: {first['message']}"
    prefix = "Not acknowledged yet. " if message["action"] == "reminder" else ""
    return prefix + title, "\n".join([*rows, "", message["url"]])


def _format_weekly_report(message: dict[str, Any]) -> tuple[str, str]:
    """Returns the title and the body, which has a paragraph for each line."""
    lines = sorted(message["lines"], key=lambda line: _STATES_BY_URGENCY.index(line["state"]))
    paragraphs = []
    for line in lines:
        wear = "Its wear is not known."
        if (elongation_pct := line["elongation_pct"]) is not None:
            qualifier = "" if line["seen"] else " when last seen"
            wear = (
                f"Wear{qualifier} {elongation_pct:.2f} % of {line['limit_pct']:g} %, "
                f"after {line['run_h']:.0f} run hours."
            )
        if line["days_left"] >= 0:
            wear += f" Time left: about {format_count(line['days_left'], 'day')}."
        state = "not known to be OK" if line["state"] == "unknown" else line["state"].upper()
        alarm_rows = [f"- {text}" for text in line["messages"][:_MAX_LISTED_ALARMS]]
        heading = f"{_format_line_name(line)}: {state}"
        # A report that an earlier release has queued has no advice.
        advice_rows = [f"{line['advice']}."] if "advice" in line else []
        paragraphs.append("\n".join([heading, *advice_rows, wear, *alarm_rows, line["url"]]))
    not_ok_count = sum(line["state"] != "ok" for line in lines)
    title = f"Chains in week {message['week']}: {not_ok_count} of {len(lines)} need attention"
    return title, "\n\n".join(paragraphs) or "No line is watched."


def _format_line_name(line: dict[str, Any]) -> str:
    asset = f" ({line['asset']})" if line["asset"] else ""
    return f"{line['line']}{asset}{' (SIMULATED)' if line['simulated'] else ''}"
