"""The options of `measure` and `survey` for images with no calibration, and `pinpitch card`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from service.cli.options import (
    ChainOption,
    FixedCentersOption,
    PitchOption,
    SprocketTeethOption,
    TwinStrandsOption,
    create_quantity_parser,
    resolve_chain_options,
)
from service.config.scale_inputs import ScaleInputs, parse_signed_length_mm
from service.config.units import parse_length_mm
from service.errors import SetupError

if TYPE_CHECKING:
    from models.detection.loading import DeviceDetector
    from service.config.handheld import HandheldConfig
    from service.config.line import LineConfig


def _create_length_option(help_text: str) -> Any:
    parser = create_quantity_parser(parse_length_mm, 1, 100_000, "mm")
    return Option(parser=parser, metavar="LENGTH", help=help_text)


@dataclass(frozen=True)
class SubjectOptions:
    """What is measured: either a line, or a chain with what is known of its drive and scale."""

    config: Annotated[Path | None, Option(help="The line's file.")] = None
    chain_name: ChainOption = None
    pitch_mm: PitchOption = None
    sprocket_teeth: SprocketTeethOption = None
    twin_strands: TwinStrandsOption = False
    fixed_centers: FixedCentersOption = False
    card_mm: Annotated[
        float | None,
        _create_length_option("Use a scale card: its check length, as measured on the print."),
    ] = None
    card_height_mm: Annotated[
        float | None,
        Option(
            parser=create_quantity_parser(parse_signed_length_mm, -1000, 1000, "mm"),
            metavar="LENGTH",
            help="From the pins' ends to the card's printed face: its thickness, and any gap.",
        ),
    ] = None
    reference: Annotated[
        Path | None,
        Option(exists=True, help="A photo or a video of the same make of chain, new and taut."),
    ] = None
    caliper_mm: Annotated[
        float | None,
        _create_length_option("A reading on the taut chain, between two pins' centres."),
    ] = None
    caliper_pitches: Annotated[
        int | None,
        Option(min=2, max=10_000, help="The even number of pitches in it [default: the nearest]."),
    ] = None
    outer_link_mm: Annotated[
        float | None, _create_length_option("Between the centres of an outer link's pins.")
    ] = None

    @property
    def scale(self) -> ScaleInputs:
        card = self.card_mm, self.card_height_mm
        return ScaleInputs(*card, self.caliper_mm, self.caliper_pitches, self.outer_link_mm)

    def load_subject(
        self, weights: Path | None, device: str | None
    ) -> "tuple[LineConfig | HandheldConfig, DeviceDetector]":
        """Returns the line or the chain, and the detector for it. It measures the reference."""
        from service.config.line import load_line
        from service.measurement.reference import add_reference
        from service.runtime.worker.sources import load_local_detector

        if (self.config is None) == (self.chain_name is None and self.pitch_mm is None):
            raise SetupError("give either --config, or with no calibration --chain or --pitch-mm")
        if self.config is None:
            config = self._create_config()
            detector = load_local_detector(None, weights, device)
            if self.reference:
                config = add_reference(config, self.reference, detector)
            return config, detector
        if self.sprocket_teeth or self.twin_strands or self.fixed_centers:
            raise SetupError(f"with --config, describe the drive under [drive] in {self.config}")
        if self.reference or self.scale != ScaleInputs():
            raise SetupError(
                "with --config the calibration gives the scale: "
                "leave out the card, the reference, the caliper reading and the outer link"
            )
        line = load_line(self.config)
        return line, load_local_detector(line, weights, device)

    def _create_config(self) -> "HandheldConfig":
        from service.config.drive import Drive
        from service.config.handheld import HandheldConfig

        drive = Drive(
            sprocket_teeth=self.sprocket_teeth,
            twin_strands=self.twin_strands,
            fixed_centers=self.fixed_centers,
        )
        chain = resolve_chain_options(self.chain_name, self.pitch_mm)
        try:
            return HandheldConfig(chain, drive, self.scale)
        except ValueError as error:
            message = str(error)
            for name in vars(self.scale):
                message = message.replace(name, f"--{name.replace('_', '-')}")
            raise SetupError(message) from error


def add_subject_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the parameter `subject` of `command` by one option per field of `SubjectOptions`."""
    fields = inspect.signature(SubjectOptions).parameters
    parameters = [
        expanded.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(command).parameters.items()
        for expanded in (fields.values() if name == "subject" else [parameter])
    ]

    @wraps(command)
    def run_command(**options: Any) -> None:
        subject = SubjectOptions(**{name: options.pop(name) for name in fields})
        command(subject=subject, **options)

    vars(run_command)["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def write_card(
    file: Annotated[Path, Argument(help="The PDF or PNG file to write.")] = Path("scale-card.pdf"),
    chain_name: ChainOption = None,
    pitch_mm: PitchOption = None,
) -> None:
    """Write a printable scale card, which gives a photo or a video a true scale."""
    from service.measurement.card_pattern import CardLayout, encode_card

    suffix = file.suffix.lower()
    if suffix not in (".pdf", ".png"):
        raise SetupError(f"{file}: the card must be a .pdf or a .png file")
    if file.exists():
        raise SetupError(f"{file} exists: choose another name")
    layout = CardLayout.from_pitch(resolve_chain_options(chain_name, pitch_mm).pitch_mm)
    file.write_bytes(encode_card(layout, "pdf" if suffix == ".pdf" else "png"))
    print(
        f"Wrote {file}. Print it on {layout.paper}, glue it to a flat board and cut out the window.\n"
        f"Measure its check length (about {layout.check_length_mm:g} mm) and its thickness, "
        "and give them to `measure` or `survey` as --card-mm and --card-height-mm."
    )
