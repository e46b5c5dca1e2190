"""Sequential tests of a track's offset, where link number = (count + offset) % link count.

Both keep the log odds of some offsets and, as two more hypotheses, of another chain that matches
only in the alternation of inner and outer links, with either parity.
"""

import numpy as np

from service.geometry.types import Floats
from service.tracking import matching
from service.tracking.chain_map import ChainMap
from service.tracking.matching import LinkFeatures
from service.tracking.parameters import Identification, Matching


class OffsetSearch:
    """Accumulates the evidence for every offset of a track that is not aligned."""

    def __init__(
        self,
        chain_map: ChainMap,
        pitch_mm: float,
        expected_offset: float = 0.0,
        reach_pitches: float = np.inf,
    ) -> None:
        """The prior favours the offsets within `reach_pitches` of `expected_offset`."""
        self._chain_map = chain_map
        self._pitch_mm = pitch_mm
        link_count = len(chain_map)
        self._descriptor_log_odds: Floats = np.zeros(link_count + 2)
        self._log_odds: Floats = np.full(link_count + 2, Identification.EXCHANGED_LOG_ODDS)
        self._log_odds[:link_count] = -np.log(link_count)
        if reach_pitches < (half := link_count / 2):
            distances = np.abs((np.arange(link_count) - expected_offset + half) % link_count - half)
            max_distance = max(reach_pitches + Identification.REACH_TOLERANCE_PITCHES, 1)
            reachable = np.flatnonzero(distances <= max_distance)
            self._log_odds += Identification.OUT_OF_REACH_LOG_ODDS
            self._log_odds[reachable] = -np.log(len(reachable))

    def add_links(self, counts: list[int], links: LinkFeatures) -> None:
        by_length, by_descriptor = self._compute_evidence(counts, links)
        self._log_odds += by_length
        self._descriptor_log_odds += by_descriptor

    def add_reference(self, offset: int) -> None:
        """Adds the evidence of a painted link or an index pulse that implies `offset`."""
        self._log_odds[offset % len(self._chain_map)] += Identification.REFERENCE_LOG_ODDS

    def compute_log_odds(self, counts: list[int], links: LinkFeatures) -> Floats:
        """Returns the log odds with the evidence of `links`, which are in view, and not added."""
        by_length, by_descriptor = self._compute_evidence(counts, links)
        by_descriptor += self._descriptor_log_odds
        by_descriptor = np.logaddexp(by_descriptor, Identification.CLEANED_LOG_ODDS)
        return self._log_odds + by_length + by_descriptor

    def _compute_evidence(self, counts: list[int], links: LinkFeatures) -> tuple[Floats, Floats]:
        chain_map = self._chain_map
        known = chain_map.get_features()
        by_link, by_parity = matching.compute_length_log_odds(
            links, known, chain_map.repeatability, self._pitch_mm
        )
        similarity = matching.compute_similarity(links.descriptors, known.descriptors)
        by_descriptor = matching.compute_descriptor_log_odds(similarity, chain_map.recognition_rate)
        by_link = matching.sum_by_offset(by_link, counts)
        by_parity = matching.sum_by_offset(by_parity, counts)
        by_descriptor = matching.sum_by_offset(by_descriptor, counts)
        return np.append(by_link, by_parity), np.append(by_descriptor, [0, 0])


class SlipDetector:
    """Detects that an aligned track's links match their neighbours in the map better.

    It is a cumulative-sum (CUSUM) test: the evidence for the current offset is capped, or a slip
    after a long agreement would never be detected.
    """

    def __init__(self, chain_map: ChainMap, pitch_mm: float) -> None:
        self._chain_map = chain_map
        self._pitch_mm = pitch_mm
        self._max_slip = min(Identification.MAX_SLIP_LINKS, (len(chain_map) - 1) // 2)
        self._slips = np.arange(-self._max_slip, self._max_slip + 1)
        self._log_odds: Floats = np.full(len(self._slips) + 2, -Matching.CERTAIN_LOG_ODDS)

    def detect_slip(self, number: int, link: LinkFeatures) -> bool:
        """Adds one `link`, which the offset says is link `number`. Returns True on a slip.

        It also updates the chain map's statistics of how well links repeat.
        """
        chain_map = self._chain_map
        known = chain_map.get_features((number + self._slips) % len(chain_map))
        own = self._max_slip  # the index of link `number` in `known`
        if np.isnan(known.mm[own]):
            return False
        (by_length,), (by_parity,) = matching.compute_length_log_odds(
            link, known, chain_map.repeatability, self._pitch_mm
        )
        similarity = matching.compute_similarity(link.descriptors, known.descriptors)
        (by_descriptor,) = matching.compute_descriptor_log_odds(
            similarity, chain_map.recognition_rate
        )
        u_mm = float(np.hypot(link.u_mm[0], known.u_mm[own]))
        chain_map.update_statistics(float(link.mm[0] - known.mm[own]), u_mm, similarity[:, own])
        # A changed descriptor is no evidence of another chain, since this one may have been cleaned.
        other_chain: Floats = by_parity[:: -1 if own % 2 else 1] + min(by_descriptor[own], 0)
        slipped: Floats = by_length + by_descriptor
        log_odds = np.append(slipped, other_chain)
        self._log_odds += log_odds - log_odds[own] - Identification.SLIP_DECAY_LOG_ODDS_PER_LINK
        self._log_odds = np.maximum(self._log_odds, -Matching.CERTAIN_LOG_ODDS)
        return not self._log_odds.max() < Identification.SLIP_LOG_ODDS
