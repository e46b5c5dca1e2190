"""The chain, speed and view that `simulate` and `demo` render."""

from dataclasses import dataclass, replace
from typing import Self

from service.cli.options import resolve_chain_options
from service.config.catalogue import NamedChain
from service.config.chain import ChainKind
from service.errors import SetupError
from service.planning.optics import MAX_PIN_PX, compute_max_move_pitches

_DEFAULT_CHAIN = NamedChain(100.0, 22.0)
_DEFAULT_PIN_PITCHES = 0.22
_DEFAULT_MOVE_PITCHES = 0.3  # in one frame
_MAX_DEFAULT_SIDE_PX = 2048
_MIN_PIN_PX = 12  # the smallest that the networks find
_SIDE_STEP_PX = 16


@dataclass(frozen=True)
class Scenario:
    chain: NamedChain = _DEFAULT_CHAIN
    chain_name: str | None = None
    speed_mm_s: float | None = None  # None for `default_move_pitches` in each frame
    pitches_in_view: float = 7.0

    @classmethod
    def from_options(
        cls,
        chain_name: str | None,
        pitch_mm: float | None,
        kind: ChainKind | None,
        speed_mm_s: float | None,
        pitches_in_view: float | None,
    ) -> Self:
        is_given = chain_name is not None or pitch_mm is not None
        chain = resolve_chain_options(chain_name, pitch_mm) if is_given else _DEFAULT_CHAIN
        chain = replace(chain, kind=kind or chain.kind)
        return cls(chain, chain_name, speed_mm_s, pitches_in_view or cls.pitches_in_view)

    @property
    def pin_diameter_mm(self) -> float:
        return self.chain.pin_diameter_mm or _DEFAULT_PIN_PITCHES * self.chain.pitch_mm

    @property
    def max_move_pitches(self) -> float:
        pin_pitches = self.pin_diameter_mm / self.chain.pitch_mm
        return compute_max_move_pitches(self.pitches_in_view, pin_pitches)

    @property
    def default_move_pitches(self) -> float:
        return min(_DEFAULT_MOVE_PITCHES, self.max_move_pitches)

    def compute_move_pitches(self, fps: float) -> float:
        """Returns the mean travel from one frame to the next."""
        if self.speed_mm_s is None:
            return self.default_move_pitches
        return self.speed_mm_s / self.chain.pitch_mm / fps

    def choose_side_px(self, side_px: int | None = None) -> int:
        """Returns `side_px` or, by default, the largest image side at which pins can be detected."""
        side_pins = self.pitches_in_view * self.chain.pitch_mm / self.pin_diameter_mm
        max_side_px = int(MAX_PIN_PX * side_pins) // _SIDE_STEP_PX * _SIDE_STEP_PX
        side_px = side_px or min(_MAX_DEFAULT_SIDE_PX, max_side_px)
        if not _MIN_PIN_PX <= (pin_px := side_px / side_pins) <= MAX_PIN_PX:
            raise SetupError(
                f"with {self.pitches_in_view:g} pitches in {side_px} pixels, a pin is {pin_px:.0f} px "
                f"across, but must be {_MIN_PIN_PX} to {MAX_PIN_PX}: change --pitches-in-view"
            )
        return side_px
