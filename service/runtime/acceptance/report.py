"""An acceptance run's report. Its fields are served, and stored when the run ends.

A field that release 0.2 did not store has a default.
"""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from service.config.changes import Changed, Settings
from service.storage.records import AuditEntry

WitnessedTest = Literal["blind", "bits"]
RunState = Literal["open", "passed", "outdated", "failed", "void", "abandoned"]


class Event(BaseModel):
    """One execution of a witnessed test: a fault that rose and ended, or a whole test mode."""

    id: int
    time: datetime
    detail: str
    passed: bool | None = Field(default=None, description="The witness's answer, if there is one.")
    witness: str | None = None
    corrected: bool = Field(default=False, description="It has had another answer before.")


class Check(BaseModel):
    name: Literal["cg", "cgk", "bias", "coverage", "blind", "bits"]
    passed: bool | None = Field(default=None, description="Null while it is open.")
    value: float | None = None
    limit: float | None = None
    detail: str = Field(description="What was found, or what to do next.")
    awaits_witness: bool = False
    events: list[Event] = Field(default=[], description="Of a witnessed test, newest first.")


class Reading(BaseModel):
    """A caliper reading, against the camera as it was before the run's readings corrected it."""

    entry: int = Field(description="Its ID in the work log.")
    time: datetime
    actor: str
    first: int | None
    pitches: int
    mm: float
    caliper_pct: float
    camera_pct: float | None = Field(description="Null if the camera had no figure there.")
    difference_pct: float | None = Field(description="Camera less caliper.")
    passed: bool | None = Field(description="Null if it is withdrawn, or was not compared.")
    withdrawn: bool


class RunSummary(BaseModel):
    id: int
    started: datetime
    started_by: str
    ended: datetime | None = None
    ended_by: str | None = None
    abandoned: bool = Field(default=False, description="A new run began before it was finished.")
    simulated: bool
    void: str | None = Field(description="Why the run does not count.")
    passed: bool | None = Field(description="Null while a check is open and none has failed.")
    changes: list[Changed] = Field(
        default=[], description="Of the settings: those that void it, or else those since its end."
    )
    doubts: list[str] = Field(default=[], description="What else has outdated it.")

    @computed_field(description="Only `passed` accepts the line as it is now.")  # type: ignore[prop-decorator]
    @property
    def state(self) -> RunState:
        if self.void or self.abandoned:
            return "void" if self.void else "abandoned"
        if self.ended is None:
            return "open"
        if not self.passed:
            return "failed"
        return "outdated" if self.changes or self.doubts else "passed"


class Acceptance(RunSummary):
    settings: Settings = Field(description="At the start, with the IDs of calibration and weights.")
    checks: list[Check]
    calipers: list[AuditEntry] = Field(description="The entries of the readings that count.")
    readings: list[Reading] = Field(default=[], description="Newest first.")
