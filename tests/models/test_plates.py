"""The shipped plate network, on chains that it was not trained on."""

import cv2
import numpy as np
import pytest

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from service.measurement.backdrop import has_white_background
from service.measurement.plates import read_plates
from service.training.simulated import get_true_ellipses
from tests.support.images import SEED


@pytest.mark.parametrize("kind", ["roller", "offset"])
@pytest.mark.parametrize("tilt", [0, 0.8, 0.6 + 0.6j])
def test_kind_and_outer_links_are_read_at_a_slant(kind, tilt):
    camera = create_virtual_camera((640, 320), 2500, 1.0, 0.1, tilt)
    rendered = RunningChain(LoopConfig(kind, 100, 22, 40, SEED), camera).render_frame(0)
    pins = get_true_ellipses(rendered)[1:-1]
    plates = read_plates(rendered.image, pins, np.arange(len(pins)))
    assert plates.favors_offset == (kind == "offset")
    assert plates.outer_parity == (rendered.joints[1] % 2 if kind == "roller" else None)


def test_white_background_is_told_from_glare():
    subject = np.random.default_rng(0).integers(40, 160, (200, 300), np.uint8)
    on_white = np.full_like(subject, 255)
    on_white[80:120] = subject[80:120]
    assert has_white_background(on_white)
    assert not has_white_background(cv2.add(on_white, 130))
    assert not has_white_background(np.full_like(subject, 255))
