"""Ray traces a random chain, machine, camera and lighting, with exact labels."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from camera.calibration import Calibration, Floats
from camera.simulation.raster.finishes import sample_log_uniform, sample_rotation
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.raster.shapes import Array
from camera.simulation.raytracing import hardware
from camera.simulation.raytracing.backgrounds import generate_background
from camera.simulation.raytracing.chain_meshes import ChainMeshes, RunMeshes
from camera.simulation.raytracing.exposure import simulate_exposure
from camera.simulation.raytracing.heads import HEAD_KINDS, TRAINING_PROBABILITIES, HeadKind
from camera.simulation.raytracing.materials import Light, Materials
from camera.simulation.raytracing.meshes import (
    PIN_RADIUS,
    Material,
    create_circle,
    create_prism,
    create_rectangle,
    move_parts,
)
from camera.simulation.raytracing.tracer import Tracer

_R = PIN_RADIUS
_MIN_VISIBLE_RIM_FRACTION = 0.4
# A pin below both of these limits cannot be distinguished from dirt.
_SMALL_RADIUS_PX = 7.0
_MIN_CONTRAST_LEVELS = 14
_DETAIL_RADII = 1.75  # a close-up has full resolution within this distance of a pin's center
_COARSE_STEP_PX = 4  # a close-up's sample spacing elsewhere


@dataclass(frozen=True)
class TracedScene:
    images: list[NDArray[np.uint8]]  # the scene with different exposure, focus and noise
    rims: Floats  # (pins, 24, 2): pixel coordinates on the rim of each end face
    plate_steps: Floats  # (pins, 2): one pitch in pixels, towards the link whose plate is on top
    hidden: list[NDArray[np.bool_]]  # per image, a mask (pins,) of occluded or invisible pins


def render_random_scene(
    seed: tuple[int, ...],
    size: tuple[int, int],
    radius_range_px: tuple[float, float],
    exposure_count: int = 1,
    close_up: bool = False,
    unseen_kinds: bool = False,
) -> TracedScene:
    """Renders a random scene with pin radii within `radius_range_px`, in `exposure_count`
    exposures.

    A `close_up` shows a horizontal chain, with full resolution only around its pins. With
    `unseen_kinds`, the heads are of the kinds that are held out of training.
    """
    rng = np.random.default_rng(seed)
    radius_px = sample_log_uniform(rng, *radius_range_px)
    probabilities = 1.0 * (TRAINING_PROBABILITIES == 0) if unseen_kinds else TRAINING_PROBABILITIES
    kind = HEAD_KINDS[rng.choice(len(probabilities), p=probabilities / probabilities.sum())]
    camera, direction = _generate_camera(rng, size, radius_px, close_up)
    parts, pins, steps = _generate_parts(rng, kind, camera, radius_px, close_up)
    materials = Materials.create_random(rng, _R / radius_px)
    tracer = Tracer(rng, parts, materials, Light.create_random(rng, camera.camera_mm), camera)

    rims_mm = pins[:, None] + _R * create_circle(24)
    rims = camera.to_pixels(np.stack([rims_mm.real, rims_mm.imag], -1))
    in_image = ((rims > -0.5) & (rims < np.array(size) - 0.5)).all(2).any(1)
    rims = rims[in_image]
    rims_mm = rims_mm[in_image]
    ends_mm = (pins[:, None] + steps[:, None] * [-0.5, 0.5])[in_image]
    plate_steps = np.diff(camera.to_pixels(np.stack([ends_mm.real, ends_mm.imag], -1)), axis=1)[
        :, 0
    ]
    occluded = (
        tracer.is_point_visible(rims_mm).mean(1) < _MIN_VISIBLE_RIM_FRACTION
        if len(rims)
        else np.zeros(0, bool)
    )
    radiance, miss_fraction = (
        _render_close_up(tracer, size, rims)
        if close_up
        else tracer.render_pixels(_create_pixel_grid(size))
    )

    on_chain = (
        np.zeros(miss_fraction.shape, np.uint8)
        if len(rims)
        else (miss_fraction < 0.5).astype(np.uint8)
    )
    for x, y in rims.mean(1).astype(int).tolist():
        cv2.circle(on_chain, (x, y), int(2 * radius_px), (1,), -1)
    samples = radiance[on_chain > 0][::7]
    chain_radiance = float(np.percentile(samples, 75)) + 1e-4 if len(samples) else 1.0
    images = []
    for _ in range(exposure_count):
        composite = (
            radiance + miss_fraction * chain_radiance * generate_background(rng, size)
            if miss_fraction.any()
            else radiance
        )
        images.append(simulate_exposure(rng, composite / chain_radiance, radius_px, direction))
    hidden = [occluded | _find_invisible_pins(image, rims) for image in images]
    return TracedScene(images, rims, plate_steps, hidden)


def _generate_camera(
    rng: Generator, size: tuple[int, int], radius_px: float, close_up: bool
) -> tuple[Calibration, complex]:
    """Returns a random camera, and the chain's direction in the image as a complex unit vector."""
    is_horizontal = close_up or rng.random() < 0.35
    roll = np.pi * rng.integers(2) + (
        rng.normal(0, 0.05) if is_horizontal else rng.uniform(0, np.pi)
    )
    is_steep = rng.random() < (0.2 if close_up else 0.45)
    tilt = rng.uniform(0.55, 1.17) if is_steep else min(abs(rng.normal(0, 0.4)), 0.8)
    focal_px = max(max(size) * (0.6 + 1.4 * tilt), 25 * radius_px) * sample_log_uniform(rng, 1, 3)
    center_px = complex(*(np.array(size) * rng.uniform(-0.3, 0.3, 2))) * (0.3 if close_up else 1)
    axis = sample_rotation(rng)
    camera = create_virtual_camera(size, focal_px, radius_px / _R, roll, tilt * axis, center_px)
    direction = np.diff(camera.to_pixels(np.array([[0.0, 0], [1, 0]])), axis=0)[0] @ (1, 1j)
    if close_up:  # compensates for the rotation of the chain that the tilt causes
        roll -= np.angle(direction**2) / 2 + rng.normal(0, 0.03)
        return create_virtual_camera(
            size, focal_px, radius_px / _R, roll, tilt * axis, center_px
        ), 1
    return camera, complex(direction / abs(direction))


def _generate_parts(
    rng: Generator, kind: HeadKind, camera: Calibration, radius_px: float, close_up: bool
) -> RunMeshes:
    """Returns the parts of a random scene, and the pins of all its runs."""
    point_count = 12 * int(np.clip(radius_px**0.5, 1, 5))
    last_pixel = np.array(camera.image_size) - 1.0
    corners = camera.to_plane(last_pixel * [[0, 0], [0, 1], [1, 0], [1, 1]])
    extent = min(np.linalg.norm(corners, axis=1).max(), 0.8 * np.linalg.norm(camera.camera_mm))
    chain = ChainMeshes(rng, kind, point_count)
    wall_depth = chain.depth + _R * sample_log_uniform(rng, 0.3, 10)
    if rng.random() < 0.2:  # the chain lies on the wall
        wall_depth = chain.depth
    runs = [RunMeshes([], np.zeros(0, complex), np.zeros(0, complex))]
    is_straight = True
    if has_chain := close_up or rng.random() < 0.85:
        runs, is_straight = _generate_runs(rng, chain, extent, close_up)
    parts = [part for run in runs for part in run.parts]
    hardware_point_count = min(point_count, 24)
    if has_wall := rng.random() < (0.85 if close_up else 0.6):
        parts.append(
            (
                create_prism(create_rectangle(1e4 * _R, 1e4 * _R), wall_depth, wall_depth + 1),
                Material.WALL,
            )
        )
    mean_clutter_count = min((extent / chain.pitch) ** 1.5, 10) * rng.uniform(0.1, 1.2) + 3 * (
        not has_chain
    )
    clutter_count = rng.poisson(
        mean_clutter_count * (1 if has_wall else 0.4) * (0.3 if close_up else 1)
    )
    camera_mm = camera.camera_mm
    for plane_point in camera.to_plane(last_pixel * rng.random((clutter_count + (not parts), 2))):
        wall_point = complex(
            *(plane_point + (plane_point - camera_mm[:2]) * wall_depth / -camera_mm[2])
        )
        parts += move_parts(
            hardware.generate_clutter(rng, wall_depth + _R, hardware_point_count),
            wall_point,
            sample_rotation(rng),
        )
    half_width = _R * rng.uniform(1.5, 5)
    if is_straight and rng.random() < (0.45 if has_chain else 0.7):
        top = rng.uniform(min(2 * _R, wall_depth - 0.3 * _R), wall_depth - 0.3 * _R)
        rail = hardware.generate_rail(
            rng, 1.3 * extent, half_width, top, wall_depth, hardware_point_count
        )
        rail_offset = rng.choice([-1, 1]) * (
            chain.half_width + half_width + _R * rng.uniform(0.3, 2)
        )
        for row in range(1 if has_chain else rng.integers(1, 4)):
            row_y = rail_offset * has_chain + row * half_width * rng.choice([2.01, 4])
            parts += move_parts(rail, complex(rng.uniform(0, 5 * _R), row_y))
    if rng.random() < 0.13:
        parts += hardware.generate_guard(rng, 1.3 * extent)
    if rng.random() < (0.04 if close_up else 0.12):
        parts += hardware.generate_hoses(rng, extent, wall_depth)
    heads = np.concatenate([run.heads for run in runs])
    return RunMeshes(parts, heads, np.concatenate([run.plate_steps for run in runs]))


def _generate_runs(
    rng: Generator, chain: ChainMeshes, extent: float, close_up: bool
) -> tuple[list[RunMeshes], bool]:
    """Returns the chain's runs, and whether they are straight."""
    pitch = chain.pitch
    half_count = int(extent / pitch) + 2
    is_curved, is_loose, has_rows, is_slack = rng.random(4) < np.array([0.14, 0.2, 0.25, 0.2]) * (
        not close_up
    )
    if is_curved:
        return [_generate_curved_run(rng, chain, half_count)], False
    row_spacing = chain.half_width * sample_log_uniform(rng, 2.3, 5) * rng.choice([-1, 1])
    runs = []
    for row in (0, 1, -1, 2)[: rng.integers(2, 5) if has_rows else 1]:
        link_count = 2 * (int(rng.integers(1, 5)) if is_loose else half_count) + 1
        # Rows would intersect if they bent as far as a single run.
        turns = rng.normal(0, is_slack * rng.uniform(0, 0.04 if has_rows else 0.35), link_count)
        headings = turns.cumsum() - turns.cumsum()[link_count // 2]
        links = chain.generate_link_lengths(link_count) * np.exp(1j * headings)
        joints = np.append(0, links.cumsum())
        joints += complex(pitch * rng.uniform(-1, 1), row * row_spacing) - joints[link_count // 2]
        runs.append(chain.build_run(joints, is_loose))
    return runs, not is_slack


def _generate_curved_run(rng: Generator, chain: ChainMeshes, half_count: int) -> RunMeshes:
    """Returns a run of up to `2 * half_count` links along a circle, usually on a sprocket."""
    tooth_count = int(sample_log_uniform(rng, 10, 70))
    radius = chain.pitch / (2 * np.sin(np.pi / tooth_count))
    half_count = min(half_count, int(0.4 * tooth_count))
    indexes = np.arange(-half_count, half_count + 1)
    run = chain.build_run(1j * radius * (1 - np.exp(2j * np.pi * indexes / tooth_count)), False)
    if rng.random() < 0.75:
        top = chain.depth / 2
        bore_radius = radius * rng.uniform(0.1, 0.75)
        wheel = hardware.create_sprocket(radius, tooth_count, top, top + 0.6 * _R, bore_radius)
        run.parts.append((wheel.move_to(1j * radius, -1j), Material.FRAME))
    return run


def _find_invisible_pins(image: NDArray[np.uint8], rims: Floats) -> NDArray[np.bool_]:
    """Returns a mask (pins,) of the pins that cannot be seen in `image`.

    Either the pin and the plate around it are clipped to black or white, or the pin is small and
    has low contrast.
    """
    centers = rims.mean(1, keepdims=True)
    last_pixel = np.array(image.shape[::-1]) - 1
    rings = np.stack([centers + (rims - centers) * scale for scale in np.arange(0.7, 3, 0.1)], 1)
    x, y = np.moveaxis(rings.round().clip(0, last_pixel).astype(int), 3, 0)
    is_clipped = ((image[y, x] > 4) & (image[y, x] < 245)).mean((1, 2)) < 0.015
    inner_levels = cv2.blur(image, (2, 2))[y[:, :7], x[:, :7]]
    level_ranges = np.ptp(inner_levels, axis=1)
    contrast = np.median(level_ranges, axis=1)
    is_small = np.linalg.norm(rims - centers, axis=2).max(1) < _SMALL_RADIUS_PX
    return np.asarray(is_clipped | (is_small & (contrast < _MIN_CONTRAST_LEVELS)))


def _create_pixel_grid(size: tuple[int, int]) -> Array:
    """Returns the complex pixel coordinates (height, width) of an image of `size` (width,
    height)."""
    return np.asarray(np.arange(size[0]) + 1j * np.arange(size[1])[:, None], np.complex64)


def _render_close_up(tracer: Tracer, size: tuple[int, int], rims: Floats) -> list[Array]:
    """Returns the layers of `Tracer.render_pixels`, at full resolution only around the pins."""
    step = _COARSE_STEP_PX
    coarse_pixels = _create_pixel_grid((size[0] // step, size[1] // step)) * step + (step - 1) * (
        0.5 + 0.5j
    )
    layers = [cv2.resize(layer, size) for layer in tracer.render_pixels(coarse_pixels, step)]
    if len(rims):
        side_px = min(int(_DETAIL_RADII * np.ptp(rims, axis=1).max()) + 4, size[1])
        corners = np.clip(rims.mean(1) - side_px / 2, 0, np.array(size) - side_px).astype(int)
        detail_pixels = np.concatenate(
            [_create_pixel_grid((side_px, side_px)) + complex(x, y) for x, y in corners]
        )
        for layer, detail in zip(layers, tracer.render_pixels(detail_pixels), strict=True):
            layer[detail_pixels.imag.astype(int), detail_pixels.real.astype(int)] = detail
    return layers
