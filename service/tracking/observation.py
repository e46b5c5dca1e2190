"""The tracker's input: what one frame shows of the chain."""

from dataclasses import dataclass, replace

import numpy as np

from service.geometry.close_up import CloseUp
from service.geometry.plates import Plates
from service.geometry.run import Run
from service.geometry.spacing import Spacings
from service.geometry.types import Floats, PlanePins
from service.tracking.matching import LinkFeatures
from service.tracking.parameters import Matching


@dataclass(frozen=True)
class LoosePins:
    """A frame with too few pins to form a run."""

    frame_number: int
    timestamp_s: float | None
    pins: PlanePins
    close_up: CloseUp | None = None
    max_move_pitches: float | None = None  # see `Observation`


@dataclass(frozen=True)
class Observation:
    """A frame with a run."""

    frame_number: int  # the source's frame number
    timestamp_s: float | None  # on the source's clock; None for a recording without timestamps
    run: Run
    spacings: Spacings | None  # None if the run can be counted but not measured
    plates: Plates
    detections_along_mm: Floats  # millimetres along the run of all detections, measurable or not
    close_up: CloseUp | None = None  # only for a run with few pins
    is_reversed: bool = False  # the pins are in the opposite order to the frame's result
    # Per frame number, if the source has followed the chain through frames that it skipped.
    max_move_pitches: float | None = None

    def to_result_index(self, spacing_index: int) -> int:
        """Converts the index of a spacing here to its index in the frame's result, or back."""
        return len(self.run.pins) - 2 - spacing_index if self.is_reversed else spacing_index

    def to_features(self, descriptors: Floats, is_corrected: bool) -> LinkFeatures:
        """Returns every link from the first pin on. A link with a hidden pin has no length.

        Unless `is_corrected`, lengths are as measured, so that they compare with a lone link's.
        """
        mm, u_mm = np.full((2, len(descriptors)), np.nan)
        if spacings := self.spacings:
            is_single = spacings.pitches == 1
            rows = self.run.pitch_offsets[:-1][is_single]
            mm[rows] = (spacings.mm if is_corrected else np.diff(self.run.along_mm))[is_single]
            u_mm[rows] = spacings.u_mm[is_single]
            min_u = Matching.MIN_U_PITCHES if is_corrected else Matching.UNCORRECTED_U_PITCHES
            u_mm = np.maximum(u_mm, min_u * mm)
        return LinkFeatures(mm, u_mm, descriptors)

    def to_reversed(self) -> "Observation":
        """Returns the same observation with its pins in the opposite order."""
        run = replace(
            self.run,
            pins=self.run.pins[::-1],
            pitch_offsets=self.run.pitch_offsets[-1] - self.run.pitch_offsets[::-1],
            direction=-self.run.direction,
            along_mm=-self.run.along_mm[::-1],
            across_mm=-self.run.across_mm,
            lift_mm=self.run.lift_mm[::-1],
            sigmas_mm=self.run.sigmas_mm[::-1],
        )
        if spacings := self.spacings:
            spacings = replace(
                spacings,
                mm=spacings.mm[::-1],
                u_mm=spacings.u_mm[::-1],
                pitches=spacings.pitches[::-1],
                outer=spacings.outer[::-1],
            )
        plates = self.plates.reverse_order()
        return Observation(
            self.frame_number,
            self.timestamp_s,
            run,
            spacings,
            plates,
            -self.detections_along_mm,
            self.close_up,
            not self.is_reversed,
            self.max_move_pitches,
        )
