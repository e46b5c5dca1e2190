"""Recognizes the columns of a table of readings by their headings."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from service.maintenance.importing.cells import AmbiguousDateError, fold_text, parse_date

Role = Literal[
    "asset",
    "name",
    "chain",
    "pitch",
    "links",
    "limit",
    "installed",
    "date",
    "length",
    "nominal",
    "pitches",
    "elongation",
    "dated",  # its heading is the date of its readings
    "u",
    "unit",
    "position",
    "comment",
]
VALUE_ROLES: tuple[Role, ...] = "length", "elongation", "dated"
_NUMBER_SUFFIX = r"( ?(no|nr|num|number|id|code|tag|ref))?"
# The first pattern that is found in a heading decides. Among assets, the earlier one is preferred.
_HEADINGS: list[tuple[Role | None, str]] = [
    (None, r"\b(by|next|due|previous|prior|rate|per|hours|temp\w*|remaining|change)\b"),
    ("installed", r"\b(install\w*|fitted|commissioned|replaced|einbau\w*)\b"),
    ("date", r"\b(date|datum|fecha|data|day|when|timestamp|datetime|month)\b|datum|\b(on|at)$"),
    ("limit", r"\b(limit|max|maximum|allow\w+|grenz\w+)\b"),
    ("u", r"^(u|uncertainty|tolerance|accuracy|plusminus)\b"),
    ("unit", r"^(units?|uom|einheit)$"),
    (
        "nominal",
        r"\b(nominal|new|original|reference|base|soll)\b.*\blength|soll(lange|mass)|^nominal$",
    ),
    (
        "elongation",
        r"\b(elongation|wear|stretch|extension|growth|langung|allongement|verschleiss)\b",
    ),
    ("links", r"^(total|chain) (links|pitches)$|^links (total|in chain)$"),
    (
        "pitches",
        r"^((no|number|count|n|num)( of)? )?(pitches|teilungen)( \w+)?$|^(n|over|pitch count)$",
    ),
    (
        "pitches",
        r"^((no|number) of )?(links|pitches) (measured|spanned)$|^measured (over|links|pitches)$",
    ),
    ("pitches", r"^(span|over) (links|pitches)$"),
    ("links", r"^((no|number|count|n|num)( of)? )?(links|glieder)$|^link count$"),
    ("pitch", r"^((nominal|chain) )?(pitch|teilung|pas|paso)$"),
    (None, r"^(total|chain|overall) length$"),
    (
        "length",
        r"\b(length|measured|measurement|reading|caliper|calliper|span|value|distance)\b|lange|messwert|longueur",
    ),
    ("chain", r"\b(type|size|designation|standard|model|spec|typ|kettentyp)\b"),
    ("asset", rf"^(asset|anlage|equipment|tag|functional location){_NUMBER_SUFFIX}$"),
    ("asset", r"^(chain|kette|conveyor|machine|line) ?(no|nr|num|number|id|code|tag|ref)$"),
    ("asset", r"^(conveyor|machine|drive|forderer|line)( name)?$"),
    ("asset", r"^(chain|kette|chaine|cadena)( name)?$"),
    ("asset", r"^id$"),
    ("position", r"\b(position|section|point|strand|side|spot|messstelle)\b"),
    ("name", r"\b(name|description|location|area|bezeichnung)\b"),
    ("comment", r"\b(comments?|notes?|remarks?|bemerkung\w*)\b"),
]
_UNIT = re.compile(r"%|\"|\b(mm|cm|inch(es)?|pct|percent(age)?|ft)\b|\b(in|m)\b(?= ?[)\]]|$)")
_SPAN = re.compile(
    r"\b(?:(?:over|across|of) )?(\d+) ?(?:pitch(?:es)?|links?|teilungen|p)\b|\bover (\d+)"
)
_MAX_HEADING_LENGTH = 80


@dataclass(frozen=True)
class Column:
    index: int
    heading: str
    role: Role
    rank: int = 0  # of the pattern that matched
    unit: str = ""  # `%` or a unit of length
    pitches: int | None = None  # as in `Length over 12 pitches`


def find_columns(headings: list[str]) -> list[Column]:
    """Returns the recognized columns, or none if `headings` cannot be a table's header."""
    found = [column for item in enumerate(headings) if (column := _recognize_heading(*item))]
    has_date = any(column.role == "date" for column in found)
    found = [column for column in found if not (has_date and column.role == "dated")]
    assets = sorted((column for column in found if column.role == "asset"), key=lambda c: c.rank)
    columns = assets[:1] + [column for column in found if column.role != "asset"]
    for column in assets[1:]:
        if fold_text(column.heading).strip() != "id":
            is_chain = fold_text(column.heading).startswith(("chain", "kette"))
            columns.append(replace(column, role="chain" if is_chain else "name"))
    roles = {column.role for column in columns}
    has_readings = {"asset", "dated"} <= roles or (has_date and roles & {*VALUE_ROLES})
    is_chain_list = "asset" in roles and roles & {"chain", "pitch"}
    return columns if has_readings or is_chain_list else []


def is_units_row(cells: list[str]) -> bool:
    """Returns whether `cells` only continue the header above them with units, such as `(mm)`."""
    texts = (fold_text(cell).strip("()[] ") for cell in cells if cell)
    return any(cells) and all(_UNIT.fullmatch(text) or text in ("", "-") for text in texts)


def _recognize_heading(index: int, heading: str) -> Column | None:
    if not heading or len(heading) > _MAX_HEADING_LENGTH:
        return None
    text = fold_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)).replace("_", " ")
    text = re.sub(r"±|\+/-", "plusminus ", text).replace("#", " no ")
    text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().strip()
    unit = match[0] if (match := _UNIT.search(text)) else ""
    unit = "%" if unit.startswith("p") else unit
    span = _SPAN.search(text)
    words = " ".join(re.findall(r"[a-z0-9]+", _SPAN.sub(" ", _UNIT.sub(" ", text))))
    words = words.removesuffix(" in")
    pitches = int(span[1] or span[2]) if span else None
    for rank, (role, pattern) in enumerate(_HEADINGS):
        if re.search(pattern, words):
            role = "elongation" if role == "length" and unit == "%" else role
            return role and Column(index, heading, role, rank, unit, pitches)
    if not words and (unit or pitches):
        return Column(index, heading, "elongation" if unit == "%" else "length", 0, unit, pitches)
    with suppress(ValueError):
        with suppress(AmbiguousDateError):
            if heading.isdigit():  # more likely a number than a date
                return None
            parse_date(heading, None)
        return Column(index, heading, "dated")
    return None
