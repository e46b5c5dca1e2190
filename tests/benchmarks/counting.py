"""Counting on drawn recordings of young chains with faint marks, in uneven light.

The pins are the true ones with noise, so that only the plates' appearance is tested. The optional
argument is the number of recordings (default 20).
"""

import sys
from collections import Counter

import cv2
import numpy as np

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.pins import Pins
from models.geometry import ellipse
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.errors import ConflictError
from service.inspection.config import InspectionConfig
from service.measurement.frame import measure_pins
from service.measurement.recording import track_recording
from service.parallel import map_in_processes

LINK_COUNT = 26
SIZE_PX = 768, 144
PIN_SIGMA_PX = 0.08


def draw_recording(seed):
    """Returns a line, and the images and pins of about two laps with a start, a stop and a carrier."""
    rng = np.random.default_rng(seed)
    tilt = complex(*rng.uniform(-0.3, 0.3, 2))
    camera = create_virtual_camera(SIZE_PX, rng.uniform(700, 1400), 1.1, tilt=tilt)
    marks = rng.choice([0.3, 0.6])
    loop = LoopConfig("roller", 100, 22, LINK_COUNT, seed, elongation_pct=0.2, marks=marks)
    chain = RunningChain(loop, camera)
    patches = cv2.resize(rng.normal(0, 0.4, (2, 12)), SIZE_PX, interpolation=cv2.INTER_CUBIC)
    shadow = np.where(np.abs(np.arange(SIZE_PX[0]) - rng.uniform(100, 668)) < 60, 0.4, 1)
    light = np.exp(patches - patches.max()) * shadow * 1.5
    speed = rng.uniform(1.2, 2.2)
    ramp = np.linspace(0, speed, 9)
    steady = speed * (1 + 0.03 * np.sin(np.arange(round(LINK_COUNT / speed))))
    moves = [0, *ramp, *steady, *ramp[::-1], 0, 0, *ramp / 2, *[speed / 2] * 6]
    frames = []
    for number, travel in enumerate(np.cumsum(moves)):
        if 12 <= number < 15:  # a carrier hides the chain
            continue
        drawn = chain.render_at_travel(travel)
        image = (drawn.image * light + rng.normal(0, 1, light.shape)).clip(0, 255).astype("u1")
        ellipses = np.array([ellipse.fit_points(rim) for rim in drawn.rims])
        ellipses[:, :2] += rng.normal(0, PIN_SIGMA_PX, (len(ellipses), 2))
        ones = np.ones(len(ellipses))
        visibility = ellipse.compute_visibility(ellipses, SIZE_PX)
        frames.append((number, image, Pins(ellipses, ones, PIN_SIGMA_PX * ones, visibility, ones)))
    tables = {"chain": {"kind": "roller", "pitch_mm": 100}, "calibration": {"file": "none"}}
    return LineConfig("drawn", LineFile.model_validate(tables), camera), frames


def count_recording(line, frames):
    measured = (
        measure_pins(Frame(image=image, source="drawn", number=number), pins, line)
        for number, image, pins in frames
    )
    try:
        tracked = track_recording(measured, InspectionConfig.from_line(line))
    except ConflictError:
        return "refused"
    if not tracked.is_closed:
        return "loop not closed"
    return "right length" if len(tracked.values) == LINK_COUNT else "wrong length"


def survey_drawn_recording(seed):
    return count_recording(*draw_recording(seed))


def main():
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 20)
    print(dict(Counter(map_in_processes(survey_drawn_recording, seeds))))


if __name__ == "__main__":
    main()
