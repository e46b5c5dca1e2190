"""Reads a user's TOML or JSON file into a pydantic model, with readable validation errors."""

import difflib
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from camera.urls import split_url
from service.errors import SetupError

# By pydantic's error type. Each follows the name of the key, and is formatted with the error's `ctx`.
_REQUIREMENTS = {
    "missing": "is missing",
    "extra_forbidden": "is not known",
    "string_pattern_mismatch": "is empty, too long, or has a character that is not allowed",
    "greater_than": "must be above {gt:.10g}",
    "greater_than_equal": "must be at least {ge:.10g}",
    "less_than": "must be below {lt:.10g}",
    "less_than_equal": "must be at most {le:.10g}",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "must be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "must be a number"),
}
_DECIMAL_COMMA = re.compile(r"^[\w.]+ *= *\d+,\d", re.MULTILINE)
_BACKSLASH_MESSAGE = "a backslash in double quotes starts an escape, so write paths with /"
_MAX_REPORTED_ERRORS = 5
_MAX_FILE_BYTES = 2**20


class InvalidValuesError(SetupError):
    """The file `path` can be parsed, but its keys have the errors `details`."""

    def __init__(self, path: Path, problems: str, details: list[ErrorDetails]) -> None:
        super().__init__(path, problems, details)
        self.path = path
        self.problems = problems
        self.details = details

    def __str__(self) -> str:
        return f"{self.path}: {self.problems}"


class Table(BaseModel):
    """A table of a user's file. The field names are its keys, and unknown keys are rejected."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Returns `path` made absolute, relative to the directory of the file that is validated."""
    if set(str(path)) & set("\b\t\n\f\r"):
        raise ValueError(_BACKSLASH_MESSAGE)
    directory: Path = info.context or Path()
    return (directory / path.expanduser()).absolute()


def _check_url(url: str) -> str:
    if split_url(url, allows_at_sign=True).login:
        raise ValueError("must hold no login")
    with suppress(ValueError):  # its message quotes the URL
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("must look like http://host:port/ or https://host/")


Url = Annotated[str, AfterValidator(_check_url)]
File = Annotated[Path, Field(strict=False), AfterValidator(resolve_path)]


def read_text(path: Path, max_bytes: int = _MAX_FILE_BYTES) -> str:
    """Returns the file's UTF-8 text without a byte order mark, or raises SetupError."""
    try:
        if path.stat().st_size > max_bytes:
            raise SetupError(f"{path} is larger than the limit of {max_bytes >> 20} MB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hints = [_BACKSLASH_MESSAGE] * ("\\" in text)
        hints += ["TOML needs a decimal point, not a comma"] * bool(_DECIMAL_COMMA.search(text))
        raise ValueError("; ".join([str(error), *hints])) from error


def read_document[Model: BaseModel](
    path: Path, model: type[Model], parse: Callable[[str], Any], max_bytes: int = _MAX_FILE_BYTES
) -> Model:
    """Parses the file with `parse` and validates it as `model`. Any failure is a SetupError."""
    try:
        return model.model_validate(parse(read_text(path, max_bytes)), context=path.parent)
    except ValidationError as error:
        reported = error.errors()[:_MAX_REPORTED_ERRORS]
        messages = [_describe_error(details, model) for details in reported]
        raise InvalidValuesError(path, "; ".join(messages), reported) from error
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from error
    except RecursionError as error:
        raise SetupError(f"{path} is nested too deeply") from error


def describe_requirement(details: ErrorDetails) -> str:
    """Returns the message of a validation error, for a file, a request and a form alike.

    That of the type `value_error` is a sentence. Any other is to follow the name of the key.
    """
    if template := _REQUIREMENTS.get(details["type"]):
        return template.format_map(details.get("ctx", {}))
    return re.sub(r"^\w+ should", "must", details["msg"].removeprefix("Value error, "))


def _describe_error(details: ErrorDetails, model: type[BaseModel]) -> str:
    location = ".".join(map(str, details["loc"]))
    if details["type"] != "extra_forbidden":
        separator = ": " if details["type"] == "value_error" else " "
        return f"{location or 'the file'}{separator}{describe_requirement(details)}"
    *tables, key = map(str, details["loc"])
    for table in "root", *tables:  # pydantic leaves a RootModel's field out of `loc`
        if field := model.model_fields.get(table):  # otherwise a dictionary key that the user chose
            types: Any = (field.annotation, *get_args(field.annotation))
            model = next(t for t in types if isinstance(t, type) and issubclass(t, BaseModel))
    matches = difflib.get_close_matches(key.lower(), model.model_fields, 1)
    return f"unknown key {location}" + (f" (did you mean {matches[0]}?)" if matches else "")
