"""A real browser that has no network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("Chromium is not on the PATH")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page. Any request, dialog, error or refusal by the page's own policy fails the test."""
    context, events = browser.new_context(offline=True, viewport={"width": 1200, "height": 900}), []
    context.grant_permissions(["clipboard-read", "clipboard-write"])

    def show(report, **more):
        report.to_html(file := tmp_path / "audit.html", **more)
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        page.on("request", lambda sent: sent.url == file.as_uri() or events.append(sent))
        page.goto(file.as_uri())
        return page

    yield show
    context.close()
    assert not events
