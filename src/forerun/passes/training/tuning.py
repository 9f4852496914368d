"""Fine-tuning: frozen weights, low-rank adapters beside linear layers, and frozen weights in few bits."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.errors import InputError, some_of
from forerun.graph.graph import Port
from forerun.graph.op import Op
from forerun.graph.recipe import Recipe
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Copy, Elementwise, Fused, Launches, Matrix, MatrixProduct, View, Weight, pieces
from forerun.graph.workload import Workload
from forerun.passes import module_names
from forerun.passes.converting import with_types
from forerun.passes.editor import Editor
from forerun.passes.training.structure import Kind, Linear, Step, given, holding, new_op, prune, step_edited

ADAPTER = "lora_"
"""Starts the last scope of the layer of an adapter's node."""
_NARROW_ADAPTERS = (
    "the adapters have the model's type; PEFT's default float32 ones need more memory, so give --lora its "
    "folder, or pass it autocast_adapter_dtype=False"
)
_RANGE = re.compile(r"(.*\.)(\d{1,4})-(\d{1,4})")


def names(pattern: str, path: str) -> bool:
    """Part of a dotted path, a range such as layers.0-15, or "re:" and a regular expression."""
    if span := _RANGE.fullmatch(pattern):
        numbers = re.findall(rf"(?:^|\.){re.escape(span[1])}(\d+)(?=\.|$)", path)
        return any(int(span[2]) <= int(number) <= int(span[3]) for number in numbers)
    module = module_names.module_of(path)
    try:
        return module_names.names(pattern, module) or module_names.names(f"{pattern}_proj", module)
    except re.error as error:
        raise InputError(f'"{pattern}" is not a regular expression ({error})') from None


def _named(flag: str, patterns: Sequence[str], paths: Collection[str], *, least: int = -1) -> set[str]:
    """At least so many of the patterns must name something; by default, all."""
    found = {pattern: {path for path in paths if names(pattern, path)} for pattern in patterns}
    unknown = [pattern for pattern in found if not found[pattern]]
    if unknown and not 0 <= least <= len(found) - len(unknown):
        known = dict.fromkeys(module_names.module_of(path).rpartition(".")[2] for path in paths)
        raise InputError(
            f'{flag} "{unknown[0]}" names no layer that it can take; there are {some_of(known, 12)}'
        )
    return set().union(*found.values())


def choose_what_trains(workload: Workload, recipe: Recipe) -> Workload:
    """The backward pass then makes only the gradients that are wanted, and only what leads to them."""
    gradients, paths = workload.gradients, _parameters_by_path(workload)
    least = 0 if recipe.as_peft else -1  # PEFT passes over names that the model lacks
    chosen = _named("--trainable", recipe.trainable, paths, least=least)
    trained = {paths[path] for path in chosen} if recipe.trainable or recipe.lora else set(gradients)
    frozen = {paths[path] for path in _named("--freeze", recipe.freeze, paths, least=least)}
    if absent := [name for name in recipe.trainable if not any(names(name, path) for path in chosen)]:
        workload = workload.with_warnings(f"the model has no {some_of(absent)}, so that is not trained")
    wanted = {name: gradient for name, gradient in gradients.items() if name in trained - frozen}
    unwanted = set(gradients.values()) - set(wanted.values())
    if recipe.lora:
        # On a CPU, dropout's mask has the type of its input.
        mask = ("" if getattr(workload.model, "on_cpu", False) else "?") if recipe.lora_dropout else None
        # Under mixed precision, float32 adapters are the master weights.
        form = _Form(recipe.lora, mask, recipe.as_peft and not recipe.master_weights)
        is_narrow = any(workload.graph.spec(name).dtype != "float32" for name in gradients)
        if is_narrow and not (recipe.as_peft or recipe.master_weights):
            workload = replace(workload, notes=(*workload.notes, _NARROW_ADAPTERS))
        arguments = form, recipe.lora_targets, tuple(sorted(frozen | trained if recipe.as_peft else frozen))
        before, workload = workload.graph, step_edited(workload, _adapt, *arguments, tuple(workload.heads))
        added = (name for name in workload.graph.names if name.endswith(".weight") and name not in before)
        wanted |= {name: f"{name} (gradient)" for name in added}
    if not wanted:
        raise InputError("every parameter is frozen, so there is nothing to train")
    fetches = (*(name for name in workload.fetches if name not in unwanted), *wanted.values())
    workload = replace(workload, fetches=tuple(dict.fromkeys(fetches)), gradients=wanted)
    if recipe.as_peft and chosen:
        workload = step_edited(workload, _keep_originals, tuple(sorted(paths[path] for path in chosen)))
    return prune(workload)


def _parameters_by_path(workload: Workload) -> dict[str, str]:
    """A head that is tied to the embedding has no parameter of its own name."""
    graph, paths = workload.graph, {name: name for name in workload.gradients}
    for head in workload.heads:
        if (path := f"{head.replace('/', '.')}.weight") not in graph:
            own = (node for node in range(len(graph)) if graph.layer_at(node) == head)
            read = (graph.names[source.node] for node in own for source in graph.inputs_at(node))
            if tied := next((name for name in read if name in paths and len(graph.spec(name).dims) > 1), ""):
                paths[path] = tied
    return paths


def _keep_originals(editor: Editor[Kind], parameters: Sequence[str]) -> None:
    """PEFT trains a copy of each of its `modules_to_save`, and keeps the frozen one."""
    for parameter in dict.fromkeys(parameters):
        weight, name = editor.port(parameter).node, f"{parameter} (original)"
        original = editor.insert(name, editor.op(_original, [weight]), [], [name], like=weight)
        reader, op = editor.readers[Port(weight, 0)][0], editor.op(holding, [original])
        editor.insert(f"{name} (idle)", op, [Port(original, 0)], [], like=reader)
    if len(set(parameters)) < len(parameters):
        editor.warnings.append("PEFT may train a tied embedding and head as two copies; one is counted")


def _original(ops: Sequence[Op]) -> Op:
    return replace(ops[0], work=Weight(0))


class _Form(NamedTuple):
    rank: int
    mask: str | None
    """With dropout, how its mask is marked among the shapes of an op."""
    is_wide: bool
    """Whether it is in float32 whatever the model's type, with its own copy of its input."""


def _adapt(
    editor: Editor[Kind], form: _Form, targets: Sequence[str], frozen: Collection[str], heads: Collection[str]
) -> None:
    step = Step(editor)
    plain = [each for each in step.linears if step.kind[each.forward] == "product" and each.gradient_edges]
    paths = {editor.names[linear.weight] for linear in plain}
    if targets:
        path_of = {each.forward: f"{step.layer(each.forward).replace('/', '.')}.weight" for each in plain}
        named = _named("--lora-targets", targets, set(path_of.values()), least=1)
        chosen = [linear for linear in plain if path_of[linear.forward] in named]
        if unknown := [target for target in targets if not any(names(target, path) for path in named)]:
            editor.warnings.append(f"no linear layer is named {some_of(unknown)}, so those get no adapter")
    else:
        routers = {path for path in paths if module_names.is_router(module_names.module_of(path))}
        chosen = [
            e for e in plain if step.layer(e.forward) not in heads and editor.names[e.weight] not in routers
        ]
    if not (chosen := [linear for linear in chosen if editor.names[linear.weight] not in frozen]):
        raise InputError("--lora found no linear layer to put an adapter beside")
    if step.nodes_of("experts"):
        editor.notes.append("routed experts get no adapters")
    if form.is_wide:
        editor.notes.append("the adapters are in float32, as in PEFT; --lora RANK uses the model's type")
    adapters = _Adapters(step, form)
    for linear in chosen:
        adapters.add_beside(linear)
    adapters.finish()


class _Adapters:
    """Each computes y + scale × (x A) B, as PEFT's do."""

    def __init__(self, step: Step, form: _Form) -> None:
        self._step, self._editor, self._form = step, step.editor, form
        self._weights: dict[int, list[Port]] = {}
        self._gradients: dict[Port, list[Port]] = {}
        self._sums: dict[Port, Port] = {}

    def add_beside(self, linear: Linear) -> None:
        step, editor = self._step, self._editor
        if linear.weight not in self._weights:
            stem = editor.names[linear.weight].removesuffix(".weight")
            self._weights[linear.weight] = [
                step.add(
                    f"{stem}.lora_{side}.weight", self._op(linear, "weight", shape), [], like=linear.weight
                )
                for side, shape in (("A", "ri"), ("B", "or"))
            ]
        first, second = self._weights[linear.weight]

        def add(place: int, name: str, op_type: str, shapes: str, *inputs: Port) -> Port:
            layer = f"{step.layer(place)}/{ADAPTER}{name[0]}"
            op, name = self._op(linear, op_type, shapes), f"{editor.names[place]}/{ADAPTER}{name}"
            outputs = [name, f"{name}:1"] if op_type == "native_dropout" else [name]
            return Port(editor.insert(name, op, inputs, outputs, like=place, layer=layer), 0)

        place, x = linear.forward, step.inputs[linear.forward][linear.input_edge]
        mask = self._form.mask
        if self._form.is_wide:
            x = add(place, "A/cast", "cast", "ti= ti", x)
        if mask is not None:
            x = add(place, "A/dropout", "native_dropout", f"ti ti{mask}", x)
        narrow = add(place, "A/mm", "mm", "ti ir* tr", x, first)
        wide = add(place, "B/mm", "mm", "tr ro* to", narrow, second)
        wide = add(place, "B/mul", "mul", "to to", wide)
        self._sums[Port(place, 0)] = add(place, "B/add", "add", "to= to to=", Port(place, 0), wide)

        place = linear.input_gradient if linear.input_gradient is not None else linear.products[1]
        back = step.inputs[place][linear.gradient_edges[place]]
        back = add(place, "B/cast", "cast", "to= to", back) if self._form.is_wide else back
        back = add(place, "B/mul", "mul", "to to", back)
        self._gradients.setdefault(second, []).append(add(place, "B/mm", "mm", "ot tr or", back, narrow))
        back = add(place, "B/mm#2", "mm", "to or* tr", back, second)
        self._gradients.setdefault(first, []).append(add(place, "A/mm", "mm", "rt ti ri", back, x))
        if linear.input_gradient is not None:
            back = add(place, "A/mm#2", "mm", "tr ri* ti", back, first)
            if mask is not None:
                shapes = f"ti ti{mask} ti"
                back = add(place, "A/dropout", "native_dropout_backward", shapes, back, Port(x.node, 1))
            self._sums[Port(place, 0)] = add(place, "A/add", "add", "ti= ti ti=", Port(place, 0), back)

    def _op(self, linear: Linear, op_type: str, shapes: str) -> int:
        return self._editor.op(_adapter_op, [linear.forward], linear.input_edge, self._form, op_type, shapes)

    def finish(self) -> None:
        step, editor = self._step, self._editor
        for node in editor.nodes:
            if not self._sums.keys().isdisjoint(step.inputs[node]):
                editor.change(node, inputs=[self._sums.get(tensor, tensor) for tensor in step.inputs[node]])
        for node in range(len(editor.nodes), len(editor.names)):  # a product may feed the next directly
            inputs = editor.inputs(node)
            if any(self._sums.get(tensor, Port(node, 0)).node != node for tensor in inputs):
                editor.change(node, inputs=[self._sums.get(tensor, tensor) for tensor in inputs])
        for weight, parts in self._gradients.items():
            name, op = (
                f"{editor.names[weight.node]} (gradient)",
                editor.op(_summed, [parts[0].node], len(parts)),
            )
            step.add(name, op, parts, like=parts[0].node, roles=("gradient",))


def _adapter_op(ops: Sequence[Op], edge: int, form: _Form, op_type: str, shapes: str) -> Op:
    """Shapes are in tokens, the layer's inputs, its outputs and the rank.

    * marks a weight, ? a mask of bits, and = a tensor of the model's own type.
    """
    (base,), words = ops, shapes.split()
    work, own = base.work, given(base, edge).dtype
    dtype, types = "float32" if form.is_wide else own, {"?": "bool", "=": own}
    assert isinstance(work, MatrixProduct)
    sizes = {"t": work.batch * work.m, "i": work.k, "o": work.n, "r": form.rank}
    *inputs, result = (TensorSpec((sizes[w[0]], sizes[w[1]]), types.get(w[2:], dtype)) for w in words)
    if op_type == "weight":
        return Op("parameter", outputs=(result,), work=Weight(result.size), domain="aten", implicit=True)
    if op_type == "mm":
        product = MatrixProduct(result.dims[0], result.dims[1], inputs[0].dims[1], dtype=dtype)
        return new_op("mm", inputs, [result], product, constant_inputs=frozenset([1] * ("*" in shapes)))
    if op_type == "cast":
        is_needed = dtype != own
        return new_op("_to_copy" if is_needed else "view", inputs, [result], Copy() if is_needed else View())
    if op_type == "native_dropout":
        return new_op(op_type, inputs, [*inputs, result], Elementwise(result.size), stateful=True)
    return new_op(op_type, inputs, [result], Elementwise(result.size))


def _summed(ops: Sequence[Op], parts: int) -> Op:
    """Of a layer that is called several times."""
    (spec,) = ops[0].outputs
    if parts == 1:
        return new_op("view", [spec], [spec], View())
    return replace(
        new_op("add", [spec], [spec], Elementwise(spec.size, parts - 1)),
        inputs=(spec,) * parts,
        attributes={},
    )


def widen_weights_for_products(workload: Workload) -> Workload:
    """As bitsandbytes does, each product first writes its quantised weight out in the model's type."""
    graph = workload.graph
    return workload.with_graph(graph.with_ops([_widening(op) for op in graph.ops]))


def _widening(op: Op) -> Op:
    matrices = [work for work in pieces(op.work) if isinstance(work, Matrix)]
    if not matrices or not matrices[0].weight_dtype:
        return op
    dtype, stored = op.outputs[0].dtype, sum(op.input(at).bytes for at in op.constant_inputs)
    wide = with_types(op, dict.fromkeys(op.constant_inputs, dtype), {})
    size = max(wide.input(at).bytes for at in op.constant_inputs)
    plain = tuple(replace(work, dtype=dtype, weight_dtype="", moved_bytes=None) for work in matrices)
    moved = op.bytes - stored + size
    product = replace(plain[0], moved_bytes=moved) if len(plain) == 1 else Fused(plain, moved_bytes=moved)
    return replace(
        wide,
        work=Launches((Copy(moved_bytes=stored + size), product), size, moved_bytes=moved + stored + size),
    )
