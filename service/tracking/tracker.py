"""Turns observations into identified links and laps.

For each frame, `Tracker.update_tracks` does the following:

1. The odometer counts the links. If it cannot, the track ends and a new one starts.
2. The track adds the frame to each link's pass, and closes the passes that have left the view.
3. Loop closure looks for the loop's length, until that is confirmed.
4. The aligner identifies the track's links, and stores their readings in the chain map.
5. The travel is added to the lap.

The readings of a track that ends before it is aligned are reported, but never stored.
"""

import math
from collections.abc import Callable

import numpy as np

from service.config.chain import MAX_LINKS, Chain
from service.geometry.types import Floats
from service.tracking.aligner import TrackAligner
from service.tracking.broken_joints import BrokenJointDetector
from service.tracking.chain_map import ChainMap, LinkValues, Splice
from service.tracking.elongation import ElongationEstimator
from service.tracking.identity import IdentityState, describe_uncertainty
from service.tracking.laps import LapCounter
from service.tracking.link_sequence import LinkSequence
from service.tracking.loop_closure import LoopCloser
from service.tracking.observation import LoosePins, Observation
from service.tracking.odometer import Odometer
from service.tracking.parameters import Identification, Odometry
from service.tracking.passes import Reading
from service.tracking.reference_link import ReferenceLink
from service.tracking.scale_filter import ScaleFilter
from service.tracking.step import Step
from service.tracking.survey import WearEstimate
from service.tracking.track import Track
from service.tracking.update import Lap, LinkKey, TrackUpdate

# Limits for callers.
MAX_SLOW_MOVE_PITCHES = Odometry.MAX_SLOW_MOVE_PITCHES
MAX_UNCOUNTED_SHARE = 0.3  # the share of uncountable frames up to which tracking keeps up


class Tracker:
    def __init__(
        self, chain: Chain, chain_map: ChainMap, station: Floats, max_move: float | None = None
    ) -> None:
        """`station` is the point of the plane at which the position is read.

        `max_move`, in pitches a frame, replaces the top speed where frames have no timestamps.
        """
        self.chain = chain
        self.chain_map = chain_map
        self.direction = chain_map.direction  # of rising counts, in the plane
        self._station = station
        self._max_move = max_move
        self._odometer: Odometer | None = None
        self._step: Step | None = None  # the latest frame with a run
        self._station_position = 0.0  # the count at the station in the latest frame, run or not
        self._loose_pitches = 0.0  # the travel since `_step`, which the lap has yet to count
        self._scale_filter = ScaleFilter()
        self._update = TrackUpdate()
        self._track_count = 0
        self._broken_joints = BrokenJointDetector(chain, chain_map)
        self._reset_components()

    # Frames

    def update_tracks(self, observation: Observation, clock_s: float) -> TrackUpdate:
        """Processes one frame, and returns the events since the previous update."""
        update = self._update
        update.broken_joints += self._broken_joints.check_gaps(observation)
        last_position = self.position
        odometer = self._ensure_odometer(observation)
        step = odometer.count_links(observation, clock_s, self._broken_joints.is_cluttered)
        self._aligner.update_prior(last_position, step.reach_pitches)
        if not step.is_counted:
            if last_position is not None:
                self._laps.mark_interruption(last_position, self.travel_pitches)
            self._end_track(last_position is not None, step.position)
        self._add_step(step)
        if not step.is_counted and not self.is_certain:
            update.is_uncounted = self._track_count > Identification.STARTUP_TRACKS
            is_past_view = len(step.links) - 1 < step.reach_pitches < math.inf
            update.may_have_skipped = update.is_uncounted and is_past_view
        if not self.chain_map.lacks_direction:
            self._advance_lap()
        self._loose_pitches = 0.0
        return self.pop_update()

    def follow_frame(self, frame: LoosePins, clock_s: float) -> TrackUpdate:
        """Processes a frame that has no run, and returns the events since the previous update."""
        update = self._update
        update.broken_joints += self._broken_joints.check_gaps(frame)
        has_bolts = self._broken_joints.is_cluttered
        if self._odometer and (move := self._odometer.follow_frame(frame, clock_s, has_bolts)):
            self._aligner.update_prior(self.position, move.reach_pitches)
            self._station_position = move.position
            self._loose_pitches += move.move_pitches
            update.is_followed = True
            update.move_pitches = move.move_pitches
            update.changed_counts += self._aligner.track.add_frame(move)
        return self.pop_update()

    def warm_up(self, frames: list[Observation | LoosePins]) -> None:
        """Learns from a recording's first frames, so that they can be counted afterwards."""
        if first := next((frame for frame in frames if isinstance(frame, Observation)), None):
            self._ensure_odometer(first).warm_up(frames)

    def pop_update(self) -> TrackUpdate:
        """Returns the events since the previous update, and clears them."""
        update = self._update
        self._update = TrackUpdate()
        return update

    # Commands

    def end_count(self) -> None:
        """Closes every pass and ends the count: the frames have ended, or the chain may change."""
        self._close_passes(None)
        was_unmapped = self.state is IdentityState.UNMAPPED
        self._loop_closer.search_loop(self._station_count, self._update)
        if was_unmapped:
            self._identify_links()
        self._odometer = self._step = None
        self._laps = LapCounter(self.chain_map)
        self._end_track(False, None)

    def end_partial_lap(self) -> Lap:
        """Ends a lap of a chain that has run back and forth instead of coming round."""
        return Lap(self.chain_map.ids, self.chain_map.end_lap(is_partial=True))

    def apply_repair(self, change: Callable[[ChainMap], None]) -> None:
        """Applies `change` to the chain map, and restarts the count."""
        self.end_count()
        change(self.chain_map)
        self.chain_map.lap_travel_pitches = 0.0
        self._reset_components()
        self.pop_update()

    def set_reference_link(self, spacing_index: int) -> bool:
        """Makes the painted link, at `spacing_index` in the latest frame's result, link 0.

        Returns False if that is deferred until the link is identified.
        """
        assert self._step is not None
        count = int(self._step.counts[self._step.observation.to_result_index(spacing_index)])
        self._reference.request_painted_link(count, self._station_count, self.is_certain)
        self._identify_links()
        return self._reference.pending_key is None

    def handle_index_pulse(self, since_frame_s: float) -> bool:
        """Handles a sensor pulse. Returns False if it cannot be used, or contradicts the count."""
        assert self._step is not None
        move_pitches = (self.speed_mm_s or 0) * since_frame_s / self.chain.pitch_mm
        position = self._station_position - move_pitches
        is_consistent = self._reference.handle_index_pulse(position, self.is_certain)
        self._identify_links()
        return is_consistent

    def resume_first_lap(self, sequences: list[LinkSequence]) -> None:
        """Restores the result of `get_first_lap`, under track IDs that no track can have."""
        sequences = [sequence for sequence in sequences if len(sequence)]
        self._loop_closer.sequences = dict(enumerate(sequences, -len(sequences)))

    def restore_wear(self, wear: WearEstimate) -> None:
        """Takes `wear` as the result of the lap before the first frame."""
        self._elongation.restore_estimate(wear, self.lap_pitches)

    # Queries

    @property
    def state(self) -> IdentityState:
        return self._aligner.state

    @property
    def is_certain(self) -> bool:
        """Whether the track is aligned, and its numbered links reach into the view."""
        numbered = self._aligner.numbered_counts
        if self.state is not IdentityState.ALIGNED or self._step is None or not numbered:
            return False
        visible = self._step.link_counts
        return numbered.start < visible.stop and visible.start < numbered.stop

    @property
    def is_counting(self) -> bool:
        return self._step is not None

    @property
    def is_short_view(self) -> bool:
        """Whether the frames so far have shown a view in which some of them have no link."""
        return self._odometer is not None and self._odometer.view.is_short

    @property
    def is_ambiguous(self) -> bool:
        return self.state.is_ambiguous

    @property
    def mismatched_link_count(self) -> int | None:
        """The loop's measured length, if it differs from that of the chain map."""
        return self._loop_closer.mismatched_link_count

    @property
    def uncertainty_reason(self) -> str | None:
        if self.is_certain:
            return None
        is_uncounted = self._step is not None and not self._step.is_counted
        is_uncountable = is_uncounted and self._track_count > Identification.UNCOUNTABLE_TRACKS
        return describe_uncertainty(
            self.state, is_uncountable, len(self.chain_map), self.mismatched_link_count
        )

    @property
    def lap_pitches(self) -> int:
        return self._laps.lap_pitches

    @property
    def travel_pitches(self) -> float:
        """The net pitches counted, positive towards rising counts."""
        return self._odometer.travel_pitches if self._odometer else 0.0

    @property
    def speed_mm_s(self) -> float | None:
        """The speed, with the sign of the travel."""
        return self._odometer.speed_mm_s if self._odometer else None

    @property
    def position(self) -> float | None:
        """The link number at the station, with its fraction; None unless links are identified."""
        if self._step and self._aligner.alignment and self.is_certain:
            return (self._station_position + self._aligner.alignment.offset) % len(self.chain_map)
        return None

    def get_number(self, count: int) -> int | None:
        """Returns the number of link `count` of the current track, if it is identified."""
        return self._aligner.get_number(count)

    def get_key(self, count: int) -> LinkKey:
        return self._aligner.get_key(count)

    def get_reading(self, count: int) -> Reading | None:
        return self._aligner.track.get_reading(count)

    def get_station_link(self) -> tuple[int, Reading] | None:
        """Returns the ID and the reading of the link at the station, if a frame shows it."""
        reading = self.get_reading(self._station_count)
        key = self.get_key(self._station_count)
        return (key, reading) if reading and reading.has_spacing and isinstance(key, int) else None

    def is_shorter_than_stored(self, reading: Reading) -> bool:
        """Returns whether `reading` is significantly shorter than its link's stored length."""
        if (number := self.get_number(reading.count)) is None:
            return False
        return self.chain_map.is_shorter_than_stored(number, reading.mm, reading.u_mm)

    def get_latest_values(self) -> LinkValues:
        """Returns each link's latest value, including the open passes.

        A pass that has only begun shares the error of a few outer links. So it replaces one of more
        frames only if the link has clearly grown.
        """
        values = self.chain_map.get_latest_values()
        for reading in self._aligner.track.open_readings:
            if (number := self._aligner.get_number(reading.count)) is None:
                continue
            stored_mm, _, _, stored_sample_count = values.item(number)
            tolerance_mm = reading.u_mm + Identification.OPEN_PASS_U_PITCHES * reading.mm
            has_grown = reading.sample_count > 1 and reading.mm - stored_mm > tolerance_mm
            if has_grown or (
                reading.sample_count > stored_sample_count
                and not self.chain_map.is_shorter_than_stored(number, reading.mm, reading.u_mm)
            ):
                values[number] = reading.mm, reading.u_mm, np.nan, reading.sample_count
        return values

    def estimate_wear(self) -> WearEstimate | None:
        """Returns the elongation over the last lap or, before that, over all links seen."""
        return self._elongation.estimate_wear(
            self.get_latest_values() if self.is_certain else None,
            self.chain_map.state["mm"],
            self._aligner.track,
            self._station_count,
            self.lap_pitches,
        )

    def get_first_lap(self) -> list[LinkSequence]:
        """Returns the links to store while the loop's length is unknown."""
        recognition_rate = self._odometer.recognition_rate if self._odometer else 0.0
        return self._loop_closer.get_storable_sequences(recognition_rate)

    # The steps of a frame

    def _add_step(self, step: Step) -> None:
        update = self._update
        self._step = step
        self._station_position = step.position
        update.observation = step.observation
        update.counts = step.counts
        update.move_pitches = step.move_pitches
        update.changed_counts = self._aligner.track.add_frame(step)
        update.bent_by_count = self._close_passes(step.position)
        self._elongation.add_position(step.position)
        if step.is_counted and self._loop_closer.passes_until_search <= 0:
            self._loop_closer.search_loop(step.station_count, update)
        self._identify_links()

    def _close_passes(self, station_position: float | None) -> dict[int, bool]:
        """Closes the passes out of view, or all. Returns by count whether the run was bent."""
        readings, is_bent = self._aligner.track.close_passes(station_position)
        for reading in readings:
            self._update.closed_passes.append((self.get_key(reading.count), reading))
            self._update.broken_joints += self._broken_joints.check_parity(reading, self._aligner)
        self._loop_closer.passes_until_search -= len(readings)
        self._aligner.add_passes([reading.count for reading in readings])
        return is_bent

    def _identify_links(self) -> None:
        aligner = self._aligner
        step = self._step
        if step and self._odometer and self.state.has_usable_map:
            reversed_offset = aligner.search_offset(step.station_count, self.travel_pitches)
            if reversed_offset is not None:
                self._reverse_count(reversed_offset)
                return
            rate = self._odometer.recognition_rate
            if step.is_counted and aligner.has_search_timed_out(self.travel_pitches, rate):
                aligner.restart_numbering(step, self._update)
        if step and aligner.alignment:
            if self.chain_map.lacks_direction:
                self.chain_map.direction = self.direction
            counts, splice_evidence = aligner.assign_numbers(step.link_counts)
            self._report_identified(counts)
            if splice_evidence:
                self._handle_splice(*splice_evidence)
        self._reference.apply_request(self._update)

    def _report_identified(self, counts: list[int]) -> None:
        if self.state is IdentityState.ALIGNED:
            track_id = self._aligner.track.track_id
            self._update.key_changes += [
                ((track_id, count), self.get_key(count)) for count in counts
            ]
            self._update.changed_counts += counts

    def _handle_splice(self, splice: Splice, readings: list[Reading]) -> None:
        if broken_joints := self._broken_joints.check_splice(splice, readings):
            self._update.broken_joints += broken_joints
        elif self._loop_closer.is_length_error(splice):
            self._close_passes(None)
            self._loop_closer.correct_length(splice, self._update)
            self._start_track(None)
        elif self.chain_map.is_complete and self.chain_map.propose_splice(splice):
            detail = f"{splice.format_message()}: record the repair if that is right"
            self._update.audit_entries.append(("noticed", detail))

    def _advance_lap(self) -> None:
        chain_map = self.chain_map
        move_pitches = self._update.move_pitches + self._loose_pitches
        self._laps.add_travel(move_pitches, self.position, self.travel_pitches)
        if chain_map.lacks_direction:  # the chain has moved for the first time
            chain_map.direction = self.direction
            if chain_map.net_travel_pitches > 0:  # number the links in the order in which they pass
                self._close_passes(None)
                chain_map.reverse_direction()
                alignment = self._aligner.alignment
                self._reverse_count(-alignment.offset if alignment else None)
        if self._laps.consume_lap():
            self._loop_closer.confirm_length()
            self._report_identified(self._aligner.end_lap())
            self._update.laps.append(Lap(chain_map.ids, chain_map.end_lap()))

    def _reverse_count(self, offset: int | None) -> None:
        """Flips the odometer's sign, and continues on a new track that is aligned at `offset`."""
        assert self._odometer and self._step and self.direction
        self._close_passes(None)
        old_track = self._aligner.track
        is_pending = self._aligner.alignment is None
        self._odometer.sign *= -1
        self.chain_map.direction = self.direction = -self.direction[0], -self.direction[1]
        self._loop_closer.sequences = {}
        self._start_track(None)
        self._aligner.track.merge_sequence(old_track.sequence.to_reversed(), 0, is_pending)
        for count in old_track.sequence.counts:
            self._update.key_changes.append(((old_track.track_id, count), self.get_key(-count)))
        step = self._step.to_reversed()
        if offset is not None:
            self._aligner.assign_offset(offset, step.station_count)
        self._add_step(step)

    # Life cycle

    def _reset_components(self) -> None:
        chain_map = self.chain_map
        if chain_map.direction is None and not chain_map.has_readings:
            chain_map.net_travel_pitches = 0.0  # no numbering depends on the old direction
        self._aligner = TrackAligner(self.chain, chain_map, self._create_track())
        self._loop_closer = LoopCloser(chain_map, self._aligner, self.chain.pitch_mm)
        self._reference = ReferenceLink(chain_map, self._aligner)
        self._laps = LapCounter(chain_map)
        self._elongation = ElongationEstimator(self.chain)

    def _ensure_odometer(self, observation: Observation) -> Odometer:
        if self._odometer is None:
            self.direction = self.direction or tuple(observation.run.direction.tolist())
            axis = np.array(self.direction)
            self._odometer = Odometer(self.chain, axis, self._station, self._max_move)
        return self._odometer

    def _create_track(self) -> Track:
        self._track_count += 1
        link_count = Identification.SEARCH_TIMEOUT_LAPS * len(self.chain_map) or MAX_LINKS
        link_count += Identification.TRACK_MARGIN_LINKS
        return Track(self._track_count, self.chain, link_count, self._scale_filter)

    def _start_track(self, station_position: float | None) -> None:
        self._aligner.start_track(self._create_track(), self.travel_pitches, station_position)

    def _end_track(self, was_identified: bool, next_position: float | None) -> None:
        self._close_passes(None)
        self._elongation.end_track(self._aligner.track, was_identified, self.lap_pitches)
        self._loop_closer.keep_sequence()
        self._reference.cancel_request(self._update)
        self._start_track(next_position)

    @property
    def _station_count(self) -> int:
        return self._step.station_count if self._step else 0
