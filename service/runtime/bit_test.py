"""The test mode, which forces each of the PLC's bits in turn.

A bit is only forced towards its unhealthy value, so the test cannot hide an alarm or a fault.
"""

from dataclasses import dataclass

from service.runtime.signals import ALARM_BITS, Signals

# Each step's name, and the signals that it forces.
STEPS: list[tuple[str, dict[str, int]]] = [
    *((f"{name} is 1", {name: 1}) for name in ("warning", "alarm", "fault")),
    *((f"{name} is 0", {name: 0}) for name in ("ok", "permit", "valid", "identified")),
    *((f"{name} is 1", {name: 1}) for name in ("idle", "mark", "simulated")),
    ("heartbeat stands still", {"heartbeat": 0}),
    *(
        (f"the bit of {kind} is 1", {("alarm_bits", "more_alarm_bits")[bit // 16]: 1 << bit % 16})
        for bit, kind in enumerate(ALARM_BITS)
    ),
]
_NE107_FUNCTION_CHECK = 2


@dataclass(frozen=True)
class BitTest:
    started_s: float
    step_s: float

    def get_step(self, now_s: float) -> int:
        """Returns the step number, counted from 1, or 0 once the test has ended."""
        step = int((now_s - self.started_s) / self.step_s) + 1
        return step if step <= len(STEPS) else 0

    def apply_overrides(self, signals: Signals, now_s: float) -> Signals:
        if signals.alarm or signals.fault or not (step := self.get_step(now_s)):
            return signals
        forced = {
            name: value and value | getattr(signals, name)
            for name, value in STEPS[step - 1][1].items()
        }
        return signals.model_copy(
            update=forced | {"test_step": step, "ne107": _NE107_FUNCTION_CHECK}
        )
