"""Reading spreadsheets as people keep them."""

import csv
import io
from datetime import date

import pytest
from openpyxl import Workbook, load_workbook

from service.config.asset import Asset
from service.errors import InputError
from service.maintenance.importing.tables import ImportOptions, parse_workbook
from service.storage.spreadsheets import encode_xlsx, read_sheets

TODAY = date(2026, 6, 1)
KNOWN = {"cv-1": Asset(asset="CV-1", chain="ANSI 80")}
EXPECTED = [("cv-1", date(2025, 3, 14), 1.0)]


@pytest.fixture
def parse_file(tmp_path):
    def parse_content(content, **options):
        path = tmp_path / "upload"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_workbook(read_sheets(path), KNOWN, ImportOptions(TODAY, **options))

    return parse_content


def list_readings(parsed):
    return [(key, entry.date, round(entry.elongation_pct, 2)) for *_, key, entry in parsed.entries]


@pytest.mark.parametrize(
    "content",
    [
        "Asset,Date,Length (mm),Pitches\nCV-1,2025-03-14,256.54,10",
        "Chain wear log\nPlant 2, line 4\n\nAnlage;Datum;Länge;Teilungen\ncv-1;14.03.2025;256,54;10",
        "Anlage;Datum;Längung %;Bemerkung\nCV-1;14.3.25;1,00;geölt".encode("cp1252"),
        "Asset No.\tDate\tLength over 10 pitches (in)\r\nCV-1\t3/14/2025\t10.1".encode("utf-16"),
        'Equipment,Measured on,Reading,No. of links\nCV-1,"March 14, 2025","10 1/10""",10',
        "asset_id,date,length,pitches\nCV-1,14-Mar-25,10.1,10",
        'Asset,Date,Length,Pitches\nCV-1,45730,"1,026.16",40',
        "Asset;Date;Length;Pitches\nCV-1;20250314;1.026;40",
        "Asset,Date,New length,Measured length\nCV-1,2025-03-14T23:30:00-05:00,254,256.54 mm",
        "Asset,Date,Stretch (mm),Pitches\nCV-1,Fri 14/03/2025 08:00,2.54,10",
        "Asset,Date,Wear,Measured by\nCV-1,2025/03/14,1 %,someone",
        "Asset,Date,Stretch,Pitches\n,,(in),-\nCV-1,2025-03-14,0.1,10",
        "Conveyor,Type,14/03/2025,15/04/2025\nCV-1,ANSI 80,1.0,",
    ],
)
def test_usual_forms_give_the_same_reading(parse_file, content):
    parsed = parse_file(content)
    assert (parsed.problems, parsed.questions) == ([], {})
    assert list_readings(parsed) == [(*EXPECTED[0][:2], pytest.approx(1.0, abs=0.021))]


def test_xlsx_cells_keep_their_dates_and_percent_formats_on_every_sheet(parse_file):
    workbook = Workbook()
    readings = workbook.active
    for row in ["Readings"], [], [None, "Asset", "Date", "Elongation"]:
        readings.append(row)
    readings.append([None, "CV-1", date(2025, 3, 14), 0.01])
    readings["D4"].number_format = "0.00%"
    readings.append([None, 4711, date(2025, 3, 14), 0.6])
    readings["D5"].number_format = '0.00"%"'
    readings.append([None, None, date(2025, 4, 14), 0.7])  # as below a merged cell
    chains = workbook.create_sheet("Chains")
    chains.append(["Asset", "Pitch", "Limit %"])
    chains.append([4711, 0.75, 1.5])
    workbook.save(file := io.BytesIO())
    parsed = parse_file(file.getvalue())
    later = [("4711", date(2025, 3, 14), 0.6), ("4711", date(2025, 4, 14), 0.7)]
    assert (list_readings(parsed), parsed.problems) == (EXPECTED + later, [])
    assert (parsed.new_assets["4711"].pitch_mm, parsed.new_assets["4711"].limit_pct) == (19.05, 1.5)


def test_ambiguous_dates_and_fractions_are_asked_about(parse_file):
    content = "Asset,Date,Wear\nCV-1,03/04/2025,1.0\n"
    parsed = parse_file(content)
    assert (parsed.entries, list(parsed.questions)) == ([], ["date_order"])
    assert list_readings(parse_file(content, date_order="mdy"))[0][1] == date(2025, 3, 4)
    assert list_readings(parse_file(content + "CV-1,13/05/2025,1.1"))[0][1] == date(2025, 4, 3)
    assert parse_file(content + "CV-1,13/05/2025,1.1\nCV-1,06/13/2025,1.2").questions

    content = "Asset,Date,Wear\nCV-1,2025-03-14,0.01\n"
    assert list(parse_file(content).questions) == ["percent_scale"]
    assert list_readings(parse_file(content, percent_scale="fraction")) == EXPECTED


def test_each_unusable_row_is_named_and_the_others_are_kept(parse_file):
    rows = {
        "CV-1,,2025-03-14,256.54,10": None,
        "CV-1,,2025-02-30,256,10": "'2025-02-30' is not a date",
        "CV-1,,2031-01-01,256,10": "in the future",
        "CV-1,,2025-04-14,256.54,12": "is not 12 pitches of 25.4 mm",
        "CV-1,,2025-04-14,256.54,": "needs the number of pitches",
        "CV-1,,2025-04-14,#REF!,10": "'#REF!' is not a number",
        "CV-1,,2025-04-14,,10": "no length or elongation",
        "CV-1,ANSI 60,2025-04-14,192,10": "has a pitch of 25.4 mm, not 19.05 mm",
        "CV-9,,2025-04-14,256,10": "CV-9 is not in the register",
        "CV-8,ZZ9,2025-04-14,256,10": "no chain is known as 'ZZ9'",
        ",,2025-04-14,256,10": "no asset number",
    }
    parsed = parse_file("\n".join(["Asset,Chain,Date,Length,Pitches", *rows]))
    assert list_readings(parsed) == EXPECTED
    assert [problem.row for problem in parsed.problems] == list(range(3, len(rows) + 2))
    for problem, expected in zip(parsed.problems, list(rows.values())[1:], strict=True):
        assert expected in problem.reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        ("a,b\n1,2", "no header"),
        (b"PK\x03\x04 cut short", "cannot be read as .xlsx"),
        (b"\xd0\xcf\x11\xe0", "save it as .xlsx or CSV"),
        ("x" * (csv.field_size_limit() + 1), "cannot be read"),
    ],
    ids=range(5),
)
def test_other_files_are_refused_with_the_cause(parse_file, content, message):
    with pytest.raises(InputError, match=message):
        parse_file(content)


def test_text_in_an_exported_workbook_stays_text():
    texts = ["=1+1", "+1", "@A1", "007", "#N/A"]
    sheet = load_workbook(io.BytesIO(encode_xlsx({"Plan": (texts, [texts])})))["Plan"]
    assert [(cell.value, cell.data_type) for cell in sheet[2]] == [(text, "s") for text in texts]
