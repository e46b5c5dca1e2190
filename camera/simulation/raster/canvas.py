"""Rasterizes extruded solids through a calibrated camera, with chamfers, side walls and shadows.

Each pixel's ray is intersected with the solid, so outlines agree exactly with the camera model.
Pixels are stored in 8 x 8 tiles, and a solid updates only the tiles near it. Lengths are in mm.
Depth is 0 at the pins' faces and increases away from the camera.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from camera.calibration import Calibration
from camera.simulation.raster.finishes import Finish, Relief, sample_log_uniform, sample_rotation
from camera.simulation.raster.shapes import Array, Shape

_TILE_SIZE = 8
_CORNER_INDEXES = np.array(
    [0, _TILE_SIZE - 1, _TILE_SIZE * (_TILE_SIZE - 1), _TILE_SIZE * _TILE_SIZE - 1]
)
_TILE_BATCH_SIZE = 512  # keeps the temporaries in cache


@dataclass(frozen=True)
class Solid:
    """A 2D shape extruded from depth `top` to depth `bottom`."""

    shape: Shape  # the outline of the face, inside the chamfer
    center: complex
    top: float
    bottom: float
    finish: Finish
    rotation: complex = 1  # of unit length
    chamfer: float = 0.0
    bevel: float = 1.0  # the chamfer's depth over its width
    relief: Relief | None = None
    texture_offset: complex = 0  # gives each solid a different part of the texture
    shadow_range: float = 0.0  # maximum distance below `bottom` at which it casts a shadow
    grime: float = 0.0  # darkness of the dirt around its base, in [0, 1]

    @property
    def occlusion_mm(self) -> float:
        """Half the width of the ambient occlusion band around the base."""
        return float(0.5 * min(self.bottom - self.top, self.shape.bounding_radius))

    def to_local(self, points: Array) -> Array:
        """Converts complex `points` from plane coordinates to the shape's coordinates."""
        local_points: Array = (points - complex(self.center)) * complex(self.rotation).conjugate()
        return local_points


@dataclass(frozen=True)
class Lighting:
    """One lamp that casts shadows, and fill lights that do not.

    A direction is a slope: the offset `x + yj` per unit of height.
    """

    lamp: complex  # position, projected onto the plane
    lamp_height: float
    softness: float
    ambient: float
    fills: tuple[tuple[complex, float], ...]  # direction, strength

    @classmethod
    def create_random(cls, rng: Generator, calibration: Calibration, target: complex) -> "Lighting":
        x, y, z = map(float, calibration.camera_mm)
        lamp_origin = complex(x, y) if rng.random() < 0.4 else target
        return cls(
            lamp=lamp_origin - z * sample_rotation(rng) * rng.uniform(0.05, 1.3),
            lamp_height=-z * rng.uniform(0.8, 1.4),
            softness=sample_log_uniform(rng, 0.02, 0.5),
            ambient=sample_log_uniform(rng, 0.06, 1.5),
            fills=tuple(
                (
                    sample_rotation(rng) * sample_log_uniform(rng, 0.2, 4),
                    sample_log_uniform(rng, 0.03, 0.7),
                )
                for _ in range(rng.integers(0, 3))
            ),
        )

    def get_lamp_direction(self, point: complex) -> complex:
        """Returns the direction from `point` to the lamp, as a slope."""
        return (self.lamp - point) / self.lamp_height


def _to_unit_vector(slope: complex) -> tuple[complex, float]:
    """Returns the unit vector of `slope`, as its complex xy component and its z component."""
    z = (1 + abs(slope) ** 2) ** -0.5
    return slope * z, z


class Canvas:
    """Buffers of direct radiance (from the lamp), ambient radiance and depth for every pixel."""

    def __init__(self, calibration: Calibration, lighting: Lighting) -> None:
        self.size = calibration.image_size
        self.lighting = lighting
        self._column_count, self._row_count = (-(-side // _TILE_SIZE) for side in self.size)
        x, y, z = map(float, calibration.camera_mm)
        self._camera_xy = complex(x, y)
        self._camera_height = -z

        # Distortion is smooth, so interpolating one exact ray per tile is accurate to 0.01 px.
        grid = np.mgrid[-1 : self._row_count + 1, -1 : self._column_count + 1][::-1].transpose(
            1, 2, 0
        )
        coarse = calibration.to_plane((grid + 0.5) * _TILE_SIZE - 0.5).astype(np.float32)
        fine = cv2.resize(coarse, None, fx=_TILE_SIZE, fy=_TILE_SIZE)[
            _TILE_SIZE:-_TILE_SIZE, _TILE_SIZE:-_TILE_SIZE
        ]
        self._plane_points = self._to_tiles(fine[..., 0] + 1j * fine[..., 1])
        self._tile_centers = self._plane_points.mean(1)
        corners = self._plane_points[:, _CORNER_INDEXES]
        corner_offsets = corners - self._tile_centers[:, None]
        corner_distances = np.abs(corner_offsets)
        self._tile_radius_mm = 1.3 * corner_distances.max(1)
        self._max_tile_radius_mm = float(np.nanmax(self._tile_radius_mm))
        self._tile_xy = np.array([self._tile_centers.real, self._tile_centers.imag])
        self._corner_points = self._plane_points[:, _CORNER_INDEXES].T.copy()
        self._pixel_mm = corner_distances.mean(1, keepdims=True) / ((_TILE_SIZE - 1) * 0.5**0.5)

        self._direct = np.zeros(self._plane_points.shape, np.float32)
        self._ambient = np.zeros_like(self._direct)
        self._depth = np.full_like(self._direct, 100 * self._camera_height)

    def copy_buffers(self) -> "Canvas":
        clone = copy.copy(self)
        clone._direct = self._direct.copy()
        clone._ambient = self._ambient.copy()
        clone._depth = self._depth.copy()
        return clone

    def get_radiance(self) -> Array:
        """Returns the total radiance (height, width)."""
        return self._to_image(self._direct + self._ambient)[: self.size[1], : self.size[0]]

    def compute_face_radiance(self, solid: Solid) -> float:
        """Returns the radiance of the solid's face where it is clean, flat and not in shadow."""
        unit_factor = np.ones(1)
        return float(np.sum(self._compute_reflection(solid, 0j, 1.0, (unit_factor, unit_factor))))

    def blur_content(self, sigma_px: float) -> None:
        """Blurs the current content, to simulate a background that is out of focus."""
        self._direct, self._ambient = (
            self._to_tiles(cv2.GaussianBlur(self._to_image(layer), (0, 0), sigma_px))
            for layer in (self._direct, self._ambient)
        )

    def fill_background(self, radiance: float) -> None:
        """Replaces the current content with a uniform `radiance`, such as that of a backlight."""
        self._direct[:] = 0
        self._ambient[:] = radiance

    def draw_solids(self, solids: Iterable[Solid]) -> None:
        """Draws `solids` and their shadows from back to front."""
        for solid in sorted(solids, key=lambda solid: -solid.top):
            nearby_tiles = self._find_nearby_tiles(solid)
            if not nearby_tiles.size:
                continue
            start = solid.to_local(
                self._project_to_depth(self._tile_centers[nearby_tiles], solid.top)
            )
            end = solid.to_local(
                self._project_to_depth(self._tile_centers[nearby_tiles], solid.bottom)
            )
            margin = self._tile_radius_mm[nearby_tiles] * (1 + solid.bottom / self._camera_height)
            inside = solid.shape.compute_distance(start) < -margin
            touched = solid.shape.trace_segments(start, end - start, solid.chamfer)[0] < margin
            if solid.bottom > solid.top:
                self._cast_shadow(solid, nearby_tiles[~inside])
            for tiles in _iter_batches(nearby_tiles[inside]):
                self._paint_face(solid, tiles)
            for tiles in _iter_batches(nearby_tiles[touched & ~inside]):
                self._paint_rim(solid, tiles)

    def _to_tiles(self, image: Array) -> Array:
        blocks = image.reshape(self._row_count, _TILE_SIZE, self._column_count, _TILE_SIZE)
        return blocks.swapaxes(1, 2).reshape(-1, _TILE_SIZE * _TILE_SIZE)

    def _to_image(self, tiles: Array) -> Array:
        blocks = tiles.reshape(self._row_count, self._column_count, _TILE_SIZE, _TILE_SIZE)
        return blocks.swapaxes(1, 2).reshape(self._row_count * _TILE_SIZE, -1)

    def _project_to_depth(self, plane_points: Array, depth: float | Array) -> Array:
        """Returns where the camera's rays through `plane_points` (at depth 0) reach `depth`."""
        point: Array = plane_points + (plane_points - self._camera_xy) * (
            depth / self._camera_height
        )
        return point

    def _find_nearby_tiles(self, solid: Solid) -> Array:
        """Returns the indexes of the tiles that the solid, its shadow or its occlusion band may
        cover."""
        shadow_depth = solid.bottom + solid.shadow_range - solid.top
        center = complex(solid.center)
        shadow = center - self.lighting.get_lamp_direction(center) * shadow_depth
        depths = solid.top + np.array([0, shadow_depth, shadow_depth])
        projected = self._camera_xy + (np.array([center, center, shadow]) - self._camera_xy) / (
            1 + depths / self._camera_height
        )
        blur_mm = max(self.lighting.softness * shadow_depth, 2 * solid.occlusion_mm)
        # Some shapes underestimate their distances by up to 40 %.
        radius = (
            solid.shape.bounding_radius + solid.chamfer + 1.7 * blur_mm + self._max_tile_radius_mm
        )
        is_near = np.ones(len(self._tile_centers), bool)
        for coordinates, bounds in zip(
            self._tile_xy, (projected.real, projected.imag), strict=True
        ):
            is_near &= (coordinates > float(bounds.min() - radius)) & (
                coordinates < float(bounds.max() + radius)
            )
        return np.flatnonzero(is_near)

    def _compute_shadow(
        self, solid: Solid, plane_points: Array, depth: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the distance to the shadow's edge, the penumbra's width, and the distance to the
        solid's base, for the surfaces at `depth` behind `plane_points`."""
        depth = np.clip(depth, solid.top, solid.bottom + solid.shadow_range)
        lamp = complex(self.lighting.get_lamp_direction(solid.center) / solid.rotation)
        points = solid.to_local(self._project_to_depth(plane_points, depth))
        gap = np.maximum(depth - solid.bottom, 0)
        depth_below_top = depth - solid.top
        thickness = np.maximum(depth_below_top - gap - solid.chamfer * solid.bevel / 2, 0)
        edge_distance, _ = solid.shape.trace_segments(
            points + lamp * gap, lamp * thickness, solid.chamfer
        )
        base_distance = np.maximum(solid.shape.compute_distance(points) - solid.chamfer, 0) + gap
        return edge_distance, self.lighting.softness * depth_below_top, base_distance

    def _cast_shadow(self, solid: Solid, nearby_tiles: Array) -> None:
        occlusion_mm = solid.occlusion_mm
        pixel_indexes = _TILE_SIZE**2 * nearby_tiles + _CORNER_INDEXES[:, None]
        depths = self._depth.take(pixel_indexes)
        edge_distance, penumbra, base_distance = self._compute_shadow(
            solid, self._corner_points.take(nearby_tiles, 1), depths
        )
        shaded = (
            np.minimum(edge_distance - penumbra, base_distance - 2 * occlusion_mm).min(0)
            < self._tile_radius_mm[nearby_tiles]
        )
        for tiles in _iter_batches(nearby_tiles[shaded]):
            depth = self._depth[tiles]
            pixel_mm = self._pixel_mm[tiles]
            edge_distance, penumbra, base_distance = self._compute_shadow(
                solid, self._plane_points[tiles], depth
            )
            is_below = (depth > solid.top) & (
                depth < solid.bottom + solid.shadow_range + occlusion_mm
            )
            occlusion = is_below * np.maximum(1 - base_distance / (2 * occlusion_mm), 0) ** 2
            grime = 1 - solid.grime * occlusion
            shadow = is_below * np.clip(0.5 - edge_distance / (penumbra + pixel_mm), 0, 1)
            self._direct[tiles] *= (1 - shadow) * grime
            self._ambient[tiles] *= (1 - 0.5 * occlusion) * grime

    def _compute_reflection(
        self, solid: Solid, normal_xy: Any, normal_z: Any, factors: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """Returns the direct and ambient radiance for the normal (`normal_xy`, `normal_z`)."""
        finish = solid.finish
        lighting = self.lighting
        view, view_z = _to_unit_vector(
            (self._camera_xy - complex(solid.center)) / self._camera_height
        )
        normal_xy = normal_xy * complex(solid.rotation)

        def compute_light_terms(slope: complex) -> tuple[Array, Array]:
            light, light_z = _to_unit_vector(slope)
            half, half_z = _to_unit_vector((light + view) / (light_z + view_z))
            lambert = np.maximum((normal_xy * light.conjugate()).real + normal_z * light_z, 0)
            cos_half = (normal_xy * half.conjugate()).real + normal_z * half_z
            highlight = finish.shininess**0.5 / 2 / (1 + finish.shininess * (1 - cos_half)) ** 2
            return lambert, highlight * np.minimum(4 * lambert, 1)

        diffuse_factor, glossy_factor = factors
        diffuse_albedo = finish.albedo * diffuse_factor
        glossy_albedo = finish.albedo * finish.gloss * glossy_factor
        lambert, highlight = compute_light_terms(lighting.get_lamp_direction(complex(solid.center)))
        diffuse = lighting.ambient * (0.45 + 0.55 * normal_z)
        glossy: Array | float = 0.0
        for slope, strength in lighting.fills:
            fill_lambert, fill_highlight = compute_light_terms(slope)
            diffuse = diffuse + strength * fill_lambert
            glossy = glossy + strength * fill_highlight
        return (
            diffuse_albedo * lambert + glossy_albedo * highlight,
            diffuse_albedo * diffuse + glossy_albedo * glossy,
        )

    def _compute_face_shading(
        self, solid: Solid, tiles: Array
    ) -> tuple[Array, tuple[Array, Array], tuple[Array, Array]]:
        """Returns the face's points in shape coordinates, its reflectance factors (diffuse, glossy)
        and its radiance (direct, ambient)."""
        points = solid.to_local(self._project_to_depth(self._plane_points[tiles], solid.top))
        pixel_mm = float(self._pixel_mm[tiles[0], 0])
        factors = solid.finish.sample_reflectance(points + solid.texture_offset, pixel_mm)
        if solid.relief is None:
            return (
                points,
                factors,
                self._compute_reflection(solid, np.complex64(0), np.float32(1), factors),
            )
        slope, albedo = solid.relief(points)
        normal_z = 1 / np.sqrt(1 + np.abs(slope) ** 2)
        relief_factors = factors[0] * albedo, factors[1] * albedo
        return (
            points,
            factors,
            self._compute_reflection(solid, slope * normal_z, normal_z, relief_factors),
        )

    def _paint_face(self, solid: Solid, tiles: Array) -> None:
        self._direct[tiles], self._ambient[tiles] = self._compute_face_shading(solid, tiles)[2]
        self._depth[tiles] = solid.top

    def _paint_rim(self, solid: Solid, tiles: Array) -> None:
        """Draws the anti-aliased outline: face, chamfer and wall are blended by pixel coverage."""
        shape = solid.shape
        pixel_mm = self._pixel_mm[tiles]
        points, factors, face = self._compute_face_shading(solid, tiles)
        ray_slope = (self._plane_points[tiles] - self._camera_xy) * (
            1 / (self._camera_height * complex(solid.rotation))
        )
        chamfer_depth = solid.chamfer * solid.bevel
        chamfer_points = points + ray_slope * chamfer_depth

        coverage = np.clip(0.5 - shape.compute_distance(points) / pixel_mm, 0, 1)
        blends = [(coverage, face)]
        if solid.chamfer:
            total_coverage = np.clip(
                0.5 - (shape.compute_distance(chamfer_points) - solid.chamfer) / pixel_mm,
                coverage,
                1,
            )
            normal_xy, normal_z = _to_unit_vector(solid.bevel)
            normal = shape.compute_normal(points + ray_slope * (chamfer_depth / 2)) * normal_xy
            blends.append(
                (
                    total_coverage - coverage,
                    self._compute_reflection(solid, normal, normal_z, factors),
                )
            )
            coverage = total_coverage
        depth = np.where(coverage > 0.5, solid.top, self._depth[tiles])
        if (wall_height := solid.bottom - solid.top - chamfer_depth) > 0:
            distance, entry = shape.trace_segments(
                chamfer_points, ray_slope * wall_height, solid.chamfer
            )
            hit_depth = solid.top + chamfer_depth + entry * wall_height
            total_coverage = np.clip(
                (0.5 - distance / pixel_mm) * (hit_depth <= depth + pixel_mm), coverage, 1
            )
            normal = shape.compute_normal(chamfer_points + ray_slope * (entry * wall_height))
            blends.append(
                (total_coverage - coverage, self._compute_reflection(solid, normal, 0.0, factors))
            )
            depth = np.where(total_coverage > 0.5, np.minimum(hit_depth, depth), depth)
            coverage = total_coverage
        for index, layer in enumerate((self._direct, self._ambient)):
            layer[tiles] = layer[tiles] * (1 - coverage) + sum(
                weight * radiances[index] for weight, radiances in blends
            )
        self._depth[tiles] = depth


def _iter_batches(tiles: Array) -> Iterator[Array]:
    for start in range(0, len(tiles), _TILE_BATCH_SIZE):
        yield tiles[start : start + _TILE_BATCH_SIZE]
