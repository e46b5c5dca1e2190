"""The gate: a small network on the downscaled frame, which selects patches for the R-CNN."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from models.geometry.patches import GATE_CELL_PX, GATE_LEVEL, OVERVIEW_LEVEL, OVERVIEW_MIN_RADIUS_PX
from models.networks.layers import (
    Losses,
    Targets,
    add_norm_relu,
    build_conv_block,
    compute_cell_centres,
    init_prior_bias,
    normalize_intensity,
)

_STRIDE = GATE_CELL_PX >> GATE_LEVEL
_POSITIVE_WEIGHT = 2.0


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            add_norm_relu(nn.Conv2d(1, 16, 6, 4, 1, bias=False)),
            build_conv_block(16, 32, stride=2),
            build_conv_block(32, 32),
            build_conv_block(32, 48, stride=2),
            build_conv_block(48, 48),
            build_conv_block(48, 48),
            init_prior_bias(nn.Conv2d(48, 2, 1), 2),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Maps uint8 `images` (n, h, w) to probabilities (n, 2, h / 16, w / 16) that a cell contains
        a pin's centre. Channel 0 is for any pin, channel 1 for pins that need the overview."""
        return torch.sigmoid(self.layers(normalize_intensity(images)).float())

    def compute_losses(self, images: Tensor, targets: Targets, downscale: int) -> Losses:
        """`targets` are in the pixels of images `downscale` times as large as `images`."""
        # In a small crop every cell sees the zero padding, which few cells of a frame do.
        # So the crops are joined into one mosaic.
        row_count = math.gcd(len(images), 4)
        side = images.shape[-1]
        mosaic = (
            images.unflatten(0, (row_count, -1)).transpose(1, 2).reshape(1, row_count * side, -1)
        )
        logits = self.layers(normalize_intensity(mosaic)).float()[0]
        logits = logits.unflatten(2, (-1, side // _STRIDE)).unflatten(1, (row_count, -1))
        logits = logits.permute(1, 3, 0, 2, 4).flatten(0, 1)
        centres = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / (2 * downscale)
        cells = compute_cell_centres(logits, _STRIDE)
        distances = (cells[:, None] - centres[:, None]).abs().amax(3) / _STRIDE
        min_radius = OVERVIEW_MIN_RADIUS_PX / 2 ** (GATE_LEVEL + OVERVIEW_LEVEL)
        large = targets.ellipses[..., 2] / downscale >= min_radius
        in_channel = torch.stack([torch.ones_like(large), large], 1)[:, :, None]
        positive = (((distances <= 0.5) & targets.counted[:, None])[:, None] & in_channel).any(3)
        labelled = targets.counted | targets.ignored
        near = (((distances < 1.0) & labelled[:, None])[:, None] & in_channel).any(3)
        weight = torch.where(positive, _POSITIVE_WEIGHT, 1.0 * ~near)
        loss = binary_cross_entropy_with_logits(logits.flatten(2), positive.float(), weight)
        return {"gate": 8 * loss}
