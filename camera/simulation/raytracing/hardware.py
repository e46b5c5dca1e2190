"""Machine parts other than chain. Many are round and in rows, which makes them hard negatives."""

import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import sample_log_uniform, sample_rotation
from camera.simulation.raster.shapes import to_unit_length
from camera.simulation.raytracing.meshes import (
    PIN_RADIUS,
    Material,
    Mesh,
    Part,
    choose_material,
    create_circle,
    create_lathe,
    create_loft,
    create_polygon,
    create_prism,
    create_rectangle,
    create_rod,
    create_wire,
    join_meshes,
    move_parts,
)

_R = PIN_RADIUS


def generate_fastener(
    rng: Generator, size: float, seat_depth: float, point_count: int
) -> list[Part]:
    """Returns a bolt, nut, screw or rivet of radius `size` on a face at `seat_depth`."""
    unit_circle = create_circle(point_count)
    variant = rng.random()
    top = seat_depth - size * rng.uniform(0.3, 1.1)
    meshes = []
    if rng.random() < 0.3:
        meshes.append(
            create_prism(
                unit_circle * size * rng.uniform(1.3, 1.9), seat_depth - 0.15 * size, seat_depth
            )
        )
    if variant < 0.4:
        meshes.append(
            create_prism(
                create_polygon(6, point_count) * size, top, seat_depth, size * rng.uniform(0, 0.15)
            )
        )
        if variant < 0.12:  # a nut, with the end of its bolt
            meshes.append(
                create_prism(unit_circle * 0.55 * size, top - size * rng.random(), top, 0.08 * size)
            )
    elif variant < 0.75:
        recess = create_polygon(6, point_count) * 0.45
        if variant > 0.6:
            is_arm = (unit_circle**4).real > 0.6
            recess_radii = np.where(is_arm, 0.65, 0.22)
            recess = unit_circle * recess_radii
        recess_depth = 0.2 * top + 0.8 * seat_depth
        crown = top + (seat_depth - top) * rng.uniform(0.1, 0.7)
        rings = [
            (0 * recess, recess_depth),
            (recess, recess_depth),
            (recess, top),
            (0.8 * unit_circle, top),
        ]
        rings += [(unit_circle, crown), (unit_circle, seat_depth)]
        meshes.append(create_loft([(size * outline, depth) for outline, depth in rings]))
    elif variant < 0.9:
        dome = [
            (size * np.sin(t), seat_depth + (top - seat_depth) * np.cos(t))
            for t in np.arange(6) * 0.315
        ]
        meshes.append(create_lathe(unit_circle, dome))
    else:
        meshes.append(
            create_prism(unit_circle * size, top, seat_depth, size * rng.uniform(0.03, 0.2))
        )
    return [(join_meshes(meshes), Material.FASTENER)]


def create_pierced_bar(
    hole_count: int,
    spacing: float,
    half_width: float,
    thickness: float,
    hole_profile: list[tuple[float, float]],
    point_count: int,
) -> Mesh:
    """Returns a bar along the x axis with its face at depth 0 and a hole every `spacing`.

    `hole_profile` lists (radius, depth) from the inside out.
    """
    outline = create_rectangle(spacing / 2, half_width, point_count)
    rings = [
        (to_unit_length(outline) * radius, depth)
        for radius, depth in [(hole_profile[0][0], thickness), *hole_profile]
    ]
    cell = create_loft([*rings, (outline, 0.0), (outline, thickness)])
    return join_meshes(
        cell.move_to(spacing * (i - (hole_count - 1) / 2)) for i in range(hole_count)
    )


def generate_rail(
    rng: Generator,
    half_length: float,
    half_width: float,
    top: float,
    wall_depth: float,
    point_count: int,
) -> list[Part]:
    """Returns a bar along the x axis with a row of holes, fasteners or countersunk screws."""
    size = min(_R * rng.uniform(0.6, 1.5), 0.7 * half_width)
    spacing = size * sample_log_uniform(rng, 3, 22)
    variant = rng.random()
    hole_count = min(int(2 * half_length / spacing) + 1, 24)
    hole_profile = [(size, 0.1 * size), (size * rng.uniform(1.01, 1.3), 0.0)]
    seat_depth = 0.0
    if variant < 0.3:
        seat_depth = size * rng.uniform(0.5, 1.2)
        hole_profile = [(0.55 * size, seat_depth), (size, seat_depth), *hole_profile]
    elif variant > 0.5:
        hole_profile = [(0.1, 0.0)]
    bar = create_pierced_bar(
        hole_count,
        spacing,
        half_width,
        max(wall_depth - top, seat_depth),
        hole_profile,
        point_count,
    )
    parts = [(bar.move_to(depth=top), Material.FRAME)]
    if variant < 0.15 or variant > 0.5:
        head = generate_fastener(rng, 0.85 * size, top + seat_depth, point_count)
        for index in range(hole_count):
            parts += move_parts(
                head, spacing * (index - (hole_count - 1) / 2), sample_rotation(rng)
            )
    return parts


def create_sprocket(
    radius: float, tooth_count: int, top: float, bottom: float, bore_radius: float
) -> Mesh:
    """Returns a sprocket with the pitch radius `radius` and a tooth gap on the x axis."""
    unit_circle = create_circle(8 * tooth_count)
    tooth = np.minimum(
        1.1 - 2 * np.abs(np.cos(np.angle(unit_circle) * tooth_count / 2)) ** 1.3, 0.9
    )
    return create_prism(
        unit_circle * radius * (1 + 2 * tooth / tooth_count), top, bottom, 0, bore_radius
    )


def _generate_wheel(rng: Generator, wall_depth: float, point_count: int) -> list[Part]:
    """Returns a sprocket, pulley or bearing with its hub."""
    hub_radius = _R * sample_log_uniform(rng, 0.9, 4)
    height = _R * rng.uniform(0.6, 3)
    bore_radius = hub_radius * rng.uniform(0.3, 0.75)
    unit_circle = create_circle(point_count)
    meshes = [
        create_prism(
            unit_circle * hub_radius,
            wall_depth - height,
            wall_depth,
            0.06 * hub_radius,
            bore_radius,
        )
    ]
    top = wall_depth - height * rng.uniform(0.3, 0.9)
    size = hub_radius * rng.uniform(1.4, 4)
    if rng.random() < 0.55:
        meshes.append(create_sprocket(size, int(rng.integers(9, 28)), top, wall_depth, bore_radius))
    else:
        meshes.append(
            create_prism(
                unit_circle * size, top, wall_depth, 0.3, hub_radius * rng.uniform(0.9, 1.3)
            )
        )
    material = choose_material(rng, Material.FRAME, Material.ROLLER, Material.FASTENER)
    shaft = (
        generate_fastener(rng, bore_radius, wall_depth - 0.7 * height, point_count)
        if rng.random() < 0.4
        else []
    )
    return [(join_meshes(meshes), material), *shaft]


def generate_clutter(rng: Generator, wall_depth: float, point_count: int) -> list[Part]:
    """Returns one random object on the wall at `wall_depth`."""
    variant = rng.random()
    size = _R * sample_log_uniform(rng, 0.5, 2.4)
    height = _R * sample_log_uniform(rng, 0.2, 1.5)
    if variant < 0.4:
        return generate_fastener(rng, size, wall_depth, point_count)
    if variant < 0.52:
        return _generate_wheel(rng, wall_depth, point_count)
    if variant < 0.64:
        return generate_rail(
            rng, size * rng.uniform(4, 20), 2 * size, wall_depth - height, wall_depth, point_count
        )
    if variant < 0.74:
        extent = complex(_R * rng.uniform(10, 100))
        return [
            (
                create_rod(-extent, extent, wall_depth - height, size * rng.uniform(0.1, 0.8)),
                Material.ROLLER,
            )
        ]
    half_size = size * sample_log_uniform(rng, 0.3, 3) * complex(sample_log_uniform(rng, 1, 8), 1)
    parts = [
        (
            create_prism(
                create_rectangle(half_size.real, half_size.imag), wall_depth - height, wall_depth
            ),
            Material.FRAME,
        )
    ]
    if half_size.imag > 1.5 * _R:  # a bracket with a fastener at each end
        head = generate_fastener(rng, _R * rng.uniform(0.6, 1.1), wall_depth - height, point_count)
        for side in -1, 1:
            parts += move_parts(
                head, side * (half_size.real - 0.9 * half_size.imag), sample_rotation(rng)
            )
    return parts


def generate_hoses(rng: Generator, extent: float, wall_depth: float) -> list[Part]:
    """Returns curved hoses or cables in front of the chain or behind it, within `extent` of the
    origin."""
    parts = []
    steps = np.linspace(-1, 1, 16)
    for _ in range(rng.integers(1, 5)):
        radius = _R * sample_log_uniform(rng, 0.3, 1.8)
        curve = extent * (rng.uniform(0.3, 1.3) * steps + 1j * rng.normal(0, 0.3) * steps**2)
        center = complex(*rng.normal(0, 0.4 * extent, 2))
        depth = -_R * rng.uniform(3, 10) if rng.random() < 0.5 else wall_depth - radius
        hose = create_wire(center + sample_rotation(rng) * curve, depth, radius)
        parts.append(
            (hose, choose_material(rng, Material.FRAME, Material.FASTENER, Material.GREASE))
        )
    return parts


def generate_guard(rng: Generator, extent: float) -> list[Part]:
    """Returns wire mesh, bars or a cable in front of the chain, within `extent` of the origin."""
    depth = -_R * sample_log_uniform(rng, 1.5, 15)
    radius = _R * sample_log_uniform(rng, 0.05, 0.3)
    spacing = max(_R * sample_log_uniform(rng, 1.8, 9), 10 * radius)
    if rng.random() < 0.15:
        spacing = extent * rng.uniform(0.4, 1)
        radius = 2 * radius
    rotation = sample_rotation(rng) if rng.random() < 0.4 else np.exp(1j * rng.normal(0, 0.08))
    wire = create_rod(complex(-extent), complex(extent), depth, radius, int(rng.choice([4, 8])))
    directions = [rotation, rotation * 1j][: rng.choice([1, 2], p=[0.25, 0.75])]
    wires = [
        wire.move_to(1j * direction * offset, direction, 2 * radius * layer)
        for layer, direction in enumerate(directions)
        for offset in np.arange(-extent + spacing * rng.random(), extent, spacing)
    ]
    return [(join_meshes(wires), choose_material(rng, Material.FRAME, Material.FASTENER))]
