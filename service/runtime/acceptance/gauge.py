"""The acceptance run's checks of the gauge: repeatability, bias and coverage."""

from statistics import fmean

from service.config.changes import Settings
from service.config.wording import format_count
from service.geometry.types import Floats
from service.maintenance.capability import (
    BIAS_SHARE,
    MIN_CAPABILITY,
    compute_capability,
    compute_spread,
)
from service.runtime.acceptance.report import Check, Reading
from service.storage.laps import LapSummary
from service.storage.records import AuditEntry

SCALE_ACTIONS = "caliper", "baseline", "withdrawn"
_MIN_COVERAGE = 0.95


def list_readings(entries: list[AuditEntry], settings: Settings) -> list[Reading]:
    """Returns the caliper readings among `entries`, which have `SCALE_ACTIONS`. Both are newest first.

    Each entry corrects the line's scale. That is undone here, so that a reading neither confirms
    itself through a later one, nor spoils a later one if it is mistyped and then withdrawn.
    """
    withdrawn_ids = {(e.facts or {})["entry"] for e in entries if e.action == "withdrawn"}
    applied_ids = set[int]()
    initial_factor = None
    readings = []
    for entry in reversed(entries):
        facts = entry.facts or {}
        if entry.action == "withdrawn":
            applied_ids.discard(facts["entry"])
            continue
        factor = facts.get("scale_factor")  # release 0.2 did not store it
        initial_factor = (initial_factor if applied_ids else None) or factor
        applied_ids.add(entry.id)
        if entry.action == "caliper":
            ratio = initial_factor / factor if factor and initial_factor else 1.0
            readings.append(_compare_reading(entry, ratio, entry.id in withdrawn_ids, settings))
    return readings[::-1]


def evaluate_gauge(
    settings: Settings,
    lap_count: int,
    laps: list[LapSummary],
    lengths_mm: Floats,
    readings: list[Reading],
) -> list[Check]:
    """`laps` are those of the `lap_count` that have run, and `lengths_mm` (laps, links) theirs."""
    tolerance_pct = settings["limits.alarm_pct"]
    progress = f"let the chain run: {len(laps)} of {lap_count} laps"
    cg, cgk = (Check(name=name, limit=MIN_CAPABILITY, detail=progress) for name in ("cg", "cgk"))
    coverage = Check(name="coverage", limit=_MIN_COVERAGE, detail=progress)
    bias = _evaluate_bias(readings, _get_bias_limit_pct(settings))
    if len(laps) == lap_count:
        coverage.value = fmean(lap.coverage for lap in laps)
        coverage.passed = coverage.value >= _MIN_COVERAGE
        coverage.detail = f"mean of {lap_count} laps"
        if (spread := compute_spread(lengths_mm, settings["chain.pitch_mm"])) is None:
            cg.passed = cgk.passed = False
            cg.detail = cgk.detail = "no link was read on every lap"
        else:
            cg.value = compute_capability(tolerance_pct, spread.chain_pct)
            cg.passed = cg.value >= MIN_CAPABILITY
            cg.detail = (
                f"the chain varies by {spread.chain_pct:.3f} points over {lap_count} laps, "
                f"and a link by {spread.link_mm:.3f} mm"
            )
            cgk.detail = bias.detail
            if bias.value is not None:
                cgk.value = compute_capability(tolerance_pct, spread.chain_pct, bias.value)
                cgk.passed = cgk.value >= MIN_CAPABILITY
                cgk.detail = "that spread, together with the bias"
    return [cg, bias, cgk, coverage]


def _get_bias_limit_pct(settings: Settings) -> float:
    return BIAS_SHARE * float(settings["limits.alarm_pct"])


def _compare_reading(
    entry: AuditEntry, scale_ratio: float, is_withdrawn: bool, settings: Settings
) -> Reading:
    facts = entry.facts or {}
    camera_pct = difference_pct = passed = None
    if facts["camera_pct"] is not None:
        camera_pct = (100 + facts["camera_pct"]) * scale_ratio - 100
        difference_pct = camera_pct - facts["caliper_pct"]
        passed = None if is_withdrawn else abs(difference_pct) <= _get_bias_limit_pct(settings)
    return Reading(
        entry=entry.id,
        time=entry.time,
        actor=entry.actor,
        **{key: facts[key] for key in ("first", "pitches", "mm", "caliper_pct")},
        camera_pct=camera_pct,
        difference_pct=difference_pct,
        passed=passed,
        withdrawn=is_withdrawn,
    )


def _evaluate_bias(readings: list[Reading], limit_pct: float) -> Check:
    """The largest difference counts, since a mean would let opposite errors cancel."""
    differences_pct = [
        reading.difference_pct
        for reading in readings
        if reading.difference_pct is not None and not reading.withdrawn
    ]
    if not differences_pct:
        return Check(name="bias", limit=limit_pct, detail="record a caliper reading")
    largest_pct = max(differences_pct, key=abs)
    count = format_count(len(differences_pct), "reading")
    detail = f"camera less caliper, from {count}"
    if len(differences_pct) > 1:
        detail = f"camera less caliper, the largest of {count} (mean {fmean(differences_pct):+.2f})"
    passed = abs(largest_pct) <= limit_pct
    return Check(name="bias", passed=passed, value=largest_pct, limit=limit_pct, detail=detail)
