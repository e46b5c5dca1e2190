"""Validates and opens the frame source and the detector that a line's file configures."""

from collections.abc import Callable
from pathlib import Path

from camera.frame import FrameSource
from camera.genicam.configuration import CameraSettings
from camera.genicam.producers import find_producers
from camera.genicam.source import GenICamSource
from camera.simulation.source import LoopConfig, SimulatedSource
from camera.sources.files import iter_frame_loaders
from camera.sources.replay import ReplaySource
from models.detection.detector import PinDetector
from models.detection.loading import DeviceDetector
from models.weights import SHIPPED_SURFACE_WEIGHTS_PATH, SHIPPED_WEIGHTS_PATH, Weights
from service.config.line import LineConfig
from service.config.line_file import ModelTable
from service.errors import SetupError

_DEFAULT_FPS = 10.0
_DEFAULT_LINK_COUNT = 40
_DEFAULT_PIN_DIAMETER_PITCHES = 0.22


def check_line(line: LineConfig) -> None:
    """Raises if the source or the weights are misconfigured. A disconnected camera is no error."""
    check_source(line)
    Weights.from_file(line.file.model.weights or SHIPPED_WEIGHTS_PATH)
    if line.file.model.pool:
        from service.runtime.worker.pool import get_pool_token

        get_pool_token()
    if line.file.surface:
        Weights.from_file(line.file.surface.weights or SHIPPED_SURFACE_WEIGHTS_PATH, surface=True)


def check_source(line: LineConfig) -> None:
    camera = line.file.camera
    assert camera is not None
    if camera.source == "genicam":
        find_producers(camera.producer)
    elif camera.source == "simulator" and line.calibrated is None:
        raise SetupError(
            "the simulator draws through the line's calibration, which is empty: "
            "`pinpitch init --source simulator` writes a line that has one"
        )
    elif isinstance(camera.source, Path):
        if not camera.source.exists():
            raise SetupError(
                f"camera.source {camera.source} does not exist: "
                'give "genicam", "simulator", an rtsp:// address, a webcam such as /dev/video0, '
                "a directory of images or a video"
            )
        next(iter_frame_loaders(camera.source))


def open_detector(line: LineConfig) -> PinDetector:
    if urls := line.file.model.pool:
        from service.runtime.worker.pool import PoolDetector

        return PoolDetector(urls)
    return load_local_detector(line)


def load_local_detector(
    line: LineConfig | None, weights: Path | None = None, device: str | None = None
) -> DeviceDetector:
    """Loads a detector in this process. `weights` and `device` override the line's file."""
    model = line.file.model if line else ModelTable()
    image_size = line.calibrated.image_size if line and line.calibrated else None
    return DeviceDetector(weights or model.weights, device or model.device, image_size)


def create_loop_config(line: LineConfig) -> LoopConfig:
    chain = line.chain
    diameter_mm = chain.pin_diameter_mm or _DEFAULT_PIN_DIAMETER_PITCHES * chain.pitch_mm
    link_count = chain.links or _DEFAULT_LINK_COUNT
    options = line.file.simulator.model_dump()
    return LoopConfig(chain.kind, chain.pitch_mm, diameter_mm, link_count, **options)


def get_file_fps(line: LineConfig) -> float:
    """Returns the frame rate of simulated frames, and of files without timestamps."""
    return (line.file.camera and line.file.camera.fps) or _DEFAULT_FPS


def open_source(line: LineConfig, should_copy: Callable[[], bool] = lambda: True) -> FrameSource:
    """Opens the line's source. A GenICam camera drops frames, uncopied, while not `should_copy()`."""
    camera = line.file.camera
    assert camera is not None
    if camera.source == "genicam":
        return GenICamSource(CameraSettings(**camera.model_dump(exclude={"source"})), should_copy)
    if camera.source == "simulator":
        return SimulatedSource(create_loop_config(line), line.calibration, get_file_fps(line))
    if isinstance(camera.source, str):
        from camera.sources.stream import StreamSource

        return StreamSource(camera.source)
    return ReplaySource(camera.source, get_file_fps(line))
