"""Measures photos and videos with the same code as the commands `detect`, `measure` and `survey`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict, Unpack

from numpy.typing import NDArray

from camera.frame import Frame
from camera.sources.arrays import ArraySequence
from camera.sources.files import open_recording
from camera.sources.images import convert_array, read_frame
from camera.sources.repeats import DistinctFrames
from models.detection.loading import DeviceDetector
from models.weights import compute_weights_id
from service.config.catalogue import resolve_chain
from service.config.drive import Drive
from service.config.handheld import HandheldConfig
from service.config.line import LineConfig, load_line
from service.config.scale_inputs import ScaleInputs
from service.measurement import photo
from service.measurement.reference import add_reference
from service.measurement.results import Detection, PhotoMeasurement, to_pin_results
from service.measurement.survey import survey_files
from service.measurement.survey_result import ChainSurvey
from service.runtime.worker.sources import load_local_detector

type FilePath = str | os.PathLike[str]


class ChainOptions(TypedDict, total=False):
    """The options of `measure` and `survey`. Give `chain` or `pitch_mm`."""

    chain: str
    pitch_mm: float
    sprocket_teeth: int
    twin_strands: bool
    fixed_centers: bool
    card_mm: float
    card_height_mm: float
    caliper_mm: float
    caliper_pitches: int
    outer_link_mm: float
    reference: FilePath


def detect_pins(
    image: FilePath | NDArray[Any], *, weights: FilePath | None = None, device: str | None = None
) -> Detection:
    """Finds the pins in an image file, or in a grayscale, RGB or RGBA array of uint8 or uint16."""
    frame = _load_frame(image)
    pins = _get_detector(weights, device)(frame.image)
    return Detection(source=frame.source, pins=to_pin_results(pins))


def measure_photo(
    image: FilePath | NDArray[Any],
    *,
    weights: FilePath | None = None,
    device: str | None = None,
    **options: Unpack[ChainOptions],
) -> PhotoMeasurement:
    """Measures a straight, taut run of chain in an image, with no calibration.

    An image that cannot be measured gives a result with `valid` false and a `reason`.
    """
    detector = _get_detector(weights, device)
    config = _create_config(options, detector)
    return photo.measure_photo(_load_frame(image), detector, config)


def survey_video(
    video: FilePath | Iterable[NDArray[Any]],
    *,
    config: FilePath | None = None,
    weights: FilePath | None = None,
    device: str | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
    **options: Unpack[ChainOptions],
) -> ChainSurvey:
    """Measures every link in a video, a directory of frames, or consecutive images as arrays.

    `config` is a line's file, for a recording by its calibrated camera. It replaces `options`.
    Raises `ConflictError` if the links cannot be followed.
    """
    subject: LineConfig | HandheldConfig
    if config is None:
        detector = _get_detector(weights, device)
        subject = _create_config(options, detector)
    elif options:
        raise ValueError(f"config describes the chain: leave out {', '.join(options)}")
    else:
        subject = load_line(Path(config))
        detector = load_local_detector(subject, Path(weights) if weights else None, device)
    if isinstance(video, str | os.PathLike):
        recording = open_recording(Path(video))
    else:
        recording = DistinctFrames(ArraySequence(video))
    return survey_files(recording, detector, subject, on_progress).result


def _load_frame(image: FilePath | NDArray[Any]) -> Frame:
    if isinstance(image, str | os.PathLike):
        return read_frame(Path(image), os.fspath(image))
    return convert_array(image)


def _get_detector(weights: FilePath | None, device: str | None) -> DeviceDetector:
    path = Path(weights) if weights else None
    return _load_detector(path, device, compute_weights_id(path))


@lru_cache(4)
def _load_detector(weights: Path | None, device: str | None, _cache_key: str) -> DeviceDetector:
    return load_local_detector(None, weights, device)


def _create_config(options: ChainOptions, detector: DeviceDetector) -> HandheldConfig:
    if unknown := options.keys() - ChainOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values: dict[str, Any] = dict(options)
    chain = resolve_chain(values.get("chain"), values.get("pitch_mm"))
    if not 1 <= chain.pitch_mm <= 5000:
        raise ValueError(f"pitch_mm is {chain.pitch_mm:g}, but must be between 1 and 5000")
    config = HandheldConfig(
        chain,
        Drive(**{name: values.get(name) for name in Drive.model_fields}),
        ScaleInputs(**{field.name: values.get(field.name) for field in fields(ScaleInputs)}),
    )
    reference = options.get("reference")
    return add_reference(config, Path(reference), detector) if reference else config
