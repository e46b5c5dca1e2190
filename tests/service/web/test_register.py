"""The register of a service with no line: in the browser, and through the module `pinpitch`."""

import io
import re
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from openpyxl import Workbook, load_workbook
from playwright.sync_api import expect

import pinpitch
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from tests.support.browser import PHONE, click_button, count_pdf_pages, open_dashboard, open_tab
from tests.support.serving import TOKEN, run_service, wait_until
from tests.support.videos import simulate_camera_shake, write_video

pytestmark = pytest.mark.live
TODAY = datetime.now(UTC).astimezone().date()
MANUAL = Path(__file__).parents[3] / "docs/python.md"


@contextmanager
def serve_register(directory):
    with (
        run_service("serve", "--data", directory / "data", line="none") as service,
        pinpitch.Client(service.url, TOKEN) as client,
    ):
        yield service, client


def write_earlier_video(file):
    """The chain of `video_sample` before its joint failed: from elsewhere, and upside down."""
    camera = create_virtual_camera((960, 360), 900, 5.0, -0.02, 0.05 + 0.15j, barrel=0.08)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, 20, 1, elongation_pct=0.95), camera)
    images = [chain.render_at_travel(7 + 0.8 * step).image[::-1, ::-1] for step in range(38)]
    return write_video(file, simulate_camera_shake(images))


def write_readings(file):
    """A year of monthly readings, whose dates do not show which number is the month."""
    workbook = Workbook()
    sheet = workbook.active
    sheet.append(["Chain wear, packing hall"])
    sheet.append(["Asset", "Description", "Chain", "Links", "Date", "Length over 10 pitches (in)"])
    for age in range(14, 3, -1):
        day = f"{(TODAY - timedelta(31 * age)).replace(day=5):%d/%m/%Y}"
        sheet.append(["CV-1", "Infeed", "ANSI 80", 20, day, 10.096 - 0.001 * age])
        sheet.append(["CV-2", "<b>Oven</b>", "ANSI 80", 240, day, 10.19 - 0.01 * age])
        sheet.append(["CV-3", "Lift", "ANSI 80", 90, day, 10.04 - 0.001 * age])
    sheet.append(["CV-3", "Lift", "ANSI 80", 90, "spring", 10.05])
    workbook.save(file)
    return file


def upload_video(page, file, day):
    page.get_by_label("Video", exact=True).set_input_files(file)
    page.get_by_label("Recorded on").fill(str(day))
    click_button(page, "Upload")
    expect(page.get_by_text(file.name)).to_be_visible()


def read_qr_code(page):
    png = page.get_by_alt_text("QR code of CV-1").screenshot()
    image = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
    return cv2.QRCodeDetectorAruco().detectAndDecode(cv2.resize(image, None, fx=3, fy=3))[0]


def test_from_an_empty_plant_to_a_plan_that_names_the_grown_joint(
    browser, video_sample, tmp_path, monkeypatch
):
    earlier_video = write_earlier_video(tmp_path / "earlier.mp4")
    spreadsheet = write_readings(tmp_path / "readings.xlsx")
    with serve_register(tmp_path) as (service, client), open_dashboard(browser, service) as page:
        expect(page.get_by_text("The register is empty")).to_be_visible()
        page.get_by_role("link", name="Import readings").click()
        page.get_by_label("Spreadsheet").set_input_files(spreadsheet)
        page.get_by_role("button", name="day first").click()
        expect(page.get_by_role("row", name="Sheet, 36")).to_contain_text("'spring' is not a date")
        assert client.list_chains() == []
        click_button(page, "Import")
        page.get_by_role("link", name="Back to the plant").click()
        expect(page.get_by_role("row").nth(1)).to_contain_text("CV-2<b>Oven</b>")
        expect(page.get_by_role("row", name="CV-3")).to_contain_text("Due")
        again = client.import_readings(spreadsheet, commit=True, date_order="dmy")
        assert (again["new_chains"], again["new_readings"], again["duplicates"]) == ([], 0, 33)

        page.get_by_role("link", name="QR labels").click()
        upload_url = read_qr_code(page)
        page.set_viewport_size(PHONE)
        page.goto(upload_url)
        expect(page.get_by_role("heading", name="CV-1")).to_be_visible()
        upload_video(page, earlier_video, TODAY - timedelta(30))
        page.close()  # and the service stops, with the video still queued
        # This one waits behind the other, and is cancelled.
        waiting = client.upload_survey(3, earlier_video)
        client.send_request("DELETE", f"chains/3/surveys/{waiting['id']}")

    with serve_register(tmp_path) as (service, client), open_dashboard(browser, service) as page:
        page.get_by_role("link", name="CV-1").click()
        upload_video(page, video_sample[0], TODAY)
        with pytest.raises(pinpitch.ApiError, match="survey 1 of this chain already"):
            client.upload_survey(1, earlier_video)
        wait_until(
            lambda: (
                next(client.iter_items("chains/1/surveys"))["progress"] is None
                and not list((tmp_path / "data/uploads").iterdir())
            )
        )
        later, earlier = client.iter_items("chains/1/surveys")
        assert [survey["result"]["match"] for survey in (earlier, later)] == ["first", "matched"]
        expect(page.get_by_text("Matched link to link")).to_be_visible()
        assert [survey["state"] for survey in client.iter_items("chains/3/surveys")] == [
            "cancelled"
        ]

        # The earlier survey has each link under the number that it has now.
        link = later["result"]["worst_link"]
        until = TODAY - timedelta(1)
        before_mm = [item["pitch_mm"] for item in client.iter_items("chains/1/links", until=until)]
        now_mm = [item["pitch_mm"] for item in client.iter_items("chains/1/links")]
        expected_mm = 0.06 * 25.4 * (np.arange(20) == link)
        assert np.subtract(now_mm, before_mm) == pytest.approx(expected_mm, abs=0.12)
        assert any(f"joint at link {link} " in reason for reason in later["result"]["reasons"])

        open_tab(page, "Shutdown")
        joint = page.get_by_role("row", name=f"The joint at link {link} ")
        expect(joint).to_contain_text(re.compile(r"CV-1.*grew by [23]\.\d\d.*3 . ANSI 80"))
        with page.expect_download() as download:
            click_button(page, "Export to xlsx")
        rows = load_workbook(io.BytesIO(download.value.path().read_bytes()))["Replace"].values
        header, *rows = rows
        orders = {
            (row[0], row[header.index("where")], row[header.index("links_to_order")])
            for row in rows
        }
        assert {
            ("CV-1", f"the joint at link {link}", 3),
            ("CV-2", "the whole chain", 240),
        } <= orders
        assert "CV-3" not in {row[0] for row in rows}
        page.emulate_media(media="print")
        expect(joint).to_be_visible()
        expect(page.get_by_label("This shutdown")).to_be_hidden()
        assert count_pdf_pages(page) == 1

        run_manual_examples(service, video_sample, tmp_path, monkeypatch)


def run_manual_examples(service, video_sample, directory, monkeypatch):
    video, lengths_mm = video_sample
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PINPITCH_TOKEN", TOKEN)
    Path("chain.mp4").symlink_to(video)
    with av.open(str(video)) as container:
        next(container.decode(video=0)).to_image().save("chain.png")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        exec(example.replace("http://127.0.0.1:8000", service.url), names)
    assert names["photo"].valid
    assert names["pins"] == pinpitch.detect_pins("chain.png").pins
    assert names["survey"].loop_links == len(lengths_mm)
    assert names["worst"].pitch_mm == pytest.approx(lengths_mm.max(), abs=0.2)
    assert "CV-200" in {row[0] for row in load_workbook("plan.xlsx")["Replace"].values}
