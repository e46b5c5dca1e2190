"""Finds GenTL producers and enumerates their cameras."""

import functools
import logging
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from camera.errors import InputError
from camera.genicam.features import DRIVER_ERRORS, get_driver_message


def find_producers(configured_path: Path | None) -> list[Path]:
    """Returns `[configured_path]`, or if that is None, all producers in GENICAM_GENTL64_PATH."""
    if configured_path:
        if not configured_path.is_file():
            raise InputError(f"the GenTL producer {configured_path} does not exist")
        return [configured_path]
    directories = [
        Path(name) for name in os.environ.get("GENICAM_GENTL64_PATH", "").split(os.pathsep) if name
    ]
    if files := sorted({file for directory in directories for file in directory.glob("*.cti")}):
        return files
    raise InputError(
        "no GenTL producer (.cti) found: install the camera maker's, then set camera.producer "
        "in the line's file or GENICAM_GENTL64_PATH"
    )


@dataclass(frozen=True)
class DiscoveredCamera:
    serial: str
    model: str
    transport: str  # GenTL transport layer type, such as "GEV" or "U3V"
    producer: Path


class CameraDiscovery:
    """Enumerates the cameras of the producers in `files`, which stay loaded until `close`.

    Each producer has its own `Harvester`, because a `Harvester` stops at its first error.
    """

    def __init__(self, files: list[Path]) -> None:
        self.load_errors: list[str] = []  # one message for each producer that cannot be loaded
        self._files = files
        self._resources = ExitStack()
        self._openers: dict[DiscoveredCamera, functools.partial[Any]] = {}
        for file in files:
            try:
                self._enumerate_cameras(file)
            except DRIVER_ERRORS as error:
                self.load_errors.append(f"{file} cannot be loaded: {get_driver_message(error)}")

    @property
    def cameras(self) -> list[DiscoveredCamera]:
        return list(self._openers)

    def open_camera(self, serial: str | None) -> Any:
        """Returns an `ImageAcquirer` for the camera with `serial`, or if that is None, for the only
        camera."""
        serials = list(dict.fromkeys(camera.serial for camera in self.cameras))
        if not serials:
            message = f"no camera found through {', '.join(map(str, self._files))}"
        elif serial is None and len(serials) > 1:
            message = f"several cameras found: set camera.serial to one of {', '.join(serials)}"
        elif serial is not None and serial not in serials:
            message = f"no camera has the serial {serial}; found {', '.join(serials)}"
        else:
            *other_openers, last_opener = (
                opener
                for camera, opener in self._openers.items()
                if serial in (None, camera.serial)
            )
            # A producer may list another vendor's camera but fail to open it.
            for opener in other_openers:
                with suppress(*DRIVER_ERRORS):
                    return opener()
            return last_opener()
        raise InputError("; ".join([message, *self.load_errors]))

    def close(self) -> None:
        with suppress(*DRIVER_ERRORS):
            self._resources.close()

    def _enumerate_cameras(self, file: Path) -> None:
        harvester = self._resources.enter_context(import_harvesters().Harvester())
        harvester.add_file(str(file), check_existence=True, check_validity=True)
        harvester.update()
        for index, device in enumerate(harvester.device_info_list):
            properties = (
                device.property_dict[key] or "" for key in ("serial_number", "model", "tl_type")
            )
            serial, model, transport = properties
            camera = DiscoveredCamera(serial, model, transport, file)
            self._openers.setdefault(camera, functools.partial(harvester.create, index))


@functools.cache
def import_harvesters() -> Any:
    """Imports and patches `harvesters.core`. The import is deferred because it changes the warning
    filters.

    harvesters loads the node maps of the system, interface, device and stream as well as the
    camera's, and fails if any is invalid. The patch substitutes an empty node map for those four.
    """
    from harvesters import core

    logging.getLogger("harvesters").setLevel(logging.CRITICAL)
    create_node_map = core.Module._create_node_map

    def create_node_map_or_empty(module: Any, **options: Any) -> Any:
        try:
            return create_node_map(module, **options)
        except Exception:
            if isinstance(module, core.RemoteDevice):
                raise
            return core.NodeMap()

    core.Module._create_node_map = create_node_map_or_empty
    return core
