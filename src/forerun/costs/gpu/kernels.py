"""From an op's work to the kernels, of the measured classes, that would do it."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from forerun.costs.gpu.formulas import Product, Routed, Scores, Sizes, Stream
from forerun.costs.roofline import matrix_type, rate_type
from forerun.graph.op import Op
from forerun.graph.tensor import BITS, is_float
from forerun.graph.work import (
    Attention,
    Convolution,
    Experts,
    Matrix,
    MatrixProduct,
    Recurrent,
    Reduction,
    Transpose,
    pieces,
)
from forerun.hardware.architectures import architecture_of
from forerun.hardware.cluster import Device

TENSOR_PRODUCT = "tensor product"
"""The class of products on tensor cores."""
# Attention on vector units was not measured. It is taken to reach this share of a product's rate.
_ATTENTION_SHARE = 0.75


def bits_of(dtype: str) -> int:
    """Also of names that stand for a way to multiply or to store, and are no tensor's type."""
    return BITS.get(dtype) or {"tf32": 32, "float8": 8}.get(dtype, 4)


class Operands(NamedTuple):
    """The types that tell one kernel of a class from another."""

    multiplied: str = ""
    """A key of `Device.flops`."""
    stored: str = ""
    """That of the weight or the cache, if it is narrower."""
    block_scaled: bool = False

    @property
    def stored_bits(self) -> int:
        return bits_of(self.stored or self.multiplied)


class GpuKernel(NamedTuple):
    kernel_class: str
    sizes: Sizes
    operands: Operands = Operands()
    measured: bool = True
    """False where the class only resembles the work."""
    repeats: int = 1
    computed: float = 1
    """The share of the counted FLOPs that it does, since it skips masked pairs."""
    stored_bytes: float = 0
    """Of the weights or the cache that it reads. In a model, other layers have pushed these out of L2."""


def kernels_of(op: Op, device: Device) -> list[GpuKernel]:
    """One for each piece of matrix work, or else one pass over memory."""
    matrices = (work for work in pieces(op.work) if isinstance(work, Matrix) and work.matrix_flops)
    found = [(work, kernel) for work in matrices if (kernel := _matrix_kernel(work, op, device))]
    if not found:
        return [_stream(op)]
    # The op's bytes are shared out by the sizes of the operands. Keys outside a window and idle experts
    # are not read, whether or not the op's rule took them off.
    scale = max(op.bytes, 1) / sum(kernel.sizes.bytes for _, kernel in found)
    if any(isinstance(work, Experts) or (isinstance(work, Attention) and work.window) for work, _ in found):
        scale = min(scale, 1)
    return [
        kernel._replace(sizes=kernel.sizes._replace(bytes=kernel.sizes.bytes * scale)) for _, kernel in found
    ]


def product_kernel(
    device: Device, dtype: str, batch: float, m: float, n: float, k: float, moved_bytes: float | None = None
) -> GpuKernel:
    """`batch` plain products of [m, k] by [k, n]. By default, each operand crosses the memory bus once."""
    multiplied = matrix_type(device, dtype)
    if moved_bytes is None:
        moved_bytes = batch * (m * k + k * n + m * n) * bits_of(dtype) / 8
    sizes = Product(float(batch), float(m), float(n), float(k), float(moved_bytes))
    if not _on_tensor_cores(device, multiplied):
        kernel_class = "batched product" if batch > 1 else "product"
        return GpuKernel(kernel_class, sizes, Operands(multiplied), measured=multiplied == "float32")
    return GpuKernel(TENSOR_PRODUCT, sizes, Operands(multiplied), measured=batch == 1)


def _on_tensor_cores(device: Device, multiplied: str) -> bool:
    return multiplied in architecture_of(device).matrix_types


def _operands(work: Matrix, device: Device, stored: str) -> Operands:
    """A GPU that cannot multiply in the work's type still reads the narrow weights, and widens them."""
    multiplied = matrix_type(device, work.dtype)
    stored = rate_type(stored or work.dtype)
    is_narrower = bits_of(stored) < min(bits_of(multiplied), 16)
    return Operands(multiplied, stored if is_narrower else "", work.block_scaled and multiplied == "float8")


def _packed_type(op: Op, weights: int) -> str:
    """Of an op that reads packed weights without saying so. The width is told from their bytes."""
    narrow = (spec for spec in op.inputs if spec and (BITS[spec.dtype] <= 8 or not is_float(spec.dtype)))
    packed = max((spec for spec in narrow if spec.dtype != "bool"), key=lambda spec: spec.bytes, default=None)
    if packed is None or 8 * packed.bytes < 2 * weights:
        return ""
    return "int4" if min(BITS[packed.dtype], 8 * packed.bytes / weights) < 6 else "int8"


def _quantised_bytes(op: Op, elements: int, multiplied: str) -> float:
    """A narrow product that is handed a wide input reads that, and writes it again in its own type."""
    specs = [spec for spec in op.inputs if spec]
    left = next((spec for spec in specs if spec.size == elements), None)
    # Between DequantizeLinear ops a kernel keeps its wide types, and states the narrow bytes that it moves.
    is_handed_integers = op.work.moved_bytes is not None and all(BITS[spec.dtype] > 8 for spec in specs)
    if bits_of(multiplied) > 8 or not left or BITS[left.dtype] <= 8 or is_handed_integers:
        return 0
    return left.bytes + elements * bits_of(multiplied) / 8


def _matrix_product(work: MatrixProduct, op: Op, device: Device) -> GpuKernel:
    kernel = product_kernel(device, work.dtype, work.batch, work.m, work.n, work.k * work.real_products)
    operands = _operands(work, device, work.weight_dtype or _packed_type(op, work.n * work.k))
    quantised = _quantised_bytes(op, work.batch * work.m * work.k, operands.multiplied)
    assert isinstance(kernel.sizes, Product)
    return kernel._replace(
        sizes=kernel.sizes._replace(quantised_bytes=quantised),
        operands=operands,
        stored_bytes=work.n * work.k * operands.stored_bits / 8
        if kernel.kernel_class == TENSOR_PRODUCT
        else 0,
        measured=kernel.measured and (kernel.kernel_class == TENSOR_PRODUCT or not operands.stored),
    )


def _convolution(work: Convolution, op: Op, device: Device) -> GpuKernel | None:
    """None for a depthwise one, which streams through memory instead."""
    if work.groups > 1 and work.groups == work.in_channels:
        return None
    batch, positions, out_channels, *contracted = work.factors
    m, n, k = batch * positions, out_channels / work.groups, prod(contracted) * work.real_products
    kernel = product_kernel(device, work.dtype, work.groups, m, n, k)
    if kernel.kernel_class == TENSOR_PRODUCT:
        return kernel._replace(measured=False)
    unstrided = all(a - b <= 2 for a, b in zip(work.input_grid, work.output_grid, strict=False))
    winograd = int(work.kernel == (3, 3) and unstrided and not work.transposed)
    assert isinstance(kernel.sizes, Product)
    return kernel._replace(kernel_class="convolution", sizes=kernel.sizes._replace(winograd=winograd))


def _keys_seen(work: Attention) -> tuple[int, int, float]:
    """How many keys there are, and how many a query sees at most and on average. Queries come last."""
    context = max(work.keys, work.queries) if work.window else work.keys
    most = min(context, work.window or context)
    if not work.causal and context == most:
        return context, most, most
    short = max(most - max(context - work.queries + 1, 1), 0)  # so many early queries see fewer
    return context, most, most - short * (short + 1) / 2 / work.queries


def _attention(work: Attention, op: Op, device: Device) -> GpuKernel:
    operands = _operands(work, device, work.cache_dtype)
    context, most_keys, mean_keys = _keys_seen(work)
    groups, sharing = work.batch * work.kv_heads, work.heads / work.kv_heads
    width = work.head_size + work.value_size
    key_bytes = (work.head_size if work.latent else width) * operands.stored_bits / 8
    query_bytes = sharing * width * max(bits_of(work.dtype), 16) / 8
    moved = groups * (min(context, most_keys + work.queries - 1) * key_bytes + work.queries * query_bytes)
    computed = min(mean_keys / work.keys, 1)
    if not _on_tensor_cores(device, operands.multiplied):
        depth = mean_keys * width / work.value_size / _ATTENTION_SHARE
        kernel = product_kernel(
            device, work.dtype, groups, work.queries * sharing, work.value_size, depth, moved
        )
        return kernel._replace(kernel_class="batched product", measured=False, computed=computed)
    sizes = groups, sharing, work.queries, context, most_keys, mean_keys, width, key_bytes, moved, work.batch
    if work.latent:
        kernel_class = "latent decode"
    elif work.queries == 1 < context:
        kernel_class = "decode"
    else:
        kernel_class = "prefill" if work.head_size == work.value_size else "latent prefill"
    is_decoder = work.causal or bool(work.window) or work.queries == 1
    scores = Scores(*map(float, (*sizes, is_decoder)))
    earlier_bytes = groups * max(most_keys - work.queries, 0) * key_bytes
    return GpuKernel(
        kernel_class, scores, operands, is_decoder, computed=computed, stored_bytes=earlier_bytes
    )


def _experts(work: Experts, op: Op, device: Device) -> GpuKernel:
    operands, matrices = _operands(work, device, work.weight_dtype), 2 + work.gated
    active = max(min(work.active_experts, work.rows), 1)
    weight_bytes = active * matrices * work.hidden * work.intermediate * operands.stored_bits / 8
    moved = weight_bytes + 2 * min(work.tokens, work.rows) * work.hidden * max(bits_of(work.dtype), 16) / 8
    if not _on_tensor_cores(device, operands.multiplied):
        sizes = active, work.rows / active, matrices * work.intermediate, work.hidden
        return product_kernel(device, work.dtype, *sizes, moved)._replace(measured=False)
    layer = work.tokens * work.top_k, work.tokens, work.experts / work.ep
    routed = Routed(*map(float, (work.rows, active, work.hidden, work.intermediate, matrices, moved, *layer)))
    return GpuKernel("experts", routed, operands, stored_bytes=weight_bytes)


def _recurrent(work: Recurrent, op: Op, device: Device) -> GpuKernel:
    sizes = work.directions, work.batch, work.gates * work.hidden_size, work.input_size + work.hidden_size
    return product_kernel(device, work.dtype, *sizes)._replace(measured=False, repeats=work.steps)


def _other(work: Matrix, op: Op, device: Device) -> GpuKernel:
    return product_kernel(device, work.dtype, 1, 1, 1, work.matrix_flops / 2)._replace(measured=False)


_KERNELS: dict[type, Callable[[Any, Op, Device], GpuKernel | None]] = {
    MatrixProduct: _matrix_product,
    Convolution: _convolution,
    Attention: _attention,
    Experts: _experts,
    Recurrent: _recurrent,
}


def _matrix_kernel(work: Matrix, op: Op, device: Device) -> GpuKernel | None:
    rule = _KERNELS.get(type(work))
    return rule(work, op, device) if rule else _other(work, op, device)


def _stream(op: Op) -> GpuKernel:
    rows = [work for work in pieces(op.work) if isinstance(work, Reduction)]
    name = op.type.lower()
    if rows and ("softmax" in name or "norm" in name):
        row_bytes = max(rows[0].width * BITS[op.outputs[0].dtype] / 8, 1)
        kernel_class = "softmax" if "softmax" in name else "normalization"
        return GpuKernel(kernel_class, Stream(float(op.bytes), row_bytes))
    plain = not rows and not isinstance(op.work, Matrix | Transpose)
    return GpuKernel("elementwise", Stream(float(op.bytes)), measured=plain)
