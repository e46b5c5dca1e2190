"""Carries the scale of a roller chain from frame to frame, where frames show too few outer links.

A link measures its own length plus the frame's scale, both in percent. The scale is a constant of
the chain and the calibration, plus sway. A Kalman filter estimates it together with the lengths of
the links in view: a link that stays in view shows how the scale changes, and each outer link ties
it to the nominal pitch. An inner link is thus corrected by the outer links before and after it.

How far and how fast a chain sways, and how much its outer links differ, is unknown. So one filter
runs for each combination, and their results are weighted by how well they predict.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from service.geometry.types import Floats
from service.tracking.parameters import Scaling

_SWAY_SIGMAS_PCT, _SWAY_FRAMES, _OUTER_SIGMAS_PCT = np.transpose(
    list(product(Scaling.SWAY_SIGMAS_PCT, Scaling.SWAY_FRAMES, Scaling.OUTER_SIGMAS_PCT))
)
_MODEL_COUNT = len(_SWAY_FRAMES)
# Sway is a critically damped random oscillation. Its state is the value, and its rate of change
# for each of the model's time constants, so that both have the same variance.
_SWAY_COVARIANCES = _SWAY_SIGMAS_PCT[:, None, None] ** 2 * np.eye(2)
_CONSTANT, _SWAY, _FIRST_LINK = 0, 1, 3  # indexes into a state
_UNKNOWN_LENGTH_SIGMA_PCT = 30.0


class ScaledLength(NamedTuple):
    pct: float  # over the nominal pitch
    sigma_pct: float
    correction_pct: float | None  # None until an outer link has given the scale


@dataclass
class _Link:
    sample_count: int = 0
    measured_sum_pct: float = 0.0
    outerness_sum: float = 0.0
    has_voted: bool = False  # on the parity
    is_tied: bool = False  # it has been used as an outer link, or rejected as one


class ScaleFilter:
    def __init__(self) -> None:
        self._links: dict[int, _Link] = {}  # by count, in the order of their states
        self._states: Floats = np.zeros((_MODEL_COUNT, _FIRST_LINK))
        self._covariances: Floats = np.zeros((_MODEL_COUNT, _FIRST_LINK, _FIRST_LINK))
        self._covariances[:, _CONSTANT, _CONSTANT] = Scaling.INITIAL_SIGMA_PCT**2
        self._covariances[:, _SWAY:, _SWAY:] = _SWAY_COVARIANCES
        self._log_weights: Floats = np.zeros(_MODEL_COUNT)
        self._weights: Floats = np.full(_MODEL_COUNT, 1 / _MODEL_COUNT)
        self._frame_number = 0
        self._even_outer_votes = 0.0
        self._has_scale = False
        self._rejected_counts = set[int]()  # of outer links, since any last had the nominal length

    @property
    def outer_parity(self) -> int | None:
        """The parity of the outer links' counts, once two adjacent links have been seen."""
        return int(self._even_outer_votes < 0) if self._even_outer_votes else None

    def get_scale(self) -> ScaledLength:
        """Returns by how much the latest frame magnifies lengths."""
        scale_pct, sigma_pct = self._combine_models([_CONSTANT, _SWAY])
        return ScaledLength(scale_pct, sigma_pct, -scale_pct if self._has_scale else None)

    def get_length(self, count: int) -> ScaledLength:
        link = self._links[count]
        pct, sigma_pct = self._combine_models([self._get_index(count)])
        correction_pct = pct - link.measured_sum_pct / link.sample_count
        return ScaledLength(pct, sigma_pct, correction_pct if self._has_scale else None)

    def advance_time(self, frame_number: int) -> None:
        steps = abs(frame_number - self._frame_number) / _SWAY_FRAMES
        self._frame_number = frame_number
        transitions = np.array([[1 + steps, steps], [-steps, 1 - steps]]) * np.exp(-steps)
        transitions = transitions.transpose(2, 0, 1)
        transposed = transitions.transpose(0, 2, 1)
        sway = slice(_SWAY, _FIRST_LINK)
        covariances = self._covariances
        self._states[:, sway] = (transitions @ self._states[:, sway, None])[..., 0]
        covariances[:, sway] = transitions @ covariances[:, sway]
        covariances[:, :, sway] = covariances[:, :, sway] @ transposed
        covariances[:, sway, sway] += (
            _SWAY_COVARIANCES - transitions @ _SWAY_COVARIANCES @ transposed
        )

    def add_length(self, count: int, pct: float, sigma_pct: float, outerness: float) -> float:
        """Adds one measurement of link `count`. Returns the part that it rejects as an outlier."""
        is_new = count not in self._links
        if is_new:
            self._add_link(count, pct)
        indexes = [_CONSTANT, _SWAY, self._get_index(count)]
        outlier_pct, _ = self._apply_measurement(indexes, pct, sigma_pct**2, is_new)
        link = self._links[count]
        link.sample_count += 1
        link.measured_sum_pct += pct - outlier_pct
        link.outerness_sum += outerness
        return outlier_pct

    def tie_outer_links(self, new_counts: list[int]) -> None:
        """Ties the scale to the outer links. `new_counts` wait for a second measurement."""
        ready = {
            count: link
            for count, link in self._links.items()
            if link.sample_count > 1 or count not in new_counts
        }
        for count, link in ready.items():
            if not link.has_voted and (others := ready.keys() & {count - 1, count + 1}):
                self._vote_on_parity(count, min(others))
        for count, link in ready.items():
            if not link.is_tied and count % 2 == self.outer_parity:
                link.is_tied = True
                self._tie_link(count)

    def remove_link(self, count: int) -> None:
        if count in self._links:
            kept = np.delete(np.arange(self._states.shape[1]), self._get_index(count))
            self._states = self._states[:, kept]
            self._covariances = self._covariances[:, kept[:, None], kept]
            del self._links[count]

    def start_track(self) -> None:
        """Forgets what depends on the counts, and keeps the scale."""
        for count in list(self._links):
            self.remove_link(count)
        self._even_outer_votes = 0.0

    def _get_index(self, count: int) -> int:
        return _FIRST_LINK + list(self._links).index(count)

    def _add_link(self, count: int, pct: float) -> None:
        self._links[count] = _Link()
        size = self._states.shape[1]
        covariances = np.zeros((_MODEL_COUNT, size + 1, size + 1))
        covariances[:, :size, :size] = self._covariances
        covariances[:, size, size] = _UNKNOWN_LENGTH_SIGMA_PCT**2
        covariances[:, _CONSTANT, _CONSTANT] += Scaling.DRIFT_SIGMA_PCT_PER_LINK**2
        self._covariances = covariances
        self._states = np.column_stack([self._states, np.full(_MODEL_COUNT, pct)])

    def _vote_on_parity(self, count: int, neighbour: int) -> None:
        """Of two adjacent links, the outer one is the shorter, and has the more outer-like plate.

        The cap on the votes lets the parity flip soon after a cranked link.
        """
        link = self._links[count]
        other = self._links[neighbour]
        link.has_voted = True
        shortfall_pct = self.get_length(neighbour).pct - self.get_length(count).pct
        outerness = link.outerness_sum / link.sample_count
        outerness -= other.outerness_sum / other.sample_count
        evidence = shortfall_pct / Scaling.CLEAR_SHORTFALL_PCT, outerness / Scaling.CLEAR_OUTERNESS
        vote = sum(min(max(part, -1), 1) for part in evidence) * (1 - 2 * (count % 2))
        limit = Scaling.MAX_PARITY_VOTES
        self._even_outer_votes = min(max(self._even_outer_votes + vote, -limit), limit)

    def _tie_link(self, count: int) -> None:
        """One outer link that is not nominal is damaged. Two in a row show a change of scale."""
        index = self._get_index(count)
        others = [self.get_length(other).pct for other in self._links if other != count]
        if any(abs(pct) < Scaling.CLEAR_SHORTFALL_PCT for pct in others):
            self._rejected_counts.clear()
        # After a reversal the same link is tied again, which is no evidence of the scale.
        if len(self._rejected_counts - {count}) >= Scaling.MAX_REJECTED_LINKS:
            shift = np.zeros(self._states.shape[1])
            shift[_CONSTANT] = 1
            shift[_FIRST_LINK:] = -1
            sigma_pct = max(Scaling.INITIAL_SIGMA_PCT, abs(self.get_length(count).pct))
            self._covariances += np.outer(shift, shift) * sigma_pct**2
        _, is_accepted = self._apply_measurement([index], 0.0, _OUTER_SIGMAS_PCT**2)
        self._rejected_counts = set() if is_accepted else self._rejected_counts | {count}
        self._has_scale |= is_accepted

    def _apply_measurement(
        self, indexes: list[int], pct: float, variance: Floats | float, is_trusted: bool = False
    ) -> tuple[float, bool]:
        """Updates each model with `pct`, a measurement of the sum of the states at `indexes`.

        Returns the part of the innovation that is taken for an outlier, and whether it is the lesser.
        """
        cross_covariances = self._covariances[:, indexes].sum(1)
        variances = cross_covariances[:, indexes].sum(1) + variance
        innovations = pct - self._states[:, indexes].sum(1)
        densities = np.exp(-0.5 * innovations**2 / variances) / np.sqrt(math.tau * variances)
        likelihoods = densities + (not is_trusted) * Scaling.OUTLIER_DENSITY_PER_PCT
        inlier_shares = densities / likelihoods
        gains = cross_covariances * (inlier_shares / variances)[:, None]
        self._states += gains * innovations[:, None]
        self._covariances -= gains[:, :, None] * cross_covariances[:, None]
        self._covariances = (self._covariances + self._covariances.transpose(0, 2, 1)) / 2
        log_weights = self._log_weights + np.log(likelihoods)
        self._log_weights = np.maximum(log_weights - log_weights.max(), Scaling.MIN_LOG_WEIGHT)
        weights = np.exp(self._log_weights)
        self._weights = weights / weights.sum()
        outlier_pct = float(self._weights @ ((1 - inlier_shares) * innovations))
        return outlier_pct, bool(self._weights @ inlier_shares > 0.5)

    def _combine_models(self, indexes: list[int]) -> tuple[float, float]:
        """Returns the mean and the standard deviation of the sum of the states at `indexes`."""
        means = self._states[:, indexes].sum(1)
        variances = self._covariances[:, indexes][:, :, indexes].sum((1, 2))
        mean = float(self._weights @ means)
        return mean, math.sqrt(max(self._weights @ (variances + (means - mean) ** 2), 0))
