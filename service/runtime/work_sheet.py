"""Builds a running line's work sheet: the pieces of chain to replace, and the expected result."""

import numpy as np
from pydantic import BaseModel, Field

from service.maintenance.replacements import plan_repair
from service.runtime.line import Line
from service.runtime.queries import survey_links
from service.runtime.work_log import list_withdrawn_ids
from service.storage.records import AuditEntry, Window
from service.tracking.survey import compute_elongation

_MAX_OUTCOMES = 5
_CHAIN_LEVEL_KINDS = "chain_wear", "twin_difference"  # alarms that never name a link


class Piece(BaseModel):
    first: int
    last: int
    links: int
    worst_link: int
    when: str = Field(description="`now` or `plan`.")
    reason: str
    distance_mm: float = Field(description="From link 0 to the first link.")
    to_bay_mm: float | None = Field(description="The travel until its middle is in the repair bay.")
    to_bay_s: float | None = Field(description="The same at the present speed.")


class WorkSheet(BaseModel):
    whole_chain: str | None = Field(description="Why to fit a new chain instead.")
    pieces: list[Piece]
    cuts: int | None = Field(description="Null for the whole chain.")
    new_links: int = Field(description="The number of links to fit.")
    unplaced: list[str] = Field(description="Alarms whose link is not identified.")
    unmeasured: int = Field(description="The number of links without a reading.")
    elongation_pct: float | None
    after_pct: float | None = Field(description="The chain's wear once the pieces are replaced.")
    awaited: list[int] = Field(description="Entries of repairs whose new links are still to pass.")
    outcomes: list[AuditEntry] = Field(description="Of the last repairs, newest first.")


def build_work_sheet(line: Line, include_planned: bool) -> WorkSheet:
    """With `include_planned`, it also covers the links whose replacement can wait."""
    snapshot, values, survey = survey_links(line)
    chain = snapshot.config.chain
    wear = snapshot.chain.wear
    motion = snapshot.chain.motion
    plan = plan_repair(snapshot.config, survey, snapshot.active_alarms, include_planned)
    whole_chain = snapshot.describe_worn_out_chain() or plan.whole_chain
    speed_mm_s = abs(motion.speed_mm_s or 0) if motion.is_moving else 0
    repaired_values = values.copy()
    repaired_values["mm"] = survey.lengths_mm
    pieces = []
    for piece in [] if whole_chain else plan.pieces:
        numbers = np.arange(piece.first, piece.first + piece.links) % len(values)
        repaired_values["mm"][numbers] = chain.pitch_mm
        to_bay_mm = snapshot.compute_bay_distance_mm(piece.first + piece.links / 2)
        pieces.append(
            Piece(
                first=piece.first,
                last=piece.last,
                links=piece.links,
                worst_link=piece.worst.link,
                when=piece.worst.when,
                reason=piece.worst.reason,
                distance_mm=piece.first * chain.pitch_mm,
                to_bay_mm=to_bay_mm,
                to_bay_s=to_bay_mm / speed_mm_s if to_bay_mm is not None and speed_mm_s else None,
            )
        )
    repaired = compute_elongation(repaired_values, chain, closed=True)  # these lengths are true
    after_pct = None
    if wear and repaired and survey.total:
        after_pct = wear.elongation_pct + repaired.elongation_pct - survey.total.elongation_pct
    return WorkSheet(
        whole_chain=whole_chain,
        pieces=pieces,
        cuts=None if whole_chain else 2 * len(pieces),
        new_links=len(values) if whole_chain else sum(piece.links for piece in pieces),
        unplaced=[
            alarm.message
            for alarm in snapshot.active_alarms
            if alarm.severity == "alarm"
            and alarm.link is None
            and alarm.kind not in _CHAIN_LEVEL_KINDS
        ],
        unmeasured=int(np.isnan(values["mm"]).sum()),
        elongation_pct=wear.elongation_pct if wear else None,
        after_pct=0.0 if whole_chain else after_pct,
        awaited=list(snapshot.chain.awaited_repairs),
        outcomes=_list_outcomes(line),
    )


def _list_outcomes(line: Line) -> list[AuditEntry]:
    withdrawn_ids = list_withdrawn_ids(line)
    window = Window(_MAX_OUTCOMES + len(withdrawn_ids))
    entries = line.records.list_audit_entries(window, ("repair_confirmed", "repair_doubted"))
    outcomes = [entry for entry in entries if (entry.facts or {}).get("entry") not in withdrawn_ids]
    return outcomes[:_MAX_OUTCOMES]
