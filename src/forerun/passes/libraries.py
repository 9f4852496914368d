"""The kernels that GPU libraries launch for one op, where those are more than the op seems to ask for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

from forerun.graph.op import Op
from forerun.graph.patterns import pattern_of
from forerun.graph.tensor import BITS
from forerun.graph.work import (
    SOFTMAX_FLOPS,
    Attention,
    Convolution,
    Copy,
    Elementwise,
    Fused,
    Launches,
    MatrixProduct,
    Reduction,
    Transpose,
    Work,
    pieces,
)
from forerun.graph.workload import Workload
from forerun.hardware.architectures import architecture_of
from forerun.hardware.cluster import Device
from forerun.passes.buffers import add_scratch
from forerun.passes.layouts import is_channels_last, is_contiguous, keep_layouts, long_axes

_ALIGNED_CHANNELS = 8  # tensor cores load 16 bytes at once
# As transformers measured them: the host's time for one product of one expert, and for a layer's calls.
_LOOP_NS_PER_EXPERT = 8_750
_LAYER_NS = 980_000
_STORED_SCORES = (
    "up to torch 2.15, attention with grouped heads has no fused kernel in float32 or before Ampere, so all "
    "its scores are stored"
)


class LibraryRules(NamedTuple):
    channels_last: bool = False
    """Whether all pictures are in the order that tensor cores need."""
    op_by_op: bool = False
    """Whether ops take their inputs as they find them, as PyTorch's own do, and add biases afterwards."""
    epilogues: bool = True
    """Whether what was fused after a product or a convolution is in its kernel, and not in one more."""
    fused_attention: bool = True
    fused_grouped_heads: bool = True
    """Whether a fused kernel takes grouped heads where FlashAttention does not run."""


def launch_kernels(workload: Workload, device: Device, rules: LibraryRules) -> Workload:
    if workload.bindings.channels_last or workload.format == "tensorflow":
        rules = rules._replace(channels_last=True)
    elif rules.op_by_op:
        workload = keep_layouts(workload)
    graph, library = workload.graph, _Library(rules, device, workload.bindings.mode == "train")
    older = _Library(rules._replace(fused_grouped_heads=False), device, False)
    if rules.op_by_op and rules.fused_attention and any(map(older.stores_scores, graph.ops)):
        if not rules.fused_grouped_heads:
            workload = workload.with_warnings(f"{_STORED_SCORES}; for a later torch, use --engine eager@2.16")
        elif "@" not in (workload.bindings.engine or ""):
            workload = workload.with_warnings(
                f"{_STORED_SCORES}; this prediction is for 2.16, so for an earlier torch use --engine "
                "eager@2.15"
            )
    ops = [op if op.implicit or op.unknown_shapes else library.launched(op) for op in graph.ops]
    workload = workload.with_graph(graph.with_ops(ops))
    return add_scratch(workload, _scratch_bytes) if any(map(_scratch_bytes, ops)) else workload


def _scratch_bytes(op: Op) -> int:
    return op.work.scratch_bytes if isinstance(op.work, Launches) else 0


class _Library:
    def __init__(self, rules: LibraryRules, device: Device, is_training: bool) -> None:
        self._rules, self._architecture, self._is_training = rules, architecture_of(device), is_training
        self._bytes_per_ns = (device.bandwidth or inf) / 1e9
        self._on_tensor_cores = set(self._architecture.matrix_types)
        if "tf32" in self._on_tensor_cores and device.tf32 is not False:
            self._on_tensor_cores.add("float32")

    def stores_scores(self, op: Op) -> bool:
        rules, work = self._rules, next(iter(pieces(op.work)), None)
        if not isinstance(work, Attention):
            return False
        has_flash = self._architecture.flash_attention and work.dtype != "float32"
        takes_heads = has_flash or rules.fused_grouped_heads or work.heads == work.kv_heads
        return not (rules.fused_attention and takes_heads)

    def launched(self, op: Op) -> Op:
        pattern, works, own = pattern_of(op), pieces(op.work), replace(op.work, moved_bytes=op.bytes)
        if self.stores_scores(op):
            kernels = [kernel for work in works for kernel in _spelled_out(work, op)]
            return _launching(op, kernels, max(kernel.moved_bytes or 0 for kernel in kernels))
        if op.type == "_grouped_mm" and self._rules.op_by_op and works:
            return self._one_expert_at_a_time(op, own)
        if any(isinstance(work, Convolution) for work in works):
            # cuDNN does without its workspace if there is no room for it.
            return _launching(op, list(self._convolving(op)), 0)
        if len(works) > 1 and isinstance(works[0], MatrixProduct) and not self._rules.epilogues:
            is_bias = op.work.vector_flops <= sum(spec.size for spec in op.outputs)
            return op if is_bias else _launching(op, [own, _pass_over(op)], 0)
        if copies := [_made_contiguous(op, at) for at in self._copied(op)]:
            bias = [_pass_over(op)] if op.type == "linear" and op.work.vector_flops else []
            return _launching(op, [*copies, own, *bias], sum(copy.moved_bytes or 0 for copy in copies) // 2)
        if not self._rules.op_by_op:
            return op
        if "batch_norm" in op.type and (self._rules.channels_last or is_channels_last(op, 0)):
            return replace(op, work=replace(op.work, channels_last=True))
        if op.type.startswith("max_pool") and "indices" not in op.type:  # it writes them all the same
            return replace(op, work=replace(own, moved_bytes=op.bytes + 8 * op.outputs[0].size))
        if pattern in ("pointwise", "move", "concatenation") and _is_strided(op):
            return replace(op, work=replace(op.work, strided=True))
        return op

    def _one_expert_at_a_time(self, op: Op, own: Work) -> Op:
        """Without a grouped kernel, torch loops over the experts and waits for each.

        Where it is faster, transformers instead copies an expert for each row, and multiplies a batch.
        """
        if self._architecture.grouped_products and op.input(0).dtype == "bfloat16":
            return op
        hit, stack = sum(getattr(work, "batch", 1) for work in pieces(own)), op.input(1)
        waiting_ns = hit * _LOOP_NS_PER_EXPERT
        if (weights := op.attribute("expert_weights")) and not self._is_training:
            rows, expert_ns = op.input(0).dims[0], weights * BITS[stack.dtype] / 8 / self._bytes_per_ns
            if 3 * rows * expert_ns < _LAYER_NS + 2 * waiting_ns + hit * expert_ns:
                copied = rows * stack.bytes // stack.dims[0]
                return _launching(
                    op, [Copy(moved_bytes=2 * copied), replace(own, moved_bytes=copied)], copied
                )
        return replace(op, work=Launches((own,), waiting_ns=waiting_ns, moved_bytes=op.bytes))

    def _copied(self, op: Op) -> list[int]:
        """The inputs that are made contiguous first. In a compiled model, most are written so."""
        if op.type == "matmul":  # cuBLAS takes one stride for the rows, and one for the whole batch
            return [at for at in (0, 1) if not _is_one_run(long_axes(op, at, end=-2))]
        if not self._rules.op_by_op:
            return []
        if op.type == "linear":
            return [] if _is_one_run(long_axes(op, 0, end=-1)) else [0]
        normalises = isinstance(op.work, Reduction) and op.input(0).size == op.outputs[0].size
        return [0] if normalises and "batch_norm" not in op.type and not is_contiguous(op, 0) else []

    def _convolving(self, op: Op) -> Iterator[Work]:
        """Tensor cores need channels last, so cuDNN transposes other pictures on the way in and out."""
        rules, is_backward = self._rules, op.type == "convolution_backward"
        is_last = rules.channels_last or is_channels_last(op, int(is_backward))
        if rules.op_by_op and not (is_contiguous(op, 0) or is_channels_last(op, 0)):
            yield Copy(strided=True, moved_bytes=2 * op.input(0).bytes)
        for work in pieces(op.work) if is_backward else [op.work]:
            main, *epilogue = pieces(work)
            if not isinstance(main, Convolution):  # the gradient of the bias
                yield replace(work, moved_bytes=op.input(0).bytes)
                continue
            bits = main.batch * BITS[op.input(0).dtype]
            read = bits * main.in_channels * prod(main.input_grid) // 8
            written = bits * main.out_channels * prod(main.output_grid) // 8
            moved = read + written + op.input(2).bytes if is_backward else op.bytes
            main = replace(main, channels_last=is_last, moved_bytes=None)
            yield replace(Fused((main, *epilogue)) if epilogue else main, moved_bytes=moved)
            is_product = prod(main.kernel) == 1 and main.input_grid == main.output_grid
            if main.dtype in self._on_tensor_cores and not (is_last or is_product or main.is_depthwise):
                padded = read * max(_ALIGNED_CHANNELS // main.in_channels, 1)
                yield from (Transpose(moved_bytes=read + padded), Transpose(moved_bytes=2 * written))
            has_own_bias = main.is_depthwise and not is_last  # PyTorch has a kernel of its own for that
            if work.vector_flops and ((rules.op_by_op and not has_own_bias) or not rules.epilogues):
                yield _pass_over(op)


def _launching(op: Op, kernels: Sequence[Work], scratch_bytes: int) -> Op:
    moved = sum(kernel.moved_bytes or 0 for kernel in kernels)
    work = Launches(tuple(kernels), scratch_bytes, moved_bytes=moved) if len(kernels) > 1 else kernels[0]
    return replace(op, work=work)


def _pass_over(op: Op) -> Work:
    """Finishes the op's results in place. Its FLOPs are counted with the op."""
    elements, size = sum(spec.size for spec in op.outputs), sum(spec.bytes for spec in op.outputs)
    return Elementwise(elements, 0, strided=True, moved_bytes=2 * size)


def _made_contiguous(op: Op, position: int) -> Work:
    keeps_rows = all(step <= 1 for _, step in long_axes(op, position)[-1:])
    return (Copy if keeps_rows else Transpose)(strided=True, moved_bytes=2 * op.input(position).bytes)


def _is_one_run(axes: Sequence[tuple[int, int]]) -> bool:
    """Whether one stride steps through all these axes."""
    return all(step == extent * inner for (_, step), (extent, inner) in pairwise(axes))


def _is_strided(op: Op) -> bool:
    """Whether the kernel has to work out an address for each element, and cannot load whole vectors."""
    layouts = {tuple(long_axes(op, at)) for at, spec in enumerate(op.inputs) if spec and spec.size > 1}
    if "norm" in op.type or not layouts:
        return False
    span = 1 + sum((extent - 1) * step for extent, step in next(iter(layouts)))
    return len(layouts) > 1 or span != op.outputs[0].size or pattern_of(op) == "move"


def _spelled_out(work: Work, op: Op) -> Iterator[Work]:
    """Two products, between which the scores pass through memory to be scaled and masked, and normalised."""
    if not isinstance(work, Attention):
        yield replace(work, moved_bytes=0)
        return
    batch, width = work.batch * work.heads, BITS[op.input(0).dtype] // 8
    rows, is_fallback = batch * work.queries, work.heads != work.kv_heads
    # A model's own code keeps its type, but torch's fallback works in float32.
    dtype, scores = (
        ("float32", 4 * rows * work.keys) if is_fallback else (work.dtype, width * rows * work.keys)
    )
    keys, values = ((rows + batch * work.keys) * size * width for size in (work.head_size, work.value_size))
    yield MatrixProduct(
        work.queries, work.keys, work.head_size, batch, dtype=dtype, moved_bytes=keys + scores
    )
    if op.domain == "aten":  # other engines scale and mask in the softmax's kernel
        yield Elementwise(rows * work.keys, moved_bytes=2 * scores)
    yield Reduction(rows, work.keys, SOFTMAX_FLOPS, moved_bytes=2 * scores)
    yield MatrixProduct(
        work.queries, work.value_size, work.keys, batch, dtype=dtype, moved_bytes=values + scores
    )
