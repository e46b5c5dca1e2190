"""The commands that any plant protocol can send to a line."""

from typing import Literal, Protocol

from service.alarms.lifecycle import Alarm

Pulse = Literal["acknowledge", "index"]


class Inputs(Protocol):
    def acknowledge_alarm(self, alarm: Alarm, actor: str, comment: str) -> object: ...
    def acknowledge_all(self, actor: str) -> None: ...
    def apply_index_pulse(self, actor: str) -> bool: ...

    def set_running(self, running: bool) -> None:
        """Unlike the other methods, this one never blocks, so an event loop may call it."""


def send_pulse(inputs: Inputs, pulse: Pulse, actor: str) -> None:
    """Runs the command for `pulse`. Call it on a rising edge only: a PLC writes on every scan."""
    (inputs.acknowledge_all if pulse == "acknowledge" else inputs.apply_index_pulse)(actor)
