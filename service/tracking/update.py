"""The tracker's output: the events of a frame or a command."""

from dataclasses import dataclass, field

from service.geometry.types import Ints
from service.tracking.chain_map import LinkValues
from service.tracking.observation import Observation
from service.tracking.passes import Reading

# A link's ID if it is identified; otherwise the ID of its track and its count.
LinkKey = int | tuple[int, int]


@dataclass(frozen=True)
class Lap:
    ids: Ints
    values: LinkValues  # unmeasured for a link that was not identified on this lap


@dataclass(frozen=True)
class BrokenJoint:
    """A joint that is too long for its link to be measured as one link."""

    key: LinkKey
    reading: Reading | None = None
    is_confirmed: bool = True  # if False, a second detection must confirm it
    may_be_cranked: bool = False  # a cranked link with a covered pin would give the same evidence
    wear_pct: float = 50.0  # of its pair of links; 50 if one link is twice the pitch


@dataclass
class TrackUpdate:
    """The events since the previous update."""

    observation: Observation | None = None  # with its pins in the order of rising counts
    counts: Ints | None = None  # of those pins
    changed_counts: list[int] = field(default_factory=list)  # counts with a new reading or a new ID
    closed_passes: list[tuple[LinkKey, Reading]] = field(
        default_factory=list
    )  # passes that have closed
    key_changes: list[tuple[LinkKey, LinkKey]] = field(
        default_factory=list
    )  # (old, new), to apply in order
    laps: list[Lap] = field(default_factory=list)
    bent_by_count: dict[int, bool] = field(
        default_factory=dict
    )  # by count: the run was bent on that pass
    broken_joints: list[BrokenJoint] = field(default_factory=list)
    move_pitches: float = 0.0  # pitches, positive towards rising counts
    is_followed: bool = False  # the frame has no run, but a pin or the plates gave its move
    is_uncounted: bool = False  # the move was ambiguous, and the links are not identified
    may_have_skipped: bool = False  # at the stated top speed, a link could have passed unseen
    audit_entries: list[tuple[str, str]] = field(
        default_factory=list
    )  # audit entries: (action, detail)
