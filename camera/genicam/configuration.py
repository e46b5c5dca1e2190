"""Configures a camera's features, in an order in which none locks or limits a later one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from camera.errors import InputError
from camera.genicam.features import Features, FeatureValue
from camera.genicam.pixel_formats import EIGHT_BIT_FORMATS, has_unpacking_bug, is_supported_format

_FRAME_TRIGGERS = "FrameStart", "FrameBurstStart", "AcquisitionStart"  # in order of preference
_AXIS_FEATURES = ("OffsetX", "Width", "CenterX"), ("OffsetY", "Height", "CenterY")
_MIN_FRAME_RATE_RATIO = 0.98


@dataclass(frozen=True)
class CameraSettings:
    """The requested camera settings. None keeps the camera's current value."""

    region: list[int] | None = None  # left, top, width, height
    producer: Path | None = None
    serial: str | None = None
    pixel_format: str | None = None
    fps: float | None = None
    exposure_us: float | None = None
    gain_db: float | None = None
    trigger: str | None = None  # a TriggerSource; None is free-running
    features: Sequence[
        Mapping[str, FeatureValue]
    ] = ()  # additional features, which are set in order


@dataclass(frozen=True)
class ConfigurationResult:
    notes: tuple[str, ...] = ()  # differences between the camera and the requested settings
    crop: tuple[slice, ...] = ()  # row and column slices that extract the region from an image


def configure_camera(features: Features, settings: CameraSettings) -> ConfigurationResult:
    """Applies `settings`. Raises `InputError` if an essential setting cannot be applied."""
    features.try_set_value("AcquisitionStop", True)  # a killed worker leaves acquisition running
    features.try_set_value("TLParamsLocked", 0)
    overlap = _disable_triggers(features)
    deferred = _set_additional_features(features, settings.features)
    if settings.features:  # loading a user set may have enabled a trigger
        overlap = _disable_triggers(features) or overlap
    features.try_set_value("AcquisitionMode", "Continuous")
    notes = list(_set_pixel_format(features, settings.pixel_format))
    if settings.region:
        _set_region(features, settings.region)
    if settings.fps or settings.trigger:
        # The previous frame rate would limit the exposure, and make the camera ignore triggers.
        features.try_set_value("AcquisitionFrameRateEnable", False)
    if settings.exposure_us is not None:
        features.try_set_value("ExposureMode", "Timed")
        features.try_set_value("ExposureAuto", "Off")
        features.set_value("ExposureTime", settings.exposure_us, clamp=True)
    if settings.gain_db is not None:
        notes += _set_gain(features, settings.gain_db)
    if settings.trigger:
        _set_trigger(features, settings.trigger, overlap)
        if settings.fps and settings.trigger != "Software":
            notes.append("camera.fps has no effect: the trigger sets the rate")
    elif settings.fps:
        notes += _set_frame_rate(features, settings.fps)
    for name, value in deferred:
        features.set_value(name, value)
    notes += features.find_mismatches()
    return ConfigurationResult(
        tuple(notes), _compute_crop(features, settings.region) if settings.region else ()
    )


def _set_additional_features(
    features: Features, tables: Sequence[Mapping[str, FeatureValue]]
) -> list[tuple[str, FeatureValue]]:
    """Sets the features in `tables`, and returns the rejected Trigger* features for a retry.

    Some cameras accept those only while the trigger is enabled.
    """
    deferred = []
    for name, value in (item for table in tables for item in table.items()):
        try:
            features.set_value(name, value)
        except InputError:
            if not name.startswith("Trigger"):
                raise
            deferred.append((name, value))
    return deferred


def _disable_triggers(features: Features) -> str | None:
    """Disables the trigger under every selector, because any enabled trigger blocks frames.

    Returns the previous TriggerOverlap, which older FLIR cameras reset when the selector changes.
    """
    overlap: str | None = features.get_value("TriggerOverlap")
    for selector in features.list_choices("TriggerSelector"):
        features.try_set_value("TriggerSelector", selector)
        features.try_set_value("TriggerMode", "Off")
    any(features.try_set_value("TriggerSelector", selector) for selector in _FRAME_TRIGGERS)
    features.try_set_value("TriggerMode", "Off")
    return overlap


def _set_trigger(features: Features, source: str, overlap: str | None) -> None:
    features.set_value("TriggerSource", source)  # locked on some cameras once the trigger is on
    features.set_value("TriggerMode", "On")
    if overlap:
        features.try_set_value("TriggerOverlap", overlap)


def _set_pixel_format(features: Features, requested: str | None) -> Iterator[str]:
    """Sets `requested`, or an 8-bit format if that is unsupported. Yields notes for the user."""
    if requested and not has_unpacking_bug(requested):
        features.set_value("PixelFormat", requested)
    elif requested or not is_supported_format(features.get_value("PixelFormat") or ""):
        available = features.list_choices("PixelFormat")
        fallback = next(
            (name for name in EIGHT_BIT_FORMATS if name in available), EIGHT_BIT_FORMATS[0]
        )
        features.set_value("PixelFormat", fallback)
        if requested:
            yield f"PixelFormat is {fallback}, since {requested} cannot be unpacked correctly"


def _set_region(features: Features, region: list[int]) -> None:
    """Sets the smallest region on the camera's increments that contains `region`.

    The excess is cropped from each frame, so the calibration remains valid.
    """
    for axis, (offset_name, size_name, center_name) in enumerate(_AXIS_FEATURES):
        start, length = region[axis::2]
        features.try_set_value(center_name, False)
        has_offset = features.try_set_value(offset_name, 0)
        if (size := features.find_node(size_name)) is None:
            raise InputError(f"the camera has no {size_name} to set to {length}")
        step = features.find_node(offset_name).inc if has_offset else start + 1
        for offset in range(start - start % step, -1, -step):
            required_size = max(start + length - offset, size.min)
            required_size += (size.min - required_size) % size.inc
            if offset + required_size <= size.max:
                break
        features.set_value(size_name, required_size)
        if offset:
            features.set_value(offset_name, offset)


def _compute_crop(features: Features, region: list[int]) -> tuple[slice, ...]:
    """Returns the row and column slices that extract `region` from the camera's images."""
    slices = []
    for axis, (offset_name, size_name, _) in enumerate(_AXIS_FEATURES):
        start, length = region[axis::2]
        offset = features.get_value(offset_name) or 0
        size = features.get_value(size_name) or 0
        if not offset <= start <= offset + size - length:
            raise InputError(
                f"the camera does not keep camera.region: {offset_name} is {offset}, "
                f"and {size_name} is {size}"
            )
        slices.append(slice(start - offset, start - offset + length))
    return tuple(reversed(slices))


def _set_gain(features: Features, gain_db: float) -> Iterator[str]:
    """Sets the gain if the camera supports that. Yields notes for the user."""
    features.try_set_value("GainSelector", "All")
    features.try_set_value("GainAuto", "Off")
    if features.find_node("Gain") is not None:
        features.set_value("Gain", gain_db, clamp=True)
    elif (raw_gain := features.find_node("GainRaw")) is None:
        yield "the camera has no Gain, so camera.gain_db has no effect"
    elif gain_db <= 0:
        features.set_value("GainRaw", raw_gain.min)
    else:  # the conversion from GainRaw to dB is sensor-specific, and not in the node map
        yield (
            f"the camera has no Gain in dB, and GainRaw stays at {raw_gain.value}: instead of "
            f"camera.gain_db, set GainRaw ({raw_gain.min} to {raw_gain.max}) under [camera.features]"
        )


def _set_frame_rate(features: Features, fps: float) -> Iterator[str]:
    """Sets the frame rate, and yields a note for the user if the camera cannot reach `fps`.

    That is not an error, because link counting uses the frames' timestamps.
    """
    features.try_set_value("AcquisitionFrameRateEnable", True)
    features.try_set_value("AcquisitionFrameRateAuto", "Off")
    any(features.try_set_value("AcquisitionFrameRateMode", mode) for mode in ("On", "Basic"))
    try:
        features.set_value("AcquisitionFrameRate", fps, clamp=True)
    except InputError as error:
        yield f"camera.fps has no effect: {error}"
        return
    actual_fps = features.get_value("AcquisitionResultingFrameRate")
    if actual_fps and actual_fps < _MIN_FRAME_RATE_RATIO * fps:
        yield f"exposure, region and bandwidth allow {actual_fps:.3g} frames/s, not {fps:g}"
