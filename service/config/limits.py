"""A chain's wear limits, and the range that each may have in a file, a request or a form."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from service.config.catalogue import NamedChain
from service.config.chain import MAX_WEAR_LIMIT_PCT, MIN_WEAR_LIMIT_PCT
from service.config.documents import Table
from service.config.drive import WARNING_TO_ALARM_RATIO, Drive

# A chain fails before a link reaches this, so a higher limit would only disable its alarm.
_MAX_LINK_LIMIT_PCT = 20
WearLimitPct = Annotated[float, Field(ge=MIN_WEAR_LIMIT_PCT, le=MAX_WEAR_LIMIT_PCT)]
WearPct = Annotated[float, Field(gt=0, le=MAX_WEAR_LIMIT_PCT)]
LinkLimitPct = Annotated[float, Field(gt=0, le=_MAX_LINK_LIMIT_PCT)]


class Limits(Table):
    warning_pct: WearPct = 1.5
    alarm_pct: WearLimitPct = 2.0
    deadband_pct: Annotated[float, Field(ge=0)] = 0.1
    hold_s: Annotated[float, Field(ge=0, le=600)] = 3.0
    section_pitches: Annotated[int, Field(ge=2, le=200, multiple_of=2)] = 10
    joint_pct: LinkLimitPct = 3.0
    sudden_pct: LinkLimitPct = 2.0
    outer_link_pct: LinkLimitPct = 1.5
    kink_pct: LinkLimitPct = 5.0
    blind_s: Annotated[float, Field(ge=2, le=3600)] = 10.0
    blind_pitches: Annotated[float, Field(ge=0, le=20)] = 4.0

    @classmethod
    def from_named_chain(cls, chain: NamedChain) -> Self:
        return cls(warning_pct=chain.warning_pct, alarm_pct=chain.alarm_pct)

    def restrict_to_drive(self, drive: Drive) -> Self:
        """Returns these limits, lowered if `drive` tolerates less wear than `alarm_pct`."""
        if (alarm_pct := drive.max_wear_pct) >= self.alarm_pct:
            return self
        warning_pct = min(self.warning_pct, round(WARNING_TO_ALARM_RATIO * alarm_pct, 2))
        deadband_pct = min(self.deadband_pct, warning_pct / 2)
        return self.model_copy(
            update={
                "warning_pct": warning_pct,
                "alarm_pct": alarm_pct,
                "deadband_pct": deadband_pct,
            }
        )

    @model_validator(mode="after")
    def _check_limit_order(self) -> Self:
        if self.warning_pct > self.alarm_pct:
            raise ValueError("warning_pct must not be above alarm_pct")
        if self.deadband_pct >= self.warning_pct:
            raise ValueError("deadband_pct must be below warning_pct")
        return self
