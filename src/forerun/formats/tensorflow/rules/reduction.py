"""Ops that pass over rows or windows: sums, softmax, pooling, normalisation, sorting and transforms."""

from math import prod

from forerun.formats.counting import (
    AFFINE_FLOPS,
    STANDARDISE_FLOPS,
    along_axis,
    from_axis,
    halvings,
    sampling,
    sorting,
    transforms,
)
from forerun.formats.tensorflow.rules.common import work
from forerun.formats.tensorflow.rules.elementwise import fused_flops
from forerun.formats.tensorflow.shapes.arithmetic import REDUCTIONS
from forerun.formats.tensorflow.shapes.common import NotKnownError, channels_first
from forerun.formats.tensorflow.shapes.networks import pooling_window
from forerun.graph.op import Op
from forerun.graph.work import SOFTMAX_FLOPS, Elementwise, Fused, Reduction, Unknown, Work

_NORM_GRADIENT_FLOPS = 9  # centre; sum the gradient, and its product with that; five steps to combine them


@work(f"{REDUCTIONS} ArgMax ArgMin BiasAddGrad L2Loss")
def reduce(op: Op) -> Work:
    """Each input element goes into one output element."""
    rows = op.outputs[0].size
    return Reduction(
        rows, op.input(0).size // max(rows, 1), 2 if op.type in ("L2Loss", "EuclideanNorm") else 1
    )


@work("Softmax LogSoftmax")
def softmax(op: Op) -> Work:
    return Reduction(*from_axis(op.input(0), -1), SOFTMAX_FLOPS)


@work("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op) -> Work:
    """A softmax, a subtraction for the gradient, and a multiply-add per label for the loss."""
    return Fused(
        (Reduction(*from_axis(op.outputs[1], -1), SOFTMAX_FLOPS + 1), Elementwise(op.input(1).size, 2))
    )


@work("Cumsum Cumprod CumulativeLogsumexp")
def running_total(op: Op) -> Work:
    """One step per element. The count is the same whichever axis is taken."""
    axis = int(op.values[1].item()) if 1 in op.values else 0
    return Reduction(*along_axis(op.input(0), axis), 4 if op.type == "CumulativeLogsumexp" else 1)


@work("MaxPool MaxPoolV2 AvgPool MaxPool3D AvgPool3D MaxPoolWithArgmax")
@work("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradWithArgmax AvgPoolGrad AvgPool3DGrad")
def pool(op: Op) -> Work:
    """A window per pooled element, clipped to the image."""
    image, pooled = (op.outputs[0], op.input(1)) if "Grad" in op.type else (op.input(0), op.outputs[0])
    try:
        size, _ = pooling_window(op)
    except NotKnownError:
        return Unknown()
    return Reduction(pooled.size, prod(min(pair) for pair in zip(size, image.dims, strict=True)))


@work("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 _FusedBatchNormEx")
def batch_norm(op: Op) -> Work:
    """Stored statistics fold into a scale and a shift. Training takes new ones."""
    x, flops = op.input(0), AFFINE_FLOPS + fused_flops(op) + op.attribute("num_side_inputs", 0)
    if not op.attribute("is_training", True):
        return Elementwise(x.size, flops)
    per_channel, channels = along_axis(x, 1 if channels_first(op) else -1)
    return Reduction(channels, per_channel, STANDARDISE_FLOPS + flops)


@work("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 _FusedBatchNormGradEx")
def batch_norm_gradient(op: Op) -> Work:
    per_channel, channels = along_axis(op.input(0), 1 if channels_first(op) else -1)
    return Reduction(channels, per_channel, _NORM_GRADIENT_FLOPS + fused_flops(op))


@work("TopK TopKV2")
def top_k(op: Op) -> Work:
    """Each element meets a heap of k: log2(k) comparisons."""
    return Reduction(*from_axis(op.input(0), -1), halvings(op.outputs[0].dims[-1]))


@work("Unique UniqueWithCounts")
def unique(op: Op) -> Work:
    return sorting(1, op.input(0).size)


@work("Multinomial StatelessMultinomial")
def multinomial(op: Op) -> Work:
    return sampling(op.input(0), op.outputs[0])


@work("FFT IFFT FFT2D IFFT2D RFFT IRFFT RFFT2D IRFFT2D")
def transform(op: Op) -> Work:
    signal = op.input(0) if op.type.startswith("R") else op.outputs[0]
    count, points = from_axis(signal, -2 if op.type.endswith("2D") else -1)
    if op.type.startswith("R") and 1 in op.values:
        points = prod(op.values[1].tolist())
    return transforms(count, points)
