"""Matches two surveys of a whole loop link to link, by their descriptors and their lengths.

Every shift in both directions gets a score from each: its correlation, in standard deviations of
the correlations at the other shifts. So no assumption is needed on how well a link keeps its
appearance, and a chain whose links look alike is not matched.
"""

from typing import NamedTuple

import numpy as np

from service.geometry.plates import reverse_descriptors
from service.geometry.types import Floats, Ints
from service.tracking.matching import LinkFeatures

_MIN_LINKS = 8
_MIN_LOG_ODDS = 9.0  # against two different chains
_MIN_MARGIN_LOG_ODDS = 7.0  # over the second best alignment


class Alignment(NamedTuple):
    numbers: Ints  # (links,): the known number of each of the query's links
    is_reversed: bool


def match_links(query: LinkFeatures, known: LinkFeatures) -> Alignment | None:
    """Returns None unless one alignment clearly fits."""
    link_count = len(query)
    if link_count != len(known) or link_count < _MIN_LINKS:
        return None
    descriptors = _normalize_descriptors(query.descriptors)
    ranks = _rank_lengths(query.mm)
    pairs = (
        (
            (descriptors, reverse_descriptors(descriptors)),
            _normalize_descriptors(known.descriptors),
        ),
        ((ranks, ranks[::-1]), _rank_lengths(known.mm)),
    )
    log_odds: Floats = np.zeros(2 * link_count)
    for directions, reference in pairs:
        correlations: Floats = np.ravel([_correlate(rows, reference) for rows in directions])
        if (sigma := float(np.sort(correlations)[:-1].std())) > 0:
            log_odds += np.maximum(correlations / sigma, 0) ** 2 / 2
    second, best = log_odds.argsort()[-2:].tolist()
    is_likely = log_odds[best] > _MIN_LOG_ODDS + np.log(len(log_odds))
    if not is_likely or log_odds[best] - log_odds[second] < _MIN_MARGIN_LOG_ODDS:
        return None
    is_reversed, shift = divmod(best, link_count)
    numbers: Ints = (np.arange(link_count) + shift) % link_count
    return Alignment(numbers[::-1] if is_reversed else numbers, bool(is_reversed))


def _correlate(query: Floats, known: Floats) -> Floats:
    """Returns the sum of `query[i] @ known[i + shift]` round the loop, for each shift."""
    spectrum = np.fft.rfft(query, axis=0).conj() * np.fft.rfft(known, axis=0)
    return np.asarray(np.fft.irfft(spectrum.sum(1), len(query)))


def _normalize_descriptors(descriptors: Floats) -> Floats:
    """Removes what all inner or all outer links share, and gives each link the same weight."""
    result: Floats = np.zeros(descriptors.shape)
    for parity in 0, 1:
        rows = 2 * np.flatnonzero(descriptors[parity::2].any(1)) + parity
        if len(rows):
            result[rows] = descriptors[rows] - descriptors[rows].mean(0)
    norms: Floats = np.linalg.norm(result, axis=1, keepdims=True)
    return result / np.maximum(norms, 1e-9)


def _rank_lengths(mm: Floats) -> Floats:
    """Returns (links, 1): how each length ranks against its neighbours of the same parity.

    A worn stretch or one failed joint then cannot decide the match.
    """
    excess_mm: Floats = mm - (np.roll(mm, 2) + np.roll(mm, -2)) / 2
    ranks: Floats = np.zeros((len(mm), 1))
    for parity in 0, 1:
        rows = 2 * np.flatnonzero(np.isfinite(excess_mm[parity::2])) + parity
        if len(rows) and np.ptp(excess_mm[rows]):
            ranks[rows[excess_mm[rows].argsort()], 0] = np.linspace(-1, 1, len(rows))
    return ranks
