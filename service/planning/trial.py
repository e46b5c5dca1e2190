"""Estimates the accuracy and CPU load of planned optics by measuring simulated frames."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
from pydantic import BaseModel, Field

from camera.frame import Frame
from camera.simulation.raster.scene import LabeledImage, create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from models.detection.detector import PinDetector
from service.alarms.lifecycle import AlarmManager
from service.config.catalogue import NamedChain
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.geometry.close_up import SHORT_VIEW_PITCHES
from service.geometry.spacing import compute_mean_pitch_weights
from service.geometry.types import Floats
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.state import InspectionState
from service.measurement.frame import MeasuredFrame, measure_frame
from service.measurement.results import Measurement
from service.planning.optics import Optics, compute_max_move_pitches, get_pin_diameter_mm

_CHAIN_COUNT = 4
_FRAMES_PER_CHAIN = 4
_TRACKED_PITCHES = 4  # of travel for each chain, in a short view
_TRACKED_INTERVAL_S = 0.1
_FRAME_OVERHEAD_S = 0.004  # the service's CPU time per frame, besides the measurement
_CPU_HEADROOM_FACTOR = 2.0


class OpticsTrial(BaseModel):
    frames: int
    valid: int
    spacing_error_pct: float | None = Field(description="95th percentile, in % of a pitch.")
    wear_error_points: float | None = Field(
        description="95th percentile for a single frame or, if `is_tracked`, for two adjacent links."
    )
    is_tracked: bool = Field(description="The view is short, so links were followed through it.")
    sway_error_points: float | None = Field(
        description="For offset chain, what heat and the default `chain.sway_mm` can add."
    )
    cores: float = Field(description="Cores of this computer that are needed, at 50 % load.")


@dataclass
class _Trial:
    """Measures simulated frames, and collects their errors in % of a pitch."""

    line: LineConfig
    detector: PinDetector
    valid_count: int = 0
    cpu_times_s: list[float] = field(default_factory=list)
    spacing_errors_pct: list[float] = field(default_factory=list)
    wear_errors_pct: list[float] = field(default_factory=list)

    def measure_frames(self, simulator: RunningChain) -> None:
        """Adds the errors of single frames."""
        chain = self.line.chain
        for index in range(_FRAMES_PER_CHAIN):
            rendered = simulator.render_at_travel(7.3 * index)
            result = self._measure_frame(Frame(rendered.image, "trial")).result
            if result.elongation_pct is None:
                continue
            measured_mm = np.array([spacing.mm for spacing in result.spacings])
            errors_pct = 100 * (measured_mm - _get_true_mm(result, rendered)) / chain.pitch_mm
            pitch_offsets = np.cumsum([0, *(spacing.pitches for spacing in result.spacings)])
            weights = compute_mean_pitch_weights(pitch_offsets, chain.kind)
            assert weights is not None
            self.valid_count += 1
            self.spacing_errors_pct += errors_pct.tolist()
            self.wear_errors_pct.append(float(weights @ errors_pct))

    def track_links(self, simulator: RunningChain, move_pitches: float) -> None:
        """Adds the errors of the links' readings, since a frame with two pins shows no wear."""
        config = InspectionConfig.from_line(self.line)
        pipeline = InspectionPipeline(config, InspectionState(), AlarmManager([], 1))
        true_mm = list[Floats]()  # of each frame's spacings
        passes = []
        for number in range(round(_TRACKED_PITCHES / move_pitches)):
            rendered = simulator.render_at_travel(number * move_pitches)
            now_s = (number + 1) * _TRACKED_INTERVAL_S
            measured = self._measure_frame(Frame(rendered.image, "trial", number, now_s))
            true_mm.append(_get_true_mm(measured.result, rendered))
            outcome = pipeline.process_frame(measured.summary, now_s, datetime.now(UTC))
            self.valid_count += bool(outcome.frame and not outcome.frame.problem)
            passes += outcome.update.closed_passes
        pipeline.tracker.end_count()
        passes += pipeline.tracker.pop_update().closed_passes
        errors_pct = {
            link.count: 100
            * (link.mm - float(true_mm[link.frame_number][link.spacing_index]))
            / self.line.chain.pitch_mm
            for _, link in passes
            if link.has_spacing and link.is_direct
        }
        self.spacing_errors_pct += errors_pct.values()
        self.wear_errors_pct += [
            (error_pct + errors_pct[count + 1]) / 2
            for count, error_pct in errors_pct.items()
            if count + 1 in errors_pct
        ]

    def _measure_frame(self, frame: Frame) -> MeasuredFrame:
        start_s = time.thread_time()
        measured = measure_frame(frame, self.detector, self.line)
        self.cpu_times_s.append(time.thread_time() - start_s)
        return measured


def run_trial(optics: Optics, chain: NamedChain, detector: PinDetector) -> OpticsTrial:
    pin_mm = get_pin_diameter_mm(chain)
    px_per_mm = optics.pin_px / pin_mm
    focal_px = optics.distance_mm * px_per_mm
    camera = create_virtual_camera(optics.region[2:], focal_px, px_per_mm, 0.02, 0.05 + 0.05j)
    chain_table = {"kind": chain.kind, "pitch_mm": chain.pitch_mm}
    # The trial is of the optics, so its chains have exact outer links, and the line knows that.
    if chain.kind == "roller":
        chain_table["outer_link_mm"] = chain.pitch_mm
    line_file = LineFile.model_validate({"chain": chain_table, "calibration": {"file": ""}})
    trial = _Trial(LineConfig("trial", line_file, camera), detector)
    is_tracked = optics.pitches_in_view < SHORT_VIEW_PITCHES
    move_pitches = compute_max_move_pitches(optics.pitches_in_view, pin_mm / chain.pitch_mm)
    for seed in range(_CHAIN_COUNT):
        loop = LoopConfig(
            chain.kind,
            chain.pitch_mm,
            pin_mm,
            40,
            seed,
            clearance_pct=0,
            eccentricity_pct=0,
            motion_px=1.05,
        )
        if is_tracked:
            trial.track_links(RunningChain(loop, camera), move_pitches)
        else:
            trial.measure_frames(RunningChain(loop, camera))
    frame_time_s = float(np.median(trial.cpu_times_s)) + _FRAME_OVERHEAD_S
    return OpticsTrial(
        frames=len(trial.cpu_times_s),
        valid=trial.valid_count,
        spacing_error_pct=_compute_95th_percentile(trial.spacing_errors_pct),
        wear_error_points=_compute_95th_percentile(trial.wear_errors_pct),
        is_tracked=is_tracked,
        sway_error_points=100 * trial.line.scale_u if chain.kind == "offset" else None,
        cores=_CPU_HEADROOM_FACTOR * optics.fps * frame_time_s,
    )


def _compute_95th_percentile(errors: list[float]) -> float | None:
    return float(np.percentile(np.abs(errors), 95)) if errors else None


def _get_true_mm(result: Measurement, rendered: LabeledImage) -> Floats:
    """Returns the true length of each spacing of `result`."""
    if not result.spacings:
        return np.zeros(0)
    centers_px = np.array([(pin.x, pin.y) for pin in result.pins])
    offsets_px = centers_px[:, None] - rendered.rims.mean(1)
    nearest = np.linalg.norm(offsets_px, axis=2).argmin(1)
    along_mm: Floats = rendered.along_mm[nearest]
    steps_mm: Floats = np.diff(along_mm)
    return np.abs(steps_mm)
