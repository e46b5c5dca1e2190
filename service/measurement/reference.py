"""Measures a reference: a photo or a video of a new chain of the same make."""

from dataclasses import replace
from pathlib import Path

from camera.sources.files import open_recording
from camera.sources.images import is_image, read_frame
from models.detection.loading import DeviceDetector
from models.detection.photo_search import PhotoDetector
from service.config.handheld import HandheldConfig
from service.errors import ConflictError
from service.measurement.photo import measure_photo
from service.measurement.results import RelativeElongation
from service.measurement.survey import survey_files


def add_reference(config: HandheldConfig, file: Path, detector: DeviceDetector) -> HandheldConfig:
    """Returns `config` with the reference in `file`. Raises `ConflictError` if that is unusable."""
    try:
        result = _measure_reference(HandheldConfig(config.named_chain), file, detector)
        scale = replace(
            config.scale, reference_pct=result.relative_pct, reference_u_pct=result.relative_u_pct
        )
        return replace(config, scale=scale)
    except (ConflictError, ValueError) as error:
        raise ConflictError(f"{file} cannot be the reference: {error}") from error


def _measure_reference(
    config: HandheldConfig, file: Path, detector: DeviceDetector
) -> RelativeElongation:
    if file.is_file() and is_image(file):
        frame = read_frame(file, str(file))
        photo = measure_photo(frame, PhotoDetector.from_detector(detector), config)
        if not photo.valid:
            raise ConflictError(photo.reason)
        return photo
    survey = survey_files(open_recording(file), detector, config, lambda fraction: None).result
    if survey.relative_pct is None:
        raise ConflictError(survey.reasons[0])
    return survey
