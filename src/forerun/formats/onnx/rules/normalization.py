"""Normalisations. Each counts the steps per element of its spelled-out form, and nothing per row."""

from math import prod

from forerun.formats.counting import (
    AFFINE_FLOPS,
    RMS_FLOPS,
    STANDARDISE_FLOPS,
    along_axis,
    bytes_touching,
    from_axis,
)
from forerun.formats.onnx.rules.common import MICROSOFT, given
from forerun.formats.onnx.rules.elementwise import activation_flops
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import Elementwise, Reduction, Work


@work_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(op: Op) -> Work:
    """Over all axes from `axis` on, then the scale and the bias."""
    flops = STANDARDISE_FLOPS if op.type == "LayerNormalization" else RMS_FLOPS
    return Reduction(*from_axis(op.input(0), op.attribute("axis", -1)), flops + given(op, 1, 2))


@work_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(op: Op) -> Work:
    """Each further input (residual, scale, biases) is one more step."""
    flops = STANDARDISE_FLOPS if op.type == "SkipLayerNormalization" else RMS_FLOPS
    return Reduction(*from_axis(op.input(0), -1), flops + given(op, 1, 2, 3, 4))


@work_rule("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(op: Op) -> Work:
    """Over groups as long as the scale; then times the scale and the activated gate."""
    width = op.input(1).size
    flops = RMS_FLOPS + 2 + activation_flops(op.attribute("activation", "silu"))
    return Reduction(op.input(0).size // width, width, flops)


@work_rule("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(op: Op) -> Work:
    """A row of each of two or three tables is looked up, and their sum is normalised."""
    tables, y = (2, 3, 4), op.outputs[0]
    flops = given(op, *tables) - 1 + STANDARDISE_FLOPS + AFFINE_FLOPS
    return Reduction(*from_axis(y, -1), flops, moved_bytes=bytes_touching(op, dict.fromkeys(tables, y.size)))


@work_rule("BatchNormalization")
def batch_norm(op: Op) -> Work:
    """Stored statistics fold into a scale and a shift. Training, which has more outputs, takes new ones."""
    x = op.input(0)
    if not op.attribute("training_mode") and not any(statistic.size for statistic in op.outputs[1:]):
        return Elementwise(x.size, AFFINE_FLOPS)
    per_channel, channels = along_axis(x, 1)
    return Reduction(channels, per_channel, STANDARDISE_FLOPS + AFFINE_FLOPS)


@work_rule("InstanceNormalization")
def instance_norm(op: Op) -> Work:
    """Over the grid of each channel."""
    return Reduction(*from_axis(op.input(0), 2), STANDARDISE_FLOPS + AFFINE_FLOPS)


@work_rule("GroupNormalization")
@work_rule("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def group_norm(op: Op) -> Work:
    """Over each group of channels, with any residual and bias before and SiLU after."""
    batch, per_sample = from_axis(op.input(0), 1)
    groups = op.attribute("num_groups") or op.attributes["groups"]
    fused = given(op, 3, 4) + (activation_flops("silu") if op.attribute("activation") else 0)
    return Reduction(batch * groups, per_sample // groups, STANDARDISE_FLOPS + AFFINE_FLOPS + fused)


@work_rule("MeanVarianceNormalization")
def mean_variance_norm(op: Op) -> Work:
    """Over `axes`, with no scale or shift."""
    x = op.input(0)
    width = prod(x.dims[axis] for axis in op.attribute("axes", (0, *range(2, len(x.dims)))))
    return Reduction(x.size // max(width, 1), width, STANDARDISE_FLOPS)


@work_rule("LpNormalization")
def lp_norm(op: Op) -> Work:
    """Square or absolute value, sum, divide."""
    return Reduction(*along_axis(op.input(0), op.attribute("axis", -1)), RMS_FLOPS)


@work_rule("LRN")
def local_response_norm(op: Op) -> Work:
    """Square, sum over `size` channels, scale, shift, raise to a power, divide."""
    x = op.input(0)
    return Elementwise(x.size, min(op.attributes["size"], x.dims[1]) + 5)
