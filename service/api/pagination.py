"""Pages of a list, as JSON or CSV."""

import csv
import io
import json
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Query, Request, Response
from pydantic import BaseModel, BeforeValidator, Field

from service.api.dependencies import MAX_ID, Responses, create_query_error
from service.storage.records import Window

CSV_RESPONSES: Responses = {200: {"content": {"text/csv": {}}}}


def _parse_time(text: str, time_of_day: time) -> datetime:
    """Parses ISO 8601. A date alone gets `time_of_day`, and a time without an offset is UTC."""
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(text), time_of_day, UTC)
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("expected a date or a time, as in 2026-03-01T06:00:00Z") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


TimeQuery = Annotated[
    datetime | None,
    BeforeValidator(lambda text: _parse_time(text, time.min)),
    Query(description="An ISO 8601 date or time; UTC unless it has an offset."),
]


async def _parse_period(
    since: TimeQuery = None,
    until: Annotated[
        datetime | None,
        BeforeValidator(lambda text: _parse_time(text, time.max)),
        Query(description="Like `since`. A date includes that whole day; a time is excluded."),
    ] = None,
) -> tuple[datetime | None, datetime | None]:
    if since and until and until < since:
        raise create_query_error("until", "until is earlier than since")
    return since, until


PeriodQuery = Annotated[tuple[datetime | None, datetime | None], Depends(_parse_period)]


async def _parse_window(
    period: PeriodQuery,
    limit: Annotated[int, Query(ge=1, le=5000)] = 100,
    before: Annotated[
        int | None, Query(ge=0, le=MAX_ID, description="`next` of the previous page.")
    ] = None,
) -> Window:
    return Window(limit, before, *period)


WindowQuery = Annotated[Window, Depends(_parse_window)]


class Page[Item: BaseModel](BaseModel):
    items: list[Item]
    next: int | None = Field(description="Where the next page starts; null on the last.")


class PageFormat(NamedTuple):
    is_csv: bool
    is_simulated: bool | None  # None if the route is not about a line

    def render_page[Item: BaseModel](
        self, model: type[Item], items: list[Item], next_cursor: int | None = None
    ) -> Response:
        if self.is_csv:
            columns = [*model.model_fields, *model.model_computed_fields]
            rows = [item.model_dump(mode="json") for item in items]
            return self.render_csv(columns, rows, next_cursor)
        page = Page[model].model_construct(items=items, next=next_cursor)  # type: ignore[valid-type]
        return Response(page.model_dump_json(), media_type="application/json")

    def render_window(self, model: type[BaseModel], items: list[Any], window: Window) -> Response:
        """Renders the result of a query with `window`. A full page's last `id` is the cursor."""
        return self.render_page(model, items, items[-1].id if len(items) == window.limit else None)

    def render_csv(
        self, columns: list[str], rows: list[dict[str, Any]], next_cursor: int | None
    ) -> Response:
        """Adds the column `simulated`, because a CSV file is passed on without its context."""
        extra = [] if self.is_simulated is None or "simulated" in columns else [self.is_simulated]
        writer = csv.writer(text := io.StringIO())
        writer.writerow(columns + ["simulated"] * len(extra))
        writer.writerows([_format_cell(row[column]) for column in columns] + extra for row in rows)
        headers = {} if next_cursor is None else {"X-Next": str(next_cursor)}
        return Response(text.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")


async def _parse_format(
    request: Request, name: Annotated[Literal["json", "csv"], Query(alias="format")] = "json"
) -> PageFormat:
    line = request.app.state.lines.get(request.path_params.get("id"))
    return PageFormat(name == "csv", line and line.config.simulated)


FormatQuery = Annotated[PageFormat, Depends(_parse_format)]


def _format_cell(cell: object) -> object:
    if isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"  # a spreadsheet would evaluate it as a formula
    return cell
