"""`pinpitch survey`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from service.cli.handheld import SubjectOptions, add_subject_options
from service.cli.options import (
    DeviceOption,
    JsonOption,
    WeightsOption,
    create_progress_display,
    print_error,
    print_table,
)
from service.config.units import Units, format_length
from service.errors import SetupError

if TYPE_CHECKING:
    from service.measurement.survey_result import ChainSurvey


@add_subject_options
def survey_chain(
    recording: Annotated[Path, Argument(help="A video, or a directory of consecutive frames.")],
    subject: SubjectOptions,
    report: Annotated[Path | None, Option(help="Write a self-contained HTML report.")] = None,
    units: Annotated[Units | None, Option(help="[default: the line's, else metric]")] = None,
    as_json: JsonOption = False,
    weights: WeightsOption = None,
    device: DeviceOption = None,
) -> None:
    """Measure every link of a chain from a recording, and give a verdict.

    A hand-held video of roller chain needs no line file, only --chain or --pitch-mm.
    A scale card, a reference or a caliper reading narrows its uncertainty.
    """
    from camera.sources.files import open_recording
    from service.config.line import LineConfig
    from service.measurement.report import render_report
    from service.measurement.survey import survey_files

    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise SetupError(f"{report}: the report must be an .html file in a directory that exists")
    target, detector = subject.load_subject(weights, device)
    line = target if isinstance(target, LineConfig) else None
    units = units or (line.file.chain.units if line else "metric")
    display = create_progress_display(show_count=False)
    task = display.add_task("measuring", total=1)

    def show_progress(fraction: float) -> None:
        if not display.live.is_started:  # its thread must not run while the survey forks
            display.start()
        display.update(task, completed=fraction)

    try:
        frames = open_recording(recording)
        survey = survey_files(frames, detector, target, show_progress, None, detector.can_be_forked)
    finally:
        display.stop()
    for note in survey.result.notes:
        print_error(f"note: {note}")
    if as_json:
        print(survey.result.model_dump_json())
    else:
        _print_survey(survey.result, units)
    if report:
        html = render_report(survey, survey.render_worst_link(units), recording.name, units)
        report.write_text(html, "utf-8", "replace")


def _print_survey(result: "ChainSurvey", units: Units) -> None:
    from service.rules.verdict import format_coverage

    rows = [
        [
            str(link.link),
            *("-" if mm is None else format_length(mm, units) for mm in (link.pitch_mm, link.u_mm)),
            "-" if link.pair_pct is None else f"{link.pair_pct:.2f}",
            str(link.samples),
            "worst" if link.link == result.worst_link else "",
        ]
        for link in result.links
    ]
    elongation = "unknown"
    if result.elongation_pct is not None:
        elongation = f"{result.elongation_pct:.2f} +/- {result.u_pct:.2f} %"
    extent = f"{len(result.links)} links in a row, of a loop of unknown length"
    if result.loop_links:
        extent = f"{format_coverage(result.coverage)} of the links measured"
    if rows:
        title = f"elongation {elongation}; {extent}"
        print_table(title, ["link", "length", "+/-", "pair %", "frames", ""], rows)
    else:
        print(f"elongation {elongation}")
    if worst := result.worst_section:
        print(
            f"worst {worst.pitches} pitches: {worst.elongation_pct:.2f} +/- {worst.u_pct:.2f} % from link {worst.first}"
        )
    print(f"verdict: {result.verdict}", *result.reasons, *result.advice, sep="\n  ")
