"""What the rules of several families share."""

from collections.abc import Mapping
from math import prod

from forerun.graph.op import Op
from forerun.graph.tensor import BITS, TensorSpec

MICROSOFT = "com.microsoft"
BLOCKED = "com.microsoft.nchwc"
"""ONNX Runtime's ops on tensors whose channels are stored in blocks. Their shapes include the padding."""


def given(op: Op, *positions: int) -> int:
    """How many of these optional inputs are there."""
    return sum(op.optional_input(position) is not None for position in positions)


def known_integer(op: Op, position: int) -> int | None:
    """The value of a scalar input, if it is known before the run."""
    return int(op.values[position].item()) if position in op.values else None


def before_opset(op: Op, version: int) -> bool:
    """An op that states no opset is of the newest."""
    return bool(op.attribute("opset", version) < version)


def product_dtype(operand: TensorSpec) -> str:
    """Signed and unsigned bytes run on the same units, which datasheets list as int8."""
    return "int8" if operand.dtype == "uint8" else operand.dtype


def bytes_touching(op: Op, elements_read: Mapping[int, int]) -> int:
    """The bytes of an op that reads only so many elements of the inputs at these positions."""
    moved = sum(spec.bytes for spec in op.outputs)
    for position, spec in enumerate(op.inputs):
        if spec is not None:
            elements = elements_read.get(position, spec.size)
            moved += ((min(elements, spec.size) if spec.known else elements) * BITS[spec.dtype] + 7) // 8
    return moved


def along_axis(spec: TensorSpec, axis: int) -> tuple[int, int]:
    """(rows, width), where a row runs along one axis."""
    others = list(spec.dims)
    width = others.pop(axis)
    return prod(others), width


def from_axis(spec: TensorSpec, axis: int) -> tuple[int, int]:
    """(rows, width), where a row is this axis and all after it."""
    return prod(spec.dims[:axis]), prod(spec.dims[axis:])


def channels_and_grid(spec: TensorSpec, channels_last: bool) -> tuple[int, tuple[int, ...]]:
    return (spec.dims[-1], spec.dims[1:-1]) if channels_last else (spec.dims[1], spec.dims[2:])


def is_channels_last(op: Op) -> bool:
    return op.type.startswith("Nhwc") or bool(op.attribute("channels_last"))


def halvings(count: int) -> int:
    """The base-2 logarithm, rounded up and at least 1: the depth of a sort, a heap or an FFT."""
    return max(1, (count - 1).bit_length())
