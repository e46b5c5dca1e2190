"""`pinpitch simulate`."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from service.cli.options import (
    DEFAULT_PAINTED_FRACTION,
    ChainOption,
    PitchOption,
    StylesOption,
    create_progress_display,
    parse_speed_option,
)
from service.errors import SetupError

_DEFAULT_FPS = 10
_MIN_FPS = 1  # a line expects a frame at least every 2 s
_MAX_FPS = 1000
_MAX_MOVE_PITCHES = 10  # in one frame
_DEFAULT_VARIED_SIDE_PX = 2048
KindOption = Annotated[
    Literal["roller", "offset"] | None,
    Option(help="The chain's kind [default: that of --chain, else roller]."),
]
SpeedOption = Annotated[
    float | None,
    Option(
        "--speed", parser=parse_speed_option, metavar="SPEED", help="In mm/s, or like 60ft/min."
    ),
]
ViewOption = Annotated[
    float | None, Option(min=1.5, max=30, help="The image's width in pitches [default: 7].")
]


def simulate_frames(
    output_directory: Annotated[Path, Option("--out", help="A new or empty directory.")],
    frame_count: Annotated[int, Option("--frames", min=1, max=10**6)] = 100,
    varied: Annotated[
        bool, Option("--varied", help="Use another chain, camera and light in every frame.")
    ] = False,
    seed: Annotated[int, Option(min=0)] = 0,
    side_px: Annotated[
        int | None,
        Option("--size", min=512, max=4096, help="Pixels per side [default: up to 2048]."),
    ] = None,
    style_names: StylesOption = None,
    chain_name: ChainOption = None,
    pitch_mm: PitchOption = None,
    kind: KindOption = None,
    speed_mm_s: SpeedOption = None,
    pitches_in_view: ViewOption = None,
    fps: Annotated[
        float | None,
        Option(min=_MIN_FPS, max=_MAX_FPS, help="[default: to suit --speed, else 10]"),
    ] = None,
    link_count: Annotated[int, Option("--links", min=8, max=100_000)] = 24,
    elongation_pct: Annotated[float, Option(min=0, max=10)] = 1.0,
) -> None:
    """Write frames of a running chain with Labelme labels, its line file and its true pitches."""
    from numpy.random import default_rng

    from camera.simulation.raster.scene import render_random_scene
    from camera.simulation.source import RunningChain
    from camera.sources.images import encode_image
    from service.cli.demo_line import write_line_file
    from service.cli.scenario import Scenario
    from service.config.line import load_line
    from service.parallel import submit_in_order
    from service.runtime.worker.sources import create_loop_config
    from service.training.labelme import write_labels
    from service.training.simulated import get_true_ellipses, parse_pin_styles

    styles = parse_pin_styles(style_names)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SetupError(f"{output_directory} is not empty")
    line_options = chain_name, pitch_mm, speed_mm_s, pitches_in_view, fps
    if varied and any(option is not None for option in line_options):
        raise SetupError(
            "--varied draws another chain in every frame: leave out --chain, --pitch-mm, --speed, "
            "--pitches-in-view and --fps"
        )
    scenario = Scenario.from_options(chain_name, pitch_mm, kind, speed_mm_s, pitches_in_view)
    if scenario.chain.kind == "roller" and link_count % 2:
        raise SetupError("a simulated roller chain needs an even number of --links")
    if fps is None and speed_mm_s:
        required_fps = scenario.compute_move_pitches(1) / scenario.default_move_pitches
        fps = min(max(math.ceil(required_fps), _MIN_FPS), _MAX_FPS)
    fps = fps or _DEFAULT_FPS
    if (move_pitches := scenario.compute_move_pitches(fps)) > _MAX_MOVE_PITCHES:
        raise SetupError(
            f"the chain would move {move_pitches:.0f} pitches a frame, and the limit is "
            f"{_MAX_MOVE_PITCHES}: lower --speed or raise --fps"
        )
    side_px = (side_px or _DEFAULT_VARIED_SIDE_PX) if varied else scenario.choose_side_px(side_px)
    frame_directory = output_directory / "frames"
    frame_directory.mkdir(parents=True)
    size = side_px, side_px
    chain = None
    if not varied:
        camera_table = f'[camera]\nsource = "frames"\nfps = {fps:g}\n'
        line_file = write_line_file(
            output_directory,
            "line",
            side_px,
            scenario.chain.kind,
            link_count,
            camera_table,
            scenario,
        )
        line = load_line(line_file)
        style = next(iter(styles), None)
        loop = replace(
            create_loop_config(line),
            seed=seed,
            elongation_pct=elongation_pct,
            style=style,
            pitches_per_frame=move_pitches,
        )
        chain = RunningChain(loop, line.calibration)
        pitches_mm = chain.get_spacings_mm(0).round(4).tolist()
        truth = {"elongation_pct": elongation_pct, "link_pitch_mm": pitches_mm}
        (output_directory / "truth.json").write_text(json.dumps(truth))

    def write_labeled_frame(index: int) -> None:
        frame_seed = seed, index
        if chain:
            rendered = chain.render_frame(index, noise=default_rng(frame_seed))
        else:
            radii_px = 10, size[0] / 10
            rendered = render_random_scene(
                frame_seed, size, radii_px, styles, DEFAULT_PAINTED_FRACTION
            )
        file = frame_directory / f"{index:06d}.png"
        file.write_bytes(encode_image(rendered.image, ".png"))
        write_labels(file, size, get_true_ellipses(rendered))

    with create_progress_display() as display:
        futures = submit_in_order(write_labeled_frame, range(frame_count))
        for future in display.track(futures, frame_count, description="rendering"):
            future.result()
    print(frame_directory)
