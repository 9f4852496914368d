"""The terminal, the JSON and the page name the same layers, with the same figures."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun import Cluster
from forerun.units import format_time
from tests.html_report.reading import cells, rows, selected
from tests.html_report.results import device, scoped_model, two_devices
from tests.samples import task, task_text, task_workload


def tasks(times):
    return [task(name, time_ns) for name, time_ns in times.items()]


def layers(times):
    prediction = forerun.predict(task_workload(*tasks(times)), Cluster([device()]))
    return [(share.name, share.time_ns) for share in prediction.layers]


def stages(*blocks):
    """Each stage is (blocks, the time of one)."""
    return {
        f"net/stages.{stage}/block.{block}/conv": time_ns
        for stage, (count, time_ns) in enumerate(blocks)
        for block in range(count)
    }


@pytest.mark.parametrize("deepest", [6, 27])
def test_the_slowest_stage_is_first_however_much_of_the_time_it_has(deepest):
    assert layers(stages((3, 120), (deepest, 100), (3, 150))) == [
        ("net/stages.1", 100 * deepest),
        ("net/stages.2", 450),
        ("net/stages.0", 360),
    ]


def test_a_stack_is_shown_by_its_blocks_beside_a_head_that_has_no_parts():
    times = {f"model/layers.{index}/mlp/up": 100 for index in range(3)} | {
        "head/linear": 150,
        "model/mask": 7,
    }
    blocks = [(f"model/layers.{index}", 100) for index in range(3)]
    assert layers(times) == [("head", 150), *blocks, ("model/mask", 7)]


NAMES = st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map("/".join)


@settings(max_examples=40)
@given(st.dictionaries(NAMES, st.integers(1, 1000), min_size=1, max_size=12))
def test_each_row_has_all_the_time_under_its_name_and_none_is_counted_twice(times):
    listed = layers(times)
    for name, time_ns in listed:
        inside = sum(each for task_name, each in times.items() if task_name.startswith(f"{name}/"))
        assert time_ns in (inside, times.get(name.removesuffix(" (task)")))
    assert sum(time_ns for _, time_ns in listed) == sum(times.values())


def test_the_terminal_the_json_and_the_page_agree(cli, visit, write, tmp_path):
    others = {"net/stages.1/view": 0, "net/stages.10/fc": 9, "net/sum": 5}
    times = stages((3, 120), (27, 100), (3, 150)) | others
    command = ("predict", write("tasks.json", task_text(*tasks(times))), "--on", "l4")
    stated = cli(*command, "--json", "--report", tmp_path / "out.html").json["layers"]
    expected = [[layer["name"], str(layer["nodes"]), format_time(layer["time_ns"])] for layer in stated]
    assert expected[0] == ["net/stages.1", "27", "2.7 us"]
    lines = cli(*command).out.splitlines()
    assert next(line for line in lines if line.startswith("net/")).split()[0] == "net/stages.1"
    page = visit(tmp_path / "out.html")
    assert [row[:3] for row in cells(page, ".slowest")] == expected
    assert rows(page) == ["net", "stages.1", "stages.2", "stages.0", "stages.10/fc", "sum"]
    assert page.locator("#row-1 > *").all_text_contents()[1:3] == expected[0][1:]
    page.click(".slowest button >> nth=0")
    assert page.inner_text("#matches") == "The 27 ops in net/stages.1 take 2.7 us, or 77% of the time."
    page.click("#show-all")
    assert len(rows(page)) == 6
    page.click(".slowest button >> nth=-1")
    assert selected(page) == "net/sum"


@pytest.mark.parametrize("costs", ["auto", "grappler"])
def test_transfers_are_no_part_of_a_layer_or_of_an_op_type(visit, costs):
    prediction = forerun.predict(scoped_model(), on=two_devices(), costs=costs)
    page = visit(prediction.to_html())
    shown = page.locator("#tree-rows .row").evaluate_all(
        "rows => rows.map(({children: [name, ops, time]}) => [name.title, ops.textContent, time.textContent])"
    )
    scopes = [share for share in prediction.layers if share.nodes > 1]
    assert scopes and all([each.name, str(each.nodes), format_time(each.time_ns)] in shown for each in scopes)
    assert rows(page)[-1] == "Transfers"
    for index, (name, count, time, share) in enumerate(cells(page, ".ops")[:2]):
        page.click(f".ops button >> nth={index}")
        said = page.inner_text("#matches")
        assert said.startswith(f"The {count} op") and f"of type {name} " in said
        assert f"{time}, or {share} " in said
    assert ["net/a/relu", "net/side/tanh"] in [row[1:3] for row in cells(page, ".cut")]
