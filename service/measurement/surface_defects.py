"""Finds surface damage in one image: on a chain that is located by its pins, or on any long part."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from camera.frame import Frame
from models.detection.detector import Detector
from models.geometry.pyramid import Pyramid
from models.surface.band import Band, create_chain_band, create_full_image_band, find_band
from models.surface.inspector import Defect, SurfaceInspector
from models.training.sample import SurfaceSample
from service.geometry.photo_run import find_photo_run
from service.geometry.problems import UnmeasurableError
from service.measurement.frame import to_image_plane
from service.measurement.results import BandResult, DefectResult, Measurement, Surface


def inspect_surface(
    frame: Frame, inspector: SurfaceInspector, detector: Detector | None
) -> Surface:
    """Locates the part and classifies its defects. Without `detector`, it must fill the image."""
    pyramid = Pyramid(frame.image)
    band = (
        _locate_part(frame, pyramid, detector) if detector else create_full_image_band(pyramid.size)
    )
    if band is None:
        reason = "no chain or long, narrow part is found"
        return Surface(source=frame.source, band=None, reason=reason)
    defects = [DefectResult(**vars(defect)) for defect in inspector(pyramid, band)]
    return Surface(source=frame.source, band=BandResult(**vars(band)), defects=defects)


def _locate_part(frame: Frame, pyramid: Pyramid, detector: Detector) -> Band | None:
    """Returns the band along the chain's pins, or else along any long, narrow part."""
    plane = to_image_plane(detector(frame.image))
    with suppress(UnmeasurableError):
        return create_chain_band(plane.centers[find_photo_run(plane).pins])
    return find_band(pyramid)


def inspect_link(
    frame: Frame, result: Measurement, index: int, inspector: SurfaceInspector
) -> Defect | None:
    """Returns the highest-scoring defect between the pins `index` and `index + 1` of `result`."""
    band = create_chain_band(np.array([(pin.x, pin.y) for pin in result.pins[index : index + 2]]))
    return max(inspector(Pyramid(frame.image), band), key=lambda defect: defect.score, default=None)


def compute_class_recall(
    inspector: SurfaceInspector, samples: Sequence[SurfaceSample]
) -> dict[str, float]:
    """Returns, by label, the fraction of `samples` whose top defect (or none) is the label."""
    outcomes: dict[str, list[bool]] = {}
    for sample in samples:
        defects = inspector(sample.pyramid, create_full_image_band(sample.pyramid.size))
        top_defect = max(defects, key=lambda defect: defect.score, default=None)
        is_correct = top_defect.kind == sample.label if top_defect else sample.is_defect_free
        outcomes.setdefault(sample.label, []).append(is_correct)
    return {label: float(np.mean(values)) for label, values in outcomes.items()}
