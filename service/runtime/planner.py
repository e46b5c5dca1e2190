"""Keeps a running line's `Plans` current. Every page, message and signal reads these."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from service.alarms.lifecycle import Alarm
from service.config.line import LineConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.status import ChainStatus
from service.maintenance.forecast import Forecast, forecast_limit_date, rescale_to_recent_duty
from service.maintenance.replacements import RepairPlan, plan_repair
from service.runtime.background_cache import BackgroundCache
from service.runtime.history import summarize_links
from service.runtime.plans import FirstLimit, Plans, TimeLeft
from service.storage.laps import LapRepository
from service.tracking.chain_map import LinkValues

_FORECAST_TTL_S = 600.0
_MIN_REPAIR_TTL_S = 2.0
_REPAIR_TTL_S_PER_LINK = 0.002
_BASELINE_STEP_PCT = 0.02  # a smaller revision of the laps waits for the forecast's TTL
_NO_LAP_ID = 2**31 - 1  # selects no laps


def compute_forecast(
    laps: LapRepository, chain: ChainStatus, limit_pct: float
) -> tuple[Forecast | str, float | None]:
    """Returns the forecast, or the reason that there is none, and the recent duty in m/s.

    It uses the laps since the last repair or baseline, and assumes that this duty continues.
    """
    first_lap_id = chain.trend_from_lap or _NO_LAP_ID
    times_s, wear_pct, _, _, distance_m = laps.get_trend(chain.chain_number, first_lap_id)
    times_s, duty_m_s = rescale_to_recent_duty(times_s, distance_m)
    # The chain has not worn since its last lap, whatever the clock has done since.
    return forecast_limit_date(times_s - times_s[-1:] + time.time(), wear_pct, limit_pct), duty_m_s


def compute_time_left(laps: LapRepository, chain: ChainStatus, limit_pct: float) -> TimeLeft | str:
    """Returns the time until the chain reaches `limit_pct`, or the reason that it is unknown."""
    forecast, duty_m_s = compute_forecast(laps, chain, limit_pct)
    if isinstance(forecast, str):
        return forecast
    return TimeLeft(forecast.shift_times(-time.time()), duty_m_s)


class Planner:
    """`get_plans` belongs to the line's thread, and never waits for a computation."""

    def __init__(self, laps: LapRepository) -> None:
        # The register sets this, since it forecasts sections and joints.
        self.find_first_limit: Callable[[], FirstLimit | None] | None = None
        self._laps = laps
        self._time_left = BackgroundCache[TimeLeft | str]("forecast")
        self._first_limit = BackgroundCache[FirstLimit | None]("prognosis")
        self._repair = BackgroundCache[RepairPlan]("repair plan")
        self._baseline_pct = 0.0  # when the forecast was last renewed for it

    def get_plans(
        self, config: LineConfig, chain: ChainStatus, pipeline: InspectionPipeline
    ) -> Plans:
        """`chain` is the current status of `pipeline`."""
        limits = config.file.limits
        alarms = [alarm for alarm in pipeline.alarms.current if alarm.active]
        if abs(chain.baseline_pct - self._baseline_pct) > _BASELINE_STEP_PCT:
            self._baseline_pct = chain.baseline_pct
        trend_key = chain.chain_number, chain.trend_from_lap, config.calibration_id
        links_key = len(chain.link_ids), chain.link_ids[:2].tolist(), limits
        time_left = self._time_left.get_value(
            (trend_key, limits.alarm_pct),
            self._baseline_pct,
            _FORECAST_TTL_S,
            lambda: partial(compute_time_left, self._laps, chain, limits.alarm_pct),
        )
        first_limit = None
        if isinstance(time_left, TimeLeft) and (find_first_limit := self.find_first_limit):
            version = self._baseline_pct, chain.wear is None, [alarm.id for alarm in alarms]
            first_limit = self._first_limit.get_value(
                (trend_key, links_key), version, _FORECAST_TTL_S, lambda: find_first_limit
            )
        repair = None
        if stopping := [alarm for alarm in alarms if alarm.severity == "alarm"]:
            repair = self._repair.get_value(
                (links_key, [alarm.id for alarm in stopping]),
                None,
                max(_MIN_REPAIR_TTL_S, _REPAIR_TTL_S_PER_LINK * len(chain.link_ids)),
                lambda: partial(_plan_repair, config, chain, pipeline.get_links().values, stopping),
            )
        return Plans(time_left, first_limit, repair)


def _plan_repair(
    config: LineConfig, chain: ChainStatus, values: LinkValues, alarms: Sequence[Alarm]
) -> RepairPlan:
    survey = summarize_links(values, config, chain.baseline_pct)
    return plan_repair(config, survey, alarms, include_planned=False)
