"""Detection on a shared pool: the detector behind Ray Serve, and the client that lines use.

A request is a POST with the query parameters `width`, `height` and `expected` (the number of
predicted pins). Its body is the 8-bit pixels, followed by the predicted ellipses (expected, 5) as
little-endian float64. The response is the fields of `Pins` in the safetensors format. Both
bodies are encrypted: see `ExchangeCipher`.
"""

import itertools
import os
import time
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from safetensors.numpy import load, save

from camera.frame import Image
from camera.sources.images import require_size
from models.detection.detector import Detector
from models.detection.loading import DeviceDetector
from models.detection.pins import Pins
from models.geometry.ellipse import Floats
from models.geometry.pyramid import Pyramid, to_pyramid
from service.errors import InputError, SetupError
from service.runtime.worker.pool_cipher import OVERHEAD_BYTES, ExchangeCipher, derive_pool_key

_REQUEST_TIMEOUT_S = 1.5  # a later response would be too old to count as a valid frame
_RETRY_DELAY_S = 10.0  # for which a node that has failed is tried last
_MAX_PREDICTED_PINS = 10_000
_ELLIPSE_BYTES = 5 * 8
# With its default of three checks of 5 s, Ray Serve kills a proxy that starts slowly on a busy node.
_CONTROLLER_ENVIRONMENT = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


def get_pool_token() -> str:
    if not (token := os.environ.get("PINPITCH_POOL_TOKEN", "").strip()):
        raise SetupError("set PINPITCH_POOL_TOKEN to one secret for the pool and its stations")
    return token


class PoolDetector:
    """Sends frames to the pool's nodes in round-robin order, and fails over to the next node."""

    name = "pool"

    def __init__(self, urls: list[str]) -> None:
        self._pool_key = derive_pool_key(get_pool_token())
        self._client = httpx.Client(timeout=_REQUEST_TIMEOUT_S, trust_env=False)
        self._urls = urls
        self._request_counter = itertools.count()
        self._retry_at_s = dict.fromkeys(urls, 0.0)

    def __call__(self, image: Image | Pyramid, expected: Floats | None = None) -> Pins:
        image = to_pyramid(image)[0]
        ellipses = np.empty((0, 5)) if expected is None else expected
        body = b"".join([np.ascontiguousarray(image).data, ellipses.astype("<f8").tobytes()])
        query = {"width": image.shape[1], "height": image.shape[0], "expected": len(ellipses)}
        cipher = ExchangeCipher(self._pool_key, str(httpx.QueryParams(query)))
        headers = {"Authorization": cipher.authorization}
        body = cipher.encrypt_body("request", body)
        first_index = next(self._request_counter) % len(self._urls)
        urls = self._urls[first_index:] + self._urls[:first_index]
        now_s = time.monotonic()
        for url in sorted(urls, key=lambda url: now_s < self._retry_at_s[url]):
            try:
                response = self._client.post(url, params=query, headers=headers, content=body)
                if not response.is_success:
                    reason = f"status {response.status_code}"
                elif content := cipher.decrypt_body("response", response.content):
                    return Pins(**load(content))
                else:
                    reason = "its response is not authentic"
            except httpx.HTTPError as error:
                reason = type(error).__name__
            self._retry_at_s[url] = now_s + _RETRY_DELAY_S
        raise InputError(f"no node of the detection pool answers ({reason})")


class _Replica:
    def __init__(self, weights: Path | None, token: str, gpu_fraction: float) -> None:
        # Ray hides the other GPUs only from a replica with a fraction above 0.
        self._detector = DeviceDetector(weights, "auto" if gpu_fraction else "cpu")
        self._pool_key = derive_pool_key(token)

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import Response

        header = request.headers.get("authorization", "")
        cipher = ExchangeCipher.from_authorization(
            self._pool_key, str(request.query_params), header
        )
        if cipher is None:
            return Response(status_code=401)
        height, width, pin_count = (
            int(text) if (text := request.query_params.get(name, "")).isdecimal() else 0
            for name in ("height", "width", "expected")
        )
        try:
            require_size("the frame", width, height)
        except InputError:
            return Response(status_code=400)
        pixel_count = height * width
        body_length = str(pixel_count + _ELLIPSE_BYTES * pin_count + OVERHEAD_BYTES)
        is_complete = request.headers.get("content-length") == body_length
        if not (pixel_count and is_complete) or pin_count > _MAX_PREDICTED_PINS:
            return Response(status_code=400)
        if (body := cipher.decrypt_body("request", await request.body())) is None:
            return Response(status_code=401)
        image = np.frombuffer(body, np.uint8, pixel_count).reshape(height, width)
        ellipses = np.frombuffer(body, "<f8", offset=pixel_count).reshape(pin_count, 5)
        pins = self._detector(image, ellipses if pin_count else None)
        columns = {name: np.ascontiguousarray(column) for name, column in vars(pins).items()}
        return Response(cipher.encrypt_body("response", save(columns)))


def deploy_pool(
    address: str,
    host: str,
    port: int,
    replica_count: int,
    gpu_fraction: float,
    weights: Path | None,
) -> None:
    """Deploys the pool and returns once it serves. Ray keeps it running and replaces dead replicas."""
    token = get_pool_token()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    Detector.from_file(weights)  # reports invalid weights here, not in a replica's log
    try:
        import ray
        from ray import serve
    except ImportError:
        raise SetupError("the pool needs pinpitch's extra `pool` installed") from None
    try:
        ray.init(address, logging_level="error", log_to_driver=False)
    except ConnectionError as error:
        raise SetupError(
            f"no Ray cluster answers at {address}: start one with `ray start --head`"
        ) from error
    serve.start(
        http_options={"host": host, "port": port},
        proxy_location="EveryNode",
        controller_options={"runtime_env": {"env_vars": _CONTROLLER_ENVIRONMENT}},
    )
    deployment = serve.deployment(
        _Replica,
        name="detector",
        num_replicas=replica_count,
        max_ongoing_requests=2,
        health_check_period_s=2,
        health_check_timeout_s=10,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpu_fraction},
        logging_config={"enable_access_log": False},
    )
    serve.run(deployment.bind(weights and weights.absolute(), token, gpu_fraction), name="pinpitch")
