"""The dashboard of `pinpitch demo`.

The tests with mocked responses come first, so that they run while the demo's joint is still intact.
"""

import os
import re
import resource
import signal
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from service.alarms.lifecycle import Alarm, Condition
from service.recording.recordings import RecordingProblem
from tests.support.browser import (
    TIMEOUT_S,
    click_button,
    count_pdf_pages,
    open_dashboard,
    open_tab,
    sign_in,
    wait_for_joint_alarm,
)
from tests.support.serving import (
    TOKEN,
    run_service,
    wait_until,
)

pytestmark = pytest.mark.live

INTERRUPTED = RecordingProblem.INTERRUPTED.value


@pytest.fixture(scope="module")
def demo():
    # The demo must ignore a station's database, so this invalid one does not stop it.
    with run_service("demo", line="demo", env={"PINPITCH_DATABASE": "not a URL"}) as service:
        yield service


def test_demo_opens_signed_in_is_marked_simulated_and_starts_with_a_forecast(browser, demo):
    url = next(text.split()[-1] for text in demo.process.stdout if "signed in" in text)
    assert TOKEN not in url
    with open_dashboard(browser, demo, url=url) as page:
        expect(page.get_by_role("button", name="Sign out demo")).to_be_visible()
        assert "token" not in page.url
        click_button(page, "Sign out demo")  # a demo's data needs no token
        expect(page.get_by_role("status")).to_contain_text("SIMULATED")
        expect(page.get_by_text(re.compile(r"^\d+ days"))).to_be_visible()


def test_chain_map_zooms_from_20000_links_to_the_worn_link(browser, demo):
    links = [
        {"link": index, "pitch_mm": 100, "joint_pct": 0, "state": "ok"} for index in range(20_000)
    ]
    links[12345] |= {"pitch_mm": 108, "joint_pct": 4, "state": "alarm"}
    with open_dashboard(browser, demo) as page:
        page.route("**/links", lambda route: route.fulfill(json={"items": links}))
        open_tab(page, "Line")
        page.get_by_role("button", name="Links 12200 to 12399, worst 4.00\u00a0%").click()
        page.get_by_role("button", name="Links 12344 to 12345, worst 4.00\u00a0%").click()
        expect(page.get_by_role("button", name="Link 12345: 4.00\u00a0%")).to_have_text("■12345")


def test_unrecorded_splice_can_be_recorded(browser, demo):
    def add_splice(route):
        lines = route.fetch().json()
        lines["items"][0]["identity"]["splices"] = [{"first": 7, "removed": 2, "added": 0}]
        route.fulfill(json=lines)

    with open_dashboard(browser, demo) as page:
        page.route("**/lines", add_splice)
        page.route("**/maintenance", lambda route: route.fulfill(json={}))
        page.route("**/maintenance/preview", lambda route: route.fulfill(json={"effects": []}))
        sign_in(page)
        open_tab(page, "Line")
        click_button(page, "Record this repair")
        with page.expect_request("**/maintenance") as request:
            click_button(page, "Record")
        assert request.value.post_data_json == {"kind": "removed", "first": 7, "links": 2}
        page.unroute_all(behavior="ignoreErrors")


def test_rejected_token_hides_the_page_and_signing_in_again_keeps_what_was_typed(browser, demo):
    with open_dashboard(browser, demo, allowed_errors="401") as page:
        open_tab(page, "Photo")
        (chain_input := page.get_by_label("Chain", exact=True)).fill("16B-1")
        page.route("**/lines", lambda route: route.fulfill(status=401, json={"detail": "revoked"}))
        expect(page.locator("#banners")).to_contain_text("until you sign in")
        expect(chain_input).to_be_hidden()
        page.unroute_all(behavior="ignoreErrors")
        sign_in(page)
        expect(chain_input).to_be_visible()
        expect(chain_input).to_have_value("16B-1")


def test_admin_confirms_a_restored_token(browser, demo):
    now = datetime.now(UTC).isoformat()
    item = {"name": "scada", "role": "viewer", "created_at": now, "suspended_at": now}
    with open_dashboard(browser, demo) as page:
        page.route("**/tokens", lambda route: route.fulfill(json={"items": [item]}))
        page.route("**/tokens/scada/confirm", lambda route: route.fulfill(json={}))
        page.evaluate("location.hash = '#/access'")
        expect(page.get_by_role("row", name="scada")).to_contain_text("Off since a restore")
        item["suspended_at"] = None
        with page.expect_request("**/tokens/scada/confirm"):
            click_button(page, "Confirm")
        expect(page.get_by_role("row", name="scada")).not_to_contain_text("Off since")


def test_kink_and_unmeasured_alarms_show_message_and_location(browser, demo):
    kink = Condition(
        kind="kinked_joint", severity="alarm", message="a kink", link=3, distance_mm=300
    )
    unmeasured = Condition(kind="unmeasured", severity="warning", message="4 links are hidden")
    items = [
        Alarm(**dict(condition), id=alarm_id, raised_at=datetime.now(UTC)).model_dump(mode="json")
        for alarm_id, condition in enumerate([kink, unmeasured], 900)
    ]
    with open_dashboard(browser, demo) as page:
        page.route("**/alarms?*", lambda route: route.fulfill(json={"items": items}))
        open_tab(page, "Alarms")
        rows = page.get_by_role("row")
        expect(rows.filter(has_text="A kink")).to_contain_text(re.compile(r"■ Alarm.*Link 3 0.30"))
        expect(rows.filter(has_text="4 links")).to_contain_text(re.compile("▲ Warning.*hiddenNot"))


def list_ended_recordings(service, alarm_id):
    """An open recording looks interrupted while the worker is too busy to answer."""
    return [
        recording
        for recording in service.get("recordings")["items"]
        if (recording["finished"] or recording["problem"] not in (None, INTERRUPTED))
        and alarm_id in (alarm["id"] for alarm in recording["alarms"])
    ]


def test_alarm_leads_to_recording_link_page_acknowledgement_and_report(browser, demo):
    comment = '=HYPERLINK("x")<img src=x onerror=alert(1)>'
    demo.wait_for_signals(TIMEOUT_S, alarm=1, simulated=1)
    alarm = wait_for_joint_alarm(demo)
    with open_dashboard(browser, demo) as page:
        sign_in(page)
        page.get_by_role("status").get_by_role("link").first.click()
        row = page.get_by_role("row").filter(has_text="The joint at").first
        row.get_by_role("button", name="Picture").click()
        image = page.get_by_role("dialog").get_by_role("img")
        expect(image).to_have_js_property("naturalWidth", 2048)
        click_button(page, "Close")
        recording = wait_until(lambda: list_ended_recordings(demo, alarm["id"]))[0]
        row.get_by_role("button", name="Recording").click()
        expect(page.get_by_role("dialog")).to_contain_text(f"pinpitch replay {recording['name']}")
        with page.expect_download() as download:
            click_button(page, "Download")
        assert download.value.suggested_filename == f"demo-{recording['name']}.tar"
        click_button(page, "Close")
        row.get_by_role("link", name=f"Link {alarm['link']}").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"link {alarm['link']}")
        expect(page.get_by_alt_text(f"Link {alarm['link']}")).to_be_visible()
        expect(page.locator(".uplot")).to_be_visible()
        row.get_by_role("button", name="Acknowledge").click()
        page.get_by_label("Comment").fill(comment)
        page.keyboard.press("Enter")
        expect(row).to_contain_text("Acknowledged by admin")

        open_tab(page, "Alarms")
        expect(page.get_by_role("cell", name=comment, exact=True)).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").last.click()
        assert "'=HYPERLINK" in download.value.path().read_text()
        open_tab(page, "Report")
        urgent_rows = page.get_by_role("row").filter(has_text=re.compile(r"■\sNow"))
        expect(urgent_rows.get_by_role("cell", name=str(alarm["link"]), exact=True)).to_be_visible()
        page.emulate_media(media="print")
        expect(page.get_by_role("navigation")).to_be_hidden()
        expect(page.get_by_text("SIMULATED", exact=True)).to_be_visible()
        assert count_pdf_pages(page) == 1


def test_connection_loss_shows_banner_until_recovery(browser, demo):
    with open_dashboard(browser, demo) as page:
        open_tab(page, "Line")
        expect(page.get_by_alt_text("newest frame")).to_be_visible()
        expect(page.locator(".chain-map button")).to_have_count(40)
        os.kill(demo.process.pid, signal.SIGSTOP)
        try:
            expect(page.get_by_role("status")).to_contain_text("Connection lost")
        finally:
            os.kill(demo.process.pid, signal.SIGCONT)
        expect(page.get_by_role("status")).not_to_contain_text("Connection lost")


def test_full_disk_shows_banner_until_recovery(browser, demo):
    with open_dashboard(browser, demo) as page:
        resource.prlimit(demo.process.pid, resource.RLIMIT_FSIZE, (0, -1))
        try:
            expect(page.get_by_role("status")).to_contain_text("History is not being stored")
        finally:
            resource.prlimit(demo.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        expect(page.get_by_role("status")).not_to_contain_text("not being stored")
