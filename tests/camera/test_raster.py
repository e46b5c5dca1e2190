import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from camera.simulation.raster.canvas import Canvas, Lighting, Solid
from camera.simulation.raster.chain_parts import PIN_STYLES
from camera.simulation.raster.finishes import Finish
from camera.simulation.raster.scene import create_virtual_camera, render_random_scene
from camera.simulation.raster.shapes import Disc
from models.geometry import ellipse

CAMERA = create_virtual_camera((600, 400), 400, 2, 0.7, 0.4 - 0.2j, 30 + 20j, 0.15)


@given(st.floats(0, 599), st.floats(0, 399))
def test_pixels_round_trip_through_a_wide_angle_lens(x, y):
    pixel = np.array([[x, y]])
    assert CAMERA.to_pixels(CAMERA.to_plane(pixel)) == pytest.approx(pixel, abs=1e-4)


@pytest.mark.parametrize("center", [0j, 70.3 - 11j, -40 + 61.7j])
def test_rendered_face_matches_camera_projection(center):
    canvas = Canvas(CAMERA, Lighting(0j, 200, 0.1, 1, ()))
    disc = Solid(Disc(12), center, 0, 0, Finish(0.5, 0, 1, 1, 0, 0, 0, 1, 1, 0, 0, 1))
    canvas.draw_solids([disc])
    coverage = canvas.get_radiance() / canvas.compute_face_radiance(disc)
    x, y, a, b, _ = ellipse.fit_points(
        CAMERA.to_pixels(12 * ellipse.sample_unit_circle(24) + (center.real, center.imag))
    )
    assert (np.mgrid[:400, :600] * coverage).sum((1, 2)) / coverage.sum() == pytest.approx(
        [y, x], abs=0.03
    )
    assert coverage.sum() == pytest.approx(np.pi * a * b, rel=0.003)


def test_seed_is_reproducible_and_pin_styles_differ():
    images = [
        render_random_scene((1, 1), (256, 256), (20, 21), (style,)).image.tobytes()
        for style in (*PIN_STYLES, "flat")
    ]
    assert images[0] == images[-1]
    assert len(set(images)) == len(PIN_STYLES)
