"""Parses and formats numbers, lengths and speeds: `25.4`, `25,4`, `1in`, `1-1/4"`, `60ft/min`."""

import re
from fractions import Fraction
from typing import Literal

Units = Literal["metric", "inch"]
MM_PER_INCH = 25.4
_METRIC_UNITS = {"mm": 1, "cm": 10, "m": 1000}
_INCH_UNITS = dict.fromkeys(("in", "inch", "inches", '"', "″", "”"), MM_PER_INCH)
_FOOT_UNITS = dict.fromkeys(("ft", "foot", "feet"), 12 * MM_PER_INCH)
_MM_PER_UNIT: dict[str, float] = {**_METRIC_UNITS, **_INCH_UNITS, **_FOOT_UNITS}
_MM_S_PER_UNIT = {
    f"{length}/{time}": mm / seconds
    for length, mm in _MM_PER_UNIT.items()
    for time, seconds in (("s", 1), ("sec", 1), ("min", 60))
} | {"fpm": 12 * MM_PER_INCH / 60, "km/h": 1e6 / 3600}
_QUANTITY = re.compile(
    r"(?:(\d{1,6})[- ](?=\d+/))?(\d{1,6}/[1-9]\d{0,3}|\d{0,9}[.,]?\d{1,20}) ?(\D*)"
)
_NUMBER = re.compile(r"[-+]?\d{0,9}[.,]?\d{1,20}")
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # it could separate thousands


def parse_number(text: str) -> float:
    """Parses a number with a decimal point or a decimal comma."""
    if not _NUMBER.fullmatch(digits := text.strip()):
        raise ValueError(f"{text[:40]!r} is not a number")
    return float(_replace_comma(digits))


def parse_length_mm(text: str) -> float:
    """Returns the length in mm. A number without a unit is taken as mm."""
    return _parse_quantity(text, _MM_PER_UNIT, "a length such as 25.4mm, 1in or 5/8in")


def parse_speed_mm_s(text: str) -> float:
    """Returns the speed in mm/s. A number without a unit is taken as mm/s."""
    return _parse_quantity(text, _MM_S_PER_UNIT, "a speed such as 300mm/s, 18m/min or 60ft/min")


def format_length(mm: float, units: Units, digits: int = 2) -> str:
    """Formats `mm` in `units`, with `digits` decimals for mm and one more for inches."""
    return f"{mm:.{digits}f} mm" if units == "metric" else f"{mm / MM_PER_INCH:.{digits + 1}f} in"


def _parse_quantity(text: str, factors: dict[str, float], expected: str) -> float:
    match = _QUANTITY.fullmatch(" ".join(text.lower().split()))
    integer_part, number, unit = match.groups() if match else ("", "", "")
    unit = unit.replace(" ", "")
    # A fraction without a unit is rejected: it probably means inches, not millimetres.
    if not match or (unit not in factors and (unit or "/" in number)):
        raise ValueError(f"{text[:40]!r} is not {expected}")
    value = int(integer_part or 0) + Fraction(_replace_comma(number))
    return round(float(value) * factors.get(unit, 1), 9)


def _replace_comma(digits: str) -> str:
    decimal = digits.replace(",", ".")
    if _AMBIGUOUS_COMMA.fullmatch(digits):
        raise ValueError(f"{digits} is ambiguous: write {decimal} or {digits.replace(',', '')}")
    return decimal
