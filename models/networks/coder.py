"""Square proposals and the six offsets from a proposal to an ellipse (equations 2 to 4).

Boxes (n, 4) are `x1, y1, x2, y2`, ellipses (n, 5) `x, y, a, b, theta`, and offsets (n, 6)
`x, y, a, b, theta, s`. The visibility `s` is the proposal's diagonal over the whole ellipse's.
"""

import math

import torch
from torch import Tensor

# A loose proposal has s > 1, and s = 0 would put the pin at infinity.
_VISIBILITY_RANGE = (0.05, 4.0)
_MAX_LOG_SCALE = 4.0


def _compute_centre_and_diagonal(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2] + sides / 2, (sides * sides).sum(1, keepdim=True).sqrt()


def extend_boxes(boxes: Tensor) -> Tensor:
    """Returns the concentric square whose side is each box's diagonal."""
    centre, side = _compute_centre_and_diagonal(boxes)
    return torch.cat([centre - side / 2, centre + side / 2], 1)


def wrap_angle(theta: Tensor) -> Tensor:
    """Returns `theta` modulo pi, in (-pi/2, pi/2]."""
    return theta - math.pi * torch.ceil(theta / math.pi - 0.5)


def encode_ellipses(ellipses: Tensor, boxes: Tensor) -> Tensor:
    centre, side = _compute_centre_and_diagonal(boxes)
    semi_axes = ellipses[:, 2:4]
    s = (side / (2 * semi_axes.norm(dim=1, keepdim=True))).clamp(*_VISIBILITY_RANGE)
    shift = s * (ellipses[:, :2] - centre) / side
    sizes = torch.log(2 * s * semi_axes / side)
    return torch.cat([shift, sizes, ellipses[:, 4:] / math.pi, torch.log((s + 1) / 2)], 1)


def decode_ellipses(offsets: Tensor, boxes: Tensor) -> Tensor:
    """Inverts `encode_ellipses`. It does not enforce `a >= b`; `ellipse.from_axes` does."""
    centre, side = _compute_centre_and_diagonal(boxes)
    s = (2 * offsets[:, 5:].clamp(max=_MAX_LOG_SCALE).exp() - 1).clamp(*_VISIBILITY_RANGE)
    semi_axes = side / (2 * s) * offsets[:, 2:4].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    theta = wrap_angle(math.pi * offsets[:, 4:5])
    return torch.cat([centre + side / s * offsets[:, :2], semi_axes, theta], 1)
