"""The page, the trace and the summary of a training pipeline."""

from collections import defaultdict
from itertools import pairwise

import pytest

import forerun
from forerun.report.diffs import diff_markdown
from forerun.report.trace import trace
from forerun.report.training import MEMORY_PARTS, TIME_PARTS
from forerun.results.stages import exposed
from forerun.results.stepped import stages_of
from forerun.units import format_bytes, format_time
from tests.html_report.browser import settle
from tests.html_report.reading import CLIPPED, cells, span


def slices_by_track(events):
    names = {
        (each["pid"], each.get("tid")): each["args"]["name"] for each in events if "_name" in each["name"]
    }
    tracks = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            tracks[each["pid"] - 1, names[each["pid"], each["tid"]]].append(each)
    return tracks


def passes_of(slices):
    """Each with the names of the layers inside it. Slices must nest, or a viewer drops them."""
    passes, outer = {}, {"ts": 0, "dur": 0}
    for each in sorted(slices, key=lambda it: (it["ts"], it["cat"] != "pass")):
        if each["ts"] >= outer["ts"] + outer["dur"]:
            outer = each
        assert each["ts"] + each["dur"] <= outer["ts"] + outer["dur"]
        if each["cat"] in ("forward", "backward"):
            passes.setdefault(outer["name"], []).append(each["name"])
    return passes


def test_the_page_has_the_figures_of_the_json_and_draws_the_schedule(visit, pipeline):
    result, page = pipeline.to_dict(), visit(pipeline.to_html())
    answer, memory = result["training"], result["training"]["memory"]
    assert page.text_content("h1").split()[1:5] == ["on", "4", "x", "h100-sxm"]
    assert [" ".join(text.split()) for text in page.locator(".step .big").all_text_contents()] == [
        format_time(result["latency_ns"]),
        f"{answer['tokens_per_second']:,.0f} tokens/s",
        "<1%",
        f"{answer['hours']:.3g} hours",
        f"{format_bytes(memory['allocated_bytes'])} of 79.1 GiB fits",
    ]
    assert f"costs {answer['cost']:,.0f}, at 10.00 an hour" in page.text_content("[data-figure=run]")
    times = [*(answer["time"][key] for key in TIME_PARTS), result["latency_ns"]]
    assert [row[1] for row in cells(page, "[data-split=time]")] == [
        format_time(ns) if ns else "none" for ns in times
    ]
    sizes = [memory[key] for key in (*MEMORY_PARTS, "allocated_bytes", "reserved_bytes")]
    assert [row[1] for row in cells(page, "[data-split=memory]")] == [
        format_bytes(size) if size else "none" for size in sizes
    ]
    assert [row[1] for row in cells(page, "#stages")] == ["input, 0", "1, output"]
    assert cells(page, ".ops")[0][0] == result["op_types"][0]["name"]
    assert page.text_content("#timeline h2") == "Timeline of a micro-batch"

    for stage, device in enumerate(result["devices"].values()):
        page.select_option("#stage", str(stage))
        settle(page)
        tops = "it => it.data.filter(curve => curve.fill).map(curve => Math.max(...curve.y))"
        unit = page.eval_on_selector("#stage-memory", "it => it.layout.yaxis.ticksuffix")
        top = page.eval_on_selector("#stage-memory", tops)[-1] * {" KiB": 2**10, " MiB": 2**20}[unit]
        assert top == pytest.approx(device["peak_bytes"])

    page.locator("#stage-rows").scroll_into_view_if_needed()
    settle(page)
    box, nodes = page.locator("#passes").bounding_box(), result["nodes"]
    node = next(
        each for each in nodes if each["name"].startswith("stage 1/backward 2") and each["op"] != "host"
    )
    moment = (node["start_ns"] + node["end_ns"]) / 2
    for time_ns, title in ((moment, "backward, micro-batch 2"), (nodes[0]["end_ns"], "pipeline bubble")):
        page.mouse.move(
            box["x"] + box["width"] * time_ns / result["latency_ns"], box["y"] + 0.6 * box["height"]
        )
        assert page.text_content("#tip b") == f"{title} on stage 1"

    whole, ops = span(page, "schedule-axes"), span(page)
    page.click("#schedule-in")
    assert span(page, "schedule-axes") == span(page, "stage-memory") == pytest.approx([0, whole[1] / 2])
    assert span(page) == ops
    page.set_viewport_size({"width": 375, "height": 700})
    settle(page)
    settle(page)
    assert page.evaluate(CLIPPED) == []


def test_the_trace_has_each_pass_with_its_layers(pipeline):
    events = trace(pipeline)["traceEvents"]
    tracks = slices_by_track(events)
    assert set(tracks) == {
        *((0, "compute"), (0, "network"), (0, "to stage 1")),
        *((1, "compute"), (1, "network"), (1, "to stage 0")),
    }
    first, last = passes_of(tracks[0, "compute"]), passes_of(tracks[1, "compute"])
    assert " ".join(name[0] + name[-1] for name in first) == "f0 f1 b0 f2 b1 f3 b2 b3"
    assert " ".join(name[0] + name[-1] for name in last) == "f0 b0 f1 b1 f2 b2 f3 b3"
    assert last["forward 0"] == last["forward 2"] == last["backward 2"][::-1] == ["model/layers.1", "output"]
    assert [each["args"]["bytes"] for each in tracks[0, "to stage 1"]] == [64 * 64 * 4] * 4
    assert sum(each["ph"] == "s" for each in events) == 8
    assert max(each["ts"] + each["dur"] for each in events if "dur" in each) == pipeline.latency_ns // 1000
    counters = [each["args"] for each in events if each["ph"] == "C"]
    peak, memory = max(counters, key=lambda sizes: sum(sizes.values())), pipeline.training.memory
    assert all(peak.get(name, 0) == getattr(memory, key) for key, name in MEMORY_PARTS.items())


def test_chunks_and_micro_batches_that_are_alike_are_named(llama):
    sizes = {"mode": "train", "micro_batch": 1, "dims": {"batch": 16, "seq": 64}}
    interleaved = forerun.predict(llama, "2xh100-sxm", pp=2, virtual_stages=2, engine="megatron", **sizes)
    passes = passes_of(slices_by_track(trace(interleaved)["traceEvents"])[1, "compute"])
    assert len(passes) == 16 * 2 * 2
    assert passes["forward 5, chunk 0"] == ["model/layers.0"] and passes["backward 5, chunk 1"] == ["output"]

    sharded = forerun.predict(llama, "2xh100-sxm", engine="fsdp", **sizes)
    passes = passes_of(slices_by_track(trace(sharded)["traceEvents"])[0, "compute"])
    assert list(passes)[::2] == ["forward 0", "forward 1 to 6", "forward 7"]
    (stage,) = stages_of(sharded).schedule
    assert all(one.end_ns <= other.start_ns for one, other in pairwise(stage.passes))
    assert sum(end - start for start, end in exposed(stage)) == sharded.training.time.communication_ns > 0
    assert "Schedule" in sharded._repr_html_()


def test_the_summary_and_a_diff_go_by_stage(pipeline, llama):
    text = str(pipeline)
    rows = text[text.index("\nstage  layers") :].split("\n\n")[0].splitlines()[2:]
    assert [row.split()[:3] for row in rows] == [["0", "input,", "0"], ["1", "1,", "output"]]
    assert text.count("--pp 2") == 1 and "one server, joined by NVLink" in text

    layout = {"engine": "megatron", "pp": 2, "micro_batch": 1, "dims": {"batch": 8, "seq": 64}}
    other = forerun.predict(llama, "4xh100-sxm", mode="train", recompute="full", **layout)
    diff = forerun.diff(pipeline, other)
    assert {layer.name for layer in diff.layers[:2]} == {"stage 0/backward", "stage 1/backward"}
    assert "| `stage 0/backward` | changed | +" in diff_markdown(diff)
    assert "on `4 x h100-sxm`" in diff_markdown(diff)
