"""From a joint alarm to its confirmed repair, on a desktop and a phone viewport at once."""

import csv
import re
import time
from contextlib import ExitStack
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    DESKTOP,
    FRAME_SIZE_PX,
    PHONE,
    TIMEOUT_S,
    assert_fits_and_is_accessible,
    click_button,
    open_dashboard,
    sign_in,
    submit_token,
    visit_route,
    wait_for_joint_alarm,
)
from tests.support.images import create_line_and_chain
from tests.support.serving import (
    AUTH,
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)

pytestmark = pytest.mark.live

LINK_COUNT = 20
PITCH_MM = 100
FPS = 8
PITCHES_PER_FRAME = 2 / 3
# The pages that need a camera, and the selectors that are visible once their data has loaded.
LOADED_SELECTORS = {
    "lines/line": [".camera img", ".gauge", ".chain-map", ".uplot"],
    "lines/line/setup": [".camera img", "text=Sharpness", "text=Choose the run"],
    "lines/line/settings": ["main td", "text=Test the PLC's bits"],
}
OTHER_ROUTES = (
    "",
    "photo",
    "access",
    *(f"lines/line/{name}" for name in ("alarms", "work", "report", "acceptance")),
)


@pytest.fixture(scope="module")
def service(tlsimu, tmp_path_factory):
    """Serves a line whose GenICam camera shows a running chain, and waits for two laps.

    Each test continues from the previous test's state.
    """
    directory = tmp_path_factory.mktemp("line")
    tables = format_tlsimu_table(FRAME_SIZE_PX) + f'trigger = "Software"\nfps = {FPS}\n'
    tables += "[bay]\ndistance_mm = 900\n[limits]\nblind_s = 2\nhold_s = 0.2\n"
    line_file, chain = create_line_and_chain(
        directory, FRAME_SIZE_PX, tables, links=LINK_COUNT, joint_opens_after_s=1
    )
    line_file.write_text(line_file.read_text().replace("links = 12", f"links = {LINK_COUNT}"))

    def render_lap(age_s):
        frame_count = round(LINK_COUNT / PITCHES_PER_FRAME)
        return [
            chain.render_at_travel(index * PITCHES_PER_FRAME, age_s).image
            for index in range(frame_count)
        ]

    set_camera_images(directory, *render_lap(age_s=0))
    repaired_spacings_mm = chain.get_spacings_mm(0)
    broken_frames = render_lap(age_s=2)
    repaired_spacings_mm[chain.get_spacings_mm(2).argmax()] = PITCH_MM
    chain.get_spacings_mm = lambda age_s: repaired_spacings_mm
    repaired_frames = render_lap(age_s=0)
    start_time_s = time.monotonic()
    with serve_line(line_file, directory / "data", env=get_camera_hook_env(directory)) as service:
        service.directory = directory
        service.broken_frames = broken_frames
        service.repaired_frames = repaired_frames
        service.start_time_s = start_time_s
        wait_until(lambda: len(service.get("laps")["items"]) >= 2, TIMEOUT_S)
        yield service


@pytest.fixture(scope="module")
def pages(browser, service):
    """The signed-in pages [desktop, phone]."""
    with ExitStack() as stack:
        pages = [
            stack.enter_context(
                open_dashboard(browser, service, viewport, "40[19]|422|503|ERR_FAILED")
            )
            for viewport in (DESKTOP, PHONE)
        ]
        for page in pages:
            sign_in(page)
        yield pages


def find_banners(page):
    return page.locator("#banners")


def find_alarm_row(page):
    return page.get_by_role("row").filter(has_text="The joint at").first


def test_open_report_shows_a_new_alarm_and_prints_state_and_time(service, pages):
    for page in visit_route(pages, "lines/line/report"):
        expect(page.get_by_text("None among the links measured")).to_be_visible()
        expect(find_banners(page)).to_be_empty()
    set_camera_images(service.directory, *service.broken_frames)
    link = wait_for_joint_alarm(service)["link"]
    for page in pages:
        urgent_row = page.get_by_role("row").filter(has_text=re.compile(r"■\sNow")).first
        expect(urgent_row).to_contain_text(f"link {link} ")
        page.emulate_media(media="print")
        expect(find_banners(page).get_by_role("link")).to_be_visible()
        expect(page.get_by_text(re.compile(r"\d:\d\d:\d\d · line: Alarm"))).to_be_visible()


@pytest.mark.parametrize("route", LOADED_SELECTORS)
def test_page_fits_both_viewports_and_is_accessible(pages, route):
    visit_route(pages[1:], "photo")  # which polls the least
    (page,) = visit_route(pages[:1], route)
    for selector in LOADED_SELECTORS[route]:
        expect(page.locator(selector).first).to_be_visible()
    assert_fits_and_is_accessible(page)


def test_every_page_shows_camera_loss_beside_the_alarm_until_recovery(service, pages):
    def expect_camera_loss(page):
        expect(find_banners(page)).to_contain_text(re.compile("■ line.*The chain is not seen"))

    visit_route(pages, f"lines/line/links/{wait_for_joint_alarm(service)['link']}")
    (service.directory / "silent").touch()
    for page in pages:
        expect_camera_loss(page)
        expect(page.get_by_role("main")).to_contain_text(re.compile("Not seen.*not being renewed"))
    for route in *LOADED_SELECTORS, *OTHER_ROUTES:
        expect_camera_loss(*visit_route(pages[1:], route))
    (service.directory / "silent").unlink()
    for page in pages:
        expect(find_banners(page)).not_to_contain_text("not seen")


def test_new_limit_updates_chart_and_map_and_preserves_focus_and_scroll(service, pages):
    for page in visit_route(pages, "lines/line"):
        expect(page.get_by_role("img", name="warning 1.5 %")).to_be_attached()
        image = page.get_by_alt_text("newest frame")
        wait_until(partial(image.evaluate, "image => image.naturalWidth > 2 * image.naturalHeight"))
        page.get_by_role("button", name="Link 4:").focus()
        page.keyboard.press("Tab")
        # At the viewport's edge, one more line of status text would push the cell out of view.
        page.evaluate("document.activeElement.scrollIntoView({ block: 'center' })")
        page.evaluate("document.activeElement.marked = true")
    service.patch_settings({"limits.warning_pct": 1.4}).raise_for_status()
    for page in pages:
        expect(page.get_by_role("img", name="warning 1.4 %")).to_be_attached()
        for legend in "▲ 1.4 %", "▲ from 1.4 %":
            expect(page.get_by_text(legend)).to_be_attached()
        expect(page.get_by_role("button", name="Link 5:")).to_be_focused()
        assert page.evaluate("document.activeElement.getBoundingClientRect().top < innerHeight")
        assert page.evaluate("'marked' in document.activeElement")


def test_revoked_token_and_second_acknowledgement_lose_no_comment(service, pages):
    def create_token(name):
        response = service.post(f"{service.url}/api/v1/tokens", {"name": name, "role": "operator"})
        return response.json()["token"]

    for page, name in zip(visit_route(pages, "lines/line/alarms"), ["day", "night"], strict=True):
        click_button(page, "Sign out admin")
        click_button(page, "Sign in")
        submit_token(page, "to\u2013ken")
        expect(page.get_by_text("a character that no token has")).to_be_visible()
        submit_token(page, f"\u201c{create_token(f'{name}-old')}\u201d")
        expect(page.get_by_role("dialog")).to_be_hidden()
        find_alarm_row(page).get_by_role("button", name="Acknowledge").click()
        page.get_by_label("Comment").fill(f"seen by {name}")
        service.http.delete(f"{service.url}/api/v1/tokens/{name}-old", headers=AUTH)
    for page, name in zip(pages, ["day", "night"], strict=True):
        page.get_by_label("Comment").press("Enter")
        expect(page.get_by_text("no longer valid")).to_be_visible()
        submit_token(page, create_token(name))
        expect(page.get_by_label("Comment")).to_be_hidden()
    expect(pages[1].get_by_text("day acknowledged it before you")).to_be_visible()
    click_button(pages[1], "Close")
    service.post(
        f"alarms/{wait_for_joint_alarm(service)['id']}/shelve", {"minutes": 5}
    ).raise_for_status()
    for page, name in zip(pages, ["day", "night"], strict=True):
        expect(find_alarm_row(page)).to_contain_text(
            re.compile("day: seen by day.*night: seen by night.*Shelved by admin")
        )
        click_button(page, f"Sign out {name}")
        sign_in(page)


def test_validation_errors_use_the_field_labels(pages):
    for page in visit_route(pages, "lines/line/work"):
        page.get_by_role("combobox").select_option("caliper")
        page.get_by_label("Pitches").fill("2,5")
        page.get_by_label("Length").fill("-3")
        click_button(page, "Record")
        expect(page.locator(".field-error")).to_have_text(
            ["✕ “Pitches” must be a whole number.", "✕ “Length (mm)” must be above 0."]
        )


def test_double_click_or_retry_records_once_and_entry_can_be_withdrawn(service, pages):
    def drop_response(route):
        route.fetch()
        route.abort()

    original_alarm = wait_for_joint_alarm(service)
    for page, is_dropped in zip(visit_route(pages, "lines/line/work"), [False, True], strict=True):
        page.get_by_role("combobox").select_option("removed")
        page.get_by_label("First link").fill(str(original_alarm["link"]))
        page.get_by_label("Number of links").fill("2")
        click_button(page, "Record")
        confirm_button = page.get_by_role("dialog").get_by_role("button", name="Record")
        if is_dropped:
            page.route("**/maintenance", drop_response, times=1)
            confirm_button.click()
            expect(page.get_by_text("does not answer")).to_be_visible()
        confirm_button.dblclick()
        expect(page.get_by_role("row", name="Links removed")).to_have_count(1)
        assert service.get_state()["identity"]["links"] == LINK_COUNT - 2
        click_button(page, "Withdraw")
        click_button(page.get_by_role("dialog"), "Withdraw")
        expect(page.get_by_text("No work has been recorded")).to_be_visible()
        # The page reads the database, which can have the entry just before the snapshot does.
        wait_until(lambda: service.get_state()["identity"]["links"] == LINK_COUNT)
        (restored_alarm,) = service.list_alarms(kind="joint_wear", active=True)
        assert (restored_alarm["link"], restored_alarm["link_id"]) == (
            original_alarm["link"],
            original_alarm["link_id"],
        )


def test_csv_matches_the_alarm_and_report_advises_replacing_a_worn_chain(service, pages):
    link = wait_for_joint_alarm(service)["link"]
    rows = list(csv.DictReader(service.http.get("links?format=csv").text.splitlines()))
    assert [index for index, row in enumerate(rows) if float(row["joint_pct"]) > 3] == [link]
    assert {row["simulated"] for row in rows} == {"False"}
    service.patch_settings({"limits.warning_pct": 0.5, "limits.alarm_pct": 0.9}).raise_for_status()
    for page in visit_route(pages, "lines/line/report"):
        expect(page.get_by_text("Replace the whole chain")).to_be_visible()
        expect(page.get_by_role("row").filter(has_text="10 pitches from").nth(3)).to_be_visible()
    service.patch_settings({"limits.warning_pct": 2, "limits.alarm_pct": 2.5}).raise_for_status()
    wait_until(lambda: not service.list_alarms(kind="section_wear", active=True))


def test_repair_recorded_from_the_work_sheet_is_confirmed(service, pages):
    link = wait_for_joint_alarm(service)["link"]
    piece_name = f"Links {(link - 1) % LINK_COUNT} to {(link + 1) % LINK_COUNT}"
    for page in visit_route(pages, "lines/line/work"):
        piece = page.get_by_role("row", name=piece_name)
        expect(piece).to_contain_text(re.compile(r"3 links■\sNow.*m, in \d+\ss"))
        expect(piece.get_by_role("img")).to_be_visible()
    sheet = service.get("work-sheet")
    assert sheet["elongation_pct"] - sheet["after_pct"] == pytest.approx(0.4, abs=0.12)
    set_camera_images(service.directory, service.repaired_frames[0] * 0)
    service.wait_for_signals(valid=0)
    piece.get_by_role("button", name="Record as replaced").click()
    click_button(pages[1].get_by_role("dialog"), "Record")
    expect(pages[0].get_by_text("checked when its new links next pass").last).to_be_visible()
    set_camera_images(service.directory, *service.repaired_frames)
    for page in pages:
        expect(
            page.get_by_text(re.compile(f"✓ Confirmed.*{piece_name.lower()} measure"))
        ).to_be_visible()
    service.post("maintenance", {"kind": "lubricated", "comment": "ISO VG 220"}).raise_for_status()
    expect(visit_route(pages, "lines/line")[1].get_by_text("L lubricated")).to_be_visible()

    # The frame rate that is reached depends on the machine, so only its upper bound is used.
    state = service.get_state()
    lap_count = len(service.get("laps")["items"])
    assert state["distance_m"] == pytest.approx(lap_count * LINK_COUNT * PITCH_MM / 1000, rel=0.3)
    max_speed_m_s = 1.3 * FPS * PITCHES_PER_FRAME * PITCH_MM / 1000
    elapsed_s = time.monotonic() - service.start_time_s
    assert state["distance_m"] / max_speed_m_s <= 3600 * state["run_h"] <= elapsed_s
