"""`pinpitch plan`."""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from service.cli.options import (
    ChainOption,
    JsonOption,
    PitchOption,
    parse_length_option,
    parse_speed_option,
    resolve_chain_options,
)
from service.cli.simulate import KindOption
from service.config.units import Units, format_length
from service.errors import SetupError

if TYPE_CHECKING:
    from service.planning.optics import Optics
    from service.planning.trial import OpticsTrial

_MIN_CONTINUOUS_EXPOSURE_US = 100  # a shorter exposure needs a strobe
_TYPICAL_MAX_FPS = 160
_SENSOR_PATTERN = r"\s*([1-9]\d{1,3})\s*[xX*\N{MULTIPLICATION SIGN}]\s*([1-9]\d{1,3})\s*"


def plan_optics(
    speed: Annotated[
        float,
        Option(
            parser=parse_speed_option, metavar="SPEED", help="Top speed, in mm/s or like 60ft/min."
        ),
    ],
    chain_name: ChainOption = None,
    pitch_mm: PitchOption = None,
    kind: KindOption = None,
    window: Annotated[
        float | None,
        Option(
            parser=parse_length_option,
            metavar="LENGTH",
            help="The length of chain that the guard leaves visible: 1.5 pitches or more.",
        ),
    ] = None,
    room: Annotated[
        float | None,
        Option(
            parser=parse_length_option, metavar="LENGTH", help="Maximum lens-to-chain distance."
        ),
    ] = None,
    sensor: Annotated[
        str | None, Option(help="The resolution of a camera that you have, like 1920x1200.")
    ] = None,
    pixel_um: Annotated[float | None, Option(min=0.5, max=30, help="Its pixel size.")] = None,
    lens_mm: Annotated[float | None, Option(min=2, max=300, help="A lens that you have.")] = None,
    units: Units = "metric",
    as_json: JsonOption = False,
) -> None:
    """Choose camera, lens and settings for a chain, and test them in the simulator."""
    from models.detection.detector import Detector
    from service.planning.optics import Sensor, choose_optics
    from service.planning.trial import run_trial

    chain = resolve_chain_options(chain_name, pitch_mm)
    chain = replace(chain, kind=kind or chain.kind)
    if room is None and lens_mm is None:
        raise SetupError("give --room (the maximum distance from lens to chain) or --lens-mm")
    existing_sensor = None
    if sensor or pixel_um:
        size = re.fullmatch(_SENSOR_PATTERN, sensor or "")
        if not (size and pixel_um):
            raise SetupError("give a camera as --sensor 1920x1200 --pixel-um 3.45")
        existing_sensor = Sensor(int(size[1]), int(size[2]), pixel_um)
    optics = choose_optics(chain, speed, room, existing_sensor, lens_mm, window)
    trial = run_trial(optics, chain, Detector.from_file())
    if as_json:
        print(json.dumps(optics.model_dump() | trial.model_dump()))
    else:
        for heading, text in _describe_plan(optics, trial, units).items():
            print(f"{heading:11}{text}")


def _describe_plan(optics: "Optics", trial: "OpticsTrial", units: Units) -> dict[str, str]:
    sensor = "{} x {} pixels of {:g} um".format(*optics.sensor_px, optics.pixel_um)
    light = "a strobed" if optics.exposure_us < _MIN_CONTINUOUS_EXPOSURE_US else "a steady"
    fps_warning = ": check that the camera reaches it" if optics.fps > _TYPICAL_MAX_FPS else ""
    accuracy = f"{trial.valid} of {trial.frames} simulated frames could be measured"
    if trial.wear_error_points is not None:
        wear = "the wear of two links" if trial.is_tracked else "one frame's wear"
        accuracy += (
            f"; a spacing to {trial.spacing_error_pct:.2f} % of a pitch, "
            f"{wear} to {trial.wear_error_points:.2f} points"
        )
    if trial.sway_error_points is not None:
        accuracy += (
            "; offset chain has no scale reference, so sway and heat add up to "
            f"{trial.sway_error_points:.2f} points"
        )
    return {
        "camera": f"{sensor}, monochrome, global shutter, GenICam",
        "lens": f"{optics.lens_mm:g} mm, for a sensor of {optics.image_circle_mm:.1f} mm diagonal",
        "distance": f"{format_length(optics.distance_mm, units, 0)} from the lens to the pins",
        "picture": f"{optics.pitches_in_view:.1f} pitches, with pins {optics.pin_px:.0f} px across",
        "window": f"{format_length(optics.window_mm, units, 0)} of chain must be visible",
        "region": f"camera.region = {list(optics.region)}",
        "exposure": f"camera.exposure_us = {optics.exposure_us:.0f} at most, with {light} LED bar",
        "rate": f"camera.fps = {optics.fps}{fps_warning}",
        "link": f"{optics.mbit_s:.0f} Mbit/s: {optics.link}",
        "computer": f"{trial.cores:.1f} cores like this computer's",
        "accuracy": accuracy,
    }
