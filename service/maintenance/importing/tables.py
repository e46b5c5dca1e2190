"""Reads the chains and readings in a workbook's rows, and explains each row that it cannot use."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise, zip_longest
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from service.config.asset import MAX_TEXT_LENGTH, Asset, get_asset_key
from service.config.units import MM_PER_INCH
from service.errors import InputError
from service.maintenance.importing.cells import (
    AmbiguousDateError,
    DateOrder,
    clean_text,
    find_date_order,
    get_unit_mm,
    is_empty,
    parse_count,
    parse_date,
    parse_quantity,
)
from service.maintenance.importing.columns import (
    VALUE_ROLES,
    Column,
    Role,
    find_columns,
    is_units_row,
)
from service.maintenance.readings import (
    CaliperInput,
    Entry,
    NewChainInput,
    is_plausible_elongation,
    validate_date,
)

PercentScale = Literal["percent", "fraction"]
MAX_HEADER_ROW = 50
_MAX_INCH_PITCH = 5.0  # a pitch without a unit that is below this is in inches
_MAX_FRACTION = 0.05  # if no elongation in a column is above this, it may hold fractions of 1
_PITCH_TOLERANCE = 0.002  # relative; it allows a rounded pitch


class Sheet(NamedTuple):
    name: str  # empty for a CSV file
    rows: list[list[str]]


class ImportOptions(NamedTuple):
    today: date
    asset: str | None = None  # of the readings in a table without that column
    date_order: DateOrder | None = None
    percent_scale: PercentScale | None = None


class RowProblem(BaseModel):
    sheet: str
    row: int = Field(description="As a spreadsheet numbers it.")
    reason: str


class Question(BaseModel):
    parameter: Literal["date_order", "percent_scale"]
    text: str
    choices: dict[str, str] = Field(description="Each value of the parameter, with its meaning.")


class ParsedEntry(NamedTuple):
    sheet: str
    row: int
    asset_key: str
    entry: Entry


@dataclass
class ParsedWorkbook:
    new_assets: dict[str, Asset] = field(default_factory=dict)  # by key
    entries: list[ParsedEntry] = field(default_factory=list)
    problems: list[RowProblem] = field(default_factory=list)
    questions: dict[str, Question] = field(default_factory=dict)  # by parameter
    columns: dict[str, Role | None] = field(default_factory=dict)  # by heading; None is ignored


class _Row(NamedTuple):
    sheet: str
    number: int
    cells: list[str]
    columns: dict[Role, list[Column]]

    def get_cell(self, column: Column) -> str:
        cell = self.cells[column.index] if column.index < len(self.cells) else ""
        return "" if is_empty(cell) else cell

    def get_text(self, role: Role) -> str:
        return self.get_cell(self.columns[role][0]) if role in self.columns else ""


def parse_workbook(
    sheets: Iterable[Sheet], known: Mapping[str, Asset], options: ImportOptions
) -> ParsedWorkbook:
    """`known` has the register's chains by key. Raises `InputError` if no sheet has a table."""
    result = ParsedWorkbook()
    rows = [row for sheet in sheets for row in _list_rows(sheet, result)]
    if not result.columns:
        raise InputError(
            f"no header was found in the first {MAX_HEADER_ROW} rows: a table needs a column named "
            "Date, and one named Length or Elongation; a list of chains needs Asset, and Chain or Pitch"
        )
    _WorkbookParser(result, known, options, rows).parse_rows()
    result.problems.sort(key=lambda problem: (problem.sheet, problem.row))
    return result


def _list_rows(sheet: Sheet, result: ParsedWorkbook) -> Iterator[_Row]:
    """Yields the rows below the header. A sheet may hold several tables."""
    columns = dict[Role, list[Column]]()
    headings = list[str]()
    for number, raw_cells in enumerate(sheet.rows, 1):
        cells = [clean_text(cell) for cell in raw_cells]
        if not columns and number > MAX_HEADER_ROW:
            break
        # A row of readings has a cell that begins with a digit, which spares most rows the search.
        if columns and is_units_row(cells):
            cells = [" ".join(pair).strip() for pair in zip_longest(headings, cells, fillvalue="")]
        may_be_header = not columns or not any(cell[:1].isdigit() for cell in raw_cells)
        if may_be_header and (found := find_columns(cells)):
            headings = cells
            columns = {}
            for column in found:
                columns.setdefault(column.role, []).append(column)
            result.columns |= dict.fromkeys(filter(None, cells))
            result.columns |= {column.heading: column.role for column in found}
        elif columns and any(cells):
            yield _Row(sheet.name, number, cells, columns)
    if not columns and sheet.name and any(map(any, sheet.rows)):
        reason = "this sheet is skipped: no header was found in it"
        result.problems.append(RowProblem(sheet=sheet.name, row=1, reason=reason))


def _describe_error(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    details = error.errors()[0]
    return ": ".join([*map(str, details["loc"]), details["msg"].removeprefix("Value error, ")])


class _WorkbookParser:
    def __init__(
        self,
        result: ParsedWorkbook,
        known: Mapping[str, Asset],
        options: ImportOptions,
        rows: list[_Row],
    ) -> None:
        self._result = result
        self._assets = dict(known)
        self._options = options
        self._rows = rows
        dates = [row.get_text(role) for row in rows for role in ("date", "installed")]
        dates += [heading for heading, role in result.columns.items() if role == "dated"]
        self._date_order = options.date_order or find_date_order(dates)
        self._described = dict[tuple[str, ...], Asset | str]()  # a description, or its error
        self._fraction_columns = self._find_fraction_columns()

    def parse_rows(self) -> None:
        names = self._list_asset_names()
        errors = dict[int, str]()
        # A chain's size may be given on any of its rows, or on another sheet.
        for index, (row, name) in enumerate(zip(self._rows, names, strict=True)):
            try:
                self._register_asset(row, name)
            except ValueError as error:
                errors[index] = _describe_error(error)
        for index, (row, name) in enumerate(zip(self._rows, names, strict=True)):
            try:
                self._result.entries += [] if index in errors else self._parse_row(row, name)
            except ValueError as error:
                errors[index] = _describe_error(error)
            if index in errors:
                problem = RowProblem(sheet=row.sheet, row=row.number, reason=errors[index])
                self._result.problems.append(problem)

    def _list_asset_names(self) -> list[str]:
        """An empty cell continues the asset above, if no asset is ever written twice in a row."""
        names = [row.get_text("asset") for row in self._rows]
        is_grouped = not any(name and name == following for name, following in pairwise(names))
        for index, row in enumerate(self._rows):
            if "asset" not in row.columns:
                is_known = get_asset_key(row.sheet) in self._assets
                names[index] = row.sheet if is_known else self._options.asset or ""
            elif not names[index] and is_grouped and index:
                previous = self._rows[index - 1]
                is_below = previous.columns is row.columns and previous.number == row.number - 1
                is_described = (
                    row.get_text("chain") or row.get_text("pitch") or row.get_text("name")
                )
                names[index] = names[index - 1] if is_below and not is_described else ""
        return names

    def _find_fraction_columns(self) -> set[Column]:
        """Returns the columns of elongations that are all so small that they may be fractions."""
        cells = defaultdict[Column, set[str]](set)
        for row in self._rows:
            for column in row.columns.get("elongation", ()):
                cells[column].add(row.get_cell(column))
        small = set()
        for column, texts in cells.items():
            values = []
            for text in texts:
                try:
                    quantity = parse_quantity(text)
                except ValueError:
                    continue
                values.append(1.0 if quantity.unit else abs(quantity.values[0]))
            if column.unit in ("", "%") and 0 < max(values, default=0) <= _MAX_FRACTION:
                small.add(column)
        return small

    def _register_asset(self, row: _Row, name: str) -> None:
        """Adds the chain that `row` describes, or checks it against the known one."""
        designation, pitch = row.get_text("chain"), row.get_text("pitch")
        if not (name and (designation or pitch)):
            return
        key = get_asset_key(name)
        description = key, designation, pitch
        if (asset := self._described.get(description)) is None:
            try:
                asset = self._create_asset(row, name)
            except ValueError as error:
                asset = _describe_error(error)
            self._described[description] = asset
        if isinstance(asset, str):
            if key not in self._assets or pitch:  # else the register knows the maker's designation
                raise ValueError(asset)
        elif key not in self._assets:
            self._assets[key] = self._result.new_assets[key] = asset
        elif abs(asset.pitch_mm / self._assets[key].pitch_mm - 1) > _PITCH_TOLERANCE:
            raise ValueError(
                f"{name} has a pitch of {self._assets[key].pitch_mm:g} mm, not {asset.pitch_mm:g} mm"
            )

    def _create_asset(self, row: _Row, name: str) -> Asset:
        values: dict[str, object] = {"asset": name, "name": row.get_text("name")[:MAX_TEXT_LENGTH]}
        values["chain"] = row.get_text("chain").removesuffix(".0") or None
        if text := row.get_text("pitch"):
            (pitch, *_), unit = parse_quantity(text)
            lengths = row.columns.get("length", [])
            is_inch = pitch < _MAX_INCH_PITCH
            unit = unit or row.columns["pitch"][0].unit or row.get_text("unit").casefold()
            if not unit and not is_inch and any(c.unit.startswith(("in", '"')) for c in lengths):
                is_inch = pitch <= 12
            values["pitch_mm"] = round(pitch * get_unit_mm(unit or ("in" if is_inch else "mm")), 6)
        if (text := row.get_text("links")) and not self._are_links_the_span(row):
            values["links"] = parse_count(text)
        if text := row.get_text("limit"):
            (limit, *_), unit = parse_quantity(text)
            unit = unit or row.columns["limit"][0].unit
            if unit == "%" or not (unit or limit > 10):  # else it is a length
                values["limit_pct"] = limit
        return Asset.model_validate(values)

    def _are_links_the_span(self, row: _Row) -> bool:
        """People often count a measured length in links."""
        lengths = row.columns.get("length", [])
        is_known = {"pitches", "nominal"} & row.columns.keys() or any(c.pitches for c in lengths)
        return bool(lengths) and not is_known

    def _parse_row(self, row: _Row, name: str) -> list[ParsedEntry]:
        filled = [c for role in VALUE_ROLES for c in row.columns.get(role, ()) if row.get_cell(c)]
        if not filled and (row.get_text("date") or not name or "dated" in row.columns):
            raise ValueError("it has no length or elongation")
        if not name:
            advice = "" if "asset" in row.columns else ": add an Asset column, or choose the chain"
            raise ValueError(f"it has no asset number{advice}")
        if (asset := self._assets.get(key := get_asset_key(name))) is None:
            raise ValueError(f"{name} is not in the register: give its chain size or its pitch")
        entries = []
        if text := row.get_text("installed"):
            new_chain = NewChainInput(kind="new_chain", date=self._parse_date(text))
            entries.append(new_chain.create_entry(asset.pitch_mm))
        # Next to a length, an elongation is only a rounded result of it.
        lengths = [column for column in filled if column.role == "length"]
        has_span = row.get_text("pitches") or row.get_text("links") or row.get_text("nominal")
        if lengths and (has_span or lengths[0].pitches or len(lengths) == len(filled)):
            filled = lengths
        else:
            filled = [column for column in filled if column.role != "length"]
            filled = [column for column in filled if column.unit == "%"] or filled
        for column in filled:
            is_one_of_several = column.role != "dated" and len(filled) > 1
            position = [row.get_text("position"), column.heading * is_one_of_several]
            reading = CaliperInput(
                kind="caliper",
                date=self._parse_date(
                    column.heading if column.role == "dated" else row.get_text("date")
                ),
                position=" ".join(position).strip()[:MAX_TEXT_LENGTH],
                comment=row.get_text("comment")[:MAX_TEXT_LENGTH],
                **self._parse_value(row, column, asset.pitch_mm),  # type: ignore[arg-type]
            )
            entries.append(reading.create_entry(asset.pitch_mm))
        return [ParsedEntry(row.sheet, row.number, key, entry) for entry in entries]

    def _parse_date(self, text: str) -> date:
        if not text:
            raise ValueError("it has no date")
        try:
            day = parse_date(text, self._date_order)
        except AmbiguousDateError:
            choices = {
                "dmy": f"day first: {parse_date(text, 'dmy'):%d %B %Y}",
                "mdy": f"month first: {parse_date(text, 'mdy'):%d %B %Y}",
            }
            question = Question(
                parameter="date_order", text=f"Which date is {text}?", choices=choices
            )
            self._result.questions.setdefault(question.parameter, question)
            raise
        validate_date(day, self._options.today)
        return day

    def _parse_value(self, row: _Row, column: Column, pitch_mm: float) -> dict[str, float | None]:
        """Returns the fields of a `CaliperInput` for the cell in `column`."""
        values, unit = parse_quantity(text := row.get_cell(column))
        unit = unit or column.unit or row.get_text("unit").casefold()
        span_text = row.get_text("links" if self._are_links_the_span(row) else "pitches")
        pitches = parse_count(span_text) if span_text else column.pitches
        is_length = column.role == "length" or (column.role == "dated" and bool(pitches))
        if unit == "%" or not (unit or is_length):
            pct = values[0] * self._get_percent_factor(column, text)
            return {"elongation_pct": pct, "pitches": pitches, "u_pct": _parse_u_pct(row, None, 1)}
        units_mm = [get_unit_mm(unit)] if unit else [1.0, MM_PER_INCH]
        if pitches is None:
            pitches = _count_nominal_pitches(row, units_mm, pitch_mm)
        nominal_mm = pitches * pitch_mm
        base_mm = nominal_mm if column.role == "elongation" else 0.0
        # The readings of a cell differ by a factor of 25 or more, so at most one is plausible.
        candidates = [(base_mm + value * mm, mm) for mm in units_mm for value in values]
        plausible = (
            c for c in candidates if is_plausible_elongation(100 * (c[0] / nominal_mm - 1))
        )
        length_mm, unit_mm = next(plausible, candidates[0])
        u_pct = _parse_u_pct(row, nominal_mm, unit_mm)
        return {"length_mm": round(length_mm, 6), "pitches": pitches, "u_pct": u_pct}

    def _get_percent_factor(self, column: Column, text: str) -> float:
        if column not in self._fraction_columns:
            return 1.0
        if self._options.percent_scale is None:
            value = parse_quantity(text).values[0]
            choices = {"percent": f"{value:g} %", "fraction": f"{100 * value:g} %"}
            question = Question(
                parameter="percent_scale", text=f"Which elongation is {text}?", choices=choices
            )
            if value:
                self._result.questions.setdefault(question.parameter, question)
            raise ValueError(f"{text} could be a percentage or a fraction")
        return 100.0 if self._options.percent_scale == "fraction" else 1.0


def _count_nominal_pitches(row: _Row, units_mm: list[float], pitch_mm: float) -> int:
    if not (text := row.get_text("nominal")):
        raise ValueError("a length needs the number of pitches that it spans")
    values, unit = parse_quantity(text)
    unit = unit or row.columns["nominal"][0].unit
    for unit_mm in [get_unit_mm(unit)] if unit else units_mm:
        for value in values:
            count = value * unit_mm / pitch_mm
            if count > 0.5 and abs(count / round(count) - 1) < _PITCH_TOLERANCE:
                return round(count)
    raise ValueError(f"the nominal length {text} is no whole number of pitches of {pitch_mm:g} mm")


def _parse_u_pct(row: _Row, nominal_mm: float | None, unit_mm: float) -> float | None:
    """An uncertainty without a unit has that of the reading: `unit_mm`, or else percent."""
    if not (text := row.get_text("u").lstrip("±+/- ")):
        return None
    (value, *_), unit = parse_quantity(text)
    unit = unit or row.columns["u"][0].unit
    if unit == "%" or not (unit or nominal_mm):
        return value or None
    if nominal_mm is None:
        return None
    return 100 * value * (get_unit_mm(unit) if unit else unit_mm) / nominal_mm or None
