"""Long seeded simulations: of a line at pin level, and of a chain's service life."""

from collections import Counter

import numpy as np

from service.maintenance.forecast import forecast_limit_date
from tests.support.rig import PITCH, Rig, create_worn_spacings

# For tests that need exact lengths, or links that even their lengths do not tell apart.
IDEAL_CHAIN = {"clearance": 0, "eccentricity": 0}


def simulate_unconfigured_run(seed, marks=None, laps=6):
    """Runs 40 to 121 links at up to 4 pitches a frame, with no length or top speed configured.

    10 % of the pins are missed, and up to two joints are past their limit. On average each lap has
    a stop and changes of speed, every second lap a reversal and an occlusion, and every seventh a
    restart. Returns a `Counter` of frames and of errors.
    """
    rng = np.random.default_rng(seed)
    link_count = 2 * int(rng.integers(20, 61)) + (seed % 5 == 4)  # if odd, one link is cranked
    kind = "offset" if seed % 4 == 3 else "roller"
    spacings = create_worn_spacings(link_count, rng.uniform(0, 2.5), rng, kind, unevenness=0.1)
    worn_links = set((rng.integers(0, link_count - 1, rng.integers(0, 3)) | 1).tolist())
    for link in worn_links:
        spacings[link] = PITCH * rng.uniform(1.075, 1.12)
    max_speed = rng.uniform(0.3, 4)
    rig = Rig(
        spacings,
        seed,
        view=rng.uniform(max(5, max_speed + 4), 9),
        missed=0.1,
        sway=0.01 * (kind == "roller"),
        marks=rng.uniform(0.7, 1.3) if marks is None else marks,
        kind=kind,
        links=None,
        max_speed_mm_s=None,
    )
    rig.is_reversed = bool(seed % 2)
    totals = Counter(runs=1)
    pass_counts = Counter()
    speed = target_speed = rng.uniform(0.5, 1) * max_speed
    start_position = max_position = rig.position
    observed_pitches = 0.0
    hold_frames = 0
    while observed_pitches < laps * link_count:
        # A range of width 1 in `draw` occurs once a lap on average.
        draw = rng.random() * link_count / max(abs(speed), 0.1)
        occluded_frames = 0
        if hold_frames:
            hold_frames -= 1
            target_speed = target_speed if hold_frames else rng.uniform(0.5, 1) * max_speed
        elif draw < 1:
            target_speed = 0.0
            hold_frames = int(rng.integers(10, 50))
            speed *= draw > 0.3  # otherwise an emergency stop
        elif draw < 1.5:
            target_speed = -rng.uniform(0.1, 0.3) * max_speed
            hold_frames = int(rng.integers(10, 30))
        elif draw < 3:
            target_speed = rng.uniform(0.5, 1) * max_speed
        elif draw < 3.45:
            occluded_frames = int(rng.integers(2, 30))
        elif draw < 3.6:
            rig.restart_line()
            occluded_frames = int(rng.integers(30, 300))
        speed += np.clip(target_speed - speed, -0.25, 0.25)
        for _ in range(occluded_frames):
            rig.process_frame(speed, blind=True)
        if occluded_frames:
            max_position = rig.position
        rig.process_frame(speed * rng.normal(1, 0.01))
        for link in range(int(max_position) + 1, int(rig.position) + 1):
            # The link six pitches behind the station has left the view.
            pass_counts[(link - 6) % link_count] += link - start_position > 12
        observed_pitches += max(rig.position - max_position, 0)
        max_position = max(rig.position, max_position)
        totals["wrong lengths"] |= len(rig.tracker.chain_map) not in (0, link_count)
        if observed_pitches > 2 * link_count:
            totals["frames"] += 1
            totals["certain"] += rig.tracker.is_certain
        if any(pass_counts[link] >= 2 for link in worn_links) and not rig.list_active_alarms(
            "joint_wear"
        ):
            totals["late alarms"] = 1
    rig.missed = 0
    rig.process_frame(speed)
    if rig.tracker.is_certain:
        numbers = [
            alarm.link for alarm in rig.list_active_alarms("joint_wear") if alarm.link is not None
        ]
        reported = {rig.get_true_link(number) for number in numbers}
        totals["unreported joints"] = len(worn_links - reported)
        totals["false joints"] = sum(
            spacings[link] < 1.03 * PITCH for link in reported - worn_links
        )
    totals["worn joints"] = len(worn_links)
    totals["misfiled"] = rig.count_misfiled()
    totals["false splices"] = len(rig.tracker.chain_map.proposed_splices)
    return totals


def simulate_configured_run(seed, laps=4):
    """Runs 40 to 120 indistinct links slowly, with the length and the top speed configured.

    The run has stops, reversals, occlusions, restarts and 10 % missed pins. Returns the number of
    readings stored under a wrong link, and the identified and all frames after the first lap.
    """
    rng = np.random.default_rng(seed)
    link_count = 2 * int(rng.integers(20, 61))
    kind = "offset" if seed % 4 == 3 else "roller"
    wear_pct = rng.uniform(0.6, 1.3) * (1.5 if kind == "offset" else 1)
    rig = Rig(
        create_worn_spacings(link_count, wear_pct, rng, kind),
        seed,
        view=rng.uniform(4, 8),
        missed=0.1,
        sway=0.01 * (kind == "roller"),
        kind=kind,
    )
    start_position = rig.position
    speed = 0.3
    certain_count = frame_count = 0
    while rig.position - start_position < laps * link_count:
        # A range of width 1 in `draw` occurs about once a lap.
        draw = rng.random() * link_count / 0.3
        moves = [speed]
        if draw < 1:
            moves = [0.0] * rng.integers(5, 40)
        elif draw < 1.5:
            moves = [-rng.uniform(0.05, 0.39)] * rng.integers(5, 30)
        elif draw < 3:
            speed = rng.uniform(0.2, 0.39)
        elif draw < 3.6:
            if draw > 3.45:
                rig.restart_line()
            for _ in range(rng.integers(2, 30) if draw < 3.45 else rng.integers(30, 300)):
                rig.process_frame(speed, blind=True)
        for move in moves:
            rig.process_frame(move)
            if rig.laps:
                certain_count += rig.tracker.is_certain
                frame_count += 1
    return rig.count_misfiled(), certain_count, frame_count


def simulate_service_life(rng):
    """Returns one chain's measured daily wear in %, and the day on which it truly reaches 2 %.

    The curve deliberately differs from the forecast's model: the run-in is a power law, late wear
    is exponential, and the duty varies.
    """
    days = np.arange(4000.0)
    duty = np.exp(np.convolve(rng.normal(0, 0.25, 4200), np.ones(30) / 30**0.5, "same")[100:4100])
    usage = np.cumsum(duty) / rng.uniform(300, 1500)
    run_in_pct = rng.uniform(0.05, 0.3) * (1 - (1 + usage / rng.uniform(0.01, 0.08)) ** -2)
    steady_pct = run_in_pct + 1.5 * usage
    late_pct = np.maximum(steady_pct - rng.uniform(0.9, 3), 0)
    scale = rng.uniform(0.3, 1.5)
    accelerated_pct = scale * np.expm1(np.minimum(late_pct / scale, 20))
    wear_pct = rng.uniform(0, 0.15) + steady_pct - late_pct + accelerated_pct
    noise_pct = rng.normal(0, 0.015, 4000) + 0.01 * np.sin(days / 58 + rng.uniform(0, 7))
    return wear_pct + noise_pct, float(np.interp(2, wear_pct, days))


def is_forecast_correct(seed):
    """Returns whether a forecast at a random age contains the true date; None if there is none."""
    rng = np.random.default_rng(seed)
    wear_pct, true_day = simulate_service_life(rng)
    today = int(true_day * rng.uniform(0.15, 0.92))
    dates = forecast_limit_date(86_400.0 * np.arange(today), wear_pct[:today], 2.0)
    if isinstance(dates, str):
        return None
    return dates.earliest_s <= 86_400 * true_day <= dates.latest_s
