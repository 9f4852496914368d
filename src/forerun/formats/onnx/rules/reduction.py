"""Ops that pass over rows or windows: sums, softmax, pooling, sorting and transforms."""

from math import prod

from forerun.formats.counting import (
    along_axis,
    bytes_touching,
    channels_and_grid,
    from_axis,
    halvings,
    sampling,
    sorting,
    transforms,
)
from forerun.formats.onnx.rules.common import (
    BLOCKED,
    MICROSOFT,
    before_opset,
    given,
    is_channels_last,
    known_integer,
)
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import SOFTMAX_FLOPS, Elementwise, Fused, Reduction, Work

_OVERLAP_FLOPS = 12  # intersection over union of two boxes, and its test
_FLOPS_EACH = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare", "GlobalLpPool", "LpPool"), 2),
    **dict.fromkeys(("ReduceLogSumExp", "LogCumSumExp"), 4),
    **dict.fromkeys(("Softmax", "LogSoftmax", "QLinearSoftmax"), SOFTMAX_FLOPS),
    "BiasSoftmax": 1 + SOFTMAX_FLOPS,
}


def _flops_each(op: Op) -> int:
    return _FLOPS_EACH.get(op.type, 1)


@work_rule(
    "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSum", "ArgMax", "ArgMin"
)
@work_rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
@work_rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
@work_rule("QLinearGlobalAveragePool", "QLinearReduceMean", "ReduceSumInteger", domain=MICROSOFT)
@work_rule("GlobalAveragePool", "GlobalMaxPool", domain=BLOCKED)
def reduce(op: Op) -> Work:
    """Each input element goes into one output element."""
    rows = op.outputs[0].size
    return Reduction(rows, op.input(0).size // max(rows, 1), _flops_each(op))


@work_rule("Softmax", "LogSoftmax", "Hardmax")
@work_rule("QLinearSoftmax", "BiasSoftmax", domain=MICROSOFT)
def softmax(op: Op) -> Work:
    """Before opset 13 a row is all axes from `axis` on; since then it is that axis alone."""
    # QLinearSoftmax has an attribute named opset, which the version of its domain must not be taken for.
    if op.type == "BiasSoftmax" or (op.domain != MICROSOFT and before_opset(op, 13)):
        return Reduction(*from_axis(op.input(0), op.attribute("axis", 1)), _flops_each(op))
    return Reduction(*along_axis(op.input(0), op.attribute("axis", -1)), _flops_each(op))


@work_rule("CumSum", "CumProd", "LogCumSumExp")
def running_total(op: Op) -> Work:
    """One step per element. The count is the same whichever axis is taken."""
    return Reduction(
        *along_axis(op.input(0), known_integer(op, 1) or op.attribute("axis", 0)), _flops_each(op)
    )


@work_rule("MaxPool", "AveragePool", "LpPool")
@work_rule("NhwcMaxPool", "MaxpoolWithMask", "QLinearAveragePool", domain=MICROSOFT)
@work_rule("MaxPool", "AveragePool", domain=BLOCKED)
def pool(op: Op) -> Work:
    """A window per output element, clipped to the input."""
    _, grid = channels_and_grid(op.input(0), is_channels_last(op))
    kernel = op.attributes["kernel_shape"]
    dilations = op.attribute("dilations") or (1,) * len(kernel)
    window = prod(min(k, -(-extent // step)) for k, extent, step in zip(kernel, grid, dilations, strict=True))
    return Reduction(op.outputs[0].size, window, _flops_each(op))


@work_rule("Col2Im", "NonZero")
def sweep(op: Op) -> Work:
    """Each input element is added or tested once."""
    return Elementwise(op.input(0).size)


@work_rule("TopK")
def top_k(op: Op) -> Work:
    """Each element meets a heap of k: log2(k) comparisons."""
    axis = op.attribute("axis", -1)
    kept = op.outputs[0].dims[axis] if op.outputs[0].dims else 1
    return Reduction(*along_axis(op.input(0), axis), halvings(kept))


@work_rule("Unique")
@work_rule("Unique", domain=MICROSOFT)
def unique(op: Op) -> Work:
    return sorting(1, op.input(0).size)


@work_rule("NonMaxSuppression")
def non_max_suppression(op: Op) -> Work:
    """The boxes of each class are sorted, then at worst each meets every box that is kept."""
    classes, boxes = along_axis(op.input(1), -1)
    kept = op.outputs[0].size // 3
    return Fused((sorting(classes, boxes), Reduction(kept, boxes, _OVERLAP_FLOPS)))


@work_rule("Multinomial")
def multinomial(op: Op) -> Work:
    return sampling(op.input(0), op.outputs[0])


@work_rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(op: Op) -> Work:
    """Each target picks one score, which is negated, perhaps weighted, and summed."""
    targets = op.input(1).size
    return Elementwise(targets, 2 + given(op, 2), moved_bytes=bytes_touching(op, {0: targets, 2: targets}))


@work_rule("SoftmaxCrossEntropyLoss")
def cross_entropy(op: Op) -> Work:
    """A log-softmax over the classes, then the negative log likelihood."""
    targets, classes = along_axis(op.input(0), 1)
    return Fused((Reduction(targets, classes, SOFTMAX_FLOPS), Elementwise(targets, 2 + given(op, 2))))


@work_rule("DFT")
def dft(op: Op) -> Work:
    x, y = op.input(0), op.outputs[0]
    axis = op.attribute("axis", 1) if before_opset(op, 20) else known_integer(op, 2)
    axis = -2 if axis is None else axis
    rows, length = along_axis(x, axis)
    return transforms(rows // x.dims[-1], known_integer(op, 1) or max(length, y.dims[axis]))


@work_rule("STFT")
def stft(op: Op) -> Work:
    """A transform per frame."""
    batch, frames, bins, _ = op.outputs[0].dims
    from_bins = 2 * (bins - 1) if op.attribute("onesided", 1) else bins
    return transforms(batch * frames, op.input(2).size if given(op, 2) else known_integer(op, 3) or from_bins)


@work_rule("Rfft", "Irfft", domain=MICROSOFT)
def real_fft(op: Op) -> Work:
    """A transform over the last `signal_ndim` axes of the real side."""
    real = op.input(0) if op.type == "Rfft" else op.outputs[0]
    return transforms(*from_axis(real, -op.attribute("signal_ndim", 1)))


@work_rule("Det")
@work_rule("Inverse", domain=MICROSOFT)
def factorise(op: Op) -> Work:
    """Elimination takes 2n³/3 for each matrix, and an inverse three times that."""
    *batch, _, side = op.input(0).dims
    return Elementwise(prod(batch), 2 * side**3 // (3 if op.type == "Det" else 1))
