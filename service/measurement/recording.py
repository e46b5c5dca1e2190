"""Tracks the links of a recording, through the pipeline that a running line uses."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple

from service.alarms.lifecycle import AlarmManager
from service.errors import ConflictError
from service.geometry.plates import create_wrong_kind_problem, is_mostly_another_kind
from service.geometry.problems import Problem, ProblemKind
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import PREVIEW_FRAME_COUNT, InspectionPipeline
from service.inspection.state import InspectionState
from service.measurement.frame import MeasuredFrame
from service.measurement.results import Measurement
from service.rules.conditions import Condition
from service.rules.frame_summary import FrameSummary
from service.tracking.chain_map import LinkValues
from service.tracking.passes import Reading
from service.tracking.survey import (
    combine_passes,
    has_repeating_lengths,
)
from service.tracking.tracker import MAX_SLOW_MOVE_PITCHES, MAX_UNCOUNTED_SHARE
from service.tracking.update import LinkKey, TrackUpdate

_MAX_TWO_RUNS_SHARE = 0.1  # of the frames
_PROOF_FRAMES = 200  # of counting with few breaks, after which a slow chain need not be assumed
_MAX_PROOF_BREAKS = 9
_FAST_MOVE_PITCHES = 1.5  # one such move between frames rules out a slow chain
_KNOWN_PARITY_SHARE = 0.9
# In most frames. Errors of a few sigmas, and the miscounts that come with them, then pass for damage.
_MAX_PIN_SIGMA_PITCHES = 0.006
_MAX_PASSES = 12  # of a link; more add nothing, since they share the dirt on its pins
_ENOUGH_PASSES = 4  # of every link, after which a hand-held video need not be read further
_WIDE_VIEW_ADVICE = "so that each has three pins in common with the one before"
_SHORT_VIEW_ADVICE = f"so that the chain moves under {MAX_SLOW_MOVE_PITCHES:.1f} pitch a frame"
_WALL_TIME = datetime.fromtimestamp(0, UTC)  # a survey's alarms are not dated


class LinkView(NamedTuple):
    """A frame that shows a link, as its spacing number `spacing`."""

    result: Measurement
    spacing: int
    frame: int
    seconds: float | None
    penalty: float  # least in the middle of the image, with both pins visible


class TrackedRecording(NamedTuple):
    """Lengths are relative to the outer links, if the chain has any. Keys are link numbers."""

    values: LinkValues
    passes: dict[int, list[Reading]]
    views: dict[int, LinkView]
    is_closed: bool  # the links are those of a whole lap
    conditions: list[Condition]
    mean_move_pitches: float  # between two frames, in either direction
    notes: list[str]
    uncounted_share: float  # of the moves
    has_clear_pins: bool  # else single links cannot be judged, and `conditions` is empty


class _LinkCollector:
    """Runs a recording through one pipeline, and collects every pass of each link."""

    def __init__(self, config: InspectionConfig, max_move_pitches: float | None) -> None:
        config = replace(config, max_move_pitches=max_move_pitches, can_close_findings=False)
        self.pipeline = InspectionPipeline(config, InspectionState(), AlarmManager([], 1))
        self.tracker = self.pipeline.tracker
        self.passes = defaultdict[LinkKey, list[Reading]](list)
        self.views = dict[LinkKey, LinkView]()
        self.problems = defaultdict[ProblemKind, list[Problem]](list)  # of the unmeasured frames
        self.frame_count = self.break_count = 0  # among the frames that show the run
        self.followed_count = 0  # frames without a run whose move is known
        self.unclear_count = 0  # of `frame_count`, the frames whose pins are imprecise
        self.longest_move_pitches = 0.0
        self.travel_pitches = 0.0
        self.was_ambiguous = self.is_proven = self.is_short_view = False

    def add_frame(self, result: Measurement, frame: FrameSummary) -> None:
        outcome = self.pipeline.process_frame(frame, self.frame_count, _WALL_TIME)
        frame = outcome.frame or frame
        self._collect_passes(update := outcome.update)
        if frame.problem and not (frame.observation and frame.observation.spacings):
            self.problems[frame.problem.kind].append(frame.problem)
        self.travel_pitches += abs(update.move_pitches)
        self.followed_count += update.is_followed
        if frame.observation:
            self._collect_views(result, update)
            self.frame_count += 1
            self.break_count += update.is_uncounted
            sigma_mm = median(frame.observation.run.sigmas_mm.tolist())
            self.unclear_count += sigma_mm > _MAX_PIN_SIGMA_PITCHES * self.tracker.chain.pitch_mm
            self.longest_move_pitches = max(self.longest_move_pitches, abs(update.move_pitches))
            self.is_short_view = self.tracker.is_short_view
            self.was_ambiguous |= self.tracker.is_ambiguous
            if self.frame_count == _PROOF_FRAMES:
                self.is_proven = self.break_count <= _MAX_PROOF_BREAKS

    def close_passes(self) -> None:
        self.tracker.end_count()
        self._collect_passes(self.pipeline.process_frame(None, self.frame_count, _WALL_TIME).update)

    @property
    def move_count(self) -> int:
        return self.frame_count + self.followed_count

    @property
    def has_kept_count(self) -> bool:
        return self.break_count <= MAX_UNCOUNTED_SHARE * self.move_count

    @property
    def has_clear_pins(self) -> bool:
        return self.unclear_count <= self.frame_count / 2

    @property
    def has_enough_passes(self) -> bool:
        """Whether the loop has closed, and more laps would change nothing."""
        link_ids = self.tracker.chain_map.ids.tolist()
        if not (link_ids and self.has_kept_count and self.has_clear_pins):
            return False
        return all(len(self.passes.get(key, ())) >= _ENOUGH_PASSES for key in link_ids)

    def get_keys_by_number(self) -> dict[int, LinkKey]:
        """If the loop has not closed, returns the links of the longest unbroken count."""
        if len(self.tracker.chain_map):
            ids = enumerate(self.tracker.chain_map.ids.tolist())
            return {number: key for number, key in ids if key in self.passes}
        keys = [key for key in self.passes if isinstance(key, tuple)]
        longest = Counter(track for track, _ in keys).most_common(1)[0][0]
        counts = [count for track, count in keys if track == longest]
        first = min(counts)
        return {count - first: (longest, count) for count in counts}

    def _collect_passes(self, update: TrackUpdate) -> None:
        for key, reading in update.closed_passes:
            passes = self.passes[key]
            passes.append(reading)
            if len(passes) > _MAX_PASSES:
                passes.remove(min(passes[1:-1], key=lambda other: other.sample_count))
        for old, new in update.key_changes:
            if old in self.passes:
                self.passes[new] += self.passes.pop(old)
            if old in self.views:
                self.views.setdefault(new, self.views.pop(old))

    def _collect_views(self, result: Measurement, update: TrackUpdate) -> None:
        if (seen := update.observation) is None or update.counts is None or not seen.spacings:
            return
        for row, (start, end) in enumerate(itertools.pairwise(update.counts.tolist())):
            penalty = abs(row + 1 - len(update.counts) / 2) + 100 * (end - start - 1)
            for key in map(self.tracker.get_key, range(start, end)):
                if key not in self.views or penalty < self.views[key].penalty:
                    spacing = seen.to_result_index(row)
                    self.views[key] = LinkView(
                        result, spacing, seen.frame_number, seen.timestamp_s, penalty
                    )


def track_recording(
    frames: Iterable[MeasuredFrame],
    config: InspectionConfig,
    stop_frames: Callable[[], None] | None = None,
) -> TrackedRecording:
    """Returns the links of the recording, or raises `ConflictError`.

    `stop_frames` is called once further `frames` would add nothing, unless the chain changes.
    """
    collector, notes = _count_links(frames, config, stop_frames)
    keys = collector.get_keys_by_number()
    link_count = len(collector.tracker.chain_map)
    passes = {number: collector.passes[key] for number, key in keys.items()}
    mismatch = f"the chain does not repeat after {link_count} links"
    if found_count := collector.tracker.mismatched_link_count:
        raise ConflictError(f"{mismatch}, but after {found_count}: correct chain.links")
    if collector.was_ambiguous or (link_count and not has_repeating_lengths(passes)):
        raise ConflictError(f"{mismatch}: check chain.links")
    return TrackedRecording(
        combine_passes(passes, link_count or max(passes) + 1),
        passes,
        {number: collector.views[key] for number, key in keys.items() if key in collector.views},
        bool(link_count),
        collector.pipeline.get_survey_conditions() if collector.has_clear_pins else [],
        collector.travel_pitches / collector.move_count,
        notes,
        collector.break_count / collector.move_count,
        collector.has_clear_pins,
    )


def _count_links(
    frames: Iterable[MeasuredFrame],
    config: InspectionConfig,
    stop_frames: Callable[[], None] | None,
) -> tuple[_LinkCollector, list[str]]:
    """Returns the collector whose count held, and notes on the recording.

    Where the links cannot be told apart, only the assumption of a slow chain keeps the count. So a
    second collector makes that assumption until the first has proved that it is not needed.
    """
    first_frames = list(itertools.islice(frames := iter(frames), PREVIEW_FRAME_COUNT))
    parities = [f.observation.plates.outer_parity for _, f in first_frames if f.observation]
    # Telling outer links from inner ones doubles the move that can be followed.
    is_parity_known = len(parities) - parities.count(None) > _KNOWN_PARITY_SHARE * len(parities)
    slow_move_pitches = MAX_SLOW_MOVE_PITCHES * (2 if is_parity_known else 1)
    free = _LinkCollector(config, None)
    slow = _LinkCollector(config, slow_move_pitches)
    free.pipeline.prepare_for_recording([frame for _, frame in first_frames])
    chain_kinds = Counter[str | None]()
    two_runs_problems = []
    for result, frame in itertools.chain(first_frames, frames):
        chain_kinds[frame.observation.plates.kind if frame.observation else None] += 1
        two_runs_problems += [frame.problem] * frame.has_two_runs
        free.add_frame(result, frame)
        if not free.is_proven:
            slow.add_frame(result, frame)
        if stop_frames and free.has_enough_passes:
            stop_frames()
    is_free = (
        free.has_kept_count or free.is_proven or free.longest_move_pitches > _FAST_MOVE_PITCHES
    )
    collector = free if is_free else slow
    collector.close_passes()

    problems = sorted(collector.problems.values(), key=len, reverse=True)
    if is_mostly_another_kind(chain_kinds, config.chain.kind):
        raise ConflictError(str(create_wrong_kind_problem(config.chain.kind)))
    if len(two_runs_problems) > _MAX_TWO_RUNS_SHARE * chain_kinds.total():
        raise ConflictError(str(two_runs_problems[0]))
    if not collector.passes:
        raise ConflictError(f"no frame could be measured: {problems[0][0] if problems else ''}")
    if not collector.has_kept_count:
        raise ConflictError(
            "the frames are too far apart to follow the links: record more of them a second, "
            + (_SHORT_VIEW_ADVICE if collector.is_short_view else _WIDE_VIEW_ADVICE)
        )
    notes = []
    if problems:
        examples = "; ".join(f"{group[0]} ({len(group)})" for group in problems[:3])
        invalid_count = sum(map(len, problems))
        notes.append(f"{invalid_count} of {chain_kinds.total()} frames were not valid: {examples}")
    if not is_free:
        notes.append(
            f"the links look alike, so the chain was taken to move under {slow_move_pitches:.1f} pitch a frame"
        )
    if collector.break_count:
        note = f"{collector.break_count} of {collector.move_count} moves could not be counted"
        if not len(collector.tracker.chain_map):
            note += "; only the longest count is listed, and it may hold some links twice"
        notes.append(note)
    return collector, notes
