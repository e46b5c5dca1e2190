"""The architecture options that a weights file records. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal

Size = Literal["fast", "paper"]
Loss = Literal["combined", "gaussian", "kld", "smooth-l1"]
Head = Literal["fc", "rfcn"]


@dataclass(frozen=True)
class Design:
    size: Size = "fast"
    extension: bool = True  # pool from the proposal's enclosing square
    loss: Loss = "combined"
    head: Head = "fc"
    covariance: bool = True  # the refiner predicts the full covariance of centre and shape

    @property
    def input_level(self) -> int:
        """The pyramid level of the R-CNN's input patches."""
        return 1 if self.size == "fast" else 0

    @property
    def is_exportable(self) -> bool:
        """Whether ONNX graphs and the tensor program support this architecture. They do not support
        torchvision's anchor RPN and position-sensitive pooling."""
        return self.size == "fast" and self.head == "fc"
