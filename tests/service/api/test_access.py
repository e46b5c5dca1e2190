"""Authorization of every route, by role, behind a proxy and on the network."""

import re
import ssl
from itertools import islice

import httpx
import pytest
import yaml

from service.cli.serve import check_health
from tests.support.images import write_line_variant
from tests.support.servers import DEPLOY_DIRECTORY, run_nginx, run_prometheus
from tests.support.serving import AUTH, TIMEOUT_S, serve_line, wait_until

pytestmark = pytest.mark.live
ROLES = [None, "viewer", "operator", "admin"]
PLC_PATH = "/api/v1/lines/line/plc"
PROXY_HEADERS = [
    *(f"X-Forwarded-{part}" for part in ("For", "Host", "Proto", "Port", "Prefix")),
    *("Forwarded", "Via", "X-Real-IP", "True-Client-IP", "CF-Connecting-IP", "X-Original-URL"),
]


def get_required_role(method, path):
    """Returns the role that the manual's access table requires, or None."""
    if path.endswith(("/health", "/ready")):
        return None
    if method == "get" and path.endswith("/calibration"):  # the list, which is an ordinary read
        return "viewer"
    is_setup = re.search(
        r"post .*/(test|acceptance|settings)|patch |delete .*/(recordings|{chain_id}$)",
        f"{method} {path}",
    )
    if is_setup or re.search(r"/run$|/calibration|/tokens|v1/audit", path):
        return "admin"
    return "viewer" if method == "get" else "operator"


def create_token(service, role):
    body = {"name": f"a-{role}", "role": role}
    return service.post(f"{service.url}/api/v1/tokens", body).json()["token"]


def open_client(url, source_address, ssl_context=False):
    transport = httpx.HTTPTransport(ssl_context, local_address=source_address)
    return httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_S, transport=transport)


def list_routes(client):
    """Returns each route's method, its path as documented, and a path that matches it."""
    paths = client.get("/openapi.json", headers=AUTH).json()["paths"]
    assert len(paths) > 30
    return [
        (method, path, re.sub(r"{\w+}", "1", path.replace("{id}", "line")))
        for path, methods in paths.items()
        for method in methods
    ]


@pytest.fixture(scope="module")
def service(recording, tmp_path_factory):
    """A service on loopback. The only address that it lists is 127.0.0.3."""
    directory = tmp_path_factory.mktemp("data")
    with serve_line(recording / "line.toml", directory, "--plc-address", "127.0.0.3") as service:
        service.directory = directory
        service.tokens = {role: create_token(service, role) for role in ROLES[1:]}
        yield service


def test_every_route_behind_a_bare_nginx_proxy_requires_its_documented_role(service, tmp_path):
    with run_nginx(tmp_path, service.url) as client:
        assert client.get("/openapi.json").status_code == 401
        for method, route, path in list_routes(client):
            required_role = get_required_role(method, route)
            # nginx buffers the event stream, so only a rejection of it arrives at once.
            for role in [None] if route.endswith("/events") else ROLES:
                headers = {"Authorization": f"Bearer {service.tokens[role]}"} if role else {}
                with client.stream(method, path, headers=headers) as response:
                    is_allowed = ROLES.index(role) >= ROLES.index(required_role)
                    assert (response.status_code not in (401, 403)) == is_allowed, (route, role)
                    assert response.status_code != 500, (method, route)


def test_every_route_rejects_an_unknown_query_parameter(service):
    with open_client(service.url, "127.0.0.1") as client:
        for method, route, path in list_routes(client):
            with client.stream(method, path, params={"untill": 1}, headers=AUTH) as response:
                assert response.status_code == 422, (method, route)
                assert response.read() and response.json()["detail"][0]["loc"][1] == "untill"
    (error,) = service.http.get("links", params={"until": "2026-03-01"}).json()["detail"]
    assert error["msg"] == "unknown query parameter 'until': this route takes format, limit, start"


def test_listed_address_reads_only_the_plc_routes_and_not_through_a_proxy(service):
    with open_client(service.url, "127.0.0.3") as plc:
        assert plc.get(PLC_PATH).is_success and plc.get(f"{PLC_PATH}.txt").is_success
        assert plc.get("/api/v1/lines").status_code == 401
        for header in PROXY_HEADERS:
            assert plc.get(PLC_PATH, headers={header: "127.0.0.9"}).status_code == 401, header


def test_cross_site_write_is_rejected(service):
    headers = AUTH | {"Sec-Fetch-Site": "cross-site"}
    assert service.http.post("index", headers=headers).status_code == 403


def test_token_is_audited_and_stored_as_a_hash_and_its_revocation_ends_a_stream(service):
    response = service.post(f"{service.url}/api/v1/tokens", {"name": "tv", "role": "viewer"})
    token = response.json()["token"]
    assert service.get(f"{service.url}/api/v1/audit")["items"][0]["detail"] == "tv (viewer)"
    headers = {"Authorization": f"Bearer {token}"}
    with service.http.stream("GET", "events", headers=headers) as stream:
        events = stream.raise_for_status().iter_text()
        assert "event: " in next(events)
        service.http.delete(f"{service.url}/api/v1/tokens/tv", headers=AUTH).raise_for_status()
        assert len(list(islice(events, 10))) < 10
    stored = b"".join(path.read_bytes() for path in service.directory.glob("pinpitch.db*"))
    assert b"a-viewer" in stored and token.encode() not in stored


def test_service_on_the_network_has_tls_and_keeps_its_plc_health_check_and_metrics(
    recording, tmp_path
):
    line_file = write_line_variant(
        recording / "line.toml", "line-on-network", "fps = 10", "fps = 0.5"
    )
    data_directory = tmp_path / "data"
    options = "--host", "0.0.0.0", "--plc-address", "127.0.0.3"
    with serve_line(line_file, data_directory, *options) as service:
        url = httpx.URL(service.url).copy_with(host="127.0.0.1")
        assert url.scheme == "https"
        assert (data_directory / "http-key.pem").stat().st_mode & 0o777 == 0o600
        ssl_context = ssl.create_default_context(cafile=data_directory / "http-certificate.pem")
        for scheme in "https", "http":
            with open_client(url.copy_with(scheme=scheme), "127.0.0.3", ssl_context) as plc:
                assert plc.get(f"/api/v1/lines/{line_file.stem}/plc").json()["simulated"] == 1
                assert plc.get("/metrics").status_code == 401
        check_health(url.port)
        with open_client(url, "127.0.0.1", ssl_context) as client:
            body = {"name": "prometheus", "role": "viewer"}
            token = client.post("/api/v1/tokens", json=body, headers=AUTH).json()["token"]
        with run_prometheus(data_directory, url.port, token) as prometheus:

            def query_signal():
                response = prometheus.get("/api/v1/query", params={"query": "pinpitch_simulated"})
                return response.is_success and response.json()["data"]["result"]

            assert wait_until(query_signal)[0]["value"][1] == "1"


def test_container_log_is_rotated():
    compose = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())
    assert compose["services"]["pinpitch"]["logging"]["options"].keys() == {"max-size", "max-file"}
