"""A password in a URL appears in no error message and no audited setting."""

from pathlib import Path

import pytest

from service.config.changes import flatten_settings
from service.config.line import load_line
from service.config.line_file import CameraTable
from service.config.plant import load_plant
from service.errors import SetupError
from service.storage.engines import create_store_engine


@pytest.mark.parametrize(
    "table",
    [
        '[webhook]\nurl = "https://me:s3cret#x@hook.example/"',
        '[webhook]\nurl = "https://me:s3cret/x"',
        '[stations.east]\nurl = "https://me:s3cret?x@east.example/"',
        '[mqtt]\nhost = "mqtt://me:s3cret@broker.example"',
    ],
)
def test_login_in_the_plant_file_is_refused_without_quoting_it(tmp_path, table):
    (tmp_path / "plant.toml").write_text(table)
    with pytest.raises(SetupError) as error:
        load_plant(tmp_path / "plant.toml", None)
    assert "s3cret" not in str(error.value)


def test_camera_url_of_another_scheme_is_not_taken_for_a_path(tmp_path):
    (tmp_path / "line.toml").write_text('[camera]\nsource = "http://me:s3cret@cam.example/"')
    with pytest.raises(SetupError, match="must start with rtsp://") as error:
        load_line(tmp_path / "line.toml")
    assert "s3cret" not in str(error.value)


def test_password_in_a_camera_path_is_no_setting():
    camera = CameraTable(source="rtsp://192.0.2.7/user=admin&password=p@s3cret&channel=1")
    assert flatten_settings(camera)["source"] == "rtsp://192.0.2.7"


def test_database_password_may_have_any_character(monkeypatch):
    pytest.importorskip("psycopg")
    monkeypatch.setenv("PINPITCH_DATABASE", "postgresql://me:p@s#/?%21@db.example/chain")
    url = create_store_engine(Path()).url  # it does not connect
    assert (url.password, url.host, url.database) == ("p@s#/?!", "db.example", "chain")
