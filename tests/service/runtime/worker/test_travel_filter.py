"""A slow chain is measured in few frames, with the same count and findings as in all."""

from datetime import UTC, datetime
from itertools import pairwise

import cv2
import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from service.alarms.lifecycle import AlarmManager
from service.config.line import LineConfig, LineFile
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.state import InspectionState
from service.runtime.worker.measuring import FrameMeasurer, FreezeDetector
from service.runtime.worker.travel_filter import TravelFilter, is_slow, limit_move
from tests.support.images import SEED

FPS = 64
PITCH_PX = 128
WIDTH_PX = 6 * PITCH_PX
CAMERA = create_virtual_camera((WIDTH_PX, 192), 2500, PITCH_PX / 100, 0, 0j, barrel=0)
CHAIN = {"kind": "roller", "pitch_mm": 100, "max_speed_mm_s": 3000}
TABLES = {"chain": CHAIN, "calibration": {"file": ""}}
LINE = LineConfig("line", LineFile.model_validate(TABLES), CAMERA)


@pytest.fixture(scope="module")
def render_image():
    """A function of the travel in pitches. All pairs of links look alike, so none is recognized."""
    chain = RunningChain(LoopConfig("roller", 100, 22, 40, SEED, elongation_pct=0), CAMERA)
    pair = chain.render_at_travel(10).image[:, 2 * PITCH_PX : 4 * PITCH_PX]
    rng = np.random.default_rng(0)

    def render(travel_pitches):
        matrix = np.array([[1, 0, PITCH_PX * travel_pitches], [0, 1, 0]], float)
        image = cv2.warpAffine(pair, matrix, CAMERA.image_size, borderMode=cv2.BORDER_WRAP)
        return image ^ rng.integers(2, size=WIDTH_PX, dtype=np.uint8)

    return render


def run_line(detector, images, can_skip=True, fps=FPS, line=LINE):
    """Returns the pipeline's outcome for each measured image by its index, in the order measured."""
    pipeline = InspectionPipeline(
        InspectionConfig.from_line(line), InspectionState(), AlarmManager([], 1)
    )
    measurer = FrameMeasurer(detector, 1)
    freeze_detector = FreezeDetector()
    travel_filter = TravelFilter()
    outcomes = {}
    for index, image in enumerate(images):
        captured = Frame(image, str(index), index, index / fps, index / fps)
        for frame, is_frozen, is_followed in travel_filter.select_frames(
            captured, freeze_detector.add_image(image)
        ):
            (measured,) = measurer(frame, is_frozen, [line]).measured
            summary = (limit_move(measured) if is_followed else measured).summary
            outcome = pipeline.process_frame(summary, frame.arrived_s, datetime.now(UTC))
            outcomes[int(frame.source)] = outcome
            is_allowed = can_skip and is_slow(pipeline.get_status().motion, 100)
            travel_filter.set_reference(frame, [line], [measured] if is_allowed else None)
    return outcomes


@pytest.mark.parametrize(("pitches_s", "max_count"), [(0, 2), (0.3, 2), (-1, 6)])
def test_measured_frames_follow_the_travel(detector, render_image, pitches_s, max_count):
    images = [render_image(pitches_s * index / FPS) for index in range(FPS + 4)]
    indexes = list(run_line(detector, images))
    assert len([index for index in indexes if index >= 4]) <= max_count
    assert max(np.diff([*indexes, len(images)])) <= FPS / 2


def test_frames_of_a_slow_camera_are_skipped_too(detector, render_image):
    images = [render_image(0.3 * index / 5) for index in range(15)]
    tables = TABLES | {"chain": CHAIN | {"max_speed_mm_s": 100}}
    line = LineConfig("line", LineFile.model_validate(tables), CAMERA)
    assert np.diff(list(run_line(detector, images, fps=5, line=line)))[-3:].tolist() == [3, 3, 3]


@pytest.mark.parametrize("ramp_frames", [1, 8, 24])
def test_count_holds_when_a_slow_chain_accelerates(detector, render_image, ramp_frames):
    speeds = np.interp(np.arange(75), [45, 45 + ramp_frames], [0.3 / FPS, 0.3])
    positions = np.cumsum(speeds)
    outcomes = run_line(detector, map(render_image, positions))
    assert len([index for index in outcomes if index < 45]) < 8
    moves = [abs(outcome.update.move_pitches) for outcome in outcomes.values()]
    assert moves[1:] == pytest.approx(np.diff(positions[list(outcomes)]), abs=0.02)
    numbers = [outcome.frame.observation.frame_number for outcome in outcomes.values()]
    assert all(second == first + 1 for first, second in pairwise(numbers))
    assert not any(outcome.alarm_changes for outcome in outcomes.values())


@pytest.mark.parametrize(
    "change",
    [
        lambda image, previous: image // 2,
        lambda image, previous: image[:100, :100],
        lambda image, previous: np.roll(image, PITCH_PX // 10, 0),
        lambda image, previous: np.hstack([image[:, :-250], np.full((192, 250), 90, np.uint8)]),
        lambda image, previous: previous,
    ],
    ids=["dim", "resized", "knocked", "covered", "frozen"],
)
def test_a_change_is_measured_immediately(detector, render_image, change):
    images = [render_image(0.3 * index / FPS) for index in range(10)]
    images[8] = change(images[8], images[7])
    assert [index for index in run_line(detector, images) if index > 3] == [7, 8, 9]


def test_a_short_view_is_measured_more_densely(detector, render_image):
    images = [render_image(0.35 + 0.7 * index / FPS) for index in range(30)]
    for image in images:
        image[:, 3 * PITCH_PX :] = 90
    steps_pitches = 0.7 / FPS * np.diff(list(run_line(detector, images)))
    assert 0.03 < steps_pitches.max() <= 0.05


def test_no_frame_is_skipped_unless_the_tracker_reports_a_slow_chain(detector, render_image):
    images = [render_image(0) for _ in range(4)]
    assert list(run_line(detector, images, can_skip=False)) == [0, 1, 2, 3]
