"""Fine-tuning: frozen weights, low-rank adapters beside linear layers, and frozen weights in few bits."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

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
from forerun.passes.training.structure import Kind, Linear, Step, given, new_op, prune, step_edited

ADAPTER = "lora_"
"""Starts the last scope of the layer of an adapter's node."""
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


def _named(flag: str, patterns: Sequence[str], paths: Collection[str], *, each: bool = True) -> set[str]:
    found = {pattern: {path for path in paths if names(pattern, path)} for pattern in patterns}
    if (unknown := [pattern for pattern in patterns if not found[pattern]]) and (
        each or len(unknown) == len(found)
    ):
        known = dict.fromkeys(module_names.module_of(path).rpartition(".")[2] for path in paths)
        raise InputError(
            f'{flag} "{unknown[0]}" names no layer that it can take; there are {some_of(known, 12)}'
        )
    return set().union(*found.values())


def choose_what_trains(workload: Workload, recipe: Recipe) -> Workload:
    """The backward pass then makes only the gradients that are wanted, and only what leads to them."""
    gradients = workload.gradients
    trained = (
        _named("--trainable", recipe.trainable, gradients)
        if recipe.trainable or recipe.lora
        else set(gradients)
    )
    frozen = _named("--freeze", recipe.freeze, gradients)
    wanted = {name: gradient for name, gradient in gradients.items() if name in trained - frozen}
    unwanted = set(gradients.values()) - set(wanted.values())
    if recipe.lora:
        arguments = recipe.lora, recipe.lora_targets, bool(recipe.lora_dropout), tuple(sorted(frozen))
        before, workload = workload.graph, step_edited(workload, _adapt, *arguments, tuple(workload.heads))
        added = (name for name in workload.graph.names if name.endswith(".weight") and name not in before)
        wanted |= {name: f"{name} (gradient)" for name in added}
    if not wanted:
        raise InputError("every parameter is frozen, so there is nothing to train")
    fetches = (*(name for name in workload.fetches if name not in unwanted), *wanted.values())
    return prune(replace(workload, fetches=tuple(dict.fromkeys(fetches)), gradients=wanted))


def _adapt(
    editor: Editor[Kind],
    rank: int,
    targets: Sequence[str],
    drops: bool,
    frozen: Collection[str],
    heads: Collection[str],
) -> None:
    step = Step(editor)
    plain = [each for each in step.linears if step.kind[each.forward] == "product" and each.gradient_edges]
    paths = {editor.names[linear.weight] for linear in plain}
    if targets:
        path_of = {each.forward: f"{step.layer(each.forward).replace('/', '.')}.weight" for each in plain}
        named = _named("--lora-targets", targets, set(path_of.values()), each=False)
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
    adapters = _Adapters(step, rank, drops)
    for linear in chosen:
        adapters.add_beside(linear)
    adapters.finish()


class _Adapters:
    """Each computes y + scale × (x A) B, as PEFT's do, in the type of the model."""

    def __init__(self, step: Step, rank: int, drops: bool) -> None:
        self._step, self._editor, self._rank, self._drops = step, step.editor, rank, drops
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
        x = add(place, "A/dropout", "native_dropout", "ti ti", x) if self._drops else x
        narrow = add(place, "A/mm", "mm", "ti ir* tr", x, first)
        wide = add(place, "B/mm", "mm", "tr ro* to", narrow, second)
        wide = add(place, "B/mul", "mul", "to to", wide)
        self._sums[Port(place, 0)] = add(place, "B/add", "add", "to to to", Port(place, 0), wide)

        place = linear.input_gradient if linear.input_gradient is not None else linear.products[1]
        back = add(place, "B/mul", "mul", "to to", step.inputs[place][linear.gradient_edges[place]])
        self._gradients.setdefault(second, []).append(add(place, "B/mm", "mm", "ot tr or", back, narrow))
        back = add(place, "B/mm#2", "mm", "to or* tr", back, second)
        self._gradients.setdefault(first, []).append(add(place, "A/mm", "mm", "rt ti ri", back, x))
        if linear.input_gradient is not None:
            back = add(place, "A/mm#2", "mm", "tr ri* ti", back, first)
            if self._drops:
                back = add(place, "A/dropout", "native_dropout_backward", "ti ti? ti", back, Port(x.node, 1))
            self._sums[Port(place, 0)] = add(place, "A/add", "add", "ti ti ti", Port(place, 0), back)

    def _op(self, linear: Linear, op_type: str, shapes: str) -> int:
        return self._editor.op(_adapter_op, [linear.forward], linear.input_edge, self._rank, op_type, shapes)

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


def _adapter_op(ops: Sequence[Op], edge: int, rank: int, op_type: str, shapes: str) -> Op:
    """Shapes are in tokens, the layer's inputs, its outputs and the rank. * marks a weight, and ? a mask."""
    (base,), words = ops, shapes.split()
    work, dtype = base.work, given(base, edge).dtype
    assert isinstance(work, MatrixProduct)
    sizes = {"t": work.batch * work.m, "i": work.k, "o": work.n, "r": rank}
    *inputs, result = (TensorSpec((sizes[w[0]], sizes[w[1]]), "bool" if "?" in w else dtype) for w in words)
    if op_type == "weight":
        return Op("parameter", outputs=(result,), work=Weight(result.size), domain="aten", implicit=True)
    if op_type == "mm":
        product = MatrixProduct(result.dims[0], result.dims[1], inputs[0].dims[1], dtype=dtype)
        return new_op("mm", inputs, [result], product, constant_inputs=frozenset([1] * ("*" in shapes)))
    masks = [TensorSpec(result.shape, "bool")] * (op_type == "native_dropout")
    return new_op(op_type, inputs, [result, *masks], Elementwise(result.size), stateful=bool(masks))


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
