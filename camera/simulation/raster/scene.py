"""Renders images of a chain in its surroundings, with exact ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from camera.calibration import Calibration, Floats
from camera.simulation.raster import backdrop
from camera.simulation.raster.canvas import Canvas, Lighting, Solid
from camera.simulation.raster.chain_parts import ChainKind, ChainModel, PinStyle
from camera.simulation.raster.damage import DamageKind, generate_damage
from camera.simulation.raster.finishes import sample_log_uniform
from camera.simulation.raster.sensor import Sensor, apply_jpeg_artifacts
from camera.simulation.raster.shapes import Array, Sprocket

_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(24) / 24)


@dataclass(frozen=True)
class LabeledImage:
    """A rendered image with the ground truth of each pin that is at least partly inside it."""

    image: NDArray[np.uint8]
    rims: Floats  # (pins, 24, 2): pixel coordinates on the rim of each end face
    joints: NDArray[np.int64]  # (pins,): each pin's joint index in the chain
    along_mm: Floats  # (pins,): position along the chain, from the plane's origin
    kind: ChainKind


def _to_xy(points: Array) -> Floats:
    return np.stack([points.real, points.imag], -1)


def create_virtual_camera(
    size: tuple[int, int],
    focal_px: float,
    px_per_mm: float,
    roll: float = 0.0,
    tilt: complex = 0,
    center_px: complex = 0,
    barrel: float = 0.0,
) -> Calibration:
    """Returns a camera that projects the plane's origin to `center_px` from the image center.

    `size` is (width, height). `roll` is the angle of the plane's x axis in the image, and `tilt` is
    a rotation vector in the plane, both in radians. `barrel` is the negated distortion coefficient
    k1.
    """
    rotation = (
        cv2.Rodrigues(np.array([0.0, 0.0, roll]))[0]
        @ cv2.Rodrigues(np.array([tilt.real, tilt.imag, 0.0]))[0]
    )
    matrix = [[focal_px, 0, (size[0] - 1) / 2], [0, focal_px, (size[1] - 1) / 2], [0, 0, 1]]
    return Calibration(
        image_size=size,
        camera_matrix=np.array(matrix, float),
        distortion=np.array([-barrel, barrel / 5, 0, 0, 0]),
        rvec=np.asarray(cv2.Rodrigues(rotation)[0], float).ravel(),
        tvec_mm=np.array([center_px.real, center_px.imag, focal_px]) / px_per_mm,
    )


class Scene:
    """A chain that runs along the plane's x axis, or curves away from it with `curvature` (1/mm).

    The surroundings are rendered once, and each image draws the chain over a copy of them.
    """

    def __init__(
        self,
        rng: Generator,
        calibration: Calibration,
        model: ChainModel,
        sensor: Sensor,
        curvature: float = 0.0,
    ) -> None:
        self.calibration = calibration
        self.model = model
        self.sensor = sensor
        self._rng = rng
        self._curvature = curvature
        radius = model.pin.shape.bounding_radius
        self._wall_depth = model.depth + radius * sample_log_uniform(rng, 0.6, 10)
        last_pixel = np.array(calibration.image_size) - 1.0
        corners = calibration.to_plane(last_pixel * [[0, 0], [0, 1], [1, 0], [1, 1]])
        self._view_radius_mm = float(np.linalg.norm(corners, axis=1).max()) + radius
        self._draw_radius_mm = self._view_radius_mm + 2 * model.pitch
        if curvature:
            self._draw_radius_mm = min(self._draw_radius_mm, 2.6 / abs(curvature))

        self._backdrop = Canvas(calibration, Lighting.create_random(rng, calibration, 0))
        chain_radiance = self._backdrop.compute_face_radiance(model.outer)
        if rng.random() < 0.1:
            self._backdrop.fill_background(
                chain_radiance * rng.choice([0, sample_log_uniform(rng, 1.5, 12)])
            )
        else:
            self._draw_surroundings(last_pixel)
        self._gain = sensor.compute_gain(calibration.image_size, chain_radiance)

    def _draw_surroundings(self, last_pixel: Floats) -> None:
        rng = self._rng
        model = self.model
        wall_depth = self._wall_depth
        clutter_count = rng.poisson(
            min((self._view_radius_mm / model.pitch) ** 1.5, 20) * rng.uniform(0.3, 2.2) + 0.7
        )
        on_plane = self.calibration.to_plane(last_pixel * rng.random((clutter_count, 2)))
        camera_mm = self.calibration.camera_mm
        positions = on_plane + (on_plane - camera_mm[:2]) * wall_depth / -camera_mm[2]
        self._backdrop.draw_solids(
            backdrop.generate_wall(rng, model, [complex(*xy) for xy in positions], wall_depth)
        )
        if rng.random() < 0.25:
            self._backdrop.blur_content(sample_log_uniform(rng, 1, 6))
        if self._curvature:
            radius = 1 / abs(self._curvature)
            wheel = Sprocket(radius, round(2 * np.pi * radius / model.pitch))
            top = model.roller.top + 1e-3
            finish = model.inner.finish.jitter_albedo(rng, 0.7)
            self._backdrop.draw_solids(
                [Solid(wheel, 1j / self._curvature, top, wall_depth, finish)]
            )
        elif rng.random() < 0.6:
            self._backdrop.draw_solids(
                backdrop.generate_rail(rng, model, 2 * self._draw_radius_mm, wall_depth)
            )

    def render_chain(
        self,
        spacings_mm: Floats,
        travel_mm: float = 0.0,
        joints: range | None = None,
        noise: Generator | None = None,
    ) -> LabeledImage:
        """Renders the loop whose link `i` is `spacings_mm[i]` long, with joint 0 at `travel_mm`.

        `joints` limits the chain to that range of joints, which may be empty. Images that are
        rendered concurrently need a `noise` generator each to be reproducible.
        """
        link_count = len(spacings_mm)
        lap_mm = float(spacings_mm.sum())
        laps = np.arange(
            (-self._draw_radius_mm - travel_mm) // lap_mm,
            (self._draw_radius_mm - travel_mm) // lap_mm + 1,
        )
        along_mm = (
            travel_mm + lap_mm * laps[:, None] + np.cumsum(spacings_mm) - spacings_mm
        ).ravel()
        joint_indexes = (
            (link_count * laps[:, None] + np.arange(link_count)).ravel().astype(np.int64)
        )
        is_drawn = np.abs(along_mm) < self._draw_radius_mm
        if joints is not None:
            is_drawn &= (joint_indexes >= joints.start) & (joint_indexes < joints.stop)
        along_mm = along_mm[is_drawn]
        joint_indexes = joint_indexes[is_drawn] % link_count
        curvature = self._curvature
        centers = (
            (np.exp(1j * curvature * along_mm) - 1) / (1j * curvature)
            if curvature
            else along_mm + 0j
        )

        canvas = self._backdrop.copy_buffers()
        canvas.draw_solids(
            self._generate_solids(joint_indexes, centers, open_ends=joints is not None)
        )
        image = self.sensor.expose_image(canvas.get_radiance() * self._gain, noise or self._rng)

        # The distortion model is not monotonic far outside the image, so only nearby pins are
        # projected.
        nearby = np.flatnonzero(np.abs(centers) < self._view_radius_mm)
        rims_mm = _to_xy(
            centers[nearby, None] + self.model.pin.shape.bounding_radius * _UNIT_CIRCLE
        )
        rims = self.calibration.to_pixels(rims_mm)
        visible = ((rims > -0.5) & (rims < np.array(image.shape[::-1]) - 0.5)).all(2).any(1)
        visible &= (
            np.abs(self.calibration.to_plane(rims[:, 0]) - rims_mm[:, 0]).max(1, initial=0) < 0.01
        )
        return LabeledImage(
            image,
            rims[visible],
            joint_indexes[nearby][visible],
            along_mm[nearby][visible],
            self.model.kind,
        )

    def _generate_solids(
        self, joint_indexes: Array, centers: Array, open_ends: bool
    ) -> Iterator[Solid]:
        points = [complex(center) for center in centers]
        for index, start, end in zip(joint_indexes.tolist(), points, points[1:], strict=False):
            yield from self.model.generate_link(index, start, end, self._wall_depth)
        for index, point in zip(joint_indexes.tolist(), points, strict=True):
            yield from self.model.generate_joint(index, point, 1)
        if open_ends and len(points) > 1:
            for end, neighbor in (points[0], points[1]), (points[-1], points[-2]):
                yield from self.model.generate_open_end(end, 2 * end - neighbor, self._wall_depth)


def compute_worn_spacings(
    kind: ChainKind, pitch_mm: float, link_count: int, elongation_pct: float | Floats
) -> Floats:
    """Returns the link lengths (links,) in mm. In roller chain only the inner (odd) links
    elongate."""
    wear_factors = np.ones(link_count) if kind == "offset" else 2.0 * (np.arange(link_count) % 2)
    return pitch_mm * (1 + wear_factors * elongation_pct / 100)


def render_random_scene(
    seed: tuple[int, ...],
    size: tuple[int, int],
    radius_range_px: tuple[float, float],
    styles: tuple[PinStyle, ...] = (),
    paint_probability: float = 0.0,
) -> LabeledImage:
    """Renders a random chain, camera, lighting and background.

    `size` is (width, height), and `radius_range_px` bounds the pin radius. With
    `paint_probability`, the outer links are painted much lighter or darker.
    """
    rng = np.random.default_rng(seed)
    radius_px = sample_log_uniform(rng, *radius_range_px)
    radius = 10.0
    pitch = radius * (rng.uniform(5.5, 13.5) if rng.random() < 0.92 else rng.uniform(13, 20))
    style = styles[rng.integers(len(styles))] if styles else None
    model = ChainModel.create_random(
        rng, "offset" if rng.random() < 0.12 else "roller", pitch, radius, style
    )
    # Paint has its own generator, so that it does not affect the other random values.
    paint_rng = np.random.default_rng((*seed, 1))
    if paint_rng.random() < paint_probability:
        for link in range(0, 64, 2):
            if paint_rng.random() < 0.7:
                model.paint[link] = (
                    sample_log_uniform(paint_rng, 2, 12)
                    if paint_rng.random() < 0.8
                    else sample_log_uniform(paint_rng, 0.1, 0.4)
                )

    roll = rng.uniform(-np.pi, np.pi) if rng.random() < 0.65 else rng.normal(0, 0.08)
    tilt = min(abs(rng.normal(0, 0.45)), 0.95) * np.exp(2j * np.pi * rng.random())
    focal_px = max(max(size) * (0.7 + 1.5 * abs(tilt)), 25 * radius_px) * sample_log_uniform(
        rng, 1, 3
    )
    center_px = complex(*(np.array(size) * rng.uniform(-0.3, 0.3, 2)))
    calibration = create_virtual_camera(
        size, focal_px, radius_px / radius, roll, tilt, center_px, rng.uniform(0, 0.1)
    )
    sensor = Sensor.create_random(rng, radius_px, complex(np.exp(1j * roll)))
    curvature = rng.choice([-1, 1]) / (pitch * rng.uniform(2.5, 12)) if rng.random() < 0.08 else 0
    scene = Scene(rng, calibration, model, sensor, float(curvature))

    variant = rng.random()
    joints = None if variant > 0.24 else range(0 if variant < 0.16 else 2 * rng.integers(1, 4))
    spacings = compute_worn_spacings(model.kind, pitch, 64, rng.uniform(0, 3))
    labeled = scene.render_chain(spacings, -pitch * rng.uniform(0, 2), joints)
    return (
        replace(labeled, image=apply_jpeg_artifacts(labeled.image, rng))
        if rng.random() < 0.3
        else labeled
    )


def has_room_for_damage(model: ChainModel, link: int) -> bool:
    return model.get_exposed_face(link)[0].real > 0.1 * model.pitch


def render_random_plate(
    seed: tuple[int, ...], side_px: int, kind: DamageKind | None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Renders a horizontal close-up of one pitch of roller chain. Returns the image and its damage
    mask (255 on a defect of `kind`)."""
    rng = np.random.default_rng(seed)
    pitch = 10 * rng.uniform(6, 13)
    pitch_px = side_px * rng.uniform(0.55, 1)
    model = ChainModel.create_random(rng, "roller", pitch, 10)
    link = int(rng.integers(2))
    link *= has_room_for_damage(model, link) or kind is None
    (half_size, depth) = model.get_exposed_face(link)
    damaged_points = np.zeros(0, complex)
    if kind and has_room_for_damage(model, link):
        model.damage[link], damaged_points = generate_damage(rng, kind, pitch, half_size)
    size = round(1.12 * pitch_px)
    tilt = complex(*rng.normal(0, 0.22, 2).clip(-0.6, 0.6))
    calibration = create_virtual_camera((size, size), 6 * size, pitch_px / pitch, 0, tilt)
    sensor = Sensor.create_random(rng, 0.1 * pitch_px, 1)
    sensor = replace(sensor, level=sample_log_uniform(rng, 0.15, 0.7), motion_blur_px=0j)
    link_center = pitch * rng.uniform(-0.3, 0.3)
    scene = Scene(rng, calibration, model, sensor)
    image = scene.render_chain(np.full(8, pitch), link_center - (link + 0.5) * pitch).image
    camera_mm = calibration.camera_mm
    on_plane = camera_mm[:2] + (_to_xy(damaged_points + link_center) - camera_mm[:2]) * camera_mm[
        2
    ] / (camera_mm[2] - depth)
    pixels = calibration.to_pixels(on_plane).round().astype(int)
    mask = np.zeros_like(image)
    x, y = pixels[((pixels >= 0) & (pixels < size)).all(1)].T
    mask[y, x] = 255
    return image, mask
