import numpy as np
import pytest

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.raytracing.heads import HEAD_KINDS, generate_head
from camera.simulation.raytracing.materials import Light, Materials
from camera.simulation.raytracing.meshes import (
    PIN_RADIUS,
    Material,
    create_circle,
    create_prism,
    create_rod,
)
from camera.simulation.raytracing.scene import render_random_scene
from camera.simulation.raytracing.tracer import Tracer
from models.geometry import ellipse

PIXELS = np.arange(96) + 1j * np.arange(96)[:, None]
CAMERA = create_virtual_camera((96, 96), 2000, 2, 0.3, 0.4 + 0.3j, 3.3 - 2.6j)


def create_tracer(parts, camera=CAMERA):
    rng = np.random.default_rng(0)
    return Tracer(
        rng,
        parts,
        Materials.create_random(rng, 0.5),
        Light.create_random(rng, camera.camera_mm),
        camera,
    )


def test_traced_face_matches_camera_projection():
    _, miss_fraction = create_tracer(
        [(create_prism(PIN_RADIUS * create_circle(96), 0, 1e-3), Material.PIN)]
    ).render_pixels(PIXELS)
    rim = PIN_RADIUS * create_circle(96)
    center = ellipse.fit_points(CAMERA.to_pixels(np.column_stack([rim.real, rim.imag])))[:2] @ (
        1,
        1j,
    )
    assert abs(np.average(PIXELS, weights=1 - miss_fraction) - center) < 0.04


@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_rim_is_occluded_by_a_wire_but_not_by_its_own_head(kind):
    head = generate_head(np.random.default_rng(1), kind, 36)
    wire = create_rod(-30j, 30j, -20, 2), Material.FRAME
    visible = create_tracer(
        [*head.parts, wire], create_virtual_camera((96, 96), 2000, 2)
    ).is_point_visible(PIN_RADIUS * create_circle(12))
    assert np.flatnonzero(~visible).tolist() == [3, 9]


def test_scene_is_reproducible_and_labels_match_detections(detector):
    scenes = [
        render_random_scene((9, number), (448, 160), (10, 20), close_up=True)
        for number in (0, 1, 2, 0)
    ]
    assert np.array_equal(scenes[0].images[0], scenes[3].images[0])
    errors = [
        np.linalg.norm(scene.rims.mean(1) - center, axis=1).min()
        for scene in scenes[:3]
        for center in detector(scene.images[0]).ellipses[:, :2]
    ]
    assert len(errors) >= 6 and np.median(errors) < 0.4
