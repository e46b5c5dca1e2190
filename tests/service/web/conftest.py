import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import CHROMIUM_FLAGS
from tests.support.serving import find_tool


# Not the session's scope: Playwright's event loop would break asyncio.run in other packages' tests.
@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_tool("chromium"), args=CHROMIUM_FLAGS)
