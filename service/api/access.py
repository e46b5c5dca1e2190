"""Authentication and authorization."""

import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, get_args

from fastapi import Depends, HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.types import ASGIApp, Receive, Scope, Send

from service.config.plant import Plant, is_listed, is_loopback
from service.storage.tokens import Principal, Role, TokenStore

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_ROLES: tuple[Role, ...] = get_args(Role)  # by increasing privilege
_PLAIN_HTTP_PATHS = "/api/v1/health", "/api/v1/ready"  # they take no token and give no data
_PROXY_HEADER = re.compile(
    r"via|.*forwarded.*|x-(original|envoy)-.+|.+-(real|client|connecting)-ip"
)


@dataclass(frozen=True)
class AccessPolicy:
    tokens: TokenStore
    is_public: bool  # reads need no token; only for the demo, whose data is simulated
    plant: Plant

    def is_allowed_host(self, host: str) -> bool:
        """Accepts only IP addresses and this service's names, to prevent DNS rebinding."""
        try:
            return bool(ipaddress.ip_address(host))
        except ValueError:
            names = "localhost", socket.gethostname(), *self.plant.http.names
            return host.rstrip(".") in (name.lower() for name in names)

    def allows_plain_http(self, client_host: str) -> bool:
        """True for listed clients, and on loopback, where nothing crosses a network."""
        networks = self.plant.plc.addresses + self.plant.http.insecure_addresses
        return is_loopback(client_host) or is_listed(client_host, networks)


class TlsRequiredMiddleware:
    """Redirects a browser from plain HTTP to HTTPS, and rejects the API's other plain requests.

    An API client is not redirected: it would work, and send its token in clear text every time.
    """

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = (
            scope.get("scheme") != "http"
            or scope["path"] in _PLAIN_HTTP_PATHS
            or (scope["client"] and self._policy.allows_plain_http(scope["client"][0]))
        )
        handler = self._app if is_allowed else self._create_refusal(Request(scope))
        await handler(scope, receive, send)

    def _create_refusal(self, request: Request) -> Response:
        url = request.url
        is_page = url.path == "/" or url.path.startswith("/dashboard")
        if is_page and self._policy.is_allowed_host(url.hostname or ""):
            return RedirectResponse(url.replace(scheme="https", port=url.port or 80))
        client_host = request.client.host if request.client else "this address"
        detail = (
            f"plain HTTP is not accepted from {client_host}: use https:// on the same port, or "
            "list the address in plc.addresses or http.insecure_addresses in the plant file"
        )
        return JSONResponse({"detail": detail}, 403)


async def check_origin(request: Request) -> None:
    """Rejects an unknown `Host` header, and cross-site writes."""
    policy: AccessPolicy = request.app.state.access
    if not policy.is_allowed_host(request.url.hostname or ""):
        raise HTTPException(
            421, "this service does not go by that name: add it to http.names in the plant file"
        )
    is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if is_cross_site and request.method not in ("GET", "HEAD"):
        raise HTTPException(403, "a page from another site may not write here")


def _authorize_role(request: Request, bearer: Bearer, role: Role) -> Principal:
    """Returns the token's principal. Raises 401 or 403 unless it has at least `role`."""
    policy: AccessPolicy = request.app.state.access
    if (
        bearer is None
        or (principal := policy.tokens.authenticate_token(bearer.credentials)) is None
    ):
        if bearer is None:
            message = "this needs the header Authorization: Bearer TOKEN"
        elif policy.tokens.is_suspended(bearer.credentials):
            message = "the token comes from a restored backup: an admin must confirm it first"
        else:
            message = "the token is wrong or revoked"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    if _ROLES.index(principal.role) < _ROLES.index(role):
        raise HTTPException(
            403, f"this needs the role {role}, and {principal.name} has the role {principal.role}"
        )
    return principal


def _require_role(role: Role) -> Callable[[Request, Bearer], Awaitable[str]]:
    """Returns a dependency that gives the principal's name, for the audit trail."""

    async def get_actor(request: Request, bearer: Bearer) -> str:
        return _authorize_role(request, bearer, role).name

    return get_actor


async def get_principal(request: Request, bearer: Bearer) -> Principal:
    return _authorize_role(request, bearer, "viewer")


def _is_proxied(request: Request) -> bool:
    return any(map(_PROXY_HEADER.fullmatch, request.headers))


def can_read(request: Request, bearer: Bearer) -> bool:
    """Streams poll this, as tokens can be revoked.

    The peer's address grants nothing: a proxy on this computer makes any client look local.
    """
    policy: AccessPolicy = request.app.state.access
    return policy.is_public or bool(bearer and policy.tokens.authenticate_token(bearer.credentials))


async def require_reader(request: Request, bearer: Bearer) -> None:
    if not can_read(request, bearer):
        _authorize_role(request, bearer, "viewer")


async def require_plc_or_reader(request: Request, bearer: Bearer) -> None:
    policy: AccessPolicy = request.app.state.access
    is_plc = request.client and is_listed(request.client.host, policy.plant.plc.addresses)
    if not is_plc or _is_proxied(request):
        await require_reader(request, bearer)


READ_ACCESS = [Depends(require_reader)]
Operator = Annotated[str, Depends(_require_role("operator"))]
Admin = Annotated[str, Depends(_require_role("admin"))]
