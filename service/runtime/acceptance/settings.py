"""The settings that an acceptance run proves."""

from service.config.changes import SettingChange, Settings, compare_settings
from service.config.limits import Limits
from service.config.line_file import ChainTable

# These change neither a measurement nor an alarm. The IDs `calibration` and `weights` stand for
# the two paths, and what a chain's name implies is in other settings.
_IRRELEVANT_TABLES = "mark.", "bay.", "recorder.", "simulator."
_IRRELEVANT_KEYS = "chain.units", "chain.asset", "chain.name", "calibration.file", "model.weights"
# For the keys that did not exist when a report was stored.
_DEFAULTS = {
    f"{table_name}.{key}": field.default
    for table_name, table in (("chain", ChainTable), ("limits", Limits))
    for key, field in table.model_fields.items()
    if not field.is_required()
} | {"drive.twin_strands": False, "drive.fixed_centers": False}


def list_relevant_changes(old: Settings, new: Settings) -> list[SettingChange]:
    """Returns the changes that void an open run, and outdate a finished one."""
    old, new = (
        _DEFAULTS | {key: value for key, value in settings.items() if value is not None}
        for settings in (old, new)
    )
    return [
        change
        for change in compare_settings(old, new)
        if not (change.setting in _IRRELEVANT_KEYS or change.setting.startswith(_IRRELEVANT_TABLES))
    ]
