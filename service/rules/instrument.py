"""Faults of the set-up that show while the chain is in view: its kind, and the frame rate."""

from service.config.chain import ChainKind
from service.geometry.plates import WRONG_KIND_FRACTION, create_wrong_kind_problem
from service.rules.conditions import Condition, create_fault
from service.rules.frame_summary import FrameSummary
from service.tracking.tracker import MAX_UNCOUNTED_SHARE
from service.tracking.update import TrackUpdate

_AVERAGED_FRAMES = 20
_AVERAGED_PITCHES = 6  # a slow chain shows one odd link, such as a cranked one, in many frames


class InstrumentChecks:
    def __init__(self, kind: ChainKind, active: list[Condition]) -> None:
        self._kind = kind
        self._skip_share = float(any(condition.kind == "falling_behind" for condition in active))
        self._wrong_kind_share = 0.0  # less the share of frames that show the stated kind
        self._travel_pitches = 0.0
        self._has_moved = False

    def add_frame(self, frame: FrameSummary, update: TrackUpdate) -> None:
        if frame.observation is None:
            return
        self._skip_share += (update.may_have_skipped - self._skip_share) / _AVERAGED_FRAMES
        kind = frame.observation.plates.kind
        has_wrong_scale = frame.problem is not None and frame.problem.kind.cause == "wrong_scale"
        vote = (has_wrong_scale and kind not in (None, self._kind)) - (kind == self._kind)
        self._travel_pitches += update.move_pitches
        self._has_moved |= abs(self._travel_pitches) >= 1
        weight = 1 / _AVERAGED_FRAMES
        if self._has_moved and not update.is_uncounted:
            weight = min(weight, abs(update.move_pitches) / _AVERAGED_PITCHES)
        self._wrong_kind_share += weight * (vote - self._wrong_kind_share)

    def get_faults(self) -> list[Condition]:
        faults = []
        if self._wrong_kind_share > WRONG_KIND_FRACTION:
            faults.append(create_fault("wrong_scale", str(create_wrong_kind_problem(self._kind))))
        if self._skip_share > MAX_UNCOUNTED_SHARE:
            message = "links may pass unseen between frames: check the frame rate and chain.max_speed_mm_s"
            faults.append(create_fault("falling_behind", message))
        return faults
