"""`pinpitch detect` and `pinpitch measure`, and the loop over input frames that they share."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Exit, Option

from service.cli.handheld import SubjectOptions, add_subject_options
from service.cli.options import (
    DeviceOption,
    JsonOption,
    WeightsOption,
    print_error,
    print_table,
)
from service.config.units import Units, format_length
from service.errors import USER_FACING_ERRORS, InputError, SetupError

if TYPE_CHECKING:
    from camera.frame import Frame, FrameLoader, Image
    from models.detection.detector import PinDetector
    from models.detection.loading import DeviceDetector
    from service.measurement.results import Detection, Measurement, Surface

InputsArgument = Annotated[list[Path], Argument(help="Images, directories of images, or videos.")]
OverlayOption = Annotated[Path | None, Option(help="Write annotated images to this directory.")]
FastOption = Annotated[
    bool, Option("--fast", help="Search photos like a line's frames: for many similar images.")
]


def detect_pins(
    inputs: InputsArgument,
    as_json: JsonOption = False,
    overlay: OverlayOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
    labelme: Annotated[
        bool, Option("--labelme", help="Write proposals beside each image, to correct in Labelme.")
    ] = False,
    fast: FastOption = False,
) -> None:
    """Find the pins in images."""
    from service.measurement.overlay import render_overlay
    from service.measurement.results import Detection, to_pin_results
    from service.runtime.worker.sources import load_local_detector
    from service.training.labelme import write_labels

    detector = load_local_detector(None, weights, device)

    def process_frame(frame: "Frame") -> Detection:
        pins = _select_detector(detector, frame, fast)(frame.image)
        if labelme:
            if not (file := Path(frame.source)).is_file():
                raise SetupError(f"{file}: Labelme labels image files, not frames of a video")
            write_labels(file, frame.image.shape[::-1], pins.ellipses)
        return Detection(source=frame.source, pins=to_pin_results(pins))

    printer = None if as_json else _print_detection
    process_inputs(
        inputs, lambda: process_frame, printer, overlay, render_overlay, detector.can_be_forked
    )


def _select_detector(detector: "DeviceDetector", frame: "Frame", fast: bool) -> "PinDetector":
    """Returns the thorough search for a photo. Frames of videos and recordings have timestamps."""
    from models.detection.photo_search import PhotoDetector

    is_photo = frame.timestamp_s is None and not fast
    return PhotoDetector.from_detector(detector) if is_photo else detector


def _print_detection(result: "Detection") -> None:
    fields = ["x", "y", "a", "b", "theta", "score", "visibility"]
    rows = [
        [*(f"{getattr(pin, field):.2f}" for field in fields), str(pin.patch_id)]
        for pin in result.pins
    ]
    print_table(f"{result.source}: {len(rows)} pins", [*fields, "patch"], rows)


@add_subject_options
def measure_frames(
    inputs: InputsArgument,
    subject: SubjectOptions,
    as_json: JsonOption = False,
    overlay: OverlayOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = None,
    fast: FastOption = False,
) -> None:
    """Measure pin spacings and elongation in each frame independently.

    A photo of roller chain needs no line file, only --chain or --pitch-mm.
    A scale card, a reference or a caliper reading narrows its uncertainty.
    """
    from service.config.line import LineConfig
    from service.measurement.frame import measure_frame
    from service.measurement.overlay import render_overlay
    from service.measurement.photo import measure_photo
    from service.measurement.pin_tracker import BatchMeasurer

    target, detector = subject.load_subject(weights, device)
    line = target if isinstance(target, LineConfig) else None
    units = line.file.chain.units if line else "metric"

    def process_frame(frame: "Frame") -> "Measurement":
        if isinstance(target, LineConfig):
            return measure_frame(frame, detector, target).result
        return measure_photo(frame, _select_detector(detector, frame, fast), target)

    def create_processor() -> "Callable[[Frame], Measurement]":
        if line and detector.name == detector.cpu_detector.name:  # a GPU searches faster
            return BatchMeasurer(detector.cpu_detector, line)
        return process_frame

    printer = None if as_json else partial(_print_measurement, units=units)
    process_inputs(
        inputs, create_processor, printer, overlay, render_overlay, detector.can_be_forked
    )


def _print_measurement(result: "Measurement", units: Units) -> None:
    from service.measurement.overlay import describe_measurement
    from service.measurement.results import PhotoMeasurement

    rows = [
        [
            f"{spacing.start}-{spacing.to}",
            str(spacing.pitches),
            format_length(spacing.mm, units),
            format_length(spacing.u_mm, units),
            "outer" if spacing.outer else "",
        ]
        for spacing in result.spacings
    ]
    header = ["pins", "pitches", "length", "+/-", "ruler"]
    print_table(f"{result.source}: {describe_measurement(result)}", header, rows)
    if isinstance(result, PhotoMeasurement):
        reasons = result.reasons if result.valid else []
        print(f"verdict: {result.verdict}", *reasons, *result.advice, sep="\n  ")
    if result.source.endswith("#0"):
        print_error("note: for one verdict on a whole video, use `pinpitch survey`")


def process_inputs[Result: ("Detection", "Measurement", "Surface")](
    inputs: list[Path],
    create_processor: Callable[[], Callable[["Frame"], Result]],
    print_result: Callable[[Result], None] | None,
    overlay_directory: Path | None,
    render_jpeg: Callable[["Image", Result], bytes],
    can_fork: bool = False,
) -> NoReturn:
    """Prints the result of each frame in `inputs`, as JSON if `print_result` is None, and exits.

    `create_processor` is called once for each lane. A frame that fails is reported on standard
    error and skipped; the exit status is then 1.
    """
    from camera.sources.files import OVERLAY_SUFFIX
    from camera.sources.images import is_image
    from service.parallel import get_frame_thread_count, submit_to_lanes

    def run_job(
        process_frame: Callable[["Frame"], Result], item: "Frame | FrameLoader"
    ) -> tuple[Result, bytes | None]:
        frame = item() if callable(item) else item
        result = process_frame(frame)
        return result, render_jpeg(frame.image, result) if overlay_directory else None

    if overlay_directory:
        overlay_directory.mkdir(parents=True, exist_ok=True)
    has_failed = False
    name_counts = Counter[str]()
    has_video = any(path.is_file() and not is_image(path) for path in inputs)
    is_batch = has_video or len(inputs) > 1 or inputs[0].is_dir()
    lane_count = get_frame_thread_count() if is_batch else 1
    lanes = [partial(run_job, create_processor()) for _ in range(lane_count)]
    # A forked lane reads an image file itself. The loader of a video's frame cannot be pickled.
    loaders = (
        loader if has_video else partial(copy, loader) for loader in _iter_frame_loaders(inputs)
    )
    for future in submit_to_lanes(lanes, loaders, can_fork and is_batch):
        try:
            result, jpeg = future.result()
        except USER_FACING_ERRORS as error:
            print_error(f"pinpitch: {error}")
            has_failed = True
            continue
        if print_result:
            print_result(result)
        else:
            print(result.model_dump_json(ensure_ascii=True), flush=True)
        if overlay_directory and jpeg:
            name = Path(result.source).name
            name_counts[name] += 1
            counter = f".{name_counts[name]}" if name_counts[name] > 1 else ""
            (overlay_directory / f"{name}{counter}{OVERLAY_SUFFIX}").write_bytes(jpeg)
    raise Exit(has_failed)


def _raise_error(error: InputError) -> NoReturn:
    raise error


def _iter_frame_loaders(inputs: list[Path]) -> Iterator["FrameLoader"]:
    """Yields a loader per frame. An unreadable path yields a loader that raises its error."""
    from camera.sources.files import iter_frame_loaders

    for path in inputs:
        try:
            yield from iter_frame_loaders(path)
        except InputError as error:
            yield partial(_raise_error, error)
