"""Rendered chains that the detector's tests share."""

from functools import cache

import numpy as np

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from service.training.simulated import get_true_ellipses
from tests.support.images import SEED


@cache
def render_chain(pin_diameter_px, size=(1600, 1200)):
    """Returns an image and its true ellipses, sorted by their distance from the image's centre."""
    camera = create_virtual_camera(size, 2500, pin_diameter_px / 22, 0.4, 0.2j)
    rendered = RunningChain(LoopConfig("roller", 100, 22, 40, SEED), camera).render_frame(0)
    ellipses = get_true_ellipses(rendered)
    distances = np.linalg.norm(ellipses[:, :2] - np.divide(size, 2), axis=1)
    return rendered.image, ellipses[np.argsort(distances)]


def select_nearby_pins(pins, x, y, max_distance_px):
    return pins[np.flatnonzero(np.hypot(*(pins.ellipses[:, :2] - (x, y)).T) < max_distance_px)]
