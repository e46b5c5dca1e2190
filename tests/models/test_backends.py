import sys

import pytest

from models.detection.loading import DeviceDetector
from models.errors import ModelError
from models.runtime.backends import get_gpu_advice


def mock_installation(monkeypatch, has_driver, has_torch):
    def load_library(name):
        if not has_driver:
            raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr("ctypes.CDLL", load_library)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object() if has_torch else None)
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it now fails


def test_a_gpu_without_torch_gets_advice(monkeypatch):
    mock_installation(monkeypatch, has_driver=True, has_torch=False)
    advice = get_gpu_advice()
    assert all(text in advice for text in ("NVIDIA GPU", "extra `torch`", "uv tool install"))


@pytest.mark.parametrize(("has_driver", "has_torch"), [(True, True), (False, True), (False, False)])
def test_other_computers_get_no_advice(monkeypatch, has_driver, has_torch):
    mock_installation(monkeypatch, has_driver, has_torch)
    assert get_gpu_advice() is None


def test_gpu_without_torch_falls_back_to_cpu_unless_explicit(monkeypatch):
    monkeypatch.setattr("models.runtime.backends._has_nvidia_driver", lambda: True)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert DeviceDetector(None, "auto").name == "onnxruntime-8bit"
    with pytest.raises(ModelError, match="cuda:1 cannot be used: torch is not installed"):
        DeviceDetector(None, "cuda:1")
