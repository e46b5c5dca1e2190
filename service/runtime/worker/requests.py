"""Requests from the service to a worker. Each is pickled, and computes its response there."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from camera.errors import InputError
from camera.frame import Frame
from camera.sources.images import encode_image
from models.geometry.pyramid import Pyramid
from models.surface.band import crop_rotated
from models.surface.inspector import Defect
from service.alarms.lifecycle import Alarm
from service.calibration.trial import Trial, try_calibration
from service.config.line import LineConfig
from service.config.units import Units
from service.geometry.scale import Shortfall
from service.measurement.aim import AimStatistics, compute_aim_statistics
from service.measurement.frame import revise_result
from service.measurement.overlay import render_overlay
from service.measurement.surface_defects import inspect_link
from service.runtime.worker.recent_frames import RecentFrames

_LINK_IMAGE_SIZE_PX = (360, 200)  # width and height; the link spans half of the width
_TRIAL_FRAME_COUNT = 8


class Request[T](Protocol):
    def compute_response(self, recent: RecentFrames) -> T | None:
        """Returns None if the required frame is not cached. User-facing errors reach the caller."""


class RequestMessage(NamedTuple):
    """A request on the pipe. The worker replies with the tuple `(id, response)`."""

    id: int
    strand_index: int
    deadline_s: float  # on the monotonic clock, which all processes share
    request: Request[object]


@dataclass(frozen=True)
class OverlayRequest:
    """Returns an annotated frame as JPEG: the latest one if `frame_number` is not cached."""

    frame_number: int | None = None
    spacing_index: int | None = None  # to highlight
    caption: str = ""
    show_patches: bool = False
    max_px: int | None = None
    crop_to_chain: bool = False
    shortfall: Shortfall | None = None  # the line's
    units: Units = "metric"  # of the labels

    def compute_response(self, recent: RecentFrames) -> bytes | None:
        requested = recent.find_frame(self.frame_number)
        if (cached := requested or recent.get_latest_frame()) is None:
            return None
        caption = "SIMULATED  " * recent.config.simulated + self.caption
        highlighted = self.spacing_index if requested else None
        options = self.show_patches, self.max_px, self.crop_to_chain, self.units
        result = revise_result(cached.result, self.shortfall)
        return render_overlay(cached.frame.image, result, caption, highlighted, *options)


@dataclass(frozen=True)
class LinkImageRequest:
    """Returns a crop of one link, rotated to the horizontal, as JPEG."""

    frame_number: int
    spacing_index: int

    def compute_response(self, recent: RecentFrames) -> bytes | None:
        if (cached := recent.find_frame(self.frame_number)) is None:
            return None
        pins = cached.result.pins[self.spacing_index : self.spacing_index + 2]
        start, end = (complex(pin.x, pin.y) for pin in pins)
        step = (end - start) / (_LINK_IMAGE_SIZE_PX[0] / 2)
        pyramid = Pyramid(cached.frame.image)
        crop = crop_rotated(pyramid, (start + end) / 2, step, _LINK_IMAGE_SIZE_PX)
        return encode_image(crop, ".jpg")


@dataclass(frozen=True)
class SurfaceRequest:
    """Returns a list with one link's most confident defect, or an empty list if it has none."""

    frame_number: int
    spacing_index: int

    def compute_response(self, recent: RecentFrames) -> list[Defect] | None:
        cached = recent.find_frame(self.frame_number)
        if not (cached and recent.inspector):
            return None
        if cached.result.spacings[self.spacing_index].pitches != 1:
            return None
        defect = inspect_link(*cached, self.spacing_index, recent.inspector)
        return [defect] if defect else []


class RawFrameRequest:
    def compute_response(self, recent: RecentFrames) -> Frame | None:
        return recent.get_fresh_frame()


class AimRequest:
    def compute_response(self, recent: RecentFrames) -> AimStatistics | None:
        if frame := recent.get_fresh_frame():
            with suppress(InputError):  # the detection pool may be unreachable
                return compute_aim_statistics(frame, recent.detector)
        return None


@dataclass(frozen=True)
class TrialRequest:
    """Measures recent frames with the calibration of `config`, without applying it."""

    config: LineConfig

    def compute_response(self, recent: RecentFrames) -> Trial:
        frames = recent.sample_fresh_frames(_TRIAL_FRAME_COUNT)
        return try_calibration(frames, recent.detector, recent.config, self.config)


@dataclass(frozen=True)
class SettingsRequest:
    """Applies `config` to all later frames."""

    config: LineConfig

    def compute_response(self, recent: RecentFrames) -> bool:
        recent.config = self.config
        recent.recorder.apply_config(self.config)
        return True


@dataclass(frozen=True)
class RecordRequest:
    """Starts a recording, and returns its name."""

    duration_s: float
    fps: float

    def compute_response(self, recent: RecentFrames) -> str:
        name = recent.recorder.start_recording(self.duration_s, self.fps)
        recent.recording_until_s = max(recent.recording_until_s, time.monotonic() + self.duration_s)
        return name


@dataclass(frozen=True)
class RecordAlarmsRequest:
    """Records the frames before and after `alarms`, with the checkpoint to replay them from."""

    alarms: list[Alarm]
    encoded_checkpoint: bytes

    def compute_response(self, recent: RecentFrames) -> None:
        recent.recorder.record_alarms(self.alarms, self.encoded_checkpoint)


@dataclass(frozen=True)
class MotionRequest:
    """Passes on what the line's tracker knows of the chain's motion."""

    frame_interval_s: float  # between the frames that the recorder buffers for an alarm
    is_slow: bool  # see `travel_filter.is_slow`
    is_short_view: bool

    def compute_response(self, recent: RecentFrames) -> None:
        recent.recorder.interval_s = self.frame_interval_s
        recent.recorder.has_short_buffer = self.is_slow and not self.is_short_view
        recent.is_slow = self.is_slow


class OpenRecordingsRequest:
    """Returns the names of the recordings that are still being written."""

    def compute_response(self, recent: RecentFrames) -> list[str]:
        return recent.recorder.list_unfinished()
