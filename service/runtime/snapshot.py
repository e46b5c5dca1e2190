"""The immutable snapshot of a line, from which every answer about its current state is derived.

Ages are computed when the snapshot is read, so a line that stops publishing becomes invalid.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from service.alarms.lifecycle import Alarm, list_messages
from service.config.line import LineConfig
from service.inspection.status import ChainStatus
from service.maintenance.forecast import LIMIT_REACHED
from service.rules.limits import is_past_limit
from service.rules.twins import Difference
from service.rules.watchdog import VALID_S
from service.runtime.bit_test import BitTest
from service.runtime.plans import Plans, TimeLeft
from service.runtime.signals import ALARM_BITS, MAX_INT, UNKNOWN, Signals
from service.runtime.status import ProcessStatus, WorkerStatus
from service.tracking.update import Lap

_MAX_SPEED_MM_S = 30_000
_MAX_WIDE = 999_999  # of a 32-bit signal: the six digits of `Signals.as_text`
_DAY_S = 86_400
_WHOLE_BP = 10_000


@dataclass(frozen=True)
class Snapshot:
    config: LineConfig
    chain: ChainStatus = field(default_factory=ChainStatus)
    alarms: tuple[Alarm, ...] = ()  # the alarms that set a PLC bit
    recent_alarms: Mapping[int, Alarm] = field(default_factory=dict)  # by ID; may be unstored
    worker: WorkerStatus = field(default_factory=WorkerStatus)
    process: ProcessStatus = field(default_factory=ProcessStatus)
    last_lap: Lap | None = None  # each link's latest reading when the last lap ended
    lap_count: int = 0  # since the service started
    last_entry_id: int = 0  # of the audit trail
    plans: Plans = field(default_factory=Plans)
    twin_difference: Difference | None = None
    bit_test: BitTest | None = None
    created_s: float = field(default_factory=time.monotonic)

    @property
    def restarts(self) -> int:
        return self.process.restarts

    @property
    def active_alarms(self) -> list[Alarm]:
        """The alarms whose condition holds. The others only await acknowledgement."""
        return [alarm for alarm in self.alarms if alarm.active]

    def compute_outputs(self) -> Signals:
        """Returns the signals for a PLC, including any that the test mode forces."""
        signals = self.compute_signals(now_s := time.monotonic())
        return self.bit_test.apply_overrides(signals, now_s) if self.bit_test else signals

    def get_offline_signals(self) -> Signals:
        """Returns the signals to leave in a PLC or a broker when the service stops."""
        return Snapshot(self.config).compute_signals().model_copy(update={"fault": 1, "ne107": 1})

    def compute_signals(self, now_s: float | None = None) -> Signals:
        """Returns the true signals at the monotonic time `now_s`, which defaults to now."""
        now_s = now_s or time.monotonic()
        chain = self.chain
        motion = chain.motion
        unseen_s = now_s - chain.valid_at_s
        valid = unseen_s <= VALID_S
        severities = {alarm.severity for alarm in self.alarms}
        wear, speed_mm_s = (chain.wear, motion.speed_mm_s) if valid else (None, None)
        is_wear_known = chain.wear is not None and not chain.unverified_reason
        is_healthy = is_wear_known and not severities & {"alarm", "fault"}
        is_function_check = not (valid and is_wear_known) or self.config.simulated
        kinds = {alarm.kind for alarm in self.alarms}
        if chain.has_visibility_fault:  # one alarm covers the outage, but its cause has a bit too
            kinds |= {"cannot_see", chain.cause or "cannot_see"}
        bits = sum(1 << ALARM_BITS.index(kind) for kind in kinds)
        statuses = (
            "fault" in severities,
            is_function_check,
            "alarm" in severities,
            "warning" in severities,
        )
        return Signals(
            heartbeat=self.worker.heartbeat % (MAX_INT + 1),
            valid=valid,
            ok=valid and is_healthy,
            warning="warning" in severities,
            alarm="alarm" in severities,
            fault="fault" in severities,
            elongation_bp=round(100 * wear.elongation_pct) if wear else UNKNOWN,
            age_ms=round(min(1000 * unseen_s, MAX_INT)),
            simulated=self.config.simulated,
            ne107=next((code for code, is_set in enumerate(statuses, 1) if is_set), 0),
            alarm_bits=bits & 0xFFFF,
            identified=valid and motion.position is not None,
            mark=wear is not None and self._is_alarm_link_at_sprayer(now_s),
            u_bp=math.ceil(100 * wear.u_pct) if wear else UNKNOWN,
            worst_link=chain.worst_link if wear and chain.worst_link is not None else -1,
            speed_mm_s=UNKNOWN
            if speed_mm_s is None or abs(speed_mm_s) > _MAX_SPEED_MM_S
            else round(speed_mm_s * motion.forward),
            permit=is_healthy and now_s <= chain.permit_until_s,
            idle=now_s < chain.idle_until_s,
            more_alarm_bits=bits >> 16,
            held_bp=round(100 * chain.wear.elongation_pct) if chain.wear else UNKNOWN,
            held_age_s=int(unseen_s) if chain.wear and unseen_s <= _MAX_WIDE else -1,
            days_left=self._compute_days_left(),
            to_bay_mm=self._compute_bay_signal(now_s) if wear else -1,
            coverage_bp=-1 if chain.coverage is None else int(_WHOLE_BP * chain.coverage),
            section_bp=round(100 * chain.section_pct)
            if wear and chain.section_pct is not None
            else UNKNOWN,
        )

    def get_not_ok_reason(self, now_s: float | None = None) -> str | None:
        if (signals := self.compute_signals(now_s)).ok:
            return None
        chain = self.chain
        if blocking := [alarm for alarm in self.alarms if alarm.severity != "warning"]:
            return list_messages(blocking)[0]
        if not signals.valid:
            return chain.problem or "no frame has been measured just now"
        return "there is no wear figure yet" if chain.wear is None else chain.unverified_reason

    def describe_invalid_frames(self) -> str:
        """Returns why the chain is not seen, given that `valid` is 0."""
        return self.process.problem or self.chain.problem or "no frames are coming"

    def describe_worn_out_chain(self) -> str | None:
        """Returns the reason to replace the whole chain, if its wear is past the limit."""
        wear = self.chain.wear
        limit_pct = self.config.file.limits.alarm_pct
        if wear and not wear.is_partial and is_past_limit(wear.elongation_pct, limit_pct):
            return (
                f"the chain is {wear.elongation_pct:.2f} % long, and its limit is {limit_pct:g} %"
            )
        # The alarm outlasts the limit by the deadband, and stays while wear is unknown.
        topic = "chain_wear", "alarm", None
        return next((alarm.message for alarm in self.active_alarms if alarm.topic == topic), None)

    def get_time_left(self) -> TimeLeft | str:
        """Returns the whole chain's forecast, or the reason that there is none."""
        time_left = self.plans.time_left or "the forecast is not computed yet"
        if self.describe_worn_out_chain():
            return LIMIT_REACHED
        is_distrusted = self.chain.wear is None and isinstance(time_left, TimeLeft)
        return "the chain's wear is not known now" if is_distrusted else time_left

    def _compute_days_left(self) -> int:
        if isinstance(time_left := self.get_time_left(), TimeLeft):
            return round(min(max(time_left.forecast.expected_s, 0) / _DAY_S, MAX_INT))
        return 0 if self.describe_worn_out_chain() else -1

    @property
    def _worn_pitch_mm(self) -> float:
        wear = self.chain.wear
        return self.config.chain.pitch_mm * (1 + (wear.elongation_pct if wear else 0) / 100)

    def _locate_downstream(self, distance_mm: float, now_s: float) -> float | None:
        """Returns the link number that is `distance_mm` downstream of the image center."""
        if (motion := self.chain.motion).position is None:
            return None
        moved_mm = (motion.speed_mm_s or 0) * (now_s - motion.at_s)
        return motion.position + (motion.forward * distance_mm - moved_mm) / self._worn_pitch_mm

    def _compute_bay_signal(self, now_s: float) -> int:
        link = self.chain.worst_link
        distance_mm = None if link is None else self.compute_bay_distance_mm(link + 0.5, now_s)
        return -1 if distance_mm is None else round(min(distance_mm, _MAX_WIDE))

    def compute_bay_distance_mm(self, position: float, now_s: float | None = None) -> float | None:
        """Returns the travel until `position`, in link numbers, reaches the repair bay."""
        now_s = now_s or time.monotonic()
        bay = self.config.file.bay
        if bay is None or now_s - self.chain.valid_at_s > VALID_S:
            return None
        if (bay_position := self._locate_downstream(bay.distance_mm, now_s)) is None:
            return None
        motion = self.chain.motion
        return motion.forward * (bay_position - position) % motion.links * self._worn_pitch_mm

    def _is_alarm_link_at_sprayer(self, now_s: float) -> bool:
        file = self.config.file
        mark = file.mark
        if not mark or (position := self._locate_downstream(mark.distance_mm, now_s)) is None:
            return False
        margin = mark.margin_mm / self._worn_pitch_mm
        return any(
            (position - alarm.link + margin) % self.chain.motion.links
            < 2 * margin + (file.limits.section_pitches if alarm.kind == "section_wear" else 1)
            for alarm in self.alarms
            if alarm.severity == "alarm" and alarm.link is not None
        )
