"""The reasons why a frame cannot be measured. Code branches on the kind; only `str()` makes text."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Cause = Literal["dark", "glare", "blur", "wrong_scale", "slack_chain"]  # each has its own PLC bit


class ProblemKind(Enum):
    """Each value is a message template and its `Cause`, if it has one."""

    DARK = "the image is too dark", "dark"
    GLARE = "the image is washed out by glare", "glare"
    BLUR = "the image is blurred: check the focus, and clean the window", "blur"
    FROZEN = "the image is frozen: the camera repeats a frame", None
    BAD_INPUT = "{}", None
    NO_CHAIN = "no chain in view", None
    NO_CHAIN_ON_RUN = "no chain is seen on the run that chain.run_px names", None
    TOO_MANY_PINS = "{} pins are in view; the limit is {}", None
    TOO_FEW_PINS = "only {} pins of the chain are in view", None
    NO_CLEAR_PINS = (
        "fewer than two pins can be seen whole and clearly where the calibration holds",
        None,
    )
    NO_ROW = "the pins do not lie in a row", None
    CURVED_RUN = "the run is curved or sags; only a taut, straight run shows wear", "slack_chain"
    TWO_RUNS = (
        "two runs of chain are in view: choose the taut one on the set-up page, "
        "or give a pixel on it as chain.run_px = [x, y]",
        None,
    )
    CAMERA_MOVED = "the chain has shifted in the image: check the camera's mount", None
    NO_PINS_AT_PITCH = (
        "no two pins are a pitch of {:g} mm apart: neighbours are {:.1f} mm apart",
        "wrong_scale",
    )
    PINS_TOO_CLOSE = "the pins lie closer than the pitch of {:g} mm", "wrong_scale"
    WRONG_PIN_DIAMETER = "the pins measure {:.1f} mm across, not {:g} mm", "wrong_scale"
    WRONG_KIND = (
        "the plates are those of {} chain, not of {} chain: check chain.kind",
        "wrong_scale",
    )
    WRONG_OUTER_LENGTH = (
        "the outer links measure {:.2f} mm, not {:g} mm: "
        "check the chain's pitch and kind, and the calibration",
        "wrong_scale",
    )
    SHORTER_THAN_NEW = (
        "the chain measures {:.1f} % shorter than new: check its pitch and the calibration",
        "wrong_scale",
    )
    NO_SCALE_REFERENCE = (
        "one link is shorter than the outer links, so they cannot serve as the scale reference",
        None,
    )
    # Without a calibration:
    SHORT_ROW = "a photo with no calibration needs four or more whole pins in a row", None
    NO_EVEN_ROW = "no four pins lie evenly in a row", None
    UNEVEN_PINS = "the pins lie unevenly: joints are broken, or the view is too oblique", None
    OFFSET_CHAIN = (
        "this looks like offset chain, whose wear needs a scale card or a calibration",
        None,
    )
    TWO_RUNS_IN_VIDEO = "two runs of chain are in view: film only the taut one", None
    NO_CARD = "no scale card is seen: come closer, and show the pattern beside its window", None
    BENT_CARD = "the scale card is not flat: glue it to a stiff board", None
    NO_PINS_IN_CARD = "fewer than three whole pins are seen in the scale card's window", None
    WRONG_CARD_SCALE = (
        "the chain does not have a pitch of {:g} mm by the scale card: "
        "check the pitch, and the card's check length",
        None,
    )

    def __init__(self, template: str, cause: Cause | None) -> None:
        self.template = template
        self.cause = cause


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    values: tuple[object, ...] = ()  # for the kind's template

    def __str__(self) -> str:
        return self.kind.template.format(*self.values)


class UnmeasurableError(Exception):
    """The frame holds no chain that can be measured."""

    def __init__(self, kind: ProblemKind, *values: object) -> None:
        super().__init__(kind, *values)
        self.problem = Problem(kind, values)

    def __str__(self) -> str:
        return str(self.problem)
