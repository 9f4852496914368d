"""Other kernels for the same step: a fused loss, attention that stores its scores, and float8 products."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from forerun.errors import InputError
from forerun.graph.graph import CONTROL, Port
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.recipe import Recipe
from forerun.graph.tensor import BITS, TensorSpec
from forerun.graph.work import (
    SOFTMAX_FLOPS,
    Attention,
    Copy,
    Elementwise,
    Launches,
    MatrixProduct,
    Reduction,
    Work,
    pieces,
)
from forerun.graph.workload import Workload
from forerun.passes import module_names
from forerun.passes.converting import retyped
from forerun.passes.editor import Editor
from forerun.passes.training.structure import Kind, Step, given, kind_of, prune, step_edited
from forerun.passes.training.tuning import ADAPTER

_CHUNKS = 8  # torchtune's default
_NORMALISATION = re.compile(r"(norm|/ln)[^/]*$", re.IGNORECASE)
_FLOAT8 = "float8e4m3fn"


def fuse_loss(workload: Workload, is_chunked: bool, insist: bool) -> Workload:
    """Cross-entropy reads the logits in their own type, and writes their gradient over them.

    If it is chunked, the head and the loss take the tokens a part at a time, and only that part has logits.
    """
    return prune(step_edited(workload, _fuse_loss, tuple(workload.heads), is_chunked, insist))


def _fuse_loss(editor: Editor[Kind], heads: Collection[str], is_chunked: bool, insist: bool) -> None:
    step = Step(editor)
    head = next((linear for linear in step.linears if step.layer(linear.forward) in heads), None)
    adapted = any(
        step.layer(linear.forward).startswith(tuple(f"{h}/" for h in heads)) for linear in step.linears
    )
    if not head or adapted or len(losses := step.nodes_of("loss")) != 2:
        if insist:
            raise InputError(
                "--loss is for a language model whose one head, with no adapter, feeds cross-entropy"
            )
        return
    (forward, backward), logits = losses, Port(head.forward, 0)
    editor.change(
        forward, editor.op(_loss, [forward, head.forward]), inputs=[logits, step.inputs[forward][1]]
    )
    editor.change(backward, editor.op(_loss_gradient, [head.forward]), inputs=[Port(forward, 0), logits])
    for node, edge in head.gradient_edges.items():
        step.rewire(node, edge, logits)
        editor.change(node, more_inputs=[Port(backward, CONTROL)])
    if is_chunked:
        editor.change(head.forward, editor.op(_in_chunks, [head.forward]))


def _over_logits(
    op_type: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], passes: int
) -> Op:
    logits = max(inputs, key=lambda spec: spec.size)
    work = Reduction(
        logits.size // logits.dims[-1], logits.dims[-1], SOFTMAX_FLOPS, moved_bytes=passes * logits.bytes
    )
    return Op(op_type, tuple(inputs), tuple(outputs), work, OWN_DOMAIN)


def _loss(ops: Sequence[Op]) -> Op:
    loss, head = ops
    return _over_logits("cross_entropy", [head.outputs[0], loss.input(1)], loss.outputs, 1)


def _loss_gradient(ops: Sequence[Op]) -> Op:
    scalar = TensorSpec((), "float32")
    return _over_logits("cross_entropy_backward", [scalar, ops[0].outputs[0]], [scalar], 2)


def _in_chunks(ops: Sequence[Op]) -> Op:
    (op,), (logits,) = ops, ops[0].outputs
    chunk = TensorSpec((-(-logits.size // logits.dims[-1] // _CHUNKS), logits.dims[-1]), logits.dtype)
    return replace(op, outputs=(chunk,), work=replace(op.work, moved_bytes=op.bytes))


def leave_unfused(workload: Workload, recipe: Recipe) -> Workload:
    """Marks the light ops that no compiler sees: the loss, or all but the normalisations."""
    return step_edited(workload, _leave_unfused, tuple(workload.heads), recipe.fuses)


def _leave_unfused(editor: Editor[Kind], heads: Collection[str], loss_only: bool) -> None:
    step = Step(editor)
    head = [node for each in step.linears if step.layer(each.forward) in heads for node in each.products]
    loss = range(head[0], min(head[1:], default=0)) if head else range(0)
    for node in step.nodes_of("light", "add", "loss", "embedding"):
        if node in loss if loss_only else not _NORMALISATION.search(step.layer(node)):
            editor.change(node, editor.op(_alone, [node]))


def _alone(ops: Sequence[Op]) -> Op:
    return ops[0].with_facts(runs_alone=True)


def attention_pairs(step: Step) -> Iterator[tuple[int, int | None]]:
    """Each fused attention of the forward pass, and its backward kernel, which reads its results."""
    nodes = step.nodes_of("attention")
    later = {
        t.node: node for node in nodes if step.phase[node] == "backward" for t in step.inputs[node] if t.port
    }
    return ((node, later.get(node)) for node in nodes if not step.phase[node])


def doubt_flash(workload: Workload) -> Workload:
    """Fused attention was asked for, or is the engine's own."""
    if any(kind_of(op) == "attention" for op in workload.graph.ops) or not spelled_out_heads(workload):
        return workload
    return workload.with_warnings(
        f"{workload.name} spells its attention out here, so its scores are stored; "
        "a fused kernel would need less memory and time"
    )


def spelled_out_heads(workload: Workload) -> set[int]:
    """How many heads each attention has that is not one kernel."""
    scores = (op.outputs[0] for op in workload.graph.ops if op.type.endswith("softmax"))
    return {spec.dims[1] for spec in scores if len(spec.dims) == 4}


def store_scores(workload: Workload) -> Workload:
    """Attention as two products with a softmax and dropout between, whose results the backward pass reads."""
    return step_edited(workload, _store_scores)


def _store_scores(editor: Editor[Kind]) -> None:
    step = Step(editor)
    for forward, backward in attention_pairs(step):
        scores = Port(forward, len(editor.outputs(forward)))
        editor.change(
            forward, editor.op(_with_scores, [forward]), more_outputs=[f"{editor.names[forward]} (scores)"]
        )
        if backward is not None:
            editor.change(backward, editor.op(_reading_scores, [backward, forward]), more_inputs=[scores])


def _unfused(op: Op, is_backward: bool) -> tuple[Launches, TensorSpec]:
    """Its kernels, and what is saved: the probabilities and, with dropout, a mask and what that leaves."""
    work = pieces(op.work)[0]
    assert isinstance(work, Attention)
    batch, width = work.batch * work.heads, BITS[work.dtype] // 8
    keys = work.keys * len(pieces(op.work)) // (1 + is_backward)  # under --cp, each rank's are a piece
    pairs, drops = batch * work.queries * keys, bool(op.attribute("dropout_p"))

    def product(m: int, n: int, k: int) -> Work:
        return MatrixProduct(
            m, n, k, batch, dtype=work.dtype, moved_bytes=batch * width * (m * n + n * k + m * k)
        )

    queries = work.queries
    kernels = [product(queries, keys, work.head_size), product(queries, work.value_size, keys)]
    kernels += [product(keys, work.head_size, queries), product(keys, work.value_size, queries)] * is_backward
    kernels.append(
        Reduction(pairs // keys, keys, SOFTMAX_FLOPS, moved_bytes=(2 + is_backward) * width * pairs)
    )
    kernels += [Elementwise(pairs, moved_bytes=(2 * width + 1) * pairs)] * drops
    moved = sum(kernel.moved_bytes or 0 for kernel in kernels)
    saved = TensorSpec((pairs * (width + (width + 1) * drops),), "uint8")
    return Launches(tuple(kernels), width * pairs, moved_bytes=moved), saved


def _with_scores(ops: Sequence[Op]) -> Op:
    work, saved = _unfused(ops[0], is_backward=False)
    return replace(ops[0], type="unfused_attention", outputs=(*ops[0].outputs, saved), work=work)


def _reading_scores(ops: Sequence[Op]) -> Op:
    op, forward = ops
    inputs, work = (*op.inputs, forward.outputs[-1]), _unfused(op, is_backward=True)[0]
    return replace(op, type="unfused_attention_backward", inputs=inputs, work=work, attributes={})


def multiply_in_float8(workload: Workload) -> Workload:
    """Of each linear layer but the head and routers. Its input is saved in float8, and weights stay wide."""
    return prune(step_edited(workload, _multiply_in_float8, tuple(workload.heads)), saves_otherwise=True)


def _multiply_in_float8(editor: Editor[Kind], heads: Collection[str]) -> None:
    step, casts = Step(editor), dict[Port, Port]()
    edges: dict[int, list[int]] = {}
    for linear in step.linears:
        layer, module = step.layer(linear.forward), module_names.module_of(editor.names[linear.weight])
        if layer not in heads and ADAPTER not in layer and not module_names.is_router(module):
            edges[linear.forward] = [linear.input_edge]
            for node, edge in linear.gradient_edges.items():
                edges[node] = [edge, linear.saved_edge] if node == linear.weight_gradient else [edge]
    for node in sorted(edges):
        for edge in edges[node]:
            tensor = step.inputs[node][edge]
            if (origin := step.viewed(tensor)) not in casts:
                name, op = f"{editor.names[node]} (float8 {edge})", editor.op(_to_float8, [node], edge)
                casts[origin] = step.add(name, op, [tensor], like=node, before=node)
            step.rewire(node, edge, casts[origin])
        editor.change(node, editor.op(_in_float8, [node]))


def _to_float8(ops: Sequence[Op], edge: int) -> Op:
    """The backward products need it transposed too, so it is written twice."""
    wide = given(ops[0], edge)
    narrow = TensorSpec(wide.shape, _FLOAT8)
    return Op("cast", (wide,), (narrow,), Copy(moved_bytes=wide.bytes + 2 * narrow.bytes), OWN_DOMAIN)


def _in_float8(ops: Sequence[Op]) -> Op:
    (op,) = ops
    return retyped(op, [at for at, spec in enumerate(op.inputs) if spec and len(spec.dims) > 1], [], _FLOAT8)
