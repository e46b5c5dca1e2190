import math

import numpy as np
import pytest

from camera.genicam.clock import FrameClock

EXPOSED_S = np.arange(600) / 30
# Every 20 frames the host stalls, and five frames arrive at once.
ARRIVED_S = np.maximum.accumulate(500 + EXPOSED_S + 0.15 * (np.arange(600) % 20 == 7))
ARRIVED_S += np.random.default_rng(0).uniform(0, 0.002, 600).cumsum() % 0.002


def run_clock(camera_s, arrived_s=ARRIVED_S):
    """Returns the intervals between the timestamps, and whether each came from the camera's
    clock."""
    clock = FrameClock()
    rows = [
        (clock.compute_timestamp(*times_s), clock.uses_camera)
        for times_s in zip(camera_s, arrived_s, strict=True)
    ]
    times, trusted = map(np.array, zip(*rows, strict=True))
    return np.diff(times), trusted[1:]


def test_accurate_clock_gives_exposure_times_after_validation():
    intervals_s, trusted = run_clock(77 + 1.0001 * EXPOSED_S)
    assert not trusted[:100].any() and trusted[130:].all()
    assert intervals_s[trusted] == pytest.approx(1 / 30, rel=1e-3)
    assert intervals_s[~trusted] == pytest.approx(np.diff(ARRIVED_S)[~trusted])


@pytest.mark.parametrize(
    "camera_s",
    [
        EXPOSED_S % 1,
        0 * EXPOSED_S,
        math.nan * EXPOSED_S,
        EXPOSED_S / 8,
        0.98 * EXPOSED_S,
        1.02 * EXPOSED_S,
    ],
    ids=["wraps", "stopped", "none", "wrong unit", "slow", "fast"],
)
def test_inaccurate_clock_is_never_used(camera_s):
    intervals_s, trusted = run_clock(camera_s)
    assert not trusted.any()
    assert intervals_s == pytest.approx(np.diff(ARRIVED_S))


@pytest.mark.parametrize("jump_s", [-1000, -0.05, 0.1, 37])
def test_clock_step_causes_no_jump_and_is_validated_again(jump_s):
    intervals_s, trusted = run_clock(EXPOSED_S + jump_s * (np.arange(600) >= 300))
    assert (trusted[298], trusted[299], trusted[-1]) == (True, False, True)
    assert intervals_s[290:305] == pytest.approx(1 / 30, abs=0.003)


def test_gap_with_stopped_camera_clock_keeps_its_duration():
    intervals_s, _ = run_clock(EXPOSED_S, ARRIVED_S + 3 * (np.arange(600) >= 300))
    assert intervals_s[299] == pytest.approx(3 + 1 / 30, abs=0.003)
