"""Prevents a pattern that is fixed in the image from being taken for a chain that hardly moves.

Shadows, dirt on the window and what `BackgroundModel` leaves make two links the more similar the
nearer their view positions are, which favours the smallest move. A link's own marks match at one
move and not at the smaller ones. So descriptors may support a small move only at a speed at which
marks have been seen to travel, which a comparison with an earlier keyframe establishes.
"""

from typing import NamedTuple

import numpy as np

from service.geometry.types import Bools, Floats
from service.tracking import matching
from service.tracking.parameters import Appearance, Matching


class Keyframe(NamedTuple):
    descriptors: Floats
    first_view_position: float  # of the first link
    station_position: float  # the count at the station, with its fraction
    frame_number: int


class StaticPatternFilter:
    """Speeds are in pitches a frame."""

    def __init__(self, proven_speed: float | None = None) -> None:
        self.proven_speed = proven_speed
        self._previous_estimate = np.nan
        self._keyframe: Keyframe | None = None

    def mask_similarity(self, similarity: Floats, moves: Floats, frame_count: int) -> Floats:
        """Returns (links, moves) `similarity`, with NaN for matches that a static pattern explains."""
        is_suspect = _find_static_moves(similarity, moves)
        if self.proven_speed is not None:
            deviations = np.abs(moves / max(frame_count, 1) - self.proven_speed)
            is_suspect &= deviations > Appearance.PROVEN_SPEED_PITCHES_PER_FRAME
        return np.where(is_suspect & (similarity > 0), np.nan, similarity)

    def add_frame(self, frame: Keyframe, counted_speed: float | None) -> None:
        """Updates the proven speed. `counted_speed` is None if the frame could not be counted."""
        keyframe = self._keyframe
        if counted_speed is not None and self.proven_speed is not None:
            self.proven_speed = counted_speed
            keyframe = None
        elif keyframe and frame.frame_number > keyframe.frame_number:
            # On a short loop, a whole lap can produce one false estimate, but not two in a row.
            speed = _estimate_speed(keyframe, frame)
            if abs(speed - self._previous_estimate) < Appearance.SPEED_AGREEMENT_PITCHES_PER_FRAME:
                self.proven_speed = speed
            self._previous_estimate = speed
        if (
            keyframe is None
            or abs(frame.station_position - keyframe.station_position) > Appearance.KEYFRAME_PITCHES
            or frame.frame_number > keyframe.frame_number + Appearance.KEYFRAME_FRAMES
        ):
            self._keyframe = frame


def _find_static_moves(similarity: Floats, moves: Floats) -> Bools:
    """Marks the moves that do not match clearly better than the smallest move of their parity."""
    is_known = ~np.isnan(similarity)
    means = similarity.sum(0, where=is_known) / np.maximum(is_known.sum(0), 1)
    is_static = np.zeros(len(moves), bool)
    for parity in slice(0, None, 2), slice(1, None, 2):
        smallest_move_mean = means[parity][np.abs(moves[parity]).argmin()]
        is_static[parity] = means[parity] < smallest_move_mean + Appearance.STATIC_MARGIN_LOG_ODDS
    return is_static


def _estimate_speed(keyframe: Keyframe, frame: Keyframe) -> float:
    """Returns the speed at which the descriptors have travelled; NaN unless they clearly have."""
    link_count = len(frame.descriptors)
    known = matching.pad_descriptors(keyframe.descriptors, link_count)
    similarity = matching.get_diagonals(matching.compute_similarity(frame.descriptors, known))
    largest_move = frame.first_view_position - keyframe.first_view_position + link_count
    moves = largest_move - np.arange(similarity.shape[1])
    rate = Matching.ASSUMED_RECOGNITION_RATE
    log_odds = matching.compute_descriptor_log_odds(similarity, rate).sum(0)
    log_odds[_find_static_moves(similarity, moves)] = 0
    if log_odds.max() <= Appearance.TRAVEL_LOG_ODDS:
        return np.nan
    return float(moves[log_odds.argmax()]) / (frame.frame_number - keyframe.frame_number)
