"""What the frames have shown of the view: where the run lies in it, and whether it is short."""

import math

import numpy as np

from service.geometry.close_up import MIN_WIDE_VIEW_PINS, SHORT_VIEW_PITCHES, CloseUp
from service.geometry.run import select_run_pins
from service.geometry.types import Floats, PlanePins
from service.tracking.observation import Observation
from service.tracking.parameters import Following


class RunView:
    """Positions are in pitches from the station, along `axis`."""

    def __init__(self, axis: Floats, station_mm: Floats, pitch_mm: float) -> None:
        self.axis = axis  # the run's mean direction
        self.window = math.inf, -math.inf  # the range of the positions at which pins were seen
        self.is_short = False
        self._station_mm = station_mm
        self._pitch_mm = pitch_mm
        self._across_mm: float | None = None  # of the run's line from the station
        self._diameter_mm = math.nan
        self._narrow_travel = 0.0  # since a frame last had more than three pins

    @property
    def middle_mm(self) -> Floats:
        """The point of the run's line that is nearest to the station."""
        return np.asarray(self._station_mm + self._normal * (self._across_mm or 0))

    def add_run(self, observation: Observation) -> Floats:
        """Returns the positions of the run's pins."""
        run = observation.run
        positions = (run.along_mm - self._station_mm @ run.direction) / self._pitch_mm
        start, end = self.window
        self.window = min(start, float(positions[0])), max(end, float(positions[-1]))
        self._diameter_mm = run.diameter_mm
        middle_mm = run.direction * run.along_mm.mean() + run.normal * run.across_mm
        self._across_mm = float((middle_mm - self._station_mm) @ self._normal)
        pin_count = run.pitch_offsets[-1] + 1
        if pin_count > SHORT_VIEW_PITCHES:
            self._narrow_travel = 0.0
        self.is_short = _is_calibrated_short(observation.close_up) or (
            pin_count < MIN_WIDE_VIEW_PINS
            and (self.is_short or abs(self._narrow_travel) > Following.NARROW_TRAVEL_PITCHES)
        )
        return np.asarray(positions)

    def add_move(self, move: float, direction: Floats) -> None:
        """Adds a slow `move` to a run along `direction`. A guard can make a wide image a short view."""
        self._narrow_travel += move
        weight = min(abs(move), 1) / Following.LEARNING_WINDOW
        axis = self.axis + (direction - self.axis) * weight
        self.axis = axis / np.linalg.norm(axis)

    def locate_pins(self, pins: PlanePins) -> Floats:
        """Returns the positions of the detections that could be pins of the run."""
        on_run = select_run_pins(pins, self.middle_mm, self.axis, self._diameter_mm, self._pitch_mm)
        return np.asarray((pins.centers[on_run] - self._station_mm) @ self.axis / self._pitch_mm)

    def compute_slope(self, direction: Floats) -> float:
        """Returns the sine of the angle from `axis` to `direction`."""
        return float(direction @ self._normal)

    @property
    def _normal(self) -> Floats:
        return np.array([-self.axis[1], self.axis[0]])


def _is_calibrated_short(close_up: CloseUp | None) -> bool:
    return close_up is not None and close_up.is_short
