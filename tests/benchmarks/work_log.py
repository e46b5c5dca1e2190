"""The work log's stateful property test, with many long random sequences."""

import sys

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.support.work_log_machine import WorkLogMachine

SEQUENCE_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 300
STEP_COUNT = 20

run_state_machine_as_test(
    WorkLogMachine,
    settings=settings(
        max_examples=SEQUENCE_COUNT,
        stateful_step_count=STEP_COUNT,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would take hours
        suppress_health_check=list(HealthCheck),
    ),
)
print(f"{SEQUENCE_COUNT} sequences of up to {STEP_COUNT} steps ended in the expected state")
