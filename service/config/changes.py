"""Settings as a flat dictionary, and the differences between two such dictionaries."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel

from camera.urls import redact_url

Settings = dict[str, Any]


class SettingChange(NamedTuple):
    """The field names are served, and are stored as the keys of an audit entry's `facts`."""

    setting: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (
            "not set" if value is None else json.dumps(value, ensure_ascii=False)
            for value in (self.old, self.new)
        )
        return f"{self.setting}: {old} → {new}"


class Changed(BaseModel):
    """A `SettingChange` as a JSON object."""

    setting: str
    old: Any
    new: Any


def to_changed_items(changes: Iterable[SettingChange]) -> list[Changed]:
    return [Changed(**change._asdict()) for change in changes]


def flatten_settings(document: BaseModel) -> Settings:
    """Returns the values other than None by `table.key`. A URL is cut to its scheme and host."""
    return _flatten_table(document.model_dump(mode="json", exclude_none=True), "")


def compare_settings(old: Settings, new: Settings) -> list[SettingChange]:
    changes = (SettingChange(name, old.get(name), new.get(name)) for name in new | old)
    return [change for change in changes if change.old != change.new]


def _flatten_table(table: dict[str, Any], prefix: str) -> Settings:
    settings = Settings()
    for key, value in table.items():
        if isinstance(value, dict):
            settings |= _flatten_table(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            settings[prefix + key] = redact_url(value)
        else:
            settings[prefix + key] = value
    return settings
