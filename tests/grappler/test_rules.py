"""Hand-worked prices: the mini-graph, the rules of 2018, devices, placement and other formats."""

import pytest

import forerun
from forerun import Cluster, Device, GraphBuilder, InputError, Op, TensorSpec
from forerun.costs.grappler import cost_model_named
from tests.grappler.cases import CPU, FOLDER, GPU, HOST_AND_GPU, predict
from tests.samples import RESNET, node, onnx_model, task, task_workload

UNIT = Device("unit", kind="cpu", cores=1, frequency=1e9, bandwidth=1e9)
"""One operation and one byte a nanosecond."""


def tf_op(op_type, inputs, outputs, **attributes):
    inputs, outputs = (tuple(map(TensorSpec, shapes)) for shapes in (inputs, outputs))
    return Op(op_type, inputs, outputs, domain="tensorflow", attributes=attributes)


def price(op, device=UNIT, rules="grappler"):
    costs = cost_model_named(rules).price(op, device)
    return costs.compute_ns, costs.memory_ns, costs.inaccurate


def built_mini_graph():
    g = GraphBuilder("tensorflow")
    shape = g.constant("image_shape", [1, 28, 28, 1], "int32")
    image = g.add("image", "RandomUniform", [shape], attributes={"dtype": "float32"})
    g.add(
        "label",
        "RandomUniform",
        [g.constant("label_shape", [1, 10], "int32")],
        attributes={"dtype": "float32"},
    )
    window = {"strides": (1, 1, 1, 1), "padding": "SAME"}
    x = g.add("conv", "Conv2D", [image, g.weight("W", [3, 3, 1, 32])], attributes=window)
    x = g.add("relu", "Relu", [g.add("bias", "Add", [x, g.weight("B", [32])])])
    x = g.add("flat", "Reshape", [x, g.constant("flat_shape", [1, 25088], "int32")])
    x = g.add("matmul", "MatMul", [x, g.weight("W2", [25088, 10])])
    x = g.add("softmax", "Softmax", [g.add("logits", "Add", [x, g.weight("B2", [10])])])
    g.add("lsm", "Log", [x])
    return g.build()


@pytest.mark.parametrize("source", [built_mini_graph, lambda: FOLDER / "mini.pbtxt"], ids=["built", "file"])
@pytest.mark.parametrize(
    ("rules", "times"), [("grappler-2018", (9151, 598, 8553)), ("grappler", (9158, 605, 8553))]
)
def test_mini_graph(source, rules, times):
    workload = forerun.load(source(), fetches=["lsm"])
    estimator = forerun.AnalyticalCostEstimator(HOST_AND_GPU, costs=rules)
    estimator.initialize(workload)
    prediction = estimator.predict_costs(workload.graph)
    costs = prediction.costs
    assert (costs.execution_ns, costs.compute_ns, costs.memory_ns) == times
    assert (costs.ops, costs.inaccurate, costs.ops_with_unknown_shapes) == (15, True, 0)
    assert (prediction.latency_ns, prediction.ops, prediction.inaccurate) == (times[0], 15, True)
    conv = prediction.cost_graph["conv"]
    assert (conv.device, conv.inputs) == (GPU, (("image", 0), ("W", 0)))
    assert (conv.costs.compute_ns, conv.costs.memory_ns, conv.costs.basis) == (268, 555, "grappler")
    assert prediction.cost_graph["image"].costs.basis == "guess"


@pytest.mark.parametrize(
    ("op_type", "now", "then"),
    [
        ("Sigmoid", (400, 80, False), (80, 80, False)),
        ("Reciprocal", (40, 80, False), (10, 80, False)),
        ("Inv", (40, 80, False), (10, 80, False)),
        ("Squeeze", (0, 80, False), (1, 0, False)),
        ("Const", (1, 0, False), (0, 0, False)),
        ("Softmax", (400, 80, False), (0, 80, True)),
        ("Relu6", (10, 80, False), (0, 80, True)),
        ("Enter", (1, 0, False), (0, 80, True)),
        ("ReadVariableOp", (1, 0, False), (0, 80, True)),
        ("Tanh", (360, 80, False), (360, 80, False)),
    ],
)
def test_what_changed_since_2018(op_type, now, then):
    op = tf_op(op_type, [(10,)], [(10,)])
    assert (price(op), price(op, rules="grappler-2018")) == (now, then)


def test_in_2018_a_control_edge_travels():
    receive = f"Recv_side_minus1_on_{GPU.replace(':', '_')}"
    nodes = predict("two_devices", costs="grappler-2018").cost_graph
    assert (receive, -1) in nodes["c"].inputs and nodes[receive].end_ns >= nodes["side"].end_ns + 2
    assert receive not in predict("two_devices").cost_graph


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (tf_op("MatMul", [(2, 1), (3, 4)], [(2, 4)]), (48, 88, False)),
        (tf_op("MatMul", [(2, 5), (3, 4)], [(2, 4)]), (0, 120, False)),
        (tf_op("MatMul", [None, (3, 4)], [(None, 4)]), (24, 68, True)),
        (tf_op("Softmax", [(None, 3)], [(None, 3)]), (112, 24, True)),
        (tf_op("Conv2D", [(0, 4, 4, 1), (1, 1, 1, 1)], [(0, 4, 4, 1)], padding="SAME"), (0, 0, True)),
        (
            tf_op("Conv2D", [(1, None, 4, 1), (3, 3, 1, 1)], [(1, None, 2, 1)], padding="VALID"),
            (36, 60, True),
        ),
        (tf_op("Einsum", [(2, 2), (2, 2)], [(2,)], equation="aa,ab->b"), (0, 40, True)),
        (tf_op("Einsum", [None, (3, 4)], [(None, None, 4)], equation="abc,cd->abd"), (0, 68, True)),
        (tf_op("BatchMatMulV2", [(0, 2, 3), (3, 4)], [(0, 2, 4)]), (48, 48, False)),
        (tf_op("NeverHeardOf", [(3,)], [(3,)]), (0, 24, True)),
    ],
)
def test_odd_shapes(op, expected):
    assert price(op) == expected


def test_a_rule_that_lacks_an_input_says_so():
    with pytest.raises(InputError, match="rule for MatMul cannot take"):
        price(tf_op("MatMul", [(2, 2)], [(2, 2)]))


@pytest.mark.parametrize(
    ("architecture", "lanes"),
    [("2.0", 32), ("3", 192), ("5.2", 128), ("6", 64), ("10.0", 64), ("gfx942", 64)],
)
def test_lanes_by_architecture(architecture, lanes):
    gpu = Device("gpu", kind="gpu", cores=1, frequency=1e9, architecture=architecture)
    assert price(tf_op("Relu", [(76800,)], [(76800,)]), gpu) == (38400 // lanes, 6144, False)


def relus(*requests):
    g = GraphBuilder()
    for index, request in enumerate(requests):
        g.add(f"n{index}", "Relu", [g.input(f"x{index}", [300], device=request)], device=request)
    return g.build()


def test_default_rates_are_reported():
    prediction = forerun.predict(relus(""), "tpu-v5e", costs="grappler")
    assert prediction.latency_ns == 1 + 300 + 2400 // 12
    assert "assume 1 operations and 12 bytes per ns" in prediction.warnings[0]
    with pytest.raises(InputError, match="need its cores and frequency"):
        forerun.predict(relus(""), Device("g", kind="gpu", architecture="8.0"), costs="grappler")


def test_catalogue_and_local_devices():
    prediction = forerun.predict(
        relus("", "/device:GPU:1", "l4:2", "gpu:3", "/cpu:0"), "4xl4", costs="grappler"
    )
    assert [prediction.cost_graph[f"n{i}"].device for i in range(5)] == [
        "l4:0",
        "l4:1",
        "l4:2",
        "l4:3",
        "l4:0",
    ]
    assert prediction.warnings == ['"/cpu:0" names no device here, so its nodes are on the default device']
    assert prediction.cost_graph["n0"].costs.memory_ns == 2400 // 300
    assert forerun.predict(relus("/cpu:0"), "local", costs="grappler").cost_graph["n0"].device == "local"


def test_onnx_ops_cost_what_tensorflows_do():
    nodes = [node("MatMul", "x w", "product"), node("Tanh", "product", "tanh"), node("Softmax", "tanh", "y")]
    prediction = forerun.predict(
        onnx_model(nodes, {"x": [2, 3]}, ["y"], {"w": [3, 4]}), UNIT, costs="grappler"
    )
    assert {name: (n.costs.compute_ns, n.costs.memory_ns) for name, n in prediction.cost_graph.items()} == {
        "x": (1, 0),
        "w": (1, 0),
        "product": (48, 104),
        "tanh": (288, 64),
        "y": (296, 64),
    }
    assert (prediction.devices["unit"].persistent_bytes, prediction.devices["unit"].peak_bytes) == (48, 112)


def test_a_whole_onnx_model():
    prediction = forerun.predict(RESNET, UNIT, costs="grappler")
    assert prediction.costs.compute_ns == pytest.approx(prediction.flops, rel=0.01)
    assert prediction.latency_ns == sum(node.end_ns - node.start_ns for node in prediction.nodes)
    assert not prediction.inaccurate


def test_tasks_keep_their_times_and_groups():
    workload = task_workload(
        task("a", {"cpu": 10}, group="g", output_bytes=8), task("b", 20, "a", group="g"), task("c", 30, "a")
    )
    nodes = forerun.predict(workload, HOST_AND_GPU, costs="grappler").cost_graph
    assert [(nodes[name].device, nodes[name].end_ns) for name in "abc"] == [(CPU, 10), (CPU, 30), (GPU, 42)]


def test_unknown_dimensions_are_reported():
    prediction = predict("unknown_shapes_ops")
    assert prediction.costs.ops_with_unknown_shapes == prediction.ops_with_unknown_shapes == 15
    assert any("counted as 1" in warning for warning in prediction.warnings)
    assert any("nothing for a Softmax" in warning for warning in prediction.warnings)


def test_persistent_bytes_count_against_memory():
    g = GraphBuilder()
    g.add("y", "Relu", [g.weight("w", [100])])
    fits = [
        forerun.predict(g.build(), Cluster([Device("d", kind="cpu", memory=size)]), costs="grappler").fits
        for size in (399, 400)
    ]
    assert fits == [False, True]
