"""Pin heads and their retainers. A pin's label is the rim of its end face, at depth 0."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import sample_log_uniform, sample_rotation
from camera.simulation.raster.shapes import Array
from camera.simulation.raytracing.meshes import (
    PIN_RADIUS,
    Material,
    Part,
    choose_material,
    create_circle,
    create_lathe,
    create_loft,
    create_polygon,
    create_prism,
    create_rectangle,
    create_rod,
    join_meshes,
)

HeadKind = Literal[
    "flat",
    "domed",
    "hollow",
    "dimpled",
    "sunk",
    "flats",
    "peened",
    "staked",
    "cottered",
    "castle nut",
    "welded",
    "socket",
    "nipple",
    "circlip",
    "wired",
    "slotted",
    "square",
]
HEAD_KINDS: tuple[HeadKind, ...] = get_args(HeadKind)
# Kinds with probability 0 are held out of training, and used to select weights.
TRAINING_PROBABILITIES = np.array([20, 8, 11, 4, 11, 6, 6, 9, 9, 4, 2, 1, 1, 2, 6, 0, 0]) / 100
_R = PIN_RADIUS

Profile = list[tuple[float, float]]  # (radius, depth) pairs


@dataclass(frozen=True)
class Head:
    parts: list[Part]
    protrusion: float  # the depth of the outer plate's face
    seat: Profile  # the plate's hole from the inside out, with depths from the plate's face
    keyed: bool  # whether all heads of the chain have the same orientation


def generate_head(rng: Generator, kind: HeadKind, point_count: int) -> Head:
    """Returns a random head with `point_count` vertices on its rim (a multiple of 12)."""
    protrusion = _R * sample_log_uniform(rng, 0.12, 0.9)
    if kind in ("cottered", "castle nut", "circlip", "wired") or rng.random() < 0.08:
        protrusion = _R * sample_log_uniform(rng, 0.6, 1.4 if kind == "circlip" else 2.8)
    if kind == "sunk" or (kind in ("hollow", "dimpled") and rng.random() < 0.3):
        protrusion = _R * rng.uniform(0.0, 0.12)
    chamfer = min(_R * sample_log_uniform(rng, 0.03, 0.24), 0.8 * protrusion + 0.03 * _R)
    chamfer_depth = chamfer * rng.uniform(0.5, 1.3)
    shoulder = [(_R + chamfer, chamfer_depth)]
    if rng.random() < 0.25:
        shoulder = [
            (_R + chamfer * np.sin(t), chamfer_depth * (1 - np.cos(t))) for t in (0.6, 1.1, 1.57)
        ]
    profile = [
        *_generate_face_profile(rng, kind),
        (_R, 0.0),
        *shoulder,
        (_R + chamfer, protrusion + 0.5 * _R),
    ]
    rings = _generate_rings(rng, kind, profile, create_circle(point_count))
    parts = [
        (create_loft(rings), Material.PIN),
        *_generate_fittings(rng, kind, _R + chamfer, protrusion, point_count),
    ]
    seat = [(0.9 * _R if kind != "flats" else 0.5 * _R, 0.0)]
    if kind == "sunk" or rng.random() < 0.06:
        depth = _R * rng.uniform(0.1, 0.4)
        shank_radius = _R + chamfer
        seat = [
            (0.9 * _R, depth),
            (shank_radius * 1.03, depth),
            (shank_radius * rng.uniform(1.1, 1.55), 0.0),
        ]
    keyed = rng.random() < (0.75 if kind in ("flats", "staked", "square") else 0.2)
    return Head(parts, protrusion, seat, keyed)


def _generate_face_profile(rng: Generator, kind: HeadKind) -> Profile:
    """Returns the profile of the end face, from the axis to just inside the rim."""
    inner_radius = _R * rng.uniform(0.3, 0.85 if kind == "hollow" else 0.75)
    if kind == "sunk":
        kind = ("hollow", "dimpled", "dimpled", "flat")[rng.integers(4)]
    if kind == "peened" and rng.random() < 0.6:
        kind = "dimpled"
        inner_radius = 0.8 * inner_radius
    if kind == "domed" or (kind in ("staked", "peened") and rng.random() < 0.5):
        height = _R * (rng.uniform(0.12, 0.75) if kind == "domed" else rng.uniform(0.02, 0.2))
        sphere_radius = (_R**2 + height**2) / (2 * height)
        radii = _R * np.sin(np.arange(8) * np.pi / 16)
        return [(r, sphere_radius - height - (sphere_radius**2 - r**2) ** 0.5) for r in radii]
    match kind:
        case "hollow" | "socket":
            depth = _R * sample_log_uniform(rng, 0.3, 9)
            lip = min(_R * sample_log_uniform(rng, 0.02, 0.2), 0.95 * _R - inner_radius)
            return [(0, depth), (inner_radius, depth), (inner_radius, lip), (inner_radius + lip, 0)]
        case "dimpled":
            depth = inner_radius * rng.uniform(0.15, 0.8)
            bottom_radius = inner_radius * rng.uniform(0.05, 0.8)
            return [(0, depth * rng.uniform(0.6, 1.2)), (bottom_radius, depth), (inner_radius, 0)]
        case "nipple":
            return [(0, -_R), (0.2 * _R, -_R), (0.3 * _R, -0.8 * _R), (0.2 * _R, -0.5 * _R)] + [
                (0.7 * inner_radius + 0.1 * _R, depth) for depth in (-0.4 * _R, 0)
            ]
        case "staked":
            return [(_R * r, 0) for r in (0, 0.45, 0.6, 0.7, 0.8, 0.9)]
        case _:
            return [(0, 0)]


def _generate_rings(
    rng: Generator, kind: HeadKind, profile: Profile, unit_circle: Array
) -> list[tuple[Array, Array | float]]:
    """Returns the rings of `profile`, with the features that are not rotationally symmetric."""
    rings: list[tuple[Array, Array | float]] = []
    flat_distance = _R * rng.uniform(0.62, 0.9)
    has_opposite_flats = rng.random() < 0.75
    lobes = 1 + sample_log_uniform(rng, 0.02, 0.1) * (unit_circle ** rng.integers(3, 7)).real
    lobes += rng.uniform(0, 0.04) * (sample_rotation(rng) * unit_circle ** rng.integers(2, 8)).real
    slope = rng.uniform(0.2, 0.9)
    has_grooves = rng.random() < 0.35
    for radius, depth in profile:
        ring = unit_circle * radius
        extra_depth = np.zeros(len(unit_circle))
        if kind in ("flats", "square"):
            limit = flat_distance + 0.5 * max(radius - _R, 0)
            x_limit = limit if kind == "square" else np.inf
            ring = ring.real.clip(-x_limit, x_limit) + 1j * ring.imag.clip(
                -limit if has_opposite_flats or kind == "square" else None, limit
            )
        elif kind == "peened":
            ring = ring * lobes
        elif kind in ("socket", "nipple") and radius < 0.78 * _R:
            ring = create_polygon(6, len(unit_circle)) * 0.87 * radius
        elif kind == "staked":
            off_axis = np.maximum(np.abs(ring.imag), np.abs(ring.real) * has_opposite_flats)
            extra_depth = slope * np.maximum(off_axis - 0.85 * flat_distance, 0)
            if has_grooves:  # chisel marks
                extra_depth = slope * np.maximum(
                    0.17 * _R - np.abs(off_axis - 0.8 * flat_distance), 0
                )
        rings.append((ring, depth + extra_depth))
    return rings


def _generate_fittings(
    rng: Generator, kind: HeadKind, shank_radius: float, protrusion: float, point_count: int
) -> list[Part]:
    """Returns the washers, nuts, cotters, clips or weld beads on a pin of `shank_radius`."""
    parts: list[Part] = []
    unit_circle = create_circle(point_count)
    retainer_material = choose_material(rng, Material.PIN, Material.FASTENER)
    if rng.random() < (0.5 if kind in ("cottered", "castle nut") else 0.25) and protrusion > 2:
        top = protrusion - min(protrusion * rng.uniform(0.15, 0.6), 0.35 * _R)
        washer = create_prism(
            unit_circle * shank_radius * rng.uniform(1.25, 1.95), top, protrusion, 0.3, 0.9 * _R
        )
        parts.append((washer, choose_material(rng, Material.OUTER, retainer_material)))
    if kind == "castle nut":
        top = protrusion * rng.uniform(0.05, 0.5)
        apothem = shank_radius * rng.uniform(1.35, 1.65)
        crown = min(rng.choice([0, 0.5 * _R]), 0.5 * (protrusion - top))
        nut = [
            create_prism(
                create_polygon(6, point_count) * apothem,
                top + crown,
                protrusion,
                0.08 * _R,
                shank_radius,
            )
        ]
        tooth = create_prism(
            create_rectangle((apothem - shank_radius) / 2, 0.33 * shank_radius),
            top,
            top + crown,
            0.3,
        )
        nut += [
            tooth.move_to(direction * (apothem + shank_radius) / 2, direction)
            for direction in create_circle(6)
            if crown
        ]
        parts.append((join_meshes(nut), retainer_material))
    if kind == "cottered" or (kind == "castle nut" and rng.random() < 0.6):
        wire_radius = _R * rng.uniform(0.08, 0.28)
        depth = protrusion * rng.uniform(0.35, 0.6)
        half_length = shank_radius * rng.uniform(1.3, 2.5)
        splay = np.exp(1j * rng.uniform(0, 1.8))
        legs = [
            create_rod(
                shank_radius + 0j,
                shank_radius + (half_length - shank_radius) * direction,
                depth,
                wire_radius,
            )
            for direction in (splay, 1 / splay)
        ]
        eye = create_prism(
            create_circle(12) * 2.5 * wire_radius,
            depth - wire_radius,
            depth + wire_radius,
            wire_radius / 2,
            wire_radius,
        )
        cotter = [
            create_rod(-half_length + 0j, shank_radius + 0j, depth, 1.2 * wire_radius),
            eye.move_to(-half_length),
            *legs,
        ]
        parts.append((join_meshes(cotter), retainer_material))
    if kind == "circlip":
        is_opening = unit_circle.real > rng.uniform(0.5, 0.9)
        clip_radii = np.where(is_opening, 0.9, rng.uniform(1.3, 1.7))
        clip = unit_circle * clip_radii
        top = protrusion * rng.uniform(0.4, 0.7)
        parts.append(
            (
                create_prism(clip * shank_radius, top, top + 0.15 * _R, 0, 0.9 * _R),
                retainer_material,
            )
        )
    if kind == "welded":
        bead = unit_circle * shank_radius * (1 + 0.05 * rng.standard_normal(point_count))
        profile = [(0.9, 0.2 * protrusion), (1.25, 0.4 * protrusion), (1.6, protrusion + 0.1)]
        parts.append((create_lathe(bead, profile), Material.OUTER))
    if kind == "slotted":
        parts.append(
            (create_prism(create_rectangle(0.98 * _R, 0.14 * _R), -0.02, 0), Material.GREASE)
        )
    return parts
