"""Every signal that a plant system can read, defined once.

Their order is their order in the Modbus map and in the fixed-width text: only append.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from service.rules.conditions import FaultKind, WearKind

UNKNOWN = -32768
MAX_INT = 32767
# Sixteen bits per register. A kind must keep its bit, so only append.
ALARM_BITS: tuple[WearKind | FaultKind, ...] = (
    *("chain_wear", "section_wear", "joint_wear", "sudden_change", "outer_link", "missing_pin"),
    *("surface_damage", "cannot_see", "dark", "glare", "blur", "camera_moved", "wrong_scale"),
    *("slack_chain", "falling_behind", "cannot_store", "kinked_joint", "unmeasured"),
    *("unclear_joint", "twin_difference", "false_idle"),
)
BOOLEANS = (
    *("valid", "ok", "permit", "warning", "alarm", "fault"),
    *("idle", "identified", "mark", "simulated"),
)
State = Literal["ok", "warning", "alarm", "fault", "unknown"]


@dataclass(frozen=True)
class SignalFormat:
    unit: str = ""
    wide: bool = False  # 32 bits, else 16
    unknown: int | None = None  # its value while there is no measurement


def _describe_bits(kinds: tuple[str, ...]) -> str:
    return ", ".join(f"bit {bit} {kind}" for bit, kind in enumerate(kinds))


class Signals(BaseModel):
    """Flat integers for a PLC."""

    heartbeat: int = Field(description="Counts turns of the measuring loop; wraps after 32767.")
    valid: int = Field(description="1 if a valid frame was measured in the last 2 s.")
    ok: int = Field(description="1 if valid, wear is known, and there is no alarm and no fault.")
    warning: int = Field(description="1 while a wear warning is active. It leaves `ok` at 1.")
    alarm: int = Field(description="1 while a wear alarm is active.")
    fault: int = Field(description="1 while the instrument cannot be trusted.")
    elongation_bp: Annotated[int, SignalFormat("0.01 %", unknown=UNKNOWN)] = Field(
        description="Chain wear."
    )
    age_ms: Annotated[int, SignalFormat("ms")] = Field(
        description="Since the last valid frame, up to 32767."
    )
    simulated: int = Field(description="1 for the simulator and for replayed files.")
    ne107: int = Field(
        description="NAMUR NE 107, the first that holds: 1 failure (a fault), 2 function check "
        "(no wear value yet, simulated, or the test mode), 3 out of specification (an alarm), "
        "4 maintenance required (a warning), else 0."
    )
    alarm_bits: int = Field(
        description=f"Active alarms by kind: {_describe_bits(ALARM_BITS[:16])}."
    )
    identified: int = Field(description="1 while it is certain which link is which.")
    mark: int = Field(
        description="The sprayer output: 1 while a link with a wear alarm passes the sprayer."
    )
    u_bp: Annotated[int, SignalFormat("0.01 %", unknown=UNKNOWN)] = Field(
        description="Half-width of the wear's 95 % interval."
    )
    worst_link: Annotated[int, SignalFormat(wide=True, unknown=-1)] = Field(
        description="The longest link's number."
    )
    speed_mm_s: Annotated[int, SignalFormat("mm/s", wide=True, unknown=UNKNOWN)] = Field(
        description="Negative when the chain runs backwards."
    )
    permit: int = Field(
        description="For the line's interlock: 1 while wear is known and no alarm or fault is active. "
        "It rides through a cover shorter than `limits.blind_s` or `limits.blind_pitches`, and "
        "through `idle`."
    )
    idle: int = Field(description="1 while the PLC reports that the conveyor is stopped.")
    more_alarm_bits: int = Field(
        description=f"More active alarms: {_describe_bits(ALARM_BITS[16:])}."
    )
    held_bp: Annotated[int, SignalFormat("0.01 %", unknown=UNKNOWN)] = Field(
        description="Chain wear, kept while the chain cannot be seen."
    )
    held_age_s: Annotated[int, SignalFormat("s", wide=True, unknown=-1)] = Field(
        description="Since the chain was last seen."
    )
    test_step: int = Field(default=0, description="The test mode's step, or 0 outside that mode.")
    days_left: Annotated[int, SignalFormat("days", unknown=-1)] = Field(
        default=-1, description="Until the chain is expected to reach its limit."
    )
    to_bay_mm: Annotated[int, SignalFormat("mm", wide=True, unknown=-1)] = Field(
        default=-1,
        description="The travel until the longest link reaches the repair bay, up to 999999.",
    )
    coverage_bp: Annotated[int, SignalFormat("0.01 %", unknown=-1)] = Field(
        default=-1, description="The share of the loop's links that have been measured lately."
    )
    section_bp: Annotated[int, SignalFormat("0.01 %", unknown=UNKNOWN)] = Field(
        default=UNKNOWN, description="The wear of the worst section that has been measured."
    )

    @property
    def state(self) -> State:
        if self.alarm or self.fault:
            return "alarm" if self.alarm else "fault"
        if not self.ok:
            return "unknown"
        return "warning" if self.warning else "ok"

    def as_text(self) -> str:
        """Returns eight characters per signal, for a PLC that cannot parse JSON."""
        return "".join(f"{value:+07d};" for _, value in self) + "\r\n"


SIGNALS = {
    name: next(iter(field.metadata), SignalFormat()) for name, field in Signals.model_fields.items()
}
