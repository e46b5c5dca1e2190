"""The surveys of registered chains in the database, from their upload to their result."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Connection, select

from service.config.scale_inputs import ScaleInputs
from service.measurement.stored_survey import LINK_DTYPE, SurveyLinks, SurveyOutcome, SurveySummary
from service.storage.database import Database
from service.storage.prognoses import delete_prognoses
from service.storage.register import commit_write, get_next_id
from service.storage.register_schema import surveys

SurveyState = Literal["queued", "running", "done", "failed", "cancelled"]


class StoredSurvey(BaseModel):
    id: int
    chain: int
    time: datetime = Field(description="When the video was recorded.")
    name: str
    actor: str
    digest: str = Field(description="The video's SHA-256.")
    scale: ScaleInputs
    state: SurveyState
    progress: float | None = Field(default=None, description="From 0 to 1, while it is running.")
    problem: str | None = None
    result: SurveySummary | None = None


_COLUMNS = [column for column in surveys.c if column.name in StoredSurvey.model_fields]


class SurveyRepository:
    """Each write returns once it is committed. The state `running` is never stored."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_next_id(self) -> int:
        return get_next_id(self._database, surveys)

    def list_surveys(self, **values: object) -> list[StoredSurvey]:
        """Returns those whose columns have `values`, in the order of their upload."""
        query = select(*_COLUMNS).filter_by(**values).order_by(surveys.c.id)
        return [StoredSurvey(**row) for row in self._database.read_rows(query)]

    def list_results(
        self, chain_ids: Collection[int]
    ) -> defaultdict[int, list[tuple[StoredSurvey, SurveyLinks]]]:
        """Returns the finished surveys by chain ID, oldest first."""
        is_selected: ColumnElement[bool] = surveys.c.chain.in_(chain_ids)
        query = select(*_COLUMNS, surveys.c.links).where(is_selected, surveys.c.state == "done")
        results = defaultdict[int, list[tuple[StoredSurvey, SurveyLinks]]](list)
        for row in self._database.read_rows(query.order_by(surveys.c.time, surveys.c.id)):
            links = np.frombuffer(row.pop("links"), LINK_DTYPE)
            results[row["chain"]].append((StoredSurvey(**row), links))
        return results

    def get_image(self, survey_id: int) -> bytes | None:
        rows = self._database.read_rows(select(surveys.c.jpeg).filter_by(id=survey_id))
        return rows[0]["jpeg"] if rows else None

    def insert_survey(self, survey: StoredSurvey) -> None:
        row = survey.model_dump(exclude={"progress"})
        commit_write(self._database, lambda connection: connection.execute(surveys.insert(), row))

    def save_outcome(self, survey_id: int, outcome: SurveyOutcome) -> None:
        summary, links, jpeg = outcome
        result = summary.model_dump(mode="json")
        self._update_row(survey_id, state="done", result=result, links=links.tobytes(), jpeg=jpeg)

    def save_state(self, survey_id: int, state: SurveyState, problem: str | None = None) -> None:
        self._update_row(survey_id, state=state, problem=problem)

    def _update_row(self, survey_id: int, **values: Any) -> None:
        def write_rows(connection: Connection) -> None:
            statement = surveys.update().filter_by(id=survey_id).values(**values)
            chain_ids = connection.scalars(statement.returning(surveys.c.chain)).all()
            delete_prognoses(connection, chain_ids)

        commit_write(self._database, write_rows)
