"""Builds the FastAPI application from the routers, the middleware and the error handler."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api import (
    alarms,
    calibration,
    commissioning,
    health,
    images,
    lines,
    links,
    maintenance,
    recordings,
    register,
    reports,
    settings,
    stations,
    surveys,
    videos,
)
from service.api.access import READ_ACCESS, AccessPolicy, TlsRequiredMiddleware, check_origin
from service.api.dependencies import describe_errors, reject_unknown_parameters
from service.api.idempotency import IdempotencyMiddleware
from service.api.jobs import MAX_IMAGE_BYTES, JobPool
from service.config.documents import describe_requirement
from service.errors import USER_FACING_ERRORS, ConflictError, FieldConflictError, StoreError
from service.runtime.command_queue import LineUnavailableError, UnconfirmedError
from service.runtime.line import Line
from service.runtime.register.chains import Register
from service.runtime.register.survey_queue import SurveyQueue
from service.storage.receipts import ReceiptStore
from service.storage.spreadsheets import MAX_SPREADSHEET_BYTES

_MAX_JSON_BYTES = 64 * 2**10
_MAX_UPLOAD_BYTES = {  # by the last segment of the path
    **dict.fromkeys(("measure", "photo", "photos"), MAX_IMAGE_BYTES),
    **dict.fromkeys(("survey", "surveys"), videos.MAX_VIDEO_BYTES),
    "import": MAX_SPREADSHEET_BYTES,
}
_STATUS_CODES: dict[type[Exception], int] = {
    ConflictError: 409,
    **dict.fromkeys((StoreError, LineUnavailableError, UnconfirmedError), 503),
}
_SECURITY_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    ),
]


class _SecurityMiddleware:
    """Rejects a body as soon as it is known to be too large, and adds `_SECURITY_HEADERS`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = _MAX_UPLOAD_BYTES.get(scope.get("path", "").rpartition("/")[2], _MAX_JSON_BYTES)
        received_bytes = 0

        async def receive_limited() -> Message:
            nonlocal received_bytes
            if int(Headers(scope=scope).get("content-length", 0)) <= limit:
                message = await receive()
                received_bytes += len(message.get("body", b""))
                if received_bytes <= limit:
                    return message
            raise HTTPException(413, f"the body is larger than the limit of {limit // 1024} KiB")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_SECURITY_HEADERS]
            await send(message)

        is_http = scope["type"] == "http"
        await self._app(scope, receive_limited if is_http else receive, send_with_headers)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    request.state.error = error  # for `IdempotencyMiddleware`
    if isinstance(error, FieldConflictError):
        errors = [{"loc": ("body", error.key), "msg": str(error), "type": "value_error"}]
        return JSONResponse({"detail": str(error), "errors": errors}, 409)
    if not isinstance(error, RequestValidationError):
        return JSONResponse({"detail": str(error)}, _STATUS_CODES.get(type(error), 400))
    # The key `input` is left out: it may be huge, or not serializable as JSON.
    details = [
        {"loc": detail["loc"], "msg": describe_requirement(detail), "type": detail["type"]}
        for detail in error.errors()
    ]
    if isinstance(error.body, bytes):
        details[0]["msg"] = "send the body with the header Content-Type: application/json"
    return JSONResponse({"detail": details}, 422)


def create_app(
    served_lines: list[Line],
    access: AccessPolicy,
    jobs: JobPool,
    receipts: ReceiptStore,
    render_metrics: Callable[[], bytes],
    is_stopping: Callable[[], bool],
) -> FastAPI:
    app = FastAPI(
        title="pinpitch",
        version=version("pinpitch"),
        openapi_url=None,  # disables FastAPI's own pages, which load scripts from another host
        dependencies=[Depends(check_origin), Depends(reject_unknown_parameters)],
        responses=describe_errors(400, 401, 403, 404, 413, 421, 503),
    )
    app.state.lines = {line.config.id: line for line in served_lines}
    app.state.access = access
    app.state.jobs = jobs
    app.state.survey_lock = asyncio.Lock()
    app.state.render_metrics = render_metrics
    app.state.is_stopping = is_stopping
    app.state.stations = stations.StationCache(access.plant.stations)
    for module in (
        *(lines, alarms, links, reports, images, videos, maintenance),
        *(calibration, settings, commissioning, recordings, stations),
    ):
        app.include_router(module.router, prefix="/api/v1")
    app.include_router(health.router)
    app.add_middleware(IdempotencyMiddleware, receipts)
    app.add_middleware(TlsRequiredMiddleware, access)
    app.add_middleware(_SecurityMiddleware)
    for error_type in (*USER_FACING_ERRORS, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)

    @app.get("/openapi.json", include_in_schema=False, dependencies=READ_ACCESS)
    def get_openapi() -> JSONResponse:
        return JSONResponse(app.openapi())

    @app.get("/", include_in_schema=False)
    async def open_dashboard() -> RedirectResponse:
        return RedirectResponse("dashboard/")

    # These files hold no data: the page signs in and reads the API like any other client.
    app.mount("/dashboard", StaticFiles(packages=[("service", "web")], html=True))
    return app


def add_register_routes(app: FastAPI, chain_register: Register, survey_queue: SurveyQueue) -> None:
    app.state.register = chain_register
    app.state.survey_queue = survey_queue
    for module in register, surveys:
        app.include_router(module.router, prefix="/api/v1")
