"""Conditions: what the rules find wrong at one moment. The alarm life cycle makes alarms of them."""

from typing import Literal

from pydantic import BaseModel, Field

WearKind = Literal[
    "chain_wear",
    "section_wear",
    "joint_wear",
    "sudden_change",
    "outer_link",
    "missing_pin",
    "surface_damage",
    "kinked_joint",
    "unmeasured",
    "unclear_joint",
    "twin_difference",
]
FaultKind = Literal[
    "cannot_see",
    "dark",
    "glare",
    "blur",
    "camera_moved",
    "wrong_scale",
    "slack_chain",
    "falling_behind",
    "cannot_store",
    "false_idle",
]
Severity = Literal["warning", "alarm", "fault"]
Topic = tuple[WearKind | FaultKind, Severity, int | None]

MAX_CONDITIONS_PER_KIND = 50
_LINK_MESSAGES = {
    "section_wear": "{detail} pitches from {link} are {pct:.2f} % long",
    "joint_wear": "the joint at {link} is {pct:.1f} % long",
    "sudden_change": "{link} has grown by {pct:.1f} % of a pitch since the last lap",
    "outer_link": "the outer plate of {link} is {pct:.1f} % long: a cracked plate or a loose pin",
    "missing_pin": "the first pin of {link} can no longer be seen: it is missing or dirty",
    "kinked_joint": "the chain does not lie straight at {link}: a kinked, stiff or broken joint",
    "unclear_joint": (
        "look at {link}: it is either a cranked link with a covered pin, or a broken joint. "
        "If it is intact, count the links and give chain.links"
    ),
    "surface_damage": "{link} looks {detail}",
}


class Condition(BaseModel, frozen=True):
    """Something that is wrong now."""

    kind: WearKind | FaultKind
    severity: Severity
    message: str
    value_pct: float | None = None
    link: int | None = Field(
        default=None, description="Null if it is about no link, or one not identified."
    )
    link_id: int | None = Field(
        default=None, description="Stays with the link if links are renumbered."
    )
    distance_mm: float | None = Field(default=None, description="Along the chain from link 0.")

    @property
    def topic(self) -> Topic:
        """Conditions with one topic are one alarm. The worst section moves, so it has no link."""
        return self.kind, self.severity, None if self.kind == "section_wear" else self.link_id


def create_fault(kind: FaultKind, message: str) -> Condition:
    return Condition(kind=kind, severity="fault", message=message)


def create_link_condition(
    topic: Topic, link: int | None, pitch_mm: float, pct: float | None, detail: object = None
) -> Condition:
    """Returns the condition of `topic` on link number `link`, which is None if unknown.

    `detail` is the number of pitches of a section, or the kind of a surface damage.
    """
    kind, severity, link_id = topic
    unnumbered = "an unidentified link" if link_id is None else "a former link"
    name = unnumbered if link is None else f"link {link}"
    return Condition(
        kind=kind,
        severity=severity,
        message=_LINK_MESSAGES[kind].format(link=name, pct=pct or 0, detail=detail),
        value_pct=round(pct, 3) if pct else None,
        link=link,
        link_id=link_id,
        distance_mm=None if link is None else link * pitch_mm,
    )
