"""The motion model's prior across dropped frames."""

import math

import numpy as np
import pytest

from service.tracking.motion import MotionModel

WHOLE_PITCHES = np.arange(-4, 5)


def compute_steady_log_odds(intervals):
    """Returns the prior log odds of a steady move against one of two pitches more.

    `intervals` are in frames. The chain moves 0.7 pitch in the first, and the last is predicted.
    """
    model = MotionModel()
    posterior = -50.0 * (WHOLE_PITCHES != 0)
    *earlier, last = (0.7 * interval / intervals[0] + WHOLE_PITCHES for interval in intervals)
    for moves, interval in zip(earlier, intervals, strict=False):
        model.update_speeds(moves, posterior, interval, math.inf)
    log_prior = model.compute_log_prior(last, intervals[-1], math.inf)
    return log_prior[4] - log_prior[6]


@pytest.mark.parametrize("intervals", [[2, 2, 1, 2, 2, 2], [3, 4, 3, 3, 4, 3], [30] * 6])
def test_evenly_dropped_frames_do_not_weaken_the_prior(intervals):
    assert compute_steady_log_odds(intervals) == pytest.approx(compute_steady_log_odds([1] * 6))


def test_one_long_gap_weakens_the_prior():
    assert compute_steady_log_odds([1] * 6) > 9 > compute_steady_log_odds([1] * 5 + [6])
