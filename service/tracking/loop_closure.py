"""Measures and confirms the loop's length: the links in view were seen so many links earlier.

A window of links round the station is slid along the whole track, and the distance to the one
position that matches is the length. A track that is interrupted on the first lap leaves its
sequence behind, which is merged into a later track that overlaps it.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from service.config.chain import MAX_LINKS
from service.geometry.types import Bools, Floats
from service.tracking import matching
from service.tracking.aligner import TrackAligner
from service.tracking.chain_map import ChainMap, Splice
from service.tracking.link_sequence import LinkSequence
from service.tracking.matching import LinkFeatures
from service.tracking.parameters import LoopClosure, Matching
from service.tracking.update import TrackUpdate


class LoopCloser:
    def __init__(self, chain_map: ChainMap, aligner: TrackAligner, pitch_mm: float) -> None:
        self.sequences: dict[int, LinkSequence] = {}  # of earlier tracks, by track ID
        self.mismatched_link_count: int | None = None  # the length, if it is not that of the map
        self.passes_until_search = 0
        self._chain_map = chain_map
        self._aligner = aligner
        self._pitch_mm = pitch_mm

    def keep_sequence(self) -> None:
        """Keeps the sequence of the track that is ending. The shortest ones are evicted."""
        if self._chain_map.is_length_confirmed:
            return
        sequences = self.sequences
        sequence = self._aligner.track.sequence
        is_long = len(sequence) >= 2 * LoopClosure.MIN_LOOP_LINKS
        if is_long or sequence.get_descriptors().any(1).sum() >= LoopClosure.MIN_MATCHING_LINKS:
            sequences[self._aligner.track.track_id] = sequence
        while len(sequences) > LoopClosure.MAX_SEQUENCES or self._count_links() > 2 * MAX_LINKS:
            del sequences[min(reversed(sequences), key=lambda key: len(sequences[key]))]

    def get_storable_sequences(self, frame_recognition_rate: float) -> list[LinkSequence]:
        """Returns the sequences with which a restart could continue to measure the length."""
        if len(self._chain_map) or self._chain_map.direction is None:
            return []
        sequences = [*self.sequences.values(), self._aligner.track.sequence]
        is_distinct = frame_recognition_rate >= Matching.DISTINCT_RECOGNITION_RATE
        is_small = sum(map(len, sequences)) < LoopClosure.MAX_INDISTINCT_STORED_LINKS
        return sequences if is_distinct or is_small else []

    def search_loop(self, station_count: int, update: TrackUpdate) -> None:
        """Searches for the loop's length, and creates, confirms or rejects the chain map by it."""
        chain_map = self._chain_map
        sequence = self._aligner.track.sequence
        if (
            chain_map.is_length_confirmed
            or chain_map.is_length_learned
            or self.mismatched_link_count
            or not sequence
        ):
            return
        known_count = len(sequence) + self._count_links()
        self.passes_until_search = 1 + known_count // LoopClosure.LINKS_PER_SEARCH_DELAY
        while self._merge_overlapping(station_count, update):
            pass
        if (link_count := self._measure_length(sequence, station_count)) is None:
            return
        if not len(chain_map):
            chain_map.reset_links(link_count)
            chain_map.is_length_learned = True
            chain_map.lap_travel_pitches = math.copysign(link_count, chain_map.net_travel_pitches)
            first_count = sequence.counts[0 if chain_map.net_travel_pitches <= 0 else -1]
            self._aligner.assign_offset(-first_count, station_count)
            update.audit_entries.append(("counted", f"the loop has {link_count} links"))
        elif link_count == len(chain_map):
            chain_map.is_length_confirmed = True
        else:
            self.mismatched_link_count = link_count
            self._aligner.reject_map()
            detail = f"the loop has {link_count} links, but chain.links says {len(chain_map)}"
            update.audit_entries.append(("counted", detail))

    def confirm_length(self) -> None:
        """Confirms a learned length, if the lap that is ending has agreed with it."""
        chain_map = self._chain_map
        if chain_map.is_length_learned and chain_map.is_complete and not self._aligner.has_slipped:
            measured_share = float(np.mean(chain_map.current_values["samples"] > 0))
            chain_map.is_length_confirmed |= measured_share > LoopClosure.MIN_CONFIRMING_SHARE

    def is_length_error(self, splice: Splice) -> bool:
        """Returns whether `splice` shows an error in an unconfirmed length, and not a repair."""
        is_unconfirmed = (
            self._chain_map.is_length_learned and not self._chain_map.is_length_confirmed
        )
        return is_unconfirmed and splice.added != splice.removed

    def correct_length(self, splice: Splice, update: TrackUpdate) -> None:
        self._chain_map.apply_splice(splice)
        self._chain_map.lap_travel_pitches = 0.0
        detail = f"the second lap shows that the loop has {len(self._chain_map)} links"
        update.audit_entries.append(("counted", detail))

    def _count_links(self) -> int:
        return sum(map(len, self.sequences.values()))

    def _merge_overlapping(self, station_count: int, update: TrackUpdate) -> bool:
        """Merges a sequence that contains the links at the station. Returns False if none does."""
        track = self._aligner.track
        for track_id, sequence in self.sequences.items():
            window = _select_window(track.sequence, station_count, len(sequence))
            log_odds = self._score_positions(track.get_features(window), sequence.to_features())
            if (position := _find_match(log_odds)) is not None:
                shift = window[-1] - (sequence.counts.start + position)
                for count in sequence.counts:
                    update.key_changes.append(
                        ((track_id, count), self._aligner.get_key(count + shift))
                    )
                track.merge_sequence(sequence, shift, is_pending=not len(self._chain_map))
                del self.sequences[track_id]
                return True
        return False

    def _measure_length(self, sequence: LinkSequence, station_count: int) -> int | None:
        """Returns the loop's length, if the links at the station are in `sequence` twice."""
        if len(sequence) < LoopClosure.MIN_LOOP_LINKS + LoopClosure.MIN_MATCHING_LINKS:
            return None
        window = _select_window(sequence, station_count, len(sequence))
        query = LinkFeatures.from_stored(
            sequence.get_values(window), sequence.get_descriptors(window)
        )
        log_odds = self._score_positions(query, sequence.to_features())
        distances = np.abs(sequence.counts.start + np.arange(len(log_odds)) - window[-1])
        log_odds[distances < LoopClosure.MIN_LOOP_LINKS] = -np.inf
        if not len(candidates := distances[log_odds > _compute_threshold(log_odds)]):
            return None
        # Multiples of the length match too, as does the same distance on the other side. They are
        # no rivals, but any other match leaves the length undecided.
        link_count = int(candidates.min())
        is_length = distances == link_count
        is_best = is_length & (log_odds == log_odds[is_length].max())
        log_odds[(distances % link_count == 0) & ~is_best] = -np.inf
        position = _find_match(log_odds)
        return link_count if position is not None and is_length[position] else None

    def _score_positions(self, query: LinkFeatures, known: LinkFeatures) -> Floats:
        """Returns the log odds that the last link of `query` is at each index along `known`.

        The indexes continue past the end of `known` for as long as the two overlap.
        """
        known = known.pad_ends(len(query) - 1)
        by_length, _ = matching.compute_length_log_odds(
            query, known, Matching.INITIAL_REPEATABILITY_SIGMAS, self._pitch_mm
        )
        by_length = matching.get_diagonals(_subtract_neighbours(by_length, ~np.isnan(known.mm)))
        similarity = matching.compute_similarity(query.descriptors, known.descriptors)
        similarity = matching.get_diagonals(similarity)
        match_counts = (similarity > LoopClosure.FAINT_MATCH_LOG_ODDS).sum(0)
        required_counts = LoopClosure.MIN_MATCHING_SHARE * np.isfinite(similarity).sum(0)
        is_matched = match_counts >= np.maximum(required_counts, LoopClosure.MIN_MATCHING_LINKS)
        log_odds: Floats = by_length.sum(0)
        log_odds[is_matched] += matching.compute_descriptor_log_odds(
            similarity[:, is_matched], Matching.ASSUMED_RECOGNITION_RATE
        ).sum(0)
        return log_odds


def _select_window(sequence: LinkSequence, station_count: int, known_count: int) -> range:
    """Returns the counts of `sequence` to compare with `known_count` links."""
    link_count = min(LoopClosure.MAX_LINK_PAIRS // known_count, LoopClosure.MAX_QUERY_LINKS)
    return sequence.get_window(station_count, link_count)


def _subtract_neighbours(log_odds: Floats, is_measured: Bools) -> Floats:
    """Returns (query, known) `log_odds` relative to each known link's neighbours of its parity.

    Inner and outer links alternate, a cranked link swaps their order, and a new section is shorter
    than a worn one. All of that matches at many positions, so it identifies none of them.
    """
    reach = 2 * LoopClosure.NEIGHBOUR_WINDOW
    # The likelihood ratios, with one more row that counts the measured links.
    padded = np.zeros((len(log_odds) + 1, len(is_measured) + 2 * reach))
    padded[:-1, reach:-reach] = np.exp(log_odds) * is_measured
    padded[-1, reach:-reach] = is_measured
    sums: Floats = sliding_window_view(padded, len(is_measured) + reach, axis=1)[:, ::2].sum(1)
    means: Floats = sums[:-1] / np.maximum(sums[-1], 1)
    baseline: Floats = np.maximum(means[:, :-reach], means[:, reach:])  # before the link, or after
    discounted: Floats = log_odds - np.log(np.maximum(baseline, 1))
    return np.where(is_measured, discounted, 0)


def _compute_threshold(log_odds: Floats) -> float:
    return LoopClosure.MARGIN_LOG_ODDS + math.log(len(log_odds))


def _find_match(log_odds: Floats) -> int | None:
    best = matching.find_dominant(log_odds)
    return best if best is not None and log_odds[best] > _compute_threshold(log_odds) else None
