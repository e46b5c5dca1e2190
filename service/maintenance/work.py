"""Work that people do on a chain, and the checks on what they enter."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from service.config.chain import MAX_LINKS, MIN_LINKS, Chain
from service.config.wording import format_count
from service.errors import FieldConflictError
from service.geometry.types import Floats
from service.tracking.chain_map import ChainMap, LinkValues, Splice
from service.tracking.survey import compute_elongation

MAX_COMMENT_LENGTH = 2000
_MAX_CALIPER_PCT = 10  # a reading beyond this is a typing error
Comment = Annotated[str, Field(max_length=MAX_COMMENT_LENGTH, pattern=r"^[^\x00]*$")]
Link = Annotated[int, Field(ge=0, lt=MAX_LINKS)]
Count = Annotated[int, Field(ge=1, le=MAX_LINKS)]


class _Work(BaseModel, extra="forbid", allow_inf_nan=False):
    comment: Comment = ""


class Baseline(_Work):
    """The chain is new and taut. That gives the scale, and each joint's length before wear."""

    kind: Literal["baseline"]


class Replaced(_Work):
    """Links were exchanged for new ones. Leave `first` out if their position is unknown."""

    kind: Literal["replaced"]
    first: Link | None = None
    links: int = Field(default=2, ge=0, le=MAX_LINKS, description="Required without `first`.")
    new_links: Count | None = Field(default=None, description="If not as many as were taken out.")

    def validate_span(self, link_count: int) -> None:
        is_blank = self.first is None and "links" not in self.model_fields_set
        if is_blank or not (self.links or self.new_links):
            raise FieldConflictError("links", "give the number of links that were taken out")
        if self.first is not None:
            _check_span(self.first, self.links, link_count)
            _check_length(link_count - self.links + (self.new_links or self.links))
        elif self.new_links not in (None, self.links):
            message = "work that changes the chain's length needs its first link"
            raise FieldConflictError("first", message)

    def apply_to_map(self, record: ChainMap) -> None:
        if self.first is not None:
            record.apply_splice(Splice(self.first, self.links, self.new_links or self.links))

    def describe_outcome(self, link_count: int) -> str:
        links = format_count(self.links, "link")
        if self.first is None:
            return f"{links} replaced at an unknown place"
        suffix = f" by {self.new_links}" if self.new_links else ""
        return f"{links} replaced{suffix} from link {self.first}; the chain has {link_count}"


class Removed(_Work):
    """Links were taken out; those after them move down."""

    kind: Literal["removed"]
    first: Link
    links: Count

    def validate_span(self, link_count: int) -> None:
        _check_span(self.first, self.links, link_count)
        _check_length(link_count - self.links)

    def apply_to_map(self, record: ChainMap) -> None:
        record.apply_splice(Splice(self.first, self.links, 0))

    def describe_outcome(self, link_count: int) -> str:
        links = format_count(self.links, "link")
        return f"{links} removed from link {self.first}; the chain has {link_count}"


class NewChain(_Work):
    kind: Literal["new_chain"]


class Caliper(_Work):
    """A length measured by hand on the taut chain. It gives the scale, and verifies the estimate."""

    kind: Literal["caliper"]
    pitches: Count
    mm: Annotated[float, Field(gt=0, le=1e9)]
    first: Link | None = None

    def describe_length(self) -> str:
        location = "" if self.first is None else f" from link {self.first}"
        return f"{self.mm:.8g} mm over {self.describe_pitches()}{location}"

    def describe_pitches(self) -> str:
        return format_count(self.pitches, "pitch", "pitches")


class CameraChecked(_Work):
    """The camera and its calibration are right, although the chain has moved in the image."""

    kind: Literal["camera_checked"]


class Remark(_Work):
    """It is shown on the trend, and changes no estimate."""

    kind: Literal["lubricated", "note"]


Work = Annotated[
    Baseline | Replaced | Removed | NewChain | Caliper | CameraChecked | Remark,
    Field(discriminator="kind"),
]
REMARK_KINDS = "lubricated", "note"
WORK_KINDS = (
    "baseline",
    "replaced",
    "removed",
    "new_chain",
    "caliper",
    "camera_checked",
    *REMARK_KINDS,
)


def compare_caliper(
    work: Caliper, pitch_mm: float, elongation_pct: float | None, lengths_mm: Floats
) -> tuple[float, float | None]:
    """Returns the caliper's elongation in percent, and the camera's.

    The camera's is that of the links that `work` spans or, if those are not given, `elongation_pct`.
    """
    caliper_pct = 100 * (work.mm / (work.pitches * pitch_mm) - 1)
    if abs(caliper_pct) > _MAX_CALIPER_PCT:
        message = f"{work.mm:g} mm is not {work.describe_pitches()} of {pitch_mm:g} mm"
        raise FieldConflictError("mm", message)
    camera_pct = np.nan if elongation_pct is None else elongation_pct
    if work.first is not None:
        _check_span(work.first, work.pitches, len(lengths_mm), "pitches")
        spanned = np.take(lengths_mm, np.arange(work.pitches) + work.first, mode="wrap")
        camera_pct = 100 * (float(spanned.mean()) / pitch_mm - 1)
    return caliper_pct, None if np.isnan(camera_pct) else camera_pct


def predict_change_pct(
    work: Replaced | Removed, values: LinkValues, chain: Chain, baseline_pct: float
) -> float | None:
    """Returns the change that `work` makes in the chain's elongation, if the readings can tell.

    Links whose position is not given are assumed to be the longest.
    """
    after = values.copy()
    period = 2 if chain.kind == "roller" else 1
    # Lengths are relative to the outer links, so a new inner one holds a pair's whole shortfall.
    new_mm = chain.pitch_mm * (1 + period * baseline_pct / 100)
    if work.first is None:
        lengths_mm: Floats = np.nan_to_num(values["mm"])
        longest = lengths_mm.argsort()[::-1]
        after["mm"][longest[: work.links // period or 1]] = new_mm
    else:
        span = np.arange(work.first, work.first + work.links) % len(values)
        after["mm"][span] = np.nan if isinstance(work, Removed) else chain.pitch_mm
        if isinstance(work, Replaced):
            after["mm"][span[period - 1 :: period]] = new_mm
    before, repaired = (
        compute_elongation(lengths, chain, closed=True) for lengths in (values, after)
    )
    return repaired.elongation_pct - before.elongation_pct if before and repaired else None


def _check_length(link_count: int) -> None:
    if not MIN_LINKS <= link_count <= MAX_LINKS:
        links = format_count(link_count, "link")
        message = f"that would leave {links}; a chain has {MIN_LINKS} to {MAX_LINKS}"
        raise FieldConflictError("links", message)


def _check_span(first: int, span_count: int, link_count: int, count_key: str = "links") -> None:
    if not link_count:
        message = "links have no numbers until the first ones have come round again"
        raise FieldConflictError("first", message)
    if first >= link_count or span_count > link_count:
        message = f"the chain has {link_count} links, numbered 0 to {link_count - 1}"
        raise FieldConflictError("first" if first >= link_count else count_key, message)
