"""Calls, conditionals and loops in both of TensorFlow's forms, and writing graphs back."""

import numpy as np
import pytest

import forerun
from forerun.errors import InputError
from forerun.formats.tensorflow import read
from forerun.formats.tensorflow.write import graph_def, stay_together
from forerun.graph.workload import Bindings

PRODUCT = 2 * 4**3


@pytest.fixture(params=["functions", "switches"])
def build(request, tf, graph_of):
    """The graph of `out = compute(x, n)`, for a 4×4 matrix `x` and an integer `n`."""

    def with_either_form(compute):
        def make(v1):
            x, n = v1.placeholder("float32", (4, 4), "x"), v1.placeholder("int32", (), "n")
            tf.identity(compute(x, n), "out")

        if request.param == "switches":
            return graph_of(make)
        with tf.Graph().as_default() as graph:
            make(tf.compat.v1)
        return graph.as_graph_def()

    return with_either_form


def predict(graph, **options):
    return forerun.predict(forerun.load(graph, fetches=["out"], **options), on="h100-sxm")


def power(tf, x, goes_on, step=lambda i: i + 1, start=0, **options):
    return tf.while_loop(lambda i, y: goes_on(i), lambda i, y: (step(i), y @ x), (start, x), **options)[1]


@pytest.mark.parametrize(
    ("goes_on", "step", "start", "trips"),
    [
        (lambda i: i < 10, lambda i: i + 1, 0, 10),
        (lambda i: i <= 10, lambda i: i + 3, 1, 4),
        (lambda i: i > 0, lambda i: i - 1, 1_000_000, 1_000_000),
        (lambda i: i < 100, lambda i: i * 2, 1, 7),
        (lambda i: i < 0, lambda i: i + 1, 0, 0),
    ],
)
def test_trips_follow_from_constants(tf, build, goes_on, step, start, trips):
    prediction = predict(build(lambda x, n: power(tf, x, goes_on, step, start)))
    assert prediction.matrix_flops == trips * PRODUCT
    assert not prediction.inaccurate


def test_trips_that_data_decides_are_assumed_or_given(tf, build):
    graph = build(lambda x, n: power(tf, x, lambda i: i < n))
    assumed, given = predict(graph), predict(graph, trips={"while": 6})
    assert (assumed.matrix_flops, assumed.inaccurate) == (PRODUCT, True)
    assert "--trips while=N" in assumed.warnings[0]
    assert (given.matrix_flops, given.inaccurate) == (6 * PRODUCT, False)
    assert (
        predict(build(lambda x, n: power(tf, x, lambda i: i < n, maximum_iterations=9))).matrix_flops
        == 9 * PRODUCT
    )
    with pytest.raises(InputError, match='no loop is named "whale"'):
        predict(graph, trips={"whale": 6})


def test_nested_loops_multiply_and_what_follows_waits(tf, build):
    def compute(x, n):
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, power(tf, y, lambda j: j < 5)), (0, x))[
            1
        ]

    prediction = predict(build(compute))
    nodes = prediction.to_dict()["nodes"]
    assert prediction.matrix_flops == 15 * PRODUCT
    (product,), (out,) = ([n for n in nodes if key in (n["op"], n["name"])] for key in ("MatMul", "out"))
    assert out["start_ns"] >= product["end_ns"]


def test_a_loop_over_constants_is_not_folded_away(tf, build):
    prediction = predict(build(lambda x, n: power(tf, tf.ones((4, 4)), lambda i: i < 3)))
    assert "MatMul" in [node["op"] for node in prediction.to_dict()["nodes"]]


def test_one_branch_runs(tf, build):
    graph = build(lambda x, n: tf.cond(n > 0, lambda: -x, lambda: x @ x))
    assumed = predict(graph)
    assert (assumed.matrix_flops, assumed.inaccurate) == (PRODUCT, True)
    assert "else branch" in assumed.warnings[0]
    given = predict(graph, branches={"cond": True})
    assert (given.matrix_flops, given.inaccurate) == (0, False)
    known = predict(build(lambda x, n: tf.cond(tf.shape(x)[0] > 3, lambda: -x, lambda: x @ x)))
    assert (known.matrix_flops, known.inaccurate) == (0, False)


def test_rows_gathered_in_a_loop_have_their_shape(tf, build):
    graph = build(lambda x, n: tf.map_fn(lambda row: tf.tile(row, [3]), x))
    assert forerun.load(graph).graph.spec("out").shape == (4, 12)


def test_annotations_state_trips_and_branches(tf, graph_of):
    def make(v1):
        x, n = v1.placeholder("float32", (4, 4)), v1.placeholder("int32", ())
        tf.identity(tf.cond(n > 0, lambda: -x, lambda: x @ x) + power(tf, x, lambda i: i < n), "out")

    graph = graph_of(make)
    for node in graph.node:
        if node.name == "while/matmul":
            node.attr["_execution_count"].i = 7
        if node.op == "Switch" and node.name.startswith("cond"):
            node.attr["_output_slot_vector"].list.i.extend([1, 1])
    prediction = predict(graph)
    assert (prediction.matrix_flops, prediction.inaccurate) == (7 * PRODUCT, False)


def test_the_gradient_of_a_loop_runs_as_often_as_the_loop(tf):
    @tf.function(input_signature=[tf.TensorSpec((4, 4))])
    def gradient(x):
        return tf.gradients(power(tf, x, lambda i: i < 5), x)

    prediction = forerun.predict(gradient, on="h100-sxm")
    assert (prediction.matrix_flops, prediction.inaccurate) == (15 * PRODUCT, False)


def with_call(tf, x):
    return tf.function(lambda a: tf.tanh(a @ a), autograph=False)(x)


def test_a_call_is_inlined_or_left_as_one_op(tf, build):
    model = read(build(lambda x, n: with_call(tf, x)))
    inlined, whole = model.bind(Bindings()).graph, model.bind(Bindings(), inline=False).graph
    assert inlined["PartitionedCall/matmul"].inputs == ("x", "x")
    assert sorted(whole.names) == ["PartitionedCall", "n", "out", "x"]
    assert whole.spec("out").shape == (4, 4)
    assert model.bind(Bindings(unknown_as_one=True)).graph.names == whole.names
    assert model.bind(Bindings(fetches=["PartitionedCall/matmul"])).cut().graph.names[-1].endswith("matmul")


def run(tf, serialised, n):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(serialised), name="")
    with tf.compat.v1.Session(
        graph=graph, config=tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    ) as session:
        return session.run("out:0", {"x:0": np.arange(16).reshape(4, 4) / 40, "n:0": n})


def test_a_graph_written_back_computes_the_same_on_every_branch(tf, build):
    def compute(x, n):
        tf.exp(x, "unused")
        y = with_call(tf, x + np.linspace(0, 1, 16, dtype="float32").reshape(4, 4))
        return power(tf, tf.cond(n > 2, lambda: -y, lambda: y @ x), lambda i: i < n)

    original = build(compute)
    workload = forerun.load(original, fetches=["out"])
    moved = workload.cut().graph.with_devices({"PartitionedCall/Tanh": "/device:CPU:1"})
    written = graph_def(workload, moved)
    devices = {node.name: node.device for node in written.node}
    assert devices["PartitionedCall/Tanh"] == "/device:CPU:1"
    assert "unused" not in devices
    for n in (1, 3):
        expected = run(tf, original.SerializeToString(), n)
        np.testing.assert_allclose(run(tf, written.SerializeToString(), n), expected, rtol=1e-5)
    bound = {name for names in stay_together(workload) for name in names}
    assert {node.name for node in workload.graph if node.repeats > 1} <= bound
    assert "PartitionedCall/Tanh" not in bound


def test_a_loop_inside_calls_answers_to_a_part_of_its_name(tf, build):
    def compute(x, n):
        @tf.function(autograph=False)
        def layer(y, n):
            with tf.name_scope("rnn"):
                return power(tf, y, lambda i: i < n, name="steps")

        with tf.name_scope("first"):
            x = layer(x, n)
        with tf.name_scope("second"):
            return layer(x, n)

    graph = build(compute)
    given = predict(graph, trips={"first": 3, "second/PartitionedCall/rnn/steps": 4})
    assert (given.matrix_flops, given.inaccurate) == (7 * PRODUCT, False)
    for ambiguous in ("steps", "rnn"):
        with pytest.raises(InputError, match=r"more than one loop; name one of first/\S+, second/\S+$"):
            predict(graph, trips={ambiguous: 3})


def test_a_full_name_comes_before_the_end_of_another(tf, build):
    def compute(x, n):
        def outer(i, y):
            return i + 1, power(tf, y, lambda j: j < n, name="loop")

        return tf.while_loop(lambda i, y: i < n, outer, (0, x), name="loop")[1]

    found = predict(build(compute), trips={"loop": 5})
    assert found.matrix_flops == 5 * PRODUCT
    assert [warning.count("1 trip by assumption") for warning in found.warnings] == [1]
