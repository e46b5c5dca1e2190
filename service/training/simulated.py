"""Simulated training samples, cached on disk because rendering costs as much as training."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

import camera.simulation
from camera.simulation.raster.chain_parts import PIN_STYLES, PinStyle
from camera.simulation.raster.scene import LabeledImage, render_random_scene
from models.atomic_file import write_atomically
from models.geometry import ellipse
from models.geometry.ellipse import Floats
from models.geometry.patches import RADII_PX
from models.geometry.pyramid import Pyramid
from models.training.sample import Sample
from service.errors import SetupError
from service.parallel import map_in_processes

_SCENES_PER_SHARD = 50  # a shard is one cache file
_SCENE_SIDE_PX = 640  # at pyramid level 0
_CLOSE_UP_SIZE_PX = (896, 224)
_CLOSE_UP_RADII_PX = (13.0, 38.0)
_EXPOSURES_PER_TRACED_SCENE = 3


@dataclass(frozen=True)
class Series:
    """An infinite, seeded sequence of rasterized scenes. Its `repr` is part of the cache key."""

    seed: int
    level: int  # the pyramid level at which the scenes are rendered
    styles: tuple[PinStyle, ...] = ()  # empty for the simulator's default styles
    painted: float = 0.0  # fraction of the scenes that have painted links
    close_up: ClassVar[bool] = False

    def render_scene(self, index: int) -> LabeledImage:
        size, radii_px = _get_scene_dimensions(self.level)
        return render_random_scene((self.seed, index), size, radii_px, self.styles, self.painted)

    def render_samples(self, index: int) -> list[Sample]:
        rendered = self.render_scene(index)
        pins = get_true_ellipses(rendered)
        steps = _compute_plate_steps(rendered)
        return [Sample(Pyramid(rendered.image), pins, self.level, plate_steps=steps)]


@dataclass(frozen=True)
class TracedSeries:
    """An infinite, seeded sequence of ray-traced scenes. Its `repr` is part of the cache key."""

    seed: int
    level: int
    close_up: bool = False
    unseen_kinds: bool = False  # renders the kinds of pin that are excluded from training

    def render_samples(self, index: int) -> list[Sample]:
        """Returns a sample for each exposure of the scene. Occluded pins are ignored regions."""
        from camera.simulation.raytracing import scene

        size, radii_px = _get_scene_dimensions(self.level)
        if self.close_up:
            size = _CLOSE_UP_SIZE_PX
            radii_px = _CLOSE_UP_RADII_PX
        seed = self.seed, index, self.close_up, self.unseen_kinds
        traced = scene.render_random_scene(
            seed, size, radii_px, _EXPOSURES_PER_TRACED_SCENE, self.close_up, self.unseen_kinds
        )
        pins = _fit_ellipses(traced.rims)
        return [
            Sample(
                Pyramid(image),
                pins[~hidden],
                self.level,
                pins[hidden],
                close_up=self.close_up,
                plate_steps=traced.plate_steps[~hidden],
            )
            for image, hidden in zip(traced.images, traced.hidden, strict=True)
        ]


def _get_scene_dimensions(level: int) -> tuple[tuple[int, int], tuple[float, float]]:
    """Returns the image size and the range of pin radii, in pixels of pyramid `level`."""
    return (_SCENE_SIDE_PX >> level,) * 2, (RADII_PX[0] / 2**level, RADII_PX[1] / 2**level)


def parse_pin_styles(names: list[str] | None) -> tuple[PinStyle, ...]:
    if unknown := set(names or ()) - set(PIN_STYLES):
        raise SetupError(f"no pin style {min(unknown)!r}: choose from {', '.join(PIN_STYLES)}")
    return tuple(style for style in PIN_STYLES if style in (names or ()))


def get_true_ellipses(rendered: LabeledImage) -> Floats:
    """Returns the ground-truth ellipses (n, 5) of the pins, in pixels."""
    return _fit_ellipses(rendered.rims)


def _compute_plate_steps(rendered: LabeledImage) -> Floats:
    """Returns `Sample.plate_steps`. On roller chain, the link after an even joint is an outer link."""
    centers = rendered.rims.mean(1)
    if len(centers) < 2:
        return np.zeros_like(centers)
    is_after = (rendered.joints % 2 == 0) | (rendered.kind == "offset")
    signs: Floats = np.where(is_after, 1.0, -1.0)
    steps: Floats = np.gradient(centers, axis=0)
    return steps * signs[:, None]


def _fit_ellipses(rims: Floats) -> Floats:
    return np.array([ellipse.fit_points(rim) for rim in rims]).reshape(-1, 5)


def load_simulated_samples(
    series: Series | TracedSeries,
    scene_count: int,
    cache_directory: Path,
    on_progress: Callable[[int], None],
) -> list[Sample]:
    """Returns the memory-mapped samples of the first `scene_count` scenes, rendering missing ones.

    `on_progress` is called with the number of scenes that are ready.
    """
    # The renderers' source is part of the cache key, so a change to it invalidates the cache.
    source_files = sorted(Path(camera.simulation.__path__[0]).rglob("*.py"))
    key = b"".join(file.read_bytes() for file in source_files) + repr(series).encode()
    directory = cache_directory / hashlib.sha256(key).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    scenes = range(scene_count)
    shards = [scenes[start : start + _SCENES_PER_SHARD] for start in scenes[::_SCENES_PER_SHARD]]
    samples = []
    files = map_in_processes(partial(_render_shard, series, directory), shards)
    for shard, file in zip(shards, files, strict=True):
        images = np.load(file, mmap_mode="r")
        table = np.load(file.with_suffix(".pins.npy"))
        for index, image in enumerate(np.asarray(images)):
            rows = table[table[:, 0] == index]
            pins, steps = np.hsplit(rows[rows[:, 1] == 0, 2:], [5])
            ignored = rows[rows[:, 1] == 1, 2:7]
            samples.append(
                Sample(Pyramid(image), pins, series.level, ignored, "", series.close_up, steps)
            )
        on_progress(shard.stop)
    return samples


def _render_shard(series: Series | TracedSeries, directory: Path, scenes: range) -> Path:
    """Returns the `.npy` file of the scenes' images, which is written unless it exists.

    A `.pins.npy` file beside it has a row (9,) per pin: image index, is_ignored, ellipse and
    plate step.
    """
    file = directory / f"{scenes.start}-{scenes.stop}.npy"
    if not file.exists():
        samples = [sample for scene in scenes for sample in series.render_samples(scene)]
        rows = []
        for index, sample in enumerate(samples):
            assert sample.plate_steps is not None
            rows += [(index, 0, *pin) for pin in np.hstack([sample.ellipses, sample.plate_steps])]
            rows += [(index, 1, *pin, 0, 0) for pin in sample.ignored]
        np.save(file.with_suffix(".pins.npy"), np.reshape(rows, (-1, 9)))
        with write_atomically(file) as temporary_file:
            np.save(temporary_file, [sample.pyramid[0] for sample in samples])
    return file
