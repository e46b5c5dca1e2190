"""The outer links' apparent length over time: how it begins, and whether it grows.

The outer links cancel sway and heat in each frame, and would cancel their own growth too. So their
mean is followed in blocks of travel. A slow rise that persists is growth, and is counted as wear.
A step is a change of the camera's pose or of the chain's path, since links do not all grow at once.
"""

from dataclasses import dataclass, field
from typing import Literal

from service.geometry.sway import WINDOW_PITCHES, SwayAverage

_PERSISTENCE_BLOCKS = 10  # over which a rise must last to be growth
_HEAT_PCT = 0.05  # the outer links' expansion over 40 K
_MIN_STEP_PCT = 0.15  # over two blocks
_UPDATE_PITCHES = 1.0


@dataclass
class OuterLinkState:
    # The mean scale correction in the first block under this calibration, as before any growth:
    correction_pct: float = 0.0
    correction_sigma_pct: float = 0.0
    correction_pitches: float = 0.0  # over which it is averaged; a whole block makes it final
    levels_pct: list[float] = field(default_factory=list)  # the rise, in the latest blocks
    zero_pct: float = 0.0  # the correction that means no rise, in the present pose
    interruption: Literal["moved", "step"] | None = None  # the next block sets `zero_pct`

    @property
    def growth_pct(self) -> float:
        if len(self.levels_pct) < _PERSISTENCE_BLOCKS:
            return 0.0
        return max(min(self.levels_pct) - _HEAT_PCT, 0.0)

    def start_new_calibration(self) -> None:
        self.correction_pitches = 0.0
        self.interruption = "moved"


class OuterLinkWatcher:
    def __init__(self, state: OuterLinkState, sway_sigma_pct: float) -> None:
        self._state = state
        self._sway_sigma_pct = sway_sigma_pct
        self._average = SwayAverage(sway_sigma_pct)
        self._update_at_pitches = 0.0

    def add_correction(self, correction_pct: float, move_pitches: float, lap_pitches: int) -> None:
        """Takes one frame's scale correction. `lap_pitches` is 0 while the loop's is unknown."""
        state = self._state
        self._average.add_value(correction_pct, move_pitches)
        pitches = self._average.travel_pitches
        is_first = state.correction_pitches < WINDOW_PITCHES
        is_complete = pitches >= WINDOW_PITCHES
        if not is_complete and not (is_first and pitches >= self._update_at_pitches):
            return
        # The second term follows a stationary chain, whose frames have almost no weight.
        self._update_at_pitches = min(pitches + _UPDATE_PITCHES, 2 * pitches)
        block = self._average.compute_mean(lap_pitches)
        if is_first and pitches >= state.correction_pitches:
            state.correction_pct = block.mean + (state.levels_pct or [0.0])[-1]
            state.correction_sigma_pct = block.sigma
            state.correction_pitches = pitches
        if is_complete:
            self._end_block(block.mean)

    def handle_camera_move(self) -> None:
        """The calibration says nothing of the scale from now on."""
        state = self._state
        if state.correction_pitches:
            state.correction_pitches = max(state.correction_pitches, WINDOW_PITCHES)
        state.interruption = "moved"
        self._start_block()

    def _start_block(self) -> None:
        self._average = SwayAverage(self._sway_sigma_pct)
        self._update_at_pitches = 0.0

    def _end_block(self, correction_pct: float) -> None:
        state = self._state
        levels_pct = state.levels_pct
        level_pct = state.zero_pct - correction_pct
        self._start_block()
        if state.interruption or not levels_pct:
            last_pct = levels_pct[-1] if levels_pct else 0.0
            # A hot chain rises slowly, and has shrunk after a stop. That must not add up.
            is_cooling = state.interruption == "step" and level_pct < last_pct
            level_pct = min(last_pct, max(level_pct, 0.0)) if is_cooling else last_pct
            state.zero_pct = correction_pct + level_pct
            state.interruption = None
        elif abs(level_pct - levels_pct[-2:][0]) > _MIN_STEP_PCT:
            # Both this block and the one before may hold a part of the step.
            levels_pct[-1] = levels_pct[-2:][0]
            state.interruption = "step"
            return
        state.levels_pct = [*levels_pct, level_pct][-_PERSISTENCE_BLOCKS:]
