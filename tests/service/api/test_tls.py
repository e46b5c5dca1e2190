"""TLS and plain HTTP on one port, with a server in this process."""

import asyncio
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn

from service.api.access import AccessPolicy
from service.api.app import create_app
from service.api.connections import create_protocol_class, open_listener
from service.api.stations import StationCache
from service.config.plant import Http, Plant, Remote
from service.server import _create_ssl_context
from service.storage.store import open_store
from service.storage.tokens import TokenStore
from tests.support.serving import AUTH, TIMEOUT_S, TOKEN, create_certificate, wait_until

PLANT = Plant.model_validate(
    {
        "plc": {"addresses": ["192.0.2.10", "127.0.0.3"]},
        "http": {"insecure_addresses": ["192.0.2.30"]},
    }
)
HEALTH_REQUEST = b"GET /api/v1/health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("data")) as store:
        access = AccessPolicy(TokenStore(store.database, store.directory, TOKEN), False, PLANT)
        yield create_app([], access, None, store.receipts, bytes, lambda: False)


@contextmanager
def run_server(app, ssl_context):
    """Yields the port on loopback, and the server's set of connections."""
    protocol_class = create_protocol_class(PLANT.plc.addresses, ssl_context)
    config = uvicorn.Config(app, http=protocol_class, ws="none", lifespan="off", log_config=None)
    config.timeout_graceful_shutdown = 1  # an idle client does not answer the TLS shutdown
    server = uvicorn.Server(config)
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=asyncio.run, args=[server.serve([listener])])
        thread.start()
        try:
            yield listener.getsockname()[1], server.server_state.connections
        finally:
            server.should_exit = True
            thread.join()


def test_plain_http_is_served_only_on_loopback_and_to_listed_addresses(app):
    def send_request(client_host, path, scheme="http", headers=AUTH):
        transport = httpx.ASGITransport(app, client=(client_host, 50_000))
        client = httpx.AsyncClient(transport=transport, headers=headers)
        return asyncio.run(client.get(f"{scheme}://192.0.2.1:8000{path}"))

    for client_host in "127.0.0.1", "::1", "192.0.2.10", "192.0.2.30":
        assert send_request(client_host, "/api/v1/lines").status_code == 200
        assert send_request(client_host, "/api/v1/lines", headers={}).status_code == 401
    refusal = send_request("192.0.2.50", "/api/v1/lines")
    assert (refusal.status_code, "use https://" in refusal.json()["detail"]) == (403, True)
    assert send_request("192.0.2.50", "/api/v1/lines", "https").status_code == 200
    assert send_request("192.0.2.50", "/api/v1/health").status_code == 200
    for path in "/", "/dashboard/":
        assert (
            send_request("192.0.2.50", path).headers["location"] == f"https://192.0.2.1:8000{path}"
        )


def test_certificate_is_created_once_and_only_beyond_loopback(tmp_path):
    path = tmp_path / "http-certificate.pem"
    assert _create_ssl_context(Http(), "127.0.0.1", tmp_path) is None and not path.exists()
    _create_ssl_context(Http(), "0.0.0.0", tmp_path)
    original = path.read_bytes()
    _create_ssl_context(Http(), "0.0.0.0", tmp_path)
    assert path.read_bytes() == original
    path.write_bytes(original[:100])
    assert _create_ssl_context(Http(), "0.0.0.0", tmp_path)


def test_other_station_is_read_with_its_certificate_and_reported_without_it(app, tmp_path):
    create_certificate(tmp_path)
    (tmp_path / "token").write_text(TOKEN)
    settings = Http(certificate=tmp_path / "cert.pem", key=tmp_path / "key.pem")
    with run_server(app, _create_ssl_context(settings, "127.0.0.1", tmp_path)) as (port, _):
        remote = {"url": f"https://127.0.0.1:{port}", "token_file": tmp_path / "token"}
        stations = {"a": Remote(**remote, ca_file=settings.certificate), "b": Remote(**remote)}

        def get_problems():
            states = asyncio.run(StationCache(stations).get_states())
            problems = [state.problem for state in states]
            return "it does not answer" not in problems and problems  # as on a stalled machine

        trusted, untrusted = wait_until(get_problems)
    assert trusted is None and untrusted.startswith("its certificate is not trusted")


def test_stalled_handshakes_count_towards_the_limit_and_evict_no_plc(
    app, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("service.api.connections.MAX_CONNECTIONS", 10)
    server_context = _create_ssl_context(Http(), "0.0.0.0", tmp_path)
    client_context = ssl.create_default_context(cafile=tmp_path / "http-certificate.pem")
    with ExitStack() as clients, run_server(app, server_context) as (port, connections):

        def open_connection(source_address="127.0.0.1"):
            client = socket.create_connection(("127.0.0.1", port), TIMEOUT_S, (source_address, 0))
            return clients.enter_context(client)

        def assert_served(client):
            client.sendall(HEALTH_REQUEST)
            assert client.recv(999).startswith(b"HTTP/1.1 200")

        plc = open_connection("127.0.0.3")
        stalled_clients = []
        for first_bytes in [b"", b"\x16\x03", b"GET /"] * 10:
            stalled_clients.append(open_connection())
            stalled_clients[-1].sendall(first_bytes)
            with client_context.wrap_socket(open_connection(), server_hostname="localhost") as tls:
                assert_served(tls)
        assert [client.recv(1) for client in stalled_clients[:15]] == [b""] * 15
        assert len(connections) <= 11
        assert_served(plc)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
