"""Chooses sensor, lens, distance, exposure and frame rate for a chain."""

import math
from dataclasses import dataclass

from pydantic import BaseModel, Field

from service.config.catalogue import NamedChain
from service.errors import ConflictError
from service.geometry.close_up import SHORT_VIEW_PITCHES

_TARGET_PITCHES_IN_VIEW = 7.0
MIN_PITCHES_IN_VIEW = 1.5  # two whole pins, for a part of each pitch
_MAX_SHORT_VIEW_MOVE_PITCHES = 0.3  # in one frame
_MIN_MOVE_PITCHES = 0.05
_TARGET_PIN_PX = 50  # a pin's diameter in the image
_MIN_PIN_PX = 20
MAX_PIN_PX = 360  # the networks are trained up to 400
_REGION_STEP_PX = 16
_REGION_HEIGHT_PITCHES = 2.0  # the plates, plus a margin for lateral movement
_DEFAULT_PIN_PITCHES = 0.2  # a pin's diameter, if the catalog has none
_FOCAL_LENGTHS_MM = 6, 8, 12, 16, 25, 35, 50  # of standard C-mount lenses
_MIN_FOCUS_DISTANCE_MM = 100
_MIN_FPS = 5
_MAX_EXPOSURE_US = 5000
_INTERFACE_MBIT_S = {"GigE": 800, "USB 3": 2800, "10 GigE": 8000}  # practical throughput


@dataclass(frozen=True)
class Sensor:
    width_px: int
    height_px: int
    pixel_um: float = 3.45


# Global-shutter sensors that most camera vendors offer.
_SENSORS = Sensor(1440, 1080), Sensor(1920, 1200), Sensor(2448, 2048), Sensor(4096, 3000)


class Optics(BaseModel):
    sensor_px: tuple[int, int]
    pixel_um: float
    image_circle_mm: float = Field(description="Sensor diagonal, which the lens must cover.")
    lens_mm: float
    distance_mm: float = Field(description="Distance from the lens to the pins' ends.")
    region: tuple[int, int, int, int] = Field(description="Value for `camera.region`.")
    pitches_in_view: float
    window_mm: float = Field(description="The length of chain that must be visible.")
    pin_px: float
    exposure_us: float = Field(description="Maximum exposure, in which the chain moves one pixel.")
    fps: int
    mbit_s: float
    link: str = Field(description="The slowest camera interface that carries `mbit_s`.")


def get_pin_diameter_mm(chain: NamedChain) -> float:
    return chain.pin_diameter_mm or _DEFAULT_PIN_PITCHES * chain.pitch_mm


def compute_max_move_pitches(pitches_in_view: float, pin_pitches: float) -> float:
    """Returns the travel per frame up to which each link is measured in several frames.

    `pin_pitches` is a pin's diameter. In a wide view, consecutive frames must also share three pins.
    """
    if pitches_in_view >= SHORT_VIEW_PITCHES:
        return min(1, (pitches_in_view - 3) / 2)
    whole_link_pitches = pitches_in_view - 1 - pin_pitches  # of travel, with both its pins in view
    return min(max(whole_link_pitches / 2, _MIN_MOVE_PITCHES), _MAX_SHORT_VIEW_MOVE_PITCHES)


def choose_optics(
    chain: NamedChain,
    speed_mm_s: float,
    max_distance_mm: float | None,
    sensor: Sensor | None = None,
    lens_mm: float | None = None,
    window_mm: float | None = None,
) -> Optics:
    """Returns optics for `chain` at up to `speed_mm_s`, keeping `sensor` and `lens_mm` if given.

    `max_distance_mm` is from the lens to the chain. Either it or `lens_mm` is required. `window_mm`
    is the length of chain that the guard leaves visible.
    """
    pitch_mm = chain.pitch_mm
    pin_pitches = get_pin_diameter_mm(chain) / pitch_mm
    window_pitches = (window_mm or math.inf) / pitch_mm
    if round(window_pitches, 6) < MIN_PITCHES_IN_VIEW:
        raise ConflictError(
            f"a window of {window_mm:g} mm shows {window_pitches:.2f} pitches, and two whole pins "
            f"need {MIN_PITCHES_IN_VIEW:g}: open it to {math.ceil(MIN_PITCHES_IN_VIEW * pitch_mm)} mm"
        )
    target_pitches = min(_TARGET_PITCHES_IN_VIEW, window_pitches)
    adequate_sensors = (
        candidate
        for candidate in _SENSORS
        if candidate.width_px * pin_pitches / target_pitches >= _TARGET_PIN_PX
    )
    sensor = sensor or next(adequate_sensors, _SENSORS[-1])
    sensor_mm = sensor.width_px * sensor.pixel_um / 1000
    if (max_pitches := sensor.width_px * pin_pitches / _MIN_PIN_PX) < MIN_PITCHES_IN_VIEW:
        min_px = _MIN_PIN_PX * MIN_PITCHES_IN_VIEW / pin_pitches
        raise ConflictError(f"this chain needs a sensor that is {min_px:.0f} or more pixels wide")
    min_pitches = max(MIN_PITCHES_IN_VIEW, sensor.width_px * pin_pitches / MAX_PIN_PX)
    target_pitches = max(min(target_pitches, max_pitches), min_pitches)

    def compute_distance_mm(focal_mm: float, pitches: float = target_pitches) -> float:
        return focal_mm * (1 + pitches * pitch_mm / sensor_mm)

    # The longest lens that fits has the least distortion and the least sensitivity to sway.
    max_distance_mm = max_distance_mm or math.inf
    lenses_mm = [mm for mm in _FOCAL_LENGTHS_MM if compute_distance_mm(mm) <= max_distance_mm]
    lens_mm = lens_mm or max(lenses_mm, default=_FOCAL_LENGTHS_MM[0])
    distance_mm = min(max(compute_distance_mm(lens_mm), _MIN_FOCUS_DISTANCE_MM), max_distance_mm)
    required_mm = max(compute_distance_mm(lens_mm, min_pitches), _MIN_FOCUS_DISTANCE_MM)
    if distance_mm < required_mm:
        raise ConflictError(
            f"a lens of {lens_mm:g} mm needs {math.ceil(required_mm)} mm of room to see "
            f"{min_pitches:.1f} pitches: find another mounting position, or fold the view with a mirror"
        )
    px_per_mm = sensor.width_px / ((distance_mm / lens_mm - 1) * sensor_mm)
    pitch_px = pitch_mm * px_per_mm
    left_px, width_px = _center_span(window_pitches * pitch_px, sensor.width_px)
    top_px, height_px = _center_span(_REGION_HEIGHT_PITCHES * pitch_px, sensor.height_px)
    pitches = min(width_px / pitch_px, window_pitches)
    max_move_pitches = compute_max_move_pitches(pitches, pin_pitches)
    fps = max(math.ceil(round(speed_mm_s / pitch_mm / max_move_pitches, 3)), _MIN_FPS)
    mbit_s = 8 * width_px * height_px * fps / 1e6
    interfaces = (name for name, max_mbit_s in _INTERFACE_MBIT_S.items() if mbit_s <= max_mbit_s)
    return Optics(
        sensor_px=(sensor.width_px, sensor.height_px),
        pixel_um=sensor.pixel_um,
        image_circle_mm=math.hypot(sensor.width_px, sensor.height_px) * sensor.pixel_um / 1000,
        lens_mm=lens_mm,
        distance_mm=distance_mm,
        region=(left_px, top_px, width_px, height_px),
        pitches_in_view=pitches,
        window_mm=pitches * pitch_mm,
        pin_px=get_pin_diameter_mm(chain) * px_per_mm,
        exposure_us=min(1e6 / max(speed_mm_s * px_per_mm, 1), _MAX_EXPOSURE_US),
        fps=fps,
        mbit_s=mbit_s,
        link=next(interfaces, "CoaXPress"),
    )


def _center_span(length_px: float, sensor_px: int) -> tuple[int, int]:
    """Returns the offset and size of a centered span of a region that covers `length_px`."""
    step_count = math.ceil(min(length_px, sensor_px) / _REGION_STEP_PX)
    size_px = min(step_count * _REGION_STEP_PX, sensor_px)
    return (sensor_px - size_px) // _REGION_STEP_PX * _REGION_STEP_PX // 2, size_px
