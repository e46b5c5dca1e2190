"""Renders meshes: Mitsuba intersects the rays, and Dr.Jit compiles the shading.

A sample has one shadow ray per lamp and one bounce. That is several times cheaper than path
tracing, whose noise would need many more samples. Mitsuba's CPU variant needs LLVM 19.
"""

from collections.abc import Sequence
from typing import Any

import drjit as dr
import mitsuba as mi
import numpy as np
from numpy.random import Generator

from camera.calibration import Calibration
from camera.simulation.raster.shapes import Array
from camera.simulation.raytracing.materials import (
    LAMP_COUNT,
    SKY_SIZE,
    TEXTURE_SIZE,
    Light,
    Materials,
)
from camera.simulation.raytracing.meshes import Part, join_meshes

mi.set_variant("llvm_ad_mono")
dr.set_thread_count(1)  # callers render several images in parallel

_SAMPLES_PER_PIXEL = 4
_RAY_OFFSET_MM = 0.03  # offset of a secondary ray from its surface, against self-intersection
# Each 3 x 3 block of pixels shares one stratified set of bounce directions, so that a 3 x 3 filter
# removes the noise.
_BOUNCE_COUNT = 9 * _SAMPLES_PER_PIXEL


class Tracer:
    def __init__(
        self,
        rng: Generator,
        parts: Sequence[Part],
        materials: Materials,
        light: Light,
        camera: Calibration,
    ) -> None:
        self._camera = camera
        scene_mesh = join_meshes(mesh for mesh, _ in parts)
        quad_counts = [len(mesh.corners) for mesh, _ in parts]
        faces = 4 * np.arange(sum(quad_counts))[:, None] + np.array([0, 1, 2, 0, 2, 3])
        mesh = mi.Mesh("scene", face_normals=True)  # the shading normals are interpolated here
        mesh.from_fields(
            mi.TensorXu(faces.astype(np.uint32).reshape(-1, 3)),
            mi.TensorXf(scene_mesh.corners.reshape(-1, 3)),
        )
        self._scene = mi.load_dict({"type": "scene", "mesh": mesh}, parallel=False)

        material_indexes = np.array([material for _, material in parts])
        table = materials.table[material_indexes]
        table[:, 0] *= np.exp(rng.normal(0, rng.uniform(0.02, 0.2), len(parts)))
        offsets = rng.uniform(0, 2 * TEXTURE_SIZE, (len(parts), 2))
        self._surfaces = _to_float_array(table)
        self._texture_offsets = _to_float_array(
            np.column_stack([offsets, material_indexes, material_indexes])
        )
        self._part_by_quad = mi.UInt32(
            np.repeat(np.arange(len(parts), dtype=np.uint32), quad_counts)
        )
        self._normals = _to_float_array(scene_mesh.normals)
        self._textures = _to_float_array(materials.textures)
        self._sky = _to_float_array(light.sky)
        # These are opaque arrays, because literals would make Dr.Jit compile a kernel for each
        # image.
        self._lamps = [_to_opaque_scalars(light.lamps[lamp]) for lamp in range(LAMP_COUNT)]
        self._camera_position = mi.Point3f(_to_opaque_scalars(camera.camera_mm))
        self._ambient, *self._phases = _to_opaque_scalars([light.sky.mean(), *rng.random(2)])
        self._pixel_to_ray = _to_opaque_scalars(
            (camera.rotation.T @ np.linalg.inv(camera.camera_matrix)).ravel()
        )

    def is_point_visible(self, points_mm: Array) -> Array:
        """Returns a mask of the complex points of the plane that the camera sees unoccluded."""
        flat_points = np.ravel(points_mm)
        direction = (
            mi.Point3f(_to_float_array(flat_points.real), _to_float_array(flat_points.imag), 0)
            - self._camera_position
        )
        ray = mi.Ray3f(self._camera_position, dr.normalize(direction))
        ray.maxt = dr.norm(direction) - 8  # in mm; a head's own dome is not an occluder
        return np.reshape(~np.array(self._scene.ray_test(ray)), points_mm.shape)

    def render_pixels(self, pixels: Array, step: float = 1.0) -> tuple[Array, Array]:
        """Returns the radiance at the complex coordinates `pixels` (height, width), each `step`
        wide, and the fraction of each pixel's rays that hit no mesh."""
        index = dr.arange(mi.UInt32, pixels.size * _SAMPLES_PER_PIXEL)
        pixel = index // _SAMPLES_PER_PIXEL
        sample = index % _SAMPLES_PER_PIXEL
        rows, columns = np.indices(pixels.shape)
        cell = mi.UInt32((rows % 3 * 3 + columns % 3).astype(np.uint32).ravel())
        bounce_index = mi.Float(dr.gather(mi.UInt32, cell, pixel) + 9 * sample)
        noise = mi.sample_tea_float32(pixel, 0, 3)
        (pixel_size,) = _to_opaque_scalars([step])
        x = dr.gather(mi.Float, _to_float_array(pixels.real), pixel)
        y = dr.gather(mi.Float, _to_float_array(pixels.imag), pixel)
        x += pixel_size * ((mi.Float(sample) + noise) / _SAMPLES_PER_PIXEL - 0.5)
        y += pixel_size * (
            (mi.Float((0x2031 >> (4 * sample)) & 3) + _get_fractional_part(17 * noise))
            / _SAMPLES_PER_PIXEL
            - 0.5
        )
        matrix = self._pixel_to_ray
        direction = dr.normalize(
            mi.Vector3f([matrix[i] * x + matrix[i + 1] * y + matrix[i + 2] for i in (0, 3, 6)])
        )
        layers = self._compute_shading(mi.Ray3f(self._camera_position, direction), bounce_index)
        dr.eval(layers)
        direct, indirect, reflectance, miss_fraction, *normals = (
            np.array(dr.block_sum(layer, _SAMPLES_PER_PIXEL)).reshape(pixels.shape)
            / _SAMPLES_PER_PIXEL
            for layer in layers
        )
        return direct + _filter_indirect_light(indirect, reflectance, normals), miss_fraction

    def _trace_ray(self, ray: Any, active: Any) -> tuple[Any, Any, Any, Any]:
        """Returns the hit mask, the hit point, the shading normal and the part index."""
        hit = self._scene.ray_intersect_preliminary(ray, active=active)
        is_hit = hit.is_valid() & active
        (u, v) = hit.prim_uv
        quad = hit.prim_index // 2
        half = hit.prim_index % 2
        a, b, c = (
            dr.gather(mi.Vector3f, self._normals, 4 * quad + corner, is_hit)
            for corner in (0, 1 + half, 2 + half)
        )
        normal = dr.normalize(a * (1 - u - v) + b * u + c * v + 1e-9)
        normal = dr.select(dr.dot(normal, ray.d) > 0, -normal, normal)
        point = ray(dr.select(is_hit, hit.t, 0))
        return is_hit, point, normal, dr.gather(mi.UInt32, self._part_by_quad, quad, is_hit)

    def _sample_surface(self, point: Any, part: Any) -> tuple[Any, Any, Any, Any]:
        """Returns diffuse and specular reflectance, roughness, and the normal's perturbation."""
        albedo, metalness, roughness, scale = dr.gather(mi.Vector4f, self._surfaces, part)
        left, top, material, _ = dr.gather(mi.Vector4f, self._texture_offsets, part)

        def to_texel_index(coordinate: Any) -> Any:
            mirrored = dr.abs(2 * _get_fractional_part(coordinate / (2 * TEXTURE_SIZE)) - 1)
            return dr.minimum(mi.UInt32(mirrored * TEXTURE_SIZE), TEXTURE_SIZE - 1)

        column = to_texel_index((point.x + 0.6 * point.z) * scale + left)
        row = to_texel_index((point.y + 0.8 * point.z) * scale + top)
        index = (mi.UInt32(material) * TEXTURE_SIZE + row) * TEXTURE_SIZE + column
        matte, glossy, tilt_x, tilt_y = dr.gather(mi.Vector4f, self._textures, index)
        diffuse = albedo * matte * (1 - metalness * dr.minimum(glossy / matte, 1) * 0.97)
        specular = (albedo * metalness + 0.04) * glossy
        return diffuse, specular, roughness, mi.Vector3f(tilt_x, tilt_y, 0)

    def _compute_shading(self, ray: Any, bounce_index: Any) -> list[Any]:
        """Returns the layers: direct light, indirect light, reflectance, miss mask and normal
        (3)."""
        is_hit, point, mesh_normal, part = self._trace_ray(ray, mi.Bool(True))
        diffuse, specular, roughness, tilt = self._sample_surface(point, part)
        normal = dr.normalize(mesh_normal + tilt)
        start = point + _RAY_OFFSET_MM * mesh_normal
        cos_view = dr.maximum(-dr.dot(normal, ray.d), 0.02)
        specular += 0.3 * dr.minimum(10 * specular, 1) * (1 - cos_view) ** 5  # Fresnel
        stratified_sample = mi.Point2f(
            (bounce_index + 0.5) / _BOUNCE_COUNT,
            _get_fractional_part(0.618034 * bounce_index + self._phases[0]),
        )
        disc = mi.warp.square_to_uniform_disk(stratified_sample)

        direct = mi.Float(0)
        for *position, radius, strength in self._lamps:
            lamp = mi.Point3f(position)
            distance = dr.norm(lamp - point)
            direction = (lamp - point) / distance
            cos_light = dr.maximum(dr.dot(normal, direction), 0)
            # The lamp's size widens the GGX highlight, and softens the shadow.
            alpha2 = roughness**2 + (0.5 * radius / distance) ** 2
            cos_half = dr.dot(normal, dr.normalize(direction - ray.d))
            highlight = alpha2 / (cos_half**2 * (alpha2 - 1) + 1) ** 2
            highlight /= (
                4 * dr.lerp(cos_view * cos_light, (cos_view + cos_light) / 2, roughness) + 1e-4
            )
            shadow_direction = lamp + radius * mi.Vector3f(disc.x, disc.y, 0) - start
            active = is_hit & (cos_light * strength > 0)
            is_unshadowed = active & ~self._scene.ray_test(
                mi.Ray3f(start, dr.normalize(shadow_direction)), active=active
            )
            irradiance = strength * cos_light * dr.squared_norm(lamp) / distance**2
            direct += dr.select(is_unshadowed, irradiance * (diffuse + specular * highlight), 0)

        reflectance = diffuse + specular
        frame = mi.Frame3f(normal)
        scattered = frame.to_world(mi.Vector3f(disc.x, disc.y, dr.sqrt(1 - stratified_sample.x)))
        facet = dr.normalize(frame.to_world(mi.Vector3f(disc.x, disc.y, 0.7 / roughness)))
        mirrored = ray.d - 2 * dr.dot(ray.d, facet) * facet
        is_diffuse = (
            _get_fractional_part(0.414214 * bounce_index + self._phases[1]) * reflectance < diffuse
        )
        bounce = dr.select(is_diffuse, scattered, mirrored)
        incoming = self._estimate_incoming_light(mi.Ray3f(start, bounce), is_hit)
        reflectance = dr.select(is_hit, reflectance, 0)
        miss_fraction = dr.select(is_hit, mi.Float(0), 1)
        return [
            direct,
            reflectance * incoming,
            reflectance,
            miss_fraction,
            *dr.select(is_hit, mesh_normal, 0),
        ]

    def _estimate_incoming_light(self, ray: Any, active: Any) -> Any:
        """Returns the radiance along `ray`, from the environment or from a surface that is
        approximated as diffuse and unshadowed."""
        is_hit, point, normal, part = self._trace_ray(ray, active)
        diffuse, specular, _, _ = self._sample_surface(point, part)
        *position, _, strength = self._lamps[0]
        cos_light = dr.maximum(dr.dot(normal, dr.normalize(mi.Point3f(position))), 0)
        depth_attenuation = 1 / (1 + (dr.maximum(point.z, 0) / 25) ** 2)
        surface = (diffuse + specular) * (0.7 * strength * cos_light + 0.5 * self._ambient)
        x, y = (mi.UInt32(dr.clip(0.5 + 0.5 * ray.d[i], 0, 0.999) * SKY_SIZE) for i in (0, 1))
        sky = dr.gather(mi.Float, self._sky, y * SKY_SIZE + x, active)
        return dr.select(is_hit, surface * (0.3 + 0.7 * depth_attenuation), sky)


def _to_float_array(array: Array) -> Any:
    return mi.Float(np.ascontiguousarray(array, np.float32).ravel())


def _to_opaque_scalars(values: Array | Sequence[float]) -> list[Any]:
    return [dr.opaque(mi.Float, float(value)) for value in values]


def _get_fractional_part(value: Any) -> Any:
    return value - dr.floor(value)


def _filter_indirect_light(light: Array, reflectance: Array, normals: Sequence[Array]) -> Array:
    """Denoises the indirect `light` by averaging its irradiance over the 3 x 3 neighbors with
    similar `normals`."""
    height, width = light.shape
    padded = np.pad(np.array([light, reflectance, *normals]), ((0, 0), (1, 1), (1, 1)), "edge")
    sums = np.zeros((2, height, width), np.float32)
    for row, column in np.ndindex(3, 3):
        neighbor = padded[:, row : row + height, column : column + width]
        difference = ((neighbor[2:] - padded[2:, 1:-1, 1:-1]) ** 2).sum(0)
        sums += neighbor[:2] / (1 + 400 * difference**2)
    denoised = reflectance * sums[0] / (sums[1] + 1e-9)
    return np.asarray(denoised)
