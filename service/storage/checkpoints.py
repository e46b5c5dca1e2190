"""The stored form of a line's state: an `.npz` file of its arrays and one JSON document.

The tables below are the schema. They map each stored key to an attribute, so renaming an attribute
changes no file. A key that an older release did not write takes the attribute's default. Any other
change of the keys or of their meaning needs a new `_VERSION` and a migration.
"""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from service.errors import SetupError
from service.inspection.state import InspectionState, MapState
from service.maintenance.usage import UsageState
from service.rules.chain_scale import CheckOutcome, ScaleCheck, ScaleState
from service.rules.chain_wear import WearState
from service.rules.coverage import CoverageState
from service.rules.frame_validator import ViewState
from service.rules.knocks import KnockState
from service.rules.outer_links import OuterLinkState
from service.rules.pin_heads import HeadState
from service.rules.surface_damage import Damage, SurfaceState
from service.rules.watchdog import WatchdogState
from service.storage.checkpoint_migrations import migrate_to_relative_lengths
from service.tracking.chain_map import ChainMap
from service.tracking.link_sequence import LinkSequence
from service.tracking.scenery import SceneryState
from service.tracking.survey import WearEstimate

_VERSION = 2  # a document without the key "version" has version 1
_MAP_ARRAYS = {
    "ids": "ids",
    "settled": "previous_values",
    "this_lap": "current_values",
    "looks": "descriptors",
    "state": "state",
}
_MAP_KEYS = {
    "next_id": "next_id",
    "origin": "origin",
    "index_at": "index_position",
    "direction": "direction",
    "lap_travel": "lap_travel_pitches",
    "running": "net_travel_pitches",
    "mapped": "is_complete",
    "learned": "is_length_learned",
    "confirmed": "is_length_confirmed",
    "repeatability": "repeatability",
    "recognition": "recognition_rate",
    "missed_share": "missed_share",
    "unrecorded": "proposed_splices",
}
_LAP_KEYS = {
    "elongation_pct": "elongation_pct",
    "u_pct": "u_pct",
    "latest_pct": "latest_pct",
    "whole": "whole",
    "pitches": "pitches",
    "seen_share": "seen_share",
    "link_count": "link_count",
    "median_pct": "median_pct",
}
_WEAR_KEYS = {
    "baseline_pct": "baseline_pct",
    "laps_pct": "laps_pct",
    "peak_pct": "peak_pct",
    "trend_from_lap": "trend_from_lap",
    "checked": "is_verified",
    "stated_chain": "chain_type",
}
_OUTER_LINK_KEYS = {
    "correction_pct": "correction_pct",
    "correction_sigma_pct": "correction_sigma_pct",
    "correction_pitches": "correction_pitches",
    "levels_pct": "levels_pct",
    "zero_pct": "zero_pct",
    "interruption": "interruption",
}
_KNOCK_KEYS = {
    "compensation_pct": "compensation_pct",
    "calibration_pct": "calibration_pct",
    "calibration_sigma_pct": "calibration_sigma_pct",
    "level_pct": "level_pct",
    "level_sigma_pct": "level_sigma_pct",
    "step_pct": "step_pct",
    "is_step_confirmed": "is_step_confirmed",
    "is_step_calibration": "is_step_calibration",
    "max_step_pct": "max_step_pct",
}
_HEAD_KEYS = {"scatter_pct": "scatter_pct", "baseline_id": "baseline_id"}
_SCENERY_ARRAYS = {"scenery.reference": "reference", "scenery.steadiness": "steadiness"}
_VIEW_KEYS = {
    "usual_pins": "pin_count",
    "home": "home",
    "home_calibration": "pose",
    "run_px": "run_px",
}
_USAGE_KEYS = {"chain_number": "chain_number", "run_s": "run_s", "distance_mm": "distance_mm"}
_COVERAGE_KEYS = {
    "stroke_ahead": "ahead_pitches",
    "stroke_behind": "behind_pitches",
    "stroke_settled": "settled_stroke_pitches",
    "stroke_repeated": "repeated_pitches",
    "partial_laps": "partial_lap_count",
    "partial_stroke": "partial_stroke_pitches",
    "completed_lap": "has_completed_lap",
}
_WATCHDOG_KEYS = {
    "occluded_s": "occluded_s",
    "source_lost": "is_source_lost",
    "pitch_duration_s": "pitch_duration_s",
}


def encode_state(state: InspectionState) -> bytes:
    maps = state.maps
    arrays = _dump_keys(maps.current, _MAP_ARRAYS)
    for link_count, chain_map in maps.archived.items():
        arrays |= _dump_keys(chain_map, _MAP_ARRAYS, f"{link_count}.")
    for index, sequence in enumerate(maps.first_lap):
        arrays[f"strip{index}.values"] = sequence.get_values()
        arrays[f"strip{index}.looks"] = sequence.get_descriptors()
    arrays |= _dump_keys(state.scale.scenery, _SCENERY_ARRAYS)
    document = {
        "version": _VERSION,
        "scale": _dump_scale(state.scale),
        "record": _dump_keys(maps.current, _MAP_KEYS),
        "set_aside": {count: _dump_keys(old, _MAP_KEYS) for count, old in maps.archived.items()},
        "first_lap": len(maps.first_lap),
        "stated_links": maps.stated_links,
        "last_lap": state.wear.last_lap and _dump_keys(state.wear.last_lap, _LAP_KEYS),
        "damage": {link_id: d.model_dump() for link_id, d in state.surface.damage.items()},
        "repairs": state.usage.repairs,
        "settings": state.settings,
        **_dump_keys(state.wear, _WEAR_KEYS),
        **_dump_keys(state.view, _VIEW_KEYS),
        **_dump_keys(state.usage, _USAGE_KEYS),
        **_dump_keys(state.coverage, _COVERAGE_KEYS),
        **_dump_keys(state.watchdog, _WATCHDOG_KEYS),
    }
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, text=np.array(json.dumps(document)), **arrays)
    return file.getvalue()


def decode_state(data: bytes) -> InspectionState:
    arrays = np.load(io.BytesIO(data))
    document = json.loads(arrays["text"].item())
    if (version := document.get("version", 1)) > _VERSION:
        raise SetupError(f"a line's state has version {version}: upgrade pinpitch to open it")
    if version == 1:
        migrate_to_relative_lengths(document)

    def load_map(stored: dict[str, Any], prefix: str) -> ChainMap:
        splices = _parse_keys(stored.get("unrecorded", {})).items()
        stored = stored | {"unrecorded": {link_id: tuple(counts) for link_id, counts in splices}}
        return ChainMap(**_load_keys(stored, _MAP_KEYS), **_load_keys(arrays, _MAP_ARRAYS, prefix))

    archived = _parse_keys(document["set_aside"]).items()
    maps = MapState(
        current=load_map(document["record"], ""),
        first_lap=[
            LinkSequence.from_arrays(arrays[f"strip{index}.values"], arrays[f"strip{index}.looks"])
            for index in range(document["first_lap"])
        ],
        stated_links=document["stated_links"],
        archived={count: load_map(stored, f"{count}.") for count, stored in archived},
    )
    last_lap = document["last_lap"] and WearEstimate(**_load_keys(document["last_lap"], _LAP_KEYS))
    damage = _parse_keys(document["damage"]).items()
    repairs = _parse_keys(document.get("repairs", {}))
    return InspectionState(
        maps,
        WearState(last_lap=last_lap, **_load_keys(document, _WEAR_KEYS)),
        _load_scale(document["scale"], arrays),
        ViewState(**_load_keys(document, _VIEW_KEYS)),
        SurfaceState({link_id: Damage(**stored) for link_id, stored in damage}),
        UsageState(repairs=repairs, **_load_keys(document, _USAGE_KEYS)),
        document.get("settings"),
        CoverageState(**_load_keys(document, _COVERAGE_KEYS)),
        WatchdogState(**_load_keys(document, _WATCHDOG_KEYS)),
    )


def _dump_scale(scale: ScaleState) -> dict[str, Any]:
    return {
        "checks": [
            [entry_id, pct, sigma_pct, outcome.value]
            for entry_id, (pct, sigma_pct, outcome) in scale.checks.items()
        ],
        "calibration_error": scale.calibration_error,
        "outer_links": _dump_keys(scale.outer_links, _OUTER_LINK_KEYS),
        "knocks": _dump_keys(scale.knocks, _KNOCK_KEYS),
        "heads": _dump_keys(scale.heads, _HEAD_KEYS),
        "head_offsets_mm": scale.heads.offsets_mm,
        "scenery_count": scale.scenery.learned_count,
    }


def _load_scale(stored: dict[str, Any], arrays: Mapping[str, Any]) -> ScaleState:
    checks = {
        entry_id: ScaleCheck(pct, sigma_pct, CheckOutcome(outcome))
        for entry_id, pct, sigma_pct, outcome in stored["checks"]
    }
    offsets_mm = _parse_keys(stored.get("head_offsets_mm", {}))
    learned_count = stored.get("scenery_count", 0)
    return ScaleState(
        checks,
        stored.get("calibration_error"),
        OuterLinkState(**_load_keys(stored["outer_links"], _OUTER_LINK_KEYS)),
        KnockState(**_load_keys(stored["knocks"], _KNOCK_KEYS)),
        SceneryState(learned_count=learned_count, **_load_keys(arrays, _SCENERY_ARRAYS)),
        HeadState(offsets_mm=offsets_mm, **_load_keys(stored.get("heads", {}), _HEAD_KEYS)),
    )


def _dump_keys(component: object, keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
    return {prefix + key: getattr(component, attribute) for key, attribute in keys.items()}


def _load_keys(stored: Mapping[str, Any], keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
    return {name: stored[prefix + key] for key, name in keys.items() if prefix + key in stored}


def _parse_keys(stored: dict[str, Any]) -> dict[int, Any]:
    """Converts back the integer keys that JSON has turned into strings."""
    return {int(key): value for key, value in stored.items()}
