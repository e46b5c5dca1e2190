"""Loads the lines of a service, and checks what serving them needs beyond a valid file."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from service.config.editing import Changes
from service.config.line import LineConfig, load_line
from service.errors import SetupError


def load_served_lines(paths: list[Path]) -> list[LineConfig]:
    lines = [_check_servable(load_line(path)) for path in paths]
    for line in lines:
        if [other.id for other in lines].count(line.id) > 1:
            raise SetupError(f"two lines are named {line.id!r}: rename one of the files")
    lines_by_id = {line.id: line for line in lines}
    for line in lines:
        host_id = _get_host_id(line)
        if host_id and (host_id not in lines_by_id or _get_host_id(lines_by_id[host_id])):
            raise SetupError(
                f"{line.path} shares the camera of {host_id}: serve that line too, with a camera"
            )
    return [replace(line, host=lines_by_id.get(_get_host_id(line) or "")) for line in lines]


def reload_line(line: LineConfig, changes: Changes) -> LineConfig:
    """Returns the config of the files' current content with `changes`, which are not saved."""
    assert line.path, "a served line comes from a file"
    reloaded = _check_servable(load_line(line.path, changes))
    if _get_host_id(reloaded) != _get_host_id(line):
        raise SetupError("to share a camera with a twin, or to stop that, restart the service")
    return replace(reloaded, host=line.host).with_device(line.device)


def require_twin(line: LineConfig, served: Collection[str]) -> None:
    if (twin := line.file.twin) and (twin.line == line.id or twin.line not in served):
        raise SetupError(
            f"{line.path}: twin.line {twin.line!r} must be another line of this service"
        )


def _get_host_id(line: LineConfig) -> str | None:
    shares_camera = line.file.camera and line.file.camera.source == "twin"
    return line.file.twin.line if shares_camera and line.file.twin else None


def _check_servable(line: LineConfig) -> LineConfig:
    if line.file.camera is None:
        raise SetupError(f"{line.path}: camera.source is missing, and `serve` needs it")
    if line.file.camera.source == "twin" and not line.file.twin:
        raise SetupError(f'{line.path}: camera.source "twin" needs twin.line')
    region = line.file.camera.region
    if region and line.calibrated and tuple(region[2:]) != line.calibration.image_size:
        width, height = line.calibration.image_size
        raise SetupError(
            f"{line.path}: camera.region is {region[2]} x {region[3]}, "
            f"but the calibration is for {width} x {height}"
        )
    if not re.fullmatch(r"\w[\w .-]{0,63}", line.id):
        raise SetupError(
            f"{line.path}: a line is named by its file; use up to 64 letters, digits, - and _"
        )
    return line
