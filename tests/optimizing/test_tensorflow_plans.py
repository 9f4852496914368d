import numpy as np
import pytest

import forerun
from tests.optimizing.networks import document_of, normal, pair_of_cpus

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1


def towers():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [32, 32], name="x")
        ends = [
            tf.tanh(tf.tanh(x @ tf.constant(normal(32, 32) * scale)) @ tf.constant(normal(32, 32) / scale))
            for scale in (0.1, 0.2, 0.3, 0.4)
        ]
        chosen = tf.cond(x[0, 0] > 0, lambda: ends[0] * 2, lambda: ends[1] - 1)
        tf.add_n([chosen, *ends], name="y")
    return graph.as_graph_def()


def in_session(graph_def, x):
    """The result, and the devices on which products really ran."""
    options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        tf.import_graph_def(graph_def, name="")
        y = session.run("y:0", {"x:0": x}, options=options, run_metadata=metadata)
    return y, {
        each.device[-5:] for part in metadata.partition_graphs for each in part.node if "MatMul" in each.op
    }


def test_a_placed_graph_runs_on_two_logical_cpus(tmp_path):
    (path := tmp_path / "towers.pb").write_bytes(towers().SerializeToString())
    plan = forerun.optimize(path, pair_of_cpus(), iterations=2000)
    plan.save(tmp_path / "plan")
    assert forerun.predict(tmp_path / "plan").latency_ns == plan.after < 0.7 * plan.before
    placed = v1.GraphDef.FromString((tmp_path / "plan/placed.pb").read_bytes())
    assert any(name.startswith("^") for each in placed.node for name in each.input)
    assert document_of(tmp_path / "plan")["stages"][0]["session_options"]["device_count"] == {"CPU": 2}
    for x in (normal(32, 32), -normal(32, 32)):
        found, devices = in_session(placed, x)
        np.testing.assert_allclose(found, in_session(towers(), x)[0], atol=1e-4)
        assert devices == {"CPU:0", "CPU:1"}


@pytest.fixture
def saved_model(tmp_path):
    module = tf.Module()
    module.weights = [tf.Variable(normal(32, 32) * scale) for scale in (0.1, 0.2, 0.3, 0.4)]

    @tf.function(input_signature=[tf.TensorSpec([32, 32])])
    def serve(x):
        for weight in module.weights:
            x = tf.tanh(x @ weight)
        return x

    module.serve = serve
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=serve)
    return tmp_path / "saved"


def test_a_saved_model_is_split_inside_its_function_and_keeps_its_variables(saved_model, tmp_path):
    plan = forerun.optimize(saved_model, pair_of_cpus(), goal="throughput", iterations=100)
    plan.save(tmp_path / "plan")
    assert plan.after < 0.6 * plan.before
    result = forerun.run(tmp_path / "plan", steps=5)
    assert (result.outputs_match, result.predicted) == (True, plan.after)
    assert not any("are used" in warning for warning in result.warnings)


def test_a_function_is_one_node_to_an_optimizer_without_the_library(saved_model):
    class Looks(forerun.GraphOptimizer):
        def optimize(self, cluster, workload):
            self.graph = workload.graph
            return workload.graph.with_devices({})

    workload, optimizer = forerun.load(saved_model), Looks()
    result = forerun.run_optimizers([optimizer], pair_of_cpus(), workload, strict=True)
    assert "MatMul" in {op.type for op in workload.graph.ops} - {op.type for op in optimizer.graph.ops}
    assert result.attempts[0].score == result.before.latency_ns


def test_clean_ups_spare_random_ops_and_reads_of_variables():
    with tf.Graph().as_default() as graph:
        x, variable = v1.placeholder(tf.float32, [8], name="x"), tf.Variable(normal(8))
        noise = [tf.random.uniform([8]) for _ in range(2)]
        reads = [variable.read_value() for _ in range(2)]
        tf.add_n([tf.sin(tf.identity(x)), tf.sin(x), *noise, *reads], name="y")
    workload = forerun.load(graph.as_graph_def(), fetches=["y"])
    cleaned = forerun.run_optimizers(["identity", "cse", "prune"], pair_of_cpus(1), workload, strict=True)
    types = [each.op.type for each in cleaned.workload.graph]
    assert [types.count(kind) for kind in ("Sin", "RandomUniform", "ReadVariableOp", "Identity")] == [
        1,
        2,
        2,
        0,
    ]


@pytest.mark.parametrize("named", ["model", "model/saved_model.pb"])
def test_a_plan_copies_nothing_from_outside_a_saved_model(tmp_path, caplog, named):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        v1.saved_model.simple_save(session, str(model := tmp_path / "model"), {"x": x}, {"y": tf.nn.relu(x)})
    (outside := tmp_path / "outside").mkdir()
    (outside / "private").write_text("private")
    (model / "kept").write_text("kept")
    for name, target in (
        ("folder", outside),
        ("file", outside / "private"),
        ("own", "../kept"),
        ("loop", "."),
    ):
        (model / "variables" / name).symlink_to(target)
    forerun.optimize(tmp_path / named, "2xl4", iterations=5).save(tmp_path / "plan")
    (variables,) = (tmp_path / "plan").rglob("variables")
    assert {each.name: each.read_text() for each in variables.iterdir()} == {"own": "kept"}
    assert caplog.text.count("leads out of the model's folder") == 2
