"""2D shapes as signed distance functions: in mm, and negative inside.

Throughout the simulator a 2D point is a complex number `x + yj`, so a rotation is a product.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_EPS = 1e-9


def to_unit_length(z: Array) -> Array:
    """Returns the complex vectors `z` scaled to unit length. Zero remains zero."""
    direction: Array = z * (1 / (np.abs(z) + _EPS))
    return direction


class Shape(ABC):
    @property
    @abstractmethod
    def bounding_radius(self) -> float:
        """The radius of a circle around the origin that contains the shape."""

    @abstractmethod
    def compute_distance(self, points: Array) -> Array:
        """Returns the signed distance from each of `points` to the outline."""

    def compute_normal(self, points: Array) -> Array:
        """Returns the outward unit normal at each of `points`, from finite differences."""
        step = 1e-3 * self.bounding_radius
        distance = self.compute_distance(points)
        return to_unit_length(
            self.compute_distance(points + step)
            - distance
            + 1j * (self.compute_distance(points + 1j * step) - distance)
        )

    def trace_segments(self, start: Array, travel: Array, dilation: float) -> tuple[Array, Array]:
        """Intersects the segments `start + t * travel`, `t` in [0, 1], with the dilated outline.

        Returns each segment's minimum signed distance to the outline dilated by `dilation`, and the
        `t` at which it first enters that outline.
        """
        step_count = int(np.clip(12 * np.abs(travel).max(initial=0) / self.bounding_radius, 1, 5))
        min_distance = previous = self.compute_distance(start) - dilation
        entry = np.zeros_like(min_distance)
        for step in range(1, step_count + 1):
            current = self.compute_distance(start + travel * (step / step_count)) - dilation
            fraction = np.clip(previous / np.maximum(previous - current, _EPS), 0, 1)
            entry += (min_distance > 0) * fraction / step_count
            min_distance = np.minimum(min_distance, current)
            previous = current
        return min_distance, entry


@dataclass(frozen=True)
class Disc(Shape):
    radius: float

    @property
    def bounding_radius(self) -> float:
        return self.radius

    def compute_distance(self, points: Array) -> Array:
        distance: Array = np.abs(points) - self.radius
        return distance

    def compute_normal(self, points: Array) -> Array:
        return to_unit_length(points)

    def trace_segments(self, start: Array, travel: Array, dilation: float) -> tuple[Array, Array]:
        radius = self.radius + dilation
        length = np.abs(travel) + _EPS
        points = start * np.conj(travel) * (1 / length)
        min_distance = np.abs(start + travel * np.clip(-points.real / length, 0, 1)) - radius
        half_chord = np.sqrt(np.maximum(radius**2 - points.imag**2, 0))
        return min_distance, np.clip((-points.real - half_chord) / length, 0, 1)


@dataclass(frozen=True)
class Slab(Shape):
    """A rounded rectangle. With `corner_radius == half_width` and a waist, it is a chain plate."""

    half_length: float
    half_width: float
    corner_radius: float = 0.0
    waist: float = 0.0  # inward curvature of each long side at the center, in mm
    hole_radius: float = 0.0  # of the bore at each end; 0 for no bore

    @property
    def bounding_radius(self) -> float:
        return abs(complex(self.half_length, self.half_width))

    def compute_distance(self, points: Array) -> Array:
        along = np.abs(points.real)
        across = np.abs(points.imag)
        hole_x = max(self.half_length - self.half_width, _EPS)
        x = along - (self.half_length - self.corner_radius)
        y = across - (self.half_width - self.corner_radius)
        if self.waist:
            y += self.waist * np.maximum(1 - (along / hole_x) ** 2, 0) ** 2
        outside = np.sqrt(np.maximum(x, 0) ** 2 + np.maximum(y, 0) ** 2)
        distance: Array = outside + np.minimum(np.maximum(x, y), 0) - self.corner_radius
        if self.hole_radius:
            distance = np.maximum(
                distance, self.hole_radius - np.sqrt((along - hole_x) ** 2 + across**2)
            )
        return distance


@dataclass(frozen=True)
class Hexagon(Shape):
    apothem: float

    @property
    def bounding_radius(self) -> float:
        return 1.16 * self.apothem

    def compute_distance(self, points: Array) -> Array:
        x, y = np.abs(points.real), np.abs(points.imag)
        distance: Array = np.maximum(x, 0.5 * x + 0.75**0.5 * y) - self.apothem
        return distance


@dataclass(frozen=True)
class Sprocket(Shape):
    radius: float
    tooth_count: int

    @property
    def bounding_radius(self) -> float:
        return self.radius * (1 + 2 / self.tooth_count)

    def compute_distance(self, points: Array) -> Array:
        tooth_profile = 1 - 2 * np.abs(np.sin(np.angle(points) * (self.tooth_count / 2)))
        distance: Array = 0.6 * (
            np.abs(points) - self.radius * (1 + 1.6 * tooth_profile / self.tooth_count)
        )
        return distance
