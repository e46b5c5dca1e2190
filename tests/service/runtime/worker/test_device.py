"""Device and camera settings, from a line's file to its worker's reports."""

import pytest

from service.config.line import load_line
from service.errors import SetupError
from service.runtime.supervisor import Supervisor
from service.runtime.worker.pool import _Replica
from tests.models import gpus
from tests.support.images import create_line_and_chain
from tests.support.serving import format_tlsimu_table, wait_until

SIMULATOR = '[camera]\nsource = "simulator"\n'


def wait_for_report(file, predicate):
    supervisor = Supervisor(load_line(file), 1, file.parent)
    try:
        return wait_until(
            lambda: (report := supervisor.receive_report(0.2)) and predicate(report) and report
        )
    finally:
        supervisor.stop_worker()


@pytest.mark.live
def test_worker_reports_an_unavailable_gpu(tmp_path):
    file, _ = create_line_and_chain(tmp_path, 512, SIMULATOR + '[model]\ndevice = "cuda:99"\n')
    report = wait_for_report(file, lambda report: True)
    assert (report.measured, "cuda:99 cannot be used" in report.problem) == (None, True)


@pytest.mark.live
def test_worker_reports_camera_features_that_differ_from_the_settings(tmp_path, tlsimu):
    tables = (
        format_tlsimu_table() + 'fps = 20\n[camera.features]\nPixelFormat = "Mono8"\nWidth = 64\n'
    )
    file, _ = create_line_and_chain(tmp_path, 2048, tables)
    rate, width = wait_for_report(file, lambda report: report.notes).notes
    assert (rate.startswith("camera.fps has no effect"), width) == (True, "Width is 2048, not 64")


@pytest.mark.parametrize(("gpu_fraction", "runtime"), [(0, "onnxruntime-8bit"), (0.5, "cuda")])
def test_replica_uses_a_gpu_only_with_a_nonzero_fraction(monkeypatch, gpu_fraction, runtime):
    monkeypatch.setattr("models.runtime.backends.find_missing_cuda_dependency", lambda: None)
    monkeypatch.setattr("models.runtime.backends.create_cuda_runtime", gpus.create_valid_runtime)
    assert _Replica(None, "token", gpu_fraction)._detector.name == runtime


def test_features_keep_their_order_and_types_across_tables(tmp_path):
    tables = '[[camera.features]]\nZ = "Line2"\nA = true\n[[camera.features]]\nZ = 1\nB = 1.5\n'
    file, _ = create_line_and_chain(tmp_path, 512, SIMULATOR + tables)
    features = load_line(file).file.camera.features
    assert repr(features) == "[{'Z': 'Line2', 'A': True}, {'Z': 1, 'B': 1.5}]"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ('[model]\ndevice = "gpu"', 'model.device: must be "auto"'),
        ('[model]\ndevice = "cuda"\npool = ["http://node/"]', "a pool has its own GPUs"),
        ("[camera.features]\nWidth = [1]", "camera.features: Width must be a number"),
        ("features = 3", "camera.features: must be a table"),
        ("region = [0, 0, 0, 10]", "a size above 0"),
    ],
)
def test_error_names_the_invalid_setting(tmp_path, tables, message):
    with pytest.raises(SetupError, match=message):
        create_line_and_chain(tmp_path, 512, SIMULATOR + tables)
