import json

import pytest

import forerun
from forerun import Device
from tests.samples import task, task_text

CLEAN = task_text(
    task("b", {"gpu": 2000, "cpu": 900}, "a", persistent_bytes=1000), task("a", 1000, output_bytes=4096)
)


def result(path):
    return forerun.predict(path, Device("gpu")).to_dict() | {"model": ""}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"name"', '" Name "').replace('"tasks"', '"TASKS"').replace('"gpu"', '"GPU "'),
        CLEAN.replace('"a"', '" a "', 1),
        CLEAN.replace("2000", "2e3").replace("4096", "4096.0"),
        CLEAN.replace("2000", '"2 us"').replace("4096", '"4 KiB"').replace("1000", '"1000"'),
        CLEAN.replace('"inputs": []', '"inputs": null, "device": null'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_result(write, text):
    assert result(write("Other.JSON", text)) == result(write("clean.json", CLEAN))
    assert result(write("clean.json", CLEAN))["latency_ns"] == 3000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            task_text(task("a", 1, "c"), task("b", 1, "a"), task("c", 1, "b"), task("d", 1, "c")),
            "cycle: b -> c -> a -> b",
        ),
        (task_text(task("a", 1, "a")), "cycle: a -> a"),
        (task_text(task("first"), task("b", 1, "frist")), 'no task is named "frist"; did you mean "first"?'),
        (task_text(task("a"), task("a")), 'two nodes are named "a"'),
        (task_text({"name": "a", "time": 1}), 'task "a": unknown key "time"; did you mean "time_ns"?'),
        (task_text({"name": "a"}), 'task "a": "time_ns" is missing'),
        (task_text({"time_ns": 1}), 'task 1: "name" is missing'),
        (task_text(task("a", -1)), "time_ns: expected a number that is not negative"),
        (task_text(task("a", float("nan"))), "not NaN"),
        (task_text(task("a", True)), "not true"),
        (task_text(task("a", 0.05)), "rounded to 0"),
        (task_text(task("a", 2**63)), "int64"),
        (task_text(task("a", "1,500")), "comma"),
        (task_text(task("a", 1, {"task": "a", "size": 4})), 'unknown key "size"'),
        (task_text(7), "task 1: should be a table"),
        (task_text(), "no nodes"),
        (CLEAN.replace('"time_ns": 1000', '"time_ns": 1, "time_ns": 2'), '"time_ns" is given twice'),
        (CLEAN.replace('"version": 1', '"version": 2'), "version 2"),
        (CLEAN[:-20], "not valid JSON"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({"model_type": "bert"}), "a transformers configuration; name it as hf:"),
        ("[1]", "not a task graph"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_gets_one_line_with_the_cause(cli, write, content, message):
    assert message in cli("predict", write("tasks.json", content), "--on", "l4").error


def test_too_many_tasks_are_refused(cli, write, monkeypatch):
    monkeypatch.setattr("forerun.graph.graph.MAX_NODES", 1)
    assert "more than 1 nodes" in cli("predict", write("tasks.json", CLEAN), "--on", "l4").error
