"""A line's configuration: its validated file, its calibration, and what follows from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from camera.calibration import Calibration
from models.geometry.ellipse import Floats
from models.weights import compute_weights_id
from service.config.calibration import load_calibration
from service.config.chain import Chain
from service.config.changes import Settings, flatten_settings
from service.config.documents import parse_toml, read_document
from service.config.editing import Changes, apply_changes
from service.config.line_file import LineFile
from service.errors import InputError

_THERMAL_U = 0.0005  # the relative expansion of steel over 40 K


@dataclass(frozen=True)
class LineConfig:
    """A line's validated file, with the calibration that it names."""

    id: str  # the file's name without its suffix
    file: LineFile
    calibrated: Calibration | None  # None until the line is calibrated; see `calibration`
    path: Path | None = None  # from which `file` was read
    device: str | None = None  # from the command line; overrides model.device
    host: "LineConfig | None" = None  # the twin line that owns the camera, if this line shares it

    @property
    def calibration(self) -> Calibration:
        if self.calibrated is None:
            raise InputError(
                "the line is not calibrated yet: use the dashboard's set-up page, or `pinpitch calibrate`"
            )
        return self.calibrated

    @cached_property
    def chain(self) -> Chain:
        table = self.file.chain
        return Chain(
            table.kind,
            table.pitch_mm,
            table.pin_diameter_mm,
            table.links,
            table.max_speed_mm_s,
            table.outer_link_mm,
        )

    @cached_property
    def run_mm(self) -> Floats | None:
        """`chain.run_px` on the plane (2,): a point on the run to inspect, or None."""
        pixel = self.file.chain.run_px
        return self.calibration.to_plane(np.array(pixel)) if pixel else None

    @cached_property
    def scale_u(self) -> float:
        """The relative `u` of a length with no scale reference, from sway, heat and calibration."""
        sway_u = self.file.chain.sway_mm / abs(self.calibration.camera_mm[2])
        return math.hypot(sway_u, _THERMAL_U, self.calibration.scale_u_pct / 100)

    @property
    def simulated(self) -> bool:
        if self.host:
            return self.host.simulated
        source = self.file.camera.source if self.file.camera else "simulator"
        return source == "simulator" or isinstance(source, Path)

    @property
    def calibration_id(self) -> str | None:
        return self.calibrated.id if self.calibrated else None

    @cached_property
    def geometry(self) -> tuple[object, ...]:
        """The settings that determine how a frame's pins are measured, for equality tests."""
        return self.calibration_id, self.chain, self.file.chain.sway_mm, self.file.chain.run_px

    @cached_property
    def settings(self) -> Settings:
        """The flattened file, plus the calibration and weights IDs: a path's content can change."""
        ids = {
            "calibration": self.calibration_id,
            "weights": compute_weights_id(self.file.model.weights),
        }
        return flatten_settings(self.file) | ids

    def should_restart_worker(self, previous: "LineConfig") -> bool:
        """Returns whether a worker that runs with `previous` must restart to apply this config."""
        is_rendered = self.file.camera and self.file.camera.source == "simulator"
        tables = "camera", "model", "simulator", "surface"
        return (
            any(getattr(self.file, name) != getattr(previous.file, name) for name in tables)
            or self.settings["weights"] != previous.settings["weights"]
            or bool(is_rendered and self.chain != previous.chain)
        )

    def with_device(self, device: str | None) -> "LineConfig":
        """Returns a copy in which `device`, unless None, overrides model.device."""
        model = self.file.model.model_copy(update={"device": device or self.file.model.device})
        return replace(self, file=self.file.model_copy(update={"model": model}), device=device)

    @property
    def store_key(self) -> str:
        """The line's key in the store. Simulated and replayed results have a separate key."""
        return f"{self.id}/simulated" if self.simulated else self.id


def load_line(path: Path, changes: Changes | None = None) -> LineConfig:
    file = read_document(
        path, LineFile, lambda text: parse_toml(apply_changes(text, changes) if changes else text)
    )
    return LineConfig(path.stem, file, load_calibration(file.calibration.file), path.absolute())
