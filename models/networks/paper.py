"""The `paper` size: torchvision's ResNet-50 FPN, anchor RPN and multi-scale RoIAlign."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead
from torchvision.ops import MultiScaleRoIAlign

from models.networks.layers import Losses, Targets, load_pretrained

CHANNELS = 256


class ResNetBackbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fpn = resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features: dict[str, Tensor] = self.fpn(images.expand(-1, 3, -1, -1))
        return features

    def load_resnet50(self, resnet50: Path) -> None:
        load_pretrained(self.fpn.body, resnet50, "ResNet-50")


class AnchorProposer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rpn = RegionProposalNetwork(
            AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5),
            RPNHead(CHANNELS, 3),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n={"training": 1000, "testing": 500},
            post_nms_top_n={"training": 128, "testing": 200},
            nms_thresh=0.7,
        )

    def forward(
        self, images: Tensor, features: dict[str, Tensor], targets: Targets | None
    ) -> tuple[Tensor, Losses]:
        """Returns proposals (n, 5) as `batch index, x1, y1, x2, y2`, and losses for `targets`."""
        rpn_targets = targets and [
            {"boxes": boxes[counted]}
            for boxes, counted in zip(targets.boxes, targets.counted, strict=True)
        ]
        self.rpn.train(targets is not None)  # the RPN computes losses only in training mode
        image_list = ImageList(images, [images.shape[-2:]] * len(images))
        # The anchors take the features' dtype, and half precision would shift them by whole pixels.
        with torch.autocast(images.device.type, enabled=False):
            boxes, losses = self.rpn(
                image_list, {k: v.float() for k, v in features.items()}, rpn_targets
            )
        rows = [nn.functional.pad(box, (1, 0), value=i) for i, box in enumerate(boxes)]
        return torch.cat(rows), losses


class Pooler(nn.Module):
    side = 7

    def __init__(self) -> None:
        super().__init__()
        self.align = MultiScaleRoIAlign(["0", "1", "2", "3"], self.side, 2)

    def forward(self, images: Tensor, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        """`rois` (n, 5) must be sorted by batch index."""
        boxes = [rois[rois[:, 0] == i, 1:] for i in range(len(images))]
        float_features = {name: level.float() for name, level in features.items()}
        pooled: Tensor = self.align(float_features, boxes, [images.shape[-2:]] * len(images))
        return pooled
