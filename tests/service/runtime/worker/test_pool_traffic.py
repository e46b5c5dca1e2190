"""What crosses the network between a station and a pool's replica, here without Ray."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route

from service.api.connections import open_listener
from service.errors import InputError
from service.runtime.worker.pool import PoolDetector, _Replica
from tests.support.images import create_line_and_chain

POOL_TOKEN = "a-secret-for-the-pool"


@pytest.fixture
def node(monkeypatch):
    """A replica on loopback that logs its traffic. With `is_replaying`, it repeats a response."""
    monkeypatch.setenv("PINPITCH_POOL_TOKEN", POOL_TOKEN)
    monkeypatch.setattr("service.runtime.worker.pool._REQUEST_TIMEOUT_S", 300)
    replica = _Replica(None, POOL_TOKEN, 0)
    node = SimpleNamespace(traffic=b"", response=None, is_replaying=False)

    async def handle_request(request):
        node.traffic += repr(request.headers).encode() + await request.body()
        if not node.is_replaying:
            node.response = await replica(request)
        node.traffic += node.response.body
        return node.response

    app = Starlette(routes=[Route("/", handle_request, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off", log_config=None))
    with open_listener("127.0.0.1", 0) as listener:
        node.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield node
        server.should_exit = True
        thread.join()


def test_token_frames_and_pins_are_encrypted_and_cannot_be_replayed(node, tmp_path, monkeypatch):
    image = create_line_and_chain(tmp_path, 1024)[1].render_frame(0).image
    pool = PoolDetector([node.url])
    pins = pool(image)
    assert len(pins) >= 4
    for secret in POOL_TOKEN.encode(), image[512].tobytes(), np.ravel(pins.ellipses).tobytes():
        assert secret not in node.traffic

    node.is_replaying = True  # which would show a healthy chain for ever
    with pytest.raises(InputError, match="not authentic"):
        pool(image)
    node.is_replaying = False
    monkeypatch.setenv("PINPITCH_POOL_TOKEN", "another secret")
    with pytest.raises(InputError, match="status 401"):
        PoolDetector([node.url])(image)
