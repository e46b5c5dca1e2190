import os

import numpy as np
import pytest

from service.cli.doctor import check_computer
from tests.models import gpus
from tests.service.cli.in_process import invoke_command
from tests.support.images import create_line_and_chain, run_cli_process
from tests.support.serving import format_tlsimu_table, get_camera_hook_env


def test_without_config_it_lists_cameras_and_reports_an_unusable_gpu(tlsimu, tmp_path):
    (tmp_path / "broken.cti").touch()
    env = os.environ | {"GENICAM_GENTL64_PATH": f"{tlsimu.parent}{os.pathsep}{tmp_path}"}
    process = run_cli_process("doctor", "--device", "cuda:99", env=env)
    assert process.returncode == 1
    for text in "FAIL GPU: the device cuda:99", "broken.cti cannot be", "serial SN_InterfaceA_0":
        assert text in process.stdout


def test_an_invalid_device_name_is_a_usage_error():
    assert "cuda:N" in invoke_command("doctor", "--device", "gpu").stderr


def test_a_working_gpu_reports_its_error_and_frame_rate(monkeypatch):
    monkeypatch.delenv("GENICAM_GENTL64_PATH", raising=False)
    monkeypatch.setattr("models.runtime.backends.find_missing_cuda_dependency", lambda: None)
    monkeypatch.setattr("models.runtime.backends.create_cuda_runtime", gpus.create_valid_runtime)
    gpu_result, detector_result, _ = check_computer("cuda")
    assert gpu_result == ("ok", "GPU", "agrees with the CPU to 0.000 px (limit 0.05)")
    assert detector_result[2].endswith("frames/s of 2048 x 2048 on cuda")


@pytest.mark.live
@pytest.mark.parametrize("has_incomplete_frames", [False, True])
def test_frame_delivery_of_a_genicam_camera_is_checked(tlsimu, tmp_path, has_incomplete_frames):
    file, chain = create_line_and_chain(tmp_path, 1024, format_tlsimu_table(1024) + "fps = 1000\n")
    np.save(tmp_path / "frames.npy", [chain.render_at_travel(0).image])
    if has_incomplete_frames:
        (tmp_path / "incomplete").touch()
        expected = "FAIL frames:", "were incomplete", "FAIL camera: no frame came"
    else:
        expected = "but camera.fps is 1000", "the time of their arrival", "ok   chain"
    output = run_cli_process(
        "doctor", "--config", file, env=os.environ | get_camera_hook_env(tmp_path)
    ).stdout
    for text in "found: TLSimuMono", "note features: camera.fps has no effect", *expected:
        assert text in output
