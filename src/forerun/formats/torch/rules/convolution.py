"""Convolutions and recurrent layers. Taps that fall on padding count, as they do in other counters."""

from dataclasses import replace

from forerun.formats.counting import CELLS
from forerun.formats.torch.rules.common import compute_dtype, given, operand, positions, rule
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Convolution, Fused, Recurrent, Reduction, Work


def _convolution(op: Op, x: TensorSpec, weight: TensorSpec, y: TensorSpec) -> Convolution:
    """The weight is [out, in / groups, *kernel] or, if transposed, [in, out / groups, *kernel]."""
    groups, transposed = op.attribute("groups", 1), bool(op.attribute("transposed", "transpose" in op.type))
    whole, per_group, *kernel = weight.dims
    return Convolution(
        batch=x.dims[0] if len(x.dims) == len(weight.dims) else 1,
        in_channels=whole if transposed else per_group * groups,
        out_channels=per_group * groups if transposed else whole,
        kernel=tuple(kernel),
        input_grid=x.dims[-len(kernel) :],
        output_grid=y.dims[-len(kernel) :],
        groups=groups,
        transposed=transposed,
        dtype=compute_dtype(op, x),
    )


@rule("""conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution
    _convolution_mode cudnn_convolution cudnn_convolution_transpose mkldnn_convolution""")
def convolution(op: Op) -> Work:
    """2 × positions × out × (in / groups) × kernel, and a step per output for a bias."""
    y = op.outputs[0]
    return replace(_convolution(op, op.input(0), op.input(1), y), extra_flops=y.size * (len(op.inputs) > 2))


@rule("convolution_backward")
def convolution_backward(op: Op) -> Work:
    """The gradients of the input and of the weight each take the multiply-adds of the way forward."""
    gradient = op.input(0)
    forward = _convolution(op, op.input(1), op.input(2), gradient)
    backward = replace(
        forward,
        in_channels=forward.out_channels,
        out_channels=forward.in_channels,
        input_grid=forward.output_grid,
        output_grid=forward.input_grid,
        transposed=not forward.transposed,
    )
    bias = Reduction(forward.out_channels, gradient.size // max(forward.out_channels, 1))
    wanted = zip((backward, forward, bias), op.attributes["output_mask"], strict=True)
    return Fused(tuple(work for work, needed in wanted if needed))


def _cells(op: Op, steps: int, batch: int, weight: TensorSpec, directions: int, biased: bool) -> Recurrent:
    """`weight` is the one that meets the input: [gates × hidden, input]."""
    gates, cell_flops = next(cell for kind, cell in CELLS.items() if kind in op.type)
    hidden = weight.dims[0] // gates
    extra = directions * steps * batch * hidden * (cell_flops + gates * biased)
    dtype = compute_dtype(op, op.input(0))
    return Recurrent(steps, batch, weight.dims[1], hidden, gates, directions, dtype=dtype, extra_flops=extra)


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(op: Op) -> Work:
    """For each layer: 2 × directions × steps × batch × gates × hidden × (input + hidden)."""
    batch, directions = operand(op, "hx").dims[1], 1 + bool(op.attribute("bidirectional"))
    steps = op.input(0).size // max(batch * op.input(0).dims[-1], 1)
    weights = [op.input(position) for position in positions(op, "params")]
    each = len(weights) // op.attribute("num_layers", 1)
    layers = []
    for first in range(0, len(weights), each):
        layer = _cells(op, steps, batch, weights[first], directions, op.attribute("has_biases", True))
        if (projected := weights[first + 1].dims[1]) != layer.hidden_size:
            # The state is narrower, and the projection adds one product for every `gates` of the state's.
            narrow = replace(layer, input_size=layer.input_size + projected - layer.hidden_size)
            projection = replace(layer, input_size=projected - layer.hidden_size, gates=1, extra_flops=0)
            layers += [narrow, projection]
        else:
            layers.append(layer)
    return layers[0] if len(layers) == 1 else Fused(tuple(layers))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(op: Op) -> Work:
    return _cells(op, 1, op.input(0).dims[0], operand(op, "w_ih"), 1, bool(given(op, "b_ih")))


@rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def lstm_layer(op: Op) -> Work:
    """One direction of one LSTM layer. The way back takes twice the products."""
    steps, batch, _ = op.input(0).dims
    work = _cells(replace(op, type="lstm"), steps, batch, op.input(1), 1, op.attribute("has_biases", True))
    return Fused((work, work)) if op.type.endswith("backward") else work
