"""Reads the cells of a CSV or xlsx file as text, and writes xlsx files."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from service.errors import InputError
from service.maintenance.importing.cells import clean_text
from service.maintenance.importing.columns import find_columns
from service.maintenance.importing.tables import MAX_HEADER_ROW, Sheet

MAX_SPREADSHEET_BYTES = 32 * 2**20
XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_MAX_UNPACKED_BYTES = 512 * 2**20
_MAX_ROWS = 500_000
_MAX_COLUMNS = 500
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"  # also of an xlsx file with a password
_MAX_COLUMN_WIDTH = 50


def read_sheets(path: Path) -> list[Sheet]:
    """Returns the visible sheets. The format is detected from the content."""
    data = path.read_bytes()
    if data.startswith(_XLS_SIGNATURE):
        raise InputError("this is an .xls file, or has a password: save it as .xlsx or CSV")
    sheets = _read_xlsx(data) if data.startswith(b"PK\x03\x04") else [_read_csv(data)]
    if sum(len(sheet.rows) for sheet in sheets) > _MAX_ROWS:
        raise InputError(f"the file has over {_MAX_ROWS:,} rows: split it")
    return sheets


def _read_csv(data: bytes) -> Sheet:
    decoded = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if decoded is None:
        raise InputError("this is neither an .xlsx file nor text: save it as .xlsx or CSV UTF-8")
    text = str(decoded)

    def read_rows(delimiter: str, row_count: int) -> list[list[str]]:
        lines = io.StringIO(text, newline=None)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return list(islice(rows, row_count))

    def count_columns(delimiter: str) -> int:
        rows = read_rows(delimiter, MAX_HEADER_ROW)
        headers = ([clean_text(cell) for cell in row[:_MAX_COLUMNS]] for row in rows)
        return max((len(find_columns(header)) for header in headers), default=0)

    try:
        return Sheet("", read_rows(max(_DELIMITERS, key=count_columns), _MAX_ROWS + 1))
    except csv.Error as error:
        raise InputError(f"the CSV file cannot be read: {error}") from error


def _read_xlsx(data: bytes) -> list[Sheet]:
    from openpyxl import load_workbook  # it takes a tenth of a second to load

    sheets = []
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_UNPACKED_BYTES >> 20} MB")
        with closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as workbook:
            for sheet in workbook.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # writers misstate them
                    rows = [
                        [*map(_format_cell, row[:_MAX_COLUMNS])]
                        for row in islice(sheet.rows, _MAX_ROWS + 1)
                    ]
                    while rows and not any(rows[-1]):
                        rows.pop()
                    sheets.append(Sheet(sheet.title, rows))
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"the file cannot be read as .xlsx ({error}): save it again") from error
    return sheets


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, date):
        return f"{value:%Y-%m-%d}"
    if not isinstance(value, int | float):
        return value or "" if isinstance(value, str | None) else str(value)
    # A quoted or escaped percent sign is only displayed, and does not scale the number.
    if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format or ""):
        return f"{100 * value:.12g} %"
    return f"{value:.15g}"


def encode_xlsx(
    sheets: Mapping[str, tuple[Sequence[str], Iterable[Sequence[Any]]]],
) -> bytes:
    """Returns a workbook with a header and rows for each title. Text never becomes a formula."""
    from openpyxl import Workbook
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    workbook = Workbook()
    workbook.remove(workbook.worksheets[0])
    for title, (header, rows) in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in header, *rows:
            sheet.append(list(row))
        for number, cells in enumerate(sheet.iter_cols(), 1):
            cells[0].font = Font(bold=True)
            width = max(len(str(cell.value or "")) for cell in cells) + 3
            sheet.column_dimensions[get_column_letter(number)].width = min(width, _MAX_COLUMN_WIDTH)
            for cell in cells:
                if isinstance(cell.value, str):
                    cell.data_type = "s"
                    cell.quotePrefix = cell.value.startswith(("=", "+", "-", "@"))
        sheet.freeze_panes = "A2"
    workbook.save(output := io.BytesIO())
    return output.getvalue()
