"""The rules against real computations, and against the onnx package's own cases and definitions."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from forerun.graph.registry import work_rule
from forerun.graph.tensor import BITS, TensorSpec
from forerun.graph.work import Unknown
from tests.onnx_format.work_ops import macs, make_op

# The reader turns these into the nodes of their bodies, or into stored tensors.
WITHOUT_RULE = {"Constant", "If", "Loop", "Scan", "SequenceMap"}

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
small = st.integers(1, 3)


def test_every_standard_op_has_a_rule():
    standard = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
    assert {name for name in standard if not work_rule.find("ai.onnx", name)} == WITHOUT_RULE


# On tensors of ones, each multiply-add adds 1 to one output, so the outputs sum to their count.


@quick
@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4))
def test_products_of_ones(shapes):
    result = np.matmul(*map(np.ones, shapes.input_shapes))
    assert macs("MatMul", shapes.input_shapes, result.shape) == result.sum()


@quick
@given(
    st.booleans(),
    small,
    small,
    small,
    small,
    st.lists(st.tuples(small, small, small), min_size=1, max_size=2),
)
def test_convolutions_of_ones(transposed, batch, groups, inputs_each, outputs_each, axes):
    onnxruntime = pytest.importorskip("onnxruntime")
    kernel, strides, dilations = zip(*axes, strict=True)
    x = (batch, groups * inputs_each, *(8,) * len(axes))
    channels = (groups * inputs_each, outputs_each) if transposed else (groups * outputs_each, inputs_each)
    feeds = {"x": np.ones(x, np.float32), "w": np.ones(channels + kernel, np.float32)}
    name = "ConvTranspose" if transposed else "Conv"
    attributes = {"group": groups, "strides": strides, "dilations": dilations}
    x_info, w_info, y_info = (
        onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in "xwy"
    )
    node = onnx.helper.make_node(name, ["x", "w"], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", [x_info, w_info], [y_info])
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert macs(name, [x, channels + kernel], y.shape, **attributes) == y.sum()


@quick
@given(st.data())
def test_contractions_of_ones(data):
    extents = {label: data.draw(st.integers(2, 4)) for label in "abcdk"}
    roles = {label: data.draw(st.sampled_from(["lr", "lro", "lo", "ro", ""])) for label in "abcd"} | {
        "k": "lr"
    }
    left, right, out = (
        "".join(data.draw(st.permutations([label for label in roles if side in roles[label]])))
        for side in "lro"
    )
    shapes = [[extents[label] for label in term] for term in (left, right)]
    result = np.einsum(f"{left},{right}->{out}", *map(np.ones, shapes))
    assert macs("Einsum", shapes, result.shape, equation=f"{left},{right}->{out}") == result.sum()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _spec(value):
    if not isinstance(value, np.ndarray | np.generic):
        return TensorSpec(None, "variant")
    dtype = value.dtype.name.replace("_", "")
    return TensorSpec(value.shape, dtype if dtype in BITS else "unknown")


def _plain(value):
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


def _op(node, model, tensors):
    """The node with the shapes and values that it had in a run."""
    attributes = {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in node.attribute}
    return make_op(
        f"{node.domain}.{node.op_type}",
        [_spec(tensors[name]) if name else None for name in node.input],
        *(_spec(tensors.get(name)) for name in node.output),
        values={i: tensors[name] for i, name in enumerate(node.input) if name and _spec(tensors[name]).known},
        opset=next(entry.version for entry in model.opset_import if entry.domain == node.domain),
        **attributes,
    )


def _tensors(case):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    names = [info.name for info in (*graph.input, *graph.output)]
    return dict(zip(names, map(_array, [*inputs, *outputs]), strict=True))


def test_every_rule_counts_the_node_cases(cases):
    seen = set()
    for case in cases.values():
        node, *others = case.model.graph.node
        if others or not work_rule.find(node.domain or "ai.onnx", node.op_type):
            continue
        op = _op(node, case.model, _tensors(case))
        assert not isinstance(op.work, Unknown), case.name
        assert all(type(count) is int and count >= 0 for count in (op.work.flops, op.bytes)), case.name
        assert op.unknown_shapes or op.bytes <= sum(spec.bytes for spec in op.tensors), case.name
        seen.add(op.type)
    assert len(seen) > 180


@pytest.mark.parametrize(
    ("op_type", "count"),
    [
        ("Attention", "matrix_flops"),
        ("GroupedMatMul", "matrix_flops"),
        ("Softmax", "flops"),
        ("LogSoftmax", "flops"),
    ],
)
def test_a_fused_op_counts_what_its_definition_counts(cases, op_type, count):
    compared = 0
    for name, case in cases.items():
        node, *others = case.model.graph.node
        if others or node.op_type != op_type or f"{name}_expanded" not in cases:
            continue
        model, tensors = cases[f"{name}_expanded"].model, _tensors(case)
        feeds = {info.name: tensors[info.name] for info in model.graph.input}
        with np.errstate(all="ignore"):
            inner = ReferenceEvaluator(model).run(None, feeds, intermediate=True)
        steps = [_op(step, model, inner).work for step in model.graph.node]
        # Rules leave out what is done once per row, such as the logarithm of a sum.
        spelled_out = [w for w, step in zip(steps, model.graph.node, strict=True) if step.op_type != "Log"]
        fused = _op(node, case.model, tensors).work
        assert getattr(fused, count) == sum(getattr(step, count) for step in spelled_out), name
        compared += 1
    assert compared
