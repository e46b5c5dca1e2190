"""One offset of a track, with the range of counts for which it has been verified.

A link is numbered only when it, or a link beyond it, is recognized. So the links after a splice
are not taken for the links that used to be there, and the unnumbered range shows the splice.
"""

from collections.abc import Sequence

import numpy as np

from service.geometry.types import Floats
from service.tracking import matching
from service.tracking.chain_map import ChainMap, Splice
from service.tracking.parameters import Identification, Matching
from service.tracking.passes import Reading
from service.tracking.track import Track

# A splice, and the readings of the links at it.
SpliceEvidence = tuple[Splice, list[Reading]]


class Alignment:
    def __init__(self, track: Track, chain_map: ChainMap, offset: int, station_count: int) -> None:
        """Numbering starts from the best-recognized link near `station_count`."""
        self.offset = offset
        self._track = track
        self._chain_map = chain_map
        window = track.sequence.get_window(station_count, Identification.SEED_WINDOW)
        similarity = self._compute_similarity(window)
        is_recognized = (similarity > Matching.RECOGNIZED_LOG_ODDS).any()
        seed = window[np.nanargmax(similarity)] if is_recognized else station_count
        self.numbered_counts = range(seed, seed)

    def to_number(self, count: int) -> int:
        """Returns the link number that the offset implies, whether or not `count` is numbered."""
        return (count + self.offset) % len(self._chain_map)

    def extend_numbering(self, visible_counts: range) -> list[int]:
        """Extends the numbered range over the view; at first, over the whole track.

        Returns the counts that were added.
        """
        old = self.numbered_counts
        ends = [visible_counts.start, visible_counts.stop]
        if not old and (track_counts := self._track.sequence.counts):
            ends += [track_counts.start, track_counts.stop]
        below = self._select_verified(range(old.start - 1, min(ends) - 1, -1))
        above = self._select_verified(range(old.stop, max(ends)))
        self.numbered_counts = range(old.start - len(below), old.stop + len(above))
        return [*below, *above]

    def infer_splice(self, previous: "Alignment") -> SpliceEvidence | None:
        """Returns the splice between this range and that of the alignment before a slip."""
        link_count = len(self._chain_map)
        low, high = sorted([previous, self], key=lambda side: side.numbered_counts.start)
        start = low.numbered_counts.stop
        stop = high.numbered_counts.start
        shortening = (high.offset - low.offset + link_count // 2) % link_count - link_count // 2
        added = max(stop - start, -shortening, 0)
        removed = added + shortening
        if not (added or removed) or removed > link_count - Identification.MIN_UNSPLICED_LINKS:
            return None
        readings = filter(None, map(self._track.get_reading, range(start - 2, stop + 2)))
        return Splice(low.to_number(start), removed, added), list(readings)

    def infer_replacement(self, counts: list[int], pitch_mm: float) -> SpliceEvidence | None:
        """Returns the range among `counts` that is new: unrecognized, and shorter than stored."""
        unrecognized = sorted(np.compress(self._compute_similarity(counts) < 0, counts).tolist())
        if len(unrecognized) < 2 or not self._chain_map.has_distinct_links:
            return None
        links = self._track.get_features(unrecognized)
        numbers = [self.to_number(count) for count in unrecognized]
        known = self._chain_map.get_features(np.array(numbers))
        shortening_mm = known.mm - links.mm - np.hypot(known.u_mm, links.u_mm)
        threshold_mm = Identification.MIN_REPLACEMENT_SHORTENING_PITCHES * pitch_mm
        link_count = unrecognized[-1] - unrecognized[0] + 1
        if (shortening_mm > threshold_mm).any() and link_count < len(self._chain_map) / 2:
            return Splice(numbers[0], link_count, link_count), []
        return None

    def _compute_similarity(self, counts: Sequence[int]) -> Floats:
        """Returns each link's similarity to its stored descriptor; NaN if either is unknown."""
        similarity = np.full(len(counts), np.nan)
        rows = [row for row, count in enumerate(counts) if count in self._track.sequence.counts]
        links = self._track.get_features([counts[row] for row in rows])
        numbers = [self.to_number(counts[row]) for row in rows]
        stored = matching.dequantize_descriptors(self._chain_map.descriptors[numbers])
        similarity[rows] = matching.compute_rowwise_similarity(links.descriptors, stored)
        return similarity

    def _select_verified(self, counts: range) -> range:
        """Returns the part of `counts`, which lead away from the numbered range, to be numbered.

        It ends at the last link at which recognized links have cleared all the misses before it.
        """
        if not counts or not self._chain_map.has_distinct_links:
            return counts
        verified_count = 0
        misses = 0.0
        for index, similarity in enumerate(self._compute_similarity(counts)):
            if similarity > Matching.RECOGNIZED_LOG_ODDS:
                misses = max(misses - Identification.MISSES_CLEARED_BY_MATCH, 0)
            elif not self._chain_map.descriptors[self.to_number(counts[index])].any():
                misses = max(misses - Identification.MISSES_CLEARED_BY_UNKNOWN, 0)
            elif np.isnan(similarity):
                continue
            else:
                misses = min(misses + 1, Identification.MAX_MISSES)
            if not misses:
                verified_count = index + 1
        return counts[:verified_count]
