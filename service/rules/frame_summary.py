"""The input of the inspection pipeline."""

from dataclasses import dataclass

from service.geometry.problems import Problem, ProblemKind
from service.tracking.observation import LoosePins, Observation
from service.tracking.scenery import Thumbnail


@dataclass(frozen=True)
class FrameSummary:
    """What tracking and the rules need of a measured frame."""

    problem: Problem | None  # None if the frame is valid
    observation: Observation | None = None  # a run can be counted even where it cannot be measured
    loose_pins: LoosePins | None = None
    thumbnail: Thumbnail | None = None  # of some frames of a fixed camera

    def has_problem(self, *kinds: ProblemKind) -> bool:
        return self.problem is not None and self.problem.kind in kinds

    @property
    def has_two_runs(self) -> bool:
        return self.has_problem(ProblemKind.TWO_RUNS, ProblemKind.TWO_RUNS_IN_VIDEO)
