"""Optimizes the hidden layers' kernels with Muon, and all other parameters with AdamW."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from models.training.precision import Float32Products, has_bfloat16

_MIN_MUON_CHANNELS = 16  # kernels with fewer are input or output layers
_MAX_GRADIENT_NORM = 5.0


def _view_as_matrix(kernel: Tensor) -> Tensor:
    """Returns a 2-D view of a channels-last kernel, because Muon accepts only matrices."""
    return (kernel.permute(0, 2, 3, 1) if kernel.ndim == 4 else kernel).flatten(1)


class Optimizer:
    def __init__(self, networks: list[nn.Module], peak_learning_rate: float) -> None:
        self._networks = networks
        self._peak_learning_rate = peak_learning_rate
        self._kernels: list[Tensor] = []
        other_parameters: list[Tensor] = []
        for parameter in (parameter for network in networks for parameter in network.parameters()):
            is_kernel = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MUON_CHANNELS
            (self._kernels if is_kernel else other_parameters).append(parameter)
        self._matrices = [_view_as_matrix(kernel.detach()) for kernel in self._kernels]
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Muon(self._matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(other_parameters, weight_decay=0.0, betas=(0.9, 0.98), fused=True),
        ]

    def update_parameters(self, loss: Tensor, progress: float) -> None:
        """Backpropagates `loss` and takes one step.

        As `progress` runs from 0 to 1, the learning rate warms up, holds and decays linearly to 0.
        """
        torch.autograd.backward(loss)
        for network in self._networks:
            nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        for kernel, matrix in zip(self._kernels, self._matrices, strict=True):
            matrix.grad = None if kernel.grad is None else _view_as_matrix(kernel.grad)
        schedule_factor = min(0.05 + 50 * progress, 1, 1.3 * (1 - progress))
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._peak_learning_rate * schedule_factor
            with nullcontext() if has_bfloat16(loss.device) else Float32Products():
                optimizer.step()
        for network in self._networks:
            network.zero_grad()

    def get_state(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
