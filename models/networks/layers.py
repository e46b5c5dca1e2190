"""Layers and types that the networks share."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from models.errors import ModelError

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Targets:
    """The pins in a batch of images. Padding entries are neither `counted` nor `ignored`."""

    ellipses: Tensor  # (batch, pins, 5)
    boxes: Tensor  # (batch, pins, 4), around the visible part
    counted: Tensor  # (batch, pins): the pins that must be found
    ignored: Tensor  # (batch, pins): barely visible, tiny or badly labelled; they add no loss


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return add_norm_relu(nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False))


def add_norm_relu(layer: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


def normalize_intensity(images: Tensor) -> Tensor:
    """Maps uint8 (n, h, w) to log intensity (n, 1, h, w), whose contrast is independent of exposure."""
    return torch.log(images.float().unsqueeze(1) + 5) - 4


def compute_cell_centres(scores: Tensor, stride: int) -> Tensor:
    """Returns the centre x, y (h * w, 2) of each cell of a map (..., h, w), in input pixels."""
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x.flatten(), y.flatten()], 1) + 0.5) * stride


def load_pretrained(network: nn.Module, file: Path, name: str) -> None:
    """Loads `network` from an image classifier's file, such as timm's, skipping other layers."""
    try:
        state = load_file(file)
        network.load_state_dict({key: state[key] for key in network.state_dict()})
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise ModelError(f"{file} does not hold {name} weights") from error


def init_prior_bias(layer: nn.Conv2d, channels: int) -> nn.Conv2d:
    """Initializes the first `channels` outputs to a low score, because most cells contain no pin."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)
    nn.init.constant_(layer.bias[:channels], -4.0)
    return layer
