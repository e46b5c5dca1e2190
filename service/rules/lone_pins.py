"""Decides whether a frame without a whole link still shows the chain."""

import numpy as np

from service.geometry.run import MAX_GAP_PITCHES, Run, select_run_pins
from service.geometry.types import Floats, PlanePins

_DEFAULT_NORMAL = np.array([0.0, 1.0])


class LonePinCheck:
    """A pin on the run is evidence of the chain, until so many have passed that a link was due."""

    def __init__(self, pitch_mm: float) -> None:
        self._pitch_mm = pitch_mm
        self._diameter_mm: float | None = None
        self._position: float | None = None  # in pitches along the run
        self._travel_pitches = 0.0  # since the last run

    def add_run(self, run: Run) -> None:
        self._diameter_mm = run.diameter_mm
        self._position = None
        self._travel_pitches = 0.0

    def check_pins(
        self, pins: PlanePins, point_mm: Floats | None = None, normal: Floats = _DEFAULT_NORMAL
    ) -> bool:
        """The monitored run passes through `point_mm` at right angles to `normal`, if it is known."""
        if not len(pins.scores):
            return False
        if point_mm is None:
            point_mm = pins.centers[pins.sigmas.argmin()]
        direction = np.array([normal[1], -normal[0]])
        on_run = select_run_pins(pins, point_mm, direction, self._diameter_mm, self._pitch_mm)
        if not on_run.any():
            return False
        position = float(pins.centers[on_run][0] @ direction) / self._pitch_mm
        if self._position is not None and abs(self._travel_pitches) <= MAX_GAP_PITCHES:
            self._travel_pitches += (position - self._position + 0.5) % 1 - 0.5
        self._position = position
        return abs(self._travel_pitches) <= MAX_GAP_PITCHES
