"""A line's file, the REST API and `init` accept and refuse the same values."""

from contextlib import closing

import pytest
from typer.testing import CliRunner

from service.cli.main import app
from service.config.line import load_line
from service.errors import SetupError
from tests.support.editable_rig import create_editable_rig
from tests.support.local_station import LocalStation


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    directory = tmp_path_factory.mktemp("line")
    with closing(LocalStation(create_editable_rig(directory), directory)) as station:
        yield station


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("limits.alarm_pct", 25, "must be at most 10"),
        ("limits.alarm_pct", 0.15, "must be at least 0.2"),
        ("limits.alarm_pct", 1, "warning_pct must not be above alarm_pct"),
        ("limits.alarm_pct", "two", "must be a number"),
        ("limits.warning_pct", 200, "must be at most 10"),
        *(
            (f"limits.{name}_pct", 25, "must be at most 20")
            for name in ("joint", "sudden", "outer_link", "kink")
        ),
        ("chain.pitch_mm", 10_160, "must be at most 5000"),
        ("chain.links", 40.5, "must be a whole number"),
        ("bay.distance_mm", "1,200", "1,200 is ambiguous: write 1.200 or 1200"),
    ],
)
def test_file_and_api_refuse_a_value_alike(station, key, value, message):
    path = station.line.config.path
    text = path.read_text()
    with pytest.raises(SetupError, match=message) as file_error:
        load_line(path, {key: value})
    for method, route in ("PATCH", "settings"), ("POST", "settings/preview"):
        response = station.send_request(method, route, {key: value})
        (error,) = response.json()["errors"]
        assert (response.status_code, error["msg"]) == (400, message)
        assert key.startswith(error["loc"][-1])
        assert str(file_error.value) == f"{path}: {response.json()['detail']}"
    assert path.read_text() == text


def test_api_and_init_take_a_decimal_comma_and_have_one_range(station, tmp_path):
    body = {"limits.alarm_pct": "2,5", "chain.asset": "0815"}
    station.send_request("PATCH", "settings", body).raise_for_status()
    assert "alarm_pct = 2.5\n" in station.line.config.path.read_text()
    assert station.line.config.file.chain.asset == "0815"
    arguments = ["init", str(tmp_path / "new.toml"), "--chain", "ANSI 80", "--alarm-pct"]
    assert CliRunner().invoke(app, [*arguments, "25"]).exit_code == 2
    assert CliRunner().invoke(app, [*arguments, "2,5"]).exit_code == 0
    assert load_line(tmp_path / "new.toml").file.limits.alarm_pct == 2.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hold_s", "hold", "rig.toml: unknown key limits.hold (did you mean hold_s?)"),
        ("0.2", "0,2", "TOML needs a decimal point, not a comma"),
        ("calibration.json", "other.json", "other.json: No such file or directory"),
    ],
)
def test_an_error_in_the_file_names_no_directory_of_the_server(station, old, new, message):
    path = station.line.config.path
    text = path.read_text()
    path.write_text(text.replace(old, new))
    reload_detail = station.send_request("POST", "settings/reload").json()["detail"]
    problem = station.send_request("PATCH", "settings", {"limits.blind_s": 5}).json()
    path.write_text(text)
    assert message in reload_detail
    assert "errors" not in problem
    assert str(path.parent) not in reload_detail + problem["detail"]
