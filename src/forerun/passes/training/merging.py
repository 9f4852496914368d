"""Linear layers that read one input as one layer, in the backward pass too: queries, keys and values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from forerun.graph.graph import Port
from forerun.graph.op import Op
from forerun.graph.work import MatrixProduct
from forerun.graph.workload import Workload
from forerun.passes import module_names
from forerun.passes.editor import Editor
from forerun.passes.fusing import kernel_of
from forerun.passes.training.structure import Kind, Linear, Step, prune, step_edited
from forerun.passes.training.tuning import ADAPTER


def merge_siblings(workload: Workload) -> Workload:
    return prune(step_edited(workload, _merge))


def _merge(editor: Editor[Kind]) -> None:
    step, siblings = Step(editor), defaultdict[object, list[Linear]](list)
    for linear in step.linears:
        layer, module = step.layer(linear.forward), module_names.module_of(editor.names[linear.weight])
        if (
            step.kind[linear.forward] == "product"
            and ADAPTER not in layer
            and not module_names.is_router(module)
        ):
            shared = step.viewed(step.inputs[linear.forward][linear.input_edge])
            needs = linear.input_gradient is None, linear.weight_gradient is None
            siblings[shared, layer.rpartition("/")[0], needs].append(linear)
    included: set[Port] = set()
    for linears in (linears for linears in siblings.values() if len(linears) > 1):
        first = linears[0]
        _into_one(step, {each.forward: each.input_edge for each in linears}, first.forward, "n")
        if nodes := {e.weight_gradient: e.saved_edge for e in linears if e.weight_gradient is not None}:
            _into_one(step, nodes, max(nodes), "m" if first.saved_edge else "n")
        if parts := sorted(each.input_gradient for each in linears if each.input_gradient is not None):
            *earlier, last = parts
            slots = [
                (index, edge) for index, node in enumerate(parts) for edge in range(len(step.inputs[node]))
            ]
            op = editor.op(_merged, parts, tuple(slots), ((len(earlier), 0),), "k")
            editor.change(last, op, inputs=[_direct(step, parts[index], edge) for index, edge in slots])
            included.update(Port(node, 0) for node in earlier)
    _skip_sums(step, included)


def _direct(step: Step, node: int, edge: int) -> Port:
    """A later sibling's view of its weight is not made yet."""
    tensor = step.inputs[node][edge]
    return Port(step.weight_of[tensor.node], 0) if tensor.node in step.weight_of else tensor


def _into_one(step: Step, shared_edges: dict[int, int], place: int, axis: str) -> None:
    editor, nodes = step.editor, list(shared_edges)
    slots = tuple(
        (index, edge)
        for index, node in enumerate(nodes)
        for edge in range(len(step.inputs[node]))
        if node == place or edge != shared_edges[node]
    )
    op = editor.op(_merged, nodes, slots, tuple((index, 0) for index in range(len(nodes))), axis)
    inputs, outputs = (
        [_direct(step, nodes[index], edge) for index, edge in slots],
        [Port(n, 0) for n in nodes],
    )
    name, layer = f"{editor.names[place]} (merged)", step.layer(place).rpartition("/")[0]
    merged = editor.replace(nodes, name, op, inputs, outputs, like=place, layer=layer)
    while outputs:  # views of an earlier sibling's result
        for reader in (reader for reader in editor.readers[outputs.pop()] if reader < place):
            editor.move(reader, after=merged)
            outputs += editor.outputs(reader)


def _skip_sums(step: Step, included: set[Port]) -> None:
    """These gradients are now part of a later product, so nothing has to add them."""
    for node in step.nodes_of("view", "add"):
        others = [tensor for tensor in step.inputs[node] if tensor not in included]
        if not others:
            included.add(Port(node, 0))
        elif step.kind[node] == "add" and len(others) == 1:
            step.editor.remove(node, instead=others)


def _merged(
    ops: Sequence[Op], read: Sequence[tuple[int, int]], written: Sequence[tuple[int, int]], axis: str
) -> Op:
    works = [op.work for op in ops if isinstance(op.work, MatrixProduct)]
    sizes: dict[str, Any] = {
        name: sum(getattr(work, name) for work in works) for name in (axis, "extra_flops")
    }
    return kernel_of("merged_linear", ops, read, written, replace(works[0], **sizes))
