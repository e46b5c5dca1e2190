"""Drives the dashboard in Chromium."""

import re
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.serving import TOKEN, wait_until

TIMEOUT_S = 180  # only a failing test waits this long
FRAME_SIZE_PX = 1024  # of the test cameras
DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 390, "height": 844}
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_SIGN_IN_SCRIPT = f"""
    if (location.protocol.startsWith("http"))
        Object.assign(sessionStorage, {{ token: "{TOKEN}", name: "admin" }});
"""

expect.set_options(timeout=1000 * TIMEOUT_S)


@contextmanager
def open_dashboard(browser, service, viewport=DESKTOP, allowed_errors="none", url=None):
    """Yields a page. On exit, asserts that it requested no other host and logged no error.

    The regular expression `allowed_errors` matches the HTTP statuses and network errors that the
    test provokes. Each tab is signed in with TOKEN, unless the `url` to open is given.
    """
    with browser.new_context(viewport=viewport) as context:
        if url is None:
            context.add_init_script(_SIGN_IN_SCRIPT)
        page = context.new_page()
        errors = []
        urls = []
        page.set_default_timeout(1000 * TIMEOUT_S)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(url or service.url)
        yield page
        allowed = re.compile(f"status of ({allowed_errors})|({allowed_errors})$")
        assert [error for error in errors if not allowed.search(error)] == []
        assert [url for url in urls if not url.startswith((service.url, "data:"))] == []


def submit_token(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def sign_in(page):
    if not page.evaluate("sessionStorage.token"):
        click_button(page, "Sign in")
        submit_token(page, TOKEN)
    expect(page.get_by_role("button", name="Sign out admin")).to_be_visible()


def click_button(parent, name):
    """Clicks the button with exactly this `name` in `parent`, a page or a locator."""
    parent.get_by_role("button", name=name, exact=True).click()


def open_tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def visit_route(pages, route):
    """Navigates each page to `route`, and returns `pages` once they have rendered it."""
    script = """route => new Promise((resolve) => {
        if (location.hash === `#/${route}`) return resolve();
        addEventListener("hashchange", () => resolve(), { once: true });
        location.hash = `#/${route}`;
    })"""
    for page in pages:
        page.emulate_media(media="screen")
        page.evaluate(script, route)
    return pages


def assert_fits_and_is_accessible(page):
    """Checks the loaded page at the sizes of a desktop and a phone."""
    original_size = page.viewport_size
    for size in DESKTOP, PHONE:
        page.set_viewport_size(size)
        # A chart is resized only after the next layout.
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
        assert page.get_by_role("navigation").bounding_box()["height"] < 100
        serious_violations = [
            (violation["id"], violation["nodes"][0]["html"])
            for violation in Axe().run(page).response["violations"]
            if violation["impact"] in ("serious", "critical")
        ]
        assert serious_violations == []
    page.set_viewport_size(original_size)


def click_frame_pixel(page, x, y):
    """Clicks the live image at (x, y), in pixels of the camera's frame."""
    image = page.get_by_alt_text("newest frame")
    expect(image).to_be_visible()
    scale = image.bounding_box()["width"] / FRAME_SIZE_PX
    image.click(position={"x": scale * x, "y": scale * y})


def count_pdf_pages(page):
    return len(re.findall(rb"/Type /Page\b", page.pdf()))


def wait_for_joint_alarm(service):
    """Returns the first active joint_wear alarm that names a link."""

    def list_located_alarms():
        alarms = service.list_alarms(kind="joint_wear", active=True)
        return [alarm for alarm in alarms if alarm["link"] is not None]

    return wait_until(list_located_alarms, TIMEOUT_S)[0]
