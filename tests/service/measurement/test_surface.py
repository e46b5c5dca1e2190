"""Surface defects: the band, the command, training, and inspection on a running line."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from camera.simulation.raster.scene import render_random_plate
from models.geometry.pyramid import Pyramid
from models.surface.band import Band, find_band
from models.surface.inspector import Defect
from service.rules.surface_damage import update_damage
from tests.service.cli.in_process import (
    invoke_for_error,
    invoke_for_json,
    invoke_for_text,
)
from tests.support.images import create_line_and_chain
from tests.support.serving import serve_line, wait_until

LAP_TIMEOUT_S = 600


def draw_part(theta, is_bright=True):
    """Returns an image of a 700 x 120 px bar with a dark spot, a thin attachment and debris."""
    band = Band(600, 450, 700, 120, theta)
    image = np.full((900, 1200), 40, np.uint8)

    def to_fixed_point(*positions):
        points = [16 * band.get_point(*position) for position in positions]
        return np.array([(point.real, point.imag) for point in points], np.int32)

    cv2.fillPoly(image, [to_fixed_point((0, -60), (700, -60), (700, 60), (0, 60))], 180, shift=4)
    cv2.polylines(image, [to_fixed_point((650, 60), (760, 220))], False, 180, 6, shift=4)
    cv2.circle(image, to_fixed_point((200, 0))[0].tolist(), 16 * 30, 40, -1, shift=4)
    cv2.circle(image, (60, 60), 25, 180, -1)
    image = cv2.add(image, np.random.default_rng(0).integers(0, 25, image.shape, np.uint8))
    return image if is_bright else 255 - image


@given(st.floats(-1.5, 1.5), st.booleans())
def test_the_band_of_a_tilted_part_ignores_thin_attachments(theta, is_bright):
    band = find_band(Pyramid(draw_part(theta, is_bright)))
    assert (band.x, band.y, band.length, band.height) == pytest.approx((600, 450, 700, 120), abs=6)
    assert band.theta == pytest.approx(theta, abs=0.01)


@given(st.floats(20, 5000), st.floats(20, 300))
def test_patches_overlap_by_half_and_reach_past_both_ends(length, height):
    band = Band(0, 0, length, height, 0)
    centers_px = band.compute_patch_centers()
    assert (
        np.diff(centers_px).max(initial=0) <= band.patch_side_px / 2 + 1e-9
        or len(centers_px) == 400
    )
    assert centers_px[0] - band.patch_side_px / 2 <= -10 + 1e-9
    assert centers_px[-1] + band.patch_side_px / 2 >= length + 10 - 1e-9


def test_an_image_without_a_part_has_no_band_and_a_reason(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (400, 600), np.uint8)
    blobs = cv2.normalize(
        cv2.GaussianBlur(noise.astype("f4"), (0, 0), 20), None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U
    )
    for index, image in enumerate([noise, noise // 30, 0 * noise, blobs, draw_part(0.4)]):
        cv2.imwrite(tmp_path / f"{index}.png", image)
    *results_without_part, bar = invoke_for_json("surface", tmp_path)
    assert [(result["band"], result["defects"]) for result in results_without_part] == [
        (None, [])
    ] * 4
    assert "no chain or long, narrow part" in results_without_part[0]["reason"]
    assert bar["band"]["theta"] == pytest.approx(0.4, abs=0.01)


def test_defects_on_a_chain_are_located_on_the_right_links(tmp_path):
    _, chain = create_line_and_chain(tmp_path, 2048, seed=2, damaged_links=6)
    rendered = chain.render_frame(1)
    cv2.imwrite(tmp_path / "chain.png", rendered.image)
    (result,) = invoke_for_json("surface", tmp_path / "chain.png", "--overlay", tmp_path)
    band = Band(**result["band"])
    pins_x = rendered.rims[..., 0].mean(1)
    detected_kinds = {}
    for defect in result["defects"]:
        defect_x = band.get_point((defect["start"] + defect["end"]) / 2).real
        link = int(rendered.joints[np.searchsorted(pins_x, defect_x) - 1])
        detected_kinds[link] = defect["class"]
    is_on_band = (pins_x > band.get_point(0).real - 20) & (
        pins_x < band.get_point(band.length).real - 20
    )
    damaged_links = chain.damage_by_link.keys() & rendered.joints[is_on_band].tolist()
    assert detected_kinds == {link: chain.damage_by_link[link] for link in damaged_links} != {}
    assert (tmp_path / "chain.png.overlay.jpg").exists()


def test_training_from_a_directory_per_class(tmp_path, monkeypatch):
    monkeypatch.setattr("models.training.loop._VALIDATION_BATCHES", 2)
    for name in "site/free", "site/cracked", "masks":
        (tmp_path / name).mkdir(parents=True)
    for index in range(6):
        image, mask = render_random_plate((3, index), 224, "cracked" if index % 2 else None)
        cv2.imwrite(
            tmp_path / "site" / ("cracked" if index % 2 else "free") / f"{index}.png", image
        )
        if index == 1:
            cv2.imwrite(tmp_path / "masks/1.png", mask)
    options = "--masks", tmp_path / "masks", "--test", tmp_path / "site", "--steps", 2
    options += "--out", tmp_path / "run"
    output = invoke_for_text("train-surface", tmp_path / "site", *options)
    weights, title, *_ = output.splitlines()
    assert title.endswith("on 6 images")
    (result,) = invoke_for_json(
        "surface", "--cropped", "--weights", weights, tmp_path / "site/free/0.png"
    )
    assert {defect["class"] for defect in result["defects"]} <= {"cracked"}
    assert "holds surface weights" in invoke_for_error(
        "detect", "--weights", weights, tmp_path / "site/free"
    )


def test_two_detections_confirm_a_defect_and_two_misses_clear_it():
    crack = Defect("cracked", 0.9, 0, 1)
    damage_state = None
    confirmed = []
    for detection in crack, None, crack, crack, None, crack, None, None:
        damage_state = update_damage(damage_state, detection)
        confirmed.append(int(bool(damage_state and damage_state.confirmed)))
    assert confirmed == [0, 0, 0, 1, 1, 1, 1, 0]


@pytest.mark.live
def test_a_line_raises_damage_that_repeats_on_its_link(tmp_path):
    tables = '[camera]\nsource = "simulator"\nfps = 20\n[simulator]\nseed = 2\n'
    tables += 'damaged_links = 1\n[surface]\nseverity = "alarm"\n'
    file, _ = create_line_and_chain(tmp_path, 1536, tables)
    with serve_line(file, tmp_path / "data") as service:

        def get_chain_alarms():
            # A stalled machine rightly raises `cannot_see`, which is unrelated to the chain.
            alarms = [alarm for alarm in service.list_alarms() if alarm["kind"] != "cannot_see"]
            return [(alarm["kind"], alarm["link"]) for alarm in alarms]

        def get_alarms_and_damage():
            # The alarms are read first, so they cannot come from a later lap than the damage.
            alarms = get_chain_alarms()
            damage = service.get("damage")["items"]
            return damage and (alarms, damage)

        alarms, (finding,) = wait_until(get_alarms_and_damage, LAP_TIMEOUT_S)
        assert (finding["kind"], finding["repeated"], alarms) == ("cracked", False, [])
        assert wait_until(get_chain_alarms, LAP_TIMEOUT_S) == [("surface_damage", finding["link"])]
        service.wait_for_signals(alarm=1)
        assert [item["link"] for item in service.get("replacements")["items"]] == [finding["link"]]
