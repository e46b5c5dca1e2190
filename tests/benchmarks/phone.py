"""The error and `u` of the wear in hand-held videos and photos, for each source of a true scale.

The arguments are the first seed, the case count and the zoom (default: 1000 16 2). Each case is a
random chain, camera, card and print, with the errors that a user makes in measuring.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from camera.sources.files import open_recording
from service.config.catalogue import NamedChain
from service.config.handheld import HandheldConfig
from service.config.scale_inputs import ScaleInputs
from service.errors import ConflictError
from service.measurement.photo import measure_photo
from service.measurement.reference import add_reference
from service.measurement.survey import survey_files
from service.runtime.worker.sources import load_local_detector
from tests.support.cards import create_card, create_card_overlay
from tests.support.videos import simulate_camera_shake, write_video

SIZE = 1280, 720
LINK_COUNT = 16
FRAME_COUNT = 36
MOVE_PITCHES = 0.7
CHAINS = (12.7, 4.0), (19.05, 6.0), (25.4, 7.9), (38.1, 11.1), (50.8, 12.0), (101.6, 19.0)


class Case:
    def __init__(self, seed, zoom):
        self.seed = seed
        self.rng = rng = np.random.default_rng(seed)
        self.kind = "offset" if seed % 2 else "roller"
        self.pitch_mm, self.pin_mm = CHAINS[rng.integers(len(CHAINS))]
        self.clearance_pct = rng.uniform(0.1, 0.9)
        print_scale = rng.uniform(0.94, 1.02)
        self.card = create_card(
            self.pitch_mm,
            height_mm=rng.uniform(0.2, 1.0),
            scale=(print_scale, print_scale * rng.normal(1, 0.002)),
            roll=rng.normal(0, 0.05),
            bow_mm=rng.normal(0, 0.2),
        )
        view_mm = min(22 * self.card.layout.square_mm, 14 * self.pitch_mm)
        focal_px = SIZE[0] * rng.uniform(0.7, 0.9) * zoom
        tilt = np.radians(rng.uniform(10, 25)) * np.exp(2j * np.pi * rng.random())  # as advised
        self.camera = create_virtual_camera(
            SIZE,
            focal_px,
            SIZE[0] / view_mm,
            rng.normal(0, 0.02),
            tilt,
            barrel=rng.uniform(0, 0.06),
        )

    def create_chain(self, elongation_pct, seed_offset=0):
        loop = LoopConfig(
            self.kind,
            self.pitch_mm,
            self.pin_mm,
            LINK_COUNT,
            self.seed + seed_offset,
            elongation_pct,
        )
        return RunningChain(replace(loop, clearance_pct=self.clearance_pct), self.camera)

    def create_config(self, **inputs):
        return HandheldConfig(NamedChain(self.pitch_mm), scale=ScaleInputs(**inputs))


def render_laps(chain):
    return [chain.render_at_travel(MOVE_PITCHES * step) for step in range(FRAME_COUNT)]


def compute_stretch_pct(photo, frame, lengths_mm, case):
    """Returns the true elongation of the links in `photo`; of an odd count, without either end."""
    ends = [(pin.x, pin.y) for pin in (photo.pins[0], photo.pins[-1])]
    first_pin = min(np.linalg.norm(frame.rims.mean(1) - end, axis=1).argmin() for end in ends)
    count = sum(spacing.pitches for spacing in photo.spacings)
    links_mm = np.roll(lengths_mm, -frame.joints[first_pin])[:count]
    mean_mm = (links_mm[: count // 2 * 2].mean() + links_mm[count % 2 :].mean()) / 2
    return 100 * (mean_mm / case.pitch_mm - 1)


def measure_case(case, detector, directory):
    """Yields the method, the result or its error message, and the true elongation."""
    rng = case.rng
    chain = case.create_chain(rng.uniform(0.3, 2.5))
    lengths_mm = chain.get_spacings_mm(0)
    true_pct = 100 * (lengths_mm.mean() / case.pitch_mm - 1)
    frames = render_laps(chain)
    images = [frame.image for frame in frames]

    def survey(file, config):
        try:
            return survey_files(open_recording(file), detector, config, lambda _: None).result
        except ConflictError as error:
            return str(error)

    with_card = list(map(create_card_overlay(case.card, case.camera), images))
    config = case.create_config(
        card_mm=case.card.check_length_mm + rng.normal(0, 0.04),
        card_height_mm=case.card.height_mm + rng.normal(0, 0.05),
    )
    file = write_video(directory / "card.mp4", simulate_camera_shake(with_card))
    yield f"video, card, {case.kind}", survey(file, config), true_pct
    for index in range(0, FRAME_COUNT, 10):
        photo = measure_photo(Frame(with_card[index], "photo"), detector, config)
        true_photo_pct = photo.valid and compute_stretch_pct(photo, frames[index], lengths_mm, case)
        yield f"photo, card, {case.kind}", photo if photo.valid else photo.reason, true_photo_pct
    if case.kind == "offset" or case.seed % 4:
        return
    file = write_video(directory / "plain.mp4", simulate_camera_shake(images))
    yield "video, nothing known", survey(file, case.create_config()), true_pct
    caliper_mm = np.roll(lengths_mm, rng.integers(LINK_COUNT))[:10].sum() + rng.normal(0, 0.03)
    yield "video, caliper", survey(file, case.create_config(caliper_mm=caliper_mm)), true_pct
    new_images = [frame.image for frame in render_laps(case.create_chain(0.08, 10**6))]
    reference = write_video(directory / "new.mp4", simulate_camera_shake(new_images))
    try:
        result = survey(file, add_reference(case.create_config(), reference, detector))
    except ConflictError as error:
        result = str(error)
    yield "video, reference", result, true_pct


def main():
    first_seed, count, zoom = map(int, sys.argv[1:] or (1000, 16, 2))
    detector = load_local_detector(None, None, "cpu")
    rows = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(first_seed, first_seed + count):
            case = Case(seed, zoom)
            for method, result, true_pct in measure_case(case, detector, Path(directory)):
                is_refused = isinstance(result, str) or result.elongation_pct is None
                row = (
                    (np.nan,) * 2
                    if is_refused
                    else (result.elongation_pct - true_pct, result.u_pct)
                )
                rows[method].append(row)
                detail = str(result)[:120] if is_refused else "{:+.3f} +/- {:.2f}".format(*row)
                detail += "" if is_refused else f", {result.verdict}: {result.reasons[:1]}"
                print(f"{seed}, pitch {case.pitch_mm}, {method}: {detail}", file=sys.stderr)
    print("method: cases, refused, median and largest error, within 0.1, within u, median u")
    for method, values in sorted(rows.items()):
        errors, u = np.abs([row for row in values if np.isfinite(row[0])]).reshape(-1, 2).T
        print(
            f"{method}: {len(values)}, {len(values) - len(u)}, {np.median(errors):.3f}, "
            f"{errors.max(initial=0):.3f}, {(errors <= 0.1).sum()}, {(errors <= u).sum()}, {np.median(u):.2f}"
        )


if __name__ == "__main__":
    main()
