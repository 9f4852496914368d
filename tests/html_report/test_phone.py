"""The pages at 375 pixels, under a finger."""

import pytest

import forerun
from forerun import Cluster, Link
from tests.html_report.browser import settle
from tests.html_report.reading import CLIPPED, PHONE, middle, pause, point, selected, span, swipe
from tests.html_report.results import device
from tests.samples import task, task_workload
from tests.sweeping.models import stack


def test_a_tap_selects_and_a_swipe_scrolls(visit, prediction):
    page = visit(prediction.to_html(), **PHONE)
    whole = span(page)
    middle(page.locator("#tracks"))
    page.touchscreen.tap(*point(page, 0.1))
    page.wait_for_selector("#inspector.chosen")
    assert selected(page) == "net/a/dense"
    page.tap("#inspector .close")
    page.touchscreen.tap(*middle(page.locator("#roofline-plot .point").first))
    page.wait_for_selector("#inspector.chosen")
    assert selected(page) == "net/b/dense"
    page.tap("#inspector .close")

    page.tap("#zoom-in")
    low, _ = span(page)
    swipe(page, middle(page.locator("#bars")), -40, 0)
    moved = span(page)
    assert moved[0] > low and moved[1] - moved[0] == pytest.approx(whole[1] / 2)
    for plot in ("#bars", "#memory-plot", "#roofline-plot"):
        pause(page)
        start, before = middle(page.locator(plot)), page.evaluate("scrollY")
        swipe(page, start, 0, 120)
        assert page.evaluate("scrollY") < before - 60
    assert span(page) == moved


def test_the_selected_op_is_whole_and_leaves_its_row_in_sight(visit, prediction):
    page = visit(prediction.to_html(), **PHONE)
    page.check("#flat")
    page.locator("#row-3").evaluate("it => it.scrollIntoView({block: 'end'})")
    page.tap("#row-3")
    page.wait_for_selector("#inspector.chosen")
    for _ in range(2):
        settle(page)
        row, panel = (page.locator(each).bounding_box() for each in ("#tree .current", "#inspector"))
        assert 48 <= row["y"] <= panel["y"] - row["height"]
        page.keyboard.press("ArrowDown")
    assert page.evaluate(CLIPPED) == []
    page.focus("#inspector .close")
    page.keyboard.press("Enter")
    assert not page.is_visible("#inspector") and page.evaluate("document.activeElement.id") == "tree"


@pytest.mark.parametrize("name", ["a100-sxm-40gb:{}", "rack{}-of-the-second-hall-gpu"])
def test_long_names_are_told_apart_and_nothing_is_clipped(visit, name):
    names = [name.format(index) for index in range(4)]
    ops = [f"encoder/layer.{index}/intermediate/a_dense_layer_with_a_long_name/MatMul" for index in range(4)]
    tasks = [task(op, 100, *ops[:at][-1:], output_bytes=64, device=names[at]) for at, op in enumerate(ops)]
    cluster = Cluster(list(map(device, names)), [Link(bandwidth=1e9)])
    page = visit(forerun.predict(task_workload(*tasks), cluster).to_html(), **PHONE)
    assert page.locator(".devices tbody th").all_inner_texts()[:4] == names
    labels = page.locator("#time-axes .ytick text").all_text_contents()
    assert len(set(labels[:4])) == 4 and all(label.count("…") <= 1 for label in labels)
    assert page.evaluate(CLIPPED) == []
    label, text = (page.locator(f"#row-1 {each}").bounding_box() for each in (".label", "bdi"))
    assert text["x"] < label["x"] and text["x"] + text["width"] <= label["x"] + label["width"] + 1


def test_a_tap_picks_a_point_of_a_sweep(visit):
    sweep = forerun.sweep(stack(), Cluster([device()]), dims={"batch": [1, 8], "seq": [2]})
    page = visit(sweep.to_html(), **PHONE)
    page.touchscreen.tap(*middle(page.locator("#rate-plot .point").last))
    assert page.inner_text("#rows .picked td >> nth=0") == "8"
    assert "chip, batch 8" in page.inner_text("#picked")
    assert page.inner_text("#tip b") == "chip, batch 8"
    start, before = middle(page.locator("#rate-plot")), page.evaluate("scrollY")
    swipe(page, start, 0, -120)
    assert page.evaluate("scrollY") > before + 60
