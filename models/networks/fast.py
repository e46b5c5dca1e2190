"""The `fast` size: a slim backbone, and proposals from one feature map without anchors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d
from torchvision.ops import roi_align, sigmoid_focal_loss

from models.networks.layers import (
    Losses,
    Targets,
    add_norm_relu,
    build_conv_block,
    compute_cell_centres,
    init_prior_bias,
)

STRIDE = 8
CHANNELS = 48
MIN_PROPOSAL_SCORE = 0.15
_TRAINING_PROPOSALS = 8  # per image
_BASE_SIDE_PX = 24.0  # box sizes are regressed as log ratios to this


class SlimBackbone(nn.Module):
    """Computes features at stride 8. A top-down path, as in an FPN, adds the plate as context."""

    def __init__(self) -> None:
        super().__init__()
        stem = add_norm_relu(nn.Conv2d(1, 32, 8, 4, 2, bias=False))
        self.fine = nn.Sequential(
            stem, build_conv_block(32, CHANNELS, 2), build_conv_block(CHANNELS, CHANNELS)
        )
        self.middle = nn.Sequential(build_conv_block(CHANNELS, 64, 2), build_conv_block(64, 64))
        self.coarse = nn.Sequential(
            build_conv_block(64, 96, 2), build_conv_block(96, 96), build_conv_block(96, 64)
        )
        self.down = build_conv_block(64, CHANNELS)
        self.out = build_conv_block(CHANNELS, CHANNELS)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        fine = self.fine(images)
        middle = self.middle(fine)
        middle = middle + interpolate(self.coarse(middle), scale_factor=2.0)
        return {"0": self.out(fine + interpolate(self.down(middle), scale_factor=2.0))}


class CellPredictions(NamedTuple):
    """The proposer's output for each cell of the feature maps."""

    logits: Tensor  # (batch, cells)
    scores: Tensor  # (batch, cells): 0 for a cell that may not propose
    deltas: Tensor  # (batch, cells, 4): the box's centre offset in strides, and its log size ratios
    centres: Tensor  # (cells, 2) in input pixels

    def decode_proposals(self, batch_indexes: Tensor, cell_indexes: Tensor) -> Tensor:
        """Returns the given cells' proposals (n, 5) as `batch index, x1, y1, x2, y2`."""
        deltas = self.deltas.detach()[batch_indexes, cell_indexes]
        centres = self.centres[cell_indexes] + STRIDE * deltas[:, :2]
        half_sides = _BASE_SIDE_PX / 2 * deltas[:, 2:].clamp(-3, 3).exp()
        corners = centres - half_sides, centres + half_sides
        return torch.cat([batch_indexes[:, None].float(), *corners], 1)


class CentreProposer(nn.Module):
    """Anchor-free proposals: each cell predicts a score for a pin's centre, and the pin's box."""

    def __init__(self) -> None:
        super().__init__()
        self.predict = init_prior_bias(nn.Conv2d(CHANNELS, 5, 1), 1)

    def forward(
        self, images: Tensor, features: dict[str, Tensor], targets: Targets | None
    ) -> tuple[Tensor, Losses]:
        """Returns proposals (n, 5) as `batch index, x1, y1, x2, y2`, and losses for `targets`."""
        cells = self.predict_cells(features)
        threshold: Tensor | float = MIN_PROPOSAL_SCORE
        if targets is not None:
            threshold = cells.scores.topk(_TRAINING_PROPOSALS).values[:, -1:]
        proposals = cells.decode_proposals(*torch.nonzero(cells.scores >= threshold).unbind(1))
        return proposals, {} if targets is None else _compute_losses(cells, targets)

    def predict_cells(self, features: dict[str, Tensor]) -> CellPredictions:
        maps = self.predict(features["0"]).float()
        logits = maps[:, :1]
        deltas = maps[:, 1:].flatten(2).transpose(1, 2)
        # Local maxima propose. Two close pins can share one maximum, so a cell also proposes if
        # its predicted centre lies inside it.
        may_propose = (logits >= max_pool2d(logits, 3, 1, 1)).flatten(1)
        may_propose = may_propose | (deltas[..., :2].abs().amax(2) < 0.5)
        scores = torch.sigmoid(logits.flatten(1)) * may_propose
        return CellPredictions(
            logits.flatten(1), scores, deltas, compute_cell_centres(logits, STRIDE)
        )


def _compute_losses(predictions: CellPredictions, targets: Targets) -> Losses:
    """Assigns each cell to the nearest pin. Cells just outside a pin's core learn its box, but
    count as neither positive nor negative."""
    logits, _, deltas, cells = predictions
    top_left, bottom_right = targets.boxes[..., :2], targets.boxes[..., 2:]
    centres = (top_left + bottom_right) / 2
    sides = (bottom_right - top_left).clamp(min=1)
    distances = (cells[:, None] - centres[:, None]).abs().amax(3)
    distances = distances.masked_fill(~(targets.counted | targets.ignored)[:, None], torch.inf)
    distance, pin = distances.min(2)
    batch_index = torch.arange(len(pin), device=pin.device)[:, None]
    centre = centres[batch_index, pin]
    side = sides[batch_index, pin]
    counted = targets.counted[batch_index, pin]

    core = (0.15 * side.amin(2)).clamp(min=0.6 * STRIDE)
    positive = counted & (distance <= core)
    near = distance <= core + 0.6 * STRIDE
    focal = sigmoid_focal_loss(logits, positive.float(), alpha=-1, gamma=1.5)
    target_deltas = torch.cat([(centre - cells) / STRIDE, torch.log(side / _BASE_SIDE_PX)], 2)
    error = (deltas - target_deltas).abs()[near & counted]
    shift_weight = (2 * STRIDE / side[near & counted]).clamp(max=1)
    return {
        "objectness": (focal * (positive | ~near)).sum() / positive.sum().clamp(min=1),
        "box": ((error[:, :2] * shift_weight).sum() + error[:, 2:].sum()) / max(len(error), 1),
    }


class Pooler(nn.Module):
    side = 5

    def forward(self, images: Tensor, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        pooled: Tensor = roi_align(features["0"].float(), rois, self.side, 1 / STRIDE, 1, True)
        return pooled
