"""Quadrilateral meshes and the primitives from which scenes are built.

As in `camera.simulation.raster`, a point of the plane is a complex number, lengths are in mm, and
depth is 0 at the pins' faces and increases away from the camera.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from camera.simulation.raster.shapes import Array, to_unit_length

PIN_RADIUS = 10.0  # in mm; all other sizes are relative to it
# Adjacent faces that meet at a smaller angle share their vertex normals.
_SMOOTHING_MIN_COSINE = np.cos(np.radians(32))


class Material(IntEnum):
    PIN = 0
    OUTER = 1
    INNER = 2
    ROLLER = 3
    WALL = 4
    FRAME = 5
    FASTENER = 6
    GREASE = 7


@dataclass(frozen=True)
class Mesh:
    corners: Array  # (quads, 4, 3)
    normals: Array  # (quads, 4, 3)

    def move_to(self, center: complex = 0, rotation: complex = 1, depth: float = 0) -> "Mesh":
        """Returns a copy that is rotated in the plane, then translated to `center` and by
        `depth`."""
        cos = rotation.real
        sin = rotation.imag
        matrix = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return self.apply_transform(matrix, (center.real, center.imag, depth))

    def apply_transform(self, matrix: Array, translation: Sequence[float] = (0, 0, 0)) -> "Mesh":
        """Returns a copy that is rotated by `matrix` (3, 3), then translated by `translation`."""
        corners, normals = (
            (vectors.reshape(-1, 3) @ matrix.T.astype(np.float32)).reshape(-1, 4, 3)
            for vectors in (self.corners, self.normals)
        )
        return Mesh(corners + np.array(translation, np.float32), normals)


Part = tuple[Mesh, Material]


def join_meshes(meshes: Iterable[Mesh]) -> Mesh:
    corners, normals = zip(*((mesh.corners, mesh.normals) for mesh in meshes), strict=True)
    return Mesh(np.concatenate(corners), np.concatenate(normals))


def move_parts(parts: Iterable[Part], center: complex, rotation: complex = 1) -> list[Part]:
    return [(mesh.move_to(center, rotation), material) for mesh, material in parts]


def choose_material(rng: Generator, *materials: Material) -> Material:
    return Material(int(rng.choice(materials)))


def create_circle(point_count: int) -> Array:
    """Returns `point_count` evenly spaced complex points on the unit circle."""
    return np.asarray(np.exp(2j * np.pi * np.arange(point_count) / point_count))


def create_loft(rings: Sequence[tuple[Array, Array | float]]) -> Mesh:
    """Returns the surface through `rings`: closed outlines (points,), each with its depth or
    depths."""
    grid = np.empty((len(rings), len(rings[0][0]), 3), np.float32)
    for row, (outline, depth) in zip(grid, rings, strict=True):
        row[:, 0] = outline.real
        row[:, 1] = outline.imag
        row[:, 2] = depth
    next_column = np.roll(grid, -1, 1)
    corners = np.stack([grid[:-1], next_column[:-1], next_column[1:], grid[1:]], 2)
    face_normals = _normalize_vectors(
        np.cross(next_column[1:] - grid[:-1], grid[1:] - next_column[:-1])
    )

    def keep_if_smooth(other: Array) -> Array:
        return np.asarray(
            other * ((other * face_normals).sum(2, keepdims=True) > _SMOOTHING_MIN_COSINE)
        )

    padded = np.pad(face_normals, ((1, 1), (0, 0), (0, 0)))
    above = keep_if_smooth(padded[:-2])
    below = keep_if_smooth(padded[2:])
    left = keep_if_smooth(np.roll(face_normals, 1, 1))
    right = keep_if_smooth(np.roll(face_normals, -1, 1))
    # Faces parallel to the plane keep their own normal beside a rounded edge.
    is_inclined = np.abs(face_normals[:, :, None, 2:]) < 0.9999
    neighbor_normals = np.stack([above + left, above + right, below + right, below + left], 2)
    normals = _normalize_vectors(face_normals[:, :, None] + is_inclined * neighbor_normals)
    return Mesh(corners.reshape(-1, 4, 3), normals.reshape(-1, 4, 3))


def _normalize_vectors(vectors: Array) -> Array:
    return np.asarray(vectors / np.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-20), np.float32)


def create_lathe(outline: Array, profile: Sequence[tuple[float, float]]) -> Mesh:
    """Returns the surface that `outline` forms when scaled to each (scale, depth) of `profile`."""
    return create_loft([(outline * scale, depth) for scale, depth in profile])


def create_prism(
    outline: Array, top: float, bottom: float, chamfer: float = 0.0, bore_radius: float = 0.0
) -> Mesh:
    """Extrudes an outline around the origin, with a `chamfer` and a central hole of
    `bore_radius`."""
    radial = to_unit_length(outline)
    hole = radial * bore_radius
    face = outline - chamfer * radial
    rings = [(hole, top), (face, top), (outline, top + chamfer), (outline, bottom)]
    return create_loft([(hole, bottom), *rings] if bore_radius else rings)


def create_rectangle(half_length: float, half_width: float, point_count: int = 4) -> Array:
    """Returns the outline of a centered rectangle. `point_count` must be a multiple of 4."""
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j, 1 + 1j])
    square = np.interp(np.arange(point_count) * 4 / point_count, range(5), corners)
    return np.asarray(half_length * square.real + 1j * half_width * square.imag)


def create_polygon(side_count: int, point_count: int) -> Array:
    """Returns the outline of a regular polygon with an apothem of 1."""
    step = 2 * np.pi / side_count
    return np.asarray(
        create_circle(point_count) / np.cos(np.angle(create_circle(point_count)) % step - step / 2)
    )


def create_rod(
    start: complex, end: complex, depth: float, radius: float, side_count: int = 8
) -> Mesh:
    """Returns a cylinder from `start` to `end`, parallel to the plane at `depth`."""
    length = abs(end - start)
    along_z = create_lathe(
        create_circle(side_count), [(0, 0), (radius, 0), (radius, length), (0, length)]
    )
    along_x = along_z.apply_transform(np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]]))
    return along_x.move_to(start, (end - start) / length, depth)


def create_wire(points: Array, depth: float, radius: float) -> Mesh:
    """Returns a round wire through the complex `points`, parallel to the plane at `depth`."""
    section = radius * create_circle(8)
    across = 1j * to_unit_length(np.gradient(points))
    rings = [
        (point + direction * section.real, depth + section.imag)
        for point, direction in zip(points, across, strict=True)
    ]
    return create_loft([(np.full(8, points[0]), depth), *rings, (np.full(8, points[-1]), depth)])


def create_blob(outline: Array, depth: float, height: float) -> Mesh:
    """Returns a rounded solid with the given `outline` that rises `height` above `depth`."""
    return create_lathe(
        outline, [(np.sin(t), depth - height * np.cos(t)) for t in np.arange(7) * 0.4]
    )
