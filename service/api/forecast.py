"""A line's forecast as the API serves it, from the same values as the signal `days_left`."""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel, Field

from service.runtime.snapshot import Snapshot

_DAY_S = 86_400


class Forecast(BaseModel):
    """When chain wear reaches `limit_pct`: the median date and the 90 % range."""

    limit_pct: float
    reason: str | None = Field(default=None, description="Why there are no dates.")
    earliest: datetime | None = None
    expected: datetime | None = None
    latest: datetime | None = None
    duty_m_day: float | None = Field(
        default=None, description="The recent duty, which the dates assume."
    )
    distance_left_m: float | None = Field(default=None, description="Until the expected date.")


def build_forecast(snapshot: Snapshot) -> Forecast:
    limit_pct = snapshot.config.file.limits.alarm_pct
    if isinstance(time_left := snapshot.get_time_left(), str):
        return Forecast(limit_pct=limit_pct, reason=time_left)
    forecast, duty_m_s = time_left
    now = datetime.now(UTC)
    return Forecast(
        limit_pct=limit_pct,
        earliest=now + timedelta(seconds=forecast.earliest_s),
        expected=now + timedelta(seconds=forecast.expected_s),
        latest=now + timedelta(seconds=forecast.latest_s),
        duty_m_day=duty_m_s and _DAY_S * duty_m_s,
        distance_left_m=duty_m_s and duty_m_s * max(forecast.expected_s, 0),
    )
