"""Robust, bounded nonlinear least squares for a few parameters (Levenberg-Marquardt)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from camera.calibration import Floats

_MAX_ITERATIONS = 60
_COST_TOLERANCE = 1e-9  # relative decrease of the cost at which the fit has converged
_DIFFERENCE_STEP = 1e-7
_INITIAL_DAMPING = 1e-3
_MAX_DAMPING = 1e8
_DAMPING_FACTOR = 5.0


@dataclass(frozen=True)
class Solution:
    parameters: Floats
    cost: float


def solve_least_squares(
    compute_residuals: Callable[[Floats], Floats], initial: Floats, lower: Floats, upper: Floats
) -> Solution:
    """Returns a local minimum of the soft L1 cost `sum(sqrt(1 + residuals**2) - 1)`.

    The parameters (k,) stay between `lower` and `upper`, and should be of order 1. Residuals (n,)
    are in standard deviations: the cost is quadratic below 1 and linear for outliers.
    """
    parameters = initial
    residuals = compute_residuals(parameters)
    damping = _INITIAL_DAMPING
    for _ in range(_MAX_ITERATIONS):
        cost = _compute_cost(residuals)
        probes = parameters + _DIFFERENCE_STEP * np.eye(len(parameters))
        jacobian = np.array([compute_residuals(probe) - residuals for probe in probes])
        jacobian /= _DIFFERENCE_STEP  # (k, n)
        weighted = jacobian / np.hypot(1, residuals)
        gradient = weighted @ residuals
        # A parameter that the gradient pushes against its bound is held, so the others can move.
        is_free = np.where(gradient > 0, parameters > lower, parameters < upper)
        hessian = weighted @ jacobian.T * np.outer(is_free, is_free)
        while True:
            damped = hessian + damping * np.diag(hessian.diagonal() + 1)
            step = np.linalg.solve(damped, -gradient * is_free)
            candidate = np.clip(parameters + step, lower, upper)
            residuals = compute_residuals(candidate)
            if _compute_cost(residuals) < cost:
                break
            damping *= _DAMPING_FACTOR
            if damping > _MAX_DAMPING:
                return Solution(parameters, cost)
        parameters = candidate
        damping /= _DAMPING_FACTOR
        if cost - _compute_cost(residuals) < _COST_TOLERANCE * cost:
            break
    return Solution(parameters, _compute_cost(residuals))


def _compute_cost(residuals: Floats) -> float:
    return float((np.hypot(1, residuals) - 1).sum())
