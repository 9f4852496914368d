"""Shapes of the fused and quantised ops that ONNX Runtime adds, and of its ops on blocked channels."""

from dataclasses import replace

from forerun.formats.onnx.rules.common import BLOCKED, MICROSOFT
from forerun.formats.onnx.shapes import corrections
from forerun.formats.onnx.shapes.corrections import Specs, shape_of
from forerun.formats.onnx.shapes.standard import NEWEST_OPSET, infer, infer_as
from forerun.formats.onnx.tensors import dtype_name
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.registry import shape_rule
from forerun.graph.tensor import TensorSpec

_KEEP_SHAPE = (
    "BiasAdd BiasGelu BiasSoftmax FastGelu GatedAdd GatedRMSNorm Gelu GroupNorm Inverse MRotaryEmbedding MoE "
    "QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QMoE QuickGelu RotaryEmbedding ScaledSiLU "
    "SkipGroupNorm Trilu LongformerAttention"
)


def _with_last(spec: TensorSpec, extent: int | None) -> TensorSpec:
    return replace(spec, shape=None if spec.shape is None else (*spec.shape[:-1], extent))


def _permuted(spec: TensorSpec, order: list[int]) -> TensorSpec:
    return replace(spec, shape=spec.shape and tuple(spec.shape[axis] for axis in order))


def _channels_first(spec: TensorSpec) -> TensorSpec:
    return _permuted(spec, [0, -1, *range(1, len(spec.dims) - 1)])


def _channels_last(spec: TensorSpec) -> TensorSpec:
    return _permuted(spec, [0, *range(2, len(spec.dims)), 1])


shape_rule(*_KEEP_SHAPE.split(), domain=MICROSOFT)(corrections.like_first_input)
shape_rule("Range", domain=MICROSOFT)(corrections.arange)
shape_rule("FusedGemm", domain=MICROSOFT)(corrections.gemm)


@shape_rule("QuantizeLinear", "DequantizeLinear", "GatherND", "GridSample", domain=MICROSOFT)
def like_the_standard_op(op: Op) -> Specs:
    if op.type == "DequantizeLinear":
        return [replace(op.input(0), dtype=op.input(1).dtype)]
    if op.type == "QuantizeLinear":
        return [replace(op.input(0), dtype=(op.optional_input(2) or TensorSpec((), "uint8")).dtype)]
    inputs = (op.input(0), replace(op.input(1), dtype="int64")) if op.type == "GatherND" else op.inputs
    return infer(replace(op, domain=ONNX_DOMAIN, inputs=inputs, attributes={"opset": NEWEST_OPSET}))


@shape_rule("ExpandDims", domain=MICROSOFT)
def expand_dims(op: Op) -> Specs:
    dims = list(shape_of(op, 0))
    if 1 not in op.values:
        return [replace(op.input(0), shape=(None,) * (len(dims) + 1))]
    dims.insert(op.values[1].item() % (len(dims) + 1), 1)
    return [replace(op.input(0), shape=tuple(dims))]


@shape_rule("BiasDropout", domain=MICROSOFT)
def bias_dropout(op: Op) -> Specs:
    return [op.input(0), replace(op.input(0), dtype="bool")]


@shape_rule("BiasSplitGelu", "SwiGLU", domain=MICROSOFT)
def gated(op: Op) -> Specs:
    """The last axis holds both the gate and what it scales, unless they come apart."""
    if op.type == "SwiGLU" and op.optional_input(1):
        return [op.input(0)]
    width = shape_of(op, 0)[-1]
    return [_with_last(op.input(0), width and width // 2)]


@shape_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(op: Op) -> Specs:
    data = infer_as("Add", op, 0, 1)
    statistic = replace(_with_last(data, 1), dtype="float32")
    return [data, statistic, statistic, data]


@shape_rule("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(op: Op) -> Specs:
    batch, tokens = op.input(0).shape or (None, None)
    dtype = op.input(2).dtype if op.type == "EmbedLayerNormalization" else "float32"
    embedded = TensorSpec((batch, tokens, shape_of(op, 2)[1]), dtype)
    return [embedded, TensorSpec((batch,), "int32"), embedded]


@shape_rule("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFastGelu", domain=MICROSOFT)
def fused_matmul(op: Op) -> Specs:
    operands = []
    for position, side in enumerate("AB"):
        order = list(range(len(op.input(position).dims)))
        if op.attribute(f"transBatch{side}"):
            order = [*order[1:-1], order[0], order[-1]]
        if op.attribute(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        operands.append(_permuted(op.input(position), order))
    return [infer_as("MatMul", replace(op, inputs=tuple(operands)), 0, 1)]


@shape_rule("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger16", domain=MICROSOFT)
def integer_matmul(op: Op) -> Specs:
    dtype = "int32" if op.type == "MatMulInteger16" else op.input(2).dtype
    return [replace(infer_as("MatMul", op, 0, 1), dtype=dtype)]


@shape_rule("MatMulNBits", "MatMulBnb4", domain=MICROSOFT)
def packed_matmul(op: Op) -> Specs:
    unpacked = (op.attributes["K"], op.attributes["N"])
    weight = TensorSpec(unpacked if op.attribute("transB", 1) else unpacked[::-1])
    return [infer_as("MatMul", replace(op, inputs=(op.input(0), weight)), 0, 1)]


@shape_rule("QGemm", domain=MICROSOFT)
def quantised_gemm(op: Op) -> Specs:
    (product,) = corrections.gemm(replace(op, inputs=(op.input(0), op.input(3))))
    return [replace(product, dtype=(op.optional_input(8) or op.input(1)).dtype)]


@shape_rule("CDist", domain=MICROSOFT)
def distances(op: Op) -> Specs:
    return [replace(op.input(0), shape=(shape_of(op, 0)[0], shape_of(op, 1)[0]))]


@shape_rule("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantised_arithmetic(op: Op) -> Specs:
    return [infer_as("Add", op, 0, 3)]


@shape_rule("QLinearWhere", domain=MICROSOFT)
def quantised_where(op: Op) -> Specs:
    return [infer_as("Sum", op, 1, 4, 0)]


@shape_rule("QLinearConcat", domain=MICROSOFT)
def quantised_concat(op: Op) -> Specs:
    return [infer_as("Concat", op, *range(2, len(op.inputs), 3))]


@shape_rule("QLinearReduceMean", domain=MICROSOFT)
def quantised_mean(op: Op) -> Specs:
    return [infer_as("ReduceMean", op, 0, opset=13)]


@shape_rule("GatherBlockQuantized", domain=MICROSOFT)
def gather_quantised(op: Op) -> Specs:
    table = op.input(0)
    if table.dtype == "uint8":
        table = _with_last(table, table.dims[-1] * 8 // op.attribute("bits", 4))
    dims, axis = table.dims, op.attribute("gather_axis", 0) % len(table.dims)
    return [TensorSpec((*dims[:axis], *shape_of(op, 1), *dims[axis + 1 :]), op.input(2).dtype)]


@shape_rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantised_lstm(op: Op) -> Specs:
    steps, batch, _ = op.input(0).shape or (None,) * 3
    state = (shape_of(op, 1)[0], batch, op.attributes["hidden_size"])
    return [TensorSpec((steps, *state)), TensorSpec(state), TensorSpec(state)]


# The standard op that slides the same window, and the inputs that it would take.
_WINDOWS: dict[str, tuple[str, *tuple[int, ...]]] = {
    "FusedConv": ("Conv", 0, 1),
    "NhwcConv": ("Conv", 0, 1),
    "NhwcFusedConv": ("Conv", 0, 1),
    "QLinearConv": ("Conv", 0, 3),
    "NhwcMaxPool": ("MaxPool", 0),
    "MaxpoolWithMask": ("MaxPool", 0),
    "QLinearAveragePool": ("AveragePool", 0),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", 0),
}


@shape_rule(*_WINDOWS, domain=MICROSOFT)
@shape_rule("Conv", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", domain=BLOCKED)
def window(op: Op) -> Specs:
    like, *positions = _WINDOWS.get(op.type) or ((op.type, 0, 1) if op.type == "Conv" else (op.type, 0))
    last = op.type.startswith("Nhwc") or op.attribute("channels_last")
    if last:
        op = replace(op, inputs=(_channels_first(op.input(0)), *op.inputs[1:]))
    if op.type == "NhwcConv":
        op = replace(op, inputs=(op.input(0), _channels_first(op.input(1))))
    result = infer_as(like, op, *positions)
    if op.type == "QLinearConv":
        result = replace(result, dtype=op.input(7).dtype)
    return [_channels_last(result) if last else result]


@shape_rule("ReorderInput", domain=BLOCKED)
def reorder_input(op: Op) -> Specs:
    """The reader adds `block`, which the file does not state."""
    data = _channels_first(op.input(0)) if op.attribute("channels_last") else op.input(0)
    batch, channels, *grid = data.shape or (None,) * 4
    return [replace(data, shape=(batch, channels and channels + -channels % op.attribute("block", 8), *grid))]


@shape_rule("ReorderOutput", domain=BLOCKED)
def reorder_output(op: Op) -> Specs:
    batch, _, *grid = op.input(0).shape or (None,) * 4
    result = replace(op.input(0), shape=(batch, op.attributes["channels"], *grid))
    return [_channels_last(result) if op.attribute("channels_last") else result]


@shape_rule("Upsample", domain=BLOCKED)
def upsample(op: Op) -> Specs:
    scaled = zip(shape_of(op, 0), op.attributes["scales"], strict=True)
    return [replace(op.input(0), shape=tuple(dim and dim * scale for dim, scale in scaled))]


@shape_rule("GemmFloat8", domain=MICROSOFT)
def gemm_float8(op: Op) -> Specs:
    return [replace(corrections.gemm(op)[0], dtype=dtype_name(op.attribute("dtype", 1)))]
