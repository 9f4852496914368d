"""Shapes of standard ops, from the onnx package's own inference, one node at a time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, cast

import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from forerun.formats.onnx.tensors import DTYPE_CODES, declared
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.registry import Rule, shape_rule
from forerun.graph.tensor import TensorSpec

NEWEST_OPSET = onnx.defs.onnx_opset_version()


@cache
def _find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """ONNX Runtime writes some ops, such as LayerNormalization, into opsets that predate them."""
    domain = "" if domain == ONNX_DOMAIN else domain
    for version in (max(1, min(opset, NEWEST_OPSET)), NEWEST_OPSET):
        if onnx.defs.has(op_type, version, domain):
            return onnx.defs.get_schema(op_type, version, domain)
    return None


def _schema(op: Op) -> OpSchema | None:
    return _find_schema(op.domain, op.type, op.attribute("opset", NEWEST_OPSET))


@cache
def _attribute_types(schema: OpSchema) -> dict[str, Any]:
    return {name: cast(Any, attribute.type).value for name, attribute in schema.attributes.items()}


def node_proto(op: Op) -> onnx.NodeProto:
    """A node that applies the op, which must be one that onnx defines, to inputs i0, i1 and so on."""
    schema = _schema(op)
    assert schema is not None
    # An op from `GraphBuilder` has no opset, and does not know how many outputs it will have.
    outputs = max(
        len(op.outputs), schema.min_output, 0 if "opset" in op.attributes else op.attribute("num_outputs", 0)
    )
    node = onnx.NodeProto(
        op_type=op.type,
        domain=schema.domain,
        input=[f"i{position}" if spec else "" for position, spec in enumerate(op.inputs)],
        output=[f"o{position}" for position in range(outputs)],
    )
    for name, kind in _attribute_types(schema).items():
        if name in op.attributes and kind != onnx.AttributeProto.TENSOR:
            value = op.attributes[name]
            if kind == onnx.AttributeProto.FLOAT:
                value = float(value)
            try:
                node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
            except (AssertionError, TypeError, ValueError):
                raise ValueError(f"{name} has the wrong type") from None
    return node


@lru_cache(maxsize=4096)
def _type_proto(spec: TensorSpec) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(DTYPE_CODES.get(spec.dtype, onnx.TensorProto.FLOAT), spec.shape)


def infer(op: Op) -> list[TensorSpec]:
    """What onnx infers for an op that it defines. Raises ValueError if the op cannot take its inputs."""
    schema, node = _schema(op), node_proto(op)
    assert schema is not None
    types = {f"i{position}": _type_proto(spec) for position, spec in enumerate(op.inputs) if spec}
    data = {f"i{position}": numpy_helper.from_array(value) for position, value in op.values.items()}
    opsets = [helper.make_opsetid(schema.domain, schema.since_version)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        raise ValueError(" ".join(re.sub(r"\[\w+Error\]", "", str(error)).split())) from None
    return [_spec(found.get(name, onnx.TypeProto())) for name in node.output]


def _spec(kind: onnx.TypeProto) -> TensorSpec:
    if any(dim.dim_value < 0 for dim in kind.tensor_type.shape.dim):
        raise ValueError("an output would have a negative size")
    shape, dtype, _ = declared(kind)
    sizes = None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)
    return TensorSpec(sizes, dtype)


def infer_as(op_type: str, op: Op, *positions: int, **attributes: Any) -> TensorSpec:
    """The shape that a standard op would make of some of these inputs, in the type of the first."""
    like = Op(
        op_type,
        inputs=tuple(TensorSpec(op.input(position).shape) for position in positions),
        attributes={**op.attributes, "opset": NEWEST_OPSET, **attributes},
    )
    return replace(infer(like)[0], dtype=op.input(positions[0]).dtype)


def _any_defined_op(op: Op) -> Sequence[TensorSpec] | None:
    return infer(op) if _schema(op) else None


for _domain in (ONNX_DOMAIN, "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training"):
    shape_rule("*", domain=_domain)(cast(Rule[Sequence[TensorSpec]], _any_defined_op))
