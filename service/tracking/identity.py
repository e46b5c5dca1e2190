"""The state machine of link identity: whether a count can be converted to a link number.

                     OFFSET_FOUND, OFFSET_ASSIGNED
    UNMAPPED <------ SEARCHING ---------------------> ALIGNED
       MAP_CLEARED       ^     <---------------------  |   ^
                         |           OFFSET_LOST       |   |
      AMBIGUITY_RESOLVED |      .-- AMBIGUOUS_SLIP ----'   | AMBIGUITY_RESOLVED
                         |      v    OFFSET_FOUND          |
                      AMBIGUOUS --------------------> VERIFYING
                                <--------------------
                             OFFSET_LOST, AMBIGUOUS_SLIP

OFFSET_ASSIGNED also leads to ALIGNED from UNMAPPED, AMBIGUOUS and VERIFYING. LENGTH_CONTRADICTED
leads to LENGTH_MISMATCH, which only a repair or a new configuration ends, with a new state machine.
"""

from enum import Enum, auto


class IdentityState(Enum):
    UNMAPPED = auto()  # the loop's length is unknown, so links have no numbers
    SEARCHING = auto()  # the track's offset is unknown
    ALIGNED = auto()  # the offset is known: links are identified, and their readings stored
    AMBIGUOUS = auto()  # the count slipped among indistinct links, and the offset is unknown
    VERIFYING = auto()  # an offset was found after such a slip, and must hold until the lap ends
    LENGTH_MISMATCH = auto()  # the loop's measured length differs from that of the chain map

    @property
    def has_usable_map(self) -> bool:
        return self not in (IdentityState.UNMAPPED, IdentityState.LENGTH_MISMATCH)

    @property
    def is_ambiguous(self) -> bool:
        return self in (IdentityState.AMBIGUOUS, IdentityState.VERIFYING)

    def apply_event(self, event: "IdentityEvent") -> "IdentityState":
        """Returns the state after `event`. An event with no transition leaves it unchanged."""
        return _TRANSITIONS[event].get(self, self)


class IdentityEvent(Enum):
    OFFSET_FOUND = auto()  # one offset dominates the search
    OFFSET_ASSIGNED = auto()  # numbering starts at a chosen link, or carries over to a new track
    OFFSET_LOST = auto()  # the track ended, or distinct links showed where the count slipped
    AMBIGUOUS_SLIP = auto()  # the links contradict the offset, but do not show since when
    AMBIGUITY_RESOLVED = auto()  # a lap ended without a slip, or a user indicated the painted link
    MAP_CLEARED = auto()  # the search timed out, and no length is configured
    LENGTH_CONTRADICTED = auto()  # loop closure measured another length


_TRANSITIONS: dict[IdentityEvent, dict[IdentityState, IdentityState]] = {
    IdentityEvent.OFFSET_FOUND: {
        IdentityState.SEARCHING: IdentityState.ALIGNED,
        IdentityState.AMBIGUOUS: IdentityState.VERIFYING,
    },
    IdentityEvent.OFFSET_ASSIGNED: dict.fromkeys(
        set(IdentityState) - {IdentityState.LENGTH_MISMATCH}, IdentityState.ALIGNED
    ),
    IdentityEvent.OFFSET_LOST: {
        IdentityState.ALIGNED: IdentityState.SEARCHING,
        IdentityState.VERIFYING: IdentityState.AMBIGUOUS,
    },
    IdentityEvent.AMBIGUOUS_SLIP: {
        IdentityState.ALIGNED: IdentityState.AMBIGUOUS,
        IdentityState.VERIFYING: IdentityState.AMBIGUOUS,
    },
    IdentityEvent.AMBIGUITY_RESOLVED: {
        IdentityState.AMBIGUOUS: IdentityState.SEARCHING,
        IdentityState.VERIFYING: IdentityState.ALIGNED,
    },
    IdentityEvent.MAP_CLEARED: {IdentityState.SEARCHING: IdentityState.UNMAPPED},
    IdentityEvent.LENGTH_CONTRADICTED: dict.fromkeys(IdentityState, IdentityState.LENGTH_MISMATCH),
}


def describe_uncertainty(
    state: IdentityState, is_uncountable: bool, link_count: int, measured_link_count: int | None
) -> str:
    """Returns the message that tells a user why the links in view are not identified."""
    if state is IdentityState.LENGTH_MISMATCH:
        return f"the loop has {measured_link_count} links, not {link_count}: correct chain.links"
    if state.is_ambiguous:
        return "the links did not come as recorded: check chain.links, and record any repair"
    if is_uncountable:
        return (
            "the links cannot be counted: they look alike, or the frames are too far apart; "
            "chain.max_speed_mm_s and more frames a second help"
        )
    if state is IdentityState.UNMAPPED:
        return "links get their numbers once the first ones have come round again"
    return "the count was interrupted; looking for known links"
