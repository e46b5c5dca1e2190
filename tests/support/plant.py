"""A seeded plant: lines with shifts, nights, weekends and upkeep, and on half of them a defect.

Time passes quickly: a night is 30 s and a weekend 90 s, which is far beyond every timer of the line.
"""

from collections import Counter

import numpy as np

from service.geometry.problems import ProblemKind
from service.maintenance.work import Baseline, Caliper, Removed, Replaced
from tests.support.rig import FPS, PITCH, Rig, create_worn_spacings

DEFECTS = "joint", "broken", "kink", "outer plate", "covered joint", "section", "slack", "worn"
COUNTS = {"lines", "laps", "defects", "knocks", "estimates", "within_u", "narrow"}  # not failures
_DARK, _CARRIER = ProblemKind.DARK, ProblemKind.NO_CHAIN


class PlantLine:
    """Its PLC stops the line whenever `permit` is 0, and tells the service whether it runs."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng((seed, 15))
        cranked = seed % 5 == 4  # an odd count
        links = 6 * int(rng.integers(6, 13)) + cranked
        self.kind = "offset" if rng.random() < 0.2 else "roller"
        self.wear, self.top = rng.uniform(0, 1.2), rng.uniform(0.5, 3)
        self.rig = rig = Rig(
            create_worn_spacings(links, self.wear, rng, self.kind, unevenness=0.1),
            seed,
            view=rng.uniform(max(6, self.top + 4.5), 9),
            missed=0.03,
            sway=rng.uniform(0, 0.003),
            marks=rng.uniform(0.7, 1.3),
            clearance=rng.uniform(0, 1.8),
            eccentricity=rng.uniform(0.05, 0.3),
            kind=self.kind,
            links=None,
            max_speed_mm_s=None,
        )
        rig.hidden = set(range(3, links, 6)) if rng.random() < 0.35 and not cranked else set()
        self.sags, self.indexes, self.has_carriers = rng.random(3) < (0.4, 0.2, 0.5)
        self.speed = self.grease = self.seen = 0.0
        self.failures = Counter()
        self.estimates = []  # the error and the u of each lap of the healthy chain
        self.knock_count = 0
        self.healthy, self.watched, self.passes, self.past_defect = False, None, 0, 0.0

    @property
    def links(self):
        return len(self.rig.spacings)

    def step_frame(self, target, taut=True):
        rig = self.rig
        self.speed += np.clip(target - self.speed, -0.3, 0.3)
        rig.running = bool(target)
        play = np.maximum(rig.spacings - PITCH, 0)
        # A slack joint also gives up its clearance.
        slack = play + (rig.true_spacings - rig.spacings + rig.clearance) * (self.kind == "roller")
        rig.slack = np.minimum(play, 5) * self.grease if taut and self.grease < 1 else slack
        rig.sag = 1.5 * (self.sags and not self.speed and not taut)
        before = rig.position
        lap_count = len(rig.laps)
        rig.process_frame(self.speed * self.rng.normal(1, 0.01))
        self.seen += rig.position - before
        permit = rig.get_signals().permit
        if self.healthy and len(rig.laps) > lap_count and (wear := rig.pipeline.wear):
            self.estimates.append((wear.elongation_pct - rig.true_pct, wear.u_pct))
        if self.healthy and not permit:
            self.failures[f"stopped: {rig.reason[:40]}"] = 1
        if self.watched is not None:
            # A pass ends once the link has left the view. One behind a carrier shows nothing.
            position = (rig.position - self.watched) % self.links
            self.hidden_pass |= bool(rig.covered) and not 5 < position < self.links - 5
            if position >= rig.view / 2 + 4 > (before - self.watched) % self.links:
                self.passes += permit and not self.hidden_pass
                self.hidden_pass = False
        return permit

    def run_chain(self, pitches):
        end = self.rig.position + pitches
        while self.rig.position < end:
            if not self.step_frame(self.top) and not self.healthy and self.watched is not None:
                return False
        return True

    def stop_chain(self, seconds, dark=False, restart=False):
        while self.speed:
            self.step_frame(0, taut=self.speed > 0.9)
        self.rig.covered = _DARK if dark else None
        for frame in range(round(seconds * FPS)):
            if restart and frame == 5:
                self.rig.restart_line()
            self.step_frame(0, taut=False)
        self.rig.covered = None

    def simulate_carrier(self):
        self.rig.covered = _CARRIER
        for _ in range(self.rng.integers(3, 36)):
            self.step_frame(self.top)
        self.rig.covered = None

    def knock_camera(self):
        """By up to 1 % of the distance, and every third time while the service is down."""
        is_down = self.rng.random() < 1 / 3
        if is_down:
            self.stop_chain(1)
        self.rig.knock_camera((1 + self.rng.uniform(-0.01, 0.01)) / self.rig.scale)
        self.knock_count += 1
        if is_down:
            self.stop_chain(1, restart=True)

    def set_up_line(self):
        self.run_chain(1.4 * self.links)
        rig = self.rig
        if self.kind == "offset":  # its sway needs some laps to average out
            self.run_chain(150)
        if self.wear < 0.15:
            for _ in range(2 * self.links):  # a baseline needs a lap, which may not have ended yet
                if not rig.state.wear.last_lap:
                    self.run_chain(1)
            rig.apply_work(Baseline(kind="baseline"))
        else:  # a tape that reads to 0.3 mm, on some stretch of 20 pitches
            first = self.rng.integers(self.links - 20)
            mm = rig.true_spacings[first : first + 20].sum() + self.rng.normal(0, 0.3)
            rig.apply_work(Caliper(kind="caliper", pitches=20, mm=mm))
        self.run_chain(2)
        self.healthy = True

    def replace_links(self):
        """Two links are taken out or exchanged. Every second time, somebody records it."""
        rig, rng = self.rig, self.rng
        self.stop_chain(1)
        if rig.hidden or not rig.tracker.is_certain or rig.pipeline.get_status().splices:
            return
        first, added = (int(rig.position) + 12) % (self.links - 2) // 2 * 2, int(rng.choice([0, 2]))
        if rng.random() < 0.5:
            number = rig.get_link_number(first)
            rig.apply_work(
                Replaced(kind="replaced", first=number, links=2)
                if added
                else Removed(kind="removed", first=number, links=2)
            )
        rig.replace_links(first, 2, added)

    def run_lap(self):
        """Returns False once the line has been stopped."""
        rng, end = self.rng, self.seen + self.links
        self.rig.spacings += 0.002 * np.maximum(self.rig.spacings - PITCH, 0)
        while self.seen < end:
            if not self.run_chain(rng.uniform(3, 12) if self.indexes else rng.uniform(15, 60)):
                return False
            event = rng.random() * (4 if self.indexes else 1)
            if event < 0.25 and self.has_carriers:
                self.simulate_carrier()
            elif 0.25 <= event < 0.3:
                self.stop_chain(rng.choice([30, 30, 90]), dark=True, restart=rng.random() < 0.3)
            elif 0.3 <= event < 0.34 and self.healthy:
                self.replace_links()
            elif 0.34 <= event < 0.4 and self.grease < 1:
                self.grease = rng.uniform(0.1, 0.3)
            elif 0.4 <= event < 0.43:
                self.rig.restart_line()
            elif 0.43 <= event < 0.47:
                self.knock_camera()
            elif 0.47 <= event < 0.6 or self.indexes:
                self.stop_chain(rng.uniform(0.5, 3) if self.indexes else rng.uniform(1, 14))
            self.grease *= 0.93 if self.grease < 1 else 1
        return True

    def inject_defect(self, defect):
        rig, rng = self.rig, self.rng
        link = (int(rig.position) + 14) % (self.links - 12) | 1
        while abs((link - rig.position + self.links / 2) % self.links - self.links / 2) < 10:
            link = int(rng.integers(self.links - 12)) | 1
        self.healthy, self.watched, self.hidden_pass, self.grease = False, link, False, 0.0
        inner = np.arange(self.links) % 2 if self.kind == "roller" else np.full(self.links, 0.5)
        if defect == "outer plate" and self.kind == "roller":
            rig.spacings[link + 1] = PITCH * rng.uniform(1.06, 1.1)
        elif defect in ("joint", "outer plate", "covered joint"):
            rig.spacings[link] = PITCH * rng.uniform(1.1, 1.35)
            rig.hidden = rig.hidden | ({link} if defect == "covered joint" else set())
        elif defect == "broken":
            rig.spacings[link] = PITCH * rng.uniform(1.45, 2.4)
        elif defect == "kink":
            rig.lifted = {link + (link in rig.hidden): rng.uniform(7, 30)}
        elif defect == "section":
            rig.spacings[link : link + 12] = PITCH * (1 + 0.06 * inner[link : link + 12])
            self.watched = link + 11
            # A pass that had begun while the section was still within limits does not count.
            self.hidden_pass = (rig.position - link) % self.links < 11 + rig.view / 2 + 4
        else:
            rig.spacings = PITCH * (1 + 0.05 * inner)
            if defect == "slack" and self.wear > 0.6:  # the wear is hidden from the start
                self.grease = 1.0


def run_plant_line(seed, laps=18):
    """Returns a tally of the `COUNTS`, and of each way in which the service failed."""
    line = PlantLine(seed)
    line.set_up_line()
    for _ in range(laps if seed % 2 else laps * 3 // 4):
        line.run_lap()
    line.failures.update({f"false {alarm.kind}" for alarm in line.rig.raised})
    if not seed % 2:
        line.inject_defect(defect := DEFECTS[seed // 2 % len(DEFECTS)])
        for _ in range(8):
            if line.passes > 1 or not line.run_lap():
                break
        if line.passes > 1 or line.rig.get_signals().permit:
            line.failures[f"missed {defect}"] = 1
    errors, u_pct = np.abs(np.reshape(line.estimates, (-1, 2))).T
    tally = Counter(
        lines=1,
        laps=int(line.seen / line.links),
        defects=1 - seed % 2,
        knocks=line.knock_count,
        estimates=len(errors),
        within_u=int((errors <= u_pct).sum()),
        narrow=int((u_pct < 0.1).sum()),
    )
    return tally + line.failures
