"""Accumulates a worker's reports into its `WorkerStatus`."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from service.runtime.status import LatestFrame, WorkerStatus
from service.runtime.worker.process import Report

_LATENCY_SAMPLE_COUNT = 500


def add_report(status: WorkerStatus, report: Report) -> WorkerStatus:
    if report.measured:
        arrival_time = datetime.now(UTC) - timedelta(seconds=time.monotonic() - report.arrived_s)
        latest = LatestFrame(report.measured.result, arrival_time, report.arrived_s)
        status = replace(status, latest=latest, frames=status.frames + 1)
    return replace(
        status,
        heartbeat=status.heartbeat + 1,
        runtime=report.runtime,
        notes=report.notes,
        weights_id=report.weights_id,
        dropped=report.dropped,
        incomplete=report.incomplete,
    )


def add_timings(
    status: WorkerStatus, report: Report, received_s: float, tracked_s: float
) -> WorkerStatus:
    """Adds the stage durations and the latency of a frame whose evaluation has just ended."""
    now_s = time.monotonic()
    stages_s = report.stages_s | {
        "deliver": received_s - report.arrived_s - sum(report.stages_s.values()),
        "track": tracked_s - received_s,
        "judge": now_s - tracked_s,
    }
    totals_s = {stage: stages_s[stage] + status.stages_s.get(stage, 0) for stage in stages_s}
    latencies_s = (*status.latencies_s, now_s - report.arrived_s)[-_LATENCY_SAMPLE_COUNT:]
    return replace(status, stages_s=totals_s, latencies_s=latencies_s)
