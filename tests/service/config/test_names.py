"""Chains by name, and lengths and speeds with units."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.config.catalogue import resolve_chain
from service.config.line import load_line
from service.config.units import parse_length_mm, parse_speed_mm_s
from service.errors import SetupError
from tests.service.cli.in_process import invoke_for_text


@pytest.mark.parametrize(
    ("names", "pitch_mm", "pin_mm"),
    [
        (["ANSI 80", "ansi-80", "#80", "80H", "80-2", "RS80", "No. 80", "16A-1"], 25.4, 7.94),
        (["25", "04C", "ISO 04C-1"], 6.35, 2.31),
        (["35", "ANSI 35-1", "06C", "06c-2"], 9.525, 3.58),
        (["41", "085", "085-1"], 12.7, 3.6),
        (["208B", "C208B", "C208BL"], 25.4, 4.45),
        (["216A", "C216AH"], 50.8, 7.94),
        (["FV90-100", "FV 90 x 100", "DIN FV90-C-100"], 100, 14),
        (["WH124", "WR 124", "WH-124"], 101.6, 19.05),
        (["WH78"], 66.2686, 12.7),
        (["16B-1", "16b", "ISO 16B-3", " 16 B-1 ", "16B\N{EN DASH}1"], 25.4, 8.28),
        (["05B-1"], 8, 2.31),
        (["C2080H", "C2082H", "c 2080", "A2080"], 50.8, 7.94),
        (["C2040"], 25.4, 3.98),
        (["M112-100", "M112x100", "M 112-A-100", "M112/100"], 100, 15),
        (["bicycle", "Bicycle"], 12.7, 3.7),
    ],
)
def test_chain_name_gives_the_standard_dimensions(names, pitch_mm, pin_mm):
    for name in names:
        chain = resolve_chain(name)
        assert (chain.pitch_mm, chain.pin_diameter_mm) == (pitch_mm, pin_mm), name


@pytest.mark.parametrize(
    ("name", "pitch_mm", "message"),
    [
        ("M112", None, "many pitches"),
        ("M112-100", 125, "100 mm, not 125"),
        ("ANSI 80", 25, "25.4 mm, not 25"),
        ("ANSI 81", None, "no chain is known"),
        ("FV90", None, "many pitches"),
        ("WH124XHD", None, "no chain is known"),
        ("5A", None, "no chain is known"),
        ("M2080", None, "no chain is known"),
    ],
)
def test_unknown_name_or_conflicting_pitch_is_rejected(name, pitch_mm, message):
    with pytest.raises(ValueError, match=message):
        resolve_chain(name, pitch_mm)


def test_lengths_and_speeds_are_parsed_with_units():
    texts = "25.4", "25.4 mm", "1in", '1"', "1 Inch", "5/8in", "1-1/4in", "1 1/4 in", ".5in", "2ft"
    assert list(map(parse_length_mm, texts)) == [25.4] * 5 + [15.875, 31.75, 31.75, 12.7, 609.6]
    texts = "300", "60ft/min", "60 FPM", "18 m/min", "0.3 m / s"
    assert list(map(parse_speed_mm_s, texts)) == [300, 304.8, 304.8, 300, 300]
    assert list(map(parse_length_mm, ("12,7", "0,625in", "1016,125"))) == [12.7, 15.875, 1016.125]
    with pytest.raises(ValueError, match=r"ambiguous: write 1\.000 or 1000"):
        parse_length_mm("1,000mm")
    for text in "1,000,5", "1.000,5", "5/8", "1/0in", "-1", "nan", "", "60ft/min":
        with pytest.raises(ValueError, match="is not a length"):
            parse_length_mm(text)


@given(st.text("0123456789 ./-,inmftABCHM#", max_size=12))
def test_any_text_gives_a_finite_number_or_a_value_error(text):
    for parse in parse_length_mm, parse_speed_mm_s, lambda name: resolve_chain(name).pitch_mm:
        try:
            assert 0 <= parse(text) < float("inf")
        except ValueError as error:
            assert text.strip()[:1] in str(error) or "many pitches" in str(error)


def load_chain_table(directory, text):
    (directory / "c.json").write_text("{}")
    (directory / "line.toml").write_text(f'[calibration]\nfile = "c.json"\n[chain]\n{text}')
    return load_line(directory / "line.toml")


def test_line_file_accepts_a_chain_name_and_units_and_overrides_its_limits(tmp_path):
    bicycle = load_chain_table(tmp_path, 'name = "bicycle"\nmax_speed_mm_s = "60ft/min"')
    assert (bicycle.chain.pitch_mm, bicycle.chain.max_speed_mm_s) == (12.7, 304.8)
    assert (bicycle.chain.kind, bicycle.file.limits.alarm_pct) == ("roller", 0.75)
    heavy = load_chain_table(tmp_path, 'name = "M112"\npitch_mm = "4in"\n[limits]\nalarm_pct = 3')
    assert (heavy.chain.pitch_mm, heavy.file.limits.alarm_pct) == (101.6, 3)
    with pytest.raises(SetupError, match=r"25\.4 mm, not 100"):
        load_chain_table(tmp_path, 'name = "16B-1"\npitch_mm = 100')


@pytest.mark.parametrize(
    ("name", "tables", "warning_pct", "alarm_pct"),
    [
        ("80", "[drive]\nsprocket_teeth = 60", 1.5, 2),
        ("80", "[drive]\nsprocket_teeth = 125", 1.2, 1.6),
        ("80", "[drive]\nsprocket_teeth = 80\n[limits]\nalarm_pct = 3", 1.5, 2.5),
        ("80", "[drive]\nfixed_centers = true\nsprocket_teeth = 125", 1.12, 1.5),
        ("80", "[drive]\ntwin_strands = true\nsprocket_teeth = 200", 0.75, 1),
        ("80", '[twin]\nline = "other"', 1.12, 1.5),
        ("80", '[twin]\nline = "other"\n[drive]\ntwin_strands = false', 1.5, 2),
        ("80", '[twin]\nline = "other"\n[limits]\nalarm_pct = 2', 1.5, 2),
        ("bicycle", "[drive]\nfixed_centers = true", 0.5, 0.75),
    ],
)
def test_the_drive_only_lowers_the_wear_limits(tmp_path, name, tables, warning_pct, alarm_pct):
    limits = load_chain_table(tmp_path, f'name = "{name}"\n{tables}').file.limits
    assert (limits.warning_pct, limits.alarm_pct) == (warning_pct, alarm_pct)


def test_init_writes_the_kind_of_a_named_chain_and_the_drive(tmp_path):
    invoke_for_text("init", tmp_path / "a.toml", "--chain", "WH124", "--sprocket-teeth", 125)
    line = load_line(tmp_path / "a.toml")
    assert (line.chain.kind, line.file.limits.alarm_pct) == ("offset", 1.6)
    assert load_chain_table(tmp_path, 'name = "WH124"').chain.kind == "offset"


@pytest.mark.parametrize(
    "chain_options", [("--chain", "ANSI 80"), ("--kind", "roller", "--pitch-mm", "1in")]
)
def test_init_does_not_prompt_if_the_chain_is_given(tmp_path, chain_options):
    source = "--source", "rtsp://127.0.0.1:8554/chain"
    # Under pytest, a prompt fails because standard input cannot be read.
    invoke_for_text("init", tmp_path / "a.toml", *chain_options, *source)
    config = load_line(tmp_path / "a.toml")
    assert (config.chain.pitch_mm, config.file.camera.source) == (25.4, source[1])
    assert not config.simulated
