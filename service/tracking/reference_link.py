"""Chooses link 0: the first link counted, a painted link, or the link at the index pulse.

Renumbering changes no link's ID, and so loses no history.
"""

import math

from service.tracking.aligner import TrackAligner
from service.tracking.chain_map import ChainMap
from service.tracking.parameters import Identification
from service.tracking.update import LinkKey, TrackUpdate


class ReferenceLink:
    def __init__(self, chain_map: ChainMap, aligner: TrackAligner) -> None:
        self.pending_key: LinkKey | None = None  # the painted link, until it is identified
        self._chain_map = chain_map
        self._aligner = aligner

    def request_painted_link(self, count: int, station_count: int, is_identified: bool) -> None:
        """Requests that link `count` become link 0."""
        chain_map = self._chain_map
        track = self._aligner.track
        if not is_identified and chain_map.origin == "mark":
            self._aligner.add_painted_link(count)
        elif not is_identified and len(chain_map) and not chain_map.has_readings:
            self._aligner.assign_offset(-count, station_count)
        self.pending_key = track.track_id, count
        if not len(chain_map):
            track.store_open_descriptors()  # to find the link again if the track ends

    def apply_request(self, update: TrackUpdate) -> None:
        """Follows the painted link's key through `update`, and makes it link 0 once identified."""
        if (key := self.pending_key) is None:
            return
        for old, new in update.key_changes:
            key = new if key == old else key
        if isinstance(key, tuple) and key[0] == self._aligner.track.track_id:
            key = self._aligner.get_key(key[1])
        self.pending_key = key
        number = self._chain_map.find_number(key) if isinstance(key, int) else None
        if number is not None and self._aligner.alignment:
            self._aligner.renumber_from(number)
            self._chain_map.origin = "mark"
            self.pending_key = None

    def cancel_request(self, update: TrackUpdate) -> None:
        """Drops the request when its track ends. On the first lap, loop closure can still find it."""
        if self.pending_key is not None and len(self._chain_map):
            self.pending_key = None
            detail = "the count broke first: point out the painted link again"
            update.audit_entries.append(("unmarked", detail))

    def handle_index_pulse(self, position: float, is_identified: bool) -> bool:
        """Handles a pulse at the station `position`, a count. Returns whether it was consistent.

        The first pulse defines the sensor's position, and later ones give the track's offset.
        """
        chain_map = self._chain_map
        if chain_map.index_position is not None:
            offset = chain_map.index_position - position
            is_whole = abs(offset - round(offset)) <= Identification.PULSE_TOLERANCE_PITCHES
            return is_whole and self._aligner.add_index_pulse(round(offset))
        if not is_identified or (alignment := self._aligner.alignment) is None:
            return False
        if chain_map.origin == "count":
            self._aligner.renumber_from(alignment.to_number(math.floor(position)))
            chain_map.origin = "index"
        chain_map.index_position = (position + alignment.offset) % len(chain_map)
        return True
