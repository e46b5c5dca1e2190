"""Saving a setting changes one line of the user's file, and nothing else."""

import stat

import pytest

from service.config.changes import compare_settings, flatten_settings
from service.config.documents import parse_toml
from service.config.editing import save_changes
from service.config.line_file import CameraTable
from service.errors import ConflictError

TEXT = """# Förderer 3
[chain]
kind   = 'roller'  # as delivered
pitch_mm = 100

# From the set-up page
[calibration]
file = "line.json"
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_comments_line_endings_permissions_and_symlink_are_preserved(tmp_path, newline, encoding):
    (path := tmp_path / "real.toml").write_text(TEXT, encoding, newline=newline)
    path.chmod(0o640)
    (symlink := tmp_path / "line.toml").symlink_to(path)
    original = path.read_bytes()
    for pixel in [1, 2], [30, 40]:
        save_changes(symlink, {"chain.run_px": pixel})
        assert parse_toml(path.read_text("utf-8-sig"))["chain"]["run_px"] == pixel
        assert path.read_bytes().replace(f"run_px = {pixel}{newline}".encode(), b"") == original
    save_changes(symlink, {"chain.run_px": None, "limits.hold_s": None})
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (original, 0o640)


@pytest.mark.parametrize(
    "text", ['chain = { kind = "roller" }', 'chain.kind = "roller"\n', '[chain]\nkind = "roller"']
)
def test_every_toml_table_syntax_can_be_edited(tmp_path, text):
    (path := tmp_path / "line.toml").write_text(text)
    save_changes(path, {"chain.run_px": [1, 2]})
    assert parse_toml(path.read_text()) == {"chain": {"kind": "roller", "run_px": [1, 2]}}


@pytest.mark.parametrize("content", [b"[chain", b"chain = 1", b"\xff", b"[chain]\na = 1\na = 2"])
def test_invalid_file_is_not_modified(tmp_path, content):
    (path := tmp_path / "line.toml").write_bytes(content)
    with pytest.raises(ConflictError, match=r"put the line `run_px = \[1, 2\]` in its \[chain\]"):
        save_changes(path, {"chain.run_px": [1, 2]})
    assert path.read_bytes() == content


def test_table_is_created_with_its_first_key_and_removed_with_its_last(tmp_path):
    (path := tmp_path / "line.toml").write_text(TEXT)
    save_changes(path, {"bay.distance_mm": 1200, "chain.pitch_mm": 101.6})
    tables = parse_toml(path.read_text())
    assert (tables["bay"], tables["chain"]["pitch_mm"]) == ({"distance_mm": 1200}, 101.6)
    save_changes(path, {"bay.distance_mm": None, "chain.pitch_mm": 100})
    assert path.read_text().strip() == TEXT.strip()


def test_setting_change_shows_both_values_but_no_password():
    old = CameraTable(source="genicam", fps=5)
    new = CameraTable(source="rtsp://me:p@ss/word@cam.example:554/live?key=secret")
    assert list(map(str, compare_settings(flatten_settings(old), flatten_settings(new)))) == [
        'source: "genicam" → "rtsp://cam.example:554"',
        "fps: 5.0 → not set",
    ]
