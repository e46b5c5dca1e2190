"""Renders a survey as a self-contained HTML page."""

import base64
from datetime import datetime
from html import escape
from string import Template

from service.config.limits import Limits
from service.config.units import Units, format_length
from service.measurement.survey import SurveyOutput
from service.measurement.survey_result import Link
from service.rules.limits import is_past_limit

_VERDICT_COLORS = {
    "good": "#17692f",
    "plan": "#8a5a00",
    "replace": "#b3261e",
    "cannot tell": "#555",
}
_CHART_WIDTH = 900
_CHART_HEIGHT = 200
_PAGE = Template("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Chain survey: $name</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h1 { overflow-wrap: anywhere; font-size: 1.3rem; }
.verdict { color: $color; font-size: 2rem; font-weight: 700; margin: 0; }
img, svg { width: 100%; height: auto; }
table { border-collapse: collapse; }
td, th { padding: 0.1rem 0.7rem; text-align: right; border-bottom: 1px solid #ddd; }
.worst { font-weight: 700; background: #fde9c8; }
</style>
<h1>Chain survey: $name</h1>
<p class="verdict">$verdict</p>
<ul>$reasons</ul>
<p>Wear is <b>$wear</b>, over $count links$extent of pitch $pitch. The limits are $warning % to plan and
$alarm % to replace, and $joint % for one joint. A slack run hides its wear.
Surveyed by pinpitch on $day.</p>
<ul>$notes</ul>
$image_html
$links_html
</html>
""")
_LINKS = Template("""\
<h2>Wear of each joint, in the order in which they pass</h2>
$chart
<h2>Every link</h2>
<table>
<tr><th>Link<th>Length<th>&plusmn;<th>Joint wear<th>Frames
$rows
</table>
""")


def render_report(survey: SurveyOutput, jpeg: bytes | None, name: str, units: Units) -> str:
    result = survey.result
    limits = survey.limits
    image_html = ""
    if jpeg:
        image_html = (
            f'<h2>The longest link: {result.worst_link}</h2>\n<img alt="The link, in a red box" '
            f'src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        )
    wear = "unknown"
    if result.elongation_pct is not None:
        wear = f"{result.elongation_pct:.2f} &plusmn; {result.u_pct:.2f} %"
    rows = [_render_table_row(link, link.link == result.worst_link, units) for link in result.links]
    links_html = ""
    if rows:
        chart = _render_chart(result.links, limits)
        links_html = _LINKS.substitute(chart=chart, rows="\n".join(rows))
    return _PAGE.substitute(
        name=escape(name),
        color=_VERDICT_COLORS[result.verdict],
        verdict=result.verdict.capitalize(),
        reasons=_render_list_items(result.reasons),
        wear=wear,
        count=len(result.links) or "some",
        extent="" if result.loop_links else " (not a whole loop)",
        pitch=format_length(survey.chain.pitch_mm, units),
        warning=f"{limits.warning_pct:g}",
        alarm=f"{limits.alarm_pct:g}",
        joint=f"{limits.joint_pct:g}",
        day=datetime.now().astimezone().date().isoformat(),
        notes=_render_list_items(result.notes + result.advice),
        image_html=image_html,
        links_html=links_html,
    )


def _render_list_items(sentences: list[str]) -> str:
    return "".join(f"<li>{escape(text[:1].upper() + text[1:])}." for text in sentences)


def _render_table_row(link: Link, is_worst: bool, units: Units) -> str:
    lengths = ("-" if mm is None else format_length(mm, units) for mm in (link.pitch_mm, link.u_mm))
    joint = "-" if link.joint_pct is None else f"{link.joint_pct:.2f} %"
    cells = "".join(f"<td>{cell}" for cell in (link.link, *lengths, joint, link.samples))
    return f'<tr class="worst">{cells}' if is_worst else f"<tr>{cells}"


def _render_chart(links: list[Link], limits: Limits) -> str:
    axis_max_pct = 1.15 * max(limits.joint_pct, *(link.joint_pct or 0 for link in links))
    width = _CHART_WIDTH / len(links)
    bars = []
    for index, link in enumerate(links):
        joint_pct = max(link.joint_pct or 0, 0)
        height = _CHART_HEIGHT * joint_pct / axis_max_pct
        is_worn = is_past_limit(joint_pct, limits.joint_pct)
        color = _VERDICT_COLORS["replace"] if is_worn else "#5b7a99"
        bars.append(
            f'<rect x="{index * width:.2f}" y="{_CHART_HEIGHT - height:.1f}" '
            f'width="{max(0.8 * width, 1):.2f}" height="{height:.1f}" fill="{color}"/>'
        )
    y = _CHART_HEIGHT * (1 - limits.joint_pct / axis_max_pct)
    return (
        f'<svg viewBox="0 0 {_CHART_WIDTH} {_CHART_HEIGHT}" role="img" aria-label="Bar chart">'
        f'{"".join(bars)}<path d="M0 {y:.1f}H{_CHART_WIDTH}" stroke="#555" stroke-dasharray="6"/>'
        f'<text x="2" y="{y - 5:.1f}">limit {limits.joint_pct:g} %</text></svg>'
    )
