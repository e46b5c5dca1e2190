"""Migrations of the JSON document of a line's state, in terms of its stored keys."""

from typing import Any

_UNLOGGED_ENTRY_ID = 0  # version 1 did not say which entry a baseline came from
_BASELINE_SIGMA_PCT = 0.03
_CALIPER_SIGMA_PCT = 0.12  # it recorded only that a caliper had agreed within 0.25 points
_CORRECTION_SIGMA_PCT = 0.03
_BLOCK_PITCHES = 200


def migrate_to_relative_lengths(document: dict[str, Any]) -> None:
    """Version 1 to 2, in place: the baseline is no longer subtracted, but is evidence of the scale."""
    baseline_pct = document["baseline_pct"]
    document["laps_pct"] = [pct + baseline_pct for pct in document["laps_pct"]]
    if document["peak_pct"] is not None:
        document["peak_pct"] += baseline_pct
    knocks = {}
    if last_lap := document["last_lap"]:
        last_lap["elongation_pct"] += baseline_pct
        knocks = {"level_pct": last_lap["elongation_pct"], "level_sigma_pct": last_lap["u_pct"] / 2}

    checks = []
    if baseline_pct or document.get("ruler_known_pct"):
        sigma_pct = _BASELINE_SIGMA_PCT if baseline_pct else _CALIPER_SIGMA_PCT
        checks.append([_UNLOGGED_ENTRY_ID, baseline_pct, sigma_pct, "agrees"])
    outer_links = {}
    if (first_pct := document.get("ruler_first_pct")) is not None:
        outer_links = {
            "correction_pct": first_pct,
            "correction_sigma_pct": _CORRECTION_SIGMA_PCT,
            "correction_pitches": _BLOCK_PITCHES,
            "levels_pct": [first_pct - pct for pct in document["corrections_pct"]],
            "zero_pct": first_pct,
        }
    document["scale"] = {"checks": checks, "outer_links": outer_links, "knocks": knocks}
