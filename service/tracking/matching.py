"""Evidence that two readings are of the same link, from their lengths and their descriptors.

Evidence is in log odds against the hypothesis of another link of the same chain, so it adds up over
links. The odometer, re-identification and loop closure all use it. `query` links have just been
observed, and `known` links are those that they are compared with.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from service.geometry.types import COVERAGE_FACTOR, Bools, Floats
from service.tracking.parameters import Matching

QuantizedDescriptors = NDArray[np.int8]

_QUANTIZATION_SCALE = 254  # part of the stored format
_STUDENT_PEAK_DENSITY = 0.385  # of Student's t distribution with 7 degrees of freedom


def quantize_descriptors(descriptors: Floats) -> QuantizedDescriptors:
    """Quantizes `descriptors` to one signed byte for each term."""
    scaled: Floats = np.rint(descriptors * _QUANTIZATION_SCALE)
    return clamp_values(scaled, -127, 127).astype(np.int8)


def dequantize_descriptors(descriptors: QuantizedDescriptors) -> Floats:
    return np.asarray(descriptors * np.float32(1 / _QUANTIZATION_SCALE))


def clamp_values(values: Floats | float, low: float, high: float) -> Floats:
    """Equals `np.clip`, which is several times slower on the small arrays of one frame."""
    raised = np.maximum(values, low)
    clamped = np.minimum(raised, high)
    return np.asarray(clamped)


@dataclass(frozen=True)
class LinkFeatures:
    """Parallel arrays of links. An unknown length is NaN, and an unknown descriptor all zeros."""

    mm: Floats
    u_mm: Floats
    descriptors: Floats  # (links, descriptor size)

    @classmethod
    def from_stored(cls, values: NDArray[Any], descriptors: QuantizedDescriptors) -> "LinkFeatures":
        return cls(values["mm"], values["u_mm"], dequantize_descriptors(descriptors))

    def __len__(self) -> int:
        return len(self.mm)

    def pad_ends(self, padding: int) -> "LinkFeatures":
        """Returns a copy with `padding` unknown links added at each end."""
        mm, u_mm = np.full((2, len(self) + 2 * padding), np.nan)
        mm[padding : padding + len(self)] = self.mm
        u_mm[padding : padding + len(self)] = self.u_mm
        return LinkFeatures(mm, u_mm, pad_descriptors(self.descriptors, padding))


def pad_descriptors(descriptors: Floats, padding: int) -> Floats:
    """Returns a copy with `padding` unknown descriptors added at each end."""
    padded = np.zeros((len(descriptors) + 2 * padding, descriptors.shape[1]), np.float32)
    padded[padding : padding + len(descriptors)] = descriptors
    return padded


def compute_length_log_odds(
    query: LinkFeatures, known: LinkFeatures, repeatability: float, pitch_mm: float
) -> tuple[Floats, Floats]:
    """Returns the evidence of the lengths, as arrays of shape (query, known) and (query, 2).

    The first is for being that known link. The second is for being any even or any odd one, which
    identifies nothing because inner and outer links alternate on every chain. A known link with no
    length gets the value of its parity. `repeatability` scales the stated standard deviations.
    """
    is_measured = ~np.isnan(known.mm)
    if not is_measured.any():
        return np.zeros((len(query), len(known))), np.zeros((len(query), 2))
    variance = (repeatability / COVERAGE_FACTOR) ** 2 * (query.u_mm[:, None] ** 2 + known.u_mm**2)
    tail = (1 + (query.mm[:, None] - known.mm) ** 2 / (7 * variance)) ** 2
    density = np.where(is_measured, _STUDENT_PEAK_DENSITY / (np.sqrt(variance) * tail * tail), 0)

    parities = np.arange(len(known)) % 2
    members = (parities[:, None] == (0, 1)) & is_measured[:, None]
    members[:, ~members.any(0)] = is_measured[:, None]
    parity_density: Floats = density @ (members / members.sum(0))
    link_density: Floats = np.where(is_measured, density, parity_density[:, parities])

    outlier_density = Matching.OUTLIER_SHARE / (Matching.OUTLIER_RANGE_PITCHES * pitch_mm)
    any_link_density = parity_density.sum(1, keepdims=True) / 2 + outlier_density
    densities: Floats = np.concatenate([link_density, parity_density], axis=1)
    log_odds = np.log(Matching.OUTLIER_SHARE + densities / any_link_density)
    log_odds[np.isnan(query.mm)] = 0
    return log_odds[:, :-2], log_odds[:, -2:]


def compute_similarity(query: Floats, known: Floats) -> Floats:
    """Returns the (query, known) log odds of descriptors, assuming that links never change.

    An entry is NaN where either descriptor is unknown.
    """
    return _to_similarity(query @ known.T, np.outer(query.any(1), known.any(1)))


def compute_rowwise_similarity(query: Floats, known: Floats) -> Floats:
    """Returns the similarity of each row of `query` to the same row of `known`."""
    return _to_similarity((query * known).sum(1), np.logical_and(query.any(1), known.any(1)))


def _to_similarity(dot_products: Floats, is_known: Bools) -> Floats:
    similarity = Matching.SIMILARITY_SLOPE_LOG_ODDS * (dot_products - Matching.NEUTRAL_DOT_PRODUCT)
    return np.where(is_known, np.minimum(similarity, Matching.MAX_SIMILARITY_LOG_ODDS), np.nan)


def compute_descriptor_log_odds(similarity: Floats, recognition_rate: float) -> Floats:
    """Converts `similarity` to evidence if only `recognition_rate` of the links match themselves."""
    log_odds: Floats = np.log(1 - recognition_rate + recognition_rate * np.exp(similarity))
    return np.where(np.isnan(similarity), 0, log_odds)


def update_recognition_rate(rate: float, similarity: Floats, window: int) -> float:
    """Returns `rate` averaged over `window` links, given some links' `similarity` to themselves."""
    for ratio in np.exp(similarity[~np.isnan(similarity)]).tolist():
        posterior = rate * ratio / (1 - rate + rate * ratio)
        rate += (posterior - rate) / window
    low, high = Matching.RECOGNITION_RATE_RANGE
    return min(max(rate, low), high)


def get_diagonals(pairs: Floats) -> Floats:
    """Rearranges (query, known) `pairs` for every shift of the query along the known links.

    Entry (i, shift) of the result is entry (i, i + shift) of `pairs`.
    """
    rows = np.arange(len(pairs))[:, None]
    return np.asarray(pairs[rows, rows + np.arange(pairs.shape[1] - len(pairs) + 1)])


def sum_by_offset(log_odds: Floats, counts: list[int]) -> Floats:
    """Sums (query, known) `log_odds` for each offset, where known = (count + offset) % known count."""
    known_count = log_odds.shape[1]
    columns = (np.array(counts, np.int64)[:, None] + np.arange(known_count)) % known_count
    return np.asarray(log_odds[np.arange(len(counts))[:, None], columns].sum(0))


def find_dominant(log_odds: Floats, margin: float = Matching.CERTAIN_LOG_ODDS) -> int | None:
    """Returns the index of the hypothesis that outweighs all others together by `margin`, if any."""
    best = int(log_odds.argmax())
    return best if np.exp(log_odds - log_odds[best]).sum() - 1 <= np.exp(-margin) else None
