"""What the top of a report says: its inputs, its failed limits, its doubts, its cut and its room."""

import forerun
from forerun import Cluster
from forerun.results.comparison import Comparison
from tests.html_report.reading import cells, facts, rows
from tests.html_report.results import device, two_devices
from tests.samples import node, onnx_model, task, task_workload


def test_the_inputs_the_failed_limits_and_the_doubts_come_first(cli, visit, write, tmp_path):
    nodes = [node("Relu", "x", "Relu_0"), node("Odd", "Relu_0", "Relu_1", domain="com.example")]
    model = write("model.onnx", onnx_model(nodes, {"x": ["batch", 64]}, ["Relu_1"]).SerializeToString())
    flags = ("--on", "l4", "--dim", "batch=8", "--max-latency", "1ns", "--report", tmp_path / "out.html")
    finished = cli("predict", model, *flags)
    page = visit(tmp_path / "out.html")
    assert page.inner_text("#inputs") == "The input is x [8, 64]."
    failure = page.inner_text(".failures")
    assert finished.status == 1 and "over --max-latency 1 ns" in failure and failure in finished.err
    assert page.inner_text("[data-figure=latency] .big").startswith("~")
    page.click(".ops [data-name=Relu]")
    assert rows(page) == ["Relu_0"]


def test_a_plan_names_its_cut_and_opens_on_the_device_of_its_verdict(visit):
    chain = task("a", 100, output_bytes=10), task("b", 100, "a", output_bytes=64), task("c", 100, "b")
    workload = task_workload(*chain, task("d", 100, "c", persistent_bytes=5000))
    plan = forerun.optimize(workload, two_devices(64e9, latency_ns=0), goal="throughput", iterations=0)
    first, second = plan.placement["a"], plan.placement["d"]
    page = visit(plan.to_html())
    assert page.locator(".cut li").all_inner_texts() == [
        f"{first} runs 2 ops, from a to b.",
        f"{second} runs 2 ops, from c to d.",
    ]
    assert [row[1:] for row in cells(page, ".cut")] == [["b", "c", f"{first} → {second}", "64 B", "1 ns"]]
    for run in ("After", "Before"):
        page.click(f".switch >> text={run}")
        named = page.inner_text("[data-figure=memory] .name >> visible=true")
        assert named == f"on {page.inner_text('#device option:checked')}"
        assert named in page.inner_text("#peak-moment")
    page.click(".switch >> text=After")
    page.click(".cut tbody th button >> visible=true")
    assert facts(page)["on"] == [f"{first} -> {second}"]


def test_the_capacity_line_leaves_room_for_the_runtime(visit):
    cluster = Cluster([device(memory=1000, reserved=100)])
    page = visit(forerun.predict(task_workload(task("a", persistent_bytes=990)), cluster).to_html())
    said = "With the 100 B that the runtime needs, the peak is 90 B over the capacity of 1000 B."
    assert said in page.inner_text("#memory-legend")
    assert page.locator("#memory-plot .annotation").all_text_contents() == ["peak 990 B", "usable 900 B"]


def test_a_comparison_says_what_it_compares_and_takes_any_devices(visit, prediction, write, tmp_path):
    model = write("m.onnx", onnx_model([node("Relu", "x", "y")], {"x": [64]}, ["y"]).SerializeToString())
    forerun.optimize(model, "2xt4", iterations=0).save(tmp_path / "plan")
    comparison = forerun.compare(tmp_path / "plan", costs="roofline", steps=1)
    top = comparison.to_html().partition('<div class="card versus">')[0]
    assert "on one device, not the plan" in top
    page = visit(Comparison(prediction, comparison.measured).to_html())
    assert not page.is_visible("#device")
    page.click(".switch >> text=Predicted")
    page.select_option("#device", "right")
    assert "on right" in page.inner_text("#peak-moment") and page.is_visible(".devices")
