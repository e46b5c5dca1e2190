"""The dashboard of a line whose GenICam camera shows a stationary chain."""

import base64
import re
import subprocess
import time

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from service.config.line import load_line
from tests.support.browser import (
    FRAME_SIZE_PX,
    click_button,
    click_frame_pixel,
    open_dashboard,
    open_tab,
    sign_in,
)
from tests.support.images import create_line_and_chain
from tests.support.serving import (
    find_free_port,
    find_tool,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)

pytestmark = pytest.mark.live


PLC_CYCLE_S = 0.25


@pytest.fixture(scope="module")
def service(tlsimu, tmp_path_factory):
    """Serves a line that sees a new chain. Each test continues from the previous test's state."""
    directory = tmp_path_factory.mktemp("stationary")
    modbus_port = find_free_port()
    tables = format_tlsimu_table(FRAME_SIZE_PX) + 'trigger = "Software"\nfps = 4\n'
    tables += "[limits]\nblind_s = 6  # carriers are long\nhold_s = 0.2\n"
    line_file, chain = create_line_and_chain(directory, FRAME_SIZE_PX, tables, elongation_pct=0.0)
    new_chain_image = chain.render_at_travel(0).image
    set_camera_images(directory, new_chain_image)
    plant_file = directory / "plant.toml"
    plant_file.write_text(f'[modbus]\nport = {modbus_port}\nwrite_addresses = ["127.0.0.1"]\n')
    environment = get_camera_hook_env(directory)
    with serve_line(
        line_file, directory / "data", "--plant", plant_file, env=environment
    ) as service:
        service.line_file = line_file
        service.new_chain_image = new_chain_image
        service.modbus_port = modbus_port
        yield service


def test_chain_that_measures_as_new_needs_a_matching_caliper_reading(browser, service):
    wait_until(lambda: service.get_state()["elongation_pct"] is not None)
    response = service.post("maintenance", {"kind": "caliper", "pitches": 10, "mm": 1020})
    assert "disagree" in response.json()["detail"]
    service.wait_for_signals(valid=1, ok=0, permit=0, alarm=0, fault=0, simulated=0)
    with open_dashboard(browser, service) as page:
        sign_in(page)
        expect(page.get_by_role("status")).to_contain_text("No permit until a baseline")
        expect(page.get_by_role("main")).to_contain_text(re.compile("Not checked.*reads as new"))
        open_tab(page, "Line")
        page.get_by_role("link", name="Open the set-up page").click()
        expect(page.get_by_text("? The chain reads as new")).to_be_visible()
        page.get_by_label("Pitches").fill("10")
        page.get_by_label("Length (mm)").fill("1000.5")
        click_button(page, "Record")
        service.wait_for_signals(ok=1, permit=1)
        expect(page.get_by_text("No permit until")).to_be_hidden()
        expect(page.get_by_text("? The chain reads as new")).to_be_hidden()


def test_permit_persists_during_occlusion_until_the_idle_signal_expires(browser, service):
    def send_idle_signal():
        """Writes "not running" over Modbus for one PLC cycle, and returns the line's signals."""
        arguments = "-0", "-p", str(service.modbus_port), "-r", "102", "127.0.0.1", "0"
        subprocess.run([find_tool("mbpoll"), *arguments], check=True, capture_output=True)
        signals = service.get("plc")
        assert signals["permit"] == 1
        time.sleep(PLC_CYCLE_S)
        return signals

    with open_dashboard(browser, service) as page:
        open_tab(page, "Line")
        service.wait_for_signals(ok=1)
        set_camera_images(service.line_file.parent, np.zeros_like(service.new_chain_image))
        occluded_signals = service.wait_for_signals(
            valid=0, ok=0, permit=1, idle=0, fault=0, elongation_bp=-32768
        )
        assert occluded_signals["held_bp"] == pytest.approx(0, abs=20)
        wait_until(lambda: send_idle_signal()["held_age_s"] > 6)
        pattern = "Not seen.*Idle.*too dark. The line may run on.*wear .old.*last seen \\d+.s ago"
        wait_until(
            lambda: (
                send_idle_signal() and re.search(pattern, page.get_by_role("main").text_content())
            )
        )
        assert service.list_alarms() == []
        # Before the page closes: a slow close could outlast the rest of blind_s.
        service.wait_for_signals(idle=0, permit=1)
    service.wait_for_signals(idle=0, permit=0, fault=1)
    assert [alarm["kind"] for alarm in service.list_alarms()] == ["cannot_see"]
    set_camera_images(service.line_file.parent, service.new_chain_image)
    service.wait_for_signals(ok=1, permit=1)


def test_two_runs_are_rejected_until_the_taut_run_is_selected(browser, service, tmp_path):
    taut = create_line_and_chain(tmp_path, elongation_pct=2.6)[1].render_at_travel(0)
    original_config = service.line_file.read_text()
    two_runs = taut.image.copy()
    two_runs[:420] = service.new_chain_image[300:720]  # the slack return run measures as new
    x, y = taut.rims.mean(1)[3]
    set_camera_images(service.line_file.parent, two_runs)
    wait_until(lambda: "two runs" in (service.get("latest")["reason"] or ""))
    assert service.post("run", {"x": 1024, "y": y}).status_code == 400
    service.line_file.chmod(0o444)
    response = service.post("run", {"x": 500, "y": int(y)})
    assert response.status_code == 409
    assert re.match(rf"line.toml .*`run_px = \[500, {int(y)}\]`", response.json()["detail"])
    service.line_file.chmod(0o644)
    assert (service.line_file.read_text(), service.get_state()["chain"]["run_px"]) == (
        original_config,
        None,
    )

    with open_dashboard(browser, service, allowed_errors="409") as page:
        sign_in(page)
        open_tab(page, "Set-up")
        click_button(page, "Choose the run")
        click_frame_pixel(page, x, 950)
        expect(page.get_by_text("No run of chain is seen there")).to_be_visible()
        assert service.line_file.read_text() == original_config
        click_button(page, "Choose the run")
        click_frame_pixel(page, x, y)
        expect(page.get_by_text("The run at pixel")).to_be_visible()
        assert load_line(service.line_file).file.chain.run_px == pytest.approx([x, y], abs=5)
        service.wait_for_signals(valid=1, alarm=1, permit=0)
        assert service.get("latest")["elongation_pct"] == pytest.approx(2.6, abs=0.5)
        click_button(page, "Remove the choice")
        click_button(page.get_by_role("dialog"), "Remove")
        expect(page.get_by_text("No run is chosen")).to_be_visible()
    assert (service.line_file.read_text(), service.get_state()["chain"]["run_px"]) == (
        original_config,
        None,
    )
    actions = [
        entry["action"] for entry in service.get("audit")["items"] if entry["actor"] == "admin"
    ]
    assert actions[:4] == ["run_cleared", "setting_changed", "run_chosen", "setting_changed"]


def assert_pins_are_numbered(data_url, rims):
    """Asserts that there is green text on black below each whole pin of `rims` (pins, points, 2)."""
    jpeg = np.frombuffer(base64.b64decode(data_url.partition(",")[2]), np.uint8)
    image = cv2.imdecode(jpeg, cv2.IMREAD_COLOR).astype(int)
    is_green = image[..., 1] - image[..., 2] > 60
    for rim in rims[((rims > 0) & (rims < FRAME_SIZE_PX)).all((1, 2))]:
        x, bottom = round(rim[:, 0].mean()), round(rim[:, 1].max())
        assert is_green[bottom + 6 : bottom + 30, x - 12 : x + 12].sum() > 10


def test_photo_page_measures_a_photo_and_a_video(browser, service, video_sample, tmp_path):
    photo_file = tmp_path / "photo.png"
    _, chain = create_line_and_chain(tmp_path, FRAME_SIZE_PX, elongation_pct=1.0)
    cv2.imwrite(photo_file, chain.render_at_travel(0).image)
    with open_dashboard(browser, service, allowed_errors="422") as page:
        sign_in(page)
        open_tab(page, "Photo")
        page.get_by_label("Photo").set_input_files(photo_file)
        page.get_by_label("pitch (mm)").fill("100")
        page.get_by_label("True scale").select_option("a scale card")
        with page.expect_download() as download:
            click_button(page, "Get the card to print")
        assert download.value.path().read_bytes().startswith(b"%PDF")
        page.get_by_label("True scale").select_option("a caliper reading")
        page.get_by_label("centre to centre").fill("1010")
        click_button(page, "Measure")
        expect(page.get_by_role("definition")).to_have_text(re.compile(r"^(0\.[89]|1\.[01])\d\s%"))
        page.get_by_label("True scale").select_option("a reference")
        page.get_by_label("The same make").set_input_files(photo_file)
        click_button(page, "Measure")
        expect(page.get_by_role("definition")).to_have_text(re.compile(r"^0\.[0-6]\d\s%"))
        overlay = page.get_by_alt_text("The photo with its pins")
        expect(overlay).to_have_js_property("naturalWidth", FRAME_SIZE_PX)
        expect(page.get_by_role("heading", name="photo.png · pitch 100 mm")).to_be_visible()
        assert_pins_are_numbered(overlay.get_attribute("src"), chain.render_at_travel(0).rims)

        page.get_by_label("Photo or video").set_input_files(video_sample[0])
        expect(page.locator("output")).to_be_empty()
        page.get_by_label("True scale").select_option("not known")
        page.get_by_label("Chain").fill("ANSI 80")
        click_button(page, "Measure")
        expect(page.get_by_text("25.4 mm, not 100")).to_be_visible()
        page.get_by_label("pitch (mm)").fill("1in")
        page.get_by_label("Show").select_option("inch")
        click_button(page, "Measure")
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.get_by_text("The longest of 20 links")).to_be_visible()
        expect(page.get_by_role("heading", name="IMG_0001.mp4 · ANSI 80")).to_be_visible()
        expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile(r"1\.0[78]\d\sin"))
        with page.expect_download() as download:
            page.get_by_role("button", name="Save the report").click()
        assert "IMG_0001.mp4" in download.value.path().read_text()
