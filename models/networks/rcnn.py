"""The Ellipse R-CNN: Mask R-CNN's two stages, with an ellipse in place of box and mask."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import box_iou, ps_roi_align

from models.architecture import Design
from models.networks import coder, fast, paper
from models.networks.layers import Losses, Targets, normalize_intensity
from models.networks.losses import compute_ellipse_loss

# The head gives a logit and six offsets. Zeros decode to a circle that fills the proposal.
_OUTPUT_BIAS = (0, 0, 0, math.log(0.5**0.5), math.log(0.5**0.5), 0, 0)
_OUTPUT_SCALE = (1, 0.1, 0.1, 0.2, 0.2, 0.2, 0.1)
_FOREGROUND_IOU, _BACKGROUND_IOU = 0.45, 0.3


class PooledHead(nn.Module):
    def __init__(self, pooler: fast.Pooler | paper.Pooler, channels: int, width: int) -> None:
        super().__init__()
        self.pooler = pooler
        self.layers = nn.Sequential(
            TwoMLPHead(channels * pooler.side**2, width), nn.Linear(width, 7)
        )

    def forward(self, images: Tensor, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self.pooler(images, features, rois))
        return outputs


class PositionSensitiveHead(nn.Module):
    """R-FCN's head: the mean over 3 x 3 bins of a proposal, each pooled from its own maps."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.maps = nn.Conv2d(channels, 7 * 9, 1)

    def forward(self, images: Tensor, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        maps = self.maps(features["0"]).float()
        votes: Tensor = ps_roi_align(maps, rois, 3, maps.shape[-1] / images.shape[-1], 2)
        return votes.mean((2, 3))


class EllipseRCNN(nn.Module):
    output_scale: Tensor
    output_bias: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        is_fast = design.size == "fast"
        self.backbone = fast.SlimBackbone() if is_fast else paper.ResNetBackbone()
        self.proposer = fast.CentreProposer() if is_fast else paper.AnchorProposer()
        channels = fast.CHANNELS if is_fast else paper.CHANNELS
        self.head = (
            PositionSensitiveHead(channels)
            if design.head == "rfcn"
            else PooledHead(
                fast.Pooler() if is_fast else paper.Pooler(), channels, 96 if is_fast else 1024
            )
        )
        for name, values in ("output_scale", _OUTPUT_SCALE), ("output_bias", _OUTPUT_BIAS):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """Maps uint8 `patches` (n, h, w) to rows (proposals, 7): batch index, score and ellipse."""
        images = normalize_intensity(patches)
        features = self.backbone(images)
        rois, _ = self.proposer(images, features, None)
        # A dummy proposal, dropped below, keeps empty tensors out of the exported graph.
        rois = torch.cat([rois.new_tensor([[0, 0, 0, 8, 8]]), rois])
        return self.predict_ellipses(images, features, rois)[1:]

    def predict_ellipses(self, images: Tensor, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        """Returns the rows of `forward` for `rois` (n, 5): `batch index, x1, y1, x2, y2`."""
        logits, offsets = self._run_head(images, features, rois)
        ellipses = coder.decode_ellipses(offsets, rois[:, 1:])
        return torch.cat([rois[:, :1], torch.sigmoid(logits)[:, None], ellipses], 1)

    def compute_losses(self, patches: Tensor, targets: Targets) -> Losses:
        images = normalize_intensity(patches)
        features = self.backbone(images)
        proposals, losses = self.proposer(images, features, targets)
        rois = torch.cat([proposals, _jitter_boxes(targets), _jitter_boxes(targets)])
        rois = rois[rois[:, 0].argsort(stable=True)]
        logits, offsets = self._run_head(images, features, rois)

        batch_index, boxes = rois[:, 0].long(), rois[:, 1:]
        present = (targets.counted | targets.ignored).nonzero()
        overlap = box_iou(boxes, targets.boxes[present[:, 0], present[:, 1]])
        overlap = nn.functional.pad(overlap * (batch_index[:, None] == present[:, 0]), (0, 1))
        best_iou, index = overlap.max(1)
        pin = nn.functional.pad(present[:, 1], (0, 1))[index]
        positive = (best_iou >= _FOREGROUND_IOU) & targets.counted[batch_index, pin]
        class_weight = (positive | (best_iou < _BACKGROUND_IOU)).float()
        truth = targets.ellipses[batch_index, pin][positive]
        regression = compute_ellipse_loss(
            self.design.loss, offsets[positive], boxes[positive], truth
        )
        return {
            **losses,
            "class": 2 * binary_cross_entropy_with_logits(logits, positive.float(), class_weight),
            "ellipse": 2 * regression.sum() / max(len(regression), 1),
        }

    def _run_head(
        self, images: Tensor, features: dict[str, Tensor], rois: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.design.extension:
            rois = torch.cat([rois[:, :1], coder.extend_boxes(rois[:, 1:])], 1)
        outputs = self.head(images, features, rois).float()
        outputs = outputs * self.output_scale + self.output_bias
        return outputs[:, 0], outputs[:, 1:]


def _jitter_boxes(targets: Targets) -> Tensor:
    """Returns the true boxes with noise as proposals (n, 5), so the head learns from the first step."""
    boxes = targets.boxes[targets.counted]
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    jittered = boxes + sides * (0.08 * torch.randn_like(boxes)).clamp(-0.3, 0.3)
    return torch.cat([targets.counted.nonzero()[:, :1].float(), jittered], 1)
