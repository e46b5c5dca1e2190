"""The documented installs, outside the checkout and with the newest releases of all dependencies."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import serve_line

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
UV = os.environ.get("UV", "uv")
MAX_INSTALL_MB = 750
PROGRAM = """
import sys
from typing import assert_type

from pinpitch import Client, detect_pins, measure_photo, survey_video

photo = measure_photo(sys.argv[1], pitch_mm=100)
assert assert_type(photo.valid, bool)
assert assert_type(detect_pins(sys.argv[1]).pins[0].x, float) > 0
assert_type(Client(), Client).close()


def count_links(video: str) -> int | None:
    return survey_video(video, chain="ANSI 80").loop_links
"""


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the working tree's tracked files."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_command("git", "ls-files", cwd=ROOT).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"]:
        run_command("git", *arguments, cwd=directory)
    return directory


def install_tool(source, directory):
    """Returns the path of the installed command."""
    environment = os.environ | {"UV_TOOL_DIR": directory, "UV_TOOL_BIN_DIR": directory / "bin"}
    run_command(UV, "tool", "install", "--python", "3.14", source, cwd="/", env=environment)
    return directory / "bin/pinpitch"


def measure_photo(pinpitch, recording):
    photo = recording / "frames/000000.png"
    return json.loads(run_command(pinpitch, "measure", "--pitch-mm", 100, "--json", photo, cwd="/"))


def test_an_install_from_a_git_url_runs_a_photo_a_video_and_the_service(
    repository, recording, video_sample, worn_line, tmp_path, monkeypatch
):
    pinpitch = install_tool(f"git+file://{repository}", tmp_path)
    assert int(run_command("du", "-sm", tmp_path / "pinpitch").split()[0]) < MAX_INSTALL_MB
    assert measure_photo(pinpitch, recording)["valid"]

    video, lengths_mm = video_sample
    survey = json.loads(
        run_command(pinpitch, "survey", "--pitch-mm", 100, "--json", video, cwd="/")
    )
    assert len(survey["links"]) == len(lengths_mm)

    monkeypatch.setattr("tests.support.serving.PINPITCH", pinpitch)
    monkeypatch.chdir(tmp_path)
    with serve_line(worn_line, tmp_path / "data") as service:
        service.wait_for_signals(warning=1)
        for path in "", "views/line.js", "vendor/uPlot.LICENSE":
            service.http.get(f"{service.url}/dashboard/{path}").raise_for_status()


def test_an_install_from_a_wheel_has_its_weights_and_a_typed_module_and_names_the_missing_extra(
    repository, recording, tmp_path
):
    run_command(UV, "build", "--wheel", "--out-dir", tmp_path, repository)
    pinpitch = install_tool(next(tmp_path.glob("*.whl")), tmp_path / "tools")
    python = tmp_path / "tools/pinpitch/bin/python"
    run_command(python, "-c", PROGRAM, recording / "frames/000000.png", cwd="/")
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", python
    run_command(*mypy, "-c", PROGRAM, cwd=tmp_path)
    for name in "models/surface.safetensors", "service/storage/migrations/env.py":
        assert list(tmp_path.glob(f"tools/pinpitch/lib/*/site-packages/{name}"))
    train = [pinpitch, "train", "--simulated", "1", "--out", tmp_path / "run"]
    process = subprocess.run(train, cwd="/", capture_output=True, text=True)
    assert (process.returncode, "'.[torch]'" in process.stderr) == (1, True)
