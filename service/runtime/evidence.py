"""Requests images and recordings of alarms and links, without blocking the line's thread."""

import logging
import time
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial

from service.alarms.lifecycle import Alarm
from service.config.units import Units
from service.rules.motion import MIN_SPEED_PITCHES_S, Motion
from service.runtime.shared_worker import Worker
from service.runtime.worker.requests import (
    LinkImageRequest,
    MotionRequest,
    OverlayRequest,
    RecordAlarmsRequest,
)
from service.runtime.worker.travel_filter import is_slow
from service.storage.database import Database
from service.storage.records import RecordRepository
from service.storage.spool import Spool
from service.storage.spool_records import EvidenceRecord
from service.tracking.passes import Reading

_LINK_IMAGE_MAX_AGE_S = 3600.0
_LINK_IMAGE_MIN_INTERVAL_S = 0.2  # between any two links, at any chain speed
_FAULT_RECORDING_MIN_INTERVAL_S = 600.0  # a loose cable must not fill the recorder
# The spacing of the frames that the recorder buffers for an alarm.
_FRAME_INTERVAL_PITCHES = 0.7
_DENSE_FRAME_INTERVAL_PITCHES = 0.25  # in a short view, and on a slow chain
_STATIONARY_FRAME_INTERVAL_S = 1.0
_UNKNOWN_SPEED_FRAME_INTERVAL_S = 0.2
# A `MotionRequest` is sent when the interval changes by this factor, and repeated for a new worker.
_MIN_INTERVAL_RATIO = 1.25
_MOTION_MIN_INTERVAL_S = 0.2
_MOTION_REPEAT_INTERVAL_S = 5.0
_log = logging.getLogger(__name__)


def compute_frame_interval_s(motion: Motion, pitch_mm: float) -> float:
    """Returns the time between buffered frames, so that the buffer spans pitches at any speed."""
    if motion.is_stationary:
        return _STATIONARY_FRAME_INTERVAL_S
    if motion.speed_mm_s is None:
        return _UNKNOWN_SPEED_FRAME_INTERVAL_S
    pitch_s = 1 / max(abs(motion.speed_mm_s) / pitch_mm, MIN_SPEED_PITCHES_S)
    dense_interval_s = _DENSE_FRAME_INTERVAL_PITCHES * pitch_s
    if motion.is_short_view or dense_interval_s >= _STATIONARY_FRAME_INTERVAL_S:
        return dense_interval_s
    return min(_FRAME_INTERVAL_PITCHES * pitch_s, _STATIONARY_FRAME_INTERVAL_S)


class Evidence:
    """Its methods belong to the line's thread. Responses are stored from `WorkerClient`'s."""

    def __init__(
        self, worker: Worker, records: RecordRepository, database: Database, spool: Spool
    ) -> None:
        self._worker = worker
        self._records = records
        self._database = database
        self._spool = spool
        self._link_due_s = dict[int, float]()  # by link ID
        self._link_response: Future[bytes | None] | None = None
        self._next_link_s = 0.0
        self._fault_due_s = dict[str, float]()  # by alarm kind
        self._sent_motion = MotionRequest(0.0, False, False)
        self._motion_sent_s = 0.0

    def record_alarms(self, alarms: list[Alarm], encoded_checkpoint: bytes) -> None:
        """Records the frames before and after `alarms`, with the checkpoint to replay them from."""
        now_s = time.monotonic()
        due = [alarm for alarm in alarms if now_s > self._fault_due_s.get(alarm.kind, 0)]
        if not due:
            return
        fault_kinds = (alarm.kind for alarm in due if alarm.severity == "fault")
        self._fault_due_s |= dict.fromkeys(fault_kinds, now_s + _FAULT_RECORDING_MIN_INTERVAL_S)

        def log_error(response: Future[None]) -> None:
            if error := response.exception():
                _log.warning("alarm %d is not recorded: %s", due[0].id, error)

        request = RecordAlarmsRequest(due, encoded_checkpoint)
        self._worker.submit_request(request).add_done_callback(log_error)

    def update_motion(self, motion: Motion, pitch_mm: float) -> None:
        """Tells the worker how densely to buffer frames, and whether it may skip some."""
        interval_s = compute_frame_interval_s(motion, pitch_mm)
        request = MotionRequest(interval_s, is_slow(motion, pitch_mm), motion.is_short_view)
        ratio = self._sent_motion.frame_interval_s / interval_s
        is_unchanged = (
            request.is_slow == self._sent_motion.is_slow
            and 1 / _MIN_INTERVAL_RATIO < ratio < _MIN_INTERVAL_RATIO
        )
        delay_s = _MOTION_REPEAT_INTERVAL_S if is_unchanged else _MOTION_MIN_INTERVAL_S
        if (now_s := time.monotonic()) - self._motion_sent_s > delay_s:
            self._motion_sent_s = now_s
            self._sent_motion = request
            self._worker.submit_request(self._sent_motion)

    def capture_alarm(self, alarm: Alarm, reading: Reading | None, units: Units) -> None:
        """Stores the annotated frame of `reading`, or the latest one, as the alarm's image."""

        def store_image(response: Future[bytes | None]) -> None:
            if jpeg := response.result():
                self._spool.submit_records([EvidenceRecord(alarm_id=alarm.id, jpeg=jpeg)])

        if alarm.link_id is not None:
            self._link_due_s.pop(alarm.link_id, None)
        if not (self._database.problem and self._spool.problem):  # else images would fill memory
            frame, spacing = (
                (reading.frame_number, reading.spacing_index) if reading else (None, None)
            )
            request = OverlayRequest(frame, spacing, f"{alarm.message}  |", units=units)
            self._worker.submit_request(request).add_done_callback(store_image)

    def capture_link(self, link_id: int, reading: Reading) -> None:
        """Stores an image of the link at the center of the view, unless it has a recent one."""
        now_s = time.monotonic()
        is_busy = self._database.problem or (self._link_response and not self._link_response.done())
        if is_busy or now_s < max(self._next_link_s, self._link_due_s.get(link_id, 0)):
            return

        def store_image(response: Future[bytes | None]) -> None:
            if not response.cancelled() and (jpeg := response.result()):
                self._link_due_s[link_id] = now_s + _LINK_IMAGE_MAX_AGE_S
                now = datetime.now(UTC)
                save = self._records.save_link_image
                self._database.submit_write(lambda connection: save(connection, link_id, now, jpeg))

        self._next_link_s = now_s + _LINK_IMAGE_MIN_INTERVAL_S
        request = LinkImageRequest(reading.frame_number, reading.spacing_index)
        self._link_response = self._worker.submit_request(request)
        self._link_response.add_done_callback(store_image)

    def prune_links(self, link_ids: set[int]) -> None:
        """Deletes the image of every link that is not in `link_ids`."""
        if self._link_response:  # it may show a link that has just been removed
            self._link_response.cancel()
        for link_id in self._link_due_s.keys() - link_ids:
            del self._link_due_s[link_id]
        if not self._database.problem:
            self._database.submit_write(partial(self._records.prune_link_images, link_ids=link_ids))
