"""Ops that read an image at other positions than its own. Each tap of an interpolation is a multiply-add."""

from math import prod

from forerun.formats.counting import interpolation
from forerun.formats.onnx.rules.common import BLOCKED, MICROSOFT
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import Elementwise, Reduction, Work


def _interpolate(op: Op, mode: str, axes: int, samples_each: int = 1) -> Work:
    """A sample has 1, 2 or 4 taps along each axis."""
    taps = samples_each * (4 if "cubic" in mode else 2 if "linear" in mode else 1) ** axes
    return interpolation(op, taps, op.outputs[0].size)


@work_rule("Resize", "Upsample")
@work_rule("Upsample", domain=BLOCKED)
def resize(op: Op) -> Work:
    """Interpolates along the axes whose extent changes. Antialiasing widens the filter by the shrinkage."""
    changed = [
        (old, new) for old, new in zip(op.input(0).dims, op.outputs[0].dims, strict=True) if old != new
    ]
    widening = prod(-(-old // max(new, 1)) for old, new in changed) if op.attribute("antialias") else 1
    return _interpolate(op, op.attribute("mode", "nearest"), len(changed), widening)


@work_rule("GridSample")
@work_rule("GridSample", "CropAndResize", domain=MICROSOFT)
def grid_sample(op: Op) -> Work:
    """One sample per output element."""
    return _interpolate(op, op.attribute("mode", "linear"), len(op.input(0).dims[2:]))


def _bin_extents(op: Op) -> list[int]:
    """Regions are data, so each is taken to be the whole image."""
    grids = zip(op.input(0).dims[2:], op.outputs[0].dims[2:], strict=True)
    return [-(-extent // max(bins, 1)) for extent, bins in grids]


@work_rule("RoiAlign")
def roi_align(op: Op) -> Work:
    """`sampling_ratio`² bilinear samples per bin, or else one per pixel of the bin."""
    return _interpolate(op, "linear", 2, op.attribute("sampling_ratio", 0) ** 2 or prod(_bin_extents(op)))


@work_rule("MaxRoiPool")
def max_roi_pool(op: Op) -> Work:
    """A comparison per pixel of each bin."""
    return Reduction(op.outputs[0].size, prod(_bin_extents(op)))


@work_rule("AffineGrid")
def affine_grid(op: Op) -> Work:
    """Each coordinate is a row of the affine matrix times a position."""
    return Elementwise(op.outputs[0].size, 2 * op.input(0).dims[-1])
