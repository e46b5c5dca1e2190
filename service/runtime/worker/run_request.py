"""The request that checks a pixel before it is saved as `chain.run_px`."""

from contextlib import suppress
from dataclasses import dataclass

from service.config.line import LineConfig
from service.geometry.problems import UnmeasurableError
from service.geometry.run import find_run
from service.measurement.frame import project_to_plane
from service.runtime.worker.recent_frames import RecentFrames

_FRAME_COUNT = 4  # a carrier may hide the run in one frame
# Of the pins of the longest run in view. Two pins of parallel runs can lie a pitch apart by chance.
_MIN_PIN_SHARE = 0.5


@dataclass(frozen=True)
class RunRequest:
    """Returns whether a run passes through `chain.run_px` of `config`, or None without frames."""

    config: LineConfig

    def compute_response(self, recent: RecentFrames) -> bool | None:
        config = self.config
        frames = recent.sample_fresh_frames(_FRAME_COUNT)
        for frame in frames:
            pins = project_to_plane(recent.detector(frame.image), config.calibration)
            with suppress(UnmeasurableError):
                selected = find_run(pins, config.chain, config.run_mm)
                if len(selected.pins) >= _MIN_PIN_SHARE * len(find_run(pins, config.chain).pins):
                    return True
        return False if frames else None
