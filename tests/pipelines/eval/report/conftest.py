import shutil

import pytest

DISABLED_FEATURES = "gpu", "quic", "background-networking", "component-update", "sync"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[f"--disable-{feature}" for feature in DISABLED_FEATURES]
        )


@pytest.fixture
def open_page(browser):
    """Opens a file at 1024 x 768. The page must log no error and request no other resource."""
    page = browser.new_page(offline=True, viewport={"width": 1024, "height": 768})
    problems = []
    allowed_prefixes = ["blob:", "data:"]
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(tuple(allowed_prefixes)) or problems.append(request.url),
    )

    def open_file(path, fragment=""):
        allowed_prefixes.append(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield open_file
    page.close()
    assert not problems
