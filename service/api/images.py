"""Routes that measure uploaded images."""

import base64
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import Field

from camera.sources.images import read_frame
from models.detection.photo_search import PhotoDetector
from service.api.access import READ_ACCESS, Operator
from service.api.dependencies import ChainQuery, LinePath, NameQuery, describe_errors
from service.api.handheld import HandheldQuery
from service.api.jobs import IMAGE_BODY, ImageBody, JobSlot, get_detector
from service.config.handheld import HandheldConfig
from service.config.line import LineConfig
from service.config.units import Units
from service.measurement.card_pattern import CardLayout, encode_card
from service.measurement.frame import measure_frame
from service.measurement.overlay import render_overlay
from service.measurement.photo import measure_photo
from service.measurement.results import Measurement, PhotoMeasurement

router = APIRouter(tags=["pictures"], responses=describe_errors(409, 415, 429, 507))


class PhotoResult(PhotoMeasurement):
    overlay_jpeg: str = Field(description="The annotated photo, in base64.")


def _measure_frame(config: LineConfig, file: Path, name: str) -> Measurement:
    return measure_frame(
        read_frame(file, name), get_detector(config.file.model.weights), config
    ).result


def _measure_photo(config: HandheldConfig, file: Path, name: str, units: Units) -> PhotoResult:
    frame = read_frame(file, name)
    result = measure_photo(frame, PhotoDetector(get_detector(None)), config)
    jpeg = render_overlay(frame.image, result, max_px=2048, units=units)
    return PhotoResult(**vars(result), overlay_jpeg=base64.b64encode(jpeg).decode())


@router.post("/lines/{id}/measure", openapi_extra=IMAGE_BODY)
async def measure_uploaded_frame(
    actor: Operator, line: LinePath, jobs: JobSlot, file: ImageBody, name: NameQuery = "upload"
) -> Measurement:
    """Measures the image in the body like `pinpitch measure`, without changing the line's state."""
    return await jobs.run_job(_measure_frame, line.config, file, name)


@router.post("/photo", openapi_extra=IMAGE_BODY)
async def measure_uploaded_photo(
    actor: Operator,
    jobs: JobSlot,
    config: HandheldQuery,
    file: ImageBody,
    name: NameQuery = "photo",
    units: Units = "metric",
) -> PhotoResult:
    """Measures a straight run with no calibration. Offset chain needs a scale card."""
    return await jobs.run_job(_measure_photo, config, file, name, units)


@router.get(
    "/card",
    dependencies=READ_ACCESS,
    response_class=Response,
    responses={200: {"content": {"application/pdf": {}}}},
)
def get_scale_card(chain: ChainQuery) -> Response:
    """Returns the printable scale card for a chain, like `pinpitch card`."""
    pdf = encode_card(CardLayout.from_pitch(chain.pitch_mm), "pdf")
    return Response(pdf, media_type="application/pdf")
