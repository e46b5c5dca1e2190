"""What a user types, mistypes and confirms, on a line that runs only when a test lets it.

Each test continues from the previous test's state.
"""

import re

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from service.config.line import load_line
from tests.support.browser import (
    DESKTOP,
    click_button,
    count_pdf_pages,
    open_dashboard,
    sign_in,
    submit_token,
)
from tests.support.editable_rig import LINK_COUNT, cover_lens, create_editable_rig, measure_chain
from tests.support.local_dashboard import serve_rig
from tests.support.serving import AUTH

FRAME_JPEG = cv2.imencode(".jpg", np.full((64, 64), 110, np.uint8))[1].tobytes()


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    directory = tmp_path_factory.mktemp("line")
    with serve_rig(create_editable_rig(directory), directory) as station:
        station.run_laps(2)
        yield station


@pytest.fixture(scope="module")
def page(browser, station):
    with open_dashboard(browser, station.service, DESKTOP, "40[0139]|422") as page:
        page.route("**/frame.jpg*", lambda route: route.fulfill(body=FRAME_JPEG))
        yield page


def visit_route(page, route):
    page.evaluate("route => { location.hash = `#/${route}` }", route)


def fill_fields(parent, values):
    """Types like a user, since that is when a number input loses a comma."""
    for label, value in values.items():
        field = parent.get_by_label(label, exact=True)
        field.clear()
        field.press_sequentially(str(value))


def confirm_dialog(page, button_name, pattern):
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(pattern))
    click_button(dialog, button_name)
    expect(dialog).to_be_hidden()


def expect_field_error(page, text, *labels):
    expect(page.locator(".field-error")).to_have_text(f"✕ {text}")
    expect(page.locator("[aria-invalid]")).to_have_count(len(labels))
    for label in labels:
        expect(page.get_by_label(label, exact=True)).to_have_accessible_description(f"✕ {text}")
    expect(page.get_by_label(labels[0], exact=True)).to_be_focused()


def open_settings(page):
    visit_route(page, "lines/rig/settings")
    expect(page.get_by_label("Hold (s)")).to_have_value("0.2")


def find_step(page, title):
    return page.get_by_role("heading", name=title)


def revoke_signed_in_token(page, service, name):
    sign_out_button = page.get_by_role("button", name=f"Sign out {name}")
    expect(sign_out_button).to_be_visible()
    service.http.delete(f"{service.url}/api/v1/tokens/{name}", headers=AUTH).raise_for_status()
    expect(sign_out_button).to_be_hidden()
    expect(page.get_by_text("until you sign in")).to_be_visible()


def get_saved_file(station):
    return load_line(station.line.config.path).file


def test_settings_take_a_decimal_comma_and_mark_a_refused_field(page, station):
    label = "Wear alarm (%)"
    open_settings(page)
    for value, text, *labels in (
        ("200", f"“{label}” must be at most 10.", label),
        ("2,5x", f"“{label}” must be a number.", label),
        ("2,500", f"“{label}” is ambiguous: write 2.500 or 2500.", label),
        ("1", f"“Wear warning (%)” must not be above “{label}”.", "Wear warning (%)", label),
    ):
        fill_fields(page, {label: value})
        click_button(page, "Save")
        expect_field_error(page, text, *labels)
        expect(page.get_by_role("main")).not_to_contain_text(re.compile("toml|_pct"))
    assert get_saved_file(station).limits.alarm_pct == 2
    fill_fields(page, {label: "2,5"})
    click_button(page, "Save")
    expect(page.get_by_text("Wear alarm: 2 % → 2.5 %")).to_be_visible()
    expect(page.locator("[aria-invalid]")).to_have_count(0)
    assert get_saved_file(station).limits.alarm_pct == 2.5


def test_a_setting_that_discards_something_or_has_no_effect_says_so(page, station):
    fill_fields(page, {"Links": 24})
    click_button(page, "Save")
    confirm_dialog(page, "Cancel", "Links: 20 → 24.*histories of the 20 links are set aside")
    assert get_saved_file(station).chain.links == LINK_COUNT
    fill_fields(page, {"Links": 20, "Wear alarm (%)": 3, "Teeth of the largest sprocket": 100})
    click_button(page, "Save")
    expect(page.get_by_text("The drive tolerates less: Wear alarm 2 %")).to_be_visible()


def test_work_forms_refuse_blanks_and_step_5_waits_for_a_reading(page, station):
    visit_route(page, "lines/rig/setup")
    expect(page.get_by_text("No work has been recorded")).to_be_visible()
    assert station.service.get_state()["checked"]
    with page.expect_response("**/setup"):
        station.run_laps(1)
    expect(find_step(page, "5. Baseline")).to_contain_text("To do")
    page.get_by_label("Work").select_option("replaced")
    click_button(page, "Record")
    expect(page.get_by_label("Number of links")).to_be_focused()
    assert station.service.post("maintenance", {"kind": "replaced"}).status_code == 409
    fill_fields(page, {"First link": 20, "Number of links": 3})
    click_button(page, "Record")
    expect_field_error(page, "The chain has 20 links, numbered 0 to 19.", "First link")
    fill_fields(page, {"First link": 19, "New links, if not as many": 1})
    click_button(page, "Record")
    confirm_dialog(page, "Cancel", "links 19 to 1 end.*1 new link will.*18 links instead of 20")
    assert station.service.get("maintenance")["items"] == []

    page.get_by_label("Work").select_option("caliper")
    length = str(measure_chain(station.rig)["mm"]).replace(".", ",")
    fill_fields(page, {"First link": "", "Pitches": LINK_COUNT, "Length (mm)": length})
    click_button(page, "Record")
    expect(find_step(page, "5. Baseline")).to_contain_text("Done")


def test_pointing_out_can_be_cancelled_and_ends_when_the_chain_moves(page, station):
    image = page.get_by_alt_text("newest frame")

    def start_picking():
        station.run_frames(10, 0.0)
        distance_m = station.service.get_state()["distance_m"]
        for _ in range(
            3
        ):  # the first may have been sent before the stop, and the last ends the second
            page.wait_for_event("request", lambda request: request.url.endswith("/lines"))
        click_button(page, "Point it out")
        expect(page.get_by_text("Now click the painted link")).to_be_visible()
        return distance_m

    start_picking()
    page.keyboard.press("Escape")
    expect(page.get_by_text("Cancelled: nothing has changed")).to_be_visible()
    image.dispatch_event("click")

    distance_m = start_picking()
    station.run_frames(5, 0.39)
    station.run_frames(10, 0.0)
    expect(page.get_by_text("The chain has moved")).to_be_visible()
    image.dispatch_event("click")
    late_click = station.service.post("mark", {"x": 5, "y": 5, "distance_m": distance_m})
    assert (late_click.status_code, "has moved" in late_click.text) == (409, True)
    assert station.service.list_audit_entries("marked") == []

    start_picking()
    image.dispatch_event("click", {"clientX": 2000, "clientY": 2000})
    expect(find_step(page, "4. Painted link")).to_contain_text("Done")


def test_acceptance_takes_corrections_and_each_answer_for_its_own_event(page, station):
    def find_check(name):
        return page.get_by_role("row", name=name)

    def record_reading(error_pct):
        reading = measure_chain(station.rig, error_pct)
        fill_fields(page, {"Pitches": reading["pitches"], "Length (mm)": reading["mm"]})
        click_button(page, "Record the reading")
        expect(find_check(f"{reading['mm']:.2f}")).to_contain_text("Failed")

    visit_route(page, "lines/rig/acceptance")
    fill_fields(page, {"Laps": 3})
    click_button(page, "Begin a new run")
    expect(page.get_by_text("0 of 3 laps").first).to_be_visible()
    station.run_laps(3.2)
    record_reading(0.99)
    record_reading(-1.01)
    expect(find_check("Bias against")).to_contain_text(re.compile("Failed.*largest of 2"))
    expect(find_check("Cgk")).to_contain_text("Failed")
    page.get_by_role("button", name="Withdraw").first.click()
    confirm_dialog(page, "Withdraw", "no longer counts")
    expect(page.get_by_role("button", name="Correct")).to_have_count(1)
    click_button(page, "Correct")
    dialog = page.get_by_role("dialog")
    fill_fields(dialog, {"Length (mm)": 201.6})
    click_button(dialog, "Correct")
    expect(dialog.locator(".field-error")).to_contain_text("201.6 mm is not 20 pitches")
    assert len(station.service.get("acceptance")["calipers"]) == 1
    fill_fields(dialog, {"Length (mm)": measure_chain(station.rig)["mm"]})
    confirm_dialog(page, "Correct", "lists it as withdrawn")
    expect(find_check("Cgk")).to_contain_text("Passed")
    expect(find_check("Withdrawn")).to_have_count(2)

    questions = page.get_by_role("group", name="stop the line")
    cover_lens(station)
    click_button(questions, "No")
    expect(find_check("Blind test")).to_contain_text("Failed")
    click_button(questions, "Take the answer back")
    expect(find_check("Blind test")).to_contain_text("Open")
    cover_lens(station)  # nobody sees this one, and it ends before the answer
    expect(questions).to_have_count(2)
    click_button(questions.first, "Yes")
    expect(find_check("Blind test")).to_contain_text(
        re.compile("Passed.*Yes, says admin .corrected")
    )
    expect(questions.last.get_by_role("button", name="Yes")).to_be_visible()
    (blind,) = (c for c in station.service.get("acceptance")["checks"] if c["name"] == "blind")
    assert [event["passed"] for event in blind["events"]] == [None, True]

    click_button(page, "Finish the run")
    confirm_dialog(page, "Cancel", "stored as failed.*Forced bits: not done")
    station.service.post("test", {"step_s": 0.1}).raise_for_status()
    station.run_frames(35, 0.0)
    click_button(page.get_by_role("group", name="each bit"), "Yes")
    expect(find_check("Forced bits")).to_contain_text("Passed")


def test_inch_line_shows_and_takes_inches_and_the_run_stays_valid(page, station):
    open_settings(page)
    page.get_by_label("Units shown").select_option("inch")
    click_button(page, "Save")
    expect(page.get_by_label("Pitch (in)")).to_have_value("3.937")
    fill_fields(page, {"To the repair bay (in)": "40,5"})
    click_button(page, "Save")
    expect(page.get_by_text("To the repair bay: not set → 40.5 in")).to_be_visible()
    expect(page.get_by_label("Top speed (ft/min)")).to_have_value("78.7402")
    expect(page.get_by_role("main")).not_to_contain_text(re.compile(r"\bmm\b"))
    file = get_saved_file(station)
    assert (file.bay.distance_mm, file.chain.pitch_mm) == (1028.7, 100)

    visit_route(page, "lines/rig/acceptance")
    click_button(page, "Finish the run")
    confirm_dialog(page, "Finish", "stored as passed")
    expect(page.get_by_text("Accepted by")).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text(re.compile(r"\bmm\b|_pct"))
    assert count_pdf_pages(page) == 1


def test_reports_are_kept_and_a_changed_limit_outdates_one(page, station):
    title = page.locator(".title")
    click_button(page, "Begin a new run")
    confirm_dialog(page, "Begin", "keeps its report")
    expect(title).to_contain_text("Not finished")
    click_button(page, "Begin a new run")
    confirm_dialog(page, "Cancel", "ends unfinished")
    page.get_by_role("link", name="Open", exact=True).click()
    expect(title).to_contain_text("✓ Passed")
    report_url = page.url
    visit_route(page, "lines/rig/setup")
    expect(find_step(page, "6. Acceptance")).to_contain_text("Done")

    open_settings(page)
    fill_fields(page, {"One joint (%)": 4})
    click_button(page, "Save")
    confirm_dialog(page, "Save", "becomes void.*report becomes outdated")
    page.goto(report_url)
    expect(title).to_contain_text("Outdated")
    expect(page.get_by_text("One joint: 3 % → 4 %")).to_be_visible()
    expect(page.get_by_text("Accepted by")).to_be_hidden()
    visit_route(page, "lines/rig/setup")
    expect(page.get_by_text("The line has changed since it passed")).to_be_visible()
    expect(find_step(page, "6. Acceptance")).to_contain_text("To do")


def test_new_tokens_stay_until_sign_out_and_a_viewer_keeps_the_comment(page, station):
    service = station.service
    station.rig.spacings[13] += 9
    station.run_laps(3)
    visit_route(page, "access")
    for name, role in ("jörg", "operator"), ("guest", "viewer"), ("guest", "admin"):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Role").select_option(role)
        click_button(page, "Make the token")
        expect(page.get_by_role("row", name=name)).to_be_visible()
    expect(page.locator("output.error")).to_be_visible()
    operator, viewer = (field.input_value() for field in page.get_by_label("Copy it now").all())
    click_button(page, "Sign out admin")
    expect(page.get_by_label("Copy it now")).to_have_count(0)
    click_button(page, "Sign in")
    submit_token(page, viewer)
    expect(page.get_by_text("needs the role admin")).to_be_visible()

    visit_route(page, "lines/rig/alarms")
    expect(row := page.get_by_role("row", name="The joint at").first).to_contain_text("Not ack")
    click_button(row, "Acknowledge")
    page.get_by_label("Comment").fill("seen at link 13")
    page.get_by_label("Comment").press("Enter")
    expect(page.get_by_text("nothing that you typed is lost")).to_be_visible()
    submit_token(page, operator)
    expect(page.get_by_text("jörg: seen at link 13")).to_be_visible()

    # The session ends from outside, so the page is not rebuilt when the admin signs in.
    visit_route(page, "access")
    expect(page.get_by_text("needs the role admin")).to_be_visible()
    revoke_signed_in_token(page, service, "jörg")
    sign_in(page)
    expect(page.get_by_role("row", name="jörg")).to_contain_text("Revoked")
    click_button(page, "Revoke")
    confirm_dialog(page, "Revoke", "loses access at once")
    headers = {"Authorization": f"Bearer {viewer}"}
    assert service.http.get(f"{service.url}/api/v1/me", headers=headers).status_code == 401


def test_board_photos_load_once_an_admin_signs_in_on_the_page(page, station):
    service = station.service
    (directory := station.line.data_directory / "boards/rig/photos").mkdir(parents=True)
    cv2.imwrite(directory / "tilted.png", np.zeros((8, 8), np.uint8))
    response = service.post(f"{service.url}/api/v1/tokens", {"name": "fitter", "role": "operator"})
    click_button(page, "Sign out admin")
    click_button(page, "Sign in")
    submit_token(page, response.json()["token"])
    expect(page.get_by_role("button", name="Sign out fitter")).to_be_visible()
    with page.expect_response("**/calibration/photos"):
        visit_route(page, "lines/rig/setup")
    revoke_signed_in_token(page, service, "fitter")
    sign_in(page)
    expect(page.get_by_role("button", name="Remove tilted")).to_be_visible()


def test_new_chain_says_what_is_lost(page, station):
    visit_route(page, "lines/rig/work")
    page.get_by_label("Work").select_option("new_chain")
    click_button(page, "Record")
    losses = "trend and forecast.*all 20 links end.*alarm ends: the joint at.*Link 0 is forgotten"
    confirm_dialog(page, "Record", f"{losses}.*caliper readings end")
    state = station.service.get_state()
    assert (state["identity"]["origin"], state["run_h"]) == ("count", 0)
    assert not station.list_alarms("joint_wear")
    assert not station.service.get("setup")["scale_checked"]
