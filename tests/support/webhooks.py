"""A webhook receiver on loopback."""

import json
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

WEBHOOK_TOKEN = "hook-secret"


@dataclass
class WebhookReceiver:
    url: str = ""
    get_status: Callable[[dict], int] = lambda message: 204
    received: list[dict] = field(default_factory=list)
    accepted: list[dict] = field(default_factory=list)  # those that were answered with 204


@contextmanager
def run_webhook_receiver():
    """Answers a POST with `get_status(message)`, or with 401 unless it has WEBHOOK_TOKEN."""
    receiver = WebhookReceiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_authorized = self.headers["Authorization"] == f"Bearer {WEBHOOK_TOKEN}"
            status = receiver.get_status(message) if is_authorized else 401
            receiver.received.append(message)
            if status == 204:
                receiver.accepted.append(message)
            self.send_response_only(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        receiver.url = f"http://127.0.0.1:{server.server_port}/alarms"
        try:
            yield receiver
        finally:
            server.shutdown()
