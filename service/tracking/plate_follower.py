"""Measures a chain's move from the texture of its plates, for frames that share no pin.

A strip along the run is correlated with that of a keyframe. Wherever pins give the move too, they
calibrate the result, since the plates lie behind the pins' faces, and show how far it can be trusted.
Lengths are in pitches.
"""

import math
from dataclasses import dataclass

import numpy as np

from service.geometry.close_up import SAMPLES_PER_PITCH, SHORT_VIEW_PITCHES, CloseUp
from service.geometry.types import Floats
from service.tracking.parameters import Following

_ROWS = 14  # 0.3 pitch, which lies within the plates of any chain
_COLUMNS = round(SHORT_VIEW_PITCHES * SAMPLES_PER_PITCH)


def _create_blur(size: int, sigma: float) -> Floats:
    """Returns the matrix whose product with a row of `size` samples is its Gaussian blur."""
    distances: Floats = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights: Floats = np.exp(-0.5 * distances**2) * (np.abs(distances) < 4)
    return np.asarray(weights / weights.sum(0), np.float32)


# They remove noise and the lighting.
_BLUR_ACROSS = _create_blur(_ROWS, 0.8).T
_BAND_PASS_ALONG = _create_blur(_COLUMNS, 0.8) - _create_blur(_COLUMNS, 3.0)


@dataclass(frozen=True)
class PlateMatch:
    """A frame's strip, and its correlation with the keyframe for each of `moves`."""

    strip: Floats
    moves: Floats  # since the previous frame, in rising order
    correlations: Floats

    def find_move(self, expected_move: float) -> float | None:
        """Returns the best move within half a pitch of `expected_move`, if it clearly matches."""
        rows = np.flatnonzero(np.abs(self.moves[1:-1] - expected_move) <= 0.5) + 1
        if not len(rows):
            return None
        peak = rows[self.correlations[rows].argmax()]
        before, best, after = self.correlations[peak - 1 : peak + 2].tolist()
        if best < Following.MIN_CORRELATION or best <= max(before, after):
            return None
        offset = (after - before) / (2 * (2 * best - before - after))  # the vertex of a parabola
        return float(self.moves[peak] + offset * (self.moves[1] - self.moves[0]))

    def compute_log_odds(self, moves: Floats, must_overlap: bool) -> Floats:
        """Returns the evidence against each of `moves` that matches clearly worse than another.

        A move that leaves too little of the strips in common counts as such only if `must_overlap`.
        """
        if not len(self.moves):
            return np.zeros(len(moves))
        is_near = np.abs(self.moves - moves[:, None]) < Following.PIN_TOLERANCE_PITCHES
        peaks: Floats = (is_near * self.correlations).max(1)
        if peaks.max() < Following.MIN_CORRELATION:
            return np.zeros(len(moves))
        deficits: Floats = np.maximum(peaks.max() - peaks - Following.CORRELATION_NOISE, 0)
        is_covered = (moves > self.moves[0]) & (moves < self.moves[-1])
        return np.asarray(
            -Following.CORRELATION_SLOPE_LOG_ODDS * deficits * (is_covered | must_overlap)
        )


class PlateFollower:
    def __init__(self, pitch_mm: float) -> None:
        self.agreement_rate = 1.0  # with the pins' moves
        self._pitch_mm = pitch_mm
        self._keyframe: Floats | None = None
        self._static: Floats = np.zeros((_ROWS, _COLUMNS), np.float32)  # shadows and window dirt
        self._plate_travel = 0.0  # since the keyframe
        self._travel = 0.0  # the same as the odometer has counted it
        self._is_by_pins = True  # pins have measured all of `_travel`
        self._gain = 1.0  # the pins' move for each pitch of the plates' move
        self._variance = Following.INITIAL_SIGMA_PITCHES**2  # of the move between two keyframes
        self._sample_count = 1

    def match_frame(
        self, close_up: CloseUp, middle_mm: Floats, axis: Floats, window: tuple[float, float]
    ) -> PlateMatch:
        """The run passes through `middle_mm` along `axis`, and shows in `window` from that point."""
        step_mm = axis * self._pitch_mm / SAMPLES_PER_PITCH
        corner_mm = middle_mm - (step_mm * _COLUMNS + step_mm[::-1] * (-1, 1) * _ROWS) / 2
        gray = close_up.sample_strip(corner_mm, step_mm, (_ROWS, _COLUMNS))
        start, stop = (round(_COLUMNS / 2 + end * SAMPLES_PER_PITCH) for end in window)
        columns = slice(max(start, 0), max(stop, 0))
        detail = _BLUR_ACROSS @ gray @ _BAND_PASS_ALONG
        if detail[:, columns].shape[1] < SAMPLES_PER_PITCH / 2:
            return PlateMatch(np.zeros_like(detail), np.zeros(0), np.zeros(0))
        # tanh limits the pins' and plates' edges, which repeat on every link.
        strip = np.tanh(detail / (np.abs(detail[:, columns]).mean() + 1e-3))
        if self._keyframe is None:
            return PlateMatch(strip, np.zeros(0), np.zeros(0))
        correlations = _correlate_strips(
            (self._keyframe - self._static)[:, columns], (strip - self._static)[:, columns]
        )
        shifts = (np.arange(len(correlations)) - len(correlations) // 2) / SAMPLES_PER_PITCH
        return PlateMatch(strip, (shifts - self._plate_travel) * self._gain, correlations)

    def compute_sigma(self, travel: float) -> float:
        """Returns the standard deviation of `travel`, if only the plates have measured it."""
        return math.sqrt(self._variance * math.ceil(abs(travel) / Following.KEYFRAME_PITCHES))

    def add_move(self, match: PlateMatch | None, move: float, is_by_pins: bool) -> None:
        """Accepts the frame of `match`, which the odometer takes to have moved by `move`."""
        if match is None or not len(match.moves):
            self._set_keyframe(match)
            return
        plate_move = match.find_move(move)
        self._plate_travel += math.nan if plate_move is None else plate_move / self._gain
        self._travel += move
        self._is_by_pins &= is_by_pins
        error = self._travel - self._gain * self._plate_travel
        agrees = abs(error) < Following.PIN_TOLERANCE_PITCHES
        if agrees and abs(self._travel) < Following.KEYFRAME_PITCHES:
            return
        if self._is_by_pins or not agrees:
            self.agreement_rate += (agrees - self.agreement_rate) / Following.LEARNING_WINDOW
        if self._is_by_pins and agrees:
            self._sample_count = min(self._sample_count + 1, Following.LEARNING_WINDOW)
            self._gain += error / self._plate_travel / self._sample_count
            self._variance += (error**2 - self._variance) / self._sample_count
        if abs(self._travel) > Following.PIN_TOLERANCE_PITCHES:
            self._static += (match.strip - self._static) / Following.LEARNING_WINDOW
        self._set_keyframe(match)

    def _set_keyframe(self, match: PlateMatch | None) -> None:
        self._keyframe = match.strip if match else None
        self._plate_travel = self._travel = 0.0
        self._is_by_pins = True


def _correlate_strips(before: Floats, after: Floats) -> Floats:
    """Returns the normalized correlation for each whole shift; the middle entry is for none."""
    length = before.shape[1]
    spectrum = np.fft.rfft(after, 2 * length) * np.fft.rfft(before, 2 * length).conj()
    products = np.roll(np.fft.irfft(spectrum.sum(0)), length - 1)[:-1]
    ones = np.ones(length)
    energies: Floats = np.correlate((after**2).sum(0), ones, "full")
    energies = energies * np.correlate(ones, (before**2).sum(0), "full")
    margin = round(Following.MIN_OVERLAP_PITCHES * SAMPLES_PER_PITCH) - 1
    return np.asarray(products / np.sqrt(energies + 1e-9))[margin:-margin]
