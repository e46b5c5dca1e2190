"""The query parameters that describe the chain in an uploaded photo or video."""

from typing import Annotated, Any

from fastapi import Depends, Query
from fastapi.exceptions import RequestValidationError
from pydantic import BeforeValidator

from service.api.dependencies import ChainQuery
from service.config.chain import MAX_LINKS, MAX_SPROCKET_TEETH, MIN_SPROCKET_TEETH
from service.config.drive import Drive
from service.config.handheld import HandheldConfig
from service.config.scale_inputs import ScaleInputs, parse_signed_length_mm

_Length = Annotated[float | None, BeforeValidator(lambda text: parse_signed_length_mm(str(text)))]


def _describe_length(description: str) -> Any:
    return Query(description=f"{description} In mm, or with a unit.")


async def _parse_drive(
    sprocket_teeth: Annotated[
        int | None,
        Query(ge=MIN_SPROCKET_TEETH, le=MAX_SPROCKET_TEETH, description="Of the largest sprocket."),
    ] = None,
    twin_strands: Annotated[bool, Query(description="Strands run in step.")] = False,
    fixed_centers: Annotated[bool, Query(description="The drive has no take-up.")] = False,
) -> Drive:
    return Drive(
        sprocket_teeth=sprocket_teeth, twin_strands=twin_strands, fixed_centers=fixed_centers
    )


async def _parse_scale(
    card_mm: Annotated[_Length, _describe_length("The scale card's check length.")] = None,
    card_height_mm: Annotated[
        _Length, _describe_length("From the pins' ends to the card's printed face.")
    ] = None,
    caliper_mm: Annotated[_Length, _describe_length("A reading between pins' centres.")] = None,
    caliper_pitches: Annotated[int | None, Query(ge=2, le=MAX_LINKS)] = None,
    outer_link_mm: Annotated[_Length, _describe_length("Between an outer link's pins.")] = None,
    reference_pct: Annotated[
        float | None, Query(description="`relative_pct` of a new, taut chain of the same make.")
    ] = None,
    reference_u_pct: Annotated[float | None, Query(description="Its `relative_u_pct`.")] = None,
) -> ScaleInputs:
    return ScaleInputs(
        card_mm=card_mm,
        card_height_mm=card_height_mm,
        caliper_mm=caliper_mm,
        caliper_pitches=caliper_pitches,
        outer_link_mm=outer_link_mm,
        reference_pct=reference_pct,
        reference_u_pct=reference_u_pct,
    )


ScaleQuery = Annotated[ScaleInputs, Depends(_parse_scale)]


async def _parse_config(
    chain: ChainQuery,
    drive: Annotated[Drive, Depends(_parse_drive)],
    scale: ScaleQuery,
) -> HandheldConfig:
    try:
        return HandheldConfig(chain, drive, scale)
    except ValueError as error:
        details = {"loc": ("query",), "msg": str(error), "type": "value_error"}
        raise RequestValidationError([details]) from None


HandheldQuery = Annotated[HandheldConfig, Depends(_parse_config)]
