"""Combines the frames of each link's pass through the view into one reading.

Frames from one view position repeat one error. Samples are therefore grouped into bins by the
chain's position, and each bin counts once, so a stationary chain gains no false precision.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from enum import IntEnum
from statistics import median
from typing import NamedTuple

import numpy as np

from service.geometry.plates import DESCRIPTOR_SIZE
from service.geometry.types import COVERAGE_FACTOR, Floats
from service.tracking.parameters import Identification, Passing

_SIGMA_PER_MAD = 1.48  # of a normal distribution; MAD is the median absolute deviation
_NO_QUALITY = -99


class Quality(IntEnum):
    """Of a length. A part of a span of n links is n - 1 below `FOLLOWED`."""

    FOLLOWED = 0  # the pins were seen in different frames
    UNCORRECTED = 1  # both pins were seen in one frame
    CORRECTED = 2  # and the frame's outer links corrected its scale
    FILTERED = (
        3  # the scale filter has the length, and a sample is the nominal pitch plus its outlier
    )


class Length(NamedTuple):
    mm: float
    u_mm: float
    quality: int
    correction_pct: float | None = None


@dataclass(frozen=True, eq=False)
class Reading:
    """The result so far of one pass of the link from pin `count` to the next pin."""

    count: int
    mm: float
    u_mm: float
    sample_count: int  # frames that support the length
    correction_pct: float | None  # of the scale; None if no outer link was a scale reference
    log_brightness: float  # of the plate; NaN if no frame showed the whole link
    outerness: float  # -1 for a clear inner link to 1 for a clear outer link
    descriptor: Floats  # the mean descriptor
    has_background: bool  # the descriptor may be stored; see `BackgroundModel.subtract_background`
    unseen_share: float  # of the view, over which its frames' own scales have not been averaged
    is_pin_missing: bool | None  # of its first pin; None until that is seen or certainly absent
    is_direct: bool  # a frame showed both pins; otherwise the length comes from a span
    lift_mm: float  # the distance of its first pin from the line of the others
    frame_number: int  # the number of the latest frame that shows the link
    spacing_index: int  # the index of the link's spacing in that frame's result, if `has_spacing`

    @property
    def has_spacing(self) -> bool:
        """Whether any frame's result has the link. If not, it was measured across frames."""
        return not math.isnan(self.log_brightness)

    @property
    def comparison_u_mm(self) -> float:
        """The u for a comparison with another pass, which may have had other scale references."""
        scale_u = Identification.OPEN_PASS_U_PITCHES * min(2 * self.unseen_share, 1)
        return math.hypot(self.u_mm, scale_u * self.mm)


class _BinnedSamples:
    """Samples of one quantity, with the median of each bin."""

    def __init__(self) -> None:
        self.samples = defaultdict[int, deque[float]](lambda: deque(maxlen=Passing.BIN_WINDOW))
        self.medians: dict[int, float] = {}

    def add_sample(self, bin_index: int, value: float) -> None:
        samples = self.samples[bin_index]
        samples.append(value)
        self.medians[bin_index] = median(samples) if len(samples) > 1 else value

    def compute_mean(self) -> float:
        """Returns the interquartile mean of the bins' medians."""
        values = sorted(self.medians.values())
        trimmed = (len(values) + 1) // 4
        return sum(values[trimmed : len(values) - trimmed]) / (len(values) - 2 * trimmed)


class Pass:
    """The samples of one link. Dictionaries and sets are keyed by bin."""

    def __init__(self) -> None:
        self.quality = _NO_QUALITY  # of the lengths in `mm`
        self.sample_count = 0
        self.mm = _BinnedSamples()
        self.u_mm = _BinnedSamples()
        self.corrections_pct: dict[int, float] = {}
        self.brightness: dict[int, float] = {}
        self.outerness: dict[int, float] = {}
        self.slopes: dict[int, float] = {}
        self.frame_number = 0
        self.spacing_index = 0
        self.bent_bins: set[int] = set()
        self.descriptor: Floats = np.zeros(DESCRIPTOR_SIZE, np.float32)
        self.descriptor_bins: set[int] = set()
        self.has_background = False
        # Of the link's first pin:
        self.is_pin_seen = False
        self.pin_absent_bins: set[int] = set()
        self.lifts_mm: dict[int, float] = {}

    def add_length(self, bin_index: int, length: Length, agrees: bool, sample_count: int) -> bool:
        """Keeps only lengths of the best quality. Returns False if the sample is rejected.

        A poorer sample that `agrees` with the current reading still counts as a confirmation.
        """
        if length.quality < self.quality and not agrees:
            return False
        if length.quality > self.quality:
            self.quality = length.quality
            self.mm = _BinnedSamples()
            self.u_mm = _BinnedSamples()
            self.corrections_pct = {}
            self.sample_count *= agrees
        self.sample_count += sample_count
        if length.quality == self.quality:
            self.mm.add_sample(bin_index, length.mm)
            self.u_mm.add_sample(bin_index, length.u_mm)
            if length.correction_pct is not None:
                self.corrections_pct[bin_index] = length.correction_pct
        return True

    def add_descriptor(self, bin_index: int, descriptor: Floats, has_background: bool) -> None:
        """Averages one descriptor for each bin. Those with a known background replace the others."""
        if has_background and not self.has_background:
            self.has_background = True
            self.descriptor_bins.clear()
        if has_background == self.has_background and bin_index not in self.descriptor_bins:
            self.descriptor_bins.add(bin_index)
            change = (descriptor - self.descriptor) / len(self.descriptor_bins)
            self.descriptor = self.descriptor + change

    def combine_lengths(self) -> Length:
        mm = self.mm.compute_mean()
        corrections_pct = self.corrections_pct.values()
        correction_pct = sum(corrections_pct) / len(corrections_pct) if corrections_pct else None
        return Length(mm, self._estimate_u_mm(mm), self.quality, correction_pct)

    def compute_slope(self) -> float:
        return median(self.slopes.values())

    def to_reading(
        self, count: int, length: Length, min_lift_mm: float, full_bin_count: float
    ) -> Reading:
        """`full_bin_count` is the number of bins in a pass through the whole view."""
        unseen_share = 0.0
        if self.quality == Quality.CORRECTED:
            bin_count = max(self.mm.medians) - min(self.mm.medians) + 1
            unseen_share = 1 - bin_count / max(full_bin_count, bin_count)
        descriptor = self.descriptor
        if len(self.descriptor_bins) >= Passing.MIN_RELIABLE_BINS:
            squared_norm = max(float(descriptor @ descriptor), Passing.MIN_DESCRIPTOR_SQUARED_NORM)
            descriptor = descriptor * (Passing.DESCRIPTOR_GAIN / squared_norm**0.25)
        is_pin_absent = len(self.pin_absent_bins) >= Passing.MIN_MISSING_PIN_BINS
        return Reading(
            count=count,
            mm=length.mm,
            u_mm=length.u_mm,
            sample_count=self.sample_count,
            correction_pct=length.correction_pct,
            log_brightness=median(self.brightness.values() or [math.nan]),
            outerness=median(self.outerness.values() or [0.0]),
            descriptor=descriptor,
            has_background=self.has_background,
            unseen_share=unseen_share,
            is_pin_missing=False if self.is_pin_seen else is_pin_absent or None,
            is_direct=self.quality >= Quality.UNCORRECTED,
            lift_mm=max(median(self.lifts_mm.values() or [0.0]), min_lift_mm),
            frame_number=self.frame_number,
            spacing_index=self.spacing_index,
        )

    def _estimate_u_mm(self, mean_mm: float) -> float:
        """Only the independent part of the variance, stated or observed, falls with more bins."""
        bin_count = len(self.mm.medians)
        values = self.mm.medians.values() if bin_count > 1 else next(iter(self.mm.samples.values()))
        scatter_mm = COVERAGE_FACTOR * _SIGMA_PER_MAD * median([abs(mm - mean_mm) for mm in values])
        stated = self.u_mm.compute_mean() ** 2
        shared = Passing.SHARED_VARIANCE_SHARE * stated
        return math.sqrt(shared + max(stated - shared, scatter_mm**2) / bin_count)
