import os
from functools import partial

import numpy as np
import pytest
from hypothesis import settings

from models.detection.detector import Detector
from service.parallel import configure_frame_processing
from tests.support import images
from tests.support.images import write_looped_line
from tests.support.postgresql import run_private_server
from tests.support.serving import TLSIMU
from tests.support.shared_files import create_files_once
from tests.support.videos import write_loop_video

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
configure_frame_processing()


@pytest.fixture(scope="session")
def detector():
    return Detector.from_file()


@pytest.fixture(scope="session")
def tlsimu():
    """The path of TLSimu, the GenICam reference producer that `make test` installs."""
    if not TLSIMU.exists() and not os.environ.get("CI"):
        pytest.skip("the TLSimu producer is not installed: run `make test`")
    return TLSIMU


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """The output directory of `pinpitch simulate`: 1.5 laps of a 12-link chain, elongated 1 %."""

    def write_recording(directory):
        options = "--frames", 60, "--size", 1024, "--links", 12, "--seed", images.SEED
        images.run_cli("simulate", "--out", directory / "line", *options)

    return create_files_once(tmp_path_factory, "recording", write_recording) / "line"


@pytest.fixture(scope="session")
def video_sample(tmp_path_factory):
    """The path of a hand-held video, and the true lengths (links,) of its links in mm."""

    def write_sample(directory):
        np.save(directory / "lengths_mm.npy", write_loop_video(directory / "IMG_0001.mp4"))

    directory = create_files_once(tmp_path_factory, "video", write_sample)
    return directory / "IMG_0001.mp4", np.load(directory / "lengths_mm.npy")


@pytest.fixture(scope="session")
def postgresql():
    with run_private_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """The environment variables that select an empty database, once per supported backend."""
    return (
        {} if request.param == "sqlite" else request.getfixturevalue("postgresql").create_database()
    )


@pytest.fixture(scope="session")
def worn_line(tmp_path_factory):
    """The line file of a 3,000-frame recording of a chain that is past its warning limit."""
    return (
        create_files_once(tmp_path_factory, "worn", partial(write_looped_line, fps=30))
        / "line.toml"
    )
