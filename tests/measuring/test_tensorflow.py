import numpy as np
import pytest

import forerun
from forerun.costs.calibrated.curves import Curves
from forerun.costs.calibrated.fitting import Timings
from forerun.graph.builder import graph_of
from forerun.runtimes.calibration.calibrator import calibrator_named
from forerun.runtimes.shapes import with_real_shapes

tf = pytest.importorskip("tensorflow")

from dataclasses import replace  # noqa: E402

from forerun.api.calibrating import fitted  # noqa: E402
from forerun.costs.calibrated import tensorflow as kernels  # noqa: E402
from forerun.estimate.measured import Calibrated  # noqa: E402
from forerun.runtimes.tensorflow import probing, session  # noqa: E402
from forerun.runtimes.tensorflow.engine import as_run, serialized  # noqa: E402


class Network(tf.Module):
    def __init__(self):
        self.kernel, self.bias = tf.Variable(tf.fill((3, 3, 32, 32), 0.5)), tf.Variable(tf.ones(32))

    @tf.function(input_signature=[tf.TensorSpec((None, 48, 48, 32), name="image")])
    def serve(self, image):
        with tf.name_scope("block"):
            features = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(image, self.kernel, 1, "VALID"), self.bias))
        return -tf.reduce_mean(features, (1, 2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    network, folder = Network(), tmp_path_factory.mktemp("saved")
    tf.saved_model.save(network, str(folder), network.serve)
    return folder


def test_a_saved_model_is_measured_by_its_fused_kernels(cli, folder):
    result = cli("measure", folder, "--dim", "batch=2", "--steps", 4, "--threads", 1, "--json").json
    slowest = max(result["nodes"], key=lambda node: node["end_ns"] - node["start_ns"])
    assert (result["runtime"], len(result["samples_ns"])) == ("tensorflow", 4)
    assert (slowest["op"], slowest["layer"].rpartition("/")[2]) == ("_FusedConv2D", "block")
    assert {name.rpartition("/")[2] for name in slowest["origins"]} >= {"Conv2D", "BiasAdd", "Relu"}
    assert slowest["matrix_flops"] == result["matrix_flops"] == 2 * 2 * 46 * 46 * 9 * 32 * 32
    assert not any("are used" in warning or "no node" in warning for warning in result["warnings"])


def test_a_rewritten_saved_model_keeps_the_values_of_its_variables(folder, tmp_path):
    workload = forerun.load(folder)
    (negated,) = (node for node in workload.graph if node.op.type == "Neg")
    bypassed = (
        replace(node, inputs=negated.inputs) if node.inputs == negated.outputs else node
        for node in workload.graph
    )
    (tmp_path / "graph.pb").write_bytes(serialized(workload.with_graph(graph_of(bypassed)), as_read=False))
    with session.open_session(tmp_path / "graph.pb", folder, session.config(1)) as opened:
        (result,) = opened.run(workload.fetches, {f"{workload.feeds[0]}:0": np.ones((1, 48, 48, 32))})
    assert result.tolist() == [[9 * 32 * 0.5 + 1] * 32]


def test_one_run_settles_shapes_branches_and_trips():
    weight = tf.Variable(tf.ones((8, 8)))

    @tf.function(input_signature=[tf.TensorSpec((8, 8), name="x"), tf.TensorSpec((), tf.int32, name="count")])
    def function(x, count):
        found = tf.where(x > 0, name="found")
        _, y = tf.while_loop(lambda i, _: i < count, lambda i, y: (i + 1, y @ weight), (0, x))
        return found, tf.cond(count > 100, lambda: y @ y, lambda: -y)

    workload = with_real_shapes(forerun.load(function), {"x": np.eye(8), "count": 5})
    assert workload.graph.spec("found").shape == (8, 2)
    assert [node.repeats for node in workload.cut().graph if node.op.type == "MatMul"] == [5]
    assert not workload.warnings


@pytest.fixture(scope="module")
def probed():
    """The probes, with the outputs that TensorFlow gives them."""
    return probing.Probing([1]).timings()[1].ops


def test_every_probe_runs_and_is_of_one_class(probed):
    assert [op.type for op in probed if len(kernels.kernels(op) or ()) != 1] == []


def test_a_made_up_machine_is_recovered_from_the_probes_and_prices_a_whole_model(probed, folder):
    """Its only costs are 1 us an op and 10 ps a FLOP of the kernels that count FLOPs."""
    time_ns = [1000 + 0.01 * kernels.kernels(op)[0].terms.get("flops", 0) for op in probed]
    calibration = fitted(calibrator_named("tensorflow"), {1: Timings(probed, np.array([time_ns] * 3))})
    prediction = forerun.predict(folder, costs=Calibrated(calibration), threads=1)
    (fused,) = (node for node in prediction.nodes if node.op == "_FusedConv2D")
    assert fused.end_ns - fused.start_ns == pytest.approx(0.01 * 2 * 46 * 46 * 9 * 32 * 32, rel=0.01)
    assert prediction.share_by_basis == {"calibrated": 1.0}
    assert all(
        Curves(calibration, 1).read(kernels.guess(op)) for op in as_run(forerun.load(folder)).graph.ops
    )


def test_an_op_without_a_curve_is_timed_alone_unless_it_has_state():
    function = tf.function(lambda x: tf.nn.lrn(x) + tf.random.normal(x.shape))
    graph = forerun.load(function.get_concrete_function(tf.TensorSpec((1, 8, 8, 16)))).graph
    ops = {op.type: op for op in graph.ops}
    assert kernels.kernels(ops["LRN"]) is None
    assert probing.time_alone(ops["LRN"], 1) > 0
    assert probing.time_alone(ops["RandomStandardNormal"], 1) is None
