"""Routes for the register of chains: settings, readings, trend, import, labels and the plan."""

import asyncio
import io
from datetime import UTC, date, datetime
from pathlib import Path as FilePath
from typing import Annotated, Any, Literal

import segno
from fastapi import APIRouter, Body, Depends, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, Field

from service.api.access import READ_ACCESS, Admin, Operator
from service.api.dependencies import MAX_ID, Responses, create_query_error, describe_errors
from service.api.jobs import ImageBody, JobSlot
from service.api.pagination import CSV_RESPONSES, FormatQuery, Page, PageFormat
from service.config.asset import MAX_TEXT_LENGTH, Asset, RegisteredChain, get_asset_key
from service.errors import ConflictError
from service.maintenance.importing.cells import DateOrder
from service.maintenance.importing.tables import (
    ImportOptions,
    ParsedWorkbook,
    PercentScale,
    Question,
    RowProblem,
    parse_workbook,
)
from service.maintenance.readings import EntryInput, validate_date
from service.maintenance.shutdown_plan import (
    DEFAULT_MIN_PROBABILITY,
    PlanItem,
    ShutdownPlan,
    UnknownChain,
    build_shutdown_plan,
)
from service.runtime.register.chains import Register
from service.runtime.register.status import ChainStatus, build_status, get_urgency_key
from service.storage.spreadsheets import XLSX_MEDIA_TYPE, encode_xlsx, read_sheets

FILE_BODY = {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}
_MAX_PREVIEW_ROWS = 200
_MAX_LISTED_PROBLEMS = 10_000
_MAX_TREND_LAPS = 500
_PLAN_RESPONSES: Responses = {200: {"content": {"text/csv": {}, XLSX_MEDIA_TYPE: {}}}}

router = APIRouter(tags=["register"], dependencies=READ_ACCESS, responses=describe_errors(409))


class Reading(BaseModel):
    id: int
    date: date
    kind: Literal["caliper", "replaced", "new_chain"]
    elongation_pct: float | None
    u_pct: float | None
    position: str
    first: int | None
    pitches: int | None = Field(description="Those measured, or the links replaced.")
    length_mm: float | None
    comment: str
    actor: str


class HistoryPoint(BaseModel):
    time: datetime
    elongation_pct: float
    u_pct: float
    source: Literal["caliper", "survey", "lap"]


class ImportedReading(BaseModel):
    sheet: str
    row: int
    asset: str
    date: date
    kind: str
    elongation_pct: float | None
    position: str


class ImportResult(BaseModel):
    committed: bool
    questions: list[Question] = Field(description="Nothing is stored until they are answered.")
    columns: dict[str, str | None] = Field(description="Each heading's meaning; null if ignored.")
    new_chains: list[Asset]
    new_readings: int
    duplicates: int = Field(description="Readings that are stored already, or repeated.")
    unusable_rows: int
    problems: list[RowProblem]
    preview: list[ImportedReading] = Field(description="The first of the new readings.")


def get_today() -> date:
    return datetime.now(UTC).astimezone().date()


async def _get_register(request: Request) -> Register:
    register: Register = request.app.state.register
    return register


RegisterState = Annotated[Register, Depends(_get_register)]


def _find_chain(
    register: RegisterState, chain_id: Annotated[int, Path(ge=0, le=MAX_ID)]
) -> RegisteredChain:
    if (chain := register.find_chain(chain_id)) is None:
        raise HTTPException(404, f"there is no chain {chain_id} in the register")
    return chain


ChainPath = Annotated[RegisteredChain, Depends(_find_chain)]


def _get_status(register: Register, chain: RegisteredChain) -> ChainStatus:
    return build_status(*register.list_prognoses([chain])[0], get_today())


@router.get("/chains", response_model=Page[ChainStatus], responses=CSV_RESPONSES)
def list_chains(register: RegisterState, output: FormatQuery) -> Response:
    """Lists every chain, the most urgent first."""
    today = get_today()
    items = [build_status(*item, today) for item in register.list_prognoses(register.list_chains())]
    return output.render_page(ChainStatus, sorted(items, key=get_urgency_key))


@router.post("/chains")
def add_chain(actor: Operator, register: RegisterState, asset: Asset) -> ChainStatus:
    return _get_status(register, register.save_chain(asset))


def _parse_file(path: FilePath, known: dict[str, Asset], options: ImportOptions) -> ParsedWorkbook:
    return parse_workbook(read_sheets(path), known, options)


@router.post("/chains/import", openapi_extra=FILE_BODY, responses=describe_errors(415, 429, 507))
async def import_spreadsheet(
    actor: Operator,
    register: RegisterState,
    jobs: JobSlot,
    file: ImageBody,
    commit: Annotated[bool, Query(description="Without it, this is a preview.")] = False,
    asset: Annotated[
        str | None,
        Query(max_length=MAX_TEXT_LENGTH, description="For a table with no such column."),
    ] = None,
    date_order: DateOrder | None = None,
    percent_scale: PercentScale | None = None,
) -> ImportResult:
    """Reads chains and their readings from the CSV or xlsx file in the body."""
    chains = await asyncio.to_thread(register.list_chains)
    known: dict[str, Asset] = {get_asset_key(chain.asset): chain for chain in chains}
    options = ImportOptions(get_today(), asset, date_order, percent_scale)
    parsed = await jobs.run_job(_parse_file, file, known, options)
    questions = list(parsed.questions.values())
    if commit and questions:
        choices = " or ".join(f"{value} ({text})" for value, text in questions[0].choices.items())
        raise ConflictError(f"{questions[0].text} Give {questions[0].parameter} as {choices}")
    entries, duplicate_count = await asyncio.to_thread(
        register.import_workbook, parsed, actor, commit
    )
    known |= parsed.new_assets
    return ImportResult(
        committed=commit,
        questions=questions,
        columns=dict(parsed.columns),
        new_chains=list(parsed.new_assets.values()),
        new_readings=len(entries),
        duplicates=duplicate_count,
        unusable_rows=len(parsed.problems),
        problems=parsed.problems[:_MAX_LISTED_PROBLEMS],
        preview=[
            ImportedReading(sheet=sheet, row=row, asset=known[key].asset, **entry._asdict())
            for sheet, row, key, entry in entries[:_MAX_PREVIEW_ROWS]
        ],
    )


@router.get("/chains/{chain_id}")
def get_chain(register: RegisterState, chain: ChainPath) -> ChainStatus:
    return _get_status(register, chain)


@router.put("/chains/{chain_id}")
def change_chain(
    actor: Operator, register: RegisterState, chain: ChainPath, asset: Asset
) -> ChainStatus:
    """Replaces the chain's settings."""
    return _get_status(register, register.save_chain(asset, chain.id))


@router.delete("/chains/{chain_id}", status_code=204)
def delete_chain(actor: Admin, register: RegisterState, chain: ChainPath) -> None:
    """Deletes the chain with its readings and surveys."""
    register.delete_chain(chain)


@router.get("/chains/{chain_id}/readings", response_model=Page[Reading], responses=CSV_RESPONSES)
def list_readings(register: RegisterState, chain: ChainPath, output: FormatQuery) -> Response:
    """Lists the caliper readings, repairs and new chains, newest first."""
    entries = sorted(register.list_entries(chain.id), key=lambda entry: entry.date)
    return output.render_page(Reading, [Reading(**entry._asdict()) for entry in reversed(entries)])


@router.post("/chains/{chain_id}/readings")
def add_reading(
    actor: Operator, register: RegisterState, chain: ChainPath, body: Annotated[EntryInput, Body()]
) -> Reading:
    try:
        validate_date(body.date, get_today())
        entry = body.create_entry(chain.pitch_mm)
    except ValueError as error:
        raise ConflictError(str(error)) from error
    return Reading(**register.add_entry(chain, entry._replace(actor=actor))._asdict())


@router.delete("/chains/{chain_id}/readings/{reading_id}", status_code=204)
def delete_reading(
    actor: Operator,
    register: RegisterState,
    chain: ChainPath,
    reading_id: Annotated[int, Path(ge=0, le=MAX_ID)],
) -> None:
    if all(entry.id != reading_id for entry in register.list_entries(chain.id)):
        raise HTTPException(404, f"{chain.asset} has no reading {reading_id}")
    register.delete_entry(chain.id, reading_id)


@router.get("/chains/{chain_id}/trend", response_model=Page[HistoryPoint], responses=CSV_RESPONSES)
def get_chain_trend(register: RegisterState, chain: ChainPath, output: FormatQuery) -> Response:
    """Lists the readings, surveys and laps that the forecast uses, oldest first."""
    points = register.get_history(chain).points
    step = len(points) // _MAX_TREND_LAPS + 1
    items = [
        HistoryPoint.model_validate(
            {
                "time": datetime.fromtimestamp(point.time_s, UTC),
                "elongation_pct": point.pct,
                "u_pct": (point.u_pct**2 + point.shared_u_pct**2) ** 0.5,
                "source": point.source.name.lower(),
            }
        )
        for age, point in enumerate(reversed(points))
        if point.source.name != "LAP" or age % step == 0
    ]
    return output.render_page(HistoryPoint, items[::-1])


@router.get(
    "/chains/{chain_id}/label.svg",
    response_class=Response,
    responses={200: {"content": {"image/svg+xml": {}}}},
)
def get_label(request: Request, chain: ChainPath) -> Response:
    """Returns a QR code for the chain's upload page. It holds no token."""
    base_url = str(request.app.state.access.plant.http.url or request.base_url).rstrip("/")
    url = f"{base_url}/dashboard/#/chains/{chain.id}/upload"
    segno.make(url, error="q").save(svg := io.BytesIO(), "svg", scale=6, light="white", title=url)
    return Response(svg.getvalue(), media_type="image/svg+xml")


def _tabulate_items(model: type[BaseModel], items: list[Any]) -> tuple[list[str], list[list[Any]]]:
    return list(model.model_fields), [list(item.model_dump().values()) for item in items]


@router.get("/shutdown-plan", response_model=ShutdownPlan, responses=_PLAN_RESPONSES)
def get_shutdown_plan(
    register: RegisterState,
    shutdown: date,
    next_shutdown: date,
    min_probability: Annotated[float, Query(gt=0, le=1)] = DEFAULT_MIN_PROBABILITY,
    output: Annotated[Literal["json", "csv", "xlsx"], Query(alias="format")] = "json",
) -> Response:
    """Lists every chain, section and joint that may pass its limit before `next_shutdown`."""
    if next_shutdown <= shutdown:
        raise create_query_error("next_shutdown", "the next shutdown must be after this one")
    if next_shutdown < get_today():
        raise create_query_error("next_shutdown", "the next shutdown is in the past")
    prognoses = register.list_prognoses(register.list_chains())
    plan = build_shutdown_plan(prognoses, shutdown, next_shutdown, min_probability)
    if output == "json":
        return Response(plan.model_dump_json(), media_type="application/json")
    if output == "csv":
        return PageFormat(is_csv=True, is_simulated=None).render_page(PlanItem, plan.items)
    settings = plan.model_dump(exclude={"items", "unknown"})
    sheets = {
        "Replace": _tabulate_items(PlanItem, plan.items),
        "Measure first": _tabulate_items(UnknownChain, plan.unknown),
        "Dates": (list(settings), [list(settings.values())]),
    }
    return Response(encode_xlsx(sheets), media_type=XLSX_MEDIA_TYPE)
