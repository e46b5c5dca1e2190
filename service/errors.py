"""Exceptions whose message is shown to the user without a traceback."""

from camera.errors import InputError
from models.errors import ModelError

__all__ = [
    "USER_FACING_ERRORS",
    "ConflictError",
    "FieldConflictError",
    "InputError",
    "ModelError",
    "SetupError",
    "StoreError",
]


class SetupError(Exception):
    """A file, directory or option is invalid."""


class ConflictError(Exception):
    """A valid request conflicts with the line's current state, or with the data given for it."""


class FieldConflictError(ConflictError):
    """A conflict that is due to the request's field `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key

    def __str__(self) -> str:
        return str(self.args[1])


class StoreError(Exception):
    """The database is temporarily unreadable."""


USER_FACING_ERRORS = (InputError, ModelError, SetupError, ConflictError, StoreError)
