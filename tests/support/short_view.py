"""A heavy conveyor seen from close by, at pin level, with a close-up of its plates."""

import math
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np

from service.geometry.close_up import CloseUp
from service.maintenance.work import Caliper
from tests.support.rig import FPS, PITCH, Rig, create_worn_spacings

PIN_DIAMETER_PITCHES = 0.22
PX_PER_PITCH = 48
HEIGHT_PX = 20
PLATE_MAGNIFICATION = 0.97  # the plates lie behind the pins' faces
COMMISSIONING_PITCHES = 6
DEFECTS = "open joint", "broken joint", "cracked plate", "kink"
FAILURES = (
    "never permitted",
    "lost permits",
    "false alarms",
    "wrong lengths",
    "misfiled readings",
    "defects that passed twice",
)


def create_texture(rng, width_px, blur_px):
    texture = cv2.GaussianBlur(rng.normal(0, 1, (HEIGHT_PX, width_px)), (0, 0), blur_px)
    return (texture / texture.std()).astype("f4")


class ShortViewRig(Rig):
    """`view_pitches` is the image's length. A pin that the image's edge cuts is not measured."""

    def __init__(self, spacings, seed=0, view_pitches=1.9, interval_s=1 / FPS, **options):
        super().__init__(spacings, seed, view=view_pitches - PIN_DIAMETER_PITCHES, **options)
        self.calibrated_pitches = view_pitches  # more where a guard narrows the view
        self.interval_s = interval_s
        rng = self._texture_rng = np.random.default_rng((seed, 4))
        width_px = round(view_pitches * PX_PER_PITCH)
        period_px = PX_PER_PITCH * (2 if self.true_kind == "roller" else 1)
        loop_px = PX_PER_PITCH * len(spacings)
        edges = np.tile(create_texture(rng, period_px, 1.5), len(spacings))[:, :loop_px]
        self._texture = 100 + 8 * edges + 10 * self.marks * create_texture(rng, loop_px, 1.5)
        self._light = np.linspace(0.4, 1.2, width_px) + 0.04 * create_texture(rng, width_px, 2)

    def process_frame(self, pitches, blind=False):
        self.now_s += self.interval_s - 1 / FPS
        return super().process_frame(pitches, blind)

    def capture_frame(self):
        frame = super().capture_frame()
        if frame.observation:
            observation = replace(frame.observation, close_up=self._create_close_up())
            return replace(frame, observation=observation)
        if frame.loose_pins:
            loose_pins = replace(frame.loose_pins, close_up=self._create_close_up())
            return replace(frame, loose_pins=loose_pins)
        return frame

    def _create_close_up(self):
        link_count = len(self.spacings)
        numbers = np.arange(-4, 5) + int(self.position)
        pins_mm = np.append(0, np.cumsum(self.true_spacings[numbers[:-1] % link_count]))
        pins_mm -= np.interp(self.position, numbers, pins_mm)
        center = (np.array(self._light.shape[::-1]) - 1) / 2
        px_per_mm = PX_PER_PITCH / PITCH
        columns, rows = np.indices(self._light.shape, np.float32)[::-1]
        along_mm = (columns[0] - center[0]) / px_per_mm / PLATE_MAGNIFICATION
        columns[:] = np.interp(along_mm, pins_mm, numbers) % link_count * PX_PER_PITCH
        gray = cv2.remap(self._texture, columns, rows, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)
        gray = gray * self._light + self._texture_rng.normal(0, 1.5, gray.shape)
        x_px_per_mm = -px_per_mm if self.is_reversed else px_per_mm
        homography = np.array([[x_px_per_mm, 0, center[0]], [0, px_per_mm, center[1]], [0, 0, 1]])
        return CloseUp(gray.clip(0, 255).astype("u1"), homography, self.calibrated_pitches)

    def record_caliper(self):
        """Offset chain, and roller chain with a large clearance, have no `permit` without one."""
        self.apply_work(Caliper(kind="caliper", pitches=8, mm=8 * self.true_spacings.mean()))


def apply_defect(rig, defect, rng):
    """Damages a link that is out of view. Returns its index."""
    link_count = len(rig.spacings)
    link = (int(rig.position) + link_count // 2) % link_count | 1
    if defect == "cracked plate" and rig.true_kind == "roller":
        link -= 1
        rig.spacings[link] += PITCH * rng.uniform(0.03, 0.05)
    elif defect == "kink":
        rig.lifted = {link: PITCH * rng.uniform(0.08, 0.25)}
    elif defect == "broken joint":
        rig.spacings[link] = PITCH * rng.uniform(1.2, 1.8)
    else:
        rig.spacings[link] += PITCH * rng.uniform(0.05, 0.1)
    return link


def create_short_view_line(seed):
    """Returns the rig of line `seed`, its move in pitches a frame, and its random generator."""
    rng = np.random.default_rng((seed, 3))
    kind = "offset" if seed % 3 == 2 else "roller"
    link_count = 2 * int(rng.integers(5, 7))
    pitches_per_s = math.exp(rng.uniform(math.log(0.02), math.log(2)))
    interval_s = min(rng.uniform(0.12, 0.3) / pitches_per_s, 1.5)
    rig = ShortViewRig(
        create_worn_spacings(link_count, rng.uniform(0.5, 1.2), rng, kind, unevenness=0.1),
        seed,
        view_pitches=rng.uniform(1.5, 3),
        interval_s=interval_s,
        missed=0.1,
        sway=rng.uniform(0, 0.008 if kind == "roller" else 0.0014),
        marks=rng.choice([0, 0.5, 1, 1]),
        clearance=rng.uniform(0, 1.8),
        eccentricity=rng.uniform(0, 0.3),
        kind=kind,
        links=rng.choice([None, link_count]),
        max_speed_mm_s=rng.choice([None, 1.3 * pitches_per_s * PITCH]),
    )
    rig.is_reversed = bool(rng.integers(2))
    return rig, pitches_per_s * interval_s, rng


def generate_moves(top_move, link_count, rng):
    """Yields each frame's move. A lap has about two stops, half of them followed by a reversal."""
    speed = top_move
    while True:
        frame_count = rng.exponential(link_count / 2 / top_move)
        phases = [(rng.uniform(0.8, 1) * top_move, frame_count), (0.0, rng.uniform(3, 20))]
        if rng.random() < 0.5:
            speed_share = rng.uniform(0.5, 1)
            frame_count = rng.uniform(0.3, 2) / (speed_share * top_move)
            phases += [(-speed_share * top_move, frame_count), (0.0, rng.uniform(0, 5))]
        for target, frame_count in phases:
            max_change = top_move / rng.integers(1, 4)  # 1 is a stop or a start within one frame
            for _ in range(round(frame_count)):
                speed += np.clip(target - speed, -max_change, max_change)
                yield speed * rng.normal(1, 0.03)


def simulate_short_view_line(seed, laps=2.3):
    """Runs a healthy line for `laps`; every second one gets a defect after 1.3 laps instead.

    Returns a `Counter` of what happened. A defect has passed once it has left the view forwards.
    """
    rig, top_move, rng = create_short_view_line(seed)
    link_count = len(rig.spacings)
    defect = DEFECTS[seed // 2 % len(DEFECTS)] if seed % 2 else None
    totals = Counter(lines=1)
    start_position = rig.position
    end_position = start_position + (1.3 if defect else laps) * link_count
    moves = generate_moves(top_move, link_count, rng)
    while rig.position < start_position + COMMISSIONING_PITCHES:
        rig.process_frame(next(moves))
    rig.record_caliper()
    totals["alarms before the caliper reading"] = len(rig.raised)
    rig.raised.clear()
    has_permit = False
    while rig.position < end_position:
        rig.process_frame(next(moves))
        signals = rig.get_signals()
        totals["lost permits"] |= has_permit and not signals.permit
        has_permit |= bool(signals.permit)
        totals["frames"] += 1
        totals["valid frames"] += signals.valid
    totals["never permitted"] = not has_permit
    totals["false alarms"] = len(rig.raised)
    totals["identified lines"] = rig.tracker.is_certain
    totals["wrong lengths"] = len(rig.tracker.chain_map) not in (0, link_count)
    if defect:
        link = apply_defect(rig, defect, rng)
        exit_position = rig.position + (link - rig.position) % link_count + 1 + rig.view / 2 + 1
        while rig.position < exit_position + link_count and not rig.get_signals().alarm:
            rig.process_frame(next(moves))
        totals["defects"] = 1
        totals["defects found on the first pass"] = bool(rig.position < exit_position)
        totals["defects that passed twice"] = not rig.get_signals().alarm
    totals["misfiled readings"] = rig.count_misfiled()
    return +totals
