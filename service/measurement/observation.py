"""Computes a frame's run, its spacings and the tracker's input from its pins in mm."""

from collections.abc import Callable

from service.config.line import LineConfig
from service.geometry.close_up import MIN_WIDE_VIEW_PINS, CloseUp
from service.geometry.plates import Plates
from service.geometry.problems import Problem, ProblemKind, UnmeasurableError
from service.geometry.run import Run, find_run, has_second_run
from service.geometry.spacing import compute_spacings
from service.geometry.types import PlanePins
from service.rules.frame_summary import FrameSummary
from service.tracking.observation import LoosePins, Observation


def measure_chain(
    pins: PlanePins,
    line: LineConfig,
    read_plates: Callable[[Run], Plates],
    frame_number: int,
    timestamp_s: float | None,
    read_close_up: Callable[[], CloseUp | None] = lambda: None,
) -> FrameSummary:
    """A frame that cannot be measured gives a summary with a problem, not an exception."""
    try:
        run = find_run(pins, line.chain, line.run_mm)
    except UnmeasurableError as error:
        loose_pins = LoosePins(frame_number, timestamp_s, pins, read_close_up())
        return FrameSummary(error.problem, loose_pins=loose_pins)
    if line.run_mm is None and has_second_run(pins, line.chain, run):
        return FrameSummary(Problem(ProblemKind.TWO_RUNS))
    plates = read_plates(run)
    spacings = problem = None
    try:
        spacings = compute_spacings(run, pins, line.chain, line.scale_u, plates)
    except UnmeasurableError as error:
        problem = error.problem
    detected_mm = run.project_detections(pins)
    close_up = read_close_up() if run.pitch_offsets[-1] + 1 < MIN_WIDE_VIEW_PINS else None
    observation = Observation(
        frame_number, timestamp_s, run, spacings, plates, detected_mm, close_up
    )
    return FrameSummary(problem, observation)
