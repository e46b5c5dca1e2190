"""Calibrates from simulated photos, and checks the spacings that the calibration gives."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from service.calibration.board import Board, calibrate_board, find_corners
from service.calibration.trial import try_calibration
from service.config.line import load_line
from service.errors import ConflictError
from tests.service.cli.in_process import (
    invoke_for_json,
)
from tests.support.boards import CHARUCO, SQUARE_MM, generate_poses, render_board, warp_board_image
from tests.support.images import create_line_and_chain


def assert_true_spacings(file, chain, directory, has_true_scale=True):
    rendered = chain.render_frame(2)
    cv2.imwrite(directory / "frame.png", rendered.image)
    (result,) = invoke_for_json("measure", "--config", file, directory / "frame.png")
    first_pin = np.linalg.norm(
        rendered.rims.mean(1) - (result["pins"][0]["x"], result["pins"][0]["y"]), axis=1
    ).argmin()
    measured_mm = [spacing["mm"] for spacing in result["spacings"]]
    assert len(measured_mm) >= 4
    true_mm = np.diff(rendered.along_mm)[first_pin : first_pin + len(measured_mm)]
    assert (abs(measured_mm - true_mm) <= [spacing["u_mm"] for spacing in result["spacings"]]).all()
    scale = 1 if has_true_scale else sum(measured_mm) / true_mm.sum()
    assert measured_mm == pytest.approx(scale * true_mm, abs=0.35)


@pytest.mark.parametrize(
    ("pattern", "options"), [("chessboard", ()), ("charuco", ("--marker-mm", 28))]
)
def test_board_photos_give_spacings_within_a_third_of_a_percent(tmp_path, pattern, options):
    # Offset chain has no scale reference that could hide a scale error.
    file, chain = create_line_and_chain(tmp_path, kind="offset")
    true_camera = load_line(file).calibration
    (tmp_path / "photos").mkdir()
    for index, pose in enumerate(generate_poses(true_camera)):
        cv2.imwrite(tmp_path / f"photos/{index}.png", render_board(pose, pattern))
    cv2.imwrite(
        tmp_path / "plane.png",
        render_board(
            replace(true_camera, tvec_mm=true_camera.tvec_mm - 6 * true_camera.rotation[:, 2]),
            pattern,
        ),
    )
    inputs = tmp_path / "photos", "--plane", tmp_path / "plane.png"
    options += "--corners", "11x8", "--square-mm", SQUARE_MM, "--thickness-mm", 6
    output_file = tmp_path / "line.calibration.json"
    (report,) = invoke_for_json("calibrate", "board", *inputs, *options, "--out", output_file)
    assert report["focal_px"] == pytest.approx(true_camera.camera_matrix[0, 0], rel=0.005)
    assert (tmp_path / "line.calibration.json.1").exists()
    assert_true_spacings(file, chain, tmp_path)


@pytest.mark.parametrize(
    ("count", "pose_options", "message"),
    [
        (3, {}, "found in 3 photos"),
        (8, {"tilt": 0.02}, "tilted"),
        (8, {"spread": 20, "px_per_mm": 0.9}, "covers only"),
    ],
)
def test_inadequate_board_photos_are_rejected_with_the_reason(count, pose_options, message):
    true_camera = create_virtual_camera((1024, 1024), 730, 1.25, barrel=0.05)
    photos = [
        Frame(render_board(pose, "chessboard"), "photo")
        for pose in list(generate_poses(true_camera, **pose_options))[:count]
    ]
    with pytest.raises(ConflictError, match=message):
        calibrate_board(photos, photos[0], Board((11, 8), SQUARE_MM), 0)


def test_a_bent_board_and_a_photo_of_another_size_are_excluded_by_name():
    true_camera = create_virtual_camera((1024, 1024), 730, 1.25, barrel=0.05)
    photos = [
        Frame(render_board(pose, "chessboard"), f"{index}.png")
        for index, pose in enumerate(generate_poses(true_camera))
    ]
    invalid_photos = [
        Frame(warp_board_image(photos[3].image), "bent.png"),
        Frame(photos[0].image[:900], "cut.png"),
    ]
    _, report = calibrate_board(photos + invalid_photos, photos[0], Board((11, 8), SQUARE_MM), 0)
    assert [reason.split()[0] for reason in report.left_out] == ["cut.png", "bent.png"]
    assert (report.photos, report.focal_px) == (8, pytest.approx(730, rel=0.005))


@pytest.mark.parametrize("is_legacy", [False, True])
def test_both_layouts_of_a_charuco_board_are_detected(is_legacy):
    pattern = cv2.aruco.CharucoBoard((9, 6), 40, 28, CHARUCO.getDictionary())
    pattern.setLegacyPattern(is_legacy)
    board_mm, image_px = find_corners(
        pattern.generateImage((940, 640), marginSize=20), Board((8, 5), 40, 28)
    )
    assert image_px == pytest.approx(board_mm[:, :2] * 2.5 + 119.5, abs=1)


def perturb_pose(true_camera, distance_factor=1.0, tilt_rad=(0, 0, 0)):
    rvec = cv2.Rodrigues(true_camera.rotation @ cv2.Rodrigues(np.array(tilt_rad, float))[0])[0]
    return replace(true_camera, rvec=rvec.ravel(), tvec_mm=true_camera.tvec_mm * distance_factor)


@pytest.mark.parametrize(
    ("kind", "perturbation", "verdict", "reason"),
    [
        ("roller", {}, "good", "agrees"),
        ("roller", {"distance_factor": 25.4 / 25}, "wrong", "scale"),
        ("roller", {"distance_factor": 0.996}, "differs", "changes the wear"),
        ("offset", {"distance_factor": 1.003}, "differs", "changes the wear"),
        ("roller", {"distance_factor": 1.5}, "wrong", "scale"),
        ("roller", {"tilt_rad": (0.3, 0, 0)}, "wrong", "tilted"),
        ("roller", {"tilt_rad": (0, 0.1, 0)}, "wrong", "tilted"),
        ("offset", {}, "good", "agrees"),
        ("offset", {"distance_factor": 0.99}, "differs", "caliper"),
    ],
)
def test_a_calibration_is_validated_on_live_frames(
    tmp_path, detector, kind, perturbation, verdict, reason
):
    file, chain = create_line_and_chain(tmp_path, kind=kind)
    old = load_line(file)
    frames = [Frame(chain.render_frame(index).image, "live") for index in range(3)]
    new = replace(old, calibrated=perturb_pose(old.calibration, **perturbation))
    trial = try_calibration(frames, detector, old, new)
    assert (trial.verdict, reason in trial.reason) == (verdict, True), trial
    black_frame = Frame(frames[0].image * 0, "board")
    assert try_calibration([black_frame], detector, old, new).verdict == "untried"


def test_a_worn_roller_chain_of_known_pitch_calibrates_the_camera(recording, tmp_path):
    file, chain = create_line_and_chain(tmp_path)
    output_file = tmp_path / "line.calibration.json"
    output_file.unlink()
    options = "--kind", "roller", "--pitch-mm", 100, "--out", output_file
    (report,) = invoke_for_json("calibrate", "chain", recording / "frames", *options)
    assert report["coverage"] > 0.9
    assert_true_spacings(file, chain, tmp_path, has_true_scale=False)  # the clearance is unknown
    assert not load_line(file).calibration.contains_pixels(np.array([[500.0, 100]])).any()
