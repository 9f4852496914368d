"""What needs no browser."""

import json
import re
from copy import copy
from types import SimpleNamespace

import pytest

import forerun
from forerun.report.html import report
from forerun.report.wording import overall_fit
from tests.html_report.results import device, two_devices
from tests.samples import node, onnx_model, task, task_text, task_workload


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


@pytest.fixture
def model(write):
    return write("model.onnx", onnx_model([node("Relu", "x", "y")], {"x": [64]}, ["y"]).SerializeToString())


@pytest.mark.parametrize(
    ("command", "labels"),
    [
        (["predict"], ["predicted"]),
        (["measure", "--steps", 3], ["measured"]),
        (["optimize", "--goal", "memory", "--iterations", 0], ["before", "after"]),
    ],
)
def test_commands_write_it_beside_their_json(cli, model, tmp_path, command, labels):
    assert cli(*command, model, "--json", "--report", tmp_path / "out.html").json["schema"] == 1
    runs = data_of((tmp_path / "out.html").read_text(encoding="utf-8"))["runs"]
    assert [run["label"] for run in runs] == labels


@pytest.mark.parametrize("command", ["predict", "measure", "compare", "optimize"])
def test_a_bad_destination_is_refused_and_nothing_is_lost(cli, model, tmp_path, command):
    before = model.read_bytes()
    assert "there is no folder" in cli(command, model, "--report", tmp_path / "none/out.html").error
    assert "it is an input" in cli(command, model, "--report", model).error
    assert model.read_bytes() == before


def test_a_report_may_go_into_the_folder_of_its_plan_and_is_replaced_with_it(cli, model, tmp_path):
    command, page = ("optimize", model, "--iterations", 0, "-o", tmp_path / "plan"), tmp_path / "plan/a.html"
    for name in ("t4", "l4"):
        assert cli(*command, "--on", name, "--report", page).status == 0
        assert data_of(page.read_text(encoding="utf-8"))["runs"][1]["places"] == [name]
    assert cli("predict", tmp_path / "plan").status == 0
    assert cli(*command, "--on", "t4").status == 0 and not page.exists()
    page.write_text("the user's own")
    assert "not part of a plan" in cli(*command, "--on", "t4", "--report", page).error


@pytest.mark.parametrize(
    "command",
    [
        "measure --dim n=64 --steps 1 --max-memory 1B",
        "optimize --dim n=64 --on t4 --iterations 0 --max-latency 1ns",
        "sweep --dim n=9999999999 --on t4 --must-fit",
    ],
)
def test_a_page_says_which_limit_failed(cli, write, tmp_path, command):
    model = write("m.onnx", onnx_model([node("Relu", "x", "y")], {"x": ["n"]}, ["y"]).SerializeToString())
    said = cli(*command.split(), model, "--report", tmp_path / "out.html").err
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert re.search(r'"Failed limits">\s*<li>(.*?)</li>', page)[1] == said.split("failed: ")[-1].strip()


def test_the_roof_is_that_of_tf32_where_the_engine_uses_it():
    model = onnx_model([node("MatMul", "x x", "y")], {"x": [2048, 2048]}, ["y"])
    (run,) = data_of(forerun.predict(model, "a100-sxm-40gb").to_html())["runs"]
    assert run["devices"][0]["roofs"] == [["tf32", 156e12]]


def test_two_flags_cannot_name_one_file(cli, model, tmp_path):
    out = tmp_path / "out"
    assert "--report and --trace both name" in cli("predict", model, "--report", out, "--trace", out).error
    assert "-o and --report both name" in cli("measure", model, "--report", out, "-o", out).error


def test_too_many_nodes_are_refused(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_NODES", 1)
    tasks = write("tasks.json", task_text(task("a"), task("b")))
    assert "at most 1 nodes, not 2" in cli("predict", tasks, "--report", tmp_path / "out.html").error
    assert not (tmp_path / "out.html").exists()


def test_a_result_prints_as_its_command_does(cli, model):
    assert f"{forerun.predict(model, 't4')}\n" == cli("predict", model, "--on", "t4").out
    plan = forerun.optimize(model, "2xt4", goal="memory", iterations=0)
    assert str(plan).startswith("model.onnx on 2 x t4, optimized for peak memory")
    odd = onnx_model([node("Odd", "x", "y", domain="com.example")], {"x": [4]}, ["y"])
    assert "warning  there is no rule for Odd" in str(forerun.predict(odd, "t4"))


def test_what_the_runtime_takes_is_said_beside_the_fit():
    cluster = forerun.Cluster([device(memory=1024, reserved=512)])
    text = str(forerun.predict(task_workload(task("a", persistent_bytes=1000)), cluster))
    assert "1000 B of 1 KiB: does not fit (488 B short)" in text and "the runtime needs another 512 B" in text


def test_a_prompt_that_does_not_fit_is_said_beside_the_fit(prediction):
    vars(doubted := copy(prediction))["language_model"] = SimpleNamespace(prompt_fits=False)
    assert overall_fit(prediction) == ("fits", "good")
    assert overall_fit(doubted) == ("fits, but the prompt does not fit in one pass", "doubtful")


def test_the_same_prediction_gives_the_same_page(prediction):
    assert prediction.to_html() == prediction.to_html()


@pytest.mark.parametrize(
    ("costs", "transfers"),
    [("auto", ["a -> right"]), ("grappler", ["Send_a_0_from_left_to_right", "Recv_a_0_on_right"])],
)
def test_the_critical_path_has_its_transfers(costs, transfers):
    workload = task_workload(
        task("a", 100, output_bytes=1000, device="left"),
        task("early", 1, output_bytes=1, device="left"),
        task("b", 100, "early", "a", device="right"),
    )
    (run,) = data_of(forerun.predict(workload, on=two_devices(), costs=costs).to_html())["runs"]
    assert [run["name"][index] for index in run["critical"]] == ["a", *transfers, "b"]
