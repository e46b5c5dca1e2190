"""Distributes a track's frames over the open passes of its links, and closes them."""

import math
from collections import defaultdict, deque

import numpy as np

from service.config.chain import Chain
from service.geometry.kinks import MAX_BEND_PITCHES
from service.geometry.plates import CONFIDENT_OUTER_SCORE
from service.geometry.spans import estimate_longest_link
from service.geometry.types import COVERAGE_FACTOR
from service.tracking.parameters import Appearance, Matching, Passing, Scaling
from service.tracking.passes import Length, Pass, Quality, Reading
from service.tracking.scale_filter import ScaleFilter
from service.tracking.step import Move, Step

_SPAN_SAMPLES = 2  # the frames that have shown the new pin of a span when it is reported


class PassAccumulator:
    """The open passes of one track."""

    def __init__(self, chain: Chain, scale_filter: ScaleFilter) -> None:
        """`scale_filter` serves a roller chain in a short view, and outlives the track."""
        self.readings: dict[int, Reading] = {}  # by count
        self._chain = chain
        self._passes = defaultdict[int, Pass](Pass)
        self._view_start = math.inf  # the range of the view positions at which pins were seen
        self._view_end = -math.inf
        self._corrections_pct = deque[float](maxlen=Passing.SCALE_WINDOW)  # of recent frames
        self._scale_filter = scale_filter
        scale_filter.start_track()
        self._filtered_position = math.inf
        self._repeated_frame_count = 0  # at that position
        self._unscaled_u_mm = 0.0  # of an offset chain's link
        self._frame_scale = 1.0  # the compensation of an offset chain's view
        self._rises_mm: dict[int, float] = {}  # by count, across the run from pin to pin

    def add_step(self, step: Step) -> list[int]:
        """Adds a frame with a run. Returns the counts of the links whose readings changed."""
        changed = self.add_move(step)
        bin_index = _to_bin(step)
        if step.observation.spacings is None:
            if step.observation.run.bend_pitches > MAX_BEND_PITCHES:
                for count in step.link_counts:
                    self._passes[count].bent_bins.add(bin_index)
            return changed
        self._add_pins(step, bin_index)
        is_filtered = step.is_short_view and self._chain.kind == "roller"
        if is_filtered and self._is_repeated(step):
            return changed
        lengths = self._filter_lengths(step) if is_filtered else self._get_lengths(step)
        accepted = self._add_lengths(step, lengths)
        if step.is_short_view:  # a frame also corrects the scale and the lift of earlier links
            for count in step.link_counts:
                self._passes[count].slopes[bin_index] = step.slope
                self._rises_mm[count] = self._passes[count].compute_slope() * self._chain.pitch_mm
            accepted = sorted({*accepted, *self.readings})
        self._update_readings(accepted)
        return changed + accepted

    def add_move(self, move: Move) -> list[int]:
        """Adds the pins and spans of any frame. Returns the counts whose readings changed."""
        counts: list[int] = move.counts.tolist()
        for count in counts:
            self._passes[count].is_pin_seen = True
            self._view_start = min(self._view_start, count - move.position)
            self._view_end = max(self._view_end, count - move.position)
        if not move.is_short_view:
            return []
        changed = []
        first = math.ceil(move.position + self._view_start)
        for count in range(first, math.floor(move.position + self._view_end) + 1):
            if not self._passes[count].is_pin_seen:
                self._passes[count].pin_absent_bins.add(_to_bin(move))
                changed += [count] * (count in self.readings)
        for span in move.spans:
            length = self._scale_span(move, span.pitches, span.sigma_pitches)
            parity = self._scale_filter.outer_parity
            outer_parities = set() if parity is None else {parity}
            for count in span.counts:
                part = self._split_span(span.counts, count, length, outer_parities)
                if self._add_length(move, count, part, _SPAN_SAMPLES):
                    if not self._passes[count].brightness:
                        self._passes[count].frame_number = move.frame_number
                    changed.append(count)
        self._update_readings(changed)
        return changed

    def close_passes(self, position: float | None) -> tuple[list[Reading], dict[int, bool]]:
        """Closes the passes that are out of view at the station `position`; all if it is None.

        Returns their readings, and by count whether the run was mostly bent during the pass.
        """
        if position is None:
            self._scale_filter.tie_outer_links([])
            self._update_readings(list(self.readings))
        counts = [
            count
            for count in self._passes
            if position is None
            or not position + self._view_start - 1 <= count <= position + self._view_end
        ]
        is_bent = {}
        for count in counts:
            link = self._passes.pop(count)
            self._scale_filter.remove_link(count)
            bent_count = len(link.bent_bins)
            if bent_count + len(link.brightness) >= Passing.MIN_RELIABLE_BINS:
                is_bent[count] = bent_count >= max(len(link.brightness), Passing.MIN_RELIABLE_BINS)
        self._rises_mm = {
            count: rise_mm
            for count, rise_mm in self._rises_mm.items()
            if not self._passes.keys().isdisjoint(range(count - 2, count + 3))
        }
        return [self.readings.pop(count) for count in counts if count in self.readings], is_bent

    def _add_pins(self, step: Step, bin_index: int) -> None:
        run = step.observation.run
        counts = step.counts.tolist()
        # A lifted pin at an end is not part of the run.
        for count, lift_mm in zip(counts[1:-1], run.lift_mm[1:-1].tolist(), strict=True):
            self._passes[count].lifts_mm[bin_index] = lift_mm
        # A detection that is too uncertain to measure still shows that its pin is present.
        for count in np.interp(
            step.observation.detections_along_mm, run.along_mm, step.counts
        ).tolist():
            if counts[0] < count < counts[-1]:
                is_at_pin = abs(count - round(count)) < Passing.PIN_TOLERANCE_PITCHES
                self._passes[round(count)].is_pin_seen |= is_at_pin

    def _get_lengths(self, step: Step) -> list[Length]:
        """Returns the frame's spacings, as its own outer links scale them."""
        spacings = step.observation.spacings
        assert spacings is not None
        quality = Quality.UNCORRECTED
        if spacings.correction_pct is not None:
            quality = Quality.CORRECTED
            self._corrections_pct.append(spacings.correction_pct)
        self._unscaled_u_mm = float(spacings.u_mm.min())
        along_mm = step.observation.run.along_mm
        self._frame_scale = float(spacings.mm.sum() / (along_mm[-1] - along_mm[0]))
        noise_u_mm = spacings.u_mm / spacings.scatter_ratio
        lengths = zip(spacings.mm.tolist(), noise_u_mm.tolist(), strict=True)
        return [Length(mm, u_mm, quality, spacings.correction_pct) for mm, u_mm in lengths]

    def _is_repeated(self, step: Step) -> bool:
        """A chain at rest repeats one error, and may be slack, which is no change of scale."""
        self._repeated_frame_count += 1
        if abs(step.position - self._filtered_position) > Scaling.MIN_TRAVEL_PITCHES:
            self._filtered_position = step.position
            self._repeated_frame_count = 0
        return self._repeated_frame_count >= Scaling.MAX_REPEATED_FRAMES

    def _filter_lengths(self, step: Step) -> list[Length]:
        """Returns the frame's spacings, as the scale filter corrects them."""
        observation = step.observation
        run = observation.run
        pitch_mm = self._chain.pitch_mm
        counts: list[int] = step.counts.tolist()
        sigmas = np.hypot(run.sigmas_mm[1:], run.sigmas_mm[:-1]) / pitch_mm
        spacings = zip((np.diff(run.along_mm) / pitch_mm).tolist(), sigmas.tolist(), strict=True)
        self._scale_filter.advance_time(step.frame_number)
        lengths = []
        for index, (pitches, sigma) in enumerate(spacings):
            count = counts[index]
            if counts[index + 1] > count + 1:
                lengths.append(self._scale_span(step, pitches, sigma))
                continue
            outerness = float(observation.plates.outer_scores[count - counts[0]])
            outlier_pct = self._scale_filter.add_length(
                count, 100 * pitches - 100, 100 * sigma, outerness
            )
            mm = pitch_mm * (1 + outlier_pct / 100)
            lengths.append(Length(mm, COVERAGE_FACTOR * sigma * pitch_mm, Quality.FILTERED))
        self._scale_filter.tie_outer_links(counts[:-1])
        return lengths

    def _scale_span(self, move: Move, pitches: float, sigma_pitches: float) -> Length:
        """Returns a distance that the scale filter does not track, at the present scale."""
        mm = pitches * self._chain.pitch_mm
        u_mm = COVERAGE_FACTOR * sigma_pitches * self._chain.pitch_mm
        if self._chain.kind == "offset":
            u_mm = math.hypot(u_mm, self._unscaled_u_mm)
            return Length(mm * self._frame_scale, u_mm, Quality.FOLLOWED)
        self._scale_filter.advance_time(move.frame_number)
        scale = self._scale_filter.get_scale()
        u_mm = math.hypot(u_mm, COVERAGE_FACTOR * scale.sigma_pct / 100 * mm)
        return Length(mm / (1 + scale.pct / 100), u_mm, Quality.FOLLOWED, scale.correction_pct)

    def _add_lengths(self, step: Step, lengths: list[Length]) -> list[int]:
        """Adds a frame's spacings and plates. Returns the counts whose lengths were accepted."""
        observation = step.observation
        counts: list[int] = step.counts.tolist()
        bin_index = _to_bin(step)
        accepted = []
        for index, length in enumerate(lengths):
            span = range(counts[index], counts[index + 1])
            outer_parities = _find_outer_parities(step, span) if len(span) > 1 else set()
            for count in span:
                link = self._passes[count]
                if count > span.start:
                    link.pin_absent_bins.add(bin_index)
                part = self._split_span(span, count, length, outer_parities)
                if not self._add_length(step, count, part):
                    continue
                row = count - counts[0]
                link.brightness[bin_index] = float(observation.plates.log_brightness[row])
                link.outerness[bin_index] = float(observation.plates.outer_scores[row])
                has_background = bool(step.has_background[row])
                link.add_descriptor(bin_index, step.links.descriptors[row], has_background)
                link.frame_number = step.frame_number
                link.spacing_index = observation.to_result_index(index)
                accepted.append(count)
        return accepted

    def _add_length(self, move: Move, count: int, length: Length, sample_count: int = 1) -> bool:
        pitch_mm = self._chain.pitch_mm
        mm = length.mm
        if length.quality == Quality.FILTERED:
            mm += self._scale_filter.get_length(count).pct / 100 * pitch_mm
        current_mm = self.readings[count].mm if count in self.readings else math.inf
        agrees = abs(current_mm - mm) < Passing.AGREEMENT_PITCHES * pitch_mm
        length = length._replace(u_mm=max(length.u_mm, Matching.MIN_U_PITCHES * pitch_mm))
        return self._passes[count].add_length(_to_bin(move), length, agrees, sample_count)

    def _update_readings(self, counts: list[int]) -> None:
        pitch_mm = self._chain.pitch_mm
        full_bin_count = (self._view_end - self._view_start - 1) * Appearance.BINS_PER_PITCH
        for count in counts:
            link = self._passes[count]
            mm, u_mm, _, correction_pct = link.combine_lengths()
            if link.quality == Quality.FILTERED:
                pct, sigma_pct, correction_pct = self._scale_filter.get_length(count)
                mm += pct / 100 * pitch_mm
                u_mm = math.hypot(u_mm, COVERAGE_FACTOR * sigma_pct / 100 * pitch_mm)
            elif correction_pct is None and self._corrections_pct:
                correction_pct = sum(self._corrections_pct) / len(self._corrections_pct)
                mm *= 1 + correction_pct / 100
            length = Length(mm, u_mm, link.quality, correction_pct)
            lift_mm = self._compute_lift_mm(count)
            self.readings[count] = link.to_reading(count, length, lift_mm, full_bin_count)

    def _compute_lift_mm(self, count: int) -> float:
        """Returns by how much the links rise before pin `count` and fall after it, or the reverse.

        It finds one or two lifted pins where no frame has enough others to define a line.
        """
        if not self._rises_mm:
            return 0.0
        second_before, before, after, second_after = (
            self._rises_mm.get(count + step, 0.0) for step in (-2, -1, 0, 1)
        )
        return max(
            min(
                max(sign * before, sign * (before + second_before)),
                max(-sign * after, -sign * (after + second_after)),
            )
            for sign in (1, -1)
        )

    def _split_span(
        self, span: range, count: int, length: Length, outer_parities: set[int]
    ) -> Length:
        """Returns link `count`'s part of the `length` of a `span` whose inner pins are hidden.

        Outer links do not wear, so they get the nominal pitch. The others share the rest equally,
        unless it is clearly more than their neighbours have. The first of them then gets the whole
        excess, so that one worn joint is not averaged away.
        """
        if len(span) == 1:
            return length
        pitch_mm = self._chain.pitch_mm
        part = length._replace(quality=Quality.FOLLOWED + 1 - len(span))
        if self._chain.kind == "roller" and len(outer_parities) != 1:
            mean_mm = length.mm / len(span)
            return part._replace(mm=mean_mm, u_mm=math.hypot(length.u_mm, mean_mm - pitch_mm))
        wearing = [other for other in span if other % 2 not in outer_parities]
        if count not in wearing:
            return part._replace(mm=pitch_mm)
        wearing_mm = length.mm - pitch_mm * (len(span) - len(wearing))
        mean_mm = wearing_mm / len(wearing)
        neighbours = self.readings.get(wearing[0] - 2), self.readings.get(wearing[-1] + 2)
        typical_mm = min(
            (link.mm for link in neighbours if link and link.is_direct), default=mean_mm
        )
        longest_mm = float(estimate_longest_link(wearing_mm, len(wearing), typical_mm))
        if longest_mm - typical_mm < Passing.MIN_EXCESS_PITCHES * pitch_mm:
            return part._replace(mm=mean_mm)
        return part._replace(mm=longest_mm if count == wearing[0] else typical_mm)


def _to_bin(move: Move) -> int:
    return math.floor(move.position * Appearance.BINS_PER_PITCH)


def _find_outer_parities(step: Step, span: range) -> set[int]:
    """Returns the parities of the counts of the outer links in `span`; none if that is unknown.

    The span's own plates take precedence, since a cranked link swaps the parity within a frame.
    """
    assert step.observation.spacings is not None
    frame_parities = set((step.counts[:-1][step.observation.spacings.outer] % 2).tolist())
    counts = np.array(span)
    outerness = step.observation.plates.outer_scores[counts - step.counts[0]]
    even_outerness = outerness * (1 - counts % 2 * 2)
    if frame_parities and even_outerness.min() >= CONFIDENT_OUTER_SCORE:
        return {0}
    if frame_parities and even_outerness.max() <= -CONFIDENT_OUTER_SCORE:
        return {1}
    return frame_parities
