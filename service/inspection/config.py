"""What the inspection pipeline needs to know of a line or a survey."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from service.config.chain import Chain
from service.config.limits import Limits
from service.config.line import LineConfig
from service.geometry.types import COVERAGE_FACTOR, Floats
from service.rules.conditions import Severity
from service.tracking.tracker import MAX_SLOW_MOVE_PITCHES


@dataclass(frozen=True)
class InspectionConfig:
    """The defaults describe a hand-held video."""

    chain: Chain
    limits: Limits
    station_mm: Floats = field(default_factory=lambda: np.zeros(2))  # the middle of the view
    pose: list[float] | None = None  # of the calibration; None if the camera is not fixed
    run_px: list[float] | None = None
    sway_pct: float = 0.0  # the `u` of a length that no outer link corrects
    # Of the calibration's scale. None if there is none, or if the outer links themselves set it.
    calibration_sigma_pct: float | None = None
    max_move_pitches: float | None = None  # between frames that have no timestamps
    surface_severity: Severity | None = None  # None if surfaces are not inspected
    is_simulated: bool = False
    is_shuttle: bool = False  # the user has declared that some links never pass the camera
    can_close_findings: bool = True  # a survey reports all that it has found at any time

    @classmethod
    def from_line(cls, line: LineConfig) -> Self:
        plane = line.calibrated
        has_scale = plane and not (plane.is_from_chain and line.chain.kind == "roller")
        return cls(
            line.chain,
            line.file.limits,
            station_mm=plane.center_mm if plane else np.zeros(2),
            pose=[*plane.rvec.tolist(), *plane.tvec_mm.tolist()] if plane else None,
            run_px=line.file.chain.run_px,
            sway_pct=100 * line.scale_u if plane else 0.0,
            calibration_sigma_pct=plane.scale_u_pct / COVERAGE_FACTOR
            if plane and has_scale
            else None,
            max_move_pitches=MAX_SLOW_MOVE_PITCHES if line.chain.max_speed_mm_s else None,
            surface_severity=line.file.surface.severity if line.file.surface else None,
            is_simulated=line.simulated,
            is_shuttle=line.file.chain.travel == "shuttle",
        )
