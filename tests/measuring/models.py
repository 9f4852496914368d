"""Small ONNX models that run, with real weights."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.samples import node

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def infos(tensors):
    """Each name maps to a shape, or to a type and a shape."""
    typed = {name: kind if isinstance(kind, tuple) else (FLOAT, kind) for name, kind in tensors.items()}
    return [helper.make_tensor_value_info(name, *kind) for name, kind in typed.items()]


def graph(nodes, inputs, outputs, stored=None):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (stored or {}).items()]
    return helper.make_graph(nodes, "sample", infos(inputs), infos(outputs), tensors)


def model(nodes, inputs, outputs, stored=None, functions=()):
    opsets = [helper.make_opsetid("", 20), *(helper.make_opsetid(each.domain, 1) for each in functions)]
    return helper.make_model(
        graph(nodes, inputs, outputs, stored), opset_imports=opsets, ir_version=9, functions=functions
    )


def saved(proto, folder, name="model.onnx"):
    onnx.save(proto, folder / name)
    return folder / name


def weight(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)


def run(source, **inputs):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def two_layers(batch="batch"):
    """The first product has 32 times the work of the second."""
    nodes = [node("MatMul", "x w1", "big/product"), node("Tanh", "big/product", "big/tanh")]
    nodes.append(node("MatMul", "big/tanh w2", "small/product"))
    stored = {"w1": weight(1024, 512), "w2": weight(512, 32, seed=1)}
    return model(nodes, {"x": [batch, 1024]}, {"small/product": [batch, 32]}, stored)


def branching():
    """sin(x) @ w if `flag`, else cos(x). Each branch alone reads its operand."""
    then = graph([node("MatMul", "sine w", "product")], {}, {"product": None})
    otherwise = graph([node("Neg", "cosine", "negated")], {}, {"negated": None})
    nodes = [node("Sin", "x", "sine"), node("Cos", "x", "cosine")]
    nodes += [
        node("If", "flag", "choice", then_branch=then, else_branch=otherwise),
        node("Abs", "choice", "y"),
    ]
    return model(nodes, {"x": [64, 64], "flag": (BOOL, [])}, {"y": [64, 64]}, {"w": weight(64, 64)})


def looping(size=64):
    """x @ w, `count` times over."""
    body = graph(
        [node("MatMul", "state w", "next"), node("Identity", "go", "again")],
        {"i": (INT64, []), "go": (BOOL, []), "state": [size, size]},
        {"again": (BOOL, []), "next": [size, size]},
    )
    nodes = [helper.make_node("Loop", ["count", "", "x"], ["y"], name="loop", body=body)]
    stored = {"w": np.eye(size, dtype=np.float32)}
    return model(nodes, {"x": [size, size], "count": (INT64, [])}, {"y": [size, size]}, stored)


def selecting():
    """The positions of the positive elements, as floats, negated."""
    nodes = [node("Relu", "x", "positive"), node("NonZero", "positive", "found")]
    nodes += [node("Cast", "found", "real", to=FLOAT), node("Neg", "real", "y")]
    return model(nodes, {"x": [100]}, {"y": [1, None]})


def calling():
    """exp(twice(sin x)), where the local function twice(a) is -(a + a)."""
    body = [helper.make_node("Add", ["a", "a"], ["sum"]), helper.make_node("Neg", ["sum"], ["b"])]
    twice = helper.make_function("local", "Twice", ["a"], ["b"], body, [helper.make_opsetid("", 20)])
    nodes = [
        node("Sin", "x", "sine"),
        node("Twice", "sine", "call", domain="local"),
        node("Exp", "call", "y"),
    ]
    return model(nodes, {"x": [4]}, {"y": [4]}, functions=[twice])
