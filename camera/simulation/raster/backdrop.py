"""The surroundings of a chain: a wall, a guide rail, and round parts that are not pins."""

from collections.abc import Iterator
from dataclasses import replace

from numpy.random import Generator

from camera.simulation.raster.canvas import Solid
from camera.simulation.raster.chain_parts import ChainModel, create_hole
from camera.simulation.raster.finishes import (
    Finish,
    RadialRelief,
    generate_lettering,
    sample_log_uniform,
    sample_rotation,
)
from camera.simulation.raster.shapes import Disc, Hexagon, Shape, Slab, Sprocket


def generate_wall(
    rng: Generator, model: ChainModel, positions: list[complex], wall_depth: float
) -> Iterator[Solid]:
    """Yields a wall at `wall_depth`, and one random part on it at each of `positions`."""
    radius = model.pin.shape.bounding_radius
    wall_finish = Finish.create_random(
        rng, radius * sample_log_uniform(rng, 1, 6), rng.choice([0, 0.2, 0.5, 0.8, 1.1])
    )
    wall_finish = replace(
        wall_finish, albedo=model.outer.finish.albedo * sample_log_uniform(rng, 0.25, 2.5)
    )
    texture_offset = complex(*rng.uniform(0, 1000 * wall_finish.texel_mm, 2))
    plane = Solid(Disc(1e4 * radius), 0, wall_depth, wall_depth, wall_finish, sample_rotation(rng))
    yield replace(plane, texture_offset=texture_offset)
    for position in positions:
        finish = (wall_finish, model.outer.finish, model.pin.finish)[rng.integers(3)].jitter_albedo(
            rng, 0.4
        )
        height = min(radius * sample_log_uniform(rng, 0.15, 2), wall_depth - model.inner.bottom)
        template = Solid(
            Disc(radius), position, wall_depth - height, wall_depth, finish, sample_rotation(rng)
        )
        template = replace(template, texture_offset=position)
        if rng.random() < 0.2:  # a hard negative: it resembles a pin, but has no plate
            stud = Disc(radius * rng.uniform(0.7, 2))
            chamfer = min(model.pin.chamfer, height) * rng.random()
            yield replace(
                template,
                shape=stud,
                chamfer=chamfer,
                finish=model.pin.finish.jitter_albedo(rng, 0.2),
            )
        else:
            yield from _generate_clutter(rng, template, radius)


def _generate_clutter(rng: Generator, template: Solid, radius: float) -> Iterator[Solid]:
    """Yields a disc, bolt, hole, sprocket or bar at the position and depth of `template`."""
    variant = rng.random()
    size = radius * sample_log_uniform(rng, 0.5, 2.6)
    chamfer = (template.bottom - template.top) * rng.uniform(0, 0.4)
    shape: Shape
    if variant < 0.2:
        yield replace(template, shape=Disc(size), chamfer=min(chamfer, 0.2 * size))
    elif variant < 0.44:
        yield from _generate_bolt(rng, template, size)
    elif variant < 0.54:
        yield replace(
            create_hole(rng, size, 0.999 * template.bottom, template.finish), center=template.center
        )
    elif variant < 0.58:
        shape = Sprocket(size * rng.uniform(4, 9), int(rng.integers(9, 30)))
        yield replace(template, shape=shape, chamfer=chamfer)
    else:
        width = size * sample_log_uniform(rng, 0.15, 2.5)
        length = width + size * sample_log_uniform(rng, 0.5, 25)
        shape = Slab(length, width, width * rng.choice([0, 0, rng.random(), 1]))
        text_relief = generate_lettering(rng, min(1.6 * length, 5 * width), printed=True)
        relief = text_relief if rng.random() < 0.3 else None
        finish = template.finish.jitter_albedo(rng, 0.6)
        yield replace(template, shape=shape, chamfer=chamfer, relief=relief, finish=finish)


def _generate_bolt(rng: Generator, template: Solid, size: float) -> Iterator[Solid]:
    """Yields a hexagon head or a socket head, sometimes on a washer."""
    if rng.random() < 0.3:
        top = 0.2 * template.top + 0.8 * template.bottom
        yield replace(template, shape=Disc(size * rng.uniform(1.3, 1.8)), top=top)
    chamfer = min(size * rng.uniform(0, 0.15), template.bottom - template.top)
    if rng.random() < 0.75:
        yield replace(template, shape=Hexagon(size), chamfer=chamfer)
        return
    dome = RadialRelief(size, (0, 1), (0, rng.uniform(0, 0.8)), (1, 1))
    yield replace(template, shape=Disc(size), chamfer=chamfer, relief=dome)
    top = template.top - 1e-3 * size
    socket_finish = replace(template.finish, albedo=0.15 * template.finish.albedo)
    yield replace(template, shape=Hexagon(0.45 * size), top=top, bottom=top, finish=socket_finish)


def generate_rail(
    rng: Generator, model: ChainModel, half_length: float, wall_depth: float
) -> Iterator[Solid]:
    """Yields a guide rail parallel to the x axis, with a row of evenly spaced bolts."""
    radius = model.pin.shape.bounding_radius
    half_width = radius * rng.uniform(1.5, 5)
    y = rng.choice([-1, 1]) * (model.half_width + half_width + radius * rng.uniform(0.2, 2))
    top = rng.uniform(model.inner.bottom, wall_depth - 0.5 * radius)
    finish = Finish.create_random(rng, 2 * radius, model.outer.finish.dirt)
    finish = replace(finish, albedo=model.outer.finish.albedo * sample_log_uniform(rng, 0.4, 1.8))
    yield Solid(Slab(half_length, half_width), 1j * y, top, wall_depth, finish)
    bolt_spacing = model.pitch * rng.uniform(0.8, 3)
    size = radius * rng.uniform(0.6, 1.2)
    x = -half_length + bolt_spacing * rng.random()
    rng_state = rng.bit_generator.state
    while x < half_length:
        head = Solid(Disc(size), complex(x, y), top - 0.6 * size, top, model.pin.finish)
        rng.bit_generator.state = rng_state  # all bolts have the same type
        yield from _generate_bolt(
            rng, replace(head, rotation=1j ** (x / size), texture_offset=x), size
        )
        x += bolt_spacing
