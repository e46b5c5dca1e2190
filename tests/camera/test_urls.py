from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from camera.urls import redact_url, split_url


@given(
    st.text("#/?@:%&=12ab ", min_size=1, max_size=8),
    st.sampled_from(["cam.example", "192.0.2.7:554", "[2001:db8::7]:554"]),
    st.sampled_from(["", "/live", "/live?channel=1"]),
)
def test_no_password_is_shown(password, host, path):
    assert redact_url(f"rtsp://admin:{password}@{host}{path}") in (f"rtsp://{host}", "rtsp://…")


@pytest.mark.parametrize("host", ["cam", "cam.example:554"])
@pytest.mark.parametrize(
    "password", ["a#b", "12#b", "12/b", "12?b", "a?b=c", "p@ss", "p@ss/word", "a:b", "50%", "/#?@"]
)
def test_typed_password_is_encoded(password, host):
    url = f"rtsp://admin:{password}@{host}/live?channel=1"
    parts = urlsplit(split_url(url).encode_login())
    assert (parts.username, unquote(parts.password)) == ("admin", password)
    assert parts.geturl().endswith(f"@{host}/live?channel=1")
    assert redact_url(url) == f"rtsp://{host}"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p%40ss@cam/live", "rtsp://cam"),
        ("rtsp://192.0.2.7:554/user=admin&password=p@ss&channel=1", "rtsp://192.0.2.7:554"),
        ("rtsp://cam:554/live?password=p@ss", "rtsp://…"),
        ("https://hooks.example/secret@secret/post", "https://hooks.example"),
        ("postgresql://me:secret@/chain?host=/run", "postgresql://"),
        ("/dev/video0", "/dev/video0"),
    ],
)
def test_valid_url_is_unchanged_and_redacted_to_its_host(url, expected):
    assert split_url(url).encode_login() == url
    assert redact_url(url) == expected


@pytest.mark.parametrize("login", ["", "me:secret", "me:a/b?c", "me@plant.example:a#b"])
@pytest.mark.parametrize("location", ["mail:25/you@plant.example", "mail?to=you@plant.example"])
def test_mailbox_is_not_taken_for_the_host(login, location):
    url = f"mailto://{login}{'@' * bool(login)}{location}"
    assert split_url(url, allows_at_sign=True) == ("mailto://", login, location)
