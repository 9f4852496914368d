"""Convolutions. Taps that fall on padding count, as they do in other counters."""

from dataclasses import replace
from math import prod

from forerun.formats.counting import BILINEAR_FLOPS, QUANTIZE_FLOPS, channels_and_grid, product_dtype
from forerun.formats.onnx.rules.common import BLOCKED, MICROSOFT, given, is_channels_last
from forerun.formats.onnx.rules.elementwise import activation_flops
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import Convolution, Work


def _convolution(op: Op, per_output: int, weight_position: int = 1, transposed: bool = False) -> Convolution:
    """The weight is [out, in / groups, *kernel] or, if transposed, [in, out / groups, *kernel]."""
    x, y, groups = op.input(0), op.outputs[0], op.attribute("group", 1)
    whole, per_group, *kernel = op.input(weight_position).dims
    if op.type == "NhwcConv":  # the only one whose weight has its channels last, too
        *kernel, per_group = per_group, *kernel
    return Convolution(
        batch=x.dims[0],
        in_channels=whole if transposed else per_group * groups,
        out_channels=per_group * groups if transposed else whole,
        kernel=tuple(kernel),
        input_grid=channels_and_grid(x, is_channels_last(op))[1],
        output_grid=channels_and_grid(y, is_channels_last(op))[1],
        groups=groups,
        transposed=transposed,
        dtype=product_dtype(x),
        extra_flops=y.size * (per_output + activation_flops(op.attribute("activation"))),
    )


@work_rule("Conv")
@work_rule("FusedConv", "NhwcConv", "NhwcFusedConv", domain=MICROSOFT)
@work_rule("Conv", domain=BLOCKED)
def conv(op: Op) -> Work:
    """2 × output elements × (in / groups) × kernel, and a step per output for a bias or a residual."""
    return _convolution(op, given(op, 2, 3))


@work_rule("ConvInteger")
def conv_integer(op: Op) -> Work:
    """The further inputs are zero points, not a bias."""
    return _convolution(op, 0)


@work_rule("QLinearConv")
@work_rule("QLinearConv", domain=MICROSOFT)
def quantized_conv(op: Op) -> Work:
    """A convolution in 8 bits and a bias, quantised again."""
    return _convolution(op, given(op, 8) + QUANTIZE_FLOPS, weight_position=3)


@work_rule("ConvTranspose")
@work_rule("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose(op: Op) -> Work:
    """2 × input elements × (out / groups) × kernel: the work follows the input grid."""
    return _convolution(op, given(op, 3 if op.domain == MICROSOFT else 2), transposed=True)


@work_rule("DeformConv")
def deform_conv(op: Op) -> Work:
    """A convolution whose every tap is first interpolated, and perhaps masked."""
    work = _convolution(op, given(op, 3))
    taps = work.batch * work.in_channels * prod(work.output_grid) * prod(work.kernel)
    return replace(work, extra_flops=work.extra_flops + taps * (BILINEAR_FLOPS + given(op, 4)))


@work_rule("CausalConvWithState")
@work_rule("CausalConvWithState", domain=MICROSOFT)
def causal_conv(op: Op) -> Work:
    """Depthwise: each channel has a kernel of its own."""
    work = _convolution(op, given(op, 2))
    return replace(work, in_channels=work.out_channels, groups=max(work.out_channels, 1))
