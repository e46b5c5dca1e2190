"""How much the present chain has run, and the repairs that await their check."""

from dataclasses import dataclass, field


@dataclass
class UsageState:
    chain_number: int = 1  # rises with each new chain
    run_s: float = 0.0  # for which this chain has been seen to move
    distance_mm: float = 0.0
    # The IDs of new links that are still to be measured, by the ID of the repair's audit entry.
    repairs: dict[int, list[int]] = field(default_factory=dict)

    def add_travel(self, duration_s: float, distance_mm: float) -> None:
        self.run_s += duration_s
        self.distance_mm += distance_mm

    def start_new_chain(self) -> None:
        self.chain_number += 1
        self.run_s = self.distance_mm = 0.0
        self.repairs = {}
