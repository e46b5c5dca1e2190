"""Fine-tunes on an unlabeled recording of a pin head that the shipped weights often miss.

Arguments are passed on to `pinpitch train`.
"""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from camera.frame import Frame
from camera.sources.frame_table import write_frame
from models.detection.detector import Detector
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid
from models.training.sample import Sample
from service.config.line import load_line
from service.recording import recordings
from service.training.comparison import compare_weights
from service.training.simulated import get_true_ellipses
from tests.support.images import create_line_and_chain, run_cli_process

SEED = 7
CLIP_SIZE_RADII = 1.5  # the clip's mean outer radius, in radii of the pin
CLIP_CONTRAST = 60  # gray levels


def draw_retaining_clips(rendered):
    """Returns the image of `rendered` with a toothed retaining clip around each pin."""
    image = rendered.image.astype(float)
    y, x = np.indices(image.shape)
    for pin in get_true_ellipses(rendered):
        window = tuple(
            slice(max(int(center - 4 * pin[2]), 0), max(int(center + 4 * pin[2]), 0))
            for center in pin[1::-1]
        )
        offsets_px = np.stack([x[window] - pin[0], y[window] - pin[1]], -1)
        radii = np.linalg.norm(offsets_px @ np.linalg.inv(ellipse.to_axes(pin[None])[0]).T, axis=-1)
        teeth = np.sin(6 * np.arctan2(offsets_px[..., 1], offsets_px[..., 0]))
        depth_px = np.minimum(CLIP_SIZE_RADII + 0.4 * teeth - radii, radii - 1) * pin[2]
        brightness = 140 + CLIP_CONTRAST * np.tanh(3 * teeth)
        image[window] += (brightness - image[window]) * np.clip(depth_px + 0.5, 0, 1)
    return cv2.convertScaleAbs(image)


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        file, chain = create_line_and_chain(directory, links=120, seed=SEED)
        line = load_line(file)
        metadata = recordings.create_metadata(line, "requested")
        recordings.create_recording(directory / "site", line, metadata)
        for index in range(100):
            image = draw_retaining_clips(chain.render_at_travel(0.6 * index))
            write_frame(directory / "site/frames", Frame(image, "", index))
        # Seven pitches are in view, so these frames show no pin of the recording.
        test_samples = [
            Sample(Pyramid(draw_retaining_clips(rendered)), get_true_ellipses(rendered))
            for rendered in (chain.render_at_travel(68 + 1.45 * index) for index in range(30))
        ]
        start_time = time.monotonic()
        process = run_cli_process(
            "train", directory / "site", "--out", directory / "run", *sys.argv[1:]
        )
        print(*process.stderr.splitlines()[-9:], sep="\n")
        print(f"training took {time.monotonic() - start_time:.0f} s")
        tuned_detector = Detector.from_file(Path(process.stdout.strip()))
        old, new = compare_weights(Detector.from_file(), tuned_detector, test_samples)
        print(f"against the ground truth, on other links:\nshipped {old}\nfine-tuned {new}")


if __name__ == "__main__":
    main()
