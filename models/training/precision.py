"""Keeps training fast on devices without native bfloat16."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.addmm, torch.Tensor.matmul)


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` supports bfloat16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


class Float32Products(TorchFunctionMode):
    """Computes bfloat16 matrix products with the float32 kernel, and rounds the result.

    Muon always multiplies in bfloat16. Without native support torch does that in a scalar loop,
    which also accumulates in float32 but takes minutes for one step of the `paper` size.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and all(arg.dtype == torch.bfloat16 for arg in args):
            return func(*(arg.float() for arg in args), **kwargs).bfloat16()
        return func(*args, **kwargs)
