"""The PLC's `running` input, and whether the camera contradicts it."""

import math

from service.rules.conditions import Condition
from service.rules.motion import Travel

IDLE_S = 5.0  # for which the PLC's `running` = 0 is believed
# A drive runs out in seconds, and a slow chain settles by part of a pitch. Travel past both limits
# contradicts `running` = 0.
_MAX_COASTING = Travel(duration_s=10.0, pitches=1.0)
_DISCONNECTED_PITCHES = 200.0  # of travel with no report, after which a contradiction is dropped
_FALSE_IDLE = Condition(
    kind="false_idle",
    severity="warning",
    message="the PLC reports that the conveyor is stopped, but the chain moves: "
    "check what the PLC writes to `running`",
)


class RunningInput:
    """Once contradicted, the input is ignored until it reports a moving chain as running.

    The `false_idle` warning is that state's stored form, so it is restored from `active`.
    """

    def __init__(self, active: list[Condition]) -> None:
        self._is_contradicted = any(condition.kind == "false_idle" for condition in active)
        self._is_running = False
        self._expires_s = -math.inf
        self._coasting = Travel()
        self._unreported_pitches = 0.0

    def set_running(self, running: bool, now_s: float) -> None:
        self._is_running = running
        self._expires_s = now_s + IDLE_S
        self._unreported_pitches = 0.0
        if running:
            self._coasting = Travel()

    def add_travel(self, travel: Travel, now_s: float) -> None:
        if now_s >= self._expires_s:
            self._unreported_pitches += travel.pitches
            self._is_contradicted &= self._unreported_pitches < _DISCONNECTED_PITCHES
        elif self._is_running:
            self._is_contradicted &= not travel.pitches
        else:
            duration_s = self._coasting.duration_s + travel.duration_s
            pitches = self._coasting.pitches + travel.pitches
            self._coasting = Travel(duration_s, pitches)
            if duration_s > _MAX_COASTING.duration_s and pitches > _MAX_COASTING.pitches:
                self._is_contradicted = True
                self._coasting = Travel()

    @property
    def idle_until_s(self) -> float:
        """The time until which the line counts as stopped on the PLC's report."""
        return -math.inf if self._is_running or self._is_contradicted else self._expires_s

    def get_conditions(self) -> list[Condition]:
        return [_FALSE_IDLE] if self._is_contradicted else []
