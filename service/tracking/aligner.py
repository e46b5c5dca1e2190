"""Aligns the current track with the chain map, verifies the alignment, and stores the readings."""

import math
from dataclasses import replace

import numpy as np

from service.config.chain import Chain
from service.tracking import matching
from service.tracking.alignment import Alignment, SpliceEvidence
from service.tracking.chain_map import ChainMap
from service.tracking.identity import IdentityEvent, IdentityState
from service.tracking.parameters import Identification, Matching
from service.tracking.reidentification import OffsetSearch, SlipDetector
from service.tracking.step import Step
from service.tracking.track import Track
from service.tracking.update import LinkKey, TrackUpdate


class TrackAligner:
    """The owner of the `IdentityState`. `alignment` is set in ALIGNED and VERIFYING, and only then."""

    def __init__(self, chain: Chain, chain_map: ChainMap, track: Track) -> None:
        self.state = IdentityState.SEARCHING if len(chain_map) else IdentityState.UNMAPPED
        self.alignment: Alignment | None = None
        self._chain = chain
        self._chain_map = chain_map
        self._searches: list[OffsetSearch] = []  # of the map and, optionally, of its reverse
        # The last identified position, and the pitches that the top speed has allowed since.
        self._last_position = 0.0
        self._reach_pitches = math.inf
        self.start_track(track, 0.0, None)

    def start_track(self, track: Track, travel: float, station_position: float | None) -> None:
        """Starts the search for the offset of a new `track`, at the odometer's `travel`.

        `station_position` is the new count at the station, if the chain has merely run on.
        """
        self.track = track
        self.has_slipped = False  # on this track, since the last lap ended
        self._start_travel = travel
        self._previous_alignment: Alignment | None = None  # before a slip among distinct links
        self._last_paint_number: int | None = None
        if station_position is None:
            self._reach_pitches = math.inf
        self._chain_map.update_completeness()
        expected_offset = self._last_position - (station_position or 0)
        self._start_search(IdentityEvent.OFFSET_LOST, expected_offset, self._reach_pitches)

    def update_prior(self, last_position: float | None, reach_pitches: float) -> None:
        """Adds one step's reach. `last_position` is the identified position before it, if any."""
        if last_position is not None:
            self._last_position = last_position
            self._reach_pitches = 0.0
        self._reach_pitches += reach_pitches

    def get_number(self, count: int) -> int | None:
        """Returns the number of link `count`, if it is identified."""
        alignment = self.alignment
        if alignment and count in alignment.numbered_counts and self.state is IdentityState.ALIGNED:
            return alignment.to_number(count)
        return None

    def get_key(self, count: int) -> LinkKey:
        number = self.get_number(count)
        return (self.track.track_id, count) if number is None else int(self._chain_map.ids[number])

    @property
    def numbered_counts(self) -> range:
        return self.alignment.numbered_counts if self.alignment else range(0)

    def add_passes(self, counts: list[int]) -> None:
        """Uses closed passes as evidence for the search or against the alignment, and stores them."""
        if not counts or not self.state.has_usable_map:
            return
        for count in counts:
            link = self.track.get_features([count])
            is_painted = self._is_painted(count)
            if self.alignment is None:
                for search in self._searches:
                    search.add_links([count], link)
                    if is_painted:
                        search.add_reference(-count)
                continue
            # One stain like the paint does not outweigh the count. Paint on the same link twice does.
            number = self.alignment.to_number(count)
            is_paint_displaced = is_painted and number != 0 and number == self._last_paint_number
            if is_painted:
                self._last_paint_number = number
            if is_paint_displaced or self._slip_detector.detect_slip(number, link):
                self._handle_slip()
        self._store_readings()

    def add_index_pulse(self, offset: int) -> bool:
        """Adds a pulse that implies `offset`. Returns False if it contradicts the alignment."""
        if alignment := self.alignment:
            if alignment.to_number(-offset) == 0:
                return True
            self._handle_slip()
        self._searches[0].add_reference(offset)
        return alignment is None

    def add_painted_link(self, count: int) -> None:
        """Restarts the search, since a user has said that link `count` is the painted link 0."""
        if self.alignment:
            self._handle_slip()
        self.state = self.state.apply_event(IdentityEvent.AMBIGUITY_RESOLVED)
        for search in self._searches:
            search.add_reference(-count)

    def search_offset(self, station_count: int, travel: float) -> int | None:
        """Aligns the track if one offset dominates.

        If the track matches the reversed map instead, it stays unaligned, and the offset that it
        will have with its counts reversed is returned.
        """
        if self.alignment or not self._chain_map.has_readings:
            return None
        counts = [reading.count for reading in self.track.open_readings]
        links = self.track.get_features(counts)
        if self._chain.kind == "roller":
            scale_u_mm = Identification.OPEN_PASS_U_PITCHES * self._chain.pitch_mm
            links = replace(links, u_mm=np.hypot(links.u_mm, scale_u_mm))
        log_odds = np.array([search.compute_log_odds(counts, links) for search in self._searches])
        if len(log_odds) == 2:  # penalize the direction that implies running backwards
            forward_travel = travel * math.copysign(1, self._chain_map.net_travel_pitches)
            penalty = Identification.BACKWARD_LOG_ODDS_PER_PITCH * abs(travel)
            log_odds[int(forward_travel > 0)] -= min(penalty, Identification.MAX_BACKWARD_LOG_ODDS)
        if (best := matching.find_dominant(log_odds.ravel())) is None:
            return None
        is_reversed, offset = divmod(best, len(log_odds[0]))
        if offset >= len(self._chain_map):  # another chain
            return None
        if is_reversed:
            return -offset
        self._align_track(IdentityEvent.OFFSET_FOUND, offset, station_count)
        return None

    def has_search_timed_out(self, travel: float, frame_recognition_rate: float) -> bool:
        """Returns whether to give up the search, and to number the links anew."""
        chain_map = self._chain_map
        if self.alignment:
            return False
        if not chain_map.has_readings:
            return True
        timeout_pitches = Identification.SEARCH_TIMEOUT_PITCHES
        if chain_map.is_complete:
            timeout_pitches = Identification.SEARCH_TIMEOUT_LAPS * len(chain_map)
        elif (
            frame_recognition_rate >= Matching.DISTINCT_RECOGNITION_RATE
            and chain_map.descriptors.any(1).sum() >= Identification.MIN_SEARCHABLE_DESCRIPTORS
        ):
            timeout_pitches += len(chain_map)
        may_time_out = chain_map.origin == "count" and self.state is IdentityState.SEARCHING
        return may_time_out and abs(travel - self._start_travel) > timeout_pitches

    def restart_numbering(self, step: Step, update: TrackUpdate) -> None:
        """Discards the map's readings, and makes the first link of `step` link 0."""
        chain_map = self._chain_map
        if chain_map.is_complete:
            detail = "the links could not be told again, so their histories start anew"
            update.audit_entries.append(("renumbered", detail))
        if chain_map.has_readings:
            # Links that were recognizable and no longer are belong to another chain, of any length.
            was_recognizable = chain_map.is_length_learned or chain_map.is_length_confirmed
            chain_map.reset_links(self._chain.links or 0 if was_recognizable else len(chain_map))
        if chain_map.lacks_direction:
            chain_map.net_travel_pitches = 0.0
        if len(chain_map):
            self.assign_offset(-step.link_counts.start, step.station_count)
        else:
            self.state = self.state.apply_event(IdentityEvent.MAP_CLEARED)

    def assign_offset(self, offset: int, station_count: int) -> None:
        """Aligns the track at `offset` without evidence."""
        if self.state is not IdentityState.LENGTH_MISMATCH:
            self._previous_alignment = None
            self._align_track(IdentityEvent.OFFSET_ASSIGNED, offset, station_count)

    def reject_map(self) -> None:
        """Stops identifying links, since the loop does not have the map's length."""
        self._start_search(IdentityEvent.LENGTH_CONTRADICTED)

    def renumber_from(self, number: int) -> None:
        """Makes link `number` link 0. The track must be aligned, and stays so."""
        assert self.alignment is not None
        self._chain_map.renumber_from(number)
        self.alignment.offset -= number
        self._reach_pitches = math.inf

    def assign_numbers(self, visible_counts: range) -> tuple[list[int], SpliceEvidence | None]:
        """Numbers more links of an aligned track. Returns their counts, and any splice they show."""
        alignment = self.alignment
        assert alignment is not None
        was_numbered = bool(alignment.numbered_counts)
        counts = alignment.extend_numbering(visible_counts)
        splice = None
        if self._previous_alignment and alignment.numbered_counts:
            splice = alignment.infer_splice(self._previous_alignment)
            self._previous_alignment = None
        elif was_numbered and len(counts) > 2:  # numbering has jumped over unrecognized links
            splice = alignment.infer_replacement(counts, self._chain.pitch_mm)
        self._store_readings()
        return counts, splice

    def end_lap(self) -> list[int]:
        """Ends a verification. Returns the counts that are identified as a result."""
        self.has_slipped = False
        if self.state is not IdentityState.VERIFYING:
            return []
        self.state = self.state.apply_event(IdentityEvent.AMBIGUITY_RESOLVED)
        self._store_readings()
        return list(self.numbered_counts[-2 * len(self._chain_map) :])

    def _align_track(self, event: IdentityEvent, offset: int, station_count: int) -> None:
        self.state = self.state.apply_event(event)
        self.alignment = Alignment(self.track, self._chain_map, offset, station_count)
        self._slip_detector = SlipDetector(self._chain_map, self._chain.pitch_mm)
        self._searches = []

    def _start_search(
        self, event: IdentityEvent, expected_offset: float = 0.0, reach_pitches: float = math.inf
    ) -> None:
        self.state = self.state.apply_event(event)
        self.alignment = None
        chain_map = self._chain_map
        pitch_mm = self._chain.pitch_mm
        if len(chain_map):
            self._searches = [OffsetSearch(chain_map, pitch_mm, expected_offset, reach_pitches)]
            if chain_map.lacks_direction:
                self._searches.append(OffsetSearch(chain_map.to_reversed(), pitch_mm))

    def _handle_slip(self) -> None:
        self.has_slipped = True
        if self._chain_map.has_distinct_links:
            if self.numbered_counts:
                self._previous_alignment = self.alignment
            self._start_search(IdentityEvent.OFFSET_LOST)
        else:  # the slip may be old, so any reading of this lap may be under a wrong link
            self._chain_map.discard_lap()
            self.track.pending_counts.clear()
            self._start_search(IdentityEvent.AMBIGUOUS_SLIP)

    def _is_painted(self, count: int) -> bool:
        if (paint_contrast := self._chain_map.get_paint_contrast()) is None:
            return False
        contrast = float(self.track.sequence.get_values(range(count, count + 1))["contrast"][0])
        return abs(contrast / paint_contrast - 1) < Identification.PAINT_TOLERANCE_SHARE

    def _store_readings(self) -> None:
        """Moves the closed passes of identified links into the chain map."""
        if self.state is not IdentityState.ALIGNED or self.alignment is None:
            return
        track = self.track
        chain_map = self._chain_map
        numbered = self.numbered_counts
        for count in [count for count in track.pending_counts if count in numbered]:
            del track.pending_counts[count]
            number = self.alignment.to_number(count)
            row = range(count, count + 1)
            if (value := track.sequence.get_values(row)[0])["samples"]:
                reading = track.get_reading(count)
                is_direct = bool(reading and reading.is_direct and reading.sample_count > 1)
                chain_map.store_reading(
                    number, value, track.sequence.get_descriptors(row)[0], is_direct
                )
            # Numbering that runs through a proposed change of length disproves it.
            link_id = int(chain_map.ids[number])
            removed, added = chain_map.proposed_splices.get(link_id, (0, 0))
            if removed != added and count - 2 in numbered and count + 1 in numbered:
                chain_map.withdraw_splice(link_id)
