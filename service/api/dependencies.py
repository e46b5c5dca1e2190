"""Parameters and responses that several routes share."""

from concurrent.futures import Future
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request, Response, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel

from service.config.catalogue import EXAMPLE_CHAIN_NAMES, NamedChain, resolve_chain
from service.config.chain import MAX_PITCH_MM, MIN_PITCH_MM
from service.config.units import parse_length_mm
from service.runtime.command_queue import UnconfirmedError
from service.runtime.line import Line

type Responses = dict[int | str, dict[str, Any]]  # of a route, for the OpenAPI document
MAX_ID = 2**31 - 1
JPEG_RESPONSES: Responses = {
    200: {"content": {"image/jpeg": {}}},
    204: {"description": "There is no image."},
}
_STORE_TIMEOUT_S = 5.0


class Problem(BaseModel):
    detail: str


def describe_errors(*status_codes: int) -> Responses:
    return {status_code: {"model": Problem} for status_code in status_codes}


def create_jpeg_response(jpeg: bytes | None) -> Response:
    return Response(jpeg, media_type="image/jpeg") if jpeg else Response(status_code=204)


async def reject_unknown_parameters(request: Request) -> None:
    """Rejects a query parameter that the route would ignore, such as a misspelled filter."""
    if not request.scope["query_string"]:
        return
    fields = get_flat_params(request.scope["route"].dependant)
    # The fields of a model that stands for the whole query are not instances of `Query`.
    others = params.Path, params.Header, params.Cookie
    known = {field.alias for field in fields if not isinstance(field.field_info, others)}
    if unknown := sorted(request.query_params.keys() - known):
        accepted = ", ".join(sorted(known)) or "none"
        message = f"unknown query parameter {unknown[0]!r}: this route takes {accepted}"
        raise create_query_error(unknown[0], message)


def create_query_error(parameter_name: str, message: str) -> RequestValidationError:
    return RequestValidationError(
        [{"loc": ("query", parameter_name), "msg": message, "type": "value_error"}]
    )


async def _find_line(request: Request, line_id: Annotated[str, Path(alias="id")]) -> Line:
    lines: dict[str, Line] = request.app.state.lines
    if line_id not in lines:
        raise HTTPException(404, f"there is no line {line_id!r}")
    return lines[line_id]


LinePath = Annotated[Line, Depends(_find_line)]


async def _parse_chain(
    chain: Annotated[
        str | None, Query(max_length=40, description=", ".join(EXAMPLE_CHAIN_NAMES))
    ] = None,
    pitch_mm: Annotated[
        str | None, Query(max_length=40, description="In mm, or with a unit, like 1in.")
    ] = None,
) -> NamedChain:
    try:
        parsed = resolve_chain(chain, None if pitch_mm is None else parse_length_mm(pitch_mm))
        if not MIN_PITCH_MM <= parsed.pitch_mm <= MAX_PITCH_MM:
            raise ValueError(f"the pitch must be between {MIN_PITCH_MM} and {MAX_PITCH_MM} mm")
    except ValueError as error:
        raise create_query_error("chain" if chain else "pitch_mm", str(error)) from None
    return parsed


ChainQuery = Annotated[NamedChain, Depends(_parse_chain)]
NameQuery = Annotated[str, Query(max_length=255, description="The file's name in the response.")]


def wait_until_stored[T](outcome: tuple[T, Future[None]]) -> T:
    """Returns a command's result once its database write has finished."""
    result, stored = outcome
    try:
        stored.result(_STORE_TIMEOUT_S)
    except TimeoutError:
        raise UnconfirmedError("done, but not stored yet: the database cannot be written") from None
    return result
