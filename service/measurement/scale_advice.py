"""What a photo and a hand-held survey tell the user about their scale."""

from service.config.scale_inputs import ScaleInputs
from service.geometry.true_wear import ScaleConflictError

_CLEARANCE_ADVICE = (
    "u includes the joints' unknown clearance. To narrow it, use a scale card (--card-mm), "
    "the same make of chain when new (--reference) or one caliper reading (--caliper-mm)"
)
_REFERENCE_ADVICE = "the reference shows no clearance, as a loose chain would: record it taut"
_CARD_ADVICE = (
    "for a smaller u, stand back and zoom in, view the card at a slant of 10 to 25 degrees, "
    "and keep a running chain level with the image's long side"
)
_ADVISED_CARD_U_PCT = 0.3


def list_scale_advice(inputs: ScaleInputs, u_pct: float) -> list[str]:
    """Returns how to narrow the scale's part of `u_pct`, the wear's uncertainty."""
    if inputs == ScaleInputs():
        return [_CLEARANCE_ADVICE]
    if inputs.is_reference_loose:
        return [_REFERENCE_ADVICE]
    return [_CARD_ADVICE] if inputs.card_mm and u_pct > _ADVISED_CARD_U_PCT else []


def describe_scale_conflict(error: ScaleConflictError, inputs: ScaleInputs) -> str:
    direct_pct, min_pct, max_pct = error.args
    source, remedy = ("the caliper reading", "the reading, and that the run is taut")
    if inputs.card_mm:
        source, remedy = ("the scale card", "the card's check length and height")
    return (
        f"{source} gives {direct_pct:.2f} %, but the outer links allow only "
        f"{min_pct:.2f} to {max_pct:.2f} %: check {remedy}"
    )
