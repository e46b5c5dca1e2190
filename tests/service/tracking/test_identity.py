"""The identity states that a running line passes through."""

import numpy as np

from service.maintenance.work import NewChain
from service.tracking.identity import IdentityState
from tests.support.rig import Rig, create_worn_spacings


def collect_states(rig, pitches, speed):
    """Runs the chain, and returns the current state followed by each state that it enters."""
    states = [rig.tracker.state]
    for _ in range(round(pitches / speed)):
        rig.process_frame(speed)
        if rig.tracker.state is not states[-1]:
            states.append(rig.tracker.state)
        assert rig.tracker.state is IdentityState.ALIGNED or not rig.tracker.is_certain
    return states


def create_rig(**options):
    spacings = create_worn_spacings(24, 0.1, np.random.default_rng(1))
    return Rig(spacings, marks=1, view=7, max_speed_mm_s=None, **options)


def test_loop_closure_and_a_restart_both_end_in_aligned():
    rig = create_rig(links=None)
    assert collect_states(rig, 45, 0.9) == [IdentityState.UNMAPPED, IdentityState.ALIGNED]
    rig.restart_line()
    assert collect_states(rig, 3, 0.9) == [IdentityState.SEARCHING, IdentityState.ALIGNED]


def test_a_slip_among_indistinct_links_needs_a_lap_of_verification():
    rig = Rig(create_worn_spacings(40, 1.4, np.random.default_rng(1)))
    rig.run_chain(50, 0.39)
    assert rig.tracker.handle_index_pulse(0)
    rig.run_chain(5, 0.39)  # a second pulse five links later contradicts the count
    assert not rig.tracker.handle_index_pulse(0)
    assert rig.tracker.is_ambiguous and "did not come as recorded" in rig.tracker.uncertainty_reason
    assert collect_states(rig, 90, 0.39)[-2:] == [IdentityState.VERIFYING, IdentityState.ALIGNED]


def test_only_a_repair_ends_a_length_mismatch():
    rig = create_rig(links=30)
    rig.run_chain(9, 0.9)
    assert rig.tracker.handle_index_pulse(0)
    assert collect_states(rig, 45, 0.9)[-1] is IdentityState.LENGTH_MISMATCH
    for _ in range(4):  # one of these pulses falls on a whole offset
        rig.process_frame(0.25)
        rig.tracker.handle_index_pulse(0)
    rig.tracker.set_reference_link(2)
    assert collect_states(rig, 3, 0.9) == [IdentityState.LENGTH_MISMATCH]
    rig.apply_work(NewChain(kind="new_chain"))
    assert rig.tracker.state is IdentityState.SEARCHING
