import json

import pytest
from markdown_it import MarkdownIt

import forerun
from forerun.report.markdown import prose
from tests.measuring.models import saved
from tests.samples import node, onnx_model, task, task_text
from tests.sweeping.models import CLUSTER, NASTY, stack

FLAGS = ("--on", "t4", "--dim", "batch=2", "--dim", "seq=8")


@pytest.fixture
def pair(tmp_path):
    """`middle` widens from 32 to 64, which changes its reader too, and `gone` gives way to `head`."""
    old = stack((64, 64, 32, 64, 16), ["same", "middle", "reader", "gone"])
    new = stack((64, 64, 64, 64, 8), ["same", "middle", "reader", "head"])
    return saved(old, tmp_path, "old.onnx"), saved(new, tmp_path, "new.onnx")


@pytest.fixture
def tasks(write):
    """From 1,000 ns and 1,000 bytes to 1,070 of each."""
    return [write(f"{n}.json", task_text(task("a", n, persistent_bytes=n))) for n in (1000, 1070)]


def test_totals_are_predicts_and_layers_add_up_to_them(cli, pair):
    flags = (*FLAGS, "--engine", "unfused", "--json")  # no host, whose time is in no layer
    document = cli("diff", *pair, *flags).json
    for side, path in zip(("old", "new"), pair, strict=True):
        predicted = cli("predict", path, *flags).json
        assert document["peak_bytes"][side] == predicted["devices"]["t4"]["peak_bytes"]
        assert all(document[key][side] == predicted[key] for key in ("latency_ns", "flops", "parameters"))
    for total, part in (("latency_ns", "time_ns"), ("flops", "flops"), ("parameter_bytes", "weight_bytes")):
        assert document[total]["change"] == sum(each[part]["change"] for each in document["layers"])
    layers = {layer["name"]: layer for layer in document["layers"]}
    statuses = {name: layer["status"] for name, layer in layers.items()}
    assert statuses == {"middle": "changed", "reader": "changed", "gone": "removed", "head": "added"}
    assert layers["middle"]["weight_bytes"] == {"old": 8192, "new": 16384, "change": 8192, "relative": 1}
    assert layers["head"]["output_bytes"] == {"old": 0, "new": 1024, "change": 1024, "relative": None}
    assert layers["reader"]["flops"]["change"] == 65_536
    assert (document["unchanged_layers"], document["comparable"]) == (1, True)


def test_attributes_are_the_keys_of_the_json_and_it_prints_as_the_command_does(cli, pair):
    diff = forerun.diff(*pair, "t4", dims={"batch": 2, "seq": 8})
    assert list(diff.to_dict()) == [
        *("schema", "old", "new", "latency_ns", "peak_bytes", "flops", "parameters", "parameter_bytes"),
        *("ops", "comparable", "mismatches", "inaccurate", "warnings", "unchanged_layers", "layers"),
    ]
    assert (diff.new.name, diff.new.devices, diff.parameters.change) == (str(pair[1]), ["t4"], 3584)
    assert f"{diff}\n" == cli("diff", *pair, *FLAGS).out


def test_a_saved_result_stands_for_its_model(cli, pair, write):
    texts = [cli("predict", path, *FLAGS, "--json").out for path in pair]
    old = write(
        "old.JSON",
        "\ufeff" + json.dumps(json.loads(texts[0]), indent=1, sort_keys=True).replace("\n", "\r\n"),
    )
    new = write("new.json", texts[1])
    found = [cli("diff", *sides, *FLAGS, "--json").json for sides in (pair, (old, pair[1]), (old, new))]
    assert "have no effect" in found[2]["warnings"][0]
    for document in found:
        del document["old"]["name"], document["new"]["name"], document["warnings"]
    assert found[0] == found[1] == found[2]
    live = forerun.predict(pair[1], "t4", dims={"batch": 2, "seq": 8})
    assert forerun.diff(json.loads(texts[0]), live).to_dict()["layers"] == found[0]["layers"]


def test_renumbered_nodes_are_no_change():
    def chain(*ops):
        nodes = [node(op, f"n{index}", f"n{index + 1}") for index, op in enumerate(ops)]
        for index, each in enumerate(nodes):
            each.name = f"{each.op_type}_{index}"
        return onnx_model(nodes, {"n0": [64]}, [f"n{len(ops)}"])

    diff = forerun.diff(chain("Exp", "Tanh"), chain("Relu", "Exp", "Tanh"), "t4", engine="eager")
    assert ([(layer.name, layer.status) for layer in diff.layers], diff.unchanged_layers) == (
        [("Relu_0", "added")],
        2,
    )


def test_a_measurement_or_its_profile_has_the_layers_of_a_prediction(cli, pair, write, tmp_path):
    flags = (*FLAGS[2:], "--steps", 5, "-o", profile := tmp_path / "main.profile", "--json")
    measured = write("measured.json", cli("measure", pair[0], *flags).out)
    same = cli("diff", profile, measured, "--max-latency-increase", 0, "--json").json
    assert (same["comparable"], same["layers"], same["old"]["measured"]) == (True, [], True)
    assert same["flops"]["old"] > 0 and same["peak_bytes"]["change"] == 0

    finished = cli("diff", measured, pair[0], *FLAGS[2:], "--json")
    assert finished.json["mismatches"] == ["basis: measured against predicted"]
    assert "not comparable" in finished.err
    assert {layer["name"] for layer in finished.json["layers"]} <= {"same", "middle", "reader", "gone"}
    other = json.loads(measured.read_text()) | {"processor": "another"}
    other["latency_ns"] += 1
    diff = forerun.diff(measured, other)
    assert diff.mismatches[0].startswith("processor: ")
    assert any("may be noise" in warning for warning in diff.warnings)


def test_says_what_else_differs(pair, write, calibration, tmp_path):
    def on(target, **options):
        return forerun.predict(pair[0], target, dims={"seq": 8}, **options)

    assert forerun.diff(on("t4"), on("l4")).mismatches == ["devices: t4 against l4"]
    grappler = forerun.diff(on("t4", costs="roofline"), on("t4", costs="grappler"))
    assert grappler.mismatches == ["cost model: roofline against grappler"]
    edited = forerun.diff(
        on(write("a.toml", CLUSTER)), on(write("a.toml", CLUSTER.replace("100 GB", "50 GB")))
    )
    assert edited.mismatches == ["bandwidth of npu: 1e+11 against 5e+10"]
    calibration().save(first := tmp_path / "first.json")
    calibration().model_copy(update={"created": "2026-02-02"}).save(second := tmp_path / "second.json")
    assert forerun.diff(on("local", costs=first), on("local", costs=first)).comparable
    assert (
        forerun.diff(on("local", costs=first), on("local", costs=second))
        .mismatches[0]
        .startswith("calibration")
    )


def test_says_which_side_is_inaccurate(cli, tmp_path):
    known = saved(onnx_model([node("Relu", "x", "y")], {"x": [4]}, ["y"]), tmp_path, "a.onnx")
    odd = saved(
        onnx_model([node("Odd", "x", "y", domain="com.example")], {"x": [4]}, ["y"]), tmp_path, "b.onnx"
    )
    finished = cli("diff", known, odd, "--on", "t4")
    assert "inaccurate  new:" in finished.out
    assert "new: there is no rule for Odd" in finished.err
    assert "**Inaccurate:** new" in cli("diff", known, odd, "--on", "t4", "--markdown").out


def test_a_model_beside_a_plan_is_on_the_plans_cluster(cli, write, tmp_path):
    fork = write("fork.json", task_text(task("a", 100_000), task("b", 100_000)))
    plan = forerun.optimize(fork, "2xt4", iterations=100)
    plan.save(tmp_path / "plan")
    document = cli("diff", fork, tmp_path / "plan", "--json").json
    assert (document["latency_ns"]["change"], document["comparable"]) == (-100_000, True)
    assert forerun.diff(plan, tmp_path / "plan").latency_ns.change == 0


def test_a_dimension_need_be_in_one_model_only(cli, pair, tmp_path, tasks):
    fixed = saved(stack(shape=(2, 8)), tmp_path, "fixed.onnx")
    open_ = saved(stack(), tmp_path, "open.onnx")
    assert cli("diff", fixed, open_, *FLAGS, "--json").json["layers"] == []
    assert cli("diff", tasks[0], open_, "--on", "t4", "--shape", "x=2,8,64").status == 0
    assert 'no dimension is named "depth"' in cli("diff", fixed, open_, *FLAGS, "--dim", "depth=1").error
    assert 'did you mean "seq"' in cli("diff", *pair, "--dim", "sek=1").error
    assert "add --dim seq=N" in cli("diff", fixed, open_, "--dim", "batch=1").error


@pytest.mark.parametrize(
    ("flag", "passing", "failing"),
    [
        ("--max-latency-increase", "7%", "6.99 %"),
        ("--max-latency-increase", "70ns", "0.069 US"),
        ("--max-latency-increase", "+1ms", "0"),
        ("--max-memory-increase", "7%", "6%"),
        ("--max-memory-increase", "70 B", "69b"),
    ],
)
def test_a_rise_over_the_threshold_exits_1(cli, tasks, flag, passing, failing):
    assert cli("diff", *tasks, "--on", "t4", flag, passing).status == 0
    assert cli("diff", *tasks[::-1], "--on", "t4", flag, failing).status == 0
    finished = cli("diff", *tasks, "--on", "t4", flag, failing, "--json")
    (breach,) = json.loads(finished.out)["breaches"]
    assert (finished.status, finished.err) == (1, f"failed: {breach}\n")


def test_any_rise_from_nothing_is_over_a_percentage(cli, tasks, pair):
    finished = cli("diff", tasks[0], pair[0], *FLAGS, "--max-flops-increase", "1000%", "--markdown")
    assert finished.status == 1 and "**Failed:** work rose" in finished.out
    assert cli("diff", *pair, *FLAGS, "--max-flops-increase", "1 GFLOP").status == 0


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "nan%", "1,5%", "soon", "", "5 MiB"])
def test_a_doubtful_threshold_is_refused(cli, tasks, text):
    assert "such as 5%" in cli("diff", *tasks, "--max-latency-increase", text).error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ('{"schema": 1, "latency_ns"', "not valid JSON"),
        ("[1]", "not a task graph"),
        ('{"schema": 1, "rows": []}', "not a task graph"),
        ('{"schema": 1, "latency_ns": {"old": 1, "new": 2}}', "not a task graph"),
        ('{"schema": 2, "latency_ns": 1, "nodes": []}', "version 2"),
        ('{"schema": 1, "latency_ns": 1, "nodes": []}', '"model" is missing'),
        ('{"format": "forerun-calibration"}', "a profile"),
        ('{"schema": 1}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_result_file_is_one_line(cli, write, tasks, content, cause):
    error = cli("diff", write("result.json", content), tasks[0], "--on", "t4").error
    assert cause in error and "result.json" in error


def test_names_stay_text(cli, write):
    old = write("[a](b).json", task_text(task("first")))
    new = write("new.json", task_text(*(task(f"{name}/op", 20 + index) for index, name in enumerate(NASTY))))
    shown = [name.replace("\n", "\\n") for name in NASTY]
    out = cli("diff", old, new, "--on", "t4").out
    assert all(name in out for name in shown)
    tokens = (
        MarkdownIt("commonmark").enable("table").parse(cli("diff", old, new, "--on", "t4", "--markdown").out)
    )
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert {*shown, str(old)} <= {child.content for child in inline if child.type == "code_inline"}


def test_a_slash_after_punctuation_makes_no_layer(write):
    old, new = (write(f"{ns}.json", task_text(task(NASTY[0], ns))) for ns in (1, 2))
    assert [layer.name for layer in forerun.diff(old, new, "t4").layers] == ["</script><b>"]


def test_names_in_warnings_stay_text(cli, tmp_path):
    odd = [node(name, "x", f"y{index}", domain="com.example") for index, name in enumerate(NASTY)]
    path = saved(onnx_model(odd, {"x": [4]}, [each.name for each in odd]), tmp_path)
    html = MarkdownIt("commonmark").render(cli("diff", path, path, "--on", "t4", "--markdown").out)
    assert "&lt;/script&gt;&lt;b&gt;" in html
    assert not any(tag in html for tag in ("<b>", "<em>", "<a ", " @z"))


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("to 1,154 us (+55.4 us, +56.1%), over --max 5%", "to 1,154 us (+55.4 us, +56.1%), over `--max` 5%"),
        ('of "/a_0" (node "/a"); use --shape /a_0=1,N', 'of "`/a_0`" (node "`/a`"); use `--shape /a_0=1,N`'),
        ("(@z), #1 :tada: www.example.com.", "(`@z`), `#1` `:tada`: `www.example.com`."),
    ],
)
def test_only_names_become_code_in_a_sentence(sentence, expected):
    assert prose(sentence) == expected


def test_results_at_other_sizes_or_with_tf32_are_not_comparable(pair):
    def predicted(batch, **options):
        return forerun.predict(pair[0], "l4", dims={"batch": batch, "seq": 8}, **options).to_dict()

    assert forerun.diff(predicted(2), predicted(2)).comparable
    assert "[2, 8, 64]" in forerun.diff(predicted(2), predicted(4)).mismatches[0]
    assert "tf32" in forerun.diff(predicted(2), predicted(2, tf32=False)).mismatches[0]


def test_a_model_beside_a_plan_takes_its_sizes_and_a_refusal_names_its_side(cli, pair, tmp_path):
    forerun.optimize(pair[0], "l4", dims={"batch": 2, "seq": 8}, iterations=1).save(tmp_path / "plan")
    assert cli("diff", pair[0], tmp_path / "plan", "--json").json["flops"]["change"] == 0
    assert "old.onnx: input" in cli("diff", *pair, "--on", "l4").error
    assert "the plan is for l4" in cli("predict", tmp_path / "plan", "--on", "t4").error
