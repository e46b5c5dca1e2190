"""Distances between ellipses, and the regression losses based on them (equations 5 to 7)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from models.architecture import Loss
from models.networks import coder

ANGLE_WEIGHT = 2.0


def _compute_covariance(ellipses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the entries xx, yy and xy (n,) of each ellipse's Gaussian."""
    _, _, a, b, theta = ellipses.unbind(1)
    cos, sin = theta.cos(), theta.sin()
    return (
        (a * cos) ** 2 + (b * sin) ** 2,
        (a * sin) ** 2 + (b * cos) ** 2,
        (a**2 - b**2) * cos * sin,
    )


def compute_gaussian_angle(first: Tensor, second: Tensor) -> Tensor:
    """Returns the angle, 0 to pi/2, between the Gaussians of two sets of ellipses (n, 5)."""
    first, second = first.double(), second.double()
    xx, yy, xy = (
        p + q for p, q in zip(_compute_covariance(first), _compute_covariance(second), strict=True)
    )
    determinant = xx * yy - xy**2
    dx, dy = (first - second)[:, :2].unbind(1)
    shift = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant
    log_cosine = (
        torch.log(4 * first[:, 2:4].prod(1) * second[:, 2:4].prod(1) / determinant) - shift / 2
    )
    # The half-angle form, because the gradient of arccos is infinite at zero error.
    return 2 * torch.asin((-torch.expm1(log_cosine) / 2).clamp(min=1e-14).sqrt())


def compute_kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    pxx, pyy, pxy = _compute_covariance(first)
    xx, yy, xy = _compute_covariance(second)
    dx, dy = (first - second)[:, :2].unbind(1)
    area = second[:, 2:4].prod(1)
    spread = yy * (pxx + dx**2) - 2 * xy * (pxy + dx * dy) + xx * (pyy + dy**2)
    return spread / (2 * area**2) - 1 + torch.log(area / first[:, 2:4].prod(1))


def _compute_smooth_l1(error: Tensor, beta: float) -> Tensor:
    return smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=beta)


def compute_ellipse_loss(kind: Loss, offsets: Tensor, boxes: Tensor, truth: Tensor) -> Tensor:
    """Returns the loss (n,) of `offsets` (n, 6) from `boxes` (n, 4), against `truth` (n, 5)."""
    error = offsets - coder.encode_ellipses(truth, boxes)
    angle_error = coder.wrap_angle(math.pi * error[:, 4]) / math.pi
    # A wrong visibility can still decode to the right ellipse, so it needs a term of its own.
    visibility = _compute_smooth_l1(error[:, 5], 1 / 9)
    if kind == "smooth-l1":
        return (
            _compute_smooth_l1(error[:, :4], 1 / 9).sum(1)
            + _compute_smooth_l1(angle_error, 1 / 9)
            + visibility
        )
    predicted = coder.decode_ellipses(offsets, boxes)
    if kind == "kld":
        return torch.log1p(compute_kl_divergence(predicted, truth)) + visibility
    angle = ANGLE_WEIGHT * _compute_smooth_l1(angle_error, 1.0) if kind == "combined" else 0
    return compute_gaussian_angle(predicted, truth).float() + angle + visibility
