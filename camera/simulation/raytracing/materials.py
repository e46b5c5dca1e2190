"""Random materials and lighting for the ray tracer."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import (
    Finish,
    generate_lettering,
    sample_log_uniform,
    sample_rotation,
)
from camera.simulation.raster.shapes import Array
from camera.simulation.raytracing.meshes import PIN_RADIUS, Material

TEXTURE_SIZE = 256
SKY_SIZE = 32
LAMP_COUNT = 2


@dataclass(frozen=True)
class Materials:
    """The parameters and textures of every material, indexed by `Material`."""

    table: Array  # (materials, 4): albedo, metalness, roughness, texels per mm
    textures: Array  # (materials, size, size, 4): diffuse and glossy factor, slope in x and y

    @classmethod
    def create_random(cls, rng: Generator, pixel_mm: float) -> "Materials":
        dirt = rng.choice([0.0, 0.1, 0.3, 0.5, 0.8], p=[0.22, 0.2, 0.23, 0.22, 0.13])
        steel = _Surface.create_random(rng, dirt)
        if rng.random() < 0.15:  # black oxide under a film of oil
            steel = replace(
                steel,
                albedo=sample_log_uniform(rng, 0.02, 0.12),
                roughness=sample_log_uniform(rng, 0.05, 0.3),
                bump_strength=sample_log_uniform(rng, 0.05, 1.5),
            )
        pin = steel if rng.random() < 0.55 else _Surface.create_random(rng, dirt)
        pin = replace(pin, albedo=steel.albedo * np.exp(rng.normal(0.2, 0.4)))
        pin = replace(pin, roughness=pin.roughness * rng.uniform(0.5, 1.1))
        outer = replace(steel, has_lettering=rng.random() < 0.2)
        if rng.random() < 0.12:  # painted or coated
            outer = replace(outer, albedo=sample_log_uniform(rng, 0.03, 0.9), metalness=0.0)
        others = [_Surface.create_random(rng, rng.choice([0, dirt, dirt, 0.7])) for _ in range(4)]
        roller, wall, frame, fastener = others
        if rng.random() < 0.2:  # paper or a light table
            wall = replace(wall, albedo=rng.uniform(0.6, 0.95), metalness=0.0, bump_strength=0.0)
        surfaces = {
            Material.PIN: pin,
            Material.OUTER: outer,
            Material.INNER: replace(steel, albedo=steel.albedo * np.exp(rng.normal(0, 0.25))),
            Material.ROLLER: steel if rng.random() < 0.4 else roller,
            Material.WALL: replace(
                wall, metalness=0.4 * wall.metalness, has_lettering=rng.random() < 0.1
            ),
            Material.FRAME: frame,
            Material.FASTENER: pin if rng.random() < 0.5 else fastener,
            Material.GREASE: _Surface(
                steel.finish, sample_log_uniform(rng, 0.005, 0.1), 0, 0.12, 0
            ),
        }
        table = []
        textures = []
        texture_cache = dict[tuple[Finish, bool], Array]()
        for material, surface in surfaces.items():
            texel_mm = pixel_mm * (1.6 if material == Material.WALL else 0.9)
            if (key := (surface.finish, surface.has_lettering)) not in texture_cache:
                texture_cache[key] = surface.render_texture(rng, texel_mm)
            table.append(
                (min(surface.albedo, 0.95), surface.metalness, surface.roughness, 1 / texel_mm)
            )
            textures.append(texture_cache[key])
        return cls(np.array(table, np.float32), np.array(textures, np.float32))


@dataclass(frozen=True)
class _Surface:
    finish: Finish
    albedo: float
    metalness: float
    roughness: float
    bump_strength: float
    has_lettering: bool = False

    @classmethod
    def create_random(cls, rng: Generator, dirt: float) -> "_Surface":
        finish = Finish.create_random(rng, PIN_RADIUS * sample_log_uniform(rng, 0.7, 2.5), dirt)
        metalness = rng.uniform(0.3, 0.97) if rng.random() < 0.85 else 0.0
        bump_strength = sample_log_uniform(rng, 0.01, 0.5) * (rng.random() < 0.5)
        return cls(
            finish, finish.albedo, metalness, sample_log_uniform(rng, 0.07, 0.6), bump_strength
        )

    def render_texture(self, rng: Generator, texel_mm: float) -> Array:
        y, x = np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE].astype(np.float32) * np.float32(texel_mm)
        points = x + np.complex64(1j) * y
        texture_offset = complex(*rng.uniform(0, 1000 * self.finish.texel_mm, 2))
        diffuse, glossy = self.finish.sample_reflectance(points + texture_offset, texel_mm)
        slopes = [
            cv2.Sobel(diffuse, -1, *axis, scale=self.bump_strength / 4) for axis in ((1, 0), (0, 1))
        ]
        if self.has_lettering:
            text_spacing = PIN_RADIUS * rng.uniform(4, 9)
            tiled = (
                x % text_spacing
                + np.complex64(1j) * (y % (0.6 * text_spacing))
                - text_spacing * (0.5 + 0.3j)
            )
            slope, albedo_factor = generate_lettering(rng, text_spacing * rng.uniform(0.4, 0.7))(
                tiled
            )
            diffuse = diffuse * albedo_factor
            glossy = glossy * albedo_factor
            slopes = [slopes[0] + slope.real, slopes[1] + slope.imag]
        return np.dstack([diffuse, glossy, *slopes])


@dataclass(frozen=True)
class Light:
    lamps: Array  # (LAMP_COUNT, 5): position, radius, and irradiance at the origin
    sky: Array  # (size, size): environment radiance, indexed by a direction's y and x

    @classmethod
    def create_random(cls, rng: Generator, camera_mm: Array) -> "Light":
        """Returns one or two lamps near the camera or to one side, and an uneven environment."""
        distance = float(np.linalg.norm(camera_mm))
        lamps = []
        for strength in 1.0, sample_log_uniform(rng, 0.1, 1) * (rng.random() < 0.5):
            offset = sample_rotation(rng) * distance * sample_log_uniform(rng, 0.05, 1.4)
            origin = camera_mm if rng.random() < 0.6 else np.array([0, 0, -distance])
            position = (origin + np.array([offset.real, offset.imag, 0])) * rng.uniform(0.6, 1.3)
            lamps.append((*position, distance * sample_log_uniform(rng, 0.015, 0.3), strength))
        cell_count = rng.integers(2, 9)
        patches = rng.normal(0, rng.uniform(0.1, 1.6), (cell_count, cell_count))
        sky = np.exp(cv2.resize(patches, (SKY_SIZE,) * 2, interpolation=cv2.INTER_CUBIC))
        sky *= sample_log_uniform(rng, 0.04, 4) / sky.mean()
        return cls(np.array(lamps, np.float32), sky.astype(np.float32))
