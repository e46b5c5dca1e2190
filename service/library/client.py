"""A client of the REST API."""

import os
import ssl
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self

import httpx

from service.library.measuring import FilePath

type Json = Any


class ApiError(Exception):
    """The service refused a request, with the HTTP status `status`."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class Client:
    """A client of the REST API. Paths start after `/api/v1/`, and results are parsed JSON.

    `token` defaults to the environment variable PINPITCH_TOKEN. `certificate` is the file of a
    service's self-signed certificate. A refusal raises `ApiError`, and a failed connection
    `httpx.TransportError`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        token: str | None = None,
        *,
        certificate: FilePath | None = None,
        timeout_s: float = 180.0,
    ) -> None:
        token = (token or os.environ.get("PINPITCH_TOKEN", "")).strip()
        self._http = httpx.Client(
            base_url=f"{url.rstrip('/').removesuffix('/api/v1')}/api/v1/",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=ssl.create_default_context(cafile=certificate) if certificate else True,
            timeout=timeout_s,
            trust_env=False,  # a plant's service is not behind the proxy for the internet
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def send_request(
        self,
        method: str,
        path: str,
        body: Json = None,
        *,
        file: FilePath | None = None,
        **query: object,
    ) -> Json:
        """Calls any route, with `body` as JSON or the content of `file`, and `query` as parameters.

        Returns parsed JSON, or bytes for another type of response, or None if there is no content.
        """
        url = httpx.URL(path.lstrip("/"))
        if not url.is_relative_url:  # the token must go to no other host
            raise ValueError(f"path must be relative to /api/v1/, not {path!r}")
        parameters: dict[str, Any] = {
            name: value for name, value in query.items() if value is not None
        }
        url = url.copy_merge_params(parameters)
        if file is None:
            response = self._http.request(method, url, json=body)
        else:
            with Path(file).open("rb") as content:
                response = self._http.request(method, url, content=content)
        is_json = response.headers.get("content-type") == "application/json"
        if not response.is_success:
            detail = response.json().get("detail") if is_json else response.reason_phrase
            raise ApiError(response.status_code, _format_detail(detail))
        return response.json() if is_json and response.content else response.content or None

    def iter_items(self, path: str, **query: Any) -> Iterator[Json]:
        """Yields the items of a list, such as `lines/belt-1/alarms`, through all its pages."""
        cursor_name = "start" if path.endswith("links") else "before"
        while True:
            page = self.send_request("GET", path, **query)
            yield from page["items"]
            if page["next"] is None:
                return
            query[cursor_name] = page["next"]

    def list_lines(self) -> list[Json]:
        """Returns the state of each line that has a camera."""
        return list(self.iter_items("lines"))

    def list_chains(self) -> list[Json]:
        """Returns every chain in the register, the most urgent first."""
        return list(self.iter_items("chains"))

    def add_chain(self, asset: str, **settings: object) -> Json:
        """Adds a chain to the register. `settings` must include `chain` or `pitch_mm`."""
        return self.send_request("POST", "chains", {"asset": asset, **settings})

    def add_reading(self, chain_id: int, day: date | str, **values: object) -> Json:
        """Adds a caliper reading: `length_mm` and `pitches`, or `elongation_pct`."""
        body = {"kind": "caliper", "date": str(day), **values}
        return self.send_request("POST", f"chains/{chain_id}/readings", body)

    def import_readings(self, file: FilePath, *, commit: bool = False, **options: Any) -> Json:
        """Previews the import of a CSV or xlsx file, or with `commit` stores it."""
        return self.send_request("POST", "chains/import", file=file, commit=commit, **options)

    def upload_survey(self, chain_id: int, video: FilePath, **options: Any) -> Json:
        """Queues a video of a registered chain. Returns the survey, whose `state` is `queued`."""
        path = f"chains/{chain_id}/surveys"
        return self.send_request("POST", path, file=video, name=Path(video).name, **options)

    def get_shutdown_plan(
        self, shutdown: date | str, next_shutdown: date | str, **options: Any
    ) -> Json:
        """Returns what to replace at `shutdown`. With `format="xlsx"`, it returns that file's bytes."""
        dates: dict[str, Any] = {"shutdown": shutdown, "next_shutdown": next_shutdown}
        return self.send_request("GET", "shutdown-plan", **dates, **options)


def _format_detail(detail: str | list[Mapping[str, Any]]) -> str:
    if isinstance(detail, list):
        return "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in detail)
    return detail
