"""Parses the numbers and dates in a spreadsheet's cells. Each parser raises `ValueError`."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple

from dateutil import parser

from service.config.units import parse_length_mm

DateOrder = Literal["dmy", "mdy"]
_EMPTY_MARKS = {"", "-", "--", "?", "n/a", "na", "n.a.", "null", "none", "nan"}
_NUMBER = re.compile(
    r"([-+]?) ?(?:(?:(\d+)[- ])?(\d+/[1-9]\d*)|(\d[\d.,' ]*?|[.,]\d+)(e[-+]?\d\d?)?) ?([a-z%\"']*)\.?"
)
_NUMERIC_DATE = re.compile(r"(\d{1,2}) ?([-/. ]) ?(\d{1,2}) ?\2 ?(\d{4}|\d\d)(?![\d:])(.*)")
_SERIAL_EPOCH = date(1899, 12, 30)  # of spreadsheets' day numbers
_SERIAL_RANGE = 20_000, 80_000
_MID_MONTH = 15  # the day of a date that names only a month
_DASHES = dict.fromkeys(map(ord, "\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}"), "-")
_QUOTES = {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x2033: '"', 0x2044: "/"}


class AmbiguousDateError(ValueError):
    pass


class Quantity(NamedTuple):
    values: tuple[float, ...]  # the decimal reading, then for `1,234` also that with thousands
    unit: str


@lru_cache(maxsize=4096)
def clean_text(cell: str) -> str:
    """Returns `cell` without invisible characters, and with single spaces."""
    if not (cell.isascii() and cell.isprintable()):
        cell = "".join(
            character
            for character in unicodedata.normalize("NFC", " ".join(cell.split()))
            if unicodedata.category(character) not in ("Cc", "Cf")
        )
    return " ".join(cell.split())


def is_empty(text: str) -> bool:
    return text.casefold() in _EMPTY_MARKS


def fold_text(text: str) -> str:
    """Returns `text` in lower case, with ASCII in place of typographic forms."""
    if not text.isascii():
        text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text).translate(_DASHES | _QUOTES)
        text = unicodedata.normalize("NFKC", text).translate(_QUOTES)
    return text.casefold()


def parse_quantity(text: str) -> Quantity:
    # An accounting format writes a negative number as (1) or 1-.
    signed = re.sub(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2", fold_text(text))
    if not (match := _NUMBER.fullmatch(signed)):
        raise ValueError(f"{text[:40]!r} is not a number")
    sign, whole, fraction, digits, exponent, unit = match.groups()
    if fraction:
        values = [int(whole or 0) + float(Fraction(fraction))]
    elif not (values := [float(number + (exponent or "")) for number in _read_digits(digits)]):
        raise ValueError(f"{text[:40]!r} is not a number")
    return Quantity(tuple(-value if sign == "-" else value for value in values), unit)


def _read_digits(digits: str) -> list[str]:
    """Returns the ways to read `digits`, with a decimal point and no separator of thousands."""
    readings = []
    if re.fullmatch(r"\d*[.,]?\d*", digits):
        readings.append(digits.replace(",", "."))
    grouped = re.fullmatch(r"([1-9]\d{0,2}([.,' ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d*))?", digits)
    if grouped:
        readings.append(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return readings


@lru_cache(maxsize=256)
def parse_count(text: str) -> int:
    values, _ = parse_quantity(text)
    counts = [int(value) for value in values if value.is_integer() and value > 0]
    if not counts:
        raise ValueError(f"{text[:40]!r} is not a whole number above 0")
    return counts[0]


@lru_cache(maxsize=256)
def get_unit_mm(unit: str) -> float:
    try:
        return parse_length_mm("1" + unit.replace("''", '"'))
    except ValueError:
        raise ValueError(f"{unit!r} is not a unit of length") from None


def find_date_order(texts: Iterable[str]) -> DateOrder | None:
    """Returns the order of day and month if some dates show it, and none contradicts it."""
    orders = set[DateOrder]()
    for text in set(texts):
        if match := _match_numeric_date(text):
            first, second = int(match[1]), int(match[3])
            if first <= 12 < second <= 31:
                orders.add("mdy")
            elif second <= 12 < first <= 31:
                orders.add("dmy")
    return orders.pop() if len(orders) == 1 else None


def _match_numeric_date(text: str) -> re.Match[str] | None:
    return _NUMERIC_DATE.fullmatch(
        re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* ", "", fold_text(text))
    )


@lru_cache(maxsize=2**14)
def parse_date(text: str, order: DateOrder | None) -> date:
    """Raises `AmbiguousDateError` if `text` needs `order`, and that is None."""
    folded = fold_text(text)
    match = _match_numeric_date(text)
    if match and order is None and 0 < int(match[1]) <= 12 >= int(match[3]) != int(match[1]):
        raise AmbiguousDateError(f"in {text!r} either number could be the month")
    with suppress(ValueError, OverflowError, OSError):
        if match:
            day, month, year = int(match[1]), int(match[3]), int(match[4])
            if month > 12 or (order == "mdy" and day <= 12):
                day, month = month, day
            return date(year + (0 if year > 99 else 1900 if year >= 80 else 2000), month, day)
        if re.fullmatch(r"\d{5}([.,]\d+)?", folded):
            if _SERIAL_RANGE[0] < (serial := int(folded[:5])) < _SERIAL_RANGE[1]:
                return _SERIAL_EPOCH + timedelta(serial)
        elif re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", folded):
            return datetime.fromtimestamp(int(folded[:10]), UTC).date()
        else:
            return _parse_spelled_date(re.sub(r"[年月]", "-", folded).replace("日", " "))
    raise ValueError(f"{text[:40]!r} is not a date")


def _parse_spelled_date(text: str) -> date:
    """Parses a date that begins with its year or spells its month. Only its day may be missing."""
    if match := re.fullmatch(
        r"([a-z]{3,9})\.?[- ']+(\d\d)", text
    ):  # `Mar-24` is a spreadsheet's month
        text = f"{match[1]} 20{match[2]}" if "-" in text or "'" in text else ""
    first, second = (
        parser.parse(
            text, default=datetime(year, month, _MID_MONTH, tzinfo=UTC), ignoretz=True
        ).date()
        for year, month in ((2000, 1), (2004, 3))
    )
    if first != second:
        raise ValueError("the year or the month is missing")
    return first
