"""Measures the run of chain in the window of a scale card."""

from dataclasses import dataclass

import numpy as np

from camera.frame import Frame
from models.detection.pins import Pins
from service.config.chain import Chain, ChainKind
from service.config.handheld import HandheldConfig
from service.geometry.plates import Plates
from service.geometry.problems import ProblemKind, UnmeasurableError
from service.geometry.run import Run, find_run
from service.geometry.spacing import Spacings, compute_spacings
from service.geometry.types import PlanePins
from service.measurement.card import CardView, find_card
from service.measurement.frame import project_to_plane
from service.measurement.plates import read_plates

_MIN_PIN_COUNT = 3


@dataclass(frozen=True)
class CardRun:
    card: CardView
    detections: Pins  # those in the window; the card may cover a part of any other
    pins: PlanePins  # the same, in mm
    run: Run
    pitch_mm: float

    @classmethod
    def from_frame(cls, frame: Frame, pins: Pins, config: HandheldConfig) -> "CardRun":
        """Raises `UnmeasurableError` if there is no card, or no straight run in its window."""
        card = find_card(frame, config.scale, config.chain.pitch_mm)
        pins_mm = project_to_plane(pins, card.calibration)
        indexes = np.flatnonzero(card.contains_pins(pins_mm))
        if len(indexes) < _MIN_PIN_COUNT:
            raise UnmeasurableError(ProblemKind.NO_PINS_IN_CARD)
        chain = config.chain
        try:
            run = find_run(pins_mm[indexes], chain)
        except UnmeasurableError as error:
            raise _blame_card(error, chain.pitch_mm) from None
        if len(run.pins) < _MIN_PIN_COUNT:
            raise UnmeasurableError(ProblemKind.NO_PINS_IN_CARD)
        run.require_straight()
        return cls(card, pins[indexes], pins_mm[indexes], run, chain.pitch_mm)

    def read_plates(self, frame: Frame) -> Plates:
        return read_plates(
            frame.image, self.detections.ellipses[self.run.pins], self.run.pitch_offsets
        )

    def measure_spacings(self, kind: ChainKind, scale_u: float = 0.0) -> Spacings:
        """Returns lengths relative to the outer links, or for offset chain those by the card.

        `scale_u` is the relative uncertainty of the latter.
        """
        try:
            return compute_spacings(self.run, self.pins, Chain(kind, self.pitch_mm), scale_u)
        except UnmeasurableError as error:
            raise _blame_card(error, self.pitch_mm) from None


def _blame_card(error: UnmeasurableError, pitch_mm: float) -> UnmeasurableError:
    """Rewords an error that would blame a calibration."""
    if error.problem.kind.cause == "wrong_scale":
        return UnmeasurableError(ProblemKind.WRONG_CARD_SCALE, pitch_mm)
    return error
