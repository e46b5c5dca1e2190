"""The plate network: tells on which side of a pin the link with the topmost plate lies."""

import torch
from torch import Tensor, nn

from models.geometry.plate_patches import PATCH_SIZE
from models.networks.layers import add_norm_relu, build_conv_block, normalize_intensity

_STRIDE = 8
_CHANNELS = 32
_MIN_CONTRAST = 0.05  # in log intensity; it keeps the noise of a flat patch from being amplified


class PlateClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            add_norm_relu(nn.Conv2d(1, 16, 4, 2, 1, bias=False)),
            build_conv_block(16, _CHANNELS, stride=2),
            build_conv_block(_CHANNELS, _CHANNELS, stride=2),
            build_conv_block(_CHANNELS, _CHANNELS),
        )
        cell_count = PATCH_SIZE[0] * PATCH_SIZE[1] // _STRIDE**2
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(_CHANNELS * cell_count, 32), nn.ReLU(), nn.Linear(32, 1)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        """Maps uint8 `patches` (n, height, width) of `models.geometry.plate_patches` to the log odds
        (n,) that the plate on top belongs to the link on the right of the pin."""
        images = normalize_intensity(patches)
        images = images - images.mean((2, 3), keepdim=True)
        images = images / (images.abs().mean((2, 3), keepdim=True) + _MIN_CONTRAST)
        logits: Tensor = self.head(self.features(images))
        return logits[:, 0].float()
