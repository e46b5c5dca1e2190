"""`pinpitch init` and `pinpitch doctor`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option, prompt

from service.cli.options import (
    ChainOption,
    DeviceOption,
    FixedCentersOption,
    LineDataOption,
    PitchOption,
    SprocketTeethOption,
    TwinStrandsOption,
    create_quantity_parser,
    get_default_data_directory,
    parse_length_option,
    parse_speed_option,
    resolve_chain_options,
)
from service.config.chain import MAX_LINKS, MAX_WEAR_LIMIT_PCT, MIN_LINKS, MIN_WEAR_LIMIT_PCT
from service.config.units import Units, parse_number
from service.errors import SetupError

_SOURCE_EXAMPLES = "genicam, simulator, rtsp://…, /dev/video0, a directory or a video"
_LINE_FILE_TEMPLATE = """\
# A pinpitch line. Its name is this file's name; paths start at this directory.

[chain]
{name}  # gives the kind, pitch, pin size and usual limits
kind = "{kind}"  # "roller" (also bush and leaf chain), or "offset" for cranked links
pitch_mm = {pitch_mm}  # between pin centres when new, from the chain's data sheet
{links}  # pitches in the loop; found on the first lap if left out
{speed}  # the fastest it can move; helps where all links look alike
# pin_diameter_mm = 22.0  # keeps round things of another size out
units = "{units}"  # "metric", or "inch" to show inches and feet

[calibration]
file = {calibration}  # the dashboard's set-up page fills it

[camera]
source = {source}  # "genicam", "simulator", "rtsp://…", "/dev/video0", a directory or a video
# producer = "/opt/camera/producer.cti"  # else those in GENICAM_GENTL64_PATH
# serial = "12345"  # needed if there are several cameras
# exposure_us = 500  # short enough that the chain moves under a pixel
# gain_db = 0

# [camera.features]  # any other GenICam features, which are set in this order
# GevSCPSPacketSize = 1500

[drive]  # lowers the wear limits if it tolerates less wear
{teeth}  # of the largest sprocket: at most 200/N %
twin_strands = {twin_strands}  # strands that run in step: at most 1.5 %
fixed_centers = {fixed_centers}  # no take-up: at most 1.5 %

[limits]
warning_pct = {warning_pct}
alarm_pct = {alarm_pct}  # 2 for conveyor chain, 3 for most drives
"""
_SIMULATOR_TABLE = """
[simulator]
painted_link = true
rest_s = 10  # it stops on each lap, with the painted link in view
"""
_parse_limit = create_quantity_parser(parse_number, MIN_WEAR_LIMIT_PCT, MAX_WEAR_LIMIT_PCT, "%")


def _require_new_file(file: Path) -> Path:
    if file.exists():
        raise SetupError(f"{file} exists: choose another name")
    return file


def _parse_kind(answer: str) -> str:
    if (kind := answer.strip().lower()) not in ("roller", "offset"):
        raise BadParameter("answer roller or offset")
    return kind


def init_line(
    file: Annotated[
        Path, Argument(help="The line's file to write.", callback=_require_new_file, is_eager=True)
    ] = Path("line.toml"),
    *,
    chain_name: ChainOption = None,
    kind: Literal["roller", "offset"] | None = None,
    pitch_mm: PitchOption = None,
    sprocket_teeth: SprocketTeethOption = None,
    twin_strands: TwinStrandsOption = False,
    fixed_centers: FixedCentersOption = False,
    links: Annotated[
        int | None, Option(min=0, max=MAX_LINKS, help="Links in the loop [default: counted].")
    ] = None,
    max_speed_mm_s: Annotated[
        float | None,
        Option(parser=parse_speed_option, metavar="SPEED", help="In mm/s, or like 60ft/min."),
    ] = None,
    alarm_pct: Annotated[
        float | None, Option(parser=_parse_limit, metavar="PERCENT", help="The wear limit.")
    ] = None,
    source: Annotated[str | None, Option(help=f"{_SOURCE_EXAMPLES} [default: genicam].")] = None,
    units: Annotated[Units, Option(help="The dashboard's units.")] = "metric",
) -> None:
    """Write a commented line file. Without --chain, or --kind and a pitch, it asks questions."""
    from service.config.drive import WARNING_TO_ALARM_RATIO
    from service.config.line_file import is_non_file_source

    is_interactive = not chain_name and not (kind and pitch_mm)
    if is_interactive:
        kind = kind or prompt("Kind of chain (roller, offset)", value_proc=_parse_kind)
        pitch_mm = pitch_mm or prompt("Pitch, in mm or like 1in", value_proc=parse_length_option)
    chain = resolve_chain_options(chain_name, pitch_mm)
    if is_interactive:
        if links is None:
            links = prompt("Links in the loop (0 to have them counted)", 0)
        if max_speed_mm_s is None:
            question = "Top speed, in mm/s or like 60ft/min (0 if unknown)"
            max_speed_mm_s = prompt(question, "0", value_proc=parse_speed_option)
        alarm_pct = alarm_pct or prompt("Wear limit in %", chain.alarm_pct, value_proc=_parse_limit)
        source = source or prompt(f"Camera ({_SOURCE_EXAMPLES})", "genicam")
    source = source or "genicam"
    calibration_file = file.with_suffix(".calibration.json")
    if links and not MIN_LINKS <= links <= MAX_LINKS:
        raise SetupError(f"a loop has at least {MIN_LINKS} links, and at most {MAX_LINKS:,}")
    is_path = not is_non_file_source(source) and "://" not in source
    absolute_source = str(Path(source).absolute()) if is_path else source
    text = _LINE_FILE_TEMPLATE.format(
        name=f"name = {json.dumps(chain_name)}" if chain_name else '# name = "ANSI 80"',
        kind=kind or chain.kind,
        teeth=f"sprocket_teeth = {sprocket_teeth}" if sprocket_teeth else "# sprocket_teeth = 120",
        twin_strands=json.dumps(twin_strands),
        fixed_centers=json.dumps(fixed_centers),
        units=units,
        pitch_mm=chain.pitch_mm,
        links=f"links = {links}" if links else "# links = 400",
        speed=f"max_speed_mm_s = {max_speed_mm_s}" if max_speed_mm_s else "# max_speed_mm_s = 500",
        calibration=json.dumps(calibration_file.name, ensure_ascii=False),
        source=json.dumps(absolute_source, ensure_ascii=False),
        warning_pct=round(WARNING_TO_ALARM_RATIO * alarm_pct, 3)
        if alarm_pct
        else chain.warning_pct,
        alarm_pct=alarm_pct or chain.alarm_pct,
    )
    file.write_text(text + _SIMULATOR_TABLE if source == "simulator" else text, "utf-8")
    if source == "simulator" and not calibration_file.exists():
        from service.cli.demo_line import create_simulated_camera
        from service.config.calibration import save_calibration

        save_calibration(calibration_file, create_simulated_camera(1024, chain.pitch_mm))
    elif not calibration_file.exists():
        calibration_file.write_text("{}\n")
    config = f"--config {shlex.quote(str(file))}"
    print(f"Wrote {file}. Next:\n  pinpitch doctor {config}\n  pinpitch serve {config}")


def run_doctor(
    config: Annotated[
        Path | None, Option(help="The line's file. Without it, only this computer is checked.")
    ] = None,
    data: LineDataOption = None,
    device: DeviceOption = None,
) -> None:
    """Check the line's file, producer, camera, GPU, calibration and disk, and say what to do."""
    from service.cli.doctor import check_computer, check_line
    from service.config.served_lines import load_served_lines

    if config:
        line = load_served_lines([config])[0].with_device(device)
        results = check_line(line, data or get_default_data_directory(config))
    else:
        results = check_computer(device)
    has_failed = False
    for status, component, message in results:
        print(f"{status:4} {component}: {message}", flush=True)
        has_failed |= status == "FAIL"
    raise Exit(has_failed)
