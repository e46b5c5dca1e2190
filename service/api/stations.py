"""The route that lists the lines of other stations, so that one dashboard shows a whole plant."""

import asyncio
import ssl
import time

import httpx
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, ValidationError

from service.api.access import READ_ACCESS
from service.api.lines import Lines, LineState
from service.config.plant import Remote

_CACHE_TTL_S = 0.5
_REQUEST_TIMEOUT_S = 1.5

router = APIRouter(tags=["lines"], dependencies=READ_ACCESS)


class StationState(BaseModel):
    name: str
    url: str
    problem: str | None = Field(default=None, description="Why its lines are unknown.")
    lines: list[LineState] = Field(default=[])


class StationStates(BaseModel):
    items: list[StationState]


class StationCache:
    """Polls each station at most once per `_CACHE_TTL_S`, however many dashboards are open."""

    def __init__(self, stations: dict[str, Remote]) -> None:
        self._clients = {
            name: httpx.AsyncClient(base_url=station.url, **station.get_client_options())
            for name, station in stations.items()
        }
        self._lock = asyncio.Lock()
        self._fetched_at_s = -_CACHE_TTL_S
        self._states = list[StationState]()

    async def get_states(self) -> list[StationState]:
        async with self._lock:
            if time.monotonic() - self._fetched_at_s > _CACHE_TTL_S:
                self._states = await asyncio.gather(
                    *(_fetch_state(name, client) for name, client in self._clients.items())
                )
                self._fetched_at_s = time.monotonic()
            return self._states


async def _fetch_state(name: str, client: httpx.AsyncClient) -> StationState:
    state = StationState(name=name, url=str(client.base_url).rstrip("/"))
    try:
        response = await asyncio.wait_for(client.get("api/v1/lines"), _REQUEST_TIMEOUT_S)
        state.lines = Lines.model_validate_json(response.raise_for_status().content).items
    except httpx.HTTPStatusError as error:
        status_code = error.response.status_code
        needs_tls = status_code == 403 and client.base_url.scheme == "http"
        advice = "its url needs https://" if needs_tls else "check its token"
        state.problem = f"it answers {status_code}: {advice}"
    except ValidationError:
        state.problem = "its answer is not understood: run the same pinpitch everywhere"
    except (httpx.HTTPError, TimeoutError) as error:
        state.problem = (
            "its certificate is not trusted: check ca_file, and that it lists the url's host"
            if _is_certificate_error(error)
            else "it does not answer"
        )
    return state


def _is_certificate_error(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    is_match = isinstance(error, ssl.SSLCertVerificationError)
    return is_match or (cause is not None and _is_certificate_error(cause))


@router.get("/stations")
async def list_stations(request: Request) -> StationStates:
    """Lists the lines of the stations in the plant file."""
    return StationStates(items=await request.app.state.stations.get_states())
