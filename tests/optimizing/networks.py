"""Small ONNX models with real weights, and ways to run them that owe nothing to forerun."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import forerun
from tests.samples import node


def pair_of_cpus(count=2, memory=None, **fields):
    device = forerun.Device("cpu", "cpu", {"float32": 1e9}, bandwidth=1e10, memory=memory, **fields)
    return forerun.Cluster(device.copies(count), [forerun.Link(bandwidth=1e11, latency_ns=10)])


def network(nodes, inputs, outputs, weights=None, constants=None, functions=()):
    """`weights` are shapes, to be filled with random values; `constants` are the values themselves."""
    random = np.random.default_rng(0)
    values = {name: random.normal(0, 0.3, shape).astype("float32") for name, shape in (weights or {}).items()}
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (values | (constants or {})).items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, functions=functions)


def chain(layers=4, width=64):
    nodes, last = [], "x"
    for layer in range(layers):
        nodes += [node("MatMul", f"{last} w{layer}", f"m{layer}"), node("Tanh", f"m{layer}", f"t{layer}")]
        last = f"t{layer}"
    return network(nodes, {"x": ["batch", width]}, [last], {f"w{i}": (width, width) for i in range(layers)})


def residual(blocks=3, channels=16):
    """Convolutions that ONNX Runtime fuses with their activations and residuals."""
    nodes, last = [node("Conv", "x stem", "start")], "start"
    for i in range(blocks):
        nodes += [
            node("Conv", f"{last} u{i}", f"a{i}", pads=[1] * 4),
            node("Relu", f"a{i}", f"b{i}"),
            node("Conv", f"b{i} v{i}", f"c{i}", pads=[1] * 4),
            node("Add", f"c{i} {last}", f"d{i}"),
            node("Relu", f"d{i}", f"e{i}"),
        ]
        last = f"e{i}"
    weights = {f"{kind}{i}": (channels, channels, 3, 3) for i in range(blocks) for kind in "uv"}
    return network(
        nodes, {"x": [1, channels, 32, 32]}, [last], weights | {"stem": (channels, channels, 1, 1)}
    )


def _body(nodes, inputs, outputs):
    def infos(types):
        shapes = {TensorProto.INT64: [], TensorProto.BOOL: []}
        return [helper.make_tensor_value_info(name, kind, shapes.get(kind)) for name, kind in types.items()]

    return helper.make_graph(nodes, "body", infos(inputs), infos(outputs))


def tangle():
    """All that makes cutting hard: shapes, a call, a conditional, a loop, a sequence and shared weights."""
    real, whole, truth = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
    twice = helper.make_function(
        "local",
        "Twice",
        ["p"],
        ["q"],
        [node("Identity", "p", "i"), node("Sin", "i", "s"), node("Sin", "i", "z"), node("Add", "s z", "q")],
        [helper.make_opsetid("", 20)],
    )
    trip = _body(
        [node("Identity", "going", "still"), node("MatMul", "h w", "hw"), node("Tanh", "hw", "next")],
        {"count": whole, "going": truth, "h": real},
        {"still": truth, "next": real},
    )
    nodes = [
        node("MatMul", "x w", "a"),
        node("Identity", "a", "same"),
        node("Cos", "x", "b"),
        node("Shape", "b", "size"),
        helper.make_node("Split", ["a"], ["left", "right"], name="halves", axis=1, num_outputs=2),
        node("Concat", "right left", "swapped", axis=1),
        node("Reshape", "swapped size", "r"),
        helper.make_node("Twice", ["same"], ["called"], name="call", domain="local"),
        node("Neg", "b", "rarely"),
        node("ReduceMax", "x", "top", keepdims=0),
        node("Greater", "top threshold", "high"),
        node(
            "If",
            "high",
            "chosen",
            then_branch=_body([node("MatMul", "r w", "big")], {}, {"big": real}),
            else_branch=_body([node("Abs", "rarely", "small")], {}, {"small": real}),
        ),
        node("Loop", "three yes called", "looped", body=trip),
        node("SequenceConstruct", "chosen b", "list"),
        node("Add", "looped chosen", "sum"),
        node("SequenceAt", "list one", "second"),
        node("Mul", "sum second", "y"),
        node("Exp", "x", "unused"),
    ]
    constants = {"threshold": np.float32(2), "three": 3, "yes": True, "one": 1}
    return network(nodes, {"x": [4, 8]}, ["y", "a"], {"w": (8, 8)}, constants, [twice])


def saved(model, folder, name="model.onnx", **options):
    onnx.save(model, folder / name, **options)
    return folder / name


def outputs_of(model, inputs):
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model))
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))


def document_of(folder):
    return json.loads((folder / "plan.json").read_text())


def through_stages(folder, inputs):
    """What a user's own code does with a plan."""
    tensors = dict(inputs)
    for stage in document_of(folder)["stages"]:
        given, options = stage["session_options"], onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.execution_order = getattr(onnxruntime.ExecutionOrder, given["execution_order"])
        level = given["graph_optimization_level"]
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        session = onnxruntime.InferenceSession(str(folder / stage["file"]), options)
        made = session.run(stage["outputs"], {name: tensors[name] for name in stage["inputs"]})
        tensors.update(zip(stage["outputs"], made, strict=True))
    return tensors


def assert_same_outputs(folder, original, inputs):
    found = through_stages(folder, inputs)
    for name, expected in outputs_of(original, inputs).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


def normal(*shape, scale=1):
    return np.random.default_rng(1).normal(0, scale, shape).astype("float32")
