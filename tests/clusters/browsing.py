"""Fixtures that open reports in a real browser."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report offline, in a new tab. Any error, alert or request for another file than a picture fails the test.

    The tabs of one `profile` share their storage. A page's `warnings` count the times that it asked not to be left.
    """
    profiles = {}
    faults = []

    def check_request(sent):
        is_picture = sent.resource_type == "image" and sent.url.startswith(("blob:", "file:"))
        if not is_picture and not sent.is_navigation_request():
            faults.append(sent)

    def open_tab(folder, profile="default", script="", **options):
        def answer(dialog):
            (page.warnings if dialog.type == "beforeunload" else faults).append(dialog)
            dialog.accept()

        if profile not in profiles:
            profiles[profile] = browser.new_context(offline=True, reduced_motion="reduce", **options)
        page = profiles[profile].new_page()
        page.warnings = []
        page.set_default_timeout(120_000)
        for event in ("pageerror", "console"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("dialog", answer)
        page.on("request", check_request)
        if script:
            page.add_init_script(script)
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_tab
    for context in profiles.values():
        context.close()
    assert not faults
