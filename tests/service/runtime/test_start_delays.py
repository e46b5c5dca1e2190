"""A station's workers start one after another, and each in time for its line's first frame."""

from itertools import pairwise

import pytest

from service.runtime.runner import _CPU_START_TIMEOUT_S
from service.runtime.supervisor import list_start_delays_s


@pytest.mark.parametrize("camera_count", [1, 2, 12, 247])
def test_workers_start_in_turn_and_leave_time_for_the_first_frame(camera_count):
    delays_s = list_start_delays_s(camera_count)
    assert (len(delays_s), delays_s[0]) == (camera_count, 0)
    assert all(earlier < later for earlier, later in pairwise(delays_s))
    assert delays_s[-1] < _CPU_START_TIMEOUT_S - 5


def test_a_station_without_cameras_starts_no_worker():
    assert list_start_delays_s(0) == []
