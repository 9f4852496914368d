"""Shapes of ONNX Runtime's attention ops, with their caches of keys and values."""

from dataclasses import replace

from forerun.formats.onnx.rules.common import MICROSOFT
from forerun.formats.onnx.shapes.corrections import Specs, product, shape_of
from forerun.graph.op import Op
from forerun.graph.registry import shape_rule
from forerun.graph.tensor import TensorSpec


def _plus(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


def _each(total: int | None, parts: int) -> int | None:
    return total and total // parts


def _cached(op: Op, position: int) -> int | None:
    """The length of a cache, which is its last axis but one."""
    return shape_of(op, position)[-2] if op.optional_input(position) else 0


@shape_rule("Attention", "QAttention", "PackedAttention", "DecoderMaskedSelfAttention", domain=MICROSOFT)
def projecting_attention(op: Op) -> Specs:
    """Queries, keys and values come from one product with the weights."""
    *rows, _ = shape_of(op, 0)
    heads, quantised = op.attributes["num_heads"], op.type == "QAttention"
    _, key_width, value_width = op.attribute("qkv_hidden_sizes") or (op.input(1).dims[1] // 3,) * 3
    dtype = op.input(2 if quantised else 0).dtype
    output = TensorSpec((*rows, value_width), dtype)
    if len(op.outputs) == 1:
        return [output]
    past = _cached(op, 8 if quantised else 4)
    length = past if op.attribute("past_present_share_buffer") else _plus(past, rows[1])
    return [output, TensorSpec((2, rows[0], heads, length, key_width // heads), dtype)]


@shape_rule("MultiHeadAttention", "DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(op: Op) -> Specs:
    """Operands are [batch, length, hidden], already split into heads, or packed in the first or second."""
    heads, query = op.attributes["num_heads"], shape_of(op, 0)
    batch, queries = query[:2]
    key = shape_of(op, 1) if op.optional_input(1) else query
    value = shape_of(op, 2) if op.optional_input(2) else key
    packed = 3 if len(query) == 3 and not op.optional_input(1) else 1
    key_size, value_size = (_each(s[-1], heads * packed) if len(s) == 3 else s[-1] for s in (key, value))
    keys = key[2] if len(key) == 4 else key[1]
    past = 6 if op.type == "MultiHeadAttention" else 5
    shares_buffer = op.optional_input(past) and op.optional_input(past + 2)
    total = _cached(op, past) if shares_buffer else _plus(_cached(op, past), keys)
    shapes = [
        (batch, queries, product([heads, value_size])),
        (batch, heads, total, key_size),
        (batch, heads, total, value_size),
        (batch, heads, queries, total),
    ]
    return [replace(op.input(0), shape=shape) for shape in shapes]


@shape_rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(op: Op) -> Specs:
    """The cache grows by the new tokens, unless a known total length shows it to be a buffer with room."""
    heads, kv_heads = op.attributes["num_heads"], op.attributes["kv_num_heads"]
    batch, queries, width = shape_of(op, 0)
    head_size = _each(width, heads if op.optional_input(1) else heads + 2 * kv_heads)
    past = _cached(op, 3)
    has_room = 6 in op.values and past is not None and op.values[6].item() <= past
    total = past if has_room else _plus(past, queries)
    caches = [
        TensorSpec((batch, kv_heads, total, cache.dims[-1]), cache.dtype)
        for cache in (op.optional_input(i) or replace(op.input(0), shape=(head_size,)) for i in (3, 4))
    ]
    output = replace(op.input(0), shape=(batch, queries, product([heads, head_size])))
    return [output, *caches, replace(output, shape=(batch, heads, queries, total))]


@shape_rule("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(op: Op) -> Specs:
    queries, keys = (op.values[i].item() if i in op.values else None for i in (1, 2))
    return [replace(op.input(0), shape=(1, shape_of(op, 0)[1], queries, keys))]


@shape_rule("GatedRelativePositionBias", domain=MICROSOFT)
def gated_relative_position_bias(op: Op) -> Specs:
    batch = shape_of(op, 6 if op.optional_input(6) else 0)[0]
    return [replace(op.input(0), shape=(batch, *shape_of(op, 2)[1:]))]
