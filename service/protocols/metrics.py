"""Prometheus metrics, computed from the lines' snapshots on each scrape."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from service.errors import StoreError
from service.runtime.feed import Feed
from service.runtime.signals import SIGNALS, Signals
from service.storage.store import Store

# Prometheus uses base units. By the end of a signal's name: its replacement, and the factor.
_BASE_UNITS = {
    "_bits": ("_mask", 1),
    "_bp": ("_ratio", 1e-4),
    "_ms": ("_seconds", 1e-3),
    "_mm_s": ("_meters_per_second", 1e-3),
    "_s": ("_seconds", 1),
    "_mm": ("_meters", 1e-3),
    "days_left": ("time_left_seconds", 86_400),
}


class Metrics(Collector):
    def __init__(self, feeds: Sequence[Feed], store: Store) -> None:
        self._feeds = feeds
        self._store = store
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        snapshots = {feed.id: feed.snapshot for feed in self._feeds}
        # A bit that the test mode forces must trigger no alert, so only `test_step` shows it.
        line_signals = {
            line_id: dict(snapshot.compute_signals())
            | {"test_step": snapshot.compute_outputs().test_step}
            for line_id, snapshot in snapshots.items()
        }
        for name, signal in SIGNALS.items():
            suffix = next((suffix for suffix in _BASE_UNITS if name.endswith(suffix)), "")
            unit, factor = _BASE_UNITS.get(suffix, ("", 1))
            values = {
                line_id: math.nan if signals[name] == signal.unknown else signals[name] * factor
                for line_id, signals in line_signals.items()
            }
            description = Signals.model_fields[name].description or ""
            yield _make_gauge(name.removesuffix(suffix) + unit, description, values)
        limits = {
            line_id: snapshot.config.file.limits.alarm_pct / 100
            for line_id, snapshot in snapshots.items()
        }
        yield _make_gauge("limit_ratio", "Chain wear at which the alarm rises.", limits)
        frames = _make_counter("frames", "Frames measured.")
        dropped = _make_counter("dropped", "Frames dropped.")
        incomplete = _make_counter("incomplete", "Incomplete frames.")
        stages = _make_counter("stage_seconds", "Time that measured frames spent.", "stage")
        restarts = _make_counter("worker_restarts", "Workers replaced.")
        for line_id, snapshot in snapshots.items():
            frames.add_metric([line_id], snapshot.worker.frames)
            dropped.add_metric([line_id], snapshot.worker.dropped)
            incomplete.add_metric([line_id], snapshot.worker.incomplete)
            restarts.add_metric([line_id], snapshot.restarts)
            for stage, duration_s in snapshot.worker.stages_s.items():
                stages.add_metric([line_id, stage], duration_s)
        yield from (frames, dropped, incomplete, stages, restarts)
        store_ok = not self._store.database.problem
        yield GaugeMetricFamily(
            "pinpitch_store_ok", "1 while the database can be written.", store_ok
        )
        with suppress(StoreError):
            counts = self._store.outbox.count_pending() if store_ok else {}
            yield _make_gauge("unsent_alarms", "Alarm messages that wait.", counts, "destination")


def _make_counter(name: str, description: str, *extra_labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"pinpitch_{name}", description, labels=["line", *extra_labels])


def _make_gauge(
    name: str, description: str, values: Mapping[str, float], label: str = "line"
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"pinpitch_{name}", description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge
