"""A line keeps its data and its Modbus unit, whatever happens to the list of lines."""

import shutil
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from service.config.line import load_line
from service.config.plant import load_plant
from service.errors import SetupError
from service.runtime.history import HistoryWriter
from service.storage.backup import create_backup, restore_backup
from service.storage.line_registry import NamingOptions, register_lines
from service.storage.records import Window
from service.storage.store import open_store
from tests.support.images import expect_cli_error
from tests.support.serving import run_service

STORED = Path(__file__).parents[2] / "support/stored"
LINE = load_line(STORED / "line.toml")


def start_lines(directory, *names, units=None, **naming):
    lines = [replace(LINE, id=name) for name in names]
    with open_store(directory) as store:
        addresses = register_lines(store, lines, NamingOptions(**naming), units or {})
        for line in lines:
            HistoryWriter(line, store).save_checkpoint()
    return addresses


def assign_units(*arguments, **options):
    return {name: address.unit for name, address in start_lines(*arguments, **options).items()}


def create_released_data(directory):
    """The line named `line`, with a standing warning."""
    directory.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(directory / "pinpitch.db")) as database:
        database.executescript((STORED / "database-0002.sql").read_text())


def test_units_follow_the_first_order_and_then_stay(tmp_path):
    create_released_data(tmp_path)
    assert assign_units(tmp_path, "b", "line", "c") == {"b": 1, "line": 2, "c": 3}
    assert assign_units(tmp_path, "c", "line") == {"c": 3, "line": 2}
    assert assign_units(tmp_path, "d", "line", on_disk=["b", "c"]) == {"d": 4, "line": 2}
    assert (
        len({address.code for address in start_lines(tmp_path, "b", "c", "d", "line").values()})
        == 4
    )


def test_namesakes_on_two_stations_have_different_codes(tmp_path):
    first, second = (start_lines(tmp_path / name, "line")["line"].code for name in "ab")
    assert first != second
    create_released_data(tmp_path / "c")  # its PLC has the code that was derived from the name
    assert start_lines(tmp_path / "c", "line")["line"].code == zlib.crc32(b"line") % 999_999_999 + 1


def test_the_plant_file_may_choose_units_but_not_take_that_of_a_served_line(tmp_path):
    start_lines(tmp_path, "a", "b", "c")
    assert assign_units(tmp_path, "b", "c", units={"c": 1}) == {"b": 2, "c": 1}
    assert assign_units(tmp_path, "a", "b", "c") == {"a": 3, "b": 2, "c": 1}
    for units, words in ({"a": 2}, "unit 2 is b's"), ({"z": 9}, "no line named z"):
        with pytest.raises(SetupError, match=words):
            start_lines(tmp_path, "a", "b", units=units)
    (plant := tmp_path / "plant.toml").write_text("[modbus]\nunits = { a = 1, b = 1 }")
    with pytest.raises(SetupError, match="the same unit"):
        load_plant(plant, None)


def test_a_renamed_line_is_refused_until_its_data_is_moved_or_it_is_declared_new(tmp_path):
    create_released_data(data := tmp_path / "data")
    create_backup(data, tmp_path / "backup.db")
    with pytest.raises(SetupError, match=r"has data of line.*'line=oven'"):
        start_lines(data, "oven", on_disk=["line"])
    before = start_lines(data, "other", "line")
    for case in "first", "left in the command", "after an older backup is restored":
        if "restored" in case:
            restore_backup(tmp_path / "backup.db", data)
        assert start_lines(data, "oven", renamed={"line": "oven"})["oven"] == before["line"]
        with open_store(data) as store:
            history = HistoryWriter(replace(LINE, id="oven"), store)
            assert [alarm.link for alarm in history.create_alarm_manager().current] == [3]
            assert (
                history.laps.get_link_history(3, Window())[0] and history.checkpoint.surface.damage
            )
    start_lines(data, "oven", "other", new=["other"])
    with pytest.raises(SetupError, match="has data of other"):
        start_lines(data, "oven", "line")
    assert start_lines(data, "oven", "line", new=["line"])["line"].code != before["line"].code
    for renamed, words in (
        ({"other": "oven"}, "oven has data of its own"),
        ({"typo": "kiln"}, "no line named typo"),
        ({"oven": "kiln"}, "none for oven"),
    ):
        with pytest.raises(SetupError, match=words):
            start_lines(data, "oven", "kiln", renamed=renamed)


@pytest.mark.live
def test_lines_in_two_directories_find_their_data_in_any_order_and_alone(recording, tmp_path):
    text = (recording / "line.toml").read_text().replace('"frames"', f'"{recording}/frames"')
    first, second = tmp_path / "a/first.toml", tmp_path / "b/second.toml"
    for file in first, second:
        file.parent.mkdir()
        file.write_text(text)
        shutil.copy(recording / "line.calibration.json", file.parent)
    create_released_data(data := tmp_path / "a/pinpitch-data")
    with closing(sqlite3.connect(data / "pinpitch.db")) as database, database:
        database.execute("UPDATE alarms SET line = 'second/simulated'")
    with run_service("serve", "--config", second, "--config", first, line="second") as service:
        assert service.get("plc")["warning"] == 1
    second = second.rename(second.with_stem("oven"))
    assert "--renamed 'second=oven'" in expect_cli_error("serve", "--config", second, "--port", 0)
    with run_service(
        "serve", "--config", second, "--renamed", "second=oven", line="oven"
    ) as service:
        assert service.get("plc")["warning"] == 1
    (link := tmp_path / "b/pinpitch-data").unlink()
    create_released_data(link)
    assert "choose one with --data" in expect_cli_error(
        "serve", "--config", first, "--config", second
    )
