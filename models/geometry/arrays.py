"""Lets one function run on NumPy arrays and on torch tensors, without importing torch.

A function that calls `get_namespace` is annotated with NumPy types, and accepts tensors too. It may
use only operations that both libraries spell alike. `models.detection.tensor_program` records such
functions in a CUDA graph, so their shapes must not depend on values.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def get_namespace(array: object) -> Any:
    """Returns the module `numpy` or `torch`, whichever `array` belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


class Constant:
    """A constant array that is copied to each device once, because a CUDA graph cannot record a
    copy from the host. The warm-up run before the capture makes the copy."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        self._tensors: dict[object, Any] = {}

    def get_like(self, array: Any) -> Any:
        """Returns the values in the library and on the device of `array`."""
        if isinstance(array, np.ndarray):
            return self._values
        if array.device not in self._tensors:
            tensor = get_namespace(array).tensor(self._values, device=array.device)
            self._tensors.setdefault(array.device, tensor)  # a graph may hold an earlier copy
        return self._tensors[array.device]


def compute_row_medians(rows: NDArray[Any]) -> NDArray[Any]:
    """Returns `np.median(rows, axis=1)` of finite `rows` (n, k), without its large fixed cost."""
    ordered = np.sort(rows)
    length = rows.shape[1]
    return np.asarray((ordered[:, (length - 1) // 2] + ordered[:, length // 2]) / 2)
