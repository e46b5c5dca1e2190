"""The tables and keys of a line's file, with their defaults and ranges."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from models.runtime.device_name import validate_device_name
from service.config.catalogue import resolve_chain
from service.config.chain import (
    MAX_LINKS,
    MAX_PITCH_MM,
    MAX_SPEED_MM_S,
    MIN_LINKS,
    MIN_PITCH_MM,
    check_outer_link,
)
from service.config.documents import File, Table, Url, resolve_path
from service.config.drive import Drive
from service.config.limits import Limits, WearPct
from service.config.units import Units, parse_length_mm, parse_speed_mm_s

_STREAM_PREFIXES = "rtsp://", "rtsps://", "/dev/video", "/dev/v4l/"


def _resolve_source(name: str | Path, info: ValidationInfo) -> str | Path:
    if is_non_file_source(str(name)):
        return name
    if "://" in str(name):  # as a path it would be quoted in messages, with its password
        raise ValueError("a network camera's address must start with rtsp:// or rtsps://")
    return resolve_path(Path(name), info)


def is_non_file_source(source: str) -> bool:
    return source in ("genicam", "simulator", "twin") or source.startswith(_STREAM_PREFIXES)


def _accept_units(parse: Callable[[str], float]) -> BeforeValidator:
    """Returns a validator that converts text with a unit by `parse`, and passes numbers on."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _normalize_features(features: object) -> list[object]:
    """Returns a list of tables. With several `[[camera.features]]`, a selector can be set again."""
    tables = features if isinstance(features, list) else [features]
    for table in tables:
        if not isinstance(table, dict):
            raise ValueError("must be a table of feature names and values")
        for name, value in table.items():
            if not (
                isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value))
            ):
                raise ValueError(f"{name} must be a number, text in quotes, true or false")
    return tables


Positive = Annotated[float, Field(gt=0)]
Length = Annotated[float, Field(ge=0), _accept_units(parse_length_mm)]
Speed = Annotated[float, Field(gt=0, le=MAX_SPEED_MM_S), _accept_units(parse_speed_mm_s)]


class ChainTable(Table):
    name: str | None = None
    asset: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,40}$")] | None = None
    kind: Literal["roller", "offset"]
    pitch_mm: Annotated[
        float, Field(ge=MIN_PITCH_MM, le=MAX_PITCH_MM), _accept_units(parse_length_mm)
    ]
    pin_diameter_mm: Annotated[Positive, _accept_units(parse_length_mm)] | None = None
    outer_link_mm: Annotated[Positive, _accept_units(parse_length_mm)] | None = None
    links: Annotated[int, Field(ge=MIN_LINKS, le=MAX_LINKS)] | None = None
    max_speed_mm_s: Speed | None = None
    sway_mm: Length = 2.0
    travel: Literal["loop", "shuttle"] = "loop"
    run_px: (
        Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=2)] | None
    ) = None
    units: Units = "metric"

    @model_validator(mode="after")
    def _check_pin_diameter(self) -> Self:
        if (self.pin_diameter_mm or 0) >= self.pitch_mm:
            raise ValueError("pin_diameter_mm must be less than pitch_mm")
        return self

    @model_validator(mode="after")
    def _check_outer_link(self) -> Self:
        if self.outer_link_mm:
            check_outer_link(self.kind, self.pitch_mm, self.outer_link_mm)
        return self


class CalibrationTable(Table):
    file: File


class CameraTable(Table):
    source: Annotated[str | Path, AfterValidator(_resolve_source)]
    fps: Annotated[float, Field(gt=0, le=1000)] | None = None
    producer: File | None = None
    serial: str | None = None
    region: (
        Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=4, max_length=4)] | None
    ) = None
    pixel_format: str | None = None
    exposure_us: Positive | None = None
    gain_db: float | None = None
    trigger: str | None = None
    features: Annotated[
        list[dict[str, bool | int | float | str]], BeforeValidator(_normalize_features)
    ] = Field(default=[])

    @model_validator(mode="after")
    def _check_region_size(self) -> Self:
        if self.region and 0 in self.region[2:]:
            raise ValueError("region is [left, top, width, height], with a size above 0")
        return self


class SimulatorTable(Table):
    seed: Annotated[int, Field(ge=0)] = 0
    elongation_pct: Annotated[float, Field(ge=0, le=10)] = 1.0
    clearance_pct: Annotated[float, Field(ge=0, le=2)] = 0.4
    eccentricity_pct: Annotated[float, Field(ge=0, le=0.5)] = 0.25
    wear_pct_per_min: Annotated[float, Field(ge=0)] = 0.0
    joint_opens_after_s: Positive | None = None
    pitches_per_frame: Annotated[float, Field(ge=-10, le=10)] = 0.3
    painted_link: bool = False
    rest_s: Annotated[float, Field(ge=0, le=3600)] = 0.0
    covered: bool = False
    marks: Annotated[float, Field(ge=0, le=1)] = 1.0
    damaged_links: Annotated[int, Field(ge=0, le=100)] = 0


class SurfaceTable(Table):
    weights: File | None = None
    severity: Literal["warning", "alarm"] = "warning"


class ModelTable(Table):
    weights: File | None = None
    device: Annotated[str, AfterValidator(validate_device_name)] = "auto"
    pool: Annotated[list[Url], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_pool_options(self) -> Self:
        if self.weights and self.pool:
            raise ValueError("a pool has its own weights: give those to `pinpitch pool`")
        if self.pool and self.device.startswith("cuda"):
            raise ValueError("a pool has its own GPUs: give `pinpitch pool` --gpus")
        return self


class MarkTable(Table):
    distance_mm: Length
    margin_mm: Length = 0.0


class BayTable(Table):
    distance_mm: Length


class TwinTable(Table):
    line: str
    limit_pct: WearPct = 0.5
    severity: Literal["warning", "alarm"] = "warning"


class RecorderTable(Table):
    disk_mb: Annotated[int, Field(ge=0, le=10**7)] = 2000


class LineFile(Table):
    chain: ChainTable
    calibration: CalibrationTable
    camera: CameraTable | None = None
    simulator: SimulatorTable = SimulatorTable()
    model: ModelTable = ModelTable()
    drive: Drive = Drive()
    limits: Limits = Field(default=Limits(), validate_default=True)  # as lowered by `drive`
    mark: MarkTable | None = None
    bay: BayTable | None = None
    twin: TwinTable | None = None
    recorder: RecorderTable = RecorderTable()
    surface: SurfaceTable | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, tables: Any) -> Any:
        is_document = isinstance(tables, dict)
        return _apply_catalogue_defaults(_apply_twin_default(tables)) if is_document else tables

    @field_validator("limits")
    @classmethod
    def _restrict_limits(cls, limits: Limits, info: ValidationInfo) -> Limits:
        return limits.restrict_to_drive(info.data.get("drive", Drive()))


def _apply_twin_default(tables: dict[str, Any]) -> dict[str, Any]:
    """Sets `drive.twin_strands` for a line that has a twin and states no wear limit."""
    limits = tables.get("limits", {})
    drive = tables.get("drive", {})
    if not (isinstance(limits, dict) and isinstance(drive, dict)):
        return tables
    uses_default = tables.get("twin") is not None and "alarm_pct" not in limits
    return tables | {"drive": {"twin_strands": True} | drive} if uses_default else tables


def _apply_catalogue_defaults(tables: dict[str, Any]) -> dict[str, Any]:
    chain = tables.get("chain")
    if not isinstance(chain, dict) or not isinstance(chain.get("name"), str):
        return tables
    pitch = chain.get("pitch_mm")
    pitch_mm = None if pitch is None else parse_length_mm(str(pitch))
    named_chain = resolve_chain(chain["name"], pitch_mm)
    defaults = {"kind": named_chain.kind, "pin_diameter_mm": named_chain.pin_diameter_mm}
    tables = tables | {"chain": defaults | chain | {"pitch_mm": named_chain.pitch_mm}}
    if isinstance(limits := tables.get("limits", {}), dict):
        tables["limits"] = Limits.from_named_chain(named_chain).model_dump() | limits
    return tables


# The settings that REST may change. Paths and addresses are excluded, because they would let a
# client make the service load any file or connect to any host.
EDITABLE_SETTINGS = [
    *(f"limits.{key}" for key in Limits.model_fields),
    *(f"chain.{key}" for key in ChainTable.model_fields if key not in ("name", "run_px")),
    *(f"drive.{key}" for key in Drive.model_fields),
    *("camera.exposure_us", "camera.gain_db", "camera.fps"),
    *("mark.distance_mm", "mark.margin_mm", "bay.distance_mm", "recorder.disk_mb"),
    *("twin.limit_pct", "simulator.covered"),
]
