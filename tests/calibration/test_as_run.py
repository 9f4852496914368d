"""The graph that runs, against ONNX Runtime's own profiler and against counts by hand."""

import numpy as np
import onnx
import pytest

import forerun
from forerun.runtimes.onnxruntime import optimized
from forerun.runtimes.onnxruntime.engine import as_run
from forerun.runtimes.onnxruntime.session import end_profiling, open_session, session_options
from tests.onnx_format.small_models import parse

BLOCK = """
g (float[batch,16,12,12] x) => (float[batch,16,12,12] y) {
    ["/a/conv"] c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)
    ["/a/norm"] n1 = BatchNormalization (c1, scale, bias, mean, var)
    ["/a/relu"] r1 = Relu (n1)
    ["/b/conv"] c2 = Conv <pads = [1, 1, 1, 1]> (r1, w2)
    ["/b/add"] sum = Add (c2, r1)
    ["/b/relu"] y = Relu (sum)
}"""


def block():
    statistics = dict.fromkeys(("scale", "bias", "mean", "var"), (16,))
    return parse(BLOCK, w1=(16, 16, 3, 3), w2=(16, 16, 3, 3), **statistics)


@pytest.fixture
def path(tmp_path):
    onnx.save(block(), tmp_path / "block.onnx")
    return tmp_path / "block.onnx"


def working(workload):
    return [node for node in workload.cut().graph if node.inputs and not node.op.implicit]


def live_bytes(model, calibrated, **options):
    device = forerun.predict(model, costs=calibrated, threads=1, **options).devices["local"]
    return device.peak_bytes - device.persistent_bytes


def test_nodes_and_their_order_are_the_profilers(path, tmp_path):
    options = session_options(1)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = open_session(path, options)
    session.run(None, {"x": np.ones((2, 16, 12, 12), np.float32)})
    nodes = working(as_run(forerun.load(path, dims={"batch": 2})))
    assert [(n.name, n.op.type) for n in nodes] == [(e.name, e.op) for e in end_profiling(session)[0]]


def test_each_of_the_users_nodes_is_in_one_kernel_with_its_layer(path):
    run = as_run(forerun.load(path))
    first, second = (node for node in working(run) if node.op.work.matrix_flops)
    assert (first.layer, run.origins[first.name]) == ("a", ("/a/conv", "/a/norm", "/a/relu"))
    assert (second.layer, run.origins[second.name][0]) == ("b", "/b/conv")
    assert sorted(name for names in run.origins.values() for name in names) == sorted(
        node.name for node in block().graph.node
    )


def test_devices_are_carried_over(path):
    workload = forerun.load(path)
    devices = {node.name: f"cpu:{int(node.layer == 'b')}" for node in working(workload)}
    run = as_run(workload.with_graph(workload.graph.with_devices(devices)))
    assert {(node.layer, node.device) for node in working(run)} == {("a", "cpu:0"), ("b", "cpu:1")}


@pytest.mark.parametrize("cut", [{"fetches": ["c1"]}, {"feeds": ["r1"]}])
def test_feeds_and_fetches_cut_what_runs(path, cut):
    nodes = working(as_run(forerun.load(path, **cut)))
    assert sum(node.op.work.matrix_flops for node in nodes) == 2 * 144 * 16 * 16 * 9


def test_the_runtime_is_asked_once_for_all_sizes_and_again_for_a_changed_file(path, home, monkeypatch):
    as_run(forerun.load(path))
    with monkeypatch.context() as patch:
        patch.setattr(optimized, "Child", None)
        assert as_run(forerun.load(path, dims={"batch": 5})).graph.spec("y").shape == (5, 16, 12, 12)
    (kept,) = (home / "graphs").iterdir()
    assert kept.stat().st_size < 16 * 16 * 9 * 4  # less than one weight
    changed = block()
    changed.graph.node[-1].op_type = "Sin"
    onnx.save(changed, path)
    assert "Sin" in [node.op.type for node in working(as_run(forerun.load(path)))]


def test_missing_weights_give_the_same_graph(path, tmp_path):
    bare = tmp_path / "bare.onnx"
    onnx.save(block(), bare, save_as_external_data=True, location="gone")
    (tmp_path / "gone").unlink()
    whole, without = (
        [(n.op.type, n.op.outputs) for n in working(as_run(forerun.load(p)))] for p in (path, bare)
    )
    assert without == whole


def test_a_model_that_the_runtime_cannot_load_is_taken_as_written():
    workload = forerun.load(parse("g (float[8] x) => (float[8] y) { y = custom.Mystery (x) }"))
    run = as_run(workload)
    assert run.graph is workload.graph
    assert "Mystery" in run.warnings[-1]
    assert "predicted as written" in run.warnings[-1]


def test_branches_and_trips_are_honoured():
    text = """g (float[4,8] x, bool c, int64 n) => (float[4,8] z) {
        unused = Identity (x)
        y = If (c) <then_branch = t () => (float[4,8] a) { a = MatMul (unused, w) },
                    else_branch = e () => (float[4,8] b) { b = Neg (x) }>
        z = Loop (n, , y) <body = body (int64 i, bool go, float[4,8] v) => (bool on, float[4,8] u) {
            on = Identity (go)
            u = MatMul (v, w)
        }>
    }"""
    for taken in (False, True):
        workload = forerun.load(parse(text, w=(8, 8)), branches={"If_1": taken}, trips={"Loop_2": 10})
        run = as_run(workload)
        assert run.graph is not workload.graph
        assert sum(n.op.work.matrix_flops * n.repeats for n in working(run)) == 512 * (10 + taken)


def test_shape_arithmetic_takes_time(calibrated):
    text = "g (float[n,8] x) => (int64[2] y) { s = Shape (x)  y = Mul (s, s) }"
    nodes = forerun.predict(parse(text), costs=calibrated, threads=1).nodes
    assert [(node.op, node.end_ns > node.start_ns) for node in nodes] == [("Shape", True), ("Mul", True)]


def test_an_activation_works_in_place(calibrated):
    # The input, what Sin made and Tanh overwrote, and one number.
    text = "g (float[1000] x) => (float[1] y) { a = Sin (x)  b = Tanh (a)  y = ReduceMax (b) }"
    assert live_bytes(parse(text), calibrated) == 4000 + 4000 + 4


@pytest.mark.parametrize(("extent", "held"), [("1000", 4000), ("?", 0)])
def test_a_dead_buffer_is_held_for_a_later_tensor_known_to_be_as_large(calibrated, extent, held):
    text = f"""g (float[{extent}] x) => (float[1] y) {{
        a = Sin (x)  s = ReduceMax (a)  wide = Expand (s, size)  m = ReduceMin (wide)
        b = Mul (x, m)  y = ReduceMax (b)
    }}"""
    peak = live_bytes(parse(text, size=np.array([5000])), calibrated, shapes={"x": [1000]})
    assert peak == pytest.approx(4000 + 20_000 + held, abs=8)


def test_a_kernels_scratch_counts(calibrated):
    # Columns of 4 channels × 2×2 taps × 10×10 positions, beside the input and the output.
    text = "g (float[1,8,10,10] x) => (float[1,4,20,20] y) { y = ConvTranspose <strides = [2, 2]> (x, w) }"
    assert live_bytes(parse(text, w=(8, 4, 2, 2)), calibrated) == 4 * (800 + 1600 + 1600)
