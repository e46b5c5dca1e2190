"""A simulated line: a closed loop of chain that wears and runs at a slightly varying speed."""

import time
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from numpy.random import Generator

from camera.calibration import Calibration, Floats
from camera.frame import Frame
from camera.simulation.raster.chain_parts import ChainKind, ChainModel, PinStyle
from camera.simulation.raster.damage import DAMAGE_KINDS, DamageKind, generate_damage
from camera.simulation.raster.scene import (
    LabeledImage,
    Scene,
    compute_worn_spacings,
    has_room_for_damage,
)
from camera.simulation.raster.sensor import Sensor
from camera.sources.rate_limiter import RateLimiter

_MAX_WEAR_PCT = 3.5
_HOLE_TOLERANCE_SHARE = 0.1  # of the heads' eccentricity
_PAINT_ALBEDO_FACTOR = 5.0  # albedo factor of the painted link
_JOINT_OPENING_PITCHES = 0.06  # elongation of a joint that fails suddenly, in pitches


@dataclass(frozen=True)
class LoopConfig:
    """The parameters of a simulated chain loop. The line file's `[simulator]` keys match the field
    names."""

    kind: ChainKind
    pitch_mm: float
    pin_diameter_mm: float
    links: int
    seed: int = 0
    elongation_pct: float = 1.0
    clearance_pct: float = 0.4  # of the pitch, by which outer links are short and inner ones long
    eccentricity_pct: float = 0.25  # the sigma of a pin head's offset from its axis
    wear_pct_per_min: float = 0.0
    joint_opens_after_s: float | None = None
    pitches_per_frame: float = 0.3
    style: PinStyle | None = None
    damaged_links: int = 0
    painted_link: bool = False
    rest_s: float = 0.0  # pause on each lap, with link 0 at the image center
    covered: bool = False  # whether the lens is covered, so that frames are black
    marks: float = 1.0  # contrast of each part's surface marks; see `ChainModel.marks`
    motion_px: float = 0.0  # travel during one exposure


def compute_true_spacings(loop: LoopConfig, age_s: float) -> Floats:
    """Returns the lengths (links,) in mm between the pins' axes, at time `age_s`.

    Wear varies from link to link, and its mean is the loop's elongation.
    """
    wear_factors = np.random.default_rng((loop.seed, 1)).normal(1, 0.2, loop.links).clip(0.4, 1.6)
    wear_factors /= wear_factors[1::2].mean() if loop.kind == "roller" else wear_factors.mean()
    wear_pct = loop.elongation_pct + loop.wear_pct_per_min * age_s / 60
    wear_pct = min(wear_pct, max(_MAX_WEAR_PCT, loop.elongation_pct))
    spacings = compute_worn_spacings(loop.kind, loop.pitch_mm, loop.links, wear_pct * wear_factors)
    signs = (2 * (np.arange(loop.links) % 2) - 1) * (loop.kind == "roller")
    spacings += signs * loop.clearance_pct / 100 * loop.pitch_mm
    return _shift_pins(loop, spacings, _HOLE_TOLERANCE_SHARE * loop.eccentricity_pct, 3)


def add_head_offsets(loop: LoopConfig, spacings: Floats) -> Floats:
    """Converts the lengths between the pins' axes to those between their heads."""
    return _shift_pins(loop, spacings, loop.eccentricity_pct, 4)


def _shift_pins(loop: LoopConfig, spacings: Floats, sigma_pct: float, stream: int) -> Floats:
    rng = np.random.default_rng((loop.seed, stream))
    shifts_mm: Floats = rng.normal(0, sigma_pct / 100 * loop.pitch_mm, len(spacings))
    shifted: Floats = spacings + np.roll(shifts_mm, -1) - shifts_mm
    return shifted


def _add_damage(model: ChainModel, loop: LoopConfig) -> dict[int, DamageKind]:
    """Adds defects to `loop.damaged_links` links of `model`, and returns their kinds by link."""
    rng = np.random.default_rng((loop.seed, 2))
    links = [
        link for link in rng.permutation(loop.links).tolist() if has_room_for_damage(model, link)
    ]
    kinds = dict(zip(links[: loop.damaged_links], cycle(DAMAGE_KINDS)))
    for link, kind in kinds.items():
        model.damage[link], _ = generate_damage(
            rng, kind, loop.pitch_mm, model.get_exposed_face(link)[0]
        )
    return kinds


class RunningChain:
    """Renders a chain loop under the bright, uniform lighting of an inspection station."""

    def __init__(self, loop: LoopConfig, calibration: Calibration) -> None:
        rng = np.random.default_rng(loop.seed)
        model = ChainModel.create_random(
            rng, loop.kind, loop.pitch_mm, loop.pin_diameter_mm / 2, loop.style
        )
        model = replace(model, marks=loop.marks)
        model.paint.update({0: _PAINT_ALBEDO_FACTOR} if loop.painted_link else {})
        self.damage_by_link = _add_damage(model, loop)
        sensor = Sensor.create_random(rng, 30, 1)
        sensor = replace(
            sensor,
            illumination=sensor.illumination**0.4,
            level=0.45,
            motion_blur_px=complex(loop.motion_px),
            noise=1.5,
        )
        self._loop = loop
        self._scene = Scene(rng, calibration, model, sensor)
        self.failed_link: int | None = None  # the link that `_JOINT_OPENING_PITCHES` is added to

    def get_spacings_mm(self, age_s: float) -> Floats:
        """Returns the true link lengths (links,) at time `age_s`, including a failed joint."""
        spacings = compute_true_spacings(self._loop, age_s)
        if self.failed_link is not None:
            spacings[self.failed_link] += _JOINT_OPENING_PITCHES * self._loop.pitch_mm
        return spacings

    def render_frame(
        self, number: float, age_s: float = 0.0, noise: Generator | None = None
    ) -> LabeledImage:
        """Renders frame `number`, with a travel per frame that varies sinusoidally."""
        return self.render_at_travel(
            self._loop.pitches_per_frame * (number + 2 * np.sin(number / 9)), age_s, noise
        )

    def render_at_travel(
        self, pitches: float, age_s: float = 0.0, noise: Generator | None = None
    ) -> LabeledImage:
        """Renders the chain at time `age_s`, after a travel of `pitches`.

        `noise` generates the sensor noise. The default is the scene's generator, which makes the
        image depend on how many were rendered before.
        """
        loop = self._loop
        if self.failed_link is None and age_s >= (loop.joint_opens_after_s or np.inf):
            # The failing joint is in an inner link that is about to enter the image.
            self.failed_link = (-int(pitches) - 5 | 1) % loop.links
        spacings = add_head_offsets(loop, self.get_spacings_mm(age_s))
        # Travel is counted in joints, as by a sprocket, so wear does not shift the central joint.
        center_joint = (-pitches) % loop.links
        link_ends_mm: Floats = np.cumsum(spacings)
        center_mm = np.interp(center_joint, np.arange(loop.links + 1), np.append(0, link_ends_mm))
        return self._scene.render_chain(spacings, -float(center_mm), noise=noise)


class SimulatedSource:
    """A `FrameSource` that renders a `RunningChain` in real time."""

    dropped = incomplete = 0

    def __init__(self, loop: LoopConfig, calibration: Calibration, fps: float) -> None:
        self._chain = RunningChain(loop, calibration)
        self._rate_limiter = RateLimiter(fps)
        self._loop = loop
        self._rest_frames = round(loop.rest_s * fps)
        self._start_s = time.monotonic()
        self._number = -1
        self._rng = np.random.default_rng(loop.seed)

    def read_frame(self, timeout_s: float) -> Frame | None:
        if not self._rate_limiter.wait_for_frame(timeout_s):
            return None
        self._number += 1
        moving_frames = self._count_moving_frames(self._number)
        image = self._chain.render_frame(moving_frames, time.monotonic() - self._start_s).image
        if self._loop.covered:
            image = self._rng.integers(0, 4, image.shape, np.uint8)
        return Frame(image, f"simulator#{self._number}", self._number)

    def _count_moving_frames(self, number: int) -> float:
        """Returns in how many of the first `number` frames the chain moved, excluding pauses."""
        frames_per_lap = self._loop.links / (abs(self._loop.pitches_per_frame) or 1e-9)
        laps, frame_in_lap = divmod(number, frames_per_lap + self._rest_frames)
        return (
            laps * frames_per_lap + min(frame_in_lap, frames_per_lap)
            if self._rest_frames
            else number
        )

    def close(self) -> None:
        """Does nothing, because the simulator holds no resources."""
