"""The three networks that one weights file holds."""

from dataclasses import replace

import torch
from torch import nn

from models.architecture import Design
from models.errors import ModelError
from models.networks.gate import Gate
from models.networks.rcnn import EllipseRCNN
from models.networks.refiner import Refiner
from models.weights import Weights


class PinModel(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.gate = Gate()
        self.rcnn = EllipseRCNN(design)
        self.refiner = Refiner(design.covariance)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_weights(cls, weights: Weights) -> "PinModel":
        model = cls(weights.design)
        expected = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        actual = {name: tensor.shape for name, tensor in weights.tensors.items()}
        try:
            model.load_state_dict({name: torch.tensor(t) for name, t in weights.tensors.items()})
        except RuntimeError as error:
            name = next(key for key in expected | actual if actual.get(key) != expected.get(key))
            raise ModelError(
                f"the weights do not match their architecture: tensor {name} has shape "
                f"{actual.get(name)}, expected {expected.get(name)}"
            ) from error
        return model

    def replace_refiner(self, other: "PinModel") -> None:
        self.refiner = other.refiner
        self.design = replace(self.design, covariance=other.design.covariance)


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
