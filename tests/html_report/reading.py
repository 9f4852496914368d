"""How the tests read a report and point at it."""

from tests.html_report.browser import settle

PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
CLIPPED = """[...document.querySelectorAll("html, .masthead, .card, .scroll, th, td, button")]
    .filter(it => it.clientWidth && it.scrollWidth > it.clientWidth + 1)
    .map(it => it.outerHTML.slice(0, 90))"""


def facts(page):
    """What the panel says of the selected op: the lines of each fact."""
    settle(page)
    found = page.locator("#inspector dd").evaluate_all(
        "all => all.map(dd => [dd.dataset.fact, dd.innerText])"
    )
    return {label: text.splitlines() for label, text in found}


def selected(page):
    return page.text_content("#inspector h2")


def rows(page):
    settle(page)
    return page.locator("#tree-rows .label").all_text_contents()


def span(page, plot="time-axes"):
    """In the unit of the axis."""
    settle(page)
    return page.evaluate("id => document.getElementById(id).layout.xaxis.range", plot)


def point(page, share, band="left"):
    """On the timeline, at a share of its width."""
    page.locator("#tracks").scroll_into_view_if_needed()
    bars = page.locator("#bars").bounding_box()
    label = page.locator("#time-axes .ytick text").get_by_text(band, exact=True).last.bounding_box()
    return bars["x"] + share * bars["width"], label["y"] + label["height"] / 2


def pause(page):
    """Or Plotly takes the next click for the end of a double one."""
    page.wait_for_timeout(350)


def cells(page, table):
    """The words of each row of a table that is in sight."""
    settle(page)
    return page.locator(f"{table} tbody tr:visible").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()).filter(Boolean))"
    )


def swipe(page, start, across, down):
    """With a finger, for which Playwright has no call of its own."""
    session = page.context.new_cdp_session(page)
    for kind, share in [("Start", 0), *(("Move", step / 4) for step in (1, 2, 3, 4))]:
        finger = {"x": start[0] + share * across, "y": start[1] + share * down}
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": [finger]})
    page.wait_for_timeout(150)  # a finger that has stopped flings nothing
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    settle(page)


def middle(locator):
    """Of an element, once it is in the middle of the window."""
    locator.evaluate("it => it.scrollIntoView({block: 'center'})")
    settle(locator.page)
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
