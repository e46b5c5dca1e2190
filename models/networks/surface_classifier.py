"""The patch classifier: the detector's slim backbone, with a class for each of its cells."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d
from torchvision.models import resnet18
from torchvision.models._utils import IntermediateLayerGetter

from models.architecture import Design
from models.networks.fast import CHANNELS, STRIDE, SlimBackbone
from models.networks.layers import Losses, add_norm_relu, load_pretrained, normalize_intensity

_HARD_NEGATIVES = 6  # cells in each patch


class _PretrainedBackbone(nn.Module):
    """Three stages of ResNet-18: twenty times the computation, but far fewer training images."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.stages = IntermediateLayerGetter(resnet18(), {"layer2": "fine", "layer3": "coarse"})
        load_pretrained(self.stages, file, "ResNet-18")
        self.fine, self.coarse = (
            add_norm_relu(nn.Conv2d(width, CHANNELS, 1)) for width in (128, 256)
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.stages(2 * images.expand(-1, 3, -1, -1))
        return {
            "0": self.fine(maps["fine"])
            + interpolate(self.coarse(maps["coarse"]), scale_factor=2.0)
        }


class SurfaceModel(nn.Module):
    def __init__(
        self, classes: tuple[str, ...], false_positive_weight: float, pretrained: Path | None = None
    ) -> None:
        """`classes[0]` is defect-free. `false_positive_weight` scales the hard negatives' loss."""
        super().__init__()
        self.design = Design()
        self.classes = classes
        self._false_positive_weight = false_positive_weight
        self.backbone = _PretrainedBackbone(pretrained) if pretrained else SlimBackbone()
        self.head = nn.Conv2d(CHANNELS, len(classes), 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        """Maps uint8 `patches` (n, side, side) to (n, classes, side / 8): each class's highest
        probability in each column of cells."""
        return self._compute_logits(patches).softmax(1).amax(2)

    def compute_losses(
        self, patches: Tensor, labels: Tensor, masks: Tensor, has_mask: Tensor
    ) -> Losses:
        """`labels` (n,) are class indexes, and `masks` (n, side, side) mark the defects.

        Where `has_mask` (n,) is false the defect's position is unknown, so only the cell that fits
        the label best is trained, as in multiple-instance learning.
        """
        nll = -self._compute_logits(patches).log_softmax(1)
        label_nll = nll[torch.arange(len(labels)), labels].flatten(1)
        defect_free_nll = nll[:, 0].flatten(1)
        cells = max_pool2d(masks[:, None].float(), STRIDE)
        inside = cells.flatten(1) > 0
        near = max_pool2d(cells, 5, 1, 2).flatten(1) > 0
        is_defect_free = ~near & (has_mask | (labels == 0))[:, None]
        unmasked_defect = ~has_mask & (labels > 0)
        return {
            "defect": ((label_nll * inside).sum(1) / inside.sum(1).clamp(min=1)).mean(),
            "unmasked_defect": (label_nll.amin(1) * unmasked_defect).mean(),
            "defect_free": (defect_free_nll * is_defect_free).mean()
            + self._false_positive_weight
            * (defect_free_nll * is_defect_free).topk(_HARD_NEGATIVES).values.mean(),
        }

    def _compute_logits(self, patches: Tensor) -> Tensor:
        cells = self.head(self.backbone(normalize_intensity(patches))["0"]).float()
        return avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
