"""Ops that take some of a tensor's elements."""

from collections.abc import Iterator
from types import EllipsisType

from forerun.formats.tensorflow.shapes.common import (
    Dim,
    NotKnownError,
    axis_of,
    dims,
    exact,
    integers,
    shapes,
    total,
)
from forerun.graph.op import Op
from forerun.graph.tensor import Shape

_OPEN_INDEX, _OPEN_SLICE = "an index that is not known", "a slice that is not known"
_Index = int | slice | EllipsisType | str | None


def _indices(op: Op) -> Iterator[_Index]:
    def has(mask: str) -> bool:
        return bool(op.attribute(f"{mask}_mask", 0) >> axis & 1)

    for axis, (begin, end, step) in enumerate(zip(*(integers(op, i) for i in (1, 2, 3)), strict=True)):  # noqa: B007
        if has("ellipsis"):
            yield ...
        elif has("new_axis"):
            yield None
        elif has("shrink_axis"):
            yield _OPEN_INDEX if begin is None else begin
        elif step is None or (begin is None and not has("begin")) or (end is None and not has("end")):
            yield _OPEN_SLICE
        else:
            yield slice(None if has("begin") else begin, None if has("end") else end, step)


def strided_index(op: Op) -> tuple[_Index, ...]:
    """What a StridedSlice stands for in numpy's notation. numpy refuses the parts that are not known."""
    return tuple(_indices(op))


@shapes("StridedSlice")
def strided(op: Op) -> Shape:
    remaining, index = list(dims(op, 0)), strided_index(op)
    spanned = len(remaining) - sum(item is not None and item is not ... for item in index)
    if spanned < 0:
        raise ValueError("there are more indices than axes")
    result: list[Dim] = []
    for item in index:
        if item is None:
            result.append(1)
        elif item is ...:
            result += [remaining.pop(0) for _ in range(spanned)]
        elif (extent := remaining.pop(0)) is not None and isinstance(item, slice):
            result.append(len(range(extent)[item]))
        elif isinstance(item, slice) or item == _OPEN_SLICE:
            result.append(None)
    return *result, *remaining


@shapes("Slice")
def sliced(op: Op) -> Shape:
    sizes = integers(op, 2, None if (shape := op.input(0).shape) is None else len(shape))
    starts = zip(dims(op, 0, len(sizes)), integers(op, 1, len(sizes)), sizes, strict=True)
    return tuple(total(extent, begin and -begin) if size == -1 else size for extent, begin, size in starts)


def gathered(table: Shape, indices: Shape, axis: int, batch_axes: int) -> Shape:
    axis = axis_of(axis, len(table))
    return *table[:axis], *indices[batch_axes:], *table[axis + 1 :]


def gathered_nd(table: Shape, indices: Shape) -> Shape | None:
    return None if indices[-1] is None else (*indices[:-1], *table[indices[-1] :])


@shapes("Gather GatherV2")
def gather(op: Op) -> Shape:
    axis = exact(op, 2)[0] if op.type == "GatherV2" else 0
    return gathered(dims(op, 0), dims(op, 1), axis, op.attribute("batch_dims", 0))


@shapes("GatherNd")
def gather_nd(op: Op) -> Shape | None:
    return gathered_nd(dims(op, 0), dims(op, 1))


@shapes("DynamicStitch ParallelDynamicStitch")
def stitched(op: Op) -> Shape:
    count = len(op.inputs) // 2
    try:
        rows = 1 + max((index for position in range(count) for index in exact(op, position)), default=-1)
    except NotKnownError:
        return None, *dims(op, count)[len(dims(op, 0)) :]
    return rows, *dims(op, count)[len(dims(op, 0)) :]


@shapes("DynamicPartition")
def partitioned(op: Op) -> Shape:
    return None, *dims(op, 0)[len(dims(op, 1)) :]


@shapes("Where")
def true_positions(op: Op) -> Shape:
    return None, None if (shape := op.input(0).shape) is None else len(shape)


@shapes("Unique UniqueWithCounts")
def unique(op: Op) -> list[Shape | None]:
    return [(None,), dims(op, 0, 1), (None,)]


@shapes("ListDiff")
def difference(op: Op) -> Shape:
    try:
        removed = set(exact(op, 1))
        return (sum(item not in removed for item in exact(op, 0)),)
    except NotKnownError:
        return (None,)


@shapes("NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
def kept_boxes(op: Op) -> list[Shape | None]:
    kept = (integers(op, 2, 1)[0] if op.attribute("pad_to_max_output_size") else None,)
    return [kept, kept, ()] if op.type.endswith("V5") else [kept, ()]
