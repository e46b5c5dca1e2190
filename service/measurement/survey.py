"""Surveys a chain from a recording's files, for `pinpitch survey` and for video uploads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from camera.frame import Frame
from camera.sources.files import Recording
from models.detection.detector import Detector
from models.detection.loading import DeviceDetector
from models.detection.photo_search import PhotoDetector
from service.config.chain import Chain
from service.config.handheld import HandheldConfig
from service.config.limits import Limits
from service.config.line import LineConfig
from service.config.units import Units
from service.errors import ConflictError
from service.inspection.config import InspectionConfig
from service.measurement.distant_video import survey_distant_video
from service.measurement.overlay import render_overlay
from service.measurement.pin_tracker import PinTracker
from service.measurement.survey_estimate import Renumbering, survey_recording
from service.measurement.survey_result import ChainSurvey
from service.measurement.video import HandheldVideo, detect_run
from service.parallel import get_lane_count, submit_to_lanes

_MAX_IMAGE_PX = 2048


@dataclass(frozen=True)
class SurveyOutput:
    result: ChainSurvey
    chain: Chain
    limits: Limits
    render_worst_link: Callable[[Units], bytes | None]  # reads its frame from the file again


def survey_files(
    recording: Recording,
    detector: Detector | DeviceDetector,
    subject: LineConfig | HandheldConfig,
    on_progress: Callable[[float], None],
    renumber: Renumbering | None = None,
    can_fork: bool = False,
) -> SurveyOutput:
    """Surveys `recording` with a line's calibration, or as a hand-held video of a named chain.

    `on_progress` is called with the fraction of the recording that has been read. `can_fork` allows
    forked processes, which are faster than threads.
    """

    frame_loaders = list[Callable[[], Frame]]()

    def map_frames[Subject, Result](
        function: Callable[[PinTracker, Subject, Frame], Result], subject: Subject
    ) -> Iterator[Result]:
        def process_frame(tracker: PinTracker, frame: Frame) -> tuple[int, float | None, Result]:
            return frame.number, frame.timestamp_s, function(tracker, subject, frame)

        lanes = [partial(process_frame, PinTracker(detector)) for _ in range(get_lane_count())]
        for future in stack.enter_context(closing(submit_to_lanes(lanes, recording, can_fork))):
            on_progress(recording.progress)
            number, timestamp_s, result = future.result()
            frame_loaders.append(partial(recording.read_frame, number, timestamp_s))
            yield result

    with ExitStack() as stack:
        if isinstance(subject, LineConfig):
            config = InspectionConfig.from_line(subject)
            frames = map_frames(PinTracker.measure_frame, subject)
            result, worst = survey_recording(frames, config, renumber=renumber)
        else:
            video = HandheldVideo(map_frames(detect_run, subject), subject)
            config = InspectionConfig(video.chain, subject.limits)
            card_sigma = video.compute_card_sigma if subject.scale.card_mm else None
            try:
                result, worst = survey_recording(
                    video, config, subject.scale, card_sigma, renumber, video.stop_frames
                )
                result.notes += video.notes
            except ConflictError:
                photo_detector = PhotoDetector.from_detector(detector)
                if not (sample := survey_distant_video(frame_loaders, photo_detector, subject)):
                    raise
                result, worst = sample, None

    def render_worst_link(units: Units) -> bytes | None:
        if worst is None:
            return None
        image = recording.read_frame(worst.frame, worst.seconds).image
        note = f"link {result.worst_link}"
        return render_overlay(
            image, worst.result, note, worst.spacing, max_px=_MAX_IMAGE_PX, units=units
        )

    return SurveyOutput(result, config.chain, config.limits, render_worst_link)
