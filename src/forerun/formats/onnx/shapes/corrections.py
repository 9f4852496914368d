"""Standard ops for which onnx infers less than can be known, or passes inputs that no runtime takes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from forerun.formats.onnx.shapes.standard import infer, infer_as
from forerun.graph.op import Op
from forerun.graph.registry import shape_rule
from forerun.graph.tensor import Shape, TensorSpec

Specs = Sequence[TensorSpec]


def shape_of(op: Op, position: int) -> Shape:
    """The shape of an input whose rank must be known."""
    shape = op.input(position).shape
    if shape is None:
        raise ValueError(f"input {position} has no known rank")
    return shape


def product(dims: Sequence[int | None]) -> int | None:
    return None if None in dims else prod(dim for dim in dims if dim is not None)


def _target(op: Op, position: int) -> Shape | None:
    """The shape that an input spells out, as far as it is known."""
    if position in op.values:
        return tuple(None if dim is None else int(dim) for dim in np.ravel(op.values[position]))
    spec = op.input(position)
    return (None,) * spec.size if spec.known and spec.size <= 64 else None


@shape_rule("Reshape")
def reshape(op: Op) -> Specs:
    source, target = op.input(0), _target(op, 1)
    if target is None:
        return [TensorSpec(None, source.dtype)]
    dims = list(target)
    if not op.attribute("allowzero"):
        dims = [
            (source.shape[i] if source.shape else None) if dim == 0 else dim for i, dim in enumerate(dims)
        ]
    size, rest = source.size if source.known else None, product([dim for dim in dims if dim != -1])
    if -1 in dims and size == 0 == rest:
        # With allowzero, ONNX Runtime leaves out the empty axes on both sides.
        size, rest = (abs(prod(filter(None, each))) for each in (source.dims, dims))
        if not op.attribute("allowzero") or size % rest:
            raise ValueError(f"beside an empty axis, the -1 in {list(target)} could be any size")
        return [TensorSpec(tuple(size // rest if dim == -1 else dim for dim in dims), source.dtype)]
    if -1 in dims:
        dims[dims.index(-1)] = size // rest if size is not None and rest else None
    if any(dim is not None and dim < 0 for dim in dims) or (
        size is not None and product(dims) not in (size, None)
    ):
        raise ValueError(f"its elements do not fill the shape {list(target)}")
    return [TensorSpec(tuple(dims), source.dtype)]


@shape_rule("Expand")
def expand(op: Op) -> Specs:
    return [infer_as("Add", replace(op, inputs=(op.input(0), TensorSpec(_target(op, 1)))), 0, 1)]


@shape_rule("ConstantOfShape")
def constant_of_shape(op: Op) -> Specs:
    return [TensorSpec(_target(op, 0), op.attribute("value_dtype", "float32"))]


@shape_rule("Range")
def arange(op: Op) -> Specs:
    if len(op.values) < 3:
        return [TensorSpec((None,), op.input(0).dtype)]
    start, limit, delta = (op.values[position].item() for position in range(3))
    count = -((start - limit) // delta) if isinstance(delta, int) else int(np.ceil((limit - start) / delta))
    return [TensorSpec((max(count, 0),), op.input(0).dtype)]


@shape_rule("GreaterOrEqual", "LessOrEqual")
def comparison(op: Op) -> Specs:
    return [TensorSpec(infer_as("Add", op, 0, 1).shape, "bool")]


@shape_rule("GroupNormalization", "MeanVarianceNormalization", "MemcpyFromHost", "MemcpyToHost")
def like_first_input(op: Op) -> Specs:
    return [op.input(0)] * len(op.outputs)


@shape_rule("Dropout")
def dropout(op: Op) -> Specs:
    data = op.input(0)
    return [data, replace(data, dtype="bool") if op.attribute("opset", 10) >= 10 else data][: len(op.outputs)]


@shape_rule("BatchNormalization")
def batch_normalization(op: Op) -> Specs:
    return [op.input(0), *[op.input(3)] * (len(op.outputs) - 1)]


@shape_rule("MaxPool", "AveragePool", "LpPool")
def pool(op: Op) -> Specs:
    """Older opsets count a last window that starts in the padding; runtimes drop it in all."""
    pooled = infer_as(op.type, op, 0)
    return [pooled, replace(pooled, dtype="int64")][: len(op.outputs)]


@shape_rule("Conv")
def conv(op: Op) -> Specs:
    data, weight = op.input(0), op.input(1)
    if data.known and weight.known and data.dims[1] != weight.dims[1] * op.attribute("group", 1):
        raise ValueError(f"the weights are for {weight.dims[1] * op.attribute('group', 1)} channels")
    return infer(op)


@shape_rule("Gemm")
def gemm(op: Op) -> Specs:
    left, right = (op.input(position).shape or (None, None) for position in (0, 1))
    if len(left) != 2:  # which only the newest opsets allow
        return infer(op)
    rows, inner = reversed(left) if op.attribute("transA") else left
    other_inner, columns = reversed(right) if op.attribute("transB") else right
    if None not in (inner, other_inner) and inner != other_inner:
        raise ValueError(f"the inner dimensions are {inner} and {other_inner}")
    return [TensorSpec((rows, columns), op.input(0).dtype)]


@shape_rule("Slice")
def slice_(op: Op) -> Specs:
    """Bounds that depend on data leave the other axes as they are."""
    data = op.input(0)
    settled = all(position in op.values for position, spec in enumerate(op.inputs) if position and spec)
    if settled or data.shape is None:
        return infer(op)
    axes = (
        op.values.get(3) if op.optional_input(3) else range(op.input(1).size) if op.input(1).known else None
    )
    cut = range(len(data.shape)) if axes is None else [int(axis) % len(data.shape) for axis in axes]
    return [replace(data, shape=tuple(None if i in cut else dim for i, dim in enumerate(data.shape)))]


@shape_rule("Pad")
def pad(op: Op) -> Specs:
    """onnx reads the axes only as int64."""
    if 3 in op.values:
        inputs = (*op.inputs[:3], replace(op.input(3), dtype="int64"))
        op = replace(op, inputs=inputs, values={**op.values, 3: op.values[3].astype(np.int64)})
    return infer(op)


@shape_rule("NonZero")
def non_zero(op: Op) -> Specs:
    shape = op.input(0).shape
    count = int(np.count_nonzero(op.values[0])) if 0 in op.values else None
    return [TensorSpec((None if shape is None else max(len(shape), 1), count), "int64")]


@shape_rule("Compress")
def compress(op: Op) -> Specs:
    axis = op.attribute("axis")
    dims: list[int | None] = [None] if axis is None else list(shape_of(op, 0))
    dims[axis or 0] = int(np.count_nonzero(op.values[1])) if 1 in op.values else None
    return [TensorSpec(tuple(dims), op.input(0).dtype)]


@shape_rule("MaxUnpool")
def max_unpool(op: Op) -> Specs:
    return [TensorSpec(_target(op, 2), op.input(0).dtype)] if op.optional_input(2) else infer(op)


@shape_rule("STFT")
def stft(op: Op) -> Specs:
    """ONNX Runtime also takes a real signal without its last axis."""
    batch, samples = shape_of(op, 0)[:2]
    window = op.optional_input(2)
    length = op.values[3].item() if 3 in op.values else product(shape_of(op, 2)) if window else None
    frames = (samples - length) // op.values[1].item() + 1 if samples and length and 1 in op.values else None
    bins = length // 2 + 1 if length and op.attribute("onesided", 1) else length
    return [TensorSpec((batch, frames, bins, 2), op.input(0).dtype)]


@shape_rule("LayerNormalization", "SimplifiedLayerNormalization")
def layer_normalization(op: Op) -> Specs:
    data = op.input(0)
    if data.shape is None:
        return [data] * len(op.outputs)
    axis = op.attribute("axis", -1) % len(data.shape)
    statistic = TensorSpec(data.shape[:axis] + (1,) * (len(data.shape) - axis))
    infer_as("Add", op, 0, 1)  # the scale must fit
    return [replace(data, dtype=op.input(1).dtype), statistic, statistic][: len(op.outputs)]
