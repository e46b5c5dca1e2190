"""The pages of a line that has one worn section, with a pointer, a finger, a keyboard and on paper."""

import re
from datetime import datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from service.geometry.problems import ProblemKind
from tests.support.browser import (
    DESKTOP,
    PHONE,
    assert_fits_and_is_accessible,
    click_button,
    visit_route,
)
from tests.support.local_dashboard import serve_rig
from tests.support.rig import FPS, PITCH, Rig
from tests.support.serving import wait_until

pytestmark = pytest.mark.live

LINK_COUNT = 32
OPERATOR = {"name": "day", "role": "operator"}
# Each page's route, and the selectors that are visible once its data has loaded.
LOADED_SELECTORS = {
    "": [".cards .gauge", ".annotated td"],
    "photo": [".dropzone"],
    "access": ["main table"],
    "lines/rig/alarms": ["td .primary", "td:text-is('pinpitch')"],
    "lines/rig/links/3": [".metrics", ".uplot", ".title .badge"],
    "lines/rig/work": ["text=Wear afterwards", "text=No work has been recorded"],
    "lines/rig/report": [".gauge", ".uplot", "td:has-text('Now')"],
    "lines/rig/acceptance": ["h1:has-text('Acceptance')"],
}


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    wear_pct = np.array([0.6] * 10 + [2.4] * 10 + [0.6] * 12)
    spacings = PITCH * (1 + 2 * (np.arange(LINK_COUNT) % 2) * wear_pct / 100)
    rig = Rig(spacings, marks=1, eccentricity=0.02, clearance=0.1)
    with serve_rig(rig, tmp_path_factory.mktemp("section")) as station:
        station.run_laps(3.3)
        station.service.post(f"{station.service.url}/api/v1/tokens", OPERATOR).raise_for_status()
        station.settle_plans()
        yield station


@pytest.fixture(scope="module")
def shared_page(browser, station):
    with station.open_page(browser, DESKTOP, "40[34]|503|ERR_FAILED") as page:
        yield page


@pytest.fixture
def page(shared_page):
    """One tab serves all tests, since every open tab polls."""
    shared_page.set_viewport_size(DESKTOP)
    yield shared_page
    shared_page.unroute_all(behavior="ignoreErrors")
    visit_route([shared_page], "photo")


def mock_lines(page, lines):
    page.route("**/lines", lambda route: route.fulfill(json={"items": lines}))


def get_top_px(locator):
    return locator.evaluate("element => element.getBoundingClientRect().top")


@pytest.mark.parametrize("route", LOADED_SELECTORS)
def test_page_fits_both_viewports_and_is_accessible(page, route):
    visit_route([page], route)
    for selector in LOADED_SELECTORS[route]:
        expect(page.locator(selector).first).to_be_visible()
    assert_fits_and_is_accessible(page)


def test_section_alarm_marks_the_worn_links_and_each_link_has_its_own_badge(station, page):
    worn = sorted(map(station.get_link_number, range(11, 20, 2)))
    visit_route([page], "lines/rig")
    expect(page.locator(".advice")).to_contain_text(re.compile(r"Replace links \d+ to \d+ now"))
    expect(page.locator(".chain-map button:has(.alarm) small")).to_have_text(list(map(str, worn)))
    for true_link, badge, text in (
        (15, "■ Replace now", r"10 pitches from link \d+ are.*Standing alarms.*■ Alarm"),
        (10, "Within limits", r"It comes out with links \d+ to \d+.*None on this link"),
        (20, "Within limits", r"It comes out with links \d+ to \d+.*None on this link"),
    ):
        visit_route([page], f"lines/rig/links/{station.get_link_number(true_link)}")
        expect(page.get_by_role("main")).to_contain_text(re.compile(text))
        expect(page.locator(".title .badge")).to_have_text([badge])


def test_blind_link_page_plots_no_new_reading_and_a_fault_keeps_every_cause(station, page):
    station.rig.covered = ProblemKind.DARK
    station.run_frames(12 * FPS, 0.0)
    station.rig.now_s += 5
    station.line.run_step()
    number = station.get_link_number(27)
    visit_route([page], f"lines/rig/links/{number}")
    expect(page.locator(".title .badge")).to_have_text(["? Not seen"])
    last_lap = station.service.get(f"links/{number}/history")["items"][0]
    lap_time = datetime.fromisoformat(last_lap["time"]).astimezone()
    expect(page.get_by_role("img", name="Length mm")).to_have_accessible_name(
        re.compile(f"{last_lap['pitch_mm']:.2f} at .*:{lap_time:%M:%S};")
    )

    visit_route([page], "lines/rig/alarms")
    row = page.get_by_role("row").filter(has_text=re.compile("Fault.*too dark"))
    expect(row).to_contain_text(re.compile("✕ Fault.*Earlier: the image is too dark"))
    second_cause = station.service.get_state()["fault"]
    assert "dark" not in second_cause
    station.rig.covered = None
    station.run_laps(1)
    expect(row).to_contain_text(f"The image is too dark; then {second_cause}Over")


def test_phone_keeps_the_banners_in_view_and_says_that_the_connection_is_lost(page):
    page.set_viewport_size(PHONE)
    visit_route([page], "lines/rig/report")
    expect(page.locator("td:has-text('Now')").first).to_be_visible()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.get_by_role("navigation")).not_to_be_in_viewport()
    expect(page.locator("#banners a")).to_be_in_viewport(ratio=1)
    page.route("**/lines", lambda route: route.abort())
    expect(page.get_by_text("Connection lost")).to_be_in_viewport(ratio=1)


def test_chart_keeps_updating_after_a_tap(station, page):
    page.set_viewport_size(PHONE)
    visit_route([page], "lines/rig")
    chart = page.get_by_role("img", name="Wear %")
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def tap_chart():
        """Returns whether the tap hit, since the page shifts while its other parts load."""
        point = page.locator(".u-over").evaluate("""area => {
            area.scrollIntoView({ block: "center" });
            const { x, y, height } = area.getBoundingClientRect();
            return { x: x + 10, y: y + height / 2 };
        }""")
        session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_timeout(500)  # or the next tap would be the second of a double tap
        return page.locator(".u-over:hover").count()

    wait_until(tap_chart)
    chart.evaluate("canvas => { canvas.className = 'outdated' }")
    station.run_laps(1)
    expect(page.locator("canvas.outdated")).to_have_count(0)
    expect(page.locator(".u-legend")).to_contain_text(re.compile(r"Wear %\d"))
    session.detach()


def test_shift_tab_keeps_the_focus_below_the_banners(page):
    page.set_viewport_size(DESKTOP | {"height": 400})
    visit_route([page], "lines/rig/alarms")
    expect(page.locator("td:text-is('pinpitch')").first).to_be_visible()
    first = page.get_by_role("button", name="Acknowledge").first
    page.get_by_role("button", name="Shelve").first.focus()
    # In the viewport, but under the banners.
    page.evaluate("top => scrollBy(0, top - 2)", get_top_px(first))
    assert get_top_px(first) < 10
    page.keyboard.press("Shift+Tab")
    expect(first).to_be_focused()
    banners = page.locator("#banners").bounding_box()
    assert banners["height"] > 30
    assert get_top_px(first) >= banners["y"] + banners["height"]


def test_plant_page_sorts_by_urgency_and_a_report_prints_only_its_own_banners(station, page):
    line = station.service.get_state()
    sheet = station.service.get("work-sheet")
    unidentified = line | {"identity": line["identity"] | {"reason": "the chain was covered"}}
    others = [line | {"id": state, "state": state} for state in ("ok", "warning", "fault")]
    mock_lines(page, [*others, unidentified])
    unplaced = {"unplaced": ["the joint at an unidentified link is 4.0 % long"], "pieces": []}
    page.route("**/work-sheet", lambda route: route.fulfill(json=sheet | unplaced))
    page.route("**/replacements", lambda route: route.fulfill(json={"items": []}))
    visit_route([page], "")
    expect(page.get_by_role("heading", level=2)).to_have_text(["rig", "fault", "warning", "ok"])
    visit_route([page], "lines/rig/report")
    main = page.get_by_role("main")
    expect(main).to_contain_text(re.compile("Not on this list.*not identified now"))
    expect(page.get_by_text("None among")).to_be_hidden()
    banners = page.locator("#banners a:visible")
    expect(banners).to_contain_text(["rig:", "ok:", "warning:", "and 1 more line"])
    page.emulate_media(media="print")
    expect(banners).to_have_text([re.compile("rig: Replace links")])


def test_failed_requests_of_buttons_and_tables_are_displayed(page):
    def reject_request(route):
        route.fulfill(status=503, json={"detail": "the database is locked"})

    visit_route([page], "lines/rig/alarms")
    page.route(re.compile("picture.jpg|format=csv"), reject_request)
    for name in "Picture", "Download CSV":
        page.get_by_role("button", name=name).first.click()
        expect(page.get_by_role("alert")).to_contain_text(f"{name}: the database is locked")
        click_button(page, "Dismiss")
    page.route("**/audit?*", reject_request)
    expect(page.locator("#banners")).to_contain_text("Part of this page is not current")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#banners")).not_to_contain_text("not current")


def test_messages_are_worded_for_one_link_an_operator_and_a_timeout(station, page):
    visit_route([page], "lines/rig/links/1")
    expect(page.get_by_text("1 link from link 0")).to_be_visible()

    service = station.service
    token = service.post(f"{service.url}/api/v1/tokens", OPERATOR | {"name": "night"}).json()
    headers = {"Authorization": f"Bearer {token['token']}"}
    refusal = service.http.post("settings/reload", headers=headers).json()["detail"]
    assert "admin" in refusal
    assert "a operator" not in refusal

    # The event stream stands in for a response whose body stalls until the request's timeout.
    page.route(
        "**/*format=csv*", lambda route: route.continue_(url=f"{service.http.base_url}events")
    )
    page.evaluate("""() => {
        const createTimeout = AbortSignal.timeout.bind(AbortSignal);
        let controller = new AbortController();
        AbortSignal.timeout = (ms) => AbortSignal.any([createTimeout(ms), controller.signal]);
        window.expireRequests = () => {
            controller.abort(new DOMException("signal timed out", "TimeoutError"));
            controller = new AbortController();
        };
    }""")
    with page.expect_response(re.compile("format=csv|/events")):
        click_button(page, "Download CSV")
    page.evaluate("expireRequests()")
    expect(page.get_by_role("alert")).to_contain_text("Download CSV: The service does not answer.")
    click_button(page, "Dismiss")


def test_inch_line_shows_no_millimetres(station, page):
    station.change_table("chain", units="inch")
    for route, text in (
        ("report", "pitch 3.937 in"),
        ("links/3", "Length"),
        ("work", " ft"),
        ("settings", "Pitch (in)"),
    ):
        visit_route([page], f"lines/rig/{route}")
        main = page.get_by_role("main")
        expect(main).to_contain_text(text)
        expect(main).not_to_contain_text(re.compile(r"(\d\s|\()(mm|m|km)\b"))
