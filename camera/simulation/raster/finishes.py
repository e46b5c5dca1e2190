"""Surface appearance: the finish (albedo, gloss, grain, dirt) and the relief of a face."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import cv2
import numpy as np
from numpy.random import Generator

from camera.simulation.raster.shapes import Array, to_unit_length

_TEXTURE_SIZE = 1024
_LETTERS = list("ABCDEGHKMNOPQRSUXZ0123456890O8-")


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_rotation(rng: Generator) -> complex:
    """Returns a complex number of unit length with a uniformly distributed angle."""
    return complex(np.exp(2j * np.pi * rng.random()))


@cache
def _get_noise_texture(level: int) -> Array:
    """Returns mipmap `level` of four tileable noise channels: mottle, dirt, grease and
    scratches."""
    if level:
        return cv2.resize(
            _get_noise_texture(level - 1), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA
        )
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIZE)[:, None], np.fft.rfftfreq(_TEXTURE_SIZE))
    layers = []
    for slope, corner_frequency in (1.0, 0.004), (1.25, 0.006), (2.4, 0.012):
        spectrum = np.fft.rfft2(rng.normal(size=(_TEXTURE_SIZE, _TEXTURE_SIZE)))
        layer = np.fft.irfft2(spectrum / np.hypot(frequency, corner_frequency) ** slope)
        layers.append((layer - layer.mean()) / layer.std())
    scratches = np.full((_TEXTURE_SIZE, _TEXTURE_SIZE), 128, np.uint8)
    for x, y, dx, dy, albedo in rng.uniform(-1, 1, (500, 5)):
        start = (int(512 + 512 * x), int(512 + 512 * y))
        end = (start[0] + int(70 * dx), start[1] + int(70 * dy))
        cv2.line(scratches, start, end, (150 + 100 * albedo,), 1, cv2.LINE_AA)
    layers.append((scratches - 128.0) / 40)
    return np.dstack(layers).astype(np.float32)


def _sample_texture(texture: Array, points: Array, border_mode: int) -> Array:
    """Interpolates `texture` at the complex texel coordinates `points`."""
    points = points.astype(np.complex64)
    pairs = points.view(np.float32).reshape(*points.shape, 2)
    return cv2.remap(texture, pairs, None, cv2.INTER_LINEAR, borderMode=border_mode)


@dataclass(frozen=True)
class Finish:
    albedo: float  # diffuse reflectance
    gloss: float  # specular reflectance, relative to `albedo`
    shininess: float  # a larger value gives a smaller highlight
    texel_mm: float
    mottle: float
    scratches: float
    dirt: float  # 0 is clean, and 1 covers about half of the surface
    dirt_albedo: float  # relative to `albedo`: under 1 is soot, over 1 is rust or dust
    dirt_edge: float
    speckle: float  # degree to which the dirt is fragmented, in [0, 1]
    grease: float
    brushed: float  # scale factor of the grain along the part; 1 is isotropic

    @classmethod
    def create_random(cls, rng: Generator, size_mm: float, dirt: float) -> "Finish":
        """Returns a random steel finish whose stains are about `size_mm` wide."""
        return cls(
            albedo=sample_log_uniform(rng, 0.1, 0.7),
            gloss=sample_log_uniform(rng, 0.05, 1.5),
            shininess=sample_log_uniform(rng, 4, 80),
            texel_mm=size_mm * sample_log_uniform(rng, 0.012, 0.1),
            mottle=sample_log_uniform(rng, 0.015, 0.16),
            scratches=rng.uniform(0, 0.15) * (rng.random() < 0.5),
            dirt=dirt * rng.uniform(0.6, 1.2),
            dirt_albedo=rng.uniform(0.08, 0.6) if rng.random() < 0.8 else rng.uniform(1.2, 2.2),
            dirt_edge=sample_log_uniform(rng, 0.7, 4),
            speckle=rng.random(),
            grease=dirt * rng.random() * (rng.random() < 0.3),
            brushed=1.0 if rng.random() < 0.85 else rng.uniform(2, 8),
        )

    def jitter_albedo(self, rng: Generator, sigma: float) -> "Finish":
        """Returns a copy whose albedo is multiplied by a log-normal factor with `sigma`."""
        return replace(self, albedo=self.albedo * float(np.exp(rng.normal(0, sigma))))

    def scale_marks(self, factor: float) -> "Finish":
        """Returns a copy whose surface marks have their contrast scaled by `factor`."""
        return replace(
            self,
            mottle=factor * self.mottle,
            scratches=factor * self.scratches,
            dirt_albedo=self.dirt_albedo**factor,
            dirt=self.dirt * min(4 * factor, 1),
            grease=factor * self.grease,
        )

    def sample_reflectance(self, points_mm: Array, pixel_mm: float) -> tuple[Array, Array]:
        """Returns the factors on diffuse and on glossy reflectance at `points_mm` of the face.

        `pixel_mm`, the size of a pixel, selects the mipmap level.
        """
        level = int(np.clip(np.log2(pixel_mm / self.texel_mm) + 0.5, 0, 5))
        if self.brushed != 1:
            points_mm = points_mm.real / self.brushed + 1j * points_mm.imag
        noise = _sample_texture(
            _get_noise_texture(level), points_mm * (0.5**level / self.texel_mm), cv2.BORDER_WRAP
        )
        mottle, dirt_noise, grease_noise, scratches = cv2.split(noise)
        grain = np.exp(self.mottle * mottle + self.scratches * scratches)
        dirt_noise = (dirt_noise + self.speckle * mottle) * (1 + self.speckle**2) ** -0.5
        dirt_coverage = np.clip((dirt_noise - 2.4 + 2.2 * self.dirt**0.6) * self.dirt_edge, 0, 1)
        if self.grease:
            grain *= 1 - 0.85 * np.clip((grease_noise - 2.2 + 2 * self.grease) * 4, 0, 1)
        return grain * (1 + dirt_coverage * (self.dirt_albedo - 1)), grain * (
            1 - 0.9 * dirt_coverage
        )


class Relief(Protocol):
    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Returns the normal's slope `(nx + ny j) / nz` and an albedo factor at `points`."""


@dataclass(frozen=True)
class RadialRelief:
    """A radially symmetric relief (dome, dimple, bore or ring), with optional staked flats."""

    radius: float
    knots: tuple[float, ...]  # radial positions of `slopes` and `albedos`, in units of `radius`
    slopes: tuple[float, ...]
    albedos: tuple[float, ...]
    flats: int = 0
    flat_from: float = 0.7

    def __call__(self, points: Array) -> tuple[Array, Array]:
        points = points * (1 / self.radius)
        relative_radius = np.abs(points)
        normal_slope = to_unit_length(points) * np.interp(
            relative_radius, self.knots, self.slopes
        ).astype(np.float32)
        for axis, coordinate in ((1, points.real), (1j, points.imag))[: self.flats // 2]:
            normal_slope += (
                axis
                * 0.5
                * np.sign(coordinate)
                * np.clip((np.abs(coordinate) - self.flat_from) * 12, 0, 1)
            )
        return normal_slope, np.interp(relative_radius, self.knots, self.albedos).astype(np.float32)


@dataclass(frozen=True, eq=False)
class BumpMap:
    """A relief from a texture that is centered on the face, added to the relief `base` if given."""

    layers: Array  # (height, width, 3): slope in x, slope in y, relative change of albedo
    texel_mm: float
    base: Relief | None = None

    def __call__(self, points: Array) -> tuple[Array, Array]:
        texel_points = points * (1 / self.texel_mm) + complex(*self.layers.shape[1::-1]) / 2
        slope_x, slope_y, albedo = cv2.split(
            _sample_texture(self.layers, texel_points, cv2.BORDER_CONSTANT)
        )
        normal_slope, albedo_factor = self.base(points) if self.base else (0, 1)
        return slope_x + 1j * slope_y + normal_slope, (1 + albedo) * albedo_factor


def generate_lettering(rng: Generator, width_mm: float, printed: bool = False) -> BumpMap:
    """Returns a relief of 2 to 5 random characters, `width_mm` wide, stamped or `printed`."""
    text = "".join(rng.choice(_LETTERS, rng.integers(2, 6)))
    text_mask = np.zeros((48, 128), np.uint8)
    font = int(rng.choice([0, 2, 3]))
    thickness = int(rng.integers(1, 4))
    (width, height), _ = cv2.getTextSize(text, font, 1.0, thickness)
    cv2.putText(text_mask, text, (64 - width // 2, 24 + height // 2), font, 1.0, (255,), thickness)
    blurred_mask = cv2.GaussianBlur(text_mask.astype(np.float32) / 255, (0, 0), 0.9)
    slope_y, slope_x = np.gradient(blurred_mask * (0 if printed else rng.uniform(-3, 3)))
    albedo = rng.choice([-0.9, 3.0]) if printed else -rng.uniform(0, 0.6)
    return BumpMap(
        np.dstack([slope_x, slope_y, blurred_mask * albedo]).astype(np.float32), width_mm / width
    )
