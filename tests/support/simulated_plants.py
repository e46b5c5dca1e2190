"""Chains whose true wear is known, with the monthly caliper readings that a technician would take."""

from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from service.config.asset import RegisteredChain
from service.maintenance.chain_history import build_history
from service.maintenance.prognosis import compute_prognosis
from service.maintenance.readings import CaliperInput, Entry
from service.maintenance.shutdown_plan import build_shutdown_plan

TODAY = date(2026, 6, 1)
_FUTURE_MONTHS = 15
_MONTH_DAYS = 30.44


class SimulatedChain(NamedTuple):
    chain: RegisteredChain
    entries: list[Entry]
    future_pct: np.ndarray  # the true wear, monthly from today


def simulate_chain(rng, chain_id, month_count, knee_share=0.6):
    """The duty varies by month, by season and for good. Worn chains are replaced unrecorded.

    A share `knee_share` of the chains wears exponentially faster from some point on.
    """
    pitch_mm = float(rng.choice([12.7, 19.05, 25.4, 50.8, 100.0]))
    pitches = int(rng.choice([6, 10, 12, 20]))
    sigma_pct = np.hypot(100 * rng.uniform(0.02, 0.15) / (pitches * pitch_mm), 0.02)
    monthly_pct = 2 / 12 / np.exp(rng.normal(np.log(3.5), 0.55))
    months = np.arange(month_count + _FUTURE_MONTHS)
    log_duty = rng.normal(0, rng.uniform(0.005, 0.05), len(months)).cumsum()
    log_duty += rng.uniform(0, 0.25) * np.sin(months * np.pi / 6 + rng.uniform(0, 7))
    log_duty += rng.normal(0, 0.2, len(months))

    def draw_life():
        knee_pct = rng.uniform(0.8, 3.0) if rng.random() < knee_share else np.inf
        return knee_pct, rng.uniform(0.5, 2.5), rng.uniform(0.03, 0.25), rng.uniform(2.0, 2.4)

    knee_pct, e_folding_pct, run_in_pct, replace_pct = draw_life()
    pct = rng.uniform(0.1, 1.8)
    entries = []
    future_pct = []
    for month in months.tolist():
        if month < month_count - 2 and pct > replace_pct:
            knee_pct, e_folding_pct, run_in_pct, replace_pct = draw_life()
            pct = rng.uniform(0, 0.15)
        elif month:
            speed = 1 + max(pct - knee_pct, 0) / e_folding_pct
            pct += monthly_pct * np.exp(log_duty[month]) * speed + run_in_pct * (pct < 0.15)
        if month >= month_count - 1:
            future_pct.append(pct)
        if month < month_count and rng.random() > 0.05:
            day = TODAY - timedelta(round((month_count - 1 - month) * _MONTH_DAYS))
            error_pct = rng.normal(0, sigma_pct * (4 if rng.random() < 0.02 else 1))
            length_mm = round(pitches * pitch_mm * (1 + max(pct + error_pct, -0.5) / 100), 2)
            reading = CaliperInput(kind="caliper", date=day, length_mm=length_mm, pitches=pitches)
            entries.append(reading.create_entry(pitch_mm))
    chain = RegisteredChain(id=chain_id, asset=f"CV-{chain_id:04}", pitch_mm=pitch_mm, links=200)
    return SimulatedChain(chain, entries, np.array(future_pct))


def simulate_plan(seed, chain_count, knee_share=0.6):
    """Returns (chains, 3): each one's probability, whether it passes its limit, and is listed."""
    rng = np.random.default_rng(seed)
    next_month = int(rng.integers(3, 14))
    month_count = int(rng.integers(6, 60))
    chains = [simulate_chain(rng, index, month_count, knee_share) for index in range(chain_count)]
    prognoses = [
        (item.chain, compute_prognosis(item.chain, build_history(item.entries), 10))
        for item in chains
    ]
    dates = TODAY + timedelta(20), TODAY + timedelta(round(next_month * _MONTH_DAYS))
    everything = build_shutdown_plan(prognoses, *dates, min_probability=0)
    probabilities = {item.chain_id: item.probability for item in everything.items}
    listed_ids = {item.chain_id for item in build_shutdown_plan(prognoses, *dates).items}
    return np.array(
        [
            (
                probabilities.get(chain.id, np.nan),
                future_pct[next_month] >= chain.limit_pct,
                chain.id in listed_ids,
            )
            for chain, _, future_pct in chains
        ]
    )
