"""The page of a sweep, driven as a reader would."""

import forerun
from forerun import Cluster
from forerun.units import format_count, format_time
from tests.html_report.browser import settle
from tests.html_report.results import device
from tests.sweeping.models import stack

NASTY = "</script><b>%{x}"


def lines(page, plot="rate-plot"):
    settle(page)
    return page.evaluate("id => document.getElementById(id).data", plot)


def test_every_point_is_drawn_and_can_be_filtered(visit):
    fast = device(NASTY, flops={"float32": 1e10}, bandwidth=2e10, memory=60_000)
    targets = [Cluster([device("slow")]), Cluster([fast])]
    sweep = forerun.sweep(stack(shape=("batch", "<i>")), targets, dims={"batch": [16, 1, 2], "<i>": [1, 8]})
    page = visit(sweep.to_html())
    for plot, key in (("rate-plot", "samples_per_second"), ("memory-plot", "peak_bytes")):
        drawn = [pair for line in lines(page, plot) for pair in zip(line["x"], line["y"], strict=True)]
        assert sorted(drawn) == sorted((row["latency_ns"], row[key]) for row in sweep.rows)
    assert len({(line["line"]["color"], line["line"]["dash"]) for line in lines(page)}) == 4
    assert all(line["x"] == sorted(line["x"]) for line in lines(page))
    assert [symbol for line in lines(page) for symbol in line["marker"]["symbol"]].count("x") == 1

    fitting = [row for row in sweep.rows if row["fits"]]
    assert page.locator("#leaders .big").all_text_contents()[:2] == [
        format_time(min(row["latency_ns"] for row in fitting)),
        f"{format_count(max(row['samples_per_second'] for row in fitting))} samples/s",
    ]
    assert page.locator("#leaders .range").first.inner_text() == f"{NASTY}, batch 1, <i> 1"
    page.locator("#rate-plot .point").first.hover(force=True)
    assert page.inner_text("#tip b") == "slow, batch 1, <i> 1"
    assert page.locator("main b, #tip b *, th i").count() == 0

    page.get_by_label(NASTY).focus()
    page.keyboard.press("Space")
    assert len(lines(page)) == 2 and page.inner_text("#row-count") == "6 of 12"
    assert page.locator("#leaders .range").first.inner_text() == "slow, batch 1, <i> 1"
    labels = [text for line in lines(page) for text in line["text"]]
    assert page.locator("#rate-plot .textpoint text").all_text_contents() == labels
    page.get_by_label("slow").uncheck()
    assert not page.is_visible("#rate-plot") and not page.is_visible("#leaders")
    page.get_by_label(NASTY).check()
    page.check("#only-best")
    assert page.locator("#rows tr").count() == sum(row["device"] == NASTY for row in sweep.best) > 0
    assert page.locator("#rate-plot .point").count() == 6


def test_one_point_fits_a_phone(visit):
    sweep = forerun.sweep(stack(shape=(1, 2)), Cluster([device()]))
    page = visit(sweep.to_html(), viewport={"width": 380, "height": 800})
    assert page.locator("#rate-plot .point").count() == 1 and page.locator("#rate-plot .xtick").count() > 0
    assert page.locator("#rows tr").bounding_box()["height"] < 40
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
