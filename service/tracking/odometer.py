"""Counts links from frame to frame, or reports that it cannot.

Pin positions give a move only modulo one pitch. Each whole number of pitches is therefore a
hypothesis, weighed by the links' descriptors, lengths and parities and by the motion model. A move
is counted only if one hypothesis dominates. Frames without a run are followed in the same way, by
a lone pin or by the plates.

All state is kept along one fixed axis. The counting direction is a sign, applied to the output.
"""

import math
from collections import deque
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from service.config.chain import Chain
from service.geometry.types import Floats, Ints
from service.tracking import matching
from service.tracking.background import BackgroundModel
from service.tracking.matching import LinkFeatures
from service.tracking.motion import MotionModel
from service.tracking.move_estimator import MoveEstimate, MoveEstimator
from service.tracking.observation import LoosePins, Observation
from service.tracking.parameters import Matching, Motion, Odometry
from service.tracking.static_pattern import Keyframe, StaticPatternFilter
from service.tracking.step import Move, Step
from service.tracking.view import RunView

_UNKNOWN_SIMILARITY = -9.0  # ranks below that of most pairs of different links


class _Fix(NamedTuple):
    """The latest frame that the odometer has followed."""

    frame_number: int
    timestamp_s: float | None
    position: float


class Odometer:
    def __init__(
        self, chain: Chain, axis: Floats, station: Floats, max_move_pitches: float | None
    ) -> None:
        """`axis` is a unit vector along the run and `station` a point, both in the plane.

        `max_move_pitches`, for one frame, replaces the top speed where frames have no timestamps.
        """
        self.sign = 1  # +1 or -1: counts rise along `sign * axis`
        self.recognition_rate = Matching.INITIAL_RECOGNITION_RATE  # between consecutive frames
        self.view = RunView(axis, station, chain.pitch_mm)
        self._chain = chain
        self._max_move_pitches = max_move_pitches
        self._estimator = MoveEstimator(self.view, chain.pitch_mm)
        self._motion = MotionModel()
        self._background = BackgroundModel()
        self._static_filter = StaticPatternFilter()
        self._previous: Step | None = None  # the latest frame with a run
        self._fix: _Fix | None = None
        self._frame_periods_s = deque[float](maxlen=Odometry.PERIOD_WINDOW)
        self._travel_pitches = 0.0
        self._travel_mm = 0.0
        self._travel_history = deque[tuple[float, float]]()  # time in seconds, `_travel_mm`
        self._speed: float | None = None  # pitches a frame; None unless the last move was counted
        self._top_speed = 0.0

    @property
    def travel_pitches(self) -> float:
        """The net counted travel, positive towards rising counts."""
        return self.sign * self._travel_pitches

    @property
    def speed_mm_s(self) -> float | None:
        """The recent speed, positive towards rising counts; None after an uncounted step."""
        if len(self._travel_history) < 2:
            return None
        start_s, start_mm = self._travel_history[0]
        end_s, end_mm = self._travel_history[-1]
        return self.sign * (end_mm - start_mm) / (end_s - start_s) if end_s > start_s else None

    def count_links(self, observation: Observation, clock_s: float, has_bolts: bool) -> Step:
        """Returns the step to `observation`. `clock_s` is used only for the speed."""
        view = self.view
        if observation.run.direction @ view.axis < 0:
            observation = observation.to_reversed()
        run = observation.run
        positions = view.add_run(observation)
        reach = self._compute_reach(observation)
        estimate = self._estimator.estimate_run_move(
            positions,
            run.pitch_offsets,
            observation.close_up,
            self._predict(observation),
            has_bolts,
        )
        first_count = int(estimate.counts[0])
        view_positions = np.interp(
            np.arange(run.pitch_offsets[-1]) + 0.5, run.pitch_offsets, positions
        )
        frame_number = abs(observation.frame_number)  # a warm-up negates it
        descriptors, has_background = self._background.subtract_background(
            observation.plates.descriptors, view_positions, first_count, frame_number
        )
        links = observation.to_features(descriptors, is_corrected=not view.is_short)
        whole_pitches = self._find_whole_pitches(observation, links, estimate, reach)
        first_count -= whole_pitches or 0
        self._background.add_links(
            observation.plates.descriptors, view_positions, first_count, frame_number
        )
        move = self._apply_move(observation, estimate, whole_pitches, reach, clock_s)
        step = self._previous = Step(
            **vars(move),
            observation=observation,
            links=links,
            has_background=has_background,
            is_counted=whole_pitches is not None,
            slope=view.compute_slope(run.direction),
        )
        if abs(self._speed or 0) < Odometry.MAX_SLOW_MOVE_PITCHES:
            view.add_move(estimate.move, run.direction)
        self._static_filter.add_frame(
            Keyframe(descriptors, float(view_positions[0]), step.position, step.frame_number),
            self._speed,
        )
        return step if self.sign > 0 else step.to_reversed()

    def follow_frame(self, frame: LoosePins, clock_s: float, has_bolts: bool) -> Move | None:
        """Returns the move to a frame without a run, or None if it is ambiguous.

        Such a frame never ends a count, since the next run may yet continue it.
        """
        if self._fix is None:
            return None
        estimate = self._estimator.estimate_loose_move(
            self.view.locate_pins(frame.pins), frame.close_up, self._predict(frame), has_bolts
        )
        if estimate is None:
            return None
        reach = self._compute_reach(frame)
        bound = Odometry.BEYOND_VIEW_PITCHES + round(abs(estimate.move))
        whole_pitches = np.arange(bound, -bound - 1, -1)
        moves = estimate.move + whole_pitches
        frame_count = frame.frame_number - self._fix.frame_number
        log_odds = self._weigh_moves(moves, estimate, frame_count, reach)
        best = matching.find_dominant(log_odds, Odometry.MIN_MARGIN_LOG_ODDS)
        if best is None or best == len(moves):
            return None
        self._motion.update_speeds(moves, log_odds[:-1], frame_count, reach)
        move = self._apply_move(frame, estimate, int(whole_pitches[best]), reach, clock_s)
        return move if self.sign > 0 else move.to_reversed()

    def warm_up(self, frames: list[Observation | LoosePins]) -> None:
        """Learns the background and the speed from frames that are about to be counted.

        They are processed backwards in time, so that the final state is that of the first frame.
        """
        for frame in reversed(frames):
            seconds = frame.timestamp_s and -frame.timestamp_s
            mirrored = replace(frame, frame_number=-frame.frame_number, timestamp_s=seconds)
            if isinstance(mirrored, Observation):
                self.count_links(mirrored, 0.0, has_bolts=False)
            else:
                self.follow_frame(mirrored, 0.0, has_bolts=False)
        assert self._previous is not None
        self._background.shift_counts(-int(self._previous.counts[0]))
        self._motion.speeds = -self._motion.speeds
        backward_speed = self._static_filter.proven_speed
        self._static_filter = StaticPatternFilter(backward_speed and -backward_speed)
        self._estimator.clear_trail()
        self._previous = self._fix = None
        self._travel_pitches = 0.0

    @property
    def _is_top_speed_known(self) -> bool:
        return abs(self._travel_pitches) > 1

    def _predict(self, frame: Observation | LoosePins) -> float | None:
        """Returns the move to `frame` at the previous speed, if that is known."""
        if self._fix is None or self._speed is None:
            return None
        return self._speed * (frame.frame_number - self._fix.frame_number)

    def _compute_reach(self, frame: Observation | LoosePins) -> float:
        """Returns the pitches that the top speed covers since the previous frame."""
        previous = self._fix
        if previous is None or (frame_count := frame.frame_number - previous.frame_number) <= 0:
            return math.inf
        if frame.max_move_pitches:
            return frame_count * frame.max_move_pitches
        max_speed_mm_s = self._chain.max_speed_mm_s
        if max_speed_mm_s is None or frame.timestamp_s is None or previous.timestamp_s is None:
            if self._max_move_pitches:
                return frame_count * self._max_move_pitches
            return self._assume_reach(frame_count)
        if (elapsed_s := frame.timestamp_s - previous.timestamp_s) < 0:
            return math.inf
        if self._speed is None or abs(self._speed) > Odometry.STATIONARY_PITCHES_PER_FRAME:
            self._frame_periods_s.append(elapsed_s / frame_count)
        # Frames that queued in a driver arrive closer together than they were exposed.
        elapsed_s = max(elapsed_s, frame_count * median(self._frame_periods_s))
        return max_speed_mm_s * elapsed_s / self._chain.pitch_mm

    def _assume_reach(self, frame_count: int) -> float:
        """A short view works only on a slow chain, so assume one until the plates contradict it."""
        if not self.view.is_short or self._estimator.is_contradicted:
            return math.inf
        speed = slow_move = Odometry.MAX_SLOW_MOVE_PITCHES
        if self._is_top_speed_known:
            speed = Odometry.TOP_SPEED_FACTOR * self._top_speed
            speed = min(max(speed, Odometry.MIN_TOP_SPEED_PITCHES_PER_FRAME), slow_move)
        return max(frame_count * speed, slow_move)

    def _weigh_moves(
        self, moves: Floats, estimate: MoveEstimate, frame_count: int, reach: float
    ) -> Floats:
        """Returns the log odds of `moves` and of any larger move, by the speed and the plates."""
        agility = 1.0
        if self.view.is_short:
            agility = Motion.MIN_AGILITY
        elif frame_count == 1 and self._is_top_speed_known:
            agility = min(max(self._top_speed, Motion.MIN_AGILITY), 1)
        log_odds = self._motion.compute_log_prior(moves, frame_count, reach, agility)
        if estimate.match:
            must_overlap = frame_count == 1 and reach < 1
            log_odds += estimate.match.compute_log_odds(np.append(moves, np.inf), must_overlap)
        return log_odds

    def _find_whole_pitches(
        self, observation: Observation, links: LinkFeatures, estimate: MoveEstimate, reach: float
    ) -> int | None:
        """Returns the whole pitches to add to the move of `estimate`; None if they are ambiguous."""
        if (previous := self._previous) is None or self._fix is None:
            return None
        # Hypothesis `shift` puts the first of `links` on entry `shift` of `known`.
        first_row = int(estimate.counts[0] - previous.counts[0])
        padding = len(links) + Odometry.BEYOND_VIEW_PITCHES
        padding += max(-first_row - 1, first_row - len(previous.links), 0)
        known = previous.links.pad_ends(padding)
        shifts = np.arange(len(known) - len(links) + 1)
        whole_pitches = first_row + padding - shifts
        moves = estimate.move + whole_pitches
        frame_count = observation.frame_number - self._fix.frame_number

        similarity = matching.compute_similarity(links.descriptors, known.descriptors)
        similarity = matching.get_diagonals(similarity)
        similarity = self._static_filter.mask_similarity(
            similarity,
            moves + previous.position - self._fix.position,
            observation.frame_number - previous.frame_number,
        )
        evidence = self._compute_evidence(links, known, similarity)
        # The outer score of a lone link often has the wrong sign.
        if self._chain.kind == "roller" and not self.view.is_short:
            previous_plates = previous.observation.plates
            agreement = observation.plates.even_outer_score * previous_plates.even_outer_score
            limit = Odometry.MAX_OUTERNESS_LOG_ODDS
            same_parity = min(max(Odometry.OUTERNESS_SLOPE_LOG_ODDS * agreement, -limit), limit)
            evidence += same_parity * (1 - 2 * ((shifts - padding) % 2))

        # The last entry is any move past the view. Like the first two, it has no links in common.
        log_odds = self._weigh_moves(moves, estimate, frame_count, reach)
        log_odds[:-1] += evidence
        log_odds[-1] += evidence[:2].max()
        self._motion.update_speeds(moves, log_odds[:-1], frame_count, reach)
        best = matching.find_dominant(log_odds, Odometry.MIN_MARGIN_LOG_ODDS)
        is_counted = best is not None and best < len(moves)
        if not is_counted:  # the most similar move still shows whether descriptors are distinct
            best = int(np.nan_to_num(similarity, nan=_UNKNOWN_SIMILARITY).max(0).argmax())
        self.recognition_rate = matching.update_recognition_rate(
            self.recognition_rate, similarity[:, best], Odometry.RECOGNITION_WINDOW
        )
        return int(whole_pitches[best]) if is_counted else None

    def _compute_evidence(
        self, links: LinkFeatures, known: LinkFeatures, similarity: Floats
    ) -> Floats:
        """Returns the log odds of each shift from lengths and (links, shifts) `similarity`."""
        link_log_odds, parity_log_odds = matching.compute_length_log_odds(
            links, known, Matching.INITIAL_REPEATABILITY_SIGMAS, self._chain.pitch_mm
        )
        rows = np.arange(len(links))[:, None]
        by_parity = parity_log_odds[rows, (rows + np.arange(similarity.shape[1])) % 2].sum(0)
        by_length = matching.get_diagonals(link_log_odds).sum(0) - by_parity
        if not _has_distinct_lengths(links):
            # Small errors of the lens and the light are fixed in the view, and would favour no move.
            by_length = np.minimum(by_length, 0)
        by_descriptor = matching.compute_descriptor_log_odds(similarity, self.recognition_rate)
        by_link = _subtract_noise(by_descriptor.sum(0) + by_length)
        return by_link + _subtract_noise(by_parity - by_parity.max())

    def _apply_move(
        self,
        frame: Observation | LoosePins,
        estimate: MoveEstimate,
        whole_pitches: int | None,
        reach: float,
        clock_s: float,
    ) -> Move:
        """`whole_pitches` is added to the move of `estimate`. None starts a new count."""
        counts: Ints = estimate.counts - (whole_pitches or 0)
        distance, position, spans = self._estimator.apply_move(estimate, whole_pitches)
        history = self._travel_history
        move = 0.0
        if self._fix and whole_pitches is not None:
            move = self._fix.position - position
            self._travel_pitches += move
            self._travel_mm += distance * self._chain.pitch_mm
            self._speed = distance / max(frame.frame_number - self._fix.frame_number, 1)
            self._top_speed = max(self._top_speed, abs(self._speed))
        else:
            history.clear()
            self._speed = None
        history.append((clock_s, self._travel_mm))
        while len(history) > 2:
            pitches = abs(self._travel_mm - history[0][1]) / self._chain.pitch_mm
            is_creeping = pitches < Odometry.MIN_SPEED_WINDOW_PITCHES
            if clock_s - history[1][0] <= Odometry.SPEED_WINDOW_S[is_creeping]:
                break
            history.popleft()
        self._fix = _Fix(frame.frame_number, frame.timestamp_s, position)
        return Move(frame.frame_number, counts, position, move, reach, self.view.is_short, spans)


def _has_distinct_lengths(links: LinkFeatures) -> bool:
    """Returns whether some neighbours of the same parity differ by more than their uncertainty."""
    differences_mm = np.abs(links.mm[2:] - links.mm[:-2])
    u_mm = np.hypot(links.u_mm[2:], links.u_mm[:-2])
    return bool((differences_mm > u_mm).any())


def _subtract_noise(log_odds: Floats) -> Floats:
    return log_odds - matching.clamp_values(log_odds, *Odometry.NOISE_RANGE_LOG_ODDS)
