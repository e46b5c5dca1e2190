"""Looks up a chain's dimensions by its standard designation.

Sizes are from ASME B29.1 (ANSI roller chain), ASME B29.100 and ISO 1275 (double pitch), ISO 606
(series A, B and C), ISO 1977 (series M), DIN 8165 (series FV) and ASME B29.200 (welded mill chain).
"""

import re
from dataclasses import dataclass

from service.config.chain import ChainKind
from service.config.units import MM_PER_INCH

# Pin diameters in mm. An ANSI number, without its last digit, is the pitch in eighths of an inch.
_ANSI_PIN_MM = {25: 2.31, 35: 3.58, 40: 3.98, 41: 3.60, 50: 5.09, 60: 5.96, 80: 7.94, 100: 9.54}
_ANSI_PIN_MM |= {120: 11.11, 140: 12.71, 160: 14.29, 180: 17.46, 200: 19.85, 240: 23.81}
# An ISO number is the pitch in sixteenths of an inch, except for two metric sizes.
_ISO_B_PIN_MM = {4: 1.85, 5: 2.31, 6: 3.28, 8: 4.45, 10: 5.08, 12: 5.72, 16: 8.28, 20: 10.19}
_ISO_B_PIN_MM |= {24: 14.63, 28: 15.90, 32: 17.81, 40: 22.89, 48: 29.24, 56: 34.32, 64: 39.40}
_ISO_B_PIN_MM |= {72: 44.48}
_ISO_METRIC_PITCH_MM = {4: 6.0, 5: 8.0}
_ISO_TO_ANSI_NUMBER = {"04C": 25, "06C": 35, "085": 41}
# The number of an M or FV chain is its breaking load in kN. Each is made in many pitches.
_ISO_M_PIN_MM = {20: 6.0, 28: 7.0, 40: 8.5, 56: 10.0, 80: 12.0, 112: 15.0, 160: 18.0, 224: 21.0}
_ISO_M_PIN_MM |= {315: 25.0, 450: 30.0, 630: 36.0, 900: 44.0}
_DIN_FV_PIN_MM = {40: 10.0, 63: 12.0, 90: 14.0, 112: 16.0, 140: 18.0, 180: 20.0, 250: 26.0}
_DIN_FV_PIN_MM |= {315: 30.0, 400: 32.0, 500: 36.0, 630: 42.0}
_CONVEYOR_PIN_MM = {"M": _ISO_M_PIN_MM, "FV": _DIN_FV_PIN_MM}
# The pitch and the pin diameter of welded mill chain, in inches.
_WELDED_SIZES_IN = {78: (2.609, 0.5), 82: (3.075, 0.5625), 106: (6.0, 0.75), 110: (6.0, 0.75)}
_WELDED_SIZES_IN |= {111: (4.76, 0.75), 124: (4.0, 0.75), 132: (6.05, 1.0), 150: (6.05, 1.0)}
_STRAND_SUFFIX = r"(?:-[1-8])?"
_PITCH_TOLERANCE = 0.0006  # relative; it allows a pitch that is rounded to 0.01 mm
EXAMPLE_CHAIN_NAMES = "ANSI 80", "16B-1", "C2080H", "M112-100", "WH124", "bicycle"


@dataclass(frozen=True)
class NamedChain:
    """A chain's nominal size. The limits are manufacturers' recommendations, not part of a standard."""

    pitch_mm: float
    pin_diameter_mm: float | None = None
    warning_pct: float = 1.5
    alarm_pct: float = 2.0
    kind: ChainKind = "roller"


def resolve_chain(name: str | None, pitch_mm: float | None = None) -> NamedChain:
    """Returns the chain for `name`, `pitch_mm` or both. Raises ValueError if they disagree."""
    if name is None:
        if pitch_mm is None:
            raise ValueError("give the chain's name or its pitch")
        return NamedChain(pitch_mm)
    code = re.sub(r"[\s#_]", "", name.upper()).replace("\N{EN DASH}", "-")
    code = re.sub(r"^(ANSI|ASME|ASA|ISO|DIN|BS|RS|NO\.?)+-?", "", code)
    if (chain := _find_chain(code, pitch_mm)) is None:
        raise ValueError(
            f"no chain is known as {name[:40]!r}: write it like {', '.join(EXAMPLE_CHAIN_NAMES)}, "
            "or give only its pitch"
        )
    if pitch_mm is not None and abs(pitch_mm / chain.pitch_mm - 1) > _PITCH_TOLERANCE:
        raise ValueError(f"{name} has a pitch of {chain.pitch_mm:g} mm, not {pitch_mm:g} mm")
    return chain


def _to_mm(numerator: float, denominator: int = 1) -> float:
    """Converts a fraction of an inch to millimetres."""
    return round(numerator * MM_PER_INCH / denominator, 4)


def _find_chain(code: str, pitch_mm: float | None) -> NamedChain | None:
    if code in ("BICYCLE", "BIKE"):
        return NamedChain(12.7, 3.7, warning_pct=0.5, alarm_pct=0.75)
    if match := re.fullmatch(rf"(0[46]C|\d{{2,3}})H?{_STRAND_SUFFIX}", code):  # ANSI
        number = _ISO_TO_ANSI_NUMBER.get(match[1]) or int(match[1])
        pin_mm = _ANSI_PIN_MM.get(number)
        return NamedChain(_to_mm(number // 10, 8), pin_mm) if pin_mm else None
    if match := re.fullmatch(r"[AC]?2(\d\d)[02]H?", code):  # double pitch; a final 2: large rollers
        pin_mm = _ANSI_PIN_MM.get(10 * (number := int(match[1])))
        return NamedChain(_to_mm(number, 4), pin_mm) if pin_mm else None
    if match := re.fullmatch(rf"(\d\d?)([AB])H?{_STRAND_SUFFIX}", code):  # ISO 606
        pin_mm = _find_iso_pin_mm(number := int(match[1]), match[2])
        iso_pitch_mm = _ISO_METRIC_PITCH_MM.get(number, _to_mm(number, 16))
        return NamedChain(iso_pitch_mm, pin_mm) if pin_mm else None
    if match := re.fullmatch(
        r"C?2(08|[1-3]\d)([AB])H?L?(?:-1)?", code
    ):  # ISO 1275; L: large rollers
        pin_mm = _find_iso_pin_mm(number := int(match[1]), match[2])
        return NamedChain(_to_mm(number, 8), pin_mm) if pin_mm else None
    if match := re.fullmatch(r"W[HR]?-?(\d{2,3})", code):  # the letter is the heat treatment
        size_in = _WELDED_SIZES_IN.get(int(match[1]))
        return (
            NamedChain(_to_mm(size_in[0]), _to_mm(size_in[1]), kind="offset") if size_in else None
        )
    match = re.fullmatch(r"(M|FV)(\d{2,3})(?:-?[A-Z]?[-X/]?(?<!\d)(\d{2,4}))?", code)
    if match and (pin_mm := _CONVEYOR_PIN_MM[match[1]].get(int(match[2]))):
        if (pitch_mm := float(match[3]) if match[3] else pitch_mm) is None:
            raise ValueError(f"{code} is made in many pitches: write it like {code}-100")
        return NamedChain(pitch_mm, pin_mm)
    return None


def _find_iso_pin_mm(number: int, series: str) -> float | None:
    if series == "B":
        return _ISO_B_PIN_MM.get(number)
    return _ANSI_PIN_MM.get(5 * number) if number % 2 == 0 else None
