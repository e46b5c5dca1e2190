"""When a chain, each of its sections and each of its joints will pass its limit.

A part's wear is taken to stay in proportion to the chain's, so the chain's curves serve for all
parts. One that grows faster than that between two snapshots gets curves of its own.
"""

import math
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from service.config.asset import Asset
from service.geometry.types import COVERAGE_FACTOR, Bools, Floats
from service.maintenance.chain_history import ChainHistory, LinkSnapshot
from service.maintenance.readings import get_noon_s
from service.maintenance.wear_curves import (
    SAMPLE_COUNT,
    Point,
    RatePrior,
    WearCurves,
    sample_wear_curves,
)
from service.rules.conditions import Condition
from service.rules.limits import Verdict
from service.tracking.survey import average_windows, compute_joint_wear

PartKind = Literal["chain", "section", "joint"]
_StoredFloats = Annotated[  # a vector, which is base64 in JSON
    Floats,
    PlainValidator(lambda text: np.frombuffer(b64decode(text), "<f8")),
    PlainSerializer(lambda values: b64encode(values.astype("<f8").tobytes()).decode()),
]
_MAX_OWN_FORECASTS = 30  # of a chain's joints, and as many of its sections
_MIN_GROWTH_SIGMAS = 3.5  # by which a part must outgrow the chain to get its own curves
_MIN_RATIO_PCT = 0.3  # added to both wears of a ratio, which noise dominates on a new chain
_RATIO_SIGMA = 0.15  # of the log of a part's rate, about the one in proportion to its wear
_OWN_RATE_SIGMA = 0.4  # the same, as the prior of a part with curves of its own
_NORMAL: Floats = np.random.default_rng(2).normal(size=(2, SAMPLE_COUNT))


class Part(NamedTuple):
    kind: PartKind
    wear_pct: float  # when it was last measured
    u_pct: float
    limit_pct: float
    measured_s: float
    times_s: _StoredFloats  # (SAMPLE_COUNT,), sorted: equally likely times of passing its limit
    first: int | None = None  # a link number of the newest snapshot
    pitches: int | None = None
    position: str = ""  # of a section that is known from caliper readings
    growth_pct: float | None = None  # since the snapshot before

    def compute_probability(self, time_s: float) -> float:
        return int(self.times_s.searchsorted(time_s, "right")) / SAMPLE_COUNT

    def get_time_s(self, quantile: float) -> float:
        return float(self.times_s[int(quantile * SAMPLE_COUNT)])


@dataclass
class Prognosis:
    """`parts` begins with the chain, and is empty if that has never been measured."""

    parts: list[Part] = field(default_factory=list)
    lengths_mm: _StoredFloats | None = None  # of the snapshot whose link numbers `parts` use
    is_closed: bool = False
    damage: list[Condition] = field(default_factory=list)
    point_count: int = 0
    assumed_new_s: float | None = None
    has_unexplained_fall: bool = False
    doubt: str | None = None  # why a line's measurements are no evidence of health
    line_verdict: Verdict | None = None  # of the line that has measured it last


def compute_prognosis(asset: Asset, history: ChainHistory, section_pitches: int) -> Prognosis:
    if not history.points:
        return Prognosis()
    curves = sample_wear_curves(history.points, history.repair_times_s)
    prognosis = Prognosis(
        [_create_part("chain", curves, asset.limit_pct)],
        point_count=len(history.points),
        assumed_new_s=history.assumed_new_s,
        has_unexplained_fall=history.has_unexplained_fall,
    )
    for position, points in history.positions.items():
        own = sample_wear_curves(points, prior=_create_prior(curves, points[-1].pct))
        part = _create_part("section", own, asset.limit_pct)
        prognosis.parts.append(part._replace(position=position))
    if snapshots := _select_snapshots(history, asset.pitch_mm):
        newest = snapshots[-1]
        prognosis.lengths_mm = newest.mm
        prognosis.is_closed = newest.is_closed
        prognosis.damage = list(newest.damage)
        forecaster = _PartForecaster(asset, curves, snapshots)
        prognosis.parts += forecaster.forecast_sections(section_pitches)
        prognosis.parts += forecaster.forecast_joints()
    return prognosis


def _create_part(kind: PartKind, curves: WearCurves, limit_pct: float) -> Part:
    times_s: Floats = np.sort(curves.compute_times_s(limit_pct))
    u_pct = COVERAGE_FACTOR * float(curves.pct.std())
    return Part(kind, float(curves.pct.mean()), u_pct, limit_pct, curves.time_s, times_s)


def _compute_ratio(pct: Floats | float, chain_pct: float) -> Floats:
    return np.asarray((np.fmax(pct, 0) + _MIN_RATIO_PCT) / (max(chain_pct, 0) + _MIN_RATIO_PCT))


def _create_prior(curves: WearCurves, pct: float) -> RatePrior:
    """Returns the prior of the rate of a part whose wear is `pct`, given the chain's `curves`."""
    logs: Floats = np.log(curves.even_rate)
    ratio = float(_compute_ratio(pct, float(curves.pct.mean())))
    return RatePrior(ratio * math.exp(logs.mean()), math.hypot(logs.std(), _OWN_RATE_SIGMA))


def _select_snapshots(history: ChainHistory, pitch_mm: float) -> list[LinkSnapshot]:
    """Returns those with the numbering of the newest whole one, without the links replaced since."""
    candidates = [item for item in history.snapshots if item.is_closed] or history.snapshots
    candidates = [item for item in candidates if len(item.mm)]
    selected = []
    for snapshot in candidates:
        if snapshot.numbering != candidates[-1].numbering:
            continue
        is_replaced: Bools = np.zeros(len(snapshot.mm), bool)
        for repair in history.repairs:
            repair_day_end_s = get_noon_s(repair.date) + 43_200
            if repair.first is not None and repair_day_end_s > snapshot.point.time_s:
                numbers = repair.first + np.arange(repair.pitches or 0)
                is_replaced[numbers % len(is_replaced)] = True
        new_mm = pitch_mm if snapshot is candidates[-1] else np.nan
        damage = [
            item
            for item in snapshot.damage
            if not (item.link is not None and is_replaced[item.link])
        ]
        selected.append(
            snapshot._replace(mm=np.where(is_replaced, new_mm, snapshot.mm), damage=damage)
        )
    return selected


class _PartForecaster:
    def __init__(self, asset: Asset, curves: WearCurves, snapshots: list[LinkSnapshot]) -> None:
        self._asset = asset
        self._curves = curves
        self._points = [snapshot.point for snapshot in snapshots]
        self._is_closed = snapshots[-1].is_closed
        lengths_mm: Floats = np.array([snapshot.mm for snapshot in snapshots], float)
        self._link_pct: Floats = 100 * (lengths_mm / asset.pitch_mm - 1)  # (snapshots, links)
        u_mm: Floats = np.array([snapshot.repeat_u_mm for snapshot in snapshots], float)
        self._link_u_pct: Floats = 100 * u_mm / asset.pitch_mm
        self._constant_u_pct = 0.0
        if np.isfinite(snapshots[-1].u_mm).any():
            variance = np.nanmedian(snapshots[-1].u_mm ** 2 - snapshots[-1].repeat_u_mm ** 2)
            self._constant_u_pct = 100 * math.sqrt(max(float(variance), 0)) / asset.pitch_mm

    def forecast_sections(self, pitches: int) -> list[Part]:
        """Returns the worst of the sections, none of which overlaps another by over half."""
        pct: Floats = np.array(
            [average_windows(row, pitches, self._is_closed) for row in self._link_pct]
        )
        u_pct: Floats = np.array(
            [average_windows(row, pitches, self._is_closed) for row in self._link_u_pct]
        )
        is_free: Bools = pct[-1] > self._points[-1].pct
        firsts = []
        for first in np.argsort(-pct[-1]).tolist():
            if is_free[first]:
                firsts.append(first)
                is_free[np.arange(first - pitches // 2, first + pitches // 2) % len(is_free)] = (
                    False
                )
        limit_pct = self._asset.limit_pct
        parts = self._forecast_parts(
            "section", pct, u_pct / pitches**0.5, firsts, limit_pct, pitches
        )
        return [part._replace(pitches=pitches) for part in parts]

    def forecast_joints(self) -> list[Part]:
        rows = zip(self._link_pct, self._link_u_pct, strict=True)
        joints: Floats = np.array([compute_joint_wear(*row, self._is_closed) for row in rows])
        links = np.flatnonzero(joints[-1, 0] > self._points[-1].pct).tolist()
        limit_pct = self._asset.joint_limit_pct
        parts = self._forecast_parts("joint", joints[:, 0], joints[:, 1], links, limit_pct, 2)
        # The others go with the chain, long before they matter.
        chain_times_s: Floats = self._curves.compute_times_s(self._asset.limit_pct)
        chain_s = float(np.median(chain_times_s))
        return [part for part in parts if part.get_time_s(0.05) <= chain_s]

    def _forecast_parts(
        self,
        kind: PartKind,
        pct: Floats,
        u_pct: Floats,
        numbers: list[int],
        limit_pct: float,
        link_count: int,
    ) -> list[Part]:
        """`pct` and `u_pct` are (snapshots, links). Returns a part for each of `numbers`.

        A part's wear is the mean over `link_count` links.
        """
        curves = self._curves
        newest = self._points[-1]
        pct, u_pct = pct[:, numbers], u_pct[:, numbers]
        ratios = _compute_ratio(pct[-1], newest.pct)
        # What the chain has gained since the snapshot includes the correction of its scale.
        gain_pct: Floats = curves.pct - newest.pct
        constant_u_pct = self._constant_u_pct / link_count**0.5
        level_u_pct: Floats = np.hypot(u_pct[-1], constant_u_pct)
        noise_pct: Floats = level_u_pct[:, None] / COVERAGE_FACTOR * _NORMAL[0]
        now_pct: Floats = pct[-1, :, None] + noise_pct + gain_pct
        if curves.time_s > newest.time_s:
            now_pct += (ratios[:, None] - 1) * np.maximum(gain_pct, 0)
        speeds: Floats = ratios[:, None] * np.exp(_RATIO_SIGMA * _NORMAL[1])
        chain_limits_pct: Floats = curves.pct + (limit_pct - now_pct) / speeds
        times_s: Floats = np.sort(curves.compute_times_s(chain_limits_pct), axis=1)

        for index in self._find_fast_parts(pct, u_pct, ratios):
            points = [
                Point(
                    point.time_s,
                    value,
                    u,
                    point.source,
                    math.hypot(point.shared_u_pct, constant_u_pct),
                )
                for point, value, u in zip(
                    self._points, pct[:, index], u_pct[:, index], strict=True
                )
                if math.isfinite(value)
            ]
            own = sample_wear_curves(points, prior=_create_prior(curves, points[-1].pct))
            times_s[index] = np.sort(own.compute_times_s(limit_pct))
        growth_pct: Floats = pct[-1] - (pct[-2] if len(pct) > 1 else np.nan)
        return [
            Part(
                kind,
                float(pct[-1, index]),
                math.hypot(level_u_pct[index], newest.shared_u_pct),
                limit_pct,
                newest.time_s,
                times_s[index].copy(),
                number if self._is_closed else None,
                growth_pct=None if math.isnan(growth_pct[index]) else float(growth_pct[index]),
            )
            for index, number in enumerate(numbers)
        ]

    def _find_fast_parts(self, pct: Floats, u_pct: Floats, ratios: Floats) -> list[int]:
        """Returns the parts that have clearly outgrown their share since any earlier snapshot."""
        chain_pct: Floats = np.array([point.pct for point in self._points])[:, None]
        excess_pct: Floats = pct[-1] - pct - ratios * (chain_pct[-1] - chain_pct)
        sigma_pct: Floats = np.hypot(u_pct, u_pct[-1]) / COVERAGE_FACTOR + 1e-6
        scores: Floats = np.fmax.reduce(excess_pct / sigma_pct, initial=0.0)
        fast = np.flatnonzero(scores > _MIN_GROWTH_SIGMAS)
        return list(fast[np.argsort(-pct[-1, fast])][:_MAX_OWN_FORECASTS].tolist())
