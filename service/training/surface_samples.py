"""Samples for the surface classifier, from a directory per class or from the simulator."""

from functools import partial
from pathlib import Path

import numpy as np

from camera.frame import Frame
from camera.simulation.raster.damage import DAMAGE_KINDS
from camera.simulation.raster.scene import render_random_plate
from camera.sources.files import iter_frame_loaders
from camera.sources.images import read_image
from models.geometry.pyramid import Pyramid
from models.surface.band import PATCH_PX
from models.training.sample import SurfaceSample
from service.errors import SetupError
from service.parallel import map_in_processes

_DEFECT_FREE_NAMES = ("sound", "free", "good", "ok")


def read_surface_samples(directory: Path, mask_directory: Path | None) -> list[SurfaceSample]:
    """Reads the images in each subdirectory of `directory`, whose name is their class.

    A mask is a PNG in `mask_directory` that has its image's stem and is light on the defect.
    """
    class_directories = sorted(
        child
        for child in directory.iterdir()
        if child.is_dir() and not child.name.startswith(".") and child != mask_directory
    )
    defect_free = [child for child in class_directories if child.name.lower() in _DEFECT_FREE_NAMES]
    if len(defect_free) != 1 or len(class_directories) < 2:
        raise SetupError(
            f"{directory} needs a directory for each kind of defect, and one named {' or '.join(_DEFECT_FREE_NAMES)}"
        )
    if mask_directory and not mask_directory.is_dir():
        raise SetupError(f"{mask_directory}: no such directory")
    samples = []
    for child in class_directories:
        is_defect_free = child in defect_free
        for load_frame in iter_frame_loaders(child):
            frame = load_frame()
            mask = (
                _read_mask(mask_directory, frame) if mask_directory and not is_defect_free else None
            )
            samples.append(SurfaceSample(Pyramid(frame.image), child.name, is_defect_free, mask))
    return samples


def _read_mask(directory: Path, frame: Frame) -> Pyramid | None:
    """Returns the binary mask of `frame`, or None if its file is missing or all black."""
    if not (file := directory / f"{Path(frame.source).stem}.png").exists():
        return None
    if (mask := read_image(file)).shape != frame.image.shape:
        raise SetupError(f"{file} is not the size of {frame.source}")
    return Pyramid((mask > mask.max() / 2) * np.uint8(255)) if mask.any() else None


def simulate_surface_samples(seed: int, count: int) -> list[SurfaceSample]:
    return list(map_in_processes(partial(_render_plate, seed), range(count), chunk_size=50))


def _render_plate(seed: int, index: int) -> SurfaceSample:
    kind = (*DAMAGE_KINDS, None, None, None)[index % 6]
    image, mask = render_random_plate((seed, index), PATCH_PX, kind)
    kind = kind if mask.any() else None
    return SurfaceSample(
        Pyramid(image), kind or "sound", kind is None, Pyramid(mask), any_orientation=False
    )
