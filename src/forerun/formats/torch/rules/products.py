"""Matrix products: plain, with a bias, quantised, and those of a mixture of experts."""

from dataclasses import replace
from math import prod

from forerun.formats.counting import bytes_touching
from forerun.formats.einsum import einsum_work
from forerun.formats.torch.outline import OWN
from forerun.formats.torch.rules.common import compute_dtype, given, positions, rule
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Elementwise, Fused, MatrixProduct, Work


def _product(op: Op, left: TensorSpec, right: TensorSpec, per_output: int = 0) -> MatrixProduct:
    """numpy's matmul, with `per_output` further FLOPs on each output element."""
    size = op.outputs[0].size
    n = right.dims[-1] if len(right.dims) > 1 else 1
    rows = size // max(n, 1)
    m = rows if prod(right.dims[:-2]) == 1 else left.dims[-2] if len(left.dims) > 1 else 1
    dtype = compute_dtype(op, left)
    return MatrixProduct(m, n, left.dims[-1], rows // max(m, 1), dtype=dtype, extra_flops=per_output * size)


@rule("mm bmm matmul linalg_matmul mv dot vdot _int_mm")
def matmul(op: Op) -> Work:
    """2 × batch × m × n × k."""
    return _product(op, op.input(0), op.input(1))


@rule("_scaled_mm _scaled_mm_v2")
def scaled_matmul(op: Op) -> Work:
    """A product in 8 bits, scaled, with or without a bias."""
    return _product(op, op.input(0), op.input(1), 1 + given(op, "bias"))


@rule("addmm addmv baddbmm _addmm_activation")
def add_product(op: Op) -> Work:
    """The first input is added to the product, which may be scaled or activated."""
    steps = bool(op.attribute("beta", 1)) + (op.attribute("alpha", 1) != 1) + ("activation" in op.type)
    return _product(op, op.input(1), op.input(2), steps)


@rule("addbmm")
def add_products(op: Op) -> Work:
    """The products are summed, as if the batch were part of k."""
    (batch, m, k), y = op.input(1).dims, op.outputs[0]
    return MatrixProduct(m, y.dims[-1], batch * k, dtype=compute_dtype(op, op.input(1)), extra_flops=y.size)


@rule("linear inner _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@work_rule("merged_linear", domain=OWN)
def linear(op: Op) -> Work:
    """Every row of the input meets the weight. Merged layers share their input, and have an output each."""
    x = op.input(0)
    m = prod(x.dims[:-1])
    n = sum(y.size for y in op.outputs) // max(m, 1)
    biased = given(op, "bias") if "operands" in op.attributes else len(op.inputs) > 2
    return MatrixProduct(m, n, x.dims[-1], dtype=compute_dtype(op, x), extra_flops=m * n * bool(biased))


@rule("bilinear")
def bilinear(op: Op) -> Work:
    """The first input meets the weight, and the result the second input."""
    (n, left, right), rows = op.input(2).dims, prod(op.input(0).dims[:-1])
    dtype = compute_dtype(op, op.input(0))
    second = MatrixProduct(1, n, right, rows, dtype=dtype, extra_flops=rows * n * given(op, "bias"))
    return Fused((MatrixProduct(rows, n * right, left, dtype=dtype), second))


@rule("tensordot")
def tensordot(op: Op) -> Work:
    left, right = op.input(0), op.input(1)
    k = max(prod(left.dims[axis] for axis in op.attributes["dims_self"]), 1)
    return MatrixProduct(left.size // k, right.size // k, k, dtype=compute_dtype(op, left))


@rule("einsum")
def einsum(op: Op) -> Work:
    return einsum_work(op)


@rule("cdist _cdist_forward _euclidean_dist")
def distances(op: Op) -> Work:
    """A difference, a power and a sum for each pair and feature."""
    return Elementwise(op.outputs[0].size * op.input(0).dims[-1], 3)


def experts_touched(experts: int, rows: int, active: int) -> int:
    """The expected number, if each token picks `active` different experts and all are equally likely."""
    idle = (1 - min(active, experts) / experts) ** (rows / active)
    return max(1, min(rows, round(experts * (1 - idle))))


@rule("_grouped_mm _scaled_grouped_mm")
def grouped_product(op: Op) -> Work:
    """Each row meets one expert's weight, and only the experts that get a row are read.

    With two flat operands it is the gradient of those weights, in which the rows are summed over.
    """
    left, right = op.input(0), op.input(1)
    if len(left.dims) == 3:
        return replace(
            _product(op, left, right), m=left.dims[1], batch=left.dims[0] if len(right.dims) == 3 else 1
        )
    (m, k), n = left.dims, right.dims[-1]
    forward = len(right.dims) == 3
    experts, rows = (right.dims[0], m) if forward else (op.outputs[0].dims[0], k)
    touched = experts_touched(experts, rows, op.attribute("active_experts", 1))
    each, fuller = divmod(rows, touched)
    dtype = compute_dtype(op, left)
    parts = tuple(
        MatrixProduct(*((share, n, k) if forward else (m, n, share)), count, dtype=dtype)
        for share, count in ((each, touched - fuller), (each + 1, fuller))
        if count
    )
    stacked = [1, *positions(op, "scales")] if forward else []
    moved = bytes_touching(op, {at: op.input(at).size * touched // experts for at in stacked})
    return replace(parts[0], moved_bytes=moved) if len(parts) == 1 else Fused(parts, moved_bytes=moved)
