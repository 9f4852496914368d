"""The report, driven as a reader would."""

import json
import re
from importlib.resources import files
from itertools import pairwise

import numpy as np
import pytest

import forerun
from forerun import Cluster, Link
from forerun.units import format_bytes, format_count, format_time
from tests.html_report.browser import settle
from tests.html_report.reading import CLIPPED, facts, pause, point, rows, selected, span
from tests.html_report.results import device, scoped_model, two_devices
from tests.samples import RESNET, node, onnx_model, task, task_workload


def painted(page, x, y):
    """The timeline's colour at a point of the window."""
    settle(page)
    return page.evaluate(
        """([x, y]) => {
          const canvas = document.getElementById("bars"), box = canvas.getBoundingClientRect();
          const copy = new OffscreenCanvas(1, 1).getContext("2d");
          copy.drawImage(canvas, -Math.round(x - box.left), -Math.round(y - box.top));
          return [...copy.getImageData(0, 0, 1, 1).data];
        }""",
        [x, y],
    )


def test_figures_equal_the_json(cli, visit, tmp_path):
    path = tmp_path / "out.html"
    stated = cli("predict", RESNET, "--on", "t4", "--json", "--report", path).json
    page, chip = visit(path), stated["devices"]["t4"]
    big = [" ".join(text.split()) for text in page.locator(".figures .big").all_text_contents()]
    assert big == [
        format_time(stated["latency_ns"]),
        f"{format_bytes(chip['peak_bytes'])} of {format_bytes(chip['capacity_bytes'])} fits",
        format_count(stated["flops"], "FLOP"),
        "0% guessed",
    ]
    if ends := stated["latency_range_ns"]:
        assert page.inner_text(".range") == f"Likely {format_time(ends[0])} to {format_time(ends[1])}."
    assert page.locator(".help tbody td:nth-child(3)").all_text_contents() == [
        format_time(row["latency_ns"]) for row in stated["what_would_help"]
    ]
    assert page.locator(".ops tbody td:nth-child(4)").all_text_contents()[:6] == [
        format_time(share["time_ns"]) for share in stated["op_types"][:6]
    ]
    assert page.locator("#at-peak td:last-child").all_text_contents() == [
        format_bytes(size) for size in (chip["persistent_bytes"], *(t["bytes"] for t in chip["live_at_peak"]))
    ]
    curve = page.evaluate("document.getElementById('memory-plot').data[1].y")
    assert max(curve) * 2**20 == chip["peak_bytes"]

    by_name = {each["name"]: each for each in stated["nodes"]}
    page.focus("#tracks")
    for _ in range(8):
        page.keyboard.press("ArrowRight")
        shown, op = facts(page), by_name[selected(page)]
        assert [shown[key][0] for key in ("time", "starts", "slack", "bytes", "formula", "basis")] == [
            *map(format_time, (op["end_ns"] - op["start_ns"], op["start_ns"], op["slack_ns"])),
            *(format_bytes(op["bytes"]), op["formula"], op["basis"]),
        ]
    assert "left out" not in page.inner_text("#roofline-hint")
    intensities = page.evaluate("document.getElementById('roofline-plot').data.at(-2).x")
    assert set(intensities) == {
        op["flops"] / op["bytes"] for op in stated["nodes"] if op["flops"] and op["bytes"]
    }


def test_scripts_write_quantities_as_python_does(visit):
    source = (files("forerun.report.html") / "static/format.js").read_text(encoding="utf-8")
    amounts = [0, 999, 999_499, 999_500, 1125, 1245, 1375, 10**15, 1000, 1023, 1152, 1023 * 1024, 2**50]
    amounts += np.exp(np.random.default_rng(0).uniform(0, 36, 3000)).astype(np.int64).tolist()
    call = "amounts.map(n => [formatTime(n), formatBytes(n), formatCount(n, 'FLOP')])"
    written = visit("<body data-ready>").evaluate(f"amounts => {{ {source}; return {call} }}", amounts)
    assert written == [[format_time(n), format_bytes(n), format_count(n, "FLOP")] for n in amounts]


def test_mouse_selects_and_zooms(visit, prediction):
    page = visit(prediction.to_html())
    whole = span(page)
    assert whole == [0, prediction.latency_ns / 1000]
    page.mouse.click(*point(page, 0.1))
    shown = facts(page)
    assert selected(page) == "net/a/dense"
    assert (shown["inputs"], shown["outputs"]) == (["float32[32,16]", "float32[16,32]"], ["float32[32,32]"])
    assert (shown["formula"], shown["slack"]) == (["2 × 1 × 32 × 32 × 16"], ["0 ns"])
    assert page.inner_text("#tree-rows [aria-selected=true] .label") == "dense"

    pause(page)
    page.mouse.move(*point(page, 0.25))
    page.mouse.down()
    page.mouse.move(*point(page, 0.5), steps=4)
    page.mouse.up()
    assert span(page) == pytest.approx([whole[1] / 4, whole[1] / 2], rel=0.02)
    assert span(page, "memory-plot") == span(page)
    assert selected(page) == "net/a/dense"

    tanh = next(each for each in prediction.nodes if each.op == "Tanh")
    low, high = span(page)
    pause(page)
    page.mouse.click(*point(page, (tanh.start_ns / 1000 + 1 - low) / (high - low), "right"))
    assert (selected(page), facts(page)["slack"]) == ("net/side/tanh", [format_time(tanh.slack_ns)])
    assert page.input_value("#device") == "1"
    page.click("#inspector [data-fact='waits for'] button")
    assert facts(page)["on"] == ["left -> right"]

    pause(page)
    page.mouse.dblclick(*point(page, 0.9))
    assert span(page) == whole
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function("() => document.getElementById('time-axes').layout.xaxis.range[0] > 0")

    page.select_option("#device", "left")
    settle(page)
    dot = page.locator("#roofline-plot .point").first
    dot.scroll_into_view_if_needed()
    dot.hover(force=True)
    assert page.inner_text("#tip b") == "MatMul to float32[32,32]"
    pause(page)
    dot.click(force=True)
    assert selected(page) == "net/b/dense"


def test_the_critical_path_is_marked(visit, prediction):
    page = visit(prediction.to_html())
    tanh = next(each for each in prediction.nodes if each.op == "Tanh")
    share = (tanh.start_ns + 300) / prediction.latency_ns
    on, off = point(page, share), point(page, share, "right")
    red = [0xCF, 0x27, 0x43, 255]
    assert red in [painted(page, on[0], on[1] + below) for below in (15, 16, 17, 18)]
    assert red not in [painted(page, off[0], off[1] + below) for below in (15, 16, 17, 18)]
    before = painted(page, *on), painted(page, *off)
    page.check("#only-critical")
    assert painted(page, *on) == before[0] and painted(page, *off)[3] < before[1][3]


def test_keyboard_alone(visit, prediction):
    page, stops = visit(prediction.to_html()), []
    while "tree" not in stops and len(stops) < 60:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id"))
    assert {"theme", "zoom-in", "tracks", "device", "search", "tree"} <= set(stops)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    assert rows(page) == ["net", "b", "a", "side", "Transfers"]
    press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowDown")
    assert selected(page) == "net/a/dense"
    press("ArrowLeft", "ArrowLeft")
    assert rows(page) == ["net", "b", "a", "side", "Transfers"]

    press("/", *"tanh", "Enter")
    assert selected(page) == "net/side/tanh"
    page.focus("#tracks")
    press("ArrowRight")
    assert selected(page) == "net/side/sigmoid"
    press("ArrowUp")
    assert selected(page) == "net/b/dense"
    whole = span(page)
    press("+", "+", "-")
    low, high = span(page)
    assert high - low == pytest.approx(whole[1] / 2)
    press("Shift+ArrowLeft")
    assert span(page)[0] == pytest.approx(low - 0.2 * (high - low))
    press("ArrowLeft", "Enter")
    assert np.diff(span(page)) == pytest.approx(5 * 4.196)
    press("0", "Escape")
    assert span(page) == whole and page.locator("#inspector h2").count() == 0


def test_search_sort_and_theme(visit):
    page = visit(
        forerun.predict(scoped_model(split=False), on=Cluster([device()])).to_html(), color_scheme="dark"
    )
    page.get_by_role("button", name="name", exact=True).click()
    page.click("#tree-rows .label >> text='b'")
    assert rows(page) == ["net", "a", "b", "add", "dense", "side"]
    page.get_by_role("button", name="name").click()
    assert rows(page) == ["net", "side", "b", "dense", "add", "a"]
    page.get_by_role("button", name="work").click()
    page.fill("#search", " MATMUL ")
    assert rows(page) == ["net", "b/dense", "a/dense"]
    assert page.inner_text("#matches") == "The 2 ops found take 98.5 us, or 84% of the time."
    page.check("#flat")
    assert rows(page) == ["net/b/dense", "net/a/dense"]
    page.fill("#search", "no such op")
    assert rows(page) == []
    page.click(".ops [data-name=Relu]")
    assert rows(page) == ["net/a/relu"]

    def paper_and_ink():
        settle(page)
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        ink = page.evaluate("document.querySelector('#time-axes .ytick text').style.fill")
        return [int(re.search(r"\d+", rgb)[0]) for rgb in (paper, ink)]

    paper, ink = paper_and_ink()
    assert paper < 40 and ink > 150
    page.click("#theme")
    paper, ink = paper_and_ink()
    assert paper > 220 and ink < 100
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert paper_and_ink() == [paper, ink]


NAMES = [
    "</script><b>",
    "[red]",
    "=1+1",
    "<b>x</b><br>&amp;",
    "<img src=x onerror=alert(1)>",
    "{{ 7*7 }}",
    "__proto__",
]


def test_names_stay_text(visit):
    """They name nodes, layers, tensors, ops and devices, and an op without a rule puts one in a warning."""
    nodes = [node("Relu", "x", f"t{index}") for index in range(len(NAMES))]
    for each, name in zip(nodes, NAMES, strict=True):
        each.name = each.output[0] = name
    nodes[0].op_type, nodes[0].domain = NAMES[0], "com.example"
    workload = forerun.load(onnx_model(nodes, {"x": [64]}, NAMES))
    cluster = Cluster(
        [device(NAMES[3]), device(NAMES[0]), device("<a href='x'>%{x}</a>")], [Link(bandwidth=1e9)]
    )
    page = visit(forerun.predict(workload, on=cluster).to_html())
    assert page.locator("#time-axes .ytick text").all_text_contents() == cluster.names
    assert NAMES[0] in page.inner_text(".warnings") and NAMES[3] in page.inner_text("h1")
    assert NAMES[0] in page.inner_text("#legend") and "inaccurate" in page.inner_text(".figures")
    page.check("#flat")
    assert sorted(rows(page)) == sorted(NAMES)
    for name in NAMES:
        page.fill("#search", name)
        page.keyboard.press("Enter")
        assert selected(page) == name
    page.mouse.move(*point(page, 0.99, NAMES[3]))
    assert page.inner_text("#tip b") in NAMES
    assert page.locator("main b, main img, main a, main br, #tip b *").count() == 0


def test_odd_graphs_still_give_a_page(visit):
    names = ["nul\0", "line\nbreak \u202e", "a//b/", "/".join("d" * 3000)]
    workload = task_workload(*(task(name, 0) for name in names))
    page = visit(forerun.predict(workload, on=Cluster([forerun.Device("bare")])).to_html())
    page.check("#flat")
    assert set(rows(page)) == {"nul\\x00", "line\\nbreak \\u202e", *names[2:]}
    page.focus("#tracks")
    for key in ("ArrowRight", "ArrowDown", "+", "Enter"):
        page.keyboard.press(key)
    assert "has a count of FLOPs" in page.inner_text("#roofline-hint")


def test_a_large_graph_keeps_the_page_small(visit):
    tasks = [
        task(f"block{i // 100}/op{i}", 1000 + i % 7, output_bytes=64 + (i == 12_345) * 4000)
        for i in range(20_000)
    ]
    prediction = forerun.predict(task_workload(*tasks), on=Cluster([device(slots=3, memory=None)]))
    page = visit(prediction.to_html())
    page.check("#flat")
    assert len(rows(page)) < 40 and page.locator("*").count() < 2000
    curve = page.evaluate("document.getElementById('memory-plot').data[1].y")
    assert len(curve) < 1500 and max(curve) * 2**10 == prediction.devices["chip"].peak_bytes
    page.get_by_role("button", name="name", exact=True).click()
    page.focus("#tree")
    page.keyboard.press("End")
    assert selected(page) == rows(page)[-1] == "block199/op19999"


def test_a_plan_shows_before_and_after(visit):
    plan = forerun.optimize(scoped_model(split=False), on=two_devices(), goal="latency", iterations=0)
    page = visit(plan.to_html())
    figures = [format_time(plan.before), format_time(plan.after)]
    assert plan.after < plan.before
    assert page.locator("[data-versus=latency] b").all_text_contents() == figures
    assert page.inner_text("[data-figure=latency] .big >> visible=true") == figures[1]
    page.fill("#search", "net/side/tanh")
    page.keyboard.press("Enter")
    assert (facts(page)["on"], facts(page)["before"]) == (
        [plan.placement["net/side/tanh"]],
        ["4.2 us on left"],
    )
    page.get_by_text("Before", exact=True).first.click()
    assert (selected(page), facts(page)["on"]) == ("net/side/tanh", ["left"])
    assert page.inner_text("[data-figure=latency] .big >> visible=true") == figures[0]


def test_compare_shows_predicted_beside_measured(cli, visit, write, tmp_path):
    nodes = [node("MatMul", "x x", "y"), node("Softmax", "y", "z")]
    model = write("model.onnx", onnx_model(nodes, {"x": [128, 128]}, ["z"]).SerializeToString())
    stated = cli("compare", model, "--steps", 5, "--json", "--report", tmp_path / "out.html").json
    page = visit(tmp_path / "out.html")
    assert page.locator("[data-versus=latency] b").all_text_contents() == [
        format_time(stated[key]) for key in ("predicted_ns", "measured_ns")
    ]
    assert f"{stated['error']:+.1%}" in page.inner_text("[data-versus=latency] h2")
    miss = stated["op_types"][0]
    cells = page.locator(".misses tbody tr").first.locator("th, td").all_text_contents()
    assert [cells[0], *cells[2:4]] == [
        miss["name"],
        *map(format_time, (miss["predicted_ns"], miss["measured_ns"])),
    ]
    assert facts(page)["basis"][0] == "measured"
    for table, key in enumerate(("op_types", "layers")):
        page.locator(".misses").nth(table).locator("button").first.click()
        assert f" {format_time(stated[key][0]['measured_ns'])}, " in page.inner_text("#matches")
    memory = page.evaluate("(({data, layout}) => [data[1].y, layout.yaxis.range])(window['memory-plot'])")
    assert max(memory[0]) < memory[1][1]
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function(
        "() => [...document.querySelectorAll('.js-plotly-plot')].every(it => it.layout.width < 380)"
    )
    assert page.evaluate(CLIPPED) == []
    ticks = page.locator("#time-axes .xtick text")
    boxes = ticks.evaluate_all("all => all.map(it => it.getBoundingClientRect().toJSON())")
    ticks = sorted((box["x"], box["x"] + box["width"]) for box in boxes)
    assert ticks and all(left[1] < right[0] for left, right in pairwise(ticks))
    assert "faster device is not known" in page.inner_text(".help >> visible=true")


def test_in_a_notebook_it_keeps_to_itself(visit, prediction):
    host = "<meta charset=utf-8><link rel=icon href=data:,><style>h1 { color: rgb(1, 2, 3) }</style>"
    page = visit(host + prediction._repr_html_(), ready="iframe", viewport={"width": 900, "height": 950})
    frame = page.frames[1]
    frame.wait_for_selector("body[data-ready]")
    assert frame.evaluate("getComputedStyle(document.querySelector('h1')).color") != "rgb(1, 2, 3)"
    assert page.evaluate("[typeof Plotly, document.querySelector('iframe').contentDocument]") == [
        "undefined",
        None,
    ]
    assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not frame.is_visible("#inspector")
    frame.click("[data-go=layers]")
    frame.fill("#search", "tanh")
    page.keyboard.press("Enter")
    assert frame.inner_text("#inspector h2") == "net/side/tanh" and frame.is_visible("#inspector")


def test_a_language_model_has_its_answer_on_top(cli, visit, write, tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    write("config.json", json.dumps({"model_type": "llama", "vocab_size": 100, **sizes}))
    flags = ("--on", "l4", "--mode", "decode", "--dim", "batch=2", "--dim", "context=16", "--json")
    answer = cli("predict", f"hf:{tmp_path}", *flags, "--report", tmp_path / "out.html").json[
        "language_model"
    ]
    page = visit(tmp_path / "out.html")
    assert "Decode in float32, batch 2" in page.inner_text("h1")
    text = " ".join(page.inner_text(".answer").split())
    assert f"{answer['tokens_per_second']:,.0f} output tokens/s" in text
    assert (
        format_time(answer["time_to_first_token_ns"]) in text and f"batch {answer['largest_batch']:,}" in text
    )
