"""Stores the plant file's settings, so that a change between two starts can be audited."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from models.atomic_file import write_atomically
from service.config.changes import SettingChange, Settings, compare_settings

SETTINGS_FILE_NAME = "plant-settings.json"
_log = logging.getLogger(__name__)


def report_plant_changes(
    data_directory: Path, settings: Settings, on_change: Callable[[SettingChange], None]
) -> None:
    """Calls `on_change` for each difference from the stored settings, then stores `settings`."""
    path = data_directory / SETTINGS_FILE_NAME
    try:
        previous = json.loads(path.read_bytes()) if path.exists() else None
        for change in compare_settings(settings if previous is None else previous, settings):
            if (change.old, change.new) != (None, []):  # a list that an upgrade has added
                on_change(change)
        if previous != settings:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(settings, indent=1))
    except (OSError, ValueError) as error:  # the lines must start regardless
        _log.error("%s cannot be used, so changes of the plant file go unaudited: %s", path, error)
