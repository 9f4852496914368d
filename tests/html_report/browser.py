"""Fixtures that open a page in the system's Chromium, and fail on a console error or a request."""

import shutil

import pytest

FLAGS = (
    *("--disable-gpu", "--disable-3d-apis", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def settle(page):
    """Wait until what is drawn on the next frame has been."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


# Not for the whole session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not chromium():
        pytest.skip("no Chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium(), args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """visit(html or path, **context options) gives a page that has been drawn."""
    faults, contexts = [], []

    def open_page(source, *, ready="body[data-ready]", **options):
        path = source
        if isinstance(source, str):
            path = tmp_path / f"page{len(contexts)}.html"
            path.write_text(source, encoding="utf-8")
        contexts.append(browser.new_context(**{"viewport": {"width": 1400, "height": 1000}} | options))
        page = contexts[-1].new_page()
        page.on("console", lambda line: line.type in ("error", "warning") and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append("a dialog opened"), dialog.dismiss()))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector(ready, state="attached")
        page.set_default_timeout(10_000)
        return page

    yield open_page
    for context in contexts:
        settle(context.pages[0])
        context.close()
    assert faults == []
