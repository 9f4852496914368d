"""Ops that treat each element alone. The figures are those of the same ops in other formats."""

from forerun.formats.counting import (
    AFFINE_FLOPS,
    DEQUANTIZE_FLOPS,
    GELU_FLOPS,
    QUANTIZE_FLOPS,
    TANH_GELU_FLOPS,
    by_op,
    interpolation,
)
from forerun.formats.tensorflow.rules.common import work
from forerun.formats.tensorflow.shapes.arithmetic import BINARY, GRADIENTS, UNARY
from forerun.graph.op import Op
from forerun.graph.work import Elementwise, Work

_BY_FLOPS = {
    1: f"""{UNARY} {BINARY} Select BiasAdd BiasAddV1 Range LinSpace LookupTableFindV2 BroadcastArgs
        BroadcastGradientArgs InvertPermutation ConcatOffset DataFormatDimMap QuantizedAdd QuantizedMul
        QuantizedBiasAdd StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg RngReadAndSkip""",
    2: f"{GRADIENTS} Relu6 LeakyRelu ClipByValue SquaredDifference Xlogy Xlog1py Xdivy",
    3: "Softsign AdjustContrastv2",
    4: "Elu",
    5: "Selu",
}
_FAKE_QUANTISERS = """QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVarsGradient
    FakeQuantWithMinMaxVarsPerChannelGradient"""
_FLOPS = by_op(_BY_FLOPS)
_FLOPS |= dict.fromkeys(_FAKE_QUANTISERS.split(), QUANTIZE_FLOPS + DEQUANTIZE_FLOPS)
_FLOPS |= {"QuantizeV2": QUANTIZE_FLOPS, "Dequantize": DEQUANTIZE_FLOPS}
_FLOPS |= {"BatchNormWithGlobalNormalization": AFFINE_FLOPS}
_FUSED_FLOPS = _FLOPS | {
    "Identity": 0,
    "FusedBatchNorm": AFFINE_FLOPS,
    "GeluExact": GELU_FLOPS,
    "GeluApproximate": TANH_GELU_FLOPS,
}


def fused_flops(op: Op) -> int:
    """Per output element, of the steps that a fused op names in its attributes."""
    steps = (*op.attribute("fused_ops", ()), *op.attribute("op_names", ()), op.attribute("activation_mode"))
    return sum(_FUSED_FLOPS.get(step, 1) for step in steps if step)


@work(" ".join(_FLOPS))
def from_table(op: Op) -> Work:
    """Output elements × the op's figure in the table."""
    return Elementwise(op.outputs[0].size, _FLOPS[op.type])


@work("_UnaryOpsComposition")
def composition(op: Op) -> Work:
    return Elementwise(op.outputs[0].size, fused_flops(op))


@work("AddN AccumulateNV2")
def sum_of_many(op: Op) -> Work:
    """n inputs take n - 1 additions per element."""
    return Elementwise(op.outputs[0].size, len(op.inputs) - 1)


@work(
    """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal ParameterizedTruncatedNormal
    StatelessRandomUniform StatelessRandomUniformV2 StatelessRandomNormal StatelessRandomNormalV2
    StatelessTruncatedNormal StatelessTruncatedNormalV2 StatelessRandomUniformInt StatelessRandomUniformIntV2
    StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatefulUniform StatefulStandardNormalV2
    StatefulTruncatedNormal StatefulUniformInt RandomShuffle StatelessShuffle"""
)
def draw(op: Op) -> Work:
    """One draw per element."""
    return Elementwise(op.outputs[0].size)


@work("Where Bincount DenseBincount InTopK InTopKV2 ResizeNearestNeighborGrad ListDiff")
@work("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
@work("SegmentSum SegmentMean SegmentMax SegmentMin")
def sweep(op: Op) -> Work:
    """Each input element is added or tested once."""
    return Elementwise(op.input(0).size)


@work("ResizeBilinear ResizeBicubic ResizeNearestNeighbor CropAndResize")
@work("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def interpolate(op: Op) -> Work:
    """A sample has 1, 4 or 16 taps."""
    mode = f"{op.type} {op.attribute('method')} {op.attribute('interpolation')}".lower()
    return interpolation(op, 1 if "nearest" in mode else 16 if "cubic" in mode else 4, op.outputs[0].size)


@work("ResizeBilinearGrad ResizeBicubicGrad ResizeArea")
def spread(op: Op) -> Work:
    """Each input element goes to 4 or 16 taps, or into one average."""
    return Elementwise(op.input(0).size, {"ResizeBilinearGrad": 8, "ResizeBicubicGrad": 32}.get(op.type, 2))


@work("LRN LRNGrad")
def local_response_norm(op: Op) -> Work:
    """Square, sum over the window of channels, scale, shift, raise to a power, divide."""
    x = op.input(0)
    return Elementwise(x.size, min(2 * op.attribute("depth_radius", 5) + 1, x.dims[-1]) + 5)
