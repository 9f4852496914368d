"""Ops with their shapes written out, so that rules are tested apart from shape inference."""

import numpy as np

import forerun.formats.onnx.rules  # noqa: F401
from forerun.graph.op import Op
from forerun.graph.registry import with_work
from forerun.graph.tensor import TensorSpec


def spec(shape, dtype="float32"):
    return shape if shape is None or isinstance(shape, TensorSpec) else TensorSpec(tuple(shape), dtype)


def ints(*shape):
    return TensorSpec(shape, "int64")


def make_op(name, inputs, *outputs, dtype="float32", values=None, **attributes):
    """`name` may start with a domain, with "ms" short for "com.microsoft". Bare shapes are of `dtype`."""
    domain, _, op_type = name.replace("ms.", "com.microsoft.").rpartition(".")
    op = Op(
        op_type,
        inputs=tuple(spec(shape, dtype) for shape in inputs),
        outputs=tuple(spec(shape, dtype) for shape in outputs),
        domain=domain or "ai.onnx",
        attributes=attributes,
        values={position: np.asarray(value) for position, value in (values or {}).items()},
    )
    return with_work(op)


def work(*arguments, **keywords):
    return make_op(*arguments, **keywords).work


def macs(*arguments, **keywords):
    return work(*arguments, **keywords).matrix_flops // 2
