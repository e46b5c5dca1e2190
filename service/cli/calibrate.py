"""`pinpitch calibrate`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from service.cli.options import (
    ChainOption,
    JsonOption,
    PitchOption,
    WeightsOption,
    resolve_chain_options,
)
from service.errors import SetupError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from camera.calibration import Calibration

app = Typer(name="calibrate", help="Make a calibration file.", no_args_is_help=True)
OutputOption = Annotated[
    Path, Option("--out", help="The file to write; an existing one is kept as OUT.1, OUT.2...")
]
_THICKNESS_HELP = "How much nearer the camera the print is than the pins' faces."


@app.command("board")
def calibrate_from_board(
    photos: Annotated[list[Path], Argument(help="Photos of the board, or directories of them.")],
    plane: Annotated[Path, Option(help="A photo of the board lying on the pins' faces.")],
    corners: Annotated[str, Option(help="Inner corners across and down, such as 9x6.")],
    square_mm: Annotated[float, Option(min=0.1, max=1000)],
    thickness_mm: Annotated[float, Option(min=-1000, max=1000, help=_THICKNESS_HELP)],
    output_file: OutputOption,
    marker_mm: Annotated[float | None, Option(min=0.1, help="A ChArUco marker's side.")] = None,
    dictionary: Annotated[str, Option(help="A ChArUco board's dictionary.")] = "4X4_250",
    as_json: JsonOption = False,
) -> None:
    """Calibrate from photos of a chessboard or a ChArUco board."""
    from camera.sources.files import iter_frame_loaders
    from service.calibration.board import Board, calibrate_board

    counts = re.fullmatch(r"\s*(\d{1,2})\s*[xX*]\s*(\d{1,2})\s*", corners)
    if not counts or min(map(int, counts.groups())) < 3:
        raise SetupError(
            f"--corners {corners}: give inner corners across and down, 3 to 99 each, such as 9x6"
        )
    board = Board((int(counts[1]), int(counts[2])), square_mm, marker_mm, dictionary)
    frames = (load_frame() for path in photos for load_frame in iter_frame_loaders(path))
    plane_photo = next(iter_frame_loaders(plane))()
    calibration, report = calibrate_board(frames, plane_photo, board, thickness_mm)
    _save_and_report(calibration, report, output_file, as_json)


@app.command("chain")
def calibrate_from_chain(
    recording: Annotated[Path, Argument(help="A video or frame directory of the running chain.")],
    output_file: OutputOption,
    chain_name: ChainOption = None,
    kind: Literal["roller", "offset"] | None = None,
    pitch_mm: PitchOption = None,
    elongation_pct: Annotated[
        float | None, Option(min=0, max=10, help="Offset chain's wear, measured by hand; 0 if new.")
    ] = None,
    weights: WeightsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Calibrate from a running chain of known pitch, with no board."""
    from models.detection.detector import Detector
    from service.calibration.running_chain import calibrate_recording

    if not (chain_name or kind):
        raise SetupError("give --chain, or --kind and --pitch-mm")
    chain = resolve_chain_options(chain_name, pitch_mm)
    if ((kind or chain.kind) == "offset") != (elongation_pct is not None):
        raise SetupError(
            "--elongation-pct is required for offset chain, and invalid for roller chain"
        )
    detector = Detector.from_file(weights)
    calibration, report = calibrate_recording(recording, detector, chain.pitch_mm, elongation_pct)
    _save_and_report(calibration, report, output_file, as_json)


def _save_and_report(
    calibration: "Calibration", report: "BaseModel", output_file: Path, as_json: bool
) -> None:
    from service.config.calibration import save_calibration

    save_calibration(output_file, calibration)
    if as_json:
        print(report.model_dump_json())
        return
    print(f"wrote {output_file}")
    for name, value in report:
        text = f"{value:.5g}" if isinstance(value, float) else value or "none"
        print(f"  {name}: {text}")
