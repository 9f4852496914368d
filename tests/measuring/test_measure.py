import json
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

import forerun
from forerun.graph.builder import graph_of
from forerun.runtimes.node_times import node_times
from forerun.runtimes.runtime import KernelRun
from forerun.runtimes.shapes import with_real_shapes
from forerun.runtimes.statistics import robust_mean
from tests.measuring import models
from tests.measuring.models import saved
from tests.samples import node, onnx_model, task, task_text

MIB = 1 << 20


def times(result):
    return {each.name: each.end_ns - each.start_ns for each in result.nodes}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(models.two_layers(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def measured(path):
    return forerun.measure(path, dims={"batch": 64}, steps=9, threads=1)


@pytest.fixture(scope="module")
def profile(measured, path):
    measured.save(path.with_name("profile.json"))
    return path.with_name("profile.json")


def test_the_latency_is_the_robust_mean_and_the_nodes_add_up_to_it(measured):
    assert len(measured.samples_ns) == 9
    assert measured.latency_ns == int(robust_mean(measured.samples_ns)) == sum(times(measured).values())
    assert times(measured)["big/product"] > 4 * times(measured)["small/product"] > 0
    assert measured.share_by_basis == {"measured": 1.0}
    assert measured.matrix_flops == 2 * 64 * (1024 * 512 + 512 * 32)


def test_the_profilers_overhead_is_taken_off_before_scaling():
    graph = forerun.load(models.two_layers(1)).graph
    run = [KernelRun("big/product", "MatMul", 106_000), KernelRun("renamed", "Tanh", 8000)]
    slow = [kernel._replace(duration_ns=10**6) for kernel in run]
    found = node_times(graph, [run, slow, run], latency_ns=51_000)
    assert (found.by_node, found.profiled_ns) == ({"big/product": 50_000, "big/tanh": 1000}, 114_000)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured on Linux only")
def test_peak_memory_is_what_is_live_at_once():
    """The caller's input, and two more tensors of 16 MiB: never all five."""
    chain = [node("Sin", "x", "a"), node("Cos", "a", "b"), node("Sin", "b", "c"), node("Cos", "c", "y")]
    result = forerun.measure(models.model(chain, {"x": [4, MIB]}, {"y": [4, MIB]}), steps=1, threads=1)
    assert result.memory_measured
    assert result.devices["local"].peak_bytes == pytest.approx(48 * MIB, abs=MIB)


def test_an_estimator_runs_a_rewritten_graph_with_the_stored_fetches(path):
    workload = forerun.load(path, dims={"batch": 2})
    estimator = forerun.MeasuringCostEstimator(forerun.load_cluster(threads=1), steps=6, concurrency=2)
    estimator.initialize(workload)
    nodes = [
        replace(n, inputs=("big/product", "w2")) if n.name == "small/product" else n for n in workload.graph
    ]
    result = estimator.predict_costs(graph_of(nodes))
    assert [each.op for each in result.nodes] == ["MatMul", "MatMul"]
    assert len(result.samples_ns) == 6 and result.runs_per_second == pytest.approx(1e9 / result.interval_ns)
    assert result.cost_graph["big/product"]


def test_the_command_gives_json_a_trace_a_profile_and_a_verdict(cli, path, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((3, 1024)))
    files = ("--inputs", tmp_path / "in.npz", "--trace", tmp_path / "t.json", "-o", tmp_path / "p.json")
    done = cli("measure", path, "--steps", 3, "--fetch", "big/tanh", "--max-latency", "1ns", "--json", *files)
    document = json.loads(done.out)
    assert done.status == 1 and "over --max-latency" in done.err
    assert (len(document["samples_ns"]), document["runtime"]) == (3, "onnxruntime")
    assert document["nodes"][-1]["outputs"][0]["shape"] == [3, 512]
    assert "big/tanh" in (tmp_path / "t.json").read_text()
    assert json.loads((tmp_path / "p.json").read_text())["latency_ns"] == document["latency_ns"]


def test_a_profile_prices_the_model_and_any_cut_of_it(cli, path, profile, measured):
    flags = (path, "--dim", "batch=64", "--costs", profile, "--threads", 1, "--json")
    whole, part = cli("predict", *flags).json, cli("predict", *flags, "--fetch", "big/product").json
    assert (whole["latency_ns"], whole["share_by_basis"]) == (measured.latency_ns, {"measured": 1.0})
    assert part["latency_ns"] == times(measured)["big/product"]
    assert (
        "measured on a CPU"
        in cli("predict", path, "--dim", "batch=64", "--costs", profile, "--on", "h100-sxm").error
    )


def test_a_profile_of_something_else_is_refused(cli, path, profile, tmp_path, write):
    assert "float32[64,1024], but here it is float32[2,1024]" in (
        cli("predict", path, "--dim", "batch=2", "--costs", profile).error
    )
    other = models.model([node("Neg", "z", "y")], {"z": [1]}, {"y": [1]})
    assert "another model" in cli("predict", saved(other, tmp_path), "--costs", profile).error
    for change, message in ({"version": 2}, "version 2"), ({"latency_ns": -1}, "latency_ns"):
        damaged = write("damaged.json", json.dumps(json.loads(profile.read_text()) | change))
        assert message in cli("predict", path, "--costs", damaged).error


def test_sizes_that_depend_on_data_come_from_the_run_and_stay_in_the_profile(tmp_path):
    path, x = saved(models.selecting(), tmp_path), np.arange(100) - 92
    assert forerun.predict(path).ops_with_unknown_shapes
    result = forerun.measure(path, inputs={"x": x}, steps=1)
    result.save(tmp_path / "p.json")
    for each in result, forerun.predict(path, costs=str(tmp_path / "p.json")):
        assert (each.nodes[-1].outputs[0].shape, each.inaccurate, each.flops) == ((1, 7), False, result.flops)


def test_one_run_settles_branches_and_trips():
    branch = with_real_shapes(forerun.load(models.branching()), {"flag": False})
    assert "negated" in branch.graph and "product" not in branch.graph and not branch.warnings
    assert with_real_shapes(forerun.load(models.looping()), {"count": 11}).graph["next"].repeats == 11
    static = forerun.load(models.two_layers(1))
    assert with_real_shapes(static) is static


def test_the_time_of_a_loop_is_in_its_body_and_counted_once():
    result = forerun.measure(models.looping(256), inputs={"count": 10}, steps=3, threads=1)
    assert result.matrix_flops == 10 * 2 * 256**3
    assert 0.7 * result.latency_ns < times(result)["next"] <= result.latency_ns


def test_missing_weights_are_stood_in_for():
    proto = onnx_model([node("MatMul", "x w", "y")], {"x": [8, 256]}, ["y"], {"w": [256, 256]})
    result = forerun.measure(proto, steps=1)
    assert any("random weights are used" in warning for warning in result.warnings)
    assert result.devices["local"].persistent_bytes == 256 * 256 * 4


def test_a_hang_is_stopped(cli, tmp_path):
    path, before = saved(models.looping(), tmp_path), psutil.Process().children()
    done = cli("measure", path, "--trips", f"loop={10**12}", "--timeout", "1.5", "-o", tmp_path / "p.json")
    assert done.error.endswith("on ONNX Runtime did not finish within the time limit of 1.5 s")
    assert psutil.Process().children() == before and not (tmp_path / "p.json").exists()


def test_what_cannot_be_measured_is_refused_in_one_line(cli, path, write, tmp_path):
    custom = onnx_model([node("Secret", "x", "y", domain="com.example")], {"x": [4]}, ["y"])
    np.savez(tmp_path / "unnamed.npz", np.ones((1, 1024)))
    for arguments, message in [
        ([write("tasks.json", task_text(task("a")))], "no ops that a runtime knows"),
        ([path, "--runtime", "TensorFlow"], "is a model for onnxruntime"),
        ([path, "--runtime", "onxruntime"], 'did you mean "onnxruntime"'),
        ([path, "--provider", "abacus"], 'no provider "abacus"'),
        ([path, "--steps", 0], "--steps"),
        ([path, "--timeout", 0], "--timeout"),
        ([path, "-o", path], "it is an input"),
        ([path, "--inputs", tmp_path / "unnamed.npz"], '"arr_0"'),
        ([path, "--dim", f"batch={10**12}"], "would run out of memory"),
        ([saved(custom, tmp_path)], "Secret"),
    ]:
        assert message in cli("measure", *arguments).error
    with pytest.raises(forerun.InputError, match="runs happen on this machine"):
        forerun.MeasuringCostEstimator(forerun.load_cluster("h100-sxm"), steps=1)


def test_compare_sets_fused_kernels_against_all_their_nodes(cli, tmp_path):
    nodes = [
        node("MatMul", "x w", "a/product"),
        node("Add", "a/product b", "a/sum"),
        node("Sin", "a/sum", "b/y"),
    ]
    stored = {"w": models.weight(256, 256), "b": models.weight(256)}
    path = saved(models.model(nodes, {"x": [64, 256]}, {"b/y": [64, 256]}, stored), tmp_path)
    document = cli("compare", path, "--steps", 3, "--costs", "roofline", "--json").json
    alone = times(forerun.predict(path, costs="roofline"))
    predicted = {row["name"]: row["predicted_ns"] for row in document["op_types"]}
    assert predicted == {"Gemm": alone["a/product"] + alone["a/sum"], "Sin": alone["b/y"]}
    assert {row["name"] for row in document["layers"]} == {"a", "b"}
    for rows in document["op_types"], document["layers"], document["nodes"]:
        assert sum(row["measured_ns"] for row in rows) == document["measured_ns"]
        assert abs(rows[0]["miss_ns"]) >= abs(rows[1]["miss_ns"])
    shown = cli("compare", path, "--steps", 1, "--costs", "roofline", "--report", tmp_path / "r.html").out
    assert "predicted (roofline)" in shown and "Gemm" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_profile_that_lacks_few_ops_but_most_of_the_work_is_refused(cli, path, profile, write):
    def without(name):
        document = json.loads(profile.read_text())
        del document["nodes"][name]
        return cli(
            "predict", path, "--dim", "batch=64", "--costs", write("p.json", json.dumps(document)), "--json"
        )

    assert "another model" in without("big/product").error
    guessed = without("small/product").json
    assert guessed["inaccurate"]
    assert (guessed["latency_range_ns"] is None) == (guessed["share_by_basis"]["guess"] > 0.02)
