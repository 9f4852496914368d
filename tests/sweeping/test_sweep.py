import csv
import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.formats.onnx import model as onnx_reader
from forerun.report.sweeps import sweep_csv
from forerun.report.wording import more_in_json
from forerun.results.sweep import NEGLIGIBLE, best_trade_offs
from forerun.sweeps import job
from tests.measuring.models import saved
from tests.samples import node, onnx_model
from tests.sweeping.models import CLUSTER, NASTY, assert_rows_equal_predict, stack


def test_each_row_is_what_predict_says(net, write):
    targets = ["t4", "2xl4", "local", str(write("npu.toml", CLUSTER))]
    options = {"policy": "fifo", "tf32": True, "threads": 1, "fetches": ["t0"]}
    sweep = forerun.sweep(net, targets, dims={"batch": [1, 512], "seq": [4, 16]}, **options)
    points = [(row["device"], row["batch"], row["seq"]) for row in sweep.rows]
    assert points == [(on, batch, seq) for on in targets for batch in (1, 512) for seq in (4, 16)]
    assert_rows_equal_predict(sweep, net, **options)
    assert [row["fits"] for row in sweep.rows[-4:]] == [True, True, False, False]
    assert not any(row["best_on_device"] for row in sweep.rows[-2:])


def test_command_gives_the_json_of_predict(cli, net):
    flags = ("--on", "t4", "--dim", "seq=8", "--costs", "grappler", "--json")
    (row,) = cli("sweep", net, *flags).json["rows"]
    predicted = cli("predict", net, *flags).json
    scalars = [
        key for key, value in predicted.items() if not isinstance(value, list | dict) and key != "schema"
    ]
    assert {key: row[key] for key in scalars} == {key: predicted[key] for key in scalars}


def test_model_is_read_once_and_bound_once_for_all_devices(net, monkeypatch):
    reads, binds = [], []
    skim, bind = onnx_reader.skim, onnx_reader.OnnxModel.bind
    monkeypatch.setattr(onnx_reader, "skim", lambda path: reads.append(path) or skim(path))
    monkeypatch.setattr(onnx_reader.OnnxModel, "bind", lambda *given: binds.append(1) or bind(*given))
    forerun.sweep(net, ["t4", "l4", "a40"], dims={"batch": [1, 2, 3, 4], "seq": 8})
    assert (len(reads), len(binds)) == (1, 4)


def test_a_point_that_fails_is_a_row(cli, tmp_path):
    pooled = onnx_model([node("Add", "x w", "y")], {"x": ["n", "width"]}, ["y"], {"w": [4]})
    path = saved(pooled, tmp_path)
    rows = cli("sweep", path, "--on", "t4", "--dim", "n=2", "--dim", "width=3,4,5", "--json").json["rows"]
    assert [bool(row["error"]) for row in rows] == [True, False, True]
    assert rows[0]["error"] in cli("predict", path, "--on", "t4", "--dim", "n=2", "--dim", "width=3").error
    assert (rows[0].keys(), rows[0]["latency_ns"], rows[0]["best"]) == (rows[1].keys(), None, False)
    assert "2 failed" in cli("sweep", path, "--on", "t4", "--dim", "n=2", "--dim", "width=3,4,5").out


def test_a_fault_in_one_prediction_costs_one_row(net, monkeypatch):
    def faulty(workload, cluster, options, estimate=job.estimate):
        return 1 / 0 if cluster.names == ["t4"] else estimate(workload, cluster, options)

    monkeypatch.setattr(job, "estimate", faulty)
    rows = forerun.sweep(net, ["t4", "l4"], dims={"seq": 2}).rows
    assert [row["error"] for row in rows] == ["ZeroDivisionError: division by zero", None]


def test_a_target_without_the_costs_is_rows(net, calibration, tmp_path):
    calibration().save(path := tmp_path / "c.json")
    rows = forerun.sweep(net, ["t4", "local"], dims={"seq": 2}, costs=path).rows
    assert "calibration of a CPU" in rows[0]["error"]
    assert rows[1]["cost_model"] == "calibrated"


def test_a_plan_keeps_its_placement_at_each_size(tmp_path):
    net = saved(stack((256,) * 5), tmp_path)
    plan = forerun.optimize(net, "2xt4", goal="throughput", iterations=100, dims={"batch": 64, "seq": 64})
    plan.save(tmp_path / "plan")
    sweep = forerun.sweep(tmp_path / "plan", dims={"batch": [64, 128]})
    assert_rows_equal_predict(sweep, tmp_path / "plan", {"t4:0, t4:1": None})
    assert all(row["interval_ns"] < 0.7 * row["latency_ns"] for row in sweep.rows)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--dim", "sek=1,2"), 'did you mean "seq"'),
        (("--dim", "batch=1,2"), "add --dim seq=N"),
        (("--dim", "seq=1,x"), "like --dim batch=1,2,4"),
        (("--dim", "seq="), "like --dim batch=1,2,4"),
        (("--dim", "seq=1,024"), "write 1024"),
        (("--dim", "seq=4,-1"), "whole numbers"),
        (("--dim", "seq=1", "--dim", "seq=2"), "two values"),
        (("--dim", "seq=1", "--on", "t5"), "t5"),
        (("--dim", "seq=1", "--costs", "rofline"), 'did you mean "roofline"'),
        (("--dim", "seq=1", "--policy", "fiffo"), 'did you mean "fifo"'),
        (("--dim", "seq=1", "--dtype", "int3,int5"), "the choices are"),
        (("--dim", "seq=1", "-o", "table.xlsx"), ".csv or .json"),
        (("--dim", "seq=1", "-o", "nowhere/table.csv"), "no folder"),
        (("--dim", "seq=1", "--scheduler", " "), "needs an address"),
        (("--dim", "seq=1", "--scheduler", "127.0.0.1:1", "--workers", "2"), "cannot be used with"),
    ],
)
def test_bad_input_is_one_line(cli, net, flags, cause):
    assert cause in cli("sweep", net, "--on", "t4", *flags).error


@pytest.mark.parametrize("dims", [{"a": range(400), "b": range(400)}, {"a": range(10**12)}, {"a": count()}])
def test_too_many_points_are_refused_before_the_model_is_read(dims):
    with pytest.raises(forerun.InputError, match="100,000"):
        forerun.sweep("absent.onnx", "t4", dims=dims)


def test_values_may_be_typed_loosely(cli, net):
    clean = cli("sweep", net, "--on", "t4", "--dim", "seq=1,2", "--json").json
    assert (
        cli("sweep", net, "--on", "t4", "--on", "t4", "--dim", " seq = [1, 2, 2,] ", "--json").json == clean
    )


def test_best_is_among_points_that_do_the_same_work(net):
    slow, fast = (
        forerun.Device(name, flops={"float32": rate}, bandwidth=1e18, launch_ns=1000)
        for name, rate in (("slow", 1e9), ("fast", 1e10))
    )
    sweep = forerun.sweep(net, [slow, fast], dims={"batch": [1, 1000, 2000], "seq": [1, 2]})
    # The launches are paid off by a batch of 1,000, so twice that only adds latency and memory.
    best = [(row["device"], row["batch"], row["seq"]) for row in sweep.best]
    assert best == [("fast", 1, 1), ("fast", 1, 2), ("fast", 1000, 1), ("fast", 1000, 2)]
    assert [row["best_on_device"] for row in sweep.rows[:6]] == [True] * 4 + [False] * 2
    assert sweep.rows[2]["samples_per_second"] == 1000 * 1e9 / sweep.rows[2]["latency_ns"]


@pytest.mark.parametrize(
    ("shape", "batch"),
    [(("unk__7", "length"), "unk__7"), (("length", "batch_size"), "batch_size"), (("seq", "width"), None)],
)
def test_the_batch_is_found_by_name_or_by_place(shape, batch):
    assert (
        forerun.sweep(stack(shape=shape), "t4", dims={shape[0]: [1, 2], shape[1]: [3, 4]}).batch_axis == batch
    )


@given(st.lists(st.tuples(*[st.integers(95, 110)] * 3), min_size=1, max_size=30))
def test_front_holds_nothing_beaten_and_covers_all_else(costs):
    front = [costs[index] for index in best_trade_offs(costs)]
    for point in front:
        assert not any(other != point and all(map(int.__le__, other, point)) for other in costs)
    for point in costs:
        assert any(all(a <= b * (1 + NEGLIGIBLE) for a, b in zip(kept, point, strict=True)) for kept in front)


def test_tables_hold_the_rows(cli, net, tmp_path):
    flags = ("sweep", net, "--on", "t4", "--dim", "seq=1,2")
    document = cli(*flags, "--json", "-o", tmp_path / "t.JSON").json
    assert json.loads((tmp_path / "t.JSON").read_text()) == document
    assert cli(*flags, "-o", tmp_path / "t.csv").status == 0
    with (tmp_path / "t.csv").open(newline="") as file:
        for line, row in zip(csv.DictReader(file), document["rows"], strict=True):
            assert (int(line["seq"]), int(line["latency_ns"])) == (row["seq"], row["latency_ns"])
            assert (line["fits"], line["error"], line["warnings"]) == ("true", "", row["warnings"][0])


def test_a_long_table_shows_the_best_rows(cli, net):
    out = cli("sweep", net, "--on", "t4", "--dim", "seq=9", "--dim", f"batch={[*range(1000, 1120)]}").out
    assert "120 points" in out and "more rows are in" in out and len(out.splitlines()) < 110


@pytest.mark.parametrize("name", ["[red]", "=1+1", "</script><b>"])
def test_names_stay_text_in_csv_and_html(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=cmd.toml").write_text(CLUSTER)
    path = saved(stack(shape=(1, name)), tmp_path, "@net.onnx")
    sweep = forerun.sweep(path, "=cmd.toml", dims={name: [1, 2]})

    header, first, _ = csv.reader(sweep_csv(sweep).splitlines())
    assert (header[1].removeprefix("'"), first[0]) == (name, "'=cmd.toml")
    assert not any(cell.startswith(("=", "@")) for cell in (*header, *first))
    assert "</script><b>" not in sweep.to_html()


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    path = saved(stack(shape=NASTY[:2]), tmp_path)
    out = cli("sweep", path, "--on", "t4", "--dim", f"{NASTY[0]}=1", "--dim", f"{NASTY[1]}=2").out
    assert out.splitlines()[2].split()[:3] == ["device", *NASTY[:2]]


def test_a_dimension_named_like_a_column_gets_its_own():
    (row,) = forerun.sweep(stack(shape=("device", "flops")), "t4", dims={"device": 2, "flops": 3}).rows
    assert (row["device"], row["dim device"], row["dim flops"]) == ("t4", 2, 3)
    assert row["flops"] > 2 * 6 * 64 * 64 * 2


def test_it_prints_as_the_command_does_with_the_notes_of_its_points(cli, net):
    sweep = forerun.sweep(net, "t4", dims={"batch": [1, 2], "seq": 8})
    assert f"{sweep}\n" == cli("sweep", net, "--on", "t4", "--dim", "batch=1,2", "--dim", "seq=8").out
    assert forerun.predict(net, "t4", dims={"seq": 8}).notes[0] in str(sweep)
    assert list(sweep.to_dict()) == ["schema", "model", "axes", "batch_axis", "warnings", "rows"]


def test_a_language_model_has_its_setting_and_its_answer(write, tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    write("config.json", json.dumps({"model_type": "llama", "vocab_size": 100, **sizes}))
    source, options = f"hf:{tmp_path}", {"mode": "decode", "engine": "serving"}
    sweep = forerun.sweep(source, "2xl4", dims={"batch": [2, 4], "context": 16}, **options)
    answer = forerun.predict(source, "2xl4", dims={"batch": 4, "context": 16}, **options).language_model
    keys = sweep.rows[1].keys() & vars(answer).keys()
    assert {"mode", "engine", "dtype", "samples_per_second", "tokens_per_second"} <= keys
    assert {key: sweep.rows[1][key] for key in keys} == {key: getattr(answer, key) for key in keys}
    assert all(
        "decode in float32, as a serving engine" in text.lower()
        for text in (" ".join(str(sweep).split()), sweep.to_html())
    )


def test_one_more_is_singular():
    assert [more_in_json(1), more_in_json(2)] == ["1 more is in --json", "2 more are in --json"]


def test_threads_are_an_axis(cli, net):
    sweep = cli("sweep", net, "--threads", "1,2", "--dim", "seq=4,8", "--json").json
    assert sweep["axes"] == ["device", "threads", "seq"]
    for row in sweep["rows"]:
        alone = forerun.predict(net, threads=row["threads"], dims={"seq": row["seq"]})
        assert (row["device"], row["latency_ns"]) == ("local", alone.latency_ns)
    assert [row["threads"] for row in sweep["rows"]] == [1, 1, 2, 2]
    assert "--threads 1,2,4" in cli("sweep", net, "--threads", "many").error


def test_a_wide_table_cuts_no_name():
    name = "the_length_of_the_input"
    model = onnx_model([node("Relu", "x", "y")], {"x": [f"{n}{name}" for n in "abcd"]}, ["y"])
    text = str(
        forerun.sweep(model, ["a100-sxm-40gb", "a100-sxm-80gb"], dims={f"{n}{name}": 2 for n in "abcd"})
    )
    assert "a100-sxm-40gb " in text and "a100-sxm-80gb " in text and "…" not in text
