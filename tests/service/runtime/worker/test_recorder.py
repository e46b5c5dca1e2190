"""The recording format, the disk budget, hard examples and the timestamp table."""

import json
import shutil
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from camera.frame import Frame
from camera.sources.files import iter_frame_loaders
from camera.sources.frame_table import TIMES_FILENAME, write_frame
from service.alarms.lifecycle import AlarmManager
from service.config.line import load_line
from service.errors import ConflictError, InputError
from service.measurement.frame import measure_frame
from service.measurement.results import Measurement
from service.recording import recordings
from service.recording.recorder import Recorder
from service.recording.recordings import RecordingProblem
from service.rules.conditions import Condition
from tests.support.images import create_line_and_chain
from tests.support.serving import TIMEOUT_S, wait_until

MB = 2**20


def read_timestamps(directory):
    frames = [load_frame() for load_frame in iter_frame_loaders(directory)]
    return [(frame.number, frame.timestamp_s) for frame in frames]


def test_oldest_recordings_of_the_lowest_priority_are_evicted_first(tmp_path):
    line = load_line(create_line_and_chain(tmp_path, 256)[0])
    directory = tmp_path / "recordings"
    for name, cause in zip("abcde", ["alarm", "fault", "doubtful", "alarm", "fault"], strict=True):
        recordings.create_recording(directory / name, line, recordings.create_metadata(line, cause))
        (directory / name / "frames/0.bmp").write_bytes(bytes(MB - 9000))

    def evict_for(cause, size_mb, in_use=""):
        """Returns the names of the remaining recordings, concatenated."""
        recordings.evict_recordings(directory, 5 * MB, cause, size_mb * MB, in_use)
        return "".join(recording.name for recording in recordings.list_recordings(directory))

    with pytest.raises(ConflictError, match=r"recorder\.disk_mb"):
        evict_for("fault", 4)
    with pytest.raises(ConflictError):
        evict_for("doubtful", 2)
    assert evict_for("alarm", 2) == "ade"
    assert evict_for("alarm", 4, in_use="a") == "a"


def test_a_missed_pin_is_sampled_once_and_a_clean_frame_never(tmp_path, detector):
    file, chain = create_line_and_chain(tmp_path)
    line = load_line(file)
    sample = chain.render_at_travel(0)
    x, y = sample.rims.mean(1)[3].astype(int)
    directory = tmp_path / "recordings"
    recorder = Recorder(line, directory)
    occluded = sample.image.copy()
    occluded[y - 40 : y + 40, x - 40 : x + 40] = np.linspace(20, 200, 80)
    for number, image in enumerate([sample.image, occluded, occluded, occluded.copy()]):
        if number == 3:
            image[y - 40 : y + 40, x - 40 : x + 40] = np.linspace(20, 200, 80)[:, None]
        frame = Frame(image, "camera", number, arrived_s=1000.0 * (number + 1))
        recorder.add_frame(frame, measure_frame(frame, detector, line).result)
    recorder._writer.shutdown()
    (recording,) = recordings.list_recordings(directory)
    assert recording.cause == "doubtful"
    assert read_timestamps(directory / recording.name / "frames") == [(1, 2000), (3, 4000)]
    assert recordings.load_recording(directory / recording.name)[0].geometry == line.geometry


def test_recording_has_the_released_file_names_and_keys(tmp_path):
    recorder = Recorder(load_line(create_line_and_chain(tmp_path, 256)[0]), tmp_path / "recordings")
    frame = Frame(np.zeros((8, 8), np.uint8), "camera", 5, 0.25)
    result = Measurement(source="camera", valid=False, reason="no pins", pins=[])
    recorder.add_frame(frame, result)
    directory = tmp_path / "recordings" / recorder.start_recording(3600, 1 / 3600)
    recorder.add_frame(frame, result)
    recorder._writer.shutdown()
    assert recorder.list_unfinished() == []
    names = sorted(path.name for path in directory.iterdir())
    assert names == ["frames", "line.calibration.json", "line.toml", "recording.json"]
    metadata = json.loads((directory / "recording.json").read_text())
    assert list(metadata) == ["line", "time", "cause", "weights", "alarms"]
    assert read_timestamps(directory / "frames") == [(5, 0.25)]


class RecordingSession:
    """A requested recording of `frame_count` frames, which lasts until they have been added."""

    def __init__(self, tmp_path, frame_count):
        self.line = load_line(create_line_and_chain(tmp_path, 256)[0])
        self.recorder = Recorder(self.line, tmp_path / "recordings")
        self._number = 0
        self.add_frames(1)
        name = self.recorder.start_recording(frame_count * 64, 1 / 64)
        self.directory = tmp_path / "recordings" / name

    def add_frames(self, frame_count):
        result = Measurement(source="camera", valid=False, reason="no pins", pins=[])
        for _ in range(frame_count):
            self._number += 1
            frame = Frame(
                np.zeros((8, 8), np.uint8), "camera", self._number, arrived_s=100.0 * self._number
            )
            self.recorder.add_frame(frame, result)

    def read_listing(self):
        """Returns what a restarted service would list: (frames, finished, problem)."""
        self.recorder._writer.submit(int).result()
        (recording,) = recordings.list_recordings(self.directory.parent)
        return recording.frames, recording.finished, recording.problem


def test_recording_is_finished_only_with_all_of_its_frames(tmp_path):
    session = RecordingSession(tmp_path, 24)
    session.add_frames(23)
    assert session.read_listing() == (23, False, RecordingProblem.INTERRUPTED)
    assert session.recorder.list_unfinished() == [session.directory.name]
    session.add_frames(1)
    assert session.read_listing() == (24, True, None)


def test_an_alarm_near_the_end_of_a_recording_gets_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("service.recording.recorder._POST_ALARM_S", TIMEOUT_S)
    session = RecordingSession(tmp_path, 1)
    session.add_frames(1)
    condition = Condition(kind="joint_wear", severity="alarm", message="a joint is long")
    (change,) = AlarmManager([], 1).update_alarms([condition], set(), datetime.now(UTC))
    for frame_count in 10, 48, 0:  # of the 60 that follow an alarm
        time.sleep(0.002)  # a recording is named by its millisecond
        session.recorder.record_alarms([change.alarm], b"state")
        session.add_frames(frame_count)
    state_counts = [len(list(path.glob("state*"))) for path in session.directory.parent.iterdir()]
    assert sorted(state_counts) == [0, 1, 2]


@pytest.mark.parametrize(("has_short_buffer", "expected_count"), [(False, 12), (True, 8)])
def test_alarm_recording_starts_with_the_newest_frames(tmp_path, has_short_buffer, expected_count):
    file, _ = create_line_and_chain(tmp_path, 256, "")
    recorder = Recorder(load_line(file), tmp_path / "recordings")
    recorder.has_short_buffer = has_short_buffer
    result = Measurement(source="camera", valid=False, reason="no pins", pins=[])
    image = np.zeros((2048, 2048), np.uint8)
    for number in range(20):
        recorder.add_frame(Frame(image, "camera", number, arrived_s=number), result)
    condition = Condition(kind="joint_wear", severity="alarm", message="a joint is long")
    (change,) = AlarmManager([], 1).update_alarms([condition], set(), datetime.now(UTC))
    recorder.record_alarms([change.alarm], b"state")
    recorder._writer.submit(int).result()
    (frames,) = tmp_path.glob("recordings/*/frames")
    assert [number for number, _ in read_timestamps(frames)] == [*range(20 - expected_count, 20)]


def test_recording_on_a_full_disk_is_not_finished_and_keeps_its_frames(tmp_path):
    session = RecordingSession(tmp_path, 24)
    session.add_frames(9)
    session.read_listing()
    (session.directory / "frames/.draft").symlink_to("/dev/full")
    session.add_frames(15)
    assert session.read_listing() == (9, False, RecordingProblem.DISK_FULL)
    assert session.recorder.list_unfinished() == []
    assert len(read_timestamps(session.directory / "frames")) == 9


def test_recording_cut_short_by_new_settings_is_not_finished(tmp_path):
    session = RecordingSession(tmp_path, 24)
    session.add_frames(9)
    session.recorder.apply_config(session.line)
    assert session.read_listing() == (9, False, RecordingProblem.SETTINGS_CHANGED)


def test_recording_that_a_slow_disk_thins_out_is_not_finished(tmp_path):
    session = RecordingSession(tmp_path, 200)
    is_disk_ready = threading.Event()
    session.recorder._writer.submit(is_disk_ready.wait, TIMEOUT_S)
    session.add_frames(200)
    session.recorder._expire_job(session.recorder._jobs[0])
    is_disk_ready.set()
    frame_count, *state = session.read_listing()
    assert (frame_count < 200, state) == (True, [False, RecordingProblem.DISK_TOO_SLOW])


def test_recording_ends_in_time_if_the_camera_stops(tmp_path, monkeypatch):
    monkeypatch.setattr("service.recording.recorder._MAX_FRAME_GAP_S", 0.01)
    session = RecordingSession(tmp_path, 1)
    session.add_frames(1)
    wait_until(lambda: not session.recorder.list_unfinished())
    shutil.rmtree(session.directory)
    session.recorder.start_recording(0.05, 100)
    wait_until(lambda: not session.recorder.list_unfinished())
    assert session.read_listing() == (0, False, RecordingProblem.CAMERA_STOPPED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\r\n", "\n", None),
        ("file", "\ufefffile", None),
        (",", ";", "columns"),
        ("09.b", "08.b", "no time for"),
    ],
)
def test_timestamp_table_saved_by_a_spreadsheet_is_read_or_rejected(tmp_path, old, new, message):
    frame = Frame(np.zeros((8, 8), np.uint8), "camera", 5, 0.25)
    write_frame(tmp_path, frame)
    write_frame(tmp_path, replace(frame, number=9, timestamp_s=1.5))
    table = tmp_path / TIMES_FILENAME
    table.write_bytes(table.read_bytes().replace(old.encode(), new.encode()))
    if message:
        with pytest.raises(InputError, match=message):
            next(iter_frame_loaders(tmp_path))
    else:
        assert read_timestamps(tmp_path) == [(5, 0.25), (9, 1.5)]
