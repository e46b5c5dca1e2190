"""The detection pool on a real Ray cluster."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.images import PINPITCH
from tests.support.serving import TIMEOUT_S, find_free_port


@contextmanager
def run_ray_pool(directory):
    """Serves the pool on two nodes on loopback. Yields their URLs, and a function that kills one."""
    # Without this file, Ray queries cloud metadata addresses.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    closed_url = f"http://127.0.0.1:{find_free_port()}"
    ports = find_free_port(), find_free_port()
    env = os.environ | {
        "HOME": str(directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Any request for another host fails at this proxy.
        "http_proxy": closed_url,
        "https_proxy": closed_url,
        "no_proxy": "127.0.0.1,localhost",
        # Makes Ray use loopback as its own address, and listen nowhere else.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(ports[1]),
        "RAY_raylet_start_wait_time_s": str(TIMEOUT_S),
    }
    token_command = [PINPITCH.with_name("ray"), "get-auth-token", "--generate"]
    subprocess.run(token_command, env=env, check=True, capture_output=True)
    cluster_command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    with subprocess.Popen(
        cluster_command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("address"))
        options = "--address", address, "--port", str(ports[0]), "--replicas", "2"
        subprocess.run([PINPITCH, "pool", *options], env=env, check=True, timeout=2 * TIMEOUT_S)
        urls = [f"http://127.0.0.1:{port}/" for port in ports]
        yield urls, lambda: print(file=cluster.stdin, flush=True)
