"""Products, convolutions and recurrent cells. A gradient counts what its forward op counts."""

from math import prod

from forerun.formats.counting import CELLS, channels_and_grid, product_dtype
from forerun.formats.einsum import einsum_work
from forerun.formats.tensorflow.rules.common import work
from forerun.formats.tensorflow.rules.elementwise import fused_flops
from forerun.formats.tensorflow.shapes.arithmetic import operand
from forerun.formats.tensorflow.shapes.common import channels_first
from forerun.graph.op import Op
from forerun.graph.work import Convolution, Elementwise, Fused, MatrixProduct, Recurrent, Work


@work("MatMul SparseMatMul _FusedMatMul QuantizedMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(op: Op) -> Work:
    """2 × batch × m × n × k, and the fused steps on each output element."""
    *outer, m, n = op.outputs[0].dims
    batch = prod(outer)
    k = operand(op, op.input(0).shape or (None, None), 0)[-1]
    if k is None:
        k = operand(op, op.input(1).dims, 1)[-2] or 0
    if prod(op.input(1).dims[:-2]) == 1:
        batch, m = 1, batch * m
    extra = fused_flops(op) * op.outputs[0].size
    return MatrixProduct(m, n, k, batch, dtype=product_dtype(op.input(0)), extra_flops=extra)


@work("SparseTensorDenseMatMul")
def sparse_matmul(op: Op) -> Work:
    """Each stored value meets one row of the dense side."""
    return Elementwise(op.input(1).size * op.outputs[0].dims[1], 2)


@work("Einsum XlaEinsum")
def einsum(op: Op) -> Work:
    return einsum_work(op)


@work("Conv2D Conv3D _FusedConv2D _FusedConv3D DepthwiseConv2dNative _FusedDepthwiseConv2dNative")
@work("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
@work("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def convolution(op: Op) -> Work:
    """2 × output elements × (in / groups) × kernel. The gradient of the input is a transposed convolution."""
    transposed = "BackpropInput" in op.type
    if transposed:
        source, weight, target = op.input(2), op.input(1), op.outputs[0]
    elif "BackpropFilter" in op.type:
        source, weight, target = op.input(0), op.outputs[0], op.input(2)
    else:
        source, weight, target = op.input(0), op.input(1), op.outputs[0]
    *kernel, per_group, _ = weight.dims
    (in_channels, input_grid), (out_channels, output_grid) = (
        channels_and_grid(spec, not channels_first(op)) for spec in (source, target)
    )
    image_channels = out_channels if transposed else in_channels
    return Convolution(
        batch=source.dims[0],
        in_channels=in_channels,
        out_channels=out_channels,
        kernel=tuple(kernel),
        input_grid=input_grid,
        output_grid=output_grid,
        groups=max(1, image_channels // (1 if "Depthwise" in op.type else max(per_group, 1))),
        transposed=transposed,
        dtype=product_dtype(source),
        extra_flops=fused_flops(op) * target.size,
    )


@work("LSTMBlockCell GRUBlockCell BlockLSTM BlockLSTMV2 CudnnRNN CudnnRNNV2 CudnnRNNV3")
def recurrent(op: Op) -> Work:
    """Each gate has a bias and an activation. The layers above the first read the one below."""
    x = op.input(1 if op.type.startswith("Block") else 0)
    *steps, batch, width = x.dims
    directions = 2 if op.attribute("direction") == "bidirectional" else 1
    hidden, layers = op.outputs[0].dims[-1] // directions, 1
    gates, _ = CELLS.get(op.attribute("rnn_mode", "gru" if "GRU" in op.type else "lstm"), CELLS["rnn"])
    if op.type.startswith("Cudnn"):
        time_major = op.attribute("time_major", True)
        layers = op.input(1).dims[0 if time_major else 1] // directions
        steps, batch = ([steps[0]], batch) if time_major else ([batch], steps[0])
    parts = [
        Recurrent(
            prod(steps), batch, directions * hidden if layer else width, hidden, gates, directions,
            dtype=x.dtype, extra_flops=2 * directions * prod(steps) * batch * gates * hidden,
        )
        for layer in range(layers)
    ]  # fmt: skip
    return parts[0] if layers == 1 else Fused(tuple(parts))
