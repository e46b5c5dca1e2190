"""The sources of a true scale for a photo or a hand-held video."""

import re

import cv2
import numpy as np
import pytest

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from tests.service.cli.in_process import invoke_for_error, invoke_for_json, invoke_for_text
from tests.support.cards import create_card, create_card_overlay
from tests.support.videos import simulate_camera_shake, write_video

PITCH_MM = 25.4
CHAIN = "--pitch-mm", PITCH_MM
CAMERA = create_virtual_camera((1024, 512), 1700, 3.9, 0.0, 0.1 + 0.25j, barrel=0.05)  # a 2x zoom
# It is printed 4 % small, lies on a board, and is neither quite level nor quite flat.
CARD = create_card(PITCH_MM, height_mm=1.0, scale=(0.96, 0.962), roll=0.04, bow_mm=0.2)
CARD_OPTIONS = "--card-mm", CARD.check_length_mm, "--card-height-mm", CARD.height_mm


@pytest.fixture(scope="module")
def draw_card():
    return create_card_overlay(CARD, CAMERA)


def create_chain(kind, elongation_pct, seed=1, **fields):
    """Returns a chain with a larger clearance than is expected of its size, and its elongation."""
    loop = LoopConfig(kind, PITCH_MM, 7.9, 10, seed, elongation_pct, clearance_pct=0.9, **fields)
    chain = RunningChain(loop, CAMERA)
    return chain, 100 * (chain.get_spacings_mm(0).mean() / PITCH_MM - 1)


def write_photo(file, image):
    cv2.imwrite(file, image)
    return file


@pytest.mark.parametrize("kind", ["roller", "offset"])
def test_a_scale_card_gives_the_wear_in_a_hand_held_video(kind, draw_card, tmp_path):
    chain, true_pct = create_chain(kind, 1.2)
    images = [draw_card(chain.render_at_travel(0.7 * step).image) for step in range(24)]
    file = write_video(tmp_path / "card.mp4", simulate_camera_shake(images))
    (survey,) = invoke_for_json("survey", *CHAIN, *CARD_OPTIONS, file)
    assert survey["elongation_pct"] == pytest.approx(true_pct, abs=0.1)
    assert (survey["loop_links"], survey["verdict"], survey["reasons"]) == (10, "good", [])
    assert survey["u_pct"] < 0.45
    assert (survey["relative_pct"] is None) == (kind == "offset")


def test_a_photo_with_a_card_needs_the_card_and_its_true_length(draw_card, tmp_path):
    chain, true_pct = create_chain("roller", 1.2)
    image = chain.render_at_travel(0).image
    bent_card = create_card_overlay(create_card(PITCH_MM, bow_mm=25), CAMERA)
    files = [
        write_photo(tmp_path / f"{index}.png", variant)
        for index, variant in enumerate([draw_card(image), image, bent_card(image)])
    ]
    measured, without_card, bent = invoke_for_json("measure", *CHAIN, *CARD_OPTIONS, *files)
    assert abs(measured["elongation_pct"] - true_pct) < measured["u_pct"] < 0.45
    assert "no scale card" in without_card["reason"] and "not flat" in bent["reason"]
    unchecked_options = "--card-mm", 150, "--card-height-mm", 1
    (unchecked,) = invoke_for_json("measure", *CHAIN, *unchecked_options, files[0])
    assert "check length" in unchecked["reason"]


def test_each_other_source_narrows_a_photo_around_the_truth(tmp_path):
    chain, true_pct = create_chain("roller", 1.0)
    photo = write_photo(tmp_path / "worn.png", chain.render_at_travel(0).image)
    new_image = create_chain("roller", 0.08, seed=2)[0].render_at_travel(0).image
    reference = write_photo(tmp_path / "new.png", new_image)
    lengths_mm = chain.get_spacings_mm(0)

    (unknown,) = invoke_for_json("measure", *CHAIN, photo)
    assert 0.4 < unknown["elongation_pct"] - true_pct < unknown["u_pct"]
    assert re.search("card.*reference.*caliper", unknown["advice"][0])
    for options in (
        ("--reference", reference),
        ("--caliper-mm", round(lengths_mm.sum(), 2)),
        ("--outer-link-mm", round(lengths_mm[::2].mean(), 2)),
    ):
        (result,) = invoke_for_json("measure", *CHAIN, *options, photo)
        assert abs(result["elongation_pct"] - true_pct) < result["u_pct"] < 0.8 * unknown["u_pct"]
        assert result["relative_pct"] == unknown["relative_pct"]
    (conflict,) = invoke_for_json("measure", *CHAIN, "--caliper-mm", 268, photo)
    assert "the caliper reading gives 5.51 %" in conflict["reason"]
    blank = write_photo(tmp_path / "blank.png", np.full((99, 99), 128, np.uint8))
    error = invoke_for_error("measure", *CHAIN, "--reference", blank, photo)
    assert "blank.png cannot be the reference" in error


def test_a_caliper_reading_narrows_a_survey(video_sample):
    file, lengths_mm = video_sample
    reading = "--caliper-mm", round(lengths_mm.sum(), 1), "--caliper-pitches", len(lengths_mm)
    (survey,) = invoke_for_json("survey", *CHAIN, *reading, file)
    true_pct = 100 * (lengths_mm.mean() / PITCH_MM - 1)
    assert survey["elongation_pct"] == pytest.approx(true_pct, abs=0.06)
    assert survey["u_pct"] < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--card-mm", 150), "--card-mm needs --card-height-mm"),
        (("--card-mm", 15, "--card-height-mm", 1), "between 50 and 1500 mm"),
        (("--card-mm", 150, "--card-height-mm", 1, "--caliper-mm", 254), "by itself"),
        (("--caliper-mm", 127), "even number of pitches, not 5"),
        (("--caliper-mm", 1000), "needs --caliper-pitches"),
        (("--caliper-mm", 246), "from one pin's centre"),
        (("--outer-link-mm", 33.3), "a little under the pitch"),
    ],
)
def test_an_impossible_scale_is_refused_with_its_cause(options, message):
    assert message in invoke_for_error("measure", *CHAIN, *options, "unread.png")


@pytest.mark.parametrize(
    ("name", "paper", "size_mm"), [("bicycle", "A4", (297, 210)), ("WH124", "A1", (831.6, 588))]
)
def test_the_card_fills_a_page_that_suits_the_chain(name, paper, size_mm, tmp_path):
    file = tmp_path / "card.pdf"
    assert f"on {paper}," in invoke_for_text("card", "--chain", name, file)
    size_pt = re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", file.read_bytes()).groups()
    assert np.array(size_pt, float) / 72 * 25.4 == pytest.approx(size_mm, abs=0.5)
    assert "exists" in invoke_for_error("card", "--chain", name, file)
