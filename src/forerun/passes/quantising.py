"""Weights and caches that are stored in few bits, and the kernels that read them so."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from typing import Literal

from forerun.errors import some_of
from forerun.graph.graph import Port
from forerun.graph.op import Op
from forerun.graph.patterns import pattern_of
from forerun.graph.quantisation import Quantisation, Scheme
from forerun.graph.tensor import FLOATS, TensorSpec
from forerun.graph.work import (
    Attention,
    Convolution,
    Free,
    Fused,
    Matrix,
    Recurrent,
    View,
    Weight,
    Work,
    pieces,
)
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Device
from forerun.passes import module_names
from forerun.passes.converting import with_types
from forerun.passes.editor import Editor, edited

_Kind = Literal["matrix", "narrow matrix", "view", "product", "convolution", "hold", ""]
_MOST_EXPERTS = 1024
_REARRANGING = ("Transpose", "Cast", "Identity", "ReadVariableOp")
# A checkpoint's lists also name what transformers does not build, and what is never quantised.
_OF_LINEAR_LAYERS = re.compile(
    r"^(?!.*(mtp|nextn|eh_proj|norm)).*(proj|attn|attention|vis(ual|ion)|mlp|expert)"
)


def quantise_weights(workload: Workload, quantisation: Quantisation) -> Workload:
    result = edited(workload, _quantise, _kind, quantisation, tuple(workload.heads))
    if not any(op.type == "scales" for op in result.graph.ops):
        what = "routed experts" if quantisation.experts_only else "floating-point weight matrices"
        return workload.with_warnings(f"nothing is quantised, since the model has no {what}")
    assert quantisation.main_scheme
    where = "routed experts have" if quantisation.experts_only else "matrix multiplies have"
    spared = "embeddings, routers" + ("" if quantisation.head or not workload.heads else ", the head")
    note = f"{where} {quantisation.main_scheme.description}; {spared} and everything else are not quantised"
    return replace(result, notes=(*result.notes, note))


def _kind(op: Op) -> _Kind:
    if isinstance(op.work, Weight):
        spec = op.outputs[0]
        if (len(spec.dims) < 2 or spec.dtype not in FLOATS) and not op.work.handle_bytes:
            return ""
        return "narrow matrix" if min(spec.dims, default=0) <= _MOST_EXPERTS else "matrix"
    if op.type == "hold":
        return "hold"
    if isinstance(op.work, View) or op.type in _REARRANGING:
        return "view"
    matrices = [work for work in pieces(op.work) if isinstance(work, Matrix)]
    if not matrices or isinstance(matrices[0], Attention | Recurrent):
        return ""
    return "convolution" if isinstance(matrices[0], Convolution) else "product"


def _quantise(editor: Editor[_Kind], quantisation: Quantisation, heads: Collection[str]) -> None:
    matrices = [*editor.nodes_with("matrix"), *editor.nodes_with("narrow matrix")]
    weight_of = {Port(node, 0): node for node in matrices}  # views of them too
    uses: dict[int, set[str]] = {}
    users = []
    for node in editor.nodes:
        kind, inputs = editor.trait(node), editor.inputs(node)
        if not (weights := [tensor for tensor in inputs if tensor in weight_of]):
            continue
        users.append(node)
        if kind == "view" and inputs[0] in weight_of:
            weight_of |= dict.fromkeys(editor.outputs(node), weight_of[inputs[0]])
            weights = [tensor for tensor in weights if tensor != inputs[0]]
        for tensor in weights:
            is_head = kind == "product" and editor.label(node, "layer") in heads
            uses.setdefault(weight_of[tensor], set()).add("head" if is_head else kind)

    schemes, scales = {}, {}
    for weight, own in uses.items():
        if scheme := _scheme_of(editor, weight, own, quantisation):
            name, op = f"{editor.names[weight]} (scales)", editor.op(_scales, [weight], scheme)
            schemes[weight], scales[weight] = scheme, editor.insert(name, op, [], [name], like=weight)
            editor.change(weight, editor.op(_stored_as, [weight], scheme))
    for node in users:
        read = {at: weight_of[t] for at, t in enumerate(editor.inputs(node)) if weight_of.get(t) in scales}
        if read:
            own_scales = [] if editor.trait(node) == "view" else [scales[weight] for weight in read.values()]
            by_edge = tuple((at, schemes[weight]) for at, weight in read.items())
            op = editor.op(_reading, [node, *own_scales], by_edge)
            editor.change(node, op, more_inputs=[Port(scale, 0) for scale in own_scales])
    _report_unknown_modules(editor, matrices, quantisation)


def _scheme_of(
    editor: Editor[_Kind], weight: int, uses: set[str], quantisation: Quantisation
) -> Scheme | None:
    module = module_names.module_of(editor.names[weight])
    allowed = {"product", "hold", *["head"] * quantisation.head, *["convolution"] * quantisation.convolutions}
    if not uses <= allowed or re.search("bias$|norm[^.]*$", module):
        return None
    if uses == {"hold"} and re.search("embed|shared$|conv", module):  # no reader tells what an idle one is
        return None
    if editor.trait(weight) == "narrow matrix" and module_names.is_router(module):
        return None
    if quantisation.experts_only and not module_names.is_routed_expert(module):
        return None
    rules = (rule.scheme for rule in quantisation.rules if module_names.names(rule.pattern, module))
    return next(rules, quantisation.scheme)


def _report_unknown_modules(
    editor: Editor[_Kind], matrices: Sequence[int], quantisation: Quantisation
) -> None:
    def in_any_layer(name: str) -> str:
        return re.sub(r"(?<=\.)\d+", "0", name)

    modules = {in_any_layer(module_names.module_of(editor.names[node])) for node in matrices}
    patterns = dict.fromkeys(in_any_layer(rule.pattern) for rule in quantisation.rules)
    if unknown := [
        pattern
        for pattern in filter(_OF_LINEAR_LAYERS.match, patterns)
        if not module_names.is_router(pattern.rstrip("$*"))
        and not any(module_names.names(pattern, module) for module in modules)
    ]:
        editor.warnings.append(
            f"the checkpoint's quantisation names {some_of(unknown, 2)}, which transformers names "
            "differently or does not build, so the size of the weights may be wrong"
        )


def _stored_as(ops: Sequence[Op], scheme: Scheme) -> Op:
    (op,) = ops
    if isinstance(op.work, Weight) and op.work.handle_bytes:
        return replace(op, work=replace(op.work, handle_bytes=op.work.parameters * scheme.bits // 8))
    return replace(op, outputs=(TensorSpec(op.outputs[0].shape, scheme.tensor_type),))


def _scales(ops: Sequence[Op], scheme: Scheme) -> Op:
    """All that is stored beside the matrix, or beside each of a stack of them."""
    (op,) = ops
    assert isinstance(op.work, Weight)
    dims = op.outputs[0].dims
    if op.work.handle_bytes or len(dims) > 3:  # its shape is not known here, or is that of a convolution
        count = op.work.parameters
        rows = max(dims[0], dims[-1]) if dims else round(count**0.5)
        dims = rows, count // max(rows, 1)
    whole = prod(dims[:-2]) * scheme.stored_bytes(*dims[-2:])
    size = max(whole - _stored_as(ops, scheme).stored_bytes, 0)
    return replace(op, type="scales", outputs=(TensorSpec((size,), "uint8"),), work=Weight(0))


def _reading(ops: Sequence[Op], schemes: Sequence[tuple[int, Scheme]]) -> Op:
    """The first op with these edges quantised. The others are their scales; a view needs none."""
    op, scales = ops[0], tuple(scale.outputs[0] for scale in ops[1:])
    present, scheme = [at for at, spec in enumerate(op.inputs) if spec], schemes[0][1]
    inputs = {present[edge]: own.tensor_type for edge, own in schemes}
    inputs = {at: dtype for at, dtype in inputs.items() if op.input(at).dtype in FLOATS}  # not a handle
    if not scales:
        floats = [port for port, spec in enumerate(op.outputs) if spec.dtype in FLOATS]
        return with_types(op, inputs, dict.fromkeys(floats, scheme.tensor_type))
    new = with_types(op, inputs, {})
    work = _multiplying(op.work, scheme)
    if op.work.moved_bytes is not None and not isinstance(work, Free):
        # An op that reads only some of a stack of weights reads as much of their scales.
        stored = sum(op.input(at).bytes for at in inputs)
        rest = sum(spec.bytes for spec in op.tensors) - stored
        narrow = sum(spec.bytes for spec in (*map(new.input, inputs), *scales))
        read = max(op.work.moved_bytes - rest, 0)
        work = replace(work, moved_bytes=op.work.moved_bytes - read + read * narrow // (stored or 1))
    layout = {
        key: (*op.attributes[key], *[each] * len(scales))
        for key, each in (("operands", "scales"), ("strides", ()))
        if "operands" in op.attributes
    }
    return replace(
        new,
        inputs=(*new.inputs, *scales),
        work=work,
        attributes={**op.attributes, **layout},
        constant_inputs=op.constant_inputs.union(range(len(op.inputs), len(op.inputs) + len(scales))),
    )


def _multiplying(work: Work, scheme: Scheme) -> Work:
    if isinstance(work, Fused):
        return replace(work, parts=tuple(_multiplying(part, scheme) for part in work.parts))
    if not isinstance(work, Matrix):
        return work
    in_blocks = scheme.activations == "float8" and scheme.columns <= 1024
    return replace(
        work, dtype=scheme.activations or work.dtype, weight_dtype=scheme.dtype, block_scaled=in_blocks
    )


def multiply_as_able(workload: Workload, device: Device) -> Workload:
    """A device without a narrow type keeps the weights narrow, and widens them in the kernel."""

    def lacked(op: Op) -> list[str]:
        matrices = (work for work in pieces(op.work) if isinstance(work, Matrix) and work.weight_dtype)
        return [w.dtype for w in matrices if w.dtype in ("float8", "float4") and w.dtype not in device.flops]

    def widened(work: Work, dtype: str) -> Work:
        if isinstance(work, Fused):
            return replace(work, parts=tuple(widened(part, dtype) for part in work.parts))
        return replace(work, dtype=dtype, block_scaled=False) if isinstance(work, Matrix) else work

    graph = workload.graph
    if not (types := [dtype for op in graph.op_kinds[0] for dtype in lacked(op)]):
        return workload
    ops = [replace(op, work=widened(op.work, op.outputs[0].dtype)) if lacked(op) else op for op in graph.ops]
    warning = f"{device.like or device.name} cannot multiply in {types[0]}, so only the weights are quantised"
    return workload.with_graph(graph.with_ops(ops)).with_warnings(warning)


def quantise_cache(workload: Workload, dtype: str) -> Workload:
    """Keys and values are stored in this type. The state of a recurrent layer stays as it is."""
    if not workload.keys_and_values:
        return workload.with_warnings("--kv-dtype changes nothing, since this run has no KV cache")
    stored = "float8e4m3fn" if dtype == "float8" else dtype
    return edited(workload, _store_cache, _shares_memory, tuple(workload.keys_and_values), stored)


def _shares_memory(op: Op) -> bool:
    return isinstance(op.work, View) or pattern_of(op) == "view"


def _store_cache(editor: Editor[bool], cache: Sequence[str], dtype: str) -> None:
    stored = set()
    for tensor in map(editor.port, cache):
        stored.add(tensor)
        while editor.trait(tensor.node):
            stored.add(tensor := editor.inputs(tensor.node)[0])
    for node in editor.nodes:
        read = tuple(at for at, tensor in enumerate(editor.inputs(node)) if tensor in stored)
        if editor.trait(node) and 0 in read:
            stored.update(editor.outputs(node))
        written = tuple(tensor.port for tensor in editor.outputs(node) if tensor in stored)
        if read or written:
            editor.change(node, editor.op(_on_cache, [node], read, written, dtype))


def _on_cache(ops: Sequence[Op], read: Sequence[int], written: Sequence[int], dtype: str) -> Op:
    op = with_types(ops[0], dict.fromkeys(read, dtype), dict.fromkeys(written, dtype))
    if not isinstance(op.work, Attention):
        return op
    return replace(op, work=replace(op.work, cache_dtype=dtype.removesuffix("e4m3fn")))
