"""Runs a recording through the inspection pipeline, from the checkpoints stored with it."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

from camera.frame import FrameLoader
from camera.sources.files import iter_frame_loaders
from models.detection.detector import PinDetector
from service.alarms.lifecycle import Alarm, AlarmManager
from service.config.line import LineConfig, load_line
from service.errors import SetupError
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.state import InspectionState
from service.inspection.status import ChainStatus
from service.measurement.frame import measure_frame
from service.parallel import submit_in_order
from service.recording.recordings import (
    FRAMES_DIRECTORY,
    LINE_FILENAME,
    METADATA_FILENAME,
    STATE_FILE_PATTERN,
    RecordingMetadata,
    load_recording,
)
from service.rules.conditions import Topic
from service.rules.frame_summary import FrameSummary
from service.runtime.worker.sources import get_file_fps
from service.storage import checkpoints

_MAX_FRAME_GAP_S = 1.0  # a longer gap comes from the recorder, and must not raise `cannot_see`


def load_replay(path: Path, line_file: Path | None) -> tuple[LineConfig, RecordingMetadata | None]:
    """Returns the line, from `line_file` if given, and the metadata if `path` is a recording."""
    if not path.exists():
        raise SetupError(f"{path} does not exist")
    if (path / METADATA_FILENAME).exists():
        line, metadata = load_recording(path)
        return load_line(line_file) if line_file else line, metadata
    if line_file is None and not (path / LINE_FILENAME).exists():
        raise SetupError(
            f"{path} is not a recording, since it has no {METADATA_FILENAME}: "
            "give the line's file with --config"
        )
    return load_line(line_file or path / LINE_FILENAME), None


def replay_alarms(
    path: Path, config: LineConfig, metadata: RecordingMetadata | None, detector: PinDetector
) -> tuple[list[Alarm], ChainStatus]:
    """Returns the final state of every alarm that rises from any stored checkpoint, and the chain's.

    `path` is a recording, a directory of frames or a video.
    """
    interval_s = 1 / get_file_fps(config)
    frames_path = path / FRAMES_DIRECTORY if (path / FRAMES_DIRECTORY).is_dir() else path

    def summarize_frame(pending: FrameLoader) -> tuple[float, FrameSummary]:
        frame = pending()
        time_s = frame.number * interval_s if frame.timestamp_s is None else frame.timestamp_s
        return time_s, measure_frame(frame, detector, config).summary

    frames = [
        future.result()
        for future in submit_in_order(summarize_frame, iter_frame_loaders(frames_path))
    ]
    times_s = [1.0]
    for (before_s, _), (after_s, _) in pairwise(frames):
        times_s.append(times_s[-1] + min(max(after_s - before_s, 0), _MAX_FRAME_GAP_S))
    if (
        metadata and metadata.alarms
    ):  # their conditions started before the recording, so shorten the delays
        limits = config.file.limits
        max_delay_s = (times_s[-1] - times_s[0]) / 4
        delays = {
            "hold_s": min(limits.hold_s, max_delay_s),
            "blind_s": min(limits.blind_s, max_delay_s),
            "blind_pitches": 0.0,
        }
        limits = limits.model_copy(update=delays)
        config = replace(config, file=config.file.model_copy(update={"limits": limits}))
    end_time = metadata.time if metadata else datetime.now(UTC)
    alarms = dict[Topic, Alarm]()
    states = [
        checkpoints.decode_state(file.read_bytes())
        for file in sorted(path.glob(STATE_FILE_PATTERN))
    ]
    for checkpoint in states or [InspectionState()]:
        book = AlarmManager([], 1)
        pipeline = InspectionPipeline(InspectionConfig.from_line(config), checkpoint, book)
        pipeline.prepare_for_recording([frame for _, frame in frames])
        for now_s, (_, frame) in zip(times_s, frames, strict=True):
            wall_time = end_time + timedelta(seconds=now_s - times_s[-1])
            pipeline.process_frame(frame, now_s, wall_time)
        alarms = {alarm.topic: alarm for alarm in book.recent.values()} | alarms
    return list(alarms.values()), pipeline.get_status()


def is_alarm_reproduced(alarm: Alarm, replayed: list[Alarm]) -> bool:
    kind, severity, link_id = alarm.topic
    return any(
        other.topic[:2] == (kind, severity) and link_id in (None, other.link_id)
        for other in replayed
    )
