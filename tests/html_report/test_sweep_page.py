"""The page of a sweep, driven as a reader would."""

from dataclasses import replace
from math import dist

import numpy as np

import forerun
from forerun import Cluster
from forerun.report.sweeps import notes
from forerun.results.sweep import best_trade_offs
from forerun.units import format_count, format_time
from tests.html_report.browser import settle
from tests.html_report.reading import cells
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
    assert set(page.locator("#rate-plot .annotation").all_text_contents()) == {"1", "2", "16"}
    page.get_by_label("slow").uncheck()
    settle(page)
    assert not page.is_visible("#rate-plot") and not page.is_visible("#leaders")
    page.get_by_label(NASTY).check()
    page.check("#only-best")
    settle(page)
    assert page.locator("#rows tr").count() == sum(row["device"] == NASTY for row in sweep.best) > 0
    assert page.locator("#rate-plot .point").count() == 6


def test_one_point_fits_a_phone(visit):
    sweep = forerun.sweep(stack(shape=(1, 2)), Cluster([device()]))
    page = visit(sweep.to_html(), viewport={"width": 380, "height": 800})
    assert page.locator("#rate-plot .point").count() == 1 and page.locator("#rate-plot .xtick").count() > 0
    assert page.locator("#rows tr").bounding_box()["height"] < 50  # the device, with "best" under it
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def chips(count):
    """Later ones have more bandwidth and take longer to launch an op."""
    rates = np.random.default_rng(0).uniform(1e9, 2e10, count)
    return [
        Cluster([device(f"chip{at}", flops={"float32": rate}, bandwidth=1e9 * (at + 1), launch_ns=900 * at)])
        for at, rate in enumerate(rates.tolist())
    ]


def best_of(rows):
    rows = [row for row in rows if row["fits"]]
    costs = [(row["latency_ns"], 1 / row["samples_per_second"], row["peak_bytes"]) for row in rows]
    return [[rows[index]["device"], str(rows[index]["batch"])] for index in best_trade_offs(costs)]


def test_the_best_are_those_of_the_points_that_are_left(visit):
    sweep = forerun.sweep(stack(shape=("batch", 2)), chips(10), dims={"batch": [1, 4, 16, 64]})
    page, rows = visit(sweep.to_html()), sweep.rows
    assert len({line["line"]["color"] for line in lines(page)}) == 10

    page.check("#only-best")
    assert [row[:2] for row in cells(page, ".rows")] == best_of(rows)
    for winner in {row["device"] for row in sweep.best}:
        page.get_by_label(winner).uncheck()
        rows = [row for row in rows if row["device"] != winner]
    assert [row[:2] for row in cells(page, ".rows")] == best_of(rows) != []
    limit_ns = sorted(row["latency_ns"] for row in rows)[12] + 1
    page.fill("#limit-latency_ns", str(limit_ns / 1e6))
    rows = [row for row in rows if row["latency_ns"] <= limit_ns]
    assert [row[:2] for row in cells(page, ".rows")] == best_of(rows)

    page.uncheck("#only-best")
    for sign in (1, -1):
        page.get_by_role("button", name="latency").click()
        in_order = sorted(sign * row["latency_ns"] for row in rows)
        assert [row[2] for row in cells(page, ".rows")] == [format_time(abs(time)) for time in in_order]


def test_a_label_stands_by_its_own_point_or_has_a_line_to_it(visit):
    page = visit(forerun.sweep(stack(shape=(1, 2)), chips(10)).to_html())
    boxes = "all => all.map(it => [it.textContent, it.getBoundingClientRect().toJSON()])"
    dots = [box for _, box in page.locator("#rate-plot .point").evaluate_all(boxes)]
    centres = [(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2) for dot in dots]
    beside = page.locator("#rate-plot .annotation:not(:has(.annotation-arrow-g)) text").evaluate_all(boxes)
    assert beside and page.locator("#rate-plot .annotation").count() == 10
    for name, box in beside:
        gaps = [
            dist((x, y), (np.clip(x, box["left"], box["right"]), np.clip(y, box["top"], box["bottom"])))
            for x, y in centres
        ]
        assert name == f"chip{np.argmin(gaps)}"


def test_the_best_are_listed_however_many_rows_there_are(visit):
    sweep = forerun.sweep(stack(shape=(1, 2)), Cluster([device()]))
    (best,) = sweep.rows
    slow = best | {"latency_ns": 2 * best["latency_ns"], "best": False}
    rows = [slow | {"device": f"slow{index % 30}"} for index in range(2600)]
    page = visit(replace(sweep, rows=[*rows, best]).to_html())
    assert page.locator("#rows tr").count() == 2001 and page.inner_text("#rows th >> nth=-1") == "chip"
    assert page.inner_text("#leaders .range >> nth=0") == "chip"


def test_a_guess_is_marked_in_the_headline_and_a_row_has_its_range(visit):
    sweep = forerun.sweep(stack(shape=(1, 2)), "t4")
    (row,) = sweep.rows
    page = visit(replace(sweep, rows=[row | {"inaccurate": True}]).to_html())
    assert [text[0] == "~" for text in page.locator("#leaders .big").all_text_contents()] == [
        True,
        True,
        False,
    ]
    assert cells(page, ".rows")[0][2] == " to ".join(map(format_time, row["latency_range_ns"]))


def test_notes_that_differ_only_in_their_figures_are_counted_together():
    sweep = forerun.sweep(stack(shape=(1, 2)), Cluster([device()]))
    waits = ["it waits for 900 us", "it waits for 1.2 ms", "it waits for 1.2 ms"]
    others = [f"it is priced as an {name}" for name in ("a10", "a30", "a40", "l4", "a100-40gb", "a100-80gb")]
    rows = [sweep.rows[0] | {"notes": [note]} for note in waits + others]
    assert list(notes(replace(sweep, rows=rows))) == [
        "it waits for 900 us (the first of 3 points with such a note)",
        *(f"{note} (1 point)" for note in others),
    ]
