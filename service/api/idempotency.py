"""Executes a write once per `Idempotency-Key`, and replays its response to each retry."""

import asyncio
import hashlib
from collections import deque

from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.runtime.command_queue import UnconfirmedError
from service.storage.receipts import KeyedRequest, Receipt, ReceiptStore, current_request

_MAX_RESPONSE_BYTES = 16 * 2**10  # a larger one is a measurement, which can be repeated
_PREFETCH_BYTES = 64 * 2**10
_STORE_TIMEOUT_S = 2.0
_SECRET_PATH = "/api/v1/tokens"  # its response has a token, which is never stored
_MISMATCH_MESSAGE = "this Idempotency-Key was used with another body or query: choose a new key"


class _HashedBody:
    """Hashes a request's query and body as they pass, so that no upload is held in memory."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._digest = hashlib.sha256(scope["query_string"] + b"\n")
        self._prefetched = deque[Message]()
        self.is_complete = False

    def get_fingerprint(self) -> str:
        return self._digest.hexdigest()

    async def prefetch_start(self) -> None:
        """Reads a small body whole, since a route that takes no body would not read it."""
        byte_count = 0
        while not self.is_complete and byte_count <= _PREFETCH_BYTES:
            self._prefetched.append(message := await self._read_chunk())
            byte_count += len(message.get("body", b""))

    async def discard_rest(self) -> None:
        while not self.is_complete:
            await self._read_chunk()

    async def receive_message(self) -> Message:
        return self._prefetched.popleft() if self._prefetched else await self._hash_next()

    async def _read_chunk(self) -> Message:
        if (message := await self._hash_next())["type"] == "http.disconnect":
            raise ClientDisconnect
        return message

    async def _hash_next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request":
            self._digest.update(message.get("body", b""))
            self.is_complete = not message.get("more_body")
        return message


class IdempotencyMiddleware:
    """Relies on the exception handler to store a request's error as `request.state.error`."""

    def __init__(self, app: ASGIApp, receipts: ReceiptStore) -> None:
        self._app = app
        self._receipts = receipts
        self._running = dict[str, asyncio.Event]()  # by key; set when the request ends

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (key := _compute_key(scope)) is None:
            return await self._app(scope, receive, send)
        body = _HashedBody(scope, receive)
        try:
            await body.prefetch_start()
            while key in self._running:
                await self._running[key].wait()
            if receipt := self._receipts.find_receipt(key):
                await body.discard_rest()
        except ClientDisconnect:
            return None
        except HTTPException as error:  # the body is too large
            response = JSONResponse({"detail": error.detail}, error.status_code)
            return await response(scope, receive, send)
        if receipt:
            return await _replay_response(receipt, body.get_fingerprint())(scope, receive, send)
        self._running[key] = asyncio.Event()
        try:
            return await self._execute_request(key, scope, body, send)
        finally:
            self._running.pop(key).set()

    async def _execute_request(self, key: str, scope: Scope, body: _HashedBody, send: Send) -> None:
        request = KeyedRequest(
            key,
            self._receipts.allocate_sequence(),
            body.get_fingerprint,
            lambda result: type(result) is scope["route"].response_model,
        )
        state = scope.setdefault("state", {})
        start: Message | None = None

        async def record_and_send(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                start = message
                return
            if start:
                content = message.get("body", b"")
                is_replayable = body.is_complete and not message.get("more_body")
                await self._record_response(
                    request,
                    start["status"],
                    content if is_replayable and len(content) <= _MAX_RESPONSE_BYTES else None,
                    isinstance(state.get("error"), UnconfirmedError),
                    scope["path"] == _SECRET_PATH,
                )
                await send(start)
                start = None
            await send(message)

        context_token = current_request.set(request)
        try:
            await self._app(scope, body.receive_message, record_and_send)
        finally:
            current_request.reset(context_token)

    async def _record_response(
        self,
        request: KeyedRequest,
        status: int,
        content: bytes | None,
        is_unconfirmed: bool,
        is_secret: bool,
    ) -> None:
        """Keeps the response to a request that had an effect. A rejected one may be retried."""
        receipts = self._receipts
        if status >= 300 and not is_unconfirmed:
            request.is_answered = True
            if request.has_written:
                receipts.delete_receipt(request.key)
            return
        if content is None:
            return
        receipt = request.create_receipt(status, content.decode())
        if is_unconfirmed:  # it is repeated until the write's commit replaces it
            if receipts.find_receipt(request.key) is None:
                receipts.cache_receipt(receipt)
            return
        request.is_answered = True
        receipts.cache_receipt(receipt)
        if stored := receipts.store_receipt(request.create_receipt() if is_secret else receipt):
            await asyncio.wait([asyncio.wrap_future(stored)], timeout=_STORE_TIMEOUT_S)


def _compute_key(scope: Scope) -> str | None:
    """Returns None unless the request is a write with a key and a token that is still valid."""
    if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
        return None
    headers = Headers(scope=scope)
    _, token = get_authorization_scheme_param(headers.get("authorization"))
    tokens = scope["app"].state.access.tokens
    if "idempotency-key" not in headers or not tokens.authenticate_token(token):
        return None
    parts = headers["idempotency-key"], token, scope["method"], scope["path"]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _replay_response(receipt: Receipt, fingerprint: str) -> Response:
    if fingerprint != receipt.fingerprint:
        detail = {"loc": ["header", "Idempotency-Key"], "msg": _MISMATCH_MESSAGE}
        return JSONResponse({"detail": [detail | {"type": "value_error"}]}, 422)
    return Response(receipt.body, receipt.status, media_type="application/json")
