"""The drive that a chain runs in, and the wear that it tolerates."""

import math
from typing import Annotated

from pydantic import Field

from service.config.chain import MAX_SPROCKET_TEETH, MIN_SPROCKET_TEETH
from service.config.documents import Table

WARNING_TO_ALARM_RATIO = 0.75  # of the limits that are derived from one wear limit
# On a sprocket of N teeth, a chain that is this / N percent long rides on the teeth's tips.
_SPROCKET_LIMIT_PCT_TEETH = 200
_RIGID_DRIVE_LIMIT_PCT = 1.5  # for strands that must stay in step, or a drive with no take-up
_ToothCount = Annotated[int, Field(ge=MIN_SPROCKET_TEETH, le=MAX_SPROCKET_TEETH)]


class Drive(Table):
    """The line file's [drive] table. None means unknown, which lowers no limit."""

    sprocket_teeth: _ToothCount | None = None  # of the largest sprocket
    twin_strands: bool | None = None
    fixed_centers: bool | None = None

    @property
    def max_wear_pct(self) -> float:
        """The elongation that the drive tolerates; infinite if nothing is known to limit it."""
        limit_pct = _RIGID_DRIVE_LIMIT_PCT if self.twin_strands or self.fixed_centers else math.inf
        if self.sprocket_teeth is None:
            return limit_pct
        return min(limit_pct, round(_SPROCKET_LIMIT_PCT_TEETH / self.sprocket_teeth, 2))
