"""Runs nginx and Prometheus on loopback, in front of a service."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.serving import TIMEOUT_S, find_free_port, find_tool, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


@contextmanager
def _run_server(command, port):
    """Yields a client for the server, once that answers."""
    url = f"http://127.0.0.1:{port}"
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False) as client,
    ):

        def is_answering():
            assert process.poll() is None, f"{command[0]} has exited"
            with suppress(httpx.TransportError):
                return client.get("/").status_code != 503
            return False

        try:
            wait_until(is_answering)
            yield client
        finally:
            process.kill()


def run_nginx(directory, upstream_url):
    """Proxies with a bare `proxy_pass`, which rewrites Host and adds no header."""
    port = find_free_port()
    temporary_paths = "".join(
        f"{name}_temp_path {directory};"
        for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (config := directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {directory}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {temporary_paths}\n"
        f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream_url}; }} }} }}\n"
    )
    return _run_server([find_tool("nginx"), "-e", "stderr", "-c", config], port)


def run_prometheus(directory, service_port, token):
    """Runs deploy/prometheus.yml in `directory`, which must have http-certificate.pem."""
    port = find_free_port()
    text = (DEPLOY_DIRECTORY / "prometheus.yml").read_text()
    text = text.replace(":8000", f":{service_port}").replace("interval: 5s", "interval: 1s")
    (config := directory / "prometheus.yml").write_text(text)
    (directory / "pinpitch-token").write_text(token)
    shutil.copy(DEPLOY_DIRECTORY / "alerts.yml", directory)
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={directory}/series",
        f"--web.listen-address=127.0.0.1:{port}",
        "--log.level=error",
    ]
    return _run_server([find_tool("prometheus"), *options], port)
