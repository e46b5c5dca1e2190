import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.maintenance.forecast import rescale_to_recent_duty
from service.maintenance.trend import average_by_period, remove_clock_jumps

DAY_S, YEAR_S = 86_400.0, 3.15e7


@given(st.integers(0, 39), st.integers(1, 19), st.sampled_from([-57, -3, 0.3, 13]))
def test_laps_of_a_wrong_clock_get_their_true_times(first, length, years):
    true_s = 1.8e9 + DAY_S * np.arange(80)
    times_s = true_s.copy()
    times_s[first + 1 : first + 1 + length] += years * YEAR_S
    assert remove_clock_jumps(times_s) == pytest.approx(true_s, abs=1)


def test_a_clock_that_stays_set_back_takes_the_earlier_laps_with_it():
    days = np.array([0.0, 1, 2, 5, 6, 7, 8, 9, 10])
    times_s = DAY_S * (days - 60 * (days > 7))
    assert remove_clock_jumps(times_s) == pytest.approx(DAY_S * (days - 60))


@given(st.lists(st.floats(0, 5 * YEAR_S), max_size=30))
def test_any_times_give_a_rising_series_up_to_the_newest_lap(times):
    corrected = remove_clock_jumps(np.array(times))
    assert (np.diff(corrected) >= 0).all()
    assert (len(corrected), corrected[-1:].tolist()) == (len(times), times[-1:])
    counts, (means,) = average_by_period(corrected, [corrected], 5)
    assert counts.sum() == len(times)
    assert np.isclose(counts @ means, corrected.sum())


def test_a_chain_that_takes_weeks_for_a_lap_has_a_duty():
    laps = np.arange(12.0)
    _, duty_m_s = rescale_to_recent_duty(20 * DAY_S * laps + YEAR_S * (laps > 9), 500 * laps)
    assert duty_m_s == pytest.approx(500 / 20 / DAY_S)
