"""The parts of a chain: plates, rollers and pins, with random proportions and finishes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from camera.simulation.raster.canvas import Solid
from camera.simulation.raster.finishes import (
    BumpMap,
    Finish,
    RadialRelief,
    Relief,
    generate_lettering,
    sample_log_uniform,
    sample_rotation,
)
from camera.simulation.raster.shapes import Disc, Hexagon, Slab

ChainKind = Literal["roller", "offset"]
PinStyle = Literal[
    "flat", "domed", "staked", "dimpled", "hollow", "ringed", "cottered", "welded", "nutted"
]
PIN_STYLES: tuple[PinStyle, ...] = get_args(PinStyle)
# Nutted pins have probability 0, so that fine-tuning can be tested on an unseen style.
_STYLE_PROBABILITIES = (0.46, 0.10, 0.12, 0.10, 0.06, 0.08, 0.04, 0.04, 0.0)


def _generate_pin_relief(rng: Generator, style: PinStyle, radius: float) -> RadialRelief | None:
    inner_radius = rng.uniform(0.25, 0.7)
    slope = rng.uniform(0.3, 1.2)
    albedo_factor = rng.uniform(0.2, 0.9)
    match style:
        case "domed":
            return RadialRelief(radius, (0, 1), (0, 0.6 * slope), (1, 1))
        case "staked":
            flats = int(rng.choice([2, 4]))
            flat_start = rng.uniform(0.5, 0.8)
            return RadialRelief(radius, (0, 1), (0, 0.25 * rng.random()), (1, 1), flats, flat_start)
        case "dimpled":
            return RadialRelief(
                radius,
                (0, inner_radius, inner_radius + 0.1),
                (0, -slope, 0),
                (albedo_factor, albedo_factor, 1),
            )
        case "hollow":
            lip = (inner_radius, inner_radius + 0.05, inner_radius + 0.12)
            return RadialRelief(radius, lip, (0, -1, 0), (0.25 * albedo_factor, 0.8, 1))
        case "ringed":
            knots = (inner_radius - 0.15, inner_radius, inner_radius + 0.12, inner_radius + 0.2, 1)
            slopes = (0, slope / 2, -slope, 0, slope / 2)
            return RadialRelief(
                radius, knots, slopes, (rng.uniform(0.4, 1.2), albedo_factor, albedo_factor, 1, 1)
            )
        case "nutted":
            return RadialRelief(radius, (0.55, 0.6), (0, 0), (0.15, 1), flats=4, flat_from=0.3)
        case _:
            return None


@dataclass(frozen=True)
class ChainModel:
    """The geometry and finish of one chain. Lengths are in mm."""

    seed: int
    kind: ChainKind
    pitch: float
    style: PinStyle
    pin: Solid
    outer: Solid
    inner: Solid
    roller: Solid
    collar: Solid | None  # a washer, weld bead or countersink around each pin
    fitting: Solid | None  # a bolt, nipple or hole at the center of an outer plate
    row_depths: tuple[float, ...]  # depth offset of each additional row of plates
    albedo_sigma: float  # standard deviation of the log albedo from part to part
    damage: dict[int, BumpMap] = field(default_factory=dict)  # by link
    paint: dict[int, float] = field(default_factory=dict)  # albedo factor, by link
    marks: float = 1.0  # contrast of each part's surface marks; at 0 all links are identical

    @property
    def depth(self) -> float:
        return self.row_depths[-1] + self.inner.bottom + self.outer.bottom - self.outer.top

    @property
    def half_width(self) -> float:
        return max(_get_slab(self.inner).half_width, self.roller.shape.bounding_radius)

    def get_exposed_face(self, link: int) -> tuple[complex, float]:
        """Returns the half size (`along + across j`) and the depth of a plate's visible area."""
        plate = self.inner if link % 2 else self.outer
        covered_length = (
            _get_slab(self.outer).half_width + plate.chamfer
            if link % 2
            else 1.3 * (self.collar or self.pin).shape.bounding_radius
        )
        slab = _get_slab(plate)
        return complex(self.pitch / 2 - covered_length, slab.half_width - slab.waist), plate.top

    @classmethod
    def create_random(
        cls,
        rng: Generator,
        kind: ChainKind,
        pitch: float,
        radius: float,
        style: PinStyle | None = None,
    ) -> "ChainModel":
        """Returns a chain with random proportions, whose pins have `radius`."""
        style = style or PIN_STYLES[rng.choice(len(PIN_STYLES), p=_STYLE_PROBABILITIES)]
        dirt = rng.choice([0.0, 0.1, 0.3, 0.5, 0.8], p=[0.15, 0.3, 0.25, 0.2, 0.1])
        steel = Finish.create_random(rng, radius, dirt)
        pin_steel = steel if rng.random() < 0.6 else Finish.create_random(rng, radius, dirt)
        pin_steel = replace(pin_steel, albedo=steel.albedo * float(np.exp(rng.normal(0.22, 0.38))))
        pin_steel = replace(pin_steel, gloss=pin_steel.gloss * sample_log_uniform(rng, 0.8, 3))

        protrusion = (
            radius * sample_log_uniform(rng, 0.12, 1.0) * (1.5 if style == "cottered" else 1)
        )
        chamfer = min(radius * rng.uniform(0.02, 0.22), 0.8 * protrusion)
        pin = Solid(Disc(radius), 0, 0, protrusion, pin_steel, chamfer=chamfer)
        pin = replace(pin, bevel=min(rng.uniform(0.5, 1.4), protrusion / chamfer))
        pin = replace(pin, relief=_generate_pin_relief(rng, style, radius), grime=rng.random() ** 3)

        outer_half_width = min(radius * rng.uniform(1.8, 4.6), pitch * rng.uniform(0.4, 0.47))
        thickness = radius * rng.uniform(0.3, 1.0)
        plate_chamfer = radius * sample_log_uniform(rng, 0.03, 0.3)
        corner_ratio = 1.0 if rng.random() < 0.85 else rng.uniform(0.15, 0.8)
        waist_ratio = 0.0 if rng.random() < 0.45 else rng.uniform(0.08, 0.42)

        def create_plate(half_width: float, top: float, finish: Finish) -> Solid:
            # a NumPy scalar would promote the arrays to float64
            half_width = float(half_width - plate_chamfer)
            slab = Slab(
                pitch / 2 + half_width,
                half_width,
                corner_ratio * half_width,
                waist_ratio * half_width,
            )
            return Solid(
                slab,
                0,
                top,
                top + thickness,
                finish,
                chamfer=plate_chamfer,
                bevel=min(1, thickness / plate_chamfer),
            )

        outer = create_plate(outer_half_width, protrusion, steel)
        inner_half_width = min(
            outer_half_width * rng.choice([1, rng.uniform(1, 1.2)]), 0.49 * pitch
        )
        inner = create_plate(
            inner_half_width, protrusion + 1.1 * thickness, steel.jitter_albedo(rng, 0.25)
        )
        gap = radius * sample_log_uniform(rng, 1.5, 9)
        roller_radius = min(outer_half_width * rng.uniform(0.55, 1.35), 0.46 * pitch)
        roller_steel = replace(
            steel.jitter_albedo(rng, 0.3), gloss=sample_log_uniform(rng, 0.1, 2.5)
        )
        roller = Solid(Disc(roller_radius), 0, inner.bottom, inner.bottom + gap, roller_steel)
        row_depths: tuple[float, ...] = (gap + thickness,)
        if rng.random() < 0.12:  # leaf chain: a stack of plates
            row_depths = tuple(2.2 * thickness * row for row in range(1, rng.integers(3, 5)))
            roller = replace(roller, shape=Disc(radius), bottom=inner.top + row_depths[-1])

        return cls(
            seed=int(rng.integers(2**31)),
            kind=kind,
            pitch=pitch,
            style=style,
            pin=pin,
            outer=outer,
            inner=inner,
            roller=roller,
            collar=_generate_collar(rng, style, pin, outer),
            fitting=_generate_fitting(rng, pin, outer) if pitch > 6.5 * radius else None,
            row_depths=row_depths,
            albedo_sigma=sample_log_uniform(rng, 0.02, 0.2),
        )

    def generate_link(
        self, number: int, start: complex, end: complex, wall_depth: float
    ) -> Iterator[Solid]:
        """Yields the plates of link `number`, between the joints at `start` and `end`."""
        rng = np.random.default_rng((self.seed, number, 0))
        rotation = (end - start) / abs(end - start)
        link_center = (start + end) / 2
        texture_offset = complex(*rng.uniform(0, 1000 * self.outer.finish.texel_mm, 2))

        def generate_rows(plate: Solid, center: complex, depth_offset: float) -> Iterator[Solid]:
            finish = plate.finish.jitter_albedo(rng, self.marks * self.albedo_sigma).scale_marks(
                self.marks
            )
            if number in self.paint:
                finish = replace(
                    finish, albedo=finish.albedo * self.paint[number], dirt=0.4 * finish.dirt
                )
            plate = replace(
                plate,
                center=center,
                rotation=rotation,
                finish=finish,
                texture_offset=texture_offset,
            )
            bump_map = self.damage.get(number) if center == link_center else None
            relief = replace(bump_map, base=plate.relief) if bump_map else plate.relief
            yield replace(plate, shadow_range=wall_depth - plate.bottom, relief=relief)
            for row_depth in self.row_depths:
                top = plate.top + row_depth + depth_offset
                bottom = top + plate.bottom - plate.top
                yield replace(
                    plate, top=top, bottom=bottom, relief=None, shadow_range=wall_depth - bottom
                )

        depth_offset = 2 * (self.inner.top - self.outer.top)
        if self.kind == "offset":  # the wide end overlaps the next link's narrow end
            slab = _get_slab(self.outer)
            half_slab = replace(slab, half_length=self.pitch / 4 + slab.half_width / 2, waist=0)
            corner_radius = min(half_slab.corner_radius, half_slab.half_length)
            wide_end = replace(
                self.outer, shape=replace(half_slab, corner_radius=corner_radius), relief=None
            )
            yield from generate_rows(
                wide_end, start + rotation * (half_slab.half_length - slab.half_width), depth_offset
            )
            yield from generate_rows(self.inner, link_center, 0)
        elif number % 2:
            yield from generate_rows(self.inner, link_center, 0)
        else:
            rng = rng if self.marks else np.random.default_rng(self.seed)
            yield from generate_rows(
                replace(self.outer, relief=self._generate_lettering(rng)), link_center, depth_offset
            )
            if self.fitting:
                yield replace(
                    self.fitting, center=link_center, rotation=rotation * sample_rotation(rng)
                )

    def generate_joint(self, number: int, position: complex, direction: complex) -> Iterator[Solid]:
        """Yields the roller, collar and pin of joint `number`."""
        rng = np.random.default_rng((self.seed, number, 1))
        texture_offset = complex(*rng.uniform(0, 1000 * self.pin.finish.texel_mm, 2))
        finish = self.pin.finish.jitter_albedo(rng, self.marks * self.albedo_sigma).scale_marks(
            self.marks
        )
        rotation = direction * sample_rotation(rng)
        yield replace(
            self.roller, center=position, rotation=rotation, texture_offset=texture_offset
        )
        if self.collar:
            yield replace(
                self.collar, center=position, rotation=rotation, texture_offset=texture_offset
            )
        if self.style == "cottered":
            radius = self.pin.shape.bounding_radius
            protrusion = self.pin.bottom
            wire = Slab(1.8 * radius, 0.1 * radius, 0.1 * radius)
            yield Solid(
                wire, position, 0.5 * protrusion, protrusion, finish, rotation, 0.1 * radius, 0.4
            )
        yield replace(
            self.pin,
            center=position,
            rotation=rotation,
            finish=finish,
            texture_offset=texture_offset,
        )

    def generate_open_end(self, start: complex, end: complex, wall_depth: float) -> Iterator[Solid]:
        """Yields a terminal inner link with an empty bush at `end`, which is not a pin."""
        radius = self.pin.shape.bounding_radius
        top = self.inner.top
        yield replace(self.roller, center=end)
        if self.seed % 2:
            for plate in self.generate_link(1, start, end, wall_depth):
                yield replace(plate, shape=replace(_get_slab(plate), hole_radius=1.1 * radius))
        else:
            yield from self.generate_link(1, start, end, wall_depth)
            bore = RadialRelief(
                1.45 * radius,
                (0, 0.66, 0.7, 0.78, 0.94, 1),
                (0, -2, -1, 0, 0, 1),
                (0.02, 0.15, 1, 1, 1, 0.6),
            )
            yield Solid(Disc(bore.radius), end, 0.97 * top, top, self.pin.finish, relief=bore)

    def _generate_lettering(self, rng: Generator) -> Relief | None:
        free_length = self.pitch - 3 * self.pin.shape.bounding_radius
        if self.seed % 5 > 1 or self.fitting:
            return None
        return generate_lettering(
            rng, min(free_length, 3 * _get_slab(self.outer).half_width) * rng.uniform(0.5, 1)
        )


def _get_slab(plate: Solid) -> Slab:
    assert isinstance(plate.shape, Slab)
    return plate.shape


def _generate_collar(rng: Generator, style: PinStyle, pin: Solid, plate: Solid) -> Solid | None:
    base_radius = pin.shape.bounding_radius + pin.chamfer
    radius = min(base_radius * rng.uniform(1.25, 2.0), 0.95 * _get_slab(plate).half_width)
    finish = plate.finish.jitter_albedo(rng, 0.15)
    variant = rng.random()
    if style == "nutted":
        return Solid(Hexagon(1.45 * base_radius), 0, 0.25 * plate.top, plate.top, pin.finish)
    if style == "welded":
        bead = RadialRelief(radius, (base_radius / radius, 1), (-0.4, 1.2), (0.6, 1))
        weld_finish = replace(finish, mottle=0.35)
        return Solid(Disc(radius), 0, 0.6 * plate.top, plate.top, weld_finish, relief=bead)
    if variant < 0.3:
        top = plate.top * rng.uniform(0.4, 0.85)
        return Solid(Disc(radius), 0, top, plate.top, finish, chamfer=0.3 * (plate.top - top))
    if variant < (0.7 if style in ("dimpled", "hollow", "ringed") else 0.37):
        slope = -rng.uniform(0.2, 0.9)
        albedo_factor = rng.uniform(0.2, 0.9)
        countersink = RadialRelief(
            radius, (base_radius / radius, 0.9, 1), (0, slope, slope / 2), (albedo_factor, 0.9, 1)
        )
        return Solid(
            Disc(radius), 0, 0.99 * plate.top, 0.99 * plate.top, finish, relief=countersink
        )
    return None


def _generate_fitting(rng: Generator, pin: Solid, plate: Solid) -> Solid | None:
    radius = pin.shape.bounding_radius
    variant = rng.random()
    head = replace(pin, top=pin.bottom * rng.uniform(-0.3, 0.6), relief=None, chamfer=0.03 * radius)
    if variant < 0.16:
        return replace(head, shape=Hexagon(radius * rng.uniform(0.35, 0.95)))
    if variant < 0.22:
        return replace(head, shape=Disc(radius * rng.uniform(0.3, 0.6)))
    if variant < 0.3:
        return create_hole(rng, radius * rng.uniform(0.4, 1.1), 0.99 * plate.top, plate.finish)
    return None


def create_hole(rng: Generator, radius: float, depth: float, finish: Finish) -> Solid:
    """Returns a drilled hole in a face at `depth`."""
    lip = rng.uniform(0.7, 0.92)
    bore = RadialRelief(radius, (lip, lip + 0.06), (0, -1), (sample_log_uniform(rng, 0.02, 0.4), 1))
    return Solid(Disc(radius), 0, depth, depth, finish, relief=bore)
