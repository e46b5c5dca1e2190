"""Timestamps frames with the camera's clock while it agrees with the host's, and otherwise with the
host's."""

import math

_PERIOD_S = 2.0  # the clock rates are compared between consecutive periods of this length
_MAX_RATE_ERROR = 0.01
_MAX_EARLY_S = 2 * _PERIOD_S * _MAX_RATE_ERROR
_MAX_LATE_S = 0.25  # a longer driver latency is indistinguishable from a clock that fell behind


class FrameClock:
    """Accumulates the intervals of the trusted clock, so that switching clocks causes no jump.

    A frame's offset is its arrival time on the host's clock minus its time on the camera's clock.
    Queueing only increases the offset, so its minimum per period is constant if the rates agree.
    """

    def __init__(self) -> None:
        self.uses_camera = False
        self._time_s = 0.0
        self._last_host_s: float | None = None
        self._last_camera_s = math.nan
        self._period_start_s = 0.0
        self._min_offset_s = math.inf  # of the current period
        self._base_offset_s: float | None = None  # minimum offset of the previous period

    def compute_timestamp(self, camera_s: float, host_s: float) -> float:
        """Returns the timestamp of a frame that arrived at `host_s`.

        `camera_s` is the frame's time on the camera's clock, or NaN if that is unknown.
        """
        camera_step_s = camera_s - self._last_camera_s
        self._check_camera_clock(camera_step_s, host_s - camera_s, host_s)
        if self._last_host_s is None:
            self._time_s = host_s
        else:
            self._time_s += camera_step_s if self.uses_camera else host_s - self._last_host_s
        self._last_camera_s = camera_s
        self._last_host_s = host_s
        return self._time_s

    def _check_camera_clock(self, camera_step_s: float, offset_s: float, host_s: float) -> None:
        base_s = self._base_offset_s
        is_synchronized = base_s is None or -_MAX_EARLY_S <= offset_s - base_s <= _MAX_LATE_S
        if not (camera_step_s > 0 and is_synchronized):
            self.uses_camera = False
            self._start_period(host_s, None)
            return
        self._min_offset_s = min(self._min_offset_s, offset_s)
        if host_s - self._period_start_s >= _PERIOD_S:
            drift_s = math.inf if base_s is None else abs(self._min_offset_s - base_s)
            self.uses_camera = drift_s <= _MAX_RATE_ERROR * _PERIOD_S
            self._start_period(host_s, self._min_offset_s)

    def _start_period(self, host_s: float, base_offset_s: float | None) -> None:
        self._period_start_s = host_s
        self._base_offset_s = base_offset_s
        self._min_offset_s = math.inf
