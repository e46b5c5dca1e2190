"""Calibration, settings and the acceptance run, in the browser."""

import re
import threading
from contextlib import contextmanager

import cv2
import httpx
import pytest
from playwright.sync_api import expect

from service.config.line import load_line
from tests.support.boards import SQUARE_MM, generate_poses, render_board, warp_board_image
from tests.support.browser import (
    FRAME_SIZE_PX,
    TIMEOUT_S,
    click_button,
    click_frame_pixel,
    count_pdf_pages,
    open_dashboard,
    open_tab,
    sign_in,
)
from tests.support.images import create_line_and_chain, run_cli, run_cli_process
from tests.support.serving import (
    AUTH,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def service(tlsimu, tmp_path_factory):
    """Serves an uncalibrated line from `pinpitch init`, whose GenICam camera shows a running chain.

    Each test continues from the previous test's state.
    """
    directory = tmp_path_factory.mktemp("line")
    camera_directory = tmp_path_factory.mktemp("camera")
    # With any clearance, a board would not agree with a calibration from the chain.
    true_line_file, chain = create_line_and_chain(
        camera_directory, FRAME_SIZE_PX, clearance_pct=0, eccentricity_pct=0
    )
    lap_frames = [chain.render_at_travel(index / 2).image for index in range(24)]
    set_camera_images(camera_directory, *lap_frames)
    line_file = directory / "belt.toml"
    run_cli("init", line_file, "--kind", "roller", "--pitch-mm", 100)
    camera_table = format_tlsimu_table(FRAME_SIZE_PX) + 'trigger = "Software"\nfps = 6\n'
    line_file.write_text(re.sub(r"\[camera\]\nsource.*\n", camera_table, line_file.read_text()))
    with serve_line(
        line_file, directory / "data", env=get_camera_hook_env(camera_directory)
    ) as service:
        service.line_file = line_file
        service.camera_directory = camera_directory
        service.lap_frames = lap_frames
        service.true_calibration = load_line(true_line_file).calibration
        yield service


@pytest.fixture
def page(browser, service):
    with open_dashboard(browser, service) as page:
        sign_in(page)
        yield page


def find_step(page, title):
    return page.get_by_role("heading", name=title)


@contextmanager
def assert_permit_holds(service):
    """Polls the signals like a PLC during the block. `permit` and `valid` must always be 1."""
    service.wait_for_signals(permit=1, valid=1)
    observed = set()
    done = threading.Event()

    def poll_signals():
        with httpx.Client(base_url=service.http.base_url, headers=AUTH, trust_env=False) as plc:
            while not done.wait(0.03):
                signals = plc.get("plc").json()
                observed.add((signals["permit"], signals["valid"]))

    thread = threading.Thread(target=poll_signals)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert observed == {(1, 1)}


# This test comes first, so that the module's service does not run beside its own.
def test_simulator_line_stops_at_its_painted_link_and_can_cover_its_lens(browser, tmp_path):
    line_file = tmp_path / "desk.toml"
    assert (
        run_cli_process("init", line_file, input="roller\n100\n8\n0\n\nsimulator\n").returncode == 0
    )
    config = line_file.read_text()
    assert "rest_s = 10 " in config
    # The stop must last until the click on any machine. Fewer frames also take less rendering.
    config = config.replace("rest_s = 10 ", "rest_s = 3600 ")
    line_file.write_text(config.replace("[camera]\n", "[camera]\nfps = 4\n"))
    with (
        serve_line(line_file, tmp_path / "data") as service,
        open_dashboard(browser, service) as page,
    ):
        sign_in(page)
        open_tab(page, "Set-up")
        expect(find_step(page, "4. Painted link")).to_contain_text("Optional")
        wait_until(lambda: service.get_state()["motion"] == "stopped", TIMEOUT_S)

        def start_picking():
            """Returns False while the page has not yet polled the stopped state."""
            click_button(page, "Point it out")
            return page.get_by_text("Now click").is_visible()

        wait_until(start_picking)
        left, right = service.get("latest")["pins"][2:4]
        click_frame_pixel(page, (left["x"] + right["x"]) / 2, (left["y"] + right["y"]) / 2)
        expect(find_step(page, "4. Painted link")).to_contain_text("Done")
        service.patch_settings({"simulator.covered": True}).raise_for_status()
        wait_until(lambda: "too dark" in (service.get_state()["reason"] or ""))


def test_new_line_calibrates_from_its_running_chain(page, service):
    service.wait_for_signals(ok=0, fault=1)
    open_tab(page, "Set-up")
    expect(page.get_by_text(re.compile(r"^3\d\spx"))).to_be_visible()
    expect(find_step(page, "2. Calibrate")).to_contain_text("To do")
    page.get_by_label("Watch for").fill("4")
    click_button(page, "Calibrate from the chain")
    expect(page.get_by_text("it measures the chain")).to_be_visible()
    assert service.get_state()["calibration"] is None
    click_button(page, "Use it")
    assert service.wait_for_signals(ok=1)["elongation_bp"] == pytest.approx(100, abs=30)
    for title in "2. Calibrate", "3. Taut run":
        expect(find_step(page, title)).to_contain_text("Done")
    for title in "5. Baseline", "6. Acceptance":
        expect(find_step(page, title)).to_contain_text("To do")
    lap = wait_until(lambda: service.get("laps")["items"], TIMEOUT_S)[0]
    assert (lap["calibration"], lap["weights"]) == (
        service.get_state()["calibration"],
        service.get("settings")["settings"]["weights"],
    )


def test_board_calibration_rejects_errors_and_reverts_without_dropping_permit(
    page, service, tmp_path
):
    def save_image(name, image):
        file = tmp_path / f"{name}.bmp"
        cv2.imwrite(file, image)
        return file

    def calibrate_from_board(expected_verdict):
        click_button(page, "Calibrate from the board")
        expect(page.get_by_text(re.compile(expected_verdict))).to_be_visible()

    def upload_plane_photo(file):
        page.get_by_label("upload that photo").set_input_files(file)
        expect(page.get_by_role("listitem").filter(has_text="On the pins")).to_contain_text(
            file.name
        )

    images = [render_board(pose, "chessboard") for pose in generate_poses(service.true_calibration)]
    board_files = [save_image(f"board-{index}", image) for index, image in enumerate(images)]
    plane_image = render_board(service.true_calibration, "chessboard")
    original_id = service.get_state()["calibration"]
    open_tab(page, "Set-up")
    with assert_permit_holds(service):
        page.get_by_label("upload photos").set_input_files(
            [*board_files, save_image("warped", warp_board_image(images[2]))]
        )
        expect(page.get_by_text("sizes above to send 9 photos")).to_be_visible()
        for label, value in ("across", 11), ("down", 8), ("Square", 42), ("thickness", 0):
            page.get_by_label(label).fill(str(value))
        expect(page.get_by_text("9 photos of the board, and none")).to_be_visible()
        upload_plane_photo(save_image("flat", plane_image))
        calibrate_from_board("Refused: its scale is wrong")
        expect(page.get_by_text("Left out: warped.bmp")).to_be_visible()
        expect(page.get_by_role("button", name="Use it")).to_be_hidden()
        click_button(page, "Remove warped.bmp")
        expect(page.get_by_text("8 photos of the board, and one")).to_be_visible()

        page.get_by_label("Square").fill(str(SQUARE_MM))
        upload_plane_photo(board_files[1])
        calibrate_from_board("Refused: .*tilted")
        board = {"across": 11, "down": 8, "square_mm": SQUARE_MM, "thickness_mm": 0}
        assert service.post("calibration", board).status_code == 409
        assert service.get_state()["calibration"] == original_id

        upload_plane_photo(tmp_path / "flat.bmp")
        calibrate_from_board("Good: it agrees")
        expect(page.get_by_role("row", name="Wear in view")).to_have_text(
            re.compile(r"(\D*[01]\.\d\d\s%){2}")
        )
        click_button(page, "Use it")
        wait_until(lambda: service.get_state()["calibration"] != original_id)
        click_button(page, "Go back to the one before")
        expect(page.get_by_role("dialog")).to_contain_text("their laps leave the trend")
        click_button(page.get_by_role("dialog"), "Go back to it")
        expect(page.get_by_text(f"Calibration {original_id} is in use")).to_be_visible()
        for button_name in "Use it again", "Go back to it":
            click_button(page, button_name)
            click_button(page.get_by_role("dialog"), button_name)
        expect(page.get_by_role("row", name="withdrawn")).to_have_count(1)
        expect(page.get_by_role("row", name=original_id)).to_contain_text("In use")

        click_button(page, "Remove all photos")
        expect(page.get_by_role("dialog")).to_contain_text("9 photos of the board will be deleted")
        assert service.get("calibration/photos")["photos"] == 8
        click_button(page.get_by_role("dialog"), "Remove")
        expect(page.get_by_text("0 photos of the board")).to_be_visible()
        small_files = [
            save_image(f"small-{index}", cv2.resize(image, (800, 800)))
            for index, image in enumerate([*images, plane_image])
        ]
        page.get_by_label("upload photos").set_input_files(small_files[:-1])
        expect(page.get_by_text("8 photos of the board, and none")).to_be_visible()
        upload_plane_photo(small_files[-1])
        calibrate_from_board("Refused: it is for images of 800 x 800")
    assert load_line(service.line_file).calibration.id == original_id


def test_settings_change_without_dropping_permit(page, service):
    open_tab(page, "Settings")
    expect(page.get_by_label("Wear alarm")).to_have_value("2")
    with assert_permit_holds(service):
        page.get_by_label("Blind for").fill("2")
        page.get_by_label("To the repair bay").fill("900")
        click_button(page, "Save")
        expect(page.get_by_text("Blind for: 10 s → 2 s")).to_be_visible()
        wait_until(lambda: service.get("plc")["to_bay_mm"] >= 0)
    assert load_line(service.line_file).file.limits.blind_s == 2
    assert "# 2 for conveyor chain" in service.line_file.read_text()


def test_acceptance_run_ends_in_a_passed_report(page, service):
    def get_coverage_result():
        checks = service.get("acceptance")["checks"]
        return next(check["passed"] for check in checks if check["name"] == "coverage")

    def run_laps():
        """Returns whether the coverage passed. It may fail only if the worker dropped frames."""
        service.wait_for_signals(ok=1)
        dropped_before = service.get_state()["worker"]["dropped"]
        has_run = service.get("acceptance/reports")["items"]
        with page.expect_response(lambda response: response.request.method == "POST"):
            click_button(page, "Begin a new run")
            if has_run:
                click_button(page.get_by_role("dialog"), "Begin")
        wait_until(lambda: get_coverage_result() is not None, TIMEOUT_S)
        passed = get_coverage_result()
        assert passed or service.get_state()["worker"]["dropped"] > dropped_before
        return passed

    def start_test_mode(step_s):
        click_button(page, "Test the PLC's bits")
        page.get_by_label("Seconds for each bit").fill(str(step_s))
        click_button(page, "Start")

    open_tab(page, "Set-up")
    page.get_by_role("link", name="Prove the line").click()
    page.get_by_label("Laps").fill("3")
    wait_until(run_laps, TIMEOUT_S)
    expect(page.get_by_role("row", name="Repeatability")).to_contain_text("Passed")
    assert service.post("acceptance/witness", {"test": "bits", "passed": True}).status_code == 409
    for label, value in ("First link", 0), ("Pitches", 12), ("Length", 1212):
        page.get_by_label(label).fill(str(value))
    click_button(page, "Record the reading")
    expect(page.get_by_role("row", name="Cgk")).to_contain_text("Passed")

    start_test_mode(step_s=30)  # a short test could end between two of the page's polls
    expect(page.get_by_role("status").first).to_contain_text("TEST MODE on belt")
    click_button(page, "End the test mode")
    start_test_mode(step_s=0.1)
    page.get_by_role("group", name="each bit").get_by_role("button", name="Yes").last.click()
    set_camera_images(service.camera_directory, service.lap_frames[0] * 0)
    service.wait_for_signals(permit=0, fault=1)
    set_camera_images(service.camera_directory, *service.lap_frames)
    page.get_by_role("group", name="stop the line").get_by_role("button", name="Yes").last.click()
    expect(page.get_by_role("row", name="Blind test")).to_contain_text("Passed")
    click_button(page, "Finish the run")
    click_button(page, "Finish")

    page.emulate_media(media="print")
    expect(page.get_by_text("Accepted by")).to_be_visible()
    expect(page.locator(".title")).to_have_text("Acceptance report: belt✓ Passed")
    expect(page.get_by_role("row", name="1212.00")).to_contain_text("admin012")
    assert count_pdf_pages(page) == 1
    assert {alarm["severity"] for alarm in service.list_alarms()} == {"fault"}
