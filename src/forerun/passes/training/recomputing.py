"""Recomputation: the backward pass makes a tensor again, so that the forward pass need not save it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from forerun.errors import InputError
from forerun.graph.graph import CONTROL, Port
from forerun.graph.op import Op
from forerun.graph.recipe import Recipe
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor
from forerun.passes.fusing import fusible_as
from forerun.passes.training.structure import (
    HEAVY,
    Kind,
    Step,
    blocks_of,
    holding,
    kind_of,
    prune,
    step_edited,
)


def policies_of(recipe: Recipe, layers: int) -> list[str]:
    """For each layer. Where a search would choose, it is the one that needs the least memory."""
    policies = recipe.recompute.replace("auto", "full").split(",")
    if len(policies) not in (1, layers):
        raise InputError(f"--recompute lists {len(policies)} policies, and the model has {layers} layers")
    if (count := recipe.recompute_layers or layers) > layers:
        raise InputError(f"--recompute-layers is {count}, and the model has only {layers} layers")
    if len(policies) > 1:
        return policies
    return [policies[0] if layer * count % layers < count else "none" for layer in range(layers)]


def recompute(workload: Workload, recipe: Recipe) -> Workload:
    if not (blocks := blocks_of(workload)):
        raise InputError(
            f"--recompute works layer by layer, and {workload.name} has no numbered layers; "
            "put them in a ModuleList or a Sequential"
        )
    policies = tuple(zip(blocks, policies_of(recipe, len(blocks)), strict=True))
    arguments = policies, recipe.style == "megatron", not recipe.fuses
    return prune(step_edited(prune(workload), _recompute, *arguments), saves_otherwise=True)


def _recompute(
    editor: Editor[Kind], policies: Sequence[tuple[str, str]], as_megatron: bool, is_eager: bool
) -> None:
    step = Step(editor)
    forward, backward, holds = (defaultdict[str, list[int]](list) for _ in range(3))
    for node in editor.nodes:
        if step.kind[node] == "hold":
            holds[editor.label(node, "group")].append(node)
        elif step.kind[node] not in ("update", "stored") and node not in step.weight_of:
            (backward if step.phase[node] else forward)[editor.label(node, "group")].append(node)
    for block, policy in policies:
        if policy == "none" or not backward[block]:
            continue
        nodes, start = forward[block], backward[block][0]
        if policy == "selective" and as_megatron:
            if not (nodes := _attention_core(step, nodes)):
                continue
            inside = set(nodes)
            start = next((n for n in backward[block] if any(t.node in inside for t in step.inputs[n])), start)
        elif policy == "selective":
            nodes = _all_but_the_dearest(step, nodes)
        again = _Again(step, "recompute", nodes)
        wanted = {tensor for node in backward[block] for tensor in step.inputs[node]}
        needed = [node for node in nodes if not wanted.isdisjoint(editor.outputs(node))]
        last = max(needed, default=0)
        if is_eager:  # its checkpoint holds all that the policy saves, even what nothing will read
            saved = [Port(node, 0) for node in sorted(set(forward[block]).difference(nodes))]
            _keep(step, f"{block} (start)", [tensor for tensor in saved if tensor.node <= last], before=start)
            unreached = [*_input_of(step, forward[block]), *(t for t in saved if t.node > last)]
            _keep(step, f"{block} (checkpoint)", unreached, after=backward[block][-1])
        for node in needed:
            again.make(node, start)
        if is_eager:  # torch runs all that comes before the last saved tensor, and stops there
            readers = [*forward[block], *(node for node in holds[block] if node < step.backward_start)]
            later = {tensor for node in readers if node > last for tensor in step.inputs[node]}
            pending = [t for node in nodes if node <= last for t in editor.outputs(node) if t in later]
            _keep(step, f"{block} (stop)", [again.tensor(each, start) for each in pending], before=start)
        elif as_megatron and policy == "full":  # it runs the whole layer
            for node in (node for node in nodes if node > last and step.kind[node] in HEAVY):
                _keep(
                    step,
                    f"{editor.names[node]} (dropped)",
                    [again.tensor(Port(node, 0), start)],
                    before=start,
                )
        again.serve([*backward[block], *(node for node in holds[block] if node > start)])


def _input_of(step: Step, nodes: Sequence[int]) -> list[Port]:
    inside = set(nodes)
    read = (tensor for node in nodes for tensor in step.inputs[node] if tensor.node not in inside)
    return [tensor for tensor in read if tensor.node not in step.weight_of][:1]


def _keep(step: Step, name: str, tensors: Sequence[Port], **where: int) -> None:
    """They are made, and stay in memory up to that place."""
    (like,) = where.values()
    for number, tensor in enumerate(tensors):
        op = step.editor.op(_keeping, [tensor.node], tensor.port)
        step.editor.insert(f"{name} {number}", op, [tensor], [], like=like, phase="recompute", **where)


def _keeping(ops: Sequence[Op], port: int) -> Op:
    """Unlike a hold, it is never pruned."""
    return replace(holding(ops), type="keep", inputs=(ops[0].outputs[port],))


def _attention_core(step: Step, nodes: Sequence[int]) -> list[int]:
    """Fused attention or, where it is spelled out, all from its first product to its last."""
    if fused := [node for node in nodes if step.kind[node] == "attention"]:
        return fused
    products = (node for node in nodes if step.kind[node] == "product")
    plain = [node for node in products if not any(t.node in step.weight_of for t in step.inputs[node])]
    return [node for node in nodes if plain and plain[0] <= node <= plain[-1]]


def _all_but_the_dearest(step: Step, nodes: Sequence[int]) -> list[int]:
    """torchtitan's policy saves attention, every second product, and what a reduce-scatter gives."""
    products = [node for node in nodes if step.kind[node] in ("product", "experts", "heavy")]
    saved = {*products[::2], *(node for node in nodes if step.kind[node] == "attention")}
    results = {
        step.viewed(step.inputs[node][0]).node: node for node in nodes if step.kind[node] == "collective"
    }
    saved |= {results[node] for node in products if node in results}
    return [node for node in nodes if node not in saved]


class _Again:
    """Copies of forward nodes, in the backward pass."""

    def __init__(self, step: Step, phase: str, allowed: Collection[int]) -> None:
        self._step, self._editor, self._phase = step, step.editor, phase
        self._allowed = set(allowed)
        self._copies: dict[int, int] = {}

    def make(self, wanted: int, before: int) -> int:
        """With all that it needs and that may be recomputed, in their first order."""
        editor, missing, to_visit = self._editor, set[int](), [wanted]
        while to_visit:
            if (node := to_visit.pop()) in self._allowed and node not in self._copies and node not in missing:
                missing.add(node)
                to_visit += [*(tensor.node for tensor in self._step.inputs[node]), *editor.waits_for(node)]
        for node in sorted(missing):
            waits = [
                Port(self._copies[other], CONTROL)
                for other in editor.waits_for(node)
                if other in self._copies
            ]
            name = f"{editor.names[node]} ({'again' if self._phase == 'recompute' else 'redone'})"
            self._copies[node] = editor.insert(
                name,
                editor.op(_same, [node]),
                [*map(self._copy_of, self._step.inputs[node]), *waits],
                [f"{name}:{tensor.port}" if tensor.port else name for tensor in editor.outputs(node)],
                like=node,
                before=before,
                phase=self._phase,
                group=editor.label(before, "group"),
            )
        return self._copies[wanted]

    def tensor(self, wanted: Port, before: int) -> Port:
        return Port(self.make(wanted.node, before), wanted.port)

    def _copy_of(self, tensor: Port) -> Port:
        return Port(self._copies.get(tensor.node, tensor.node), tensor.port)

    def serve(self, readers: Sequence[int]) -> None:
        for node in readers:
            if (inputs := list(map(self._copy_of, self._step.inputs[node]))) != self._step.inputs[node]:
                self._editor.change(node, inputs=inputs)


def _same(ops: Sequence[Op]) -> Op:
    return ops[0]


def recompute_light_ops(workload: Workload) -> Workload:
    """A fused backward kernel redoes the cheap ops on one tensor, such as a cast, a scaling or an activation.

    So a normalisation saves only its input. What a product reads in the backward pass is saved as it is.
    """
    edited = step_edited(prune(workload), _recompute_light_ops, trait=_kind_and_cheapness)
    return prune(edited, saves_otherwise=True)


def _kind_and_cheapness(op: Op) -> tuple[Kind, bool]:
    kind, size = kind_of(op), op.outputs[0].size if op.outputs else 0
    large = [
        spec
        for at, spec in enumerate(op.inputs)
        if spec and spec.size >= size and at not in op.constant_inputs
    ]
    is_random = "dropout" in op.type or op.stateful
    is_cheap = fusible_as(op) in ("pointwise", "row") and len(op.outputs) == 1 and not is_random
    return kind, is_cheap and kind in ("add", "light") and [spec.size for spec in large] == [size]


def _recompute_light_ops(editor: Editor[tuple[Kind, bool]]) -> None:
    step = Step(editor, lambda trait: trait[0])
    later = [node for node in editor.nodes if step.phase[node] == "backward"]
    readers = [node for node in later if step.kind[node] in ("add", "light", "loss")]
    saved = {step.viewed(t).node for node in later if step.kind[node] in HEAVY for t in step.inputs[node]}
    cheap: set[int] = set()
    for node in (node for node in editor.nodes if step.phase[node] in ("", "recompute")):
        is_view = step.kind[node] == "view" and step.inputs[node][0].node in cheap
        if (is_view or editor.trait(node)[1]) and node not in saved and node not in step.weight_of:
            cheap.add(node)
    again = _Again(step, "backward", cheap)
    for node in readers:
        for tensor in step.inputs[node]:
            if tensor.node in cheap:
                again.make(tensor.node, node)
    again.serve(readers)
