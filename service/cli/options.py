"""Options and output functions that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from models.runtime.device_name import validate_device_name
from service.config.catalogue import EXAMPLE_CHAIN_NAMES, NamedChain, resolve_chain
from service.config.chain import (
    MAX_PITCH_MM,
    MAX_SPEED_MM_S,
    MAX_SPROCKET_TEETH,
    MIN_PITCH_MM,
    MIN_SPROCKET_TEETH,
)
from service.config.units import parse_length_mm, parse_speed_mm_s
from service.errors import SetupError

if TYPE_CHECKING:
    from rich.progress import Progress


DEFAULT_DATA_DIRECTORY = Path("pinpitch-data")
DEFAULT_PAINTED_FRACTION = 0.25  # of the simulated images, those with painted links


def _parse_device(name: str | None) -> str | None:
    try:
        return None if name is None else validate_device_name(name)
    except ValueError as error:
        raise BadParameter(str(error)) from error


def create_quantity_parser(
    convert: Callable[[str], float], minimum: float, maximum: float, unit: str
) -> Callable[[str], float]:
    """Returns a parser that applies `convert`, and checks the range of the result in `unit`."""

    def parse_quantity(text: str) -> float:
        try:
            value = convert(str(text))
        except ValueError as error:
            raise BadParameter(str(error)) from error
        if not minimum <= value <= maximum:
            raise BadParameter(f"{text} is not between {minimum:g} and {maximum:g} {unit}")
        return value

    return parse_quantity


parse_length_option = create_quantity_parser(parse_length_mm, MIN_PITCH_MM, MAX_PITCH_MM, "mm")
parse_speed_option = create_quantity_parser(parse_speed_mm_s, 0, MAX_SPEED_MM_S, "mm/s")
ChainOption = Annotated[
    str | None,
    Option("--chain", help=f"The chain's name, such as {', '.join(EXAMPLE_CHAIN_NAMES)}."),
]
PitchOption = Annotated[
    float | None,
    Option(
        "--pitch-mm",
        "--pitch",
        parser=parse_length_option,
        metavar="LENGTH",
        help="The pitch when new, in mm or like 1in.",
    ),
]
SprocketTeethOption = Annotated[
    int | None,
    Option(
        min=MIN_SPROCKET_TEETH,
        max=MAX_SPROCKET_TEETH,
        help="The teeth N of the largest sprocket. The wear limit is at most 200/N %.",
    ),
]
TwinStrandsOption = Annotated[
    bool, Option("--twin-strands", help="Strands run in step. The wear limit is at most 1.5 %.")
]
FixedCentersOption = Annotated[
    bool,
    Option(
        "--fixed-centers",
        "--fixed-centres",
        help="The drive has no take-up. The wear limit is at most 1.5 %.",
    ),
]
DeviceOption = Annotated[
    str | None,
    Option(
        help="The detection device: auto, cpu or cuda:N [default: model.device, else auto].",
        callback=_parse_device,
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON, one object per line.")]
WeightsOption = Annotated[Path | None, Option(help="A weights file, instead of the shipped one.")]
LineDataOption = Annotated[
    Path | None,
    Option(
        help=f"The data directory [default: {DEFAULT_DATA_DIRECTORY} beside the first line file]."
    ),
]
LabelOption = Annotated[str | None, Option(help="Use only shapes with this label as pins.")]
StylesOption = Annotated[
    list[str] | None,
    Option("--style", help="Draw only this pin style, such as flat, domed or hollow. Repeatable."),
]


def resolve_chain_options(chain_name: str | None, pitch_mm: float | None) -> NamedChain:
    """Returns the chain that `--chain` and `--pitch-mm` specify."""
    try:
        return resolve_chain(chain_name, pitch_mm)
    except ValueError as error:
        raise SetupError(str(error)) from error


def get_default_data_directory(line_file: Path) -> Path:
    """Returns the data directory beside `line_file`, which the working directory does not affect."""
    return line_file.with_name(DEFAULT_DATA_DIRECTORY.name)


def print_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    print(title)
    if rows:
        table = Table(*(Column(name, justify="right") for name in header), box=None)
        for row in rows:
            table.add_row(*row)
        # The width prevents truncation. Cells may hold names from the user, so markup is off.
        Console(width=1000, markup=False, emoji=False, highlight=False).print(table)


def create_progress_display(show_count: bool = True) -> "Progress":
    """Returns progress bars on standard error, which are disabled unless that is a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), *([MofNCompleteColumn()] if show_count else []))
    return Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
