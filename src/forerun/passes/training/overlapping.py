"""Collectives that run on a stream of their own, beside the kernel that makes or takes their data."""

from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import replace

from forerun.graph.graph import CONTROL, Port
from forerun.graph.op import Op
from forerun.graph.recipe import Recipe
from forerun.graph.work import Free, View
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor
from forerun.passes.training.structure import Kind, Step, kind_of, step_edited

NETWORK = "network"
CONTENTION = "contention"
"""The type of a node for what a collective costs the kernel beside it: some cores, and its first chunk."""


def overlap_collectives(workload: Workload, recipe: Recipe, contends: bool) -> Workload:
    """`contends` says whether the costs have a price for contention."""
    hidden = {("tp", phase) for phase in ("", "recompute", "backward") if "tp" in recipe.overlap}
    if recipe.hides_backward_collectives:
        hidden.add(("tp", "backward"))
    if recipe.style == "megatron":
        hidden |= {("cp", phase) for phase in ("", "recompute", "backward")}
    if not any(op.attribute("axis") == axis for op in workload.graph.ops for axis, _ in hidden):
        return workload
    arguments = tuple(sorted(hidden)), "tp" in recipe.overlap, contends
    return step_edited(workload, _overlap, *arguments, trait=_trait)


def _trait(op: Op) -> tuple[Kind, str, bool, bool]:
    kind = kind_of(op)
    axis = op.attribute("axis") if kind == "collective" else ""
    return kind, axis, op.type == "all_gather", not (op.implicit or isinstance(op.work, Free))


def _overlap(
    editor: Editor[tuple[Kind, str, bool, bool]],
    hidden: Collection[tuple[str, str]],
    in_chunks: bool,
    contends: bool,
) -> None:
    step = Step(editor, lambda trait: trait[0])
    heavy = step.nodes_of("product", "attention")
    kernels = [node for node in editor.nodes if editor.trait(node)[3] and step.kind[node] != "collective"]
    for node in step.nodes_of("collective"):
        _, axis, gathers, _ = editor.trait(node)
        at = bisect(heavy, node) - (not gathers)
        if (axis, step.phase[node]) not in hidden or not 0 < at < len(heavy):
            continue
        beside, result = heavy[at], Port(node, 0)
        # Without chunks, only a tensor that the forward pass saved can be gathered beside another product.
        is_saved = step.phase[step.inputs[node][0].node] != "backward"
        if gathers and (result not in step.inputs[beside] or not (in_chunks or is_saved or axis == "cp")):
            continue
        earlier, own = Port(kernels[bisect(kernels, min(node, beside) - 1) - 1], CONTROL), step.inputs[node]
        if gathers:
            editor.change(beside, inputs=[own[0] if t == result else t for t in editor.inputs(beside)])
            editor.change(node, more_inputs=[earlier], stream=NETWORK)
        else:
            editor.change(node, inputs=[earlier], stream=NETWORK)
        name, op = f"{editor.names[node]} (wait)", editor.op(_waiting, [node], contends)
        editor.insert(name, op, [result, *own], [], like=beside, after=max(node, beside))


def _waiting(ops: Sequence[Op], contends: bool) -> Op:
    (own,) = ops
    op = replace(own, type=CONTENTION, inputs=(*own.outputs, *own.inputs), outputs=(), stateful=True)
    return op if contends else replace(op, work=View(), implicit=True)
