import numpy as np
import pytest

from service.calibration.least_squares import solve_least_squares

UNBOUNDED = np.full(2, np.inf)


def compute_rosenbrock_residuals(parameters):
    x, y = parameters
    return np.array([10 * (y - x**2), 1 - x])


@pytest.mark.parametrize(("max_x", "expected"), [(2, (1, 1)), (0.5, (0.5, 0.25))])
def test_finds_the_minimum_inside_or_on_the_bounds(max_x, expected):
    solution = solve_least_squares(
        compute_rosenbrock_residuals, np.array([-1.2, 1]), -UNBOUNDED, np.array([max_x, np.inf])
    )
    assert solution.parameters == pytest.approx(expected, abs=1e-4)


def test_outliers_barely_move_the_solution():
    x = np.linspace(0, 1, 50)
    y = 2 * x + 1
    y[::10] += 5
    solution = solve_least_squares(
        lambda line: (np.polyval(line, x) - y) / 0.01, np.zeros(2), -UNBOUNDED, UNBOUNDED
    )
    assert solution.parameters == pytest.approx((2, 1), abs=0.005)


def test_a_parameter_without_effect_keeps_its_initial_value():
    solution = solve_least_squares(
        lambda parameters: parameters[:1] - 3, np.ones(2), -UNBOUNDED, UNBOUNDED
    )
    assert solution.parameters == pytest.approx((3, 1))
