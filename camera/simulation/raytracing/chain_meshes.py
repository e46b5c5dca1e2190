"""Meshes of roller, offset, leaf and multi-strand chains, with attachments and grease."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from camera.simulation.raster.finishes import sample_log_uniform, sample_rotation
from camera.simulation.raster.shapes import Array, to_unit_length
from camera.simulation.raytracing.hardware import create_pierced_bar, generate_fastener
from camera.simulation.raytracing.heads import HeadKind, Profile, generate_head
from camera.simulation.raytracing.meshes import (
    PIN_RADIUS,
    Material,
    Mesh,
    Part,
    create_blob,
    create_circle,
    create_loft,
    create_prism,
    create_rectangle,
    create_wire,
    join_meshes,
    move_parts,
)

_R = PIN_RADIUS
_LENGTH_TOLERANCE_PITCHES = 0.0005  # standard deviation of a link's length
_HEAD_OFFSET_PITCHES = 0.0025  # standard deviation of a head from its axis
_BEND_ROTATION = np.array(
    [[1, 0, 0], [0, 0, -1], [0, 1, 0]]
)  # rotates a plate's y axis onto the depth axis


class RunMeshes(NamedTuple):
    parts: list[Part]
    heads: Array  # (pins,) complex centers of the end faces
    plate_steps: Array  # (pins,) one pitch along the chain, towards the link whose plate is on top


class ChainMeshes:
    """The parts of one random chain. A link's parts lie along the x axis, centered on the
    origin."""

    def __init__(self, rng: Generator, kind: HeadKind, point_count: int) -> None:
        self._rng = rng
        self._point_count = point_count
        self._head = head = generate_head(rng, kind, point_count)
        self.pitch = _R * (
            sample_log_uniform(rng, 5, 13) if rng.random() < 0.92 else rng.uniform(13, 22)
        )
        self._is_offset_chain, self._has_grease = rng.random(2) < (0.18, 0.12)
        is_offset = self._is_offset_chain
        max_half_width = self.pitch * (rng.uniform(0.39, 0.47) - 0.05 * is_offset)
        self.half_width = min(_R * rng.uniform(1.9, 4.4), max_half_width)
        self._waist = (
            0.0 if rng.random() < (0.8 if is_offset else 0.35) else rng.uniform(0.08, 0.45)
        )
        self._squareness = (
            2.0 if rng.random() < (0.6 if is_offset else 0.85) else rng.uniform(2.5, 8)
        )
        self._thickness = thickness = _R * rng.uniform(0.35, 1.2)
        self._chamfer = min(_R * sample_log_uniform(rng, 0.03, 0.5), 0.6 * thickness)
        # An offset sidebar is cranked over this length, between the ends of its neighbors.
        self._crank_length = (
            is_offset
            * (self.pitch - 2 * self.half_width)
            * rng.choice([0.02, *rng.uniform(0.3, 1, 3)])
        )
        layer_depth = 1.08 * thickness
        is_leaf_chain = not is_offset and rng.random() < 0.1
        gap = 0.0 if is_leaf_chain else _R * sample_log_uniform(rng, 1.5, 9)
        strand_count = (
            rng.integers(2, 5) if is_leaf_chain else rng.choice([1, 2, 3], p=[0.8, 0.15, 0.05])
        )
        tops = head.protrusion + np.arange(strand_count) * (3 * layer_depth + gap)
        self.depth = float(tops[-1] + 4 * layer_depth + gap)

        inner_width = min(self.half_width * rng.choice([1, rng.uniform(1, 1.2)]), 0.49 * self.pitch)
        if is_offset:
            inner_width = self.half_width
        front = self._create_half_plate(self.half_width, head.seat).move_to(depth=head.protrusion)
        outer = self._create_half_plate(self.half_width, [(_R, 0)])
        inner = self._create_half_plate(inner_width, [(1.1 * _R, 0)])
        # A link is two half plates: both outer, both inner, or one of each in offset chain.
        self._outer = join_meshes(
            [front, *(outer.move_to(depth=top + 3 * layer_depth + gap) for top in tops)]
        )
        self._inner = join_meshes(
            inner.move_to(depth=top + offset)
            for top in tops
            for offset in (layer_depth, 2 * layer_depth + gap)
        )
        roller_radius = (
            1.3 * _R
            if is_leaf_chain
            else min(self.half_width * rng.uniform(0.55, 1.35), 0.46 * self.pitch)
        )
        roller = create_prism(
            create_circle(point_count) * max(roller_radius, 1.3 * _R),
            0,
            gap + 0.1,
            0.1 * _R * (not is_leaf_chain),
            _R,
        )
        self._rollers = join_meshes(roller.move_to(depth=top + 2 * layer_depth) for top in tops)
        self._bush = create_prism(
            create_circle(point_count) * 1.4 * _R, -0.3, gap + 2 * layer_depth, 0.5, 1.02 * _R
        )
        self._link_fittings = self._generate_retainer(kind)
        if is_offset:
            self._link_fittings = [
                (self._create_crank(top + start, rise), Material.OUTER)
                for top in tops
                for start, rise in ((0, layer_depth), (3 * layer_depth + gap, -layer_depth))
            ]
        self._clearance = self.pitch * sample_log_uniform(rng, 0.001, 0.017)
        self._wear = self.pitch * rng.uniform(0, 0.03) * (rng.random() < 0.6)
        self._attachment = self._generate_attachment() if rng.random() < 0.3 else []
        self._attachment_period = int(rng.choice([1, 2, 2, 2, 4]))

    def generate_link_lengths(self, link_count: int) -> Array:
        """Returns the lengths of the links of a factory-made chain, starting with an inner link.

        An outer link is short by the joints' clearance, and an inner link is long by that and by
        the wear of two joints. Offset links are all alike.
        """
        excess = np.resize([self._clearance + 2 * self._wear, -self._clearance], link_count)
        tolerances = self._rng.normal(0, _LENGTH_TOLERANCE_PITCHES * self.pitch, link_count)
        return self.pitch + tolerances + (self._wear if self._is_offset_chain else excess)

    def build_run(self, joints: Array, open_ends: bool) -> RunMeshes:
        """Returns a chain through the complex points `joints`, which starts with an inner link.

        With `open_ends`, the first and last joints have an empty bush instead of a pin.
        """
        rng = self._rng
        parts = list[Part]()
        for number, (start, end) in enumerate(pairwise(joints), 1):
            direction = complex(to_unit_length(end - start))
            is_inner = bool(number % 2)
            start_half = self._inner if is_inner and not self._is_offset_chain else self._outer
            end_half = self._inner if is_inner or self._is_offset_chain else self._outer
            material = Material.INNER if is_inner and not self._is_offset_chain else Material.OUTER
            parts.append(
                (
                    join_meshes(
                        [start_half.move_to(start, direction), end_half.move_to(end, -direction)]
                    ),
                    material,
                )
            )
            if self._is_offset_chain or not is_inner:
                parts += move_parts(self._link_fittings, (start + end) / 2, direction)
            if number % self._attachment_period == 0:
                depth_offset = 1.08 * self._thickness * is_inner
                parts += [
                    (mesh.move_to((start + end) / 2, direction, depth_offset), material)
                    for mesh, material in self._attachment
                ]
        steps = np.gradient(joints)
        heads = joints + rng.normal(0, _HEAD_OFFSET_PITCHES * self.pitch, (len(joints), 2)) @ (
            1,
            1j,
        )
        for index, (position, direction) in enumerate(
            zip(joints, to_unit_length(steps), strict=True)
        ):
            parts.append((self._rollers.move_to(position), Material.ROLLER))
            if open_ends and index in (0, len(joints) - 1):
                top = self._head.protrusion + 1.08 * self._thickness
                parts.append((self._bush.move_to(position, depth=top), Material.INNER))
                continue
            parts += move_parts(
                self._head.parts,
                heads[index],
                direction if self._head.keyed else sample_rotation(rng),
            )
            parts += self._generate_grease(position) if self._has_grease else []
        if not self._is_offset_chain:
            steps[::2] *= -1
        has_pin = slice(1, -1) if open_ends else slice(None)
        return RunMeshes(parts, heads[has_pin], steps[has_pin])

    def _create_crank(self, top: float, rise: float) -> Mesh:
        """Returns the middle of an offset sidebar, whose face goes from depth `top` to `top + rise`."""
        half_width = self.half_width * (1 - self._waist)
        inner = half_width - self._chamfer
        across = np.array([-half_width, -half_width, -inner, inner, half_width, half_width])
        depths = np.array([self._thickness, self._chamfer, 0, 0, self._chamfer, self._thickness])
        half_length = 0.5 * self._crank_length + 0.01 * self.pitch
        return create_loft(
            [
                (
                    half_length * t + 1j * across,
                    depths + top + rise * (1 + np.sin(t * np.pi / 2)) / 2,
                )
                for t in np.linspace(-1, 1, 7)
            ]
        )

    def _generate_retainer(self, kind: HeadKind) -> list[Part]:
        """Returns the wire or spring clip that holds both pins of an outer link, if there is one."""
        rng = self._rng
        protrusion = self._head.protrusion
        steps = np.linspace(-1, 1, 13)
        if kind == "wired":
            along = steps * (self.pitch / 2 + _R * rng.uniform(1.2, 2.4))
            bow = _R * rng.uniform(0, 0.9) * np.cos(np.pi * along / self.pitch).clip(min=0) ** 2
            radius = min(_R * rng.uniform(0.15, 0.4), 0.3 * protrusion)
            wire = create_wire(along + 1j * bow, rng.uniform(0.55, 0.75) * protrusion, radius)
            return [(wire, Material.FASTENER)]
        if protrusion > 0.4 * _R and rng.random() < 0.06:
            outline = create_rectangle(self.pitch / 2 + 1.6 * _R, _R * rng.uniform(1.3, 1.7))
            return [(create_prism(outline, 0.6 * protrusion, protrusion, 0.3), Material.FASTENER)]
        return []

    def _create_half_plate(self, half_width: float, seat: Profile) -> Mesh:
        """Returns a plate from the pin at the origin to the link's center. `seat` is the hole's
        profile."""
        length = 0.52 * self.pitch
        if self._is_offset_chain:
            length = 0.495 * self.pitch - self._crank_length / 2
        steps = np.linspace(0, 1, self._point_count // 6 + 2)[1:]
        arc = np.exp(1j * np.linspace(np.pi / 2, 3 * np.pi / 2, self._point_count // 2 + 1))
        power = self._squareness
        arc /= (np.abs(arc.real) ** power + np.abs(arc.imag) ** power) ** (1 / power)
        narrowing = self._waist * half_width * np.sin(steps * np.pi / 2) ** 2

        def create_outline(inset: float) -> Array:
            side = length * steps + 1j * (half_width - inset - narrowing)
            cut = length + 1j * side[-1].imag * np.array([-0.5, 0, 0.5])
            segments: list[Array] = [side[::-1], arc * (half_width - inset), side.conj(), cut]
            return np.concatenate(segments)

        chamfer = self._chamfer
        radial = to_unit_length(create_outline(0))
        max_hole_radius = half_width - chamfer - 0.2
        hole = [(radial * min(radius, max_hole_radius), depth) for radius, depth in seat]
        rim = [
            (create_outline(chamfer), 0.0),
            (create_outline(0.3 * chamfer), 0.3 * chamfer),
            (create_outline(0), chamfer),
        ]
        back_depth = self._thickness
        return create_loft([(hole[0][0], back_depth), *hole, *rim, (create_outline(0), back_depth)])

    def _generate_attachment(self) -> list[Part]:
        """Returns a tab or slat beside the outer plate, or a fastener at its center."""
        rng = self._rng
        top = self._head.protrusion
        variant = rng.random()
        thickness = self._thickness
        if variant < 0.25 and self.pitch > 6.5 * _R:
            return generate_fastener(rng, _R * rng.uniform(0.35, 0.85), top, self._point_count)
        hole_count = int(rng.integers(1, 3))
        half_size = complex(
            self.pitch * rng.uniform(0.25, 0.9), self.half_width * rng.uniform(0.6, 1.5)
        )
        bore_radius = min(
            _R * rng.uniform(0.4, 1.1), 0.6 * half_size.imag, 0.6 * half_size.real / hole_count
        )
        tab = create_pierced_bar(
            hole_count,
            2 * half_size.real / hole_count,
            half_size.imag,
            thickness,
            [(bore_radius, 0)],
            16,
        )
        tab_offset = self.half_width * rng.uniform(0.75, 1.2)
        stem = create_prism(
            create_rectangle(min(half_size.real, 0.3 * self.pitch), tab_offset / 2), 0, thickness
        )
        parts = [(stem.move_to(0.5j * tab_offset, depth=top + 0.05), Material.OUTER)]
        if variant > 0.65:  # bent at a right angle, toward the camera or over the chain
            translation = 0, tab_offset, top + half_size.imag * rng.choice([-1, 1])
            return [*parts, (tab.apply_transform(_BEND_ROTATION, translation), Material.OUTER)]
        tab_center = 1j * (tab_offset + half_size.imag)
        parts.append((tab.move_to(tab_center, depth=top + 0.05), Material.OUTER))
        if rng.random() < 0.6:
            head = generate_fastener(rng, 1.1 * bore_radius, top, self._point_count)
            for x in (np.arange(hole_count) * 2 + 1 - hole_count) * half_size.real / hole_count:
                parts += move_parts(head, tab_center + x, sample_rotation(rng))
        return parts

    def _generate_grease(self, position: complex) -> list[Part]:
        rng = self._rng
        parts = list[Part]()
        for _ in range(rng.poisson(2)):
            size = _R * sample_log_uniform(rng, 0.15, 0.75)
            outline = (
                create_circle(12) * size * (1 + 0.25 * rng.random() * (create_circle(12) ** 2).real)
            )
            mesh = create_blob(outline, self._head.protrusion * rng.uniform(0, 0.7), 0.8 * size)
            center = position + sample_rotation(rng) * _R * rng.uniform(0.7, 2)
            parts.append((mesh.move_to(center, sample_rotation(rng)), Material.GREASE))
        return parts
