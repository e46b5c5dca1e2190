"""Hand-held videos of a healthy chain with small pins, which hoses cross."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from camera.sources.files import open_recording
from models.detection.pins import Pins
from service.config.catalogue import NamedChain
from service.config.handheld import HandheldConfig
from service.inspection.config import InspectionConfig
from service.measurement.pin_tracker import PinTracker
from service.measurement.stored_survey import survey_registered_chain
from service.measurement.survey_estimate import survey_recording
from service.measurement.video import HandheldVideo, detect_run
from tests.service.cli.in_process import invoke_for_json
from tests.support.images import SEED
from tests.support.videos import write_video


def render_distant_chain(frame_count):
    """Returns images of a chain worn 1 %, with pins of 4 px radius."""
    camera = create_virtual_camera((1440, 288), 1400, 3.1)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, 60, SEED, elongation_pct=1.0), camera)
    images = []
    for step in range(frame_count):
        image = chain.render_at_travel(0.7 * step).image
        for x in 300, 1100:
            cv2.line(image, (x, 0), (x + 90 + 10 * step, 288), 200, 30, cv2.LINE_AA)
        images.append(cv2.resize(image, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA))
    return images


def test_a_video_with_tiny_pins_gives_the_wear_and_no_joint(tmp_path):
    file = write_video(tmp_path / "far.mp4", render_distant_chain(6))
    report = tmp_path / "far.html"
    (survey,) = invoke_for_json("survey", "--pitch-mm", 25.4, "--report", report, file)
    assert abs(survey["relative_pct"] - (1.0 + 0.4)) < survey["relative_u_pct"] < 0.8
    assert (survey["verdict"], survey["links"], survey["coverage"]) == ("cannot tell", [], 0)
    assert "come closer" in survey["reasons"][0]
    assert f"{survey['elongation_pct']:.2f} &plusmn;" in report.read_text()


def test_a_registered_chain_keeps_the_wear_of_a_video_with_tiny_pins(detector, tmp_path):
    recording = open_recording(write_video(tmp_path / "far.mp4", render_distant_chain(4)))
    config = HandheldConfig(NamedChain(25.4))
    summary, links, jpeg = survey_registered_chain(
        recording, detector, config, 1, [], lambda _: None
    )
    assert abs(summary.elongation_pct - 1.0) < summary.u_pct
    assert (summary.match, len(links), jpeg) == ("not a whole lap", 0, None)


def survey_noisy_pins(seed, sigma_pitches, broken_pitches=0.0):
    """Surveys 22 pitches of view on a new chain. Hoses hide four pins in ten, and shift others."""
    rng = np.random.default_rng(seed)
    config = HandheldConfig(NamedChain(25.4))
    frame = Frame(np.full((120, 1100), 100, np.uint8), "pins", 0)
    along_pitches = np.arange(40.0) + broken_pitches * (np.arange(40) > 14)
    items = []
    for number in range(80):
        x = 50 * (along_pitches - 0.1 * number)
        x = x[(x > 20) & (x < 1080) & (np.sin(x / 37 + number / 25) < 0.35)]
        sigmas_px = 50 * sigma_pitches * rng.lognormal(0, 0.3, len(x))
        errors_px = sigmas_px[:, None] * rng.standard_t(4, (len(x), 2))
        ellipses = np.column_stack([x, 60 + 0 * x, 7 + 0 * x, 7 + 0 * x, 0 * x])
        ellipses[:, :2] += errors_px
        ones = np.ones(len(x))
        pins = Pins(ellipses, 0.9 * ones, sigmas_px, ones, np.zeros(len(x), int))
        tracker = PinTracker(lambda *_, pins=pins: pins)
        items.append(detect_run(tracker, config, replace(frame, number=number)))
    inspection = InspectionConfig(config.chain, config.limits)
    return survey_recording(HandheldVideo(items, config), inspection, config.scale)[0]


@pytest.mark.parametrize("sigma_pitches", [0.002, 0.01])
def test_hidden_and_noisy_pins_give_no_finding(sigma_pitches):
    survey = survey_noisy_pins(0, sigma_pitches)
    assert survey.verdict == "cannot tell"
    assert ("come closer" in survey.reasons[0]) == (sigma_pitches > 0.005)


def test_a_broken_joint_among_hidden_pins_is_still_found():
    survey = survey_noisy_pins(0, 0.002, broken_pitches=0.3)
    assert survey.verdict == "replace"
    assert sum("the joint at" in reason for reason in survey.reasons) == 1
