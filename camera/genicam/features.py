"""Reads and writes a camera's GenICam features under their standard or legacy names."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from genicam import genapi, gentl

from camera.errors import InputError

FeatureValue = bool | int | float | str
# The two libraries' exceptions have no common base class. Invalid UTF-8 raises ValueError.
DRIVER_ERRORS = gentl.GenericException, genapi.GenericException, OSError, ValueError

# Maps standard (SFNC 2) names to older cameras' names for the same feature in the same unit.
_LEGACY_NAMES = {
    "ExposureTime": ("ExposureTimeAbs",),
    "Gain": ("GainAbs",),
    "AcquisitionFrameRate": ("AcquisitionFrameRateAbs",),
    "AcquisitionFrameRateEnable": ("AcquisitionFrameRateEnabled",),
    "AcquisitionResultingFrameRate": ("ResultingFrameRate", "ResultingFrameRateAbs"),
}
_COMMAND_TIMEOUT_S = 1.0
_FLOAT_TOLERANCE = 0.01  # relative; cameras quantize times and gains


def get_driver_message(error: Exception) -> str:
    """Returns the error's message without the source location that the driver appends."""
    return str(error).split(" : ")[0]


@dataclass(frozen=True)
class _WrittenFeature:
    node: Any
    value: FeatureValue
    selectors: list[
        tuple[Any, FeatureValue]
    ]  # selector nodes, and their values when the feature was set


class Features:
    def __init__(self, node_map: Any) -> None:
        self._node_map = node_map
        self._written_features: list[_WrittenFeature] = []

    def find_node(self, name: str) -> Any:
        """Returns the feature's node, or None if this camera does not implement it.

        A node map describes a whole family of models, so it also has unimplemented nodes.
        """
        for candidate_name in name, *_LEGACY_NAMES.get(name, ()):
            with suppress(*DRIVER_ERRORS):
                if genapi.is_implemented(node := self._node_map.get_node(candidate_name)):
                    return node
        return None

    def get_value(self, name: str) -> Any:
        """Returns the feature's value, or None if it cannot be read."""
        with suppress(*DRIVER_ERRORS):
            if (node := self.find_node(name)) is not None:
                return node.get_value(False, True)  # unverified, and not from the cache
        return None

    def list_choices(self, name: str) -> tuple[str, ...]:
        """Returns the available entries of an enumeration, or () if there is no such feature."""
        with suppress(*DRIVER_ERRORS):
            return tuple(getattr(self.find_node(name), "symbolics", ()))
        return ()

    def try_set_value(self, name: str, value: FeatureValue) -> bool:
        """Sets an optional feature, and returns whether the camera accepted `value`."""
        with suppress(InputError):
            self._write_value(name, value)
            return True
        return False

    def set_value(self, name: str, value: FeatureValue, clamp: bool = False) -> None:
        """Sets a feature or executes a command. Raises `InputError` if the camera rejects it.

        A number is rounded to the feature's increment. If it is out of range, it is rejected, or
        with `clamp` replaced by the nearest limit.
        """
        node = self._write_value(name, value, clamp)
        if isinstance(node, genapi.ICommand):  # loading a user set is asynchronous
            deadline_s = time.monotonic() + _COMMAND_TIMEOUT_S
            while not node.is_done() and time.monotonic() < deadline_s:
                time.sleep(0.01)
        elif genapi.is_readable(node):
            selectors = filter(genapi.is_writable, node.node.selecting_features)
            self._written_features.append(
                _WrittenFeature(node, value, [(s, s.value) for s in selectors])
            )

    def find_mismatches(self) -> list[str]:
        """Reads back every feature passed to `set_value`, and describes each mismatch.

        Setting one feature can change another that was set earlier.
        """
        mismatches = []
        for written in self._written_features:
            if written.node.node.is_selector():
                continue
            name = written.node.node.name
            try:
                for selector, selector_value in written.selectors:
                    selector.value = selector_value
                actual = written.node.get_value(False, True)
            except DRIVER_ERRORS as error:
                mismatches.append(f"{name} cannot be read back: {get_driver_message(error)}")
                continue
            if isinstance(actual, float) and not isinstance(written.value, str):
                if not math.isclose(actual, written.value, rel_tol=_FLOAT_TOLERANCE, abs_tol=1e-3):
                    mismatches.append(f"{name} is {actual:g}, not {written.value:g}")
            elif actual != written.value:
                mismatches.append(f"{name} is {actual}, not {written.value}")
        return mismatches

    def _write_value(self, name: str, value: FeatureValue, clamp: bool = False) -> Any:
        if (node := self.find_node(name)) is None:
            raise InputError(f"the camera has no {name} to set to {value}")
        try:
            _check_value_type(node, value)
            if isinstance(node, genapi.ICommand):
                node.execute()
            # A locked feature that already has the requested value is not an error.
            elif genapi.is_writable(node) or self.get_value(name) != value:
                is_number = isinstance(node, genapi.IInteger | genapi.IFloat)
                node.value = (
                    self._find_nearest_value(node, float(value), clamp) if is_number else value
                )
        except DRIVER_ERRORS as error:
            raise InputError(
                f"the camera refuses {name} = {value}: {get_driver_message(error)}"
            ) from error
        return node

    def _find_nearest_value(self, node: Any, value: float, clamp: bool) -> float:
        """Returns the valid value of `node` that is nearest to `value`."""
        if not (clamp or node.min <= value <= node.max):
            raise ValueError(f"it takes {node.min:g} to {node.max:g}")
        value = min(max(value, node.min), node.max)
        if isinstance(node, genapi.IInteger):
            return int(_round_to_step(value, node.min, node.max, node.inc))
        # Basler's float features are multiples of an integer feature, which has the increment.
        raw_node = _get_alias(node) or self.find_node(node.node.name.removesuffix("Abs") + "Raw")
        if node.has_inc():
            step = node.inc
        elif (
            isinstance(raw_node, genapi.IInteger)
            and raw_node.inc > 1
            and raw_node.max > raw_node.min
        ):
            step = (node.max - node.min) * raw_node.inc / (raw_node.max - raw_node.min)
        else:
            return value
        return _round_to_step(value, node.min, node.max, step) if step else value


def _check_value_type(node: Any, value: FeatureValue) -> None:
    """Raises ValueError if `value` has the wrong type for `node`.

    The bindings would raise TypeError, or convert any string to true.
    """
    if isinstance(node, genapi.IInteger | genapi.IFloat):
        is_valid = type(value) in (int, float)
        expected = "a number"
    elif isinstance(node, genapi.IBoolean):
        is_valid = isinstance(value, bool)
        expected = "true or false"
    elif isinstance(node, genapi.ICommand):
        is_valid = value is True
        expected = "true, since it is a command"
    elif isinstance(node, genapi.IEnumeration):
        is_valid = value in node.symbolics
        expected = f"one of {', '.join(node.symbolics)}"
    elif isinstance(node, genapi.IString):
        is_valid = isinstance(value, str)
        expected = "text"
    else:
        is_valid = False
        expected = "no value"
    if not is_valid:
        raise ValueError(f"it takes {expected}")


def _get_alias(node: Any) -> Any:
    with suppress(genapi.LogicalErrorException):
        return node.node.alias
    return None


def _round_to_step(value: float, minimum: float, maximum: float, step: float) -> float:
    return minimum + step * min(round((value - minimum) / step), (maximum - minimum) // step)
