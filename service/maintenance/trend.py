"""Wear over time, from laps in their stored order, whose clock may have jumped."""

import numpy as np

from service.geometry.types import Floats, Ints

_LONGEST_PAUSE_S = 2 * 365 * 86_400  # a longer one is a clock that was wrong
_MAX_JUMP_RATIO = 2.0  # between a jump of the clock and the opposite one that corrects it


def remove_clock_jumps(times_s: Floats) -> Floats:
    """Returns non-decreasing times (laps,) on the newest lap's clock, for laps in stored order.

    A backward step cancels the forward step that is nearest in size. Without one, the clock has
    been set back for good, and all earlier laps move back with it.
    """
    steps_s: Floats = np.diff(times_s)
    is_plausible = (steps_s >= 0) & (steps_s <= _LONGEST_PAUSE_S)
    if is_plausible.all():
        return times_s
    for index in np.flatnonzero(steps_s < 0).tolist():
        neighbours = slice(max(index - 5, 0), index + 6)
        local_s: Floats = steps_s[neighbours][is_plausible[neighbours]]
        median_s = float(np.median(local_s)) if len(local_s) else 0.0
        jump_s = median_s - float(steps_s[index])
        steps_s[index] = median_s
        opposite = int(np.abs(steps_s - median_s - jump_s).argmin())
        if jump_s / _MAX_JUMP_RATIO < steps_s[opposite] - median_s < jump_s * _MAX_JUMP_RATIO:
            steps_s[opposite] = max(steps_s[opposite] - jump_s, 0)
    steps_s[steps_s > _LONGEST_PAUSE_S] = 0
    return accumulate_backward(steps_s, float(times_s[-1]))


def accumulate_backward(steps_s: Floats, last_s: float) -> Floats:
    """Returns the times (steps + 1,) that are `steps_s` apart and end at `last_s`."""
    ages_s: Floats = np.cumsum(steps_s[::-1])[::-1]
    ages_s = np.append(ages_s, 0)
    return last_s - ages_s


def average_by_period(
    times_s: Floats, columns: list[Floats], periods: int
) -> tuple[Ints, list[Floats]]:
    """Splits the time into `periods` equal periods, and leaves out the empty ones.

    Returns the lap count of each period, and the means of each of `columns`.
    """
    shares = (times_s - times_s[:1]) / (np.ptp(times_s) or 1) if len(times_s) else times_s
    period = np.minimum(shares * periods, periods - 1).astype(int)
    counts = np.bincount(period)
    used = counts > 0
    return counts[used], [np.bincount(period, column)[used] / counts[used] for column in columns]
