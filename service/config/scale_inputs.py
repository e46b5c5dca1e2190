"""What a user measures or supplies to give a photo or a hand-held video a true scale."""

import math
from dataclasses import dataclass

from service.config.chain import MAX_SHORTFALL_PCT, Chain, check_outer_link
from service.config.units import parse_length_mm

_MAX_CARD_HEIGHT_MM = 20.0
_CARD_LENGTH_RANGE_MM = 50.0, 1500.0
_CALIPER_RANGE_PCT = -1.0, 10.0  # a reading outside it is a typing error
_MAX_INFERRED_PITCH_COUNT = 16  # with more, a worn chain's length fits two counts
_TYPICAL_LENGTH_RATIO = 1.015  # of a used chain to a new one


@dataclass(frozen=True)
class ScaleInputs:
    """The field names are the API's parameters, and with hyphens the commands' options."""

    card_mm: float | None = None  # the check length, as measured on the printed scale card
    card_height_mm: float | None = None  # of the card's printed face above the pins' ends
    caliper_mm: float | None = None  # between the centers of two pins of the taut chain
    caliper_pitches: int | None = None
    outer_link_mm: float | None = None
    # The elongation relative to its outer links of a new chain of the same make:
    reference_pct: float | None = None
    reference_u_pct: float | None = None

    @property
    def is_reference_loose(self) -> bool:
        """Whether the reference shows no clearance, as any chain does that is not taut."""
        return self.reference_pct is not None and self.reference_pct <= (self.reference_u_pct or 0)

    def count_caliper_pitches(self, pitch_mm: float) -> int:
        assert self.caliper_mm
        return self.caliper_pitches or round(self.caliper_mm / pitch_mm / _TYPICAL_LENGTH_RATIO)

    def compute_caliper_pct(self, pitch_mm: float) -> float:
        assert self.caliper_mm
        return 100 * (self.caliper_mm / self.count_caliper_pitches(pitch_mm) / pitch_mm - 1)

    def validate_for_chain(self, chain: Chain) -> None:
        """Raises `ValueError` if a value is missing, or impossible for `chain`."""
        for name, required in (
            ("card_height_mm", "card_mm"),
            ("card_mm", "card_height_mm"),
            ("caliper_pitches", "caliper_mm"),
            ("reference_pct", "reference_u_pct"),
            ("reference_u_pct", "reference_pct"),
        ):
            if getattr(self, name) is not None and getattr(self, required) is None:
                raise ValueError(f"{name} needs {required}")
        if self.card_mm is not None:
            self._validate_card(self.card_mm)
        if self.caliper_mm is not None:
            self._validate_caliper(self.caliper_mm, chain.pitch_mm)
        if self.outer_link_mm is not None:
            check_outer_link(chain.kind, chain.pitch_mm, self.outer_link_mm)
        if self.reference_pct is not None and self.reference_u_pct is not None:
            _validate_reference(self.reference_pct, self.reference_u_pct)

    def _validate_card(self, card_mm: float) -> None:
        if (self.caliper_mm, self.outer_link_mm, self.reference_pct) != (None, None, None):
            raise ValueError(
                "a scale card gives the scale by itself: "
                "leave out the caliper reading, the outer link and the reference"
            )
        low_mm, high_mm = _CARD_LENGTH_RANGE_MM
        if not low_mm <= card_mm <= high_mm:
            raise ValueError(
                f"card_mm is {card_mm:g}, but the card's check length must be "
                f"between {low_mm:g} and {high_mm:g} mm"
            )
        if not abs(self.card_height_mm or 0) <= _MAX_CARD_HEIGHT_MM:
            raise ValueError(f"card_height_mm must be within {_MAX_CARD_HEIGHT_MM:g} mm of 0")

    def _validate_caliper(self, caliper_mm: float, pitch_mm: float) -> None:
        count = self.count_caliper_pitches(pitch_mm) if caliper_mm else 0
        if self.caliper_pitches is None and count > _MAX_INFERRED_PITCH_COUNT:
            raise ValueError(
                f"a caliper reading over more than {_MAX_INFERRED_PITCH_COUNT} pitches "
                "needs caliper_pitches"
            )
        if count < 2 or count % 2:
            raise ValueError(
                f"a caliper reading must span an even number of pitches, not {count}: "
                "inner and outer links differ"
            )
        pct = self.compute_caliper_pct(pitch_mm)
        if not _CALIPER_RANGE_PCT[0] <= pct <= _CALIPER_RANGE_PCT[1]:
            raise ValueError(
                f"{caliper_mm:g} mm over {count} pitches of {pitch_mm:g} mm is {pct:+.1f} %: "
                "measure from one pin's centre to another's"
            )


def parse_signed_length_mm(text: str) -> float:
    """Like `parse_length_mm`, but a leading minus sign is allowed."""
    magnitude = text.strip().removeprefix("-")
    return parse_length_mm(magnitude) * (1 if magnitude == text.strip() else -1)


def _validate_reference(pct: float, u_pct: float) -> None:
    if not (math.isfinite(pct) and 0 < u_pct < math.inf):
        raise ValueError("reference_pct must be a number, and reference_u_pct above 0")
    if abs(pct) - u_pct > MAX_SHORTFALL_PCT:
        raise ValueError(f"the reference reads {pct:.1f} % long, which no new chain does")
