"""Routes for a running line's settings."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Body
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictBool, StrictFloat, StrictInt, StringConstraints

from service.api.access import READ_ACCESS, Admin
from service.api.dependencies import LinePath, describe_errors
from service.api.maintenance import Effects
from service.config.changes import Changed, Settings, compare_settings, to_changed_items
from service.config.documents import InvalidValuesError, describe_requirement
from service.config.line_file import EDITABLE_SETTINGS
from service.config.units import parse_number
from service.errors import InputError
from service.runtime import effects, reconfiguration

router = APIRouter(
    prefix="/lines/{id}/settings",
    tags=["set-up"],
    dependencies=READ_ACCESS,
    responses=describe_errors(409),
)
SettingValue = (
    StrictBool | StrictInt | StrictFloat | Annotated[str, StringConstraints(max_length=40)]
)
ChangesBody = Annotated[dict[str, SettingValue | None], Body()]
_TEXT_SETTINGS = ("chain.asset",)


class LineSettings(BaseModel):
    settings: Settings = Field(description="By `table.key`; those that are not set are left out.")
    changeable: list[str] = Field(description="The others change only in the line's file.")


class Changes(BaseModel):
    items: list[Changed]


class Preview(Effects, Changes): ...


def _parse_changes(body: ChangesBody) -> dict[str, object]:
    """Converts a number that is given as text, such as "2,5". The file's validation does the rest."""
    if unchangeable := body.keys() - set(EDITABLE_SETTINGS):
        raise InputError(f"{min(unchangeable)!r} is no setting that can be changed here")
    changes: dict[str, object] = dict(body)
    for key, value in body.items():
        if isinstance(value, str) and key not in _TEXT_SETTINGS:
            with suppress(ValueError):
                number = parse_number(value)
                changes[key] = int(number) if number.is_integer() else number
    return changes


def _reject_values(error: InvalidValuesError, changed_keys: Iterable[str]) -> JSONResponse:
    """Lists the `errors` like a 422 does, unless they come from an edit of the file by hand."""
    tables = {key.partition(".")[0] for key in changed_keys}
    errors = []
    for details in error.details:
        key = ".".join(map(str, details["loc"]))
        if key not in tables and key not in EDITABLE_SETTINGS:
            raise InputError(str(error)) from error
        message = describe_requirement(details)
        errors.append({"loc": ("body", key), "msg": message, "type": details["type"]})
    return JSONResponse({"detail": error.problems, "errors": errors}, 400)


@router.get("")
def get_settings(line: LinePath) -> LineSettings:
    return LineSettings(settings=line.config.settings, changeable=EDITABLE_SETTINGS)


@router.patch("", response_model=Changes)
def update_settings(actor: Admin, line: LinePath, body: ChangesBody) -> Changes | JSONResponse:
    """Writes the settings to the line's file and applies them. Null removes a key from the file."""
    try:
        changes = reconfiguration.update_settings(line, _parse_changes(body), actor)
    except InvalidValuesError as error:
        return _reject_values(error, body)
    return Changes(items=to_changed_items(changes))


@router.post("/preview", response_model=Preview)
def preview_settings(actor: Admin, line: LinePath, body: ChangesBody) -> Preview | JSONResponse:
    """Checks the settings like `PATCH`, and says what they would change, without saving them."""
    try:
        config = reconfiguration.check_settings(line, _parse_changes(body))
    except InvalidValuesError as error:
        return _reject_values(error, body)
    items = to_changed_items(compare_settings(line.config.settings, config.settings))
    return Preview(items=items, effects=effects.describe_settings(line, config))


@router.post("/reload")
def reload_settings(actor: Admin, line: LinePath) -> Changes:
    """Reloads the line's file, calibration and weights. If one is invalid, nothing changes."""
    return Changes(items=to_changed_items(reconfiguration.reload_files(line, actor)))
