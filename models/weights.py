"""The weights file: one safetensors file with the tensors, their architecture and the CPU graphs.

The ONNX graphs are stored inside the file, so trained weights run on ONNX Runtime without an export
step, a cache directory or an import of torch.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from models.architecture import Design
from models.atomic_file import write_atomically
from models.errors import ModelError

FORMAT_VERSION = 2
SHIPPED_WEIGHTS_PATH = Path(__file__).with_name("fast.safetensors")
SHIPPED_OBLIQUE_WEIGHTS_PATH = Path(__file__).with_name("oblique.safetensors")
SHIPPED_SURFACE_WEIGHTS_PATH = Path(__file__).with_name("surface.safetensors")
SHIPPED_PLATE_WEIGHTS_PATH = Path(__file__).with_name("plates.safetensors")
_GRAPH_PREFIX = "onnx/"


def compute_weights_id(path: Path | None) -> str:
    """Returns the checksum that identifies the file in records. None selects the shipped weights."""
    return hashlib.sha256(_require_file(path or SHIPPED_WEIGHTS_PATH).read_bytes()).hexdigest()[:8]


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ModelError(f"{path}: no such weights file")
    return path


@dataclass(frozen=True)
class Weights:
    design: Design
    tensors: dict[str, NDArray[Any]]
    graphs: dict[str, bytes] = field(default_factory=dict)
    gate_score: float = 0.92  # a patch with this gate score or more is always searched
    candidate_score: float = 0.15  # the lowest R-CNN score that is passed to the refiner
    pin_score: float = 0.5  # the lowest final score that is reported as a pin
    defect_score: float = 0.5  # the lowest score that is reported as a surface defect
    classes: tuple[str, ...] = ()  # surface weights only; the first is the defect-free class

    @classmethod
    def from_file(cls, path: Path = SHIPPED_WEIGHTS_PATH, surface: bool = False) -> "Weights":
        try:
            with safe_open(_require_file(path), "np") as file:
                header = json.loads((file.metadata() or {})["pinpitch"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (version := header.pop("format")) > FORMAT_VERSION:
                raise ModelError(f"{path} has weights format {version}: upgrade pinpitch to use it")
            graphs = {
                name.removeprefix(_GRAPH_PREFIX): tensors.pop(name).tobytes()
                for name in list(tensors)
                if name.startswith(_GRAPH_PREFIX)
            }
            header["classes"] = tuple(header.get("classes", ()))
            if bool(header["classes"]) != surface:
                actual, expected = ("pin", "surface") if surface else ("surface", "pin")
                raise ModelError(f"{path} holds {actual} weights, expected {expected} weights")
            # Format 1 has no "covariance" key.
            design = Design(**{"covariance": False} | header.pop("design"))
            return cls(design, tensors, graphs, **header)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{path} is not a pinpitch weights file, or is damaged") from error

    def to_graphs_only(self) -> "Weights":
        """Returns the float32 graphs alone, which run on a CPU but cannot be trained further."""
        graphs = {name: self.graphs[name] for name in ("gate", "rcnn", "refiner")}
        return replace(self, tensors={}, graphs=graphs)

    def write_file(self, path: Path) -> None:
        scores = {name: value for name, value in vars(self).items() if name.endswith("_score")}
        header = {
            "format": FORMAT_VERSION,
            "design": asdict(self.design),
            "classes": self.classes,
            **scores,
        }
        graphs = {
            _GRAPH_PREFIX + name: np.frombuffer(data, np.uint8)
            for name, data in self.graphs.items()
        }
        with write_atomically(path) as temporary:
            temporary.write_bytes(save(self.tensors | graphs, {"pinpitch": json.dumps(header)}))
