"""The refiner: measures one pin again in the full-resolution frame, with an uncertainty.

Its input is the views of `models.geometry.polar`. For each of 24 directions it predicts the rim's radial
offset and a weight; a weighted fit to those gives the correction. Every layer is circular in the
angle, so all sides of a pin share the same weights.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from models.geometry.polar import RIM_ANGLES, RIM_RADII, SURROUND_RADII, build_rotations
from models.networks.layers import Losses, add_norm_relu

_DIRECTION_COUNT = 24
_WIDTH = 96
_DILATIONS = (1, 4, 9)  # of the mixing layers, in directions
_FIT_STEPS = 6
_MIN_SCALE_RADII = 5e-4
_SPREAD_SCALE = 0.1


class _CircularConv(nn.Module):
    """A 3 x 3 convolution over (direction, radius), with circular padding of the direction."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.layer = add_norm_relu(
            nn.Conv2d(in_channels, out_channels, 3, (1, stride), (0, 1), bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Padding in channels-last order avoids a copy between layouts in the backward pass.
        x = x.permute(0, 2, 3, 1)
        out: Tensor = self.layer(torch.cat([x[:, -1:], x, x[:, :1]], 1).permute(0, 3, 1, 2))
        return out


class _SharedLinear(nn.Sequential):
    """A linear layer shared by all directions: (n, directions, ...) to (n, directions, width)."""

    def __init__(self, in_channels: int) -> None:
        super().__init__(
            nn.Linear(in_channels, _WIDTH, bias=False), nn.BatchNorm1d(_WIDTH), nn.ReLU()
        )

    def forward(self, input: Tensor) -> Tensor:
        x = input.flatten(2).flatten(0, 1)
        for layer in self:
            x = layer(x)
        return x.reshape(-1, _DIRECTION_COUNT, _WIDTH)


def _normalize_view(view: Tensor) -> Tensor:
    """Maps a uint8 `view` (n, angles, radii) to (n, channels, directions, radii).

    Each angle within a direction gives three channels: standardized grey, log grey, and a mask
    of the samples outside the frame.
    """
    grey = view.float().unflatten(1, (_DIRECTION_COUNT, -1)).transpose(1, 2)
    valid = grey.clamp(max=1)
    count = valid.sum((1, 2, 3), keepdim=True) + 1
    mean = grey.sum((1, 2, 3), keepdim=True) / count
    centred = (grey - mean) * valid
    std = ((centred * centred).sum((1, 2, 3), keepdim=True) / count).sqrt() + 1
    return torch.cat([centred / std, 2 * torch.log((grey + 4) / (mean + 4)) * valid, 1 - valid], 1)


class Refiner(nn.Module):
    basis: Tensor  # (5, directions): the Fourier basis, from a correction to radial offsets
    inverse_basis: Tensor  # (directions, 5): its pseudo-inverse
    rotations: Tensor  # (directions, 5, 5): from a direction's own axes to those of the correction

    def __init__(self, covariance: bool) -> None:
        super().__init__()
        self.rim = nn.Sequential(
            add_norm_relu(nn.Conv2d(12, 16, (1, 5), padding=(0, 2), bias=False)),
            _CircularConv(16, 32, stride=2),
            _CircularConv(32, 32),
            _CircularConv(32, 32, stride=2),
        )
        self.surround = nn.Sequential(
            add_norm_relu(nn.Conv2d(6, 16, (1, 3), padding=(0, 1), bias=False)),
            _CircularConv(16, 32, stride=2),
            _CircularConv(32, 32, stride=2),
        )
        self.join = _SharedLinear(32 * (len(RIM_RADII) + len(SURROUND_RADII)) // 4)
        self.mixers = nn.ModuleList(_SharedLinear(3 * _WIDTH) for _ in _DILATIONS)
        self.overall = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in _DILATIONS)
        self.per_direction = nn.Linear(_WIDTH, 2)
        self.verdict = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 3))
        self.spread = nn.Linear(_WIDTH, 5) if covariance else None

        phi = (
            (np.arange(RIM_ANGLES) * (2 * np.pi / RIM_ANGLES)).reshape(_DIRECTION_COUNT, -1).mean(1)
        )
        basis = np.array(
            [np.cos(phi), np.sin(phi), np.ones_like(phi), np.cos(2 * phi), np.sin(2 * phi)]
        )
        for name, matrix in (
            ("basis", basis),
            ("inverse_basis", np.linalg.pinv(basis)),
            ("rotations", build_rotations(phi)),
        ):
            self.register_buffer(name, torch.tensor(matrix, dtype=torch.float32), persistent=False)

    def forward(self, rim: Tensor, surround: Tensor) -> Tensor:
        """Maps views (n, angles, radii) to rows that `models.runtime.outputs.RefinerOutput` parses."""
        correction, _, covariance, logit = self._predict_corrections(rim, surround)
        sigma = ((covariance[:, 0, :1] + covariance[:, 1, 1:2]) / 2).sqrt()
        columns = [correction, sigma, torch.sigmoid(logit)[:, None]]
        return torch.cat([*columns, covariance.flatten(1)] if self.spread else columns, 1)

    def compute_losses(
        self, rim: Tensor, surround: Tensor, target: Tensor, is_pin: Tensor, counted: Tensor
    ) -> tuple[Losses, Tensor]:
        """Returns the losses, and the predicted corrections (n, 5) for the next pass.

        `target` (n, 5) counts where `is_pin` (n,), and the class loss where `counted` (n,).
        """
        correction, offsets, covariance, logit = self._predict_corrections(rim, surround)
        error = (correction - target)[is_pin]
        # Radial Laplace likelihoods, of the centre and of the shape given the centre.
        lower = torch.linalg.cholesky(covariance[is_pin].double())
        whitened = torch.linalg.solve_triangular(lower, error.double()[..., None], upper=False)[
            ..., 0
        ]
        log_scales = torch.log(lower.diagonal(dim1=1, dim2=2) / _MIN_SCALE_RADII)
        centre = 3**0.5 * whitened[:, :2].norm(dim=1) + log_scales[:, :2].sum(1)
        shape = 2 * whitened[:, 2:].norm(dim=1) + log_scales[:, 2:].sum(1)
        pin_count = max(len(error), 1)
        return {
            "centre": 0.3 * centre.sum().float() / pin_count,
            "shape": 0.12 * shape.sum().float() / pin_count,
            "rim": 4
            * (offsets - target @ self.basis)[is_pin].abs().sum()
            / (pin_count * _DIRECTION_COUNT),
            "class": 4 * binary_cross_entropy_with_logits(logit, is_pin.float(), counted.float()),
        }, correction.detach()

    def _predict_corrections(
        self, rim: Tensor, surround: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns corrections (n, 5), radial offsets (n, directions), the corrections' covariances
        (n, 5, 5), and class logits (n,)."""
        x = torch.cat([self.rim(_normalize_view(rim)), self.surround(_normalize_view(surround))], 3)
        x = self.join(x.permute(0, 2, 3, 1))
        for mixer, overall, dilation in zip(self.mixers, self.overall, _DILATIONS, strict=True):
            middle = x + overall(x.mean(1, keepdim=True))
            x = x + mixer(torch.cat([x.roll(dilation, 1), middle, x.roll(-dilation, 1)], 2))
        with torch.autocast(x.device.type, enabled=False):
            x = x.float()
            offsets, weights = self.per_direction(x).unbind(2)
            offsets, weights = 0.03 * offsets, torch.sigmoid(weights)
            # Weighted least squares by iteration, since exported graphs cannot invert a matrix.
            correction = offsets @ self.inverse_basis
            for _ in range(_FIT_STEPS):
                correction = (
                    correction
                    + 1.8 * (weights * (offsets - correction @ self.basis)) @ self.inverse_basis
                )
            outputs = self.verdict(x.mean(1))
            scales = _MIN_SCALE_RADII + 0.03 * outputs[:, :2].clamp(max=4).exp()
            # A radial Laplace distribution in d dimensions has d + 1 times its scale's variance.
            deviations = torch.cat([3**0.5 * scales[:, :1]] * 2 + [2 * scales[:, 1:]] * 3, 1)
            covariance = deviations[:, None] ** 2 * torch.eye(5, device=x.device)
            if self.spread:  # each direction adds a rank-one term
                factors = (self.rotations @ self.spread(x)[..., None])[..., 0]
                factors = factors * (_SPREAD_SCALE * deviations[:, None, :1])
                covariance = covariance + factors.transpose(1, 2) @ factors
        return correction.clamp(-1, 1), offsets, covariance, outputs[:, 2]
