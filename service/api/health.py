"""Routes for the service as a whole: health, metrics and tokens."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from service.api.access import READ_ACCESS, Admin, get_principal
from service.api.dependencies import describe_errors, wait_until_stored
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, WindowQuery
from service.runtime.line import Line
from service.storage.records import AuditEntry
from service.storage.tokens import Principal, Role, TokenStore

router = APIRouter(tags=["service"])


class Health(BaseModel):
    alive: bool = True


class Readiness(BaseModel):
    ready: bool = Field(
        description="Every line sees its chain without a fault, and the store works."
    )


class TokenRequest(BaseModel, extra="forbid"):
    name: str = Field(pattern=r"^\w[\w.@-]{0,63}$")
    role: Role


class NewToken(TokenRequest):
    token: str = Field(description="Shown this once.")


async def _get_tokens(request: Request) -> TokenStore:
    tokens: TokenStore = request.app.state.access.tokens
    return tokens


TokensDependency = Annotated[TokenStore, Depends(_get_tokens)]


def _is_line_ready(line: Line) -> bool:
    signals = line.snapshot.compute_signals()
    return bool(signals.valid and not signals.fault and not line.store_problem)


@router.get("/api/v1/health")
async def get_health() -> Health:
    """Confirms that the service responds. This implies nothing about any chain."""
    return Health()


@router.get("/api/v1/ready", responses={503: {"model": Readiness}})
async def get_readiness(request: Request, response: Response) -> Readiness:
    is_ready = all(map(_is_line_ready, request.app.state.lines.values()))
    response.status_code = 200 if is_ready else 503
    return Readiness(ready=is_ready)


@router.get(
    "/metrics",
    dependencies=READ_ACCESS,
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
def get_metrics(request: Request) -> Response:
    """Returns the metrics in Prometheus's text format."""
    return Response(request.app.state.render_metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/api/v1/me")
async def get_current_user(principal: Annotated[Principal, Depends(get_principal)]) -> Principal:
    """Returns the name and the role of the request's token."""
    return principal


@router.get("/api/v1/tokens")
async def list_tokens(actor: Admin, tokens: TokensDependency) -> Page[Principal]:
    return Page(items=tokens.list_principals(), next=None)


@router.post("/api/v1/tokens", responses=describe_errors(409))
def create_token(actor: Admin, tokens: TokensDependency, body: TokenRequest) -> NewToken:
    return NewToken(**vars(body), token=tokens.create_token(body.name, body.role, actor))


@router.delete("/api/v1/tokens/{name}", responses=describe_errors(409))
def revoke_token(actor: Admin, tokens: TokensDependency, name: str) -> Principal:
    if (revoked := tokens.revoke_token(name, actor)) is None:
        raise HTTPException(404, f"there is no token named {name!r}")
    return wait_until_stored(revoked)


@router.post("/api/v1/tokens/{name}/confirm", responses=describe_errors(409))
def confirm_token(actor: Admin, tokens: TokensDependency, name: str) -> Principal:
    """Reactivates a token that a restore has suspended, because it may have been revoked since."""
    if (confirmed := tokens.confirm_token(name, actor)) is None:
        raise HTTPException(404, f"there is no token named {name!r}")
    return wait_until_stored(confirmed)


@router.get("/api/v1/audit", response_model=Page[AuditEntry], responses=CSV_RESPONSES)
def list_service_audit_entries(
    output: FormatQuery, actor: Admin, tokens: TokensDependency, window: WindowQuery
) -> Response:
    """Lists who created and revoked tokens, and how the plant file has changed."""
    return output.render_window(AuditEntry, tokens.records.list_audit_entries(window), window)
